//! The plans for the snapshot `a/s` of the claim `a/old`, whose volume is on `n1`.

use std::time::Duration;

use api::{
    LocalSnapshot, LocalVolume, VolumeId,
    names::DRIVER,
    volume_snapshot::{
        BEING_DELETED, BOUND_FINALIZER, CLAIM_FINALIZER, IS_DEFAULT_CLASS, SOURCE_FINALIZER, VolumeSnapshot,
        VolumeSnapshotClass, VolumeSnapshotContent,
    },
};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{
    contents::{self, Action},
    stand_in::{self, Hold, Step},
    view::View,
};
use crate::{
    cluster::testing::{
        DELETED, Fixture, bound_claim, bound_volume, content, local_snapshot, merged, node_that_is_down, pending_claim,
        ready_content, snapshot, snapshot_id,
    },
    config::Config,
};

type Scene = Fixture<View>;

fn class() -> Value {
    json!({"metadata": {"name": "class", "annotations": {IS_DEFAULT_CLASS: "true"}}, "driver": DRIVER, "deletionPolicy": "Delete"})
}

fn volume() -> Value {
    json!({"metadata": {"name": "pvc-old"}, "spec": {"state": "Committed", "node": "n1", "pool": "p",
        "location": {"directory": "/p"}, "size": "300Mi", "filesystem": "xfs"}})
}

fn scene() -> Scene {
    let config = Config { departed_node_grace: Duration::from_secs(3600), ..Config::default() };
    let mut scene = Fixture::new(config, View::new);
    scene.put::<VolumeSnapshotClass>(class());
    scene.put::<PersistentVolumeClaim>(bound_claim("a/old"));
    scene.put::<PersistentVolume>(bound_volume("a/old", json!({"node": "n1", "pool": "p", "directory": "/p"})));
    scene.put::<LocalVolume>(volume());
    scene.put::<VolumeSnapshot>(snapshot());
    scene
}

fn deleted(object: Value) -> Value {
    merged(object, json!({"metadata": {"deletionTimestamp": DELETED}}))
}

fn marked(content: Value) -> Value {
    merged(content, json!({"metadata": {"annotations": {BEING_DELETED: "yes"}}}))
}

fn retained(content: Value) -> Value {
    merged(content, json!({"spec": {"deletionPolicy": "Retain"}}))
}

/// As Velero makes it: the handle, and nothing else of the first.
fn second_content() -> Value {
    let source = json!({"volumeHandle": null, "snapshotHandle": ready_content()["status"]["snapshotHandle"]});
    let reference = json!({"namespace": "b", "name": "copy", "uid": null});
    merged(
        content(),
        json!({"metadata": {"name": "second", "uid": "second"}, "spec": {"source": source, "volumeSnapshotRef": reference}}),
    )
}

fn actions_after(scene: &Scene, id: &VolumeId, seconds: u64) -> String {
    let describe = |action: Action| match action {
        Action::Warn(_, problem) => format!("warn ({problem})"),
        Action::Inform(_, notice) => format!("inform {}", notice.reason),
        Action::SetFinalizer(content, true) => format!("hold {}", content.name_any()),
        Action::SetFinalizer(content, false) | Action::ReleaseUntaken(content) => {
            format!("release {}", content.name_any())
        }
        Action::SetStatus(_, status) => {
            let words = [
                ("handle", status.snapshot_handle.is_some()),
                ("time", status.creation_time.is_some()),
                ("ready", status.ready_to_use == Some(true)),
                ("error", status.error.is_some()),
            ];
            words.iter().filter(|(_, is_set)| *is_set).fold("status".into(), |text, (word, _)| format!("{text} {word}"))
        }
        Action::Create(local) => format!("create {:?}", local.spec.state),
        Action::SetState(_, state) => format!("set {state:?}"),
        Action::Erase(..) => "erase".into(),
        Action::DeleteLocal(_) => "delete local".into(),
    };
    let actions = contents::plan(&scene.view, id, Duration::from_secs(seconds), jiff::Timestamp::UNIX_EPOCH);
    Vec::from_iter(actions.into_iter().map(describe)).join(", ")
}

