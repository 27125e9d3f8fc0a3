//! Locks, for a client that may pass them on to its backend. We decide between this node's pods, and hold their union
//! on the client. For any other client the kernel keeps the locks on the front's mount, where no crash touches them.

use std::{os::fd::OwnedFd, path::Path, time::Duration};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::{
    fs::{self, FlockOperation, OFlags},
    io::{Errno, Result},
};

use crate::{
    client::{Client, from_nix, open_again},
    file::{FileState, Handle},
    front::Front,
    gate::Call,
    lock_table::{Lock, LockTable, Span, WHOLE_FILE},
};

/// Nothing tells us when another node lets go of a lock, or that a waiting caller has had a signal.
const POLL: Duration = Duration::from_millis(20);
/// On one file. Each new lock is compared with them all.
const MOST_LOCKS: usize = 10_000;

/// Locks of the two kinds never conflict.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Fcntl,
    Flock,
}

#[derive(Default)]
pub(crate) struct Locks {
    tables: [LockTable; 2],
    /// With the number of the client that it is open on.
    descriptor: Option<(u32, OwnedFd)>,
}

impl Locks {
    pub(crate) fn are_held(&self) -> bool {
        self.tables.iter().any(|table| !table.all().is_empty())
    }

    /// `file` is any descriptor of the file.
    fn open(&mut self, client: &Client, file: &OwnedFd) -> Result<&OwnedFd> {
        let descriptor = match self.descriptor.take().filter(|(number, _)| *number == client.number) {
            Some((_, descriptor)) => descriptor,
            None => open_again(file, OFlags::RDWR).or_else(|_| open_again(file, OFlags::RDONLY))?,
        };
        Ok(&self.descriptor.insert((client.number, descriptor)).1)
    }

