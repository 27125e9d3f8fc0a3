//! After the switch. An original is erased when its time is over, but not while it may be its claim's only good copy.

use std::time::Duration;

use api::{
    Problem,
    local_volume::{State, Step},
    volume_move::{Phase, reason::HELD_UP},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::{Action, Plan, Seen, revision};

/// Timers do not follow the wall clock when that is set, or while the machine sleeps.
const LONGEST_TIMER: Duration = Duration::from_secs(600);
/// While an original that has expired must stay.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

impl Seen {
    fn keep(&self) -> Duration {
        let last_known = Duration::from_secs(self.replacement.spec.keep_seconds);
        self.request.as_ref().map_or(last_known, |request| request.keep_original)
    }

    /// When the originals are erased. It is in whole seconds, as the API has it.
    pub(in crate::moves) fn kept_until(&self) -> Option<Timestamp> {
        let resumed = self.replacement.spec.resumed_at.as_ref()?;
        Timestamp::from_second(resumed.0.as_second() + self.keep().as_secs() as i64).ok()
    }
}

pub(super) fn originals(plan: &mut Plan, seen: &Seen) {
    let spec = &seen.replacement.spec;
    let target = &spec.volumes[0].target;
    plan.is(Phase::Succeeded, format!("the claim has its new volume, in pool {} on node {}", target.pool, target.node));
    let Some(until) = seen.kept_until() else { return };
    if spec.kept_until != Some(Time(until)) {
        return plan
            .actions
            .push(Action::Update(json!({"keepSeconds": seen.keep().as_secs(), "keptUntil": Time(until)})));
    }
    let left = Duration::try_from(seen.now.duration_until(until)).unwrap_or_default();

    let mut keeps_any = false;
    for (member, found) in seen.each() {
        let Some(original) = &found.original else { continue };
        keeps_any = true;
        if original.spec.state == State::Erase || !plan.order(member, found, Step::Replace) {
            continue;
        }
        plan.again_within = Some(if left.is_zero() { LOOK_AGAIN } else { left.min(LONGEST_TIMER) });
        let is_healthy = found.current.as_ref().is_some_and(|current| {
            current.spec.state == State::Committed && current.current_ready().is_some_and(|ready| ready.is_true())
        });
        if !left.is_zero() || found.is_original_needed {
            continue;
        }
        if is_healthy || (found.claim.is_none() && found.volume.is_none()) {
            plan.actions.push(Action::EraseOriginal(revision(original)));
        } else {
            let cause =
                format!("the original of claim {} stays, because its present volume is not Ready", member.claim.name);
            plan.note(
                Problem::new(HELD_UP, cause).with_cure("mend that volume, or roll the claim back to the original"),
                true,
            );
        }
    }
    if !keeps_any && seen.has_told_its_end() {
        plan.actions.push(Action::Delete);
    }
}
