//! The rules that differ for a client behind a front. Pods feel its death only as a pause, so it is never slowed down.
//! And it can make way while files are open: the front holds all calls, and the client stores what it has.

use std::time::{Duration, Instant};

use api::fuse_client::Writes;

use super::{Phase, SLOW, State};
use crate::{
    fuse::front_link::Wanted,
    protocol::{Role, Uploads},
};

/// A client that has served for this long has recovered.
const RECOVERY: Duration = Duration::from_secs(30);
/// Pods' calls wait meanwhile, so this limits the back-off of a client that has served before.
pub(super) const LONGEST_BACKOFF: Duration = Duration::from_secs(1);
/// If the agent does not take the flushed client away by then, it is started again, so that the agent's death stops no I/O.
const LONGEST_FLUSHED: Duration = Duration::from_secs(5);

impl State {
    pub(super) fn is_behind_front(&self) -> bool {
        self.report.behind_front.is_some()
    }

    pub(in super::super) fn wanted_of_front(&self) -> Wanted {
        Wanted {
            settings: front::protocol::Settings {
                pause_timeout: self.pause_timeout.as_secs(),
                most_remembered: self.most_remembered,
                flush_period: self.flush_period.as_secs(),
            },
            is_hung: self.is_hung(),
            holds_calls: self.is_flushing(),
            is_writer: self.report.role == Role::Writer,
            is_quiet: self.report.uploads.files == 0 && self.uploads_measured > self.serving_changed,
        }
    }

    fn is_hung(&self) -> bool {
        matches!(self.phase, Phase::Probing { since } if self.since(since) >= SLOW)
    }

    pub(super) fn is_flushing(&self) -> bool {
        matches!(self.phase, Phase::Holding { .. } | Phase::Uploading { .. } | Phase::Flushed)
    }

    pub(super) fn forget_old_deaths(&mut self) {
        if self.is_running() && self.since(self.serving_changed) >= RECOVERY {
            self.report.deaths = 0;
        }
    }

    /// With `must_upload`, the successor would not find this client's unsent files.
    pub(super) fn flush(&mut self, must_upload: bool) {
        if self.is_hung() {
            // It would never answer. To the front this is a crash.
            return self.give_way();
        }
        // After that the client is ended as it is, and the front repeats the writes. But rclone may have to fetch all of
        // a large file as it closes it, and the front may have forgotten that file's writes.
        let has_large_files = self.report.writes == Writes::Cached && !self.report.uploads.are_few();
        let patience = if has_large_files { self.upload_timeout } else { self.pause_timeout };
        self.enter(Phase::Holding { must_upload }, patience);
        if self.report.front.is_none() {
            self.on_flushed(None);
        }
    }

    /// `uploads` are rclone's, with the files that the front has just closed.
    pub(super) fn on_flushed(&mut self, uploads: Option<Uploads>) {
        let Phase::Holding { must_upload } = self.phase else { return };
        self.enter(Phase::Uploading { since: self.now, must_upload }, self.flush_period + self.upload_timeout);
        if let Some(uploads) = uploads {
            self.on_uploads(self.now, uploads);
        }
    }

    /// Call it at each tick.
    pub(super) fn advance_flush(&mut self) {
        if let Phase::Uploading { since, must_upload } = self.phase
            && self.may_end(since, must_upload)
        {
            self.await_successor();
        }
    }

    /// Calls wait only while an upload makes progress. What is left then is in the front's memory or in rclone's cache.
    fn may_end(&self, since: Instant, must_upload: bool) -> bool {
        match self.report.writes {
            Writes::AtClose => true,
            Writes::Unknown => self.has_flushed(since),
            Writes::Cached => self
                .uploads_since(since)
                .is_some_and(|uploads| uploads.files == 0 || uploads.stalled || (uploads.are_few() && !must_upload)),
        }
    }

    pub(super) fn await_successor(&mut self) {
        self.report.paused = true;
        self.enter(Phase::Flushed, LONGEST_FLUSHED);
    }
}
