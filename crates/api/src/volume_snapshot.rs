//! Kubernetes' own snapshot kinds, as far as we use them, and the names that its snapshot-controller goes by.
//! No crate has them for our version of k8s-openapi.

use std::collections::BTreeMap;

use k8s_openapi::{
    ClusterResourceScope, Metadata,
    api::core::v1::ObjectReference,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::{Bytes, LocalSnapshot, VolumeId, local_snapshot::Handle, names::DRIVER};

pub const GROUP: &str = "snapshot.storage.k8s.io";
/// The VolumeSnapshotClass that the controller makes.
pub const DEFAULT_CLASS: &str = "mountwright";
/// On a VolumeSnapshotClass, with the value `true`. Each driver may have one.
pub const IS_DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
/// On a content, once its VolumeSnapshot is being deleted.
pub const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";

/// Keeps a content until its data is erased.
pub const CONTENT_FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
/// Keeps a VolumeSnapshot until its content is deleted.
pub const BOUND_FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection";
/// Keeps a VolumeSnapshot while a claim is being filled from it.
pub const SOURCE_FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection";
/// Keeps a claim while a snapshot of it is being taken.
pub const CLAIM_FINALIZER: &str = "snapshot.storage.kubernetes.io/pvc-as-source-protection";
/// Keeps a claim until its clones have their data.
pub const CLONE_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "snapshot.storage.k8s.io",
    version = "v1",
    kind = "VolumeSnapshot",
    namespaced,
    status = "VolumeSnapshotStatus",
    schema = "disabled",
    derive = "PartialEq"
)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSnapshotSpec {
    pub source: SnapshotSource,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
}

/// Exactly one is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SnapshotSource {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistent_volume_claim_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_content_name: Option<String>,
}

/// Written as a merge patch, so an absent field is removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct VolumeSnapshotStatus {
    pub bound_volume_snapshot_content_name: Option<String>,
    pub creation_time: Option<Time>,
    pub ready_to_use: Option<bool>,
    pub restore_size: Option<Bytes>,
    pub error: Option<SnapshotError>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SnapshotError {
    pub time: Option<Time>,
    pub message: Option<String>,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "snapshot.storage.k8s.io",
    version = "v1",
    kind = "VolumeSnapshotContent",
    status = "VolumeSnapshotContentStatus",
    schema = "disabled",
    derive = "PartialEq"
)]
#[serde(rename_all = "camelCase")]
pub struct VolumeSnapshotContentSpec {
    pub driver: String,
    pub deletion_policy: DeletionPolicy,
    pub source: ContentSource,
    pub volume_snapshot_ref: ObjectReference,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_snapshot_class_name: Option<String>,
    /// `Filesystem` or `Block`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_volume_mode: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum DeletionPolicy {
    Delete,
    #[default]
    Retain,
}

/// Exactly one is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ContentSource {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_handle: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_handle: Option<String>,
}

/// Written as a merge patch, so an absent field is removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct VolumeSnapshotContentStatus {
    pub snapshot_handle: Option<String>,
    /// In nanoseconds since 1970.
    pub creation_time: Option<i64>,
    pub ready_to_use: Option<bool>,
    pub restore_size: Option<u64>,
    pub error: Option<SnapshotError>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "kind")]
pub struct VolumeSnapshotClass {
    #[serde(default)]
    pub api_version: String,
    pub metadata: ObjectMeta,
    pub driver: String,
    pub deletion_policy: DeletionPolicy,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
}

impl k8s_openapi::Resource for VolumeSnapshotClass {
    const API_VERSION: &'static str = "snapshot.storage.k8s.io/v1";
    const GROUP: &'static str = GROUP;
    const KIND: &'static str = "VolumeSnapshotClass";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "volumesnapshotclasses";
    type Scope = ClusterResourceScope;
}

impl Metadata for VolumeSnapshotClass {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl VolumeSnapshotClass {
    pub fn is_default(&self) -> bool {
        self.annotations().get(IS_DEFAULT_CLASS).is_some_and(|value| value == "true")
    }
}

impl VolumeSnapshot {
    /// A new snapshot of a claim. With no class, it gets its driver's default.
    pub fn of_claim(namespace: &str, name: &str, claim: &str, class: Option<String>) -> Self {
        let source = SnapshotSource { persistent_volume_claim_name: Some(claim.into()), ..Default::default() };
        let mut snapshot = Self::new(name, VolumeSnapshotSpec { source, volume_snapshot_class_name: class });
        snapshot.metadata.namespace = Some(namespace.into());
        snapshot
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace().unwrap_or_default(), self.name_any())
    }

    /// The same for the claim that it is taken of.
    pub fn claim_key(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace()?, self.spec.source.persistent_volume_claim_name.as_ref()?))
    }

    /// The name that its content has, or will have.
    pub fn content_name(&self) -> String {
        let given = self.spec.source.volume_snapshot_content_name.clone();
        given.unwrap_or_else(|| format!("snapcontent-{}", self.uid().unwrap_or_default()))
    }

    pub fn is_ready(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.ready_to_use == Some(true))
    }

    pub fn error(&self) -> Option<&str> {
        self.status.as_ref()?.error.as_ref()?.message.as_deref()
    }

    /// Whether its claim must stay for it. `is_awaited`: a new claim is still to be filled from it.
    pub fn needs_claim(&self, local: Option<&LocalSnapshot>, is_awaited: bool) -> bool {
        let is_wanted = self.metadata.deletion_timestamp.is_none() || is_awaited;
        // Once it has been whole, it needs its claim no more, whatever becomes of it.
        let was_whole = local.and_then(|local| local.status.as_ref()?.room).is_some();
        let is_taken = self.is_ready() || (self.error().is_some() && was_whole);
        is_wanted && !is_taken
    }
}

impl VolumeSnapshotContent {
    pub fn is_ours(&self) -> bool {
        self.spec.driver == DRIVER
    }

    /// As it is written, once the content has one.
    pub fn handle_text(&self) -> Option<&str> {
        let published = self.status.as_ref().and_then(|status| status.snapshot_handle.as_deref());
        self.spec.source.snapshot_handle.as_deref().or(published)
    }

    pub fn handle(&self) -> Option<Handle> {
        self.handle_text()?.parse().ok()
    }

    /// The name of its LocalSnapshot. Until the content has a handle, that follows from its UID.
    pub fn snapshot_id(&self) -> VolumeId {
        self.handle().map_or_else(|| VolumeId::for_snapshot(&self.uid().unwrap_or_default()), |handle| handle.id)
    }

    /// `namespace/name` of the VolumeSnapshot that it is for.
    pub fn snapshot_key(&self) -> String {
        let ObjectReference { namespace, name, .. } = &self.spec.volume_snapshot_ref;
        format!("{}/{}", namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
    }

    /// Absent until a pre-provisioned content is bound.
    pub fn snapshot_uid(&self) -> Option<&str> {
        self.spec.volume_snapshot_ref.uid.as_deref().filter(|uid| !uid.is_empty())
    }

    /// Whether the two name each other. A tenant writes only the snapshot, so this is what keeps it from
    /// another tenant's data.
    pub fn is_bound_to(&self, snapshot: &VolumeSnapshot) -> bool {
        self.name_any() == snapshot.content_name()
            && self.snapshot_key() == snapshot.key()
            && self.snapshot_uid().is_some()
            && self.snapshot_uid() == snapshot.metadata.uid.as_deref()
    }
}
