//! Opening, reading, writing and closing. Each change that the client acknowledges goes into the file's journal,
//! until the client is known to have stored it.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use api::{fuse_client::Storing, node_remotes::Loss};
use rustix::{
    fs::{self, FallocateFlags, Mode, OFlags, SeekFrom, Statx},
    io::{Errno, Result},
    process::{Resource, getrlimit},
};

use crate::{
    client::{self, Client, Doubt, User},
    file::{File, FileState, Handle},
    front::{Front, stale_if_missing},
    gate::{Call, NO_CLIENT},
    identity::{Identity, Version},
    journal::Journal,
    tree::NodeId,
};

/// The flags of `open` that mean something to a client.
pub(crate) const PASSED_FLAGS: OFlags =
    OFlags::RWMODE.union(OFlags::APPEND).union(OFlags::SYNC).union(OFlags::TRUNC).union(OFlags::EXCL);
/// Such a write skips the page cache of rclone's mount, which saves a copy. Other clients may want it aligned then.
const LARGE_WRITE: usize = 128 << 10;
/// An append that was cut short is looked for in this much of what others have appended since.
const LONGEST_TAIL: usize = 64 << 20;

impl Front {
    pub(crate) fn open(&self, call: Call, node: NodeId, flags: OFlags) -> Result<Arc<Handle>> {
        let _claim = self.claim(node);
        self.check_descriptors()?;
        let flags = (flags & PASSED_FLAGS) - OFlags::EXCL;
        let mut doubt = Doubt::default();
        let outcome = self.gate.run(call, |client| {
            let path = self.recovered_path(client, node)?;
            if !flags.contains(OFlags::TRUNC) {
                let descriptor = client.open(&path, flags).map_err(stale_if_missing)?;
                let found = client::stat_afresh(&descriptor).map_err(stale_if_missing)?;
                self.confirm(node, &found)?;
                let file = self.file_for(client, node, &found);
                let mut state = file.state.lock();
                // Another handle may have stored the file while we waited for its lock.
                let may_be_old = state.identity.differs_from((&found).into());
                self.note_version(&mut state, &if may_be_old { client::stat_afresh(&descriptor)? } else { found })?;
                return Ok(self.add_handle(client, &file, &mut state, flags, descriptor));
            }
            // The bucket keeps this version until the emptied file is uploaded, so it must be recognised.
            let (_, before) = self.locate(client, node)?;
            let file = self.file_for(client, node, &before);
            let mut state = file.state.lock();
            self.note_version(&mut state, &before)?;
            state.identity.expect_resize(0);
            let descriptor = doubt.note(client.open(&path, flags)).map_err(stale_if_missing)?;
            self.note_resize(&file, &mut state, 0);
            Ok(self.add_handle(client, &file, &mut state, flags, descriptor))
        });
        self.fail_if_cut_short(node, &doubt, outcome)
    }

    /// The handle of a file that the client has just made.
    pub(crate) fn open_created(
        &self,
        client: &Client,
        node: NodeId,
        (descriptor, found): (OwnedFd, &Statx),
        flags: OFlags,
        creation: (User, Mode),
    ) -> Result<Arc<Handle>> {
        let file = self.file_for(client, node, found);
        let mut state = file.state.lock();
        self.note_version(&mut state, found)?;
        if self.is_bucket() && found.stx_size == 0 {
            state.identity = Identity::of_new_file(self.traits, found.into());
            self.note_resize(&file, &mut state, 0);
            state.journal.get_or_insert_default().creation = Some(creation);
        }
        Ok(self.add_handle(client, &file, &mut state, flags, descriptor))
    }

    /// Leaves the descriptors that lookups, locks and a new client need.
    pub(crate) fn check_descriptors(&self) -> Result<()> {
        let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4 * 3;
        if self.handles.lock().len() as u64 >= most { Err(Errno::NFILE) } else { Ok(()) }
    }

    fn file_for(&self, client: &Client, node: NodeId, found: &Statx) -> Arc<File> {
        let mut files = self.files.lock();
        let file = files.entry(node).or_insert_with(|| {
            let mut tree = self.tree.lock();
            tree.retain(node);
            Arc::new(File::new(
                node,
                tree.path(node).unwrap_or_default(),
                client,
                Identity::new(self.traits, found.into()),
            ))
        });
        file.clone()
    }

