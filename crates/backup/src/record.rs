//! How a backup lies in a restic repository, as docs/backup-format.md describes it. It is two snapshots: first the
//! *data*, and then its *record*, whose tags say what the data is. restic saves a snapshot even if it could not read
//! every file, and to change one it must lock all others out. So only the record says that the data is whole.

use std::collections::{BTreeMap, BTreeSet};

use api::{
    Bytes, NodeName, Problem,
    stored_backup::{Contents, StoredBackupSpec, Subject},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};

use crate::{Stop, output::Snapshot};

/// The formats before it had no backups.
const FORMAT: &str = "4";
/// On both snapshots.
pub(crate) const OURS: &str = "mountwright";
const DATA: &str = "data";
const RECORD: &str = "record";
/// Where a filesystem's files are in the data, and a raw volume's bytes.
pub(crate) const FILES: &str = "/volume";
pub(crate) const BYTES: &str = "/volume.img";
pub(crate) const RECORD_FILE: &str = "/record.txt";

fn tag(key: &str, value: impl std::fmt::Display) -> String {
    format!("{key}={value}")
}

/// The tags that find all snapshots of one backup.
pub(crate) fn tags_of(id: &str) -> Vec<String> {
    vec![OURS.into(), tag("id", id)]
}

/// `take` tells the attempts at one backup apart. A snapshot's own id would not do, because `restic copy` changes it.
fn common_tags(part: &str, subject: &Subject, take: &str) -> Vec<String> {
    let Subject { id, cluster, namespace, claim_name, .. } = subject;
    let pairs = [
        ("format", FORMAT),
        ("id", id),
        ("take", take),
        ("cluster", cluster),
        ("namespace", namespace),
        ("claim", claim_name),
    ];
    [OURS.into(), part.into()].into_iter().chain(pairs.map(|(key, value)| tag(key, value))).collect()
}

pub(crate) fn data_tags(subject: &Subject, take: &str) -> Vec<String> {
    common_tags(DATA, subject, take)
}

/// `tree` is the data's. `restic repair snapshots` drops what is lost from a snapshot and keeps its tags, so only that
/// shows it. restic splits a tag at a comma, and Kubernetes allows none in any of these.
pub(crate) fn record_tags(subject: &Subject, contents: &Contents, take: &str, tree: &str) -> Vec<String> {
    let mut tags = common_tags(RECORD, subject, take);
    tags.extend([
        tag("tree", tree),
        tag("time", contents.time.0),
        tag("size", contents.size.0),
        tag("used", contents.used.0),
        tag("filesystem", contents.filesystem.name()),
        tag("sector", contents.sector_size),
        tag("name", &subject.backup_name),
        tag("uid", &subject.claim_uid),
        tag("class", &subject.storage_class_name),
        tag("requested", subject.requested.0),
        tag("node", &subject.node),
    ]);
    tags.extend(contents.inodes.map(|inodes| tag("inodes", inodes)));
    tags.extend(subject.access_modes.iter().map(|mode| tag("access", mode)));
    tags.extend(subject.schedule.iter().map(|schedule| tag("schedule", schedule)));
    tags.extend(subject.run.iter().map(|run| tag("run", run.0)));
    tags.extend(subject.labels.iter().map(|(key, value)| tag("label", tag(key, value))));
    tags
}

impl Snapshot {
    fn has(&self, tag: &str) -> bool {
        self.tags.iter().any(|found| found == tag)
    }

    fn values(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.tags.iter().filter_map(move |tag| tag.strip_prefix(key)?.strip_prefix('='))
    }

    fn value(&self, key: &'static str) -> Option<&str> {
        self.values(key).next()
    }

    pub(crate) fn backup_id(&self) -> Option<&str> {
        let is_id = |id: &&str| id.len() == 16 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        self.value("id").filter(is_id)
    }

    fn take(&self) -> Option<(&str, &str)> {
        self.backup_id().zip(self.value("take"))
    }

    /// `None` for a later format, and for tags that someone has changed.
    fn read_record(&self) -> Option<(Subject, Contents)> {
        if self.value("format")? != FORMAT {
            return None;
        }
        let text = |key| self.value(key).map(String::from);
        let number = |key| self.value(key)?.parse().ok().filter(|number| *number <= i64::MAX as u64);
        let bytes = |key| number(key).map(Bytes);
        let labels = self.values("label").filter_map(|label| label.split_once('='));
        let subject = Subject {
            id: self.backup_id()?.into(),
            cluster: text("cluster")?,
            namespace: text("namespace")?,
            backup_name: text("name")?,
            claim_name: text("claim")?,
            claim_uid: text("uid")?,
            labels: labels.map(|(key, value)| (key.into(), value.into())).collect(),
            storage_class_name: text("class")?,
            access_modes: self.values("access").map(String::from).collect(),
            requested: bytes("requested")?,
            node: NodeName(text("node")?),
            schedule: text("schedule"),
            run: self.value("run").map(|run| run.parse().map(Time)).transpose().ok()?,
        };
        let contents = Contents {
            time: MicroTime(self.value("time")?.parse().ok()?),
            size: bytes("size")?,
            used: bytes("used")?,
            inodes: number("inodes"),
            filesystem: serde_json::from_value(text("filesystem")?.into()).ok()?,
            sector_size: self.value("sector")?.parse().ok().filter(|size| (512..=65536).contains(size))?,
        };
        Some((subject, contents))
    }
}

/// What a repository holds of ours.
#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) snapshots: Vec<Snapshot>,
    /// Why one could not be read. Nothing follows from what such a list lacks.
    pub(crate) gap: Option<Problem>,
}

