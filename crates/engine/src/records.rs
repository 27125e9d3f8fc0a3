//! What a pool's disk says about itself, as docs/volumes.md describes it. These types are the
//! stored format: they borrow nothing from the API, so that it cannot change by accident.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use values::{Explain, Filesystem, VolumeId, snapshot};

pub(crate) const MARKER: &str = "mountwright-pool.json";
/// That of a pool's marker and of a volume's record.
const FIRST_FORMAT: u32 = 1;
/// That of a snapshot's record. A release that knows no snapshots therefore leaves one alone.
const SNAPSHOT_FORMAT: u32 = 2;
/// That of a volume that is closed, or is a standby. A release that knows no moves therefore mounts neither.
pub(crate) const LATEST_FORMAT: u32 = 3;

pub(crate) fn format_of(id: &VolumeId) -> u32 {
    if id.is_snapshot() { SNAPSHOT_FORMAT } else { FIRST_FORMAT }
}

/// Says that a directory is a pool, and not the bare mount point of a pool's disk.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Marker {
    format: u32,
    /// The name that the pool had when it was made. A pool of another name may take it over.
    pool: String,
}

impl Marker {
    pub(crate) fn new(pool: &str) -> Self {
        Self { format: FIRST_FORMAT, pool: pool.into() }
    }
}

/// Enough to write a volume's PersistentVolume again, or a snapshot's objects. It is stored beside an image, or in
/// a logical volume's tags.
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
    /// A snapshot has that of its volume.
    #[serde(default, rename = "sectorSize", skip_serializing_if = "Option::is_none")]
    pub(crate) sector_size: Option<u32>,
    /// That of the filesystem in an image. LVM keeps a logical volume's identity itself, and release 0.1 recorded none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) uuid: Option<String>,
    /// The id of the volume or the snapshot that it was copied from. It does not depend on that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) source: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) snapshot: Option<SnapshotRecord>,
    /// It was filled to replace its claim's volume, and has not been given to the claim.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) standby: bool,
    /// The id of the volume that is to replace it. It takes no new mount.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) successor: Option<String>,
    /// Its claim is given that volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) replaced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SnapshotRecord {
    /// Its instant, in microseconds since 1970.
    pub(crate) time: i64,
    /// Its filesystem was frozen or cleanly unmounted, so only the blocks that it has in use were copied.
    pub(crate) clean: bool,
    /// Of those blocks, in hexadecimal. A thin snapshot is no copy, and has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) checksum: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) origin: Option<OriginRecord>,
}

/// The VolumeSnapshot that a snapshot was taken for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OriginRecord {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) class_name: String,
    pub(crate) claim_name: String,
}

impl From<snapshot::Origin> for OriginRecord {
    fn from(snapshot::Origin { namespace, name, class_name, claim_name }: snapshot::Origin) -> Self {
        Self { namespace, name, class_name, claim_name }
    }
}

impl From<OriginRecord> for snapshot::Origin {
    fn from(OriginRecord { namespace, name, class_name, claim_name }: OriginRecord) -> Self {
        Self { namespace, name, class_name, claim_name }
    }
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
    /// The name of its PersistentVolume, if that is not the volume's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_name: Option<String>,
}

impl Record {
    pub(crate) fn new(id: &VolumeId, pool: &str, size: u64, filesystem: Filesystem) -> Self {
        Self {
            format: format_of(id),
            id: id.to_string(),
            pool: pool.into(),
            size,
            filesystem: filesystem.name().into(),
            claim: None,
            creator: String::new(),
            sector_size: None,
            uuid: None,
            source: None,
            snapshot: None,
            standby: false,
            successor: None,
            replaced: false,
        }
    }

    /// Gives a volume's record the oldest format that can say all that it does.
    pub(crate) fn with_format(self) -> Self {
        let format = if self.standby || self.successor.is_some() { LATEST_FORMAT } else { FIRST_FORMAT };
        Self { format, ..self }
    }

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
        ..=LATEST_FORMAT => serde_json::from_slice(text).map_err(damaged),
        later => Err(DecodeError::LaterFormat(later)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Disks hold this. Never edit it; add the next format beside it.
    const RECORD_1: &str = r#"{"format": 1, "id": "pvc-1", "pool": "fast", "size": 67108864, "filesystem": "xfs", "order": "2",
        "claim": {"namespace": "team", "name": "data", "uid": "1", "storageClassName": "quick"}}"#;

    const RECORD_2: &str = r#"{"format": 2, "id": "snap-1", "pool": "fast", "size": 67108864, "filesystem": "xfs",
        "order": "", "claim": null, "sectorSize": 512, "source": "pvc-1",
        "snapshot": {"time": 1798790400000001, "clean": true, "checksum": "00ff00ff00ff00ff",
            "origin": {"namespace": "team", "name": "monday", "className": "mountwright", "claimName": "data"}}}"#;

    const RECORD_3: &str = r#"{"format": 3, "id": "vol-1", "pool": "fast", "size": 67108864, "filesystem": "xfs",
        "order": "2", "source": "pvc-1", "standby": true, "successor": "vol-2", "replaced": true,
        "claim": {"namespace": "team", "name": "data", "uid": "1", "storageClassName": "quick", "volumeName": "pvc-1"}}"#;

    #[test]
    fn each_format_is_read_and_written() {
        let as_json = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).unwrap();
        for text in [RECORD_1, RECORD_2, RECORD_3].map(str::as_bytes) {
            assert_eq!(as_json(&encode(&decode::<Record>(text).unwrap())), as_json(text));
        }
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
        testkit::fuzz(&[RECORD_1, RECORD_2, RECORD_3], |input| {
            let record: Record = decode(input).ok()?;
            assert!(record.format <= LATEST_FORMAT);
            assert_eq!(decode(&encode(&record)), Ok(record));
            Some(())
        });
    }

    #[test]
    fn a_later_format_is_told_from_damage() {
        assert_eq!(decode::<Record>(br#"{"format": 4}"#), Err(DecodeError::LaterFormat(4)));
        for cut in 0..RECORD_1.len() {
            assert!(matches!(decode::<Record>(&RECORD_1.as_bytes()[..cut]), Err(DecodeError::Damaged(_))));
        }
    }
}
