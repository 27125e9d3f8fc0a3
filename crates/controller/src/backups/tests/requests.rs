//! The VolumeBackup `a/b` asks for a backup of the claim `c`.

use api::{
    VolumeBackup, VolumeReplacement,
    local_volume::{Filesystem, reason::GIVEN_UP},
    names::digest,
    selector::Labels,
    stored_backup::MOST_LABELS,
};
use k8s_openapi::api::core::v1::Namespace;

use super::*;
use crate::{
    backups::requests::{Action, MOST_AT_ONCE, Plan, plan, plan_namespace},
    cluster::testing::{pending_claim, replacement},
};

/// That of the backup which `a/b` takes.
fn id() -> String {
    digest("b")
}

fn request(name: &str) -> Value {
    json!({"metadata": {"namespace": "a", "name": name, "uid": name, "creationTimestamp": at(0)},
        "spec": {"claimName": "c", "repository": "r"}})
}

fn erasing(request: Value) -> Value {
    merged(request, json!({"spec": {"erase": true}}))
}

fn its_job() -> Value {
    merged(job(&format!("backup-{}", id()), "Backup"), json!({"spec": {"backup": {"subject": {"id": id()}}}}))
}

fn asking(change: impl FnOnce(&mut Scene)) -> Scene {
    let mut scene = scene();
    scene.put::<VolumeBackup>(request("b"));
    change(&mut scene);
    scene
}

fn plan_at(scene: &Scene, time: i64) -> Plan {
    plan(&scene.view, &scene.view.cluster.backups.requests.get("a/b").unwrap(), at(time))
}

fn describe(action: &Action) -> String {
    match action {
        Action::CreateJob(_) => "create".into(),
        Action::DeleteJob(_) => "delete".into(),
        Action::Erase(name) => format!("erase {name}"),
    }
}

/// Plans, and writes the status as the controller would. Returns `PHASE REASON` and the actions.
fn step(scene: &mut Scene, time: i64) -> String {
    let Plan { actions, mut status, verdict } = plan_at(scene, time);
    let state = format!("{:?} {}", status.phase, verdict.reason);
    status.conditions = verdict.into_conditions(None, &[]);
    let mut request = VolumeBackup::clone(&scene.view.cluster.backups.requests.get("a/b").unwrap());
    request.status = Some(status);
    scene.put::<VolumeBackup>(json!(request));
    Vec::from_iter([state].into_iter().chain(actions.iter().map(describe))).join(", ")
}

#[test]
fn the_job_has_the_record_of_the_claim() {
    let scene = asking(|scene| {
        let changes = json!({"metadata": {"labels": {"app": "db"}}, "spec": {"accessModes": ["ReadWriteOncePod"]}});
        scene.put::<PersistentVolumeClaim>(merged(bound_claim("a/c"), changes));
        scene.put::<PersistentVolume>(volume(json!({"storageClassName": "fast"})));
        scene.put::<LocalVolume>(local("c", json!({"filesystem": "xfs"})));
    });
    let Some(Action::CreateJob(job)) = plan_at(&scene, 0).actions.pop() else { panic!("no job") };
    let order = job.spec.backup.unwrap();
    let expected = json!({"id": id(), "cluster": "own", "namespace": "a", "backupName": "b", "claimName": "c",
        "claimUid": "c", "labels": {"app": "db"}, "storageClassName": "fast", "accessModes": ["ReadWriteOncePod"],
        "requested": "100Mi", "node": "n1"});
    assert_eq!(order.subject, from_value(expected).unwrap());
    assert_eq!((&*order.volume.id, order.volume.filesystem), ("pvc-c", Filesystem::Xfs));
}

#[test]
fn a_block_claim_is_backed_up_as_bytes_whatever_is_on_it() {
    let scene = asking(|scene| scene.put::<PersistentVolume>(volume(json!({"volumeMode": "Block"}))));
    let Some(Action::CreateJob(job)) = plan_at(&scene, 0).actions.pop() else { panic!("no job") };
    assert_eq!(job.spec.backup.unwrap().volume.filesystem, Filesystem::Raw);
}

