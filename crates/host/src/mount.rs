//! Mounts, made whole as descriptors and then put in place by one call. A crash leaves the finished
//! mount or none: never a writable one that was meant to be read-only.

use std::{
    fs::DirBuilder,
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::Path,
};

use rustix::{
    fs::CWD,
    io::Errno,
    mount::{
        self as sys_mount, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountPropagationFlags,
        MoveMountFlags, OpenTreeFlags, UnmountFlags,
    },
};

use crate::{Context, Result, error::if_present, filesystem::Kind, mount_options::MountOptions, steps, sys};

/// A mount that is in no directory tree. Dropping it unmounts it.
#[derive(Debug)]
pub struct Detached(OwnedFd);

impl Detached {
    /// Mounts the filesystem on `device`.
    pub fn filesystem(device: &Path, kind: Kind, options: &MountOptions) -> Result<Self> {
        Self::of_type(kind.name(), device, kind.mount_flags(), options)
    }

    /// Mounts any filesystem that the kernel knows. `flags` go before the options.
    pub fn of_type(kind: &str, device: &Path, flags: &[&str], options: &MountOptions) -> Result<Self> {
        let step = || format!("mount {} as {kind}", device.display());
        let context = sys_mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC).context(step)?;
        let explained = |errno| with_kernel_message(&context, errno);

        let mut flags = flags.to_vec();
        if options.read_only() {
            flags.push("ro");
        }
        let ours = flags.into_iter().map(|flag| (flag, None));
        let users = options.parameters.iter().map(|(key, value)| (key.as_str(), value.as_deref()));
        sys_mount::fsconfig_set_string(&context, "source", device).map_err(explained).context(step)?;
        for (key, value) in ours.chain(users) {
            let set = match value {
                Some(value) => sys_mount::fsconfig_set_string(&context, key, value),
                None => sys_mount::fsconfig_set_flag(&context, key),
            };
            set.map_err(explained).context(|| format!("use the mount option {key:?}"))?;
        }
        sys_mount::fsconfig_create(&context).map_err(explained).context(step)?;
        let mount = sys_mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, options.attributes);
        mount.map(Self).map_err(explained).context(step)
    }

    /// Another mount of what is mounted at `source`, with the same attributes.
    pub fn bind(source: &Path, read_only: bool) -> Result<Self> {
        let step = || format!("bind {}", source.display());
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let mount = sys_mount::open_tree(CWD, source, flags).context(step)?;
        if read_only {
            sys::mount_setattr(mount.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits(), MountPropagationFlags::empty())
                .context(step)?;
        }
        Ok(Self(mount))
    }

    /// A mount of `origin` that shares no later mount with it. The copy has the origin's
    /// restrictions, and those of `options`.
    pub fn private_copy(origin: impl AsFd, options: &MountOptions) -> Result<Self> {
        let copy = || {
            let flags =
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
            let mount = sys_mount::open_tree(origin, "", flags)?;
            sys::mount_setattr(mount.as_fd(), options.attributes.bits(), MountPropagationFlags::PRIVATE)?;
            io::Result::Ok(Self(mount))
        };
        copy().context(|| "copy a mount")
    }

    /// A runtime gives a container `mountPropagation` only from a mount that is shared.
    pub fn share(&self) -> Result<()> {
        sys::mount_setattr(self.as_fd(), 0, MountPropagationFlags::SHARED).context(|| "share a mount")
    }

    pub fn attach(self, point: &Path) -> Result<()> {
        let moved = sys_mount::move_mount(&self.0, "", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
        moved.context(|| format!("mount on {}", point.display()))
    }
}

/// For a mount that another process has made.
impl From<OwnedFd> for Detached {
    fn from(mount: OwnedFd) -> Self {
        Self(mount)
    }
}

impl From<Detached> for OwnedFd {
    fn from(mount: Detached) -> Self {
        mount.0
    }
}

impl AsFd for Detached {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Adds the restrictions of `options` to a mount that is in place.
pub fn restrict(mount: impl AsFd, options: &MountOptions) -> Result<()> {
    sys::mount_setattr(mount.as_fd(), options.attributes.bits(), MountPropagationFlags::empty())
        .context(|| "restrict a mount")
}

/// Changes the filesystem itself, for all its mounts. A mount's own flag is not enough, because a
/// container runtime sets that anew. It fails while a file is open for writing.
pub fn set_read_only(mount: impl AsFd, read_only: bool) -> Result<()> {
    let set = || {
        let context = sys_mount::fspick(mount, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
        sys_mount::fsconfig_set_flag(&context, if read_only { "ro" } else { "rw" })?;
        sys_mount::fsconfig_reconfigure(&context)
    };
    set().context(|| format!("make the filesystem {}", if read_only { "read-only" } else { "writable" }))
}

/// Sets one mount's own read-only flag.
pub fn restrict_to_reading(mount: impl AsFd) -> Result<()> {
    sys::mount_setattr(mount.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits(), MountPropagationFlags::empty())
        .context(|| "make a mount read-only")
}

/// The kernel queues its reasons on the context, one to a read, each after a letter for severity.
fn with_kernel_message(context: &OwnedFd, errno: Errno) -> io::Error {
    let mut buffer = [0; 512];
    let mut errors = Vec::new();
    while let Ok(length @ 1..) = rustix::io::read(context, &mut buffer) {
        errors.extend(String::from_utf8_lossy(&buffer[..length]).strip_prefix("e ").map(|text| text.trim().to_owned()));
    }
    if errors.is_empty() { errno.into() } else { io::Error::new(errno.kind(), errors.join("; ")) }
}

/// Makes a directory to mount on, if it is missing. While it is bare, only root can write in it.
pub fn make_point(point: &Path) -> Result<()> {
    match DirBuilder::new().mode(0o000).create(point) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.context(|| format!("make {}", point.display())),
    }
}

/// Makes an empty file to bind a device's node on, if it is missing.
pub fn make_file_point(point: &Path) -> Result<()> {
    match std::fs::File::options().write(true).create_new(true).mode(0o000).open(point) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.map(drop).context(|| format!("make {}", point.display())),
    }
}

/// Removes a bare, empty mount point. Anything inside it stays, and is an error.
pub fn remove_point(point: &Path) -> Result<()> {
    let is_empty_file = point.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == 0);
    if_present(if is_empty_file { std::fs::remove_file(point) } else { std::fs::remove_dir(point) })
        .map(drop)
        .context(|| format!("remove {}", point.display()))
}

/// Unmounts the topmost mount at `point`.
pub fn unmount_top(point: &Path) -> Result<()> {
    sys_mount::unmount(point, UnmountFlags::NOFOLLOW).context(|| format!("unmount {}", point.display()))
}

/// Unmounts all that is stacked at `point`, and returns whether there was anything.
pub fn unmount(point: &Path) -> Result<bool> {
    unmount_all(point, UnmountFlags::NOFOLLOW)
}

/// The same, even if files are open there or the filesystem hangs.
pub fn detach(point: &Path) -> Result<bool> {
    unmount_all(point, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH)
}

fn unmount_all(point: &Path, flags: UnmountFlags) -> Result<bool> {
    let mut changed = false;
    loop {
        match sys_mount::unmount(point, flags) {
            Ok(()) => {
                steps::passed(|| format!("unmount {}", point.display()));
                changed = true;
            }
            Err(Errno::INVAL | Errno::NOENT) => return Ok(changed),
            Err(error) => return Err(error).context(|| format!("unmount {}", point.display())),
        }
    }
}
