//! What is said of a snapshot, and of the way in which a volume is held still for one.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How long a volume's writers may be made to wait, unless the class says otherwise. It is well below the 30 s
/// after which a database's peers and a pod's probes usually give up.
pub const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(10);

/// How a volume's contents are held at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Method {
    ThinSnapshot,
    DeviceMapper,
    Reflink,
    /// The filesystem is frozen for the whole copy.
    Freeze,
    /// Nothing uses the volume. If a pod starts during the copy, the copy starts again.
    Idle,
}

/// The VolumeSnapshot that a snapshot was taken for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its VolumeSnapshotClass.
    pub class_name: String,
    /// The claim that had the volume.
    pub claim_name: String,
}

/// What the record of a snapshot that no object claims says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OrphanSnapshot {
    /// Its instant, in seconds since 1970.
    pub taken: i64,
    /// The VolumeSnapshot that it was taken for. Absent: the standalone plugin took it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}