#[test]
fn a_refusal_names_its_cause_at_once_and_is_final_only_after_a_grace() {
    let cases: [(Change, &str, &str); 9] = [
        (|scene| scene.remove::<BackupRepository>("r"), "Refused", "BackupRepository r, which does not exist"),
        (|scene| scene.put::<BackupRepository>(repository(only_for("b"))), "Refused", "does not allow this namespace"),
        (|scene| scene.put::<BackupRepository>(repository(json!({"spec": {"readOnly": true}}))), "Refused", "readOnly"),
        (
            |scene| {
                let status = json!({"seenAt": null, "conditions": conditions("WrongPassword", "restic's words")});
                scene.put::<BackupRepository>(repository(json!({"status": status})));
            },
            "WrongPassword",
            "BackupRepository r: restic's words",
        ),
        (|scene| scene.remove::<PersistentVolumeClaim>("a/c"), "Refused", "claim c does not exist"),
        (|scene| scene.put::<PersistentVolumeClaim>(pending_claim("a/c", "1Gi")), "Refused", "is not bound"),
        (
            |scene| scene.put::<PersistentVolume>(volume(json!({"csi": {"driver": "other"}}))),
            "Refused",
            "is not on a local volume",
        ),
        (
            |scene| {
                let labels = Labels::from_iter((0..=MOST_LABELS).map(|number| (format!("l{number}"), String::new())));
                scene.put::<PersistentVolumeClaim>(merged(bound_claim("a/c"), json!({"metadata": {"labels": labels}})));
            },
            "LimitExceeded",
            "has 257 labels",
        ),
        (
            |scene| scene.put::<BackupRepository>(repository(json!({"status": {"backups": 50_000}}))),
            "LimitExceeded",
            "has 50000 backups",
        ),
    ];
    for (change, reason, words) in cases {
        let mut scene = asking(change);
        for (time, expected) in [(29, "Pending Waiting".into()), (30, format!("Failed {reason}"))] {
            let message = plan_at(&scene, time).verdict.message;
            assert!(message.contains(words), "{message}");
            assert_eq!(step(&mut scene, time), expected, "{words}");
        }
    }
}

#[test]
fn a_repository_that_comes_within_the_grace_is_used_and_a_later_one_is_not() {
    for (time, expected) in [(29, "Pending Waiting, create"), (30, "Failed Refused")] {
        let mut scene = asking(|scene| scene.remove::<BackupRepository>("r"));
        step(&mut scene, time);
        install(&mut scene);
        assert_eq!(step(&mut scene, time + 1), expected);
    }
}

#[test]
fn what_passes_by_itself_never_fails_a_backup() {
    let cases: [Change; 4] = [
        |scene| scene.put::<BackupRepository>(repository(json!({"status": null}))),
        |scene| scene.remove::<Namespace>("kube-system"),
        |scene| scene.remove::<LocalVolume>("pvc-c"),
        |scene| {
            scene.remove::<PersistentVolume>("pvc-c");
            scene.put::<VolumeReplacement>(replacement("m", "c", "Switching"));
        },
    ];
    for (index, change) in cases.into_iter().enumerate() {
        assert_eq!(step(&mut asking(change), HOUR), "Pending Waiting", "case {index}");
    }
}

#[test]
fn a_repository_that_has_worked_is_tried_although_it_is_not_ready() {
    let unreachable = repository(json!({"status": {"conditions": conditions("StoreUnreachable", "")}}));
    let mut scene = asking(|scene| scene.put::<BackupRepository>(unreachable));
    assert_eq!(step(&mut scene, HOUR), "Pending Waiting, create");
}

#[test]
fn a_namespace_has_a_limited_number_of_backups_under_way() {
    for (others, expected) in [(MOST_AT_ONCE - 1, "Pending Waiting, create"), (MOST_AT_ONCE, "Pending Waiting")] {
        let mut behind_requests = asking(|_| {});
        let mut behind_jobs = asking(|_| {});
        for name in (0..others).map(|number| format!("a{number}")) {
            behind_requests.put::<VolumeBackup>(request(&name));
            behind_jobs.put::<BackupJob>(job(&name, "Backup"));
        }
        assert_eq!([step(&mut behind_requests, HOUR), step(&mut behind_jobs, HOUR)], [expected; 2]);
    }
}

