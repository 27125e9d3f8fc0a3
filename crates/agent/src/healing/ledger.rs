//! The node's account of its repairs, for the StorageNode's status.

use std::{collections::BTreeMap, time::Duration};

use api::node_repairs::{FailingRepair, PastRepair, RECENT_REPAIRS, Repairs};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;

use super::pass::Outcome;

#[derive(Default)]
pub(crate) struct Ledger {
    done: Mutex<Repairs>,
    /// By the client's name, or by the path of another driver's mount.
    failing: Mutex<BTreeMap<String, FailingRepair>>,
}

impl Ledger {
    /// Enters a pass over the mounts of `key`. Returns whether that changed the report.
    pub(crate) fn enter(&self, key: &str, what: &str, outcome: &Outcome, took: Duration) -> bool {
        let pods = outcome.pods.values().filter(|pod| pod.repaired > 0).count() as u32;
        if pods > 0 {
            let mut done = self.done.lock();
            // The API server keeps whole seconds.
            let at = Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default());
            done.count += 1;
            done.recent.push(PastRepair { of: what.into(), at, pods, milliseconds: took.as_millis() as u32 });
            if done.recent.len() > RECENT_REPAIRS {
                done.recent.remove(0);
            }
        }
        let problem = outcome.pods.values().find_map(|pod| pod.problems.first());
        let now = problem.map(|problem| FailingRepair { of: what.into(), problem: problem.clone() });
        let mut failing = self.failing.lock();
        let changed = failing.remove(key) != now;
        failing.extend(now.map(|now| (key.into(), now)));
        changed || pods > 0
    }

    /// Drops the failures of what is gone. Returns whether there were any.
    pub(crate) fn forget(&self, is_gone: impl Fn(&str) -> bool) -> bool {
        self.failing.lock().extract_if(.., |key, _| is_gone(key)).count() > 0
    }

    pub(crate) fn report(&self) -> Repairs {
        let failing = self.failing.lock().values().cloned().collect();
        Repairs { failing, ..self.done.lock().clone() }
    }
}
