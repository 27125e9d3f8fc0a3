//! Commands on a guest node. A client on the cluster's network stands in for the command: it has
//! the same streams and exit status, and its end is the command's end. Each command is one TCP
//! connection, which carries frames of a kind, a length and a payload.

pub(super) mod client;
pub(super) mod server;

use std::ffi::OsString;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

/// Below Kubernetes' node ports and the kernel's ephemeral ones, and used by none of its daemons.
const PORT: u16 = 7022;

/// What a pipe holds by default.
const CHUNK: usize = 64 << 10;

/// The client's first frame: a [`Request`] as JSON.
const REQUEST: u8 = 0;
/// From the client. An empty payload is the end of the input.
const STDIN: u8 = 1;
const STDOUT: u8 = 2;
const STDERR: u8 = 3;
/// The server's last frame: the exit status as one byte.
const EXIT: u8 = 4;

#[derive(Deserialize, Serialize)]
struct Request {
    command: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
}

fn send(mut to: impl Write, kind: u8, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    to.write_all(&[&[kind][..], &length.to_le_bytes(), payload].concat())
}

fn receive(mut from: impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let mut payload = vec![0; u32::from_le_bytes(length) as usize];
    from.read_exact(&mut payload)?;
    Ok((kind, payload))
}
