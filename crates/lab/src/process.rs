//! Finding a namespace's PID 1 again from another process. A record holds its id and its start
//! time, so a stale record never leads to a process that has since been given the same id.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::{files, wait::PATIENCE};

pub(crate) struct Process {
    pub pid: Pid,
    pidfd: OwnedFd,
}

impl Process {
    /// Records the calling process as the machine sees it; `proc` is the machine's /proc.
    pub fn record_self(proc: &Path, record: &Path) -> Result<()> {
        let stat = fs::read_to_string(proc.join("self/stat"))?;
        let identity = identity(&stat).context("cannot parse /proc/self/stat")?;
        files::write(record, identity)
    }

    /// The recorded process, if it still runs.
    pub fn find(record: &Path) -> Option<Self> {
        let recorded = fs::read_to_string(record).ok()?;
        let id = recorded.split(' ').next()?;
        let pid = Pid::from_raw(id.parse().ok()?)?;
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        let runs = identity(&stat)? == recorded && !exits_within(&pidfd, Duration::ZERO).ok()?;
        runs.then_some(Self { pid, pidfd })
    }

    /// Kills the process and waits for its end. A PID 1 ends after all others in its namespace.
    pub fn kill(self) -> Result<()> {
        match pidfd_send_signal(&self.pidfd, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => return Err(error.into()),
        }
        let ended = exits_within(&self.pidfd, PATIENCE)?;
        ensure!(ended, "process {:?} survived SIGKILL", self.pid);
        Ok(())
    }
}

/// Fields 1 and 22 of proc_pid_stat(5). The name, field 2, may hold spaces and parentheses.
fn identity(stat: &str) -> Option<String> {
    let (id, _) = stat.split_once(' ')?;
    let (_, from_third) = stat.rsplit_once(") ")?;
    Some(format!("{id} {}", from_third.split(' ').nth(22 - 3)?))
}

pub(crate) fn exits_within(pidfd: &OwnedFd, limit: Duration) -> Result<bool> {
    let start = Instant::now();
    loop {
        let left = Timespec::try_from(limit.saturating_sub(start.elapsed()))?;
        match poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&left)) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}
