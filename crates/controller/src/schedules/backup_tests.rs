//! The schedule `a/hourly` only backs up. It keeps two backups of the claim `a/c` in the repository `r`.

use std::collections::BTreeSet;

use api::{
    BackupJob, BackupRepository, ProtectionSchedule, StoredBackup, VolumeBackup, VolumeReplacement,
    protection_schedule::{RUN, SCHEDULE_LABEL},
};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use proptest::prelude::*;
use serde_json::{Value, from_value, json};

use super::{
    plan::{CLAIM_UID, Plan, View, name_of, plan},
    retention,
};
use crate::{
    backups::testing::*,
    cluster::testing::{Fixture, bound_claim, bound_volume, conditions, merged, pending_claim, replacement},
    config::Config,
};

type Scene = Fixture<View>;
type Change = fn(&mut Scene);

/// It was made at midnight, and has promised a run at 10:00.
fn schedule(changes: Value) -> ProtectionSchedule {
    let spec =
        json!({"claimSelector": {}, "schedule": "0 * * * *", "backups": {"repository": "r", "keep": {"last": 2}}});
    let base = json!({"metadata": {"namespace": "a", "name": "hourly", "creationTimestamp": at(0)}, "spec": spec,
        "status": {"nextScheduleTime": at(10 * HOUR)}});
    from_value(merged(base, changes)).unwrap()
}

fn name(claim_uid: &str, hour: i64) -> String {
    name_of(&schedule(json!({})), "c", claim_uid, at(hour * HOUR))
}

/// The backup of the run at this hour, which is also its id.
fn good(hour: i64, changes: Value) -> Value {
    let subject = json!({"backupName": name("c", hour), "schedule": "hourly", "run": at(hour * HOUR)});
    stored(&hour.to_string(), merged(json!({"subject": subject}), changes))
}

/// Notes a run whose VolumeBackup has this phase.
fn record(scene: &mut Scene, hour: i64, phase: &str) {
    let metadata = json!({"namespace": "a", "name": name("c", hour), "uid": hour.to_string(),
        "labels": {SCHEDULE_LABEL: "hourly"}, "annotations": {RUN: at(hour * HOUR), CLAIM_UID: "c"}});
    scene.put::<VolumeBackup>(json!({"metadata": metadata, "spec": {"claimName": "c", "repository": "r"},
        "status": {"phase": phase, "conditions": conditions("StoreFull", "no room")}}));
    if phase == "Succeeded" {
        scene.put::<StoredBackup>(good(hour, json!({})));
    }
}

/// Each letter is a run, from 01:00 on: `g`ood, `f`ailed, `r`unning, or `-` for none.
fn scene(runs: &str) -> Scene {
    let mut scene = Fixture::new(Config::default(), |wiring, cluster, _| View::new(wiring, cluster));
    install(&mut scene);
    scene.put::<PersistentVolumeClaim>(bound_claim("a/c"));
    scene.put::<PersistentVolume>(bound_volume("a/c", json!({"node": "n1", "pool": "p", "directory": "/p"})));
    for (hour, letter) in (1..).zip(runs.chars()) {
        match letter {
            'g' => record(&mut scene, hour, "Succeeded"),
            'f' => record(&mut scene, hour, "Failed"),
            'r' => record(&mut scene, hour, "Running"),
            _ => {}
        }
    }
    scene
}

fn plan_at(scene: &Scene, time: i64) -> Plan {
    plan(&scene.view, &schedule(json!({})), at(time))
}

fn erased(plan: &Plan) -> Vec<String> {
    plan.erase.iter().map(|stored| stored.name_any()).collect()
}

