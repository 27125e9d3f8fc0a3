//! What one schedule does next. A snapshot's name follows from its schedule, its claim and its run, so a run that is
//! repeated takes nothing twice, and a snapshot that merely has the label is not taken for the schedule's.
//! The same goes for its `backups`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use api::{
    Problem, ProtectionSchedule, VolumeBackup,
    condition::Verdict,
    names::digest,
    problem::LIMIT_EXCEEDED,
    protection_schedule::{Keep, MISSED_RUN, ProtectionScheduleStatus, RUN, SCHEDULE_LABEL},
    volume_snapshot::VolumeSnapshot,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use runtime::{Cache, Index, Selection, Wiring, cache::Whole};

use super::{backups, retention};
use crate::{
    cluster::{AnyClaim, BackupRequest, Cluster, Snapshot, StoredBackup},
    cron,
};

/// An annotation on a schedule's snapshot or VolumeBackup: its claim's UID. A claim that is made again under its name
/// has other data, and its snapshots must not push out the old one's.
pub(super) const CLAIM_UID: &str = "mountwright.dev/claim-uid";
/// A controller that takes over from another is well within this.
const LATE: SignedDuration = SignedDuration::from_mins(5);
/// Of one schedule, and schedules of one namespace.
const MOST_CLAIMS: usize = 1000;
const MOST_SCHEDULES: usize = 100;
const SUSPENDED: &str = "Suspended";

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) schedules: Arc<Cache<Whole<ProtectionSchedule>>>,
    schedules_by_namespace: Index<String, Whole<ProtectionSchedule>>,
    /// By the key of the schedule that their label names.
    snapshots_by_schedule: Index<String, Snapshot>,
    pub(super) requests_by_schedule: Index<String, BackupRequest>,
    /// By the key of the schedule that their record names.
    pub(super) stored_by_schedule: Index<String, StoredBackup>,
}

impl View {
    pub(super) fn new(wiring: &mut Wiring, cluster: Arc<Cluster>) -> Self {
        let schedules = wiring.cache::<Whole<ProtectionSchedule>>(Selection::all());
        Self {
            schedules_by_namespace: schedules.index(|schedule| schedule.namespace()),
            schedules,
            snapshots_by_schedule: cluster.snapshots.objects.index(schedule_of),
            requests_by_schedule: cluster.backups.requests.index(backups::schedule_of_request),
            stored_by_schedule: cluster.backups.stored.index(backups::schedule_of_stored),
            cluster,
        }
    }

    /// The schedules of the namespace that are within the limit, which are the first by their names.
    pub(super) fn admitted(&self, namespace: &String) -> Vec<Arc<Whole<ProtectionSchedule>>> {
        self.schedules_by_namespace.first(namespace, MOST_SCHEDULES)
    }
}

/// The key of the schedule that the snapshot's label names.
pub(super) fn schedule_of(snapshot: &Snapshot) -> Option<String> {
    Some(format!("{}/{}", snapshot.namespace()?, snapshot.labels().get(SCHEDULE_LABEL)?))
}

pub(super) struct Plan {
    pub(super) create: Vec<VolumeSnapshot>,
    pub(super) delete: Vec<Arc<Snapshot>>,
    pub(super) create_backups: Vec<VolumeBackup>,
    pub(super) delete_backups: Vec<Arc<BackupRequest>>,
    pub(super) erase: Vec<Arc<StoredBackup>>,
    /// Without its conditions.
    pub(super) status: ProtectionScheduleStatus,
    pub(super) verdict: Verdict,
    /// What is wrong with the last run.
    pub(super) missed: Option<Problem>,
    pub(super) late: Option<Problem>,
}

impl Plan {
    fn idle(status: ProtectionScheduleStatus, verdict: Verdict) -> Self {
        Self {
            create: Vec::new(),
            delete: Vec::new(),
            create_backups: Vec::new(),
            delete_backups: Vec::new(),
            erase: Vec::new(),
            status,
            verdict,
            missed: None,
            late: None,
        }
    }
}

/// One claim's snapshots, by their runs.
type Series = BTreeMap<Timestamp, Arc<Snapshot>>;

