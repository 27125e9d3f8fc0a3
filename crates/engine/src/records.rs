//! What a pool's disk says about itself, as docs/volumes.md describes it. These types are the
//! stored format: they borrow nothing from the API, so that it cannot change by accident.

use api::{
    Bytes, VolumeId,
    local_volume::{Filesystem, LocalVolumeSpec},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::store::Stored;

pub(super) const MARKER: &str = "mountwright-pool.json";
pub(super) const FORMAT: u32 = 1;

/// Says that a directory is a pool, and not the bare place where a pool's disk belongs.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Marker {
    format: u32,
    /// The name that the pool had when it was made. A pool of another name may take it over.
    pool: String,
}

impl Marker {
    pub(super) fn new(pool: &str) -> Self {
        Self { format: FORMAT, pool: pool.into() }
    }
}

/// Lies beside an image or in tags, with enough to write its PersistentVolume again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) format: u32,
    pub(super) id: String,
    pub(super) pool: String,
    /// What its user has been given. The device is larger while the volume grows.
    pub(super) size: u64,
    pub(super) filesystem: String,
    pub(super) claim: Option<Claim>,
    /// The UID of the LocalVolume that had the volume made.
    #[serde(default)]
    pub(super) order: String,
    /// Of an image's loop device. A logical volume has that of its disks, and release 0.1 recorded none.
    #[serde(default, rename = "sectorSize", skip_serializing_if = "Option::is_none")]
    pub(super) sector_size: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Claim {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) storage_class_name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) access_modes: Vec<String>,
}

impl Record {
    /// What is on disk, with the claim that `spec` names. The disk knows the rest better than a
    /// PersistentVolume that was written by hand.
    pub(super) fn updated(id: &VolumeId, spec: &LocalVolumeSpec, stored: &Stored) -> Self {
        let fresh = Self::new(id, spec, stored.size, "");
        match stored.record.clone() {
            Some(old) => Self { claim: fresh.claim.or(old.claim), ..old },
            None => fresh,
        }
    }

    pub(super) fn filesystem(&self) -> Option<Filesystem> {
        serde_json::from_value(self.filesystem.as_str().into()).ok()
    }

    pub(super) fn new(id: &VolumeId, spec: &LocalVolumeSpec, size: Bytes, order: &str) -> Self {
        Self {
            format: FORMAT,
            id: id.to_string(),
            pool: spec.pool.clone(),
            size: size.0,
            order: order.into(),
            sector_size: None,
            filesystem: spec.filesystem.name().into(),
            claim: spec.claim.clone().map(|claim| Claim {
                namespace: claim.namespace,
                name: claim.name,
                uid: claim.uid,
                storage_class_name: claim.storage_class_name,
                access_modes: claim.access_modes,
            }),
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum DecodeError {
    #[error("a later Mountwright wrote it, in format {0}; upgrade this one")]
    LaterFormat(u32),
    #[error("it is damaged ({0}); empty the file, and it is written again")]
    Damaged(String),
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut text = serde_json::to_vec_pretty(value).expect("strings and numbers always encode");
    text.push(b'\n');
    text
}

pub(super) fn decode<T: DeserializeOwned>(text: &[u8]) -> Result<T, DecodeError> {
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
        lab::fuzz(&[RECORD_1], |input| {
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
