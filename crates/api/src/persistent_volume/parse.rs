//! Reads a PersistentVolume into what it is to Mountwright. The controller and the command line both use this
//! one parser, so they cannot disagree about a volume.

use k8s_openapi::api::core::v1::{CSIPersistentVolumeSource, ObjectReference, PersistentVolume, PersistentVolumeSpec};
use kube::ResourceExt;

use super::PROVISIONED_BY;
use crate::{
    Bytes,
    attributes::{self, Attributes, InvalidAttributes, SHARED, UnsupportedSetting},
    builtin,
    local_volume::{Filesystem, Location},
    names::DRIVER,
    orphan::RECOVERED,
    parameters::LOCAL_LVM_POOL,
    remote_settings::{self, FILESYSTEM, InvalidSetting},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub name: String,
    pub uid: String,
    pub kind: Kind,
    pub phase: Phase,
    pub size: Option<Bytes>,
    pub class: Option<String>,
    pub access_modes: Vec<String>,
    pub mount_options: Vec<String>,
    pub is_block: bool,
    /// No pod may write to it, whatever the pod says.
    pub read_only: bool,
    /// The claim that has it, had it, or that it is reserved for.
    pub claim: Option<Claim>,
    pub provisioner: Option<String>,
    /// Its reclaim policy is Delete.
    pub deletes_data: bool,
    /// `mountwright recover` made it.
    pub recovered: bool,
    /// On a volume of our driver: the settings that have no effect.
    pub unsupported: Vec<UnsupportedSetting>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Ours, on one node's disk.
    Local {
        handle: String,
        attributes: Result<Attributes, InvalidAttributes>,
        filesystem: Filesystem,
        /// Pods get it over NFS.
        shared: bool,
    },
    /// Ours, on the RemoteFilesystem of this name.
    Remote {
        filesystem: String,
        path: Result<String, InvalidSetting>,
        options: Result<Vec<String>, InvalidSetting>,
    },
    /// A hostPath on one node, as local-lvm-provisioner writes it.
    HostPath(Attributes),
    /// A volume of the CSI driver of this name.
    OtherDriver(String),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Bound,
    Released,
    Other,
}

/// A PersistentVolume's `claimRef`.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    /// `None` while the volume is only reserved for a claim of this name.
    pub uid: Option<String>,
}

impl Volume {
    pub fn parse(object: &PersistentVolume) -> Self {
        let no_spec = PersistentVolumeSpec::default();
        let spec = object.spec.as_ref().unwrap_or(&no_spec);
        let phase = match object.status.as_ref().and_then(|status| status.phase.as_deref()) {
            Some("Bound") => Phase::Bound,
            // Kubernetes says Failed of a released volume for which it knows no deleter.
            Some("Released" | "Failed") => Phase::Released,
            _ => Phase::Other,
        };
        Self {
            name: object.name_any(),
            uid: object.uid().unwrap_or_default(),
            kind: kind_of(spec),
            phase,
            size: spec.capacity.as_ref().and_then(|capacity| capacity.get("storage")?.0.parse().ok()),
            class: spec.storage_class_name.clone(),
            access_modes: builtin::distinct_access_modes(spec.access_modes.clone().unwrap_or_default()),
            mount_options: spec.mount_options.clone().unwrap_or_default(),
            is_block: is_block(spec),
            read_only: is_read_only(spec),
            claim: spec.claim_ref.as_ref().and_then(Claim::parse),
            provisioner: object.annotations().get(PROVISIONED_BY).cloned(),
            deletes_data: spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete"),
            recovered: object.annotations().contains_key(RECOVERED),
            unsupported: unsupported_settings(spec),
        }
    }

    pub fn driver(&self) -> Option<&str> {
        match &self.kind {
            Kind::Local { .. } | Kind::Remote { .. } => Some(DRIVER),
            Kind::OtherDriver(name) => Some(name),
            Kind::HostPath(_) | Kind::Other => None,
        }
    }

