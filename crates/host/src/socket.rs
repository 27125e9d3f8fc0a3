//! Unix sockets at paths of any length. An address has room for 107 bytes, and kubelet's directory can take most.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

fn by_short_path<T>(path: &Path, use_it: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let directory = File::open(parent)?;
    use_it(Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
}

pub fn connect(path: &Path) -> io::Result<UnixStream> {
    by_short_path(path, UnixStream::connect)
}

/// Takes the place of any earlier socket. The listener does not block.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = by_short_path(path, UnixListener::bind)?;
    listener.set_nonblocking(true).map(|()| listener)
}
