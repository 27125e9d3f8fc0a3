//! What is wrong and what to do about it, in the one form that conditions, Events and `doctor` share.

use std::{borrow::Cow, fmt};

/// The annotation in which an Event has its cure by itself.
pub const CURE: &str = "mountwright.dev/cure";
/// The reason given to an object that asks for more than one tenant may have.
pub const LIMIT_EXCEEDED: &str = "LimitExceeded";

/// Stands between the cause and the cure in a message.
const SEPARATOR: &str = "; ";

/// Its `Display` is the message that people read: the cause, then the cure.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    /// One CamelCase word for programs, as in a condition or an Event.
    pub reason: Cow<'static, str>,
    /// What is wrong.
    pub cause: String,
    /// What the reader can do about it, where we know.
    pub cure: Option<String>,
}

impl Problem {
    pub fn new(reason: &'static str, cause: impl Into<String>) -> Self {
        Self { reason: reason.into(), cause: cause.into(), cure: None }
    }

    /// Reads a problem back from a status. A status stores the whole message for people, and the cure
    /// again in a field of its own.
    pub fn from_status(reason: impl Into<Cow<'static, str>>, message: &str, cure: Option<&str>) -> Self {
        let parts = cure.and_then(|cure| Some((message.strip_suffix(cure)?.strip_suffix(SEPARATOR)?, cure)));
        match parts {
            Some((cause, cure)) => Self { reason: reason.into(), cause: cause.into(), cure: Some(cure.into()) },
            None => Self { reason: reason.into(), cause: message.into(), cure: None },
        }
    }

    /// The values of a status's two fields `problem` and `cure`.
    pub fn to_status(problem: Option<&Self>) -> (Option<String>, Option<String>) {
        (problem.map(Self::to_string), problem.and_then(|problem| problem.cure.clone()))
    }

    pub fn with_cure(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }

    /// Adds a cure, unless a more exact one is known already.
    pub fn or_cure(self, cure: impl Into<String>) -> Self {
        if self.cure.is_some() { self } else { self.with_cure(cure) }
    }

    /// The same problem as another object reports it.
    pub fn with_reason(self, reason: &'static str) -> Self {
        Self { reason: reason.into(), ..self }
    }

    /// Puts `context` and a colon before the cause.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { cause: format!("{context}: {}", self.cause), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        match &self.cure {
            Some(cure) => write!(f, "{SEPARATOR}{cure}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Problem {}

/// An error that knows its cure. Its `Display` gives only the cause, so show people its [`Explain::problem`].
pub trait Explain: fmt::Display {
    fn cure(&self) -> Option<String>;

    fn problem(&self, reason: &'static str) -> Problem {
        Problem { reason: reason.into(), cause: self.to_string(), cure: self.cure() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_comes_back_from_a_status_whatever_its_text_holds() {
        for problem in [
            Problem::new("Failed", "mkfs said: no space; giving up"),
            Problem::new("Failed", "mkfs said: no space; giving up").with_cure("free some; or ask for less"),
        ] {
            let (message, cure) = Problem::to_status(Some(&problem));
            assert_eq!(Problem::from_status("Failed", &message.unwrap(), cure.as_deref()), problem);
        }
    }

    #[test]
    fn a_cure_that_belongs_to_another_message_is_left_out() {
        assert_eq!(Problem::from_status("Failed", "new", Some("old cure")), Problem::new("Failed", "new"));
    }
}
