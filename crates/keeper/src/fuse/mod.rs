//! This keeper runs one FUSE client, and starts it again on a new mount whenever it dies. Meanwhile
//! it holds the old connection, so that callers wait until the agent has moved their pod's mounts.
//! It serves only once the agent has said that no other client writes to the same files.

mod cache;
mod client;
pub(crate) mod leftovers;
mod orders;
mod uploads;

use std::{
    path::Path,
    sync::mpsc::{self, Sender},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use api::{
    fuse_client::Writes,
    helper::{MOUNTS_DIR, SHARES_CACHE},
};
use host::fuse::Connection;
use rustix::process::Signal;

use self::{
    cache::{Caches, Preparation},
    client::{Client, Launch},
    uploads::Monitor,
};
use crate::{
    Error, Event, LAST_BACKOFF, PROBE_INTERVAL, begin, credentials,
    link::Link,
    protocol::{Report, Role, Uploads},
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
/// How long files stay set aside before their next attempt. It doubles while they keep failing.
const FIRST_RETRY: Duration = Duration::from_secs(5);
/// How long a client that has been relieved goes on serving the files that are open in it.
const RELIEVED_LIFE: Duration = Duration::from_secs(3600);

/// Each phase lasts until the keeper's `due` time at the latest.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// No client runs, and none will without an order.
    Waiting,
    BackingOff,
    Starting,
    /// The client has mounted, and waits for its turn.
    Mounted,
    /// What earlier clients left unsent is being taken over.
    Checking,
    Idle,
    /// A probe has been out since then.
    Probing(Instant),
    /// The client's processes are stopped, while the agent makes sure that no file is open.
    Paused,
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
    /// Only rclone's.
    caches: Option<Caches>,
    /// No client on the node runs on the cache directory itself.
    is_alone: bool,
    /// Dead generations whose callers wait, and until when.
    parked: Vec<(u64, Connection, Instant)>,
    /// The threads that send such callers on.
    releases: Vec<JoinHandle<()>>,
    backoff: Duration,
    retry_delay: Duration,
    /// When the files that have been set aside get their next attempt.
    retry_at: Instant,
    /// The process of the last client that served.
    last_process: u32,
    /// Whether something killed that, as opposed to its crashing.
    was_killed: bool,
    /// When the client last began to serve or stopped serving.
    turned: Instant,
    relieved: Option<Instant>,
    /// Since when no pod has needed the client.
    dismissed: Option<Instant>,
    /// When the look began that `report.uploads` is from.
    uploads_seen: Instant,
    hang_timeout: Option<Duration>,
    flush_period: Duration,
    upload_timeout: Duration,
}

/// Runs `command`, which is not empty, until the helper pod is deleted and no pod needs it.
pub fn run(client: String, command: Vec<String>, credential_process: bool) -> Result<(), Error> {
    let (events, inbox) = mpsc::channel();
    let shares_cache = std::env::var_os(SHARES_CACHE).is_some();
    let report = Report {
        role: Role::Standby,
        writes: Writes::of(&command),
        shares_cache,
        // It must not even start beside another.
        prepared: shares_cache,
        ..begin(client, &events)?
    };
    let link = Link::start(report.clone(), events.clone());
    let mut keeper = Keeper {
        command,
        credential_process,
        events,
        report,
        phase: if shares_cache { Phase::Waiting } else { Phase::BackingOff },
        due: Instant::now(),
        client: None,
        connection: None,
        caches: None,
        is_alone: false,
        parked: Vec::new(),
        releases: Vec::new(),
        backoff: Duration::ZERO,
        retry_delay: FIRST_RETRY,
        retry_at: Instant::now(),
        last_process: 0,
        was_killed: true,
        turned: Instant::now(),
        relieved: None,
        dismissed: None,
        uploads_seen: Instant::now(),
        hang_timeout: None,
        flush_period: Duration::ZERO,
        upload_timeout: Duration::from_secs(api::remote_filesystem::DEFAULT_UPLOAD_TIMEOUT.into()),
    };
    while keeper.phase != Phase::Done {
        let flushed = keeper.dismissed.map(|since| since + keeper.flush_period).filter(|end| *end > Instant::now());
        let next = keeper.parked.iter().map(|(.., until)| *until).chain(flushed).fold(keeper.due, Instant::min);
        if let Ok(event) = inbox.recv_timeout(next.saturating_duration_since(Instant::now())) {
            keeper.handle(event);
        }
        keeper.parked.retain(|(.., until)| Instant::now() < *until);
        if Instant::now() >= keeper.due {
            keeper.time_is_up();
        }
        if keeper.is_finished() {
            keeper.report.cut_short = keeper.may_lose_uploads();
            keeper.stop();
        }
        keeper.report.retry_is_due = keeper.report.set_aside && Instant::now() >= keeper.retry_at;
        link.report(&keeper.report);
    }
    host::processes::signal_all(Signal::KILL);
    keeper.releases.into_iter().for_each(|release| drop(release.join()));
    Ok(keeper.caches.map_or(Ok(()), Caches::close)?)
}

impl Keeper {
    fn enter(&mut self, phase: Phase, at_most: Duration) {
        (self.phase, self.due) = (phase, Instant::now() + at_most);
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Idle | Phase::Probing(_))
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
                Ok(connection) => self.mounted(connection),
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
            (Event::Died(generation), Phase::Mounted | Phase::Checking) if generation == current => {
                self.fail("died just after mounting")
            }
            (
                Event::Died(generation) | Event::Answered(generation, false),
                Phase::Idle | Phase::Probing(_) | Phase::Paused,
            ) if generation == current => self.restart(),
            (Event::Answered(generation, true), Phase::Probing(_)) if generation == current => {
                self.report.problem = None;
                self.enter(Phase::Idle, PROBE_INTERVAL);
            }
            // The leftovers are dropped only after a failure has ended the client.
            (Event::Checked(generation, outcome, _leftovers), Phase::Checking) if generation == current => {
                self.checked(outcome)
            }
            (Event::Uploads(generation, began, uploads), _) if generation == current && self.client.is_some() => {
                if uploads.files == 0 && self.is_running() && !self.report.set_aside {
                    self.retry_delay = FIRST_RETRY;
                }
                (self.report.uploads, self.uploads_seen) = (uploads, began);
                if uploads.stalled && self.dismissed.is_some() {
                    self.set_aside(&[]);
                }
            }
            (Event::Terminate, _) => {
                self.report.retiring = true;
                // It has nothing to flush and nobody to serve.
                let is_failing = !self.report.serving && self.report.problem.is_some() && self.parked.is_empty();
                if self.report.role == Role::Standby || (is_failing && !self.is_running()) {
                    self.phase = Phase::Done;
                }
            }
            (Event::Abandoned, _) if self.report.retiring => self.dismiss(),
            (Event::Order(order), _) => self.obey(order),
            _ => {}
        }
    }

    fn time_is_up(&mut self) {
        match self.phase {
            Phase::Waiting | Phase::Mounted => self.enter(self.phase, PROBE_INTERVAL),
            Phase::BackingOff => self.start(),
            Phase::Starting if self.may_still_mount() => {
                let output = self.client.as_ref().map(|client| client.daemon.last_output()).unwrap_or_default();
                self.report.problem = Some(format!("the client has not mounted $(MOUNT_POINT) yet. {output}"));
                self.enter(Phase::Starting, MOUNT_DEADLINE - SLOW);
            }
            Phase::Starting => self.fail(&format!("did not mount $(MOUNT_POINT) in {MOUNT_DEADLINE:?}")),
            Phase::Checking => {
                let waits = "the client is taking over the files that an earlier one left unsent";
                self.report.problem = Some(format!("{waits}; if this lasts, check its backend"));
                self.enter(Phase::Checking, MOUNT_DEADLINE);
            }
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
            Phase::Paused => self.resume(),
            Phase::Stopping | Phase::Done => self.phase = Phase::Done,
        }
    }

    /// Some clients upload what they have cached before they mount.
    fn may_still_mount(&self) -> bool {
        let uploading = if self.report.uploads.files > 0 { self.upload_timeout } else { Duration::ZERO };
        self.client.as_ref().is_some_and(|client| client.started.elapsed() < MOUNT_DEADLINE + uploading)
    }

    fn start(&mut self) {
        self.report.generation += 1;
        self.report.uploads = Uploads::default();
        self.enter(Phase::Starting, SLOW);
        match self.launch() {
            Ok(client) => self.client = Some(client),
            Err(error) => self.fail(&format!("did not start: {error}")),
        }
    }

    fn launch(&mut self) -> host::Result<Client> {
        let name = self.report.mount_name();
        let mut launch = Launch::new(&self.command, Path::new(MOUNTS_DIR).join(&name));
        if self.report.writes == Writes::Cached && self.caches.is_none() {
            self.caches = Some(Caches::new(&self.report.client, &launch.words, &launch.variables)?);
        }
        if let Some(caches) = &mut self.caches {
            launch.words.extend(caches.prepare(&name)?);
            self.report.cache = caches.place();
        }
        let client = launch.start(self.credential_process, self.report.generation, &self.events)?;
        if self.report.writes != Writes::AtClose {
            let cache = self.caches.as_ref().and_then(|caches| Some((caches.current()?.into(), caches.write_back)));
            client.follow_uploads(Monitor::new(cache));
        }
        Ok(client)
    }

    fn mounted(&mut self, connection: Connection) {
        let (events, generation) = (self.events.clone(), self.report.generation);
        connection.on_death(move || drop(events.send(Event::Died(generation))));
        self.connection = Some(connection);
        (self.report.prepared, self.report.problem) = (true, None);
        self.enter(Phase::Mounted, PROBE_INTERVAL);
        if self.report.role == Role::Writer {
            self.check_leftovers();
        }
    }

    fn check_leftovers(&mut self) {
        let preparation =
            self.caches.as_mut().map_or(Ok(Preparation::None), |caches| caches.look_around(self.is_alone));
        match (preparation, &self.client) {
            (Ok(Preparation::TakeOver(leftovers)), Some(client)) => {
                client.take_over(leftovers);
                self.enter(Phase::Checking, SLOW);
            }
            (Ok(Preparation::Restart), _) => {
                self.end_client();
                self.start();
            }
            (Ok(_), _) => self.serve(),
            (Err(error), _) => self.fail(&format!("did not start: {error}")),
        }
    }

    fn checked(&mut self, outcome: host::Result<()>) {
        if let Err(error) = outcome {
            return self.fail(&format!("cannot take over the files that are not uploaded yet: {error}"));
        }
        self.caches.iter_mut().for_each(Caches::confirm);
        self.serve();
    }

    fn serve(&mut self) {
        (self.report.old_secret, self.report.set_aside) = (false, false);
        self.last_process = self.client.as_ref().map_or(0, |client| client.daemon.process);
        let outage = std::mem::replace(&mut self.turned, Instant::now()).elapsed();
        (self.report.serving, self.report.problem, self.report.outage) = (true, None, outage.as_millis() as u64);
        tracing::info!(generation = self.report.generation, "the client serves, after {outage:.0?}");
        self.enter(Phase::Idle, PROBE_INTERVAL);
    }

    /// One probe at a time.
    fn probe(&mut self) {
        if let Some(client) = &self.client {
            self.report.old_secret = client.secret.0 != credentials::read_secret();
            client.probe();
        }
        self.enter(Phase::Probing(Instant::now()), Duration::from_secs(1));
    }

    /// Ends the client, if it has not ended by itself. Its callers wait.
    fn park(&mut self) {
        let held = self.connection.take().filter(|connection| self.report.serving && connection.can_park());
        self.parked.extend(held.map(|connection| (self.report.generation, connection, Instant::now() + PARKING)));
        host::processes::signal_all(Signal::KILL);
        (self.report.serving, self.report.paused, self.report.problem) = (false, false, None);
    }

    /// The same, and waits until its processes have gone.
    fn end_client(&mut self) {
        self.park();
        self.client.take().into_iter().for_each(|client| client.daemon.kill());
    }

    fn restart(&mut self) {
        if self.dismissed.is_some() {
            return self.stop();
        }
        if self.report.role == Role::Relieved {
            return self.give_way();
        }
        self.park();
        if std::mem::replace(&mut self.turned, Instant::now()).elapsed() >= PROVEN {
            self.backoff = Duration::ZERO;
        }
        if !self.backoff.is_zero() {
            return self.fail("died just after mounting");
        }
        tracing::warn!("the client has died; starting it again");
        (self.client, self.backoff) = (None, FIRST_BACKOFF);
        self.start();
    }

    fn fail(&mut self, how: &str) {
        host::processes::signal_all(Signal::KILL);
        self.connection = None;
        let output = self.client.take().map_or_else(String::new, |client| format!(". {}", client.daemon.last_output()));
        self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LAST_BACKOFF);
        tracing::warn!("the client {how}; trying again in {:?}", self.backoff);
        (self.report.serving, self.report.problem) = (false, Some(format!("the client {how}{output}")));
        self.report.prepared = self.report.shares_cache;
        self.enter(Phase::BackingOff, self.backoff);
    }

    /// Whether a client that runs is to be stopped now.
    fn is_finished(&self) -> bool {
        let has_flushed = |since: Instant| {
            // An earlier look may have missed the last write.
            let is_known = self.report.writes == Writes::AtClose || self.uploads_seen >= since;
            let uploads = if is_known { self.report.uploads } else { Uploads { files: 1, ..Uploads::default() } };
            uploads::may_stop(uploads, since.elapsed(), self.flush_period, self.upload_timeout)
        };
        let has_served_enough = self.relieved.is_some_and(|since| since.elapsed() >= RELIEVED_LIFE);
        self.is_running() && (self.dismissed.is_some_and(has_flushed) || has_served_enough)
    }

    /// What rclone leaves unsent is kept, but of an unknown client we can only tell that it was busy.
    fn may_lose_uploads(&self) -> bool {
        self.dismissed.is_some() && self.report.writes == Writes::Unknown && self.report.uploads.files > 0
    }

    fn stop(&mut self) {
        // Our hold on the connection would keep the client's unmount waiting.
        self.connection = None;
        self.report.serving = false;
        let any = host::processes::signal_all(Signal::TERM);
        self.enter(if any { Phase::Stopping } else { Phase::Done }, STOP_DEADLINE);
    }
}