fn actions(contents: &[Value], local: Option<(&str, Option<&str>)>) -> String {
    let mut scene = scene();
    for content in contents {
        scene.put::<VolumeSnapshotContent>(content.clone());
    }
    if let Some((state, reason)) = local {
        scene.put::<LocalSnapshot>(local_snapshot(state, reason));
    }
    actions_after(&scene, &snapshot_id(), 0)
}

#[test]
fn a_snapshot_goes_from_its_content_to_its_erasure_and_its_time_appears_only_once_committed() {
    let going = || deleted(marked(ready_content()));
    for (content, local, expected) in [
        (merged(content(), json!({"metadata": {"finalizers": null}})), None, "hold snapcontent-s"),
        (content(), None, "create Provisioning"),
        (content(), Some(("Provisioning", None)), ""),
        (content(), Some(("Provisioning", Some("NoSpace"))), "status error, warn (on node n1: the agent's words)"),
        (content(), Some(("Provisioning", Some("Working"))), "set Committed"),
        (content(), Some(("Committed", Some("Working"))), "status handle time"),
        (content(), Some(("Committed", Some("Available"))), "status handle time ready"),
        (ready_content(), Some(("Committed", Some("Available"))), ""),
        (
            ready_content(),
            Some(("Committed", Some("Missing"))),
            "status handle time error, warn (on node n1: the agent's words)",
        ),
        (deleted(ready_content()), Some(("Committed", Some("Available"))), ""),
        (going(), Some(("Committed", Some("Available"))), "erase"),
        (going(), Some(("Erase", Some("Working"))), ""),
        (going(), Some(("Erase", Some("Erased"))), "release snapcontent-s"),
    ] {
        assert_eq!(actions(std::slice::from_ref(&content), local), expected, "{content} {local:?}");
    }
    assert_eq!(actions(&[], Some(("Erase", Some("Erased")))), "delete local");
}

#[test]
fn a_snapshot_that_is_deleted_while_it_is_being_taken_leaves_nothing() {
    let going = [deleted(marked(content()))];
    assert_eq!(actions(&going, None), "release snapcontent-s");
    assert_eq!(actions(&going, Some(("Provisioning", None))), "erase");
    assert_eq!(actions(&[], Some(("Provisioning", None))), "set Erase");
}

#[test]
fn the_handle_alone_finds_the_data_and_nothing_is_ever_taken_again() {
    assert_eq!(actions(&[second_content()], None), "create Committed");
    assert_eq!(actions(&[ready_content()], None), "create Committed");
    assert_eq!(actions(&[ready_content()], Some(("Committed", None))), "");
    assert_eq!(actions(&[second_content()], Some(("Committed", Some("Available")))), "status handle time ready");
    assert_eq!(actions(&[deleted(second_content())], None), "create Committed");
}

#[test]
fn only_the_last_content_decides_and_only_under_delete() {
    let whole = Some(("Committed", Some("Available")));
    let second = merged(second_content(), json!({"status": ready_content()["status"]}));
    let first_gone = deleted(marked(ready_content()));
    assert_eq!(actions(&[retained(first_gone.clone()), second.clone()], whole), "release snapcontent-s");
    assert_eq!(actions(&[first_gone.clone(), second.clone()], whole), "inform SnapshotKept, release snapcontent-s");
    assert_eq!(actions(&[deleted(second.clone())], whole), "erase");
    let later = merged(second.clone(), json!({"metadata": {"deletionTimestamp": "2031-01-01T00:00:00Z"}}));
    assert_eq!(actions(&[retained(first_gone.clone()), later.clone()], whole), "release snapcontent-s, erase");
    assert_eq!(
        actions(&[first_gone.clone(), retained(later)], whole),
        "inform SnapshotKept, release snapcontent-s, release second"
    );
    assert_eq!(actions(&[], whole), "delete local");
    assert_eq!(actions(&[retained(first_gone)], Some(("Erase", None))), "delete local");

    let handle = format!("{}:n2:directory:/p", snapshot_id());
    let elsewhere = merged(second_content(), json!({"spec": {"source": {"snapshotHandle": handle}}}));
    assert_eq!(actions(&[deleted(elsewhere), ready_content()], whole), "release second");
}

