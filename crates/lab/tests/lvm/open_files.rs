//! Open files that survive their client, on the guest's kernel. The front needs nothing that Linux 6.1 lacks.

use serde_json::json;

use crate::common::{Scene, bucket::Client, front::Fronted, jobs::Work};

const KILLS: u64 = 5;

fn survives_kills(fronted: &Fronted) {
    let mut work = Work::start(fronted);
    work.kill_client(KILLS);
    work.finish();
}

/// It runs alone, because the jobs keep an emulated node busy.
#[test]
#[ignore = "wide"]
fn jobs_survive_kills_of_bindfs_and_of_rclone_on_each_kernel() {
    let scene = Scene::alone("held-bindfs");
    scene.on_host("modprobe fuse");
    survives_kills(&scene.fronted_bindfs(json!({})));
    let other = scene.beside("held-rclone");
    survives_kills(&other.fronted_bucket(Client::Rclone, json!({})));
}
