//! Asking a mount whether it works, without waiting for one that hangs. A thread makes the call,
//! and each filesystem gets one such thread at a time.

use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rustix::io::Errno;

use crate::{DeviceNumber, filesystem::Usage};

/// What `statfs` has returned, if it has.
pub type Answer = Option<Result<Usage, Errno>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    Alive,
    /// It has not answered in time. Slow is not dead.
    Slow,
    /// Its daemon is gone, or its server no longer knows it.
    Dead,
}

/// The filesystems that a probe is waiting for, and since when. Each ties up one thread at most.
static ASKED: Mutex<BTreeMap<(u32, u32), Instant>> = Mutex::new(BTreeMap::new());
static ANSWERED: Condvar = Condvar::new();

pub fn liveness(mount: OwnedFd, device: DeviceNumber, timeout: Duration) -> Liveness {
    Liveness::of(&ask(mount, device, timeout))
}

impl Liveness {
    pub fn of(answer: &Answer) -> Self {
        match answer {
            Some(Err(Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE)) => Self::Dead,
            Some(_) => Self::Alive,
            None => Self::Slow,
        }
    }
}

pub fn usage(mount: OwnedFd, device: DeviceNumber, timeout: Duration) -> Option<Usage> {
    ask(mount, device, timeout)?.ok()
}

/// For how long a probe of this filesystem has gone unanswered.
pub fn unanswered_for(device: DeviceNumber) -> Duration {
    ASKED.lock().get(&(device.major, device.minor)).map_or(Duration::ZERO, Instant::elapsed)
}

/// `None` if this call, or an earlier one to the same filesystem, has not returned within `timeout`.
pub fn ask(mount: OwnedFd, device: DeviceNumber, timeout: Duration) -> Answer {
    let key = (device.major, device.minor);
    let mut asked = ASKED.lock();
    while let Some(since) = asked.get(&key).copied() {
        if ANSWERED.wait_until(&mut asked, since + timeout).timed_out() {
            return None;
        }
    }
    asked.insert(key, Instant::now());
    drop(asked);
    let (answer, answered) = mpsc::channel();
    thread::spawn(move || {
        let outcome = rustix::fs::fstatvfs(&mount).map(Usage::from);
        drop(mount);
        ASKED.lock().remove(&key);
        ANSWERED.notify_all();
        let _ = answer.send(outcome);
    });
    answered.recv_timeout(timeout).ok()
}
