//! NFS. `plan` works out every export from the ReadWriteMany volumes in use and from the NFSShares. This module
//! carries the plan out: the servers' helper pods, their Services, the StorageNodes' exports and each share's status.

mod objects;
mod plan;
mod pod_label;
mod servers;
mod services;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use api::{NFSShare, NodeName, Problem, condition, storage_node::StorageNodeSpec};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use parking_lot::Mutex;
use runtime::{
    ApiError, Client, Listeners, Queue,
    events::{RECHECK, Recorder},
};

use self::objects::View;
pub(crate) use self::plan::Plan;
use crate::{
    cluster::Node,
    feature::{Feature, PARALLEL_JOBS, Setup},
    helpers::{HelperUser, Helpers, Wanted},
    metrics::{Metric, Samples},
    storage_nodes::{Part, StorageNodes},
};

/// Lets a burst of changes share one plan. It is short, because a pod waits for several plans in a row.
const AT_ONCE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    Plan,
    /// Write or delete the Service of this name.
    Service(String),
    /// Write the status of the NFSShare with this key.
    Status(String),
}

pub(crate) struct Shares {
    view: View,
    plan: Mutex<Arc<Plan>>,
    /// Why a Service could not be written, by its name.
    refused_services: Mutex<BTreeMap<String, Problem>>,
    mount_listeners: Listeners<NodeName>,
    client: Client,
    events: Arc<Recorder>,
    helpers: Arc<Helpers>,
    storage_nodes: Arc<StorageNodes>,
    queue: Queue<Job>,
}

impl Feature for Shares {
    const METRICS: &'static [Metric<Self>] = &[
        Metric::new(
            "mountwright_exports",
            &["node"],
            "NFS servers, for shares and for ReadWriteMany claims",
            |shares| shares.view.cluster.sample_nodes(|node| Some(node.spec.exports.len() as f64)),
        ),
        Metric::new("mountwright_shares", &["ready"], "NFSShares, by whether they are Ready", Self::sample_shares),
    ];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![NFSShare::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let helpers = setup.feature::<Helpers>();
        let shares = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone(), setup.config.clone(), helpers.pods.clone()),
            plan: Mutex::default(),
            refused_services: Mutex::default(),
            mount_listeners: Listeners::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            helpers,
            storage_nodes: setup.feature(),
            queue: Queue::default(),
        });
        shares.helpers.register(shares.clone());
        shares.storage_nodes.register(shares.clone());
        shares.listen();
        // A StorageNode that was written from an empty plan would lose its exports.
        let planner = shares.clone();
        setup.wiring.before_jobs(move || planner.replan());
        setup.wiring.jobs(&shares, &shares.queue, PARALLEL_JOBS, Self::run);
        pod_label::start(setup, shares.view.shares.clone());
        shares
    }
}

impl Part for Shares {
    fn fill(&self, node: &Node, spec: &mut StorageNodeSpec) {
        spec.exports = self.plan().exports_on(&node.name).map(|export| export.spec.clone()).collect();
    }
}

impl HelperUser for Shares {
    fn wanted_helpers(&self, node: &Node) -> Vec<Wanted> {
        servers::wanted(&self.plan(), &node.name, &self.view.helpers.on_node(&node.name), &self.view.config)
    }
}

impl Shares {
    pub(crate) fn plan(&self) -> Arc<Plan> {
        self.plan.lock().clone()
    }

    /// Calls `listener` when the plan changes one of a node's mounts of ReadWriteMany volumes.
    pub(crate) fn on_mount_change<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: fn(&Owner, &NodeName),
    ) {
        self.mount_listeners.add(owner, listener);
    }

    fn listen(self: &Arc<Self>) {
        let view = &self.view;
        let cluster = &view.cluster;
        cluster.on_node_change(self, Self::replan_soon);
        cluster.on_storage_node_change(self, Self::replan_soon);
        cluster.namespaces.on_change(self, Self::replan_soon);
        cluster.pending_claims.on_change(self, Self::replan_soon);
        cluster.claims.on_change(self, |shares, claim| {
            if claim.volume != claim.volume_name {
                shares.replan_soon(claim);
            }
        });
        cluster.volumes.on_change(self, Self::replan_soon);
        cluster.pods.on_change(self, Self::replan_soon);
        view.helpers.on_change(self, Self::replan_soon);
        view.shares.on_change(self, |shares, share| {
            shares.replan_soon(share);
            shares.queue.add(Job::Status(share.key()));
        });
        view.services.on_change(self, |shares, service| {
            shares.replan_soon(service);
            shares.queue.add(Job::Service(service.revision.name.clone()));
        });
    }

    fn replan_soon<Cause>(&self, _: &Cause) {
        self.queue.add_within(Job::Plan, AT_ONCE);
    }

    async fn run(self: Arc<Self>, job: Job) -> Result<(), ApiError> {
        match job {
            Job::Plan => {
                self.replan();
                Ok(())
            }
            Job::Service(name) => self.write_service(&name).await,
            Job::Status(key) => self.write_status(&key).await,
        }
    }

    /// Makes a new plan, and queues whatever differs from the old one.
    fn replan(&self) {
        let old = self.plan();
        let new = Arc::new(plan::plan(&self.view, &old, &self.refused_services.lock()));
        *self.plan.lock() = new.clone();
        for name in changed_keys(&old.exports, &new.exports) {
            for export in [&old, &new].into_iter().filter_map(|plan| plan.exports.get(name)) {
                self.storage_nodes.wake(&export.node);
                self.helpers.wake(&export.node);
            }
        }
        for (node, _) in changed_keys(&old.mounts, &new.mounts) {
            self.mount_listeners.notify(node);
        }
        for name in changed_keys(&old.services, &new.services) {
            self.queue.add(Job::Service(name.clone()));
        }
        for key in changed_keys(&old.statuses, &new.statuses) {
            self.queue.add(Job::Status(key.clone()));
        }
        for (claim, problem) in &new.refused_claims {
            self.events.record(claim.clone(), problem.clone());
            self.queue.add_within(Job::Plan, RECHECK);
        }
    }

    fn sample_shares(&self) -> Samples {
        let mut samples = Samples::from([true, false].map(|ready| (vec![ready.to_string()], 0.0)));
        for share in self.view.shares.all() {
            let is_ready = share.object.status.as_ref().is_some_and(|status| condition::is_ready(&status.conditions));
            samples.push((vec![is_ready.to_string()], 1.0));
        }
        samples
    }
}

fn changed_keys<'a, K: Ord, V: PartialEq>(old: &'a BTreeMap<K, V>, new: &'a BTreeMap<K, V>) -> BTreeSet<&'a K> {
    old.keys().chain(new.keys()).filter(|key| old.get(key) != new.get(key)).collect()
}
