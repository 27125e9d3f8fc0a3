//! What the controller remembers of volumes beyond the cluster's objects. Losing it costs a retry, never data:
//! the agent checks for space again under its own lock.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use api::{Bytes, NodeName, VolumeId, local_volume::Location};
use tokio::time::Instant;

use super::request::Request;

/// Space is kept this long for a claim whose sibling was admitted first.
const RESERVATION: Duration = Duration::from_secs(30);
/// Covers a pod's longest back-off in the scheduler, 10 s, twice over.
const EXCLUSION: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Memory {
    /// Space that is promised, until the volume's LocalVolume is in the cache.
    reservations: HashMap<VolumeId, Reservation>,
    exclusions: HashMap<VolumeId, Exclusion>,
    /// When the last exclusions end that a namespace has caused in a class, by both.
    exclusion_ends: HashMap<(String, String), Instant>,
    /// Where each claim's last attempt failed, and when.
    pub(super) failures: HashMap<VolumeId, (NodeName, Instant)>,
    /// The node that each claim must leave, because another claim of its pod has failed there.
    pub(super) must_leave: HashMap<VolumeId, NodeName>,
    /// What each volume last waited for, and since when.
    waits: HashMap<VolumeId, (Wait, Instant)>,
    /// Since when each node has owed a report on one of its pools.
    pub(super) unreported_since: HashMap<NodeName, Instant>,
}

pub(super) struct Reservation {
    node: NodeName,
    pub(super) location: Location,
    pub(super) size: Bytes,
    pub(super) until: Instant,
}

/// Keeps a claim away from nodes that the scheduler would choose again, by telling the scheduler that they
/// have no space for a volume that large. It keeps other large claims of the class away too, so it is brief.
pub(super) struct Exclusion {
    pub(super) class: String,
    pub(super) size: Bytes,
    nodes: BTreeSet<NodeName>,
    pub(super) until: Instant,
}

/// What a volume waits for. Its timer starts again whenever this value changes.
#[derive(Debug, PartialEq)]
pub(super) enum Wait {
    /// For a node's agent to run and to report on the pool.
    Report {
        claim_version: String,
    },
    /// The same, for a volume that is to grow.
    ReportForGrowth,
    /// An outage is timed by itself, so that an agent's restart does not undo hours of zeroing.
    Creation {
        local_uid: String,
        in_outage: bool,
    },
    /// For the nodes of a new pool to say which old volumes they have.
    Search,
    /// For a claim's data source to appear.
    Source,
    /// For an agent that knows copies.
    Upgrade {
        local_uid: String,
    },
    Siblings {
        local_uid: String,
    },
    Erasure {
        local_uid: String,
        node_departed: bool,
    },
    /// For `orphans erase` to delete its LocalVolume.
    Command {
        local_uid: String,
    },
}

impl Memory {
    pub(super) fn reserve(&mut self, id: VolumeId, node: NodeName, location: Location, size: Bytes, now: Instant) {
        self.reservations.insert(id, Reservation { node, location, size, until: now + RESERVATION });
    }

    /// Returns the node that had the reservation.
    pub(super) fn release(&mut self, id: &VolumeId) -> Option<NodeName> {
        self.reservations.remove(id).map(|reservation| reservation.node)
    }

    pub(super) fn reservations_on<'a>(
        &'a self,
        node: &'a NodeName,
        now: Instant,
    ) -> impl Iterator<Item = (&'a VolumeId, &'a Reservation)> {
        self.reservations.iter().filter(move |(_, reservation)| reservation.node == *node && reservation.until > now)
    }

    /// A namespace's exclusions in one class end together, and a pause as long follows them. So pods that can run
    /// nowhere else cannot keep other claims off a node, however many there are.
    pub(super) fn exclude(&mut self, request: &Request, nodes: Vec<NodeName>, now: Instant) {
        let class = request.class.name.clone();
        self.exclusion_ends.retain(|_, end| now < *end + EXCLUSION);
        let until = *self.exclusion_ends.entry((request.namespace.clone(), class.clone())).or_insert(now + EXCLUSION);
        let earlier = self.exclusions.remove(&request.volume).filter(|last| last.until == until);
        let nodes = nodes.into_iter().chain(earlier.into_iter().flat_map(|last| last.nodes)).collect();
        let size = request.requested.max(Bytes(1));
        self.exclusions.insert(request.volume.clone(), Exclusion { class, size, nodes, until });
    }

    pub(super) fn exclusions_of<'a>(
        &'a self,
        node: &'a NodeName,
        now: Instant,
    ) -> impl Iterator<Item = (&'a VolumeId, &'a Exclusion)> {
        self.exclusions.iter().filter(move |(_, exclusion)| exclusion.until > now && exclusion.nodes.contains(node))
    }

    /// How long the volume has been waiting for `wait`.
    pub(super) fn waited(&mut self, id: &VolumeId, wait: Wait, now: Instant) -> Duration {
        let since = self.waits.get(id).filter(|(last, _)| *last == wait).map_or(now, |(_, since)| *since);
        self.waits.insert(id.clone(), (wait, since));
        now - since
    }

    pub(super) fn stop_waiting(&mut self, id: &VolumeId) {
        self.waits.remove(id);
    }

    /// Drops all about a claim that is no longer pending, and returns the nodes that gain space by that.
    pub(super) fn forget_claim(&mut self, id: &VolumeId) -> Vec<NodeName> {
        self.failures.remove(id);
        self.must_leave.remove(id);
        let excluded = self.exclusions.remove(id).into_iter().flat_map(|exclusion| exclusion.nodes);
        excluded.chain(self.release(id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::PersistentVolumeClaim;

    use super::*;
    use crate::{cluster::testing::pending_claim, volumes::testing::Scene};

    #[test]
    fn a_namespace_blocks_a_node_half_the_time_at_most_with_one_claim_or_ever_new_ones() {
        let mut scene = Scene::new();
        scene.put::<PersistentVolumeClaim>(pending_claim("a/c", "1Mi"));
        let claim = scene.view.cluster.pending_claims.get("a/c").unwrap();
        let request = Request::of(&claim, &scene.view).unwrap().unwrap();
        for claims in [1, 200] {
            let mut memory = Memory::default();
            let node = NodeName::from("n1");
            let mut blocked_seconds = 0;
            for second in 0..200 {
                let now = scene.now.instant + Duration::from_secs(second);
                let volume = format!("pvc-{}", second % claims).parse().unwrap();
                memory.exclude(&Request { volume, ..request.clone() }, vec![node.clone()], now);
                blocked_seconds += memory.exclusions_of(&node, now).take(1).count();
            }
            assert_eq!(blocked_seconds, 100, "{claims} claims");
        }
    }
}