impl Listing {
    pub(crate) fn whole(self) -> Result<Self, Stop> {
        self.gap.clone().map_or(Ok(self), |problem| Err(Stop::Failed(problem)))
    }

    /// The backups that are whole, by their ids.
    pub(crate) fn backups(&self, repository: &str) -> BTreeMap<String, StoredBackupSpec> {
        let data = self.snapshots.iter().filter(|snapshot| snapshot.has(DATA));
        let data = BTreeMap::from_iter(data.filter_map(|data| Some(((data.take()?, data.tree.as_str()), &data.id))));
        let read = |record: &Snapshot| {
            let snapshot = data.get(&(record.take()?, record.value("tree")?))?.to_string();
            let (subject, contents) = record.read_record()?;
            let id = subject.id.clone();
            Some((id, StoredBackupSpec { repository: repository.into(), subject, contents, snapshot, erase: false }))
        };
        self.records().filter_map(read).collect()
    }

    fn records(&self) -> impl Iterator<Item = &Snapshot> {
        self.snapshots.iter().filter(|snapshot| snapshot.has(RECORD))
    }

    pub(crate) fn count_unreadable(&self) -> usize {
        self.records().filter(|record| record.read_record().is_none()).count()
    }

    /// The data that this cluster has saved and given no record.
    pub(crate) fn unrecorded(&self, cluster: &str) -> impl Iterator<Item = &Snapshot> {
        let recorded = BTreeSet::from_iter(self.records().filter_map(Snapshot::take));
        self.snapshots.iter().filter(move |snapshot| {
            let is_own = snapshot.value("format") == Some(FORMAT) && snapshot.value("cluster") == Some(cluster);
            is_own && snapshot.has(DATA) && snapshot.take().is_some_and(|take| !recorded.contains(&take))
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) const ID: &str = "0123456789abcdef";
    /// Repositories hold these. Never edit them; add the next format beside them.
    pub(crate) const DATA_4: &str =
        "mountwright,data,format=4,id=0123456789abcdef,take=t1,cluster=c1,namespace=shop,claim=db";
    pub(crate) const RECORD_4: &str = "mountwright,record,format=4,id=0123456789abcdef,take=t1,cluster=c1,namespace=shop,claim=db,\
        tree=e1,time=2027-01-04T02:00:01.000007Z,size=67108864,used=1048576,filesystem=xfs,sector=512,name=nightly-db,uid=u1,\
        class=fast,requested=67000000,node=n1,inodes=70,access=ReadWriteOnce,access=ReadOnlyMany,schedule=nightly,\
        run=2027-01-04T02:00:00Z,label=app.kubernetes.io/name=pg,label=empty=";

    /// Each snapshot's id is its place in the list. Its tree is `e1`, unless it has the tag `shrunk`.
    pub(crate) fn listing(snapshots: &[&str]) -> Listing {
        let snapshot = |(at, tags): (usize, &&str)| Snapshot {
            id: at.to_string(),
            tree: if tags.ends_with(",shrunk") { "e2" } else { "e1" }.into(),
            tags: tags.split(',').map(String::from).collect(),
        };
        Listing { snapshots: snapshots.iter().enumerate().map(snapshot).collect(), gap: None }
    }

    #[test]
    fn format_4_is_read_and_written() {
        let StoredBackupSpec { subject, contents, .. } = listing(&[DATA_4, RECORD_4]).backups("r").remove(ID).unwrap();
        assert_eq!((subject.labels.len(), subject.access_modes.len(), contents.size), (2, 2, Bytes::mib(64)));
        assert_eq!(data_tags(&subject, "t1").join(","), DATA_4);
        assert_eq!(record_tags(&subject, &contents, "t1", "e1").join(","), RECORD_4);
    }

    #[test]
    fn a_backup_is_only_data_that_has_its_own_record() {
        let earlier = DATA_4.replace("t1", "t0");
        let foreign = earlier.replace("c1", "c2");
        let repaired = format!("{DATA_4},shrunk");
        let [later_data, later_record] = [DATA_4, RECORD_4].map(|tags| tags.replace("format=4", "format=5"));
        // The snapshots, the one that is the backup's data, and those that this cluster may remove.
        for (snapshots, data, unrecorded) in [
            (&[DATA_4][..], None, &["0"][..]),
            (&[RECORD_4], None, &[]),
            (&[&earlier, DATA_4, RECORD_4], Some("1"), &["0"]),
            (&[&earlier, RECORD_4], None, &["0"]),
            (&[&foreign], None, &[]),
            (&[&repaired, RECORD_4], None, &[]),
            (&[DATA_4, &repaired, RECORD_4], Some("0"), &[]),
            (&[&later_data], None, &[]),
            (&[DATA_4, &later_record], None, &[]),
        ] {
            let listing = listing(snapshots);
            assert_eq!(listing.backups("r").get(ID).map(|backup| backup.snapshot.as_str()), data, "{snapshots:?}");
            assert_eq!(Vec::from_iter(listing.unrecorded("c1").map(|found| &found.id)), unrecorded, "{snapshots:?}");
        }
    }

    #[test]
    fn fuzz_backup_records() {
        testkit::fuzz(&[RECORD_4], |input| {
            let read = |tags: &str| listing(&[tags]).snapshots[0].read_record();
            let (subject, contents) = read(str::from_utf8(input).ok()?)?;
            assert_eq!(read(&record_tags(&subject, &contents, "t", "e").join(",")), Some((subject, contents)));
            Some(())
        });
    }
}
