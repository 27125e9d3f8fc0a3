//! `backups erase`: it marks the backups, and has them removed at once.

use anyhow::{Context, Result, ensure};
use api::{StoredBackup, backup_job::Task};
use serde_json::json;

use super::{
    jobs::Session,
    selection::{Selection, ensure_one_cluster},
};
use crate::cli::{
    cluster::{Cluster, named},
    output::count,
    plan::{Deed, Plan},
};

/// By the name of its StoredBackup.
pub(super) struct Erasure(String);

impl Deed for Erasure {
    fn is_harmless(&self) -> bool {
        false
    }
}

pub(super) fn plan(
    cluster: &Cluster,
    repository: &str,
    namespace: Option<&str>,
    ids: &[String],
    of_cluster: Option<&str>,
) -> Result<Plan<Erasure>> {
    let is_read_only = named(&cluster.repositories, repository).is_some_and(|found| found.spec.read_only);
    ensure!(!is_read_only, "repository {repository} is readOnly");
    let selection = Selection {
        repository: repository.into(),
        namespace: namespace.map(Into::into),
        cluster: of_cluster.map(Into::into),
        ..Default::default()
    };
    let mut doomed = Vec::from_iter(selection.candidates(cluster).into_values().flatten());
    doomed.retain(|backup| ids.is_empty() || ids.contains(&backup.subject.id));
    if let Some(wanted) = of_cluster {
        ensure!(!doomed.is_empty(), "repository {repository} has no backup of cluster {wanted}");
        ensure_one_cluster(doomed.iter().copied())?;
        let own =
            cluster.id().context("--from-cluster needs the right to list namespaces, to know this cluster's id")?;
        ensure!(*own != doomed[0].subject.cluster, "that is this cluster; name its backups by their ids");
    }

    let mut plan = Plan::default();
    let unknown = ids.iter().filter(|id| doomed.iter().all(|backup| backup.subject.id != **id));
    plan.refused.extend(unknown.map(|id| format!("repository {repository} has no backup {id}")));
    for backup in doomed {
        let subject = &backup.subject;
        let summary =
            format!("erase backup {} of claim {}, of {:.0}", subject.id, subject.claim_key(), backup.contents.time.0);
        plan.add(summary, [Erasure(api::stored_backup::name_of(repository, &subject.id))]);
    }
    Ok(plan)
}

pub(super) async fn carry_out(session: &Session<'_>, repository: &str, plan: Plan<Erasure>) -> Result<bool> {
    for Erasure(name) in plan.steps.iter().flat_map(|step| &step.actions) {
        session.client.all::<StoredBackup>().patch_regardless(name, json!({"spec": {"erase": true}})).await?;
    }
    if !plan.steps.is_empty() {
        session.run(repository, Task::Forget).await?;
        eprintln!("Erased {}. The next prune gives the space back.", count(plan.steps.len(), "backup"));
    }
    Ok(plan.refused.is_empty())
}
