//! The starting point of the tables for remote filesystems: the RemoteFilesystem `f` is open to all, and the claim
//! `a/c` has its own directory there.

use std::sync::Arc;

use api::{RemoteFilesystem, StorageNode};
use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::{Value, json};

use super::{
    grants::{self, Grants},
    view::View,
};
use crate::{
    cluster::testing::{Fixture, OWN_NAMESPACE, bound_volume, merged},
    config::Config,
    helpers::{HelperPods, pod::CLIENT},
};

pub(super) type Scene = Fixture<View>;

pub(super) fn scene() -> Scene {
    scene_with(Config::default())
}

pub(super) fn scene_with(config: Config) -> Scene {
    let mut scene = Fixture::new(config, |wiring, cluster, config| {
        let helpers = Arc::new(HelperPods::new(wiring, OWN_NAMESPACE));
        View::new(wiring, cluster, config, helpers)
    });
    scene.put::<RemoteFilesystem>(filesystem(json!({})));
    scene.put::<PersistentVolume>(volume("a/c"));
    scene.put::<StorageNode>(json!({"metadata": {"name": "n1"}, "spec": {}}));
    scene
}

pub(super) fn filesystem(spec: Value) -> Value {
    let spec = merged(json!({"allowedNamespaces": {}, "fuse": {"image": "i", "command": ["bindfs"]}}), spec);
    json!({"metadata": {"name": "f"}, "spec": spec})
}

pub(super) fn volume(claim: &str) -> Value {
    let directory = format!("pvc-{}", claim.split_once('/').unwrap().1);
    bound_volume(claim, json!({"filesystem": "f", "path": directory}))
}

pub(super) fn released(claim: &str) -> Value {
    merged(volume(claim), json!({"status": {"phase": "Released"}}))
}

/// The name of the client that serves all of `f` on a node.
pub(super) fn client() -> String {
    api::names::digest("f")
}

pub(super) fn helper(name: &str, node: &str, metadata: Value) -> Value {
    let metadata = merged(json!({"namespace": OWN_NAMESPACE, "name": name, "labels": {CLIENT: client()}}), metadata);
    json!({"metadata": metadata, "spec": {"nodeName": node, "containers": []}})
}

/// Plans the grants of `n1`, and stores them in its StorageNode with the agent's report on the client.
pub(super) fn grant(scene: &mut Scene, erasing: &[&str], report: Option<Value>) -> Grants {
    let node = scene.view.cluster.nodes.get("n1").unwrap();
    let grants = grants::plan(&scene.view, &Default::default(), &node, erasing);
    let reports = Vec::from_iter(report.map(|report| merged(json!({"name": client()}), report)));
    let spec = json!({"remotes": grants.clients, "pods": grants.pods});
    scene.put::<StorageNode>(json!({"metadata": {"name": "n1"}, "spec": spec, "status": {"remotes": reports}}));
    grants
}
