//! Moves and restores between file pools on ext4, where each pass compares all that is in use.

use serde_json::{Value, json};

use crate::common::{
    Scene,
    moves::{linger_on_request, to_node},
    snapshots::{from_claim, from_snapshot},
    until,
};

fn identity(scene: &Scene, claim: &str) -> [Value; 2] {
    let mut claim = scene.object(&format!("pvc/{claim}")).unwrap();
    [claim["metadata"]["uid"].take(), claim["spec"].take()]
}

#[test]
fn a_pods_claims_move_together_under_a_writer_and_then_grow_and_change_pools() {
    let scene = Scene::shared("moving");
    let other = scene.beside("moving-other");
    let xfs = json!({"allowVolumeExpansion": true, "parameters": {"csi.storage.k8s.io/fstype": "xfs"}});
    scene.class("moving-xfs", xfs);
    scene.put(scene.claim_on("node2", "data", "300Mi", json!({"storageClassName": "moving-xfs"})));
    scene.put(scene.claim_on("node2", "raw", "16Mi", json!({"volumeMode": "Block"})));
    let ledger = scene.start_roaming_ledger("data", "node2", |spec| {
        spec["containers"][0]["volumeDevices"] = json!([{"name": "raw", "devicePath": "/raw"}]);
        spec["volumes"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "raw", "persistentVolumeClaim": {"claimName": "raw"}}));
    });
    let sum = scene.sh("data-0", "head -c 3M /dev/urandom | dd of=/raw bs=1M seek=5 conv=fsync; md5sum < /raw");
    let before = identity(&scene, "data");

    let status = scene.carry_out("volumemove/there", json!({"claimName": "data", "pods": "Evict"}));
    assert_eq!(
        [&status["sourceNodeName"], &status["nodeName"], &status["originals"][1]["claimName"]],
        ["node2", "node1", "raw"]
    );
    assert!(status["stoppedMilliseconds"].is_u64() && status["progress"]["sent"] != "0", "{status}");
    scene.assert_goes_on_at(&ledger, "data", "node1");
    assert_eq!(scene.sh("data-0", "md5sum < /raw"), sum);
    assert_eq!(identity(&scene, "data"), before);

    // The original is kept, and takes no pod even through a PersistentVolume of its own.
    scene.await_images("node2", 2);
    let attributes = json!({"node": "node2", "pool": scene.name, "directory": scene.directory()});
    let handle = &status["originals"][0]["id"];
    let csi = json!({"driver": "csi.mountwright.dev", "fsType": "xfs", "volumeHandle": handle, "volumeAttributes": attributes});
    scene.put(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "moving-old"},
        "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "300Mi"}, "csi": csi}}));
    scene.put(scene.claim("old", "300Mi", json!({"storageClassName": "", "volumeName": "moving-old"})));
    scene.put(scene.pod_on_host("old", &["old"]));
    scene.await_warning("old", &["has been replaced by"]);
    scene.run("delete pod/old pvc/old pv/moving-old");

    scene.resize("data", "400Mi");
    scene.await_size("data", "400Mi");
    scene.carry_out("volumemove/pool", json!({"claimName": "data", "storageClassName": other.name, "pods": "Evict"}));
    scene.assert_goes_on_at(&ledger, "data", "node1");
    assert_eq!(scene.local_volume_of("data")["spec"]["pool"], other.name);
    assert!(scene.sh("data-0", "echo $(($(stat -fc '%b * %S' /data) >> 20))").parse::<u64>().unwrap() > 300);
    assert_eq!(ledger.errors().unwrap(), "");
    scene.clear_moves();
    other.clear();
}

