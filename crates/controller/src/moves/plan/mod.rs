//! A replacement's state machine: what it needs next, as a pure function of what has been seen.
//!
//! `copying` fills the new volumes. `stopping` closes the old ones, takes their PersistentVolumes from the claims,
//! and has the pods stop. `switching` gives the claims new PersistentVolumes, or on a rollback the old ones again.
//! `keeping` erases the originals in the end.

mod copying;
mod keeping;
mod stopping;
mod switching;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use api::{
    LocalVolume, Problem, VolumeReplacement,
    local_volume::{Step, Succession, reason},
    volume_move::{Phase, Request, reason::HELD_UP},
    volume_replacement::{Member, Stage},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use runtime::client::Revision;
use serde_json::{Value, json};

pub(super) use self::stopping::is_in_the_way;
use crate::cluster::ScheduledPod;

pub(super) struct Seen {
    pub(super) replacement: VolumeReplacement,
    /// `None` once it is deleted.
    pub(super) request: Option<Request>,
    /// In the order of the replacement's volumes.
    pub(super) members: Vec<SeenMember>,
    /// Another move of the namespace has pods to evict, which may have the same disruption budget.
    pub(super) another_evicts: bool,
    /// What has held it up without a break, and for how long.
    pub(super) held_up: Option<(Problem, Duration)>,
    pub(super) own_namespace: String,
    pub(super) now: Timestamp,
}

#[derive(Default)]
pub(super) struct SeenMember {
    /// Only the claim that was admitted, and no later one of its name.
    pub(super) claim: Option<PersistentVolumeClaim>,
    /// Whatever PersistentVolume has the name.
    pub(super) volume: Option<PersistentVolume>,
    pub(super) original: Option<LocalVolume>,
    pub(super) target: Option<LocalVolume>,
    /// The LocalVolume of that PersistentVolume, if its node serves.
    pub(super) current: Option<LocalVolume>,
    /// Something else needs the original.
    pub(super) is_original_needed: bool,
    pub(super) pods: Vec<Arc<ScheduledPod>>,
    /// Why the node of the new volume, or that of its source, does nothing.
    pub(super) target_outage: Option<Problem>,
    pub(super) source_outage: Option<Problem>,
    /// The Node of the new volume, that of its source, or that of the original, has been deleted.
    pub(super) has_target_departed: bool,
    pub(super) has_source_departed: bool,
    pub(super) has_original_departed: bool,
    pub(super) helper_problem: Option<Problem>,
    /// For another driver's volume.
    pub(super) stand_in_volume: Option<Revision>,
    pub(super) stand_in_claim: Option<Revision>,
}

/// Actions are applied in order, and the first that fails ends the job.
#[derive(Debug)]
pub(super) enum Action {
    /// A merge patch for the replacement's spec, which applies only to the version that was seen.
    Update(Value),
    Delete,
    /// Go on to `Stopping`, if the API server confirms that the pods can stop and start again.
    BeginStopping,
    CreateLocal(Box<LocalVolume>),
    /// A merge patch for the spec of the LocalVolume of this id.
    UpdateLocal(String, Value),
    /// Tell an import that its next pass is the last, if the API server confirms that no pod has the claim.
    EndImport(usize),
    EraseOriginal(Revision),
    /// Delete a LocalVolume, and leave what is on its disk as an orphan.
    ForgetLocal(Revision),
    CreateVolume(Box<PersistentVolume>),
    UpdateVolume(Revision, Value),
    DeleteVolume(Revision),
    CreateClaim(Box<PersistentVolumeClaim>),
    AnnotateClaim(Revision, Value),
    MarkLost(Revision),
    DeleteStandInClaim(Revision),
    Evict(Arc<ScheduledPod>),
}

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) actions: Vec<Action>,
    pub(super) phase: Phase,
    /// What is being done or waited for.
    pub(super) message: String,
    pub(super) trouble: Option<Trouble>,
    pub(super) again_within: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Trouble {
    pub(super) problem: Problem,
    /// It is normal for a moment.
    pub(super) is_passing: bool,
}

