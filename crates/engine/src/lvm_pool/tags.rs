//! A logical volume's tags: its record, and how far along it is. docs/lvm.md describes the format.
//! A logical volume without the tags `format` and `id` is not ours.

use host::lvm::LogicalVolume;
use values::VolumeId;

use crate::records::{Claim, LATEST_FORMAT, OriginRecord, Record, SnapshotRecord, format_of};

const PREFIX: &str = "mountwright/";
const RECORD_KEYS: [&str; 18] = [
    "format",
    "id",
    "pool",
    "size",
    "filesystem",
    "claim",
    "access",
    "order",
    SOURCE,
    "sector",
    "time",
    "clean",
    "checksum",
    "origin",
    "volume",
    "standby",
    "successor",
    "replaced",
];
/// A copy has it from its allocation on, because it may hold someone's data long before it is committed.
pub(super) const SOURCE: &str = "source";
/// Present until the volume is committed.
pub(super) const PARTIAL: &str = "mountwright/partial";
/// How many bytes from the start are known to be zeros.
pub(super) const ZEROED: &str = "zeroed";
/// On every logical volume that local-lvm-provisioner made.
pub(crate) const LOCAL_LVM_PROVISIONER: &str = "local-lvm-provisioner";

/// The option of an LVM command that adds this tag.
pub(super) fn add(tag: impl AsRef<str>) -> String {
    format!("--addtag={}", tag.as_ref())
}

/// The option of an LVM command that deletes this tag.
pub(super) fn delete(tag: impl AsRef<str>) -> String {
    format!("--deltag={}", tag.as_ref())
}

pub(super) fn tag(key: &str, value: impl std::fmt::Display) -> String {
    // LVM allows few other characters. No name that Kubernetes accepts has one of them.
    let allowed = |c: &char| c.is_ascii_alphanumeric() || "._-+/".contains(*c);
    format!("{PREFIX}{key}={}", value.to_string().chars().filter(allowed).collect::<String>())
}

pub(super) fn value<'a>(tags: &'a [String], key: &str) -> Option<&'a str> {
    tags.iter().find_map(|tag| tag.strip_prefix(PREFIX)?.strip_prefix(key)?.strip_prefix('='))
}

/// The tags that make a logical volume ours.
pub(super) fn identity(id: &VolumeId) -> [String; 2] {
    [tag("format", format_of(id)), tag("id", id)]
}

pub(super) fn owner(volume: &LogicalVolume) -> Option<VolumeId> {
    value(&volume.tags, "format").and(value(&volume.tags, "id"))?.parse().ok()
}

pub(super) fn is_committed(volume: &LogicalVolume) -> bool {
    volume.tags.iter().all(|tag| tag != PARTIAL)
}

/// The format, if it is one that we do not know.
pub(super) fn later_format(volume: &LogicalVolume) -> Option<u32> {
    value(&volume.tags, "format")?.parse().ok().filter(|format| *format > LATEST_FORMAT)
}

pub(super) fn encode(record: &Record) -> Vec<String> {
    let mut tags = vec![
        tag("format", record.format),
        tag("id", &record.id),
        tag("pool", &record.pool),
        tag("size", record.size),
        tag("filesystem", &record.filesystem),
        tag("order", &record.creator),
    ];
    if let Some(Claim { namespace, name, uid, storage_class_name, access_modes, volume_name }) = &record.claim {
        tags.extend(volume_name.iter().map(|name| tag("volume", name)));
        tags.push(tag("claim", format!("{namespace}/{name}/{uid}/{storage_class_name}")));
        if !access_modes.is_empty() {
            tags.push(tag("access", access_modes.join("/")));
        }
    }
    tags.extend(record.source.iter().map(|source| tag(SOURCE, source)));
    tags.extend(record.standby.then(|| tag("standby", true)));
    tags.extend(record.successor.iter().map(|successor| tag("successor", successor)));
    tags.extend(record.replaced.then(|| tag("replaced", true)));
    if let Some(SnapshotRecord { time, clean, checksum, origin }) = &record.snapshot {
        tags.extend([tag("time", time), tag("clean", clean)]);
        tags.extend(record.sector_size.map(|size| tag("sector", size)));
        tags.extend(checksum.iter().map(|checksum| tag("checksum", checksum)));
        if let Some(OriginRecord { namespace, name, class_name, claim_name }) = origin {
            tags.push(tag("origin", format!("{namespace}/{name}/{class_name}/{claim_name}")));
        }
    }
    tags
}

fn four_names(text: &str) -> Option<[String; 4]> {
    Vec::from_iter(text.split('/').map(String::from)).try_into().ok()
}

fn decode_snapshot(tags: &[String]) -> Option<SnapshotRecord> {
    let origin = value(tags, "origin").and_then(four_names);
    Some(SnapshotRecord {
        time: value(tags, "time")?.parse().ok()?,
        clean: value(tags, "clean")?.parse().ok()?,
        checksum: value(tags, "checksum").map(Into::into),
        origin: origin.map(|[namespace, name, class_name, claim_name]| OriginRecord {
            namespace,
            name,
            class_name,
            claim_name,
        }),
    })
}