#[test]
fn a_move_waits_for_its_pods_and_their_budget_and_can_be_cancelled_until_the_switch() {
    let scene = Scene::shared("patient");
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    let ledger = scene.start_roaming_ledger("data", "node2", linger_on_request);
    let pod = || scene.run("get pod data-0 -o jsonpath={.metadata.uid}{.metadata.deletionTimestamp}");
    let volume = || scene.object(&format!("pv/{}", scene.volume_of("data"))).unwrap()["spec"].take();
    let (first_pod, mut first_volume) = (pod(), volume());

    let waiting = json!({"claimName": "data", "nodeName": "node1", "bytesPerSecond": "1Mi"});
    scene.put(scene.request("volumemove/m", waiting));
    scene.await_phase("volumemove/m", "Waiting", "Stop pod data-0");
    scene.put(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"namespace": scene.name, "name": "all"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "data"}}}}));
    scene.run(&format!("patch volumemove m --type=merge -p {}", json!({"spec": {"pods": "Evict"}})));
    scene.await_phase("volumemove/m", "Waiting", "disruption budget");
    assert_eq!((pod(), volume()), (first_pod, first_volume.clone()));

    scene.set_lingering(&ledger, true);
    scene.run("delete pdb all");
    scene.await_phase("volumemove/m", "Stopping", "waiting for pod data-0 to stop");
    scene.run("delete volumemove m");
    until("the move to be undone", || Ok(scene.volume_replacements()?.is_empty()));
    scene.await_images("node1", 0);
    let mut given_back = volume();
    [&mut given_back, &mut first_volume].into_iter().for_each(|spec| spec["claimRef"]["resourceVersion"] = Value::Null);
    assert_eq!(given_back, first_volume);
    let lingering = pod();
    scene.set_lingering(&ledger, false);
    until("the next pod", || {
        Ok(!scene.try_run("get pod data-0 -o jsonpath={.metadata.uid}").map(|uid| lingering.contains(&uid))?)
    });
    scene.assert_goes_on_at(&ledger, "data", "node2");

    scene.put(scene.request("volumemove/m", json!({"claimName": "data", "nodeName": "node1"})));
    scene.await_phase("volumemove/m", "Waiting", "Stop pod data-0");
    scene.run("scale statefulset data --replicas=0");
    scene.await_phase("volumemove/m", "Succeeded", "on node node1");
    scene.run("scale statefulset data --replicas=1");
    scene.assert_goes_on_at(&ledger, "data", "node1");
    assert_eq!(ledger.errors().unwrap(), "");
    scene.clear_moves();
}

#[test]
#[ignore = "wide"]
fn a_claim_is_rolled_back_to_a_snapshot_of_another_node_and_then_to_what_that_replaced() {
    let scene = Scene::shared("rolled-back");
    scene.app_with_data(json!({}));
    scene.take_snapshot("before", "data");
    scene.sh("app", "echo later > /data/kept");
    scene.run("delete pod app");
    scene.carry_out("volumemove/m", to_node("data", "node1"));
    scene.put(scene.stateful_set("app", scene.pod("app", &["data"], json!({}))["spec"].take()));
    let before = identity(&scene, "data");
    let await_contents = |wanted: &str| {
        until(wanted, || Ok(scene.exec(scene.name, "app-0", "cat /data/kept")?.trim() == wanted));
    };
    await_contents("later");

    let back = |from: Value| json!({"claimName": "data", "from": from, "pods": "Evict"});
    let status = scene.carry_out("volumerestore/first", back(json!({"snapshotName": "before"})));
    await_contents("precious");
    scene.carry_out("volumerestore/second", back(json!({"originalId": status["originals"][0]["id"]})));
    await_contents("later");
    assert_eq!(identity(&scene, "data"), before);
    scene.await_images("node1", 3);
    scene.clear_snapshots();
    scene.clear_moves();
}

#[test]
fn a_restored_or_cloned_claim_lands_on_its_pods_node() {
    let scene = Scene::shared("following");
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    let ledger = scene.start_ledger("data", "node2");
    let of_snapshot = scene.snapshot_ledger("s", "data", &ledger);
    let before = ledger.acknowledged().unwrap();
    scene.put_all([
        scene.claim("restored", "48Mi", from_snapshot("s")),
        scene.claim("clone", "32Mi", from_claim("data")),
    ]);
    let mut reader =
        scene.pod("reader", &["restored", "clone"], json!({"nodeSelector": {"kubernetes.io/hostname": "node1"}}));
    reader["spec"]["containers"][0]["image"] = json!(lab::ledger::IMAGE);
    scene.start(&reader);
    scene.sh("reader", &ledger.copy_judge("/restored", &of_snapshot));
    scene.sh("reader", &ledger.copy_judge("/clone", &(before..=ledger.acknowledged().unwrap())));
    assert!(scene.sh("reader", "echo $(($(stat -fc '%b * %S' /restored) >> 20))").parse::<u64>().unwrap() > 32);
    // The clone's own snapshot goes by itself.
    scene.await_images("node2", 2);
    scene.clear_snapshots();
    scene.clear();
}

