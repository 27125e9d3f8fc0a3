//! One client's mount. Paths are resolved from a descriptor of its root, following no link and crossing no mount.

use std::{
    ffi::{OsStr, OsString},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use host::DeviceNumber;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::{
    buffer::spare_capacity,
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags},
    io::{Errno, Result},
};

const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS).union(ResolveFlags::NO_XDEV);
/// PATH_MAX. A pod can go deeper, one directory at a time.
const LONGEST_PATH: usize = 4095;

/// Whom the client sees as the caller. We keep our capabilities: where the kernel checks permissions, it has done
/// so on the front's mount, with the caller's groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl User {
    pub(crate) const ROOT: Self = Self { uid: 0, gid: 0 };

    /// Makes the calling thread this user, and returns the one that it was.
    pub(crate) fn assume(self) -> Self {
        Self { uid: setfsuid(Uid::from_raw(self.uid)).as_raw(), gid: setfsgid(Gid::from_raw(self.gid)).as_raw() }
    }

    pub(crate) fn does<T>(self, work: impl FnOnce() -> T) -> T {
        let before = self.assume();
        let outcome = work();
        before.assume();
        outcome
    }
}

pub(crate) struct Client {
    /// Counts the clients of this front, from 1.
    pub(crate) number: u32,
    root: OwnedFd,
    device: DeviceNumber,
    /// It lives, but its backend gives the errors of a dead client.
    is_failing: AtomicBool,
}

pub(crate) struct Entry {
    pub(crate) name: OsString,
    pub(crate) kind: FileType,
    pub(crate) inode: u64,
}

impl Client {
    pub(crate) fn new(number: u32, point: &Path, device: DeviceNumber) -> Result<Self> {
        let root = fs::open(point, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        // Had the mount gone since the table was read, this would be the bare directory.
        let found = stat_as_cached(&root)?;
        if (found.stx_dev_major, found.stx_dev_minor) != (device.major, device.minor) {
            return Err(Errno::NOTCONN);
        }
        Ok(Self { number, root, device, is_failing: AtomicBool::new(false) })
    }

    /// The page cache turns a dead client's error into EIO.
    pub(crate) fn may_have_died(&self, errno: Errno) -> bool {
        let is_gone = |errno| matches!(errno, Errno::NOTCONN | Errno::CONNABORTED);
        (is_gone(errno) || errno == Errno::IO) && !self.is_failing.load(Relaxed) && self.usage().is_err_and(is_gone)
    }

    /// Turns an error into `None`, unless it may be the client's death.
    pub(crate) fn unless_dead<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(errno) if self.may_have_died(errno) => Err(errno),
            outcome => Ok(outcome.ok()),
        }
    }

    /// The kernel answers for a dead client from its caches, so call this before an answer makes a file fail.
    pub(crate) fn confirm_life(&self) -> Result<()> {
        self.unless_dead(self.usage()).map(drop)
    }

    pub(crate) fn set_failing(&self, is_failing: bool) {
        self.is_failing.store(is_failing, Relaxed);
    }

    pub(crate) fn abort(&self) {
        if let Err(error) = host::fuse::abort(self.device) {
            tracing::warn!(%error, "calls are stuck in a client that has ended");
        }
    }

    pub(crate) fn usage(&self) -> Result<fs::StatFs> {
        fs::fstatfs(&self.root).inspect(|_| self.set_failing(false))
    }

    pub(crate) fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        self.create(path, flags, Mode::empty())
    }

    pub(crate) fn create(&self, path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let mut flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if !flags.contains(OFlags::PATH) {
            // The file may have become a pipe on the backend.
            flags |= OFlags::NONBLOCK;
        }
        let mut start = None;
        let mut rest = path.as_os_str().as_bytes();
        while rest.len() > LONGEST_PATH {
            let end = rest[..LONGEST_PATH].iter().rposition(|byte| *byte == b'/').ok_or(Errno::NAMETOOLONG)?;
            let directory = OFlags::PATH | OFlags::CLOEXEC;
            start = Some(open_beneath(start.as_ref().unwrap_or(&self.root), &rest[..end], directory, Mode::empty())?);
            rest = &rest[end + 1..];
        }
        open_beneath(start.as_ref().unwrap_or(&self.root), rest, flags, mode)
    }

    /// The directory that `path` is in, and its name there.
    pub(crate) fn parent_of<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open(parent, OFlags::PATH | OFlags::DIRECTORY)?, name))
    }

    /// `None` if nothing has that name.
    pub(crate) fn find(&self, path: &Path) -> Result<Option<Statx>> {
        self.find_with(path, stat)
    }

    pub(crate) fn find_with(&self, path: &Path, stat: impl FnOnce(OwnedFd) -> Result<Statx>) -> Result<Option<Statx>> {
        match self.open(path, OFlags::PATH).and_then(stat) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            found => found.map(Some),
        }
    }

    pub(crate) fn make_directory(&self, path: &Path, mode: Mode) -> Result<()> {
        let (parent, name) = self.parent_of(path)?;
        fs::mkdirat(parent, name, mode)
    }

    pub(crate) fn remove(&self, path: &Path, flags: AtFlags) -> Result<()> {
        let (parent, name) = self.parent_of(path)?;
        fs::unlinkat(parent, name, flags)
    }

    pub(crate) fn rename(&self, from: &Path, to: &Path, flags: fs::RenameFlags) -> Result<()> {
        let (old_parent, old_name) = self.parent_of(from)?;
        let (new_parent, new_name) = self.parent_of(to)?;
        fs::renameat_with(old_parent, old_name, new_parent, new_name, flags)
    }

    pub(crate) fn link(&self, from: &Path, to: &Path) -> Result<()> {
        let (old_parent, old_name) = self.parent_of(from)?;
        let (new_parent, new_name) = self.parent_of(to)?;
        fs::linkat(old_parent, old_name, new_parent, new_name, AtFlags::empty())
    }

    /// Without `.` and `..`.
    pub(crate) fn list(&self, path: &Path) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in fs::Dir::new(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                entries.push(Entry { name: name.into(), kind: entry.file_type(), inode: entry.ino() });
            }
        }
        Ok(entries)
    }
}

