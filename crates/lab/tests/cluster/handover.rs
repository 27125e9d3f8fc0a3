//! A bucket's ledger through all that replaces its client on purpose.

use anyhow::ensure;
use lab::ledger::{Ledger, Mode};
use serde_json::json;

use crate::common::{
    Scene,
    bucket::{Bucket, Client},
    eventually,
    ledger::PAUSE,
};

/// Does what calls for a new client while the writer keeps its log open, and waits until that has taken over.
fn replace_under_an_open_file(scene: &Scene, bucket: &Bucket, ledger: &Ledger, cause: impl FnOnce(&str)) {
    let old = scene.helpers().remove(0);
    let before = scene.replacements("data");
    ledger.set(Mode::Hold).unwrap();
    ledger.await_round().unwrap();
    cause(&old);
    // If the pod were moved now, the judge would have the last word.
    eventually("the new client to be there", || {
        let status = scene.filesystem_status()?;
        ensure!(status.contains("has a file open for writing") || scene.replacements("data") > before, "{status}");
        Ok(())
    });
    ledger.await_round().unwrap();
    ledger.set(Mode::Write).unwrap();
    bucket.await_successor_of(&old);
}

/// Every fourth change comes while a file is open for writing. Each old key is revoked as soon as its helper has gone.
fn change_keys(scene: &Scene, bucket: &Bucket, ledger: &Ledger, times: usize) {
    for change in 1..=times {
        let user = format!("user{change}");
        if change % 4 == 1 {
            replace_under_an_open_file(scene, bucket, ledger, |_| bucket.give_keys_of(&user));
        } else {
            let old = scene.helpers().remove(0);
            bucket.give_keys_of(&user);
            bucket.await_successor_of(&old);
        }
        bucket.user("remove", &format!("user{}", change - 1));
    }
}

fn renew_helper(scene: &Scene, bucket: &Bucket, ledger: &Ledger) {
    let delete = |old: &str| drop(scene.run(&format!("-n mountwright delete pod {old} --wait=false")));
    replace_under_an_open_file(scene, bucket, ledger, delete);
}

fn start(scene: &Scene, client: Client) -> (Bucket<'_>, Ledger) {
    let bucket = scene.bucket(client, &[]);
    scene.edit_fuse(json!({"credentials": "Swap", "flushPeriodSeconds": 0}));
    (bucket, scene.start_ledger("data", "node2"))
}

fn stop_and_judge(scene: &Scene, bucket: &Bucket, ledger: &Ledger) {
    scene.run("delete pod data");
    bucket.await_no_helper();
    bucket.assert_whole(ledger, "data");
}

fn survives_new_keys_and_a_new_helper(name: &'static str, client: Client) {
    let scene = Scene::shared(name);
    let (bucket, ledger) = start(&scene, client);
    change_keys(&scene, &bucket, &ledger, 2);
    renew_helper(&scene, &bucket, &ledger);
    ledger.set(Mode::Rest).unwrap();
    stop_and_judge(&scene, &bucket, &ledger);
    scene.await_warning("data", &["old keys", "must not be revoked yet"]);
    scene.clear_remote();
}

#[test]
fn s3fs_loses_nothing_to_new_keys_or_a_new_helper() {
    survives_new_keys_and_a_new_helper("swap-s3fs", Client::S3fs);
}

#[test]
fn rclone_loses_nothing_to_new_keys_or_a_new_helper() {
    survives_new_keys_and_a_new_helper("swap-rclone", Client::Rclone);
}

