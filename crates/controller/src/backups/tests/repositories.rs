//! It is noon on a Thursday. The repository was made on Tuesday, has just been listed, and is checked on Sundays.

use super::*;
use crate::backups::repositories::{Plan, plan};

const DAY: i64 = 24 * HOUR;
const NOW: i64 = 2 * DAY + 12 * HOUR;

/// A change to the repository: this field of its status tells of a job that ended so long ago.
fn last(field: &str, ago: i64, failure: Option<&str>) -> Value {
    let time = at(NOW - ago);
    let failure = failure.map(|reason| json!({"reason": reason, "cause": "restic's words"}));
    let version = scene().view.cluster.secret("keys").unwrap().version.clone();
    json!({"status": {field: {"time": time, "endTime": time, "generation": 1, "secretVersion": version, "failure": failure}}})
}

fn spec(changes: Value) -> Value {
    json!({"spec": changes})
}

fn daily() -> Value {
    spec(json!({"checkSchedule": "@daily"}))
}

fn listed(changes: &[Value]) -> BackupRepository {
    from_value(changes.iter().cloned().fold(repository(last("lastList", 0, None)), merged)).unwrap()
}

fn with_one_to_erase() -> Scene {
    let mut scene = scene();
    scene.put::<StoredBackup>(stored("1", json!({"erase": true})));
    scene
}

fn tasks(plan: &Plan) -> String {
    let describe = |job: &BackupJob| match job.spec.part {
        Some(part) => format!("check {}/{}", part.number, part.of),
        None => job.spec.task.name().into(),
    };
    Vec::from_iter(plan.create.iter().map(describe)).join(", ")
}

#[track_caller]
fn check(scene: &Scene, cases: &[(&[Value], &str)]) {
    for (changes, expected) in cases {
        assert_eq!(tasks(&plan(&scene.view, &listed(changes), at(NOW))), *expected, "{}", json!(changes));
    }
}

/// Runs the jobs that are due at this time, notes their outcomes and deletes them. Only maintenance fails.
fn run(scene: &mut Scene, repository: &mut BackupRepository, time: i64, failure: Option<&str>) -> String {
    let due = plan(&scene.view, repository, at(time));
    let version = scene.view.secret_version(repository).unwrap();
    for job in &due.create {
        let begun = json!({"metadata": {"creationTimestamp": at(time)}, "status": {"secretVersion": version}});
        scene.put::<BackupJob>(ended(
            merged(json!(job), begun),
            time,
            failure.filter(|_| job.spec.task.is_exclusive()),
        ));
    }
    let after = plan(&scene.view, repository, at(time + 31));
    assert_eq!(after.delete.len(), due.create.len());
    after.delete.iter().for_each(|job| scene.remove::<BackupJob>(&job.name_any()));
    repository.status = Some(after.status);
    tasks(&due).trim_start_matches("list").trim_start_matches(", ").into()
}

#[test]
fn a_repository_is_listed_at_first_each_hour_soon_after_a_failure_and_with_new_settings() {
    let cases: &[(&[Value], _)] = &[
        (&[json!({"status": null}), daily()], "list"),
        (&[last("lastList", HOUR - 1, None)], ""),
        (&[last("lastList", HOUR, None)], "list"),
        (&[last("lastList", MINUTE - 1, Some("WrongKey"))], ""),
        (&[last("lastList", MINUTE, Some("WrongKey"))], "list"),
        (&[json!({"metadata": {"generation": 2}})], "list"),
    ];
    let mut scene = scene();
    check(&scene, cases);
    scene.put::<Secret>(secret("another password"));
    check(&scene, &[(&[], "list")]);
}

#[test]
fn a_prune_is_due_when_there_is_garbage_and_its_interval_has_passed() {
    let cases: &[(&[Value], _)] = &[
        (&[last("lastPrune", 2 * DAY, None)], ""),
        (&[last("lastPrune", DAY, None), last("lastForget", HOUR, None)], "prune"),
        (&[last("lastPrune", DAY - 1, None), last("lastForget", HOUR, None)], ""),
        (&[last("lastPrune", DAY, None), last("lastForget", HOUR, None), spec(json!({"pruneInterval": "48h"}))], ""),
        (&[last("lastPrune", 7 * DAY, None)], "prune"),
    ];
    check(&scene(), cases);
    let cases: &[(&[Value], _)] =
        &[(&[], "prune"), (&[last("lastPrune", DAY, None)], "prune"), (&[last("lastPrune", HOUR, None)], "forget")];
    check(&with_one_to_erase(), cases);
}

