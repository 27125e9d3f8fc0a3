//! From the moment when no new pod may have the old volume, until the new one is whole. The claim is made Lost before
//! any pod is evicted, so that the pod's successor waits for the new volume, and is not sent to the old node.

use std::{sync::Arc, time::Duration};

use api::{
    Problem,
    local_volume::Step,
    volume_move::{Phase, Pods, reason::HELD_UP},
    volume_replacement::{Member, Stage},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;

use super::{Action, Plan, Seen, SeenMember, claim_phase, copying, revision, volume_phase};
use crate::{cluster::ScheduledPod, moves::objects};

/// How long the pods are kept from their old volume for a switch that gets nowhere. An agent that crashes a few times
/// in a row is back within this.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
/// The scheduler and kubelet hear well within this that a claim is Lost.
const TOO_LATE: SignedDuration = SignedDuration::from_secs(3);

/// Whether the pod may have the old volume, or may wait for it. `since` is when its claim became Lost.
pub(in crate::moves) fn is_in_the_way(has_started: bool, created: Option<Timestamp>, since: Option<Timestamp>) -> bool {
    has_started || created.zip(since).is_none_or(|(created, since)| created.duration_since(since) < TOO_LATE)
}

pub(super) fn plan(plan: &mut Plan, seen: &Seen) {
    plan.is(Phase::Stopping, "copying what is left");
    let mut are_withdrawn = true;
    for (member, found) in seen.each() {
        plan.order(member, found, Step::Close);
        are_withdrawn &= withdraw(plan, seen, member, found);
        copying::keep_filling(plan, seen, member, found);
    }
    if !are_withdrawn {
        let problem = Problem::new(HELD_UP, "Kubernetes has not let go of the claim's PersistentVolume");
        return plan.note(problem.with_cure("check that kube-controller-manager runs"), true);
    }

    let since = seen.replacement.spec.lost_at.as_ref().map(|time| time.0);
    if since.is_none() {
        return plan.actions.push(Action::Update(json!({"lostAt": MicroTime(seen.now)})));
    }
    let in_the_way = |found: &SeenMember| {
        Vec::from_iter(found.pods.iter().filter(|pod| is_in_the_way(pod.has_started, pod.created, since)).cloned())
    };
    let mut pods: Vec<Arc<ScheduledPod>> = seen.members.iter().flat_map(in_the_way).collect();
    pods.sort_by(|one, other| one.identity.name.cmp(&other.identity.name));
    pods.dedup();
    let evicts = seen.request.as_ref().is_some_and(|request| request.pods == Pods::Evict);
    for pod in &pods {
        let name = &pod.identity.name;
        plan.message = format!("waiting for pod {name} to stop");
        if let Some(gone_by) = pod.gone_by {
            match Duration::try_from(seen.now.duration_until(gone_by)) {
                Ok(left) => plan.again_within = Some(plan.again_within.map_or(left, |other| other.min(left))),
                Err(_) => {
                    let problem = Problem::new(HELD_UP, format!("pod {name} has not stopped within its grace period"));
                    plan.note(problem.with_cure(format!("check its node {}", pod.node)), true)
                }
            }
            continue;
        }
        // One that has not started never will where it is.
        if evicts || !pod.has_started {
            plan.actions.push(Action::Evict(pod.clone()));
        } else {
            plan.note(Problem::new(HELD_UP, format!("pod {name} has started meanwhile")).with_cure("stop it"), false);
        }
    }

    let mut can_switch = pods.iter().all(|pod| pod.identity.terminating);
    for (index, (member, found)) in seen.each().enumerate() {
        let has_pods = !in_the_way(found).is_empty();
        let is_unused = is_unused(member, found);
        let is_last =
            found.target.as_ref().and_then(|target| target.spec.transfer.as_ref()).is_none_or(|transfer| transfer.last);
        if member.original.is_none() && !has_pods && !is_last {
            plan.actions.push(Action::EndImport(index));
        }
        if !has_pods && !is_unused {
            let problem = Problem::new(HELD_UP, format!("its old volume is still mounted: {}", member.place));
            let fault = found.original.as_ref().and_then(|original| original.fault());
            plan.note(fault.unwrap_or(problem.with_cure("stop what else uses it there")), true);
        }
        // Nothing closes another driver's volume.
        can_switch &= member.original.is_some() || !has_pods;
        can_switch &= is_unused && found.is_filled() && found.target_outage.is_none();
    }
    if can_switch {
        plan.trouble = None;
        plan.actions.push(Action::Update(json!({"stage": Stage::Switching})));
    }
}

/// Whether nothing can write to the old volume any more. A copy of that volume is whole only after that.
fn is_unused(member: &Member, found: &SeenMember) -> bool {
    let is_its_copy = member.target.source.as_ref().map(|source| &source.id) == member.original.as_ref();
    let closed_for = found.original.as_ref().and_then(|original| original.status.as_ref()?.unused_for.as_ref());
    let is_known_to_be = if is_its_copy { found.is_filled() } else { found.has_original_departed };
    member.original.is_none() || closed_for == Some(&member.target.id) || is_known_to_be
}

/// Takes the PersistentVolume from its claim. Returns whether the claim is Lost.
fn withdraw(plan: &mut Plan, seen: &Seen, member: &Member, found: &SeenMember) -> bool {
    let placeholder = objects::placeholder(member, &seen.own_namespace);
    if let Some(volume) = &found.volume {
        let owner = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.name.as_ref());
        if owner != placeholder.name.as_ref() {
            let owner = json!({"namespace": placeholder.namespace, "name": placeholder.name, "uid": null, "resourceVersion": null});
            let patch = json!({"spec": {"claimRef": owner, "persistentVolumeReclaimPolicy": objects::RETAIN}});
            plan.actions.push(Action::UpdateVolume(revision(volume), patch));
            return false;
        }
        if volume_phase(volume) != "Available" {
            return false;
        }
    }
    // Kubernetes would say so itself within 15 s, with a warning.
    let not_lost = found.claim.as_ref().filter(|claim| claim_phase(claim) != "Lost");
    plan.actions.extend(not_lost.map(|claim| Action::MarkLost(revision(claim))));
    not_lost.is_none()
}
