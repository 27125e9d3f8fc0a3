//! The steps of a claim that starts as a copy. Its source decides its node, so it waits for no pod and is never sent
//! elsewhere. The scheduler is told of that node, and the pod's other claims keep off any other.

use std::sync::Arc;

use api::{
    Explain, NodeName, Problem,
    local_volume::{State, reason},
    persistent_volume::is_shared,
};
use runtime::events::Notice;

use super::{FAILED, is_report_overdue, local_volume, unselect, warn};
use crate::{
    cluster::PendingClaim,
    volumes::{
        group::Group,
        memory::Wait,
        objects::Local,
        placement::Obstacle,
        plan::{Action, PATIENCE, Plan},
        request::{Refusal, Request},
        source::Unusable,
    },
};

/// Pods on any node reach a ReadWriteMany volume.
fn holds_its_pod(claim: &PendingClaim) -> bool {
    let is_copy = matches!(claim.data_source(), Ok(Some(_)));
    is_copy && !is_shared(claim.spec.access_modes.as_deref().unwrap_or_default())
}

pub(super) fn admit(plan: &mut Plan<'_>, claim: &Arc<PendingClaim>, group: &Group, node: NodeName) {
    let request = group.first();
    let on_node = format!("the source is on node {node}, where its copy must be made");
    if plan.view.cluster.nodes.get(node.as_str()).is_some_and(|node| !request.class.allows(&node)) {
        let problem = Problem::new(FAILED, format!("class {} does not allow that node", request.class.name));
        return warn(plan, claim, problem.context(on_node).with_cure("create the claim again with another class"));
    }
    // The scheduler then rules out every other node for the claim's pods.
    if request.class.waits_for_consumer && holds_its_pod(claim) && claim.selected_node.as_ref() != Some(&node) {
        return plan.push(Action::Select(claim.clone(), node));
    }
    match group.reserve(plan, &node) {
        Ok(Some(slot)) => plan.push(Action::Create(Box::new(local_volume(claim, request, node, slot)))),
        Ok(None) => {}
        Err(Obstacle::Unreported) if !is_report_overdue(plan, claim) => {}
        Err(obstacle) => {
            let cure = match obstacle {
                Obstacle::Full { .. } => "free some space there, or raise the pool's limit",
                Obstacle::NoStorage(_) => "create the claim again with a class whose pool is on that node",
                _ => "bring that node back",
            };
            warn(plan, claim, obstacle.problem(FAILED).context(on_node).or_cure(cure));
        }
    }
}

/// A source that is still being made is worth no warning, and neither is one that our caches are about to get.
pub(super) fn await_source(plan: &mut Plan<'_>, claim: &PendingClaim, refusal: &Refusal) -> bool {
    match refusal {
        Refusal::Source(_, Unusable::NotReady) => {
            plan.push(Action::Inform(claim.reference(), Notice::normal("WaitingForSource", refusal.to_string())));
            true
        }
        Refusal::Source(_, Unusable::Missing) => !plan.is_overdue(Wait::Source, super::COOL_DOWN),
        _ => false,
    }
}

pub(in crate::volumes) fn follow(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>) {
    let node = &local.spec.node;
    let outage = plan.view.cluster.outage(node);
    let wait = Wait::Creation { local_uid: local.revision().uid, in_outage: outage.is_some() };
    let problem = match (local.current_ready(), outage) {
        (Some(ready), _) if ready.reason == reason::AVAILABLE => return commit(plan, local, claim),
        (Some(ready), _) if ready.reason == reason::GIVEN_UP => {
            let mut problem = ready.to_problem();
            problem.cause += ". It is not tried again until the claim is created again";
            problem
        }
        (Some(ready), None) if ready.reason == reason::WORKING => {
            let notice = Notice::normal("Copying", format!("node {node} is copying the data"));
            return plan.push(Action::Inform(claim.reference(), notice));
        }
        (Some(ready), None) => ready.to_problem(),
        _ if !plan.is_overdue(wait, PATIENCE) => return,
        (_, Some(outage)) => outage.problem(FAILED),
        (None, None) => {
            Problem::new(FAILED, "its agent has not begun").with_cure("check the agent's pod there, and the disk")
        }
    };
    warn(plan, claim, problem.context(format!("node {node} has not made the copy")));
}

/// An agent or a CRD that knows no copies makes an empty volume, which must never be given out as one.
fn commit(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>) {
    let copied_from = local.status.as_ref().and_then(|status| status.copied_from.as_ref());
    if copied_from.is_some() && copied_from == local.spec.source.as_ref().map(|source| &source.id) {
        return plan.push(Action::Commit(local.clone()));
    }
    let cause = format!("node {} has made an empty volume in place of the copy", local.spec.node);
    warn(plan, claim, Problem::new(FAILED, cause).with_cure("finish the upgrade of its agent"));
    if plan.is_overdue(Wait::Upgrade { local_uid: local.revision().uid }, PATIENCE) {
        plan.push(Action::Abandon(local.clone()));
    }
}

/// Whether an empty claim must wait, because a copy holds its pod to a node that is not known yet, or to another.
pub(super) fn waits_for_sibling(plan: &mut Plan<'_>, claim: &Arc<PendingClaim>) -> bool {
    let Some(selected) = &claim.selected_node else { return false };
    for sibling in plan.view.siblings(&claim.key()).into_iter().filter(|sibling| holds_its_pod(sibling)) {
        let local = plan.view.locals.get(sibling.volume.as_str()).filter(|local| local.spec.state != State::Erase);
        let node = match (local, Request::of(&sibling, plan.view)) {
            (Some(local), _) => Some(local.spec.node.clone()),
            (None, Some(request)) => request.ok().and_then(|request| Some(request.source?.node)),
            // It is another driver's.
            (None, None) => continue,
        };
        match node {
            Some(node) if node == *selected => continue,
            Some(_) => unselect(plan, claim),
            None => {
                let message = format!("claim {} of the same pod waits for its source", sibling.revision.name);
                plan.push(Action::Inform(claim.reference(), Notice::normal("WaitingForSource", message)));
                plan.run_again_within(super::COOL_DOWN);
            }
        }
        return true;
    }
    false
}
