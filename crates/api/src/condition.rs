//! Conditions. Every kind lists `Ready` first.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Problem;

pub const READY: &str = "Ready";

/// Kubernetes' usual condition, with one more field for the cure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    #[serde(rename = "type")]
    pub type_: String,
    /// True, False or Unknown.
    pub status: String,
    /// One word for programs that says why.
    pub reason: String,
    /// The same for people. If something is wrong: the cause, then the cure.
    pub message: String,
    /// The cure by itself, where one is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
    /// The object's generation that was checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// When `status` last changed.
    pub last_transition_time: Time,
}

impl Condition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }

    /// What the condition says, read as a problem.
    pub fn to_problem(&self) -> Problem {
        Problem::from_status(self.reason.clone(), &self.message, self.cure.as_deref())
    }
}

/// What a check found, before it is stamped with a generation and a time.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// `None` if there was nothing to check.
    pub ready: Option<bool>,
    pub reason: Cow<'static, str>,
    pub message: String,
    pub cure: Option<String>,
}

impl From<Problem> for Verdict {
    fn from(problem: Problem) -> Self {
        Self { ready: Some(false), message: problem.to_string(), reason: problem.reason, cure: problem.cure }
    }
}

impl Verdict {
    pub fn ready(reason: &'static str, message: impl Into<String>) -> Self {
        Self { ready: Some(true), reason: reason.into(), message: message.into(), cure: None }
    }

    pub fn unchecked(reason: &'static str, message: impl Into<String>) -> Self {
        Self { ready: None, ..Self::ready(reason, message) }
    }

    /// The conditions that say this. They equal `previous` when nothing has changed.
    pub fn into_conditions(self, generation: Option<i64>, previous: &[Condition]) -> Vec<Condition> {
        vec![self.into_condition(READY, generation, previous)]
    }

    pub fn into_condition(self, kind: &str, generation: Option<i64>, previous: &[Condition]) -> Condition {
        let status = match self.ready {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let unchanged = previous.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: self.reason.into(),
            message: self.message,
            cure: self.cure,
            observed_generation: generation,
            last_transition_time: unchanged
                .map_or_else(|| Time(jiff::Timestamp::now()), |old| old.last_transition_time.clone()),
        }
    }
}

pub fn ready(conditions: &[Condition]) -> Option<&Condition> {
    conditions.iter().find(|condition| condition.type_ == READY)
}

pub fn is_ready(conditions: &[Condition]) -> bool {
    ready(conditions).is_some_and(Condition::is_true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut old = Verdict::ready("Fine", "").into_conditions(Some(1), &[]);
        old[0].last_transition_time = Time(jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(Verdict::ready("Fine", "").into_conditions(Some(1), &old), old);
        let failed = Verdict::from(Problem::new("Broken", "")).into_conditions(Some(1), &old);
        assert_ne!(failed[0].last_transition_time, old[0].last_transition_time);
    }
}
