//! What a local volume is made with, and what its disk says about it.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, snapshot::OrphanSnapshot};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Filesystem {
    #[default]
    Ext4,
    Xfs,
    #[serde(rename = "none")]
    Raw,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("filesystem {0:?} is not supported; use ext4 or xfs")]
pub struct UnknownFilesystem(pub String);

impl Filesystem {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Raw => "none",
        }
    }

    pub fn minimum_size(self) -> Bytes {
        match self {
            // The smallest journal takes 4 MiB, and mke2fs makes none on less than 8 MiB.
            Self::Ext4 => Bytes::mib(16),
            // mkfs.xfs refuses less since 5.19.
            Self::Xfs => Bytes::mib(300),
            Self::Raw => Bytes::MIB,
        }
    }
}

impl FromStr for Filesystem {
    type Err = UnknownFilesystem;

    fn from_str(name: &str) -> Result<Self, UnknownFilesystem> {
        let known = [Self::Ext4, Self::Xfs].into_iter().find(|f| f.name().eq_ignore_ascii_case(name));
        known.ok_or_else(|| UnknownFilesystem(name.to_owned()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RootDirectory {
    /// The owner.
    #[schemars(with = "i64", range(min = 0, max = 4_294_967_294u32))]
    pub uid: u32,
    /// The group.
    #[schemars(with = "i64", range(min = 0, max = 4_294_967_294u32))]
    pub gid: u32,
    /// The permission bits, as a decimal number.
    #[schemars(with = "i32", range(min = 0, max = 0o7777))]
    pub mode: u32,
}

impl Default for RootDirectory {
    /// As with an emptyDir, any user of the pod can write. The node's users cannot reach it.
    fn default() -> Self {
        Self { uid: 0, gid: 0, mode: 0o777 }
    }
}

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
    /// The UID of the LocalVolume for which it was created. It tells two volumes with one id apart.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub order: String,
    /// Its image is shorter than its record says, or has just been written to, as while it is being copied here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incomplete: bool,
    /// The name of its PersistentVolume, if that was not its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_name: Option<String>,
    /// It was filled to replace its claim's volume, and no pod has had it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub standby: bool,
    /// The id of the volume that was to replace it. No pod can mount it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub successor: Option<String>,
    /// Its claim was given that volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replaced: bool,
    /// It is a snapshot, and `size` is the room that it takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<OrphanSnapshot>,
}

/// The reasons of a LocalVolume's or a LocalSnapshot's `Ready` condition. The controller acts on them.
pub mod reason {
    pub const AVAILABLE: &str = "Available";
    /// It is being zeroed or copied, which can take hours.
    pub const WORKING: &str = "Working";
    pub const ERASED: &str = "Erased";
    pub const NO_SPACE: &str = "NoSpace";
    pub const POOL_UNAVAILABLE: &str = "PoolUnavailable";
    pub const MISSING: &str = "Missing";
    pub const IN_USE: &str = "InUse";
    pub const FAILED: &str = "Failed";
    /// Its record names a successor that its spec does not.
    pub const CLOSED: &str = "Closed";
    /// The same, and the record says that its claim was given that successor.
    pub const REPLACED: &str = "Replaced";
    /// What it is to be filled from cannot be reached.
    pub const SOURCE_UNAVAILABLE: &str = "SourceUnavailable";
    /// The copy has failed for good, and is not tried again.
    pub const GIVEN_UP: &str = "GivenUp";
}
