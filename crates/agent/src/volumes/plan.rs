//! Decides what to do for a LocalVolume, and what to report, with no I/O. Only the spec asks for anything:
//! a volume whose object is terminating or gone is left as it is.

use api::{
    Bytes, Condition, LocalVolume, Problem, VolumeId,
    condition::Verdict,
    fsck,
    local_volume::{Filesystem, FsckReport, Location, PENDING, RESTAGE_NEEDED, State, reason},
    orphan::ERASES,
    storage_node::NodePool,
    volume_usage::{NEARLY_FULL, VolumeUsage},
};
use engine::{Error, Refusal};
use kube::ResourceExt;

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// The next move is the controller's.
    Wait,
    Create,
    /// Fill it through its transfer.
    Receive,
    /// Report on the BackupJob that fills it.
    FollowRestore,
    /// Check that the volume is on its disk.
    Check,
    /// The same for a volume of local-lvm-provisioner, which is also kept mounted at this path.
    CheckHostPath(String),
    ReportFault(Problem),
    Erase,
}

/// `fault` is what the last check of the volume's mount found wrong.
pub(super) fn action(volume: &LocalVolume, fault: Option<Problem>) -> Action {
    let last_words = [reason::AVAILABLE, reason::ERASED, reason::GIVEN_UP];
    let is_done = volume.current_ready().is_some_and(|ready| last_words.contains(&&*ready.reason));
    // A transfer's spec changes with its throttle, which is no reason to try again.
    let has_given_up = volume.spec.transfer.is_some()
        && api::condition::ready(volume.conditions()).is_some_and(|ready| ready.reason == reason::GIVEN_UP);
    match (volume.spec.state, fault, &volume.spec.location) {
        (State::Committed, Some(fault), _) => Action::ReportFault(fault.with_reason(reason::FAILED)),
        (State::Committed, None, Location::HostPath(path)) => Action::CheckHostPath(path.clone()),
        (State::Committed, None, _) => Action::Check,
        _ if is_done => Action::Wait,
        (State::Provisioning, ..) if has_given_up => Action::Wait,
        (State::Provisioning, ..) if volume.spec.transfer.is_some() => Action::Receive,
        (State::Provisioning, ..) if volume.spec.backup.is_some() => Action::FollowRestore,
        (State::Provisioning, ..) => Action::Create,
        (State::Erase, ..) => Action::Erase,
    }
}

/// Whether a volume that has `size` is to grow, given what its check found.
pub(super) fn should_grow(volume: &LocalVolume, checked: &Verdict, size: Option<Bytes>) -> bool {
    let is_sound = volume.spec.state == State::Committed && checked.ready == Some(true);
    is_sound && size.is_some_and(|size| size < volume.spec.size)
}

/// Damage that a check has found stays a fault until a later run finds none.
pub(super) fn fault_by_fsck(id: &VolumeId, report: Option<&FsckReport>) -> Option<Problem> {
    let problem = || Problem::new(reason::FAILED, "fsck has found the filesystem damaged").with_cure(fsck::cure(id));
    report.is_some_and(|report| report.damaged).then(problem)
}

/// The usage for the status. A volume that is written to all the time must not have its status written as often.
pub(super) fn steady_usage(stored: Option<VolumeUsage>, measured: Option<VolumeUsage>) -> Option<VolumeUsage> {
    measured.filter(|measured| stored.is_none_or(|stored| measured.differs_from(&stored))).or(stored)
}

pub(super) fn conditions(
    volume: &LocalVolume,
    ready: Verdict,
    usage: Option<VolumeUsage>,
    lacks_layer: bool,
) -> Vec<Condition> {
    let generation = volume.metadata.generation;
    let mut conditions = ready.into_conditions(generation, volume.conditions());
    // Nothing more can be written to a read-only volume anyway.
    let can_fill = volume.spec.state == State::Committed && !volume.spec.read_only && !volume.is_replaced();
    if let Some(problem) = usage.filter(|_| can_fill).and_then(|usage| usage.problem(volume.nearly_full().is_some())) {
        let is_inherited = matches!(volume.spec.location, Location::HostPath(_));
        let problem =
            if is_inherited { problem.with_cure("delete files, or copy the data to a larger claim") } else { problem };
        let holds = Verdict { ready: Some(true), ..problem.into() };
        conditions.push(holds.into_condition(NEARLY_FULL, generation, volume.conditions()));
    }
    if lacks_layer {
        let feel = match volume.spec.filesystem {
            Filesystem::Raw => "a snapshot or a clone of it may be refused",
            _ => "a snapshot or a clone pauses it for longer",
        };
        let problem =
            Problem::new(RESTAGE_NEEDED, format!("the volume was staged without its device-mapper layer, so {feel}"));
        let holds = Verdict { ready: Some(true), ..problem.with_cure("stop all its pods and shares once").into() };
        conditions.push(holds.into_condition(RESTAGE_NEEDED, generation, volume.conditions()));
    }
    conditions
}

