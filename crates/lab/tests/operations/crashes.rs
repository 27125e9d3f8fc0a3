//! The controller and an agent, killed after each step that changes the API, a disk or a mount. The engine's own
//! crash tests cover staging, where kubelet's pauses would double with each kill, and LVM.

use std::{fs, path::PathBuf, time::Instant};

use anyhow::ensure;
use lab::{dist::VERSION, ledger::Mode};
use serde_json::json;

use crate::{
    common::{
        Scene,
        backups::from_backup,
        eventually,
        moves::{linger_on_request, to_node},
        snapshots::{from_claim, from_snapshot},
        until,
    },
    install, release_dir,
};

/// The controller and node2's agent as processes that start again at once.
struct Mortals<'a> {
    scene: &'a Scene,
    processes: [lab::Child; 2],
}

fn log_of(scene: &Scene, role: &str) -> PathBuf {
    scene.dir().join(format!("crashes-of-{role}"))
}

impl<'a> Mortals<'a> {
    fn start(scene: &'a Scene) -> Self {
        install(
            scene,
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
        let keep_running = |role: &str, flags: &[&str]| {
            let command = scene.host().command("sh").args(["-c", r#"while :; do "$@"; done"#, "sh"]);
            let command = command.arg(release_dir(scene).join("mountwright"));
            let command = command.arg("--crash-log").arg(log_of(scene, role)).arg(role).args(flags);
            command.log_to(scene.dir().join(format!("log/crashing-{role}.log"))).spawn().unwrap()
        };
        let image = format!("--image=registry.example/mountwright:{VERSION}");
        let processes = [
            keep_running("controller", &["--identity=crashing", &image]),
            keep_running("agent", &["--node-name=node2"]),
        ];
        // An edit, so that only these two can make the pool Ready.
        scene.limit(["2Gi", "2Gi"]);
        Self { scene, processes }
    }

    /// The controller lists every write. One of the agent's steps goes unlisted if another thread kills it just then.
    fn die_during(&self, operation: &str, all_of_controller: &[&str], any_of_agent: &[&str], work: &dyn Fn()) {
        let logs = ["controller", "agent"].map(|role| log_of(self.scene, role));
        logs.iter().for_each(|log| fs::write(log, "").unwrap());
        let began = Instant::now();
        work();
        eventually(&format!("the kills of {operation} to be listed"), || {
            let controller = fs::read_to_string(&logs[0])?;
            let agent = fs::read_to_string(&logs[1])?;
            ensure!(all_of_controller.iter().all(|step| controller.contains(step)), "{controller}");
            ensure!(any_of_agent.iter().any(|step| agent.contains(step)), "{agent}");
            let kills = [controller, agent].map(|log| log.lines().count());
            println!("{operation}: {} and {} kills in {:.0?}", kills[0], kills[1], began.elapsed());
            Ok(())
        });
        logs.iter().for_each(|log| fs::remove_file(log).unwrap());
    }

    fn end(self) {
        drop(self.processes);
        self.scene.run("-n mountwright delete lease mountwright-controller");
        install(self.scene, &["--wait"]);
    }
}

/// The controller dies after the old PersistentVolume has gone, and before the new one is made.
const OF_A_SWITCH: &[&str] =
    &["create VolumeReplacement", "evict Pod", "delete PersistentVolume", "create PersistentVolume"];

#[test]
fn every_operation_ends_well_though_both_processes_die_after_each_of_its_steps() {
    let scene = Scene::alone("crashes");
    let mortals = Mortals::start(&scene);
    scene.class(
        "crashes-xfs",
        json!({"allowVolumeExpansion": true, "parameters": {"csi.storage.k8s.io/fstype": "xfs"}}),
    );
    mortals.die_during("create", &["create LocalVolume", "create PersistentVolume"], &["run mkfs", "rename"], &|| {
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

    mortals.die_during("grow", &["update PersistentVolume"], &["reserve", "grow xfs"], &|| {
        scene.resize("data", "400Mi");
        scene.await_size("data", "400Mi");
    });
    assert!(scene.mebibytes() > 300);
    scene.sh("app", "echo precious > /data/kept");
    mortals.die_during(
        "snapshot",
        &["create VolumeSnapshotContent", "create LocalSnapshot"],
        &["move the blocks", "rename"],
        &|| {
            scene.take_snapshot("s", "data");
        },
    );
    mortals.die_during("copy", &["create LocalVolume"], &["move the blocks", "rename"], &|| {
        scene.put(scene.claim_on("node2", "restored", "400Mi", from_snapshot("s")));
        scene.put(scene.claim_on("node2", "clone", "400Mi", from_claim("data")));
        scene.volume_of("restored");
        scene.volume_of("clone");
    });
    mortals.die_during("erase a snapshot", &["delete LocalSnapshot"], &["remove"], &|| scene.clear_snapshots());
    scene.start(&scene.pod("reader", &["restored", "clone"], json!({})));
    assert_eq!(scene.sh("reader", "cat /restored/kept /clone/kept"), "precious\nprecious");
    scene.run("delete pod reader");
    mortals.die_during("export", &["apply Service", "create Pod"], &["mount on", "export json"], &|| {
        scene.put(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "NFSShare", "metadata": {"namespace": scene.name, "name": "data"},
            "spec": {"claimName": "data", "clients": ["192.0.2.7"]}}));
        scene.run("wait --for=condition=Ready --timeout=3m nfsshare/data");
    });
    mortals.die_during("withdraw", &["delete Pod", "delete Service"], &["unmount", "remove"], &|| {
        scene.run("delete nfsshare/data");
        eventually("the export to go", || {
            let left = scene.try_run("-n mountwright get pods,services -o name")?
                + &scene.on_host("ls /var/lib/kubelet/plugins/csi.mountwright.dev/exports");
            ensure!(!left.contains("nfs-") && !left.contains("share-"), "{left}");
            Ok(())
        });
    });
    mortals.die_during("repair", &[], &["mount beneath", "replace the mount"], &|| {
        remote.signal_client("KILL");
        remote.await_five_mounts("app");
        remote.await_mount_counts("app", &counts);
    });
    remote.assert_nothing_under_the_mounts("prober");
    scene.assert_writes_go_on();
    assert_eq!(scene.run("get pods -A -l !mountwright.dev/client -o jsonpath={..containerID}"), containers);
    remote.clear_remote();
    scene.run("delete pod app");
    mortals.die_during("erase", &["delete LocalVolume", "delete PersistentVolume"], &["remove"], &|| scene.clear());

    scene.put(scene.claim_on("node1", "moved", "32Mi", json!({})));
    let ledger = scene.start_roaming_ledger("moved", "node1", |_| {});
    mortals.die_during("move in", OF_A_SWITCH, &["rename"], &|| {
        drop(scene.carry_out("volumemove/in", to_node("moved", "node2")))
    });
    scene.assert_goes_on_at(&ledger, "moved", "node2");
    scene.clear_moves();
    scene.await_no_transfer();

    mortals.end();
    scene.run("delete remotefilesystem/crashes-remote storageclass/crashes-remote-data");
    scene.await_health();
}

#[test]
#[ignore = "wide"]
fn every_kind_of_replacement_ends_well_though_both_processes_die_after_each_of_its_steps() {
    let scene = Scene::alone("crashes-moves");
    let mortals = Mortals::start(&scene);
    scene.host_path_claim("32Mi");
    let ledger = scene.start_roaming_ledger("data", "node2", linger_on_request);
    mortals.die_during("import", OF_A_SWITCH, &["rename"], &|| {
        scene.carry_out(
            "volumemove/import",
            json!({"claimName": "data", "storageClassName": scene.name, "pods": "Evict"}),
        );
    });
    scene.assert_goes_on_at(&ledger, "data", "node2");

    scene.set_lingering(&ledger, true);
    scene.put(scene.request("volumemove/cancelled", to_node("data", "node1")));
    scene.await_phase("volumemove/cancelled", "Stopping", "waiting for pod data-0 to stop");
    mortals.die_during("cancel", &["update PersistentVolume", "delete VolumeReplacement"], &["replace"], &|| {
        scene.run("delete volumemove/cancelled");
        until("it to be undone", || Ok(scene.volume_replacements()?.is_empty()));
    });
    scene.set_lingering(&ledger, false);
    scene.run("delete pod data-0");
    scene.assert_goes_on_at(&ledger, "data", "node2");

    // With its writer at rest, the ledger is whole again after a rollback.
    ledger.set(Mode::Rest).unwrap();
    scene.take_snapshot("s", "data");
    scene.sh("data-0", "rm /data/log");
    mortals.die_during("restore", OF_A_SWITCH, &["rename"], &|| {
        scene.carry_out(
            "volumerestore/back",
            json!({"claimName": "data", "from": {"snapshotName": "s"}, "pods": "Evict", "keepOriginal": "0s"}),
        );
    });
    ledger.set(Mode::Write).unwrap();
    scene.assert_goes_on_at(&ledger, "data", "node2");
    scene.clear_snapshots();

    mortals.die_during("move out", OF_A_SWITCH, &["replace"], &|| {
        scene.carry_out("volumemove/out", to_node("data", "node1"));
        scene.await_images("node2", 0);
    });
    scene.assert_goes_on_at(&ledger, "data", "node1");
    scene.clear_import(&scene.object("volumemove/import").unwrap()["status"]);
    scene.await_no_transfer();
    mortals.end();
    scene.await_health();
}

#[test]
#[ignore = "wide"]
fn a_backup_and_its_restores_end_well_though_both_processes_die_after_each_of_their_steps() {
    let scene = Scene::alone("crashes-backups");
    let mortals = Mortals::start(&scene);
    let _minio = scene.store();
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    let ledger = scene.start_roaming_ledger("data", "node2", |_| {});
    ledger.set(Mode::Rest).unwrap();
    let steps = ledger.acknowledged().unwrap();
    mortals.die_during("back up", &["create BackupJob", "create Pod", "delete BackupJob"], &["rename"], &|| {
        scene.take_backup("b", "data");
        scene.await_no_view();
    });
    mortals.die_during("restore a backup", &["create BackupJob", "create PersistentVolume"], &["run mkfs"], &|| {
        scene.put(scene.claim_on("node2", "restored", "32Mi", from_backup("b")));
        scene.volume_of("restored");
    });
    scene.start_reader("reader", &["restored"], false);
    scene.sh("reader", &ledger.copy_judge("/restored", &(steps..=steps)));
    scene.sh("data-0", "rm /data/log");
    mortals.die_during("roll back to a backup", OF_A_SWITCH, &["rename"], &|| {
        let spec = json!({"claimName": "data", "from": {"backupName": "b"}, "pods": "Evict", "keepOriginal": "0s"});
        scene.carry_out("volumerestore/back", spec);
    });
    ledger.set(Mode::Write).unwrap();
    scene.assert_goes_on_at(&ledger, "data", "node2");
    scene.clear_moves();
    scene.clear_backups();
    scene.await_no_view();
    mortals.end();
    scene.await_health();
}
