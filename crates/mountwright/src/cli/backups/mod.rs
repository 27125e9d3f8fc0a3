//! `backup`, `backups` and `restore`. None of them needs the repository's password: each asks the cluster for a
//! BackupJob, or reads what one has found.

mod erase;
mod follow;
mod jobs;
mod list;
mod restore;
mod selection;
mod take;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Result, ensure};
use api::backup_job::Task;
use clap::{ArgGroup, Args, Subcommand, builder::NonEmptyStringValueParser};
use jiff::Timestamp;
use runtime::Client;

use self::selection::Selection;
pub use self::take::Take;
use super::{Change, access, claim_names::claim_name, cluster::Cluster, output::Format, plan::Plan};

#[derive(Args)]
struct Repository {
    /// The BackupRepository [default: the only one; for a list, all]
    #[arg(long, global = true, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    repository: Option<String>,
    /// Stop waiting after this long, while what has begun goes on; 0 means no limit [default: no limit]
    #[arg(long, global = true, value_name = "DURATION", value_parser = access::timeout)]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub struct Backups {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    repository: Repository,
    /// Only the backups of claims of this name
    #[arg(long, value_name = "NAME", value_parser = claim_name)]
    claim: Option<String>,
    /// Show what the repository held when it was last listed, and do not ask the store
    #[arg(long)]
    cached: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Action {
    /// Remove backups from their repository for good
    #[command(group = ArgGroup::new("which").required(true))]
    Erase {
        /// The ids of the backups
        #[arg(group = "which", value_name = "ID")]
        ids: Vec<String>,
        /// All backups that this other cluster has made
        #[arg(long, group = "which", value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        from_cluster: Option<String>,
        #[command(flatten)]
        change: Change,
    },
    /// Check a repository now, and read all of its data back
    Check,
    /// Give the space of removed backups back now
    Prune,
}

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true))]
pub struct Restore {
    /// The claims to make again, each as NAME or pvc/NAME
    #[arg(group = "which", value_name = "CLAIM", value_parser = claim_name)]
    claims: Vec<String>,
    /// Every claim that has a backup, in all namespaces or in the one of --namespace
    #[arg(long, group = "which")]
    all: bool,
    /// This very backup
    #[arg(long, group = "which", value_name = "ID", conflicts_with = "at", value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Take each claim's last backup up to this time, such as 2027-01-31T18:00:00Z, or a date for the end of that day
    /// in UTC [default: its last]
    #[arg(long, value_name = "TIME", value_parser = selection::time)]
    at: Option<Timestamp>,
    /// Only backups that this cluster has made, by its id in `backups`; needed if several have
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    from_cluster: Option<String>,
    /// Give the one claim this name, as to restore it beside the present one [default: its old name]
    #[arg(long, conflicts_with = "all", value_name = "NAME", value_parser = claim_name)]
    name: Option<String>,
    /// Give the one claim this size, such as 20Gi [default: its old size]
    #[arg(long, conflicts_with = "all", value_name = "SIZE")]
    size: Option<api::Bytes>,
    /// The storage class of the new claims [default: the old one of each]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    class: Option<String>,
    /// The node that gets them [default: one with room, so that claims which shared a node share one again]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// Only create the claims, and let each be filled where its first pod is scheduled
    #[arg(long, conflicts_with = "node")]
    wait_for_pods: bool,
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    change: Change,
}

impl Backups {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        let session = jobs::Session::new(client, self.repository.timeout);
        let named = self.repository.repository.as_deref();
        let task = match self.action {
            None => {
                return list::run(&session, named, (namespace, self.claim.as_deref()), self.cached, &self.format).await;
            }
            Some(Action::Erase { ids, from_cluster, change }) => {
                let repository = session.repository(named).await?;
                session.run(&repository, Task::List).await?;
                let make = async || {
                    let cluster = Cluster::read(client).await?.with_stored_backups(client).await?;
                    erase::plan(&cluster, &repository, namespace, &ids, from_cluster.as_deref())
                };
                return erase::carry_out(&session, &repository, Plan::agree_on(&change, make).await?).await;
            }
            Some(Action::Check) => Task::Check,
            Some(Action::Prune) => Task::Prune,
        };
        let repository = session.repository(named).await?;
        session.run(&repository, task).await?;
        eprintln!("Repository {repository} {}.", if task == Task::Check { "was read back whole" } else { "is pruned" });
        Ok(true)
    }
}

impl Restore {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        ensure!(self.name.is_none() || self.claims.len() <= 1, "--name is for one claim");
        ensure!(self.size.is_none() || self.claims.len() <= 1, "--size is for one claim");
        let session = jobs::Session::new(client, self.repository.timeout);
        let repository = session.repository(self.repository.repository.as_deref()).await?;
        session.run(&repository, Task::List).await?;
        let namespace = if self.claims.is_empty() { namespace } else { namespace.or(Some(client.default_namespace())) };
        let wish = restore::Wish {
            selection: Selection {
                repository,
                namespace: namespace.map(Into::into),
                claims: self.claims,
                id: self.id,
                at: self.at,
                cluster: self.from_cluster,
            },
            name: self.name,
            size: self.size,
            class: self.class,
            node: self.node,
            waits_for_pods: self.wait_for_pods,
        };
        let make = async || restore::plan(&follow::read_when_measured(client).await?, &wish);
        let plan = Plan::agree_on(&self.change, make).await?;
        let is_complete = plan.refused.is_empty();
        let restorations = plan.steps.into_iter().flat_map(|step| step.actions).collect();
        Ok(follow::all(&session, restorations).await? && is_complete)
    }
}
