//! The processes of a container, as its first one sees them.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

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
