//! Claims that start as copies. The snapshot `a/s` and the claim `a/old` are on `n1`.

use api::{
    LocalSnapshot, LocalVolume,
    builtin::SELECTED_NODE,
    volume_snapshot::{BEING_DELETED, VolumeSnapshot, VolumeSnapshotContent},
};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use serde_json::{Value, json};

use crate::{
    cluster::testing::{DELETED, bound_claim, content, local_snapshot, merged, ready_content, snapshot},
    volumes::{
        plan::Action,
        testing::{Scene, claim_on, local, pending, pv},
    },
};

fn scene() -> Scene {
    let mut scene = Scene::new();
    scene.put::<VolumeSnapshot>(snapshot());
    scene.put::<VolumeSnapshotContent>(ready_content());
    scene.put::<LocalSnapshot>(local_snapshot("Committed", Some("Available")));
    scene.put::<PersistentVolumeClaim>(bound_claim("a/old"));
    scene.put::<PersistentVolume>(pv("old"));
    scene.put::<LocalVolume>(local("old", "Committed", Some("Available")));
    scene
}

fn restore(size: &str) -> Value {
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "s"});
    merged(claim_on("n1", "a/c", size), json!({"spec": {"dataSource": source}}))
}

fn clone(size: &str) -> Value {
    merged(
        claim_on("n1", "a/c", size),
        json!({"spec": {"dataSource": {"kind": "PersistentVolumeClaim", "name": "old"}}}),
    )
}

fn copy_of(source: &str, reason: Option<&str>) -> Value {
    let source = json!({"id": source, "location": {"directory": "/p"}, "filesystem": "ext4", "maxPauseSeconds": 10});
    merged(pending(local("c", "Provisioning", reason)), json!({"spec": {"source": source}}))
}

#[test]
fn a_copy_is_made_where_the_scheduler_chose_and_goes_between_nodes_only_as_a_snapshot() {
    for (claim, is_clone) in [(restore("400Mi"), false), (clone("400Mi"), true)] {
        for (node, expected) in
            [(Value::Null, ""), ("n1".into(), "create 400Mi on n1"), ("n2".into(), "create 400Mi on n2")]
        {
            let mut scene = scene();
            let chosen = json!({"metadata": {"annotations": {SELECTED_NODE: node}}});
            scene.put::<PersistentVolumeClaim>(merged(claim.clone(), chosen));
            assert_eq!(scene.plan("c"), expected);
            let Some(Action::Create(local)) = scene.actions.last() else { continue };
            let transfer = local.spec.transfer.as_ref().map(|from| (from.node.as_str(), from.snapshot_of.is_some()));
            assert_eq!(transfer, (node == "n2").then_some(("n1", is_clone)));
            assert_eq!(local.awaited_source() == Some("pvc-old"), is_clone && node == "n1");
        }
    }
}

#[test]
fn a_copy_keeps_its_sources_filesystem_and_size() {
    let mut scene = scene();
    scene.put::<PersistentVolumeClaim>(restore("1Mi"));
    assert_eq!(scene.plan("c"), "create 300Mi on n1");
    let Some(Action::Create(local)) = scene.actions.last() else { panic!("{:?}", scene.actions) };
    assert_eq!((local.spec.filesystem.name(), local.spec.source.is_some()), ("xfs", true));
}

#[test]
fn a_source_that_is_not_the_tenants_to_copy_in_that_way_is_refused() {
    type Change = fn(&mut Scene);
    let cases: [(Change, &str); 8] = [
        (|scene| scene.remove::<VolumeSnapshot>("a/s"), "VolumeSnapshot a/s does not exist"),
        (
            |scene| {
                scene.put::<PersistentVolumeClaim>(merged(restore("400Mi"), json!({"spec": {"volumeMode": "Block"}})))
            },
            "has a filesystem",
        ),
        (
            |scene| {
                let raw = json!({"status": {"filesystem": "none"}});
                scene.put::<LocalSnapshot>(merged(local_snapshot("Committed", Some("Available")), raw));
            },
            "is of a raw block volume",
        ),
        (|scene| scene.put::<PersistentVolumeClaim>(clone("99Mi")), "claim a/old has 100Mi"),
        (
            |scene| scene.put::<VolumeSnapshotContent>(merged(ready_content(), json!({"spec": {"driver": "other"}}))),
            "is not on a local volume",
        ),
        (
            |scene| {
                let marked = json!({"metadata": {"annotations": {BEING_DELETED: "yes"}, "deletionTimestamp": DELETED}});
                scene.put::<VolumeSnapshotContent>(merged(ready_content(), marked));
            },
            "is being deleted",
        ),
        (
            |scene| {
                scene.put::<VolumeSnapshot>(merged(snapshot(), json!({"metadata": {"deletionTimestamp": DELETED}})));
                let later = json!({"metadata": {"creationTimestamp": "2031-01-01T00:00:00Z"}});
                scene.put::<PersistentVolumeClaim>(merged(restore("400Mi"), later));
            },
            "is being deleted",
        ),
        (
            |scene| {
                scene.put::<VolumeSnapshot>(merged(snapshot(), json!({"status": {"error": {"message": "no room"}}})));
                scene.put::<VolumeSnapshotContent>(content());
            },
            "is not ready: no room",
        ),
    ];
    for (change, words) in cases {
        let mut scene = scene();
        scene.put::<PersistentVolumeClaim>(restore("400Mi"));
        change(&mut scene);
        scene.plan("c");
        assert_eq!(scene.after(5).plan("c"), "warn c ProvisioningFailed", "{words}");
        scene.assert_warned(words);
    }
}

