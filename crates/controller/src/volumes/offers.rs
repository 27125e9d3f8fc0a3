//! What this feature tells and does for moves, which make and retire volumes of their own.

use std::sync::Arc;

use api::{Bytes, Explain, LocalVolume, NodeName, VolumeId, volume_move::reason::REFUSED, volume_replacement::Target};
use tokio::time::Instant;

use super::{
    Volumes,
    placement::{self, Demand, Obstacle},
    space,
};
use crate::{
    cluster::Outage,
    room::{NoRoom, Room},
};

impl Volumes {
    pub(crate) fn local(&self, id: &str) -> Option<LocalVolume> {
        self.view.locals.get(id).map(|local| LocalVolume::clone(&local))
    }

    pub(crate) fn on_local_change<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: fn(&Owner, &VolumeId),
    ) {
        self.view.locals.on_change(owner, move |owner, local| listener(owner, &local.id));
    }

    /// The PersistentVolumes that have the volume.
    pub(crate) fn names_with_handle(&self, id: &str) -> Vec<String> {
        let pvs = id.parse().map(|id| self.view.pvs_by_handle.get(&id)).unwrap_or_default();
        pvs.iter().map(|pv| pv.revision.name.clone()).collect()
    }

    /// Whether a PersistentVolume has the volume, or another volume is still to be filled from it.
    pub(crate) fn is_needed(&self, id: &str) -> bool {
        !self.names_with_handle(id).is_empty() || !self.view.copies_by_source.first(&id.into(), 1).is_empty()
    }

    /// Where volumes of these pools and sizes would go on the node, if all fit.
    pub(crate) fn room_on(&self, node: &NodeName, wanted: &[(String, Bytes)]) -> Result<Room, NoRoom> {
        let demands = Vec::from_iter(wanted.iter().map(|(pool, size)| Demand { pool, size: *size }));
        let fit = || {
            let spaces = space::on_node(&self.view, &self.memory.lock(), node, &[], Instant::now())?;
            let slots = placement::fit(&demands, &spaces)?.into_iter().map(|slot| (slot.location, slot.size)).collect();
            let free = demands.iter().flat_map(|demand| space::free_in(&spaces, demand.pool)).max();
            Ok(Room { slots, free: free.unwrap_or_default() })
        };
        fit().map_err(|obstacle| NoRoom {
            is_passing: matches!(obstacle, Obstacle::Unreported | Obstacle::Outage(Outage::AgentStopped)),
            problem: obstacle.problem(REFUSED),
        })
    }

    /// Keeps the volume's room until its LocalVolume counts in its place.
    pub(crate) fn reserve(&self, target: &Target) {
        if let Ok(id) = target.id.parse() {
            self.memory.lock().reserve(id, target.node.clone(), target.location.clone(), target.size, Instant::now());
        }
    }
}