#[test]
fn a_move_that_cannot_be_done_says_why_and_stops_nothing() {
    let scene = Scene::shared("unmoved");
    let closed = scene.beside("unmoved-closed");
    closed.pool(json!({"allowedNamespaces": {"matchLabels": {"team": "other"}}}));
    scene.limit(["24Mi", "1Gi"]);
    scene.app_with_data(json!({}));
    scene.put(scene.claim_on("node2", "idle", "32Mi", json!({})));
    scene.volume_of("idle");
    let cases = [
        ("pinned", to_node("data", "node1"), "pod app could not start there"),
        ("full", to_node("idle", "node1"), "has 24Mi free there"),
        ("closed", json!({"claimName": "idle", "storageClassName": closed.name}), "may not use StoragePool"),
        ("absent", to_node("dta", "node1"), "claim dta does not exist"),
    ];
    scene.put_all(cases.iter().map(|(name, spec, _)| scene.request(&format!("volumemove/{name}"), spec.clone())));
    for (name, _, words) in cases {
        scene.await_phase(&format!("volumemove/{name}"), "Failed", words);
    }
    for (what, spec, words) in [
        ("volumemove/bad", json!({"claimName": "data", "keepOriginal": "30d"}), "such as 24h"),
        ("volumemove/bad", json!({"claimName": "data", "keepOriginal": "721h"}), "such as 24h"),
        ("volumemove/full", to_node("idle", "node2"), "nodeName is fixed"),
        (
            "volumerestore/bad",
            json!({"claimName": "data", "from": {}}),
            "one of snapshotName, backupName and originalId",
        ),
    ] {
        let error = scene.api().apply(&scene.request(what, spec)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert_eq!(scene.sh("app", "cat /data/kept"), "precious");
    scene.clear_moves();
}

#[test]
#[ignore = "wide"]
fn a_scaled_down_stateful_sets_claims_move_together_and_their_originals_outlast_the_request() {
    let scene = Scene::shared("scaled-down");
    let mut set = scene.stateful_set("db", scene.pod("db", &["data", "log"], json!({}))["spec"].take());
    set["spec"]["template"]["spec"]["volumes"] = json!([]);
    set["spec"]["volumeClaimTemplates"] = ["data", "log"].map(|name| scene.claim(name, "32Mi", json!({}))).into();
    scene.put_all(["data-db-0", "log-db-0"].map(|name| scene.claim_on("node2", name, "32Mi", json!({}))));
    scene.put(set);
    scene.await_pod("db-0");
    scene.sh("db-0", "echo rows > /data/kept; echo entries > /log/kept");
    scene.run("scale statefulset db --replicas=0");
    until("the pod to go", || Ok(scene.try_run("get pods -o name")?.is_empty()));

    scene.carry_out("volumemove/m", json!({"claimName": "data-db-0", "nodeName": "node1"}));
    assert_eq!(scene.local_volume_of("log-db-0")["spec"]["node"], "node1");
    scene.run("scale statefulset db --replicas=1");
    scene.await_pod("db-0");
    assert_eq!(scene.sh("db-0", "cat /data/kept /log/kept"), "rows\nentries");

    scene.run("delete volumemove m");
    scene.await_images("node2", 2);
    for replacement in scene.volume_replacements().unwrap() {
        let name = replacement["metadata"]["name"].as_str().unwrap();
        scene.run(&format!("patch volumereplacement {name} --type=merge -p {}", json!({"spec": {"keepSeconds": 0}})));
    }
    scene.await_images("node2", 0);
    scene.clear_moves();
}

#[test]
#[ignore = "wide"]
fn postgresql_moves_to_the_other_node_and_back_with_all_that_it_has_committed() {
    Scene::alone("postgresql-moved").assert_postgresql_moves();
}
