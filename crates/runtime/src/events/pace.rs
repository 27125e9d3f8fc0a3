//! Which of one object's Events are written, and when. It reads no clock and calls no API.

use std::{borrow::Cow, collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{Notice, REPEAT_AFTER};

const MOST_IN_A_WINDOW: usize = 5;
/// A minute, and a second for the rounding of an Event's time.
const WINDOW: Duration = Duration::from_secs(61);
/// Past this many different warnings, an old one may be written again.
const MOST_REMEMBERED: usize = 256;

#[derive(Default)]
pub(super) struct Pace {
    /// The warnings that the object has been given, and that are not worth repeating yet.
    warned: VecDeque<Warning>,
    /// When its last Events were written.
    written: VecDeque<Instant>,
    /// What waits for its turn, oldest first. Only the latest are kept, because they say how things stand.
    waiting: VecDeque<Notice>,
    pub(super) has_timer: bool,
}

struct Warning {
    reason: Cow<'static, str>,
    gist: u64,
    at: Instant,
}

impl Pace {
    /// Returns whether the notice is news.
    pub(super) fn offer(&mut self, notice: Notice, now: Instant) -> bool {
        let gist = notice.gist();
        self.warned.retain(|warning| now - warning.at < REPEAT_AFTER);
        if notice.warning {
            if self.warned.iter().any(|warning| warning.gist == gist) {
                return false;
            }
            self.warned.truncate(MOST_REMEMBERED - 1);
            self.warned.push_front(Warning { reason: notice.reason.clone(), gist, at: now });
        }
        self.waiting.retain(|earlier| earlier.gist() != gist);
        if self.waiting.len() == MOST_IN_A_WINDOW
            && let Some(dropped) = self.waiting.pop_front()
        {
            self.forget_lost(dropped.gist());
        }
        self.waiting.push_back(notice);
        true
    }

    /// The next notice to write, if its turn has come.
    pub(super) fn take(&mut self, now: Instant) -> Option<Notice> {
        self.written.retain(|at| now - *at < WINDOW);
        if self.written.len() == MOST_IN_A_WINDOW {
            return None;
        }
        let notice = self.waiting.pop_front()?;
        self.written.push_back(now);
        Some(notice)
    }

    /// When [`Self::take`] has more.
    pub(super) fn next_turn(&self) -> Option<Instant> {
        self.written.front().filter(|_| !self.waiting.is_empty()).map(|oldest| *oldest + WINDOW)
    }

    pub(super) fn forget_lost(&mut self, gist: u64) {
        self.warned.retain(|warning| warning.gist != gist);
    }

    pub(super) fn forget_ended(&mut self, reason: &str) {
        self.warned.retain(|warning| warning.reason != reason);
    }

    /// Whether it holds nothing that still matters.
    pub(super) fn is_spent(&self, now: Instant) -> bool {
        self.waiting.is_empty()
            && self.written.iter().all(|at| now - *at >= WINDOW)
            && self.warned.iter().all(|warning| now - warning.at >= REPEAT_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use api::Problem;
    use proptest::prelude::*;

    use super::*;

    fn warning(cause: &str) -> Notice {
        Problem::new("Broken", cause).into()
    }

    #[test]
    fn a_warning_is_news_again_once_its_fault_has_ended_or_its_event_may_expire() {
        let now = Instant::now();
        let mut pace = Pace::default();
        assert!(pace.offer(warning("a"), now));
        assert!(!pace.offer(warning("a"), now + REPEAT_AFTER / 2));
        assert!(pace.offer(warning("b"), now));
        pace.forget_ended("Broken");
        assert!(pace.offer(warning("a"), now));
        assert!(pace.offer(warning("a"), now + REPEAT_AFTER));
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_minute_has_more_than_five_and_the_last_word_is_never_lost(pauses in prop::collection::vec(0..20u64, 1..200)) {
            let mut now = Instant::now();
            let mut pace = Pace::default();
            let mut written = Vec::new();
            for (index, pause) in pauses.iter().enumerate() {
                now += Duration::from_secs(*pause);
                pace.offer(warning(&format!("fault{index}")), now);
                written.extend(std::iter::from_fn(|| pace.take(now)).map(|notice| (now, notice)));
            }
            while let Some(turn) = pace.next_turn() {
                written.extend(std::iter::from_fn(|| pace.take(turn)).map(|notice| (turn, notice)));
            }
            prop_assert!(written.windows(6).all(|six| six[5].0 - six[0].0 > Duration::from_secs(60)));
            prop_assert_eq!(&written.last().unwrap().1, &warning(&format!("fault{}", pauses.len() - 1)));
        }
    }
}
