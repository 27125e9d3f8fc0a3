//! The caches of an rclone client. No two running clients share one, and none starts on a cache with unsent files,
//! which it would upload blindly. It starts on an empty one instead, and those files are then leftovers.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Duration,
};

use api::helper::CACHE_DIR;
use host::{
    Context, beneath,
    mountinfo::{self, Mount},
};
use jiff::{SignedDuration, Timestamp};
use rustix::fs::syncfs;

use super::{
    held::{self, HELD},
    leftovers::{self, Leftovers},
};
use crate::{
    protocol::CachePlace,
    rclone::{self, DATA, KEPT, RECORDS, ROOT, RUNNING, Unsent, if_present},
};

/// rclone's own default.
const DEFAULT_WRITE_BACK: Duration = Duration::from_secs(5);
/// With no delay at all, rclone never repeats an upload that fails, and does not mount until it has uploaded.
const LEAST_WRITE_BACK: Duration = Duration::from_millis(100);

/// One cache. Its lock says that a keeper has it.
pub(super) struct Cache {
    pub(super) path: PathBuf,
    _lock: File,
}

pub(super) struct Caches {
    /// The cache directory that the command names, or else ours.
    given: PathBuf,
    /// The client's own directory in `given`. Its caches are there.
    directory: PathBuf,
    pub(super) write_back: Duration,
    /// Whether a cache also holds what was read, which is worth keeping for the next helper.
    holds_reads: bool,
    current: Option<Cache>,
    /// Whether the other caches have been dealt with since the client got this one.
    is_checked: bool,
}

/// What must happen before a client that has mounted may serve.
pub(super) enum Preparation {
    None,
    /// Start the client again: it has been given an earlier cache, which holds what was read.
    Restart,
    TakeOver(Leftovers),
}

/// The value of one of rclone's options, from its last flag or else from its variable.
fn option(name: &str, words: &[String], variables: &BTreeMap<String, String>) -> Option<String> {
    let flag = format!("--{name}");
    let value = |(index, word): (usize, &String)| match word.strip_prefix(&flag)? {
        "" => words.get(index + 1).cloned(),
        rest => rest.strip_prefix('=').map(String::from),
    };
    let variable = format!("RCLONE_{}", name.to_uppercase().replace('-', "_"));
    let flagged = words.iter().enumerate().rev().find_map(value);
    flagged.or_else(|| variables.get(&variable).cloned()).or_else(|| std::env::var(variable).ok())
}

fn parse_delay(text: &str) -> Option<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| text.parse::<SignedDuration>().ok()?.try_into().ok())
}

/// A directory of the container itself, an emptyDir and one in memory would take unsent files with them.
fn outlives_helper(mount: &Mount) -> bool {
    let is_empty_dir = mount.root.iter().any(|part| part == "kubernetes.io~empty-dir");
    mount.point != Path::new("/") && mount.filesystem != "tmpfs" && !is_empty_dir
}

impl Caches {
    pub(super) fn new(client: &str, words: &[String], variables: &BTreeMap<String, String>) -> host::Result<Self> {
        let option = |name| option(name, words, variables);
        let mounts = mountinfo::read()?;
        let lasts = |path: &PathBuf| mountinfo::containing(&mounts, path).is_some_and(outlives_helper);
        let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let given = option("cache-dir").map(PathBuf::from).map(real).filter(lasts).unwrap_or(CACHE_DIR.into());
        let directory = given.join("mountwright").join(client);
        fs::create_dir_all(&directory).context(|| format!("make {}", directory.display()))?;
        Ok(Self {
            given,
            directory,
            write_back: option("vfs-write-back").and_then(|text| parse_delay(&text)).unwrap_or(DEFAULT_WRITE_BACK),
            holds_reads: option("vfs-cache-mode").is_some_and(|mode| mode.eq_ignore_ascii_case("full")),
            current: None,
            is_checked: false,
        })
    }

    pub(super) fn current(&self) -> Option<&Path> {
        self.current.as_ref().map(|cache| cache.path.as_path())
    }

    pub(super) fn location(&self) -> Option<CachePlace> {
        let mounts = mountinfo::read().ok()?;
        let mount = mountinfo::containing(&mounts, &self.directory)?;
        Some(CachePlace {
            device: [mount.device.major, mount.device.minor],
            directory: mount.root.join(self.directory.strip_prefix(&mount.point).ok()?),
            current: self.current().and_then(Path::file_name).map(|name| name.to_string_lossy().into_owned()),
        })
    }

