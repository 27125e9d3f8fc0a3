//! One start of a daemon. All that it prints goes to our log, without its secrets.
//! The last few lines are kept, to explain a failure in a status.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{BufRead, BufReader, Read},
    sync::Arc,
    thread,
    time::{Duration, Instant},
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

/// The codes with which S3 refuses a key. A client turns them all into EIO, and tells them only in its output.
const KEY_REFUSALS: [&str; 5] =
    ["InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "TokenRefreshRequired"];

/// The last such code that the daemon has printed, and when.
#[derive(Default)]
pub(crate) struct KeyRefusals(Mutex<Option<(&'static str, Instant)>>);

impl KeyRefusals {
    fn look_for_in(&self, line: &str) {
        if let Some(code) = KEY_REFUSALS.into_iter().find(|code| line.contains(code)) {
            *self.0.lock() = Some((code, Instant::now()));
        }
    }

    pub(crate) fn within(&self, period: Duration) -> Option<&'static str> {
        self.0.lock().filter(|(_, at)| at.elapsed() <= period).map(|(code, _)| code)
    }
}

pub(crate) struct Daemon {
    pub(crate) process: u32,
    pub(crate) key_refusals: Arc<KeyRefusals>,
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
        let key_refusals = Arc::new(KeyRefusals::default());
        let refusals = key_refusals.clone();
        let reader = thread::spawn(move || relay(pipe, secrets, gist, &kept, &refusals));
        Ok(Self { process, key_refusals, output, reader })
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

fn relay(
    pipe: impl Read,
    at_start: Secrets,
    gist: fn(&str) -> &str,
    kept: &Mutex<VecDeque<String>>,
    refusals: &KeyRefusals,
) {
    let mut pipe = BufReader::new(pipe);
    let mut bytes = Vec::new();
    while pipe.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0) {
        let line = hide(&at_start.hide(String::from_utf8_lossy(&bytes).trim_end()));
        bytes.clear();
        eprintln!("{line}");
        refusals.look_for_in(&line);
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
