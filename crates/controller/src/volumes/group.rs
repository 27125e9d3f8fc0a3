//! The claims that must land on one node together, and the choice of a node for them.

use std::sync::Arc;

use api::{Bytes, Explain, NodeName, Problem, local_volume::State, names::NODE_LABEL};

use super::{
    placement::{self, Demand, Obstacle, Slot},
    plan::Plan,
    request::Request,
    space::{self, Space},
    view::View,
};
use crate::cluster::{Node, Outage, PendingClaim};

/// A claim's request first, then those of its pod's other claims that are not committed yet.
pub(super) struct Group(Vec<Request>);

/// No node can take a group now.
pub(super) struct NoNode {
    pub(super) problem: Problem,
    /// A node owes a report, and may turn out to have the space.
    pub(super) awaits_report: bool,
}

impl Group {
    pub(super) fn around(request: Request, claim: &PendingClaim, view: &View) -> Self {
        let mut requests = vec![request];
        if requests[0].follows_its_pod() {
            requests.extend(open_siblings(claim, view).into_iter().map(|(_, request)| request));
        }
        Self(requests)
    }

    /// `None` unless the claim is one that we would serve.
    pub(super) fn of(claim: &PendingClaim, view: &View) -> Option<Self> {
        Some(Self::around(Request::of(claim, view)?.ok()?, claim, view))
    }

    pub(super) fn first(&self) -> &Request {
        &self.0[0]
    }

    pub(super) fn has_several(&self) -> bool {
        self.0.len() > 1
    }

    /// Reserves space on `node` for every member that has no volume there yet, or for none. Returns
    /// the slot of the first such member.
    pub(super) fn reserve(&self, plan: &mut Plan<'_>, node: &NodeName) -> Result<Option<Slot>, Obstacle> {
        let slots = self.fit(plan, node)?;
        for (request, slot) in &slots {
            plan.memory.reserve(
                request.volume.clone(),
                node.clone(),
                slot.location.clone(),
                slot.size,
                plan.now.instant,
            );
        }
        plan.space_changed(node);
        Ok(slots.into_iter().next().map(|(_, slot)| slot))
    }

    /// The best node that has space for the group.
    pub(super) fn choose_node(&self, plan: &Plan<'_>) -> Result<NodeName, NoNode> {
        let allowed = |node: &Arc<Node>| self.0.iter().all(|request| request.class.allows(node));
        let mut fitting = Vec::new();
        let mut obstacles = Vec::new();
        for node in plan.view.cluster.nodes.all().into_iter().filter(allowed) {
            match self.fit(plan, &node.name) {
                Ok(_) => fitting.push(node),
                Err(Obstacle::NoStorage(_)) => {}
                Err(obstacle) => obstacles.push((node, obstacle)),
            }
        }
        let best = fitting.iter().max_by_key(|node| {
            let has_driver = node.labels.contains_key(NODE_LABEL);
            let mut exclusions = plan.memory.exclusions_of(&node.name, plan.now.instant);
            let is_excluded = exclusions.any(|(id, _)| *id == self.first().volume);
            let has_source = self.first().source.as_ref().is_some_and(|source| source.node == node.name);
            (has_driver, !node.cordoned, !node.tainted, !is_excluded, has_source, self.most_free_on(plan, node))
        });
        match best {
            Some(node) => Ok(node.name.clone()),
            None => Err(NoNode {
                awaits_report: obstacles.iter().any(|(_, obstacle)| *obstacle == Obstacle::Unreported),
                problem: self.explain(obstacles.iter().max_by_key(|(node, _)| self.most_free_on(plan, node))),
            }),
        }
    }

    /// After a failure on `failed`, steers the group to the nodes that can hold it, if there are any.
    pub(super) fn steer_away(&self, plan: &mut Plan<'_>, failed: &NodeName) {
        let nodes = plan.view.cluster.nodes.all().into_iter().map(|node| node.name.clone());
        let (suitable, unsuitable): (Vec<_>, Vec<_>) =
            nodes.partition(|node| node != failed && self.fit(plan, node).is_ok());
        // Closing a node to the largest member closes it to the pod, and to the fewest other claims.
        let largest = self.0.iter().max_by_key(|request| (request.requested, &request.volume));
        let Some(largest) = largest.filter(|_| !suitable.is_empty()) else { return };
        for node in &unsuitable {
            plan.space_changed(node);
        }
        plan.memory.exclude(largest, unsuitable, plan.now.instant);
    }

    fn spaces_on(&self, plan: &Plan<'_>, node: &NodeName) -> Result<Vec<Space>, Outage> {
        let members = Vec::from_iter(self.0.iter().map(|request| &request.volume));
        space::on_node(plan.view, plan.memory, node, &members, plan.now.instant)
    }

    fn most_free_on(&self, plan: &Plan<'_>, node: &Node) -> Option<Bytes> {
        let spaces = self.spaces_on(plan, &node.name).ok()?;
        space::free_in(&spaces, &self.first().parameters.pool).max()
    }

    /// A slot for each member that has no volume on the node yet.
    fn fit(&self, plan: &Plan<'_>, node: &NodeName) -> Result<Vec<(&Request, Slot)>, Obstacle> {
        let is_there = |request: &Request| {
            let local = plan.view.locals.get(request.volume.as_str());
            local.is_some_and(|local| local.spec.node == *node && local.spec.state != State::Erase)
        };
        let members = Vec::from_iter(self.0.iter().filter(|request| !is_there(request)));
        if members.is_empty() {
            return Ok(Vec::new());
        }
        let demands = members.iter().map(|request| Demand { pool: &request.parameters.pool, size: request.size });
        let slots = placement::fit(&Vec::from_iter(demands), &self.spaces_on(plan, node)?)?;
        Ok(members.into_iter().zip(slots).collect())
    }

    /// Why no node fits, by the example of the one that comes nearest.
    fn explain(&self, nearest: Option<&(Arc<Node>, Obstacle)>) -> Problem {
        const REASON: &str = "NoNode";
        let first = self.first();
        let what = if self.has_several() {
            "all the claims of the pod together".into()
        } else {
            format!("a volume of {}", first.size)
        };
        match nearest {
            Some((node, full @ Obstacle::Full { .. })) => full
                .problem(REASON)
                .context(format!("no node has room for {what}. The one with most room is {}", node.name))
                .with_cure("ask for less, free some space, or raise the pool's limit"),
            Some((node, obstacle)) => {
                obstacle.problem(REASON).context(format!("no node can take {what}. For example {}", node.name))
            }
            None => {
                let Request { class, parameters, .. } = first;
                Problem::new(
                    REASON,
                    format!("no node that class {} allows has storage in pool {}", class.name, parameters.pool),
                )
                .with_cure("check the pool's spec.nodes and the class's allowedTopologies")
            }
        }
    }
}

/// The other claims of `claim`'s pod that follow the pod to its node, and could still be sent to another.
pub(super) fn open_siblings(claim: &PendingClaim, view: &View) -> Vec<(Arc<PendingClaim>, Request)> {
    let with_request = |sibling: Arc<PendingClaim>| {
        let local = view.locals.get(sibling.volume.as_str());
        if local.is_some_and(|local| local.spec.state == State::Committed) {
            return None;
        }
        let request = Request::of(&sibling, view)?.ok().filter(Request::follows_its_pod)?;
        Some((sibling, request))
    };
    view.siblings(&claim.key()).into_iter().filter_map(with_request).collect()
}
