//! Claims, those of them that wait for a volume, and the storage classes that we serve.

use std::collections::BTreeMap;

use api::{
    Bytes, Explain, NodeName, VolumeId,
    builtin::{self, SELECTED_NODE},
    local_volume::ClaimRef,
    names::DRIVER,
    orphan::START_EMPTY,
    parameters::LOCAL_LVM_POOL,
    remote_settings::FILESYSTEM,
    selector::Labels,
    volume_backup, volume_snapshot,
};
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{ObjectReference, PersistentVolumeClaim, PersistentVolumeClaimSpec, TopologySelectorTerm},
    storage::v1::StorageClass,
};
use runtime::{Cached, client::Revision};

use super::Node;

/// Set by Kubernetes once it has found no existing volume for the claim.
const PROVISIONER: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];
/// Deprecated, but Kubernetes still lets it override `spec.storageClassName`.
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";

/// A claim of any driver, in any phase.
#[derive(Debug, PartialEq)]
pub(crate) struct AnyClaim {
    pub(crate) revision: Revision,
    pub(crate) namespace: String,
    pub(crate) labels: Labels,
    pub(crate) finalizers: Vec<String>,
    pub(crate) class: Option<String>,
    pub(crate) requested: Bytes,
    pub(crate) access_modes: Vec<String>,
    pub(crate) created: Option<Timestamp>,
    /// Its PersistentVolume, once it is Bound.
    pub(crate) volume: Option<String>,
    /// The same, also while it is Lost.
    pub(crate) volume_name: Option<String>,
    pub(crate) terminating: bool,
}

impl Cached for AnyClaim {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let is_bound = claim.status.and_then(|status| status.phase).as_deref() == Some("Bound");
        let spec = claim.spec?;
        let requested = spec.resources.and_then(|resources| resources.requests?.get("storage")?.0.parse().ok());
        let volume_name = spec.volume_name.filter(|name| !name.is_empty());
        Some(Self {
            revision: (&claim.metadata).into(),
            namespace: claim.metadata.namespace?,
            labels: claim.metadata.labels.unwrap_or_default(),
            finalizers: claim.metadata.finalizers.unwrap_or_default(),
            class: spec.storage_class_name,
            requested: requested.unwrap_or_default(),
            access_modes: builtin::distinct_access_modes(spec.access_modes.unwrap_or_default()),
            created: claim.metadata.creation_timestamp.map(|time| time.0),
            volume: volume_name.clone().filter(|_| is_bound),
            volume_name,
            terminating: claim.metadata.deletion_timestamp.is_some(),
        })
    }
}

impl AnyClaim {
    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.revision.name)
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        builtin::reference(
            "PersistentVolumeClaim",
            Some(&self.namespace),
            &self.revision.name,
            Some(&self.revision.uid),
        )
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct PendingClaim {
    pub(crate) revision: Revision,
    pub(crate) namespace: String,
    /// The id that its volume will have.
    pub(crate) volume: VolumeId,
    pub(crate) class: String,
    pub(crate) provisioner: Option<String>,
    pub(crate) selected_node: Option<NodeName>,
    /// It wants a new volume even if an old one has its name.
    pub(crate) starts_empty: bool,
    pub(crate) created: Option<Timestamp>,
    pub(crate) spec: PersistentVolumeClaimSpec,
}

/// What a claim is to start as a copy of, by its key. It is always in the claim's own namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DataSource {
    Snapshot(String),
    Claim(String),
    Backup(String),
}

impl Cached for PendingClaim {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let meta = claim.metadata;
        let mut spec = claim.spec?;
        let has_volume = spec.volume_name.as_ref().is_some_and(|name| !name.is_empty());
        if meta.deletion_timestamp.is_some() || has_volume {
            return None;
        }
        spec.access_modes = spec.access_modes.map(builtin::distinct_access_modes);
        let annotation = |key: &str| meta.annotations.as_ref()?.get(key).filter(|value| !value.is_empty()).cloned();
        Some(Self {
            revision: (&meta).into(),
            namespace: meta.namespace.clone()?,
            volume: VolumeId::for_claim(meta.uid.as_ref()?).ok()?,
            class: annotation(BETA_CLASS).or_else(|| spec.storage_class_name.clone())?,
            provisioner: PROVISIONER.into_iter().find_map(annotation),
            selected_node: annotation(SELECTED_NODE).map(NodeName),
            starts_empty: annotation(START_EMPTY).is_some_and(|value| value == "true"),
            created: meta.creation_timestamp.as_ref().map(|time| time.0),
            spec,
        })
    }
}

impl std::fmt::Display for DataSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Snapshot(key) => write!(f, "VolumeSnapshot {key}"),
            Self::Claim(key) => write!(f, "claim {key}"),
            Self::Backup(key) => write!(f, "VolumeBackup {key}"),
        }
    }
}

