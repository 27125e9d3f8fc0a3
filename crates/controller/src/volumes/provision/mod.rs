//! A volume's steps from its claim to its PersistentVolume. The LocalVolume is written before a disk
//! is touched, so a claim that is deleted at any moment leaves nothing behind.

#[cfg(test)]
mod backup_tests;
pub(super) mod copies;
#[cfg(test)]
mod copy_tests;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use api::{
    Explain, LocalVolume, NodeName, Problem,
    attributes::Attributes,
    local_volume::{LocalVolumeSpec, PENDING, State, reason},
    orphan::START_EMPTY,
};
use serde_json::json;

use super::{
    group::{self, Group},
    memory::Wait,
    objects::{Local, PendingSettings},
    old_volumes,
    placement::{Obstacle, Slot},
    plan::{Action, Job, PATIENCE, Plan, Update},
    request::Request,
};
use crate::cluster::{Outage, PendingClaim};

pub(super) const FAILED: &str = "ProvisioningFailed";
/// An agent that runs but has made no volume in this time is taken to be stuck.
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);
/// Between attempts at a claim that the scheduler does not pace.
const COOL_DOWN: Duration = Duration::from_secs(5);

pub(super) fn admit(plan: &mut Plan<'_>, claim: &Arc<PendingClaim>) {
    let group = match Request::of(claim, plan.view) {
        Some(Ok(request)) => Group::around(request, claim, plan.view),
        Some(Err(refusal)) if copies::await_source(plan, claim, &refusal) => return,
        Some(Err(refusal)) => return warn(plan, claim, refusal.problem(FAILED)),
        None => return,
    };
    if waits_for_old_volume(plan, claim, &group) {
        return;
    }
    let Some(node) = claim.selected_node.clone().or_else(|| choose_node(plan, claim, &group)) else { return };
    match group.reserve(plan, &node) {
        Ok(Some(slot)) => {
            plan.memory.must_leave.remove(&claim.volume);
            plan.push(Action::Create(Box::new(local_volume(claim, group.first(), node, slot))));
        }
        Ok(None) => {}
        // The report is normally a moment away, and queues this claim again. That is no cause for a warning.
        Err(Obstacle::Unreported) if !is_report_overdue(plan, claim) => {}
        Err(stopped @ Obstacle::Outage(Outage::AgentStopped)) if !is_report_overdue(plan, claim) => {
            warn(plan, claim, stopped.problem(FAILED).context(format!("waiting for node {node}")));
        }
        Err(obstacle) => {
            let mut problem = obstacle.problem(FAILED);
            // For a single claim, the capacity that we publish says all that the scheduler needs.
            if group.has_several() {
                group.steer_away(plan, &node);
                if matches!(obstacle, Obstacle::Full { .. }) {
                    problem.cause += " for the pod's claims together";
                }
            }
            send_back(plan, claim, &node, problem);
        }
    }
}

pub(super) fn await_agent(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>) {
    let node = &local.spec.node;
    let outage = plan.view.cluster.outage(node);
    let wait = || Wait::Creation { local_uid: local.revision().uid, in_outage: outage.is_some() };
    if !plan.is_overdue(wait(), PATIENCE) {
        return;
    }
    let silence = Problem::new(FAILED, "its agent has not made the volume")
        .with_cure("check the agent's pod there, and the disk");
    if let Some(outage) = outage {
        relocate(plan, local, claim, outage.problem(FAILED));
    } else if local.current_ready().is_some() {
        warn(plan, claim, Problem::new(FAILED, format!("waiting for node {node}, which is zeroing the volume")));
    } else if plan.is_overdue(wait(), GIVE_UP_AFTER) {
        relocate(plan, local, claim, silence);
    } else {
        warn(plan, claim, silence.context(format!("waiting for node {node}")));
    }
}

