//! All that the front knows, and the ways from a node to its client's file. The calls themselves are in `names`,
//! `rename`, `attributes`, `directories`, `data` and `locks`.
//!
//! A call first takes its claim, then passes the gate, and then locks its file. The other locks are held for a moment.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    hash::{BuildHasher, RandomState},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use api::fuse_client::{Inodes, Storing, Traits};
use parking_lot::Mutex;
use rustix::{
    fs::{FileType, OFlags, StatFs, Statx},
    io::{Errno, Result},
};

use crate::{
    claims::{Claim, Claims, Nodes},
    client::{Client, kind_of, stat, stat_afresh},
    directories::Stream,
    file::{File, FileState, Handle},
    gate::{Call, Gate},
    losses::Losses,
    protocol::Settings,
    tree::{Name, Node, NodeId, ROOT, Tree},
};

pub(crate) struct Front {
    pub(crate) traits: Traits,
    pub(crate) settings: Mutex<Settings>,
    pub(crate) gate: Gate,
    pub(crate) claims: Claims,
    pub(crate) tree: Mutex<Tree>,
    pub(crate) files: Mutex<BTreeMap<NodeId, Arc<File>>>,
    pub(crate) handles: Mutex<BTreeMap<u64, Arc<Handle>>>,
    pub(crate) streams: Mutex<BTreeMap<u64, Arc<Stream>>>,
    last_handle: AtomicU64,
    /// The size of all journals.
    pub(crate) remembered: AtomicU64,
    /// How many entries all streams hold.
    pub(crate) listed: AtomicU64,
    /// The old and the new path of each node that is being renamed.
    pub(crate) renames: Mutex<HashMap<NodeId, (PathBuf, PathBuf)>>,
    pub(crate) losses: Mutex<Losses>,
    /// The files whose journals have been given up, until the keeper is told.
    pub(crate) failed: Mutex<Vec<OsString>>,
    /// What a client last answered to `statfs`.
    pub(crate) usage: Mutex<Option<StatFs>>,
    /// Begins the name that an open file has on the backend once it has been removed.
    hidden_prefix: String,
}

impl Front {
    pub(crate) fn new(traits: Traits, settings: Settings) -> Self {
        Self {
            traits,
            settings: Mutex::new(settings),
            gate: Gate::new(),
            claims: Claims::default(),
            tree: Mutex::new(Tree::new()),
            files: Mutex::default(),
            handles: Mutex::default(),
            streams: Mutex::default(),
            last_handle: 0.into(),
            remembered: 0.into(),
            listed: 0.into(),
            renames: Mutex::default(),
            losses: Mutex::default(),
            failed: Mutex::default(),
            usage: Mutex::default(),
            hidden_prefix: format!(".mountwright-open-{:016x}-", RandomState::new().hash_one(0)),
        }
    }

    /// Such a client stores whole files, and a change to its backend can take several steps.
    pub(crate) fn is_bucket(&self) -> bool {
        self.traits.inodes == Inodes::Invented
    }

    /// Whether `fsync` makes the client store a file that stays open.
    pub(crate) fn can_store(&self) -> bool {
        matches!(self.traits.storing, Storing::AtClose | Storing::AtSync)
    }

    /// Such a client may have an empty directory only in its memory, too.
    pub(crate) fn uploads_later(&self) -> bool {
        matches!(self.traits.storing, Storing::Cached | Storing::Unknown)
    }

    pub(crate) fn next_handle(&self) -> u64 {
        self.last_handle.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn handle(&self, id: u64) -> Result<Arc<Handle>> {
        self.handles.lock().get(&id).cloned().ok_or(Errno::BADF)
    }

    pub(crate) fn file(&self, node: NodeId) -> Option<Arc<File>> {
        self.files.lock().get(&node).cloned()
    }

    pub(crate) fn all_files(&self) -> Vec<Arc<File>> {
        self.files.lock().values().cloned().collect()
    }

    pub(crate) fn child(&self, name: &Name) -> Option<NodeId> {
        self.tree.lock().child(name)
    }

    pub(crate) fn kind(&self, node: NodeId) -> Option<FileType> {
        self.tree.lock().get(node).map(|node| node.kind)
    }

    pub(crate) fn is_removed_directory(&self, node: NodeId) -> bool {
        self.tree.lock().get(node).is_some_and(|node| node.is_removed && node.kind.is_dir())
    }

    pub(crate) fn is_removed_by_a_pod(&self, node: NodeId) -> bool {
        self.tree.lock().get(node).is_some_and(|node| node.is_removed) || self.hidden_name_of(node).is_some()
    }

    pub(crate) fn hidden_name(&self, directory: NodeId) -> Name {
        (directory, OsStr::new(&format!("{}{}", self.hidden_prefix, self.next_handle())).into())
    }

    pub(crate) fn is_hidden(&self, name: &OsStr) -> bool {
        name.as_encoded_bytes().starts_with(self.hidden_prefix.as_bytes())
    }

    pub(crate) fn hidden_name_of(&self, node: NodeId) -> Option<Name> {
        self.tree.lock().names_of(node).iter().find(|name| self.is_hidden(&name.1)).cloned()
    }

    pub(crate) fn claim(&self, node: NodeId) -> Claim<'_> {
        self.claims.take(&self.tree, |tree| Nodes { used: tree.ancestry(node).collect(), changed: Vec::new() })
    }

