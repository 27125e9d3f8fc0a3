//! Which nodes have fallen silent. Kubernetes takes 40 s or more to call a node not Ready, and its pods may have
//! been without their storage all that time. Kubelet renews a Lease four times in that span.

use std::{collections::HashMap, time::Duration};

use api::NodeName;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use runtime::Cached;
use tokio::time::Instant;

pub(super) const NAMESPACE: &str = "kube-node-lease";

#[derive(Debug, PartialEq)]
pub(super) struct Heartbeat {
    pub(super) node: NodeName,
    /// By the node's clock.
    sent: Timestamp,
    /// Two renewals have been missed after this long.
    patience: Duration,
}

impl Cached for Heartbeat {
    type Source = Lease;

    fn from_source(lease: Lease) -> Option<Self> {
        let spec = lease.spec?;
        let duration = Duration::from_secs(spec.lease_duration_seconds?.try_into().ok()?);
        Some(Self { node: NodeName(lease.metadata.name?), sent: spec.renew_time?.0, patience: duration * 3 / 5 })
    }
}

#[derive(Default)]
pub(super) struct Silences(HashMap<NodeName, Heard>);

struct Heard {
    /// By the node's clock.
    sent: Timestamp,
    /// When by our clock the next heartbeat is overdue.
    due: Instant,
    is_silent: bool,
}

impl Silences {
    /// The age of the first heartbeat that we see is known only by two clocks. So it counts for no more than still
    /// leaves a live node the time for its next.
    pub(super) fn hear(&mut self, beat: &Heartbeat, now: Instant, clock: Timestamp) {
        let age = match self.0.get(&beat.node) {
            Some(last) if last.sent == beat.sent => return,
            Some(_) => Duration::ZERO,
            None => Duration::try_from(clock.duration_since(beat.sent)).unwrap_or_default().min(beat.patience / 2),
        };
        self.0.insert(beat.node.clone(), Heard { sent: beat.sent, due: now + beat.patience - age, is_silent: false });
    }

    pub(super) fn forget(&mut self, node: &NodeName) {
        self.0.remove(node);
    }

    /// Call it when the API server has confirmed that there is no later heartbeat. Our watch may only have stalled.
    pub(super) fn confirm(&mut self, node: &NodeName, now: Instant) {
        self.0.entry(node.clone()).and_modify(|last| last.is_silent = last.due <= now);
    }

    pub(super) fn is_silent(&self, node: &NodeName) -> bool {
        self.0.get(node).is_some_and(|last| last.is_silent)
    }

    /// Zero for a node whose heartbeat is overdue.
    pub(super) fn time_left(&self, node: &NodeName, now: Instant) -> Option<Duration> {
        self.0.get(node).map(|last| last.due.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_silent_after_two_missed_renewals_however_wrong_its_clock_is() {
        let clock = Timestamp::from_second(10_000).unwrap();
        let now = Instant::now();
        let node = NodeName("n".into());
        for (sent, expected) in [(&[9_997][..], 21), (&[0], 12), (&[20_000], 24), (&[0, 10], 24), (&[0, 0], 12)] {
            let mut silences = Silences::default();
            for second in sent {
                let sent = Timestamp::from_second(*second).unwrap();
                silences.hear(&Heartbeat { node: node.clone(), sent, patience: Duration::from_secs(24) }, now, clock);
            }
            assert_eq!(silences.time_left(&node, now), Some(Duration::from_secs(expected)), "{sent:?}");
            for (second, is_silent) in [(expected - 1, false), (expected, true)] {
                assert!(!silences.is_silent(&node));
                silences.confirm(&node, now + Duration::from_secs(second));
                assert_eq!(silences.is_silent(&node), is_silent);
            }
        }
    }
}
