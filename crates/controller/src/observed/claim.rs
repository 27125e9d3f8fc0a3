//! Claims that wait for a volume or for more room, and the pods that wait for them. Other claims
//! and scheduled pods are not kept.

use api::{
    Bytes, NodeName, VolumeId,
    builtin::{SELECTED_NODE, claims_of},
    local_volume::ClaimRef,
    orphan::START_EMPTY,
};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimCondition, PersistentVolumeClaimSpec, Pod,
};
use runtime::{Cached, client::Revision};

/// Set by Kubernetes once it has found no existing volume for the claim.
const PROVISIONER: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];
/// Deprecated, but Kubernetes still lets it override `spec.storageClassName`.
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";

/// Found by the id that its volume will have.
#[derive(Debug, PartialEq)]
pub(crate) struct Claim {
    pub(crate) revision: Revision,
    pub(crate) namespace: String,
    pub(crate) volume: VolumeId,
    pub(crate) class: String,
    pub(crate) provisioner: Option<String>,
    pub(crate) selected_node: Option<NodeName>,
    /// It wants a new volume even if an old one has its name.
    pub(crate) starts_empty: bool,
    pub(crate) spec: PersistentVolumeClaimSpec,
}

impl Cached for Claim {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let (meta, spec) = (claim.metadata, claim.spec?);
        if meta.deletion_timestamp.is_some() || spec.volume_name.as_ref().is_some_and(|name| !name.is_empty()) {
            return None;
        }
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

    fn found_by(&self) -> Vec<String> {
        vec![self.volume.to_string()]
    }
}

impl Claim {
    pub(crate) fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.revision.name)
    }

    pub(crate) fn to_ref(&self) -> ClaimRef {
        ClaimRef {
            namespace: self.namespace.clone(),
            name: self.revision.name.clone(),
            uid: self.revision.uid.clone(),
            storage_class_name: self.class.clone(),
            access_modes: self.spec.access_modes.clone().unwrap_or_default(),
        }
    }
}

/// The conditions that a claim has while it grows.
pub(crate) const RESIZE_CONDITIONS: [&str; 4] =
    ["Resizing", "ControllerResizeError", "FileSystemResizePending", "NodeResizeError"];

/// A bound claim that asks for more than it has, or still says that it does.
#[derive(Debug, PartialEq)]
pub(crate) struct GrowingClaim {
    pub(crate) revision: Revision,
    pub(crate) namespace: String,
    pub(crate) persistent_volume: String,
    pub(crate) asked: Bytes,
    pub(crate) conditions: Vec<PersistentVolumeClaimCondition>,
}

impl Cached for GrowingClaim {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let (spec, status) = (claim.spec?, claim.status?);
        let asked: Bytes = spec.resources?.requests?.get("storage")?.0.parse().ok()?;
        let has: Bytes = status.capacity?.get("storage")?.0.parse().ok()?;
        let conditions = status.conditions.unwrap_or_default();
        let unsettled =
            asked > has || conditions.iter().any(|condition| RESIZE_CONDITIONS.contains(&condition.type_.as_str()));
        let (revision, namespace) = ((&claim.metadata).into(), claim.metadata.namespace?);
        unsettled.then_some(Self { revision, namespace, persistent_volume: spec.volume_name?, asked, conditions })
    }
}

/// A pod with several claims and no node yet, found by each claim's key.
#[derive(Debug, PartialEq)]
pub(crate) struct WaitingPod {
    pub(crate) claims: Vec<String>,
}

impl Cached for WaitingPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let claims = claims_of(&pod);
        (claims.len() > 1 && pod.metadata.deletion_timestamp.is_none()).then_some(Self { claims })
    }

    fn found_by(&self) -> Vec<String> {
        self.claims.clone()
    }
}
