//! What a backup is for: a disk, a node or an etcd that is gone for good.

use lab::{minio::Minio, relay::Relay};
use serde_json::json;

use super::SUMS;
use crate::{
    common::{Scene, eventually, until},
    install,
};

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
fn a_pods_claims_are_restored_in_place_when_their_node_is_gone() {
    let scene = Scene::alone("dead-node");
    let _minio = scene.store();
    let claims = ["data", "log"];
    scene.put_all(claims.map(|claim| scene.claim_on("node2", claim, "32Mi", json!({}))));
    scene.put(scene.stateful_set("app", scene.pod("app", &claims, json!({}))["spec"].take()));
    scene.await_pod("app-0");
    for claim in claims {
        scene.sh("app-0", &format!("echo {claim} > /{claim}/kept"));
        scene.take_backup(claim, claim);
    }
    let uids = scene.run("get pvc -o jsonpath={..metadata.uid}");
    scene.host().stop().unwrap();
    scene.run("delete node node2");
    until("its pod to be made again", || Ok(scene.object("pod/app-0")?["spec"]["nodeName"].is_null()));
    for claim in claims {
        scene.command_says(&format!("rollback -n dead-node {claim} --backup={claim} --yes"));
    }
    scene.await_pod("app-0");
    assert_eq!(scene.sh("app-0", "cat /data/kept /log/kept"), "data\nlog");
    assert_eq!(scene.run("get pvc -o jsonpath={..metadata.uid}"), uids);

    scene.host().start().unwrap();
    eventually("the node", || scene.object("node/node2").map(drop));
    scene.await_pool(scene.name);
    scene.clear_backups();
    scene.clear_moves();
    scene.await_health();
}

#[test]
#[ignore = "wide"]
fn a_backup_that_loses_its_cluster_leaves_no_view_and_its_volume_is_recovered_and_backed_up_again() {
    let scene = Scene::alone("forgotten");
    scene.app_with_data(json!({}));
    let minio = Minio::start(&scene, "http", "backups").unwrap();
    let relay = Relay::start(&scene, minio.port).unwrap();
    let repository = json!({"url": format!("s3:{}/backups", relay.url)});
    scene.open_repository(repository.clone());
    let id = scene.take_backup("whole", "data")["backupId"].take();
    let saved = scene.sh("app", &format!("cd /data; {SUMS}"));
    scene.sh("app", "dd if=/dev/urandom of=/data/later bs=64k count=16 iflag=fullblock conv=fsync");
    relay.hold_after(1, &["PUT"]);
    scene.begin_backup("cut", "data");
    until("its first data", || Ok(relay.held().is_some()));

    scene.lose_etcd(["node1", "node2"]);
    relay.release();
    install(&scene, &[]);
    scene.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": scene.name}}));
    scene.set_up();
    scene.await_no_view();
    scene.await_orphans(1);
    scene.operate("recover --yes");
    scene.put(scene.claim("data", "32Mi", json!({})));
    scene.recreate_and_read(&scene.pod("app", &["data"], json!({})));

    // The lost run's lock is still there, and holds up neither a backup nor a restore.
    assert_ne!(minio.mc("find lab/backups --path=*locks/*").unwrap(), "");
    scene.open_repository(repository);
    assert_eq!(Vec::from_iter(scene.stored_backups().iter().map(|stored| &stored["subject"]["id"])), [&id]);
    scene.put(scene.backup("whole", json!({"backupId": id})));
    assert_eq!(scene.read_restored("whole", "whole", SUMS), saved);
    scene.assert_round_trip("again");
    scene.clear_backups();
    scene.run(&format!(
        "patch pv {} -p {}",
        scene.volume_of("data"),
        json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    ));
    scene.clear();
}
