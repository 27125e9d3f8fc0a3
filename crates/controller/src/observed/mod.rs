//! What the controller knows of the cluster: a cache for each kind, holding only what it uses.

mod claim;
mod cluster;
mod persistent;
mod remote;
mod share;

use std::{collections::BTreeSet, sync::Arc};

use api::{
    CredentialRotation, LocalVolume, NodeDirectory, RemoteFilesystem, StorageClassProfile, StorageNode, StoragePool,
    VolumeId, names::DRIVER,
};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    storage::v1::{CSIDriver, StorageClass},
};
use kube::ResourceExt;
use runtime::{Cache, Cached, cache::Whole};

pub(crate) use self::{
    claim::{Claim, GrowingClaim, RESIZE_CONDITIONS, WaitingPod},
    cluster::{AgentPod, Capacity, Class, Namespace, Node},
    persistent::{FINALIZER, Persistent, Phase},
    remote::{CLIENT, Helper, KEYS_EXPIRE, PlacedPod, RemoteVolume, SECRET_VERSION, SPEC_DIGEST},
    share::{
        FROM_POD, LabelledPod, LabelledVolume, NFS_PORT_NAME, POD_LABEL, SHARED_VOLUMES, Service, Share,
        ShareableVolume, Source,
    },
};
use crate::{
    credentials::{AfterJob, SecretVersion},
    directories::StatefulSet,
    local_lvm::ConfigFile,
    profiles::{Installed, Registrations},
    volumes::unobeyed::{ClaimWithClass, UnobeyedVolume},
};

#[derive(Default)]
pub(crate) struct Observed {
    pub(crate) claims: Cache<Claim>,
    pub(crate) growing_claims: Cache<GrowingClaim>,
    pub(crate) claims_with_class: Cache<ClaimWithClass>,
    pub(crate) unobeyed_volumes: Cache<UnobeyedVolume>,
    pub(crate) waiting_pods: Cache<WaitingPod>,
    pub(crate) persistents: Cache<Persistent>,
    pub(crate) classes: Cache<Class>,
    pub(crate) namespaces: Cache<Namespace>,
    pub(crate) nodes: Cache<Node>,
    pub(crate) agents: Cache<AgentPod>,
    pub(crate) capacities: Cache<Capacity>,
    pub(crate) pools: Cache<Whole<StoragePool>>,
    pub(crate) storage_nodes: Cache<Whole<StorageNode>>,
    pub(crate) locals: Cache<Local>,
    pub(crate) filesystems: Cache<Whole<RemoteFilesystem>>,
    pub(crate) remote_volumes: Cache<RemoteVolume>,
    pub(crate) placed_pods: Cache<PlacedPod>,
    pub(crate) helpers: Cache<Helper>,
    pub(crate) shareable: Cache<ShareableVolume>,
    pub(crate) shares: Cache<Share>,
    pub(crate) services: Cache<Service>,
    pub(crate) labelled_pods: Cache<LabelledPod>,
    pub(crate) rotations: Cache<Whole<CredentialRotation>>,
    pub(crate) secrets: Cache<SecretVersion>,
    pub(crate) jobs: Cache<AfterJob>,
    pub(crate) directories: Cache<Whole<NodeDirectory>>,
    pub(crate) stateful_sets: Cache<StatefulSet>,
    pub(crate) profiles: Cache<Whole<StorageClassProfile>>,
    pub(crate) all_classes: Cache<Whole<StorageClass>>,
    pub(crate) registrations: Cache<Registrations>,
    pub(crate) csi_drivers: Cache<Installed<CSIDriver>>,
    pub(crate) daemon_sets: Cache<Installed<DaemonSet>>,
    pub(crate) deployments: Cache<Installed<Deployment>>,
    pub(crate) local_lvm_config: Cache<ConfigFile>,
}

impl Observed {
    /// With `replaced`, that provisioner's classes and hostPath volumes are ours too.
    pub(crate) fn new(replaced: Option<String>) -> Self {
        let also = replaced.clone();
        Self {
            classes: Cache::admitting(move |class: &Class| {
                class.provisioner == DRIVER || Some(&class.provisioner) == also.as_ref()
            }),
            persistents: Cache::admitting(move |volume: &Persistent| {
                volume.inherited_from.is_none() || volume.inherited_from == replaced
            }),
            ..Self::default()
        }
    }

    pub(crate) fn may_use(&self, namespace: &str, pool: &str) -> bool {
        let (namespace, pool) = (self.namespaces.get(namespace), self.pools.get(pool));
        let allowed = pool.as_ref().and_then(|pool| pool.spec.allowed_namespaces.as_ref());
        allowed.is_none_or(|allowed| namespace.is_some_and(|namespace| allowed.matches(&namespace.labels)))
    }

    /// The other PersistentVolumes that have this one's hostPath on its node.
    pub(crate) fn rivals(&self, volume: &Persistent) -> Vec<Arc<Persistent>> {
        let sharing = volume.host_path().into_iter().flat_map(|place| self.persistents.find(&place));
        sharing.filter(|other| other.id != volume.id).collect()
    }

    /// No job may run sooner: it would take a cache that is still filling for the truth.
    pub(crate) async fn filled(&self) {
        tokio::join!(
            self.claims.filled(),
            self.growing_claims.filled(),
            self.claims_with_class.filled(),
            self.unobeyed_volumes.filled(),
            self.waiting_pods.filled(),
            self.persistents.filled(),
            self.classes.filled(),
            self.namespaces.filled(),
            self.nodes.filled(),
            self.agents.filled(),
            self.capacities.filled(),
            self.pools.filled(),
            self.storage_nodes.filled(),
            self.locals.filled(),
            self.filesystems.filled(),
            self.remote_volumes.filled(),
            self.placed_pods.filled(),
            self.helpers.filled(),
            self.shareable.filled(),
            self.shares.filled(),
            self.services.filled(),
            self.rotations.filled(),
            self.secrets.filled(),
            self.jobs.filled(),
            self.directories.filled(),
            self.stateful_sets.filled(),
            self.profiles.filled(),
            self.all_classes.filled(),
            self.registrations.filled(),
        );
    }

    /// The other waiting claims of the unscheduled pods that use the claim with this key.
    pub(crate) fn siblings(&self, key: &str) -> Vec<Arc<Claim>> {
        let pods = self.waiting_pods.find(key);
        let keys: BTreeSet<_> = pods.iter().flat_map(|pod| &pod.claims).filter(|other| *other != key).collect();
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

    fn found_by(&self) -> Vec<String> {
        vec![self.spec.node.to_string()]
    }
}

impl std::ops::Deref for Local {
    type Target = LocalVolume;

    fn deref(&self) -> &LocalVolume {
        &self.object
    }
}
