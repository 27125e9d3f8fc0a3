//! The bare directory under a mount point: what a pod would get if the volume were not mounted.
//! It is reached through a copy of its parent's mount, so this works even while something is mounted on it.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, IFlags, Mode, OFlags},
    io::Errno,
};

use crate::{
    Context, DeviceNumber, Result,
    beneath::{CONFINED, DEEPEST},
    mount::Detached,
    mountinfo::{self, Mount},
};

pub struct BareDirectory {
    fd: OwnedFd,
    device: DeviceNumber,
    /// Its path from the root of its own filesystem, as a table of mounts shows it.
    inner_path: PathBuf,
    point: PathBuf,
}

impl BareDirectory {
    pub fn under(point: &Path) -> Result<Self> {
        let step = || format!("reach the directory under {}", point.display());
        let (parent, name) = point.parent().zip(point.file_name()).ok_or(Errno::INVAL).context(step)?;
        let parent = parent.canonicalize().context(step)?;
        // A copy of the parent's mount has none of the mounts that lie on it.
        let view = Detached::bind(&parent, false)?;
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fd = fs::openat(view.as_fd(), name, flags, Mode::empty()).context(step)?;

        let mounts = mountinfo::read()?;
        let parents_mount = mountinfo::containing(&mounts, &parent).ok_or(Errno::NOENT).context(step)?;
        let inner_path =
            parents_mount.root.join(parent.strip_prefix(&parents_mount.point).unwrap_or(&parent)).join(name);
        Ok(Self { fd, device: parents_mount.device, inner_path, point: point.to_owned() })
    }

    /// Not even root can add a file to an immutable directory, but it can be mounted on. What the directory
    /// already holds gets the flag too, because a pod would write there just the same.
    pub fn set_immutable(&self, immutable: bool) -> Result<()> {
        set_flag_in_tree(self.fd.as_fd(), immutable, 0)
            .context(|| format!("change the immutable flag of {}", self.point.display()))
    }

    pub fn is_empty(&self) -> Result<bool> {
        let entries = fs::Dir::read_from(&self.fd).context(|| format!("list {}", self.point.display()))?;
        // Every directory lists `.` and `..`.
        Ok(entries.count() <= 2)
    }

    /// The mounts in this table that show the directory, or a part of it, with nothing over them.
    pub fn exposed_in<'a>(&'a self, mounts: &'a [Mount]) -> impl Iterator<Item = &'a Mount> {
        let is_bare = |mount: &Mount| mount.device == self.device && mount.root.starts_with(&self.inner_path);
        let is_top = |index: usize| mounts[index + 1..].iter().all(|later| later.point != mounts[index].point);
        mounts.iter().enumerate().filter(move |(index, mount)| is_bare(mount) && is_top(*index)).map(|(_, mount)| mount)
    }
}

/// A directory gets the flag before its entries do, so that nobody can swap an entry meanwhile.
fn set_flag_in_tree(file: BorrowedFd<'_>, immutable: bool, depth: usize) -> io::Result<()> {
    let mut flags = fs::ioctl_getflags(file)?;
    if flags.contains(IFlags::IMMUTABLE) != immutable {
        flags.set(IFlags::IMMUTABLE, immutable);
        fs::ioctl_setflags(file, flags)?;
        fs::fsync(file)?;
    }
    if FileType::from_raw_mode(fs::fstat(file)?.st_mode) != FileType::Directory || depth >= DEEPEST {
        return Ok(());
    }
    for entry in fs::Dir::read_from(file)? {
        let entry = entry?;
        let name = entry.file_name();
        let kind = FileType::from_raw_mode(fs::statat(file, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
        let can_have_flags = matches!(kind, FileType::Directory | FileType::RegularFile);
        if can_have_flags && name != c"." && name != c".." {
            let inner = fs::openat2(file, name, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty(), CONFINED)?;
            set_flag_in_tree(inner.as_fd(), immutable, depth + 1)?;
        }
    }
    Ok(())
}