    /// The handle of a local volume of our driver.
    pub fn local_handle(&self) -> Option<&str> {
        match &self.kind {
            Kind::Local { handle, .. } => Some(handle),
            _ => None,
        }
    }

    /// Where a local volume of our driver is, if its attributes are valid.
    pub fn local_attributes(&self) -> Option<&Attributes> {
        match &self.kind {
            Kind::Local { attributes, .. } => attributes.as_ref().ok(),
            _ => None,
        }
    }

    /// Its claim, while it is bound.
    pub fn bound_claim(&self) -> Option<&Claim> {
        self.claim.as_ref().filter(|_| self.phase == Phase::Bound)
    }

    pub fn reference(&self) -> ObjectReference {
        builtin::reference("PersistentVolume", None, &self.name, Some(&self.uid))
    }
}

impl Claim {
    fn parse(reference: &ObjectReference) -> Option<Self> {
        Some(Self {
            namespace: reference.namespace.clone()?,
            name: reference.name.clone()?,
            uid: reference.uid.clone().filter(|uid| !uid.is_empty()),
        })
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn reference(&self) -> ObjectReference {
        builtin::reference("PersistentVolumeClaim", Some(&self.namespace), &self.name, self.uid.as_deref())
    }
}

fn kind_of(spec: &PersistentVolumeSpec) -> Kind {
    let Some(csi) = &spec.csi else { return host_path_attributes(spec).map_or(Kind::Other, Kind::HostPath) };
    if csi.driver != DRIVER {
        return Kind::OtherDriver(csi.driver.clone());
    }
    let map = csi.volume_attributes.clone().unwrap_or_default();
    if let Some(filesystem) = map.get(FILESYSTEM) {
        let options = remote_settings::check_volume(spec)
            .and_then(|()| remote_settings::mount_options(spec.mount_options.as_deref().unwrap_or_default()));
        return Kind::Remote { filesystem: filesystem.clone(), path: remote_settings::directory_in(&map), options };
    }
    let filesystem = if is_block(spec) {
        Filesystem::Raw
    } else {
        map.get(SHARED).or(csi.fs_type.as_ref()).and_then(|name| name.parse().ok()).unwrap_or_default()
    };
    Kind::Local {
        handle: csi.volume_handle.clone(),
        attributes: Attributes::parse(&map),
        filesystem,
        shared: map.contains_key(SHARED),
    }
}

/// local-lvm-provisioner wrote the node's name as the value of its hostname label, and a path of a
/// directory and a name below that.
fn host_path_attributes(spec: &PersistentVolumeSpec) -> Option<Attributes> {
    let path = &spec.host_path.as_ref()?.path;
    let terms = &spec.node_affinity.as_ref()?.required.as_ref()?.node_selector_terms;
    let mut requirements = terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
    let hostname = requirements.find(|found| found.key == "kubernetes.io/hostname" && found.operator == "In")?;
    let [node] = hostname.values.as_deref()? else { return None };
    let names = crate::text::parts(path);
    if !path.starts_with('/') || names.len() < 2 {
        return None;
    }
    let location = Location::HostPath(format!("/{}", names.join("/")));
    Some(Attributes { node: node.as_str().into(), pool: LOCAL_LVM_POOL.into(), location })
}

fn is_block(spec: &PersistentVolumeSpec) -> bool {
    spec.volume_mode.as_deref() == Some("Block")
}

/// Kubelet tells a driver only the first access mode, so we look at all of them here.
fn is_read_only(spec: &PersistentVolumeSpec) -> bool {
    let modes = spec.access_modes.as_deref().unwrap_or_default();
    let has_only_readers = !modes.is_empty() && modes.iter().all(|mode| mode == "ReadOnlyMany");
    let mut options = spec.mount_options.iter().flatten().flat_map(|entry| entry.split(',')).map(str::trim);
    let is_mounted_read_only = options.rfind(|option| ["ro", "rw"].contains(option)) == Some("ro");
    has_only_readers || is_mounted_read_only || spec.csi.as_ref().is_some_and(|csi| csi.read_only == Some(true))
}

fn unsupported_settings(spec: &PersistentVolumeSpec) -> Vec<UnsupportedSetting> {
    let Some(csi) = spec.csi.as_ref().filter(|csi| csi.driver == DRIVER) else { return Vec::new() };
    let class = spec.volume_attributes_class_name.clone().filter(|name| !name.is_empty());
    let mut settings = Vec::from_iter(class.map(UnsupportedSetting::AttributesClass));
    settings.extend(secret_fields(csi).map(UnsupportedSetting::Secret));
    let map = csi.volume_attributes.clone().unwrap_or_default();
    // A remote volume with an unknown attribute is not mounted at all, and its pods are told why.
    if !map.contains_key(FILESYSTEM) {
        settings.extend(attributes::check_supported(&map).err());
    }
    settings
}

/// The names of the references to Secrets that are set.
fn secret_fields(csi: &CSIPersistentVolumeSource) -> impl Iterator<Item = &'static str> {
    let fields = [
        ("nodeStageSecretRef", &csi.node_stage_secret_ref),
        ("nodePublishSecretRef", &csi.node_publish_secret_ref),
        ("nodeExpandSecretRef", &csi.node_expand_secret_ref),
        ("controllerPublishSecretRef", &csi.controller_publish_secret_ref),
        ("controllerExpandSecretRef", &csi.controller_expand_secret_ref),
    ];
    fields.into_iter().filter(|(_, secret)| secret.is_some()).map(|(name, _)| name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn parse(spec: Value) -> Volume {
        Volume::parse(&from_value(json!({"metadata": {"name": "v"}, "spec": spec})).unwrap())
    }

    #[test]
    fn a_volume_is_of_exactly_one_kind() {
        let csi = |driver, attributes| json!({"csi": {"driver": driver, "volumeAttributes": attributes}});
        let host_path = |path, nodes: &[&str]| {
            let hostname = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": nodes});
            let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [hostname]}]}});
            json!({"hostPath": {"path": path}, "nodeAffinity": affinity})
        };
        for (spec, kind) in [
            (csi(DRIVER, json!({"node": "n", "pool": "p", "directory": "/p"})), "Local"),
            (csi(DRIVER, json!({})), "Local"),
            (csi(DRIVER, json!({"filesystem": "f"})), "Remote"),
            (csi("other", json!({"filesystem": "f"})), "OtherDriver"),
            (host_path("/data/a", &["n"]), "HostPath"),
            (host_path("/data", &["n"]), "Other"),
            (host_path("data/a", &["n"]), "Other"),
            (host_path("/data/a", &["n", "m"]), "Other"),
        ] {
            let found = format!("{:?}", parse(spec.clone()).kind);
            assert_eq!(found.split([' ', '(']).next(), Some(kind), "{spec}");
        }
    }

    #[test]
    fn a_volume_is_read_only_if_any_of_three_settings_says_so() {
        for (spec, read_only) in [
            (json!({"accessModes": ["ReadOnlyMany"]}), true),
            (json!({"accessModes": ["ReadOnlyMany", "ReadWriteOnce"]}), false),
            (json!({"mountOptions": ["rw", "noatime, ro"]}), true),
            (json!({"mountOptions": ["ro,rw"]}), false),
            (json!({"csi": {"readOnly": true}}), true),
            (json!({}), false),
        ] {
            assert_eq!(parse(spec.clone()).read_only, read_only, "{spec}");
        }
    }

    #[test]
    fn each_secret_reference_is_named_on_a_local_and_on_a_remote_volume() {
        for attributes in [json!({"node": "n", "pool": "p", "directory": "/p"}), json!({"filesystem": "f"})] {
            for call in ["nodeStage", "nodePublish", "nodeExpand", "controllerPublish", "controllerExpand"] {
                let field = format!("{call}SecretRef");
                let csi = json!({"driver": DRIVER, "volumeAttributes": attributes, &field: {"name": "keys"}});
                let found = parse(json!({"csi": csi})).unsupported;
                assert!(matches!(found[..], [UnsupportedSetting::Secret(name)] if name == field), "{found:?}");
            }
        }
    }
}