#[test]
fn a_snapshot_that_a_volume_is_being_filled_from_is_not_erased_yet() {
    let mut scene = scene();
    scene.put::<VolumeSnapshotContent>(deleted(marked(ready_content())));
    scene.put::<LocalSnapshot>(local_snapshot("Committed", Some("Available")));
    let source = json!({"id": snapshot_id().as_str(), "location": {"directory": "/p"}, "filesystem": "xfs", "maxPauseSeconds": 1});
    scene.put::<LocalVolume>(merged(
        volume(),
        json!({"metadata": {"name": "copy"}, "spec": {"state": "Provisioning", "source": source}}),
    ));
    assert_eq!(actions_after(&scene, &snapshot_id(), 0), "");
}

#[test]
fn what_cannot_be_taken_says_why() {
    type Change = fn(&mut Scene);
    let cases: [(Change, &str); 6] = [
        (|scene| scene.remove::<VolumeSnapshotClass>("class"), "does not exist"),
        (
            |scene| scene.put::<VolumeSnapshotClass>(merged(class(), json!({"parameters": {"a": "b"}}))),
            "\"a\" is unknown",
        ),
        (|scene| scene.remove::<LocalVolume>("pvc-old"), "not a local volume"),
        (
            |scene| {
                let source = json!({"volumeHandle": null, "snapshotHandle": "pvc-old:n1:directory:/p"});
                scene.put::<VolumeSnapshotContent>(merged(content(), json!({"spec": {"source": source}})));
            },
            "is not the handle of a snapshot",
        ),
        (
            |scene| {
                let source = json!({"id": "pvc-old", "location": {"directory": "/p"}, "filesystem": "xfs", "maxPauseSeconds": 1});
                for number in 0..250 {
                    let other = json!({"metadata": {"name": number.to_string()}, "spec": {"source": source}});
                    scene.put::<LocalSnapshot>(merged(local_snapshot("Committed", None), other));
                }
            },
            "has 250 snapshots",
        ),
        (
            |scene| {
                scene.put::<Node>(node_that_is_down("n1"));
                scene.put::<LocalSnapshot>(local_snapshot("Provisioning", None));
            },
            "on node n1: it is not Ready",
        ),
    ];
    for (change, words) in cases {
        let mut scene = scene();
        scene.put::<VolumeSnapshotContent>(content());
        change(&mut scene);
        let actions = actions_after(&scene, &snapshot_id(), 30);
        assert!(actions.starts_with("status error, warn") && actions.contains(words), "{actions}");
    }
}

#[test]
fn a_departed_node_is_given_up_after_the_grace() {
    let mut scene = scene();
    scene.remove::<Node>("n1");
    scene.put::<VolumeSnapshotContent>(deleted(marked(ready_content())));
    scene.put::<LocalSnapshot>(local_snapshot("Erase", None));
    assert!(actions_after(&scene, &snapshot_id(), 3599).starts_with("warn (node n1 has not erased"));
    assert_eq!(actions_after(&scene, &snapshot_id(), 3600), "release snapcontent-s");
}

proptest! {
    #![proptest_config(testkit::seeded())]

    #[test]
    fn nothing_is_erased_that_a_content_still_needs(
        contents in prop::collection::vec(any::<(bool, bool, bool)>(), 0..3),
        reason in prop::option::of("Available|Working|Missing"),
    ) {
        let objects = Vec::from_iter(contents.iter().enumerate().map(|(number, (is_deleted, is_retained, is_first))| {
            let content = if *is_first { marked(ready_content()) } else { second_content() };
            let content = merged(content, json!({"metadata": {"name": number.to_string()}}));
            let content = if *is_retained { retained(content) } else { content };
            if *is_deleted { deleted(content) } else { content }
        }));
        let actions = actions(&objects, Some(("Committed", reason.as_deref()))).to_lowercase();
        let all_are_deleted = contents.iter().all(|(is_deleted, ..)| *is_deleted);
        // They are all deleted in the same second, so any may have been the last.
        let all_ask = !contents.is_empty() && contents.iter().all(|(_, is_retained, _)| !is_retained);
        prop_assert_eq!(actions.contains("erase"), all_are_deleted && all_ask, "{}", actions);
    }
}

fn step(scene: &Scene) -> String {
    match stand_in::next(&scene.view, &scene.view.cluster.snapshots.objects.get("a/s").unwrap()) {
        None => "nothing".into(),
        Some(Step::Refuse(problem)) => problem.to_string(),
        Some(step) => format!("{step:?}").split(['(', ' ']).next().unwrap().into(),
    }
}

