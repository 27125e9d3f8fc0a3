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
    let name = snapshot.name_any();
    cluster.claims.iter().find(|claim| {
        let names_it = claim.metadata.namespace == snapshot.metadata.namespace
            && Source::of(claim) == Some(Source::Snapshot(&name));
        names_it && volume_of(claim).is_none()
    })
}
