//! PersistentVolumes: reading any one, and writing the one that stands for a local volume.

mod parse;

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume,
    PersistentVolumeSpec, VolumeNodeAffinity,
};
use kube::api::ObjectMeta;

pub use self::parse::{Claim, Kind, Phase, Volume};
use crate::{
    Bytes,
    attributes::{Attributes, SHARED},
    local_volume::Filesystem,
    names::{DRIVER, NODE_LABEL},
};

/// Tells Kubernetes that a driver, and not Kubernetes itself, will delete the volume.
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// Keeps a PersistentVolume until its storage is erased.
pub const FINALIZER: &str = "mountwright.dev/volume";

/// The type of a claim's condition, and the reason of its Event, while its pods feel a fault.
pub const UNHEALTHY: &str = "VolumeUnhealthy";

/// The reason of the Event on a released PersistentVolume whose data is still there.
pub const NOT_DELETED: &str = "VolumeFailedDelete";

/// Whether pods get the volume over NFS.
pub fn is_shared(access_modes: &[String]) -> bool {
    access_modes.iter().any(|mode| mode == "ReadWriteMany")
}

/// The PersistentVolume of the volume `id`. Its claim and its class's settings are taken from `settings`.
pub fn new(
    id: &str,
    location: &Attributes,
    size: Bytes,
    filesystem: Filesystem,
    settings: PersistentVolumeSpec,
) -> PersistentVolume {
    let on_node = NodeSelectorRequirement {
        key: NODE_LABEL.into(),
        operator: "In".into(),
        values: Some(vec![location.node.label()]),
    };
    let term = NodeSelectorTerm { match_expressions: Some(vec![on_node]), match_fields: None };
    let shared = is_shared(settings.access_modes.as_deref().unwrap_or_default());
    let mut attributes = location.to_map();
    if shared {
        attributes.insert(SHARED.into(), filesystem.name().into());
    }
    PersistentVolume {
        metadata: ObjectMeta {
            name: Some(id.into()),
            annotations: Some([(PROVISIONED_BY.into(), DRIVER.into())].into()),
            ..Default::default()
        },
        spec: Some(PersistentVolumeSpec {
            capacity: Some([("storage".into(), crate::builtin::quantity(size))].into()),
            csi: Some(CSIPersistentVolumeSource {
                driver: DRIVER.into(),
                volume_handle: id.into(),
                // Kubelet applies fsGroup only if this is set.
                fs_type: (filesystem != Filesystem::Raw && !shared).then(|| filesystem.name().into()),
                volume_attributes: Some(attributes),
                ..Default::default()
            }),
            node_affinity: (!shared)
                .then(|| VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms: vec![term] }) }),
            volume_mode: Some(if filesystem == Filesystem::Raw { "Block" } else { "Filesystem" }.into()),
            ..settings
        }),
        status: None,
    }
}