#[test]
fn a_check_follows_its_schedule_and_takes_turns_with_prunes() {
    let cases: &[(&[Value], _)] = &[
        (&[daily()], "check 1/8"),
        (&[daily(), last("lastCheck", 12 * HOUR + 1, None)], "check 1/8"),
        (&[daily(), last("lastCheck", 12 * HOUR, None)], ""),
    ];
    check(&scene(), cases);
    let cases: &[(&[Value], _)] = &[
        (&[daily(), last("lastCheck", 2 * DAY, None), last("lastPrune", DAY, None)], "check 1/8"),
        (&[daily(), last("lastCheck", DAY, None), last("lastPrune", 2 * DAY, None)], "prune"),
    ];
    check(&with_one_to_erase(), cases);
}

#[test]
fn maintenance_that_has_failed_is_reported_and_tried_again_after_ten_minutes() {
    for (field, task) in [("lastCheck", "check 1/8"), ("lastPrune", "prune"), ("lastForget", "forget")] {
        let scene = if task == "forget" { with_one_to_erase() } else { scene() };
        for (ago, expected) in [(10 * MINUTE - 1, ""), (10 * MINUTE, task)] {
            let repository = listed(&[last("lastPrune", HOUR, None), last(field, ago, Some("StoreFull"))]);
            let plan = plan(&scene.view, &repository, at(NOW));
            assert_eq!(tasks(&plan), expected, "{field}");
            assert_eq!((plan.verdict.ready, &*plan.failed_maintenance.unwrap().reason), (Some(true), "StoreFull"));
        }
    }
}

#[test]
fn nothing_is_removed_from_a_repository_that_is_damaged_read_only_or_not_listed() {
    let read_only = || spec(json!({"readOnly": true}));
    let cases: &[(&[Value], _)] = &[
        (&[damaged()], ""),
        (&[damaged(), last("lastPrune", HOUR, None)], ""),
        (&[damaged(), last("lastPrune", HOUR, Some("StoreFull")), last("lastForget", HOUR, Some("StoreFull"))], ""),
        (&[damaged(), daily()], "check 3/8"),
        (&[damaged(), last("lastCheck", HOUR, Some("Damaged"))], ""),
        (
            &[damaged(), last("lastCheck", HOUR, Some("Damaged")), json!({"status": {"lastCheck": {"generation": 0}}})],
            "check 3/8",
        ),
        (&[read_only(), daily()], ""),
        (&[read_only(), last("lastList", HOUR, None)], "list"),
        (&[last("lastList", 0, Some("StoreUnreachable")), daily()], ""),
        (&[spec(json!({"url": "s3:https://store.example/another"})), daily()], ""),
    ];
    check(&with_one_to_erase(), cases);
}

#[test]
fn the_parts_go_round_and_one_that_was_not_read_or_is_damaged_is_read_again() {
    let mut scene = scene();
    let mut repository = listed(&[spec(json!({"checkSchedule": "@hourly", "checkParts": 3}))]);
    let hours = [
        (None, "check 1/3", "Available"),
        (Some("StoreUnreachable"), "check 2/3", "Available"),
        (None, "check 2/3", "Available"),
        (Some("Damaged"), "check 3/3", "Damaged"),
        (Some("StoreUnreachable"), "check 3/3", "Damaged"),
        (None, "check 3/3", "Available"),
        (None, "check 1/3", "Available"),
    ];
    for (hour, (failure, expected, reason)) in (0..).zip(hours) {
        let time = NOW + hour * HOUR;
        assert_eq!(run(&mut scene, &mut repository, time, failure), expected, "hour {hour}");
        assert_eq!(plan(&scene.view, &repository, at(time)).verdict.reason, reason, "hour {hour}");
    }
    repository.spec.check_parts = 2;
    assert_eq!(run(&mut scene, &mut repository, NOW + 7 * HOUR, None), "check 1/2");
}

#[test]
fn only_a_check_that_has_read_the_damaged_part_clears_the_damage() {
    for (part, stays) in [
        (json!({"number": 3, "of": 8}), false),
        (Value::Null, false),
        (json!({"number": 4, "of": 8}), true),
        (json!({"number": 3, "of": 4}), true),
    ] {
        let mut scene = scene();
        scene.put::<BackupJob>(ended(merged(job("check", "Check"), spec(json!({"part": part}))), NOW, None));
        assert_eq!(plan(&scene.view, &listed(&[damaged()]), at(NOW)).status.damage.is_some(), stays, "{part}");
    }
}

