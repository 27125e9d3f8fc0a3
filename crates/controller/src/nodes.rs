//! One StorageNode for each Node, whose spec is each pool's entry for it, what its pods may mount,
//! what it exports, and its directories.

use api::{
    NodeName, StorageNode, StoragePool,
    local_volume::Location,
    storage_node::{NodePool, StorageNodeSpec},
    storage_pool::LvmStorage,
};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use runtime::{ApiError, Cached};
use serde_json::json;

use crate::{
    Controller,
    observed::{Node, Observed, RemoteVolume},
};

pub(crate) async fn write(controller: &Controller, name: &NodeName) -> Result<(), ApiError> {
    let Controller { observed, client, .. } = controller;
    let mut wanted = observed.nodes.get(name.as_str()).map(|node| {
        let (remotes, pods) = crate::remotes::grants::for_node(controller, name);
        let plan = controller.share_plan();
        let exports = plan.exports.values().filter(|export| export.node == *name).map(|export| export.spec.clone());
        StorageNodeSpec {
            pools: pools_for(observed, &node),
            remotes,
            pods,
            exports: exports.collect(),
            directories: crate::directories::for_node(observed, &node).0,
        }
    });
    let stored = observed.storage_nodes.get(name.as_str());
    if let Some(spec) = &mut wanted {
        drop_unconfirmed_erasures(controller, stored.as_ref().map(|found| &found.spec), spec).await?;
    }
    let storage_nodes = client.all::<StorageNode>();
    match (stored, wanted) {
        (None, Some(spec)) => storage_nodes.create(&StorageNode::new(name.as_str(), spec)).await.map(drop),
        (Some(found), Some(spec)) if found.spec != spec => {
            storage_nodes.patch(&(&found.metadata).into(), json!({"spec": spec})).await.map(drop)
        }
        (Some(found), None) => storage_nodes.delete(&(&found.metadata).into()).await,
        _ => Ok(()),
    }
}

/// An agent erases what its StorageNode names, so each new name is confirmed with the API server. After etcd is
/// restored, our cache of StorageNodes can be current while that of PersistentVolumes is not.
async fn drop_unconfirmed_erasures(
    controller: &Controller,
    stored: Option<&StorageNodeSpec>,
    spec: &mut StorageNodeSpec,
) -> Result<(), ApiError> {
    let is_stored =
        |name: &String| stored.iter().flat_map(|found| &found.remotes).any(|grant| grant.erase.contains(name));
    for grant in &mut spec.remotes {
        for name in grant.erase.clone().iter().filter(|name| !is_stored(name)) {
            let live = controller.client.all::<PersistentVolume>().get(name).await?;
            if !live.and_then(RemoteVolume::from_source).is_some_and(|live| live.doomed) {
                grant.erase.retain(|other| other != name);
            }
        }
    }
    Ok(())
}

/// Where two pools name one place, the older keeps it.
pub(crate) fn pools_for(observed: &Observed, node: &Node) -> Vec<NodePool> {
    let mut pools = observed.pools.all();
    pools.sort_by_key(|pool| pool.creation_timestamp());
    let mut kept: Vec<NodePool> = Vec::new();
    for place in pools.iter().flat_map(|pool| places(pool, node)) {
        if kept.iter().all(|taken| taken.location != place.location) {
            kept.push(place);
        }
    }
    kept
}

/// The places that `pool` asks for on this node.
pub(crate) fn places(pool: &StoragePool, node: &Node) -> Vec<NodePool> {
    let Some(entry) = pool.spec.entry_for(&node.name, &node.labels) else { return Vec::new() };
    let at = |location| NodePool::new(&pool.name_any(), location);
    let file = entry.file.iter().map(|file| NodePool {
        reserve: file.reserve,
        limit: file.limit,
        ..at(Location::directory(&file.path))
    });
    let in_group = |lvm: &LvmStorage, group: &String| NodePool {
        devices: lvm.devices.clone(),
        overcommit_percent: lvm.thin.as_ref().and_then(|thin| thin.overcommit_percent),
        ..at(Location::lvm(group, lvm.thin.as_ref().map(|thin| thin.pool.as_str())))
    };
    file.chain(entry.lvm.iter().flat_map(|lvm| lvm.volume_groups.iter().map(|group| in_group(lvm, group)))).collect()
}
