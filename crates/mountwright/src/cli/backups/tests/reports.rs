//! What `doctor` and `status` say of backups.

use api::{
    backup_repository::MAINTENANCE_FAILED,
    protection_schedule::{BACKUP_LATE, SCHEDULE_LABEL},
};

use super::*;
use crate::cli::{checks, status};

/// Each as `SEVERITY OBJECT: MESSAGE`.
fn findings(cluster: &Cluster, namespace: Option<&str>) -> Vec<String> {
    let kinds = ["backuprepository/", "volumebackup/", "backupjob/", "protectionschedule/"];
    let all = checks::all(cluster, namespace).into_iter().filter(|one| one.is_problem());
    let ours = all.filter(|one| kinds.iter().any(|kind| one.object.starts_with(kind)));
    ours.map(|one| format!("{:?} {}: {}", one.severity, one.object, one.message)).collect()
}

/// A healthy `Ready` condition, and one of this type that holds.
fn also(kind: &str) -> Value {
    let mut other = ready_condition("True", "StoreFull", "its words")[0].take();
    other["type"] = kind.into();
    json!([ready_condition("True", "Available", "")[0], other])
}

fn job(task: &str, phase: &str, reason: &str) -> Value {
    let volume = json!({"id": "a", "location": {"directory": "/p"}, "filesystem": "ext4", "maxPauseSeconds": 10});
    let of_backup = json!({"volume": volume, "subject": backup("1", "team/data", 1)["spec"]["subject"]});
    let of_restore = json!({"volumeId": "a", "node": "n", "namespace": "team", "backupId": "1"});
    let spec = json!({"repository": "r", "task": task, "backup": (task == "Backup").then_some(of_backup),
        "restore": (task == "Restore").then_some(of_restore)});
    json!({"metadata": {"name": "j"}, "spec": spec,
        "status": {"phase": phase, "conditions": ready_condition("False", reason, "its words")}})
}

fn add_schedule(all: &mut Value, conditions: Value) {
    let spec = json!({"claimSelector": {}, "schedule": "@daily", "backups": {"repository": "r", "keep": {"last": 1}}});
    all["schedules"] = json!([{"metadata": {"namespace": "team", "name": "daily"}, "spec": spec, "status": {"conditions": conditions}}]);
}

/// A backup of `team/data` has failed on the tenth.
fn add_failure(all: &mut Value) {
    let metadata = json!({"namespace": "team", "name": "b", "creationTimestamp": "2029-12-10T00:00:00Z",
        "labels": {SCHEDULE_LABEL: "daily"}});
    all["backups"] = json!([{"metadata": metadata, "spec": {"claimName": "data", "repository": "r"},
        "status": {"phase": "Failed", "conditions": ready_condition("False", "StoreFull", "its words")}}]);
}

const FAILED: &str = "Warning volumebackup/team/b: it has failed: its words";

#[test]
fn doctor_minds_a_repository_that_does_not_work_and_a_backup_that_has_failed_is_held_up_or_is_late() {
    // The last field says whether it is also found for another namespace.
    let cases: [(Edit, Option<&str>, bool); 10] = [
        (|_| {}, None, false),
        (
            |all| all["repositories"][0]["status"]["conditions"] = ready_condition("False", "Damaged", "its words"),
            Some("Error backuprepository/r: its words"),
            true,
        ),
        (
            |all| all["repositories"][0]["status"]["conditions"] = also(MAINTENANCE_FAILED),
            Some("Warning backuprepository/r: its words"),
            true,
        ),
        (add_failure, Some(FAILED), false),
        (|all| add_schedule(all, also(BACKUP_LATE)), Some("Error protectionschedule/team/daily: its words"), false),
        (
            |all| all["backup_jobs"] = json!([job("Backup", "Running", "StoreUnreachable")]),
            Some("Warning volumebackup/team/b: it is held up: its words"),
            false,
        ),
        (
            |all| all["backup_jobs"] = json!([job("Prune", "Running", "Locked")]),
            Some("Warning backupjob/j: it is held up: its words"),
            true,
        ),
        (|all| all["backup_jobs"] = json!([job("Backup", "Pending", "Waiting")]), None, false),
        (|all| all["backup_jobs"] = json!([job("Prune", "Failed", "Locked")]), None, false),
        (|all| all["backup_jobs"] = json!([job("Restore", "Running", "Locked")]), None, false),
    ];
    for (edit, expected, concerns_all) in cases {
        let cluster = scene(&[], edit);
        assert_eq!(findings(&cluster, None), expected.as_slice());
        assert_eq!(findings(&cluster, Some("team")), expected.as_slice());
        assert_eq!(findings(&cluster, Some("web")), expected.filter(|_| concerns_all).as_slice());
    }
}

