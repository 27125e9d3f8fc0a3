//! ProtectionSchedules. `plan` decides which snapshots and `backups` to take and to delete, by the rules of `retention`.
//! This module creates and deletes their objects as any user would, and writes the status.

#[cfg(test)]
mod backup_tests;
mod backups;
mod plan;
mod retention;

use std::{sync::Arc, time::Duration};

use api::{
    Problem, ProtectionSchedule, StoredBackup, VolumeBackup,
    condition::{self, Verdict},
    protection_schedule::{BACKUP_LATE, MISSED_RUN, SCHEDULE_LABEL},
    volume_snapshot::VolumeSnapshot,
};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::ObjectReference, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{CustomResourceExt, Resource, ResourceExt};
use runtime::{
    ApiError, Client, Queue,
    client::{Object, Objects},
    events::Recorder,
};

use self::plan::{Plan, View};
use crate::{
    feature::{Feature, PARALLEL_JOBS, REFUSAL_RETRY, Setup, UNHURRIED},
    metrics::{Metric, Samples},
};

/// Timers do not follow the wall clock when that is set, or while the machine sleeps.
const LONGEST_TIMER: Duration = Duration::from_secs(60);

pub(crate) struct Schedules {
    view: View,
    client: Client,
    events: Arc<Recorder>,
    /// Of schedules' keys.
    queue: Queue<String>,
}

impl Feature for Schedules {
    const METRICS: &'static [Metric<Self>] = &[
        Metric::new(
            "mountwright_schedules",
            &["state"],
            "ProtectionSchedules, by state: Ready, MissedRun, Suspended or NotReady",
            Self::sample_states,
        ),
        Metric::new(
            "mountwright_schedules_backup_late",
            &[],
            "ProtectionSchedules with a claim for which two runs have come due since its last good backup",
            |schedules| {
                vec![(
                    Vec::new(),
                    schedules.view.schedules.all().iter().filter(|one| one.late_backup().is_some()).count() as f64,
                )]
            },
        ),
    ];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![ProtectionSchedule::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let schedules = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone()),
            client: setup.client.clone(),
            events: setup.events.clone(),
            queue: Queue::default(),
        });
        schedules.view.schedules.on_change(&schedules, |schedules, schedule| schedules.queue.add(key_of(schedule)));
        setup.cluster.claims.on_change(&schedules, |schedules, claim| {
            for schedule in schedules.view.admitted(&claim.namespace) {
                schedules.queue.add_within(key_of(&schedule), UNHURRIED);
            }
        });
        setup
            .cluster
            .snapshots
            .objects
            .on_change(&schedules, |schedules, snapshot| schedules.wake(plan::schedule_of(snapshot)));
        let shared = &setup.cluster.backups;
        shared
            .requests
            .on_change(&schedules, |schedules, request| schedules.wake(backups::schedule_of_request(request)));
        shared.stored.on_change(&schedules, |schedules, stored| schedules.wake(backups::schedule_of_stored(stored)));
        shared.repositories.on_change(&schedules, |schedules, _| {
            let all = schedules.view.schedules.all();
            all.iter().filter(|one| one.spec.backups.is_some()).for_each(|one| schedules.wake(Some(key_of(one))));
        });
        setup.wiring.jobs(&schedules, &schedules.queue, PARALLEL_JOBS, Self::reconcile);
        schedules
    }
}

fn key_of(schedule: &ProtectionSchedule) -> String {
    format!("{}/{}", schedule.namespace().unwrap_or_default(), schedule.name_any())
}

/// One that exists already is no error.
async fn create_all<K: Object>(collection: &Objects<K>, objects: Vec<K>) -> Result<(), ApiError> {
    for object in objects {
        collection.ensure_created(&object).await?;
    }
    Ok(())
}

impl Schedules {
    fn wake(&self, key: Option<String>) {
        key.into_iter().for_each(|key| self.queue.add_within(key, UNHURRIED));
    }

