//! The three kinds of lock as values, and another process that takes them when it is told to.
//! A POSIX lock belongs to a process, so only a second process can be in its way.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::{
    fs::{FlockOperation, flock},
    process::Signal,
};
use serde::{Deserialize, Serialize};

use crate::{
    errno, open,
    processes::{self, Line, Process, Role, thread_id, waits_in},
    wait_until,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    Flock,
    Ofd { start: i64, length: i64 },
    Posix { start: i64, length: i64 },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Wish {
    Shared,
    Exclusive,
    Unlock,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lock {
    pub kind: Kind,
    pub wish: Wish,
    pub waits: bool,
}

pub fn take(file: &File, lock: Lock) -> io::Result<()> {
    let (Kind::Ofd { start, length } | Kind::Posix { start, length }) = lock.kind else {
        let operation = match (lock.wish, lock.waits) {
            (Wish::Shared, true) => FlockOperation::LockShared,
            (Wish::Shared, false) => FlockOperation::NonBlockingLockShared,
            (Wish::Exclusive, true) => FlockOperation::LockExclusive,
            (Wish::Exclusive, false) => FlockOperation::NonBlockingLockExclusive,
            (Wish::Unlock, _) => FlockOperation::Unlock,
        };
        return Ok(flock(file, operation)?);
    };
    let wish = match lock.wish {
        Wish::Shared => libc::F_RDLCK,
        Wish::Exclusive => libc::F_WRLCK,
        Wish::Unlock => libc::F_UNLCK,
    };
    let range =
        libc::flock { l_type: wish as i16, l_whence: libc::SEEK_SET as i16, l_start: start, l_len: length, l_pid: 0 };
    let command = match (lock.kind, lock.waits) {
        (Kind::Ofd { .. }, true) => FcntlArg::F_OFD_SETLKW(&range),
        (Kind::Ofd { .. }, false) => FcntlArg::F_OFD_SETLK(&range),
        (_, true) => FcntlArg::F_SETLKW(&range),
        (_, false) => FcntlArg::F_SETLK(&range),
    };
    fcntl(file, command)?;
    Ok(())
}

/// Opens the path that it is sent, and answers with its thread's id. Then it answers each lock with an errno.
pub fn serve(mut test: Line) {
    let file = open(&test.receive::<PathBuf>().unwrap());
    test.send(&thread_id()).unwrap();
    while let Some(lock) = test.receive() {
        test.send(&errno(take(&file, lock))).unwrap();
    }
}

/// A process that has one file open. It ends when this is dropped.
pub struct Locker {
    process: Process,
    thread: u32,
    line: Line,
}

impl Locker {
    pub fn start(path: &Path) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let process = processes::start(&Role::Locker, OwnedFd::from(theirs));
        let mut line = Line::new(ours);
        line.send(&path).unwrap();
        Self { process, thread: line.receive().expect("the locker opens its file"), line }
    }

    /// Returns the errno, if it fails.
    pub fn try_to(&mut self, wish: Wish, kind: Kind) -> Option<i32> {
        self.line.send(&Lock { kind, wish, waits: false }).unwrap();
        self.answer()
    }

    /// Returns once the process waits for the lock.
    pub fn wait_for(&mut self, wish: Wish, kind: Kind) {
        self.line.send(&Lock { kind, wish, waits: true }).unwrap();
        wait_until("the process to wait for its lock", || self.is_waiting());
    }

    pub fn is_waiting(&self) -> bool {
        waits_in(self.thread, &[libc::SYS_flock, libc::SYS_fcntl])
    }

    pub fn answer(&mut self) -> Option<i32> {
        self.line.receive().expect("the locker answers")
    }

    pub fn kill(self) {
        self.process.signal(Signal::KILL);
        wait_until("the killed process to end", || self.process.has_ended());
    }
}
