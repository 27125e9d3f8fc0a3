use std::collections::HashMap;

use api::{
    backup_job::{Phase, Task},
    condition::Verdict,
};
use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;
use runtime::cache::Whole;

use super::*;
use crate::{
    backups::{
        dispatch::{Action, plan},
        pod,
    },
    cluster::testing::node_that_is_down,
    helpers::pod::SECRET_VERSION,
};

/// A backup or a restore of this volume, which is in the namespace that its first letter names.
fn of_volume(name: &str, task: &str, volume: &str, node: &str) -> Value {
    let namespace = &volume[..1];
    let order = match task {
        "Backup" => json!({"backup": {"volume": {"id": volume}, "subject": {"node": node, "namespace": namespace}}}),
        "Restore" => json!({"restore": {"volumeId": volume, "node": node, "namespace": namespace}}),
        _ => json!({}),
    };
    merged(job(name, task), json!({"spec": order}))
}

/// Sets the state of the container of the job's present attempt.
fn set_pod(scene: &mut Scene, job: &str, state: Value) {
    let job = Whole(cached_job(scene, job));
    let status = job.status.as_ref().unwrap();
    let container =
        json!({"name": "client", "image": "", "imageID": "", "ready": true, "restartCount": 0, "state": state});
    let metadata = json!({"namespace": OWN_NAMESPACE, "name": pod::name(&job, status.attempts),
        "annotations": {SECRET_VERSION: status.secret_version}});
    scene.put::<Pod>(json!({"metadata": metadata, "status": {"containerStatuses": [container]}}));
}

fn kill(scene: &mut Scene, job: &str) {
    set_pod(scene, job, json!({"terminated": {"exitCode": 137}}));
}

fn finish(scene: &mut Scene, job: &str, time: i64) {
    let job = json!(cached_job(scene, job));
    scene.put::<BackupJob>(ended(job, time, None));
}

/// Carries one plan out, with pods that start at once. Returns whether there was anything to do.
fn step(scene: &mut Scene, time: i64) -> bool {
    let actions = plan(&scene.view, &HashMap::new(), at(time));
    let has_acted = !actions.is_empty();
    for action in actions {
        match action {
            Action::Report(job, mut status, problem) => {
                status.conditions = Verdict::from(problem).into_conditions(None, job.conditions());
                scene.put::<BackupJob>(json!(BackupJob { status: Some(*status), ..job.0.clone() }));
            }
            Action::CreatePod(job) => set_pod(scene, &job.name_any(), json!({"running": {}})),
            Action::DeletePod(pod) => scene.remove::<Pod>(&format!("{OWN_NAMESPACE}/{}", pod.name)),
            Action::AnnounceSecret { .. } => panic!("the Secret has not changed"),
        }
    }
    has_acted
}

fn running(scene: &Scene) -> Vec<BackupJob> {
    let all = scene.view.cluster.backups.jobs.all();
    all.iter().filter(|job| job.phase() == Phase::Running).map(|job| job.0.clone()).collect()
}

/// Plans until nothing is left to do. Returns the names of the jobs that run.
fn settle(scene: &mut Scene, time: i64) -> String {
    assert!((0..10).any(|_| !step(scene, time)), "the plans never come to rest");
    Vec::from_iter(running(scene).iter().map(ResourceExt::name_any)).join(" ")
}

/// The one job `j` has begun at the time 0.
fn begun(task: &str) -> Scene {
    let mut scene = scene();
    scene.put::<BackupJob>(job("j", task));
    assert_eq!(settle(&mut scene, 0), "j");
    scene
}

#[track_caller]
fn assert_job(scene: &Scene, phase: Phase, words: &str) {
    let job = cached_job(scene, "j");
    assert!(job.phase() == phase && job.latest_word().to_string().contains(words), "{:?}", job.status);
}

