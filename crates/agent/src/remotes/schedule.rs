//! When a client is reconciled again. Keepers and the mount table announce most changes. The timers here
//! are for what nothing announces: a container that appears, a server that comes back, a file that is closed.

use std::time::{Duration, Instant};

use crate::healing::{RESYNC, SOON};

/// Nothing tells us when a file is closed. Looking for open files takes at most a twentieth of the time.
const OPEN_FILES_POLL: Duration = Duration::from_millis(50);
const OPEN_FILES_POLL_FACTOR: u32 = 20;
/// The longest pause between attempts at a kernel mount that fails or is slow.
const KERNEL_RETRY: Duration = Duration::from_secs(5);
/// With the time that a slow server is given, a fault shows well within 30 s.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// An `open` that was under way at a swap has no descriptor yet by which we could see it. It gets this long.
const OPEN_GRACE: Duration = Duration::from_secs(5);
/// Many passes of repair fit into this. One pod's mount that cannot be repaired holds up other pods' calls no longer.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub(super) struct Schedule {
    /// When a repair last changed or missed something.
    disturbed_at: Option<Instant>,
    kernel_failing_since: Option<Instant>,
    /// Since when each repair has left a dead mount with others inside it.
    nested_left_since: Option<Instant>,
}

/// What one run of the job found.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub(super) has_repaired: bool,
    pub(super) is_unsettled: bool,
    pub(super) has_left_nested_mounts: bool,
    pub(super) kernel_mount_fails: bool,
    /// No keeper checks a mount that the kernel serves, and nothing announces that a client has stopped dying.
    pub(super) must_check: bool,
    /// A handover or a stalled upload waits for something that nothing announces.
    pub(super) must_poll: bool,
    pub(super) took: Duration,
}

impl Schedule {
    /// Whether a file may still be about to be opened in a mount that was just replaced.
    pub(super) fn was_just_disturbed(&self, now: Instant) -> bool {
        self.disturbed_at.is_some_and(|at| now - at < OPEN_GRACE)
    }

    /// Whether callers must go on waiting after this repair. Once they are released, the dead filesystem fails each
    /// lookup. If that is of a mount point, the kernel unmounts what is there, and no repair brings it back.
    pub(super) fn must_hold_callers(&self, has_left_nested_mounts: bool, now: Instant) -> bool {
        has_left_nested_mounts && self.nested_left_since.is_none_or(|since| now - since < LONGEST_HOLD)
    }

    /// For how long the kernel's mount has failed.
    pub(super) fn kernel_failing_for(&self, now: Instant) -> Duration {
        self.kernel_failing_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// A container that began before a swap may show itself after it, so look again, ever less often.
    pub(super) fn next_delay(&mut self, run: Run, now: Instant) -> Duration {
        if run.has_repaired || (run.is_unsettled && self.disturbed_at.is_none()) {
            self.disturbed_at = Some(now);
        }
        if !run.is_unsettled && self.disturbed_at.is_some_and(|at| now - at > RESYNC) {
            self.disturbed_at = None;
        }
        self.kernel_failing_since = if run.kernel_mount_fails { self.kernel_failing_since.or(Some(now)) } else { None };
        self.nested_left_since = if run.has_left_nested_mounts { self.nested_left_since.or(Some(now)) } else { None };
        // The hold may have ended since this run decided on it, so one more run follows its end.
        if self.nested_left_since.is_some_and(|since| now - since < LONGEST_HOLD + run.took) {
            return SOON;
        }

        let delay = match (self.kernel_failing_since, self.disturbed_at) {
            (Some(since), _) => ((now - since) / 2).clamp(SOON, KERNEL_RETRY),
            (None, Some(at)) => (now - at).clamp(SOON, RESYNC),
            (None, None) => RESYNC,
        };
        let delay = if run.must_check { delay.min(CHECK_INTERVAL) } else { delay };
        if run.must_poll { delay.min(OPEN_FILES_POLL.max(run.took * OPEN_FILES_POLL_FACTOR)) } else { delay }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_are_held_for_five_seconds_from_the_first_repair_that_leaves_nested_mounts() {
        let start = Instant::now();
        let mut schedule = Schedule::default();
        for (second, has_left_nested_mounts, is_held) in [
            (0, false, false),
            (9, true, true),
            (13, true, true),
            (14, true, false),
            (15, false, false),
            (16, true, true),
        ] {
            let now = start + Duration::from_secs(second);
            assert_eq!(schedule.must_hold_callers(has_left_nested_mounts, now), is_held, "at {second} s");
            let delay = schedule.next_delay(Run { has_left_nested_mounts, ..Run::default() }, now);
            assert_eq!(delay, if is_held { SOON } else { RESYNC }, "at {second} s");
        }
    }

    #[test]
    fn the_job_comes_back_soon_after_a_disturbance_and_ever_less_often() {
        let quiet = Run::default();
        let repaired = Run { has_repaired: true, ..quiet };
        let unsettled = Run { is_unsettled: true, ..quiet };
        let failing = Run { kernel_mount_fails: true, ..quiet };
        let polling = |millis| Run { must_poll: true, took: Duration::from_millis(millis), ..quiet };
        // Each step is a time in seconds, a run, and the delay after it in milliseconds.
        for (case, steps) in [
            ("a repair", vec![(0, quiet, 30_000), (1, repaired, 200), (4, quiet, 3_000), (40, quiet, 30_000)]),
            ("never settles", vec![(0, unsettled, 200), (2, unsettled, 2_000), (60, unsettled, 30_000)]),
            (
                "a server is away",
                vec![(0, failing, 200), (4, failing, 2_000), (60, failing, 5_000), (61, quiet, 30_000)],
            ),
            ("polling", vec![(0, polling(1), 50), (1, polling(100), 2_000)]),
        ] {
            let start = Instant::now();
            let mut schedule = Schedule::default();
            for (second, run, expected) in steps {
                let delay = schedule.next_delay(run, start + Duration::from_secs(second));
                assert_eq!(delay.as_millis(), expected, "{case}, at {second} s");
            }
        }
    }
}
