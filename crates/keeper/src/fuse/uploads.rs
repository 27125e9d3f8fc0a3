//! Following what a client has yet to upload. rclone's cache says that. Of an unknown client we see only
//! whether its processes still move data.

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
    processes::Traffic,
};

use crate::{
    protocol::Uploads,
    rclone::{self, DATA, RUNNING},
};

/// So few bytes are a client's idle chatter.
const CHATTER: u64 = 8 << 10;
/// An unknown client has uploaded everything when it has only chattered for this long.
const QUIET: Duration = Duration::from_secs(5);
/// Uploads have stalled when one is due and none is under way for this long.
const PATIENCE: Duration = Duration::from_secs(5);
/// An upload that moves no data for this long has lost its backend. Finishing a large object can take a while.
const SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Monitor {
    /// rclone's cache, and how long it holds a closed file back.
    cache: Option<(PathBuf, Duration)>,
    /// An unknown client may upload by `send`, which only its pod's network counts.
    counts_network: bool,
    last_look: Instant,
    /// The bytes that its processes had read and written by then.
    traffic: Traffic,
    last_busy: Instant,
    /// What they had written when that last was more than chatter, and for how long they have done nothing since.
    sent: u64,
    silent_for: Duration,
    last_upload: Instant,
}

impl Monitor {
    pub(super) fn new(cache: Option<(PathBuf, Duration)>) -> Self {
        let now = Instant::now();
        let counts_network = cache.is_none() && std::env::var_os(OWN_NETWORK).is_some();
        Self {
            cache,
            counts_network,
            last_look: now,
            traffic: Traffic::default(),
            last_busy: now,
            sent: 0,
            silent_for: Duration::ZERO,
            last_upload: now,
        }
    }

    /// An attempt that cannot reach the backend still reads its file, for the checksum. So only sending is progress,
    /// and reading just stops the clock.
    fn count_traffic(&mut self) {
        let mut traffic = host::processes::traffic();
        if self.counts_network {
            traffic.written += host::processes::sent_on_network();
        }
        let before = std::mem::replace(&mut self.traffic, traffic);
        let since_last_look = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        if self.traffic.read.abs_diff(before.read) + self.traffic.written.abs_diff(before.written) > CHATTER {
            self.last_busy = Instant::now();
        } else {
            self.silent_for += since_last_look;
        }
        if self.traffic.written.abs_diff(self.sent) > CHATTER {
            (self.sent, self.silent_for) = (self.traffic.written, Duration::ZERO);
        }
    }

    pub(super) fn look(&mut self) -> io::Result<Uploads> {
        self.count_traffic();
        let Some((cache, write_back)) = &self.cache else {
            return Ok(Uploads { files: (self.last_busy.elapsed() < QUIET).into(), ..Uploads::default() });
        };

        let unsent = rclone::unsent(cache)?;
        if !unsent.is_empty() {
            // If this fails, the next client is only more careful with these files.
            let _ = File::open(cache.join(RUNNING)).and_then(|marker| marker.set_modified(SystemTime::now()));
        }
        let open = if unsent.is_empty() { BTreeMap::new() } else { open_in(&cache.join(DATA)) };
        // rclone opens a file for writing on a pod's behalf, and only for reading when it uploads it.
        let is_uploading = unsent.iter().any(|file| open.get(&file.path) == Some(&Access::Read));
        let is_due = |file: &rclone::Unsent| {
            open.get(&file.path) != Some(&Access::Write) && file.recorded.elapsed().is_ok_and(|age| age > *write_back)
        };
        let any_is_due = unsent.iter().any(is_due);
        if !any_is_due {
            self.silent_for = Duration::ZERO;
        }
        if !any_is_due || (is_uploading && self.silent_for < SILENCE) {
            self.last_upload = Instant::now();
        }
        Ok(Uploads {
            files: unsent.len() as u32,
            bytes: unsent.iter().map(|file| file.version.size).sum(),
            stalled: self.last_upload.elapsed() > PATIENCE,
        })
    }
}

/// The files below a directory that our processes have open, each with the least access that one has.
fn open_in(directory: &Path) -> BTreeMap<PathBuf, Access> {
    let mut open = BTreeMap::new();
    for link in host::processes::all().into_iter().flat_map(open_files::descriptors) {
        let path = fs::read_link(&link).ok().and_then(|file| Some(file.strip_prefix(directory).ok()?.to_owned()));
        if let Some((path, access)) = path.zip(open_files::access_through(&link)) {
            open.entry(path).and_modify(|known: &mut Access| *known = access.min(*known)).or_insert(access);
        }
    }
    open
}

/// Whether a client that no pod has needed for `waited` may be stopped. What it then leaves unsent is kept.
pub(super) fn may_stop(uploads: Uploads, waited: Duration, flush_period: Duration, timeout: Duration) -> bool {
    waited >= flush_period && (uploads.files == 0 || uploads.stalled || waited >= flush_period + timeout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_stops_after_its_flush_period_and_its_uploads_but_within_its_timeout() {
        for (files, stalled, waited, expected) in [
            (0, false, 9, false),
            (0, false, 10, true),
            (1, false, 10, false),
            (1, false, 69, false),
            (1, false, 70, true),
            (1, true, 2, false),
            (1, true, 10, true),
        ] {
            let [waited, flush_period, timeout] = [waited, 10, 60].map(Duration::from_secs);
            let uploads = Uploads { files, bytes: 0, stalled };
            assert_eq!(may_stop(uploads, waited, flush_period, timeout), expected, "{uploads:?} after {waited:?}");
        }
    }
}
