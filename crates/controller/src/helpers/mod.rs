//! One helper pod for each FUSE client, NFS server and end of a transfer. Features register what they want; this module knows
//! none of them. Deleting a helper is always safe: its keeper serves on until its users have gone or another
//! helper has taken them over.

mod backoff;
mod deleted;
mod plan;
pub(crate) mod pod;
mod priority;
mod running;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use api::{NodeName, Problem, builtin::has_ended, storage_node::StorageNodeSpec};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use parking_lot::Mutex;
use runtime::{ApiError, Client, Queue};
use serde_json::json;
use tokio::time::Instant;

use self::{backoff::Backoff, plan::Action};
pub(crate) use self::{
    plan::Wanted,
    running::{Helper, HelperPods},
};
use crate::{
    cluster::{Cluster, Node},
    config::Config,
    feature::{Feature, PARALLEL_JOBS, REFUSAL_RETRY, Setup},
    storage_nodes::{Part, StorageNodes},
};

/// A feature that needs helper pods.
pub(crate) trait HelperUser: Send + Sync {
    fn wanted_helpers(&self, node: &Node) -> Vec<Wanted>;
}

pub(crate) struct Helpers {
    pub(crate) pods: Arc<HelperPods>,
    client: Client,
    cluster: Arc<Cluster>,
    config: Arc<Config>,
    storage_nodes: Arc<StorageNodes>,
    users: Mutex<Vec<Arc<dyn HelperUser>>>,
    backoffs: Mutex<BTreeMap<NodeName, Backoff>>,
    queue: Queue<NodeName>,
}

impl Feature for Helpers {
    fn start(setup: &mut Setup) -> Arc<Self> {
        let helpers = Arc::new(Self {
            pods: Arc::new(HelperPods::new(&mut setup.wiring, &setup.config.namespace)),
            client: setup.client.clone(),
            cluster: setup.cluster.clone(),
            config: setup.config.clone(),
            storage_nodes: setup.feature(),
            users: Mutex::default(),
            backoffs: Mutex::default(),
            queue: Queue::default(),
        });
        setup.cluster.on_node_change(&helpers, Self::wake);
        setup.cluster.on_storage_node_change(&helpers, Self::wake);
        helpers.pods.cache.on_change(&helpers, |helpers, helper| {
            helpers.wake(&helper.node);
            helpers.storage_nodes.wake(&helper.node);
        });
        helpers.storage_nodes.register(helpers.clone());
        setup.wiring.jobs(&helpers, &helpers.queue, PARALLEL_JOBS, Self::reconcile);
        helpers
    }
}

impl Part for Helpers {
    fn fill(&self, node: &Node, spec: &mut StorageNodeSpec) {
        let overdue = deleted::overdue(&self.pods.on_node(&node.name), Timestamp::now());
        spec.deleted_helpers = overdue.uids;
        if let Some(delay) = overdue.next_in {
            self.storage_nodes.wake_within(&node.name, delay);
        }
    }
}

impl Helpers {
    pub(crate) fn register(&self, user: Arc<dyn HelperUser>) {
        self.users.lock().push(user);
    }

    /// Asks the features again what they want on the node. A change of the Node, of its StorageNode or of one of
    /// its helpers does that by itself.
    pub(crate) fn wake(&self, node: &NodeName) {
        self.queue.add(node.clone());
    }

    pub(crate) fn wake_within(&self, node: &NodeName, delay: Duration) {
        self.queue.add_within(node.clone(), delay);
    }

    fn update_backoff(&self, node: &NodeName, helpers: &[Arc<Helper>]) -> HashMap<String, Duration> {
        let mut backoffs = self.backoffs.lock();
        let waits = backoffs.entry(node.clone()).or_default().update(helpers, Instant::now());
        backoffs.retain(|_, backoff| !backoff.is_empty());
        if let Some(wait) = waits.values().min() {
            self.wake_within(node, *wait);
        }
        waits
    }

    /// Asks the API server, because our cache has only the pods with volumes. Version 0 lets it answer from its
    /// own cache, which is indexed by node.
    async fn count_free_slots(&self, node: &Node) -> Result<usize, ApiError> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", node.name)).match_any();
        let pods = self.client.all::<Pod>().list(on_node).await?;
        Ok(node.max_pods.saturating_sub(pods.iter().filter(|pod| !has_ended(pod)).count()))
    }

    async fn reconcile(self: Arc<Self>, name: NodeName) -> Result<(), ApiError> {
        let Some(node) = self.cluster.nodes.get(name.as_str()) else { return Ok(()) };
        let wanted = self.users.lock().iter().flat_map(|user| user.wanted_helpers(&node)).collect();
        let helpers = self.pods.on_node(&name);
        let backing_off = self.update_backoff(&name, &helpers);
        let actions = plan::plan(&node, &helpers, wanted, &backing_off, &self.config.kubelet_dir);
        let creations = actions.iter().filter(|action| matches!(action, Action::Create { .. })).count();
        let free_slots = if creations > 0 { self.count_free_slots(&node).await?.saturating_sub(creations) } else { 0 };

        let pods = self.client.within::<Pod>(&self.config.namespace);
        let mut refusals = BTreeMap::new();
        for action in actions {
            match action {
                Action::Delete(helper) => pods.delete(&helper).await?,
                Action::AnnounceSecret { helper, secret } => {
                    let patch = json!({"metadata": {"annotations": pod::secret_annotations(Some(&secret))}});
                    pods.patch_regardless(&helper, patch).await?;
                }
                Action::Create { client, pod } => {
                    let mut created = pods.create(&priority::assign((*pod).clone(), free_slots)).await;
                    // A LimitRange may forbid requests of zero, and a quota may forbid critical pods.
                    if created.as_ref().is_err_and(ApiError::is_forbidden) {
                        created = pods.create(&priority::ordinary(*pod)).await;
                    }
                    if let Err(error) = created
                        && !error.is_stale()
                    {
                        refusals.insert(client, Problem::new("HelperRefused", error.to_string()));
                    }
                }
                Action::Refuse { client, problem } => {
                    refusals.insert(client, problem);
                }
            }
        }
        if !refusals.is_empty() {
            self.wake_within(&name, REFUSAL_RETRY);
        }
        self.pods.set_refusals(&name, refusals);
        Ok(())
    }
}
