//! Volumes and live mounts that the last release made, through an upgrade and a reboot.

mod common;

use anyhow::ensure;
use lab::{Cluster, Options, ledger::Mode, released, workspace};
use serde_json::json;

use crate::common::{Scene, backups::from_backup, bucket::Client, eventually, ledger::PAUSE, snapshots::from_snapshot};

const AT_ONCE: usize = 8;

fn start() -> Cluster {
    let image = released::image().unwrap();
    let cluster = Cluster::start(Options { quick_restarts: true, ..Options::new(env!("CARGO_BIN_EXE_lab")) }).unwrap();
    cluster.import_image(image).unwrap();
    cluster.import_image(lab::image::clients().unwrap()).unwrap();
    cluster.import_ledger().unwrap();
    let chart = released::tree().join("charts/mountwright");
    let install = cluster.command("helm").args(["install", "mountwright"]).arg(chart);
    let values = "--set=image.repository=mountwright,image.tag=dev,defaultPool.reserve=0";
    install.args(["-n", "mountwright", "--create-namespace", "--wait", values]).run().unwrap();
    cluster
}

fn upgrade(scene: &Scene) {
    let archive = scene.dir().join("next.tar");
    lab::image::export("mountwright:next", &archive).unwrap();
    scene.import_image(archive).unwrap();
    scene.upgrade_to("next");
}

#[test]
#[ignore = "wide"]
fn every_ledger_is_whole_after_an_upgrade_from_the_last_release_and_a_reboot() {
    let local = Scene::alone("local");
    local.class("xfs", json!({"parameters": {"csi.storage.k8s.io/fstype": "xfs"}}));
    local.put(local.claim("ext4", "64Mi", json!({})));
    local.put(local.claim("xfs", "300Mi", json!({"storageClassName": "xfs"})));
    local.put(local.claim("raw", "16Mi", json!({"volumeMode": "Block"})));
    let raw = local.ledger("raw", "node2");
    local.start(&local.ledger_pod("raw", raw.raw_pod_spec("raw", PAUSE)));
    let filesystems = ["ext4", "xfs"].map(|claim| (claim, local.start_ledger(claim, "node2")));

    let scenes =
        [("rclone", Client::Rclone), ("s3fs", Client::S3fs)].map(|(name, client)| (local.beside(name), client));
    let [rclone, s3fs] = scenes.each_ref().map(|(scene, client)| {
        let example = workspace::example_in(&released::tree(), client.example()).unwrap();
        // Otherwise each rename of the ledger would meet its file's upload, and rclone can then leave the old name.
        let example = example.replace("--vfs-write-back=0s", "--vfs-write-back=1s");
        (scene, scene.bucket_from(&example, *client, &[]), scene.start_ledger("data", "node2"))
    });
    let ledgers = [&raw, &filesystems[0].1, &filesystems[1].1, &rclone.2, &s3fs.2];
    let all_write = || ledgers.iter().for_each(|ledger| ledger.await_round().unwrap());

    let containers = "get pods -A -l app.kubernetes.io/component!=agent,app.kubernetes.io/component!=controller -o jsonpath={..containerID}";
    let before = local.run(containers);
    let errors = || ledgers.map(|ledger| ledger.errors().unwrap());
    let errors_before = errors();
    upgrade(&local);
    all_write();
    assert_eq!(local.run(containers), before, "a workload or a helper has restarted");
    assert_eq!(errors(), errors_before);

    // The release has staged these, and they have not been staged since.
    for (claim, ledger) in &filesystems {
        let steps = local.snapshot_ledger(claim, claim, ledger);
        let copy = format!("{claim}-copy");
        local.put(local.claim(&copy, "300Mi", from_snapshot(claim)));
        local.start_reader(&copy, &[&copy], false);
        local.sh(&copy, &ledger.copy_judge(&format!("/{copy}"), &steps));
        local.run(&format!("delete pod/{copy} pvc/{copy}"));
    }
    let _store = local.store();
    let (claim, ledger) = &filesystems[0];
    let least = ledger.acknowledged().unwrap();
    local.take_backup("b", claim);
    let steps = least..=ledger.acknowledged().unwrap();
    local.put(local.claim("back", "64Mi", from_backup("b")));
    local.start_reader("back", &["back"], false);
    local.sh("back", &ledger.copy_judge("/back", &steps));
    local.run("delete pod/back pvc/back");
    local.clear_backups();
    local.put(local.snapshot("raw", "raw"));
    local.await_snapshot_error("raw", &["a raw block volume in use", "stop "]);
    local.clear_snapshots();

    // The release's keeper is repaired by the new agent, and hands over to a new keeper under a writer.
    let (scene, bucket, ledger) = &s3fs;
    bucket.kill_client();
    scene.await_repairs("data", 1);
    let old = scene.helpers().remove(0);
    ledger.set(Mode::Hold).unwrap();
    scene.run(&format!("-n mountwright delete pod {old} --wait=false"));
    scene.await_filesystem("has a file open for writing");
    ledger.await_round().unwrap();
    ledger.set(Mode::Write).unwrap();
    bucket.await_successor_of(&old);

    // The release's rclone leaves a file in its cache that it could not upload.
    let (scene, bucket, ledger) = &rclone;
    ledger.set(Mode::Rest).unwrap();
    eventually("its uploads", || bucket.minio.judge(ledger, &bucket.place_of("data"))?.map(drop));
    bucket.user("disable", "user0");
    scene.sh("data", "echo cached > /data/unsent");
    let helper = scene.helpers().remove(0);
    eventually("its upload to fail", || {
        let log = scene.try_run(&format!("-n mountwright logs {helper}"))?;
        ensure!(log.contains("unsent"), "{log}");
        Ok(())
    });
    local.host().stop().unwrap();
    bucket.user("enable", "user0");
    local.host().start().unwrap();
    ledger.set(Mode::Write).unwrap();
    all_write();

    filesystems.iter().for_each(|(claim, ledger)| local.assert_whole_on_disk(ledger, claim, "node2"));
    raw.set(Mode::Rest).unwrap();
    let image = format!("{}/volumes/{}.img", local.directory(), local.volume_of("raw"));
    raw.judge_by(&local.host(), &format!("judge {image}")).unwrap().unwrap();
    for (scene, bucket, ledger) in [&rclone, &s3fs] {
        scene.run("delete pod data");
        bucket.await_no_helper();
        bucket.assert_whole(ledger, "data");
    }
    assert_eq!(rclone.1.read("unsent").unwrap(), "cached\n");
    local.clear();
}
