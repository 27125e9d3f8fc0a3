//! What a claim is to be a copy of.

use std::fmt;

use api::volume_snapshot::{GROUP, VolumeSnapshot};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use crate::cli::cluster::{Cluster, volume_of};

/// By its name in the claim's namespace.
#[derive(Clone, Copy, PartialEq)]
pub enum Source<'a> {
    Snapshot(&'a str),
    Claim(&'a str),
}

impl<'a> Source<'a> {
    /// The API server copies a `dataSourceRef` to `dataSource`, unless that names another namespace.
    pub fn of(claim: &'a PersistentVolumeClaim) -> Option<Self> {
        let source = claim.spec.as_ref()?.data_source.as_ref()?;
        match (source.api_group.as_deref().unwrap_or_default(), source.kind.as_str()) {
            (GROUP, "VolumeSnapshot") => Some(Self::Snapshot(&source.name)),
            ("", "PersistentVolumeClaim") => Some(Self::Claim(&source.name)),
            _ => None,
        }
    }
}

impl fmt::Display for Source<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshot(name) => write!(f, "VolumeSnapshot {name}"),
            Self::Claim(name) => write!(f, "claim {name}"),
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

/// A snapshot of this claim that is still wanted, and not ready.
pub fn waiting_snapshot<'a>(cluster: &'a Cluster, claim: &PersistentVolumeClaim) -> Option<&'a VolumeSnapshot> {
    cluster.snapshots.iter().find(|snapshot| {
        let is_wanted = snapshot.metadata.deletion_timestamp.is_none() || waiting_claim(cluster, snapshot).is_some();
        let is_of_it = snapshot.metadata.namespace == claim.metadata.namespace
            && snapshot.spec.source.persistent_volume_claim_name == claim.metadata.name;
        is_of_it && is_wanted && !snapshot.is_ready()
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