#[test]
fn only_a_later_backup_of_this_clusters_claim_makes_up_for_a_failure() {
    let own = |claim, day| with(backup("1", claim, day), "subject/cluster", "own");
    for (backup, expected) in [
        (own("team/data", 11), None),
        (own("team/data", 9), Some(FAILED)),
        (own("web/data", 11), Some(FAILED)),
        (with(own("team/data", 11), "erase", true), Some(FAILED)),
        (with(own("team/data", 11), "subject/cluster", "distant"), Some(FAILED)),
    ] {
        let cluster = scene(std::slice::from_ref(&backup), add_failure);
        assert_eq!(findings(&cluster, None), expected.as_slice(), "{backup}");
    }
}

#[test]
fn a_failure_is_left_to_its_schedule_and_one_that_was_asked_for_is_none() {
    let cases: [Edit; 2] = [
        |all| add_schedule(all, ready_condition("True", "Scheduled", "")),
        |all| all["backups"][0]["spec"]["erase"] = json!(true),
    ];
    for edit in cases {
        let cluster = scene(&[], |all| [add_failure, edit].iter().for_each(|edit| edit(all)));
        assert_eq!(findings(&cluster, None), [""; 0]);
    }
}

/// The line of `status` that starts so, with single spaces.
fn row(cluster: &Cluster, start: &str) -> String {
    let text = anstream::adapter::strip_str(&status::gather(cluster, None).render(false)).to_string();
    let line = text.lines().find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("{text}"));
    Vec::from_iter(line.split_whitespace()).join(" ")
}

#[test]
fn status_has_the_age_of_the_last_good_backup_of_this_very_claim() {
    let of_day = |day: u32| backup(&day.to_string(), "team/data", day);
    for (backups, expected) in [
        (vec![], " -"),
        (vec![of_day(28), of_day(20)], " 3d ago"),
        (vec![of_day(20), with(of_day(28), "repository", "other")], " 3d ago"),
        (vec![of_day(20), with(of_day(28), "erase", true)], " 11d ago"),
        (vec![with(of_day(28), "subject/claimUid", "earlier")], " -"),
    ] {
        let cluster = scene(&backups, |all| {
            all["locals"] = json!([{"metadata": {"name": "a"}, "spec": {"state": "Committed", "node": "n", "pool": "p",
                "location": {"directory": "/p"}, "size": "400Mi", "filesystem": "ext4",
                "claim": {"namespace": "team", "name": "data", "uid": "1"}}}]);
        });
        let found = row(&cluster, "team/data");
        assert!(found.ends_with(expected), "{found}");
    }
}

#[test]
fn status_has_each_repositorys_last_good_check_its_work_and_its_state() {
    fn check(all: &mut Value, failure: Value) {
        let time = "2029-12-31T21:00:00Z";
        all["repositories"][0]["status"]["lastCheck"] =
            json!({"time": time, "endTime": time, "generation": 1, "secretVersion": "", "failure": failure});
    }
    let cases: [(Edit, &str); 5] = [
        (|all| all["repositories"][0]["status"]["backups"] = json!(7), "7 - - Ready"),
        (|all| check(all, Value::Null), "0 3h ago - Ready"),
        (
            |all| {
                check(all, json!({"reason": "Damaged", "cause": ""}));
                all["repositories"][0]["status"]["conditions"] = ready_condition("False", "Damaged", "");
            },
            "0 - - Damaged",
        ),
        (|all| all["repositories"][0]["status"]["conditions"] = also(MAINTENANCE_FAILED), "0 - - MaintenanceFailed"),
        (
            |all| {
                let jobs = [("Backup", "Running"), ("Prune", "Pending"), ("Backup", "Pending"), ("List", "Succeeded")];
                all["backup_jobs"] = json!(jobs.map(|(task, phase)| job(task, phase, "Working")));
            },
            "0 - 2 backups, prune Ready",
        ),
    ];
    for (edit, expected) in cases {
        assert_eq!(row(&scene(&[], edit), "r "), format!("r s3:https://store.example/bucket {expected}"));
    }
}
