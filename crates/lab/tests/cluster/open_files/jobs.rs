//! Real programs with open files, through kills of each client and changes of its keys.

use serde_json::json;

use crate::common::{Scene, bucket::Client, front::Fronted, jobs::Work};

fn survives(fronted: &Fronted, kills: u64, key_changes: u64) {
    let mut work = Work::start(fronted);
    work.change_keys(key_changes);
    work.kill_client(kills);
    work.finish();
}

#[test]
fn jobs_on_bindfs_survive_kills_and_a_new_helper() {
    survives(&Scene::shared("jobs-bindfs").fronted_bindfs(json!({})), 5, 1);
}

#[test]
fn jobs_on_rclone_survive_kills_and_new_keys() {
    survives(&Scene::shared("jobs-rclone").fronted_bucket(Client::Rclone, json!({})), 5, 1);
}

#[test]
fn jobs_on_s3fs_survive_kills_and_new_keys() {
    survives(&Scene::shared("jobs-s3fs").fronted_bucket(Client::S3fs, json!({})), 5, 1);
}

#[test]
#[ignore = "wide"]
fn jobs_on_bindfs_survive_100_kills() {
    survives(&Scene::shared("kills-bindfs").fronted_bindfs(json!({})), 100, 0);
}

#[test]
#[ignore = "wide"]
fn jobs_on_rclone_survive_100_kills() {
    survives(&Scene::shared("kills-rclone").fronted_bucket(Client::Rclone, json!({})), 100, 0);
}

#[test]
#[ignore = "wide"]
fn jobs_on_s3fs_survive_100_kills() {
    survives(&Scene::shared("kills-s3fs").fronted_bucket(Client::S3fs, json!({})), 100, 0);
}

#[test]
#[ignore = "wide"]
fn jobs_on_bindfs_survive_20_new_helpers() {
    survives(&Scene::shared("keys-bindfs").fronted_bindfs(json!({})), 0, 20);
}

#[test]
#[ignore = "wide"]
fn jobs_on_rclone_survive_20_changes_of_keys() {
    survives(&Scene::shared("keys-rclone").fronted_bucket(Client::Rclone, json!({})), 0, 20);
}

#[test]
#[ignore = "wide"]
fn jobs_on_s3fs_survive_20_changes_of_keys() {
    survives(&Scene::shared("keys-s3fs").fronted_bucket(Client::S3fs, json!({})), 0, 20);
}
