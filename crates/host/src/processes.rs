//! The processes of a container, as its first one sees them.

use std::{fs, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

use crate::open_files::entry;

/// A thread that is not waiting for a disk stops well within this many milliseconds.
const STOP_PATIENCE: u32 = 100;

/// The other live processes of our PID namespace. Empty unless we are its first process.
pub fn all() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten().filter(|_| std::process::id() == 1);
    let alive = entries.filter(|entry| fs::read_link(entry.path().join("exe")).is_ok());
    alive
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|pid| !pid.is_init())
        .collect()
}

/// Returns whether there were any.
pub fn signal_all(signal: Signal) -> bool {
    all().into_iter().filter(|pid| kill_process(*pid, signal).is_ok()).count() > 0
}

/// Sends them SIGSTOP, and returns whether each of their threads has stopped soon after.
pub fn stop_all() -> bool {
    let has_stopped = |pid: Pid| {
        let mut threads = fs::read_dir(entry(pid, "task")).into_iter().flatten().flatten();
        threads
            .all(|thread| fs::read_to_string(thread.path().join("status")).is_ok_and(|it| it.contains("\nState:\tT")))
    };
    signal_all(Signal::STOP);
    for _ in 0..STOP_PATIENCE {
        if all().into_iter().all(has_stopped) {
            return true;
        }
        thread::sleep(Duration::from_millis(1));
    }
    false
}

/// In bytes, on files and sockets alike.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub read: u64,
    pub written: u64,
}

/// What they have read and written so far.
pub fn traffic() -> Traffic {
    let counters: String = all().into_iter().filter_map(|pid| fs::read_to_string(entry(pid, "io")).ok()).collect();
    let sum = |name: &str| counters.lines().filter_map(|line| line.strip_prefix(name)?.parse::<u64>().ok()).sum();
    Traffic { read: sum("rchar: "), written: sum("wchar: ") }
}
