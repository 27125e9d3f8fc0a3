//! For each client, which call puts a write on the backend. The front makes that neither sooner nor later.

use serde_json::json;

use crate::common::{Scene, bucket::Client};

fn write_to_a_new_file(scene: &Scene) {
    scene.start_caller(scene.pod_on_host("app", &["data"]));
    scene.calls(&["open log /data/log create", "write log one"]);
}

#[test]
#[ignore = "wide"]
fn bindfs_has_stored_a_write_when_it_returns() {
    let scene = Scene::shared("durable-bindfs");
    let fronted = scene.fronted_bindfs(json!({}));
    write_to_a_new_file(&scene);
    assert_eq!(fronted.stored("log").unwrap(), "one");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn s3fs_has_stored_a_write_when_fsync_or_close_returns() {
    let scene = Scene::shared("durable-s3fs");
    let fronted = scene.fronted_bucket(Client::S3fs, json!({}));
    write_to_a_new_file(&scene);
    assert_eq!(fronted.stored("log").unwrap_or_default(), "");
    scene.call("sync log");
    assert_eq!(fronted.stored("log").unwrap(), "one");
    scene.call("write log -two");
    assert_eq!(fronted.stored("log").unwrap(), "one");
    scene.call("close log");
    assert_eq!(fronted.stored("log").unwrap(), "one-two");
    fronted.clear();
}

#[test]
#[ignore = "wide"]
fn rclone_stores_a_write_only_after_close_and_a_crash_in_between_loses_nothing() {
    let scene = Scene::shared("durable-rclone");
    let fronted = scene.fronted_bucket(Client::Rclone, json!({}));
    write_to_a_new_file(&scene);
    scene.call("sync log");
    // This shows when an upload that began at the `fsync` would have ended.
    scene.sh("app", "printf later > /data/later");
    fronted.await_stored("later", "later");
    assert_eq!(fronted.stored("log").unwrap_or_default(), "");
    scene.call("close log");
    fronted.await_stored("log", "one");

    // The kill comes within the second for which rclone holds back a closed file.
    scene.calls(&["open log /data/log append", "write log -two", "close log"]);
    fronted.signal_client("KILL");
    fronted.await_stored("log", "one-two");
    fronted.clear();
}
