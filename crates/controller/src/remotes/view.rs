//! All that the plans for remote filesystems read. It holds caches and settings, and no client.

use std::sync::Arc;

use api::{
    NodeName, Problem, RemoteFilesystem, builtin,
    names::DRIVER,
    node_remotes::ClientReport,
    persistent_volume::{Claim, FINALIZER, Kind, Phase, Volume},
    remote_settings::InvalidSetting,
};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume};
use runtime::{Cache, Cached, Index, Selection, Wiring, cache::Whole, client::Revision};

use super::kept_specs::{self, KeptSpec};
use crate::{cluster::Cluster, config::Config, helpers::HelperPods};

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) config: Arc<Config>,
    pub(super) helpers: Arc<HelperPods>,
    pub(super) filesystems: Arc<Cache<Whole<RemoteFilesystem>>>,
    pub(super) kept_specs: Arc<Cache<KeptSpec>>,
    pub(super) volumes: Arc<Cache<RemoteVolume>>,
    pub(super) volumes_by_claim: Index<String, RemoteVolume>,
    pub(super) volumes_by_filesystem: Index<String, RemoteVolume>,
    to_delete: Index<(), RemoteVolume>,
}

impl View {
    pub(super) fn new(
        wiring: &mut Wiring,
        cluster: Arc<Cluster>,
        config: Arc<Config>,
        helpers: Arc<HelperPods>,
    ) -> Self {
        let volumes = wiring.cache::<RemoteVolume>(Selection::all());
        Self {
            kept_specs: wiring.cache(Selection::within(&config.namespace).labels(kept_specs::LABEL)),
            cluster,
            config,
            helpers,
            filesystems: wiring.cache(Selection::all()),
            volumes_by_claim: volumes.index(|volume| volume.claim.as_ref().map(Claim::key)),
            volumes_by_filesystem: volumes.index(|volume| [volume.filesystem.clone()]),
            to_delete: volumes.index(|volume| volume.deleted_claim.as_ref().map(drop)),
            volumes,
        }
    }

    pub(super) fn kept_spec(&self, filesystem: &str) -> Option<Arc<KeptSpec>> {
        self.kept_specs.get(&format!("{}/{}", self.config.namespace, kept_specs::name_of(filesystem)))
    }

    pub(super) fn volumes_to_delete(&self) -> Vec<Arc<RemoteVolume>> {
        self.to_delete.get(&())
    }

    pub(super) fn report_on(&self, node: &NodeName, client: &str) -> Option<ClientReport> {
        self.cluster.storage_nodes.get(node.as_str())?.report_on_client(client).cloned()
    }

    /// Fails if the filesystem is missing, or the namespace may not use it.
    pub(super) fn check_access(&self, filesystem: &str, namespace: &str) -> Result<(), Problem> {
        let found = self.filesystems.get(filesystem).ok_or_else(|| missing_filesystem(filesystem))?;
        if self.cluster.namespace_matches(namespace, &found.spec.allowed_namespaces) {
            return Ok(());
        }
        Err(Problem::new("Forbidden", format!("namespace {namespace} may not use RemoteFilesystem {filesystem}"))
            .with_cure("label the namespace to match its allowedNamespaces"))
    }
}

pub(super) fn missing_filesystem(name: &str) -> Problem {
    Problem::new("FilesystemMissing", format!("RemoteFilesystem {name:?} does not exist")).with_cure("create it")
}

/// A PersistentVolume on a remote filesystem.
#[derive(Debug, PartialEq)]
pub(super) struct RemoteVolume {
    pub(super) revision: Revision,
    pub(super) filesystem: String,
    pub(super) path: Result<String, InvalidSetting>,
    pub(super) options: Result<Vec<String>, InvalidSetting>,
    /// No pod may write to it, whatever the pod says.
    pub(super) read_only: bool,
    /// While it is bound.
    pub(super) claim: Option<Claim>,
    /// The claim that it had, if we made it, its policy is Delete and that claim is gone. It is then to be deleted.
    pub(super) deleted_claim: Option<Claim>,
    /// Its directory is to be erased with its claim, so the object must not go before that.
    pub(super) needs_finalizer: bool,
    pub(super) terminating: bool,
    pub(super) finalizers: Vec<String>,
}

impl Cached for RemoteVolume {
    type Source = PersistentVolume;

    fn from_source(object: PersistentVolume) -> Option<Self> {
        let volume = Volume::parse(&object);
        let Kind::Remote { filesystem, path, options } = volume.kind else { return None };
        let is_ours_to_delete = volume.deletes_data && volume.provisioner.as_deref() == Some(DRIVER);
        let claim = volume.claim.filter(|claim| claim.uid.is_some());
        let needs_finalizer = is_ours_to_delete && claim.is_some() && path.as_ref() == Ok(&volume.name);
        let terminating = object.metadata.deletion_timestamp.is_some();
        let finalizers = object.metadata.finalizers.clone().unwrap_or_default();
        // Someone who deletes the object and strips our finalizer has asked only for the object to go.
        let is_forced_away = terminating && !finalizers.iter().any(|finalizer| finalizer == FINALIZER);
        let (claim, deleted_claim) = match volume.phase {
            Phase::Released => (None, claim.filter(|_| is_ours_to_delete && !is_forced_away)),
            Phase::Bound | Phase::Other => (claim, None),
        };
        let revision = (&object.metadata).into();
        Some(Self {
            revision,
            filesystem,
            path,
            options,
            read_only: volume.read_only,
            claim,
            deleted_claim,
            needs_finalizer,
            terminating,
            finalizers,
        })
    }
}

impl RemoteVolume {
    pub(super) fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    pub(super) fn reference(&self) -> ObjectReference {
        builtin::reference("PersistentVolume", None, &self.revision.name, Some(&self.revision.uid))
    }
}
