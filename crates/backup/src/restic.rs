//! One run of the program restic, within the repository's limits of time and patience.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::process::ExitStatusExt,
    sync::Arc,
    time::{Duration, Instant},
};

use api::{
    Explain, Problem,
    backup_job::{Task, reason},
    backup_repository::BackupRepositorySpec,
    helper::MEMORY_LIMIT,
};
use host::{
    Context,
    followed::{Followed, Heard},
};

use crate::{
    Stop,
    complaints::{Complaint, Complaints},
    output::{Lines, Message, Status, Summary},
    record::Listing,
    report::Board,
    settings,
};

const TICK: Duration = Duration::from_secs(1);
/// For restic to remove its lock once it is interrupted.
const GRACE: Duration = Duration::from_secs(10);
/// Someone is waiting to hear whether the repository works.
const PATIENCE_OF_A_LISTING: Duration = Duration::from_secs(2);
/// A restore that is given up starts from nothing. restic itself gives up after 15 minutes.
const PATIENCE_OF_A_RESTORE: Duration = Duration::from_secs(600);
/// Each try derives the repository's key, which takes half a second of processor time.
const LOCK_RETRIES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

/// Why a run has not succeeded.
#[derive(Debug)]
pub(crate) enum Fault {
    /// The store's or the repository's, as its reason says.
    Store(Problem),
    /// restic's words on the first file that it could not read or write, or on the first damage that it has found.
    Item(String),
    Stop(Stop),
}

impl Fault {
    pub(crate) fn has_reason(&self, reason: &str) -> bool {
        matches!(self, Self::Store(problem) if problem.reason == reason)
    }
}

impl From<Stop> for Fault {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

impl From<host::Error> for Fault {
    fn from(error: host::Error) -> Self {
        Self::Stop(error.into())
    }
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Store(problem) => Self::Failed(problem),
            Fault::Item(words) => Self::Failed(Problem::new(reason::INCOMPLETE, words)),
            Fault::Stop(stop) => stop,
        }
    }
}

/// What to run.
#[derive(Default)]
pub(crate) struct Run<'a> {
    pub(crate) args: Vec<String>,
    pub(crate) input: Option<File>,
    /// For the job's status.
    pub(crate) doing: &'a str,
}

impl<'a> Run<'a> {
    pub(crate) fn new(doing: &'a str, args: &[&str]) -> Self {
        Self { args: args.iter().map(ToString::to_string).collect(), input: None, doing }
    }

    pub(crate) fn with_tags(mut self, tags: &[String]) -> Self {
        self.args.push(format!("--tag={}", tags.join(",")));
        self
    }
}

pub(crate) struct Restic {
    args: Vec<String>,
    variables: BTreeMap<&'static str, String>,
    is_read_only: bool,
    /// For the store's errors, and for another run's lock.
    patience: Duration,
    lock_patience: Duration,
    began: Instant,
    timeout: Option<Duration>,
    board: Arc<Board>,
}

impl Restic {
    pub(crate) fn new(spec: &BackupRepositorySpec, task: Task, board: Arc<Board>) -> Result<Self, Stop> {
        let memory = std::env::var(MEMORY_LIMIT).ok().and_then(|bytes| bytes.parse().ok());
        let variables = settings::variables(spec, &settings::read_secret(), memory).map_err(Stop::Failed)?;
        fs::write(settings::KEYS_FILE, settings::KEYS_FILE_TEXT).context(|| "write restic's settings")?;
        if let Some(bundle) = &spec.ca_bundle {
            let invalid = |error: runtime::https::SetupError| Stop::Failed(error.problem(reason::INVALID_SETTINGS));
            runtime::https::client(Some(bundle), None).map_err(invalid)?;
            fs::write(settings::CA_FILE, bundle.trim_start_matches('\u{feff}')).context(|| "write the caBundle")?;
        }
        let patience = match task {
            Task::List => spec.retry_for().min(PATIENCE_OF_A_LISTING),
            Task::Restore => PATIENCE_OF_A_RESTORE,
            _ => spec.retry_for(),
        };
        Ok(Self {
            args: settings::arguments(spec),
            variables,
            is_read_only: spec.read_only,
            patience,
            // While maintenance waits for another cluster, this one's backups wait for it.
            lock_patience: if task.is_exclusive() { spec.retry_for() } else { Duration::MAX },
            began: Instant::now(),
            timeout: (task != Task::Restore).then(|| spec.timeout()),
            board,
        })
    }

    /// Fails once the job is called off, or out of time.
    pub(crate) fn go_on(&self) -> Result<(), Stop> {
        self.board.go_on()?;
        match self.timeout.filter(|timeout| self.began.elapsed() > *timeout) {
            None => Ok(()),
            Some(timeout) => {
                let problem = Problem::new(reason::TOO_SLOW, format!("it has not ended within {timeout:?}"));
                Err(Stop::Failed(problem.with_cure("check the store's speed, or raise the repository's timeout")))
            }
        }
    }

