//! One helper pod for each FUSE client and each NFS server. Features register what they want; this module knows
//! none of them. Deleting a helper is always safe: its keeper serves on until its users have gone or another
//! helper has taken them over.

mod plan;
pub(crate) mod pod;
mod running;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{NodeName, Problem};
use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
use runtime::{ApiError, Client, Queue};
use serde_json::json;

use self::plan::Action;
pub(crate) use self::{
    plan::Wanted,
    running::{Helper, HelperPods},
};
use crate::{
    cluster::{Cluster, Node},
    config::Config,
    feature::{Feature, PARALLEL_JOBS, REFUSAL_RETRY, Setup},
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
    users: Mutex<Vec<Arc<dyn HelperUser>>>,
    queue: Queue<NodeName>,
}

impl Feature for Helpers {
    fn start(setup: &mut Setup) -> Arc<Self> {
        let helpers = Arc::new(Self {
            pods: Arc::new(HelperPods::new(&mut setup.wiring, &setup.config.namespace)),
            client: setup.client.clone(),
            cluster: setup.cluster.clone(),
            config: setup.config.clone(),
            users: Mutex::default(),
            queue: Queue::default(),
        });
        setup.cluster.on_node_change(&helpers, Self::wake);
        setup.cluster.on_storage_node_change(&helpers, Self::wake);
        helpers.pods.cache.on_change(&helpers, |helpers, helper| helpers.wake(&helper.node));
        setup.wiring.jobs(&helpers, &helpers.queue, PARALLEL_JOBS, Self::reconcile);
        helpers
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

    async fn reconcile(self: Arc<Self>, name: NodeName) -> Result<(), ApiError> {
        let Some(node) = self.cluster.nodes.get(name.as_str()) else { return Ok(()) };
        let wanted = self.users.lock().iter().flat_map(|user| user.wanted_helpers(&node)).collect();
        let actions = plan::plan(&node, &self.pods.on_node(&name), wanted, &self.config.kubelet_dir);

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
                    if let Err(error) = pods.create(&pod).await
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
