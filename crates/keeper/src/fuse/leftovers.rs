//! The files that earlier rclone clients have left unsent. Each is compared with the backend, through the new
//! client's mount and before any pod has that. One that is safe is written through the mount again, and any other
//! is kept aside.
//!
//! rclone could take up an old cache by itself. But it would upload over anything, and would go on showing the
//! backend's earlier file afterwards, so that the next append undid the upload.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use front::protocol::Listing;
use host::{Context, beneath, filesystem, mountinfo};
use rustix::fs::{Mode, OFlags, openat, syncfs};

use super::{cache::Cache, held};
use crate::rclone::{self, DATA, KEPT, RECORDS, RUNNING, Unsent, Version};

/// In a cache, while files are written into it again. Such a cache counts for nothing: the originals are still there.
const UNFINISHED: &str = "unfinished";
/// What must stay free on the cache's disk beside a file's second copy.
const SPARE_BYTES: u64 = 64 << 20;
/// A handover or a restart takes less than this.
const INTERRUPTION: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 1 << 20;
const DIRECTORY_MODE: u32 = 0o777;
const FILE_MODE: u32 = 0o666;

pub(crate) struct Leftovers {
    /// The directory that holds all of the client's caches.
    pub(super) directory: PathBuf,
    /// The new client's cache.
    pub(super) current: PathBuf,
    /// The path in a cache that stands for the root of the new client's mount. `None` if that client caches nothing.
    pub(super) root: Option<PathBuf>,
    pub(super) caches: Vec<Cache>,
    /// A cache that lies in the given directory itself, as release 0.1 had it. Other remotes may have files there.
    pub(super) shared: Option<PathBuf>,
    /// A file that could not be written whole. Closing it would upload it, so end the client before you drop this.
    pub(super) torn: Option<File>,
    /// The files that were kept aside, of those whose writes the front has forgotten.
    pub(super) kept: Vec<PathBuf>,
}

struct Leftover {
    cache: PathBuf,
    file: Unsent,
    /// From the root of the mount.
    path: PathBuf,
}

/// Whether a cache is nothing but an attempt that was cut short.
pub(super) fn is_unfinished(cache: &Path) -> bool {
    cache.join(UNFINISHED).exists()
}

impl Leftovers {
    /// Takes every unsent file over or keeps it aside, and removes the old caches. It waits for the backend.
    /// Those that the front remembers are left to it.
    pub(super) fn take_over(&mut self, point: &Path, front: &Listing) -> host::Result<()> {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let remembered = BTreeSet::from_iter(front.remembered.iter().map(Path::new));
        let (mut candidates, mut unsafe_files) = self.find()?;
        let mount = File::open(point).context(|| "reach the backend")?;
        // While the backend is down they stay unsent files, which outlast the front and are uploaded by themselves.
        if let Some(first) = candidates.first() {
            version_at(&mount, &first.path)?;
        }
        let place = held::place(&self.directory, &front.front, &time);
        for leftover in candidates.extract_if(.., |leftover| remembered.contains(&*leftover.path)) {
            let moved = held::put(&leftover.part(DATA), place.join(&leftover.path));
            moved.context(|| format!("hold {}", leftover.path.display()))?;
        }
        let (safe, changed) = self.compare(&mount, candidates)?;
        unsafe_files.extend(changed);
        let marker = self.current.join(UNFINISHED);
        let mut written = Vec::new();
        if !safe.is_empty() {
            let mark = File::create(&marker).and_then(|file| file.sync_all());
            mark.context(|| format!("make {}", marker.display()))?;
            for leftover in safe {
                let list = if self.write_again(&mount, &leftover)? { &mut written } else { &mut unsafe_files };
                list.push(leftover);
            }
            await_closing(point)?;
            let finish = File::open(&self.current).and_then(|cache| Ok(syncfs(cache)?));
            finish.and_then(|()| fs::remove_file(&marker)).context(|| "flush the cache")?;
        }
        written.iter().try_for_each(Leftover::discard)?;
        let kept = self.directory.join(KEPT).join(time);
        let forgotten = BTreeSet::from_iter(front.forgotten.iter().map(Path::new));
        for leftover in unsafe_files {
            if forgotten.contains(&*leftover.path) {
                self.kept.push(leftover.path.clone());
            }
            leftover.keep_in(&kept).context(|| format!("keep {}", leftover.path.display()))?;
        }
        self.caches.drain(..).try_for_each(Cache::remove)
    }

