//! Every decision of a FUSE client's keeper. [`State::step`] takes what was observed and the time, and returns
//! what to do. It does no I/O and reads no clock, so each rule is a test in `tests/`.
//!
//! The caller performs the actions in order. Some have a result, which it passes to `step` before any other input
//! and before it sends the report. So the agent never sees the middle of a decision.

mod behind_front;
mod ending;
mod io;
mod orders;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use api::{
    fuse_client::Writes,
    remote_filesystem::{DEFAULT_PAUSE_TIMEOUT, DEFAULT_REMEMBERED_WRITES, DEFAULT_UPLOAD_TIMEOUT},
};

pub(super) use self::io::{Action, AfterPause, Input, Search};
use crate::{
    LAST_BACKOFF, PROBE_INTERVAL,
    process::Exit,
    protocol::{Report, Role, Uploads},
};

const MOUNT_DEADLINE: Duration = Duration::from_secs(60);
/// Callers wait this long for a repair, and then get their error. Kubelet is such a caller.
const LONGEST_PARKING: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// A client that dies sooner than this after it began to serve counts as one that failed to start.
const SHORTEST_HEALTHY_LIFE: Duration = Duration::from_secs(1);
/// A mount, a takeover or a probe that takes longer than this is reported as a problem.
const SLOW: Duration = Duration::from_secs(5);
/// How often an unanswered probe is held against the hang timeout.
const HANG_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long files stay set aside before their next attempt. The delay doubles while they keep failing.
const FIRST_RETRY: Duration = Duration::from_secs(5);

/// Why a client did not come to serve. Its `Display` follows the words "the client".
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("did not start: {0}")]
    Start(host::Error),
    #[error("{0}")]
    Exit(Exit),
    #[error("exited without mounting")]
    ExitWithoutMount,
    #[error("did not mount $(MOUNT_POINT) in {MOUNT_DEADLINE:?}")]
    MountTimeout,
    #[error("mounted, but does not work: {0}")]
    MountUnusable(host::Error),
    #[error("died just after mounting")]
    EarlyDeath,
    #[error("cannot take over the files that are not uploaded yet: {0}")]
    TakeOver(host::Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// No client runs, and none will until the agent asks for one.
    Waiting,
    BackingOff,
    Starting,
    /// The client has mounted, and waits for its turn to write.
    Mounted,
    /// What earlier clients left unsent is being taken over.
    TakingOver,
    /// The client works, and no probe is out.
    Running,
    Probing {
        since: Instant,
    },
    /// The client's processes are stopped, while the agent makes sure that no file is open.
    Paused,
    /// For a successor, the front holds all calls and has the client store its files.
    Holding {
        must_upload: bool,
    },
    /// The client uploads those files.
    Uploading {
        since: Instant,
        must_upload: bool,
    },
    /// It is ready to make way.
    Flushed,
    Stopping,
    Done,
}

struct Client {
    process: u32,
    started: Instant,
}

/// A dead generation whose callers wait.
struct Parked {
    generation: u64,
    until: Instant,
}

pub(super) struct State {
    report: Report,
    phase: Phase,
    /// When the phase is looked at again, unless an input ends it sooner.
    due: Instant,
    /// The time and the actions of the step that is under way.
    now: Instant,
    actions: Vec<Action>,

    client: Option<Client>,
    /// A connection is held, and the kernel can make its callers wait.
    can_park: bool,
    parked: Vec<Parked>,
    /// No client on the node runs on the cache directory itself, as those of release 0.1 did.
    is_alone: bool,

    backoff: Duration,
    /// The process of the last client that served.
    last_process: Option<u32>,
    /// Whether something killed that process. If not, it crashed or exited.
    was_killed: bool,
    /// When the client last began to serve or stopped serving.
    serving_changed: Instant,

