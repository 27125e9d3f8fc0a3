//! The rows of LVM's JSON reports, as typed values. LVM writes every value as a string.
//! A row describes the moment of its report, and is not kept up to date.

use std::{fmt::Display, fs::File, io, str::FromStr};

use serde::{Deserialize, Deserializer, de::Error};

use crate::{Context, DeviceNumber, Result};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct VolumeGroup {
    #[serde(rename = "vg_free", deserialize_with = "number")]
    pub free: u64,
    #[serde(rename = "vg_extent_size", deserialize_with = "number")]
    pub extent: u64,
    #[serde(rename = "vg_tags", deserialize_with = "list")]
    pub tags: Vec<String>,
    #[serde(rename = "vg_missing_pv_count", deserialize_with = "number")]
    pub missing_disks: u32,
    #[serde(rename = "vg_uuid")]
    pub uuid: String,
    /// The size of its smallest area for metadata, and how many bytes the metadata can still grow by.
    #[serde(rename = "vg_mda_size", deserialize_with = "number")]
    pub metadata_size: u64,
    #[serde(rename = "vg_mda_free", deserialize_with = "number")]
    pub metadata_free: u64,
    /// We have used another group under this name.
    #[serde(skip)]
    pub is_stranger: bool,
}

impl VolumeGroup {
    pub(super) const FIELDS: &str =
        "vg_free,vg_extent_size,vg_tags,vg_missing_pv_count,vg_uuid,vg_mda_size,vg_mda_free";
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct LogicalVolume {
    #[serde(rename = "vg_name")]
    pub group: String,
    #[serde(rename = "vg_free", deserialize_with = "number")]
    pub group_free: u64,
    #[serde(rename = "lv_name")]
    pub name: String,
    #[serde(rename = "lv_size", deserialize_with = "number")]
    pub size: u64,
    #[serde(rename = "lv_tags", deserialize_with = "list")]
    pub tags: Vec<String>,
    /// The thin pool that it is in. Empty for a thick volume.
    #[serde(rename = "pool_lv")]
    pub thin_pool: String,
    /// Known only for a thin pool that is active.
    #[serde(deserialize_with = "percent")]
    pub data_percent: Option<f64>,
    #[serde(deserialize_with = "percent")]
    pub metadata_percent: Option<f64>,
    /// Empty while all is well.
    #[serde(rename = "lv_health_status")]
    pub health: String,
    lv_attr: String,
    vg_uuid: String,
    lv_uuid: String,
    lv_kernel_major: String,
    lv_kernel_minor: String,
}

impl LogicalVolume {
    pub(super) const FIELDS: &str = "vg_name,vg_free,lv_name,lv_size,lv_tags,pool_lv,data_percent,metadata_percent,\
        lv_health_status,lv_attr,vg_uuid,lv_uuid,lv_kernel_major,lv_kernel_minor";

    /// `group/name`, as commands take it.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.group, self.name)
    }

    pub fn uuid(&self) -> &str {
        &self.lv_uuid
    }

    /// `None` while it is not active.
    pub fn device(&self) -> Option<DeviceNumber> {
        Some(DeviceNumber { major: self.lv_kernel_major.parse().ok()?, minor: self.lv_kernel_minor.parse().ok()? })
    }

    // The positions in `lv_attr` are those of lvs(8).
    pub fn is_thin_pool(&self) -> bool {
        self.lv_attr.starts_with('t')
    }

    /// Only thick snapshots count, which LVM removes together with their origin.
    pub fn has_snapshots(&self) -> bool {
        self.lv_attr.starts_with(['o', 'O'])
    }

    pub fn is_suspended(&self) -> bool {
        self.lv_attr.as_bytes().get(4) == Some(&b's')
    }

    /// Whether it is a thick snapshot, which has an origin.
    pub fn is_snapshot(&self) -> bool {
        self.lv_attr.starts_with(['s', 'S'])
    }

    /// A thick snapshot whose room has run out.
    pub fn is_invalid(&self) -> bool {
        matches!(self.lv_attr.as_bytes().get(4), Some(b'I' | b'S'))
    }

    pub fn is_open(&self) -> bool {
        self.lv_attr.as_bytes().get(5) == Some(&b'o')
    }

    pub fn zeroes_new_blocks(&self) -> bool {
        self.lv_attr.as_bytes().get(7) == Some(&b'z')
    }

    /// Opens the active volume for reading. It goes by the kernel's own node and checks the UUID,
    /// because a name under /dev can be stale, and then leads to another volume.
    pub fn open(&self) -> Result<(File, DeviceNumber)> {
        let step = || format!("open {}", self.full_name());
        let number = self.device().ok_or_else(|| io::Error::other("it is not active")).context(step)?;
        let file = File::open(number.node()?).context(step)?;
        let found = std::fs::read_to_string(format!("/sys/dev/block/{number}/dm/uuid")).context(step)?;
        let wanted = format!("LVM-{}{}", self.vg_uuid.replace('-', ""), self.lv_uuid.replace('-', ""));
        if found.trim() == wanted {
            Ok((file, number))
        } else {
            Err(io::Error::other("it has just been deactivated")).context(step)
        }
    }
}

fn number<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(deserializer: D) -> std::result::Result<T, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

fn percent<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Option<f64>, D::Error> {
    Ok(String::deserialize(deserializer)?.parse().ok())
}

fn list<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Vec<String>, D::Error> {
    Ok(String::deserialize(deserializer)?.split_terminator(',').map(Into::into).collect())
}
