//! One start of a FUSE client. Whatever may wait for the client's backend runs on a thread of its own,
//! and sends an event, so the keeper's loop never hangs with the client.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use api::{
    fuse_client::{Program, Traits},
    secrets::{self, Secrets},
};
use host::{Context, fuse::Connection, mountinfo};
use rustix::process::Signal;

use super::{
    check::{self, Checker},
    front_link::{self, FrontLink},
    leftovers::Leftovers,
    uploads::Monitor,
};
use crate::{Event, credentials, daemon::Daemon};

/// How often a watcher of the mount table checks that it is still wanted.
const WATCHER_INTERVAL: Duration = Duration::from_secs(1);

/// A client's command for one start, with the Secret as it is now.
pub(super) struct Launch {
    pub(super) words: Vec<String>,
    pub(super) variables: BTreeMap<String, String>,
    /// The keeper's own variables that the client must not inherit.
    withdrawn: Vec<String>,
    secret: Secrets,
    point: PathBuf,
}

pub(super) struct Client {
    pub(super) daemon: Daemon,
    pub(super) front: Option<FrontLink>,
    /// The Secret as it was when the client started.
    secret: Secrets,
    /// The mount point. The threads that watch the client hold it weakly, so they end when the client is dropped.
    point: Arc<PathBuf>,
    generation: u64,
    is_checked: bool,
    events: Sender<Event>,
}

impl Launch {
    pub(super) fn new(command: &[String], point: PathBuf) -> Self {
        let secret = Secrets(credentials::read_secret());
        let mut variables = secret.0.clone();
        variables.insert("MOUNT_POINT".into(), point.display().to_string());
        let withdrawn = credentials::withdrawn(&std::env::vars_os().collect(), &secret.0);
        let inherited = |name: &str| std::env::var(name).ok().filter(|_| withdrawn.iter().all(|gone| gone != name));
        let lookup = |name: &str| variables.get(name).cloned().or_else(|| inherited(name));
        let words = command.iter().map(|word| secrets::expand(word, lookup)).collect();
        Self { words, variables, withdrawn, secret, point }
    }

    /// Sends [`Event::Mounted`] once the mount answers.
    pub(super) fn start(
        self,
        credential_process: bool,
        generation: u64,
        events: &Sender<Event>,
    ) -> host::Result<Client> {
        let Self { words, variables, withdrawn, secret, point } = self;
        std::fs::create_dir(&point).context(|| format!("make {}", point.display()))?;
        let mut variables: BTreeMap<_, _> = variables.into_iter().map(|(name, value)| (name, Some(value))).collect();
        variables.extend(withdrawn.into_iter().map(|name| (name, None)));
        if credential_process {
            credentials::redirect(&mut variables)?;
        }
        let daemon = Daemon::start(&words, &variables)?;
        let client = Client {
            daemon,
            front: None,
            secret,
            point: Arc::new(point),
            generation,
            is_checked: false,
            events: events.clone(),
        };

        let events = events.clone();
        let wanted = Arc::downgrade(&client.point);
        thread::spawn(move || {
            let Ok(changes) = mountinfo::Changes::new() else { return };
            while let Some(watched) = wanted.upgrade() {
                if mountinfo::at(&watched).is_ok_and(|mount| mount.is_some()) {
                    let connection = host::filesystem::usage(&watched).and_then(|_| Connection::of_our_processes());
                    return drop(events.send(Event::Mounted { generation, connection }));
                }
                changes.wait(Some(WATCHER_INTERVAL));
            }
        });
        Ok(client)
    }
}

impl Client {
    pub(super) fn has_old_secret(&self) -> bool {
        self.secret.0 != credentials::read_secret()
    }

    /// Sends [`Event::Uploads`] again and again, for as long as the client is there.
    pub(super) fn follow_uploads(&self, mut monitor: Monitor) {
        let events = self.events.clone();
        let generation = self.generation;
        let wanted = Arc::downgrade(&self.point);
        thread::spawn(move || {
            while wanted.strong_count() > 0 {
                let measured = Instant::now();
                match monitor.measure() {
                    Ok(uploads) => drop(events.send(Event::Uploads { generation, measured, uploads })),
                    Err(error) => tracing::warn!(%error, "cannot read the client's cache"),
                }
                thread::sleep(monitor.pause_after(measured.elapsed()));
            }
        });
    }

    /// From the first call on, sends [`Event::Checked`] again and again, for as long as the client is there.
    pub(super) fn keep_checking(&mut self, program: Program) {
        if std::mem::replace(&mut self.is_checked, true) {
            return;
        }
        let events = self.events.clone();
        let generation = self.generation;
        let wanted = Arc::downgrade(&self.point);
        let mut checker = Checker::new(program, self.point.to_path_buf(), self.daemon.key_refusals.clone());
        thread::spawn(move || {
            while wanted.strong_count() > 0 {
                let _ = events.send(Event::Checked { generation, fault: checker.check() });
                thread::sleep(check::TICK);
            }
        });
    }

    /// Sends [`Event::ProbeAnswered`]. If the client hangs, the thread that asks stays until the client dies.
    pub(super) fn probe(&self) {
        let events = self.events.clone();
        let generation = self.generation;
        let point = self.point.clone();
        // ENOTCONN can come from the client's backend too, so a mount that is gone is what counts.
        host::fuse::spawn_call(move || {
            let _ = host::filesystem::usage(&point);
            let is_mounted = mountinfo::at(&point).map_or(true, |mount| mount.is_some());
            let _ = events.send(Event::ProbeAnswered { generation, is_mounted });
        });
    }

    /// Sends [`Event::TakenOver`].
    pub(super) fn take_over(&self, mut leftovers: Leftovers, behind_front: Option<Traits>) {
        let events = self.events.clone();
        let generation = self.generation;
        let point = self.point.clone();
        thread::spawn(move || {
            let listing = behind_front.map(|traits| front_link::list(&point, traits)).unwrap_or_default();
            let outcome = leftovers.take_over(&point, &listing);
            drop(events.send(Event::TakenOver { generation, outcome, leftovers }));
        });
    }

    /// Whether the client has no call under way.
    pub(super) fn is_idle(&self) -> bool {
        let mount = mountinfo::at(&self.point).ok().flatten();
        mount.is_some_and(|mount| host::fuse::calls_under_way(mount.device).is_ok_and(|count| count == 0))
    }

    /// Stops the client's processes if it is idle, and returns whether it did.
    pub(super) fn pause(&self) -> bool {
        // A call can arrive while the processes stop, so look again afterwards.
        let paused = self.is_idle() && host::processes::stop_all() && self.is_idle();
        if !paused {
            self.resume();
        }
        paused
    }

    pub(super) fn resume(&self) {
        host::processes::signal_all(Signal::CONT);
    }
}
