//! A directory whose content a tenant controls. Paths below it are resolved by descriptor, following
//! no link and crossing no mount.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use crate::{Context, Result, error::if_present};

pub(crate) const CONFINED: ResolveFlags =
    ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS).union(ResolveFlags::NO_XDEV);
/// Each level of a removal holds a descriptor and a stack frame.
pub(crate) const DEEPEST: usize = 512;

/// Opens `path`, a file or a directory, with `O_PATH`, so not for reading or writing. An empty path is `root` itself.
pub fn open(root: BorrowedFd<'_>, path: &Path) -> Result<OwnedFd> {
    open_as(root, path, OFlags::PATH).context(|| format!("reach {}", Path::new("/").join(path).display()))
}

fn open_as(root: BorrowedFd<'_>, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    if path.as_os_str().is_empty() {
        return root.try_clone_to_owned();
    }
    fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), CONFINED).map_err(|errno| match errno {
        Errno::LOOP => io::Error::other("it is a symbolic link, or lies behind one, and those are never followed"),
        other => other.into(),
    })
}

/// Like [`open`], but makes missing directories, with this mode.
pub fn open_or_create(root: BorrowedFd<'_>, path: &Path, mode: u32) -> Result<OwnedFd> {
    match (open(root, path), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
            let parent = open_or_create(root, parent, mode)?;
            match fs::mkdirat(&parent, name, Mode::from_raw_mode(mode)) {
                Ok(()) => {
                    // Our umask took bits off. A bucket has no modes, and may refuse this.
                    let made = open_as(parent.as_fd(), Path::new(name), OFlags::DIRECTORY);
                    let _ = made.map(|made| fs::fchmod(made, Mode::from_raw_mode(mode)));
                }
                Err(Errno::EXIST) => {}
                Err(error) => return Err(error).context(|| format!("make /{}", path.display())),
            }
            open(root, path)
        }
        (outcome, _) => outcome,
    }
}

/// The same, but a missing last part becomes an empty file.
pub fn open_or_create_file(root: BorrowedFd<'_>, path: &Path, mode: u32) -> Result<OwnedFd> {
    match (open(root, path), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
            fs::openat(open_or_create(root, parent, mode)?, name, flags, Mode::from_raw_mode(mode))
                .context(|| format!("make /{}", path.display()))
        }
        (outcome, _) => outcome,
    }
}

/// Removes the directory `name` in `root` with all that is in it. A link is removed, not followed,
/// and a mount stops the removal.
pub fn remove_tree(root: BorrowedFd<'_>, name: &str) -> Result<()> {
    CString::new(name)
        .map_err(io::Error::other)
        .and_then(|name| remove(root, &name, 0))
        .context(|| format!("remove /{name}"))
}

fn remove(parent: BorrowedFd<'_>, name: &CStr, depth: usize) -> io::Result<()> {
    if depth > DEEPEST {
        return Err(io::Error::other(format!("it is more than {DEEPEST} directories deep")));
    }
    let directory = match fs::openat2(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), CONFINED) {
        Err(Errno::NOENT) => return Ok(()),
        Err(Errno::NOTDIR | Errno::LOOP) => return if_present(fs::unlinkat(parent, name, AtFlags::empty())).map(drop),
        outcome => outcome?,
    };
    // List everything first: a filesystem may skip entries if others are removed during the listing.
    let entries: Vec<fs::DirEntry> = fs::Dir::read_from(&directory)?.collect::<rustix::io::Result<_>>()?;
    for name in entries.iter().map(fs::DirEntry::file_name) {
        if name != c"." && name != c".." {
            remove(directory.as_fd(), name, depth + 1)?;
        }
    }
    if_present(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)).map(drop)
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn links_are_neither_followed_nor_emptied() {
        let dir = tempfile::tempdir().unwrap();
        let root = File::open(dir.path()).unwrap();
        open_or_create(root.as_fd(), Path::new("claim/a/b"), 0o755).unwrap();
        open_or_create(root.as_fd(), Path::new("other/kept"), 0o755).unwrap();
        symlink("../other", dir.path().join("claim/link")).unwrap();
        for path in ["claim/link", "claim/link/kept", "claim/link/new", "../", "/etc"] {
            assert!(open_or_create(root.as_fd(), Path::new(path), 0o755).is_err(), "{path}");
        }
        remove_tree(root.as_fd(), "claim").unwrap();
        remove_tree(root.as_fd(), "claim").unwrap();
        assert!(!dir.path().join("claim").exists() && dir.path().join("other/kept").exists());
    }
}