    /// Takes the version that a new handle is open on.
    fn note_version(&self, state: &mut FileState, found: &Statx) -> Result<()> {
        state.check()?;
        let version = Version::from(found);
        let is_replaced = self.is_bucket() && state.journal.is_none() && state.identity.differs_from(version);
        if is_replaced || state.is_idle() {
            state.handles.iter().for_each(|handle| handle.is_outdated.store(true, Relaxed));
            state.identity = Identity::new(self.traits, version);
        }
        if !self.is_bucket() {
            // Other nodes append too.
            state.identity.size = state.identity.size.max(version.size);
        }
        Ok(())
    }

    fn add_handle(
        &self,
        client: &Client,
        file: &Arc<File>,
        state: &mut FileState,
        flags: OFlags,
        descriptor: OwnedFd,
    ) -> Arc<Handle> {
        let handle = Arc::new(Handle::new(self.next_handle(), file.clone(), flags));
        handle.set_descriptor(client, descriptor);
        state.handles.push(handle.clone());
        self.handles.lock().insert(handle.id, handle.clone());
        handle
    }

    pub(crate) fn read(&self, call: Call, handle: &Handle, offset: u64, length: usize) -> Result<Vec<u8>> {
        self.on_handle(call, handle, |_, descriptor| {
            let changes = handle.file.changes.load(Relaxed);
            let data = client::read(descriptor, offset, length)?;
            if !handle.is_outdated.load(Relaxed) {
                handle.file.learn(changes, |identity| identity.note_read(offset, &data));
            }
            Ok(data)
        })
    }

    /// Without an offset it appends. Returns how many bytes were written.
    pub(crate) fn write(&'static self, call: Call, handle: &Handle, offset: Option<u64>, data: &[u8]) -> Result<usize> {
        let file = &handle.file;
        if offset.is_none() {
            self.gate.do_once(call);
        }
        let mut done = 0;
        // Where the file ended when an append was sent that has had no answer.
        let mut unanswered = None;
        let outcome = self.on_handle(call, handle, |_, descriptor| {
            let mut state = file.state.lock();
            state.check()?;
            // Only a shared filesystem's backend knows where the file ends.
            let backend_appends = offset.is_none() && !self.is_bucket();
            let mut flags = OFlags::empty();
            flags.set(OFlags::APPEND, backend_appends);
            flags.set(OFlags::DIRECT, self.traits.storing == Storing::Cached && data.len() >= LARGE_WRITE);
            fs::fcntl_setfl(descriptor, flags)?;
            handle.has_written.store(true, Relaxed);
            if let Some(end) = unanswered {
                let (position, length) = find_appended(descriptor, end, &data[done..])?;
                self.note_write(file, &mut state, position, &data[done..done + length]);
                done += length;
                unanswered = None;
            }
            while done < data.len() {
                let rest = &data[done..];
                let mut position = offset.map_or(state.identity.size, |offset| offset + done as u64);
                state.identity.expect_write(position, rest);
                unanswered = backend_appends.then_some(position);
                let length = if backend_appends {
                    let length = rustix::io::write(descriptor, rest)?;
                    position = fs::tell(descriptor)? - length as u64;
                    length
                } else {
                    rustix::io::pwrite(descriptor, rest, position)?
                };
                unanswered = None;
                if length == 0 {
                    return Err(Errno::IO);
                }
                self.note_write(file, &mut state, position, &rest[..length]);
                done += length;
            }
            Ok(())
        });
        self.stay_within_limit(file);
        if done > 0 { Ok(done) } else { outcome.map(|()| 0) }
    }

    fn note_write(&self, file: &File, state: &mut FileState, offset: u64, data: &[u8]) {
        if data.is_empty() {
            return;
        }
        state.identity.note_write(offset, data);
        if self.traits.storing != Storing::AtOnce {
            state.journal.get_or_insert_default().write(offset, data);
        }
        self.note_change(file, state);
    }