/// The pool whose limits apply to the volume. Only creating and growing need one.
pub(super) fn pool_of(volume: &LocalVolume, pools: Vec<NodePool>) -> Result<NodePool, Error> {
    let spec = &volume.spec;
    let found = pools.into_iter().find(|pool| pool.location == spec.location);
    found.ok_or_else(|| Refusal::NoPool { location: spec.location.clone(), pool: spec.pool.clone() }.into())
}

/// Whether the API server still has the request that our cache has. It may have been called off while we could
/// not hear. After etcd is restored, the same object can even be back in an earlier state.
pub(super) fn is_confirmed(cached: &LocalVolume, stored: Option<&LocalVolume>) -> bool {
    stored.is_some_and(|stored| {
        stored.uid() == cached.uid() && stored.spec == cached.spec && stored.annotations() == cached.annotations()
    })
}

/// What exactly an erasure may destroy.
#[derive(Debug, PartialEq)]
pub(super) enum Erasure {
    Volume,
    /// Only what the LocalVolume of this UID has made. It never had a PersistentVolume, so a volume
    /// that it merely found may hold someone's data.
    OnlyIfMadeBy(String),
    HostPath {
        path: String,
        /// Another LocalVolume still has the same path.
        is_shared: bool,
        /// The volume groups that the volume may be in.
        groups: Vec<String>,
    },
}

/// The id of the volume to erase. A request to erase a stray copy cannot be named by that id, which the
/// real volume's LocalVolume has.
pub(super) fn id_to_erase(volume: &LocalVolume, own_id: &VolumeId) -> VolumeId {
    volume.annotations().get(ERASES).and_then(|id| id.parse().ok()).unwrap_or_else(|| own_id.clone())
}

/// `states_at_location` are those of all LocalVolumes with the same location.
pub(super) fn erasure(volume: &LocalVolume, states_at_location: &[State], pools: &[NodePool]) -> Erasure {
    if let Location::HostPath(path) = &volume.spec.location {
        let of_its_pool = pools.iter().filter(|pool| pool.name == volume.spec.pool);
        let groups = of_its_pool.filter_map(|pool| match &pool.location {
            Location::VolumeGroup(name) => Some(name.clone()),
            _ => None,
        });
        let is_shared = states_at_location.iter().any(|state| *state != State::Erase);
        return Erasure::HostPath { path: path.clone(), is_shared, groups: groups.collect() };
    }
    if volume.annotations().contains_key(PENDING) {
        Erasure::OnlyIfMadeBy(volume.uid().unwrap_or_default())
    } else {
        Erasure::Volume
    }
}

/// Whether this failure shows that the pool's published capacity is too high, if only by a little.
pub(super) fn disproves_pool_report(volume: &LocalVolume, error: &Error) -> bool {
    volume.spec.state == State::Provisioning && matches!(error, Error::NoSpace { .. } | Error::Unusable(_))
}

#[cfg(test)]
mod tests {
    use api::local_volume::LocalVolumeStatus;
    use serde_json::{from_value, json};

    use super::*;

    fn volume(state: State) -> LocalVolume {
        let spec = json!({"state": state, "node": "n", "pool": "p", "location": {"directory": "/p"},
            "size": "2Mi", "filesystem": "ext4"});
        from_value(json!({"metadata": {"name": "id", "uid": "uid", "generation": 2}, "spec": spec})).unwrap()
    }

    fn reported(state: State, reason: &'static str, generation: i64) -> LocalVolume {
        let conditions = Verdict::ready(reason, "").into_conditions(Some(generation), &[]);
        LocalVolume { status: Some(LocalVolumeStatus { conditions, ..Default::default() }), ..volume(state) }
    }

    fn annotated(key: &str, value: &str) -> LocalVolume {
        let mut volume = volume(State::Erase);
        volume.annotations_mut().insert(key.into(), value.into());
        volume
    }

