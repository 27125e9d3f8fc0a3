//! What both kinds of PID 1 do: mount a /proc and a /run of their own, start daemons, and reap
//! every process that ends. A PID 1 never stops its daemons, because its own end does that.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, WaitOptions};

use crate::Cmd;
use crate::state::State;

/// Like systemd's `RestartSec`, this keeps a daemon that fails at once from taking a whole core.
pub(super) const RESTART_PAUSE: Duration = Duration::from_millis(100);

pub(super) fn mount_new(fs_type: &str, target: &str) -> Result<()> {
    mount(fs_type, target, fs_type, MountFlags::empty(), None)
        .with_context(|| format!("cannot mount {fs_type} on {target}"))
}

pub(super) fn start(state: &State, log: &str, daemon: Cmd) -> Result<Pid> {
    let child = state.as_admin(daemon).log_to(state.log(log)).spawn_daemon();
    Ok(Pid::from_child(&child?))
}

/// Waits for any child or orphan to end.
pub(super) fn reap() -> Result<Pid> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, _))) => return Ok(pid),
            Ok(None) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("no daemon is left"),
        }
    }
}
