//! The `Ready` condition, which every kind lists first.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

pub const READY: &str = "Ready";

/// What a check found, before it is stamped with a generation and a time.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// `None` if there was nothing to check.
    pub ready: Option<bool>,
    pub reason: &'static str,
    pub message: String,
}

impl Verdict {
    pub fn ready(reason: &'static str, message: impl Into<String>) -> Self {
        Self { ready: Some(true), reason, message: message.into() }
    }

    pub fn not_ready(reason: &'static str, message: impl Into<String>) -> Self {
        Self { ready: Some(false), reason, message: message.into() }
    }

    /// The conditions that say this. They equal `previous` when nothing has changed.
    pub fn into_conditions(self, generation: Option<i64>, previous: &[Condition]) -> Vec<Condition> {
        vec![self.into_condition(READY, generation, previous)]
    }

    pub fn into_condition(self, kind: &str, generation: Option<i64>, previous: &[Condition]) -> Condition {
        let status = self.ready.map_or("Unknown", |ready| if ready { "True" } else { "False" });
        let unchanged = previous.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message,
            observed_generation: generation,
            last_transition_time: unchanged
                .map_or_else(|| Time(jiff::Timestamp::now()), |old| old.last_transition_time.clone()),
        }
    }
}

pub fn ready(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.type_ == READY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut old = Verdict::ready("Fine", "").into_conditions(Some(1), &[]);
        old[0].last_transition_time = Time(jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(Verdict::ready("Fine", "").into_conditions(Some(1), &old), old);
        let failed = Verdict::not_ready("Broken", "").into_conditions(Some(1), &old);
        assert_ne!(failed[0].last_transition_time, old[0].last_transition_time);
    }
}