    /// The files that may be uploaded, and the others. Those that the backend has already are discarded.
    fn compare(&self, mount: &File, mut candidates: Vec<Leftover>) -> host::Result<(Vec<Leftover>, Vec<Leftover>)> {
        let mut others = Vec::new();
        // Of two states of one file, neither is known to include the other. The later is uploaded, and the other kept.
        candidates.sort_by_key(|leftover| Reverse(leftover.file.recorded));
        let mut safe = Vec::new();
        let mut seen = BTreeSet::new();
        for leftover in candidates {
            let Leftover { cache, file, path } = &leftover;
            let is_latest = seen.insert(path.clone());
            let backend = version_at(mount, path)?;
            let looks_uploaded =
                backend.is_some_and(|found| found.size == file.version.size && file.has_time_of(found));
            if looks_uploaded && leftover.has_the_bytes_at(mount)? {
                leftover.discard()?;
                continue;
            }
            let is_whole = file.is_all_on_record(cache).context(|| format!("read the cached {}", path.display()))?;
            let is_safe = is_latest && is_whole && file.may_replace(backend, self.was_interrupted(&leftover));
            let list = if is_safe { &mut safe } else { &mut others };
            list.push(leftover);
        }
        Ok((safe, others))
    }

    /// Whether a client meant to upload the file until a moment ago. No client has ever run on a cache of files that were set aside.
    fn was_interrupted(&self, Leftover { cache, file, .. }: &Leftover) -> bool {
        let is_recent = |time: SystemTime| time.elapsed().is_ok_and(|age| age < INTERRUPTION);
        match cache.join(RUNNING).metadata().and_then(|marker| marker.modified()) {
            // The file may be newer than the keeper's last measurement.
            Ok(last_seen) => is_recent(last_seen.max(file.recorded)),
            Err(_) => Some(cache) == self.shared.as_ref() && is_recent(file.recorded),
        }
    }

    /// The unsent files of the remote that the new client has, and those of any other.
    fn find(&self) -> host::Result<(Vec<Leftover>, Vec<Leftover>)> {
        let mut ours = Vec::new();
        let mut others = Vec::new();
        let own = self.caches.iter().map(|cache| &cache.path).filter(|cache| !is_unfinished(cache));
        for cache in own.chain(&self.shared) {
            for file in rclone::unsent(cache).context(|| format!("read {}", cache.display()))? {
                match self.root.as_ref().and_then(|root| rclone::path_within(&file.path, root)) {
                    Some(path) => ours.push(Leftover { cache: cache.clone(), file, path }),
                    None if Some(cache) == self.shared.as_ref() => {}
                    None => others.push(Leftover { cache: cache.clone(), path: rclone::path_in(cache, &file), file }),
                }
            }
        }
        Ok((ours, others))
    }

    /// Returns false if the file cannot go there, and nothing has been changed.
    fn write_again(&mut self, mount: &File, leftover: &Leftover) -> host::Result<bool> {
        use io::ErrorKind::{IsADirectory, NotADirectory, PermissionDenied, ReadOnlyFilesystem};
        if filesystem::usage(&self.current)?.bytes.available < leftover.file.version.size + SPARE_BYTES {
            return Ok(false);
        }
        let mut target = match open_for_writing(mount, &leftover.path) {
            Err(error)
                if matches!(error.kind(), IsADirectory | NotADirectory | PermissionDenied | ReadOnlyFilesystem) =>
            {
                return Ok(false);
            }
            opened => opened?,
        };
        let written = leftover.copy_to(&mut target);
        if written.is_err() {
            self.torn = Some(target);
        }
        written.map(|()| true).context(|| format!("write {} again", leftover.path.display()))
    }
}

fn version_at(mount: &File, path: &Path) -> host::Result<Option<Version>> {
    match beneath::open(mount.as_fd(), path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        opened => {
            let version = File::from(opened?).metadata().and_then(|found| Version::of(&found));
            version.map(Some).context(|| format!("examine /{}", path.display()))
        }
    }
}

fn open_for_writing(mount: &File, path: &Path) -> host::Result<File> {
    let parent = beneath::open_or_create(mount.as_fd(), path.parent().unwrap_or(path), DIRECTORY_MODE)?;
    // With reading too, it goes to the cache in every mode that has one.
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let opened = openat(parent, path.file_name().unwrap_or_default(), flags, Mode::from_raw_mode(FILE_MODE));
    opened.map(File::from).context(|| format!("open /{}", path.display()))
}