/// Backups that look much like the schedule's of this hour.
fn strangers(hour: i64) -> [Value; 5] {
    let named =
        |name: &str, changes| merged(good(hour, changes), json!({"metadata": {"name": format!("{name}-{hour}")}}));
    [
        named("other-cluster", json!({"subject": {"cluster": "other"}})),
        named("other-namespace", json!({"subject": {"namespace": "b"}})),
        named("other-repository", json!({"repository": "other"})),
        named("by-hand", json!({"subject": {"schedule": null, "run": null}})),
        named("copied-labels", json!({"subject": {"backupName": "my-copy"}})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, ..testkit::seeded() })]

    /// Each run has the hours since the one before, whether it succeeds, and whether the repository is damaged then.
    #[test]
    fn retention_keeps_what_the_rules_ask_of_its_own_good_backups_whatever_else_happens(
        runs in prop::collection::vec((1..20i64, any::<bool>(), prop::bool::weighted(0.2)), 1..15),
        (last, hourly, daily) in (0..3u32, 0..3u32, 0..3u32),
    ) {
        let schedule = schedule(json!({"spec": {"backups": {"keep": {"last": last, "hourly": hourly, "daily": daily}}}}));
        let keep = schedule.spec.backups.as_ref().unwrap().keep;
        let mut scene = scene("");
        let mut taken = BTreeSet::new();
        let mut left = BTreeSet::new();
        let mut hour = 0;
        for (gap, succeeds, is_damaged) in runs {
            hour += gap;
            record(&mut scene, hour, if succeeds { "Succeeded" } else { "Failed" });
            taken.extend(succeeds.then(|| at(hour * HOUR)));
            left.extend(succeeds.then(|| at(hour * HOUR)));
            strangers(hour).into_iter().for_each(|stranger| scene.put::<StoredBackup>(stranger));
            scene.put::<BackupRepository>(repository(if is_damaged { damaged() } else { json!({}) }));

            let plan = plan(&scene.view, &schedule, at(hour * HOUR));
            prop_assert!(!is_damaged || plan.erase.is_empty());
            for stored in plan.erase {
                prop_assert!(stored.name_any().starts_with("r-"), "{} is not the schedule's", stored.name_any());
                prop_assert!(left.remove(&stored.spec.subject.run.as_ref().unwrap().0));
                scene.put::<StoredBackup>(merged(json!(**stored), json!({"spec": {"erase": true}})));
            }
            plan.delete_backups.iter().for_each(|request| scene.remove::<VolumeBackup>(&request.key()));
            prop_assert_eq!(left.last(), taken.last());
            prop_assert!(is_damaged || left == retention::kept(&taken, keep));
        }
    }
}

#[test]
fn nothing_expires_while_a_restore_needs_it_or_the_repository_is_not_the_schedules_to_change() {
    fn rollback(stage: &str) -> Value {
        let mut rollback = replacement("m", "c", stage);
        rollback["spec"]["volumes"][0]["target"]["backup"] = json!({"repository": "r", "id": "1", "sectorSize": 512});
        rollback
    }
    let both: &[&str] = &["r-1", "r-2"];
    let cases: [(Change, &[&str]); 12] = [
        (|_| {}, both),
        (|scene| scene.put::<VolumeBackup>(by_id("1")), both),
        (|scene| scene.put::<VolumeReplacement>(rollback("Done")), both),
        (|scene| scene.put::<BackupJob>(job("j", "Restore")), &["r-2"]),
        (
            |scene| {
                let source = json!({"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": "b"});
                let claim = merged(pending_claim("a/new", "1Gi"), json!({"spec": {"dataSourceRef": source}}));
                scene.put::<VolumeBackup>(by_id("1"));
                scene.put::<PersistentVolumeClaim>(claim);
            },
            &["r-2"],
        ),
        (|scene| scene.put::<BackupRepository>(repository(damaged())), &[]),
        (|scene| scene.put::<BackupRepository>(repository(json!({"spec": {"readOnly": true}}))), &[]),
        (|scene| scene.put::<BackupRepository>(repository(only_for("b"))), &[]),
        (|scene| scene.put::<BackupRepository>(repository(json!({"status": null}))), &[]),
        (|scene| scene.remove::<BackupRepository>("r"), &[]),
        (|scene| scene.remove::<Namespace>("kube-system"), &[]),
        // It has no job yet, as when its namespace has many restores.
        (|scene| scene.put::<VolumeReplacement>(rollback("Copying")), &["r-2"]),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let mut scene = scene("gggg");
        change(&mut scene);
        assert_eq!(erased(&plan_at(&scene, 5 * HOUR)), expected, "case {index}");
    }
    let suspended = schedule(json!({"spec": {"suspend": true}}));
    assert!(plan(&scene("gggg").view, &suspended, at(5 * HOUR)).erase.is_empty());
}

#[test]
fn a_claim_that_is_made_again_does_not_push_out_the_old_ones_backups() {
    let mut scene = scene("--ggg");
    for hour in [1, 2] {
        let subject = json!({"claimUid": "earlier", "backupName": name("earlier", hour)});
        scene.put::<StoredBackup>(good(hour, json!({"subject": subject})));
    }
    assert_eq!(erased(&plan_at(&scene, 6 * HOUR)), ["r-3"]);
}

#[test]
fn a_backup_that_is_gone_or_erased_does_not_count_as_a_good_one() {
    let mut scene = scene("gggg");
    scene.remove::<StoredBackup>("r-4");
    scene.put::<StoredBackup>(good(3, json!({"erase": true})));
    let plan = plan_at(&scene, 5 * HOUR);
    assert_eq!((plan.erase.len(), plan.status.backups), (0, 2));
}

