//! Snapshots and clones on a node that has device-mapper.

use serde_json::{Value, json};

use crate::common::{
    Scene, eventually, merged,
    snapshots::{API, from_snapshot},
    until,
};

/// A volume group on a file, since the other tests take the guest's disks.
pub fn use_lvm(scene: &Scene, thin: Value) {
    let name = scene.name;
    scene.on_host(&format!("truncate -s 3G /srv/{name}; vgcreate {name} $(losetup --find --show /srv/{name})"));
    let lvm = json!({"volumeGroups": [name], "thin": thin});
    if !thin.is_null() {
        scene.on_host(&format!("lvcreate --yes --thinpool pool --size 2G {name}"));
    }
    scene.pool(json!({"nodes": [{"nodeNames": ["node2"], "lvm": lvm}]}));
}

fn copy_each_filesystem(scene: &Scene, method: &str) {
    for filesystem in ["ext4", "xfs", "raw"] {
        scene.assert_copies_show_one_instant(filesystem, method);
        scene.clear_snapshots();
        scene.clear();
    }
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_copies_in_a_file_pool() {
    let scene = Scene::alone("layered");
    copy_each_filesystem(&scene, "DeviceMapper");
    assert_eq!(scene.on_host("dmsetup ls | grep mountwright-loop || true"), "");
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_copies_in_a_thick_pool() {
    let scene = Scene::alone("thickcopies");
    use_lvm(&scene, Value::Null);
    copy_each_filesystem(&scene, "DeviceMapper");
    until("the views to be wiped", || Ok(scene.volumes_in(scene.name).is_empty()));
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_copies_in_a_thin_pool() {
    let scene = Scene::alone("thincopies");
    use_lvm(&scene, json!({"pool": "pool"}));
    copy_each_filesystem(&scene, "ThinSnapshot");
    assert_eq!(scene.volumes_in(scene.name), ["pool"]);
}

/// The image's LVM overlooks a new device whose name comes after all that it knows, as a thin snapshot's does.
#[test]
#[ignore = "wide"]
fn a_thin_volume_that_another_lvm_has_activated_goes_without_wedging_its_pool() {
    let scene = Scene::alone("zzz");
    use_lvm(&scene, json!({"pool": "pool"}));
    scene.put(scene.claim_on("node2", "data", "16Mi", json!({})));
    let volume = format!("zzz/{}", scene.volume_of("data"));
    let capacity = || scene.run("get storagenode node2 -o jsonpath={.status.pools[?(@.name==\"zzz\")].capacity}");
    let before = capacity();
    scene.on_host(&format!("lvchange --activate=n {volume}; lvextend --size +64M zzz/pool"));
    until("the agent to have looked", || Ok(capacity() != before));
    scene.on_host(&format!("lvchange --activate=y {volume}"));
    scene.clear();
    assert_eq!(scene.on_host("dmsetup ls | grep zzz-pvc || true"), "");
    scene.put(scene.claim_on("node2", "next", "16Mi", json!({})));
    scene.volume_of("next");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn every_restore_of_postgresql_has_what_was_committed() {
    Scene::alone("postgresql").assert_postgresql_is_restored(1);
}

#[test]
#[ignore = "wide"]
fn a_shared_volume_is_copied_while_an_nfs_client_writes() {
    let scene = Scene::alone("shared-copy");
    let many = json!({"accessModes": ["ReadWriteMany"]});
    scene.put(scene.claim_on("node1", "data", "32Mi", many.clone()));
    let ledger = scene.start_ledger("data", "node2");
    let steps = scene.snapshot_ledger("s", "data", &ledger);
    ledger.await_round().unwrap();

    // Its pod is not held to the source's node.
    scene.put(scene.claim_on("node1", "copy", "32Mi", merged(many, from_snapshot("s"))));
    let mut reader = scene.pod("reader", &["copy"], json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}}));
    reader["spec"]["containers"][0]["image"] = json!(lab::ledger::IMAGE);
    scene.start(&reader);
    scene.sh("reader", &ledger.copy_judge("/copy", &steps));
    assert_eq!(ledger.errors().unwrap(), "");
    scene.clear_snapshots();
    scene.clear();
}

/// The freeze is needed by a volume with no layer, so the agent is started with no way to make one.
#[test]
#[ignore = "wide"]
fn writers_go_on_when_the_agents_whole_container_is_killed_during_a_freeze() {
    let scene = Scene::alone("frozen");
    let restart_agent = || {
        scene.run(
            "-n mountwright delete pods -l app.kubernetes.io/component=agent --field-selector=spec.nodeName=node2",
        );
        scene.await_mountwright();
    };
    scene.on_host("modprobe dm_snapshot; rmmod dm_snapshot; cat /proc/sys/kernel/modprobe > /run/modprobe; echo /bin/false > /proc/sys/kernel/modprobe");
    restart_agent();
    scene.put(scene.claim_on("node2", "data", "400Mi", json!({})));
    let ledger = scene.start_ledger("data", "node2");
    scene.sh("data", "yes | dd of=/data/large bs=1M count=300 iflag=fullblock conv=fsync");
    scene.put(json!({"apiVersion": API, "kind": "VolumeSnapshotClass", "metadata": {"name": "patient"},
        "driver": "csi.mountwright.dev", "deletionPolicy": "Delete", "parameters": {"maxPause": "1h"}}));

    // Kubelet is stopped, so that the agent stays dead. The image appears only after the freeze.
    let agent = scene.process(&scene.host(), "agent").unwrap();
    let volumes = format!("{}/volumes", scene.directory());
    let script = format!(
        "until ls {volumes} | grep -q ^snap-; do sleep 0.05; done
         pkill -STOP -x kubelet; pgrep -f thaw-guard > /dev/null; kill -KILL {agent}"
    );
    let killer = scene.host().command("sh").args(["-ec", &script]).spawn().unwrap();
    scene.put(merged(scene.snapshot("s", "data"), json!({"spec": {"volumeSnapshotClassName": "patient"}})));
    let killed = killer.wait(lab::LONG_DEADLINE).unwrap();
    assert!(killed.status.success(), "{killed:?}");
    ledger.await_round().unwrap();
    assert_eq!(scene.process(&scene.host(), "agent"), None);
    assert!(
        !scene
            .on_host(&format!("ls {volumes}"))
            .lines()
            .any(|file| file.starts_with("snap-") && file.ends_with(".img"))
    );

    // The next agent has the layer, and says what the volume needs to get it.
    scene.on_host("cat /run/modprobe > /proc/sys/kernel/modprobe; pkill -CONT -x kubelet");
    assert_eq!(scene.local_snapshot("s")["status"]["method"], "Freeze");
    let volume = scene.volume_of("data");
    eventually("the volume to say so", || {
        let status = scene.object(&format!("localvolume/{volume}"))?["status"].to_string();
        anyhow::ensure!(status.contains("RestageNeeded"), "{status}");
        Ok(())
    });
    assert_eq!(ledger.errors().unwrap(), "");
    scene.clear_snapshots();
    scene.run("delete volumesnapshotclass patient");
    scene.clear();
}
