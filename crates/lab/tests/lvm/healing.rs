//! Repair on the guest's kernel. Linux 6.1 can neither mount beneath nor make callers wait.

use anyhow::ensure;
use lab::platform::Kernel;
use serde_json::json;

use crate::common::{Scene, eventually, until};

#[test]
#[ignore = "wide"]
fn mounts_heal_on_each_kernel_without_piling_up_or_uncovering_the_directory() {
    let scene = Scene::shared("kernel");
    let is_old = scene.platform().kernel == Kernel::Linux6_1;
    assert_eq!(scene.on_host("modprobe fuse; uname -r").starts_with("6.1."), is_old);
    let machine = scene.object("storagenode/node2").unwrap()["status"]["machine"].take();
    assert_eq!([&machine["swapsBeneath"], &machine["callersWait"]], [!is_old, !is_old]);
    scene.prepare_backend(json!({}));
    let mut pod = scene.five_mounts("app");
    // As root, which could write to the bare directory.
    pod["spec"]["securityContext"]["runAsUser"] = json!(0);
    pod["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "trap exit TERM; while :; do true 2>/dev/null > /data/w; usleep 50000; done"]);
    scene.start(&pod);
    scene.await_five_mounts("app");
    let heal = |repairs| {
        scene.signal_client("KILL");
        scene.await_repairs("app", repairs);
        scene.await_five_mounts("app");
    };
    let (before, _) = scene.mount_counts("app");
    heal(1);
    // On the old kernel the first dead mounts stay underneath. Only the client's own first mount goes.
    let expected = if is_old { 2 * before - 1 } else { before };
    eventually("kubelet's mounts to settle", || {
        let (count, _) = scene.mount_counts("app");
        ensure!(count == expected, "there are {count}, and not {expected}");
        Ok(())
    });
    let counts = scene.mount_counts("app");
    (2..=4).for_each(heal);
    scene.await_mount_counts("app", &counts);
    assert_eq!(scene.run("get pod app -o jsonpath={.status.containerStatuses[0].restartCount}"), "0");
    scene.assert_nothing_under_the_mounts("usleep");
    scene.clear_remote();
}

#[test]
fn an_nfs_mount_that_has_gone_stale_is_made_again() {
    let scene = Scene::shared("nfs");
    // A server that starts with another export number knows none of the old handles.
    let serve = |export: u32| {
        let config = format!(
            "NFS_CORE_PARAM {{ Protocols = 4; NFS_Port = 3049; Enable_NLM = false; Enable_RQUOTA = false; Allow_Set_Io_Flusher_Fail = true; }}
             NFSV4 {{ Graceless = true; }}
             EXPORT {{ Export_Id = {export}; Path = /export; Pseudo = /export; Access_Type = RW; Squash = None; FSAL {{ Name = VFS; }} }}"
        );
        let script = "echo \"$0\" > /conf; exec ganesha.nfsd -F -f /conf -L STDOUT -p /pid";
        let container = json!({"name": "main", "image": "mountwright:dev", "command": ["sh", "-c", script, config],
            "securityContext": {"privileged": true, "runAsUser": 0}, "volumeMounts": [{"name": "export", "mountPath": "/export"}]});
        let spec = json!({"nodeName": "node1", "hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container],
            "volumes": [{"name": "export", "hostPath": {"path": "/srv/nfs", "type": "DirectoryOrCreate"}}]});
        scene.run("delete pod server --ignore-not-found");
        scene.start(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "nfs", "name": "server"}, "spec": spec}));
    };
    serve(1);
    let address = scene.run("get pod server -o jsonpath={.status.podIP}");
    let example = lab::workspace::example("examples/remotes/nfs.yaml").unwrap();
    scene.apply(&example.replace("nas.example", &address).replace("hard", "hard, port=3049")).unwrap();
    scene.put(scene.claim("data", "1Gi", json!({"storageClassName": "nas", "accessModes": ["ReadWriteMany"]})));
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.sh("app", "echo kept > /data/f");
    assert_eq!(scene.node("node1").run(&["cat", "/srv/nfs/nfs/data/f"]).unwrap(), "kept\n");

    serve(2);
    scene.await_repairs("app", 1);
    assert_eq!(scene.sh("app", "cat /data/f"), "kept");
    scene.run(r#"patch remotefilesystem nas --type=merge -p {"spec":{"readOnly":true}}"#);
    eventually("writes to be refused", || {
        scene.exec(scene.name, "app", "touch /data/f 2>&1 | grep Read-only").map(drop)
    });
    scene.run("delete pod app");
    until("the mounts to go", || Ok(scene.host().mounts()?.iter().all(|mount| !mount.source.ends_with(":/export"))));
    scene.clear();
}
