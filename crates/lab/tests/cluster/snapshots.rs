//! Snapshots and clones in a file pool on ext4, on a cluster with no snapshot-controller.

use serde_json::{Value, json};

use crate::common::{
    Scene, merged,
    snapshots::{API, from_claim, from_snapshot},
    until,
};

/// Starts a pod on a new claim with this spec, and reads the file that `app_with_data` has written.
#[track_caller]
fn assert_copy_has_the_data(scene: &Scene, name: &str, spec: Value) {
    scene.put(scene.claim_on("node2", name, "32Mi", spec));
    scene.start(&scene.pod(name, &[name], json!({})));
    assert_eq!(scene.sh(name, &format!("cat /{name}/kept")), "precious");
}

fn snapshot_files(scene: &Scene) -> usize {
    scene.files("node2").unwrap().iter().filter(|file| file.starts_with("snap-")).count()
}

#[test]
fn the_ledger_is_whole_in_copies_of_ext4_and_xfs() {
    let scene = Scene::shared("copied");
    for filesystem in ["ext4", "xfs"] {
        scene.assert_copies_show_one_instant(filesystem, "Freeze");
    }
    scene.clear_snapshots();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn every_restore_of_postgresql_has_what_was_committed() {
    Scene::alone("postgresql").assert_postgresql_is_restored(5);
}

/// Velero's data mover gives the handle to a second content in its own namespace, and lets the first one go.
#[test]
fn veleros_sequence_reads_the_data_by_its_handle_alone_and_then_erases_it() {
    let scene = Scene::shared("backed-up");
    let velero = scene.beside("velero");
    scene.app_with_data(json!({}));
    scene.put(merged(scene.snapshot("first", "data"), json!({"spec": {"volumeSnapshotClassName": "mountwright"}})));
    let first = scene.await_snapshot("first");
    let first_name = first["metadata"]["name"].as_str().unwrap();
    scene.sh("app", "echo later > /data/kept");

    let pre_provisioned = |scene: &Scene, name: &str| {
        json!({"apiVersion": API, "kind": "VolumeSnapshot", "metadata": {"namespace": scene.name, "name": name},
            "spec": {"volumeSnapshotClassName": "mountwright", "source": {"volumeSnapshotContentName": "velero-second"}}})
    };
    velero.put(pre_provisioned(&velero, "second"));
    let uid = velero.object("volumesnapshot/second").unwrap()["metadata"]["uid"].take();
    scene.put(json!({"apiVersion": API, "kind": "VolumeSnapshotContent", "metadata": {"name": "velero-second"},
        "spec": {"driver": "csi.mountwright.dev", "deletionPolicy": "Delete", "volumeSnapshotClassName": "mountwright",
            "source": {"snapshotHandle": first["status"]["snapshotHandle"]},
            "volumeSnapshotRef": {"namespace": "velero", "name": "second", "uid": uid}}}));
    scene.run(&format!(
        "patch volumesnapshotcontent {first_name} --type=merge -p {}",
        json!({"spec": {"deletionPolicy": "Retain"}})
    ));
    scene.run("delete volumesnapshot first");
    scene.run(&format!("delete volumesnapshotcontent {first_name}"));
    assert_eq!(velero.await_snapshot("second")["status"]["creationTime"], first["status"]["creationTime"]);
    assert_copy_has_the_data(
        &velero,
        "mover",
        merged(from_snapshot("second"), json!({"accessModes": ["ReadOnlyMany"]})),
    );

    // The content is another namespace's.
    scene.put(pre_provisioned(&scene, "second"));
    scene.await_snapshot_error("second", &["is not meant for this snapshot"]);
    scene.put(scene.claim_on("node2", "taken", "32Mi", from_snapshot("second")));
    scene.await_warning("taken", &["is not meant for this snapshot"]);
    scene.run("delete pvc/taken volumesnapshot/second");

    assert_eq!(snapshot_files(&scene), 2);
    velero.clear_snapshots();
    assert_eq!(snapshot_files(&scene), 0);
    scene.clear_snapshots();
    velero.clear();
    scene.clear();
}

#[test]
fn volumes_snapshots_and_clones_go_in_any_order_and_at_any_moment() {
    let scene = Scene::shared("any-order");
    scene.app_with_data(json!({}));
    scene.run("delete pod app");
    scene.take_snapshot("idle", "data");
    assert_copy_has_the_data(&scene, "clone", from_claim("data"));

    // Each is deleted as soon as it has come a step further than the last.
    let has_content =
        |name: &str| scene.list("volumesnapshotcontents").map(|all| json!(all).to_string().contains(name));
    for name in ["any-order-unbound", "any-order-bound"] {
        scene.put(scene.snapshot(name, "data"));
        until("its content", || Ok(name.ends_with("unbound") || has_content(name)?));
        scene.run(&format!("delete volumesnapshot {name}"));
    }
    scene.put(scene.claim_on("node2", "unwanted", "32Mi", from_claim("data")));
    scene.run("delete pvc unwanted");

    scene.run("delete pvc data");
    // The claim is held before anything else, even for a snapshot that cannot be taken yet.
    let class = json!({"spec": {"volumeSnapshotClassName": "any-order"}});
    scene.put(merged(scene.snapshot("of-clone", "clone"), class));
    until("the claim to be held", || Ok(scene.object("pvc/clone")?.to_string().contains("pvc-as-source-protection")));
    scene.run("delete pod/clone pvc/clone --wait=false");
    scene.put(json!({"apiVersion": API, "kind": "VolumeSnapshotClass", "metadata": {"name": "any-order"},
        "driver": "csi.mountwright.dev", "deletionPolicy": "Delete"}));
    scene.await_snapshot("of-clone");
    scene.run("delete volumesnapshotclass any-order");
    until("only the snapshots to be left", || Ok(scene.files("node2")?.len() == 4 && snapshot_files(&scene) == 4));
    assert_copy_has_the_data(&scene, "second", from_snapshot("of-clone"));

    // A snapshot stays for the claim that was made before its deletion.
    scene.put(scene.claim_on("node2", "late", "32Mi", from_snapshot("idle")));
    scene.clear_snapshots();
    assert_copy_has_the_data(&scene, "late", from_snapshot("idle"));
    scene.clear();
}

/// A controller that may not watch claims lists them every few seconds instead, so its cache is behind.
#[test]
#[ignore = "wide"]
fn a_snapshot_stays_for_a_claim_that_the_controller_has_not_heard_of() {
    let scene = Scene::alone("unheard-of");
    scene.app_with_data(json!({}));
    scene.take_snapshot("s", "data");
    let allow = |verbs: &[&str]| {
        let patch = json!([{"op": "test", "path": "/rules/0/resources", "value": ["persistentvolumeclaims"]},
            {"op": "replace", "path": "/rules/0/verbs", "value": verbs}]);
        scene.run(&format!("patch clusterrole mountwright-controller --type=json -p {patch}"));
    };
    let controllers = "-n mountwright -l app.kubernetes.io/component=controller";
    allow(&["get", "list", "patch"]);
    scene.run(&format!("delete pods {controllers}"));
    // The new leader is at work once this is taken.
    scene.take_snapshot("sign-of-life", "data");
    until("the watch to fail", || {
        Ok(scene.try_run(&format!("logs {controllers} --tail=-1"))?.contains("cannot watch"))
    });

    scene.put(scene.claim_on("node2", "late", "32Mi", from_snapshot("s")));
    scene.run("delete volumesnapshot s --wait=false");
    let message = scene.await_events("s", "SnapshotDeletePending", 1).remove(0);
    allow(&["get", "list", "watch", "patch"]);
    assert!(message.contains("until claim late has its data"), "{message}");
    assert_copy_has_the_data(&scene, "late", from_snapshot("s"));
    scene.clear_snapshots();
    scene.clear();
}

#[test]
fn a_snapshot_with_no_room_says_so_while_writes_go_on_and_is_taken_once_there_is_some() {
    let scene = Scene::shared("no-room");
    scene.limit(["1Gi", "40Mi"]);
    scene.put(scene.claim_on("node2", "data", "32Mi", json!({})));
    scene.start_writer(json!({}));
    scene.sh("app", "yes | dd of=/data/large bs=1M count=16 iflag=fullblock");
    scene.put(scene.snapshot("s", "data"));
    let status = scene.await_snapshot_error("s", &["on node node2", "has room for 8Mi", "raise the pool's limits"]);
    assert_eq!((&status["creationTime"], snapshot_files(&scene)), (&Value::Null, 0));
    scene.assert_writes_go_on();

    // Its room counts against the next claim, for which node1 is too small as well.
    let no_room = ["no node has room for a volume of 32Mi", "raise the pool's limit"];
    scene.limit(["16Mi", "72Mi"]);
    scene.await_snapshot("s");
    scene.put(scene.claim("copy", "32Mi", from_snapshot("s")));
    scene.await_warning("copy", &no_room);
    scene.run("delete pvc copy");

    // A clone that has to wait keeps its source.
    scene.put(scene.claim("clone", "32Mi", from_claim("data")));
    scene.await_warning("clone", &no_room);
    scene.sh("app", "echo precious > /data/kept");
    scene.run("delete pod/app pvc/data --wait=false");
    scene.await_events("data", "ClonePending", 1);
    scene.limit(["1Gi", "1Gi"]);
    assert_copy_has_the_data(&scene, "clone", from_claim("data"));
    scene.clear_snapshots();
    scene.clear();
}

#[test]
fn a_copy_that_cannot_be_had_says_why_and_a_raw_volume_is_never_mounted() {
    let scene = Scene::shared("no-copy");
    scene.put(scene.claim_on("node2", "raw", "16Mi", json!({"volumeMode": "Block"})));
    scene.start(&scene.pod_with_device("raw", &["raw"], "/raw", json!({})));
    scene.sh("raw", "mke2fs /raw && sync /raw");
    scene.run("delete pod raw");
    let content = scene.take_snapshot("raw", "raw")["metadata"]["name"].take();
    // Kubernetes lets an administrator allow that. The kernel still must not be given a tenant's bytes.
    let allow = "snapshot.storage.kubernetes.io/allow-volume-mode-change=true";
    scene.run(&format!("annotate volumesnapshotcontent {} {allow}", content.as_str().unwrap()));

    let raw = |spec: Value| merged(spec, json!({"volumeMode": "Block"}));
    let cases = [
        ("mounted", "16Mi", from_snapshot("raw"), ["is of a raw block volume", "volumeMode Block"]),
        ("cloned", "16Mi", from_claim("raw"), ["is of a raw block volume", "volumeMode Block"]),
        ("small", "8Mi", raw(from_snapshot("raw")), ["cannot be smaller", "at least 16Mi"]),
        ("absent", "16Mi", from_snapshot("other"), ["does not exist", "in the claim's namespace"]),
    ];
    scene.put_all(cases.iter().map(|(name, size, spec, _)| scene.claim_on("node2", name, size, spec.clone())));
    scene.put(scene.snapshot("of-nothing", "nothing"));
    cases.iter().for_each(|(name, _, _, words)| scene.await_warning(name, words));
    scene.await_snapshot_error("of-nothing", &["claim no-copy/nothing does not exist"]);
    scene.run("delete pvc mounted cloned small absent");
    scene.clear_snapshots();
    scene.clear();
}
