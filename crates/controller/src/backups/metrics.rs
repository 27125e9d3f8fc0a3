//! The metrics of backups.

use std::collections::{BTreeSet, HashMap};

use api::{VolumeBackup, condition, volume_backup::failed_last};
use kube::ResourceExt;

use super::Backups;
use crate::metrics::{Metric, Samples};

pub(super) const METRICS: &[Metric<Backups>] = &[
    Metric::new(
        "mountwright_backup_last_success_timestamp_seconds",
        &["persistentvolume"],
        "The instant of the last good backup of the volume's claim",
        last_successes,
    ),
    Metric::new(
        "mountwright_backup_failed",
        &["persistentvolume"],
        "1 if the last VolumeBackup of the volume's claim has failed, and no backup has been taken since",
        failures,
    ),
    Metric::new(
        "mountwright_backup_jobs",
        &["task", "phase"],
        "BackupJobs, by task (backup, restore, list, forget, prune or check) and phase",
        jobs,
    ),
    Metric::new(
        "mountwright_backup_repository_state",
        &["repository", "state"],
        "1 for the repository's state: Ready, MaintenanceFailed, Damaged, NotReady or Opening",
        states,
    ),
    Metric::new("mountwright_backup_repository_backups", &["repository"], "How many backups it holds", sizes),
];

fn last_successes(backups: &Backups) -> Samples {
    let mut newest = HashMap::new();
    for stored in backups.view.cluster.backups.stored.all().iter().filter(|stored| !stored.spec.erase) {
        let time = newest.entry(stored.spec.subject.claim_uid.clone()).or_default();
        *time = stored.spec.contents.time.0.as_second().max(*time);
    }
    let claims = backups.view.cluster.claims.all().into_iter();
    claims
        .filter_map(|claim| Some((vec![claim.volume_name.clone()?], *newest.get(&claim.revision.uid)? as f64)))
        .collect()
}

fn failures(backups: &Backups) -> Samples {
    let cluster = &backups.view.cluster;
    let requests = cluster.backups.requests.all();
    let stored = cluster.backups.stored.all();
    let failed =
        failed_last(requests.iter().map(|one| &***one), stored.iter().map(|one| &***one), cluster.id().as_deref());
    let volume_of = |request: &VolumeBackup| cluster.claims.get(&request.claim_key()?)?.volume_name.clone();
    let volumes = BTreeSet::from_iter(failed.into_iter().filter_map(volume_of));
    volumes.into_iter().map(|volume| (vec![volume], 1.0)).collect()
}

fn jobs(backups: &Backups) -> Samples {
    let jobs = backups.view.cluster.backups.jobs.all();
    jobs.iter().map(|job| (vec![job.spec.task.name().into(), format!("{:?}", job.phase())], 1.0)).collect()
}

fn states(backups: &Backups) -> Samples {
    let state = |repository: &api::BackupRepository| {
        if repository.status.as_ref().is_some_and(|status| status.damage.is_some()) {
            "Damaged"
        } else if repository.fault().is_some() {
            "NotReady"
        } else if repository.failed_maintenance().is_some() {
            "MaintenanceFailed"
        } else if condition::is_ready(repository.conditions()) {
            "Ready"
        } else {
            "Opening"
        }
    };
    let repositories = backups.view.cluster.backups.repositories.all();
    repositories.iter().map(|repository| (vec![repository.name_any(), state(repository).into()], 1.0)).collect()
}

fn sizes(backups: &Backups) -> Samples {
    let repositories = backups.view.cluster.backups.repositories.all().into_iter();
    repositories.filter_map(|found| Some((vec![found.name_any()], found.status.as_ref()?.backups.into()))).collect()
}
