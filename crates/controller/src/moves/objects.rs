//! The objects that a replacement makes. These are pure functions.

use api::{
    LocalVolume,
    attributes::Attributes,
    builtin,
    local_volume::{LocalVolumeSpec, PENDING, State},
    orphan::{ORDER, RECOVERED, REOPENS},
    persistent_volume::{FINALIZER, Volume},
    volume_replacement::{Member, PLACEHOLDER, Target},
};
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;

/// On the PersistentVolume that stands for an imported claim's original: that claim.
const ORIGINAL_OF: &str = "mountwright.dev/original-of";
pub(super) const RETAIN: &str = "Retain";

pub(super) fn local_volume(member: &Member) -> LocalVolume {
    let Target { id, node, pool, location, size, filesystem, source, backup, transfer } = member.target.clone();
    let volume =
        LocalVolumeSpec::committed(Attributes { node, pool, location }, size, filesystem, Some(member.claim.clone()));
    let spec = LocalVolumeSpec { state: State::Provisioning, source, transfer, backup, standby: true, ..volume };
    let mut local = LocalVolume::labelled(&id, spec);
    // So that only what this object has made is erased with it.
    local.annotations_mut().insert(PENDING.into(), "{}".into());
    local
}

/// A claim that never exists. While the old PersistentVolume is reserved for it, the real claim is Lost, so that
/// neither the scheduler nor kubelet starts a pod on it.
pub(super) fn placeholder(member: &Member, own_namespace: &str) -> ObjectReference {
    builtin::reference(
        "PersistentVolumeClaim",
        Some(own_namespace),
        &format!("{PLACEHOLDER}{}", member.target.id),
        None,
    )
}

pub(super) fn new_volume(member: &Member, old: &PersistentVolume) -> PersistentVolume {
    let Target { id, node, pool, location, size, filesystem, .. } = member.target.clone();
    let old_spec = old.spec.clone().unwrap_or_default();
    let is_retained = member.retain || !Volume::parse(old).deletes_data;
    let settings = PersistentVolumeSpec {
        access_modes: Some(member.claim.access_modes.clone()),
        claim_ref: Some(member.claim.reference()),
        mount_options: member.mount_options.clone().or(old_spec.mount_options).filter(|options| !options.is_empty()),
        persistent_volume_reclaim_policy: Some(if is_retained { RETAIN } else { "Delete" }.into()),
        storage_class_name: Some(member.claim.storage_class_name.clone()),
        ..Default::default()
    };
    let mut volume = api::persistent_volume::new(&id, &Attributes { node, pool, location }, size, filesystem, settings);
    volume.metadata.name = Some(member.volume_name().into());
    volume.metadata.finalizers = Some(vec![FINALIZER.into()]);
    let has_only_readers = Volume::parse(old).read_only;
    if let Some(csi) = volume.spec.as_mut().and_then(|spec| spec.csi.as_mut()) {
        csi.read_only = has_only_readers.then_some(true);
    }
    // The scheduler keeps a pod in the zone that its volume's labels name.
    let is_about_its_place =
        |key: &String| key.ends_with("kubernetes.io/zone") || key.ends_with("kubernetes.io/region");
    volume.labels_mut().extend(old.labels().clone().into_iter().filter(|(key, _)| !is_about_its_place(key)));
    // Another driver's annotations are about its own volume.
    if member.original.is_some() {
        let ours = std::mem::replace(volume.annotations_mut(), old.annotations().clone());
        volume.annotations_mut().retain(|key, _| ![ORDER, RECOVERED, REOPENS].contains(&key.as_str()));
        volume.annotations_mut().extend(ours);
    }
    volume
}

/// The old PersistentVolume as it was, for a rollback that finds it deleted.
pub(super) fn old_volume(saved: PersistentVolume) -> PersistentVolume {
    let ObjectMeta { name, labels, annotations, .. } = saved.metadata;
    PersistentVolume {
        metadata: ObjectMeta { name, labels, annotations, ..Default::default() },
        spec: saved.spec,
        status: None,
    }
}

/// A second PersistentVolume for another driver's volume, and its claim in our own namespace. It is retained, so
/// deleting either erases nothing.
pub(super) fn stand_in(
    member: &Member,
    old: &PersistentVolume,
    own_namespace: &str,
) -> (PersistentVolume, PersistentVolumeClaim) {
    let mut volume = old_volume(old.clone());
    volume.metadata.name = Some(member.stand_in_name());
    // They may tell a claim's selector, or a tool that prunes what it has applied, that this is the old object.
    volume.metadata.labels = None;
    volume.annotations_mut().retain(|key, _| !key.starts_with("kubectl.kubernetes.io/") && !key.starts_with("argocd."));
    volume.annotations_mut().insert(ORIGINAL_OF.into(), member.claim.key());
    let spec = volume.spec.get_or_insert_default();
    spec.claim_ref = Some(builtin::reference("PersistentVolumeClaim", Some(own_namespace), &member.target.id, None));
    spec.persistent_volume_reclaim_policy = Some(RETAIN.into());
    // The helper has it beside the claim's own pod.
    for mode in spec.access_modes.iter_mut().flatten().filter(|mode| *mode == "ReadWriteOncePod") {
        *mode = "ReadWriteOnce".into();
    }
    // A directory that is missing must not be made, and imported as empty.
    if let Some(path) = &mut spec.host_path {
        path.type_ = Some("Directory".into());
    }
    let claim = json!({
        "metadata": {"namespace": own_namespace, "name": member.target.id},
        "spec": {"volumeName": member.stand_in_name(), "accessModes": spec.access_modes, "resources": {"requests": spec.capacity},
            "storageClassName": spec.storage_class_name.clone().unwrap_or_default(),
            "volumeAttributesClassName": spec.volume_attributes_class_name},
    });
    (volume, serde_json::from_value(claim).expect("it is a claim"))
}