fn survives_everything(name: &'static str, client: Client) {
    let scene = Scene::alone(name);
    let (bucket, ledger) = start(&scene, client);
    change_keys(&scene, &bucket, &ledger, 20);
    renew_helper(&scene, &bucket, &ledger);
    println!("steps that failed, and were repeated: {:?}", ledger.errors().unwrap());

    ledger.set(Mode::Hold).unwrap();
    ledger.await_round().unwrap();
    scene.run("drain node2 --ignore-daemonsets --force --timeout=3m");
    bucket.assert_whole(&ledger, "data");
    scene.run("uncordon node2");

    // The pod goes while its file is on a link that needs half a minute for it.
    scene.start(&scene.ledger_pod("data", ledger.pod_spec("data", PAUSE)));
    ledger.await_round().unwrap();
    scene.on_host("tc qdisc add dev eth0 root tbf rate 2mbit burst 64k latency 200ms");
    let acknowledged = scene.sh(
        "data",
        "yes | head -c 8m > /tmp/large; dd if=/tmp/large of=/data/large bs=1M conv=fsync && wc -c < /tmp/large",
    );
    let slow = "timeout 60 dd if=/tmp/large of=/data/second bs=1M conv=fsync > /dev/null 2>&1 & until [ -s /data/second ]; do usleep 10000; done";
    scene.sh("data", slow);
    stop_and_judge(&scene, &bucket, &ledger);
    scene.on_host("tc qdisc delete dev eth0 root");
    assert!(bucket.read("large").unwrap() == "y\n".repeat(acknowledged.parse::<usize>().unwrap() / 2));
    scene.clear_remote();
    scene.await_mountwright();
}

#[test]
#[ignore = "wide"]
fn s3fs_loses_nothing_through_twenty_changes_of_keys_a_renewal_a_drain_and_a_slow_upload() {
    survives_everything("long-s3fs", Client::S3fs);
}

#[test]
#[ignore = "wide"]
fn rclone_loses_nothing_through_twenty_changes_of_keys_a_renewal_a_drain_and_a_slow_upload() {
    survives_everything("long-rclone", Client::Rclone);
}

#[test]
#[ignore = "wide"]
fn rclone_gets_new_keys_although_a_reader_keeps_a_changed_file_open_in_a_cache_that_is_an_empty_dir() {
    let scene = Scene::shared("followed");
    let bucket = scene.bucket(Client::Rclone, &["--cache-dir=/cache"]);
    let container = json!({"name": "client", "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]});
    let template = json!({"spec": {"containers": [container], "volumes": [{"name": "cache", "emptyDir": {}}]}});
    scene.edit_fuse(json!({"credentials": "Swap", "flushPeriodSeconds": 0, "podTemplate": template}));
    scene.start(&scene.pod_on_host("app", &["data"]));
    let follow = "exec 3< /data/log; read line <&3; sleep inf > /dev/null 2>&1 &";
    scene.sh("app", &format!("echo 1 > /data/log; {follow} echo 2 >> /data/log"));
    // With a call under way at every moment, it cannot be paused either.
    scene.sh("app", "for _ in 1 2 3; do while :; do : < /data/log; done > /dev/null 2>&1 & done");
    let old = scene.helpers().remove(0);
    bucket.give_keys_of("user1");
    bucket.await_successor_of(&old);
    eventually("the upload", || {
        let log = bucket.read("log")?;
        ensure!(log == "1\n2\n", "{log:?}");
        Ok(())
    });
    scene.clear_remote();
}

#[test]
fn a_client_for_each_volume_leaves_the_others_open_files_alone() {
    let scene = Scene::shared("per-volume");
    let example = lab::workspace::example(Client::Rclone.example()).unwrap();
    let example = example.replace("  fuse:\n", "  fuse:\n    isolation: PerVolume\n");
    let bucket = scene.bucket_from(&example, Client::Rclone, &[]);
    scene.edit_fuse(json!({"flushPeriodSeconds": 0}));
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.sh("app", "mkfifo /tmp/lines; cat <> /tmp/lines >> /data/log 2> /dev/null &");
    let append = |line: u8| {
        scene.sh(
            "app",
            &format!(
                "echo {line} > /tmp/lines; until [ $(stat -c %s /data/log) = {} ]; do usleep 10000; done",
                line * 2
            ),
        );
    };
    append(1);
    scene.put(scene.claim("other", "1Gi", json!({"accessModes": ["ReadWriteMany"]})));
    scene.start(&scene.pod_on_host("other", &["other"]));
    assert_eq!(scene.helpers().len(), 2);
    append(2);
    // A second client on its cache would have uploaded the first line, and marked the file as clean.
    bucket.kill_client();
    scene.await_repairs("app", 1);
    scene.run("delete pods app other");
    bucket.await_no_helper();
    assert_eq!(bucket.read("log").unwrap(), "1\n2\n");
    scene.clear_remote();
}