#[test]
fn a_backup_goes_before_those_that_were_asked_for_later_whatever_their_names() {
    let mut scene = asking(|_| {});
    for name in (0..MOST_AT_ONCE).map(|number| format!("a{number}")) {
        scene.put::<VolumeBackup>(merged(request(&name), json!({"metadata": {"creationTimestamp": at(1)}})));
    }
    assert_eq!(step(&mut scene, HOUR), "Pending Waiting, create");
}

#[test]
fn an_import_is_advised_only_for_a_claim_that_can_be_imported() {
    let cases: [(Change, &str); 3] = [
        (|scene| scene.put::<PersistentVolume>(volume(json!({"csi": {"driver": "other"}}))), "import it"),
        (
            |scene| scene.put::<PersistentVolume>(volume(json!({"csi": {"volumeAttributes": {"filesystem": "f"}}}))),
            "copy its files",
        ),
        (
            |scene| {
                scene.put::<PersistentVolume>(volume(json!({"csi": null, "hostPath": {"path": "/p"}})));
                scene.put::<LocalVolume>(local("c", json!({})));
            },
            "copy its files",
        ),
    ];
    for (change, cure) in cases {
        let mut scene = asking(|scene| scene.remove::<LocalVolume>("pvc-c"));
        change(&mut scene);
        let message = plan_at(&scene, HOUR).verdict.message;
        assert!(message.contains(cure), "{message}");
    }
}

#[test]
fn a_namespace_cannot_fill_the_repositorys_catalogue() {
    let mut scene = asking(|scene| scene.put::<StoredBackup>(stored("b", json!({"subject": {"namespace": "b"}}))));
    let mut one = stored("1", json!({}));
    for number in 1..10_000 {
        one["metadata"]["name"] = format!("r-{number}").into();
        scene.put::<StoredBackup>(one.clone());
    }
    assert_eq!(step(&mut scene, HOUR), "Pending Waiting, create");
    scene.put::<StoredBackup>(stored("0", json!({})));
    assert_eq!(step(&mut scene, HOUR), "Failed LimitExceeded");
}

#[test]
fn a_backup_is_ready_once_it_is_listed_and_has_ended_and_its_job_stays_until_the_statistics_are_told() {
    let running = json!({"status": {"phase": "Running", "conditions": conditions("Working", "")}});
    let mut scene = asking(|scene| scene.put::<BackupJob>(merged(its_job(), running)));
    assert_eq!(step(&mut scene, 0), "Running Working");
    scene.put::<StoredBackup>(stored(&id(), json!({})));
    assert_eq!([step(&mut scene, 1), step(&mut scene, 1)], ["Running Working"; 2]);

    let statistics = json!({"status": {"statistics": {"files": 7, "filesRead": 1, "added": "1Mi"}}});
    scene.put::<BackupJob>(merged(ended(its_job(), 2, None), statistics));
    assert_eq!([step(&mut scene, 2), step(&mut scene, 2)], ["Succeeded Available", "Succeeded Available, delete"]);
    scene.remove::<BackupJob>(&format!("backup-{}", id()));
    assert_eq!(plan_at(&scene, 3).status.statistics.map(|statistics| statistics.files), Some(7));
}

#[test]
fn a_failure_is_told_before_its_job_is_deleted_and_is_not_tried_again() {
    let mut scene = asking(|scene| scene.put::<BackupJob>(ended(its_job(), 0, Some("StoreFull"))));
    assert_eq!([step(&mut scene, 0), step(&mut scene, 0)], ["Failed StoreFull", "Failed StoreFull, delete"]);
    scene.remove::<BackupJob>(&format!("backup-{}", id()));
    assert_eq!(step(&mut scene, HOUR), "Failed StoreFull");
    scene.remove::<BackupRepository>("r");
    assert_eq!(plan_at(&scene, HOUR).verdict.message, "restic's words");
}