    /// Calls `take` with all that restic prints, and with nothing at least every second. That returns whether the work
    /// has got further. The run ends at the first error about a file. Returns why a snapshot was left out.
    pub(crate) fn run(
        &self,
        run: Run<'_>,
        mut take: impl FnMut(&[u8]) -> Result<bool, Fault>,
    ) -> Result<Option<Problem>, Fault> {
        self.board.say(run.doing);
        let args = [&run.args[..], &self.args].concat();
        let mut restic = Followed::start("/usr/bin/restic", &args, &self.variables, run.input)?;
        let mut lines = Lines::default();
        let mut complaints = Complaints::default();
        let mut gap = None;
        let mut follow = || loop {
            self.go_on()?;
            let output = match restic.listen(TICK).context(|| "read what restic prints")? {
                Heard::End(status) => return Ok(status),
                Heard::Output(bytes) => bytes,
                Heard::Nothing => &[][..],
                Heard::Errors(bytes) => {
                    for line in lines.take(bytes) {
                        gap = self.hear(&mut complaints, &line, run.doing)?.or(gap.take());
                    }
                    &[]
                }
            };
            if take(output)? {
                complaints.note_progress();
                self.board.say(run.doing);
            }
        };
        let status = match follow() {
            Ok(status) => status,
            Err(fault) => {
                restic.end(GRACE);
                return Err(fault);
            }
        };
        match status.code() {
            Some(0) => Ok(gap),
            Some(code) => Err(Fault::Store(complaints.explain(code))),
            None => {
                let cause = format!("restic was killed by signal {}", status.signal().unwrap_or_default());
                let cure = "if it has run out of memory, raise the chart's backups.resources.limits.memory";
                Err(Stop::Setback(Problem::new(reason::HELPER_FAILED, cause).with_cure(cure)).into())
            }
        }
    }

    fn hear(&self, complaints: &mut Complaints, line: &str, doing: &str) -> Result<Option<Problem>, Fault> {
        tracing::info!("restic: {}", keeper::credentials::hide(line));
        match complaints.take(line, Instant::now()) {
            Some(Complaint::Item(words)) => return Err(Fault::Item(words)),
            Some(Complaint::Store(problem, lasted)) if lasted >= self.patience => return Err(Fault::Store(problem)),
            Some(Complaint::Store(problem, _)) => self.board.complain(problem),
            Some(Complaint::Recovered) => self.board.say(doing),
            Some(Complaint::Gap(problem)) => return Ok(Some(problem)),
            None => {}
        }
        Ok(None)
    }

    /// For a command that says how far it has come. `look` is called at least every second, and may end it.
    pub(crate) fn follow(
        &self,
        run: Run<'_>,
        mut look: impl FnMut(Option<&Status>) -> Result<(), Fault>,
    ) -> Result<Summary, Fault> {
        let mut lines = Lines::default();
        let mut last = Status::default();
        let mut summary = None;
        self.run(run, |output| {
            let mut has_got_further = false;
            for line in lines.take(output) {
                match serde_json::from_str(&line) {
                    Ok(Message::Status(status)) if status != last => (last, has_got_further) = (status, true),
                    Ok(Message::Summary(found)) => summary = Some(found),
                    _ => {}
                }
            }
            look(has_got_further.then_some(&last))?;
            Ok(has_got_further)
        })?;
        summary.ok_or_else(|| Fault::Store(Problem::new(reason::STORE_FAILED, "restic has ended without a summary")))
    }

    pub(crate) fn run_quietly(&self, run: Run<'_>) -> Result<(), Fault> {
        self.run(run, |_| Ok(false)).map(drop)
    }

    /// The snapshots that have all of these tags. It needs no lock.
    pub(crate) fn snapshots(&self, doing: &str, tags: &[String]) -> Result<Listing, Fault> {
        let mut text = Vec::new();
        let gap = self.run(Run::new(doing, &["snapshots", "--no-lock"]).with_tags(tags), |output| {
            text.extend(output);
            Ok(false)
        })?;
        let unreadable = |error| Problem::new(reason::STORE_FAILED, format!("restic's list cannot be read: {error}"));
        Ok(Listing { snapshots: serde_json::from_slice(&text).map_err(|error| Fault::Store(unreadable(error)))?, gap })
    }

    /// Removes the locks of this job's earlier attempts, and those that nobody has renewed for half an hour.
    pub(crate) fn clear_dead_locks(&self) -> Result<(), Fault> {
        // Twice, because the first may have the very process id of the lock.
        for _ in (0..2).filter(|_| !self.is_read_only) {
            self.run_quietly(Run::new("clearing dead locks", &["unlock"]))?;
        }
        Ok(())
    }

    /// Repeats `attempt` for as long as another run's lock is in its way.
    pub(crate) fn once_unlocked<T>(&self, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
        let began = Instant::now();
        let [mut delay, longest] = LOCK_RETRIES;
        loop {
            let problem = match attempt() {
                Err(Fault::Store(problem)) if problem.reason == reason::LOCKED => problem,
                outcome => return outcome,
            };
            self.run_quietly(Run::new(&problem.cause, &["unlock"]))?;
            self.board.complain(problem.clone());
            // It is tried once more after the first `unlock`, however short the patience.
            if delay > LOCK_RETRIES[0] && (began.elapsed() > self.lock_patience || self.go_on().is_err()) {
                self.board.go_on()?;
                return Err(Fault::Store(problem));
            }
            self.board.sleep(delay)?;
            delay = longest.min(delay * 2);
        }
    }

    /// Waits until no run has the repository to itself.
    pub(crate) fn await_shared_lock(&self) -> Result<(), Fault> {
        self.once_unlocked(|| self.run_quietly(Run::new("opening the repository", &["cat", "config"])))
    }
}
