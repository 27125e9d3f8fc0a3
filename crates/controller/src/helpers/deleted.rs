//! The helpers that are still there long after their deletion. The agent tells their keepers to retire, because a keeper
//! can miss kubelet's one signal: the kernel drops it while the keeper starts, and an image may name another signal.

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};

use super::Helper;

/// Time for kubelet to hear of the deletion. Until it has, it restarts a keeper that exits.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug, Default, PartialEq)]
pub(super) struct Overdue {
    pub(super) uids: Vec<String>,
    /// When the next helper joins them.
    pub(super) next_in: Option<Duration>,
}

pub(super) fn overdue(helpers: &[Arc<Helper>], now: Timestamp) -> Overdue {
    let mut overdue = Overdue::default();
    for helper in helpers {
        let Some(deleted_at) = helper.deleted_at else { continue };
        let left = PATIENCE - now.duration_since(deleted_at);
        if left.is_positive() {
            overdue.next_in = overdue.next_in.into_iter().chain([left.unsigned_abs()]).min();
        } else {
            overdue.uids.push(helper.revision.uid.clone());
        }
    }
    overdue.uids.sort();
    overdue
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{cluster::testing::cached, helpers::pod::CLIENT};

    #[test]
    fn a_helper_is_overdue_30_seconds_after_its_deletion_however_long_its_grace_period_is() {
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let helper = |(uid, deleted_ago, grace): (&str, Option<i64>, i64)| {
            let end_of_grace = deleted_ago.map(|ago| now + SignedDuration::from_secs(grace - ago));
            let metadata = json!({"uid": uid, "labels": {CLIENT: "c"}, "deletionTimestamp": end_of_grace,
                "deletionGracePeriodSeconds": grace});
            Arc::new(cached(json!({"metadata": metadata, "spec": {"nodeName": "n", "containers": []}})))
        };
        let year = 365 * 24 * 3600;
        let helpers = [
            ("stays", None, year),
            ("old", Some(9000), 3600),
            ("new", Some(1), year),
            ("due", Some(30), year),
            ("next", Some(25), 0),
        ];
        assert_eq!(
            overdue(&helpers.map(helper), now),
            Overdue { uids: vec!["due".into(), "old".into()], next_in: Some(Duration::from_secs(5)) }
        );
    }
}
