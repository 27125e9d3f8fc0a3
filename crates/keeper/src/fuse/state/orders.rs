//! What the keeper does at each of its agent's requests. A request that comes too late for the phase is
//! dropped: the agent sees the next report, and decides again.

use std::time::Duration;

use super::{Action, AfterPause, Phase, State};
use crate::{
    PROBE_INTERVAL,
    protocol::{Order, Role, Uploads},
};

/// A paused client goes on after this long if the agent says nothing, so that the agent's death stops no I/O.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// rclone's own longest wait between two attempts at an upload.
const LAST_RETRY: Duration = Duration::from_secs(300);

impl State {
    pub(super) fn on_order(&mut self, order: Order) {
        let is_paused = self.phase == Phase::Paused;
        let has_no_users = matches!(self.phase, Phase::BackingOff | Phase::Starting | Phase::TakingOver);
        match order {
            Order::Configure { hang_timeout, flush_period } => {
                self.hang_timeout = hang_timeout.map(Duration::from_secs);
                self.flush_period = Duration::from_secs(flush_period);
            }
            Order::LimitUploads { seconds } => self.upload_timeout = Duration::from_secs(seconds),
            Order::ConfigureFront { pause_timeout, most_remembered } => {
                self.pause_timeout = Duration::from_secs(pause_timeout);
                self.most_remembered = most_remembered;
            }
            Order::Release { below } => self.release(below),
            Order::Serve { alone } if self.report.role == Role::Standby => self.become_writer(alone),
            Order::Dismiss => self.dismiss(),
            Order::Recall if self.is_running() && self.dismissed_at.is_some() => {
                self.dismissed_at = None;
                self.report.flushing = false;
                self.report.serving = true;
            }
            Order::SetAside { in_use } => {
                if self.is_running() {
                    self.act(Action::SetAside { in_use });
                }
                // The agent waits for this count, so it rises even if nothing was done.
                self.report.asides += 1;
            }

            Order::Flush { must_upload } if self.is_running() && self.is_behind_front() => self.flush(must_upload),
            Order::GiveWay if self.phase == Phase::Flushed => self.give_way(),
            Order::Pause if self.phase == Phase::Running => self.act(Action::Pause),
            Order::Resume if is_paused => self.resume(),
            Order::GiveWay if is_paused => self.act(Action::CountCalls { then: AfterPause::GiveWay }),
            Order::Retry if is_paused => self.act(Action::CountCalls { then: AfterPause::Retry }),
            Order::GiveWay if has_no_users => self.give_way(),
            Order::Relieve if self.is_running() => {
                self.report.role = Role::Relieved;
                self.relieved_at.get_or_insert(self.now);
            }
            Order::Relieve if is_paused || has_no_users => self.give_way(),
            Order::End if self.is_running_or_paused() => {
                tracing::warn!("ending the client under its readers, for its successor");
                self.give_way();
            }
            _ => {}
        }
    }

    pub(super) fn on_paused(&mut self) {
        self.report.paused = true;
        self.enter(Phase::Paused, LONGEST_PAUSE);
    }

    pub(super) fn on_calls_counted(&mut self, is_idle: bool, then: AfterPause) {
        // The call may be the `close` of a file whose descriptor had gone when the agent looked. Ending the
        // client now would lose that file's writes.
        if !is_idle {
            return self.resume();
        }
        match then {
            AfterPause::GiveWay => self.give_way(),
            AfterPause::Retry => {
                tracing::warn!("starting the client again, for the files that it could not upload");
                self.retry_delay = LAST_RETRY.min(self.retry_delay * 2);
                self.start_again();
            }
        }
    }

    pub(super) fn on_files_set_aside(&mut self) {
        tracing::warn!("uploads have stalled, and their files are set aside for {:?}", self.retry_delay);
        self.report.set_aside = true;
        self.retry_at = self.now + self.retry_delay;
    }

    fn release(&mut self, below: u64) {
        let repaired = self.parked.extract_if(.., |parked| parked.generation < below);
        self.actions.extend(repaired.map(|parked| Action::Release { generation: parked.generation }));
        // A client that was killed is not to blame, so its next death need not wait. One that crashed backs off,
        // even if each repair succeeds.
        let is_fully_repaired = below >= self.report.generation && self.report.serving;
        if is_fully_repaired && self.was_killed {
            self.backoff = Duration::ZERO;
        }
    }

    fn become_writer(&mut self, is_alone: bool) {
        self.report.role = Role::Writer;
        self.is_alone = is_alone;
        match self.phase {
            Phase::Waiting => self.start(),
            Phase::Mounted => {
                self.serving_changed = self.now;
                self.search_leftovers();
            }
            // The search follows when the client has mounted.
            _ => {}
        }
    }

    pub(super) fn resume(&mut self) {
        self.act(Action::Resume);
        self.report.paused = false;
        self.enter(Phase::Running, PROBE_INTERVAL);
    }

    /// Ends the client for good. Only then is its cache left to the successor.
    pub(super) fn give_way(&mut self) {
        self.end_client();
        self.act(Action::ReleaseCache);
        self.report.role = Role::Relieved;
        self.report.uploads = Uploads::default();
        self.report.cache = None;
        self.report.front = None;
        self.enter(Phase::Waiting, PROBE_INTERVAL);
    }

    pub(super) fn dismiss(&mut self) {
        if self.phase == Phase::Paused {
            self.resume();
        }
        // No pod is left whose calls the front could hold.
        if self.is_flushing() {
            self.report.paused = false;
            self.enter(Phase::Running, PROBE_INTERVAL);
        }
        if self.is_running() {
            // The agent repeats its request, which must not start the flush period again.
            self.dismissed_at.get_or_insert(self.now);
            self.report.serving = false;
            self.report.flushing = true;
        } else if self.phase != Phase::Stopping {
            self.phase = Phase::Done;
        }
    }
}
