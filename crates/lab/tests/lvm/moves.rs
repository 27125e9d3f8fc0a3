//! Moves on a node that has device-mapper, and an NFS client.

use serde_json::{Value, json};

use crate::{
    common::{Scene, eventually, ledger::PAUSE, moves::to_node, until},
    snapshots::use_lvm,
};

/// The ledger of `data` on the guest, in a StatefulSet. Its judge is its own next pod, which has a fresh mount.
fn start_ledger(scene: &Scene) -> lab::ledger::Ledger {
    let ledger = scene.ledger("data", "node2");
    scene.put(scene.stateful_set("data", ledger.pod_spec("data", PAUSE)));
    ledger.await_round().unwrap();
    ledger
}

#[track_caller]
fn assert_whole(scene: &Scene, ledger: &lab::ledger::Ledger) {
    ledger.await_round().unwrap();
    let judge = format!("/ledger judge {} /data {}", ledger.name, ledger.acknowledged().unwrap());
    assert_eq!(
        lab::wait_for("the pod", || scene.exec(scene.name, "data-0", &judge).map(Some)).unwrap().trim(),
        "whole"
    );
    assert_eq!(ledger.errors().unwrap(), "");
}

#[test]
#[ignore = "wide"]
fn a_volume_goes_from_each_type_of_pool_to_the_next_with_its_changes_tracked() {
    let scene = Scene::alone("pooltypes");
    let [thick, thin] = ["movethick", "movethin"].map(|name| scene.beside(name));
    use_lvm(&thick, Value::Null);
    use_lvm(&thin, json!({"pool": "pool"}));
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    let ledger = start_ledger(&scene);
    for class in [thick.name, thin.name, scene.name] {
        let spec = json!({"claimName": "data", "storageClassName": class, "pods": "Evict", "keepOriginal": "0s"});
        let status = scene.carry_out(&format!("volumemove/{class}"), spec);
        assert_eq!(status["progress"]["tracked"], true);
        assert_eq!(scene.local_volume_of("data")["spec"]["pool"], class);
        assert_whole(&scene, &ledger);
    }
    scene.clear_moves();
    scene.await_no_transfer();
    until("the groups to be empty", || {
        Ok(scene.volumes_in(thick.name).is_empty() && scene.volumes_in(thin.name) == ["pool"])
    });
}

#[test]
#[ignore = "wide"]
fn a_shared_volume_moves_under_its_nfs_clients_and_keeps_its_address() {
    let scene = Scene::alone("shared-move");
    scene.put(scene.claim_on("node1", "data", "32Mi", json!({"accessModes": ["ReadWriteMany"]})));
    let ledger = start_ledger(&scene);
    scene.share("all", json!({"clients": ["0.0.0.0/0"], "rootSquash": false}));
    scene.await_share("all", "Serving");
    let endpoints = || scene.object("nfsshare/all").unwrap()["status"]["endpoints"].take();
    let before = endpoints();
    for node in ["node2", "node1"] {
        scene.carry_out(&format!("volumemove/{node}"), to_node("data", node));
        assert_eq!(scene.local_volume_of("data")["spec"]["node"], node);
        assert_whole(&scene, &ledger);
        scene.await_share("all", "Serving");
        assert_eq!(endpoints(), before);
    }
    eventually("an outsider to read it", || scene.as_outsider("all", "test -s log").map(drop));
    scene.run("delete nfsshare all");
    scene.clear_moves();
    scene.await_no_transfer();
}

#[test]
#[ignore = "wide"]
fn an_nfs_volume_is_imported() {
    let server = Scene::alone("nfs-origin");
    let scene = server.beside("nfs-import");
    server.put(server.claim_on("node1", "data", "32Mi", json!({})));
    server.share("all", json!({"clients": ["0.0.0.0/0"], "rootSquash": false}));
    server.await_share("all", "Serving");
    let endpoint = server.object("nfsshare/all").unwrap()["status"]["endpoints"][0].take();
    let nfs = json!({"server": endpoint["host"], "path": endpoint["path"]});
    let options = ["vers=4.2".into(), format!("addr={}", endpoint["host"].as_str().unwrap())];
    scene.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "nfs-import-data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "32Mi"}, "nfs": nfs, "mountOptions": options}}));
    scene.put(scene.claim("data", "32Mi", json!({"storageClassName": "", "volumeName": "nfs-import-data"})));
    let ledger = start_ledger(&scene);
    let status =
        scene.carry_out("volumemove/m", json!({"claimName": "data", "storageClassName": scene.name, "pods": "Evict"}));
    assert_whole(&scene, &ledger);
    assert_eq!(scene.local_volume_of("data")["spec"]["node"], "node2");
    scene.clear_import(&status);
    server.run("delete nfsshare all");
    server.clear();
}