/// The node has failed for a cause that its published capacity does not show, so steer the claim away.
pub(super) fn relocate(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>, problem: Problem) {
    // If an earlier attempt's volume is in another of the pool's volume groups, take that volume.
    let found_in = local.status.as_ref().and_then(|status| status.found_in.as_ref());
    let storage_node = plan.view.cluster.storage_nodes.get(local.spec.node.as_str());
    let entries = storage_node.iter().flat_map(|node| &node.spec.pools).filter(|entry| entry.name == local.spec.pool);
    let mut others = entries.map(|entry| &entry.location).filter(|location| **location != local.spec.location);
    if let Some(location) = others.find(|location| Some(&location.to_string()) == found_in) {
        return plan.push(Action::Update(local.clone(), Update::Location(location.clone())));
    }
    if let Some(group) = Group::of(claim, plan.view) {
        group.steer_away(plan, &local.spec.node);
    }
    give_up(plan, local, claim, problem);
}

/// Commits the volume once its pod's other volumes are made too. Until then all of them can go elsewhere.
pub(super) fn commit(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>) {
    let node = &local.spec.node;
    let sibling_failed = || Problem::new(FAILED, "another claim of the same pod failed there");
    if plan.memory.must_leave.get(&claim.volume) == Some(node) {
        return give_up(plan, local, claim, sibling_failed());
    }
    let is_made = |sibling: &PendingClaim| {
        let other = plan.view.locals.get(sibling.volume.as_str()).filter(|other| other.spec.node == *node);
        other.is_some_and(|other| other.current_ready().is_some_and(|ready| ready.reason == reason::AVAILABLE))
    };
    let siblings = group::open_siblings(claim, plan.view).into_iter().map(|(sibling, _)| sibling);
    let unmade = Vec::from_iter(siblings.filter(|sibling| !is_made(sibling)));
    if !unmade.is_empty()
        && let Some(group) = Group::of(claim, plan.view).filter(Group::has_several)
    {
        // A sibling that is on its way here has deadlines of its own. The scheduler may never send the others.
        let one_is_coming = unmade.iter().any(|sibling| sibling.selected_node.as_ref() == Some(node));
        if one_is_coming || !plan.is_overdue(Wait::Siblings { local_uid: local.revision().uid }, PATIENCE) {
            return;
        }
        // A sibling that failed before this LocalVolume existed could not tell it to leave.
        let has_failed_here = |sibling: &Arc<PendingClaim>| {
            let last_failure = plan.memory.failures.get(&sibling.volume);
            last_failure.is_some_and(|(failed_on, at)| failed_on == node && plan.now.instant - *at < GIVE_UP_AFTER)
        };
        if unmade.iter().any(has_failed_here) {
            return relocate(plan, local, claim, sibling_failed());
        }
        if let Err(obstacle) = group.reserve(plan, node) {
            return relocate(plan, local, claim, obstacle.problem(FAILED).context("for the pod's other claims"));
        }
    }
    plan.push(Action::Commit(local.clone()));
}

fn warn(plan: &mut Plan<'_>, claim: &PendingClaim, problem: Problem) {
    plan.warn(claim.reference(), problem.with_reason(FAILED));
}

fn is_report_overdue(plan: &mut Plan<'_>, claim: &PendingClaim) -> bool {
    plan.is_overdue(Wait::Report { claim_version: claim.revision.version.clone() }, PATIENCE)
}

/// Whether the claim must wait, because it or another claim of its pod may have an old volume.
fn waits_for_old_volume(plan: &mut Plan<'_>, claim: &Arc<PendingClaim>, group: &Group) -> bool {
    let view = plan.view;
    if let Some(problem) = old_volumes::find(view, claim) {
        plan.warn(claim.reference(), problem);
        return true;
    }
    // The old volume decides the pod's node.
    if let Some(sibling) = view.siblings(&claim.key()).iter().find(|other| old_volumes::find(view, other).is_some()) {
        let cause = format!("waiting for claim {} of the same pod, which has an old volume", sibling.revision.name);
        warn(plan, claim, Problem::new(FAILED, cause));
        unselect(plan, claim);
        return true;
    }
    let unsearched = old_volumes::unsearched_node(view, &group.first().parameters.pool, plan.now.wall);
    let Some(node) = unsearched.filter(|_| !claim.starts_empty) else { return false };
    if plan.is_overdue(Wait::Search, PATIENCE) {
        let cause = format!("the pool is new, and node {node} has not said whether it has an old volume of this claim");
        let cure = format!("check its agent, or annotate the claim with {START_EMPTY}=true");
        warn(plan, claim, Problem::new(FAILED, cause).with_cure(cure));
    }
    plan.run_again_within(COOL_DOWN);
    true
}

