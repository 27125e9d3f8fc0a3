//! Bringing a file to a new client: take its locks again, make sure that it is still the same file, and repeat the
//! writes that the backend may lack. A file for which any of that is impossible fails for good.
//!
//! Files with writes or locks are recovered at once, in the background. Any file is recovered before its next call.

use std::{
    collections::HashSet,
    ffi::OsString,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use api::{fuse_client::Storing, node_remotes::Loss};
use rustix::{
    fs::{self, OFlags},
    io::{Errno, Result},
};

use crate::{
    attributes,
    client::{self, Client, User},
    file::{File, FileState, Handle},
    front::{Front, stale_if_missing},
    gate::Call,
    identity::{Sample, Version},
    journal::Journal,
    protocol::Listing,
    tree::NodeId,
};

/// A file that has just been recognised is opened without another look.
const JUST_RECOGNISED: Duration = Duration::from_secs(1);
/// A caller may be waiting, so a first refusal is tried again at once.
const QUICK_RETRIES: u32 = 3;
const QUICK_RETRY: Duration = Duration::from_millis(20);
/// The largest request that the kernel makes.
const BLOCK: usize = 1 << 20;
/// One page, as in a sample.
const COMPARED_BYTES: u64 = 4096;

impl Front {
    /// Call it while no client is attached. A file that is being renamed may be under either name.
    pub(crate) fn listing(&self) -> Listing {
        let renames = self.renames.lock().clone();
        let mut listing = Listing::default();
        for file in self.all_files() {
            let is_forgotten = file.state.lock().journal.as_ref().map(|journal| journal.is_forgotten);
            let Some((is_forgotten, path)) = is_forgotten.zip(self.tree.lock().path(file.node)) else { continue };
            let list = if is_forgotten { &mut listing.forgotten } else { &mut listing.remembered };
            let renamed = |(old, new): &(PathBuf, PathBuf)| {
                Some(new.iter().chain(path.strip_prefix(old).ok()?).collect::<PathBuf>())
            };
            list.extend(renames.values().filter_map(renamed).map(OsString::from));
            list.push(path.into());
        }
        listing
    }

    /// Fails the files that neither we nor the keeper can bring back.
    pub(crate) fn fail_kept(&self, kept: Vec<OsString>) {
        let kept = HashSet::<PathBuf>::from_iter(kept.into_iter().map(Into::into));
        for file in if kept.is_empty() { Vec::new() } else { self.all_files() } {
            let path = self.tree.lock().path(file.node);
            if path.is_some_and(|path| kept.contains(&path)) {
                self.fail(&file, &mut file.state.lock(), Loss::TooLarge);
            }
        }
    }

    /// Recovers each file that has writes or locks. Returns whether none is left for another attempt.
    pub(crate) fn recover_all(&self, client: u32) -> bool {
        let mut files = self.all_files();
        files.retain(|file| {
            let is_urgent = |state: &FileState| state.journal.is_some() || state.locks.are_held();
            file.client.load(Relaxed) != client && is_urgent(&file.state.lock())
        });
        // A client lists a directory once for all of its files.
        files.sort_by(|one, other| one.first_path.cmp(&other.first_path));
        files.retain(|file| {
            let _claim = self.claim(file.node);
            self.gate.run(Call::OWN, |client| self.recover_node(client, file.node)).is_err()
        });
        let handles = Vec::from_iter(self.handles.lock().values().cloned());
        handles.iter().for_each(|handle| handle.drop_descriptor_before(client));
        files.is_empty()
    }

    /// The caller has a claim on the node. A file that fails loses its names.
    pub(crate) fn recover_node(&self, client: &Client, node: NodeId) -> Result<()> {
        match self.file(node).filter(|file| !file.is_on(client)) {
            Some(file) => self.recover(client, &file, &mut file.state.lock()),
            None => Ok(()),
        }
    }

    pub(crate) fn recover(&self, client: &Client, file: &File, state: &mut FileState) -> Result<()> {
        if file.is_on(client) {
            return Ok(());
        }
        if !state.has_failed
            && !state.is_idle()
            && let Some(loss) = User::ROOT.does(|| self.restore_patiently(client, file, state))?
        {
            client.confirm_life()?;
            self.fail(file, state, loss);
        }
        state.refused_since = None;
        file.client.store(client.number, Relaxed);
        Ok(())
    }

    pub(crate) fn reopen(&self, client: &Client, handle: &Handle) -> Result<()> {
        let mut state = handle.file.state.lock();
        self.recover(client, &handle.file, &mut state)?;
        state.check()?;
        if handle.descriptor(client).is_some() {
            return Ok(());
        }
        // The pod's user may no longer be allowed to open what it has open.
        User::ROOT.does(|| {
            let path = self.path(client, handle.file.node)?;
            let may_have_changed = state.journal.is_none() && state.recognised.elapsed() > JUST_RECOGNISED;
            if may_have_changed && !state.identity.includes(version_at(client, &path)?, samples_at(client, &path))? {
                client.confirm_life()?;
                handle.is_outdated.store(true, Relaxed);
            }
            if handle.is_outdated.load(Relaxed) {
                return Err(Errno::STALE);
            }
            let descriptor = client.open(&path, handle.flags).map_err(stale_if_missing)?;
            self.confirm(handle.file.node, &client::stat(&descriptor)?)?;
            handle.set_descriptor(client, descriptor);
            Ok(())
        })
    }

    /// A refusal may pass, as when new keys do not work yet. So it fails the file only once it has lasted.
    fn restore_patiently(&self, client: &Client, file: &File, state: &mut FileState) -> Result<Option<Loss>> {
        let mut outcome = self.restore(client, file, state);
        for _ in 0..QUICK_RETRIES {
            let Err(errno) = outcome else { return outcome };
            if !is_refusal(errno) || state.refused_since.is_some() {
                break;
            }
            tracing::warn!(path = %file.first_path.display(), %errno, "the new client refuses a file");
            std::thread::sleep(QUICK_RETRY);
            self.tree.lock().doubt_path(file.node);
            outcome = self.restore(client, file, state);
        }
        let is_refused = outcome.is_err_and(is_refusal);
        let patience = Duration::from_secs(self.settings.lock().pause_timeout);
        if is_refused && state.refused_since.get_or_insert_with(Instant::now).elapsed() >= patience {
            return Ok(Some(Loss::Refused));
        }
        outcome
    }

    /// Returns why the file cannot be kept. After an error, it is tried again.
    fn restore(&self, client: &Client, file: &File, state: &mut FileState) -> Result<Option<Loss>> {
        let path = match self.path(client, file.node) {
            Err(Errno::STALE | Errno::NOTDIR) => return Ok(Some(Loss::Replaced)),
            path => path?,
        };
        let found = version_at(client, &path)?;
        let loss = match &state.journal {
            Some(journal) if journal.is_forgotten => self.check_forgotten(client, &path, found, state)?,
            // An earlier attempt has failed, and this client has a part of its writes.
            _ if state.written_again_on == client.number => None,
            _ => (!self.recognises(client, &path, found, state)?).then_some(Loss::Replaced),
        };
        if loss.is_some() {
            return Ok(loss);
        }
        state.recognised = Instant::now();
        if !state.locks.take_again(client, &path)? {
            return Ok(Some(Loss::LockTaken));
        }
        match (&state.journal, found) {
            (Some(journal), _) if journal.is_forgotten => {}
            (Some(_), _) => self.write_again(client, &path, found, file, state)?,
            (None, Some(found)) => state.identity.settle(found),
            (None, None) => {}
        }
        Ok(None)
    }

    fn recognises(&self, client: &Client, path: &Path, found: Option<Version>, state: &FileState) -> Result<bool> {
        match state.identity.includes(found, samples_at(client, path)) {
            Ok(false) => {}
            // A client can list a new file from a cache of its own, and then miss its bytes on the backend.
            Err(Errno::NOENT) if state.identity.may_be_missing() => return Ok(true),
            outcome => return outcome,
        }
        // On a backend with real files, an upload that is cut short leaves the start of the file.
        let journal = state.journal.as_ref().filter(|journal| self.uploads_later() && journal.is_whole());
        let Some((journal, found)) = journal.zip(found).filter(|(_, found)| found.size < state.identity.size) else {
            return Ok(false);
        };
        let offset = found.size.saturating_sub(COMPARED_BYTES);
        let length = (found.size - offset) as usize;
        Ok(client::read(client.open(path, OFlags::RDONLY)?, offset, length)? == journal.read(offset, length))
    }

    /// The keeper takes over what rclone's cache has. That is all of a file which was closed, or made in that cache.
    fn check_forgotten(
        &self,
        client: &Client,
        path: &Path,
        found: Option<Version>,
        state: &mut FileState,
    ) -> Result<Option<Loss>> {
        let Some(journal) = &mut state.journal else { return Ok(None) };
        let size = state.identity.size;
        let is_all_in_cache = self.traits.storing == Storing::Cached && journal.is_whole();
        // The write that was under way is made again.
        let is_longer = journal.is_open && found.is_some_and(|found| found.size > size);
        let found = found.map(|found| if is_longer { found.with_size(size) } else { found });
        if (journal.is_open && !is_all_in_cache) || !state.identity.is_last(found, samples_at(client, path))? {
            return Ok(Some(Loss::TooLarge));
        }
        if is_longer {
            fs::ftruncate(client.open(path, OFlags::RDWR)?, size)?;
        }
        state.identity.expect_storing();
        Ok(None)
    }

    fn write_again(
        &self,
        client: &Client,
        path: &Path,
        found: Option<Version>,
        file: &File,
        state: &mut FileState,
    ) -> Result<()> {
        state.identity.expect_storing();
        state.written_again_on = client.number;
        let Some(journal) = &state.journal else { return Ok(()) };
        if let Some(cut) = journal.cut.filter(|_| self.is_bucket()) {
            state.identity.expect_length(cut);
        }
        let writer = state.writers().find(|handle| !handle.is_outdated.load(Relaxed));
        let descriptor = if self.is_bucket() && journal.is_whole() {
            // A client that only streams takes nothing but a new file, for writing alone.
            let access = writer.map_or(OFlags::WRONLY, |handle| handle.flags & OFlags::RWMODE);
            match journal.creation.filter(|_| found.is_none()) {
                Some((user, mode)) => user.does(|| client.create(path, access | OFlags::CREATE, mode))?,
                None => client.open(path, access | OFlags::TRUNC)?,
            }
        } else {
            client.open(path, OFlags::RDWR)?
        };
        self.apply(&descriptor, journal, state.identity.size)?;
        if self.is_bucket() {
            attributes::apply_again(client, &descriptor, &journal.attributes, writer.is_some())?;
        }
        match writer {
            Some(writer) => writer.set_descriptor(client, descriptor),
            None if self.uploads_later() => state.closed = Instant::now(),
            None => self.store(client, file, state, &descriptor)?,
        }
        Ok(())
    }

    /// A shared filesystem has truncated at once, and its length may be another node's doing.
    fn apply(&self, descriptor: &OwnedFd, journal: &Journal, size: u64) -> Result<()> {
        let length = || client::stat_afresh(descriptor).map(|found| found.stx_size);
        if let Some(cut) = journal.cut.filter(|_| self.is_bucket())
            && cut < length()?
        {
            if self.traits.storing == Storing::Cached {
                fetch(descriptor)?;
            }
            fs::ftruncate(descriptor, cut)?;
        }
        for (offset, data) in journal.extents() {
            client::write_all(descriptor, offset, data)?;
        }
        if self.is_bucket() && length()? != size {
            fs::ftruncate(descriptor, size)?;
        }
        Ok(())
    }

    pub(crate) fn fail(&self, file: &File, state: &mut FileState, loss: Loss) {
        let has_lost_writes = state.journal.take().is_some();
        state.has_failed = true;
        state.locks = Default::default();
        self.note_change(file, state);
        for handle in &state.handles {
            handle.close_descriptor();
        }
        let is_removed = self.is_removed_by_a_pod(file.node);
        let path = self.tree.lock().path(file.node).filter(|_| !is_removed).unwrap_or_else(|| file.first_path.clone());
        self.tree.lock().detach(file.node);
        // Nobody misses the writes to a file that has been removed and closed.
        let is_missed = !is_removed || !state.handles.is_empty();
        if is_missed && (has_lost_writes || loss == Loss::LockTaken) {
            tracing::warn!(path = %path.display(), ?loss, "a file could not be kept");
            self.losses.lock().add(&path, loss, Instant::now());
            self.failed.lock().push(path.into());
        }
    }
}

/// `None` if no regular file is there.
fn version_at(client: &Client, path: &Path) -> Result<Option<Version>> {
    match client.find(path) {
        Err(Errno::STALE) => Ok(None),
        found => Ok(found?.filter(|found| client::kind_of(found).is_file()).map(|found| Version::from(&found))),
    }
}

/// Says whether the file has a sample's bytes. It is opened only if that is asked.
fn samples_at(client: &Client, path: &Path) -> impl FnMut(&Sample) -> Result<bool> {
    let mut descriptor = None;
    move |sample| {
        let open = match &descriptor {
            Some(open) => open,
            None => descriptor.insert(client.open(path, OFlags::RDONLY)?),
        };
        Ok(sample.is_of(&client::read(open, sample.offset, sample.length)?))
    }
}

/// rclone undoes the shortening of a file that it has not fetched.
fn fetch(descriptor: &OwnedFd) -> Result<()> {
    let mut offset = 0;
    while let length @ 1.. = client::read(descriptor, offset, BLOCK)?.len() {
        offset += length as u64;
    }
    Ok(())
}

/// Whether the error is about this file, and not about a backend that is down.
fn is_refusal(errno: Errno) -> bool {
    use Errno as E;
    [
        E::PERM,
        E::ACCESS,
        E::ROFS,
        E::NOENT,
        E::NOTDIR,
        E::ISDIR,
        E::STALE,
        E::INVAL,
        E::OPNOTSUPP,
        E::SPIPE,
        E::FBIG,
        E::DQUOT,
    ]
    .contains(&errno)
}
