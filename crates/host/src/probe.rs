//! Asking a mount whether it works, without waiting for one that hangs.

use std::{collections::BTreeSet, os::fd::OwnedFd, sync::mpsc, thread, time::Duration};

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::DeviceNumber;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vitality {
    Alive,
    /// It has not answered in time. Slow is not dead.
    Slow,
    /// Its daemon is gone, or its server no longer knows it.
    Dead,
}

/// The filesystems that a probe is waiting for. Each ties up one thread at most.
static ASKED: Mutex<BTreeSet<(u32, u32)>> = Mutex::new(BTreeSet::new());

pub fn vitality(mount: OwnedFd, device: DeviceNumber, patience: Duration) -> Vitality {
    let key = (device.major, device.minor);
    if !ASKED.lock().insert(key) {
        return Vitality::Slow;
    }
    let (answer, answered) = mpsc::channel();
    thread::spawn(move || {
        let outcome = rustix::fs::fstatfs(&mount).map(drop);
        drop(mount);
        ASKED.lock().remove(&key);
        let _ = answer.send(outcome);
    });
    match answered.recv_timeout(patience) {
        Ok(Err(Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE)) => Vitality::Dead,
        Ok(_) => Vitality::Alive,
        Err(_) => Vitality::Slow,
    }
}