    pub(crate) fn truncate(&self, call: Call, handle: &Handle, size: u64) -> Result<()> {
        let mut doubt = Doubt::default();
        let outcome = self.on_handle(call, handle, |_, descriptor| {
            let mut state = handle.file.state.lock();
            state.check()?;
            state.identity.expect_resize(size);
            doubt.note(fs::ftruncate(descriptor, size))?;
            self.note_resize(&handle.file, &mut state, size);
            Ok(())
        });
        self.fail_if_cut_short(handle.file.node, &doubt, outcome)
    }

    fn note_resize(&self, file: &File, state: &mut FileState, size: u64) {
        if self.is_bucket() {
            state.journal.get_or_insert_default();
        }
        if let Some(journal) = &mut state.journal {
            journal.resize(state.identity.size, size);
        }
        state.identity.size = size;
        self.note_change(file, state);
    }

    /// Writes that were repeated on a file which has been cut would leave zeros where it had bytes.
    fn fail_if_cut_short<T>(&self, node: NodeId, doubt: &Doubt, outcome: Result<T>) -> Result<T> {
        if let Some(file) = self.file(node).filter(|_| doubt.is_raised && matches!(outcome, Err(NO_CLIENT))) {
            let mut state = file.state.lock();
            if state.journal.is_some() {
                self.fail(&file, &mut state, Loss::CutShort);
            }
        }
        outcome
    }

    pub(crate) fn allocate(
        &self,
        call: Call,
        handle: &Handle,
        mode: FallocateFlags,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let end = offset.saturating_add(length);
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        self.on_handle(call, handle, |_, descriptor| {
            let mut state = handle.file.state.lock();
            state.check()?;
            let before = state.identity.size;
            let size = if mode.contains(FallocateFlags::KEEP_SIZE) { before } else { before.max(end) };
            state.identity.expect_change(if zeroes { offset..end } else { 0..0 });
            if size > before {
                state.identity.expect_resize(size);
            }
            fs::fallocate(descriptor, mode, offset, length)?;
            if size > before {
                self.note_resize(&handle.file, &mut state, size);
            }
            if zeroes && self.traits.storing != Storing::AtOnce {
                let limit = self.settings.lock().most_remembered;
                state.journal.get_or_insert_default().zero(offset..end.min(before), limit);
                self.note_change(&handle.file, &state);
            }
            Ok(())
        })
    }

    pub(crate) fn seek(&self, call: Call, handle: &Handle, to: SeekFrom) -> Result<u64> {
        self.on_handle(call, handle, |_, descriptor| {
            // An append tells its place by the descriptor's position.
            let _no_write = handle.file.state.lock();
            fs::seek(descriptor, to)
        })
    }

    /// For each `close`.
    pub(crate) fn flush(&self, call: Call, handle: &Handle) -> Result<()> {
        if !handle.can_write() {
            return Ok(());
        }
        let state = handle.file.state.lock();
        state.check()?;
        if state.journal.is_none() && !handle.has_written.load(Relaxed) {
            return Ok(());
        }
        drop(state);
        self.on_handle(call, handle, |client, descriptor| {
            let mut state = handle.file.state.lock();
            state.check()?;
            if state.journal.is_some() {
                state.identity.expect_storing();
            }
            client::flush(descriptor)?;
            handle.has_written.store(false, Relaxed);
            if matches!(self.traits.storing, Storing::AtClose | Storing::AtEnd) {
                self.note_stored(client, &handle.file, &mut state, descriptor)?;
            }
            Ok(())
        })
    }

    pub(crate) fn sync(&self, call: Call, handle: &Handle, only_data: bool) -> Result<()> {
        self.on_handle(call, handle, |client, descriptor| {
            let mut state = handle.file.state.lock();
            state.check()?;
            // s3fs stores nothing through a descriptor that only reads.
            if let Some(writer) = state.writers_descriptor(client).filter(|_| state.journal.is_some()) {
                return self.store(client, &handle.file, &mut state, &writer);
            }
            drop(state);
            if only_data { fs::fdatasync(descriptor) } else { fs::fsync(descriptor) }
        })
    }

    /// Has the client store the file, if `fsync` does that.
    pub(crate) fn store(
        &self,
        client: &Client,
        file: &File,
        state: &mut FileState,
        descriptor: &OwnedFd,
    ) -> Result<()> {
        if self.traits.storing != Storing::Cached {
            state.identity.expect_storing();
        }
        fs::fsync(descriptor)?;
        if self.uploads_later() { Ok(()) } else { self.note_stored(client, file, state, descriptor) }
    }

