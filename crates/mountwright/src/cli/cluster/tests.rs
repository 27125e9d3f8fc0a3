//! Small clusters, for the tests of every command.

use api::volume_snapshot;
use serde_json::{Value, json};

use super::*;

/// One healthy node `n`, whose pool `p` holds 1Gi, with `edit` applied to the whole as JSON.
pub fn cluster(edit: impl FnOnce(&mut Value)) -> Cluster {
    let entry = api::storage_node::NodePool::new("p", api::local_volume::Location::directory("/p"));
    let pool =
        json!({"name": "p", "location": entry.location, "capacity": "1Gi", "unit": "1Mi", "digest": entry.digest()});
    let ready = json!([{"type": "Ready", "status": "True", "reason": "Serving", "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z"}]);
    let mut all = json!({
        "now": "2030-01-01T00:00:00Z",
        "nodes": [{"metadata": {"name": "n"}, "status": {"conditions": ready}}],
        "storage_nodes": [{"metadata": {"name": "n"}, "spec": {"pools": [pool]}, "status": {"conditions": ready, "pools": [pool],
            "machine": {"version": env!("CARGO_PKG_VERSION"), "kernel": "6.12", "swapsBeneath": true, "callersWait": true}}}],
        "registrations": [{"metadata": {"name": "n"}, "spec": {"drivers": [{"name": DRIVER, "nodeID": "n"}]}}],
        "pools": [{"metadata": {"name": "p"}, "spec": {"nodes": []}, "status": {"conditions": ready, "nodes": 1}}],
        "classes": [{"metadata": {"name": "c"}, "provisioner": DRIVER, "parameters": {"pool": "p"}, "mountOptions": ["noatime"]}],
        "drivers": [{"metadata": {"name": DRIVER}, "spec": {}}],
        "leases": [{"metadata": {}, "spec": {"holderIdentity": "a", "renewTime": "2030-01-01T00:00:00.000000Z"}}],
    });
    edit(&mut all);
    serde_json::from_value(all).unwrap()
}

pub fn report(all: &mut Value) -> &mut Value {
    &mut all["storage_nodes"][0]["status"]["pools"][0]
}

pub fn orphan(id: &str, claim: &str) -> Value {
    json!({"id": id, "size": "32Mi", "claim": claim, "storageClassName": "c", "filesystem": "xfs", "accessModes": ["ReadWriteOncePod"]})
}

pub const SNAPSHOT_ID: &str = "snap-ba7816bf8f01cfea414140de5dae2223";

/// It was the VolumeSnapshot `team/monday`.
pub fn orphan_snapshot(id: &str, taken: i64) -> Value {
    let origin = json!({"namespace": "team", "name": "monday", "className": "s", "claimName": "data"});
    json!({"id": id, "size": "8Mi", "filesystem": "xfs", "snapshot": {"taken": taken, "origin": origin}})
}

pub fn ready_condition(status: &str, reason: &str, message: &str) -> Value {
    json!([{"type": "Ready", "status": status, "reason": reason, "message": message, "lastTransitionTime": "2030-01-01T00:00:00Z"}])
}

/// The ready snapshot `team/monday` of the claim `data`, which is an hour old, and its class `s`.
pub fn take_snapshot(all: &mut Value, node: &str) {
    let time = "2029-12-31T23:00:00Z";
    all["snapshot_classes"] = json!([{"kind": "VolumeSnapshotClass", "driver": DRIVER, "deletionPolicy": "Delete",
        "metadata": {"name": "s", "annotations": {volume_snapshot::IS_DEFAULT_CLASS: "true"}}}]);
    all["snapshots"] = json!([{"metadata": {"namespace": "team", "name": "monday", "uid": "s", "creationTimestamp": time},
        "spec": {"source": {"persistentVolumeClaimName": "data"}, "volumeSnapshotClassName": "s"},
        "status": {"readyToUse": true, "creationTime": time, "restoreSize": "32Mi"}}]);
    all["contents"] = json!([{"metadata": {"name": "snapcontent-s", "uid": "c", "creationTimestamp": time},
        "spec": {"driver": DRIVER, "deletionPolicy": "Delete", "source": {"volumeHandle": "a"},
            "volumeSnapshotRef": {"namespace": "team", "name": "monday", "uid": "s"}},
        "status": {"readyToUse": true, "snapshotHandle": format!("{SNAPSHOT_ID}:{node}:directory:/p")}}]);
    all["local_snapshots"] = json!([{"metadata": {"name": SNAPSHOT_ID, "creationTimestamp": time},
        "spec": {"state": "Committed", "node": node, "location": {"directory": "/p"}},
        "status": {"conditions": ready_condition("True", "Available", ""), "size": "32Mi", "room": "8Mi",
            "method": "DeviceMapper", "pauseMilliseconds": 12}}]);
}

/// Sets that snapshot back to not ready, with this reason and message from its agent.
pub fn unready_snapshot(all: &mut Value, reason: &str, message: &str) {
    all["snapshots"][0]["status"]["readyToUse"] = json!(false);
    all["contents"][0]["status"]["readyToUse"] = json!(false);
    all["local_snapshots"][0]["status"] =
        json!({"conditions": ready_condition("False", reason, message), "progress": {"done": "2Mi", "total": "8Mi"}});
}

/// A bound volume of the claim `team/data`, and that claim.
pub fn bind(all: &mut Value, id: &str, node: &str) {
    all["volumes"] = json!([{"metadata": {"name": id, "uid": "v"}, "status": {"phase": "Bound"}, "spec": {
        "accessModes": ["ReadWriteOnce"], "persistentVolumeReclaimPolicy": "Delete", "capacity": {"storage": "32Mi"},
        "claimRef": {"namespace": "team", "name": "data", "uid": "1"},
        "csi": {"driver": DRIVER, "volumeHandle": id, "volumeAttributes": {"node": node, "pool": "p", "directory": "/p"}}}}]);
    all["claims"] = json!([{"metadata": {"namespace": "team", "name": "data", "uid": "1"}, "spec": {"volumeName": id}, "status": {"phase": "Bound"}}]);
}
