//! A regular file that is open, or that has writes which its backend may lack, and the handles that pods have on it.

use std::{
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::{Condvar, Mutex};
use rustix::{
    fs::OFlags,
    io::{Errno, Result},
};

use crate::{client::Client, identity::Identity, journal::Journal, locks::Locks, tree::NodeId};

pub(crate) struct File {
    pub(crate) node: NodeId,
    /// To name it in a report, if it has no name any more.
    pub(crate) first_path: PathBuf,
    /// The client that has the file as pods last saw it.
    pub(crate) client: AtomicU32,
    /// Rises at the end of each change. What was read from the client while it rose may be out of date.
    pub(crate) changes: AtomicU64,
    /// The journal's size, for those who must not wait for `state`.
    pub(crate) remembered: AtomicU64,
    pub(crate) is_being_stored: AtomicBool,
    /// Held while the client changes or stores the file, and never while waiting for a new client.
    pub(crate) state: Mutex<FileState>,
    /// A handle or a lock has gone.
    pub(crate) released: Condvar,
}

pub(crate) struct FileState {
    pub(crate) handles: Vec<Arc<Handle>>,
    pub(crate) identity: Identity,
    /// When the backend's file was last found to be this one.
    pub(crate) recognised: Instant,
    pub(crate) journal: Option<Journal>,
    /// The last client that has been given any of the journal.
    pub(crate) written_again_on: u32,
    /// Since when clients have refused to take it.
    pub(crate) refused_since: Option<Instant>,
    /// When a handle was last closed.
    pub(crate) closed: Instant,
    pub(crate) locks: Locks,
    /// Every call on it gives ESTALE from now on.
    pub(crate) has_failed: bool,
}

pub(crate) struct Handle {
    pub(crate) id: u64,
    pub(crate) file: Arc<File>,
    /// With which it is opened again.
    pub(crate) flags: OFlags,
    /// With the number of the client that it is open on.
    descriptor: Mutex<Option<(u32, Arc<OwnedFd>)>>,
    /// Since the client last had a `close` on it.
    pub(crate) has_written: AtomicBool,
    /// It is open on a version that another node has replaced, so it ends with its client.
    pub(crate) is_outdated: AtomicBool,
}

impl File {
    pub(crate) fn new(node: NodeId, first_path: PathBuf, client: &Client, identity: Identity) -> Self {
        let state = FileState {
            handles: Vec::new(),
            identity,
            recognised: Instant::now(),
            journal: None,
            written_again_on: 0,
            refused_since: None,
            closed: Instant::now(),
            locks: Locks::default(),
            has_failed: false,
        };
        Self {
            node,
            first_path,
            client: client.number.into(),
            changes: 0.into(),
            remembered: 0.into(),
            is_being_stored: false.into(),
            state: Mutex::new(state),
            released: Condvar::new(),
        }
    }

    pub(crate) fn is_on(&self, client: &Client) -> bool {
        self.client.load(Relaxed) == client.number
    }

    /// Lets the identity learn from what was read, unless the file has changed since it had so many `changes`.
    pub(crate) fn learn(&self, changes: u64, learn: impl FnOnce(&mut Identity)) {
        if let Some(mut state) = self.state.try_lock()
            && state.journal.is_none()
            && self.changes.load(Relaxed) == changes
        {
            learn(&mut state.identity);
        }
    }
}

impl FileState {
    pub(crate) fn check(&self) -> Result<()> {
        if self.has_failed { Err(Errno::STALE) } else { Ok(()) }
    }

    pub(crate) fn writers(&self) -> impl Iterator<Item = &Arc<Handle>> {
        self.handles.iter().filter(|handle| handle.can_write())
    }

    pub(crate) fn writers_descriptor(&self, client: &Client) -> Option<Arc<OwnedFd>> {
        self.writers().find_map(|handle| handle.descriptor(client))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.handles.is_empty() && self.journal.is_none()
    }
}

impl Handle {
    pub(crate) fn new(id: u64, file: Arc<File>, flags: OFlags) -> Self {
        let flags = flags - OFlags::CREATE - OFlags::EXCL - OFlags::TRUNC;
        Self { id, file, flags, descriptor: Mutex::new(None), has_written: false.into(), is_outdated: false.into() }
    }

    pub(crate) fn can_write(&self) -> bool {
        self.flags.intersects(OFlags::WRONLY | OFlags::RDWR)
    }

    pub(crate) fn descriptor(&self, client: &Client) -> Option<Arc<OwnedFd>> {
        let descriptor = self.descriptor.lock();
        descriptor.as_ref().filter(|(number, _)| *number == client.number).map(|(_, descriptor)| descriptor.clone())
    }

    pub(crate) fn has_descriptor(&self) -> bool {
        self.descriptor.lock().is_some()
    }

    pub(crate) fn set_descriptor(&self, client: &Client, descriptor: OwnedFd) {
        *self.descriptor.lock() = Some((client.number, Arc::new(descriptor)));
    }

    /// A descriptor keeps a dead client's mount in the kernel's memory.
    pub(crate) fn drop_descriptor_before(&self, client: u32) {
        self.descriptor.lock().take_if(|(number, _)| *number < client);
    }

    /// Returns whether the client has heard of it.
    pub(crate) fn close_descriptor(&self) -> bool {
        let descriptor = self.descriptor.lock().take().and_then(|(_, descriptor)| Arc::into_inner(descriptor));
        descriptor.is_some_and(|descriptor| nix::unistd::close(descriptor).is_ok())
    }
}
