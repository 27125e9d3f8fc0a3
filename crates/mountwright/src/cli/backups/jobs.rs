//! Asking for a BackupJob, and waiting for it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use api::{
    BackupJob, BackupRepository,
    backup_job::{BackupJobSpec, Phase, Task},
};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Client};

use crate::cli::{output::plain, progress::Board};

const POLL: Duration = Duration::from_millis(200);
/// A listing that ends within this is not worth a word.
const QUIET: Duration = Duration::from_secs(10);
/// The controller writes a job's status at once, and another takes its place within this.
const UNANSWERED: Duration = Duration::from_secs(60);

/// One command's connection, and its limit on waiting.
pub(super) struct Session<'a> {
    pub(super) client: &'a Client,
    pub(super) board: Board,
    began: Instant,
    limit: Option<Duration>,
}

impl<'a> Session<'a> {
    pub(super) fn new(client: &'a Client, limit: Option<Duration>) -> Self {
        Self { client, board: Board::default(), began: Instant::now(), limit: limit.filter(|limit| !limit.is_zero()) }
    }

    /// Waits a moment, unless the time is up.
    pub(super) async fn pause(&self) -> Result<()> {
        if self.limit.is_some_and(|limit| self.began.elapsed() >= limit) {
            bail!("the time is up; what has begun goes on");
        }
        tokio::time::sleep(POLL).await;
        Ok(())
    }

    pub(super) async fn repositories(&self) -> Result<Vec<String>, ApiError> {
        let all = self.client.all::<BackupRepository>().list(ListParams::default()).await?;
        Ok(all.iter().map(ResourceExt::name_any).collect())
    }

    /// The one that is named, or else the only one.
    pub(super) async fn repository(&self, named: Option<&str>) -> Result<String> {
        match (named, &self.repositories().await?[..]) {
            (_, []) => bail!("there is no BackupRepository; create one, as docs/backups.md says"),
            (Some(name), all) if all.iter().any(|found| found == name) => Ok(name.into()),
            (Some(name), all) => bail!("there is no BackupRepository {name}; there is {}", all.join(", ")),
            (None, [only]) => Ok(only.clone()),
            (None, all) => bail!("name a repository with --repository: {}", all.join(", ")),
        }
    }

    /// Has the task done, and fails if that does.
    pub(super) async fn run(&self, repository: &str, task: Task) -> Result<()> {
        let jobs = self.client.all::<BackupJob>();
        let mut job = BackupJob::new("", BackupJobSpec::plain(repository, task));
        job.metadata = kube::api::ObjectMeta { generate_name: Some(format!("{}-", task.name())), ..Default::default() };
        let name = jobs.create(&job).await?.name_any();
        let created = Instant::now();
        let mut line = None;
        let ended = loop {
            self.pause().await?;
            let job = jobs.get(&name).await?.with_context(|| format!("BackupJob {name} has been deleted"))?;
            if job.phase().has_ended() {
                break job;
            }
            if job.status.is_none() && created.elapsed() > UNANSWERED {
                jobs.delete_regardless(&(&job.metadata).into()).await?;
                bail!("the controller does not answer; `mountwright doctor` may say why");
            }
            if task != Task::List || created.elapsed() > QUIET {
                let line = line.get_or_insert_with(|| self.board.add(repository.into()));
                line.show(plain(&job.latest_word().to_string()), None);
            }
        };
        line.into_iter().for_each(|line| line.clear());
        match ended.phase() {
            Phase::Succeeded => Ok(()),
            _ => Err(anyhow!("repository {repository}: {}", plain(&ended.latest_word().to_string()))),
        }
    }
}
