//! The repositories in `status`, and each claim's last good backup.

use std::collections::HashMap;

use api::backup_repository::MAINTENANCE_FAILED;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::{READY, ago, or_dash, state, state_of};
use crate::cli::{cluster::Cluster, output::plain};

pub const HEADER: [&str; 6] = ["REPOSITORY", "LOCATION", "BACKUPS", "CHECKED", "WORKING ON", "STATE"];

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastBackup {
    id: String,
    repository: String,
    pub taken_at: Timestamp,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Repository {
    name: String,
    location: String,
    backups: u32,
    /// The last check, if it has passed.
    checked_at: Option<Timestamp>,
    /// The task of each job that has not ended.
    jobs: Vec<&'static str>,
    state: String,
}

/// By the claim's UID.
pub fn last_by_claim(cluster: &Cluster) -> HashMap<&String, LastBackup> {
    let mut good = Vec::from_iter(cluster.stored_backups.iter().map(|stored| &stored.spec).filter(|spec| !spec.erase));
    good.sort_by_key(|spec| spec.contents.time.0);
    let mut last = HashMap::new();
    for spec in good {
        let (id, repository) = (spec.subject.id.clone(), spec.repository.clone());
        last.insert(&spec.subject.claim_uid, LastBackup { id, repository, taken_at: spec.contents.time.0 });
    }
    last
}

pub fn repositories(cluster: &Cluster) -> Vec<Repository> {
    let describe = |repository: &api::BackupRepository| {
        let name = repository.name_any();
        let status = repository.status.clone().unwrap_or_default();
        let jobs = cluster.backup_jobs.iter().filter(|job| job.spec.repository == name && !job.phase().has_ended());
        Repository {
            location: repository.spec.place(),
            backups: status.backups,
            checked_at: status.last_check.filter(|last| last.failure.is_none()).map(|last| last.end_time.0),
            jobs: jobs.map(|job| job.spec.task.name()).collect(),
            state: match state_of(&status.conditions) {
                state if state == READY && repository.failed_maintenance().is_some() => MAINTENANCE_FAILED.into(),
                state => state,
            },
            name,
        }
    };
    cluster.repositories.iter().map(describe).collect()
}

impl Repository {
    pub fn row(&self, now: Timestamp) -> [String; 6] {
        let mut jobs = self.jobs.clone();
        jobs.sort();
        let tally =
            |same: &[&str]| if same.len() == 1 { same[0].into() } else { format!("{} {}s", same.len(), same[0]) };
        let jobs = Vec::from_iter(jobs.chunk_by(PartialEq::eq).map(tally)).join(", ");
        [
            self.name.clone(),
            plain(&self.location),
            self.backups.to_string(),
            or_dash(self.checked_at.map(|at| ago(at, now))),
            or_dash(Some(jobs).filter(|jobs| !jobs.is_empty())),
            state(&self.state),
        ]
    }
}
