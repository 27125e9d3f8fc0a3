//! When to fetch the next credential. These functions read no clock.

use api::names::digest;
use croner::Cron;
use jiff::{SignedDuration, Timestamp};

use crate::{cluster::CredentialRecord, cron::next_after};

/// A credential that lasts only seconds must not make us hammer its service.
const SHORTEST_PAUSE: SignedDuration = SignedDuration::from_secs(1);
const LONGEST_RETRY: SignedDuration = SignedDuration::from_mins(5);

/// After 50 to 60% of its life, which leaves much time for failures. The share follows from the record,
/// so every controller arrives at the same.
pub(super) fn renewal(record: &CredentialRecord, schedule: Option<&Cron>) -> Timestamp {
    let jitter = i32::from_str_radix(&digest(&record.fingerprint)[..4], 16).unwrap_or(0) % 100;
    let pause = (record.rotated_at.duration_until(record.expires_at) / 1000 * (500 + jitter)).max(SHORTEST_PAUSE);
    let scheduled = schedule.and_then(|schedule| next_after(schedule, record.rotated_at));
    scheduled.into_iter().fold(record.rotated_at + pause, Timestamp::min)
}

/// The pause doubles, but shrinks again as the credential nears its end.
pub(super) fn retry(failures: u32, expiry: Option<Timestamp>, now: Timestamp) -> Timestamp {
    let doubled = SHORTEST_PAUSE * 2i32.pow(failures.clamp(1, 16) - 1);
    let longest = expiry.filter(|expiry| *expiry > now).map_or(LONGEST_RETRY, |expiry| now.duration_until(expiry) / 4);
    now + doubled.min(longest).clamp(SHORTEST_PAUSE, LONGEST_RETRY)
}

/// A Job that has failed waits for half as long as it has been failing.
pub(super) fn job_retry(rotated_at: Timestamp, failed_at: Timestamp) -> Timestamp {
    failed_at + (rotated_at.duration_until(failed_at) / 2).clamp(SHORTEST_PAUSE, LONGEST_RETRY)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cron::parse_schedule;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn record(from: i64, life: i64) -> CredentialRecord {
        CredentialRecord {
            rotated_at: at(from),
            expires_at: at(from + life),
            fingerprint: from.to_string(),
            source: String::new(),
            request: None,
        }
    }

    #[test]
    fn a_schedule_can_only_bring_a_rotation_forward() {
        let schedule = parse_schedule("17 */8 * * *").unwrap();
        assert_eq!(renewal(&record(17 * 60, 86_400), Some(&schedule)), at(8 * 3600 + 17 * 60));
        assert_eq!(renewal(&record(17 * 60, 3600), Some(&schedule)), renewal(&record(17 * 60, 3600), None));
    }

    #[test]
    fn a_schedule_that_is_wrong_or_never_comes_is_refused() {
        for text in ["61 * * * *", "* * * * funday", "*/0 * * * *", "0 0 30 2 *"] {
            assert!(parse_schedule(text).is_err(), "{text}");
        }
    }

    #[test]
    fn retries_slow_down_but_not_past_the_expiry() {
        assert_eq!([1, 2, 5, 99].map(|failures| retry(failures, None, at(0)).as_second()), [1, 2, 16, 300]);
        assert_eq!(retry(99, Some(at(40)), at(0)), at(10));
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn renewal_leaves_two_fifths_of_the_life(from in 0..4_000_000_000i64, life in 10..40_000_000i64) {
            let pause = renewal(&record(from, life), None).as_second() - from;
            prop_assert!((life / 2..=life * 3 / 5).contains(&pause));
        }
    }
}
