//! One NFS request to our own server. It is of NFSv4.0 (RFC 7530), which needs no session, and so
//! leaves no client that the next start would wait for.
//! The request is a few fixed words, sent from a source address of our choice, which is not worth an NFS client library.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddrV4, TcpStream},
    time::Duration,
};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Marks a record's last fragment (RFC 5531).
const LAST: u32 = 1 << 31;
/// An id, a call, RPC 2, NFS, version 4, COMPOUND; AUTH_SYS as root; no verifier; no tag, minor version 0.
const HEAD: [u32; 17] = [1, 0, 2, 100_003, 4, 1, 1, 20, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// That id, a reply, accepted, no verifier, executed. The NFS status follows.
const ACCEPTED: [u32; 6] = [1, 1, 0, 0, 0, 0];
const PUTROOTFH: u32 = 24;
const LOOKUP: u32 = 15;
const GETATTR: u32 = 9;
const FILEID: u32 = 1 << 20;

/// The inode number of what the server has at `path`, asked from the address `source`.
pub(super) fn inode_at(port: u16, path: &str, source: Ipv4Addr) -> io::Result<u64> {
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrV4::new(source, 0))?;
    for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, direction, Some(TIMEOUT))?;
    }
    net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
    let mut stream = TcpStream::from(socket);
    stream.write_all(&request(path))?;
    let mut mark = [0; 4];
    stream.read_exact(&mut mark)?;
    let mut reply = Vec::new();
    stream.take((u32::from_be_bytes(mark) & !LAST).into()).read_to_end(&mut reply)?;
    // The NFS status comes first, and the one attribute that was asked for comes last.
    match reply.strip_prefix(&words(&ACCEPTED)[..]).and_then(|rest| rest.first_chunk().zip(rest.last_chunk())) {
        Some(([0, 0, 0, 0], inode)) => Ok(u64::from_be_bytes(*inode)),
        Some((status, _)) => Err(io::Error::other(format!("NFS error {}", u32::from_be_bytes(*status)))),
        None => Err(io::Error::other("the request was not accepted")),
    }
}

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

fn request(path: &str) -> Vec<u8> {
    let names: Vec<&str> = path.split('/').filter(|name| !name.is_empty()).collect();
    let mut body = [words(&HEAD), words(&[names.len() as u32 + 2, PUTROOTFH])].concat();
    for name in names {
        body.extend(words(&[LOOKUP, name.len() as u32]).into_iter().chain(name.bytes()));
        body.resize(body.len().next_multiple_of(4), 0);
    }
    body.extend(words(&[GETATTR, 1, FILEID]));
    [words(&[LAST | body.len() as u32]), body].concat()
}