fn assert_limits(running: &[BackupJob], per_node: usize) {
    for BackupJob { spec, .. } in running {
        let count = |is_rival: &dyn Fn(&BackupJob) -> bool| running.iter().filter(|other| is_rival(other)).count();
        if let Some((node, _)) = spec.place() {
            let here = count(&|other| other.spec.task == spec.task && other.spec.place().unwrap().0 == node);
            assert!(here <= per_node, "{here} run on {node}");
        }
        if spec.task.is_exclusive() {
            // A listing takes no lock.
            assert_eq!(count(&|other| other.spec.repository == spec.repository && other.spec.task != Task::List), 1);
        }
        if let Some(order) = &spec.backup {
            assert_eq!(count(&|other| other.spec.backup.as_ref().is_some_and(|its| its.volume == order.volume)), 1);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..testkit::seeded() })]

    /// Each job has a task, a repository, a volume, a round in which it comes, and a number of pods that are killed.
    #[test]
    fn the_limits_always_hold_and_every_job_gets_its_turn(
        per_node in 1..3usize,
        jobs in prop::collection::vec((0..10usize, 0..2usize, 0..6usize, 0..4i64, 0..3u32), 1..12),
        round_length in prop::sample::select(vec![1, HOUR / 2]),
        is_overdue: bool,
    ) {
        let mut scene = scene_with(BackupSettings { per_node, pod_template: json!({}) });
        for name in ["r0", "r1"] {
            scene.put::<BackupRepository>(repository(json!({"metadata": {"name": name}, "spec": {"timeout": "99h"}})));
        }
        for round in 0..100 {
            let time = round * round_length + if is_overdue { 7 * HOUR } else { 0 };
            for (index, (task, repository, volume, ..)) in jobs.iter().enumerate().filter(|(_, job)| job.3 == round) {
                let task = ["Restore", "Restore", "List", "Forget", "Prune", "Check"].get(*task).unwrap_or(&"Backup");
                let id = ["a0", "a1", "a2", "a3", "b4", "b5"][*volume];
                let job = of_volume(&index.to_string(), task, id, ["n1", "n2"][volume % 2]);
                scene.put::<BackupJob>(merged(job, json!({"spec": {"repository": format!("r{repository}")}})));
            }
            while step(&mut scene, time) {
                assert_limits(&running(&scene), per_node);
            }
            prop_assert_eq!(scene.view.pods.all().len(), running(&scene).len());
            for job in running(&scene) {
                let index: usize = job.name_any().parse().unwrap();
                if (round + index as i64) % 2 == 0 {
                    continue;
                } else if job.status.as_ref().unwrap().attempts <= jobs[index].4 {
                    kill(&mut scene, &job.name_any());
                } else {
                    finish(&mut scene, &job.name_any(), time);
                }
            }
        }
        prop_assert!(scene.view.cluster.backups.jobs.all().iter().all(|job| job.phase() == Phase::Succeeded));
    }
}

