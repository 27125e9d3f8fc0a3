//! Which of a claim's good snapshots the rules keep. A rule counts only the periods that have a snapshot, so a time
//! in which none was taken makes none expire.

use std::collections::BTreeSet;

use api::protection_schedule::Keep;
use jiff::{Timestamp, tz::TimeZone};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// 1970 began on a Thursday.
const DAYS_SINCE_MONDAY: i64 = 3;

/// The newest is always among them.
pub(super) fn kept(times: &BTreeSet<Timestamp>, keep: Keep) -> BTreeSet<Timestamp> {
    type Period = fn(Timestamp) -> i64;
    let rules: [(u32, Period); 5] = [
        (keep.last.max(1), |time| time.as_second()),
        (keep.hourly, |time| time.as_second() / HOUR),
        (keep.daily, |time| time.as_second() / DAY),
        (keep.weekly, |time| (time.as_second() / DAY + DAYS_SINCE_MONDAY) / 7),
        (keep.monthly, |time| {
            let date = time.to_zoned(TimeZone::UTC).date();
            i64::from(date.year()) * 12 + i64::from(date.month())
        }),
    ];
    let newest_of_each = |(count, period): (u32, Period)| {
        let mut newest = Vec::from_iter(times.iter().rev().copied());
        newest.dedup_by_key(|time| period(*time));
        newest.into_iter().take(count as usize)
    };
    rules.into_iter().flat_map(newest_of_each).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_rule_keeps_the_newest_of_its_periods() {
        // The sixth of January 2030 is a Sunday.
        let all = ["2029-12-31T23:00", "2030-01-06T10:00", "2030-01-06T23:30", "2030-01-07T00:00", "2030-01-07T00:30"];
        let times = all.map(|time| format!("{time}Z").parse::<Timestamp>().unwrap());
        let none = Keep::default();
        for (keep, expected) in [
            (Keep { last: 2, ..none }, &[3, 4][..]),
            (Keep { hourly: 3, ..none }, &[1, 2, 4]),
            (Keep { daily: 9, ..none }, &[0, 2, 4]),
            (Keep { weekly: 9, ..none }, &[2, 4]),
            (Keep { monthly: 2, ..none }, &[0, 4]),
            (Keep { last: 2, monthly: 2, ..none }, &[0, 3, 4]),
            (none, &[4]),
        ] {
            assert_eq!(kept(&times.into(), keep), expected.iter().map(|index| times[*index]).collect(), "{keep:?}");
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn pruning_after_each_run_keeps_what_pruning_once_would(
            gaps in prop::collection::vec(1..40 * HOUR, 1..60),
            counts in prop::array::uniform5(0..4u32),
        ) {
            let [last, hourly, daily, weekly, monthly] = counts;
            let keep = Keep { last, hourly, daily, weekly, monthly };
            let mut all = BTreeSet::new();
            let mut left = BTreeSet::new();
            let mut time = Timestamp::UNIX_EPOCH;
            for gap in gaps {
                time += jiff::SignedDuration::from_secs(gap);
                all.insert(time);
                left.insert(time);
                left = kept(&left, keep);
                prop_assert!(left.contains(&time));
            }
            prop_assert_eq!(left, kept(&all, keep));
        }
    }
}