    /// Returns false if another node has one of them now.
    pub(crate) fn take_again(&mut self, client: &Client, path: &Path) -> Result<bool> {
        for kind in [Kind::Fcntl, Kind::Flock] {
            for lock in self.tables[kind as usize].all().to_vec() {
                if !try_lock(self.open(client, &client.open(path, OFlags::PATH)?)?, kind, &lock)? {
                    self.let_go();
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Frees the locks on the client, and goes on remembering them.
    pub(crate) fn let_go(&mut self) {
        if let Some((_, descriptor)) = self.descriptor.take() {
            unlock(&descriptor, Kind::Fcntl, WHOLE_FILE);
            unlock(&descriptor, Kind::Flock, WHOLE_FILE);
        }
    }

    fn remove(&mut self, kind: Kind, span: Span, is_chosen: impl Fn(&Lock) -> bool) {
        let freed = self.tables[kind as usize].remove(span, is_chosen);
        if let Some((_, descriptor)) = &self.descriptor {
            freed.into_iter().for_each(|span| unlock(descriptor, kind, span));
        }
    }
}

impl Front {
    /// Gives EAGAIN for a lock that is taken, unless the caller `waits`.
    pub(crate) fn lock(&self, call: Call, handle: &Handle, kind: Kind, lock: Lock, waits: bool) -> Result<()> {
        if let Kind::Flock = kind {
            let state = handle.file.state.lock();
            let held = state.locks.tables[kind as usize].all().iter().find(|held| held.owner == lock.owner).copied();
            drop(state);
            if held.is_some_and(|held| held.is_exclusive == lock.is_exclusive) {
                return Ok(());
            }
            // As in the kernel, or two holders of a shared lock that both convert it would wait for each other.
            self.unlock(handle, kind, lock.owner, WHOLE_FILE);
        }
        loop {
            let is_taken = self.on_locks(call, handle, |locks, client, file| {
                if locks.tables[kind as usize].all().len() >= MOST_LOCKS {
                    return Err(Errno::NOLCK);
                }
                let is_free = locks.tables[kind as usize].in_the_way_of(&lock).is_none();
                let is_taken = is_free && try_lock(locks.open(client, file)?, kind, &lock)?;
                if is_taken {
                    locks.tables[kind as usize].set(lock);
                }
                Ok(is_taken)
            })?;
            match (is_taken, waits) {
                (true, _) => return Ok(()),
                (false, false) => return Err(Errno::AGAIN),
                (false, true) if self.gate.is_unwanted(call) => return Err(Errno::INTR),
                (false, true) => {}
            }
            handle.file.released.wait_for(&mut handle.file.state.lock(), POLL);
        }
    }

    /// The lock that is in the way of this one.
    pub(crate) fn test_lock(&self, call: Call, handle: &Handle, lock: Lock) -> Result<Option<Lock>> {
        self.on_locks(call, handle, |locks, client, file| {
            if let Some(held) = locks.tables[Kind::Fcntl as usize].in_the_way_of(&lock) {
                return Ok(Some(held));
            }
            let mut asked = request(if lock.is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK }, lock.span);
            fcntl(locks.open(client, file)?, FcntlArg::F_OFD_GETLK(&mut asked)).map_err(from_nix)?;
            let last = if asked.l_len == 0 { WHOLE_FILE.1 } else { (asked.l_start + asked.l_len - 1).cast_unsigned() };
            let is_exclusive = i32::from(asked.l_type) == libc::F_WRLCK;
            let held = Lock { span: (asked.l_start.cast_unsigned(), last), is_exclusive, ..lock };
            Ok((i32::from(asked.l_type) != libc::F_UNLCK).then_some(held))
        })
    }

    fn on_locks<T>(
        &self,
        call: Call,
        handle: &Handle,
        work: impl Fn(&mut Locks, &Client, &OwnedFd) -> Result<T>,
    ) -> Result<T> {
        self.on_handle(call, handle, |client, descriptor| {
            let mut state = handle.file.state.lock();
            state.check()?;
            work(&mut state.locks, client, descriptor)
        })
    }

    /// Needs no client: one that has died holds no lock.
    pub(crate) fn unlock(&self, handle: &Handle, kind: Kind, owner: u64, span: Span) {
        if handle.file.state.lock().locks.are_held() {
            self.store_shared(&handle.file, Duration::ZERO);
        }
        handle.file.state.lock().locks.remove(kind, span, |held| held.owner == owner);
        handle.file.released.notify_all();
    }

    /// The kernel sends no unlock for the locks of an open file description.
    pub(crate) fn drop_locks_of_handle(&self, state: &mut FileState, handle: u64) {
        for kind in [Kind::Fcntl, Kind::Flock] {
            state.locks.remove(kind, WHOLE_FILE, |held| held.handle == handle);
        }
        if !state.locks.are_held() {
            state.locks.descriptor = None;
        }
    }
}

fn request(kind: i32, (first, last): Span) -> libc::flock {
    let l_len = if last >= WHOLE_FILE.1 { 0 } else { (last - first + 1).cast_signed() };
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: first.cast_signed(), l_len, l_pid: 0 }
}

/// Returns false if another node has it.
fn try_lock(descriptor: &OwnedFd, kind: Kind, lock: &Lock) -> Result<bool> {
    let outcome = match (kind, lock.is_exclusive) {
        (Kind::Flock, true) => fs::flock(descriptor, FlockOperation::NonBlockingLockExclusive),
        (Kind::Flock, false) => fs::flock(descriptor, FlockOperation::NonBlockingLockShared),
        (Kind::Fcntl, true) => set_range(descriptor, libc::F_WRLCK, lock.span),
        (Kind::Fcntl, false) => set_range(descriptor, libc::F_RDLCK, lock.span),
    };
    match outcome {
        Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

fn set_range(descriptor: &OwnedFd, kind: i32, span: Span) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_OFD_SETLK(&request(kind, span))).map(drop).map_err(from_nix)
}

/// This fails only if the client has died, and then the lock has gone with it.
fn unlock(descriptor: &OwnedFd, kind: Kind, span: Span) {
    let _ = match kind {
        Kind::Fcntl => set_range(descriptor, libc::F_UNLCK, span),
        Kind::Flock => fs::flock(descriptor, FlockOperation::Unlock),
    };
}
