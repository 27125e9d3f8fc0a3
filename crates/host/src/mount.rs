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
        self as sys_mount, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
    },
};

use crate::{Context, Result, error::if_present, filesystem::Kind, mount_options::MountOptions, sys};

/// A mount that is in no directory tree. Dropping it unmounts it.
#[derive(Debug)]
pub struct Detached(OwnedFd);

impl Detached {
    /// Mounts the filesystem on `device`.
    pub fn filesystem(device: &Path, kind: Kind, options: &MountOptions) -> Result<Self> {
        let step = || format!("mount {} as {kind}", device.display());
        let context = sys_mount::fsopen(kind.name(), FsOpenFlags::FSOPEN_CLOEXEC).context(step)?;
        let explained = |errno| with_kernel_message(&context, errno);

        let flags = kind.mount_flags().iter().chain(options.read_only().then_some(&"ro"));
        let ours = flags.map(|flag| (*flag, None));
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
            sys::mount_setattr(mount.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits()).context(step)?;
        }
        Ok(Self(mount))
    }

    pub fn attach(self, point: &Path) -> Result<()> {
        let moved = sys_mount::move_mount(&self.0, "", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
        moved.context(|| format!("mount on {}", point.display()))
    }
}

impl AsFd for Detached {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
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
    let mut changed = false;
    loop {
        match sys_mount::unmount(point, UnmountFlags::NOFOLLOW) {
            Ok(()) => changed = true,
            Err(Errno::INVAL | Errno::NOENT) => return Ok(changed),
            Err(error) => return Err(error).context(|| format!("unmount {}", point.display())),
        }
    }
}
