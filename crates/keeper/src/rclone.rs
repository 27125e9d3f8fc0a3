//! rclone's cache, as its versions 1.60 to 1.75 keep it: a file's bytes under `vfs`, and a record of it at the
//! same path under `vfsMeta`. A record says `Dirty` from the first write until the upload has ended.
//!
//! A client's directory holds one such cache for each start of it, and `kept` for what is never uploaded unasked.

use std::{
    fs, io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use jiff::Timestamp;
use rustix::fs::{SeekFrom, seek};
use serde::Deserialize;

pub(crate) const DATA: &str = "vfs";
pub(crate) const RECORDS: &str = "vfsMeta";
/// In a cache: the path under `vfs` that stands for the root of the mount.
pub(crate) const ROOT: &str = "root";
/// In a cache that was made for a client: an empty file, whose time is when the client last ran with unsent files.
pub(crate) const RUNNING: &str = "running";
/// In a client's directory. Each time that files are put there, they get a directory.
pub const KEPT: &str = "kept";

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Record {
    /// The time of the last write, or the time that a program has set.
    mod_time: String,
    size: u64,
    /// The parts that the cache has. The others are to come from the backend.
    rs: Option<Vec<Part>>,
    /// `SIZE,TIME,HASH` of the backend's file that the writes began from, with what it can tell of the last two.
    fingerprint: String,
    dirty: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Part {
    pos: u64,
    size: u64,
}

/// A file whose writes have not reached the backend.
#[derive(Clone, Debug)]
pub struct Unsent {
    /// Its path under `vfs`.
    pub(crate) path: PathBuf,
    /// `None` if it cannot be read, as while it is being written.
    pub(crate) record: Option<Record>,
    /// When the record was written, which is whenever the file is opened or closed.
    pub(crate) recorded: SystemTime,
    pub(crate) version: Version,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Version {
    pub(crate) size: u64,
    pub(crate) modified: Timestamp,
}

impl Version {
    pub(crate) fn of(file: &fs::Metadata) -> io::Result<Self> {
        Ok(Self { size: file.len(), modified: file.modified()?.try_into().map_err(io::Error::other)? })
    }
}

/// Turns "no such file" into `None`, because files come and go while a cache is read.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The files below a directory, by their paths from it.
pub fn files_in(top: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        for entry in if_present(fs::read_dir(top.join(&directory)))?.into_iter().flatten() {
            let entry = entry?;
            let list = if entry.file_type()?.is_dir() { &mut directories } else { &mut files };
            list.push(directory.join(entry.file_name()));
        }
    }
    Ok(files)
}

pub fn unsent(cache: &Path) -> io::Result<Vec<Unsent>> {
    let read = |path: PathBuf| {
        let file = cache.join(RECORDS).join(&path);
        let record = serde_json::from_slice::<Record>(&fs::read(&file)?).ok();
        if record.as_ref().is_some_and(|record| !record.dirty) {
            return Ok(None);
        }
        let version = Version::of(&cache.join(DATA).join(&path).metadata()?)?;
        Ok(Some(Unsent { path, record, recorded: file.metadata()?.modified()?, version }))
    };
    let records = files_in(&cache.join(RECORDS))?;
    records.into_iter().filter_map(|path| if_present(read(path)).map(Option::flatten).transpose()).collect()
}

/// An unsent file's path from the root of the mount that its cache was of.
pub(crate) fn path_in(cache: &Path, file: &Unsent) -> PathBuf {
    let root = fs::read_to_string(cache.join(ROOT)).ok();
    root.and_then(|root| path_within(&file.path, root.as_ref())).unwrap_or_else(|| file.path.clone())
}

pub fn unsent_paths(cache: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(unsent(cache)?.iter().map(|file| path_in(cache, file)).collect())
}

/// The directories of a cache's records that stand for the root of its mount, from `vfsMeta`. New keys can give the
/// remote another name in a cache that is used again.
fn tops(cache: &Path) -> io::Result<Vec<PathBuf>> {
    let Some(root) = if_present(fs::read_to_string(cache.join(ROOT)))? else { return Ok(Vec::new()) };
    let root = PathBuf::from(root);
    let below_remote = PathBuf::from_iter(root.iter().skip(1));
    let mut tops = Vec::new();
    for remote in if_present(fs::read_dir(cache.join(RECORDS)))?.into_iter().flatten() {
        let top = Path::new(&remote?.file_name()).join(&below_remote);
        if path_within(&top, &root).is_some() {
            tops.push(top);
        }
    }
    Ok(tops)
}

/// A record that cannot be read is being written.
fn is_dirty(record: &Path) -> io::Result<bool> {
    let record = if_present(fs::read(record))?;
    Ok(record.is_some_and(|record| serde_json::from_slice::<Record>(&record).map_or(true, |record| record.dirty)))
}

/// For each of these closed files, by its path from the root of the mount.
pub(crate) fn are_uploaded(cache: &Path, paths: &[std::ffi::OsString]) -> io::Result<Vec<bool>> {
    let tops = tops(cache)?;
    let is_clean =
        |top: &PathBuf, path| is_dirty(&cache.join(RECORDS).join(top).join(path)).is_ok_and(|is_dirty| !is_dirty);
    Ok(paths.iter().map(|path| tops.iter().all(|top| is_clean(top, path))).collect())
}

/// For each record that is dirty below a directory of the mount, where its bytes belong. Those of a file that has been
/// set aside are gone, and its record stays dirty until rclone's next attempt.
pub fn dirty_in(cache: &Path, directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut dirty = Vec::new();
    for top in tops(cache)? {
        let [records, data] = [RECORDS, DATA].map(|part| cache.join(part).join(&top).join(directory));
        for path in files_in(&records)? {
            if is_dirty(&records.join(&path))? {
                dirty.push(data.join(path));
            }
        }
    }
    Ok(dirty)
}

/// A cached file's path from `root`, if it is of that remote. A remote's name ends in `{DIGEST}` of the options
/// that were given for it, which may include its keys.
pub(crate) fn path_within(path: &Path, root: &Path) -> Option<PathBuf> {
    let split = |path: &Path| {
        let mut parts = path.iter();
        let remote = parts.next()?.to_str()?.split('{').next()?.to_owned();
        Some((remote, parts.as_path().to_owned()))
    };
    let (remote, path) = split(path)?;
    let (our_remote, root) = split(root)?;
    if remote != our_remote {
        return None;
    }
    path.strip_prefix(root).ok().map(Into::into)
}

impl Unsent {
    /// Whether uploading this file replaces nothing newer than itself. `backend` is what is there now.
    ///
    /// Another node can store a file with any date, as `cp -p` does. So an earlier date is trusted only for an upload
    /// that `was_interrupted` a moment ago, and would have replaced that file anyway.
    pub(crate) fn may_replace(&self, backend: Option<Version>, was_interrupted: bool) -> bool {
        // A power cut can leave a record without its bytes.
        let Some(record) = self.record.as_ref().filter(|record| record.size <= self.version.size) else { return false };
        let mut base = record.fingerprint.split(',');
        let base_size: Option<u64> = base.next().and_then(|size| size.parse().ok());
        let base_time = base.next().and_then(|time| time.replace(" +0000 UTC", "Z").parse::<Timestamp>().ok());
        let Some(backend) = backend else {
            // Only a new file may be missing on the backend. Any other has been deleted there since.
            return base_size.is_none();
        };
        let is_unchanged = base_size == Some(backend.size) && base_time == Some(backend.modified);
        // The backend's file may be an earlier state of this very file, or the one over which this has been renamed.
        let written = record.mod_time.parse().unwrap_or(Timestamp::MIN).max(self.version.modified);
        let is_earlier = base_time.is_none_or(|base| base < backend.modified) && backend.modified <= written;
        is_unchanged || (was_interrupted && is_earlier && !self.has_time_of(backend))
    }

    /// Whether the backend's file has this file's time, at any precision that a backend may keep. That does not prove
    /// an upload: when rclone gives up, it still sets the time that a program has asked for, on whatever is there.
    pub(crate) fn has_time_of(&self, backend: Version) -> bool {
        let ours = self.version.modified.as_nanosecond();
        (0..=9).map(|digits| ours - ours % 10_i128.pow(digits)).any(|time| time == backend.modified.as_nanosecond())
    }

    /// The parts that the cache has. What was appended to a file that was still open is not on record.
    pub(crate) fn cached_parts(&self) -> Vec<Range<u64>> {
        let Some(record) = &self.record else { return Vec::new() };
        let recorded = record.rs.iter().flatten().map(|part| part.pos..(part.pos + part.size).min(record.size));
        recorded.chain(std::iter::once(record.size..self.version.size)).filter(|part| !part.is_empty()).collect()
    }

    /// Whether its copy in `cache` has only zeros between those parts. rclone records them at the first write and at
    /// a `close` that reaches the backend, and a write since then cannot be told from a hole for sure.
    pub(crate) fn is_all_on_record(&self, cache: &Path) -> io::Result<bool> {
        let file = fs::File::open(cache.join(DATA).join(&self.path))?;
        let mut position = 0;
        let mut block = vec![0; 1 << 16];
        let end = self.version.size;
        for part in self.cached_parts().into_iter().chain(std::iter::once(end..end)) {
            // A power cut can leave the file shorter than its record says.
            let gap_end = part.start.min(end);
            // The seek fails if only a hole follows.
            while let Some(start) = seek(&file, SeekFrom::Data(position)).ok().filter(|start| *start < gap_end) {
                let length = block.len().min((gap_end - start) as usize);
                file.read_exact_at(&mut block[..length], start)?;
                if block[..length].iter().any(|byte| *byte != 0) {
                    return Ok(false);
                }
                position = start + length as u64;
            }
            position = position.max(part.end);
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn version(size: u64, minute: u8) -> Version {
        Version { size, modified: format!("2030-01-01T00:{minute:02}:00.5Z").parse().unwrap() }
    }

    /// Written at minute 20.
    fn unsent_file(fingerprint: &str, size: u64) -> Unsent {
        let record = json!({"ModTime": "2030-01-01T01:20:00.5+01:00", "Size": 9, "Rs": [{"Pos": 0, "Size": 9}],
            "Fingerprint": fingerprint, "Dirty": true});
        let record = serde_json::from_value(record).ok();
        Unsent { path: "f".into(), record, recorded: SystemTime::UNIX_EPOCH, version: version(size, 20) }
    }

    #[test]
    fn a_file_never_replaces_what_came_after_it() {
        let at_10 = "5,2030-01-01 00:10:00.5 +0000 UTC,d41d8";
        let at_40 = "5,2030-01-01 00:40:00.5 +0000 UTC,d41d8";
        // For an upload that was interrupted a moment ago, and for one that has waited.
        let [always, if_interrupted, never] = [[true, true], [true, false], [false, false]];
        for (case, fingerprint, backend, expected) in [
            ("a new file", "", None, always),
            ("made by another node since", "", Some(version(9, 30)), never),
            ("its own first upload, or a copy with an old date", "", Some(version(4, 15)), if_interrupted),
            ("its own earlier upload, or such a copy", at_10, Some(version(7, 15)), if_interrupted),
            ("unchanged", at_10, Some(version(5, 10)), always),
            ("unchanged, and dated after our write", at_40, Some(version(5, 40)), always),
            ("changed since", at_10, Some(version(5, 30)), never),
            ("replaced by a copy with an old date", at_10, Some(version(7, 5)), never),
            ("replaced, with its date kept", at_10, Some(version(7, 10)), never),
            ("deleted since", at_10, None, never),
            ("anything, dated as ours by rclone", at_10, Some(version(9, 20)), never),
            ("a fingerprint without a time", "5,d41d8", Some(version(5, 10)), if_interrupted),
            ("the same, with another size", "5,d41d8", Some(version(7, 10)), if_interrupted),
            ("the same, changed since", "5,d41d8", Some(version(5, 30)), never),
        ] {
            let file = unsent_file(fingerprint, 9);
            let verdicts = [true, false].map(|was_interrupted| file.may_replace(backend, was_interrupted));
            assert_eq!(verdicts, expected, "{case}");
        }
    }

    #[test]
    fn a_backend_may_round_a_time_down() {
        let at = |time: &str| Version { size: 9, modified: format!("2030-01-01T00:20:{time}Z").parse().unwrap() };
        let file = Unsent { version: at("07.123456789"), ..unsent_file("", 9) };
        for (time, is_ours) in
            [("07.123456789", true), ("07.123", true), ("07", true), ("07.122", false), ("08", false)]
        {
            assert_eq!(file.has_time_of(at(time)), is_ours, "{time}");
        }
    }

    #[test]
    fn a_damaged_file_replaces_nothing() {
        assert!(!unsent_file("", 0).may_replace(None, true));
        assert!(!Unsent { record: None, ..unsent_file("", 9) }.may_replace(None, true));
    }

    #[test]
    fn what_was_appended_to_an_open_file_counts_as_cached() {
        assert_eq!(unsent_file("", 30).cached_parts(), [0..9, 9..30]);
    }

    #[test]
    fn a_write_that_is_not_on_record_is_noticed() {
        let cache = tempfile::tempdir().unwrap();
        fs::create_dir(cache.path().join(DATA)).unwrap();
        let mut unsent = unsent_file("", 1 << 20);
        let record = unsent.record.as_mut().unwrap();
        (record.size, record.rs) = (900_000, Some(vec![Part { pos: 5000, size: 10 }]));
        for (offset, is_on_record) in [(0, false), (5009, true), (5010, false), (899_999, false), (900_000, true)] {
            let file = fs::File::create(cache.path().join(DATA).join("f")).unwrap();
            file.set_len(1 << 20).unwrap();
            file.write_all_at(b"x", offset).unwrap();
            assert_eq!(unsent.is_all_on_record(cache.path()).unwrap(), is_on_record, "{offset}");
        }
    }

    #[test]
    fn a_file_that_ends_before_a_recorded_part_can_be_judged() {
        let cache = tempfile::tempdir().unwrap();
        fs::create_dir(cache.path().join(DATA)).unwrap();
        fs::write(cache.path().join(DATA).join("f"), [0; 50]).unwrap();
        let mut unsent = unsent_file("", 50);
        let record = unsent.record.as_mut().unwrap();
        (record.size, record.rs) = (9000, Some(vec![Part { pos: 5000, size: 10 }]));
        assert!(unsent.is_all_on_record(cache.path()).unwrap() && !unsent.may_replace(None, true));
    }

    #[test]
    fn a_dirty_record_is_found_after_new_keys_have_renamed_the_remote() {
        let cache = tempfile::tempdir().unwrap();
        fs::write(cache.path().join(ROOT), ":s3{old}/bucket").unwrap();
        for directory in [":s3{new}/bucket/claim", ":s3{new}/bucket/other", ":sftp/bucket/claim"] {
            let directory = cache.path().join(RECORDS).join(directory);
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join("f"), r#"{"ModTime": "", "Size": 1, "Fingerprint": "", "Dirty": true}"#).unwrap();
        }
        let expected = cache.path().join(DATA).join(":s3{new}/bucket/claim/f");
        assert_eq!(dirty_in(cache.path(), "claim".as_ref()).unwrap(), [expected]);
    }

    #[test]
    fn new_keys_are_the_same_remote_but_another_bucket_is_not() {
        let within = |path: &str| path_within(path.as_ref(), ":s3{new}/bucket".as_ref());
        assert_eq!(within(":s3{old}/bucket/a/b"), Some("a/b".into()));
        assert_eq!([within(":s3{new}/bucket2/a"), within(":sftp/bucket/a")], [None, None]);
    }
}