    #[test]
    fn only_the_state_decides_between_creating_checking_and_erasing() {
        use State::*;
        let mut terminating = volume(Committed);
        terminating.metadata.deletion_timestamp = from_value(json!("2026-01-01T00:00:00Z")).unwrap();
        let mut from_a_backup = volume(Provisioning);
        from_a_backup.spec.backup = from_value(json!({"repository": "r", "id": "1", "sectorSize": 512})).unwrap();
        for (case, volume, expected) in [
            ("new", volume(Provisioning), Action::Create),
            ("made", reported(Provisioning, reason::AVAILABLE, 2), Action::Wait),
            ("it did not fit", reported(Provisioning, reason::NO_SPACE, 2), Action::Create),
            ("its copy has failed for good", reported(Provisioning, reason::GIVEN_UP, 2), Action::Wait),
            ("it is never made empty in place of a backup", from_a_backup, Action::FollowRestore),
            ("committed", reported(Committed, reason::AVAILABLE, 2), Action::Check),
            ("missing, and never made again", reported(Committed, reason::MISSING, 2), Action::Check),
            ("its object is being deleted", terminating, Action::Check),
            ("its status is of the last spec", reported(Erase, reason::AVAILABLE, 1), Action::Erase),
            ("it was in use", reported(Erase, reason::IN_USE, 2), Action::Erase),
            ("erased", reported(Erase, reason::ERASED, 2), Action::Wait),
        ] {
            assert_eq!(action(&volume, None), expected, "{case}");
        }
    }

    #[test]
    fn a_fault_is_reported_with_its_cure_and_holds_up_growth_but_no_erasure() {
        let fault = Problem::new("Other", "it has errors").with_cure("repair it");
        let reported = fault.clone().with_reason(reason::FAILED);
        assert_eq!(action(&volume(State::Committed), Some(fault.clone())), Action::ReportFault(reported.clone()));
        assert_eq!(action(&volume(State::Erase), Some(fault)), Action::Erase);
        assert!(!should_grow(&volume(State::Committed), &reported.into(), Some(Bytes::MIB)));
    }

    #[test]
    fn only_a_committed_volume_that_is_known_to_be_too_small_grows() {
        for (state, mib, expected) in [
            (State::Committed, Some(1), true),
            (State::Committed, Some(2), false),
            (State::Committed, Some(3), false),
            (State::Committed, None, false),
            (State::Provisioning, Some(1), false),
        ] {
            assert_eq!(
                should_grow(&volume(state), &Verdict::ready(reason::AVAILABLE, ""), mib.map(Bytes::mib)),
                expected
            );
        }
    }

    #[test]
    fn an_erasure_needs_the_very_same_request_on_the_api_server() {
        let cached = volume(State::Erase);
        let mut recreated = cached.clone();
        recreated.metadata.uid = Some("another".into());
        for (case, stored, expected) in [
            ("the same", Some(reported(State::Erase, reason::IN_USE, 2)), true),
            ("deleted", None, false),
            ("made again", Some(recreated), false),
            ("etcd was restored", Some(volume(State::Committed)), false),
            ("it may destroy less", Some(annotated(PENDING, "true")), false),
        ] {
            assert_eq!(is_confirmed(&cached, stored.as_ref()), expected, "{case}");
        }
    }

    #[test]
    fn an_erasure_destroys_no_more_than_its_request_covers() {
        assert_eq!(erasure(&volume(State::Erase), &[], &[]), Erasure::Volume);
        assert_eq!(erasure(&annotated(PENDING, "true"), &[], &[]), Erasure::OnlyIfMadeBy("uid".into()));
        assert_eq!(id_to_erase(&annotated(ERASES, "stray"), &"id".parse().unwrap()).as_str(), "stray");

        let mut adopted = volume(State::Erase);
        adopted.spec.location = Location::HostPath("/data".into());
        let pools = [NodePool::new("p", Location::lvm("ours", None)), NodePool::new("q", Location::lvm("other", None))];
        for (neighbour, is_shared) in [(State::Erase, false), (State::Committed, true)] {
            let expected = Erasure::HostPath { path: "/data".into(), is_shared, groups: vec!["ours".into()] };
            assert_eq!(erasure(&adopted, &[State::Erase, neighbour], &pools), expected);
        }
    }
}
