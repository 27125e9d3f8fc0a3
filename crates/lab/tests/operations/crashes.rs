//! The controller and an agent, killed after each step that changes the API, a disk or a mount. The engine's own
//! crash tests cover staging, where kubelet's pauses would double with each kill, and LVM.

use std::fs;

use anyhow::ensure;
use lab::dist::VERSION;
use serde_json::json;

use crate::{
    common::{
        Scene, eventually,
        snapshots::{from_claim, from_snapshot},
        until,
    },
    install, release_dir,
};

#[test]
fn every_operation_ends_well_though_both_processes_die_after_each_of_its_steps() {
    let scene = Scene::alone("crashes");
    install(
        &scene,
        &["--set=controller.replicas=0", r#"--set-json=agent.nodeSelector={"kubernetes.io/hostname":"node1"}"#],
    );
    until("the pods to stop", || {
        let running = [
            scene.process(&scene.host(), "agent"),
            scene.process(&scene.host(), "controller"),
            scene.process(&scene.node("node1"), "controller"),
        ];
        Ok(running.iter().all(Option::is_none))
    });
    let log = |role: &str| scene.dir().join(format!("crashes-of-{role}"));
    let keep_running = |role: &str, flags: &[&str]| {
        let command = scene
            .host()
            .command("sh")
            .args(["-c", r#"while :; do "$@"; done"#, "sh"])
            .arg(release_dir(&scene).join("mountwright"));
        let command = command.arg("--crash-log").arg(log(role)).arg(role).args(flags);
        command.log_to(scene.dir().join(format!("log/crashing-{role}.log"))).spawn().unwrap()
    };
    let processes = [
        keep_running(
            "controller",
            &["--identity=crashing", &format!("--image=registry.example/mountwright:{VERSION}")],
        ),
        keep_running("agent", &["--node-name=node2"]),
    ];
    // An edit, so that only these two can make the pool Ready.
    scene.limit(["2Gi", "2Gi"]);
    // The controller lists every write. One of the agent's steps goes unlisted if another thread kills it just then.
    let crashing = |operation: &str, all_of_controller: &[&str], any_of_agent: &[&str], work: &dyn Fn()| {
        let logs = ["controller", "agent"].map(log);
        logs.iter().for_each(|log| fs::write(log, "").unwrap());
        work();
        eventually(&format!("the kills of {operation} to be listed"), || {
            let controller = fs::read_to_string(&logs[0])?;
            let agent = fs::read_to_string(&logs[1])?;
            ensure!(all_of_controller.iter().all(|step| controller.contains(step)), "{controller}");
            ensure!(any_of_agent.iter().any(|step| agent.contains(step)), "{agent}");
            println!("{operation}: {} and {} kills", controller.lines().count(), agent.lines().count());
            Ok(())
        });
        logs.iter().for_each(|log| fs::remove_file(log).unwrap());
    };

    scene.class(
        "crashes-xfs",
        json!({"allowVolumeExpansion": true, "parameters": {"csi.storage.k8s.io/fstype": "xfs"}}),
    );
    crashing("create", &["create LocalVolume", "create PersistentVolume"], &["run mkfs", "rename"], &|| {
        scene.put(scene.claim_on("node2", "data", "300Mi", json!({"storageClassName": "crashes-xfs"})));
        scene.volume_of("data");
    });
    let remote = scene.beside("crashes-remote");
    remote.prepare_backend(json!({}));
    let mut pod = remote.five_mounts("app");
    let script = "trap exit TERM; while :; do true > /data/probe; true > /sub/probe; usleep 50000; done # prober";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    remote.put(pod);
    scene.start_writer(json!({}));
    remote.await_pod("app");
    let counts = remote.mount_counts("app");
    let containers = scene.run("get pods -A -l !mountwright.dev/client -o jsonpath={..containerID}");

    crashing("grow", &["update PersistentVolume"], &["reserve", "grow xfs"], &|| {
        scene.resize("data", "400Mi");
        scene.await_size("data", "400Mi");
    });
    assert!(scene.mebibytes() > 300);
    scene.sh("app", "echo precious > /data/kept");
    crashing(
        "snapshot",
        &["create VolumeSnapshotContent", "create LocalSnapshot"],
        &["move the blocks", "rename"],
        &|| {
            scene.take_snapshot("s", "data");
        },
    );
    crashing("copy", &["create LocalVolume"], &["move the blocks", "rename"], &|| {
        scene.put(scene.claim("restored", "400Mi", from_snapshot("s")));
        scene.put(scene.claim("clone", "400Mi", from_claim("data")));
        scene.volume_of("restored");
        scene.volume_of("clone");
    });
    crashing("erase a snapshot", &["delete LocalSnapshot"], &["remove"], &|| scene.clear_snapshots());
    scene.start(&scene.pod("reader", &["restored", "clone"], json!({})));
    assert_eq!(scene.sh("reader", "cat /restored/kept /clone/kept"), "precious\nprecious");
    scene.run("delete pod reader");
    crashing("export", &["apply Service", "create Pod"], &["mount on", "export json"], &|| {
        scene.put(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "NFSShare", "metadata": {"namespace": scene.name, "name": "data"},
            "spec": {"claimName": "data", "clients": ["192.0.2.7"]}}));
        scene.run("wait --for=condition=Ready --timeout=3m nfsshare/data");
    });
    crashing("withdraw", &["delete Pod", "delete Service"], &["unmount", "remove"], &|| {
        scene.run("delete nfsshare/data");
        eventually("the export to go", || {
            let left = scene.try_run("-n mountwright get pods,services -o name")?
                + &scene.on_host("ls /var/lib/kubelet/plugins/csi.mountwright.dev/exports");
            ensure!(!left.contains("nfs-") && !left.contains("share-"), "{left}");
            Ok(())
        });
    });
    crashing("repair", &[], &["mount beneath", "replace the mount"], &|| {
        remote.signal_client("KILL");
        remote.await_five_mounts("app");
        remote.await_mount_counts("app", &counts);
    });
    remote.assert_nothing_under_the_mounts("prober");
    scene.assert_writes_go_on();
    assert_eq!(scene.run("get pods -A -l !mountwright.dev/client -o jsonpath={..containerID}"), containers);
    remote.clear_remote();
    scene.run("delete pod app");
    crashing("erase", &["delete LocalVolume", "delete PersistentVolume"], &["remove"], &|| scene.clear());

    drop(processes);
    scene.run("-n mountwright delete lease mountwright-controller");
    install(&scene, &["--wait"]);
    scene.run("delete remotefilesystem/crashes-remote storageclass/crashes-remote-data");
    scene.await_health();
}
