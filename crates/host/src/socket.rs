//! Unix sockets at paths of any length. An address has room for 107 bytes, and kubelet's directory can take most.
//! A message on one may carry a descriptor.

use std::{
    fs::{self, File},
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

const LONGEST_MESSAGE: u64 = 64 << 10;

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

/// Says all that this side has to say on the connection.
pub fn say(mut connection: &UnixStream, message: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let sent = sendmsg(connection, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?;
    connection.write_all(&message[sent..])?;
    connection.shutdown(Shutdown::Write)
}

/// Returns what the other side has said with [`say`].
pub fn hear(connection: &UnixStream) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut message = vec![0];
    let first = recvmsg(connection, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    if first.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let descriptor = control.drain().find_map(|part| match part {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    connection.take(LONGEST_MESSAGE).read_to_end(&mut message)?;
    Ok((message, descriptor))
}