    /// Chooses the cache for the next start, and returns the flags that say so. A new cache gets this name.
    pub(super) fn prepare(&mut self, name: &str) -> host::Result<Vec<String>> {
        if !self.current.as_ref().is_some_and(Cache::is_clean) {
            let create = || {
                let _no_search = self.lock_directory()?;
                let path = self.directory.join(name);
                fs::create_dir(&path)?;
                File::create(path.join(RUNNING))?;
                Cache::take(path)?.ok_or_else(|| io::Error::from(io::ErrorKind::ResourceBusy))
            };
            self.current = Some(create().context(|| format!("make a cache in {}", self.directory.display()))?);
            self.is_checked = false;
        }
        let cache = self.current().map(|cache| format!("--cache-dir={}", cache.display()));
        let delay = self.write_back.is_zero().then(|| format!("--vfs-write-back={LEAST_WRITE_BACK:?}"));
        Ok(cache.into_iter().chain(delay).collect())
    }

    fn lock_directory(&self) -> io::Result<File> {
        let directory = File::open(&self.directory)?;
        directory.lock()?;
        Ok(directory)
    }

    /// Call this once the client has mounted, and no other client writes. `with_shared` includes the cache that
    /// release 0.1 kept in the cache directory itself.
    pub(super) fn search_leftovers(&mut self, with_shared: bool) -> host::Result<Preparation> {
        let Some(current) = self.current().filter(|_| !self.is_checked).map(Path::to_owned) else {
            return Ok(Preparation::None);
        };
        let found = note_root(&current).and_then(|root| Ok((root, self.take_others()?)));
        let (root, mut caches) = found.context(|| format!("look through {}", self.directory.display()))?;
        let shared = (with_shared && self.given.join(RECORDS).exists()).then(|| self.given.clone());
        if caches.is_empty() && shared.is_none() {
            self.is_checked = true;
            return Ok(Preparation::None);
        }
        let holds_reads = self.holds_reads;
        let is_of_use = |cache: &Cache| {
            let its_root = fs::read_to_string(cache.path.join(ROOT)).ok().map(PathBuf::from);
            holds_reads && its_root == root && cache.is_clean()
        };
        if let ([earlier], Some(current)) = (&mut caches[..], &mut self.current)
            && is_of_use(earlier)
        {
            std::mem::swap(earlier, current);
            // The cache that the client started with has nothing in it, and must not be swapped back.
            caches.drain(..).try_for_each(Cache::remove)?;
            return Ok(Preparation::Restart);
        }
        let directory = self.directory.clone();
        Ok(Preparation::TakeOver(Leftovers { directory, current, root, caches, shared, torn: None, kept: Vec::new() }))
    }

    fn take_others(&self) -> io::Result<Vec<Cache>> {
        let _no_new_cache = self.lock_directory()?;
        let mut caches = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            if !path.ends_with(KEPT) && !path.ends_with(HELD) && path.is_dir() {
                caches.extend(Cache::take(path)?);
            }
        }
        Ok(caches)
    }

    /// Takes the unsent files outside these directories from the running client, which would upload them whatever the
    /// backend holds by then. They become leftovers. Returns whether there was any.
    ///
    /// rclone gives up an upload whose file has gone from its cache. Until then no pod may open that file: rclone would
    /// replace it with a file of zeros, and upload that.
    pub(super) fn set_aside(&mut self, in_use: &[String]) -> io::Result<bool> {
        let Some(current) = self.current().map(Path::to_owned) else { return Ok(false) };
        let mut files = rclone::unsent(&current)?;
        files.retain(|file| in_use.iter().all(|directory| !rclone::path_in(&current, file).starts_with(directory)));
        if files.is_empty() {
            return Ok(false);
        }
        self.is_checked = false;
        let directory = self.lock_directory()?;
        let name = format!("aside.{}", Timestamp::now().as_millisecond());
        let aside = self.directory.join(&name);
        fs::create_dir(&aside)?;
        if let Err(error) = link_into(&aside, &current, &files) {
            // A half-made copy would later count as a second state of each file.
            beneath::remove_tree(directory.as_fd(), &name).map_err(io::Error::other)?;
            return Err(error);
        }
        files.iter().try_for_each(|file| fs::remove_file(current.join(DATA).join(&file.path)))?;
        Ok(true)
    }

    /// Notes that the leftovers have been taken over.
    pub(super) fn confirm(&mut self) {
        self.is_checked = true;
    }

    /// Lets go of the cache, for a successor.
    pub(super) fn release(&mut self) {
        self.current = None;
    }

    /// Call it when no front is going to write the held files again.
    pub(super) fn keep_held(&self) -> host::Result<()> {
        held::settle(&self.directory, None, &[]).context(|| "keep the files that no front has written again")
    }

    /// Removes the cache if nothing in it is of use. No client may run.
    pub(super) fn close(self) -> host::Result<()> {
        if self.current.is_some() && self.is_checked {
            self.keep_held()?;
        }
        let is_of_use = self.holds_reads && self.is_checked;
        self.current.filter(|cache| !is_of_use && cache.is_clean()).map_or(Ok(()), Cache::remove)
    }
}

