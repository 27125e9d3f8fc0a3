//! When a client that no pod needs is stopped, and whether that may lose writes.

use std::time::{Duration, Instant};

use api::fuse_client::Writes;

use super::{Action, Phase, State};
use crate::protocol::Uploads;

/// From SIGTERM to SIGKILL, for a client that is no longer needed.
pub(super) const STOP_DEADLINE: Duration = Duration::from_secs(30);
/// How long a client that has been relieved goes on serving the files that are open in it.
pub(super) const RELIEVED_LIFE: Duration = Duration::from_secs(3600);

impl State {
    pub(super) fn is_no_longer_needed(&self) -> bool {
        let has_flushed = self.dismissed_at.is_some_and(|dismissed_at| self.has_flushed(dismissed_at));
        let has_served_its_readers = self.relieved_at.is_some_and(|since| self.since(since) >= RELIEVED_LIFE);
        has_flushed || has_served_its_readers
    }

    /// A dismissed client runs for its flush period, and then until its uploads end, stall or time out.
    pub(super) fn has_flushed(&self, dismissed_at: Instant) -> bool {
        let waited = self.since(dismissed_at);
        let uploads_are_over =
            self.uploads_since(dismissed_at).is_some_and(|uploads| uploads.files == 0 || uploads.stalled);
        let has_timed_out = waited >= self.flush_period + self.upload_timeout;
        waited >= self.flush_period && ((uploads_are_over && !self.report.is_recovering()) || has_timed_out)
    }

    /// `None` if the last measurement began earlier, because that may have missed the last write.
    pub(super) fn uploads_since(&self, dismissed_at: Instant) -> Option<Uploads> {
        // Such a client has uploaded a file when `close` returns, and is never measured.
        let is_never_behind = self.report.writes == Writes::AtClose;
        if is_never_behind || self.uploads_measured >= dismissed_at { Some(self.report.uploads) } else { None }
    }

    /// What rclone leaves unsent is kept. An unknown client's writes are safe only if it was seen to be quiet.
    pub(super) fn may_lose_uploads(&self) -> bool {
        let Some(dismissed_at) = self.dismissed_at else { return false };
        let was_seen_quiet = self.uploads_since(dismissed_at).is_some_and(|uploads| uploads.files == 0);
        self.report.writes == Writes::Unknown && !was_seen_quiet
    }

    pub(super) fn stop(&mut self) {
        // Our hold on the connection would keep the client's unmount waiting.
        self.drop_connection();
        self.report.serving = false;
        self.act(Action::Terminate);
        self.enter(Phase::Stopping, STOP_DEADLINE);
    }
}
