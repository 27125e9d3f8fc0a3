//! The steps of a claim that starts as a copy. It is placed as any claim is. On another node than its source's, it is
//! filled through a transfer. One that starts from a backup is filled by a BackupJob.

use std::sync::Arc;

use api::{
    Explain, NodeName, Problem,
    local_volume::{self, Transfer, reason},
};
use runtime::events::Notice;

use super::{FAILED, warn};
use crate::{
    cluster::PendingClaim,
    volumes::{
        memory::Wait,
        objects::Local,
        plan::{Action, PATIENCE, Plan},
        request::{Refusal, Request},
        source::{Source, Unusable},
    },
};

/// The `source` and the `transfer` of a copy on this node.
pub(super) fn filling(request: &Request, source: Source, node: &NodeName) -> (local_volume::Source, Option<Transfer>) {
    let Source { id, node: source_node, location, filesystem, .. } = source;
    let max_pause_seconds = request.parameters.max_pause.as_secs() as u32;
    let source = local_volume::Source { id, location, filesystem, max_pause_seconds };
    if source_node == *node {
        return (source, None);
    }
    let (source, snapshot_of) = source.as_of_one_instant(&request.volume);
    (source, Some(Transfer { node: source_node, snapshot_of, bytes_per_second: None, last: false }))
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
            plan.stop_waiting();
            let notice = Notice::normal("Copying", format!("node {node} is copying the data"));
            return plan.push(Action::Inform(claim.reference(), notice));
        }
        (Some(ready), None) if ready.reason == reason::SOURCE_UNAVAILABLE => {
            match why_unreachable(plan, local, ready) {
                Some(problem) => problem,
                None => return,
            }
        }
        (Some(ready), None) => ready.to_problem(),
        _ if !plan.is_overdue(wait, PATIENCE) => return,
        (_, Some(outage)) => outage.problem(FAILED),
        (None, None) => {
            Problem::new(FAILED, "its agent has not begun").with_cure("check the agent's pod there, and the disk")
        }
    };
    let not_done = if local.spec.backup.is_some() { "restored the backup" } else { "made the copy" };
    warn(plan, claim, problem.context(format!("node {node} has not {not_done}")));
}

/// `None` while that is normal: its helpers start, or its snapshot is taken or waits for its turn.
fn why_unreachable(plan: &mut Plan<'_>, local: &Local, ready: &api::Condition) -> Option<Problem> {
    let cluster = &plan.view.cluster;
    let Some(Transfer { node: source_node, .. }) = &local.spec.transfer else { return Some(ready.to_problem()) };
    let snapshot = local.awaited_source().and_then(|id| cluster.snapshots.locals.get(id));
    let outage = cluster.outage(source_node).map(|outage| outage.problem(FAILED));
    let fault = snapshot.as_ref().and_then(|snapshot| snapshot.fault());
    if outage.is_none() && fault.is_none() && snapshot.is_none_or(|snapshot| !snapshot.is_ready()) {
        plan.stop_waiting();
        return None;
    }
    let is_overdue = fault.is_some() || plan.is_overdue(Wait::Source, PATIENCE);
    let at_the_source = outage.or(fault).map(|problem| problem.context(format!("its source is on node {source_node}")));
    is_overdue.then(|| at_the_source.unwrap_or_else(|| ready.to_problem()))
}

/// An agent or a CRD that knows no copies makes an empty volume, which must never be given out as one.
fn commit(plan: &mut Plan<'_>, local: &Arc<Local>, claim: &Arc<PendingClaim>) {
    if local.is_filled() {
        return super::commit(plan, local, claim);
    }
    let cause = format!("node {} has made an empty volume in place of the copy", local.spec.node);
    warn(plan, claim, Problem::new(FAILED, cause).with_cure("finish the upgrade of its agent"));
    if plan.is_overdue(Wait::Upgrade { local_uid: local.revision().uid }, PATIENCE) {
        plan.push(Action::Abandon(local.clone()));
    }
}
