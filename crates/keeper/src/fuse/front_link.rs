//! The connection from one start of a client to the front. The front passes calls to the client for as long as it
//! lasts. The front may come and go, so the whole state is sent on each new connection.

use std::{
    ffi::OsString,
    io::{self, BufReader},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::{Arc, mpsc::Sender},
    thread,
    time::Duration,
};

use api::{
    fuse_client::Traits,
    helper::{FRONT_SOCKET, MOUNTS_DIR},
};
use front::protocol::{self, Listing, Notice, Request, Settings};
use parking_lot::Mutex;

use super::{held, leftovers::await_closing};
use crate::{Event, protocol::Uploads, rclone};

const RECONNECT: Duration = Duration::from_millis(50);
/// A front that has stopped must not stop us.
const DEADLINE: Duration = Duration::from_secs(10);

/// What the keeper wants the front to know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Wanted {
    pub(super) settings: Settings,
    pub(super) is_hung: bool,
    pub(super) holds_calls: bool,
    /// A client that has been relieved keeps the front that it has, and takes no other.
    pub(super) is_writer: bool,
    /// An unknown client has moved no data for a while.
    pub(super) is_quiet: bool,
}

/// The client that is offered.
pub(super) struct Offer {
    pub(super) generation: u64,
    pub(super) point: PathBuf,
    pub(super) traits: Traits,
    /// The files that could not be taken over from earlier clients.
    pub(super) kept: Vec<OsString>,
    /// For rclone: its cache, which lies among its others.
    pub(super) cache: Option<PathBuf>,
    pub(super) events: Sender<Event>,
}

pub(super) struct FrontLink(Arc<Mutex<State>>);

struct State {
    wanted: Wanted,
    front: Option<UnixStream>,
    is_over: bool,
}

fn connect() -> io::Result<UnixStream> {
    let stream = UnixStream::connect(Path::new(MOUNTS_DIR).join(FRONT_SOCKET))?;
    stream.set_write_timeout(Some(DEADLINE))?;
    Ok(stream)
}

/// The files whose writes the front has. Without a front, there are none.
pub(super) fn list(mount: &Path, traits: Traits) -> Listing {
    let ask = || {
        let stream = connect().ok()?;
        stream.set_read_timeout(Some(DEADLINE)).ok()?;
        protocol::send(&stream, &Request::List { mount: mount.into(), traits }).ok()?;
        match protocol::messages(BufReader::new(stream)).next()? {
            Notice::Listed(listing) => Some(listing),
            _ => None,
        }
    };
    ask().unwrap_or_default()
}

/// For the front's own keeper.
pub(super) fn set_pause_timeout(seconds: u64) {
    // A front that does not listen yet gets the timeout with its first client.
    let _ = connect().and_then(|stream| protocol::send(stream, &Request::PauseTimeout(seconds)));
}

impl FrontLink {
    /// Sends [`Event::Front`] at each change, and [`Event::Flushed`].
    pub(super) fn start(mut offer: Offer, wanted: Wanted) -> Self {
        let state = Arc::new(Mutex::new(State { wanted, front: None, is_over: false }));
        let link = Self(state.clone());
        thread::spawn(move || {
            while !state.lock().is_over {
                if let Ok(stream) = connect() {
                    offer.converse(&stream, &state);
                }
                state.lock().front = None;
                if !state.lock().is_over {
                    let _ = offer.events.send(Event::Front { generation: offer.generation, status: None });
                }
                thread::sleep(RECONNECT);
            }
        });
        link
    }

    pub(super) fn update(&self, wanted: Wanted) {
        let mut state = self.0.lock();
        let before = std::mem::replace(&mut state.wanted, wanted);
        if wanted.settings != before.settings {
            state.send(&Request::Configure(wanted.settings));
        }
        if wanted.is_hung != before.is_hung {
            state.send(&Request::Hung(wanted.is_hung));
        }
        if wanted.holds_calls && !before.holds_calls {
            state.send(&Request::Hold);
        }
        // The front takes the client anew, and so opens its files again.
        if before.holds_calls && !wanted.holds_calls {
            state.hang_up();
        }
    }
}

impl Drop for FrontLink {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.is_over = true;
        state.hang_up();
    }
}

impl State {
    fn wants_a_front(&self) -> bool {
        !self.is_over && self.wanted.is_writer && !self.wanted.holds_calls
    }

    fn send(&mut self, request: &Request) {
        if self.front.as_ref().is_some_and(|front| protocol::send(front, request).is_err()) {
            self.hang_up();
        }
    }

    fn hang_up(&mut self) {
        if let Some(front) = self.front.take() {
            let _ = front.shutdown(Shutdown::Both);
        }
    }
}

impl Offer {
    /// Returns when the connection has ended.
    fn converse(&mut self, stream: &UnixStream, state: &Mutex<State>) {
        let mut locked = state.lock();
        if !locked.wants_a_front() {
            return;
        }
        let Wanted { settings, is_hung, .. } = locked.wanted;
        locked.front = stream.try_clone().ok();
        locked.send(&Request::Attach {
            mount: self.point.clone(),
            traits: self.traits,
            settings,
            kept: self.kept.clone(),
        });
        locked.send(&Request::Hung(is_hung));
        drop(locked);

        let generation = self.generation;
        for notice in protocol::messages(BufReader::new(stream)) {
            match notice {
                Notice::Status(status) => {
                    self.kept.clear();
                    let _ = self.events.send(Event::Front { generation, status: Some(status) });
                }
                Notice::Recovered { front, failed } => {
                    let directory = self.cache.as_ref().and_then(|cache| cache.parent());
                    if let Some(Err(error)) = directory.map(|directory| held::settle(directory, Some(&front), &failed))
                    {
                        tracing::warn!(%error, "cannot remove the old copies of the files that the front has written again");
                    }
                }
                Notice::Ask(paths) => {
                    let is_quiet = state.lock().wanted.is_quiet;
                    let stored = match &self.cache {
                        Some(cache) => rclone::are_uploaded(cache, &paths).unwrap_or_default(),
                        None => vec![is_quiet; paths.len()],
                    };
                    state.lock().send(&Request::Stored(stored));
                }
                Notice::Flushed => drop(self.events.send(Event::Flushed { generation, uploads: self.unsent() })),
                Notice::Listed(_) => {}
            }
        }
    }

    /// What rclone has yet to upload, once it has dealt with the files that the front has just closed.
    fn unsent(&self) -> Option<Uploads> {
        let cache = self.cache.as_ref()?;
        await_closing(&self.point).ok()?;
        let files = rclone::unsent(cache).ok()?;
        Some(Uploads {
            files: files.len() as u32,
            bytes: files.iter().map(|file| file.version.size).sum(),
            stalled: false,
        })
    }
}
