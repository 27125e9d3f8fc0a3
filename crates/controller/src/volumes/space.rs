//! Where a node's pools are, and how much space is free there. The agent reports what each location can hold.
//! We subtract its orphans, its snapshots, its LocalVolumes in any state, and our reservations.

use api::{
    Bytes, Explain, NodeName, Problem, StoragePool, VolumeId, local_volume::Location, storage_node::NodePool,
    storage_pool::LvmStorage,
};
use kube::ResourceExt;
use tokio::time::Instant;

use super::{memory::Memory, view::View};
use crate::cluster::{Cluster, Node, Outage};

/// One location of one pool.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Space {
    pub(super) pool: String,
    pub(super) location: Location,
    pub(super) capacity: Bytes,
    /// A volume's size is a multiple of this.
    pub(super) unit: Bytes,
    pub(super) free: Result<Bytes, Unusable>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Unusable {
    /// This is normal for a moment after the pool's settings have changed, or the agent has started.
    #[error("its agent has not reported yet")]
    Unreported,
    #[error("{}", .0.cause)]
    Faulty(Problem),
}

impl Explain for Unusable {
    fn cure(&self) -> Option<String> {
        match self {
            Self::Unreported => Some("if this lasts, check the agent's pod there".into()),
            Self::Faulty(problem) => problem.cure.clone(),
        }
    }
}

/// The node's `spec.pools`. Where two pools name one location, the older pool keeps it.
pub(super) fn pools_on(cluster: &Cluster, node: &Node) -> Vec<NodePool> {
    let mut pools = cluster.pools.all();
    pools.sort_by_key(|pool| pool.creation_timestamp());
    let mut kept: Vec<NodePool> = Vec::new();
    for entry in pools.iter().flat_map(|pool| locations_of(pool, node)) {
        if kept.iter().all(|taken| taken.location != entry.location) {
            kept.push(entry);
        }
    }
    kept
}

/// The locations that `pool` asks for on this node.
pub(super) fn locations_of(pool: &StoragePool, node: &Node) -> Vec<NodePool> {
    let Some(entry) = pool.spec.entry_for(&node.name, &node.labels) else { return Vec::new() };
    let at = |location| NodePool::new(&pool.name_any(), location);
    let directory = entry.file.iter().map(|file| NodePool {
        reserve: file.reserve,
        limit: file.limit,
        ..at(Location::directory(&file.path))
    });
    let in_group = |lvm: &LvmStorage, group: &String| NodePool {
        devices: lvm.devices.clone(),
        overcommit_percent: lvm.thin.as_ref().and_then(|thin| thin.overcommit_percent),
        ..at(Location::lvm(group, lvm.thin.as_ref().map(|thin| thin.pool.as_str())))
    };
    let groups = entry.lvm.iter().flat_map(|lvm| lvm.volume_groups.iter().map(|group| in_group(lvm, group)));
    directory.chain(groups).collect()
}

/// The node's locations, as if the volumes in `placing` had nothing reserved.
pub(super) fn on_node(
    view: &View,
    memory: &Memory,
    name: &NodeName,
    placing: &[&VolumeId],
    now: Instant,
) -> Result<Vec<Space>, Outage> {
    if let Some(outage) = view.cluster.outage(name) {
        return Err(outage);
    }
    let node = view.cluster.nodes.get(name.as_str()).ok_or(Outage::Departed)?;
    let reported = view.node_pools.get(name.as_str());
    let locals = view.locals_by_node.get(name);
    let reservations = memory.reservations_on(name, now).filter(|(id, _)| !placing.contains(id));
    let mut taken = Vec::from_iter(locals.iter().map(|local| (&local.spec.location, local.spec.size)));
    taken.extend(reservations.map(|(_, reservation)| (&reservation.location, reservation.size)));

    let measure = |entry: NodePool| {
        let report = reported.as_ref().and_then(|reported| reported.report_on(&entry));
        let NodePool { name: pool, location, .. } = entry;
        let Some(report) = report else {
            return Space { pool, location, capacity: Bytes::ZERO, unit: Bytes::MIB, free: Err(Unusable::Unreported) };
        };
        let used = taken.iter().filter(|(at, _)| **at == location).map(|(_, size)| *size).sum();
        let unit = report.unit.unwrap_or_default().max(Bytes::MIB);
        let free = match report.to_problem() {
            Some(problem) => Err(Unusable::Faulty(problem)),
            None => Ok((report.capacity - report.orphan_size - report.snapshot_size - used).round_down(unit)),
        };
        Space { pool, location, capacity: report.capacity, unit, free }
    };
    Ok(pools_on(&view.cluster, &node).into_iter().map(measure).collect())
}

/// The free space in each working location of `pool`.
pub(super) fn free_in<'a>(spaces: &'a [Space], pool: &'a str) -> impl Iterator<Item = Bytes> + Clone {
    spaces.iter().filter(move |space| space.pool == pool).filter_map(|space| space.free.as_ref().ok().copied())
}

/// Whether the agent owes a report on any location of `pool`. A claim's old volume could be in that one.
pub(super) fn is_unreported(spaces: &[Space], pool: &str) -> bool {
    spaces.iter().any(|space| space.pool == pool && space.free == Err(Unusable::Unreported))
}
