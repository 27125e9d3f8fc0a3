//! While the new volumes are filled. Nothing of the claims has been touched, so a trouble only delays it.

use api::{
    Problem,
    local_volume::reason,
    volume_move::{Phase, Pods, reason::HELD_UP},
    volume_replacement::Member,
};
use serde_json::json;

use super::{Action, Plan, Seen, SeenMember};
use crate::moves::objects;

pub(super) fn plan(plan: &mut Plan, seen: &Seen) {
    for (member, found) in seen.each() {
        keep_filling(plan, seen, member, found);
    }
    let has_caught_up = |found: &SeenMember| {
        let progress = found.target.as_ref().and_then(|target| target.status.as_ref()?.progress);
        found.is_filled() || progress.is_some_and(|progress| progress.caught_up)
    };
    if !seen.members.iter().all(has_caught_up) {
        return plan.is(Phase::Copying, "copying the data while the pods go on");
    }
    let staying = seen.members.iter().flat_map(|found| &found.pods).find(|pod| !pod.identity.terminating);
    let evicts = seen.request.as_ref().is_some_and(|request| request.pods == Pods::Evict);
    match staying {
        Some(pod) if !evicts => {
            let message = format!(
                "the copy is ready. Stop pod {}, or set spec.pods to Evict, as --pods=evict does",
                pod.identity.name
            );
            plan.is(Phase::Waiting, message)
        }
        Some(_) if seen.another_evicts => {
            plan.is(Phase::Waiting, "the copy is ready, and another move evicts its pods first")
        }
        _ => {
            plan.is(Phase::Waiting, "the copy is ready");
            if plan.trouble.is_none() && plan.actions.is_empty() {
                plan.actions.push(Action::BeginStopping);
            }
        }
    }
}

/// Makes what the copy needs, and notes what keeps it from going on.
pub(super) fn keep_filling(plan: &mut Plan, seen: &Seen, member: &Member, found: &SeenMember) {
    if let Some(volume) = found.volume.as_ref().filter(|_| member.original.is_none()) {
        let (volume, claim) = objects::stand_in(member, volume, &seen.own_namespace);
        plan.actions.extend(found.stand_in_volume.is_none().then(|| Action::CreateVolume(volume.into())));
        plan.actions.extend(found.stand_in_claim.is_none().then(|| Action::CreateClaim(claim.into())));
    }
    let limit = seen.request.as_ref().and_then(|request| request.bytes_per_second);
    let Some(target) = &found.target else {
        let mut local = objects::local_volume(member);
        local.spec.transfer.iter_mut().for_each(|transfer| transfer.bytes_per_second = limit);
        return plan.actions.push(Action::CreateLocal(local.into()));
    };
    if target.active_transfer().is_some_and(|transfer| transfer.bytes_per_second != limit) {
        plan.actions
            .push(Action::UpdateLocal(member.target.id.clone(), json!({"transfer": {"bytesPerSecond": limit}})));
    }

    let source_outage = found.source_outage.clone().filter(|_| !found.is_filled());
    if let Some(outage) = found.target_outage.clone().or(source_outage) {
        plan.note(outage, true);
    }
    let on_its_node = format!("on node {}", member.target.node);
    match api::condition::ready(target.conditions()) {
        Some(ready) if [reason::WORKING, reason::AVAILABLE].contains(&&*ready.reason) => {}
        Some(ready) if ready.reason == reason::SOURCE_UNAVAILABLE => {
            plan.note(found.helper_problem.clone().unwrap_or_else(|| ready.to_problem().context(on_its_node)), true)
        }
        Some(ready) => plan.note(ready.to_problem().context(on_its_node), false),
        None => {
            let silence = Problem::new(HELD_UP, "its agent has not answered").context(on_its_node);
            plan.note(silence.with_cure("check the agent's pod there, and the disk"), true)
        }
    }
}