#[test]
fn a_backup_that_the_repository_does_not_list_is_never_ready_nor_taken_again() {
    let mut scene = asking(|scene| scene.put::<BackupJob>(ended(its_job(), 0, None)));
    let steps = [30, 31, 32].map(|time| step(&mut scene, time));
    assert_eq!(steps, ["Running Waiting", "Succeeded Waiting", "Succeeded Unavailable, delete"]);
    scene.remove::<BackupJob>(&format!("backup-{}", id()));
    assert_eq!(step(&mut scene, HOUR), "Succeeded Unavailable");
}

#[test]
fn a_job_that_waits_is_replaced_if_its_claim_has_got_another_volume() {
    for (volume, phase, expected) in [
        ("pvc-c", "Pending", "Pending Waiting"),
        ("pvc-old", "Pending", "Pending Waiting, delete"),
        ("pvc-old", "Running", "Running Waiting"),
    ] {
        let changes = json!({"spec": {"backup": {"volume": {"id": volume}}}, "status": {"phase": phase}});
        assert_eq!(step(&mut asking(|scene| scene.put::<BackupJob>(merged(its_job(), changes))), 0), expected);
    }
}

#[test]
fn an_id_reaches_only_the_namespaces_own_backups_in_a_repository_that_allows_it() {
    for (of_backup, of_repository, expected) in [
        (json!({}), json!({}), "Succeeded Available"),
        (json!({"subject": {"cluster": "destroyed"}}), json!({"spec": {"readOnly": true}}), "Succeeded Available"),
        (json!({"subject": {"namespace": "b"}}), json!({}), "Pending Unavailable"),
        (json!({"repository": "other"}), json!({}), "Pending Unavailable"),
        (json!({"repository": "other"}), json!({"status": null}), "Pending Waiting"),
        (json!({}), only_for("b"), "Pending Unavailable"),
        (json!({"erase": true}), json!({}), "Pending Erased"),
    ] {
        let mut scene = scene();
        scene.put::<VolumeBackup>(by_id("1"));
        scene.put::<StoredBackup>(stored("1", of_backup.clone()));
        scene.put::<BackupRepository>(repository(of_repository.clone()));
        assert_eq!(step(&mut scene, HOUR), expected, "{of_backup} {of_repository}");
    }
}

#[test]
fn another_namespaces_backup_looks_like_none_and_its_job_is_left_alone() {
    let mut scene = scene();
    scene.put::<VolumeBackup>(merged(erasing(by_id("1")), json!({"status": {"phase": "Failed"}})));
    let without = plan_at(&scene, 0);
    scene.put::<StoredBackup>(stored("1", json!({"subject": {"namespace": "b"}})));
    scene.put::<BackupJob>(ended(job("backup-1", "Backup"), 0, None));
    let with = plan_at(&scene, 0);
    assert_eq!((with.status, with.verdict, with.actions.len()), (without.status, without.verdict, 0));
}

#[test]
fn a_tenant_erases_only_what_this_cluster_has_made_in_a_repository_that_it_may_write() {
    for (of_backup, of_repository, expected) in [
        (json!({}), json!({}), "Succeeded Available, erase r-1"),
        (json!({"subject": {"cluster": "other"}}), json!({}), "Succeeded Refused"),
        (json!({"subject": {"namespace": "b"}}), json!({}), "Pending Unavailable"),
        (json!({}), json!({"spec": {"readOnly": true}}), "Succeeded Refused"),
        (json!({}), only_for("b"), "Pending Unavailable"),
    ] {
        let mut scene = scene();
        scene.put::<VolumeBackup>(erasing(by_id("1")));
        scene.put::<StoredBackup>(stored("1", of_backup.clone()));
        scene.put::<BackupRepository>(repository(of_repository.clone()));
        assert_eq!(step(&mut scene, 0), expected, "{of_backup} {of_repository}");
    }
}

