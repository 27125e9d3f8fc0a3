//! Claims that wait for a volume, and the storage classes that we serve.

use std::collections::BTreeMap;

use api::{
    Explain, NodeName, VolumeId,
    builtin::{self, SELECTED_NODE},
    local_volume::ClaimRef,
    names::DRIVER,
    orphan::START_EMPTY,
    parameters::LOCAL_LVM_POOL,
    remote_settings::FILESYSTEM,
};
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
    pub(crate) spec: PersistentVolumeClaimSpec,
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
            spec,
        })
    }
}

/// What a claim asks for that no kind of volume of ours can give.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unsupported {
    #[error("a claim with a selector can only bind an existing volume")]
    Selector,
    #[error("a {0} as data source is not supported")]
    DataSource(String),
    #[error("Mountwright cannot fill a volume from a data source of kind {0}")]
    Populator(String),
    #[error("a VolumeAttributesClass is not supported")]
    AttributesClass,
}

impl Explain for Unsupported {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::Selector => "create the claim again without spec.selector",
            Self::DataSource(_) => "create the claim again without dataSource, and copy the data in",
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

    pub(crate) fn check_supported(&self) -> Result<(), Unsupported> {
        let spec = &self.spec;
        let source_ref_kind = spec.data_source_ref.as_ref().map(|source| &source.kind);
        let source_kind = source_ref_kind.or(spec.data_source.as_ref().map(|source| &source.kind));
        if spec.selector.is_some() {
            Err(Unsupported::Selector)
        } else if let Some(kind) = source_kind.cloned() {
            let is_built_in = ["PersistentVolumeClaim", "VolumeSnapshot"].contains(&kind.as_str());
            Err(if is_built_in { Unsupported::DataSource(kind) } else { Unsupported::Populator(kind) })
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
        let matches = |term: &TopologySelectorTerm| {
            let mut requirements = term.match_label_expressions.iter().flatten();
            requirements.all(|wanted| node.labels.get(&wanted.key).is_some_and(|value| wanted.values.contains(value)))
        };
        self.allowed_topologies.is_empty() || self.allowed_topologies.iter().any(matches)
    }
}