#[test]
fn a_content_that_is_only_marked_is_still_restored() {
    let mut scene = scene();
    let marked = json!({"metadata": {"annotations": {BEING_DELETED: "yes"}}});
    scene.put::<VolumeSnapshotContent>(merged(ready_content(), marked));
    scene.put::<PersistentVolumeClaim>(restore("400Mi"));
    assert_eq!(scene.plan("c"), "create 400Mi on n1");
}

#[test]
fn a_snapshot_that_names_another_tenants_content_gives_nothing() {
    for reference in [json!({"namespace": "b"}), json!({"uid": "of an earlier one"}), json!({"uid": null})] {
        let mut scene = scene();
        scene.put::<VolumeSnapshotContent>(merged(ready_content(), json!({"spec": {"volumeSnapshotRef": reference}})));
        scene.put::<VolumeSnapshot>(merged(snapshot(), json!({"status": {"readyToUse": true}})));
        scene.put::<PersistentVolumeClaim>(restore("400Mi"));
        assert_eq!(scene.plan("c"), "inform WaitingForSource");
    }
}

#[test]
fn a_copy_is_committed_only_if_its_agent_says_what_it_was_copied_from_and_is_never_sent_elsewhere() {
    let copied = |from: &str| json!({"status": {"copiedFrom": from}});
    for (local, at_first, later) in [
        (copy_of("pvc-old", None), "", "warn c ProvisioningFailed"),
        (copy_of("pvc-old", Some("Working")), "inform Copying", "inform Copying"),
        (copy_of("pvc-old", Some("NoSpace")), "warn c ProvisioningFailed", "warn c ProvisioningFailed"),
        (merged(copy_of("pvc-old", Some("Available")), copied("pvc-old")), "commit", "commit"),
        (copy_of("pvc-old", Some("Available")), "warn c ProvisioningFailed", "warn c ProvisioningFailed, abandon"),
        (
            pending(local("c", "Provisioning", Some("Available"))),
            "warn c ProvisioningFailed",
            "warn c ProvisioningFailed, abandon",
        ),
    ] {
        let mut scene = scene();
        scene.put::<PersistentVolumeClaim>(clone("100Mi"));
        scene.put::<LocalVolume>(local.clone());
        assert_eq!([scene.plan("c"), scene.after(600).plan("c")], [at_first, later], "{local}");
    }
}

#[test]
fn a_copy_whose_source_is_on_a_departed_node_says_so() {
    let mut scene = scene();
    let elsewhere = json!({"spec": {"node": "n2", "transfer": {"node": "n1"}}});
    scene.put::<PersistentVolumeClaim>(merged(
        clone("100Mi"),
        json!({"metadata": {"annotations": {SELECTED_NODE: "n2"}}}),
    ));
    scene.put::<LocalVolume>(merged(copy_of("pvc-old", Some("SourceUnavailable")), elsewhere));
    scene.remove::<Node>("n1");
    assert_eq!([scene.plan("c"), scene.after(30).plan("c")], ["", "warn c ProvisioningFailed"]);
    scene.assert_warned("its source is on node n1: it is not in the cluster");
}

#[test]
fn a_deleted_source_is_erased_only_after_its_clone_has_the_data() {
    let mut scene = scene();
    scene.put::<PersistentVolume>(merged(pv("old"), json!({"status": {"phase": "Released"}})));
    for (reason, expected) in [("Working", ""), ("NoSpace", "warn pvc-old VolumeFailedDelete")] {
        scene.put::<LocalVolume>(copy_of("pvc-old", Some(reason)));
        assert_eq!(scene.plan("old"), expected);
    }
    scene.put::<LocalVolume>(merged(copy_of("pvc-old", None), json!({"spec": {"state": "Committed"}})));
    assert_eq!(scene.plan("old"), "erase");
}
