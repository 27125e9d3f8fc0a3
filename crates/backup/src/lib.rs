//! The first process of a BackupJob's helper pod. It runs the program restic, and reports in the job's status.
//! A pod is one attempt: whatever ends it without a last word, the controller starts another.
//!
//! One thread does the job: `take` a backup, `restore` one, or the repository's `upkeep`. The main thread only
//! `report`s, so an API server that is away holds up no data.

mod agent;
mod catalog;
mod complaints;
mod emptiness;
mod output;
mod record;
mod report;
mod restic;
mod restore;
mod settings;
mod sole_run;
mod take;
mod upkeep;

use std::{pin::pin, sync::Arc, time::Duration};

use api::{
    BackupJob, BackupRepository, NodeName, Problem,
    backup_job::{Statistics, Task, reason},
};
use runtime::{ApiError, Client};
use tokio::runtime::Handle;

use crate::{
    report::{Board, Reporter},
    restic::Restic,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Why an attempt has ended without success.
#[derive(Clone, Debug, PartialEq)]
enum Stop {
    /// The job has failed.
    Failed(Problem),
    /// Another attempt may succeed.
    Setback(Problem),
    /// The pod is being deleted, or the job is no longer this pod's.
    CalledOff,
}

impl From<host::Error> for Stop {
    fn from(error: host::Error) -> Self {
        Self::Setback(Problem::new(reason::HELPER_FAILED, error.to_string()))
    }
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Setback(Problem::new(reason::HELPER_FAILED, error.to_string()))
    }
}

/// What each task works with.
struct Work {
    job: BackupJob,
    repository: BackupRepository,
    restic: Restic,
    board: Arc<Board>,
    client: Client,
    runtime: Handle,
    /// An earlier attempt has run restic.
    is_resumed: bool,
}

/// Makes the attempt of this number at the job, until `stop` completes.
pub async fn run(
    client: Client,
    job: &str,
    attempt: u32,
    node: NodeName,
    stop: impl Future<Output = ()>,
) -> Result<(), ApiError> {
    let board = Arc::new(Board::default());
    let mut reporter = Reporter::new(client.clone(), job, attempt, board.clone());
    let Some((job, is_resumed)) = reporter.begin(&node).await? else { return Ok(()) };
    let Some(repository) = client.all::<BackupRepository>().get(&job.spec.repository).await? else { return Ok(()) };

    let is_restore = job.spec.task == Task::Restore;
    let (runtime, shared) = (Handle::current(), board.clone());
    let mut working = tokio::task::spawn_blocking(move || {
        let _sole_run = sole_run::begin(&job)?;
        let restic = Restic::new(&repository.spec, job.spec.task, shared.clone())?;
        Work { job, repository, restic, board: shared, client, runtime, is_resumed }.run()
    });
    let mut stop = pin!(stop);
    let mut reports = tokio::time::interval(REPORT_INTERVAL);
    let outcome = loop {
        let report = async {
            reports.tick().await;
            reporter.report().await;
        };
        tokio::select! {
            outcome = &mut working => break outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())),
            () = &mut stop, if !board.is_called_off() => board.call_off(),
            () = report => {}
        }
    };
    reporter.end(outcome.map_err(|stop| if is_restore { restore::try_again_if_it_helps(stop) } else { stop })).await
}

impl Work {
    fn run(&self) -> Result<Option<Statistics>, Stop> {
        let spec = &self.job.spec;
        if self.repository.spec.read_only && !matches!(spec.task, Task::List | Task::Restore | Task::Check) {
            let problem = Problem::new(reason::INVALID_SETTINGS, "the repository is readOnly");
            return Err(Stop::Failed(problem.with_cure("use another, or unset that")));
        }
        if self.is_resumed && spec.task != Task::List {
            self.restic.clear_dead_locks()?;
        }
        match (&spec.backup, &spec.restore, spec.task) {
            (Some(order), ..) => return self.take(order),
            (_, Some(order), _) => self.restore(order)?,
            (.., Task::Forget) => self.forget()?,
            (.., Task::Prune) => self.prune()?,
            (.., Task::Check) => self.check()?,
            _ => self.list()?,
        }
        Ok(None)
    }

    /// Waits for a call to the API server or to the store.
    fn call<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }
}