fn open_beneath(start: &OwnedFd, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let path = if path.is_empty() { b"." } else { path };
    // The kernel follows a pod's links itself, so a link here has taken the place of what it knew.
    fs::openat2(start, path, flags, mode, CONFINED)
        .map_err(|errno| if errno == Errno::LOOP { Errno::STALE } else { errno })
}

pub(crate) fn stat(file: impl AsFd) -> Result<Statx> {
    fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
}

/// The same, from the client and not from the kernel's cache.
pub(crate) fn stat_afresh(file: impl AsFd) -> Result<Statx> {
    fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)
}

/// The same, as the client last gave them.
pub(crate) fn stat_as_cached(file: impl AsFd) -> Result<Statx> {
    fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)
}

pub(crate) fn kind_of(found: &Statx) -> FileType {
    FileType::from_raw_mode(found.stx_mode.into())
}

/// For the calls that take no descriptor of `O_PATH`. It leads to that very file, even if that is a link.
pub(crate) fn path_to(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Fewer bytes than `length` only at the end of the file.
pub(crate) fn read(file: impl AsFd, offset: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let position = offset + bytes.len() as u64;
        if rustix::io::pread(&file, spare_capacity(&mut bytes), position)? == 0 {
            break;
        }
    }
    bytes.truncate(length);
    Ok(bytes)
}

pub(crate) fn write_all(file: impl AsFd, mut offset: u64, mut data: &[u8]) -> Result<()> {
    while !data.is_empty() {
        let length = rustix::io::pwrite(&file, data, offset)?;
        if length == 0 {
            return Err(Errno::IO);
        }
        offset += length as u64;
        data = &data[length..];
    }
    Ok(())
}

/// Opens a file that is open already, as root.
pub(crate) fn open_again(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    User::ROOT.does(|| fs::open(path_to(file), flags | OFlags::CLOEXEC, Mode::empty()))
}

/// Sends the client a `close`, but keeps the file open.
pub(crate) fn flush(file: impl AsFd) -> Result<()> {
    nix::unistd::close(rustix::io::fcntl_dupfd_cloexec(file, 0)?).map_err(from_nix)
}

pub(crate) fn from_nix(errno: nix::errno::Errno) -> Errno {
    Errno::from_raw_os_error(errno as i32)
}

/// Whether a change may have taken effect in a client that then died.
#[derive(Default)]
pub(crate) struct Doubt {
    pub(crate) is_raised: bool,
}

impl Doubt {
    /// Call it with the outcome of each attempt at the change. ENOTCONN says that the request was never sent.
    pub(crate) fn note<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.is_raised |= !matches!(outcome, Err(Errno::NOTCONN));
        outcome
    }
}
