//! Local volumes. The engine does the work on disk; `orders` and `survey` connect it to
//! LocalVolumes and to the StorageNode.

pub(crate) mod orders;
pub(crate) mod survey;

use api::local_volume::LocalVolumeSpec;
use engine::{Claim, VolumeSpec};

/// The part of a LocalVolume's spec that concerns the disk.
pub(crate) fn engine_spec(spec: &LocalVolumeSpec) -> VolumeSpec {
    VolumeSpec {
        pool: spec.pool.clone(),
        location: spec.location.clone(),
        size: spec.size,
        filesystem: spec.filesystem,
        root: spec.root.unwrap_or_default(),
        claim: spec.claim.clone().map(|claim| Claim {
            namespace: claim.namespace,
            name: claim.name,
            uid: claim.uid,
            storage_class_name: claim.storage_class_name,
            access_modes: claim.access_modes,
        }),
    }
}
