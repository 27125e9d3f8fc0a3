//! One start of a daemon. All that it prints goes to our log, without its secrets.
//! The last few lines are kept, to explain a failure in a status.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Read},
    sync::Arc,
    thread,
    time::Duration,
};

use api::secrets::Secrets;
use host::Context;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::credentials::{hide, read_secret};

/// With its cause, this much output fits into an Event.
const KEPT_LINES: usize = 4;
const KEPT_LINE_BYTES: usize = 160;
/// A daemon that never ends a line must not fill our memory.
const LONGEST_LINE: u64 = 64 << 10;

pub(crate) struct Daemon {
    pub(crate) process: u32,
    output: Arc<Mutex<VecDeque<String>>>,
    reader: thread::JoinHandle<()>,
}

impl Daemon {
    pub(crate) fn start(words: &[String], variables: &BTreeMap<String, Option<String>>) -> host::Result<Self> {
        Self::start_keeping(words, variables, |line| line)
    }

    /// `gist` picks the part of a line that [`Self::last_output`] shows. An empty part is left out.
    pub(crate) fn start_keeping(
        words: &[String],
        variables: &BTreeMap<String, Option<String>>,
        gist: fn(&str) -> &str,
    ) -> host::Result<Self> {
        let secrets = Secrets(read_secret());
        let (process, pipe) =
            host::command::start_daemon(words, variables).context(|| format!("start {}", secrets.hide(&words[0])))?;
        let output = Arc::new(Mutex::new(VecDeque::new()));
        let kept = output.clone();
        Ok(Self { process, output, reader: thread::spawn(move || relay(pipe, secrets, gist, &kept)) })
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.process.cast_signed()) {
            // The daemon may have ended by itself.
            let _ = kill_process(pid, signal);
        }
    }

    pub(crate) fn kill(self) {
        host::processes::signal_all(Signal::KILL);
        self.await_end();
    }

    /// Waits for 200 ms at most. The pipe closes with the daemon's last process, unless that is stuck in the kernel.
    fn await_end(&self) {
        for _ in 0..100 {
            if self.reader.is_finished() {
                return;
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Its last lines, secrets removed.
    pub(crate) fn last_output(&self) -> String {
        self.await_end();
        let lines = Vec::from(self.output.lock().clone());
        if lines.is_empty() { "It printed nothing".into() } else { format!("Its last output: {}", lines.join(" | ")) }
    }
}

fn relay(pipe: impl Read, at_start: Secrets, gist: fn(&str) -> &str, kept: &Mutex<VecDeque<String>>) {
    let mut pipe = BufReader::new(pipe);
    let mut bytes = Vec::new();
    while pipe.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0) {
        let line = hide(&at_start.hide(String::from_utf8_lossy(&bytes).trim_end()));
        bytes.clear();
        eprintln!("{line}");
        let mut line = gist(&line).to_owned();
        line.truncate(line.floor_char_boundary(KEPT_LINE_BYTES));
        let mut kept = kept.lock();
        if !line.is_empty() {
            kept.push_back(line);
        }
        if kept.len() > KEPT_LINES {
            kept.pop_front();
        }
    }
}