    pub(crate) fn claim_name(&self, name: &Name) -> Claim<'_> {
        let used = |tree: &Tree| tree.ancestry(name.0).chain(tree.child(name)).collect();
        self.claims.take(&self.tree, |tree| Nodes { used: used(tree), changed: Vec::new() })
    }

    /// For a call that renames or removes what has these names.
    pub(crate) fn claim_to_change(&self, names: &[&Name]) -> Claim<'_> {
        self.claims.take(&self.tree, |tree| Nodes {
            used: names.iter().flat_map(|name| tree.ancestry(name.0)).collect(),
            changed: names.iter().filter_map(|name| tree.child(name)).collect(),
        })
    }

    /// The node's path. Any directory on the way that ended with an earlier client is made again.
    pub(crate) fn path(&self, client: &Client, node: NodeId) -> Result<PathBuf> {
        let tree = self.tree.lock();
        let path = tree.path(node).ok_or(Errno::STALE)?;
        // An unknown client's directories may be real ones, which another node has removed on purpose.
        let may_be_gone = |node: &&Node| {
            let is_ours_to_make = node.is_pinned || self.traits.storing == Storing::Cached;
            node.kind.is_dir() && node.seen_by != client.number && is_ours_to_make
        };
        let below_root = tree.ancestry(node).take_while(|id| *id != ROOT).zip(path.ancestors());
        let to_make = |(id, directory)| Some((id, directory, tree.get(id).filter(may_be_gone)?.ownership));
        let directories = Vec::from_iter(below_root.filter_map(to_make));
        drop(tree);
        for (id, directory, (owner, mode)) in directories.into_iter().rev() {
            match owner.does(|| client.make_directory(directory, mode)) {
                Ok(()) | Err(Errno::EXIST | Errno::ROFS | Errno::ACCESS | Errno::PERM) => {}
                Err(errno) => return Err(errno),
            }
            self.tree.lock().set_seen_by(id, client.number);
        }
        Ok(path)
    }

    pub(crate) fn path_of_name(&self, client: &Client, name: &Name) -> Result<PathBuf> {
        Ok(self.path(client, name.0)?.join(&*name.1))
    }

    /// The same as `path`, once the client has the node's file as pods last saw it.
    pub(crate) fn recovered_path(&self, client: &Client, node: NodeId) -> Result<PathBuf> {
        self.recover_node(client, node)?;
        self.path(client, node)
    }

    /// Opens the node with `O_PATH`. ESTALE has the kernel look the name up again.
    pub(crate) fn locate(&self, client: &Client, node: NodeId) -> Result<(OwnedFd, Statx)> {
        let descriptor = client.open(&self.recovered_path(client, node)?, OFlags::PATH).map_err(stale_if_missing)?;
        let found = self.stat(Some(node), &descriptor).map_err(stale_if_missing)?;
        self.confirm(node, &found)?;
        Ok((descriptor, found))
    }

    pub(crate) fn find(&self, client: &Client, node: Option<NodeId>, path: &Path) -> Result<Option<Statx>> {
        client.find_with(path, |descriptor| self.stat(node, &descriptor))
    }

    /// For some clients, the kernel caches attributes for each name of a file, and a change through one leaves the others'.
    fn stat(&self, node: Option<NodeId>, descriptor: &OwnedFd) -> Result<Statx> {
        let found = stat(descriptor)?;
        let is_linked = node.is_some_and(|node| self.tree.lock().get(node).is_some_and(|node| node.is_linked));
        if is_linked || (found.stx_nlink > 1 && !kind_of(&found).is_dir()) {
            stat_afresh(descriptor)
        } else {
            Ok(found)
        }
    }

    /// Fails if the name of the node has led to something else.
    pub(crate) fn confirm(&self, node: NodeId, found: &Statx) -> Result<()> {
        let tree = self.tree.lock();
        let is_it =
            tree.get(node).is_some_and(|node| node.kind == kind_of(found) && node.inode == self.inode_of(found));
        if is_it || node == ROOT { Ok(()) } else { Err(Errno::STALE) }
    }

    pub(crate) fn inode_of(&self, found: &Statx) -> Option<u64> {
        (!self.is_bucket()).then_some(found.stx_ino)
    }

    /// Runs `attempt` on the handle's descriptor, which each new client is asked for first.
    pub(crate) fn on_handle<T>(
        &self,
        call: Call,
        handle: &Handle,
        mut attempt: impl FnMut(&Client, &OwnedFd) -> Result<T>,
    ) -> Result<T> {
        loop {
            let if_open = |client: &Client| handle.descriptor(client).map(|open| attempt(client, &open)).transpose();
            if let Some(value) = self.gate.run(call, if_open)? {
                return Ok(value);
            }
            let _claim = self.claim(handle.file.node);
            self.gate.run(call, |client| self.reopen(client, handle))?;
        }
    }

    /// Call it after each change to the file or to its journal.
    pub(crate) fn note_change(&self, file: &File, state: &FileState) {
        let bytes = state.journal.as_ref().map_or(0, |journal| journal.bytes());
        self.remembered.fetch_add(bytes, Relaxed);
        self.remembered.fetch_sub(file.remembered.swap(bytes, Relaxed), Relaxed);
        file.changes.fetch_add(1, Relaxed);
    }

    /// A program that waits for `statfs` takes the mount for dead or hung, so this never waits for a new client.
    pub(crate) fn usage(&self) -> Result<StatFs> {
        match self.gate.run(Call::OWN, Client::usage) {
            Err(crate::gate::NO_CLIENT) => self.usage.lock().ok_or(Errno::IO),
            outcome => outcome.inspect(|usage| *self.usage.lock() = Some(*usage)),
        }
    }
}

pub(crate) fn stale_if_missing(errno: Errno) -> Errno {
    if matches!(errno, Errno::NOENT | Errno::NOTDIR) { Errno::STALE } else { errno }
}