#[test]
fn a_prune_makes_up_for_a_removal_that_has_failed() {
    let mut scene = with_one_to_erase();
    let mut repository = listed(&[last("lastForget", MINUTE, Some("Locked"))]);
    assert_eq!(run(&mut scene, &mut repository, NOW, None), "prune");
    assert_eq!(plan(&scene.view, &repository, at(NOW)).failed_maintenance, None);
}

#[test]
fn a_cache_that_is_behind_makes_no_second_job() {
    let mut scene = with_one_to_erase();
    let mut repository = listed(&[last("lastList", HOUR, None)]);
    let names = |scene: &Scene, repository: &BackupRepository, time| {
        Vec::from_iter(plan(&scene.view, repository, at(time)).create.iter().map(ResourceExt::name_any))
    };
    let first = names(&scene, &repository, NOW);
    assert_eq!((first.len(), &first), (2, &names(&scene, &repository, NOW + MINUTE)));
    run(&mut scene, &mut repository, NOW, None);
    let next = names(&scene, &repository, NOW + DAY);
    assert!(next.len() == 2 && next.iter().all(|name| !first.contains(name)), "{first:?} {next:?}");
}

#[test]
fn a_job_that_has_not_ended_holds_back_only_its_own_sort() {
    for (task, expected) in [("List", "prune"), ("Check", "list"), ("Forget", "list"), ("Backup", "list, prune")] {
        let mut scene = with_one_to_erase();
        scene.put::<BackupJob>(job("j", task));
        check(&scene, &[(&[last("lastList", HOUR, None)], expected)]);
    }
}

#[test]
fn a_job_lingers_for_the_command_line_and_a_backups_job_is_not_the_repositorys_to_delete() {
    for (task, ago, deletions) in [("List", 30, 0), ("List", 31, 1), ("Backup", HOUR, 0), ("Restore", HOUR, 0)] {
        let mut scene = scene();
        scene.put::<BackupJob>(ended(job("j", task), NOW - ago, None));
        assert_eq!(plan(&scene.view, &listed(&[]), at(NOW)).delete.len(), deletions, "{task} {ago}");
    }
}

#[test]
fn a_location_counts_as_seen_only_after_a_listing_of_this_very_spec() {
    for (failure, changes, is_seen, reason) in [
        (None, json!({}), true, "Available"),
        (Some("WrongPassword"), json!({}), false, "WrongPassword"),
        (Some("NotEmpty"), json!({}), false, "NotEmpty"),
        (None, json!({"generation": 2}), false, "Opening"),
        (None, json!({"creationTimestamp": at(1)}), false, "Opening"),
    ] {
        let mut scene = scene();
        scene.put::<BackupJob>(merged(ended(job("list", "List"), NOW, failure), json!({"status": {"generation": 1}})));
        let plan = plan(&scene.view, &listed(&[json!({"metadata": changes, "status": null})]), at(NOW));
        assert_eq!((plan.status.seen_at.is_some(), &*plan.verdict.reason), (is_seen, reason), "{changes}");
    }
}

#[test]
fn settings_that_cannot_work_are_named_and_start_no_job() {
    for (changes, words) in [
        (json!({"secretName": "typo"}), "Secret typo is not in namespace mountwright"),
        (json!({"url": null, "claim": {"name": "c"}}), "claim c is not in namespace mountwright"),
        (json!({"checkSchedule": "0 25 * * *"}), "correct checkSchedule"),
    ] {
        let plan = plan(&scene().view, &listed(&[json!({"spec": changes, "status": null})]), at(NOW));
        assert!(plan.create.is_empty() && plan.verdict.message.contains(words), "{:?}", plan.verdict);
    }
}

#[test]
fn the_count_has_every_clusters_backups_and_none_that_is_to_be_erased() {
    let mut scene = with_one_to_erase();
    scene.put::<StoredBackup>(stored("2", json!({})));
    scene.put::<StoredBackup>(stored("3", json!({"subject": {"cluster": "other"}})));
    scene.put::<StoredBackup>(stored("4", json!({"repository": "other"})));
    assert_eq!(plan(&scene.view, &listed(&[]), at(NOW)).status.backups, 2);
}
