//! Volumes on a disk that no object claims. Their records say enough to give them back to their claims.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, local_volume::Filesystem};

/// Keeps a StorageNode far below etcd's limit on an object's size.
pub const LISTED_ORPHANS: usize = 500;

/// On a PersistentVolume that `recover` made. The claim that it waits for gets no new volume.
pub const RECOVERED: &str = "mountwright.dev/recovered";
/// On a PersistentVolume: the `order` in its volume's record.
pub const ORDER: &str = "mountwright.dev/order";
/// On a LocalVolume by which the operator erases an orphan: that orphan's id.
pub const ERASES: &str = "mountwright.dev/erases-orphan";
/// With the value `true`, gives a claim a new volume although an old one has its name.
pub const START_EMPTY: &str = "mountwright.dev/start-empty";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Orphan {
    /// The volume's id, which was its PersistentVolume's handle.
    pub id: String,
    /// Its size.
    pub size: Bytes,
    /// The claim that last had it, as `namespace/name`. Absent: its record names none, or cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// That claim's storage class.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub storage_class_name: String,
    /// Its access modes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub access_modes: Vec<String>,
    /// Its filesystem; `none` for a raw block volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filesystem: Option<Filesystem>,
    /// The UID of the LocalVolume that had it made. It tells two volumes with one id apart.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub order: String,
}