#[test]
fn turns_go_to_restores_then_to_backups_and_are_shared_among_namespaces() {
    /// Its task, its volume and its node.
    type Job = (&'static str, &'static str, &'static str);
    let cases: [(&[Job], &str); 8] = [
        (&[("Backup", "a0", "n1"), ("Backup", "a1", "n1"), ("Backup", "a2", "n1")], "0 1"),
        (&[("Backup", "a0", "n1"), ("Backup", "a1", "n1"), ("Backup", "a2", "n2")], "0 1 2"),
        (&[("Backup", "a0", "n1"), ("Backup", "a1", "n1"), ("Backup", "b2", "n1")], "0 2"),
        (&[("Backup", "a0", "n1"), ("Backup", "a1", "n1"), ("Restore", "a2", "n1")], "0 1 2"),
        (&[("Backup", "a0", "n1"), ("Backup", "a0", "n1"), ("Backup", "a2", "n1")], "0 2"),
        (&[("Prune", "-", ""), ("Backup", "a1", "n1")], "1"),
        (&[("Prune", "-", ""), ("Restore", "a1", "n1")], "1"),
        (&[("Prune", "-", ""), ("Check", "-", ""), ("List", "-", ""), ("List", "-", "")], "0 2"),
    ];
    for (jobs, expected) in cases {
        let mut scene = scene();
        for (index, (task, volume, node)) in jobs.iter().enumerate() {
            scene.put::<BackupJob>(of_volume(&index.to_string(), task, volume, node));
        }
        assert_eq!(settle(&mut scene, 0), expected, "{jobs:?}");
    }
}

#[test]
fn backups_that_always_overlap_hold_a_prune_up_for_six_hours_at_most() {
    let mut scene = scene();
    scene.put::<BackupJob>(job("prune", "Prune"));
    for hour in 0..=7 {
        scene.put::<BackupJob>(of_volume(&hour.to_string(), "Backup", &format!("a{hour}"), "n1"));
        settle(&mut scene, hour * HOUR);
        if hour > 0 {
            finish(&mut scene, &(hour - 1).to_string(), hour * HOUR);
        }
        assert_eq!(settle(&mut scene, hour * HOUR), if hour < 7 { hour.to_string() } else { "prune".into() });
    }
    finish(&mut scene, "prune", 8 * HOUR);
    assert_eq!(settle(&mut scene, 8 * HOUR), "7");
}

#[test]
fn backups_do_not_wait_for_a_prune_that_waits_for_a_restore() {
    let mut scene = begun("Restore");
    scene.put::<BackupJob>(job("prune", "Prune"));
    scene.put::<BackupJob>(of_volume("b", "Backup", "a1", "n1"));
    assert_eq!(settle(&mut scene, 7 * HOUR), "b j");
}

/// Only a job's next attempt can clear the lock of one that was killed, and any other job would wait for it in vain.
#[test]
fn a_killed_job_goes_on_before_any_that_its_lock_would_stop() {
    for (killed, other, time) in [("Prune", "Restore", 0), ("Backup", "Prune", 0), ("Backup", "Prune", 7 * HOUR)] {
        let mut scene = begun(killed);
        scene.put::<BackupJob>(job("other", other));
        kill(&mut scene, "j");
        assert_eq!(settle(&mut scene, time), "j", "{killed} at {time}");
        kill(&mut scene, "j");
        assert_eq!([settle(&mut scene, time + 1), settle(&mut scene, time + 3)], ["", "j"], "{killed} at {time}");
        finish(&mut scene, "j", time + 4);
        assert_eq!(settle(&mut scene, time + 4), "other");
    }
}

#[test]
fn a_job_is_given_up_after_six_attempts_with_growing_pauses() {
    for task in ["Backup", "List", "Prune"] {
        let mut scene = begun(task);
        let mut starts = Vec::new();
        for time in 0..3 * MINUTE {
            while settle(&mut scene, time) == "j" {
                starts.push(time);
                kill(&mut scene, "j");
            }
        }
        assert_eq!(starts, [0, 0, 2, 8, 22, 52], "{task}");
        assert_job(
            &scene,
            Phase::Failed,
            "6 attempts have failed: its helper pod has ended: it exited with status 137",
        );
        assert!(scene.view.pods.all().is_empty());
    }
}

#[test]
fn a_restore_is_tried_again_within_a_minute_however_often_and_long_it_has_failed() {
    let mut scene = begun("Restore");
    for time in (1..40).map(|number| number * 2 * HOUR) {
        kill(&mut scene, "j");
        settle(&mut scene, time);
        assert_eq!(settle(&mut scene, time + MINUTE), "j");
    }
    assert_eq!(cached_job(&scene, "j").status.unwrap().attempts, 40);
}

#[test]
fn what_fails_a_backup_with_its_cause_only_holds_a_restore_up() {
    let cases: [(Change, &str); 4] = [
        (|scene| scene.remove::<BackupRepository>("r"), "BackupRepository r does not exist"),
        (|scene| scene.remove::<Secret>("mountwright/keys"), "Secret keys is not in namespace"),
        (|scene| scene.put::<Node>(node_that_is_down("n1")), "node n1: it is not Ready"),
        (|scene| scene.remove::<Node>("n1"), "node n1: it is not in the cluster"),
    ];
    for (change, words) in cases {
        for (task, phase, afterwards) in [("Backup", Phase::Failed, ""), ("Restore", Phase::Pending, "j")] {
            let mut scene = begun(task);
            change(&mut scene);
            settle(&mut scene, 1);
            assert_job(&scene, phase, words);
            assert!(scene.view.pods.all().is_empty(), "{words}");

            install(&mut scene);
            scene.put::<Secret>(secret("a password"));
            scene.put::<Node>(crate::cluster::testing::node("n1"));
            assert_eq!(settle(&mut scene, 2), afterwards, "{words}");
        }
    }
}

#[test]
fn a_helper_that_outlasts_the_timeout_is_ended_unless_it_restores() {
    for (task, time, phase, words) in [
        ("Backup", 24 * HOUR + MINUTE, Phase::Running, ""),
        ("Backup", 24 * HOUR + MINUTE + 1, Phase::Failed, "raise the repository's timeout"),
        ("Restore", 99 * HOUR, Phase::Running, ""),
    ] {
        let mut scene = begun(task);
        settle(&mut scene, time);
        assert_job(&scene, phase, words);
    }
}

#[test]
fn a_pod_that_does_not_start_says_why_and_in_the_end_fails_its_job() {
    let mut scene = begun("Backup");
    set_pod(&mut scene, "j", json!({"waiting": {"message": "no such image"}}));
    for (time, phase, words) in [
        (20, Phase::Running, "is starting"),
        (21, Phase::Running, "has not started: no such image"),
        (10 * MINUTE + 1, Phase::Failed, "has not started: no such image"),
    ] {
        settle(&mut scene, time);
        assert_job(&scene, phase, words);
    }
}

#[test]
fn a_pod_that_the_api_server_refuses_is_asked_for_again_and_the_job_says_why() {
    let mut scene = scene();
    scene.put::<BackupJob>(job("j", "Backup"));
    step(&mut scene, 0);
    let actions = plan(&scene.view, &[("j".into(), "exceeded quota".into())].into(), at(21));
    let [Action::CreatePod(_), Action::Report(_, _, problem)] = &actions[..] else { panic!("{actions:?}") };
    assert!(problem.cause.ends_with("has not started: exceeded quota"), "{problem}");
}

#[test]
fn a_pod_that_ran_out_of_memory_names_the_setting() {
    let mut scene = begun("Backup");
    set_pod(&mut scene, "j", json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}));
    step(&mut scene, 1);
    assert_job(&scene, Phase::Pending, "backups.resources.limits.memory");
}

#[test]
fn a_running_pod_is_told_of_new_keys_and_goes_with_its_job() {
    let mut scene = begun("Backup");
    scene.put::<Secret>(secret("another password"));
    assert!(matches!(plan(&scene.view, &HashMap::new(), at(1))[..], [Action::AnnounceSecret { .. }]));
    scene.remove::<BackupJob>("j");
    assert!(matches!(plan(&scene.view, &HashMap::new(), at(1))[..], [Action::DeletePod(_)]));
}
