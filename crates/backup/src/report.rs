//! What the working thread has to say, and its way into the job's status. Each write first reads the job, so an attempt
//! that the controller has given up can neither go on nor overwrite the verdict.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use api::{
    BackupJob, Bytes, NodeName, Problem,
    backup_job::{BackupJobStatus, Phase, Statistics, reason},
    condition::Verdict,
    local_snapshot::Progress,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use runtime::{ApiError, Client};

use crate::Stop;

/// Hours of work may be lost if the last word is. An API server restarts well within this.
const LAST_WORD_TRIES: u32 = 150;
const RETRY: Duration = Duration::from_secs(2);
const NAP: Duration = Duration::from_millis(100);
/// Each report is a write to etcd, and causes another.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// Of a message. A condition's reader wants no more, and restic can name thousands of files.
const LONGEST_CAUSE: usize = 1000;

#[derive(Clone, Default, PartialEq)]
struct News {
    word: Option<Problem>,
    progress: Option<Progress>,
}

#[derive(Default)]
pub(crate) struct Board {
    news: Mutex<News>,
    is_called_off: AtomicBool,
}

impl Board {
    pub(crate) fn say(&self, doing: impl Into<String>) {
        self.news.lock().word = Some(Problem::new(reason::WORKING, doing));
    }

    /// For something that holds the work up.
    pub(crate) fn complain(&self, problem: Problem) {
        self.news.lock().word = Some(problem);
    }

    pub(crate) fn progress(&self, done: u64, total: u64) {
        self.news.lock().progress = Some(Progress { done: Bytes(done), total: Bytes(total.max(done)) });
    }

    pub(crate) fn call_off(&self) {
        self.is_called_off.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_called_off(&self) -> bool {
        self.is_called_off.load(Ordering::Relaxed)
    }

    pub(crate) fn go_on(&self) -> Result<(), Stop> {
        if self.is_called_off() { Err(Stop::CalledOff) } else { Ok(()) }
    }

    pub(crate) fn sleep(&self, time: Duration) -> Result<(), Stop> {
        for _ in 0..time.as_millis().div_ceil(NAP.as_millis()) {
            self.go_on()?;
            std::thread::sleep(NAP);
        }
        self.go_on()
    }
}

pub(crate) struct Reporter {
    client: Client,
    job: String,
    attempt: u32,
    uid: Option<String>,
    board: Arc<Board>,
    written: News,
    written_at: Instant,
}

impl Reporter {
    pub(crate) fn new(client: Client, job: &str, attempt: u32, board: Arc<Board>) -> Self {
        Self {
            client,
            job: job.into(),
            attempt,
            uid: None,
            board,
            written: News::default(),
            written_at: Instant::now(),
        }
    }

    /// Ties the job to this node. Returns it and whether it was tied before, unless it is not this attempt's to do.
    pub(crate) async fn begin(&mut self, node: &NodeName) -> Result<Option<(BackupJob, bool)>, ApiError> {
        let mut earlier = None;
        let starting = Problem::new(reason::WORKING, "opening the repository");
        let job = self
            .write(starting.into(), |status| {
                earlier = status.node.clone();
                status.node.get_or_insert_with(|| node.clone());
            })
            .await?;
        self.uid = job.as_ref().and_then(|job| job.metadata.uid.clone());
        let is_here = earlier.as_ref().is_none_or(|earlier| earlier == node);
        Ok(job.filter(|_| is_here).map(|job| (job, earlier.is_some())))
    }

    pub(crate) async fn report(&mut self) {
        let news = self.board.news.lock().clone();
        let is_due =
            news.word != self.written.word || (news != self.written && self.written_at.elapsed() >= PROGRESS_INTERVAL);
        let Some(word) = news.word.clone().filter(|_| is_due) else { return };
        match self.write(for_others(word).into(), |status| status.progress = news.progress).await {
            Ok(Some(_)) => (self.written, self.written_at) = (news, Instant::now()),
            Ok(None) => self.board.call_off(),
            Err(error) => tracing::warn!(%error, "the job goes on"),
        }
    }

    pub(crate) async fn end(&self, outcome: Result<Option<Statistics>, Stop>) -> Result<(), ApiError> {
        let (phase, verdict, statistics) = match outcome {
            Ok(statistics) => (Phase::Succeeded, Verdict::ready(reason::DONE, "it is done"), statistics),
            Err(Stop::Failed(problem)) => (Phase::Failed, for_others(problem).into(), None),
            Err(Stop::Setback(problem)) => (Phase::Running, for_others(problem).into(), None),
            Err(Stop::CalledOff) => return Ok(()),
        };
        tracing::info!(reason = %verdict.reason, "{}", verdict.message);
        let progress = self.board.news.lock().progress;
        let edit = |status: &mut BackupJobStatus| {
            status.phase = phase;
            status.progress = progress;
            status.statistics = statistics;
            status.end_time = phase.has_ended().then(|| Time(Timestamp::now()));
        };
        for _ in 1..LAST_WORD_TRIES {
            match self.write(verdict.clone(), edit).await {
                Ok(_) => return Ok(()),
                Err(error) => tracing::warn!(%error, "trying again"),
            }
            tokio::time::sleep(RETRY).await;
        }
        self.write(verdict, edit).await.map(drop)
    }

    /// `None` if the job is not this attempt's any more.
    async fn write(
        &self,
        verdict: Verdict,
        mut edit: impl FnMut(&mut BackupJobStatus),
    ) -> Result<Option<BackupJob>, ApiError> {
        let jobs = self.client.all::<BackupJob>();
        loop {
            let Some(job) = jobs.get(&self.job).await? else { return Ok(None) };
            let mut status = job.status.clone().unwrap_or_default();
            let is_another = self.uid.is_some() && self.uid != job.metadata.uid;
            if is_another || status.phase != Phase::Running || status.attempts != self.attempt {
                return Ok(None);
            }
            status.conditions = verdict.clone().into_conditions(job.metadata.generation, job.conditions());
            edit(&mut status);
            match jobs.set_status(&(&job.metadata).into(), status).await {
                Err(error) if error.is_stale() => {}
                written => return written.map(Some),
            }
        }
    }
}

fn for_others(problem: Problem) -> Problem {
    let mut cause = keeper::credentials::hide(&problem.cause);
    cause.truncate(cause.floor_char_boundary(LONGEST_CAUSE));
    Problem { cause, ..problem }
}