#[test]
fn a_run_backs_each_claim_up_once_and_leaves_out_one_whose_last_backup_goes_on() {
    for (runs, time, creates, is_missed) in [
        ("", 10 * HOUR - 1, None, false),
        ("", 10 * HOUR, Some(10), false),
        ("", 13 * HOUR, Some(13), true),
        ("--------g", 10 * HOUR, Some(10), false),
        ("--------f", 10 * HOUR, Some(10), false),
        ("--------r", 10 * HOUR, None, true),
        ("---------r", 10 * HOUR, None, false),
        ("---------f", 10 * HOUR, None, false),
    ] {
        let plan = plan_at(&scene(runs), time);
        let names = Vec::from_iter(plan.create_backups.iter().map(ResourceExt::name_any));
        assert_eq!(names, Vec::from_iter(creates.map(|hour| name("c", hour))), "{runs} {time}");
        assert_eq!((plan.missed.is_some(), plan.create.len()), (is_missed, 0), "{runs} {time}");
    }
}

#[test]
fn a_run_that_is_repeated_knows_its_volume_backup_or_else_its_backup() {
    let mut scene = scene("");
    let made = plan_at(&scene, 10 * HOUR).create_backups.remove(0);
    scene.put::<VolumeBackup>(json!(made));
    assert!(plan_at(&scene, 10 * HOUR).create_backups.is_empty());
    scene.remove::<VolumeBackup>(&made.key());
    scene.put::<StoredBackup>(good(10, json!({})));
    assert!(plan_at(&scene, 10 * HOUR).create_backups.is_empty());
}

#[test]
fn a_schedule_with_snapshots_too_takes_both_and_has_succeeded_only_with_both() {
    let scene = scene("--------g");
    let only_backups = plan_at(&scene, 10 * HOUR);
    assert_eq!(only_backups.status.last_success_time.map(|time| time.0), Some(at(9 * HOUR)));
    let both = plan(&scene.view, &schedule(json!({"spec": {"snapshots": {"keep": {"last": 1}}}})), at(10 * HOUR));
    assert_eq!((both.create.len(), both.create_backups.len(), both.status.last_success_time), (1, 1, None));
}

#[test]
fn a_failure_is_the_verdict_and_keeps_its_volume_backup_until_a_later_run_has_an_outcome() {
    for (runs, reason, deleted) in [
        ("gg", "Scheduled", &[][..]),
        ("gf", "BackupFailed", &[]),
        ("gfr", "BackupFailed", &[]),
        ("gff", "BackupFailed", &[2]),
        ("ffg", "Scheduled", &[1, 2]),
    ] {
        let plan = plan_at(&scene(runs), 4 * HOUR);
        let names = Vec::from_iter(plan.delete_backups.iter().map(|request| request.name_any()));
        assert_eq!(names, Vec::from_iter(deleted.iter().map(|hour| name("c", *hour))), "{runs}");
        assert_eq!((&*plan.verdict.reason, plan.verdict.message.contains("no room")), (reason, reason != "Scheduled"));
    }
}

#[test]
fn the_volume_backup_of_an_expired_backup_goes_with_it() {
    let mut scene = scene("ggg");
    scene.put::<StoredBackup>(good(1, json!({"erase": true})));
    let deleted = plan_at(&scene, 4 * HOUR).delete_backups;
    assert_eq!(Vec::from_iter(deleted.iter().map(|request| request.name_any())), [name("c", 1)]);
}

#[test]
fn a_repository_that_takes_no_backups_is_reported_before_any_run() {
    for (changes, words) in [
        (json!({"metadata": {"name": "other"}}), "does not exist"),
        (only_for("b"), "does not allow this namespace"),
        (json!({"spec": {"readOnly": true}}), "is readOnly"),
    ] {
        let mut scene = scene("");
        scene.remove::<BackupRepository>("r");
        scene.put::<BackupRepository>(repository(changes));
        let verdict = plan_at(&scene, 0).verdict;
        assert!(verdict.reason == "BackupRefused" && verdict.message.contains(words), "{verdict:?}");
    }
}

#[test]
fn a_claim_is_late_once_two_runs_have_come_due_since_it_had_or_could_have_had_a_good_backup() {
    for (runs, claim_made, time, is_late) in [
        ("g", 0, 3 * HOUR - 1, false),
        ("g", 0, 3 * HOUR, true),
        ("gfr", 0, 3 * HOUR, true),
        ("ffg", 0, 4 * HOUR, false),
        ("", 0, 2 * HOUR - 1, false),
        ("", 0, 2 * HOUR, true),
        ("", 5 * HOUR + 1, 7 * HOUR - 1, false),
        ("", 5 * HOUR + 1, 7 * HOUR, true),
    ] {
        let mut scene = scene(runs);
        let made = json!({"metadata": {"creationTimestamp": at(claim_made)}});
        scene.put::<PersistentVolumeClaim>(merged(bound_claim("a/c"), made));
        strangers(time / HOUR).into_iter().for_each(|stranger| scene.put::<StoredBackup>(stranger));
        assert_eq!(plan_at(&scene, time).late.is_some(), is_late, "{runs} {claim_made} {time}");
    }
}