pub(super) fn plan(view: &View, schedule: &ProtectionSchedule, now: Timestamp) -> Plan {
    let stored = schedule.status.clone().unwrap_or_default();
    let admitted = view.admitted(&schedule.namespace().unwrap_or_default());
    if admitted.len() == MOST_SCHEDULES && admitted.iter().all(|other| other.name_any() != schedule.name_any()) {
        let cause = format!("the namespace has {MOST_SCHEDULES} other schedules, which is the limit");
        let verdict = Problem::new(LIMIT_EXCEEDED, cause).with_cure("delete some").into();
        return Plan::idle(Default::default(), verdict);
    }
    let claims = selected_claims(view, schedule);
    let snapshots = schedule.spec.snapshots.as_ref();
    let series = snapshots.map(|_| own_snapshots(view, schedule)).unwrap_or_default();
    let backups = backups::Own::of(view, schedule);
    let newest_snapshot = |claim: &AnyClaim| {
        series.get(&claim.revision.uid)?.iter().rev().find(|(_, snapshot)| snapshot.is_ready()).map(|(run, _)| *run)
    };
    let newest_good = |claim: &Arc<AnyClaim>| {
        let of_each_kind = [snapshots.map(|_| newest_snapshot(claim)), backups.as_ref().map(|own| own.newest(claim))];
        of_each_kind.into_iter().flatten().min().flatten()
    };
    let status = ProtectionScheduleStatus {
        conditions: Vec::new(),
        claims: claims.len() as u32,
        snapshots: series.values().flat_map(Series::values).filter(|snapshot| snapshot.is_ready()).count() as u32,
        backups: backups.as_ref().map_or(0, |own| own.count() as u32),
        last_schedule_time: stored.last_schedule_time.clone(),
        next_schedule_time: None,
        last_success_time: claims.iter().map(newest_good).min().flatten().map(Time),
    };
    let failed_backup = backups.as_ref().and_then(|own| own.failure(&claims));
    let mut plan = Plan::idle(status, failed_backup.map_or_else(|| judge(&claims, &series), Verdict::from));
    plan.missed = schedule.missed_run().map(api::Condition::to_problem);
    let cron = match check(schedule, claims.len()) {
        Ok(cron) => cron,
        Err(problem) => return Plan { verdict: problem.into(), ..plan },
    };
    if schedule.spec.suspend {
        return Plan { verdict: Problem::new(SUSPENDED, "the schedule is suspended").into(), missed: None, ..plan };
    }
    plan.status.next_schedule_time = cron::next_after(&cron, now).map(Time);
    // The status has the next run only while the schedule works, so nothing is missed before that. A run that the
    // present expression does not have was promised by an earlier one.
    let promised = stored.next_schedule_time.map(|time| time.0).filter(|time| *time <= now);
    if let Some((promised, due)) = promised.zip(cron::latest(&cron, now)).filter(|(promised, due)| promised <= due) {
        plan.status.last_schedule_time = Some(Time(due));
        plan.missed = None;
        for claim in &claims {
            if let Some(snapshots) = snapshots {
                take_snapshot(&mut plan, schedule, snapshots.class_name.clone(), claim, &series, due);
            }
            match backups.as_ref().map_or(Ok(None), |own| own.take(claim, due)) {
                Ok(backup) => plan.create_backups.extend(backup),
                Err(backups::StillUnderWay) => plan.missed = Some(left_out(claim, "backup", due)),
            }
        }
        if promised < due || now.duration_since(due) > LATE {
            let cause = format!("the run that was due at {promised} did not happen on time");
            let cure = "see whether Mountwright's controller was down, or this schedule was not Ready";
            plan.missed = Some(Problem::new(MISSED_RUN, cause).with_cure(cure));
        }
    }
    if let Some(snapshots) = snapshots {
        plan.delete =
            series.iter().flat_map(|(claim_uid, series)| expired(view, snapshots.keep, claim_uid, series)).collect();
    }
    if let Some(own) = backups {
        plan.erase = own.expired();
        plan.delete_backups = own.outdated();
        plan.late = own.late(&claims, &cron, now);
    }
    plan
}

fn check(schedule: &ProtectionSchedule, claims: usize) -> Result<croner::Cron, Problem> {
    if claims > MOST_CLAIMS {
        let cause = format!("it selects {claims} claims, and the limit is {MOST_CLAIMS}");
        return Err(Problem::new(LIMIT_EXCEEDED, cause).with_cure("share them out among several schedules"));
    }
    let invalid = |error: cron::InvalidSchedule| {
        Problem::new("InvalidSchedule", error.to_string()).with_cure(
            "correct spec.schedule, whose fields are the minute (0-59), hour (0-23), day (1-31), month (1-12) \
                 and weekday (0-7)",
        )
    };
    cron::parse_schedule(schedule.spec.schedule.trim()).map_err(invalid)
}

