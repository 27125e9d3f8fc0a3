//! What the keeper of a FUSE client does when its agent says so. An order that comes too late for the phase
//! is dropped: the agent sees the next report, and decides again.

use std::time::{Duration, Instant};

use super::{Keeper, Phase};
use crate::{
    PROBE_INTERVAL,
    protocol::{Order, Role, Uploads},
};

/// The client goes on after this long if the agent says nothing, so that the agent's death stops no I/O.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// rclone's own longest wait between two attempts at an upload.
const LAST_RETRY: Duration = Duration::from_secs(300);

impl Keeper {
    pub(super) fn obey(&mut self, order: Order) {
        let has_no_users = matches!(self.phase, Phase::BackingOff | Phase::Starting | Phase::Checking);
        match order {
            Order::Configure { hang_timeout, flush_period } => {
                self.hang_timeout = hang_timeout.map(Duration::from_secs);
                self.flush_period = Duration::from_secs(flush_period);
            }
            Order::LimitUploads { seconds } => self.upload_timeout = Duration::from_secs(seconds),
            Order::Release { below } => self.release(below),
            Order::Serve { alone } if self.report.role == Role::Standby => self.take_over(alone),
            Order::Recall if self.is_running() && self.dismissed.is_some() => {
                (self.dismissed, self.report.flushing, self.report.serving) = (None, false, true);
            }
            Order::Pause if self.phase == Phase::Idle && self.client.as_ref().is_some_and(|client| client.pause()) => {
                self.report.paused = true;
                self.enter(Phase::Paused, LONGEST_PAUSE);
            }
            Order::Resume if self.phase == Phase::Paused => self.resume(),
            Order::SetAside { in_use } => {
                if self.is_running() {
                    self.set_aside(&in_use);
                }
                self.report.asides += 1;
            }
            // It may be the `close` of a file whose descriptor had gone when the agent looked.
            Order::GiveWay | Order::Retry if self.phase == Phase::Paused && self.has_a_call() => self.resume(),
            Order::GiveWay if self.phase == Phase::Paused || has_no_users => self.give_way(),
            Order::Retry if self.phase == Phase::Paused => {
                tracing::warn!("starting the client again, for the files that it could not upload");
                self.retry_delay = LAST_RETRY.min(self.retry_delay * 2);
                self.end_client();
                self.turned = Instant::now();
                self.start();
            }
            Order::Relieve if self.is_running() => {
                self.report.role = Role::Relieved;
                self.relieved.get_or_insert_with(Instant::now);
            }
            Order::Relieve if self.phase == Phase::Paused || has_no_users => self.give_way(),
            Order::End if self.is_running() || self.phase == Phase::Paused => {
                tracing::warn!("ending the client under its readers, for its successor");
                self.give_way();
            }
            Order::Dismiss => self.dismiss(),
            _ => {}
        }
    }

    fn has_a_call(&self) -> bool {
        self.client.as_ref().is_some_and(|client| !client.is_idle())
    }

    pub(super) fn set_aside(&mut self, in_use: &[String]) {
        match self.caches.as_mut().map_or(Ok(false), |caches| caches.set_aside(in_use)) {
            Ok(true) => {
                tracing::warn!("uploads have stalled, and their files are set aside for {:?}", self.retry_delay);
                (self.report.set_aside, self.retry_at) = (true, Instant::now() + self.retry_delay);
            }
            Ok(false) => {}
            Err(error) => tracing::warn!(%error, "cannot set aside the files whose uploads have stalled"),
        }
    }

    fn release(&mut self, below: u64) {
        self.releases.retain(|release| !release.is_finished());
        let freed = self.parked.extract_if(.., |(generation, ..)| *generation < below);
        self.releases.extend(freed.filter_map(|(_, connection, _)| connection.release()));
        if below >= self.report.generation && self.report.serving && self.was_killed {
            self.backoff = Duration::ZERO;
        }
    }

    fn take_over(&mut self, alone: bool) {
        (self.report.role, self.is_alone) = (Role::Writer, alone);
        match self.phase {
            Phase::Waiting => self.start(),
            Phase::Mounted => {
                self.turned = Instant::now();
                self.check_leftovers();
            }
            _ => {}
        }
    }

    pub(super) fn resume(&mut self) {
        self.client.iter().for_each(|client| client.resume());
        self.report.paused = false;
        self.enter(Phase::Idle, PROBE_INTERVAL);
    }

    /// Ends the client for good, and leaves its cache to the successor.
    pub(super) fn give_way(&mut self) {
        self.end_client();
        self.caches.iter_mut().for_each(|caches| caches.release());
        (self.report.role, self.report.uploads, self.report.cache) = (Role::Relieved, Uploads::default(), None);
        self.enter(Phase::Waiting, PROBE_INTERVAL);
    }

    pub(super) fn dismiss(&mut self) {
        if self.phase == Phase::Paused {
            self.resume();
        }
        if self.is_running() {
            self.dismissed.get_or_insert_with(Instant::now);
            (self.report.serving, self.report.flushing) = (false, true);
        } else if self.phase != Phase::Stopping {
            self.phase = Phase::Done;
        }
    }
}
