//! Kubernetes' snapshot objects of every driver, and our LocalSnapshots. A tenant writes some of them,
//! so each is kept without the labels and annotations that we do not read.

use std::sync::Arc;

use api::{
    LocalSnapshot, NodeName, VolumeId,
    protection_schedule::SCHEDULE_LABEL,
    volume_snapshot::{BEING_DELETED, VolumeSnapshot, VolumeSnapshotContent},
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Resource, ResourceExt};
use runtime::{Cache, Cached, Index, Selection, Wiring, cache::Whole, client::Revision};

pub(crate) struct Snapshots {
    pub(crate) objects: Arc<Cache<Snapshot>>,
    /// By the key of the claim that they are taken of.
    pub(crate) by_claim: Index<String, Snapshot>,
    pub(crate) contents: Arc<Cache<Content>>,
    /// Only those of our driver.
    pub(crate) contents_by_id: Index<VolumeId, Content>,
    pub(crate) locals: Arc<Cache<Whole<LocalSnapshot>>>,
    pub(crate) locals_by_node: Index<NodeName, Whole<LocalSnapshot>>,
}

impl Snapshots {
    pub(super) fn new(wiring: &mut Wiring) -> Self {
        let objects = wiring.cache::<Snapshot>(Selection::all().optional());
        let contents = wiring.cache::<Content>(Selection::all().optional());
        let locals = wiring.cache::<Whole<LocalSnapshot>>(Selection::all());
        Self {
            by_claim: objects.index(|snapshot| snapshot.claim_key()),
            objects,
            contents_by_id: contents.index(|content| content.is_ours().then(|| content.snapshot_id())),
            contents,
            locals_by_node: locals.index(|local| [local.spec.node.clone()]),
            locals,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Snapshot(VolumeSnapshot);

impl Cached for Snapshot {
    type Source = VolumeSnapshot;

    fn from_source(mut snapshot: VolumeSnapshot) -> Option<Self> {
        snapshot.labels_mut().retain(|key, _| key == SCHEDULE_LABEL);
        snapshot.annotations_mut().retain(|key, value| key.starts_with("mountwright.dev/") && value.len() < 100);
        Some(Self(snapshot))
    }
}

impl std::ops::Deref for Snapshot {
    type Target = VolumeSnapshot;

    fn deref(&self) -> &VolumeSnapshot {
        &self.0
    }
}

impl Snapshot {
    pub(crate) fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub(crate) fn revision(&self) -> Revision {
        (&self.metadata).into()
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        ObjectReference { resource_version: None, ..self.0.object_ref(&()) }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Content(VolumeSnapshotContent);

impl Cached for Content {
    type Source = VolumeSnapshotContent;

    fn from_source(mut content: VolumeSnapshotContent) -> Option<Self> {
        content.metadata.labels = None;
        content.annotations_mut().retain(|key, _| key == BEING_DELETED);
        Some(Self(content))
    }
}

impl std::ops::Deref for Content {
    type Target = VolumeSnapshotContent;

    fn deref(&self) -> &VolumeSnapshotContent {
        &self.0
    }
}

impl Content {
    pub(crate) fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Its VolumeSnapshot is being deleted, or an earlier one was.
    pub(crate) fn is_marked(&self) -> bool {
        self.annotations().contains_key(BEING_DELETED)
    }

    pub(crate) fn error(&self) -> Option<&str> {
        self.status.as_ref()?.error.as_ref()?.message.as_deref()
    }

    /// Whether it is about this very snapshot. A handle that was written by hand can name another place.
    pub(crate) fn finds(&self, local: &LocalSnapshot) -> bool {
        self.handle().is_none_or(|handle| handle.node == local.spec.node && handle.location == local.spec.location)
    }

    pub(crate) fn revision(&self) -> Revision {
        (&self.metadata).into()
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        ObjectReference { resource_version: None, ..self.0.object_ref(&()) }
    }
}