fn prepared() -> Value {
    merged(snapshot(), json!({"metadata": {"finalizers": [SOURCE_FINALIZER, BOUND_FINALIZER]}}))
}

fn held_claim() -> Value {
    merged(bound_claim("a/old"), json!({"metadata": {"finalizers": [CLAIM_FINALIZER]}}))
}

#[test]
fn the_step_after_which_no_claim_can_be_filled_asks_the_api_server_first() {
    let mut scene = scene();
    scene.put::<VolumeSnapshot>(deleted(prepared()));
    for (content, is_last) in [
        (ready_content(), false),
        (deleted(ready_content()), true),
        (marked(ready_content()), true),
        (marked(retained(ready_content())), true),
    ] {
        scene.put::<VolumeSnapshotContent>(content);
        let snapshot = scene.view.cluster.snapshots.objects.get("a/s").unwrap();
        let step = stand_in::next(&scene.view, &snapshot).unwrap();
        assert_eq!(step.gives_up().is_some(), is_last, "{step:?}");
    }
}

#[test]
fn the_stand_in_takes_the_snapshot_controllers_steps() {
    let mut scene = scene();
    assert_eq!(step(&scene), "HoldClaim");
    scene.put::<PersistentVolumeClaim>(held_claim());
    assert_eq!(step(&scene), "Prepare");
    scene.put::<VolumeSnapshot>(prepared());
    assert_eq!(step(&scene), "CreateContent");
    scene.put::<VolumeSnapshotContent>(ready_content());
    assert_eq!(step(&scene), "SetStatus");
    // As the real one writes it.
    let status = json!({"boundVolumeSnapshotContentName": "snapcontent-s", "creationTime": "1970-01-01T00:00:00Z",
        "readyToUse": true, "restoreSize": "300Mi"});
    let ready = merged(prepared(), json!({"status": status}));
    scene.put::<VolumeSnapshot>(ready.clone());
    assert_eq!(step(&scene), "nothing");

    scene.put::<VolumeSnapshot>(deleted(ready.clone()));
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "s"});
    scene.put::<PersistentVolumeClaim>(merged(pending_claim("a/new", "1Gi"), json!({"spec": {"dataSource": source}})));
    assert_eq!(step(&scene), "AwaitClaim");
    scene.put::<VolumeSnapshotContent>(marked(ready_content()));
    assert_eq!(step(&scene), "AwaitClaim");
    scene.put::<VolumeSnapshotContent>(merged(content(), json!({"status": {"error": {"message": "no room"}}})));
    assert_eq!(step(&scene), "Mark");
    scene.put::<VolumeSnapshotContent>(ready_content());
    scene.remove::<PersistentVolumeClaim>("a/new");
    assert_eq!(step(&scene), "Mark");
    for (content, expected) in [
        (marked(retained(ready_content())), "Release"),
        (marked(ready_content()), "DeleteContent"),
        (deleted(marked(ready_content())), "nothing"),
    ] {
        scene.put::<VolumeSnapshotContent>(content);
        assert_eq!(step(&scene), expected);
    }
    scene.remove::<VolumeSnapshotContent>("snapcontent-s");
    assert_eq!(step(&scene), "Release");
    scene.put::<VolumeSnapshot>(ready);
    assert!(step(&scene).contains("snapcontent-s does not exist"));
}

#[test]
fn the_claim_is_held_at_once_unless_a_snapshot_controller_took_the_last_snapshot() {
    let is_urgent = |scene: &Scene| {
        let snapshot = scene.view.cluster.snapshots.objects.get("a/s").unwrap();
        stand_in::is_urgent(&scene.view, &snapshot, &stand_in::next(&scene.view, &snapshot).unwrap())
    };
    let mut scene = scene();
    assert!(is_urgent(&scene));
    for (year, is_ours) in [("2020", false), ("2021", true), ("2022", false), ("2023", true)] {
        let metadata = json!({"name": year, "uid": year, "creationTimestamp": format!("{year}-01-01T00:00:00Z"),
            "annotations": {stand_in::STANDS_IN: if is_ours { year } else { "" }}});
        scene.put::<VolumeSnapshot>(merged(prepared(), json!({"metadata": metadata})));
        assert_eq!(is_urgent(&scene), is_ours, "{year}");
    }
    scene.put::<PersistentVolumeClaim>(held_claim());
    assert!(!is_urgent(&scene), "the next step waits");
}

