//! How much room a node has. Its agent reports what each place can hold; from that go its orphans,
//! its LocalVolumes in any state, and what is reserved. No volume is ever between two of those.

use api::{Bytes, NodeName, VolumeId, condition, local_volume::Location, storage_node::reason};

use super::Memory;
use crate::{nodes, observed::Observed};

/// One place of one pool.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Room {
    pub(super) pool: String,
    pub(super) location: Location,
    pub(super) capacity: Bytes,
    /// A volume's size is a multiple of this.
    pub(super) unit: Bytes,
    /// Or why the place does not work.
    pub(super) free: Result<Bytes, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Absence {
    #[error("it is not in the cluster")]
    Departed,
    #[error("it is not Ready")]
    Down,
    #[error("its agent is not running; check the agent's pod there")]
    Stopped,
    #[error("its agent has not reported yet; if this lasts, check the agent's pod there")]
    Unreported,
}

/// Why the node cannot take orders now, if so.
pub(crate) fn absence(observed: &Observed, name: &NodeName) -> Option<Absence> {
    let Some(node) = observed.nodes.get(name.as_str()) else { return Some(Absence::Departed) };
    if node.down {
        return Some(Absence::Down);
    }
    // An agent that crashes cannot say so. One that runs as a plain process has no pod.
    let pods = observed.agents.find(name.as_str());
    if !pods.is_empty() && pods.iter().all(|pod| !pod.running) {
        return Some(Absence::Stopped);
    }
    let Some(storage) = observed.storage_nodes.get(name.as_str()) else { return Some(Absence::Unreported) };
    match condition::ready(storage.conditions()) {
        Some(ready) if ready.reason == reason::STOPPED => Some(Absence::Stopped),
        Some(ready)
            if ready.observed_generation == storage.metadata.generation
                && storage.spec.pools == nodes::pools_for(observed, &node) =>
        {
            None
        }
        _ => Some(Absence::Unreported),
    }
}

/// An absence that is more than a report on its way.
pub(crate) fn outage(observed: &Observed, node: &NodeName) -> Option<Absence> {
    absence(observed, node).filter(|absence| *absence != Absence::Unreported)
}

pub(crate) fn is_serving(observed: &Observed, node: &NodeName) -> bool {
    outage(observed, node).is_none()
}

/// The node's places, as if the volumes in `placing` had nothing reserved.
pub(super) fn on_node(
    observed: &Observed,
    memory: &Memory,
    node: &NodeName,
    placing: &[&VolumeId],
) -> Result<Vec<Room>, Absence> {
    if let Some(absence) = absence(observed, node) {
        return Err(absence);
    }
    let storage = observed.storage_nodes.get(node.as_str()).ok_or(Absence::Unreported)?;
    let locals = observed.locals.find(node.as_str());
    let reserved = memory
        .reservations_on(node)
        .filter(|(id, _)| !placing.contains(id))
        .map(|(_, kept)| (&kept.location, kept.size));
    let taken: Vec<(&Location, Bytes)> =
        locals.iter().map(|local| (&local.spec.location, local.spec.size)).chain(reserved).collect();
    let room = |pool| {
        let report = storage.report_on(pool).ok_or(Absence::Unreported)?;
        let used = taken.iter().filter(|(location, _)| **location == report.location).map(|(_, size)| *size).sum();
        let unit = report.unit.unwrap_or_default().max(Bytes::MIB);
        let free = (report.capacity - report.orphan_size - used).round_down(unit);
        Ok(Room {
            pool: report.name.clone(),
            location: report.location.clone(),
            capacity: report.capacity,
            unit,
            free: report.problem.clone().map_or(Ok(free), Err),
        })
    };
    storage.spec.pools.iter().map(room).collect()
}

/// The free room in each working place of `pool`.
pub(super) fn free_in<'a>(rooms: &'a [Room], pool: &'a str) -> impl Iterator<Item = Bytes> + Clone {
    rooms.iter().filter(move |room| room.pool == pool).filter_map(|room| room.free.as_ref().ok().copied())
}