/// The kernel tells a client of a file's end only after `close` has returned, and rclone records the file then.
pub(super) fn await_closing(point: &Path) -> host::Result<()> {
    let Some(mount) = mountinfo::at(point)? else { return Ok(()) };
    while host::fuse::calls_under_way(mount.device)? > 0 {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

impl Leftover {
    fn part(&self, part: &str) -> PathBuf {
        self.cache.join(part).join(&self.file.path)
    }

    /// Whether the backend's file, which is as long, has the same bytes.
    fn has_the_bytes_at(&self, mount: &File) -> host::Result<bool> {
        let compare = || {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let mut theirs = File::from(openat(mount, &self.path, flags, Mode::empty())?);
            let mut ours = BufReader::with_capacity(BUFFER_BYTES, File::open(self.part(DATA))?);
            let mut block = vec![0; BUFFER_BYTES];
            while let length @ 1.. = ours.fill_buf()?.len() {
                theirs.read_exact(&mut block[..length])?;
                if block[..length] != *ours.buffer() {
                    return Ok(false);
                }
                ours.consume(length);
            }
            io::Result::Ok(true)
        };
        compare().context(|| format!("compare /{}", self.path.display()))
    }

    fn discard(&self) -> host::Result<()> {
        let removed = [RECORDS, DATA].into_iter().try_for_each(|part| fs::remove_file(self.part(part)));
        removed.context(|| format!("remove the old copy of {}", self.path.display()))
    }

    fn copy_to(&self, target: &mut File) -> io::Result<()> {
        let mut source = File::open(self.part(DATA))?;
        for part in self.file.cached_parts() {
            source.seek(SeekFrom::Start(part.start))?;
            target.seek(SeekFrom::Start(part.start))?;
            io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, source.by_ref().take(part.end - part.start)), target)?;
        }
        target.set_len(self.file.version.size)?;
        target.set_modified(self.file.version.modified.into())
    }

    fn keep_in(&self, kept: &Path) -> io::Result<()> {
        held::keep(&self.part(DATA), kept.join(&self.path))?;
        fs::remove_file(self.part(RECORDS))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Makes a cache with the new file `f`, which was closed this many seconds ago.
    fn cache_with_a_file(directory: &Path, name: &str, seconds: u64) -> Cache {
        let cache = directory.join(name);
        let record = json!({"ModTime": "", "Size": 1, "Rs": [{"Pos": 0, "Size": 1}], "Fingerprint": "", "Dirty": true});
        for (part, content) in [(DATA, "x".to_owned()), (RECORDS, record.to_string())] {
            fs::create_dir_all(cache.join(part).join("remote")).unwrap();
            write_dated(&cache.join(part).join("remote/f"), &content, seconds);
        }
        Cache::take(cache).unwrap().unwrap()
    }

    fn write_dated(path: &Path, content: &str, seconds: u64) {
        fs::write(path, content).unwrap();
        File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
    }

    /// The caches whose file is uploaded, and those whose file is kept. `backend` stands for the mount.
    fn verdict(backend: &Path, caches: Vec<Cache>, shared: Option<PathBuf>) -> [Vec<String>; 2] {
        let root = Some("remote".into());
        let leftovers =
            Leftovers { directory: "".into(), current: "".into(), root, caches, shared, torn: None, kept: vec![] };
        let (safe, others) = leftovers.compare(&File::open(backend).unwrap(), leftovers.find().unwrap().0).unwrap();
        let name = |leftover: Leftover| leftover.cache.file_name().unwrap().to_str().unwrap().to_owned();
        [safe, others].map(|list| list.into_iter().map(name).collect())
    }

    #[test]
    fn of_two_states_of_a_file_the_later_is_uploaded() {
        for order in [[("earlier", 20), ("later", 10)], [("later", 10), ("earlier", 20)]] {
            let directory = tempfile::tempdir().unwrap();
            let caches = order.map(|(name, seconds)| cache_with_a_file(directory.path(), name, seconds));
            assert_eq!(verdict(directory.path(), caches.into(), None), [["later"], ["earlier"]]);
        }
    }

    #[test]
    fn an_old_date_on_the_backend_is_trusted_only_just_after_a_client_ran() {
        for (closed, last_seen, uploads) in
            [(7200, Some(0), 1), (0, Some(3600), 1), (7200, Some(3600), 0), (0, None, 0)]
        {
            let directory = tempfile::tempdir().unwrap();
            let cache = cache_with_a_file(directory.path(), "cache", closed);
            write_dated(&directory.path().join("f"), "theirs", 86_400);
            if let Some(seconds) = last_seen {
                write_dated(&cache.path.join(RUNNING), "", seconds);
            }
            let counts = verdict(directory.path(), vec![cache], None).map(|list| list.len());
            assert_eq!(counts, [uploads, 1 - uploads], "{closed} {last_seen:?}");
        }
    }

    #[test]
    fn in_a_shared_cache_only_a_file_that_was_just_closed_counts_as_interrupted() {
        for (closed, uploads) in [(0, 1), (3600, 0)] {
            let directory = tempfile::tempdir().unwrap();
            let shared = cache_with_a_file(directory.path(), "shared", closed).path;
            write_dated(&directory.path().join("f"), "theirs", 86_400);
            let counts = verdict(directory.path(), Vec::new(), Some(shared)).map(|list| list.len());
            assert_eq!(counts, [uploads, 1 - uploads], "{closed}");
        }
    }
}