impl Cache {
    /// Locks the cache. `None` if another keeper has it.
    pub(super) fn take(path: PathBuf) -> io::Result<Option<Self>> {
        let lock = File::open(&path)?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { path, _lock: lock })),
            Err(fs::TryLockError::WouldBlock) => Ok(None),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    fn is_clean(&self) -> bool {
        !leftovers::is_unfinished(&self.path) && rclone::unsent(&self.path).is_ok_and(|files| files.is_empty())
    }

    pub(super) fn remove(self) -> host::Result<()> {
        let directory = File::open(self.path.join("..")).context(|| format!("open {}", self.path.display()))?;
        beneath::remove_tree(directory.as_fd(), &self.path.file_name().unwrap_or_default().to_string_lossy())
    }
}

/// Makes a cache that has these files of another.
fn link_into(aside: &Path, cache: &Path, files: &[Unsent]) -> io::Result<()> {
    fs::copy(cache.join(ROOT), aside.join(ROOT))?;
    for file in files {
        let [record, data] = [RECORDS, DATA].map(|part| aside.join(part).join(&file.path));
        [&record, &data].into_iter().filter_map(|path| path.parent()).try_for_each(fs::create_dir_all)?;
        // rclone rewrites a record in place.
        fs::copy(cache.join(RECORDS).join(&file.path), record)?;
        fs::hard_link(cache.join(DATA).join(&file.path), data)?;
    }
    Ok(syncfs(File::open(aside)?)?)
}

/// Finds the path that stands for the mount's root, and notes it in the cache. `None` if the client caches nothing.
fn note_root(cache: &Path) -> io::Result<Option<PathBuf>> {
    if let Some(noted) = if_present(fs::read_to_string(cache.join(ROOT)))? {
        return Ok(Some(noted.into()));
    }
    // In a new cache, rclone has made just the directories that lead there.
    let mut root = PathBuf::new();
    while let Some(entry) = if_present(fs::read_dir(cache.join(RECORDS).join(&root)))?.and_then(|mut all| all.next()) {
        root.push(entry?.file_name());
    }
    if root.parent().is_none() {
        return Ok(None);
    }
    fs::write(cache.join(ROOT), root.as_os_str().as_encoded_bytes())?;
    File::open(cache.join(ROOT))?.sync_all()?;
    Ok(Some(root))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_read_as_rclone_reads_it() {
        let variables = [("RCLONE_CACHE_DIR".into(), "/variable".into())].into();
        for (flags, value) in [
            ("--cache-dir=/a", "/a"),
            ("--cache-dir /a", "/a"),
            ("--cache-dir=/a --cache-dir /b", "/b"),
            ("--cache-dirs=/a", "/variable"),
        ] {
            let words = Vec::from_iter(flags.split(' ').map(String::from));
            assert_eq!(option("cache-dir", &words, &variables).as_deref(), Some(value), "{flags}");
        }
    }

    #[test]
    fn a_delay_has_units_or_is_in_seconds() {
        for (text, milliseconds) in [("0", 0), ("0s", 0), ("2.5", 2500), ("500ms", 500), ("1m30s", 90_000)] {
            assert_eq!(parse_delay(text), Some(Duration::from_millis(milliseconds)), "{text}");
        }
    }
}