#[test]
fn the_stand_in_leaves_other_drivers_alone_and_binds_only_what_is_meant_for_the_snapshot() {
    fn naming_second() -> Value {
        let source = json!({"persistentVolumeClaimName": null, "volumeSnapshotContentName": "second"});
        merged(prepared(), json!({"spec": {"source": source}}))
    }
    fn without_class() -> Value {
        merged(snapshot(), json!({"spec": {"volumeSnapshotClassName": null}}))
    }
    fn foreign_volume() -> Value {
        merged(bound_volume("a/old", json!({})), json!({"spec": {"csi": {"driver": "other"}}}))
    }
    type Change = fn(&mut Scene);
    let cases: [(Change, &str); 9] = [
        (|scene| scene.put::<VolumeSnapshotClass>(merged(class(), json!({"driver": "other"}))), "nothing"),
        (
            |scene| scene.put::<VolumeSnapshotContent>(merged(content(), json!({"spec": {"driver": "other"}}))),
            "nothing",
        ),
        (
            |scene| {
                scene.put::<VolumeSnapshot>(without_class());
                scene.put::<PersistentVolume>(foreign_volume());
            },
            "nothing",
        ),
        (|scene| scene.put::<PersistentVolume>(foreign_volume()), "not a local volume"),
        (|scene| scene.put::<VolumeSnapshot>(without_class()), "HoldClaim"),
        (|scene| scene.put::<PersistentVolumeClaim>(pending_claim("a/old", "1Gi")), "is not bound yet"),
        (|scene| scene.put::<VolumeSnapshot>(naming_second()), "second does not exist"),
        (
            |scene| {
                scene.put::<VolumeSnapshot>(naming_second());
                scene.put::<VolumeSnapshotContent>(second_content());
            },
            "is not meant for this snapshot",
        ),
        (
            |scene| {
                scene.put::<VolumeSnapshot>(naming_second());
                let reference = json!({"namespace": "a", "name": "s"});
                scene.put::<VolumeSnapshotContent>(merged(
                    second_content(),
                    json!({"spec": {"volumeSnapshotRef": reference}}),
                ));
            },
            "Bind",
        ),
    ];
    for (change, words) in cases {
        let mut scene = scene();
        change(&mut scene);
        assert!(step(&scene).contains(words), "{} lacks {words}", step(&scene));
    }
}

#[test]
fn a_claim_is_held_until_its_snapshots_are_ready_or_deleted() {
    let with_status = |status| merged(snapshot(), json!({"status": status}));
    for (snapshot, expected) in [
        (snapshot(), "Keep"),
        (with_status(json!({"error": {"message": "no room"}})), "KeepFor"),
        (with_status(json!({"readyToUse": true})), "Release"),
        (deleted(snapshot()), "Release"),
    ] {
        let mut scene = scene();
        scene.put::<PersistentVolumeClaim>(deleted(held_claim()));
        scene.put::<VolumeSnapshot>(snapshot);
        let hold: Hold = stand_in::hold(&scene.view, &scene.view.cluster.claims.get("a/old").unwrap());
        assert_eq!(format!("{hold:?}").split('(').next(), Some(expected));
    }
}

#[test]
fn a_claim_is_held_for_a_deleted_snapshot_that_a_restore_awaits_and_is_let_go_after_its_volume_is_forgotten() {
    let mut scene = scene();
    let hold = |scene: &Scene| stand_in::hold(&scene.view, &scene.view.cluster.claims.get("a/old").unwrap());
    scene.put::<PersistentVolumeClaim>(deleted(held_claim()));
    scene.put::<VolumeSnapshot>(deleted(prepared()));
    scene.put::<VolumeSnapshotContent>(content());
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "s"});
    scene.put::<PersistentVolumeClaim>(merged(pending_claim("a/new", "1Gi"), json!({"spec": {"dataSource": source}})));
    assert_eq!(hold(&scene), Hold::Keep);
    scene.remove::<VolumeSnapshot>("a/s");
    scene.remove::<PersistentVolume>("pvc-old");
    assert_eq!(hold(&scene), Hold::Release);
}
