//! The daemon that runs commands on a guest node, as root in the guest's first namespaces.
//! It serves only the control plane's address, so pods cannot use it.

use std::io::{self, PipeReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ChildStdin;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionread, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use super::{EXIT, PORT, REQUEST, Request, STDERR, STDIN, STDOUT, receive, send};
use crate::Cmd;
use crate::network::API_ADDRESS;
use crate::process::exits_within;

/// The shell's status for a command that cannot start.
const NOT_STARTED: u8 = 127;

pub(crate) fn run() -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", PORT))?;
    loop {
        let (client, peer) = listener.accept()?;
        if peer.ip().to_string() == API_ADDRESS {
            thread::spawn(move || serve(&client));
        }
    }
}

fn serve(client: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    let status = execute(client).or_else(|error| {
        send(client, STDERR, format!("error: {error:#}\n").as_bytes())?;
        io::Result::Ok(NOT_STARTED)
    })?;
    send(client, EXIT, &[status])?;
    // Closing with input unread would reset the connection, and could lose what we sent.
    io::copy(&mut { client }, &mut io::sink()).map(drop)
}

fn execute(client: &TcpStream) -> Result<u8> {
    let (kind, request) = receive(client)?;
    anyhow::ensure!(kind == REQUEST, "the first frame is of kind {kind}");
    let request: Request = serde_json::from_slice(&request)?;
    let (program, args) = request.command.split_first().context("no program to run")?;
    let mut command = Cmd::new(program).args(args);
    // A host without udev tells its LVM so, or LVM would leave the device nodes to nobody.
    if !Path::new("/run/udev/control").exists() {
        command = command.env("DM_DISABLE_UDEV", "1");
    }
    let command = request.environment.iter().fold(command, |command, (name, value)| command.env(name, value));
    let (mut child, [stdout, stderr]) = command.spawn_piped()?;

    let pid = Pid::from_child(&child);
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    let receiver = client.try_clone()?;
    let stdin = child.stdin.take();
    let watched = pidfd.try_clone()?;
    thread::spawn(move || {
        pass_input(&receiver, stdin);
        if !exits_within(&watched, Duration::ZERO).unwrap_or(true) {
            let _ = kill_process_group(pid, Signal::KILL);
        }
    });
    let passed = pass_output(client, &pidfd, vec![(STDOUT, stdout), (STDERR, stderr)]);
    let status = child.wait()?;
    passed?;
    Ok(u8::try_from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))?)
}

/// Returns when the client has gone, even if the command never reads.
fn pass_input(client: &TcpStream, stdin: Option<ChildStdin>) {
    let (queue, queued) = mpsc::channel::<Vec<u8>>();
    thread::spawn(move || {
        let mut chunks = queued.into_iter().take_while(|chunk| !chunk.is_empty());
        stdin.map(|mut stdin| chunks.try_for_each(|chunk| stdin.write_all(&chunk)))
    });
    while let Ok((STDIN, chunk)) = receive(client) {
        let _ = queue.send(chunk);
    }
}

/// Returns when the command has ended, even if a child of it still holds the pipes.
fn pass_output(client: &TcpStream, pidfd: &OwnedFd, mut pipes: Vec<(u8, PipeReader)>) -> Result<()> {
    loop {
        let mut watched: Vec<_> = pipes.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)).collect();
        watched.push(PollFd::new(pidfd, PollFlags::IN));
        retry_on_intr(|| poll(&mut watched, None))?;
        let mut closed: Vec<_> = watched.iter().map(|fd| fd.revents().contains(PollFlags::HUP)).collect();
        let ended = exits_within(pidfd, Duration::ZERO)?;
        for (kind, pipe) in &mut pipes {
            let mut waiting = vec![0; usize::try_from(ioctl_fionread(&*pipe)?)?];
            if !waiting.is_empty() {
                pipe.read_exact(&mut waiting)?;
                send(client, *kind, &waiting)?;
            }
        }
        pipes.retain(|_| !closed.remove(0));
        if ended {
            // This spares a background child its SIGPIPE.
            for (_, mut pipe) in pipes {
                thread::spawn(move || io::copy(&mut pipe, &mut io::sink()));
            }
            return Ok(());
        }
    }
}
