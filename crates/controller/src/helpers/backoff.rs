//! How long a helper that kubelet has rejected or evicted stays before it is replaced. Meanwhile its status says
//! why it does not run.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Helper;

const FIRST: Duration = Duration::from_secs(5);
/// A node that has room again gets its helper within this.
const LAST: Duration = Duration::from_secs(60);

/// Of one node, by the name of the client.
#[derive(Default)]
pub(super) struct Backoff(HashMap<String, Attempt>);

struct Attempt {
    helper_uid: String,
    delay: Duration,
    due: Instant,
}

impl Backoff {
    /// Returns the time that each ended helper has yet to stay, by its client. The first of a client stays for none.
    pub(super) fn update(&mut self, helpers: &[Arc<Helper>], now: Instant) -> HashMap<String, Duration> {
        // A client whose last failure is long past starts afresh.
        self.0.retain(|_, attempt| now < attempt.due + LAST);
        let mut waits = HashMap::new();
        for helper in helpers.iter().filter(|helper| helper.ended && !helper.terminating) {
            let last = self.0.get(&helper.client);
            if last.is_none_or(|last| last.helper_uid != helper.revision.uid) {
                let delay = last.map_or(Duration::ZERO, |last| (last.delay * 2).clamp(FIRST, LAST));
                let attempt = Attempt { helper_uid: helper.revision.uid.clone(), delay, due: now + delay };
                self.0.insert(helper.client.clone(), attempt);
            }
            let due = self.0[&helper.client].due;
            if due > now {
                waits.insert(helper.client.clone(), due - now);
            }
        }
        waits
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{cluster::testing::cached, helpers::pod::CLIENT};

    #[test]
    fn the_first_failure_is_replaced_at_once_and_each_next_one_later() {
        let mut backoff = Backoff::default();
        let mut now = Instant::now();
        let mut wait = |uid: u64, now| {
            let pod = json!({"metadata": {"uid": uid.to_string(), "labels": {CLIENT: "c"}},
                "spec": {"nodeName": "n", "containers": []}, "status": {"phase": "Failed"}});
            backoff.update(&[Arc::new(cached(pod))], now).get("c").map_or(0, Duration::as_secs)
        };
        for (uid, seconds) in (0..).zip([0, 5, 10, 20, 40, 60, 60]) {
            assert_eq!(wait(uid, now), seconds);
            now += Duration::from_secs(seconds);
            assert_eq!(wait(uid, now), 0);
        }
        assert_eq!(wait(9, now + LAST), 0);
    }
}
