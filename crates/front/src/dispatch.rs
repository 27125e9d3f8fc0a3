//! Which thread runs a call, and how its outcome reaches the kernel.
//!
//! A call runs on the thread that read it, which is fastest. But one thread always stays free to read interrupts, so
//! when the others are busy or wait for a client, each further call gets a thread of its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use fuser::{ReplyEmpty, ReplyEntry, Request};
use rustix::{
    fs,
    io::{Errno, Result},
};

use crate::{
    client::{Entry, User},
    file::Handle,
    front::Front,
    gate::{Call, Reply},
    lock_table::Lock,
    names::Found,
};

/// Each keeps a buffer of the largest request that it has read.
pub(crate) const THREADS: usize = 4;
/// The deepest call merges directories, with a small frame for each level.
const STACK_BYTES: usize = 256 << 10;

pub(crate) struct Requests {
    pub(crate) front: &'static Front,
    /// How many of the session's threads are in a call.
    busy: AtomicUsize,
}

/// What a call has made, if its caller has had an error by then.
pub(crate) trait Outcome: Sized {
    fn undo(self, _: &Front) {}
}

impl Outcome for () {}
impl Outcome for usize {}
impl Outcome for u64 {}
impl Outcome for Vec<u8> {}
impl Outcome for fs::Statx {}
impl Outcome for fs::StatFs {}
impl Outcome for Option<Lock> {}
impl Outcome for Arc<Vec<Entry>> {}

impl Outcome for Found {
    fn undo(self, front: &Front) {
        front.tree.lock().release(self.node, 1);
    }
}

impl Outcome for Arc<Handle> {
    fn undo(self, front: &Front) {
        front.release(self.id);
    }
}

impl Outcome for (Found, Arc<Handle>) {
    fn undo(self, front: &Front) {
        self.1.undo(front);
        self.0.undo(front);
    }
}

pub(crate) struct OpenDirectory(pub(crate) u64);

impl Outcome for OpenDirectory {
    fn undo(self, front: &Front) {
        front.close_directory(self.0);
    }
}

pub(crate) fn complete<R: Reply, T: Outcome>(
    front: &'static Front,
    id: u64,
    outcome: Result<T>,
    answer: impl FnOnce(&Front, R, T),
) {
    match (front.gate.finish::<R>(id), outcome) {
        (Some(reply), Ok(value)) => answer(front, *reply, value),
        (Some(reply), Err(errno)) => reply.fail(errno),
        (None, Ok(value)) => value.undo(front),
        (None, Err(_)) => {}
    }
}

impl Requests {
    pub(crate) fn new(front: &'static Front) -> Self {
        Self { front, busy: 0.into() }
    }

    pub(crate) fn begin(&self, request: &Request, reply: impl Reply) -> (u64, Call) {
        let id = request.request_id().0;
        self.front.gate.begin(id, reply);
        let user = User { uid: request.uid().unwrap_or(0), gid: request.gid().unwrap_or(0) };
        (id, Call { id: Some(id), user })
    }

    /// Runs `work` unless this is the last free thread, and otherwise gives it back.
    pub(crate) fn try_here<W: FnOnce()>(&self, work: W) -> Option<W> {
        let is_last = self.busy.fetch_add(1, Relaxed) + 1 >= THREADS;
        let unrun = if is_last {
            Some(work)
        } else {
            work();
            None
        };
        self.busy.fetch_sub(1, Relaxed);
        unrun
    }

    pub(crate) fn spawn<R: Reply>(&self, id: u64, work: impl FnOnce() + Send + 'static) {
        if thread::Builder::new().stack_size(STACK_BYTES).spawn(work).is_err() {
            complete(self.front, id, Err::<(), _>(Errno::NOMEM), |_, _: R, ()| {});
        }
    }

    pub(crate) fn serve<R: Reply, T: Outcome>(
        &self,
        request: &Request,
        reply: R,
        work: impl FnOnce(&'static Front, Call) -> Result<T> + Send + 'static,
        answer: impl FnOnce(&Front, R, T) + Send + 'static,
    ) {
        let (id, call) = self.begin(request, reply);
        let front = self.front;
        if let Some(work) = self.try_here(move || complete(front, id, work(front, call), answer)) {
            self.spawn::<R>(id, work);
        }
    }

    pub(crate) fn serve_empty(
        &self,
        request: &Request,
        reply: ReplyEmpty,
        work: impl FnOnce(&'static Front, Call) -> Result<()> + Send + 'static,
    ) {
        self.serve(request, reply, work, |_, reply, ()| reply.ok());
    }

    pub(crate) fn serve_entry(
        &self,
        request: &Request,
        reply: ReplyEntry,
        work: impl FnOnce(&'static Front, Call) -> Result<Found> + Send + 'static,
    ) {
        self.serve(request, reply, work, Front::reply_entry);
    }
}
