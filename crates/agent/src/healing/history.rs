//! The repairs since the agent started, and those that are failing, for the StorageNode's status.

use std::collections::BTreeMap;

use api::node_repairs::{FailingRepair, PastRepair, RECENT_REPAIRS, Repairs};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Subject, pass::Outcome};

/// A failure lists no more of its pods than this, to keep the status small.
const LISTED_PODS: usize = 16;

#[derive(Default)]
pub(super) struct History {
    count: u32,
    recent: Vec<PastRepair>,
    /// By the subject's key.
    failing: BTreeMap<String, FailingRepair>,
}

impl History {
    /// Records a pass. Returns whether that changed the report.
    pub(super) fn record(&mut self, subject: &Subject, outcome: &Outcome, now: Timestamp) -> bool {
        let pods = outcome.pods.values().filter(|pod| pod.repaired > 0 && !subject.is_planned).count() as u32;
        if pods > 0 {
            // The API server keeps whole seconds.
            let at = Time(Timestamp::from_second(now.as_second()).unwrap_or_default());
            let milliseconds = subject.outage.as_millis() as u32;
            self.count += 1;
            self.recent.push(PastRepair { of: subject.title.into(), at, pods, milliseconds });
            if self.recent.len() > RECENT_REPAIRS {
                self.recent.remove(0);
            }
        }
        let problem = outcome.pods.values().find_map(|pod| pod.problems.first());
        let failed = outcome.pods.iter().filter(|(_, pod)| !pod.problems.is_empty()).take(LISTED_PODS);
        let failed = failed.map(|(uid, _)| uid.clone()).collect();
        let failure =
            problem.map(|problem| FailingRepair { of: subject.title.into(), problem: problem.clone(), pods: failed });
        let failure_changed = self.failing.remove(subject.key) != failure;
        if let Some(failure) = failure {
            self.failing.insert(subject.key.into(), failure);
        }
        failure_changed || pods > 0
    }

    /// Drops the failures of what is gone. Returns whether there were any.
    pub(super) fn forget(&mut self, is_gone: impl Fn(&str) -> bool) -> bool {
        self.failing.extract_if(.., |key, _| is_gone(key)).count() > 0
    }

    pub(super) fn report(&self) -> Repairs {
        Repairs { count: self.count, recent: self.recent.clone(), failing: self.failing.values().cloned().collect() }
    }
}
