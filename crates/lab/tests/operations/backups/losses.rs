//! What a backup is for: a disk or a node that is gone for good.

use serde_json::json;

use crate::common::{Scene, eventually, until};

#[test]
#[ignore = "wide"]
fn a_claim_comes_back_on_another_node_when_its_disk_is_dead() {
    let scene = Scene::alone("dead-disk");
    let _minio = scene.store();
    scene.app_with_data(json!({}));
    scene.take_backup("b", "data");
    scene.run("delete pod app");
    scene.on_host(&format!("mv {0} {0}-dead", scene.directory()));
    let reason = || scene.local_volume_of("data")["status"]["conditions"][0]["reason"].take();
    until("the volume to say so", || Ok(reason() == "PoolUnavailable"));
    scene.await_answer("rollback -n dead-disk data --backup=b --yes", 1, &["if its disk is dead, delete the claim"]);

    scene.run("delete pvc data");
    assert!(
        scene.command_says("restore -n dead-disk data --repository=dead-disk --yes").contains("restored on node node1")
    );
    scene.recreate_and_read(&scene.pod("app", &["data"], json!({})));
    scene.on_host(&format!("mv -T {0}-dead {0}", scene.directory()));
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_claim_is_restored_in_place_when_its_node_is_gone() {
    let scene = Scene::alone("dead-node");
    let _minio = scene.store();
    scene.app_with_data(json!({}));
    scene.take_backup("b", "data");
    let uid = scene.run("get pvc data -o jsonpath={.metadata.uid}");
    scene.host().stop().unwrap();
    scene.run("delete node node2");
    until("its pod to go", || Ok(scene.list("pods")?.is_empty()));
    scene.command_says("rollback -n dead-node data --backup=b --yes");
    scene.recreate_and_read(&scene.pod("app", &["data"], json!({})));
    assert_eq!(scene.run("get pvc data -o jsonpath={.metadata.uid}"), uid);

    scene.host().start().unwrap();
    eventually("the node", || scene.object("node/node2").map(drop));
    scene.await_pool(scene.name);
    scene.clear_backups();
    scene.clear_moves();
    scene.await_health();
}
