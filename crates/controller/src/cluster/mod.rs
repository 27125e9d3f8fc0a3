//! The caches that several features share. Each keeps only what we use of its objects. There is no client
//! here, so a plan that reads these caches stays a pure function.

mod backups;
mod claims;
mod nodes;
mod pods;
mod quotas;
mod replacements;
mod secrets;
mod snapshots;
#[cfg(test)]
pub(crate) mod testing;
mod volumes;

use std::sync::Arc;

use api::{
    NodeName, StorageNode, StoragePool, VolumeId,
    names::DRIVER,
    persistent_volume::Claim,
    selector::{Labels, Selector},
};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use runtime::{Cache, Cached, Index, Selection, Wiring, cache::Whole};

pub(crate) use self::{
    backups::{Backups, Request as BackupRequest, Stored as StoredBackup},
    claims::{AnyClaim, Class, DataSource, PendingClaim, Unsupported},
    nodes::{Node, Outage, OvnGateway},
    pods::ScheduledPod,
    replacements::{Replacement, Replacements},
    secrets::{CredentialRecord, SecretVersion, credential_fingerprint, secret_values},
    snapshots::{Content, Snapshot, Snapshots},
    volumes::AnyVolume,
};
use self::{
    nodes::{AgentPod, StoppedAgent},
    quotas::ClassQuota,
};
use crate::{config::Config, metrics::Samples};

pub(crate) struct Cluster {
    /// Mountwright's own.
    pub(crate) own_namespace: String,
    pub(crate) namespaces: Arc<Cache<Namespace>>,
    pub(crate) nodes: Arc<Cache<Node>>,
    pub(crate) storage_nodes: Arc<Cache<Whole<StorageNode>>>,
    pub(crate) pools: Arc<Cache<Whole<StoragePool>>>,
    /// Only the classes that we serve.
    pub(crate) classes: Arc<Cache<Class>>,
    pub(crate) claims: Arc<Cache<AnyClaim>>,
    pub(crate) claims_by_namespace: Index<String, AnyClaim>,
    pub(crate) quotas: Arc<Cache<ClassQuota>>,
    quotas_by_namespace: Index<String, ClassQuota>,
    pub(crate) pending_claims: Arc<Cache<PendingClaim>>,
    pub(crate) pending_claims_by_volume: Index<VolumeId, PendingClaim>,
    pub(crate) pending_claims_by_source: Index<DataSource, PendingClaim>,
    pub(crate) snapshots: Snapshots,
    pub(crate) backups: Backups,
    pub(crate) replacements: Replacements,
    /// Every driver's PersistentVolumes.
    pub(crate) volumes: Arc<Cache<AnyVolume>>,
    /// By the key of the claim, while they are bound.
    pub(crate) volumes_by_claim: Index<String, AnyVolume>,
    pub(crate) pods: Arc<Cache<ScheduledPod>>,
    pub(crate) pods_by_node: Index<NodeName, ScheduledPod>,
    pub(crate) pods_by_claim: Index<String, ScheduledPod>,
    /// Those of our own namespace.
    pub(crate) secrets: Arc<Cache<SecretVersion>>,
    agents: Arc<Cache<AgentPod>>,
    agents_by_node: Index<NodeName, AgentPod>,
    stopped_agents: Arc<Cache<StoppedAgent>>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Namespace {
    pub(crate) uid: String,
    pub(crate) labels: Labels,
}

impl Cached for Namespace {
    type Source = core::Namespace;

    fn from_source(namespace: core::Namespace) -> Option<Self> {
        Some(Self {
            uid: namespace.metadata.uid.unwrap_or_default(),
            labels: namespace.metadata.labels.unwrap_or_default(),
        })
    }
}

impl Cluster {
    pub(crate) fn new(wiring: &mut Wiring, config: &Config) -> Self {
        let replaced_provisioner = config.local_lvm.as_ref().map(|old| old.provisioner.clone());
        let is_served = move |class: &Class| {
            class.provisioner == DRIVER || Some(&class.provisioner) == replaced_provisioner.as_ref()
        };
        let pending_claims = wiring.cache::<PendingClaim>(Selection::all());
        let claims = wiring.cache::<AnyClaim>(Selection::all());
        let quotas = wiring.cache::<ClassQuota>(Selection::all());
        let volumes = wiring.cache::<AnyVolume>(Selection::all());
        let pods = wiring.cache::<ScheduledPod>(Selection::all().fields("spec.nodeName!="));
        let agents = wiring.cache::<AgentPod>(Selection::within(&config.namespace).labels(AgentPod::LABELS));
        Self {
            own_namespace: config.namespace.clone(),
            namespaces: wiring.cache(Selection::all()),
            nodes: wiring.cache(Selection::all()),
            storage_nodes: wiring.cache(Selection::all()),
            pools: wiring.cache(Selection::all()),
            classes: wiring.cache_admitting(Selection::all(), is_served),
            pending_claims_by_volume: pending_claims.index(|claim| [claim.volume.clone()]),
            pending_claims_by_source: pending_claims.index(|claim| claim.data_source().ok().flatten()),
            pending_claims,
            claims_by_namespace: claims.index(|claim| [claim.namespace.clone()]),
            claims,
            quotas_by_namespace: quotas.index(|quota| [quota.namespace.clone()]),
            quotas,
            snapshots: Snapshots::new(wiring),
            backups: Backups::new(wiring),
            replacements: Replacements::new(wiring),
            volumes_by_claim: volumes.index(|volume| volume.claim.as_ref().map(Claim::key)),
            volumes,
            pods_by_node: pods.index(|pod| [pod.node.clone()]),
            pods_by_claim: pods.index(|pod| pod.claims.clone()),
            pods,
            secrets: wiring.cache(Selection::within(&config.namespace).fields("type!=helm.sh/release.v1")),
            agents_by_node: agents.index(|pod| [pod.node.clone()]),
            agents,
            stopped_agents: wiring.cache(Selection::all()),
        }
    }

    /// False for a namespace that is not in the cache yet.
    pub(crate) fn namespace_matches(&self, name: &str, selector: &Selector) -> bool {
        self.namespaces.get(name).is_some_and(|namespace| selector.matches(&namespace.labels))
    }

    pub(crate) fn may_use_pool(&self, namespace: &str, pool: &str) -> bool {
        let pool = self.pools.get(pool);
        let allowed = pool.as_ref().and_then(|pool| pool.spec.allowed_namespaces.as_ref());
        allowed.is_none_or(|allowed| self.namespace_matches(namespace, allowed))
    }

    /// The claim's PersistentVolume, if each is bound to the other.
    pub(crate) fn volume_of(&self, claim: &AnyClaim) -> Option<Arc<AnyVolume>> {
        let volume = self.volumes.get(claim.volume.as_ref()?)?;
        (volume.claim.as_ref()?.uid.as_ref() == Some(&claim.revision.uid)).then_some(volume)
    }

    /// A Secret of our own namespace.
    pub(crate) fn secret(&self, name: &str) -> Option<Arc<SecretVersion>> {
        self.secrets.get(&format!("{}/{name}", self.own_namespace))
    }

    /// A metric's samples, with one for each StorageNode that has a figure.
    pub(crate) fn sample_nodes(&self, figure: impl Fn(&StorageNode) -> Option<f64>) -> Samples {
        let nodes = self.storage_nodes.all();
        nodes.iter().filter_map(|node| Some((vec![node.name_any()], figure(node)?))).collect()
    }
}
