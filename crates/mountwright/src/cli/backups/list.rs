//! `backups`: what the repositories hold.

use anyhow::Result;
use api::{Bytes, StoredBackup, backup_job::Task, selector::Labels, stored_backup::StoredBackupSpec};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{ResourceExt, api::ListParams};
use runtime::ApiError;
use serde::Serialize;

use super::{jobs::Session, selection::short_id};
use crate::cli::{
    cluster::if_allowed,
    output::{Format, plain, size, table},
};

#[derive(Serialize)]
struct List {
    backups: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    id: String,
    repository: String,
    claim: String,
    taken_at: Timestamp,
    size_bytes: u64,
    used_bytes: u64,
    filesystem: &'static str,
    storage_class_name: String,
    access_modes: Vec<String>,
    labels: Labels,
    cluster: String,
    of_this_cluster: bool,
    schedule: Option<String>,
    /// restic's id of the data.
    snapshot: String,
}

/// Returns whether every repository could be asked. `only` is a namespace and a claim's name.
pub(super) async fn run(
    session: &Session<'_>,
    named: Option<&str>,
    only: (Option<&str>, Option<&str>),
    is_cached: bool,
    format: &Format,
) -> Result<bool> {
    let mut repositories = session.repositories().await?;
    if named.is_some() || repositories.is_empty() {
        repositories = vec![session.repository(named).await?];
    }
    let mut is_fresh = true;
    for repository in repositories.iter().filter(|_| !is_cached) {
        match session.run(repository, Task::List).await {
            Ok(()) => {}
            Err(error) if error.downcast_ref().is_some_and(ApiError::is_forbidden) => {
                eprintln!(
                    "Note: you may not create a BackupJob, so this is what {repository} held at its last listing."
                );
            }
            Err(error) => {
                eprintln!("error: {error:#}\nNote: {repository} may hold other backups than this cluster knows of.");
                is_fresh = false;
            }
        }
    }
    let own =
        if_allowed(session.client.all::<Namespace>().get("kube-system").await)?.flatten().and_then(|found| found.uid());
    let is_wanted = |spec: &StoredBackupSpec| {
        let is_selected = only.0.is_none_or(|namespace| spec.subject.namespace == namespace)
            && only.1.is_none_or(|claim| spec.subject.claim_name == claim);
        is_selected && !spec.erase && repositories.contains(&spec.repository)
    };
    let stored = session.client.all::<StoredBackup>().list(ListParams::default()).await?;
    let wanted = stored.into_iter().map(|stored| stored.spec).filter(is_wanted);
    let mut list = List { backups: wanted.map(|spec| entry(spec, own.as_ref())).collect() };
    list.backups.sort_by_key(|entry| (entry.claim.clone(), entry.taken_at));
    // Someone who has lost a cluster must not read that there are none.
    format.print(&list, || if is_fresh || !list.backups.is_empty() { list.render() } else { String::new() })?;
    Ok(is_fresh)
}

fn entry(
    StoredBackupSpec { repository, subject, contents, snapshot, .. }: StoredBackupSpec,
    own: Option<&String>,
) -> Entry {
    Entry {
        claim: subject.claim_key(),
        of_this_cluster: own == Some(&subject.cluster),
        id: subject.id,
        repository,
        taken_at: contents.time.0,
        size_bytes: contents.size.0,
        used_bytes: contents.used.0,
        filesystem: contents.filesystem.name(),
        storage_class_name: subject.storage_class_name,
        access_modes: subject.access_modes,
        labels: subject.labels,
        cluster: subject.cluster,
        schedule: subject.schedule,
        snapshot,
    }
}

impl List {
    fn render(&self) -> String {
        if self.backups.is_empty() {
            return "No backups.\n".into();
        }
        let row = |entry: &Entry| {
            let cells = [
                entry.id.clone(),
                entry.claim.clone(),
                format!("{:.0}", entry.taken_at),
                size(Bytes(entry.size_bytes)),
                if entry.filesystem == "none" { "raw".into() } else { size(Bytes(entry.used_bytes)) },
                entry.repository.clone(),
                format!("{}{}", short_id(&entry.cluster), if entry.of_this_cluster { " (this)" } else { "" }),
                entry.schedule.clone().unwrap_or_else(|| "-".into()),
            ];
            cells.map(|cell| plain(&cell))
        };
        table(
            ["ID", "CLAIM", "TAKEN", "SIZE", "USED", "REPOSITORY", "CLUSTER", "SCHEDULE"],
            self.backups.iter().map(row),
        )
    }
}
