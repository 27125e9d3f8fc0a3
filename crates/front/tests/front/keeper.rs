//! The keeper's side of the protocol, for one client: it introduces the client to the front, answers the front's
//! questions, and ends the connection when the client ends.

use std::{
    ffi::OsString,
    io::BufReader,
    net::Shutdown,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use api::fuse_client::Traits;
use mountwright_front::protocol::{self, Notice, Request, Settings, Status};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::{
    client::Plan,
    journal::Journal,
    processes::{Line, Process, has_stopped},
    wait_until,
};

/// A model client that has mounted.
pub struct Client {
    pub mount: PathBuf,
    pub process: Process,
    id: u32,
    line: Mutex<Line>,
    journal: Journal,
    /// The connection that it was attached with.
    front: Mutex<Option<UnixStream>>,
    notices: Mutex<Vec<Notice>>,
}

impl Client {
    pub fn start(starter: &Path, plan: &Plan) -> Arc<Self> {
        let mut line = Line::new(UnixStream::connect(starter).unwrap());
        line.send(plan).unwrap();
        let id = line.receive().expect("the client mounts");
        Arc::new(Self {
            mount: plan.mount.clone(),
            process: Process::with_id(id),
            id,
            line: Mutex::new(line),
            journal: Journal::open(&plan.dir),
            front: Mutex::default(),
            notices: Mutex::default(),
        })
    }

    /// Does not wait for the front's answer, because the client may crash first.
    pub fn attach(self: &Arc<Self>, socket: &Path, traits: Traits, settings: Settings) {
        let mut first = Line::new(UnixStream::connect(socket).expect("the front listens"));
        first.send(&Request::List { mount: self.mount.clone(), traits }).unwrap();
        let Some(Notice::Listed(listing)) = first.receive() else { panic!("the front did not answer List") };
        drop(first);
        self.journal.note(format_args!("    {listing:?}"));

        let front = UnixStream::connect(socket).unwrap();
        let notices = protocol::messages(BufReader::new(front.try_clone().unwrap()));
        *self.front.lock() = Some(front);
        // A model client leaves no cache behind, so no file can be taken over.
        self.send(&Request::Attach { mount: self.mount.clone(), traits, settings, kept: listing.forgotten });
        let client = self.clone();
        thread::spawn(move || notices.for_each(|notice| client.take(notice)));
        let client = self.clone();
        thread::spawn(move || client.await_end());
    }

    fn take(&self, notice: Notice) {
        self.journal.note_detail(format_args!("front: {notice:?}"));
        if let Notice::Ask(paths) = &notice
            && let Some(stored) = self.which_are_stored(paths)
        {
            self.journal.note_detail(format_args!("keeper: Stored({stored:?})"));
            self.send(&Request::Stored(stored));
        }
        self.notices.lock().push(notice);
    }

    fn which_are_stored(&self, paths: &[OsString]) -> Option<Vec<bool>> {
        let mut line = self.line.lock();
        line.send(&Vec::from_iter(paths.iter().map(Path::new))).ok()?;
        line.receive()
    }

    /// Does nothing if the client has ended.
    pub fn send(&self, request: &Request) {
        if let Some(front) = &*self.front.lock() {
            let _ = protocol::send(front, request);
        }
    }

    pub fn await_end(&self) {
        self.process.await_end();
        if let Some(front) = self.front.lock().take() {
            let _ = front.shutdown(Shutdown::Both);
        }
    }

    pub fn kill(&self) {
        self.journal.note_crash("by a signal");
        self.process.signal(Signal::KILL);
        self.await_end();
    }

    /// Returns when each of its threads has stopped.
    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
        wait_until("the client to stop", || has_stopped(self.id));
    }

    #[track_caller]
    pub fn await_notice(&self, what: &str, is_it: impl Fn(&Notice) -> bool) {
        wait_until(what, || self.notices.lock().iter().any(&is_it));
    }

    /// The latest that the front has sent while this client was attached.
    pub fn status(&self) -> Option<Status> {
        self.notices.lock().iter().rev().find_map(|notice| match notice {
            Notice::Status(status) => Some(status.clone()),
            _ => None,
        })
    }
}
