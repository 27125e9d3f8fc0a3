//! The bare directory under a mount point, reached even while something is mounted on it.

use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, IFlags, Mode, OFlags},
    io::Errno,
};

use crate::{
    Context, DeviceNumber, Result,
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
        let holder = mountinfo::holder(&mounts, &parent).ok_or(Errno::NOENT).context(step)?;
        let inner_path = holder.root.join(parent.strip_prefix(&holder.point).unwrap_or(&parent)).join(name);
        Ok(Self { fd, device: holder.device, inner_path, point: point.to_owned() })
    }

    /// Not even root can add a file to an immutable directory, but it can be mounted on.
    pub fn set_immutable(&self, immutable: bool) -> Result<()> {
        let set = || {
            let mut flags = fs::ioctl_getflags(&self.fd)?;
            if flags.contains(IFlags::IMMUTABLE) == immutable {
                return Ok(());
            }
            flags.set(IFlags::IMMUTABLE, immutable);
            fs::ioctl_setflags(&self.fd, flags)?;
            fs::fsync(&self.fd)
        };
        set().context(|| format!("change the immutable flag of {}", self.point.display()))
    }

    pub fn is_empty(&self) -> Result<bool> {
        let entries = fs::Dir::read_from(&self.fd).context(|| format!("list {}", self.point.display()))?;
        // Those two are `.` and `..`.
        Ok(entries.count() <= 2)
    }

    /// The mounts in this table that show the directory, or a part of it, with nothing over them.
    pub fn exposed_in<'a>(&'a self, mounts: &'a [Mount]) -> impl Iterator<Item = &'a Mount> {
        let is_bare = |mount: &Mount| mount.device == self.device && mount.root.starts_with(&self.inner_path);
        let is_top = |index: usize| mounts[index + 1..].iter().all(|later| later.point != mounts[index].point);
        mounts.iter().enumerate().filter(move |(index, mount)| is_bare(mount) && is_top(*index)).map(|(_, mount)| mount)
    }
}
