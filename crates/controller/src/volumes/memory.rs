//! What the controller remembers beyond the cluster's objects. Losing it costs a retry, never data:
//! the agent checks for room again under its own lock.

use std::{collections::HashMap, time::Duration};

use api::{Bytes, NodeName, VolumeId, local_volume::Location};
use tokio::time::Instant;

/// Room is kept this long for a claim whose sibling was admitted first.
pub(super) const RESERVATION: Duration = Duration::from_secs(30);
/// Covers a pod's longest back-off in the scheduler, 10 s, twice over.
pub(super) const DETOUR: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Memory {
    /// Room that is promised, until the volume's LocalVolume is in the cache.
    reservations: HashMap<VolumeId, Reservation>,
    detours: HashMap<VolumeId, Detour>,
    /// Where each claim's last attempt failed, and when.
    pub(super) failures: HashMap<VolumeId, (NodeName, Instant)>,
    /// Claims that must leave a node, because another claim of their pod has.
    pub(super) recalls: HashMap<VolumeId, NodeName>,
    /// What each volume last waited for, and since when.
    waits: HashMap<VolumeId, (String, Instant)>,
    /// Since when each node's report has been outstanding.
    pub(super) unreported: HashMap<NodeName, Instant>,
}

#[derive(Clone)]
pub(super) struct Reservation {
    pub(super) node: NodeName,
    pub(super) location: Location,
    pub(super) size: Bytes,
    pub(super) until: Instant,
}

/// Keeps a claim away from nodes that the scheduler would choose again, by telling it that they
/// have no room for a volume that large. It holds other large claims off too, so it is brief.
pub(super) struct Detour {
    pub(super) class: String,
    pub(super) size: Bytes,
    pub(super) nodes: Vec<NodeName>,
    pub(super) until: Instant,
}

impl Memory {
    pub(super) fn reserve(&mut self, id: VolumeId, node: NodeName, location: Location, size: Bytes) {
        self.reservations.insert(id, Reservation { node, location, size, until: Instant::now() + RESERVATION });
    }

    pub(crate) fn release(&mut self, id: &VolumeId) -> Option<NodeName> {
        self.reservations.remove(id).map(|reservation| reservation.node)
    }

    pub(super) fn reservations_on<'a>(
        &'a self,
        node: &'a NodeName,
    ) -> impl Iterator<Item = (&'a VolumeId, &'a Reservation)> {
        let now = Instant::now();
        self.reservations.iter().filter(move |(_, reservation)| reservation.node == *node && reservation.until > now)
    }

    /// A detour is not prolonged, and a pause as long follows it. A pod that can run nowhere else
    /// therefore cannot keep other claims off a node.
    pub(super) fn divert(&mut self, id: VolumeId, mut detour: Detour) {
        if let Some(last) = self.detours.get(&id).filter(|last| Instant::now() < last.until + DETOUR) {
            detour.until = last.until;
            detour
                .nodes
                .extend(last.nodes.iter().filter(|node| !detour.nodes.contains(node)).cloned().collect::<Vec<_>>());
        }
        self.detours.insert(id, detour);
    }

    pub(super) fn detours_around<'a>(&'a self, node: &'a NodeName) -> impl Iterator<Item = (&'a VolumeId, &'a Detour)> {
        let now = Instant::now();
        self.detours.iter().filter(move |(_, detour)| detour.until > now && detour.nodes.contains(node))
    }

    /// How long the volume has been waiting for `what`. Waiting for anything else starts afresh.
    pub(super) fn waited(&mut self, id: &VolumeId, what: String) -> Duration {
        let since = self.waits.get(id).filter(|(last, _)| *last == what).map_or_else(Instant::now, |(_, since)| *since);
        self.waits.insert(id.clone(), (what, since));
        since.elapsed()
    }

    pub(super) fn stop_waiting(&mut self, id: &VolumeId) {
        self.waits.remove(id);
    }

    /// Drops all about a claim that no longer waits, and returns the nodes that gain room by it.
    pub(super) fn forget_claim(&mut self, id: &VolumeId) -> Vec<NodeName> {
        self.failures.remove(id);
        self.recalls.remove(id);
        self.detours.remove(id).into_iter().flat_map(|detour| detour.nodes).chain(self.release(id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_claim_that_keeps_failing_blocks_a_node_half_the_time_at_most() {
        let (mut memory, node) = (Memory::default(), NodeName::from("n1"));
        let mut blocked = 0;
        for _ in 0..200 {
            let detour = Detour {
                class: "c".into(),
                size: Bytes::MIB,
                nodes: vec![node.clone()],
                until: Instant::now() + DETOUR,
            };
            memory.divert("pvc-1".parse().unwrap(), detour);
            blocked += memory.detours_around(&node).count();
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!(blocked, 100);
    }
}
