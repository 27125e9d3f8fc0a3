//! What a VolumeMove or a VolumeRestore says of its replacement.

use api::{
    LocalVolume, Problem,
    condition::Verdict,
    volume_move::{MoveStatus, Original, Phase, TransferProgress},
    volume_replacement::{Member, Stage},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::plan::{Plan, Seen};

pub(super) fn verdict(seen: &Seen, plan: &Plan) -> Verdict {
    let spec = &seen.replacement.spec;
    match plan.phase {
        Phase::Succeeded => Verdict::ready(Phase::Succeeded.name(), &plan.message),
        Phase::Failed => {
            let message = spec.problem.as_deref().unwrap_or_default();
            Problem::from_status(Phase::Failed.name(), message, spec.cure.as_deref()).into()
        }
        phase => Problem::new(phase.name(), &plan.message).into(),
    }
}

/// All but the conditions.
pub(super) fn of(seen: &Seen, phase: Phase, stored: &MoveStatus) -> MoveStatus {
    let spec = &seen.replacement.spec;
    let original = |member: &Member| Original {
        claim_name: member.claim.name.clone(),
        id: member.original.clone().unwrap_or_else(|| member.stand_in_name()),
        place: member.place.clone(),
        kept_until: seen.kept_until().map(Time).filter(|_| member.original.is_some()),
    };
    let stopped = spec.stopped_at.as_ref().zip(spec.resumed_at.as_ref()).map(|(from, to)| to.0.duration_since(from.0));
    // A volume that is committed, or erased, no longer tells its progress.
    let is_copying = matches!(spec.stage, Stage::Copying | Stage::Stopping);
    let progress = total(seen.members.iter().map(|member| member.target.as_ref())).filter(|_| is_copying);
    MoveStatus {
        conditions: Vec::new(),
        phase,
        source_node_name: stored.source_node_name.clone(),
        node_name: Some(spec.volumes[0].target.node.clone()),
        progress: progress.or(stored.progress),
        stopped_milliseconds: stopped.map(|time| time.as_millis().max(0) as u64),
        originals: if phase == Phase::Failed { Vec::new() } else { spec.volumes.iter().map(original).collect() },
    }
}

fn total<'a>(targets: impl Iterator<Item = Option<&'a LocalVolume>>) -> Option<TransferProgress> {
    targets.filter_map(|target| target?.status.as_ref()?.progress).reduce(|sum, one| TransferProgress {
        pass: sum.pass.min(one.pass),
        done: sum.done + one.done,
        total: sum.total + one.total,
        sent: sum.sent + one.sent,
        caught_up: sum.caught_up && one.caught_up,
        tracked: sum.tracked && one.tracked,
    })
}
