//! Decides what to do for a LocalSnapshot, and what to report, with no I/O. Once an instant is in the status, the
//! snapshot shows that instant or fails for good.

use api::{
    Explain, LocalSnapshot, Problem, condition,
    condition::Verdict,
    local_snapshot::{LocalSnapshotStatus, Progress},
    local_volume::{State, reason},
};
use engine::{CopyFailure, Error, Snapshot, SnapshotState};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Wait,
    /// Go on with its copy, or check it if it is whole.
    Advance {
        may_begin: bool,
    },
    Erase,
}

pub(super) fn action(snapshot: &LocalSnapshot) -> Action {
    let is_erased = snapshot.current_ready().is_some_and(|ready| ready.reason == reason::ERASED);
    match snapshot.spec.state {
        State::Erase if is_erased => Action::Wait,
        State::Erase => Action::Erase,
        _ if snapshot.has_failed_for_good() => Action::Wait,
        state => Action::Advance { may_begin: state == State::Provisioning && snapshot.creation_time().is_none() },
    }
}

pub(super) fn report(snapshot: &LocalSnapshot, outcome: &Result<Snapshot, Error>) -> LocalSnapshotStatus {
    let mut status = LocalSnapshotStatus { progress: None, ..super::stored_status(snapshot) };
    let published = snapshot.creation_time();
    let was_being_copied = published.is_some() && status.room.is_none();
    let lost = || {
        let problem = CopyFailure::ViewLost.problem(reason::GIVEN_UP);
        problem.with_cure("delete it and take another, with more free room in the pool or while less is written")
    };
    let found = match outcome {
        Ok(found) => found,
        Err(Error::Copy(CopyFailure::NoSnapshot(_))) if was_being_copied => {
            return with_verdict(snapshot, status, lost().into());
        }
        Err(Error::Copy(CopyFailure::ViewLost)) if published.is_some() || snapshot.spec.state == State::Committed => {
            return with_verdict(snapshot, status, lost().into());
        }
        Err(error) => return with_verdict(snapshot, status, error.to_problem().into()),
    };
    let instant = found.instant.and_then(|micros| Timestamp::from_microsecond(micros).ok());
    if published.is_some() && published != instant {
        let other = Problem::new(reason::GIVEN_UP, "what is on the disk is not of the instant that was published");
        return with_verdict(snapshot, status, other.with_cure("delete the snapshot").into());
    }
    status.creation_time = instant.map(MicroTime);
    status.size = Some(found.size);
    status.filesystem = Some(found.filesystem);
    if let Some((method, pause)) = found.taking {
        status.method = Some(method);
        status.pause_milliseconds = Some(pause.as_micros().div_ceil(1000) as u32);
    }
    let verdict = match found.state {
        SnapshotState::Whole { room } => {
            status.room = Some(room);
            Verdict::ready(reason::AVAILABLE, "the snapshot is on its disk")
        }
        SnapshotState::Copying { done, total } => {
            status.progress = Some(Progress { done, total });
            Error::copying(done.0, total.0).to_problem().into()
        }
    };
    with_verdict(snapshot, status, verdict)
}

pub(super) fn with_verdict(
    snapshot: &LocalSnapshot,
    status: LocalSnapshotStatus,
    verdict: Verdict,
) -> LocalSnapshotStatus {
    LocalSnapshotStatus {
        conditions: verdict.into_conditions(snapshot.metadata.generation, snapshot.conditions()),
        ..status
    }
}

/// Whether the object shows all of `status` that decides the next action.
pub(super) fn has_seen(snapshot: &LocalSnapshot, status: &LocalSnapshotStatus) -> bool {
    let reason = |conditions| condition::ready(conditions).map(|ready| &ready.reason);
    snapshot.creation_time().is_some() == status.creation_time.is_some()
        && reason(snapshot.conditions()) == reason(&status.conditions)
}

#[cfg(test)]
mod tests {
    use api::{Bytes, local_volume::Location};
    use serde_json::{Value, from_value, json};

    use super::*;

    const INSTANT: &str = "1970-01-01T00:00:00.000007Z";

    fn snapshot(state: &str, status: Value) -> LocalSnapshot {
        let spec = json!({"state": state, "node": "n", "location": {"directory": "/p"}});
        from_value(json!({"metadata": {"name": "s"}, "spec": spec, "status": status})).unwrap()
    }

    fn with_reason(state: &str, reason: &'static str) -> LocalSnapshot {
        snapshot(state, json!({"conditions": Verdict::from(Problem::new(reason, "")).into_conditions(None, &[])}))
    }

    fn found(instant: Option<i64>, state: SnapshotState) -> Result<Snapshot, Error> {
        Ok(Snapshot {
            volume: "v".into(),
            size: Bytes::MIB,
            filesystem: Default::default(),
            instant,
            state,
            taking: None,
        })
    }

    #[test]
    fn a_snapshot_begins_only_while_no_instant_is_published() {
        for (snapshot, expected) in [
            (snapshot("Provisioning", json!({})), Action::Advance { may_begin: true }),
            (with_reason("Provisioning", reason::NO_SPACE), Action::Advance { may_begin: true }),
            (snapshot("Provisioning", json!({"creationTime": INSTANT})), Action::Advance { may_begin: false }),
            (snapshot("Committed", json!({})), Action::Advance { may_begin: false }),
            (with_reason("Provisioning", reason::GIVEN_UP), Action::Wait),
            (with_reason("Erase", reason::GIVEN_UP), Action::Erase),
            (with_reason("Erase", reason::ERASED), Action::Wait),
        ] {
            assert_eq!(action(&snapshot), expected, "{snapshot:?}");
        }
    }

    #[test]
    fn a_snapshot_shows_its_published_instant_or_fails_for_good() {
        let copying = SnapshotState::Copying { done: Bytes(1), total: Bytes(2) };
        let whole = SnapshotState::Whole { room: Bytes::MIB };
        let missing = || Err(CopyFailure::NoSnapshot(Location::directory("/p")).into());
        let published = json!({"creationTime": INSTANT});
        for (stored, outcome, reason, has_instant) in [
            (json!({}), found(None, copying), reason::WORKING, false),
            (json!({}), found(Some(7), copying), reason::WORKING, true),
            (json!({}), Err(CopyFailure::ViewLost.into()), reason::FAILED, false),
            (published.clone(), found(Some(7), whole), reason::AVAILABLE, true),
            (published.clone(), found(Some(8), whole), reason::GIVEN_UP, true),
            (published.clone(), Err(CopyFailure::ViewLost.into()), reason::GIVEN_UP, true),
            (published.clone(), missing(), reason::GIVEN_UP, true),
            (published, Err(Error::Busy), reason::FAILED, true),
            (json!({"creationTime": INSTANT, "room": "1Mi"}), missing(), reason::MISSING, true),
        ] {
            let status = report(&snapshot("Provisioning", stored.clone()), &outcome);
            assert_eq!(status.conditions[0].reason, reason, "{stored} {outcome:?}");
            assert_eq!(status.creation_time.map(|time| time.0.as_microsecond()), has_instant.then_some(7));
        }
    }
}
