//! Names that end up in users' clusters and on their disks. None of them may ever change.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The CSI driver, and the `provisioner` of storage classes.
pub const DRIVER: &str = "csi.mountwright.dev";
/// Holds [`NodeName::label`]: on Nodes as the topology key, and on LocalVolumes.
pub const NODE_LABEL: &str = "mountwright.dev/node";
/// The key and value of the label on our CRDs and pods.
pub const PRODUCT_LABEL: [&str; 2] = ["app.kubernetes.io/name", "mountwright"];
/// Kubernetes' limit on a label's value.
const LABEL_LENGTH: usize = 63;
/// Leaves room for a suffix within a file name (255) and for a prefix within an LV name (127).
const VOLUME_ID_LENGTH: usize = 100;
/// A snapshot's id is this, and so many hexadecimal digits. LVM reserves the names that begin with `snapshot`.
const SNAPSHOT_PREFIX: &str = "snap-";
const SNAPSHOT_DIGITS: usize = 32;
const TRACKER_PREFIX: &str = "track-";
const BACKUP_PREFIX: &str = "for-backup-";

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(text: &str) -> String {
    hex(&Sha256::digest(text))
}

/// Sixteen hexadecimal digits that stand for `text` where it is too long or not a valid name.
pub fn digest(text: &str) -> String {
    sha256(text)[..16].into()
}

/// Where kubelet has a driver stage a volume, from its own directory.
pub fn staging_path(driver: &str, handle: &str) -> String {
    format!("plugins/kubernetes.io/csi/{driver}/{}/globalmount", sha256(handle))
}

/// The same for a raw volume, which goes by the name of its PersistentVolume.
pub fn raw_staging_path(persistent_volume: &str) -> String {
    format!("plugins/kubernetes.io/csi/volumeDevices/staging/{persistent_volume}")
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct NodeName(pub String);

impl NodeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name as a label's value. Node names can be four times as long as those.
    pub fn label(&self) -> String {
        if self.0.len() <= LABEL_LENGTH {
            return self.0.clone();
        }
        let digest = digest(&self.0);
        let prefix: String = self.0.chars().take(LABEL_LENGTH - digest.len() - 1).collect();
        format!("{prefix}_{digest}")
    }
}

impl From<&str> for NodeName {
    fn from(name: &str) -> Self {
        Self(name.to_owned())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A volume's CSI handle, or the name of a snapshot in its pool. It is safe as an object's name and as a file's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VolumeId(String);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a volume id: those have up to {VOLUME_ID_LENGTH} lower-case letters, digits and inner dashes")]
pub struct InvalidVolumeId(pub String);

impl VolumeId {
    pub fn for_claim(uid: &str) -> Result<Self, InvalidVolumeId> {
        format!("pvc-{uid}").parse()
    }

    /// `key` is any text that belongs to this one snapshot.
    pub fn for_snapshot(key: &str) -> Self {
        Self(format!("{SNAPSHOT_PREFIX}{}", &sha256(key)[..SNAPSHOT_DIGITS]))
    }

    /// For the volume that is to replace a claim's. `key` is any text that belongs to this one replacement.
    pub fn for_successor(key: &str) -> Self {
        Self(format!("vol-{}", &sha256(key)[..SNAPSHOT_DIGITS]))
    }

    /// For the room of a view that tells a move which blocks change.
    pub fn for_tracker(key: &str) -> Self {
        Self(format!("{TRACKER_PREFIX}{}", &sha256(key)[..SNAPSHOT_DIGITS]))
    }

    /// For the view that a backup reads. Where the pool has no view that lasts, that is a snapshot.
    pub fn for_backup(key: &str) -> Self {
        Self(format!("{BACKUP_PREFIX}{}", &sha256(key)[..SNAPSHOT_DIGITS]))
    }

    pub fn is_snapshot(&self) -> bool {
        self.is_made_with(SNAPSHOT_PREFIX) || self.is_for_backup()
    }

    pub fn is_for_backup(&self) -> bool {
        self.is_made_with(BACKUP_PREFIX)
    }

    pub fn is_tracker(&self) -> bool {
        self.is_made_with(TRACKER_PREFIX)
    }

    fn is_made_with(&self, prefix: &str) -> bool {
        let Some(digits) = self.0.strip_prefix(prefix) else { return false };
        digits.len() == SNAPSHOT_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for VolumeId {
    type Err = InvalidVolumeId;

    fn from_str(text: &str) -> Result<Self, InvalidVolumeId> {
        let valid = (1..=VOLUME_ID_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && text.trim_matches('-') == text;
        if valid { Ok(Self(text.to_owned())) } else { Err(InvalidVolumeId(text.to_owned())) }
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_node_name_is_its_own_label() {
        assert_eq!(NodeName::from("gpu-1.example.org").label(), "gpu-1.example.org");
    }

    #[test]
    fn long_node_names_get_distinct_labels_that_fit() {
        let [a, b] = ["a", "b"].map(|end| NodeName(format!("{}{end}", "n".repeat(70))).label());
        assert_ne!(a, b);
        assert_eq!(a.len(), 63);
    }

    #[test]
    fn the_digest_is_the_start_of_sha_256() {
        assert_eq!(digest("abc"), "ba7816bf8f01cfea");
    }

    #[test]
    fn only_a_snapshots_id_is_taken_for_one() {
        assert_eq!(VolumeId::for_snapshot("abc").as_str(), "snap-ba7816bf8f01cfea414140de5dae2223");
        assert!(VolumeId::for_snapshot("abc").is_snapshot());
        assert!(!"snap-of-my-data".parse::<VolumeId>().unwrap().is_snapshot());
    }

    #[test]
    fn an_id_cannot_name_another_file() {
        for text in ["", ".", "..", "a/b", "../a", "a.img", "-a", "A", "a\0", &"a".repeat(101)] {
            assert!(text.parse::<VolumeId>().is_err(), "{text:?}");
        }
        assert_eq!(VolumeId::for_claim("0a-1").unwrap().as_str(), "pvc-0a-1");
    }
}
