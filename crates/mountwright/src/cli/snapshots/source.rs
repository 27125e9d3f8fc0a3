//! What a claim is to be a copy of.

use std::fmt;

use api::{
    volume_backup,
    volume_snapshot::{GROUP, VolumeSnapshot},
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::link;
use crate::cli::cluster::{Cluster, key, volume_of};

/// By its name in the claim's namespace.
#[derive(Clone, Copy, PartialEq)]
pub enum Source<'a> {
    Snapshot(&'a str),
    Claim(&'a str),
    Backup(&'a str),
}

impl<'a> Source<'a> {
    /// The API server copies a `dataSourceRef` to `dataSource`, unless that names another namespace.
    pub fn of(claim: &'a PersistentVolumeClaim) -> Option<Self> {
        let source = claim.spec.as_ref()?.data_source.as_ref()?;
        match (source.api_group.as_deref().unwrap_or_default(), source.kind.as_str()) {
            (GROUP, "VolumeSnapshot") => Some(Self::Snapshot(&source.name)),
            ("", "PersistentVolumeClaim") => Some(Self::Claim(&source.name)),
            (volume_backup::GROUP, volume_backup::KIND) => Some(Self::Backup(&source.name)),
            _ => None,
        }
    }
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(name) => write!(f, "VolumeSnapshot {name}"),
            Self::Claim(name) => write!(f, "claim {name}"),
            Self::Backup(name) => write!(f, "VolumeBackup {name}"),
        }
    }
}

/// A claim that has no volume yet, and is to be filled from this snapshot.
pub fn waiting_claim<'a>(cluster: &'a Cluster, snapshot: &VolumeSnapshot) -> Option<&'a PersistentVolumeClaim> {
    unfilled_copy(cluster, snapshot.namespace(), Source::Snapshot(&snapshot.name_any()))
}

/// The same for a clone of this claim.
pub fn waiting_clone<'a>(cluster: &'a Cluster, claim: &PersistentVolumeClaim) -> Option<&'a PersistentVolumeClaim> {
    unfilled_copy(cluster, claim.namespace(), Source::Claim(&claim.name_any()))
}

/// A snapshot that this claim must stay for.
pub fn waiting_snapshot<'a>(cluster: &'a Cluster, claim: &PersistentVolumeClaim) -> Option<&'a VolumeSnapshot> {
    let claim = key(claim);
    let mut of_claim = cluster.snapshots.iter().filter(|snapshot| snapshot.claim_key().as_ref() == Some(&claim));
    of_claim.find(|snapshot| {
        snapshot.needs_claim(link(cluster, snapshot).local, waiting_claim(cluster, snapshot).is_some())
    })
}

fn unfilled_copy<'a>(
    cluster: &'a Cluster,
    namespace: Option<String>,
    source: Source,
) -> Option<&'a PersistentVolumeClaim> {
    cluster.claims.iter().find(|claim| {
        claim.metadata.namespace == namespace && Source::of(claim) == Some(source) && volume_of(claim).is_none()
    })
}
