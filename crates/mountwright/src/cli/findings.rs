//! What a check has found, and what to do about it.

use std::{collections::HashSet, fmt};

use api::Problem;
use serde::Serialize;

use super::output::{BOLD, GREEN, RED, YELLOW, count, paint, plain};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something does not work.
    Error,
    /// Something will stop working, or wastes space.
    Warning,
    Ok,
}

/// What a pod needs for its storage, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    Pod,
    Scheduling,
    Claim,
    Class,
    Volume,
    Node,
    Pool,
    Device,
    Mount,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// As kubectl would name it, such as `node/a`.
    pub object: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
    /// If a walk from a pod or a claim has found it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Link>,
}

#[derive(Debug, Serialize)]
pub struct Findings {
    pub healthy: bool,
    pub findings: Vec<Finding>,
}

impl Finding {
    pub fn error(object: &str, message: impl AsRef<str>, cure: impl AsRef<str>) -> Self {
        Self { severity: Severity::Error, cure: Some(plain(cure.as_ref())), ..Self::ok(object, message) }
    }

    pub fn warning(object: &str, message: impl AsRef<str>, cure: impl AsRef<str>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(object, message, cure) }
    }

    pub fn ok(object: &str, message: impl AsRef<str>) -> Self {
        Self { severity: Severity::Ok, object: object.into(), message: plain(message.as_ref()), cure: None, link: None }
    }

    /// Worth knowing, but no problem: it leaves the cluster healthy.
    pub fn note(object: &str, message: impl AsRef<str>, cure: impl AsRef<str>) -> Self {
        Self { severity: Severity::Ok, ..Self::error(object, message, cure) }
    }

    /// From a problem that the controller or an agent has reported. `otherwise` is the cure if that knows none.
    pub fn reported(object: &str, problem: Problem, otherwise: impl AsRef<str>) -> Self {
        Self::error(object, problem.cause, problem.cure.as_deref().unwrap_or(otherwise.as_ref()))
    }

    pub fn at(self, link: Link) -> Self {
        Self { link: Some(link), ..self }
    }

    pub fn is_problem(&self) -> bool {
        self.severity != Severity::Ok
    }

    pub fn render(&self) -> String {
        let label = match self.severity {
            Severity::Error => paint(RED, "ERROR  "),
            Severity::Warning => paint(YELLOW, "WARNING"),
            Severity::Ok => paint(GREEN, "ok     "),
        };
        let cure = self.cure.as_ref().map(|cure| format!("         cure: {cure}\n")).unwrap_or_default();
        let link = self.link.map(|link| format!("[{link}] ")).unwrap_or_default();
        format!("{label}  {link}{}: {}\n{cure}", paint(BOLD, &self.object), self.message)
    }
}

impl Findings {
    /// The worst come first.
    pub fn new(mut findings: Vec<Finding>) -> Self {
        // Many walks can end at one node or class.
        let mut seen = HashSet::new();
        findings.retain(|finding| seen.insert((finding.object.clone(), finding.message.clone())));
        findings.sort_by_key(|finding| finding.severity);
        Self { healthy: !findings.iter().any(Finding::is_problem), findings }
    }

    pub fn render(&self) -> String {
        let verdict = match self.findings.iter().filter(|finding| finding.is_problem()).count() {
            0 => "All is well.".into(),
            problems => format!("Found {}.", count(problems, "problem")),
        };
        format!("{}\n{verdict}\n", self.findings.iter().map(Finding::render).collect::<String>())
    }
}