#[test]
fn erasing_a_backup_that_is_under_way_ends_its_job_and_removes_what_that_still_wrote() {
    let mut scene = scene();
    scene.put::<VolumeBackup>(erasing(request("b")));
    scene.put::<BackupJob>(merged(its_job(), json!({"status": {"phase": "Running"}})));
    assert_eq!([step(&mut scene, 0), step(&mut scene, 0)], ["Failed Erased", "Failed Erased, delete"]);
    scene.remove::<BackupJob>(&format!("backup-{}", id()));

    scene.put::<StoredBackup>(stored(&id(), json!({})));
    assert!(step(&mut scene, 1).ends_with(&format!("erase r-{}", id())));
    scene.put::<StoredBackup>(stored(&id(), json!({"erase": true})));
    assert_eq!(step(&mut scene, 2), "Succeeded Erased");
    scene.remove::<StoredBackup>(&format!("r-{}", id()));
    assert_eq!(step(&mut scene, 3), "Succeeded Erased");
}

fn unfilled(claim: &str) -> Value {
    local(claim, json!({"state": "Provisioning", "backup": {"repository": "r", "id": "1", "sectorSize": 512}}))
}

/// Plans for the namespace `a`, and creates and deletes the jobs.
fn step_namespace(scene: &mut Scene) -> Vec<String> {
    let actions = plan_namespace(&scene.view, &"a".into());
    for action in &actions {
        match action {
            Action::CreateJob(job) => scene.put::<BackupJob>(json!(job)),
            Action::DeleteJob(job) => scene.remove::<BackupJob>(&job.name_any()),
            Action::Erase(name) => panic!("{name} is erased"),
        }
    }
    actions.iter().map(describe).collect()
}

#[test]
fn deleting_a_volume_backup_cancels_its_job_and_erases_nothing() {
    let cases: [(Change, &[&str]); 3] = [
        (|_| {}, &[]),
        (|scene| scene.remove::<VolumeBackup>("a/b"), &["delete"]),
        (|scene| scene.put::<VolumeBackup>(merged(request("b"), json!({"metadata": {"uid": "later"}}))), &["delete"]),
    ];
    for (change, expected) in cases {
        let mut scene = asking(change);
        scene.put::<BackupJob>(its_job());
        scene.put::<BackupJob>(job("prune", "Prune"));
        scene.put::<StoredBackup>(stored(&id(), json!({})));
        assert_eq!(step_namespace(&mut scene), expected);
    }
}

#[test]
fn a_volume_has_one_restore_for_as_long_as_it_waits_for_its_backup() {
    let reported = |reason| merged(unfilled("new"), json!({"status": {"conditions": conditions(reason, "")}}));
    for (later, expected) in [
        (reported("Working"), &[][..]),
        (reported("Available"), &["delete"]),
        (reported(GIVEN_UP), &["delete"]),
        (merged(unfilled("new"), json!({"spec": {"state": "Erase"}})), &["delete"]),
        (merged(unfilled("new"), json!({"metadata": {"uid": "later"}})), &["delete", "create"]),
    ] {
        let mut scene = scene();
        scene.put::<LocalVolume>(unfilled("new"));
        assert_eq!(step_namespace(&mut scene), ["create"]);
        let order = json!(scene.view.cluster.backups.jobs.all()[0].spec.restore);
        assert_eq!(order, json!({"volumeId": "pvc-new", "node": "n1", "namespace": "a", "backupId": "1"}));
        scene.put::<LocalVolume>(later.clone());
        assert_eq!(step_namespace(&mut scene), expected, "{later}");
    }
}

#[test]
fn a_namespaces_restores_are_limited_and_the_next_follows_when_one_ends() {
    let mut scene = scene();
    for number in 0..3 * MOST_AT_ONCE {
        scene.put::<LocalVolume>(unfilled(&format!("new{number}")));
    }
    assert_eq!(step_namespace(&mut scene), ["create"; MOST_AT_ONCE]);
    assert_eq!(step_namespace(&mut scene), [""; 0]);
    scene.put::<LocalVolume>(local("new0", json!({})));
    assert_eq!(step_namespace(&mut scene), ["delete", "create"]);
}
