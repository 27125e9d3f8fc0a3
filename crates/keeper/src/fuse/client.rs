//! One start of a FUSE client. Threads watch it and send events; nothing here blocks the keeper.

use std::{
    path::PathBuf,
    sync::{Arc, mpsc::Sender},
    thread,
    time::{Duration, Instant},
};

use api::secrets::{self, Secrets};
use host::{Context, fuse::Connection, mountinfo};

use crate::{Event, credentials, daemon::Daemon};

/// How often a watcher of the mount table checks that it is still wanted.
const WATCHER_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Client {
    pub(super) daemon: Daemon,
    pub(super) started: Instant,
    pub(super) secret: Secrets,
    /// The watcher ends with it.
    pub(super) point: Arc<PathBuf>,
}

impl Client {
    /// Sends [`Event::Mounted`] once the mount answers.
    pub(super) fn start(
        command: &[String],
        credential_process: bool,
        point: PathBuf,
        generation: u64,
        events: &Sender<Event>,
    ) -> host::Result<Self> {
        std::fs::create_dir(&point).context(|| format!("make {}", point.display()))?;
        let secret = Secrets(credentials::read_secret());
        let mut variables = secret.0.clone();
        variables.insert("MOUNT_POINT".into(), point.display().to_string());
        let lookup = |name: &str| variables.get(name).cloned().or_else(|| std::env::var(name).ok());
        let words: Vec<String> = command.iter().map(|word| secrets::expand(word, lookup)).collect();
        let mut variables = variables.into_iter().map(|(name, value)| (name, Some(value))).collect();
        if credential_process {
            credentials::redirect(&mut variables)?;
        }
        let (daemon, point) = (Daemon::start(&words, &variables)?, Arc::new(point));

        let (events, wanted) = (events.clone(), Arc::downgrade(&point));
        thread::spawn(move || {
            let Ok(changes) = mountinfo::Changes::new() else { return };
            while let Some(watched) = wanted.upgrade() {
                if mountinfo::at(&watched).is_ok_and(|mount| mount.is_some()) {
                    let connection = host::filesystem::usage(&watched).and_then(|_| Connection::of_our_processes());
                    return drop(events.send(Event::Mounted(generation, connection)));
                }
                changes.wait(Some(WATCHER_PATIENCE));
            }
        });
        Ok(Self { daemon, started: Instant::now(), secret, point })
    }
}
