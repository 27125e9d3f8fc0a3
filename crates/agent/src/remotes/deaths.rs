//! Tells a mount that died from one that we replaced on purpose, and single deaths from a crash loop.

use std::time::{Duration, Instant};

use api::{Problem, node_remotes::reason};
use host::DeviceNumber;

/// A client that has served for this long has recovered.
const RECOVERY: Duration = Duration::from_secs(30);
/// This many deaths with no recovery between them are a loop.
const LOOP: u32 = 3;

#[derive(Clone, Default)]
pub(super) struct Deaths {
    /// The filesystems whose clients we have told to make way.
    retired: Vec<DeviceNumber>,
    /// The last filesystem that pods were given.
    served: Option<DeviceNumber>,
    /// Whether that one took over from a retired one.
    is_planned: bool,
    /// How many deaths in a row there have been, and when the last was.
    run: Option<(u32, Instant)>,
}

impl Deaths {
    pub(super) fn retire(&mut self, device: DeviceNumber) {
        if !self.retired.contains(&device) {
            self.retired.push(device);
        }
    }

    pub(super) fn note_first(&mut self, live: DeviceNumber) {
        self.served.get_or_insert(live);
    }

    /// Call it at each run of the job in which a mount is `live`. Returns whether that mount came by plan.
    pub(super) fn observe(&mut self, live: DeviceNumber, has_users: bool, old_one_serves: bool, now: Instant) -> bool {
        let Some(old) = self.served.replace(live).filter(|old| *old != live) else {
            return self.is_planned || old_one_serves;
        };
        self.is_planned = old_one_serves || self.retired.contains(&old);
        self.retired.clear();
        if !self.is_planned && has_users {
            self.run = Some((self.in_a_row(now) + 1, now));
        }
        self.is_planned
    }

    fn in_a_row(&self, now: Instant) -> u32 {
        self.run.filter(|(_, last)| now - *last < RECOVERY).map_or(0, |(count, _)| count)
    }

    pub(super) fn is_recent(&self, now: Instant) -> bool {
        self.in_a_row(now) > 0
    }

    pub(super) fn crash_loop(&self, now: Instant) -> Option<Problem> {
        crash_loop(self.in_a_row(now), "open files fail")
    }
}

/// `effect` is what pods feel of each death.
pub(super) fn crash_loop(in_a_row: u32, effect: &str) -> Option<Problem> {
    let cause = format!("the client keeps dying within {RECOVERY:?} of its start, and each time {effect}");
    let cure = "read its helper's log for the cause, and raise its memory limit if it is killed";
    (in_a_row >= LOOP).then(|| Problem::new(reason::CRASH_LOOP, cause).with_cure(cure))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(minor: u32) -> DeviceNumber {
        DeviceNumber { major: 0, minor }
    }

    #[test]
    fn three_quick_deaths_are_a_loop_which_ends_when_a_client_lasts() {
        for (pause, is_loop) in [(2, true), (29, true), (30, false)] {
            let mut deaths = Deaths::default();
            let mut now = Instant::now();
            for minor in 0..=3 {
                assert_eq!(deaths.crash_loop(now), None);
                now += Duration::from_secs(pause);
                assert!(!deaths.observe(device(minor), true, false, now));
            }
            assert_eq!(deaths.crash_loop(now).is_some(), is_loop, "{pause}");
            assert!(deaths.is_recent(now) && !deaths.is_recent(now + RECOVERY));
        }
    }

    #[test]
    fn a_swap_that_we_asked_for_is_no_death_but_the_next_one_is() {
        let now = Instant::now();
        let mut deaths = Deaths::default();
        deaths.observe(device(1), true, false, now);
        deaths.retire(device(1));
        assert!(deaths.observe(device(2), true, false, now));
        assert!(deaths.observe(device(2), true, false, now), "a container that shows itself late");
        assert!(deaths.observe(device(3), true, true, now), "an agent that has restarted knows of no order");
        assert!(!deaths.observe(device(4), false, false, now));
        assert!(!deaths.is_recent(now));
        assert!(!deaths.observe(device(1), true, false, now));
        assert!(deaths.is_recent(now));
    }
}
