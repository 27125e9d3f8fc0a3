//! The PersistentVolume that stands for a local volume.

use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, ObjectReference,
    PersistentVolume, PersistentVolumeSpec, VolumeNodeAffinity,
};
use kube::api::ObjectMeta;

use crate::{
    Bytes,
    attributes::{Attributes, SHARED},
    local_volume::Filesystem,
    names::{DRIVER, NODE_LABEL},
};

/// Tells Kubernetes that a driver, and not Kubernetes itself, will delete the volume.
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// Whether pods get the volume over NFS.
pub fn is_shared(access_modes: &[String]) -> bool {
    access_modes.iter().any(|mode| mode == "ReadWriteMany")
}

/// Whether no pod may write to it. Kubelet tells a driver only the first access mode, so we look at all.
pub fn is_read_only(spec: &PersistentVolumeSpec) -> bool {
    let modes = spec.access_modes.as_deref().unwrap_or_default();
    let mut options = spec.mount_options.iter().flatten().flat_map(|entry| entry.split(',')).map(str::trim);
    let last_word = options.rfind(|option| ["ro", "rw"].contains(option));
    (!modes.is_empty() && modes.iter().all(|mode| mode == "ReadOnlyMany"))
        || last_word == Some("ro")
        || spec.csi.as_ref().is_some_and(|csi| csi.read_only == Some(true))
}

/// `namespace/name` of a PersistentVolume's `claimRef`.
pub fn claim_key(claim: &ObjectReference) -> Option<String> {
    Some(format!("{}/{}", claim.namespace.as_ref()?, claim.name.as_ref()?))
}

/// The volume `id` at `place`. Its claim and its class's settings are those of `terms`.
pub fn new(
    id: &str,
    place: &Attributes,
    size: Bytes,
    filesystem: Filesystem,
    terms: PersistentVolumeSpec,
) -> PersistentVolume {
    let on_node = NodeSelectorRequirement {
        key: NODE_LABEL.into(),
        operator: "In".into(),
        values: Some(vec![place.node.label()]),
    };
    let term = NodeSelectorTerm { match_expressions: Some(vec![on_node]), match_fields: None };
    let (shared, mut attributes) = (is_shared(terms.access_modes.as_deref().unwrap_or_default()), place.to_map());
    attributes.extend(shared.then(|| (SHARED.into(), filesystem.name().into())));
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
            ..terms
        }),
        status: None,
    }
}
