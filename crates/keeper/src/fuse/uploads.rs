//! Measuring what a client has yet to upload. rclone's cache says that. Of an unknown client we see only
//! whether its processes still move data. [`Monitor`] takes the samples, and [`Progress`] judges them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use api::helper::OWN_NETWORK;
use host::{
    open_files::{self, Access},
    processes::{self, Traffic},
};

use crate::{
    protocol::Uploads,
    rclone::{self, DATA, RUNNING, Unsent},
};

/// The shortest pause between two measurements.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Measuring a large cache takes long, so the pause after that is this many times as long as the measurement.
const PAUSE_FACTOR: u32 = 50;
/// An idle client still moves up to this many bytes between two samples.
const IDLE_BYTES: u64 = 8 << 10;
/// An unknown client has uploaded everything when it has been idle for this long.
const QUIET: Duration = Duration::from_secs(5);
/// Uploads have stalled when one is due and none is under way for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// An upload that moves no data for this long has lost its backend. Finishing a large object can take a while.
const SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Monitor {
    /// rclone's cache, and how long rclone holds a closed file back.
    cache: Option<(PathBuf, Duration)>,
    /// An unknown client may upload by `send`, which only its pod's network counts.
    counts_network: bool,
    progress: Progress,
}

/// rclone's unsent files at one moment.
#[derive(Clone, Copy, Default)]
struct Backlog {
    files: u32,
    bytes: u64,
    /// One of them is closed, and its write-back delay is over.
    any_is_due: bool,
    any_is_uploading: bool,
}

struct Progress {
    last_sample: Instant,
    /// The bytes that the client's processes had read and written by then.
    traffic: Traffic,
    last_busy: Instant,
    /// The bytes that they had written when they were last seen sending.
    sent: u64,
    /// For how long they have been idle since then.
    silent_for: Duration,
    last_progress: Instant,
}

impl Monitor {
    pub(super) fn new(cache: Option<(PathBuf, Duration)>) -> Self {
        let counts_network = cache.is_none() && std::env::var_os(OWN_NETWORK).is_some();
        Self { cache, counts_network, progress: Progress::new(Instant::now()) }
    }

    /// How long to wait after a measurement that `took` this long. Without a cache, only a busy node makes one slow,
    /// and a long pause would then hide that an unknown client has finished.
    pub(super) fn pause_after(&self, took: Duration) -> Duration {
        if self.cache.is_some() { SHORTEST_PAUSE.max(took * PAUSE_FACTOR) } else { SHORTEST_PAUSE }
    }

    pub(super) fn measure(&mut self) -> io::Result<Uploads> {
        let mut traffic = processes::traffic();
        if self.counts_network {
            traffic.written += processes::sent_on_network();
        }
        self.progress.count(traffic, Instant::now());
        Ok(match &self.cache {
            Some((cache, write_back)) => self.progress.of_rclone(read_backlog(cache, *write_back)?, Instant::now()),
            None => self.progress.of_unknown_client(),
        })
    }
}

impl Progress {
    fn new(now: Instant) -> Self {
        Self {
            last_sample: now,
            traffic: Traffic::default(),
            last_busy: now,
            sent: 0,
            silent_for: Duration::ZERO,
            last_progress: now,
        }
    }

    /// An attempt that cannot reach the backend still reads its file, for the checksum. So only sending is progress,
    /// and reading just stops the clock.
    fn count(&mut self, traffic: Traffic, now: Instant) {
        let moved = traffic.read.abs_diff(self.traffic.read) + traffic.written.abs_diff(self.traffic.written);
        if moved > IDLE_BYTES {
            self.last_busy = now;
        } else {
            self.silent_for += now - self.last_sample;
        }
        if traffic.written.abs_diff(self.sent) > IDLE_BYTES {
            self.sent = traffic.written;
            self.silent_for = Duration::ZERO;
        }
        self.traffic = traffic;
        self.last_sample = now;
    }

    fn of_unknown_client(&self) -> Uploads {
        let is_busy = self.last_sample - self.last_busy < QUIET;
        Uploads { files: is_busy.into(), ..Uploads::default() }
    }

