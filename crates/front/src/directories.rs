//! Directory streams. A stream holds the whole listing from its first read on, because a position in one client's
//! listing means nothing to the next.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::{
    fs::{self, FileType, OFlags},
    io::{Errno, Result},
};

use crate::{
    client::{Client, Entry, kind_of},
    front::{Front, stale_if_missing},
    gate::Call,
    tree::NodeId,
};

/// All streams together hold so many entries, in about 300 MiB. Past that, only small directories can be read, so that
/// one tenant's streams stop few of another's.
const MOST_LISTED: u64 = 4_000_000;
const SMALL_LISTING: usize = 1000;

/// `None` before the first read. Each entry's `inode` is the one that pods see.
pub(crate) type Stream = Mutex<Option<Arc<Vec<Entry>>>>;

impl Front {
    /// Opens it on the client only to ask for permission.
    pub(crate) fn open_directory(&self, call: Call, node: NodeId) -> Result<u64> {
        self.on_directory(call, node, |_| Ok(()))?;
        let id = self.next_handle();
        self.streams.lock().insert(id, Arc::default());
        Ok(id)
    }

    pub(crate) fn sync_directory(&self, call: Call, node: NodeId) -> Result<()> {
        self.on_directory(call, node, fs::fsync)
    }

    fn on_directory(&self, call: Call, node: NodeId, work: fn(std::os::fd::OwnedFd) -> Result<()>) -> Result<()> {
        let _claim = self.claim(node);
        if self.is_removed_directory(node) {
            return Ok(());
        }
        self.gate.run(call, |client| {
            let path = self.path(client, node)?;
            work(client.open(&path, OFlags::RDONLY | OFlags::DIRECTORY).map_err(stale_if_missing)?)
        })
    }

    /// A stream that is read from its start again gets a new listing.
    pub(crate) fn entries(&self, call: Call, node: NodeId, id: u64, offset: u64) -> Result<Arc<Vec<Entry>>> {
        let stream = self.streams.lock().get(&id).cloned().ok_or(Errno::BADF)?;
        if let Some(entries) = stream.lock().clone().filter(|_| offset > 0) {
            return Ok(entries);
        }
        let _claim = self.claim(node);
        let entries = Arc::new(self.gate.run(call, |client| self.list(client, node))?);
        let is_too_much = self.listed.load(Relaxed) > MOST_LISTED && entries.len() > SMALL_LISTING;
        if is_too_much {
            return Err(Errno::NOMEM);
        }
        self.set_listing(&stream, Some(entries.clone()));
        Ok(entries)
    }

    pub(crate) fn close_directory(&self, id: u64) {
        if let Some(stream) = self.streams.lock().remove(&id) {
            self.set_listing(&stream, None);
        }
    }

    fn set_listing(&self, stream: &Stream, entries: Option<Arc<Vec<Entry>>>) {
        let count = |entries: &Option<Arc<Vec<Entry>>>| entries.as_ref().map_or(0, |entries| entries.len() as u64);
        self.listed.fetch_add(count(&entries), Relaxed);
        self.listed.fetch_sub(count(&std::mem::replace(&mut stream.lock(), entries)), Relaxed);
    }

    fn list(&self, client: &Client, node: NodeId) -> Result<Vec<Entry>> {
        self.fill_directory(client, node)?;
        let path = self.path(client, node)?;
        let parent = self.tree.lock().ancestry(node).nth(1).unwrap_or(node);
        let dot = |name: &str, inode| Entry { name: name.into(), kind: FileType::Directory, inode };
        let mut entries = vec![dot(".", node), dot("..", parent)];
        for mut entry in client.list(&path)?.into_iter().filter(|entry| !self.is_hidden(&entry.name)) {
            if entry.kind == FileType::Unknown {
                let Some(found) = client.find(&path.join(&entry.name))? else { continue };
                entry.kind = kind_of(&found);
            }
            let inode = (!self.is_bucket()).then_some(entry.inode);
            entry.inode = self.tree.lock().id_for(&(node, entry.name.as_os_str().into()), inode);
            entries.push(entry);
        }
        Ok(entries)
    }

    /// Gives the client the directory, and those of its files and directories that only an earlier client had.
    pub(crate) fn fill_directory(&self, client: &Client, directory: NodeId) -> Result<()> {
        if client.number == 1 || !self.is_bucket() {
            return Ok(());
        }
        self.path(client, directory)?;
        // The kernel lets no name in it change meanwhile, but it knows nothing of the hidden ones.
        let tree = self.tree.lock();
        let children =
            Vec::from_iter(tree.children(directory).filter(|(name, _)| !self.is_hidden(&name.1)).map(|(_, id)| id));
        drop(tree);
        for child in children {
            let is_stored = |file: Arc<crate::file::File>| file.is_on(client) || file.state.lock().journal.is_none();
            if !self.file(child).is_some_and(is_stored) {
                self.bring_back(client, child)?;
            }
        }
        Ok(())
    }
}
