//! `StoredBackup`: one backup that a repository holds. The object only repeats the backup's record, so it is made again
//! from the repository on any cluster. As with a LocalVolume, deleting it erases nothing.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, NodeName, local_volume::Filesystem, selector::Labels};

/// Each is an argument of restic, and a tag of the record.
pub const MOST_LABELS: usize = 256;
/// No pool rounds a volume up by more, but for LVM with extents that are larger than its default.
const ROUNDING: Bytes = Bytes::mib(4);

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "StoredBackup",
    category = "mountwright",
    derive = "PartialEq",
    doc = "One backup in a repository, named by that and its id. Read it; Mountwright writes it.",
    printcolumn = r#"{"name": "Namespace", "type": "string", "jsonPath": ".spec.subject.namespace"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.subject.claimName"}"#,
    printcolumn = r#"{"name": "Taken", "type": "date", "jsonPath": ".spec.contents.time"}"#,
    printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".spec.contents.size"}"#,
    printcolumn = r#"{"name": "Erase", "type": "boolean", "jsonPath": ".spec.erase"}"#
)]
#[serde(rename_all = "camelCase")]
/// What its record says.
pub struct StoredBackupSpec {
    /// The BackupRepository that holds it.
    pub repository: String,
    /// Whose it is.
    pub subject: Subject,
    /// What it holds.
    pub contents: Contents,
    /// The id of restic's snapshot of the data.
    pub snapshot: String,
    /// Remove it from the repository. It can no longer be restored, unless this is unset in time.
    #[serde(default)]
    pub erase: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    /// The backup's id.
    pub id: String,
    /// The cluster that made it, by the UID of its namespace kube-system.
    pub cluster: String,
    /// The claim's namespace.
    pub namespace: String,
    /// The VolumeBackup that asked for it.
    pub backup_name: String,
    /// The claim's name.
    pub claim_name: String,
    /// The claim's UID.
    pub claim_uid: String,
    /// The claim's labels.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The storage class of the claim's volume.
    pub storage_class_name: String,
    /// The claim's access modes.
    pub access_modes: Vec<String>,
    /// The size that the claim asked for.
    pub requested: Bytes,
    /// The node that had the volume.
    pub node: NodeName,
    /// The ProtectionSchedule that made the VolumeBackup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<String>,
    /// The time for which that one's run was due.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    /// The instant whose contents it has.
    pub time: MicroTime,
    /// The volume's size.
    pub size: Bytes,
    /// What its filesystem had in use, or else its size.
    pub used: Bytes,
    /// How many inodes its filesystem had in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inodes: Option<u64>,
    /// Its filesystem; `none` for a raw block volume.
    pub filesystem: Filesystem,
    /// The size of its sectors.
    pub sector_size: u32,
}

pub fn name_of(repository: &str, id: &str) -> String {
    format!("{repository}-{id}")
}

impl Subject {
    /// `namespace/name`.
    pub fn claim_key(&self) -> String {
        format!("{}/{}", self.namespace, self.claim_name)
    }
}

impl Contents {
    pub fn is_raw(&self) -> bool {
        self.filesystem == Filesystem::Raw
    }

    /// Whether a claim that asks for so much may be filled with it. Files can go into a smaller volume than they had.
    pub fn fits(&self, requested: Bytes) -> bool {
        self.is_covered_by(requested, self.used)
    }

    fn is_covered_by(&self, requested: Bytes, needed: Bytes) -> bool {
        requested.max(self.filesystem.minimum_size()).round_up(ROUNDING) >= needed
    }

    /// What a volume must have for a claim that [fits](Self::fits). A request that is the old size but for a pool's
    /// rounding gets the old size.
    pub fn least_size(&self, requested: Bytes) -> Bytes {
        if self.is_covered_by(requested, self.size) { self.size } else { self.used.round_up(Bytes::MIB) }
    }
}

impl StoredBackupSpec {
    /// What a claim that is made again asks for: the same as before, unless its volume was larger than that.
    pub fn size_to_request(&self) -> Bytes {
        let Self { subject, contents, .. } = self;
        if contents.is_covered_by(subject.requested, contents.size) { subject.requested } else { contents.size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_may_go_into_a_smaller_volume_and_raw_bytes_may_not() {
        use Filesystem::*;
        // The volume had 104 MiB, because its pool rounded 101 up.
        for (filesystem, used, requested, expected) in [
            (Raw, 104, 101, Some(104)),
            (Raw, 104, 100, None),
            (Ext4, 30, 101, Some(104)),
            (Ext4, 30, 200, Some(104)),
            (Ext4, 30, 50, Some(30)),
            (Ext4, 30, 28, None),
        ] {
            let time = MicroTime(Default::default());
            let (size, used, requested) = (Bytes::mib(104), Bytes::mib(used), Bytes::mib(requested));
            let contents = Contents { time, size, used, inodes: None, filesystem, sector_size: 512 };
            let least = contents.fits(requested).then(|| contents.least_size(requested));
            assert_eq!(least, expected.map(Bytes::mib), "{filesystem:?} {requested}");
        }
    }
}
