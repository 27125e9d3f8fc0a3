//! When a client crashes. It has a number of steps to live, and each place where it can crash uses some up.
//! The rare places use more, so that the many lookups do not get nearly all the crashes.

use std::{
    fmt::Display,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use rustix::process::{Signal, getpid, kill_process};

use crate::journal::Journal;

/// The steps that each kind of place uses.
pub const LOOK: u64 = 1;
pub const CHANGE: u64 = 5;
pub const HALFWAY: u64 = 15;

pub struct Fate {
    pub journal: Journal,
    life: Option<u64>,
    used: AtomicU64,
}

impl Fate {
    pub fn new(journal: Journal, life: Option<u64>) -> Self {
        Self { journal, life, used: AtomicU64::new(0) }
    }

    pub fn pass(&self, steps: u64, place: impl Display) {
        let used = self.used.fetch_add(steps, Ordering::Relaxed) + steps;
        if self.life.is_some_and(|life| used > life) {
            self.journal.note_crash(place);
            kill_process(getpid(), Signal::KILL).unwrap();
            loop {
                thread::park();
            }
        }
    }
}