/// For a claim that the scheduler has given no node: the node to make its volume on now, if that is our choice.
fn choose_node(plan: &mut Plan<'_>, claim: &PendingClaim, group: &Group) -> Option<NodeName> {
    let choice = group.choose_node(plan);
    let awaits_report = choice.as_ref().is_err_and(|no_node| no_node.awaits_report);
    if !awaits_report {
        plan.stop_waiting();
    } else if !is_report_overdue(plan, claim) {
        return None;
    }
    let node = match choice {
        Ok(node) => node,
        // The scheduler says nothing on a claim that fits nowhere, so that is for us to say.
        Err(no_node) => {
            warn(plan, claim, no_node.problem);
            return None;
        }
    };
    if group.first().class.waits_for_consumer {
        return None;
    }
    let since_failure = plan.memory.failures.get(&claim.volume).map(|(_, at)| plan.now.instant - *at);
    if let Some(elapsed) = since_failure.filter(|elapsed| *elapsed < COOL_DOWN) {
        plan.run_again_within(COOL_DOWN - elapsed);
        return None;
    }
    Some(node)
}

fn give_up(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>, problem: Problem) {
    plan.push(Action::Abandon(local.clone()));
    send_back(plan, claim, &local.spec.node, problem);
}

/// Tells the user, makes the pod's other claims leave the node too, and asks the scheduler to choose again.
fn send_back(plan: &mut Plan<'_>, claim: &Arc<PendingClaim>, node: &NodeName, problem: Problem) {
    warn(plan, claim, problem.context(format!("looking for another node, because node {node} cannot take the volume")));
    plan.memory.failures.insert(claim.volume.clone(), (node.clone(), plan.now.instant));
    if let Some(reserved_on) = plan.memory.release(&claim.volume) {
        plan.space_changed(&reserved_on);
    }
    for (sibling, _) in group::open_siblings(claim, plan.view) {
        let local = plan.view.locals.get(sibling.volume.as_str());
        if local.is_some_and(|local| local.spec.node == *node && local.spec.state == State::Provisioning) {
            plan.memory.must_leave.insert(sibling.volume.clone(), node.clone());
            plan.push(Action::Wake(Job::Volume(sibling.volume.clone()), Duration::ZERO));
        }
    }
    unselect(plan, claim);
}

fn unselect(plan: &mut Plan<'_>, claim: &Arc<PendingClaim>) {
    if claim.selected_node.is_some() {
        plan.push(Action::Unselect(claim.clone()));
    }
}

fn local_volume(claim: &PendingClaim, request: &Request, node: NodeName, slot: Slot) -> LocalVolume {
    let Request { class, parameters, .. } = request;
    let (source, transfer) = request.source.clone().map(|source| copies::filling(request, source, &node)).unzip();
    let attributes = Attributes { node, pool: parameters.pool.clone(), location: slot.location };
    let spec = LocalVolumeSpec {
        state: State::Provisioning,
        root: Some(parameters.root),
        source,
        transfer: transfer.flatten(),
        backup: request.backup.clone(),
        ..LocalVolumeSpec::committed(attributes, slot.size, parameters.filesystem, Some(claim.to_claim_ref()))
    };
    let settings = PendingSettings {
        access_modes: claim.spec.access_modes.clone().unwrap_or_default(),
        reclaim_policy: class.reclaim_policy.clone(),
        mount_options: class.mount_options.clone(),
    };
    let mut local = LocalVolume::labelled(claim.volume.as_str(), spec);
    local.metadata.annotations = Some([(PENDING.into(), json!(settings).to_string())].into());
    local
}
