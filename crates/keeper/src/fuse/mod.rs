//! This keeper runs one FUSE client, and starts it again on a new mount whenever it dies. Meanwhile
//! it holds the old connection, so that callers wait until the agent has moved their pod's mounts.

mod client;

use std::{
    path::Path,
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use api::helper::MOUNTS_DIR;
use host::fuse::Connection;
use rustix::process::Signal;

use self::client::Client;
use crate::{
    Error, Event, LAST_BACKOFF, PROBE_INTERVAL, begin, credentials,
    link::Link,
    protocol::{Order, Report},
};

const MOUNT_DEADLINE: Duration = Duration::from_secs(60);
/// Callers wait this long for a repair, and then get their error. Kubelet is such a caller.
const PARKING: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// A client that ends by itself sooner after mounting has failed to start.
const PROVEN: Duration = Duration::from_secs(1);
const SLOW: Duration = Duration::from_secs(5);
/// From SIGTERM to SIGKILL, for a client that is no longer needed.
const STOP_DEADLINE: Duration = Duration::from_secs(30);

/// Each phase lasts until the keeper's `due` time at the latest.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    BackingOff,
    Starting,
    Idle,
    /// A probe has been out since then.
    Probing(Instant),
    Flushing,
    Stopping,
    Done,
}

struct Keeper {
    command: Vec<String>,
    credential_process: bool,
    events: Sender<Event>,
    report: Report,
    phase: Phase,
    due: Instant,
    client: Option<Client>,
    connection: Option<Connection>,
    /// Dead generations whose callers wait, and until when.
    parked: Vec<(u64, Connection, Instant)>,
    backoff: Duration,
    /// The process of the last client that served.
    last_process: u32,
    /// Whether something killed that, as opposed to its crashing.
    was_killed: bool,
    /// When the client last began to serve or stopped serving.
    turned: Instant,
    hang_timeout: Option<Duration>,
    flush_period: Duration,
}

/// Runs `command`, which is not empty, until the helper pod is deleted and no pod needs it.
pub fn run(client: String, command: Vec<String>, credential_process: bool) -> Result<(), Error> {
    let (events, inbox) = mpsc::channel();
    let report = begin(client, &events)?;
    let link = Link::start(report.clone(), events.clone());
    let mut keeper = Keeper {
        command,
        credential_process,
        events,
        report,
        phase: Phase::BackingOff,
        due: Instant::now(),
        client: None,
        connection: None,
        parked: Vec::new(),
        backoff: Duration::ZERO,
        last_process: 0,
        was_killed: true,
        turned: Instant::now(),
        hang_timeout: None,
        flush_period: Duration::ZERO,
    };
    while keeper.phase != Phase::Done {
        let next = keeper.parked.iter().map(|(.., until)| *until).fold(keeper.due, Instant::min);
        if let Ok(event) = inbox.recv_timeout(next.saturating_duration_since(Instant::now())) {
            keeper.handle(event);
        }
        keeper.parked.retain(|(.., until)| Instant::now() < *until);
        if Instant::now() >= keeper.due {
            keeper.time_is_up();
        }
        link.report(&keeper.report);
    }
    Ok(())
}

impl Keeper {
    fn enter(&mut self, phase: Phase, at_most: Duration) {
        (self.phase, self.due) = (phase, Instant::now() + at_most);
    }

    fn handle(&mut self, event: Event) {
        let current = self.report.generation;
        if let Event::Exited(pid, failure) = &event
            && *pid == self.last_process
        {
            self.was_killed =
                failure.as_ref().is_some_and(|how| how.ends_with("signal 9") || how.ends_with("signal 15"));
        }
        match (event, self.phase) {
            (Event::Mounted(generation, connection), Phase::Starting) if generation == current => match connection {
                Ok(connection) => self.serve(connection),
                Err(error) => self.fail(&format!("mounted, but does not work: {error}")),
            },
            (Event::Exited(pid, failure), Phase::Starting) => {
                let failure =
                    failure.filter(|_| self.client.as_ref().is_some_and(|client| client.daemon.process == pid));
                // A client that exits cleanly may have left a daemon behind.
                if let Some(failure) =
                    failure.or_else(|| host::processes::all().is_empty().then(|| "exited without mounting".into()))
                {
                    self.fail(&failure);
                }
            }
            (Event::Exited(..), Phase::Stopping) if host::processes::all().is_empty() => self.phase = Phase::Done,
            (Event::Died(generation), Phase::Flushing) if generation == current => {
                self.enter(Phase::Flushing, Duration::ZERO)
            }
            (Event::Died(generation) | Event::Answered(generation, false), Phase::Idle | Phase::Probing(_))
                if generation == current =>
            {
                self.restart()
            }
            (Event::Answered(generation, true), Phase::Probing(_)) if generation == current => {
                self.report.problem = None;
                self.enter(Phase::Idle, PROBE_INTERVAL);
            }
            (Event::Terminate, _) => {
                self.report.retiring = true;
                // It has nothing to flush and nobody to serve.
                if matches!(self.phase, Phase::BackingOff | Phase::Starting)
                    && self.parked.is_empty()
                    && self.report.problem.is_some()
                {
                    self.phase = Phase::Done;
                }
            }
            (Event::Order(Order::Configure { hang_timeout, flush_period }), _) => {
                (self.hang_timeout, self.flush_period) =
                    (hang_timeout.map(Duration::from_secs), Duration::from_secs(flush_period));
            }
            (Event::Order(Order::Release { below }), _) => {
                self.parked
                    .extract_if(.., |(generation, ..)| *generation < below)
                    .for_each(|(_, connection, _)| connection.release());
                if below >= current && self.report.serving && self.was_killed {
                    self.backoff = Duration::ZERO;
                }
            }
            (Event::Order(Order::Dismiss), Phase::Idle | Phase::Probing(_)) => {
                self.report.serving = false;
                self.enter(Phase::Flushing, self.flush_period)
            }
            (Event::Order(Order::Dismiss), Phase::BackingOff | Phase::Starting) => self.phase = Phase::Done,
            _ => {}
        }
    }