    /// The same, if there is anything to store, and the file can be written afterwards.
    pub(crate) fn store_if_open(&self, client: &Client, file: &File, state: &mut FileState) -> Result<()> {
        match state.writers_descriptor(client).filter(|_| self.can_store() && state.journal.is_some()) {
            Some(descriptor) => self.store(client, file, state, &descriptor),
            None => Ok(()),
        }
    }

    /// Forgets the journal, and learns the time that the file has on the backend.
    pub(crate) fn note_stored(
        &self,
        client: &Client,
        file: &File,
        state: &mut FileState,
        descriptor: &OwnedFd,
    ) -> Result<()> {
        if state.journal.is_none() {
            return Ok(());
        }
        if self.is_bucket() {
            let found = client.unless_dead(client::stat_afresh(descriptor))?;
            state.identity.note_stored(found.as_ref().map(Into::into));
        }
        state.journal = None;
        self.note_change(file, state);
        Ok(())
    }

    /// The kernel does not wait for this, so it never waits for a new client.
    pub(crate) fn release(&self, id: u64) {
        let Some(handle) = self.handles.lock().remove(&id) else { return };
        let file = handle.file.clone();
        let mut state = file.state.lock();
        // Pages of a memory map can be written after the last `close`.
        let is_unstored = state.journal.is_some() && !self.uploads_later();
        if is_unstored && handle.can_write() && self.hidden_name_of(file.node).is_none() {
            let stored = self.gate.run(Call::OWN, |client| match handle.descriptor(client) {
                Some(descriptor) => self.store(client, &file, &mut state, &descriptor),
                None => Ok(()),
            });
            if stored.is_err_and(|errno| errno != NO_CLIENT) && state.writers().count() == 1 {
                self.fail(&file, &mut state, Loss::Refused);
            }
        }
        self.drop_locks_of_handle(&mut state, id);
        state.handles.retain(|other| other.id != id);
        self.close(&mut state, &handle);
        // The `close` has stored it, if the `fsync` above could not be made.
        if self.traits.storing == Storing::AtClose && state.journal.take_if(|journal| !journal.is_open).is_some() {
            state.identity.note_stored(None);
            self.note_change(&file, &state);
        }
        drop(state);
        file.released.notify_all();
        drop(handle);
        self.tidy(file);
    }

    /// From now on the client may upload the file.
    pub(crate) fn close(&self, state: &mut FileState, handle: &Handle) {
        if state.journal.is_some() {
            state.identity.expect_storing();
        }
        User::ROOT.assume();
        let is_closed = handle.close_descriptor() && state.handles.iter().all(|other| !other.has_descriptor());
        state.closed = Instant::now();
        if let Some(Journal { is_open, .. }) = state.journal.as_mut().filter(|_| is_closed) {
            *is_open = false;
        }
    }
}

/// Where an append that had no answer has landed, and how much of it. The file ended at `end` before.
fn find_appended(descriptor: &OwnedFd, end: u64, data: &[u8]) -> Result<(u64, usize)> {
    let reader = client::open_again(descriptor, OFlags::RDONLY)?;
    let length = client::stat_afresh(&reader)?.stx_size.saturating_sub(end).min(LONGEST_TAIL as u64);
    let (position, length) = find_in_tail(&client::read(reader, end, length as usize)?, data);
    Ok((end + position as u64, length))
}

fn find_in_tail(tail: &[u8], data: &[u8]) -> (usize, usize) {
    match tail.windows(data.len()).position(|window| window == data) {
        Some(position) => (position, data.len()),
        None if data.starts_with(tail) => (0, tail.len()),
        None => (0, 0),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_append_is_found_whole_among_others_or_cut_short_by_itself() {
        for (tail, expected) in [("", (0, 0)), ("ou", (0, 2)), ("ours", (0, 4)), ("xxoursxx", (2, 4)), ("xx", (0, 0))] {
            assert_eq!(super::find_in_tail(tail.as_bytes(), b"ours"), expected, "{tail}");
        }
    }
}
