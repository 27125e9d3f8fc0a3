//! A PersistentVolume's `volumeAttributes`. They say where the volume is, so that kubelet can
//! mount it, and its LocalVolume can be rebuilt, when every object of ours is gone.

use std::collections::BTreeMap;

use crate::{Explain, NodeName, local_volume::Location};

/// Pods get the volume over NFS. Its value is the filesystem, which as `fsType` would invite `fsGroup`.
pub const SHARED: &str = "shared";
const NODE: &str = "node";
const POOL: &str = "pool";
const DIRECTORY: &str = "directory";
const VOLUME_GROUP: &str = "volumeGroup";
const THIN_POOL: &str = "thinPool";
/// Kubelet adds the pod's name and the like under this.
const KUBELETS_PREFIX: &str = "csi.storage.k8s.io/";
/// Kubernetes' external provisioner leaves it on each volume, and it asks for nothing.
const PROVISIONER_IDENTITY: &str = "storage.kubernetes.io/csiProvisionerIdentity";

#[derive(Clone, Debug, PartialEq)]
pub struct Attributes {
    pub node: NodeName,
    pub pool: String,
    pub location: Location,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidAttributes {
    #[error("the PersistentVolume lacks spec.csi.volumeAttributes.{0}")]
    Missing(&'static str),
    #[error("the PersistentVolume's attribute directory is {0:?}")]
    RelativeDirectory(String),
}

impl Explain for InvalidAttributes {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::Missing(_) => "create it again with that attribute",
            Self::RelativeDirectory(_) => "create it again with an absolute path",
        };
        Some(cure.into())
    }
}

/// A setting of a PersistentVolume that would have no effect.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UnsupportedSetting {
    #[error("the PersistentVolume has the attribute {0:?}, which Mountwright does not support")]
    Attribute(String),
    #[error("the PersistentVolume has spec.csi.{0}, which Mountwright does not support")]
    Secret(&'static str),
    #[error("VolumeAttributesClass {0} is not applied, because Mountwright supports none")]
    AttributesClass(String),
}

impl Explain for UnsupportedSetting {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::Attribute(_) | Self::Secret(_) => "create it again without that",
            Self::AttributesClass(_) => "remove spec.volumeAttributesClassName from the PersistentVolume",
        };
        Some(cure.into())
    }
}

/// Whether Kubernetes itself adds this attribute, which then asks for nothing.
pub(crate) fn is_from_kubernetes(key: &str) -> bool {
    key == PROVISIONER_IDENTITY || key.starts_with(KUBELETS_PREFIX)
}

/// Refuses each attribute that neither says where the volume is nor comes from Kubernetes. This is not part of
/// [`Attributes::parse`], because such a volume must still be found, reported on and erased.
pub fn check_supported(map: &BTreeMap<String, String>) -> Result<(), UnsupportedSetting> {
    let has = |key| map.get(key).is_some_and(|value| !value.is_empty());
    let is_supported = |key: &str| match key {
        NODE | POOL | SHARED | VOLUME_GROUP => true,
        DIRECTORY => !has(DIRECTORY) || !has(VOLUME_GROUP),
        THIN_POOL => !has(THIN_POOL) || has(VOLUME_GROUP),
        _ => is_from_kubernetes(key),
    };
    match map.keys().find(|key| !is_supported(key)) {
        Some(key) => Err(UnsupportedSetting::Attribute(key.clone())),
        None => Ok(()),
    }
}

impl Attributes {
    /// Other keys are left to [`check_supported`].
    pub fn parse(map: &BTreeMap<String, String>) -> Result<Self, InvalidAttributes> {
        let get = |key| map.get(key).filter(|v| !v.is_empty()).cloned().ok_or(InvalidAttributes::Missing(key));
        let location = match get(VOLUME_GROUP) {
            Ok(group) => Location::lvm(&group, get(THIN_POOL).ok().as_deref()),
            Err(_) => match get(DIRECTORY)? {
                path if path.starts_with('/') => Location::directory(&path),
                path => return Err(InvalidAttributes::RelativeDirectory(path)),
            },
        };
        Ok(Self { node: NodeName(get(NODE)?), pool: get(POOL)?, location })
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        let mut pairs = vec![(NODE, self.node.as_str()), (POOL, &self.pool)];
        match &self.location {
            Location::Directory(path) => pairs.push((DIRECTORY, path)),
            Location::VolumeGroup(name) => pairs.push((VOLUME_GROUP, name)),
            Location::ThinPool(name) => pairs.extend([VOLUME_GROUP, THIN_POOL].into_iter().zip(name.split('/'))),
            // Its PersistentVolume is not of our driver, and has no attributes.
            Location::HostPath(_) => {}
        }
        pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn stored_attributes_keep_their_meaning() {
        for (mut stored, location) in [
            (json!({"directory": "/srv/p"}), Location::Directory("/srv/p".into())),
            (json!({"volumeGroup": "vg"}), Location::VolumeGroup("vg".into())),
            (json!({"volumeGroup": "vg", "thinPool": "thin"}), Location::ThinPool("vg/thin".into())),
        ] {
            (stored["node"], stored["pool"]) = (json!("n1"), json!("fast"));
            let map = from_value(stored).unwrap();
            let parsed = Attributes::parse(&map).unwrap();
            assert_eq!((&parsed.location, parsed.to_map()), (&location, map));
        }
    }

    #[test]
    fn an_attribute_that_would_have_no_effect_is_named() {
        for (key, is_supported) in [
            ("shared", true),
            ("csi.storage.k8s.io/pod.name", true),
            ("storage.kubernetes.io/csiProvisionerIdentity", true),
            ("subDir", false),
            ("thinPool", false),
        ] {
            let map = from_value(json!({"node": "n1", "pool": "p", "directory": "/srv/p", key: "x"})).unwrap();
            assert_eq!(check_supported(&map).err(), (!is_supported).then(|| UnsupportedSetting::Attribute(key.into())));
        }
    }

    #[test]
    fn a_missing_attribute_is_named() {
        let map = from_value(json!({"node": "n1", "directory": "/srv/p"})).unwrap();
        assert_eq!(Attributes::parse(&map), Err(InvalidAttributes::Missing("pool")));
    }
}
