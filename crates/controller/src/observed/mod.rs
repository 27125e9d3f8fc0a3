//! What the controller knows of the cluster: a cache for each kind, holding only what it uses.

mod claim;
mod cluster;
mod persistent;

use api::{LocalVolume, StorageNode, StoragePool, VolumeId};
use kube::ResourceExt;
use runtime::{Cache, Cached, cache::Whole};

pub(crate) use self::{
    claim::{Claim, SELECTED_NODE, WaitingPod, claim_reference},
    cluster::{AgentPod, Capacity, Class, Namespace, Node},
    persistent::{FINALIZER, PROVISIONED_BY, Persistent, Phase},
};

#[derive(Default)]
pub(crate) struct Observed {
    pub(crate) claims: Cache<Claim>,
    pub(crate) pods: Cache<WaitingPod>,
    pub(crate) persistents: Cache<Persistent>,
    pub(crate) classes: Cache<Class>,
    pub(crate) namespaces: Cache<Namespace>,
    pub(crate) nodes: Cache<Node>,
    pub(crate) agents: Cache<AgentPod>,
    pub(crate) capacities: Cache<Capacity>,
    pub(crate) pools: Cache<Whole<StoragePool>>,
    pub(crate) storage_nodes: Cache<Whole<StorageNode>>,
    pub(crate) locals: Cache<Local>,
}

impl Observed {
    /// No job may run sooner: it would take a cache that is still filling for the truth.
    pub(crate) async fn filled(&self) {
        tokio::join!(
            self.claims.filled(),
            self.pods.filled(),
            self.persistents.filled(),
            self.classes.filled(),
            self.namespaces.filled(),
            self.nodes.filled(),
            self.agents.filled(),
            self.capacities.filled(),
            self.pools.filled(),
            self.storage_nodes.filled(),
            self.locals.filled(),
        );
    }

    /// The other waiting claims of the unscheduled pods that use the claim with this key.
    pub(crate) fn siblings(&self, key: &str) -> Vec<std::sync::Arc<Claim>> {
        let pods = self.pods.find(key);
        let keys: std::collections::BTreeSet<_> =
            pods.iter().flat_map(|pod| &pod.claims).filter(|other| *other != key).collect();
        keys.into_iter().filter_map(|other| self.claims.get(other)).collect()
    }
}

/// A LocalVolume, found by its node's name.
#[derive(Debug, PartialEq)]
pub(crate) struct Local {
    pub(crate) id: VolumeId,
    object: LocalVolume,
}

impl Cached for Local {
    type Source = LocalVolume;

    fn from_source(object: LocalVolume) -> Option<Self> {
        Some(Self { id: object.name_any().parse().ok()?, object })
    }

    fn terms(&self) -> Vec<String> {
        vec![self.spec.node.to_string()]
    }
}

impl std::ops::Deref for Local {
    type Target = LocalVolume;

    fn deref(&self) -> &LocalVolume {
        &self.object
    }
}
