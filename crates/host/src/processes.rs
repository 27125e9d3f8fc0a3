//! The processes of a container, as its first process sees them. In any other process the list is empty,
//! so nothing here can signal the processes of a node.

use std::{fs, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

use crate::open_files::entry;

/// A thread that is not waiting for a disk stops well within this many milliseconds.
const STOP_MILLISECONDS: u32 = 100;

/// The other live processes of our PID namespace. Empty unless we are its first process.
pub fn all() -> Vec<Pid> {
    if std::process::id() != 1 {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    // A zombie has no program any more.
    let alive = entries.filter(|entry| fs::read_link(entry.path().join("exe")).is_ok());
    alive
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|pid| !pid.is_init())
        .collect()
}

/// Returns whether there was any process to signal.
pub fn signal_all(signal: Signal) -> bool {
    all().into_iter().filter(|pid| kill_process(*pid, signal).is_ok()).count() > 0
}

/// Sends SIGSTOP to all processes, and returns whether each of their threads has stopped soon after.
pub fn stop_all() -> bool {
    let has_stopped = |pid: Pid| {
        let mut threads = fs::read_dir(entry(pid, "task")).into_iter().flatten().flatten();
        threads.all(|thread| {
            fs::read_to_string(thread.path().join("status")).is_ok_and(|status| status.contains("\nState:\tT"))
        })
    };
    signal_all(Signal::STOP);
    for _ in 0..STOP_MILLISECONDS {
        if all().into_iter().all(has_stopped) {
            return true;
        }
        thread::sleep(Duration::from_millis(1));
    }
    false
}

/// In bytes, on files and sockets. The kernel leaves out `send`, `recv` and their relatives.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub read: u64,
    pub written: u64,
}

/// What all processes have read and written so far.
pub fn traffic() -> Traffic {
    let counters: String = all().into_iter().filter_map(|pid| fs::read_to_string(entry(pid, "io")).ok()).collect();
    let sum = |name: &str| counters.lines().filter_map(|line| line.strip_prefix(name)?.parse::<u64>().ok()).sum();
    Traffic { read: sum("rchar: "), written: sum("wchar: ") }
}

/// The bytes that all interfaces of our network namespace have sent so far.
pub fn sent_on_network() -> u64 {
    sent_in(&fs::read_to_string("/proc/net/dev").unwrap_or_default())
}

/// After an interface's name come eight figures on what it has received.
fn sent_in(table: &str) -> u64 {
    table.lines().filter_map(|line| line.split_once(':')?.1.split_whitespace().nth(8)?.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_every_interface_has_sent_is_added_up() {
        let table = "Inter-| Receive | Transmit\n    lo: 7 1 0 0 0 0 0 0 7 1\n  eth0:123456789 2 0 0 0 0 0 0 500 3\n";
        assert_eq!(super::sent_in(table), 507);
    }
}