pub(super) fn plan(seen: &Seen) -> Plan {
    let mut plan =
        Plan { actions: Vec::new(), phase: Phase::Copying, message: String::new(), trouble: None, again_within: None };
    let spec = &seen.replacement.spec;
    let may_turn_back = matches!(spec.stage, Stage::Copying | Stage::Stopping);
    if let Some(problem) = seen.reason_to_roll_back().filter(|_| may_turn_back) {
        // A whole copy of a source that is away may be the only one left.
        let precious = seen.members.iter().filter(|found| found.is_filled() && found.source_outage.is_some());
        plan.actions
            .extend(precious.flat_map(|found| &found.target).map(|target| Action::ForgetLocal(revision(target))));
        let (problem, cure) = Problem::to_status(Some(&problem));
        plan.actions.push(Action::Update(json!({"stage": Stage::RollingBack, "problem": problem, "cure": cure})));
        plan.is(Phase::RollingBack, "undoing what was begun");
        return plan;
    }
    match spec.stage {
        Stage::Copying => copying::plan(&mut plan, seen),
        Stage::Stopping => stopping::plan(&mut plan, seen),
        Stage::Switching => switching::forward(&mut plan, seen),
        Stage::RollingBack => switching::back(&mut plan, seen),
        Stage::Done => keeping::originals(&mut plan, seen),
        Stage::RolledBack => {
            plan.phase = Phase::Failed;
            plan.actions.extend(seen.has_told_its_end().then_some(Action::Delete));
        }
    }
    plan
}

impl Plan {
    fn is(&mut self, phase: Phase, message: impl Into<String>) {
        (self.phase, self.message) = (phase, message.into());
    }

    /// The first trouble that is not passing counts, or else the first.
    fn note(&mut self, problem: Problem, is_passing: bool) {
        if self.trouble.as_ref().is_none_or(|known| known.is_passing && !is_passing) {
            self.trouble = Some(Trouble { problem: problem.with_reason(HELD_UP), is_passing });
        }
    }

    /// Tells the original's agent. Returns whether it had been told already.
    fn order(&mut self, member: &Member, seen: &SeenMember, step: Step) -> bool {
        let succession = Succession { successor: member.target.id.clone(), step };
        let untold = seen.original.as_ref().filter(|original| original.spec.succession.as_ref() != Some(&succession));
        self.actions
            .extend(untold.map(|original| Action::UpdateLocal(original.name_any(), json!({"succession": succession}))));
        untold.is_none()
    }
}

impl Seen {
    fn each(&self) -> impl Iterator<Item = (&Member, &SeenMember)> {
        self.replacement.spec.volumes.iter().zip(&self.members)
    }

    /// Until then the replacement is all that knows how it ended.
    fn has_told_its_end(&self) -> bool {
        self.request.as_ref().is_none_or(|request| request.status.phase.has_ended())
    }

    fn reason_to_roll_back(&self) -> Option<Problem> {
        let failure = |cause: String| Some(Problem::new(Phase::Failed.name(), cause));
        if self.request.is_none() {
            return failure("it was cancelled".into());
        }
        let stalled = self.held_up.as_ref().filter(|(_, time)| *time >= stopping::PATIENCE);
        if let Some((problem, _)) = stalled.filter(|_| self.replacement.spec.stage == Stage::Stopping) {
            let context = format!("the claim was given back after {} s without progress", stopping::PATIENCE.as_secs());
            return Some(problem.clone().context(context));
        }
        self.each().find_map(|(member, seen)| {
            let name = &member.claim.name;
            let ready = seen.target.as_ref().and_then(|target| api::condition::ready(target.conditions()));
            if seen.claim.as_ref().is_none_or(|claim| claim.metadata.deletion_timestamp.is_some()) {
                failure(format!("claim {name} has been deleted"))
            } else if seen.has_target_departed {
                seen.target_outage.clone()
            } else if seen.has_source_departed && !seen.is_filled() {
                seen.source_outage.clone()
            } else if let Some(ready) =
                ready.filter(|ready| [reason::GIVEN_UP, reason::NO_SPACE].contains(&&*ready.reason))
            {
                Some(ready.to_problem().context(format!("on node {}", member.target.node)))
            } else if ready.is_some_and(|ready| ready.is_true()) && !seen.is_filled() {
                let problem =
                    failure(format!("node {} has made an empty volume in place of the copy", member.target.node));
                problem.map(|problem| problem.with_cure("finish the upgrade of its agent"))
            } else {
                None
            }
        })
    }
}

impl SeenMember {
    fn is_filled(&self) -> bool {
        self.target.as_ref().is_some_and(LocalVolume::is_filled)
    }
}

fn revision(object: &impl ResourceExt) -> Revision {
    object.meta().into()
}

fn claim_phase(claim: &PersistentVolumeClaim) -> &str {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

fn volume_phase(volume: &PersistentVolume) -> &str {
    volume.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}
