//! Where new volumes would go on a node, as far as the agents' reports tell.

use api::{Bytes, NodeName, Problem, local_volume::Location, volume_move::reason::REFUSED};
use controller::{NoRoom, Room};

use super::{
    cluster::{Cluster, named},
    output::size,
};

/// `wanted` has each volume's pool and size, and `planned` what the same plan takes of the node already.
pub fn on_node(
    cluster: &Cluster,
    node: &NodeName,
    wanted: &[(String, Bytes)],
    planned: &[(Location, Bytes)],
) -> Result<Room, NoRoom> {
    let no_room = |cause: String| NoRoom { problem: Problem::new(REFUSED, cause), is_passing: false };
    let storage = named(&cluster.storage_nodes, node.as_str()).filter(|found| cluster.is_served(found));
    let storage = storage.ok_or_else(|| no_room("its agent does not run".into()))?;
    let mut free = Vec::new();
    for report in storage.pool_reports().iter().filter(|report| report.problem.is_none()) {
        let promised = planned.iter().filter(|(location, _)| *location == report.location).map(|(_, size)| *size);
        free.push((report, report.capacity - cluster.pool_use(storage, report).used - promised.sum()));
    }

    let mut room = Room { slots: Vec::new(), free: Bytes::ZERO };
    for (pool, needed) in wanted {
        let best = free.iter_mut().filter(|(report, _)| report.name == *pool).max_by_key(|(_, left)| *left);
        let (report, left) = best.ok_or_else(|| no_room(format!("pool {pool} has no working storage there")))?;
        let needed = needed.round_up(report.unit.unwrap_or_default().max(Bytes::MIB));
        if needed > *left {
            return Err(no_room(format!("pool {pool} has {} free there, and {} is needed", size(*left), size(needed))));
        }
        room.free = room.free.max(*left);
        room.slots.push((report.location.clone(), needed));
        *left = *left - needed;
    }
    Ok(room)
}