fn selected_claims(view: &View, schedule: &ProtectionSchedule) -> Vec<Arc<AnyClaim>> {
    let mut claims = view.cluster.claims_by_namespace.get(&schedule.namespace().unwrap_or_default());
    claims.retain(|claim| {
        let is_local = view.cluster.volume_of(claim).is_some_and(|volume| volume.local.is_some());
        let has_data = is_local || view.cluster.is_switching(claim);
        has_data && !claim.terminating && schedule.spec.claim_selector.matches(&claim.labels)
    });
    claims
}

/// Within the 63 characters of a label's value, where tools put a snapshot's name.
pub(super) fn name_of(schedule: &ProtectionSchedule, claim_name: &str, claim_uid: &str, run: Timestamp) -> String {
    let schedule = schedule.name_any();
    let words = format!("{schedule}-{claim_name}");
    let words = words[..words.floor_char_boundary(40)].trim_end_matches(['-', '.']);
    format!("{words}-{}-{}", run.strftime("%Y%m%d-%H%M"), &digest(&format!("{schedule}/{claim_uid}"))[..8])
}

/// By their claims' UIDs.
fn own_snapshots(view: &View, schedule: &ProtectionSchedule) -> BTreeMap<String, Series> {
    let key = format!("{}/{}", schedule.namespace().unwrap_or_default(), schedule.name_any());
    let place = |snapshot: &Snapshot| {
        let run = snapshot.annotations().get(RUN)?.parse().ok()?;
        let claim_uid = snapshot.annotations().get(CLAIM_UID)?;
        let claim_name = snapshot.spec.source.persistent_volume_claim_name.as_ref()?;
        let is_own = snapshot.name_any() == name_of(schedule, claim_name, claim_uid, run);
        (is_own && !snapshot.is_terminating()).then(|| (claim_uid.clone(), run))
    };
    let mut series: BTreeMap<String, Series> = BTreeMap::new();
    for snapshot in view.snapshots_by_schedule.get(&key) {
        if let Some((claim_uid, run)) = place(&snapshot) {
            series.entry(claim_uid).or_default().insert(run, snapshot);
        }
    }
    series
}

fn is_under_way(snapshot: &Snapshot) -> bool {
    !snapshot.is_ready() && snapshot.error().is_none()
}

/// Another would only queue behind the one that is being taken.
fn left_out(claim: &AnyClaim, kind: &str, due: Timestamp) -> Problem {
    let name = &claim.revision.name;
    let cause = format!("the run that was due at {due} left out claim {name}, whose last {kind} is still being taken");
    Problem::new(MISSED_RUN, cause).with_cure("run the schedule less often")
}

fn take_snapshot(
    plan: &mut Plan,
    schedule: &ProtectionSchedule,
    class: Option<String>,
    claim: &AnyClaim,
    series: &BTreeMap<String, Series>,
    due: Timestamp,
) {
    let name = &claim.revision.name;
    match series.get(&claim.revision.uid).and_then(Series::last_key_value) {
        Some((run, _)) if *run >= due => {}
        Some((_, last)) if is_under_way(last) => plan.missed = Some(left_out(claim, "snapshot", due)),
        _ => {
            let snapshot_name = name_of(schedule, name, &claim.revision.uid, due);
            let mut snapshot = VolumeSnapshot::of_claim(&claim.namespace, &snapshot_name, name, class);
            snapshot.labels_mut().insert(SCHEDULE_LABEL.into(), schedule.name_any());
            snapshot
                .annotations_mut()
                .extend([(RUN.into(), due.to_string()), (CLAIM_UID.into(), claim.revision.uid.clone())]);
            plan.create.push(snapshot);
        }
    }
}

/// The good snapshots that no rule keeps, and the attempts that failed and have been followed by another.
fn expired(view: &View, keep: Keep, claim_uid: &str, series: &Series) -> Vec<Arc<Snapshot>> {
    let good = BTreeSet::from_iter(series.iter().filter(|(_, snapshot)| snapshot.is_ready()).map(|(run, _)| *run));
    let kept = retention::kept(&good, keep);
    // One that has an instant may only be on a disk that is away, and then be the last good one.
    let may_be_good = |snapshot: &Snapshot| {
        let has_instant = snapshot.status.as_ref().is_some_and(|status| status.creation_time.is_some());
        snapshot.is_ready() || (has_instant && !is_under_way(snapshot) && !has_failed_for_good(view, snapshot))
    };
    let maybe_good = series.iter().filter(|(_, snapshot)| may_be_good(snapshot)).map(|(run, _)| *run).collect();
    let kept_if_all_return = retention::kept(&maybe_good, keep);
    let is_expired = |(run, snapshot): &(&Timestamp, &Arc<Snapshot>)| {
        if snapshot.is_ready() || is_under_way(snapshot) {
            return snapshot.is_ready() && !kept.contains(run);
        }
        if may_be_good(snapshot) {
            return good.last().is_some_and(|newest| newest > run) && !kept_if_all_return.contains(run);
        }
        // It would keep its claim from being deleted.
        let claim = snapshot.claim_key().and_then(|key| view.cluster.claims.get(&key));
        let has_lost_its_claim = claim.is_none_or(|claim| claim.terminating || claim.revision.uid != claim_uid);
        has_lost_its_claim || series.keys().next_back() != Some(run)
    };
    series.iter().filter(is_expired).map(|(_, snapshot)| snapshot.clone()).collect()
}

