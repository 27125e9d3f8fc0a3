//! A cluster in memory, for the tables that test plans. Objects are written as JSON and go through the same
//! parsers as a watch's.

use std::sync::Arc;

use api::{
    VolumeId,
    names::{DRIVER, NODE_LABEL},
    volume_snapshot::CONTENT_FINALIZER,
};
use k8s_openapi::api::core::v1::{Namespace, Node};
use runtime::{Cached, Wiring, client::Object};
use serde_json::{Value, from_value, json};

use super::Cluster;
use crate::config::Config;

pub(crate) const OWN_NAMESPACE: &str = "mountwright";
/// Any time will do for a `deletionTimestamp`.
pub(crate) const DELETED: &str = "2030-01-01T00:00:00Z";

pub(crate) struct Fixture<View> {
    pub(crate) view: View,
    wiring: Wiring,
}

impl<View> Fixture<View> {
    /// Has the nodes `n1` and `n2`, and the namespaces `a` and `b`, each with a label `name`.
    pub(crate) fn new(mut config: Config, view: fn(&mut Wiring, Arc<Cluster>, Arc<Config>) -> View) -> Self {
        config.namespace = OWN_NAMESPACE.into();
        let mut wiring = Wiring::default();
        let cluster = Arc::new(Cluster::new(&mut wiring, &config));
        let mut fixture = Self { view: view(&mut wiring, cluster, Arc::new(config)), wiring };
        for name in ["n1", "n2"] {
            fixture.put::<Node>(node(name));
        }
        for name in ["a", "b"] {
            fixture.put::<Namespace>(json!({"metadata": {"name": name, "labels": {"name": name}}}));
        }
        fixture
    }

    pub(crate) fn put<K: Object>(&mut self, object: Value) {
        self.wiring.put::<K>(from_value(object).unwrap());
    }

    /// The key is `name`, or `namespace/name`.
    pub(crate) fn remove<K: Object>(&mut self, key: &str) {
        self.wiring.remove::<K>(key);
    }
}

/// What a cache keeps of this object.
pub(crate) fn cached<T: Cached>(object: Value) -> T {
    T::from_source(from_value(object).unwrap()).unwrap()
}

/// `base` after a JSON merge patch.
pub(crate) fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

pub(crate) fn node(name: &str) -> Value {
    json!({"metadata": {"name": name, "uid": name, "labels": {NODE_LABEL: name}}})
}

pub(crate) fn node_that_is_down(name: &str) -> Value {
    merged(node(name), json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}))
}

/// The conditions of a status, for generation 1.
pub(crate) fn conditions(reason: &str, message: &str) -> Value {
    let status = if ["Available", "Serving"].contains(&reason) { "True" } else { "False" };
    json!([{"type": "Ready", "status": status, "reason": reason, "message": message, "observedGeneration": 1,
        "lastTransitionTime": DELETED}])
}

/// A running pod with these claims. Its UID is its name. The key is `namespace/name`.
pub(crate) fn pod(key: &str, node: Option<&str>, claims: &[impl AsRef<str>]) -> Value {
    let (namespace, name) = key.split_once('/').unwrap();
    let volume = |claim: &str| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
    let volumes = Vec::from_iter(claims.iter().map(|claim| volume(claim.as_ref())));
    json!({
        "metadata": {"namespace": namespace, "name": name, "uid": name},
        "spec": {"nodeName": node, "containers": [], "volumes": volumes},
        "status": {"phase": "Running"},
    })
}

/// A claim of the class `class` that waits for our driver. Its UID is its name, so its volume is `pvc-NAME`.
pub(crate) fn pending_claim(key: &str, size: &str) -> Value {
    let (namespace, name) = key.split_once('/').unwrap();
    json!({
        "metadata": {"namespace": namespace, "name": name, "uid": name,
            "annotations": {"volume.kubernetes.io/storage-provisioner": DRIVER}},
        "spec": {"storageClassName": "class", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}},
    })
}

/// The PersistentVolume that our driver has made for that claim, under the policy Delete.
pub(crate) fn bound_volume(claim: &str, attributes: Value) -> Value {
    let (namespace, name) = claim.split_once('/').unwrap();
    let id = format!("pvc-{name}");
    json!({
        "metadata": {"name": id, "uid": id, "annotations": {api::persistent_volume::PROVISIONED_BY: DRIVER}},
        "spec": {
            "capacity": {"storage": "100Mi"}, "persistentVolumeReclaimPolicy": "Delete",
            "claimRef": {"namespace": namespace, "name": name, "uid": name},
            "csi": {"driver": DRIVER, "volumeHandle": id, "volumeAttributes": attributes},
        },
        "status": {"phase": "Bound"},
    })
}

/// The claim of that volume.
pub(crate) fn bound_claim(key: &str) -> Value {
    let (_, name) = key.split_once('/').unwrap();
    merged(
        pending_claim(key, "100Mi"),
        json!({"spec": {"volumeName": format!("pvc-{name}")}, "status": {"phase": "Bound"}}),
    )
}

/// That of a move of a claim in `a`, into the class `fast` on `n3`.
pub(crate) fn replacement(name: &str, claim: &str, stage: &str) -> Value {
    let member = json!({"claim": {"namespace": "a", "name": claim, "uid": claim, "storageClassName": "fast"}, "place": "",
        "target": {"id": name, "node": "n3", "pool": "q", "location": {"directory": "/q"}, "size": "100Mi", "filesystem": "ext4"}});
    let request = json!({"kind": "VolumeMove", "namespace": "a", "name": name, "uid": name});
    let spec = json!({"stage": stage, "request": request, "volumes": [member], "keepSeconds": 0});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// The VolumeSnapshot `a/s` of the claim `old`, as a user creates it.
pub(crate) fn snapshot() -> Value {
    json!({"metadata": {"namespace": "a", "name": "s", "uid": "s", "resourceVersion": "1"},
        "spec": {"source": {"persistentVolumeClaimName": "old"}, "volumeSnapshotClassName": "class"}})
}

/// Its content, before anything is taken.
pub(crate) fn content() -> Value {
    json!({
        "metadata": {"name": "snapcontent-s", "uid": "content", "finalizers": [CONTENT_FINALIZER]},
        "spec": {"driver": DRIVER, "deletionPolicy": "Delete", "source": {"volumeHandle": "pvc-old"},
            "volumeSnapshotClassName": "class", "volumeSnapshotRef": {"namespace": "a", "name": "s", "uid": "s"}},
    })
}

pub(crate) fn snapshot_id() -> VolumeId {
    VolumeId::for_snapshot("content")
}

pub(crate) fn ready_content() -> Value {
    let handle = format!("{}:n1:directory:/p", snapshot_id());
    let status = json!({"snapshotHandle": handle, "readyToUse": true, "creationTime": 7000, "restoreSize": 300 << 20});
    merged(content(), json!({"status": status}))
}

/// Its LocalSnapshot, of 300Mi of XFS on `n1`, with the reason of its `Ready` condition.
pub(crate) fn local_snapshot(state: &str, reason: Option<&str>) -> Value {
    let has_instant = matches!(reason, Some("Available" | "Working"));
    let status = |reason| {
        json!({"conditions": conditions(reason, "the agent's words"), "size": "300Mi", "filesystem": "xfs",
            "creationTime": has_instant.then_some("1970-01-01T00:00:00.000007Z")})
    };
    json!({"metadata": {"name": snapshot_id().as_str(), "uid": "local", "generation": 1},
        "spec": {"state": state, "node": "n1", "location": {"directory": "/p"}}, "status": reason.map(status)})
}
