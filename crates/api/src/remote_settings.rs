//! What a storage class or a PersistentVolume on a remote filesystem may ask for.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeSpec;

use crate::{Explain, attributes::is_from_kubernetes};

/// The class parameter and the volume attribute that name a RemoteFilesystem.
pub const FILESYSTEM: &str = "filesystem";
/// The volume attribute that names a directory in it.
pub const PATH: &str = "path";
/// The class parameter that gives each claim a directory.
const DIRECTORY: &str = "directory";

/// The options that each pod's mount can have for itself. Any other would be the whole filesystem's.
const MOUNT_OPTIONS: [&str; 20] = [
    "ro",
    "rw",
    "noexec",
    "exec",
    "nosuid",
    "suid",
    "nodev",
    "dev",
    "nosymfollow",
    "symfollow",
    "noatime",
    "atime",
    "relatime",
    "strictatime",
    "nodiratime",
    "diratime",
    "defaults",
    "_netdev",
    "nofail",
    "",
];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidSetting {
    #[error("parameter {0:?} is unknown (with filesystem, the only other is directory)")]
    UnknownParameter(String),
    #[error("parameter directory is {0:?}, not PerClaim or PerClaimName")]
    DirectoryParameter(String),
    #[error("the volume's path {0:?} contains ..")]
    PathLeadsOut(String),
    #[error("the volume's attribute {0:?} is not supported (the only ones are filesystem and path)")]
    Attribute(String),
    #[error("the volume's {0} is not supported (the keys come from the RemoteFilesystem)")]
    Secret(&'static str),
    #[error("the volume's volumeAttributesClassName is not supported")]
    AttributesClass,
    #[error("the volume's volumeMode Block is not supported (a remote filesystem has only files)")]
    Block,
    #[error("mount option {0:?} cannot be given to one volume of a remote filesystem")]
    MountOption(String),
}

impl Explain for InvalidSetting {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::UnknownParameter(_) | Self::DirectoryParameter(_) => "create the class again with that corrected",
            Self::MountOption(_) => "put it in the RemoteFilesystem",
            Self::PathLeadsOut(_) | Self::Attribute(_) | Self::Secret(_) | Self::AttributesClass | Self::Block => {
                "create the PersistentVolume again without it"
            }
        };
        Some(cure.into())
    }
}

/// What a class gives each claim, unless that is the whole filesystem.
pub enum ClaimDirectory {
    PerClaim,
    PerClaimName,
}

impl ClaimDirectory {
    /// Reads the parameters of a class that names a filesystem.
    pub fn parse(parameters: &BTreeMap<String, String>) -> Result<Option<Self>, InvalidSetting> {
        if let Some(unknown) = parameters.keys().find(|key| ![FILESYSTEM, DIRECTORY].contains(&key.as_str())) {
            return Err(InvalidSetting::UnknownParameter(unknown.clone()));
        }
        match parameters.get(DIRECTORY).map(String::as_str) {
            None => Ok(None),
            Some("PerClaim") => Ok(Some(Self::PerClaim)),
            Some("PerClaimName") => Ok(Some(Self::PerClaimName)),
            Some(other) => Err(InvalidSetting::DirectoryParameter(other.into())),
        }
    }
}

/// The directory that a volume's attributes name, with no `/` at either end.
pub(crate) fn directory_in(attributes: &BTreeMap<String, String>) -> Result<String, InvalidSetting> {
    let path = attributes.get(PATH).map_or("", String::as_str);
    let names = crate::text::parts(path);
    if names.contains(&"..") { Err(InvalidSetting::PathLeadsOut(path.into())) } else { Ok(names.join("/")) }
}

/// Refuses what a PersistentVolume on a remote filesystem asks for and would not get. Another driver's attribute
/// for a directory would otherwise give its pods the whole filesystem.
pub(crate) fn check_volume(spec: &PersistentVolumeSpec) -> Result<(), InvalidSetting> {
    let Some(csi) = &spec.csi else { return Ok(()) };
    let is_known = |key: &str| [FILESYSTEM, PATH].contains(&key) || is_from_kubernetes(key);
    if let Some((key, _)) = csi.volume_attributes.iter().flatten().find(|(key, _)| !is_known(key)) {
        Err(InvalidSetting::Attribute(key.clone()))
    } else if csi.node_publish_secret_ref.is_some() {
        Err(InvalidSetting::Secret("nodePublishSecretRef"))
    } else if csi.node_stage_secret_ref.is_some() {
        Err(InvalidSetting::Secret("nodeStageSecretRef"))
    } else if spec.volume_attributes_class_name.is_some() {
        Err(InvalidSetting::AttributesClass)
    } else if spec.volume_mode.as_deref() == Some("Block") {
        Err(InvalidSetting::Block)
    } else {
        Ok(())
    }
}

/// The single options of a class's or a volume's list.
pub fn mount_options(entries: &[String]) -> Result<Vec<String>, InvalidSetting> {
    let check = |option: &str| {
        if MOUNT_OPTIONS.contains(&option) {
            return Ok(option.to_owned());
        }
        // The option's value may be a secret.
        Err(InvalidSetting::MountOption(option.split('=').next().unwrap_or_default().into()))
    };
    entries.iter().flat_map(|entry| entry.split(',')).map(str::trim).map(check).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_setting_that_would_have_no_effect_is_refused_by_name() {
        let check = |csi: serde_json::Value| super::check_volume(&serde_json::from_value(json!({"csi": csi})).unwrap());
        let attributes = json!({"filesystem": "f", "path": "p", "storage.kubernetes.io/csiProvisionerIdentity": "1"});
        check(json!({"volumeAttributes": attributes})).unwrap();
        for (csi, name) in [
            (json!({"volumeAttributes": {"filesystem": "f", "subDir": "team"}}), "\"subDir\""),
            (json!({"volumeAttributes": {"Path": "team"}}), "\"Path\""),
            (json!({"nodePublishSecretRef": {"name": "own-keys"}}), "nodePublishSecretRef"),
            (json!({"nodeStageSecretRef": {"name": "own-keys"}}), "nodeStageSecretRef"),
        ] {
            assert!(check(csi).unwrap_err().to_string().contains(name), "{name}");
        }
    }

    #[test]
    fn an_option_of_the_whole_filesystem_is_refused_by_its_name_alone() {
        let parse = |entries: [&str; 2]| super::mount_options(&entries.map(String::from));
        assert_eq!(parse(["ro, noexec", "noatime"]).unwrap(), ["ro", "noexec", "noatime"]);
        let refusal = parse(["ro", "password=hunter2"]).unwrap_err().to_string();
        assert!(refusal.contains("\"password\"") && !refusal.contains("hunter2"), "{refusal}");
    }
}