    async fn reconcile(self: Arc<Self>, key: String) -> Result<(), ApiError> {
        let Some(schedule) = self.view.schedules.get(&key) else { return Ok(()) };
        let namespace = schedule.namespace().unwrap_or_default();
        let now = Timestamp::now();
        let Plan { create, delete, create_backups, delete_backups, erase, mut status, mut verdict, missed, late } =
            plan::plan(&self.view, &schedule, now);
        let until_next = status.next_schedule_time.as_ref().map(|next| now.duration_until(next.0).unsigned_abs());
        self.queue.add_within(key.clone(), until_next.unwrap_or(LONGEST_TIMER).min(LONGEST_TIMER));

        let snapshots = self.client.within::<VolumeSnapshot>(&namespace);
        for snapshot in delete {
            match snapshots.delete(&snapshot.revision()).await {
                // New snapshots matter more, so the run goes on.
                Err(error) if !error.is_stale() => {
                    let problem = Problem::new("SnapshotNotDeleted", error.to_string());
                    verdict = problem.with_cure(format!("allow that, or take its label {SCHEDULE_LABEL} off")).into();
                    break;
                }
                _ => {}
            }
        }
        let refused_snapshot = create_all(&snapshots, create).await.err().map(|error| {
            Problem::new("SnapshotRefused", error.to_string())
                .with_cure("check the namespace's quota, and that the snapshot CRDs exist")
        });
        let backups = self.client.within::<VolumeBackup>(&namespace);
        let refused_backup = create_all(&backups, create_backups).await.err();
        let refused_backup = refused_backup
            .map(|error| Problem::new("BackupRefused", error.to_string()).with_cure("check the namespace's quota"));
        if let Some(problem) = refused_snapshot.or(refused_backup) {
            // The run stays due, and goes on with what it lacks.
            let stored = schedule.status.clone().unwrap_or_default();
            status.last_schedule_time = stored.last_schedule_time;
            status.next_schedule_time = stored.next_schedule_time;
            verdict = problem.into();
            self.queue.add_within(key.clone(), REFUSAL_RETRY);
        }

        let generation = schedule.metadata.generation;
        let about = ObjectReference { resource_version: None, ..schedule.0.object_ref(&()) };
        if verdict.ready == Some(false) && !schedule.spec.suspend && status.claims > 0 {
            self.events.record(
                about.clone(),
                Problem::from_status(verdict.reason.clone(), &verdict.message, verdict.cure.as_deref()),
            );
        }
        status.conditions = verdict.into_conditions(generation, schedule.conditions());
        for (kind, problem) in [(MISSED_RUN, missed), (BACKUP_LATE, late)] {
            let Some(problem) = problem else { continue };
            self.events.record(about.clone(), problem.clone());
            let holds = Verdict { ready: Some(true), ..problem.into() };
            status.conditions.push(holds.into_condition(kind, generation, schedule.conditions()));
        }
        if schedule.status.as_ref() != Some(&status) {
            self.client
                .within::<ProtectionSchedule>(&namespace)
                .set_status(&(&schedule.metadata).into(), status)
                .await?;
        }

        for stored in erase {
            let mark = serde_json::json!({"spec": {"erase": true}});
            self.client.all::<StoredBackup>().patch_regardless(&stored.name_any(), mark).await?;
        }
        for backup in delete_backups {
            backups.delete(&(&backup.metadata).into()).await?;
        }
        Ok(())
    }

    fn sample_states(&self) -> Samples {
        let state = |schedule: &ProtectionSchedule| match condition::is_ready(schedule.conditions()) {
            _ if schedule.spec.suspend => "Suspended",
            true if schedule.missed_run().is_some() => MISSED_RUN,
            true => "Ready",
            false => "NotReady",
        };
        self.view.schedules.all().iter().map(|schedule| (vec![state(schedule).into()], 1.0)).collect()
    }
}