pub(super) fn decode(tags: &[String]) -> Option<Record> {
    let claim = |text: &str| {
        let [namespace, name, uid, storage_class_name] = four_names(text)?;
        let access_modes = value(tags, "access").unwrap_or_default().split_terminator('/').map(String::from).collect();
        let volume_name = value(tags, "volume").map(Into::into);
        Some(Claim { namespace, name, uid, storage_class_name, access_modes, volume_name })
    };
    Some(Record {
        format: value(tags, "format")?.parse().ok()?,
        id: value(tags, "id")?.into(),
        pool: value(tags, "pool")?.into(),
        size: value(tags, "size")?.parse().ok()?,
        filesystem: value(tags, "filesystem")?.into(),
        claim: value(tags, "claim").and_then(claim),
        creator: value(tags, "order").unwrap_or_default().into(),
        sector_size: value(tags, "sector").and_then(|size| size.parse().ok()),
        uuid: None,
        source: value(tags, SOURCE).map(Into::into),
        snapshot: decode_snapshot(tags),
        standby: value(tags, "standby").is_some(),
        successor: value(tags, "successor").map(Into::into),
        replaced: value(tags, "replaced").is_some(),
    })
}

/// The options of `lvchange` that replace the record in `tags` by this one.
pub(super) fn changes(tags: &[String], record: &Record) -> Vec<String> {
    let wanted = encode(record);
    let is_of_record = |tag: &&String| RECORD_KEYS.iter().any(|key| value(std::slice::from_ref(tag), key).is_some());
    let outdated = tags.iter().filter(is_of_record).filter(|tag| !wanted.contains(tag));
    let missing = wanted.iter().filter(|tag| !tags.contains(tag));
    outdated.map(delete).chain(missing.map(add)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Disks hold this. Never edit it; add the next format beside it.
    fn format_1() -> Vec<String> {
        let tags = [
            "format=1",
            "id=pvc-1",
            "pool=fast",
            "size=4194304",
            "filesystem=none",
            "order=2",
            "claim=team/data/1/quick",
        ];
        tags.map(|tag| format!("mountwright/{tag}")).into()
    }

    #[test]
    fn format_1_is_read_and_written() {
        let record = decode(&format_1()).unwrap();
        assert_eq!((record.size, record.claim.as_ref().unwrap().name.as_str()), (4 << 20, "data"));
        assert_eq!(encode(&record), format_1());
    }

    #[test]
    fn format_2_is_read_and_written() {
        let stored = "format=2 id=snap-1 pool=fast size=4194304 filesystem=none order= source=pvc-1 \
            time=1798790400000001 clean=false sector=512 checksum=00ff00ff00ff00ff origin=team/monday/mountwright/data";
        let tags = Vec::from_iter(stored.split(' ').map(|tag| format!("mountwright/{tag}")));
        let record = decode(&tags).unwrap();
        assert_eq!(record.snapshot.as_ref().unwrap().origin.as_ref().unwrap().name, "monday");
        assert_eq!(encode(&record), tags);
    }

    #[test]
    fn format_3_is_read_and_written_and_leaves_no_tag_when_it_ends() {
        let stored = "format=3 id=vol-1 pool=fast size=4194304 filesystem=none order=2 volume=pvc-1 \
            claim=team/data/1/quick source=pvc-1 standby=true successor=vol-2 replaced=true";
        let tags = Vec::from_iter(stored.split(' ').map(|tag| format!("mountwright/{tag}")));
        let record = decode(&tags).unwrap();
        assert_eq!((record.standby, record.successor.as_deref(), record.replaced), (true, Some("vol-2"), true));
        assert_eq!(encode(&record), tags);

        let open = Record { standby: false, successor: None, replaced: false, ..record }.with_format();
        let gone = ["format=3", "standby=true", "successor=vol-2", "replaced=true"];
        let wanted = gone.iter().map(|tag| delete(format!("{PREFIX}{tag}"))).chain([add(tag("format", 1))]);
        assert_eq!(changes(&tags, &open), Vec::from_iter(wanted));
    }

    #[test]
    fn a_change_leaves_other_tags_alone() {
        let tags = [format_1(), vec!["backup".into(), PARTIAL.into()]].concat();
        let grown = Record { size: 8 << 20, ..decode(&tags).unwrap() };
        assert_eq!(changes(&tags, &grown), ["--deltag=mountwright/size=4194304", "--addtag=mountwright/size=8388608"]);
    }

    #[test]
    fn fuzz_tags() {
        testkit::fuzz(&[format_1().join(",") + ",mountwright/access=ReadWriteOnce"], |input| {
            let record = decode(&Vec::from_iter(String::from_utf8_lossy(input).split(',').map(String::from)))?;
            assert_eq!(decode(&encode(&record)).map(|again| again.size), Some(record.size));
            Some(())
        });
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn any_claim_survives_the_tags(names in prop::array::uniform4("[a-z0-9.-]{0,12}"), access_modes in prop::collection::vec("[A-Za-z]{1,16}", 0..3), volume_name in prop::option::of("[a-z0-9.-]{1,12}")) {
            let [namespace, name, uid, storage_class_name] = names;
            let record = Record { claim: Some(Claim { namespace, name, uid, storage_class_name, access_modes, volume_name }), ..decode(&format_1()).unwrap() };
            prop_assert_eq!(decode(&encode(&record)), Some(record));
        }
    }
}
