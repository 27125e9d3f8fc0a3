//! The claims that must land on one node together, and the choice of a node for them. Nothing here
//! waits, so no other job can take the room between our counting it and our reserving it.

use std::sync::Arc;

use api::{
    Bytes, NodeName,
    local_volume::{Location, State},
    names::NODE_LABEL,
};
use tokio::time::Instant;

use super::{
    Memory,
    memory::{DETOUR, Detour},
    placement::{self, Demand, Misfit},
    request::Request,
    room::{self, Absence, Room},
};
use crate::{
    Controller,
    observed::{Claim, Node, Observed},
};

#[derive(Debug, thiserror::Error)]
pub(super) enum Obstacle {
    #[error(transparent)]
    Absent(#[from] Absence),
    #[error(transparent)]
    Misfit(#[from] Misfit),
}

/// Where a volume goes, and its real size there.
type Place = (Location, Bytes);

/// A claim's request first, then those of its pod's other claims that are not committed yet.
pub(super) struct Group(Vec<Request>);

impl Group {
    pub(super) fn around(request: Request, claim: &Claim, observed: &Observed) -> Self {
        let siblings = if request.class.waits_for_consumer { siblings(claim, observed) } else { Vec::new() };
        Self(std::iter::once(request).chain(siblings.into_iter().map(|(_, request)| request)).collect())
    }

    pub(super) fn first(&self) -> &Request {
        &self.0[0]
    }

    pub(super) fn is_several(&self) -> bool {
        self.0.len() > 1
    }

    /// Reserves room on `node` for every member that has no volume there yet, or for none. Returns
    /// the first such member's place.
    pub(super) fn reserve(&self, controller: &Controller, node: &NodeName) -> Result<Option<Place>, Obstacle> {
        let mut memory = controller.memory.lock();
        let (members, locations) = self.fit(&controller.observed, &memory, node)?;
        for (request, (location, size)) in members.iter().zip(&locations) {
            memory.reserve(request.volume.clone(), node.clone(), location.clone(), *size);
        }
        controller.room_changed(node);
        Ok(locations.into_iter().next())
    }

    fn rooms(&self, observed: &Observed, memory: &Memory, node: &NodeName) -> Result<Vec<Room>, Absence> {
        room::on_node(observed, memory, node, &self.0.iter().map(|request| &request.volume).collect::<Vec<_>>())
    }

    fn fit(
        &self,
        observed: &Observed,
        memory: &Memory,
        node: &NodeName,
    ) -> Result<(Vec<&Request>, Vec<Place>), Obstacle> {
        let ordered = |request: &&Request| {
            observed
                .locals
                .get(request.volume.as_str())
                .is_some_and(|local| local.spec.node == *node && local.spec.state != State::Erase)
        };
        let members: Vec<&Request> = self.0.iter().filter(|request| !ordered(request)).collect();
        if members.is_empty() {
            return Ok(Default::default());
        }
        let demands: Vec<_> =
            members.iter().map(|request| Demand { pool: &request.parameters.pool, size: request.size }).collect();
        let locations = placement::fit(&demands, &self.rooms(observed, memory, node)?)?;
        Ok((members, locations))
    }

    /// The best node that has room for the group, or why there is none.
    pub(super) fn choose_node(&self, controller: &Controller) -> Result<NodeName, String> {
        let (observed, memory, first) = (&controller.observed, controller.memory.lock(), self.first());
        let free = |node: &Node| {
            let rooms = self.rooms(observed, &memory, &node.name).unwrap_or_default();
            room::free_in(&rooms, &first.parameters.pool).max()
        };
        let nodes =
            observed.nodes.all().into_iter().filter(|node| self.0.iter().all(|request| request.class.allows(node)));
        let verdicts: Vec<(Arc<Node>, Option<Obstacle>)> =
            nodes.map(|node| (node.clone(), self.fit(observed, &memory, &node.name).err())).collect();
        let fitting = verdicts.iter().filter(|(_, obstacle)| obstacle.is_none()).map(|(node, _)| node);
        let best = fitting.max_by_key(|node| {
            let diverted = memory.detours_around(&node.name).any(|(id, _)| *id == first.volume);
            (node.labels.contains_key(NODE_LABEL), !node.cordoned, !node.tainted, !diverted, free(node))
        });
        if let Some(node) = best {
            return Ok(node.name.clone());
        }

        let relevant = verdicts.iter().filter_map(|(node, obstacle)| Some((node, obstacle.as_ref()?)));
        let nearest = relevant
            .filter(|(_, obstacle)| !matches!(obstacle, Obstacle::Misfit(Misfit::NotOffered(_))))
            .max_by_key(|(node, _)| free(node));
        let what = if self.is_several() {
            "all the claims of the pod together".into()
        } else {
            format!("a volume of {}", first.size)
        };
        Err(match nearest {
            Some((node, full @ Obstacle::Misfit(Misfit::Full { .. }))) => format!(
                "no node has room for {what}. The one with most room is {}: {full}. Ask for less, free some space, or raise the pool's limit",
                node.name
            ),
            Some((node, obstacle)) => format!("no node can take {what}. For example {}: {obstacle}", node.name),
            None => format!(
                "no node that class {} allows has storage in pool {}; check the pool's spec.nodes and the class's allowedTopologies",
                first.class.name, first.parameters.pool
            ),
        })
    }

    /// After a failure on `failed`, steers the group to the nodes that can hold it, if there are any.
    pub(super) fn divert(&self, controller: &Controller, failed: &NodeName) {
        let mut memory = controller.memory.lock();
        let nodes = controller.observed.nodes.all().into_iter().map(|node| node.name.clone());
        let (open, closed): (Vec<_>, Vec<_>) =
            nodes.partition(|node| node != failed && self.fit(&controller.observed, &memory, node).is_ok());
        // Closing a node to the largest member closes it to the pod, and to fewest other claims.
        let largest = self.0.iter().max_by_key(|request| (request.asked, &request.volume));
        if let Some(largest) = largest.filter(|_| !open.is_empty()) {
            closed.iter().for_each(|node| controller.room_changed(node));
            let (class, size) = (largest.class.name.clone(), largest.asked.max(Bytes(1)));
            memory
                .divert(largest.volume.clone(), Detour { class, size, nodes: closed, until: Instant::now() + DETOUR });
        }
    }
}

/// The claims of `claim`'s pod that follow it to its node, and could still be sent to another.
pub(super) fn siblings(claim: &Claim, observed: &Observed) -> Vec<(Arc<Claim>, Request)> {
    let committed = |sibling: &Claim| {
        observed.locals.get(sibling.volume.as_str()).is_some_and(|local| local.spec.state == State::Committed)
    };
    let request =
        |sibling: &Claim| Request::of(sibling, observed)?.ok().filter(|request| request.class.waits_for_consumer);
    let open = observed.siblings(&claim.key()).into_iter().filter(|sibling| !committed(sibling));
    open.filter_map(|sibling| Some((sibling.clone(), request(&sibling)?))).collect()
}
