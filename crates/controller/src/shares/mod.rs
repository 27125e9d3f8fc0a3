//! NFS. `plan` works out every export from ReadWriteMany volumes in use and from NFSShares. The other
//! modules carry that out: `servers`, `services`, the nodes' `mounts`, and each share's `status`.

pub(crate) mod mounts;
mod plan;
pub(crate) mod pod_label;
pub(crate) mod servers;
pub(crate) mod services;
pub(crate) mod status;

use std::{collections::BTreeSet, sync::Arc};

use api::selector::Selector;

pub(crate) use self::plan::Plan;
use crate::{Controller, Job};

pub struct ShareSettings {
    /// An image of Mountwright, for the servers.
    pub image: String,
    /// Merged over a server's pod.
    pub pod_template: serde_json::Value,
    pub lease_seconds: u32,
    /// Where NFSShares are served.
    pub allowed_namespaces: Selector,
    /// The clients of the shares that pods' labels ask for. Empty: the label is ignored.
    pub pod_label_clients: Vec<String>,
}

impl Controller {
    pub(crate) fn share_plan(&self) -> Arc<Plan> {
        self.share_plan.lock().clone()
    }

    /// Makes a new plan, and wakes whatever it concerns. It must run before any node's spec is
    /// written, or that would withdraw the node's exports.
    pub(crate) fn replan_shares(&self) {
        let old = self.share_plan();
        let new = Arc::new(Plan::make(self, &old));
        *self.share_plan.lock() = new.clone();
        let both = || [(&old, &new), (&new, &old)].into_iter();
        let changed = both().flat_map(|(one, other)| {
            one.exports
                .iter()
                .filter(|(name, export)| other.exports.get(*name) != Some(export))
                .map(|(_, export)| export)
        });
        let nodes: BTreeSet<_> = changed.flat_map(|export| export.users.keys().chain([&export.node])).collect();
        nodes.into_iter().for_each(|node| self.remotes_changed(node));
        for (one, other) in both() {
            let changed = one.services.iter().filter(|(name, service)| other.services.get(*name) != Some(service));
            changed.for_each(|(name, _)| self.queue.add(Job::Service(name.clone())));
        }
        new.shares.keys().for_each(|key| self.queue.add(Job::Share(key.clone())));
    }
}