    fn of_rclone(&mut self, backlog: Backlog, now: Instant) -> Uploads {
        if !backlog.any_is_due {
            self.silent_for = Duration::ZERO;
        }
        let is_sending = backlog.any_is_uploading && self.silent_for < SILENCE;
        if is_sending || !backlog.any_is_due {
            self.last_progress = now;
        }
        Uploads { files: backlog.files, bytes: backlog.bytes, stalled: now - self.last_progress > STALL_TIMEOUT }
    }
}

fn read_backlog(cache: &Path, write_back: Duration) -> io::Result<Backlog> {
    let unsent = rclone::unsent(cache)?;
    if unsent.is_empty() {
        return Ok(Backlog::default());
    }
    // If this fails, the next client is only more careful with these files.
    let _ = File::open(cache.join(RUNNING)).and_then(|marker| marker.set_modified(SystemTime::now()));
    let open = open_in(&cache.join(DATA));
    // rclone opens a file for writing on a pod's behalf, and only for reading when it uploads the file.
    let is_uploading = |file: &Unsent| open.get(&file.path) == Some(&Access::Read);
    let is_being_written = |file: &Unsent| open.get(&file.path) == Some(&Access::Write);
    let is_due = |file: &Unsent| !is_being_written(file) && file.recorded.elapsed().is_ok_and(|age| age > write_back);
    Ok(Backlog {
        files: unsent.len() as u32,
        bytes: unsent.iter().map(|file| file.version.size).sum(),
        any_is_due: unsent.iter().any(is_due),
        any_is_uploading: unsent.iter().any(is_uploading),
    })
}

/// The files below a directory that our processes have open, each with the least access that a descriptor has.
fn open_in(directory: &Path) -> BTreeMap<PathBuf, Access> {
    let mut open = BTreeMap::new();
    for link in processes::all().into_iter().flat_map(open_files::descriptors) {
        if let Ok(file) = fs::read_link(&link)
            && let Ok(path) = file.strip_prefix(directory)
            && let Some(access) = open_files::access_through(&link)
        {
            let least = open.entry(path.to_owned()).or_insert(access);
            *least = access.min(*least);
        }
    }
    open
}

#[cfg(test)]
mod tests {
    use super::*;

    const MUCH: u64 = 1 << 20;

    /// Samples once a second at these rates, and returns the first second at which `holds`, within ten minutes.
    fn first_second(read: u64, written: u64, holds: impl Fn(&mut Progress, Instant) -> bool) -> Option<u64> {
        let start = Instant::now();
        let mut progress = Progress::new(start);
        (1..600).find(|second| {
            let now = start + Duration::from_secs(*second);
            progress.count(Traffic { read: read * second, written: written * second }, now);
            holds(&mut progress, now)
        })
    }

    #[test]
    fn an_unknown_client_is_done_when_it_has_moved_little_for_five_seconds() {
        for (read, written, done_at) in [(0, 0, Some(5)), (100, 100, Some(5)), (MUCH, 0, None), (0, MUCH, None)] {
            let is_done = |progress: &mut Progress, _| progress.of_unknown_client().files == 0;
            assert_eq!(first_second(read, written, is_done), done_at, "{read} {written}");
        }
    }

    #[test]
    fn uploads_stall_only_when_one_is_due_and_nothing_is_sent() {
        for (case, any_is_due, any_is_uploading, read, written, stalls_at) in [
            ("still open, or held back", false, false, 0, 0, None),
            ("between two attempts", true, false, 0, MUCH, Some(6)),
            ("sending", true, true, 0, MUCH, None),
            ("sending very slowly", true, true, 0, 1000, None),
            ("reading for the checksum", true, true, MUCH, 0, None),
            ("waiting for a backend that has gone", true, true, 0, 0, Some(65)),
        ] {
            let backlog = Backlog { files: 1, bytes: 1, any_is_due, any_is_uploading };
            let has_stalled = |progress: &mut Progress, now| progress.of_rclone(backlog, now).stalled;
            assert_eq!(first_second(read, written, has_stalled), stalls_at, "{case}");
        }
    }
}
