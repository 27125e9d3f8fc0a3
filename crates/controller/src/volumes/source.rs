//! What a claim that starts as a copy is copied from. The source is looked up in the claim's own namespace, and what
//! its node has on record decides its mode, so no object that a tenant can write changes either.

use api::{
    Bytes, Explain, NodeName,
    local_volume::{Filesystem, Location, State},
    stored_backup::StoredBackupSpec,
    volume_backup,
};
use kube::ResourceExt;

use super::view::View;
use crate::cluster::PendingClaim;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Source {
    pub(super) id: String,
    pub(super) node: NodeName,
    pub(super) location: Location,
    pub(super) size: Bytes,
    pub(super) filesystem: Filesystem,
}

/// Each message follows the kind and the name of the source.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unusable {
    #[error("does not exist")]
    Missing,
    /// This is no fault.
    #[error("is not ready yet")]
    NotReady,
    #[error("is not ready: {0}")]
    Failed(String),
    #[error("is being deleted")]
    BeingDeleted,
    #[error("is not on a local volume of Mountwright's")]
    Foreign,
    #[error("{}, and a copy keeps its mode", if *is_raw { "is of a raw block volume" } else { "has a filesystem" })]
    OtherMode { is_raw: bool },
    #[error("has {0}, and a copy cannot be smaller")]
    Larger(Bytes),
    #[error("holds {}, which does not fit", .0.round_up(Bytes::MIB))]
    Fuller(Bytes),
    #[error(transparent)]
    Backup(volume_backup::Unusable),
}

impl Explain for Unusable {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::NotReady | Self::Failed(_) => return None,
            Self::Missing => "create it in the claim's namespace, or create the claim again with another source".into(),
            Self::BeingDeleted => "create the claim again with another source".into(),
            Self::Foreign => "use its own driver's storage class".into(),
            Self::OtherMode { is_raw: true } => "create the claim again with volumeMode Block".into(),
            Self::OtherMode { is_raw: false } => "create the claim again with volumeMode Filesystem".into(),
            Self::Larger(size) => format!("create the claim again with at least {size}"),
            Self::Fuller(used) => format!("create the claim again with more than {}", used.round_up(Bytes::MIB)),
            Self::Backup(unusable) => return unusable.cure(),
        })
    }
}

/// The backup of the VolumeBackup of this key. `requested` is what the claim asks for.
pub(super) fn find_backup(
    key: &str,
    claim: &PendingClaim,
    requested: Bytes,
    view: &View,
) -> Result<StoredBackupSpec, Unusable> {
    let backup = view.cluster.backup(key).map_err(|unusable| match unusable {
        volume_backup::Unusable::Missing => Unusable::Missing,
        volume_backup::Unusable::NotReady => Unusable::NotReady,
        other => Unusable::Backup(other),
    })?;
    let contents = &backup.contents;
    match contents.is_raw() {
        is_raw if is_raw != claim.is_block() => Err(Unusable::OtherMode { is_raw }),
        _ if contents.fits(requested) => Ok(backup),
        true => Err(Unusable::Larger(contents.size)),
        false => Err(Unusable::Fuller(contents.used)),
    }
}

impl Source {
    /// Passes it on if it suits the claim. `requested` is what that asks for.
    pub(super) fn check(self, claim: &PendingClaim, requested: Bytes, view: &View) -> Result<Self, Unusable> {
        let is_raw = self.filesystem == Filesystem::Raw;
        if is_raw != claim.is_block() {
            return Err(Unusable::OtherMode { is_raw });
        }
        // The request that the source itself was made from is enough, however we rounded that up.
        let reports = view.node_pools.get(self.node.as_str());
        let report = reports.iter().flat_map(|pools| &pools.reports).find(|report| report.location == self.location);
        let unit = report.and_then(|report| report.unit).unwrap_or(Bytes::MIB);
        if requested.max(self.filesystem.minimum_size()).round_up(unit) < self.size {
            return Err(Unusable::Larger(self.size));
        }
        Ok(self)
    }

    pub(super) fn of_snapshot(key: &str, claim: &PendingClaim, view: &View) -> Result<Self, Unusable> {
        let snapshots = &view.cluster.snapshots;
        let snapshot = snapshots.objects.get(key).ok_or(Unusable::Missing)?;
        let not_ready = || snapshot.error().map_or(Unusable::NotReady, |error| Unusable::Failed(error.into()));
        let content = snapshots.contents.get(&snapshot.content_name());
        let content = content.filter(|content| content.is_bound_to(&snapshot)).ok_or_else(not_ready)?;
        if !content.is_ours() {
            return Err(Unusable::Foreign);
        }
        // The snapshot stays for a claim that came before its deletion.
        let deleted = snapshot.metadata.deletion_timestamp.as_ref();
        let came_too_late = deleted.is_some_and(|deleted| Some(deleted.0) < claim.created);
        if came_too_late || (content.is_marked() && content.is_terminating()) {
            return Err(Unusable::BeingDeleted);
        }
        let local = snapshots.locals.get(content.snapshot_id().as_str());
        let local = local.filter(|local| local.is_ready() && content.handle().is_some() && content.finds(local));
        let describe = || {
            let local = local?;
            let status = local.status.as_ref()?;
            Some(Self {
                id: local.name_any(),
                node: local.spec.node.clone(),
                location: local.spec.location.clone(),
                size: status.size?,
                filesystem: status.filesystem?,
            })
        };
        // Nothing copies an error to a snapshot that is being deleted.
        describe().ok_or_else(|| content.error().map_or_else(not_ready, |error| Unusable::Failed(error.into())))
    }

    pub(super) fn of_claim(key: &str, view: &View) -> Result<Self, Unusable> {
        let claim = view.cluster.claims.get(key).ok_or(Unusable::Missing)?;
        let volume = view.cluster.volume_of(&claim).ok_or(Unusable::NotReady)?;
        let id = &volume.local.as_ref().ok_or(Unusable::Foreign)?.id;
        let local =
            view.locals.get(id).filter(|local| local.spec.state == State::Committed).ok_or(Unusable::NotReady)?;
        Ok(Self {
            id: id.clone(),
            node: local.spec.node.clone(),
            location: local.spec.location.clone(),
            size: local.size(),
            filesystem: if volume.is_block { Filesystem::Raw } else { local.spec.filesystem },
        })
    }
}