    retry_delay: Duration,
    /// When the files that have been set aside get their next attempt.
    retry_at: Instant,
    /// When the measurement in `report.uploads` began.
    uploads_measured: Instant,
    relieved_at: Option<Instant>,
    /// Since when no pod has needed the client.
    dismissed_at: Option<Instant>,

    hang_timeout: Option<Duration>,
    flush_period: Duration,
    upload_timeout: Duration,
    pause_timeout: Duration,
    most_remembered: u64,
}

impl State {
    /// `identity` names the keeper and its client.
    pub(super) fn new(identity: Report, writes: Writes, shares_cache: bool, now: Instant) -> Self {
        Self {
            // A client that shares its cache must not even start beside another. So it has nothing to prepare.
            report: Report { role: Role::Standby, writes, shares_cache, prepared: shares_cache, ..identity },
            phase: if shares_cache { Phase::Waiting } else { Phase::BackingOff },
            due: now,
            now,
            actions: Vec::new(),
            client: None,
            can_park: false,
            parked: Vec::new(),
            is_alone: false,
            backoff: Duration::ZERO,
            last_process: None,
            was_killed: true,
            serving_changed: now,
            retry_delay: FIRST_RETRY,
            retry_at: now,
            uploads_measured: now,
            relieved_at: None,
            dismissed_at: None,
            hang_timeout: None,
            flush_period: Duration::ZERO,
            upload_timeout: Duration::from_secs(DEFAULT_UPLOAD_TIMEOUT.into()),
            pause_timeout: Duration::from_secs(DEFAULT_PAUSE_TIMEOUT.into()),
            most_remembered: DEFAULT_REMEMBERED_WRITES.0,
        }
    }

    pub(super) fn report(&self) -> &Report {
        &self.report
    }

    pub(super) fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// When the next [`Input::Tick`] is needed at the latest.
    pub(super) fn next_tick(&self) -> Instant {
        let parking_ends = self.parked.iter().map(|parked| parked.until);
        let flush_ends = self.dismissed_at.map(|since| since + self.flush_period).filter(|end| *end > self.now);
        parking_ends.chain(flush_ends).fold(self.due, Instant::min)
    }

