//! Replacing a mount in the calling thread's namespace, without ever uncovering the directory under
//! it and without asking the old filesystem anything. The thread must come from `namespace::within`.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags, ResolveFlags, StatxFlags},
    io::Errno,
    mount::{MountPropagationFlags, MoveMountFlags, UnmountFlags, move_mount, unmount},
};

use crate::{Context, Error, Result, beneath, mount::Detached, mountinfo::Mount, sys};

const BY_DESCRIPTOR: MoveMountFlags =
    MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);

/// A mount, and those that belong inside it, by their paths from its root.
pub struct Tree {
    pub mount: Detached,
    pub nested: Vec<(PathBuf, Tree)>,
}

/// Opens the mount that the table showed, and no other that has come to have its path.
pub fn open(mount: &Mount) -> Result<OwnedFd> {
    let open = || {
        let fd = fs::openat2(
            fs::CWD,
            &mount.point,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?;
        // With nothing else asked for, FUSE answers this by itself, even to a stranger.
        let found = fs::statx(&fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        if found.stx_mnt_id == mount.id { Ok(fd) } else { Err(io::Error::from(Errno::NOENT)) }
    };
    open().context(|| format!("open the mount at {}", mount.point.display()))
}

/// The permissions of a mount's root as the kernel last knew them, unless it is not a directory.
pub fn directory_mode(mount: impl AsFd) -> Option<u32> {
    let found = fs::statx(mount, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    let mode = u32::from(found.stx_mode);
    fs::FileType::from_raw_mode(mode).is_dir().then_some(mode & 0o7777)
}

/// Takes a mount away, with all inside it. Files that are open stay so.
pub fn detach(mount: &Mount) -> Result<()> {
    detach_opened(&open(mount)?).context(|| format!("detach {}", mount.point.display()))
}

fn detach_opened(mount: &OwnedFd) -> rustix::io::Result<()> {
    // The working directory is our own /proc.
    unmount(format!("thread-self/fd/{}", mount.as_raw_fd()), UnmountFlags::DETACH)
}

/// Puts `new` in the place of `old`, and returns the nested mounts' errors. Before Linux 6.5, and in
/// a user namespace, `old` stays as the bottom mount under `new`.
pub fn replace(old: &Mount, new: Tree) -> Result<Vec<Error>> {
    let step = || format!("replace the mount at {}", old.point.display());
    let target = open(old)?;
    match move_mount(&new.mount, "", &target, "", BY_DESCRIPTOR | MoveMountFlags::MOVE_MOUNT_BENEATH) {
        Ok(()) => {
            crate::steps::passed(|| format!("mount beneath {}", old.point.display()));
            // The nested mounts go in while the new mount is still covered, so nobody sees it without them.
            let errors = nest(&new.mount, new.nested);
            detach_opened(&target).context(step)?;
            Ok(errors)
        }
        Err(Errno::INVAL) => {
            // Otherwise the new mount would be copied into each peer of the old, and pile up there.
            sys::mount_setattr(target.as_fd(), 0, MountPropagationFlags::PRIVATE).context(step)?;
            move_mount(&new.mount, "", &target, "", BY_DESCRIPTOR).context(step)?;
            Ok(nest(&new.mount, new.nested))
        }
        Err(error) => Err(error).context(step),
    }
}

/// Attaches mounts inside one that is in place, and returns the errors of those that it could not.
pub fn nest(parent: impl AsFd, nested: Vec<(PathBuf, Tree)>) -> Vec<Error> {
    let attach = |path: &Path, child: &Detached| {
        let target = beneath::open(parent.as_fd(), path)?;
        move_mount(child, "", &target, "", BY_DESCRIPTOR).context(|| format!("mount on {}", path.display()))
    };
    let outcome = |(path, tree): (PathBuf, Tree)| match attach(&path, &tree.mount) {
        Ok(()) => nest(tree.mount.as_fd(), tree.nested),
        Err(error) => vec![error],
    };
    nested.into_iter().flat_map(outcome).collect()
}
