//! Asking a mount whether it works, without waiting for one that hangs.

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vitality {
    Alive,
    /// It has not answered in time. Slow is not dead.
    Slow,
    /// Its daemon is gone, or its server no longer knows it.
    Dead,
}

/// The filesystems that a probe is waiting for, and since when. Each ties up one thread at most.
static ASKED: Mutex<BTreeMap<(u32, u32), Instant>> = Mutex::new(BTreeMap::new());
static ANSWERED: Condvar = Condvar::new();

pub fn vitality(mount: OwnedFd, device: DeviceNumber, patience: Duration) -> Vitality {
    match ask(mount, device, patience) {
        Some(Err(Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE)) => Vitality::Dead,
        Some(_) => Vitality::Alive,
        None => Vitality::Slow,
    }
}

pub fn usage(mount: OwnedFd, device: DeviceNumber, patience: Duration) -> Option<Usage> {
    ask(mount, device, patience)?.ok()
}

fn ask(mount: OwnedFd, device: DeviceNumber, patience: Duration) -> Option<Result<Usage, Errno>> {
    let (key, mut asked) = ((device.major, device.minor), ASKED.lock());
    while let Some(since) = asked.get(&key).copied() {
        (!ANSWERED.wait_until(&mut asked, since + patience).timed_out()).then_some(())?;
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
    answered.recv_timeout(patience).ok()
}
