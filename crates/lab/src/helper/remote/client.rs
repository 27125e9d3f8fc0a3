//! The stand-in for a command on a guest node. It shares qemu's PID namespace, so a power cut
//! kills it, as it kills a command on any other node.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, bail};

use super::{CHUNK, EXIT, PORT, REQUEST, Request, STDERR, STDIN, STDOUT, receive, send};
use crate::network;
use crate::state::NodeState;

/// Returns the command's exit status.
pub(crate) fn run(node: &NodeState, command: Vec<OsString>) -> Result<u8> {
    let server = TcpStream::connect((network::address(node), PORT));
    let server = server.with_context(|| format!("cannot reach {}", node.name))?;
    server.set_nodelay(true)?;
    let request = Request { command, environment: std::env::vars_os().collect() };
    send(&server, REQUEST, &serde_json::to_vec(&request)?)?;
    let sender = server.try_clone()?;
    std::thread::spawn(move || send_stdin(&sender));
    loop {
        let (kind, payload) = receive(&server).with_context(|| format!("lost the connection to {}", node.name))?;
        match (kind, &payload[..]) {
            (STDOUT, bytes) => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())?,
            (STDERR, bytes) => io::stderr().write_all(bytes)?,
            (EXIT, [status]) => return Ok(*status),
            _ => bail!("{} sent a frame of kind {kind}", node.name),
        }
    }
}

fn send_stdin(server: &TcpStream) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK];
    loop {
        let length = io::stdin().read(&mut chunk).unwrap_or(0);
        send(server, STDIN, &chunk[..length])?;
        if length == 0 {
            return Ok(());
        }
    }
}