/// What a claim asks for that we cannot give.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unsupported {
    #[error("a claim with a selector can only bind an existing volume")]
    Selector,
    #[error("only a local volume can start as a copy of a snapshot, a claim or a backup")]
    DataSource,
    #[error("a data source in another namespace is not supported")]
    OtherNamespace,
    #[error("Mountwright cannot fill a volume from a data source of kind {0}")]
    Populator(String),
    #[error("a VolumeAttributesClass is not supported")]
    AttributesClass,
}

impl Explain for Unsupported {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::Selector => "create the claim again without spec.selector",
            Self::DataSource => "create the claim again without dataSource, and copy the data in",
            Self::OtherNamespace => "have an administrator give the snapshot's handle to a content for this namespace",
            Self::Populator(_) => "install its volume populator, or create the claim again without dataSourceRef",
            Self::AttributesClass => "create the claim again without volumeAttributesClassName",
        };
        Some(cure.into())
    }
}

impl PendingClaim {
    /// `namespace/name`.
    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.revision.name)
    }

    pub(crate) fn to_claim_ref(&self) -> ClaimRef {
        ClaimRef {
            namespace: self.namespace.clone(),
            name: self.revision.name.clone(),
            uid: self.revision.uid.clone(),
            storage_class_name: self.class.clone(),
            access_modes: self.spec.access_modes.clone().unwrap_or_default(),
            volume_name: None,
        }
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        builtin::reference(
            "PersistentVolumeClaim",
            Some(&self.namespace),
            &self.revision.name,
            Some(&self.revision.uid),
        )
    }

    pub(crate) fn is_block(&self) -> bool {
        self.spec.volume_mode.as_deref() == Some("Block")
    }

    pub(crate) fn data_source(&self) -> Result<Option<DataSource>, Unsupported> {
        let (group, kind, name, namespace) = match (&self.spec.data_source_ref, &self.spec.data_source) {
            (Some(source), _) => (&source.api_group, &source.kind, &source.name, source.namespace.as_ref()),
            (None, Some(source)) => (&source.api_group, &source.kind, &source.name, None),
            (None, None) => return Ok(None),
        };
        let key = format!("{}/{name}", self.namespace);
        let source = match (group.as_deref().unwrap_or_default(), kind.as_str()) {
            (volume_snapshot::GROUP, "VolumeSnapshot") => DataSource::Snapshot(key),
            ("", "PersistentVolumeClaim") => DataSource::Claim(key),
            (volume_backup::GROUP, volume_backup::KIND) => DataSource::Backup(key),
            _ => return Err(Unsupported::Populator(kind.clone())),
        };
        if namespace.is_some_and(|namespace| !namespace.is_empty() && *namespace != self.namespace) {
            return Err(Unsupported::OtherNamespace);
        }
        Ok(Some(source))
    }

    /// Whether it may start as a copy depends on its kind of volume.
    pub(crate) fn check_supported(&self, can_copy: bool) -> Result<(), Unsupported> {
        let spec = &self.spec;
        if spec.selector.is_some() {
            Err(Unsupported::Selector)
        } else if self.data_source()?.is_some() && !can_copy {
            Err(Unsupported::DataSource)
        } else if spec.volume_attributes_class_name.as_ref().is_some_and(|name| !name.is_empty()) {
            Err(Unsupported::AttributesClass)
        } else {
            Ok(())
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Class {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) provisioner: String,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) waits_for_consumer: bool,
    pub(crate) reclaim_policy: Option<String>,
    pub(crate) mount_options: Option<Vec<String>>,
    pub(crate) allowed_topologies: Vec<TopologySelectorTerm>,
}

impl Cached for Class {
    type Source = StorageClass;

    fn from_source(class: StorageClass) -> Option<Self> {
        // local-lvm-provisioner ignored parameters and mount options, so its classes may hold anything.
        let (parameters, mount_options) = if class.provisioner == DRIVER {
            (class.parameters.unwrap_or_default(), class.mount_options)
        } else {
            ([("pool".into(), LOCAL_LVM_POOL.into())].into(), None)
        };
        Some(Self {
            name: class.metadata.name?,
            uid: class.metadata.uid?,
            provisioner: class.provisioner,
            parameters,
            waits_for_consumer: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            reclaim_policy: class.reclaim_policy,
            mount_options,
            allowed_topologies: class.allowed_topologies.unwrap_or_default(),
        })
    }
}

impl Class {
    /// The RemoteFilesystem that its volumes are on, unless they are local.
    pub(crate) fn remote_filesystem(&self) -> Option<&String> {
        self.parameters.get(FILESYSTEM)
    }

    pub(crate) fn allows(&self, node: &Node) -> bool {
        builtin::topology_allows(&self.allowed_topologies, &node.labels)
    }
}
