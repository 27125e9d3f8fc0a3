//! A relay in front of a plain HTTP server beside the control plane. It can hold one answer back, so that a test can
//! kill a client between two of its steps. It also serves as a proxy that leads only to that server.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::Cluster;
use crate::network::API_ADDRESS;

const METHODS: [&str; 5] = ["GET", "HEAD", "PUT", "POST", "DELETE"];

#[derive(Default)]
struct State {
    /// The methods that count, and how many more of their answers pass.
    trap: Option<(&'static [&'static str], usize)>,
    /// The request whose answer is held. Nothing else passes meanwhile.
    held: Option<String>,
    is_cut: bool,
    /// Each release ends the connections that are open.
    releases: u32,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

pub struct Relay {
    pub url: String,
    shared: Arc<Shared>,
    listener: TcpListener,
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.release();
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

impl Relay {
    /// `port` is the server's.
    pub fn start(cluster: &Cluster, port: u16) -> Result<Self> {
        let (network, shared) = (cluster.network()?, Arc::new(Shared::default()));
        let (ours, (tell, told)) = (shared.clone(), mpsc::channel());
        // The threads that this one starts are in its network.
        thread::spawn(move || -> io::Result<()> {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
            let listener = TcpListener::bind(format!("{API_ADDRESS}:0"))?;
            let _ = tell.send(listener.try_clone()?);
            loop {
                let (client, shared) = (listener.accept()?.0, ours.clone());
                thread::spawn(move || shared.serve(&client, &TcpStream::connect(format!("{API_ADDRESS}:{port}"))?));
            }
        });
        let listener = told.recv()?;
        Ok(Self { url: format!("http://{}", listener.local_addr()?), shared, listener })
    }

    /// Lets so many answers to these methods pass, and holds the next.
    pub fn hold_after(&self, answers: usize, methods: &'static [&'static str]) {
        self.shared.state().trap = Some((methods, answers));
    }

    /// The method and the path of the request that the server has carried out, and whose answer is held.
    pub fn held(&self) -> Option<String> {
        self.shared.state().held.clone()
    }

    /// Ends each connection at its next bytes, until the release.
    pub fn cut(&self) {
        self.shared.state().is_cut = true;
    }

    /// Drops what is held, and lets all that follows pass.
    pub fn release(&self) {
        let mut state = self.shared.state();
        *state = State { releases: state.releases + u32::from(state.held.is_some()), ..State::default() };
        self.shared.released.notify_all();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread panics")
    }

    fn serve(&self, client: &TcpStream, server: &TcpStream) -> io::Result<()> {
        let (releases, asked) = (self.state().releases, Mutex::new(None));
        let asked = || asked.lock().expect("no thread panics");
        let ask = |bytes: &[u8]| {
            // Go's client sends a request only after the last answer, so it begins a read.
            let start = String::from_utf8_lossy(&bytes[..bytes.len().min(300)]).into_owned();
            let line = start.split_once(" HTTP/1.1").map(|(line, _)| line.to_owned());
            if let Some(line) = line.filter(|line| METHODS.iter().any(|method| line.starts_with(method))) {
                *asked() = Some(line);
            }
            self.may_pass(releases, None)
        };
        thread::scope(|scope| {
            scope.spawn(|| carry(client, server, ask));
            carry(server, client, |_| {
                let request = asked().take();
                self.may_pass(releases, request)
            });
        });
        Ok(())
    }

    /// `answered` is the request whose answer these bytes begin.
    fn may_pass(&self, releases: u32, answered: Option<String>) -> bool {
        let mut state = self.state();
        if let (Some((methods, left)), Some(request)) = (state.trap, answered)
            && methods.iter().any(|method| request.starts_with(method))
        {
            state.trap = left.checked_sub(1).map(|left| (methods, left));
            state.held = state.trap.is_none().then_some(request);
        }
        let state = self.released.wait_while(state, |state| state.held.is_some()).expect("no thread panics");
        !state.is_cut && state.releases == releases
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, may_pass: impl Fn(&[u8]) -> bool) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if !may_pass(&buffer[..count]) || to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    for stream in [from, to] {
        let _ = stream.shutdown(Shutdown::Both);
    }
}
