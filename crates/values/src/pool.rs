//! A pool as one node sees it: where its volumes go, and how much space they may take.

use std::{borrow::Cow, fmt};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::bytes::{self, Bytes, InvalidSize, Written};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Location {
    /// The directory of a file pool.
    Directory(String),
    /// An LVM volume group.
    VolumeGroup(String),
    /// An LVM thin pool, as `group/pool`.
    ThinPool(String),
    /// Where a volume of local-lvm-provisioner is mounted. It may be in any volume group.
    HostPath(String),
}

impl Location {
    /// A volume group, or a thin pool in it.
    pub fn lvm(group: &str, thin: Option<&str>) -> Self {
        thin.map_or_else(|| Self::VolumeGroup(group.into()), |thin| Self::ThinPool(format!("{group}/{thin}")))
    }

    /// The directory at an absolute `path`, in one spelling, so that equal locations compare equal.
    pub fn directory(path: &str) -> Self {
        let parts = path.split('/').filter(|part| !part.is_empty());
        Self::Directory(parts.flat_map(|part| ["/", part]).collect())
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) | Self::HostPath(path) => f.write_str(path),
            Self::ThinPool(name) => write!(f, "thin pool {name}"),
            Self::VolumeGroup(name) => write!(f, "volume group {name}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePool {
    /// The StoragePool.
    pub name: String,
    /// Where its volumes go.
    pub location: Location,
    /// Space that volumes leave free there. Absent: the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserve: Option<Reserve>,
    /// The most that volumes there may add up to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bytes>,
    /// The disks to make the volume group from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    /// What volumes may add up to, as a percentage of the thin pool. Absent: 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overcommit_percent: Option<u32>,
}

impl NodePool {
    pub fn new(name: &str, location: Location) -> Self {
        Self { name: name.into(), location, reserve: None, limit: None, devices: Vec::new(), overcommit_percent: None }
    }

    /// Ties a report to the settings that it was made with.
    pub fn digest(&self) -> String {
        crate::names::digest(&serde_json::json!(self).to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ThinUse {
    /// How much of its data space has been written.
    pub data_percent: u32,
    /// How much of its metadata space is in use.
    pub metadata_percent: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "String")]
pub enum Reserve {
    Percent(u8),
    Size(Bytes),
}

impl Reserve {
    /// For a pool that names none. Kubelet evicts pods below 15% free (`imagefs.available`), and
    /// images and logs need room to grow before they get there.
    pub fn default_for(filesystem: Bytes) -> Bytes {
        Self::Percent(15).of(filesystem) + Self::Percent(5).of(filesystem).min(Bytes::mib(5 << 10))
    }

    pub fn of(self, filesystem: Bytes) -> Bytes {
        match self {
            Self::Percent(percent) => Bytes(filesystem.0.div_ceil(100).saturating_mul(percent.into())),
            Self::Size(size) => size,
        }
    }
}

impl TryFrom<Written> for Reserve {
    type Error = InvalidSize;

    fn try_from(written: Written) -> Result<Self, InvalidSize> {
        if let Written::Text(text) = &written
            && let Some(Ok(percent @ ..=100)) = text.strip_suffix('%').map(str::parse)
        {
            return Ok(Self::Percent(percent));
        }
        written.try_into().map(Self::Size)
    }
}

impl From<Reserve> for String {
    fn from(reserve: Reserve) -> Self {
        match reserve {
            Reserve::Percent(percent) => format!("{percent}%"),
            Reserve::Size(size) => size.to_string(),
        }
    }
}

impl JsonSchema for Reserve {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Reserve".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let pattern = format!("^((100|[0-9]{{1,2}})%|{})$", bytes::PATTERN);
        json_schema!({"x-kubernetes-int-or-string": true, "minimum": 0, "pattern": pattern})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_default_reserve_has_headroom_that_stops_growing() {
        let gib = |count: u64| Bytes::mib(count << 10);
        assert_eq!(
            [gib(50), gib(1000)].map(Reserve::default_for).map(|reserve| reserve.round_down(gib(1))),
            [gib(10), gib(155)]
        );
    }

    #[test]
    fn a_reserve_is_a_share_or_a_size() {
        for (written, bytes) in [(json!("15%"), 150), (json!("0%"), 0), (json!("1Ki"), 1024), (json!(7), 7)] {
            assert_eq!(from_value::<Reserve>(written).unwrap().of(Bytes(1000)), Bytes(bytes));
        }
        assert!(from_value::<Reserve>(json!("101%")).is_err());
    }
}
