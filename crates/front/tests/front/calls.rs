//! The calls of the model test as values, and how one is made in a directory.
//! An outcome holds only what every filesystem must agree on, so those of two directories can be compared.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use rustix::fs::{self as raw, Advice, AtFlags, Dir, FileType, Mode, OFlags, Stat, Timespec, Timestamps};

use crate::{
    close,
    locker::{self, Lock},
    random_bytes,
};

/// Each write is a slice of these, because making random bytes is slow in a debug build.
pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| random_bytes(0, 2 << 20));

/// A path from a held directory. Directory 0 is the top one.
#[derive(Debug)]
pub struct At(pub usize, pub String);

/// `file` and `directory` are the test's own numbers for its descriptors. With no `offset`, a call uses the file's.
#[derive(Debug)]
pub enum Call {
    Open { file: usize, at: At, flags: OFlags },
    Close { file: usize },
    CloseDuplicate { file: usize },
    Read { file: usize, offset: Option<u64>, size: usize, uncached: bool },
    Write { file: usize, offset: Option<u64>, size: usize, noise: usize },
    SeekToEnd { file: usize },
    Ftruncate { file: usize, size: u64 },
    Fsync { file: usize },
    Fstat { file: usize },
    Futimens { file: usize, seconds: u64 },
    Lock { file: usize, lock: Lock },
    Truncate { at: At, size: u64 },
    Stat(At),
    Utimens { at: At, seconds: u64 },
    Mkdir(At),
    Rmdir(At),
    Unlink(At),
    Rename(At, At),
    Link(At, At),
    Symlink { target: String, at: At },
    Readlink(At),
    List(At),
    HoldDirectory { directory: usize, at: At },
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Done,
    Failed(i32),
    Number(u64),
    Bytes {
        size: usize,
        hash: u64,
    },
    Text(String),
    /// A directory has no size to agree on.
    Found(FileType, Option<u64>),
    Listing(Vec<(String, FileType)>),
}

/// One of the two directories, with what the test holds open in it.
pub struct Side {
    pub files: BTreeMap<usize, File>,
    pub directories: BTreeMap<usize, File>,
}

impl Side {
    pub fn new(top: &Path) -> Self {
        Self { files: BTreeMap::new(), directories: BTreeMap::from([(0, File::open(top).unwrap())]) }
    }

    pub fn make(&mut self, call: &Call) -> Outcome {
        self.try_to_make(call).unwrap_or_else(|error| Outcome::Failed(error.raw_os_error().unwrap()))
    }

    pub fn open_directory(&self, at: &At) -> io::Result<File> {
        self.open(at, OFlags::DIRECTORY)
    }

    fn open(&self, at: &At, flags: OFlags) -> io::Result<File> {
        Ok(raw::openat(self.base(at), &at.1, flags | OFlags::CLOEXEC, Mode::from(0o644))?.into())
    }

    fn base(&self, at: &At) -> &File {
        &self.directories[&at.0]
    }

    pub fn stat(&self, at: &At) -> io::Result<Stat> {
        Ok(raw::statat(self.base(at), &at.1, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn try_to_make(&mut self, call: &Call) -> io::Result<Outcome> {
        match call {
            Call::Open { file, at, flags } => {
                self.files.insert(*file, self.open(at, *flags)?);
            }
            Call::Close { file } => close(self.files.remove(file).unwrap())?,
            Call::CloseDuplicate { file } => close(self.files[file].try_clone()?)?,
            Call::Read { file, offset, size, uncached } => return read(&self.files[file], *offset, *size, *uncached),
            Call::Write { file, offset, size, noise } => {
                let mut file = &self.files[file];
                let bytes = &NOISE[*noise..noise + size];
                let written = match offset {
                    Some(offset) => file.write_at(bytes, *offset)?,
                    None => file.write(bytes)?,
                };
                return Ok(Outcome::Number(written as u64));
            }
            Call::SeekToEnd { file } => return Ok(Outcome::Number((&self.files[file]).seek(SeekFrom::End(0))?)),
            Call::Ftruncate { file, size } => self.files[file].set_len(*size)?,
            Call::Fsync { file } => self.files[file].sync_all()?,
            Call::Fstat { file } => return Ok(found(raw::fstat(&self.files[file])?)),
            Call::Futimens { file, seconds } => {
                self.files[file].set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(*seconds))?;
                return Ok(mtime(raw::fstat(&self.files[file])?));
            }
            Call::Lock { file, lock } => locker::take(&self.files[file], *lock)?,
            Call::Truncate { at, size } => {
                // There is no `truncateat`.
                let base = self.base(at).as_raw_fd();
                nix::unistd::truncate(format!("/proc/self/fd/{base}/{}", at.1).as_str(), *size as i64)?;
            }
            Call::Stat(at) => return Ok(found(self.stat(at)?)),
            Call::Utimens { at, seconds } => {
                let time = Timespec { tv_sec: *seconds as i64, tv_nsec: 0 };
                let times = Timestamps { last_access: time, last_modification: time };
                raw::utimensat(self.base(at), &at.1, &times, AtFlags::empty())?;
                return Ok(mtime(raw::statat(self.base(at), &at.1, AtFlags::empty())?));
            }
            Call::Mkdir(at) => raw::mkdirat(self.base(at), &at.1, Mode::from(0o755))?,
            Call::Rmdir(at) => raw::unlinkat(self.base(at), &at.1, AtFlags::REMOVEDIR)?,
            Call::Unlink(at) => raw::unlinkat(self.base(at), &at.1, AtFlags::empty())?,
            Call::Rename(from, to) => raw::renameat(self.base(from), &from.1, self.base(to), &to.1)?,
            Call::Link(from, to) => raw::linkat(self.base(from), &from.1, self.base(to), &to.1, AtFlags::empty())?,
            Call::Symlink { target, at } => raw::symlinkat(target, self.base(at), &at.1)?,
            Call::Readlink(at) => {
                let target = raw::readlinkat(self.base(at), &at.1, Vec::new())?;
                return Ok(Outcome::Text(target.into_string().unwrap()));
            }
            Call::List(at) => return list(self.open_directory(at)?),
            Call::HoldDirectory { directory, at } => {
                self.directories.insert(*directory, self.open_directory(at)?);
            }
        }
        Ok(Outcome::Done)
    }
}

fn read(mut file: &File, offset: Option<u64>, size: usize, uncached: bool) -> io::Result<Outcome> {
    if uncached {
        raw::fadvise(file, 0, None, Advice::DontNeed)?;
    }
    let mut bytes = vec![0; size];
    let size = match offset {
        Some(offset) => file.read_at(&mut bytes, offset)?,
        None => file.read(&mut bytes)?,
    };
    Ok(Outcome::Bytes { size, hash: xxhash_rust::xxh3::xxh3_64(&bytes[..size]) })
}

fn list(directory: File) -> io::Result<Outcome> {
    let mut listing = Vec::new();
    for entry in Dir::new(directory)? {
        let entry = entry?;
        listing.push((entry.file_name().to_str().unwrap().to_owned(), entry.file_type()));
    }
    listing.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(Outcome::Listing(listing))
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

fn found(stat: Stat) -> Outcome {
    Outcome::Found(kind(&stat), (kind(&stat) != FileType::Directory).then_some(stat.st_size as u64))
}

/// A bucket keeps no times for a directory.
fn mtime(stat: Stat) -> Outcome {
    if kind(&stat) == FileType::Directory { Outcome::Done } else { Outcome::Number(stat.st_mtime as u64) }
}
