//! The objects of backups, for the tables of every feature that reads them. This cluster's id is `own`.

use api::{BackupRepository, names::digest};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};

use crate::cluster::testing::{Fixture, merged};

pub(crate) const MINUTE: i64 = 60;
pub(crate) const HOUR: i64 = 60 * MINUTE;
const URL: &str = "s3:https://store.example/bucket";

/// So many seconds into 2030, which begins on a Tuesday.
pub(crate) fn at(seconds: i64) -> Timestamp {
    "2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds)
}

/// Gives the cluster its id, and the repository.
pub(crate) fn install<View>(fixture: &mut Fixture<View>) {
    fixture.put::<Namespace>(json!({"metadata": {"name": "kube-system", "uid": "own"}}));
    fixture.put::<BackupRepository>(repository(json!({})));
}

/// The repository `r`, which has been seen and allows every namespace.
pub(crate) fn repository(changes: Value) -> Value {
    let base = json!({"metadata": {"name": "r", "uid": "r", "generation": 1, "creationTimestamp": at(0)},
        "spec": {"url": URL, "secretName": "keys", "allowedNamespaces": {}}, "status": {"seenAt": digest(URL)}});
    merged(base, changes)
}

/// A change to the repository.
pub(crate) fn only_for(namespace: &str) -> Value {
    json!({"spec": {"allowedNamespaces": {"matchLabels": {"name": namespace}}}})
}

/// A change to the repository.
pub(crate) fn damaged() -> Value {
    json!({"status": {"damage": {"part": {"number": 3, "of": 8}, "failure": {"reason": "Damaged", "cause": "a bad pack"}}}})
}

/// A backup in `r` of the claim `a/c`, which had 30Mi of files in 100Mi of ext4 on `n1`. `changes` are to its spec.
pub(crate) fn stored(id: &str, changes: Value) -> Value {
    let subject = json!({"id": id, "cluster": "own", "namespace": "a", "backupName": "b", "claimName": "c", "claimUid": "c",
        "storageClassName": "class", "accessModes": ["ReadWriteOnce"], "requested": "100Mi", "node": "n1"});
    let contents = json!({"time": "2030-01-01T00:00:00.000000Z", "size": "100Mi", "used": "30Mi", "filesystem": "ext4",
        "sectorSize": 512});
    let spec = merged(json!({"repository": "r", "subject": subject, "contents": contents, "snapshot": "s"}), changes);
    json!({"metadata": {"name": format!("{}-{id}", spec["repository"].as_str().unwrap())}, "spec": spec})
}

/// A change to a stored backup.
pub(crate) fn raw() -> Value {
    json!({"contents": {"filesystem": "none", "used": "100Mi"}})
}

/// The VolumeBackup `a/b`, which stands for the backup of this id.
pub(crate) fn by_id(id: &str) -> Value {
    json!({"metadata": {"namespace": "a", "name": "b", "uid": "b"}, "spec": {"repository": "r", "backupId": id}})
}

/// A job on `r` that has not begun. A backup is of the volume `pvc-c`, and a restore fills that from the backup `1`.
pub(crate) fn job(name: &str, task: &str) -> Value {
    let volume = json!({"id": "pvc-c", "location": {"directory": "/p"}, "filesystem": "ext4", "maxPauseSeconds": 10});
    let order = match task {
        "Backup" => json!({"backup": {"volume": volume, "subject": stored(name, json!({}))["spec"]["subject"]}}),
        "Restore" => json!({"restore": {"volumeId": "pvc-c", "node": "n1", "namespace": "a", "backupId": "1"}}),
        _ => json!({}),
    };
    json!({"metadata": {"name": name, "uid": name, "creationTimestamp": at(0)},
        "spec": merged(json!({"repository": "r", "task": task}), order)})
}
