//! One StorageNode for each Node, whose spec is every pool's entry for that node.

use api::{
    NodeName, StorageNode, StoragePool,
    local_volume::Location,
    selector::Labels,
    storage_node::{NodePool, StorageNodeSpec},
};
use kube::ResourceExt;
use runtime::ApiError;
use serde_json::json;

use crate::{Controller, observed::Observed};

pub(crate) async fn write(controller: &Controller, name: &NodeName) -> Result<(), ApiError> {
    let Controller { observed, client, .. } = controller;
    let wanted = observed.nodes.get(name.as_str()).map(|node| spec_for(observed, &node.labels));
    let storage_nodes = client.all::<StorageNode>();
    match (observed.storage_nodes.get(name.as_str()), wanted) {
        (None, Some(spec)) => storage_nodes.create(&StorageNode::new(name.as_str(), spec)).await.map(drop),
        (Some(found), Some(spec)) if found.spec != spec => {
            storage_nodes.patch(&(&found.metadata).into(), json!({"spec": spec})).await.map(drop)
        }
        (Some(found), None) => storage_nodes.delete(&(&found.metadata).into()).await,
        _ => Ok(()),
    }
}

/// Where two pools name one place, the older keeps it.
pub(crate) fn spec_for(observed: &Observed, labels: &Labels) -> StorageNodeSpec {
    let mut pools = observed.pools.all();
    pools.sort_by_key(|pool| pool.creation_timestamp());
    let mut spec = StorageNodeSpec::default();
    for place in pools.iter().flat_map(|pool| places(pool, labels)) {
        if spec.pools.iter().all(|taken| taken.location != place.location) {
            spec.pools.push(place);
        }
    }
    spec
}

/// The places that `pool` asks for on a node with these labels.
pub(crate) fn places(pool: &StoragePool, labels: &Labels) -> Vec<NodePool> {
    let Some(entry) = pool.spec.entry_for(labels) else { return Vec::new() };
    let at = |location| NodePool { name: pool.name_any(), location, reserve: None, limit: None };
    let file = entry.file.iter().map(|file| NodePool {
        reserve: file.reserve,
        limit: file.limit,
        ..at(Location::directory(&file.path))
    });
    let groups =
        entry.lvm.iter().flat_map(|lvm| &lvm.volume_groups).map(|group| at(Location::VolumeGroup(group.clone())));
    file.chain(groups).collect()
}
