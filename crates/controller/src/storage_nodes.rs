//! Writes one StorageNode for each Node. Features register the parts of its spec; this module knows none of
//! them. The whole spec is written at once, so that an object that is made again withdraws nothing.

use std::{sync::Arc, time::Duration};

use api::{NodeName, StorageNode, condition, storage_node::StorageNodeSpec};
use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use parking_lot::Mutex;
use runtime::{ApiError, Client, Queue};
use serde_json::json;

use crate::{
    cluster::{Cluster, Node},
    feature::{Feature, PARALLEL_JOBS, Setup},
    metrics::Metric,
};

/// A feature that has fields in each StorageNode's spec. It keeps them within their budget.
pub(crate) trait Part: Send + Sync {
    fn fill(&self, node: &Node, spec: &mut StorageNodeSpec);

    /// Checks with the API server what must not rest on a cache, and takes out of `spec` what does not hold.
    fn confirm<'a>(&'a self, _node: &'a Node, _spec: &'a mut StorageNodeSpec) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(async { Ok(()) })
    }
}

pub(crate) struct StorageNodes {
    client: Client,
    cluster: Arc<Cluster>,
    parts: Mutex<Vec<Arc<dyn Part>>>,
    queue: Queue<NodeName>,
}

impl Feature for StorageNodes {
    const METRICS: &'static [Metric<Self>] = &[Metric::new(
        "mountwright_node_ready",
        &["node"],
        "1 if the node is up, its agent serves kubelet and its pools work",
        |nodes| nodes.cluster.sample_nodes(|node| nodes.readiness(node).map(f64::from)),
    )];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![StorageNode::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let nodes = Arc::new(Self {
            client: setup.client.clone(),
            cluster: setup.cluster.clone(),
            parts: Mutex::default(),
            queue: Queue::default(),
        });
        setup.cluster.on_node_change(&nodes, Self::wake);
        setup.cluster.on_storage_node_change(&nodes, Self::wake);
        setup.wiring.jobs(&nodes, &nodes.queue, PARALLEL_JOBS, Self::reconcile);
        nodes
    }
}

impl StorageNodes {
    pub(crate) fn register(&self, part: Arc<dyn Part>) {
        self.parts.lock().push(part);
    }

    /// Writes the node's spec again. A change of the Node or of the StorageNode does that by itself.
    pub(crate) fn wake(&self, node: &NodeName) {
        self.queue.add(node.clone());
    }

    pub(crate) fn wake_within(&self, node: &NodeName, delay: Duration) {
        self.queue.add_within(node.clone(), delay);
    }

    pub(crate) fn wake_all_within(&self, delay: Duration) {
        for node in self.cluster.nodes.all() {
            self.wake_within(&node.name, delay);
        }
    }

    async fn reconcile(self: Arc<Self>, name: NodeName) -> Result<(), ApiError> {
        let objects = self.client.all::<StorageNode>();
        let stored = self.cluster.storage_nodes.get(name.as_str());
        let Some(node) = self.cluster.nodes.get(name.as_str()) else {
            return match stored {
                Some(stored) => objects.delete(&(&stored.metadata).into()).await,
                None => Ok(()),
            };
        };
        let parts = self.parts.lock().clone();
        let mut spec = StorageNodeSpec::default();
        for part in &parts {
            part.fill(&node, &mut spec);
        }
        for part in &parts {
            part.confirm(&node, &mut spec).await?;
        }
        match stored {
            None => objects.create(&StorageNode::new(name.as_str(), spec)).await.map(drop),
            Some(stored) if stored.spec == spec => Ok(()),
            Some(stored) => objects.patch(&(&stored.metadata).into(), json!({"spec": spec})).await.map(drop),
        }
    }

    /// `None` for a node that Mountwright has no use for.
    fn readiness(&self, node: &StorageNode) -> Option<bool> {
        let is_used = !node.spec.pools.is_empty() || !node.spec.remotes.is_empty();
        is_used.then(|| self.cluster.is_serving(&NodeName(node.name_any())) && condition::is_ready(node.conditions()))
    }
}
