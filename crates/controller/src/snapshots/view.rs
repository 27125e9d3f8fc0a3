//! All that the plans for snapshots read. It holds caches and settings, and no client.

use std::sync::Arc;

use api::{
    LocalSnapshot, LocalVolume, NodeName,
    local_volume::{Filesystem, Location, State},
    volume_snapshot::VolumeSnapshotClass,
};
use kube::ResourceExt;
use runtime::{Cache, Cached, Index, Selection, Wiring, cache::Whole};

use crate::{
    cluster::{Cluster, Content, Snapshot},
    config::Config,
};

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) config: Arc<Config>,
    /// Of every driver.
    pub(super) classes: Arc<Cache<Whole<VolumeSnapshotClass>>>,
    pub(super) volumes: Arc<Cache<Volume>>,
    /// The volumes that are still to be filled, by the id of their source.
    pub(super) copies_by_source: Index<String, Volume>,
    /// By the id of their volume.
    pub(super) locals_by_volume: Index<String, Whole<LocalSnapshot>>,
    /// Those of our driver that have no handle yet, by the id of their volume.
    pub(super) new_contents_by_volume: Index<String, Content>,
    pub(super) snapshots_by_content: Index<String, Snapshot>,
}

/// What a LocalVolume means to its snapshots.
#[derive(Debug, PartialEq)]
pub(super) struct Volume {
    pub(super) id: String,
    pub(super) state: State,
    pub(super) node: NodeName,
    pub(super) pool: String,
    pub(super) location: Location,
    pub(super) filesystem: Filesystem,
    pub(super) claim_name: String,
    pub(super) awaited_source: Option<String>,
    pub(super) needs_restage: bool,
}

impl Cached for Volume {
    type Source = LocalVolume;

    fn from_source(volume: LocalVolume) -> Option<Self> {
        Some(Self {
            id: volume.name_any(),
            awaited_source: volume.awaited_source().map(Into::into),
            needs_restage: volume.restage_needed().is_some(),
            state: volume.spec.state,
            node: volume.spec.node,
            pool: volume.spec.pool,
            location: volume.spec.location,
            filesystem: volume.spec.filesystem,
            claim_name: volume.spec.claim.map(|claim| claim.name).unwrap_or_default(),
        })
    }
}

impl View {
    pub(super) fn new(wiring: &mut Wiring, cluster: Arc<Cluster>, config: Arc<Config>) -> Self {
        let volumes = wiring.cache::<Volume>(Selection::all());
        let snapshots = &cluster.snapshots;
        let volume_of_new = |content: &Content| {
            content.spec.source.volume_handle.clone().filter(|_| content.is_ours() && content.handle_text().is_none())
        };
        Self {
            classes: wiring.cache(Selection::all().optional()),
            copies_by_source: volumes.index(|volume| volume.awaited_source.clone()),
            volumes,
            locals_by_volume: snapshots
                .locals
                .index(|local| local.spec.source.as_ref().map(|source| source.id.clone())),
            new_contents_by_volume: snapshots.contents.index(volume_of_new),
            snapshots_by_content: snapshots.objects.index(|snapshot| [snapshot.content_name()]),
            cluster,
            config,
        }
    }
}
