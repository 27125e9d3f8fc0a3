//! Letting go: of journals that the backend has, of those past the limit, and of files that nothing needs any more.

use std::{
    cmp::Reverse,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use api::{fuse_client::Storing, remote_filesystem::DEFAULT_UPLOAD_TIMEOUT};
use rustix::fs::{AtFlags, OFlags};

use crate::{
    client::Client,
    file::{File, FileState},
    front::Front,
    gate::{Call, NO_CLIENT},
};

/// A client that is never idle cannot show that it has uploaded a file.
const LONGEST_UNKNOWN_UPLOAD: Duration = Duration::from_secs(DEFAULT_UPLOAD_TIMEOUT as u64);
/// The kernel tells a client of a `close` a moment after it has returned.
const CLOSING: Duration = Duration::from_millis(100);
/// As measured with a million files.
const NODE_BYTES: u64 = 256;

/// A closed file, as it was when the keeper was asked whether it is uploaded.
pub(crate) struct Question {
    file: Arc<File>,
    changes: u64,
    pub(crate) path: PathBuf,
}

impl Front {
    /// Call it after each write. The largest journals go first, so a large file takes no safety from small ones.
    /// Only the writer of a file that is being stored waits for that, as it would for the client's own lock.
    pub(crate) fn stay_within_limit(&'static self, written: &Arc<File>) {
        let limit = self.settings.lock().most_remembered;
        if self.remembered.load(Relaxed) <= limit {
            return;
        }
        let mut files = self.all_files();
        files.retain(|file| !file.is_being_stored.load(Relaxed));
        files.sort_by_cached_key(|file| Reverse(file.remembered.load(Relaxed)));
        let mut staying: u64 = files.iter().map(|file| file.remembered.load(Relaxed)).sum();
        if staying <= limit {
            return;
        }
        for file in files {
            // Well under the limit, or the next write would come here again.
            if staying <= limit / 4 * 3 {
                break;
            }
            staying = staying.saturating_sub(file.remembered.load(Relaxed));
            let uploads_lag = self.remembered.load(Relaxed) > limit.saturating_mul(2);
            if Arc::ptr_eq(&file, written) && self.can_store() {
                self.store_or_forget(&file);
            } else if self.can_store() && !uploads_lag {
                file.is_being_stored.store(true, Relaxed);
                let stored = file.clone();
                if thread::Builder::new().spawn(move || self.store_or_forget(&stored)).is_err() {
                    self.store_or_forget(&file);
                }
            } else if let Some(mut state) = file.state.try_lock() {
                self.forget_writes(&file, &mut state);
            }
        }
    }

    fn forget_writes(&self, file: &File, state: &mut FileState) {
        if let Some(journal) = &mut state.journal {
            journal.forget();
        }
        self.note_change(file, state);
    }

    fn store_or_forget(&self, file: &File) {
        file.is_being_stored.store(true, Relaxed);
        let outcome = self.gate.run(Call::OWN, |client| self.store_if_open(client, file, &mut file.state.lock()));
        if outcome.is_err_and(|errno| errno != NO_CLIENT) {
            self.forget_writes(file, &mut file.state.lock());
        }
        file.is_being_stored.store(false, Relaxed);
    }

    /// A shared filesystem's client stores writes by itself, unseen. To repeat them much later would undo what other
    /// nodes have written since. So call this now and then, and with no `patience` before a lock is freed.
    pub(crate) fn store_shared(&self, file: &File, patience: Duration) {
        if self.is_bucket() || file.remembered.load(Relaxed) == 0 {
            return;
        }
        // After an error, the journal stays for the next time.
        let _ = self.gate.run(Call::OWN, |client| {
            let mut state = file.state.lock();
            let is_due = state
                .journal
                .as_ref()
                .and_then(|journal| journal.began)
                .is_some_and(|began| began.elapsed() >= patience);
            if is_due { self.store_if_open(client, file, &mut state) } else { Ok(()) }
        });
    }

    /// The files that the client with this number may have uploaded by now.
    pub(crate) fn questions(&self, client: u32) -> Vec<Question> {
        let delay = match self.traits.storing {
            Storing::Cached => CLOSING,
            Storing::Unknown => Duration::from_secs(self.settings.lock().flush_period).max(CLOSING),
            _ => return Vec::new(),
        };
        let question = |file: Arc<File>| {
            let state = file.state.try_lock()?;
            let is_closed = state.writers().next().is_none() && state.closed.elapsed() >= delay;
            let changes = file.changes.load(Relaxed);
            let is_due = state.journal.is_some() && is_closed && file.client.load(Relaxed) == client;
            drop(state);
            let path = self.tree.lock().path(file.node).filter(|_| is_due)?;
            Some(Question { file, changes, path })
        };
        self.all_files().into_iter().filter_map(question).collect()
    }

    pub(crate) fn note_answer(&self, Question { file, changes, path }: Question, is_stored: bool) {
        let is_overdue = || {
            let state = file.state.try_lock().filter(|_| self.traits.storing == Storing::Unknown);
            state.is_some_and(|state| state.closed.elapsed() > LONGEST_UNKNOWN_UPLOAD)
        };
        if !is_stored && !is_overdue() {
            return;
        }
        let claim = self.claim(file.node);
        // After an error the journal stays, and the keeper is asked again.
        let _ = self.gate.run(Call::OWN, |client| {
            let mut state = file.state.lock();
            let is_as_asked =
                file.changes.load(Relaxed) == changes && self.tree.lock().path(file.node) == Some(path.clone());
            if !is_as_asked || !file.is_on(client) || state.writers().next().is_some() {
                return Ok(());
            }
            if !state.handles.is_empty() {
                return self.note_stored(client, &file, &mut state, &client.open(&path, OFlags::PATH)?);
            }
            state.journal = None;
            self.note_change(&file, &state);
            Ok(())
        });
        drop(claim);
        self.tidy(file);
    }

    /// Removes a hidden file once it is closed, and forgets a file that nothing needs.
    pub(crate) fn tidy(&self, file: Arc<File>) {
        let is_closed = || file.state.try_lock().is_some_and(|state| state.handles.is_empty());
        if let Some(hidden) = self.hidden_name_of(file.node).filter(|_| is_closed()) {
            let _claim = self.claim_to_change(&[&hidden]);
            if self.child(&hidden) == Some(file.node)
                && is_closed()
                && self.remove(Call::OWN, &hidden, AtFlags::empty()).is_err_and(|errno| errno != NO_CLIENT)
            {
                tracing::warn!("cannot remove {} from the backend", hidden.1.display());
                self.tree.lock().unlink(&hidden);
            }
        }
        let Some(mut state) = file.state.try_lock().filter(|state| state.handles.is_empty()) else { return };
        // One that has lost its name in a pause must be reported, which its recovery does.
        let is_settled = self.is_removed_by_a_pod(file.node) || self.gate.is_attached(file.client.load(Relaxed));
        if is_settled && self.tree.lock().path(file.node).is_none() && state.journal.take().is_some() {
            self.note_change(&file, &state);
        }
        let mut files = self.files.lock();
        // One reference is ours, and one is the table's. With any other, a call may be about to open it.
        if state.is_idle() && Arc::strong_count(&file) == 2 && self.hidden_name_of(file.node).is_none() {
            files.remove(&file.node);
            self.tree.lock().release(file.node, 1);
        }
    }

    /// Roughly, in bytes.
    pub(crate) fn memory_held(&self) -> u64 {
        self.tree.lock().len() as u64 * NODE_BYTES + self.remembered.load(Relaxed)
    }

    /// Has a client that is about to be replaced store what it can, and free its locks. What it cannot store stays
    /// in the journals, as for a crash.
    pub(crate) fn prepare_for_successor(&self, client: &Client) {
        for file in self.all_files() {
            let mut state = file.state.lock();
            let _ = self.store_if_open(client, &file, &mut state);
            if state.journal.is_some() && file.is_on(client) {
                for handle in state.handles.clone() {
                    self.close(&mut state, &handle);
                }
            }
            state.locks.let_go();
        }
    }
}