    pub(super) fn step(&mut self, input: Input, now: Instant) -> Vec<Action> {
        self.now = now;
        if input.generation().is_none_or(|generation| generation == self.report.generation) {
            self.handle(input);
        }
        std::mem::take(&mut self.actions)
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Tick => self.on_tick(),
            Input::Order(order) => self.on_order(order),
            Input::Terminate => self.on_terminate(),
            Input::Abandoned if self.report.retiring => self.dismiss(),
            Input::Mounted { can_park, .. } if self.phase == Phase::Starting => self.on_mounted(can_park),
            Input::MountUnusable { error, .. } if self.phase == Phase::Starting => {
                self.fail(Failure::MountUnusable(error))
            }
            Input::Died { .. } if matches!(self.phase, Phase::Mounted | Phase::TakingOver) => {
                self.fail(Failure::EarlyDeath)
            }
            Input::Died { .. } if self.is_flushing() => self.start_again(),
            Input::Front { status, .. } => {
                self.report.front = status;
                if self.report.front.is_none() {
                    self.on_flushed(None);
                }
            }
            Input::Flushed { uploads, .. } => self.on_flushed(uploads),
            Input::Died { .. } | Input::ProbeAnswered { is_mounted: false, .. } if self.is_running_or_paused() => {
                self.restart()
            }
            Input::Exited { process, exit, others_remain } => self.on_exited(process, exit, others_remain),
            Input::ProbeAnswered { is_mounted: true, .. } if matches!(self.phase, Phase::Probing { .. }) => {
                self.report.problem = None;
                self.enter(Phase::Running, PROBE_INTERVAL);
            }
            Input::Checked { fault, .. } if self.is_running_or_paused() => {
                self.report.fault = fault.map(Into::into);
                self.report.unchecked = false;
            }
            Input::Uploads { measured, uploads, .. } if self.client.is_some() => self.on_uploads(measured, uploads),
            Input::TakenOver { outcome, .. } if self.phase == Phase::TakingOver => self.on_taken_over(outcome),
            // Each of these has come too late for its phase.
            Input::Abandoned
            | Input::Mounted { .. }
            | Input::MountUnusable { .. }
            | Input::Died { .. }
            | Input::ProbeAnswered { .. }
            | Input::Checked { .. }
            | Input::Uploads { .. }
            | Input::TakenOver { .. } => {}

            Input::CacheChosen(cache) => self.report.cache = cache,
            Input::Started(Ok(process)) => self.client = Some(Client { process, started: self.now }),
            Input::Started(Err(error)) => self.fail(Failure::Start(error)),
            Input::Output(output) => {
                self.report.problem = self.report.problem.take().map(|problem| format!("{problem}. {output}"));
            }
            Input::Explained(fault) => self.report.fault = fault.map(Into::into),
            Input::Searched(outcome) => self.on_searched(outcome),
            Input::SecretCompared { has_changed } => self.report.old_secret = has_changed,
            Input::Paused => self.on_paused(),
            Input::CallsCounted { is_idle, then } => self.on_calls_counted(is_idle, then),
            Input::FilesSetAside => self.on_files_set_aside(),
            Input::NoProcessLeft => self.phase = Phase::Done,
        }
    }

    fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    fn enter(&mut self, phase: Phase, at_most: Duration) {
        self.phase = phase;
        self.due = self.now + at_most;
    }

    fn since(&self, then: Instant) -> Duration {
        self.now.saturating_duration_since(then)
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Probing { .. })
    }

    fn is_running_or_paused(&self) -> bool {
        self.is_running() || self.phase == Phase::Paused
    }

    fn on_tick(&mut self) {
        let now = self.now;
        let expired = self.parked.extract_if(.., |parked| now >= parked.until);
        self.actions.extend(expired.map(|parked| Action::Unpark { generation: parked.generation }));
        if now >= self.due {
            self.on_phase_due();
        }
        self.advance_flush();
        self.forget_old_deaths();
        if self.is_running() && self.is_no_longer_needed() {
            self.report.cut_short = self.may_lose_uploads();
            self.stop();
        }
        self.report.retry_is_due = self.report.set_aside && now >= self.retry_at;
    }

    fn on_phase_due(&mut self) {
        match self.phase {
            Phase::Waiting | Phase::Mounted => self.enter(self.phase, PROBE_INTERVAL),
            Phase::BackingOff => self.start(),
            // A front mounts when it has a client.
            Phase::Starting if self.report.is_of_front() => self.enter(Phase::Starting, SLOW),
            Phase::Starting if self.may_still_mount() => {
                self.report.problem = Some("the client has not mounted $(MOUNT_POINT) yet".into());
                self.act(Action::CollectOutput);
                self.enter(Phase::Starting, MOUNT_DEADLINE - SLOW);
            }
            Phase::Starting => self.fail(Failure::MountTimeout),
            // A takeover has no deadline. To serve without it would let pods overwrite the unsent files.
            Phase::TakingOver => {
                let cause = "the client is taking over the files that an earlier one left unsent";
                self.report.set_problem(cause.into(), Some("if this lasts, check its backend"));
                self.enter(Phase::TakingOver, MOUNT_DEADLINE);
            }
            // Only this phase sends a probe, so a hung client ties up one thread at most.
            Phase::Running => {
                self.act(Action::Probe);
                self.enter(Phase::Probing { since: self.now }, HANG_CHECK_INTERVAL);
            }
            Phase::Probing { since } => self.on_probe_unanswered(self.since(since)),
            Phase::Paused => self.resume(),
            Phase::Holding { .. } | Phase::Uploading { .. } => self.await_successor(),
            // The front has closed its files, and opens them again only for a new client.
            Phase::Flushed => self.start_again(),
            Phase::Stopping | Phase::Done => self.phase = Phase::Done,
        }
    }

    /// Slow is not dead: without a hang timeout, a client that does not answer is only reported.
    fn on_probe_unanswered(&mut self, waited: Duration) {
        if self.hang_timeout.is_some_and(|timeout| waited >= timeout) {
            tracing::warn!("the client has not answered within its hang timeout");
            return self.restart();
        }
        if waited >= SLOW {
            let cause = format!("the client has not answered for more than {SLOW:?}");
            self.report.set_problem(cause, Some("check its backend, or set fuse.hangTimeoutSeconds"));
        }
        self.enter(self.phase, HANG_CHECK_INTERVAL);
    }

    /// Some clients upload what they have cached before they mount.
    fn may_still_mount(&self) -> bool {
        let for_uploads = if self.report.uploads.files > 0 { self.upload_timeout } else { Duration::ZERO };
        self.client.as_ref().is_some_and(|client| self.since(client.started) < MOUNT_DEADLINE + for_uploads)
    }

    fn on_exited(&mut self, process: u32, exit: Exit, others_remain: bool) {
        if self.last_process == Some(process) {
            self.was_killed = exit.was_killed();
        }
        let is_clients = self.client.as_ref().is_some_and(|client| client.process == process);
        match self.phase {
            Phase::Starting if is_clients && exit != Exit::Success => self.fail(Failure::Exit(exit)),
            // A client that exits cleanly may have left a daemon behind, which can still mount.
            Phase::Starting if !others_remain => self.fail(Failure::ExitWithoutMount),
            Phase::Stopping if !others_remain => self.phase = Phase::Done,
            _ => {}
        }
    }

    /// A keeper that pods may depend on stays until the agent dismisses it. Any other exits at once.
    fn on_terminate(&mut self) {
        self.report.retiring = true;
        let is_failing = !self.report.serving && self.report.problem.is_some() && !self.is_running();
        let has_waiting_callers = !self.parked.is_empty() || self.report.front.is_some();
        if self.report.role == Role::Standby || (is_failing && !has_waiting_callers) {
            self.phase = Phase::Done;
        }
    }

    fn on_uploads(&mut self, measured: Instant, uploads: Uploads) {
        let has_sent_everything = uploads.files == 0 && self.is_running() && !self.report.set_aside;
        if has_sent_everything {
            self.retry_delay = FIRST_RETRY;
        }
        self.report.uploads = uploads;
        self.uploads_measured = measured;
        // No pod has the files any more, so a pod on another node may be writing them. A late upload would undo that.
        if uploads.stalled && self.dismissed_at.is_some() {
            self.act(Action::SetAside { in_use: Vec::new() });
        }
    }

    fn start(&mut self) {
        self.report.generation += 1;
        self.report.uploads = Uploads::default();
        self.enter(Phase::Starting, SLOW);
        self.act(Action::Start);
    }

    fn on_mounted(&mut self, can_park: bool) {
        self.act(Action::HoldConnection);
        self.can_park = can_park;
        self.report.prepared = true;
        self.report.fault = None;
        self.report.problem = None;
        self.enter(Phase::Mounted, PROBE_INTERVAL);
        if self.report.role == Role::Writer {
            self.search_leftovers();
        }
    }

    /// Only the writer does this, and before any pod has its mount.
    fn search_leftovers(&mut self) {
        self.act(Action::SearchLeftovers { is_alone: self.is_alone });
    }

    fn on_searched(&mut self, outcome: host::Result<Search>) {
        match outcome {
            Ok(Search::NothingFound) => self.serve(),
            Ok(Search::TakingOver) => self.enter(Phase::TakingOver, SLOW),
            Ok(Search::CacheSwapped) => {
                self.end_client();
                self.start();
            }
            Err(error) => self.fail(Failure::Start(error)),
        }
    }

    fn on_taken_over(&mut self, outcome: host::Result<()>) {
        match outcome {
            Ok(()) => {
                self.act(Action::ConfirmCache);
                self.serve();
            }
            Err(error) => self.fail(Failure::TakeOver(error)),
        }
    }

    fn serve(&mut self) {
        let outage = self.since(self.serving_changed);
        self.serving_changed = self.now;
        self.last_process = self.client.as_ref().map(|client| client.process);
        self.report.serving = true;
        self.report.unchecked = true;
        self.report.problem = None;
        self.report.outage = outage.as_millis() as u64;
        self.report.old_secret = false;
        self.report.set_aside = false;
        tracing::info!(generation = self.report.generation, "the client serves, after {outage:.0?}");
        self.enter(Phase::Running, PROBE_INTERVAL);
        if self.is_behind_front() {
            self.act(Action::OfferToFront);
        }
    }

    fn drop_connection(&mut self) {
        self.can_park = false;
        self.act(Action::DropConnection);
    }

    /// Kills the client, unless it has died by itself. If it served pods, their calls wait for a repair.
    fn park_and_kill(&mut self) {
        if self.report.serving && self.can_park {
            let generation = self.report.generation;
            self.can_park = false;
            self.parked.push(Parked { generation, until: self.now + LONGEST_PARKING });
            self.act(Action::Park { generation });
        } else {
            self.drop_connection();
        }
        self.act(Action::Kill);
        self.report.serving = false;
        self.report.paused = false;
        self.report.fault = None;
        self.report.problem = None;
    }

    /// The same, and waits for the client's processes, so that none of them still uses its cache.
    fn end_client(&mut self) {
        self.park_and_kill();
        if self.client.take().is_some() {
            self.act(Action::KillAndWait);
        }
    }

    /// Replaces the client on purpose, so its end counts as no death.
    fn start_again(&mut self) {
        self.end_client();
        self.serving_changed = self.now;
        self.start();
    }

    /// Deals with the death or the hang of a client that had begun to serve.
    fn restart(&mut self) {
        if self.dismissed_at.is_some() {
            return self.stop();
        }
        // Its successor is the writer now, and two clients must never write to the same files.
        if self.report.role == Role::Relieved {
            return self.give_way();
        }
        self.park_and_kill();
        if self.is_behind_front() {
            self.report.deaths += 1;
        }
        if self.is_behind_front() || self.since(self.serving_changed) >= SHORTEST_HEALTHY_LIFE {
            self.backoff = Duration::ZERO;
        }
        self.serving_changed = self.now;
        if !self.backoff.is_zero() {
            return self.fail(Failure::EarlyDeath);
        }
        tracing::warn!("the client has died; starting it again");
        self.client = None;
        self.act(Action::ForgetClient);
        self.backoff = FIRST_BACKOFF;
        self.start();
    }

    fn fail(&mut self, failure: Failure) {
        // A client that has given up unmounts first. Its last words may leave its buffer only as it exits.
        let is_giving_up = matches!(failure, Failure::MountUnusable(_));
        if is_giving_up {
            self.act(Action::CollectOutput);
        }
        self.act(Action::Kill);
        self.drop_connection();
        if self.client.take().is_some() {
            if !is_giving_up {
                self.act(Action::CollectOutput);
            }
            self.act(Action::ForgetClient);
        }
        let has_waiting_pods = self.is_behind_front() && self.last_process.is_some();
        let longest = if has_waiting_pods { behind_front::LONGEST_BACKOFF } else { LAST_BACKOFF };
        self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, longest);
        tracing::warn!("the client {failure}; trying again in {:?}", self.backoff);
        self.report.serving = false;
        self.report.problem = Some(format!("the client {failure}"));
        self.report.prepared = self.report.shares_cache;
        self.enter(Phase::BackingOff, self.backoff);
    }
}
