//! Cron expressions, always in UTC. These functions read no clock.

use croner::Cron;
use jiff::{Timestamp, tz::TimeZone};

#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidSchedule {
    #[error("the schedule {0:?} is not valid: {1}")]
    Syntax(String, croner::errors::CronError),
    #[error("the schedule {0:?} never comes")]
    NeverComes(String),
}

/// Kubernetes keeps no fractions.
pub(crate) fn whole_seconds(at: Timestamp) -> Timestamp {
    Timestamp::from_second(at.as_second()).unwrap_or(at)
}

pub(crate) fn parse_schedule(text: &str) -> Result<Cron, InvalidSchedule> {
    let schedule: Cron = text.parse().map_err(|error| InvalidSchedule::Syntax(text.into(), error))?;
    match next_after(&schedule, Timestamp::UNIX_EPOCH) {
        Some(_) => Ok(schedule),
        None => Err(InvalidSchedule::NeverComes(text.into())),
    }
}

pub(crate) fn next_after(schedule: &Cron, moment: Timestamp) -> Option<Timestamp> {
    let next = schedule.find_next_occurrence(&whole_seconds(moment).to_zoned(TimeZone::UTC), false);
    next.ok().map(|next| next.timestamp())
}

/// The last time that is not after `moment`.
pub(crate) fn latest(schedule: &Cron, moment: Timestamp) -> Option<Timestamp> {
    let latest = schedule.find_previous_occurrence(&whole_seconds(moment).to_zoned(TimeZone::UTC), true);
    latest.ok().map(|latest| latest.timestamp())
}