    fn time_is_up(&mut self) {
        match self.phase {
            Phase::BackingOff => self.start(),
            Phase::Starting if self.client.as_ref().is_some_and(|client| client.started.elapsed() < MOUNT_DEADLINE) => {
                let output = self.client.as_ref().map(|client| client.daemon.last_output()).unwrap_or_default();
                self.report.problem = Some(format!("the client has not mounted $(MOUNT_POINT) yet. {output}"));
                self.enter(Phase::Starting, MOUNT_DEADLINE - SLOW);
            }
            Phase::Starting => self.fail(&format!("did not mount $(MOUNT_POINT) in {MOUNT_DEADLINE:?}")),
            Phase::Idle => self.probe(),
            Phase::Probing(since) if self.hang_timeout.is_some_and(|timeout| since.elapsed() >= timeout) => {
                tracing::warn!("the client has not answered within its hang timeout");
                self.restart();
            }
            Phase::Probing(since) => {
                if since.elapsed() >= SLOW {
                    self.report.problem = Some(format!(
                        "the client has not answered for more than {SLOW:?}; check its backend, or set a hang timeout"
                    ));
                }
                self.enter(Phase::Probing(since), Duration::from_secs(1));
            }
            Phase::Flushing => {
                // Our hold on the connection would keep the client's unmount waiting.
                self.connection = None;
                let any = host::processes::signal_all(Signal::TERM);
                self.enter(if any { Phase::Stopping } else { Phase::Done }, STOP_DEADLINE);
            }
            Phase::Stopping | Phase::Done => self.phase = Phase::Done,
        }
    }

    fn start(&mut self) {
        self.report.generation += 1;
        let point = Path::new(MOUNTS_DIR).join(self.report.mount_name());
        self.enter(Phase::Starting, SLOW);
        match Client::start(&self.command, self.credential_process, point, self.report.generation, &self.events) {
            Ok(client) => self.client = Some(client),
            Err(error) => self.fail(&format!("did not start: {error}")),
        }
    }

    fn serve(&mut self, connection: Connection) {
        let (events, generation) = (self.events.clone(), self.report.generation);
        connection.on_death(move || drop(events.send(Event::Died(generation))));
        (self.connection, self.report.old_secret) = (Some(connection), false);
        self.last_process = self.client.as_ref().map_or(0, |client| client.daemon.process);
        let outage = std::mem::replace(&mut self.turned, Instant::now()).elapsed();
        (self.report.serving, self.report.problem, self.report.outage) = (true, None, outage.as_millis() as u64);
        tracing::info!(generation, "the client serves, after {outage:.0?}");
        self.enter(Phase::Idle, PROBE_INTERVAL);
    }

    /// One probe at a time: a thread that asks a hung client stays until that dies.
    fn probe(&mut self) {
        self.report.old_secret =
            self.client.as_ref().is_some_and(|client| client.secret.0 != credentials::read_secret());
        let (events, generation) = (self.events.clone(), self.report.generation);
        if let Some(point) = self.client.as_ref().map(|client| client.point.clone()) {
            // ENOTCONN can come from the client's backend too, so a mount that is gone is what counts.
            thread::spawn(move || {
                let _ = host::filesystem::usage(&point);
                events.send(Event::Answered(
                    generation,
                    host::mountinfo::at(&point).map_or(true, |mount| mount.is_some()),
                ))
            });
        }
        self.enter(Phase::Probing(Instant::now()), Duration::from_secs(1));
    }

    fn restart(&mut self) {
        let held = self.connection.take().filter(Connection::can_park);
        self.parked.extend(held.map(|connection| (self.report.generation, connection, Instant::now() + PARKING)));
        if std::mem::replace(&mut self.turned, Instant::now()).elapsed() >= PROVEN {
            self.backoff = Duration::ZERO;
        }
        if !self.backoff.is_zero() {
            return self.fail("died just after mounting");
        }
        tracing::warn!("the client has died; starting it again");
        host::processes::signal_all(Signal::KILL);
        (self.report.serving, self.report.problem, self.client, self.backoff) = (false, None, None, FIRST_BACKOFF);
        self.start();
    }

    fn fail(&mut self, how: &str) {
        host::processes::signal_all(Signal::KILL);
        let output = self.client.take().map_or_else(String::new, |client| format!(". {}", client.daemon.last_output()));
        self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LAST_BACKOFF);
        tracing::warn!("the client {how}; trying again in {:?}", self.backoff);
        (self.report.serving, self.report.problem) = (false, Some(format!("the client {how}{output}")));
        self.enter(Phase::BackingOff, self.backoff);
    }
}