fn has_failed_for_good(view: &View, snapshot: &Snapshot) -> bool {
    let snapshots = &view.cluster.snapshots;
    let content = snapshots.contents.get(&snapshot.content_name());
    content
        .and_then(|content| snapshots.locals.get(content.snapshot_id().as_str()))
        .is_some_and(|local| local.has_failed_for_good())
}

fn judge(claims: &[Arc<AnyClaim>], series: &BTreeMap<String, Series>) -> Verdict {
    // The last one that has an outcome, so that the verdict does not flicker while the next is taken.
    let failure = claims.iter().find_map(|claim| {
        let last = series.get(&claim.revision.uid)?.values().rev().find(|snapshot| !is_under_way(snapshot))?;
        Some(format!("snapshot {} of claim {} has failed: {}", last.name_any(), claim.revision.name, last.error()?))
    });
    match (failure, claims.len()) {
        (Some(cause), _) => Problem::new("SnapshotFailed", cause).into(),
        (None, 0) => Problem::new("NoClaims", "it selects no bound claim that is a local volume of Mountwright's")
            .with_cure("label the claims, or correct spec.claimSelector")
            .into(),
        (None, _) => Verdict::ready("Scheduled", "no claim's last snapshot or backup has failed"),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{
        cluster::testing::{DELETED, Fixture, bound_claim, bound_volume, merged, replacement},
        config::Config,
    };

    fn at(time: &str) -> Timestamp {
        format!("2030-01-01T{time}Z").parse().unwrap()
    }

    /// It is hourly, keeps two, and has promised a run at 10:00.
    fn schedule(changes: Value) -> ProtectionSchedule {
        let spec = json!({"claimSelector": {}, "schedule": "0 * * * *", "snapshots": {"keep": {"last": 2}}});
        let base = json!({"metadata": {"namespace": "a", "name": "hourly"}, "spec": spec,
            "status": {"nextScheduleTime": at("10:00")}});
        from_value(merged(base, changes)).unwrap()
    }

    /// The claim `a/c` has a snapshot at each of these hours: good, failed, under way, or good but away.
    fn fixture(snapshots: &[(u32, &str)]) -> Fixture<View> {
        let mut fixture = Fixture::new(Config::default(), |wiring, cluster, _| View::new(wiring, cluster));
        fixture.put::<PersistentVolumeClaim>(bound_claim("a/c"));
        fixture.put::<PersistentVolume>(bound_volume("a/c", json!({"node": "n1", "pool": "p", "directory": "/p"})));
        for (hour, state) in snapshots {
            fixture.put::<VolumeSnapshot>(own(*hour, state));
        }
        fixture
    }

    fn own(hour: u32, state: &str) -> Value {
        let run = at(&format!("{hour:02}:00"));
        let error = json!({"message": "no room"});
        let status = match state {
            "good" => json!({"readyToUse": true}),
            "failed" => json!({"error": error}),
            "away" => json!({"error": error, "creationTime": run}),
            _ => json!({}),
        };
        let metadata = json!({"namespace": "a", "name": name_of(&schedule(json!({})), "c", "c", run),
            "labels": {SCHEDULE_LABEL: "hourly"}, "annotations": {RUN: run, CLAIM_UID: "c"}});
        json!({"metadata": metadata, "spec": {"source": {"persistentVolumeClaimName": "c"}}, "status": status})
    }

    fn deleted_hours(fixture: &Fixture<View>) -> Vec<String> {
        let plan = plan(&fixture.view, &schedule(json!({})), at("09:30"));
        plan.delete.iter().map(|snapshot| snapshot.annotations()[RUN][11..13].to_owned()).collect()
    }

    #[test]
    fn a_run_takes_each_claim_once_and_one_that_is_late_is_made_up_for_and_reported() {
        for (snapshots, changes, now, creates, is_missed) in [
            (&[][..], json!({}), "09:59", None, false),
            (&[], json!({}), "10:00", Some("1000"), false),
            (&[], json!({}), "10:06", Some("1000"), true),
            (&[], json!({}), "13:00", Some("1300"), true),
            (&[(10, "")], json!({}), "10:01", None, false),
            (&[(9, "")], json!({}), "10:00", None, true),
            (&[(9, "failed")], json!({}), "10:00", Some("1000"), false),
            (&[], json!({"status": null}), "10:00", None, false),
            (&[], json!({"spec": {"suspend": true}}), "10:00", None, false),
            (&[], json!({"spec": {"schedule": "@daily"}}), "10:00", None, false),
            (&[], json!({"spec": {"claimSelector": {"matchLabels": {"a": "b"}}}}), "10:00", None, false),
        ] {
            let plan = plan(&fixture(snapshots).view, &schedule(changes.clone()), at(now));
            let names = Vec::from_iter(plan.create.iter().map(|snapshot| snapshot.name_any()[..22].to_owned()));
            assert_eq!(
                names,
                Vec::from_iter(creates.map(|time| format!("hourly-c-20300101-{time}"))),
                "{changes} {now}"
            );
            assert_eq!(plan.missed.is_some(), is_missed, "{snapshots:?} {changes} {now}");
        }
    }

    #[test]
    fn a_run_takes_a_claim_that_is_lost_for_a_switch() {
        for (stage, snapshots) in [("Stopping", 1), ("Done", 0)] {
            let mut fixture = fixture(&[]);
            fixture.put::<PersistentVolumeClaim>(merged(bound_claim("a/c"), json!({"status": {"phase": "Lost"}})));
            fixture.put::<api::VolumeReplacement>(replacement("m", "c", stage));
            assert_eq!(plan(&fixture.view, &schedule(json!({})), at("10:00")).create.len(), snapshots);
        }
    }

    #[test]
    fn failures_never_push_out_a_good_snapshot() {
        for (snapshots, expected) in [
            (&[(1, "good"), (2, "good"), (3, "good"), (4, "")][..], &["01"][..]),
            (&[(1, "good"), (2, "failed"), (3, "failed"), (4, "failed")], &["02", "03"]),
            (&[(1, "away"), (2, "failed"), (3, "failed")], &["02"]),
            (&[(1, "away"), (2, "away"), (3, "good")], &["01"]),
            (&[(1, "away"), (2, "good"), (3, "failed")], &[]),
        ] {
            assert_eq!(deleted_hours(&fixture(snapshots)), expected, "{snapshots:?}");
        }
    }

    #[test]
    fn only_what_the_schedule_made_of_this_very_claim_counts() {
        let mut fixture = fixture(&[(2, "good"), (3, "good")]);
        fixture.put::<VolumeSnapshot>(merged(own(1, "good"), json!({"metadata": {"name": "my-copy"}})));
        let of_earlier_claim = json!({"metadata": {"name": name_of(&schedule(json!({})), "c", "earlier", at("00:00")),
            "annotations": {CLAIM_UID: "earlier"}}});
        fixture.put::<VolumeSnapshot>(merged(own(0, "good"), of_earlier_claim));
        assert_eq!(deleted_hours(&fixture), [""; 0]);
    }

    #[test]
    fn a_failed_attempt_is_reported_and_does_not_hold_a_deleted_claim() {
        let mut fixture = fixture(&[(1, "good"), (2, "failed")]);
        let plan = plan(&fixture.view, &schedule(json!({})), at("09:30"));
        assert_eq!((&*plan.verdict.reason, plan.status.last_success_time), ("SnapshotFailed", Some(Time(at("01:00")))));
        fixture.put::<PersistentVolumeClaim>(merged(
            bound_claim("a/c"),
            json!({"metadata": {"deletionTimestamp": DELETED}}),
        ));
        assert_eq!(deleted_hours(&fixture), ["02"]);
    }

    #[test]
    fn a_schedule_past_the_namespaces_limit_takes_nothing() {
        let mut fixture = fixture(&[]);
        for number in 0..MOST_SCHEDULES {
            fixture.put::<ProtectionSchedule>(json!(schedule(json!({"metadata": {"name": format!("a{number}")}}))));
        }
        fixture.put::<ProtectionSchedule>(json!(schedule(json!({}))));
        let plan = plan(&fixture.view, &schedule(json!({})), at("10:00"));
        assert!(plan.verdict.reason == LIMIT_EXCEEDED && plan.create.is_empty());
    }

    #[test]
    fn a_bad_expression_is_named() {
        let plan = plan(&fixture(&[]).view, &schedule(json!({"spec": {"schedule": "0 25 * * *"}})), at("10:00"));
        assert!(plan.verdict.message.contains("\"0 25 * * *\" is not valid") && plan.create.is_empty());
    }
}
