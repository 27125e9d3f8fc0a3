//! One start of the client. Threads watch it and send events; nothing here blocks the keeper.

use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    sync::{Arc, mpsc::Sender},
    thread,
    time::Duration,
};

use api::helper::SECRET_DIR;
use host::{Context, fuse::Connection, mountinfo};
use parking_lot::Mutex;

use crate::{
    Event,
    secrets::{self, Secrets},
};

/// With its cause, this much output fits into an Event.
const KEPT_LINES: usize = 4;
const KEPT_LINE_BYTES: usize = 160;
/// A client that never ends a line must not fill our memory.
const LONGEST_LINE: u64 = 64 << 10;
/// How often a watcher of the mount table checks that it is still wanted.
const WATCHER_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Client {
    pub(crate) process: u32,
    pub(crate) point: PathBuf,
    output: Arc<Mutex<VecDeque<String>>>,
    reader: thread::JoinHandle<()>,
}

impl Client {
    /// Sends [`Event::Mounted`] once the mount answers.
    pub(crate) fn start(
        command: &[String],
        point: PathBuf,
        generation: u64,
        events: &Sender<Event>,
    ) -> host::Result<Self> {
        std::fs::create_dir(&point).context(|| format!("make {}", point.display()))?;
        let secrets = Secrets::read(Path::new(SECRET_DIR));
        let mut variables = secrets.0.clone();
        variables.insert("MOUNT_POINT".into(), point.display().to_string());
        let lookup = |name: &str| variables.get(name).cloned().or_else(|| std::env::var(name).ok());
        let words: Vec<String> = command.iter().map(|word| secrets::expand(word, lookup)).collect();
        let (process, pipe) =
            host::command::start_daemon(&words, &variables).context(|| format!("start {}", command[0]))?;

        let output = Arc::new(Mutex::new(VecDeque::new()));
        let kept = output.clone();
        let reader = thread::spawn(move || relay(pipe, &secrets, &kept));
        let (events, watched, wanted) = (events.clone(), point.clone(), Arc::downgrade(&output));
        thread::spawn(move || {
            let Ok(changes) = mountinfo::Changes::new() else { return };
            while wanted.strong_count() > 0 {
                if mountinfo::at(&watched).is_ok_and(|mount| mount.is_some()) {
                    let connection = host::filesystem::usage(&watched).and_then(|_| Connection::of_our_processes());
                    return drop(events.send(Event::Mounted(generation, connection)));
                }
                changes.wait(Some(WATCHER_PATIENCE));
            }
        });
        Ok(Self { process, point, output, reader })
    }

    /// Its last lines, secrets removed. Call it after its processes have been killed.
    pub(crate) fn last_output(&self) -> String {
        // The pipe closes with the last of them, unless one is stuck in the kernel.
        for _ in (0..100).take_while(|_| !self.reader.is_finished()) {
            thread::sleep(Duration::from_millis(2));
        }
        let lines = Vec::from(self.output.lock().clone());
        if lines.is_empty() { "It printed nothing".into() } else { format!("Its last output: {}", lines.join(" | ")) }
    }
}

fn relay(pipe: impl Read, secrets: &Secrets, kept: &Mutex<VecDeque<String>>) {
    let (mut pipe, mut bytes) = (BufReader::new(pipe), Vec::new());
    while pipe.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0) {
        let mut line = secrets.hide(String::from_utf8_lossy(&bytes).trim_end());
        bytes.clear();
        eprintln!("{line}");
        line.truncate(line.floor_char_boundary(KEPT_LINE_BYTES));
        let mut kept = kept.lock();
        kept.extend((!line.is_empty()).then_some(line));
        if kept.len() > KEPT_LINES {
            kept.pop_front();
        }
    }
}
