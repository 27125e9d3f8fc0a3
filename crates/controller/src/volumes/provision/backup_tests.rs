//! Claims that start from the VolumeBackup `a/b`. Its backup has 30Mi of files, from 100Mi of ext4 on `n1`.

use api::{BackupRepository, LocalVolume, StoredBackup, VolumeBackup, parameters::FILESYSTEM};
use k8s_openapi::api::{core::v1::PersistentVolumeClaim, storage::v1::StorageClass};
use serde_json::{Value, json};

use crate::{
    backups::testing::{by_id, install, only_for, raw, repository, stored},
    cluster::testing::{conditions, merged},
    volumes::{
        plan::Action,
        testing::{Scene, claim_on, class, local, pending},
    },
};

/// For the node `n2`.
fn claim(size: &str, spec: Value) -> Value {
    let source = json!({"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": "b"});
    merged(claim_on("n2", "a/c", size), json!({"spec": merged(json!({"dataSourceRef": source}), spec)}))
}

fn scene(of_backup: Value, claim: Value) -> Scene {
    let mut scene = Scene::new();
    install(&mut scene.fixture);
    scene.put::<VolumeBackup>(by_id("1"));
    scene.put::<StoredBackup>(stored("1", of_backup));
    scene.put::<PersistentVolumeClaim>(claim);
    scene
}

fn block() -> Value {
    json!({"volumeMode": "Block"})
}

#[test]
fn a_backup_is_restored_on_any_node_with_its_filesystem_unless_the_class_names_one() {
    let xfs = || json!({"contents": {"filesystem": "xfs", "size": "400Mi"}});
    let rounded = json!({"contents": {"filesystem": "none", "size": "104Mi", "used": "104Mi"}});
    for (of_backup, size, spec, of_class, expected) in [
        (json!({}), "100Mi", json!({}), None, "100Mi ext4"),
        (json!({}), "200Mi", json!({}), None, "200Mi ext4"),
        (json!({}), "50Mi", json!({}), None, "50Mi ext4"),
        (json!({}), "100Mi", json!({"accessModes": ["ReadOnlyMany"]}), None, "100Mi ext4"),
        (json!({"subject": {"cluster": "destroyed"}}), "100Mi", json!({}), None, "100Mi ext4"),
        (json!({}), "100Mi", json!({}), Some("xfs"), "300Mi xfs"),
        (xfs(), "400Mi", json!({}), None, "400Mi xfs"),
        (xfs(), "50Mi", json!({}), None, "300Mi xfs"),
        (xfs(), "400Mi", json!({}), Some("ext4"), "400Mi ext4"),
        (raw(), "100Mi", block(), Some("xfs"), "100Mi none"),
        (raw(), "200Mi", block(), None, "200Mi none"),
        (rounded, "101Mi", block(), None, "104Mi none"),
    ] {
        let mut scene = scene(of_backup, claim(size, spec));
        scene.put::<StorageClass>(merged(class(), json!({"parameters": {FILESYSTEM: of_class}})));
        scene.plan("c");
        let Some(Action::Create(local)) = scene.actions.last() else { panic!("{expected}: {:?}", scene.actions) };
        let spec = &local.spec;
        assert_eq!(format!("{} {}", spec.size, json!(spec.filesystem).as_str().unwrap()), expected);
        assert_eq!(json!(spec.backup), json!({"repository": "r", "id": "1", "sectorSize": 512}));
        assert!(spec.node.as_str() == "n2" && spec.source.is_none() && spec.transfer.is_none());
    }
}

#[track_caller]
fn assert_refused(mut scene: Scene, words: &str) {
    scene.plan("c");
    assert_eq!(scene.after(5).plan("c"), "warn c ProvisioningFailed", "{words}");
    scene.assert_warned(words);
}

#[test]
fn a_claim_that_cannot_hold_the_backup_is_refused() {
    for (of_backup, claim, words) in [
        (json!({}), claim("28Mi", json!({})), "holds 30Mi, which does not fit"),
        (json!({}), claim("100Mi", block()), "with volumeMode Filesystem"),
        (raw(), claim("100Mi", json!({})), "with volumeMode Block"),
        (raw(), claim("96Mi", block()), "with at least 100Mi"),
        (raw(), claim("97Mi", merged(block(), json!({"resources": {"limits": {"storage": "97Mi"}}}))), "limit of 97Mi"),
    ] {
        assert_refused(scene(of_backup, claim), words);
    }
}

#[test]
fn a_backup_that_is_not_the_tenants_to_restore_gives_no_volume() {
    type Change = fn(&mut Scene);
    let cases: [(Change, &str); 7] = [
        (|scene| scene.remove::<VolumeBackup>("a/b"), "VolumeBackup a/b does not exist"),
        (|scene| scene.remove::<BackupRepository>("r"), "BackupRepository r, which does not exist"),
        (|scene| scene.put::<BackupRepository>(repository(only_for("b"))), "does not allow this namespace"),
        (|scene| scene.put::<StoredBackup>(stored("1", json!({"erase": true}))), "has been erased"),
        (
            |scene| {
                scene.put::<StoredBackup>(stored("1", json!({"subject": {"namespace": "b"}})));
                let forged = json!({"status": {"phase": "Succeeded", "conditions": conditions("Available", "")}});
                scene.put::<VolumeBackup>(merged(by_id("1"), forged));
            },
            "is not among this namespace's backups",
        ),
        (
            |scene| scene.put::<PersistentVolumeClaim>(claim("100Mi", json!({"dataSourceRef": {"namespace": "b"}}))),
            "in another namespace",
        ),
        (
            |scene| {
                let failed = json!({"status": {"phase": "Failed", "conditions": conditions("StoreFull", "no room")}});
                scene.put::<VolumeBackup>(merged(by_id("2"), failed));
            },
            "has failed: no room",
        ),
    ];
    for (change, words) in cases {
        let mut scene = scene(json!({}), claim("100Mi", json!({})));
        change(&mut scene);
        assert_refused(scene, words);
    }
}

#[test]
fn a_claim_waits_for_a_backup_that_is_being_taken_or_a_repository_that_is_being_listed() {
    let under_way = merged(by_id("2"), json!({"spec": {"backupId": null, "claimName": "old"}}));
    for (request, of_repository) in [(under_way, json!({})), (by_id("2"), json!({"status": null}))] {
        let mut scene = scene(json!({}), claim("100Mi", json!({})));
        scene.put::<VolumeBackup>(request);
        scene.put::<BackupRepository>(repository(of_repository));
        assert_eq!([scene.plan("c"), scene.after(600).plan("c")], ["inform WaitingForSource"; 2]);
    }
}

#[test]
fn a_volume_is_given_to_its_claim_only_when_it_has_been_filled_from_the_backup() {
    for (reason, copied_from, expected) in [
        ("Working", None, "inform Copying"),
        ("SourceUnavailable", None, "warn c ProvisioningFailed"),
        (api::local_volume::reason::GIVEN_UP, None, "warn c ProvisioningFailed"),
        ("Available", None, "warn c ProvisioningFailed"),
        ("Available", Some("2"), "warn c ProvisioningFailed"),
        ("Available", Some("1"), "commit"),
    ] {
        let mut scene = scene(json!({}), claim("100Mi", json!({})));
        let changes = json!({"spec": {"node": "n2", "backup": {"repository": "r", "id": "1", "sectorSize": 512}},
            "status": {"copiedFrom": copied_from}});
        scene.put::<LocalVolume>(merged(pending(local("c", "Provisioning", Some(reason))), changes));
        assert_eq!(scene.plan("c"), expected, "{reason} {copied_from:?}");
    }
}
