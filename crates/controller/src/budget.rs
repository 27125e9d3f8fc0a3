//! Shares something limited between namespaces, such as one part of a StorageNode. A namespace may hold no more
//! than what stays free. Alone it gets half, and some is always left for a namespace that has nothing yet.

use std::collections::HashMap;

use serde::Serialize;

// etcd refuses an object above 1.5 MiB. These three leave 576 KiB for the pools and the agent's status.
/// For a StorageNode's `spec.remotes` and `spec.pods`.
pub(crate) const MOUNT_BYTES: usize = 384 << 10;
/// For its `spec.exports`.
pub(crate) const EXPORT_BYTES: usize = 192 << 10;
/// For its `spec.directories`.
pub(crate) const DIRECTORY_BYTES: usize = 384 << 10;

pub(crate) struct Budget {
    free: usize,
    held: HashMap<String, usize>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self { free: limit, held: HashMap::new() }
    }

    /// For a node's FUSE clients, or for its NFS servers. A namespace that has all it may of both still leaves
    /// a third of the node's pods to others.
    pub(crate) fn of_helpers(max_pods: usize) -> Self {
        Self::new(max_pods / 3 * 2)
    }

    pub(crate) fn free(&self) -> usize {
        self.free
    }

    /// Whether the namespace may have `amount` more.
    pub(crate) fn allows(&self, namespace: &str, amount: usize) -> bool {
        let held = self.held.get(namespace).copied().unwrap_or_default();
        amount == 0 || self.free.checked_sub(amount).is_some_and(|left| held + amount <= left)
    }

    /// Counts `amount` against the namespace, allowed or not. What is in use already is never taken away,
    /// so count all of that first.
    pub(crate) fn charge(&mut self, namespace: &str, amount: usize) {
        self.free = self.free.saturating_sub(amount);
        *self.held.entry(namespace.into()).or_default() += amount;
    }
}

/// What a value adds to a list in an object.
pub(crate) fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len() + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn take_all(budget: &mut Budget, namespace: &str) -> usize {
        let mut taken = 0;
        while budget.allows(namespace, 1) {
            budget.charge(namespace, 1);
            taken += 1;
        }
        taken
    }

    #[test]
    fn each_greedy_namespace_gets_half_of_what_the_others_left() {
        let mut budget = Budget::new(128);
        assert_eq!(["a", "b", "c", "a"].map(|namespace| take_all(&mut budget, namespace)), [64, 32, 16, 0]);
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn what_is_allowed_never_uses_up_the_budget(requests in prop::collection::vec(("a|b|c", 1..400usize), 0..60)) {
            let mut budget = Budget::new(1000);
            let mut total = 0;
            for (namespace, amount) in requests {
                if budget.allows(&namespace, amount) {
                    budget.charge(&namespace, amount);
                    total += amount;
                    prop_assert!(total + amount <= 1000);
                }
            }
        }
    }
}
