//! NFS promises that every change but an unstable write is on the disk when the server answers, so a
//! client never asks to flush such a change. NFS-Ganesha flushes only writes. This library is preloaded into it, and
//! flushes the other changes, and the server's records of its clients.
//!
//! No mount option does the same. `dirsync` misses truncation and modes, XFS's `wsync` cannot be added
//! to a volume that a pod has mounted, and `sync` makes every write wait.

mod calls;

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::RawFd,
    path::{Path, PathBuf},
};

/// The keeper sets this variable to the directory where the volume is mounted.
const VOLUME: &str = "MOUNTWRIGHT_VOLUME";

/// Flushes the file or directory that is open as `descriptor`. Ganesha's are often `O_PATH`, which
/// `fsync` refuses, so it is opened again.
fn flush(descriptor: RawFd) -> io::Result<()> {
    let path = PathBuf::from(format!("/proc/self/fd/{descriptor}"));
    let kind = fs::metadata(&path)?.file_type();
    // Opening a pipe or a device has effects, and a link or a socket cannot be opened.
    if !kind.is_file() && !kind.is_dir() {
        return flush_volume();
    }
    match calls::as_root(|| File::open(&path)) {
        Ok(file) => file.sync_all(),
        // FUSE, for example, may refuse to open a file for root, or a file that has lost its name.
        Err(_) => flush_volume(),
    }
}

fn flush_volume() -> io::Result<()> {
    let root = std::env::var_os(VOLUME).ok_or(ErrorKind::NotFound)?;
    calls::syncfs(&calls::as_root(|| File::open(root))?)
}

fn flush_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().ok_or(ErrorKind::NotFound)?)?.sync_all()
}
