//! What a pool's disk says about itself, as docs/volumes.md describes it. These types are the
//! stored format: they borrow nothing from the API, so that it cannot change by accident.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use values::{Explain, Filesystem};

pub(crate) const MARKER: &str = "mountwright-pool.json";
pub(crate) const FORMAT: u32 = 1;

/// Says that a directory is a pool, and not the bare mount point of a pool's disk.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Marker {
    format: u32,
    /// The name that the pool had when it was made. A pool of another name may take it over.
    pool: String,
}

impl Marker {
    pub(crate) fn new(pool: &str) -> Self {
        Self { format: FORMAT, pool: pool.into() }
    }
}

/// Enough to write a volume's PersistentVolume again. It is stored beside an image, or in a logical volume's tags.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) format: u32,
    pub(crate) id: String,
    pub(crate) pool: String,
    /// The size that the volume's user has been given. The device is larger while the volume grows.
    pub(crate) size: u64,
    pub(crate) filesystem: String,
    pub(crate) claim: Option<Claim>,
    /// The UID of the LocalVolume that had the volume made.
    #[serde(default, rename = "order")]
    pub(crate) creator: String,
    /// The sector size of an image's loop device. A logical volume has that of its disks, and release 0.1 recorded none.
    #[serde(default, rename = "sectorSize", skip_serializing_if = "Option::is_none")]
    pub(crate) sector_size: Option<u32>,
    /// That of the filesystem in an image. LVM keeps a logical volume's identity itself, and release 0.1 recorded none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uuid: Option<String>,
}

/// The claim that has the volume, or last had it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub storage_class_name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub access_modes: Vec<String>,
}

impl Record {
    pub(crate) fn filesystem(&self) -> Option<Filesystem> {
        serde_json::from_value(self.filesystem.as_str().into()).ok()
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DecodeError {
    #[error("a later Mountwright wrote it, in format {0}")]
    LaterFormat(u32),
    /// With the JSON parser's own words.
    #[error("it is damaged ({0})")]
    Damaged(String),
}

impl Explain for DecodeError {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::LaterFormat(_) => "upgrade this one",
            Self::Damaged(_) => "empty the file, and it is written again",
        };
        Some(cure.into())
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut text = serde_json::to_vec_pretty(value).expect("strings and numbers always encode");
    text.push(b'\n');
    text
}

pub(crate) fn decode<T: DeserializeOwned>(text: &[u8]) -> Result<T, DecodeError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let damaged = |error: serde_json::Error| DecodeError::Damaged(error.to_string());
    match serde_json::from_slice::<Header>(text).map_err(damaged)?.format {
        ..=FORMAT => serde_json::from_slice(text).map_err(damaged),
        later => Err(DecodeError::LaterFormat(later)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Disks hold this. Never edit it; add the next format beside it.
    const RECORD_1: &str = r#"{"format": 1, "id": "pvc-1", "pool": "fast", "size": 67108864, "filesystem": "xfs", "order": "2",
        "claim": {"namespace": "team", "name": "data", "uid": "1", "storageClassName": "quick"}}"#;

    #[test]
    fn format_1_is_read_and_written() {
        let record: Record = decode(RECORD_1.as_bytes()).unwrap();
        let as_json = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).unwrap();
        assert_eq!(as_json(&encode(&record)), as_json(RECORD_1.as_bytes()));
        assert_eq!(decode(br#"{"format": 1, "pool": "fast"}"#), Ok(Marker::new("fast")));
    }

    #[test]
    fn format_1_may_have_a_sector_size() {
        let text = RECORD_1.replace(r#""order""#, r#""sectorSize": 4096, "order""#);
        let record: Record = decode(text.as_bytes()).unwrap();
        assert_eq!(record.sector_size, Some(4096));
        assert_eq!(decode(&encode(&record)), Ok(record));
    }

    #[test]
    fn fuzz_records() {
        testkit::fuzz(&[RECORD_1], |input| {
            let record: Record = decode(input).ok()?;
            assert!(record.format <= FORMAT);
            assert_eq!(decode(&encode(&record)), Ok(record));
            Some(())
        });
    }

    #[test]
    fn a_later_format_is_told_from_damage() {
        assert_eq!(decode::<Record>(br#"{"format": 2}"#), Err(DecodeError::LaterFormat(2)));
        for cut in 0..RECORD_1.len() {
            assert!(matches!(decode::<Record>(&RECORD_1.as_bytes()[..cut]), Err(DecodeError::Damaged(_))));
        }
    }
}
