//! The one process of a cluster that stays outside its namespaces. It starts them, waits until
//! they end or the owner's pipe closes, and then removes all that the cluster left behind.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{NEW_NAMESPACES, Role, command_line};
use crate::state::State;
use crate::{Cmd, files, loops, pki, wait_until};

/// Less than mkfs takes, so we see a volume's file before it is deleted. A look reads one file.
const WATCH_INTERVAL: Duration = Duration::from_millis(5);

/// Enough for every cluster of a few test runs.
const SAVED_CLUSTERS: usize = 20;

pub(super) fn run(state: &State) -> Result<()> {
    // A Ctrl-C at the owner's terminal must not reach us.
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    if let Err(error) = supervise(state) {
        eprintln!("error: {error:#}");
    }
    tear_down(state)
}

fn supervise(state: &State) -> Result<()> {
    fs::copy("/proc/self/exe", state.helper())?;
    pki::create(state)?;
    let mut namespaces = Cmd::new("unshare")
        .args(NEW_NAMESPACES)
        .args(command_line(state, Role::ControlPlane))
        .log_to(state.log("control-plane"))
        .spawn()?;

    // Until PID 1 has recorded itself, there is no sure way to end it.
    wait_until("the cluster's PID 1", || Ok(state.init().is_ok() || !namespaces.is_running()))?;

    let mut watcher = loops::Watcher::default();
    let mut tethered = true;
    while namespaces.is_running() {
        if state.spec.disk.is_none()
            && let Err(error) = watcher.catch_up(state)
        {
            eprintln!("cannot follow loop devices: {error:#}");
        }
        // The owner never writes, so any event on stdin means that it has let go.
        let stdin = std::io::stdin();
        let mut tether = [PollFd::new(&stdin, PollFlags::IN)];
        let watched = &mut tether[..usize::from(tethered)];
        if poll(watched, Some(&Timespec::try_from(WATCH_INTERVAL)?)) == Ok(1) {
            if !state.kept().exists() {
                return state.init().map_or(Ok(()), |init| init.kill());
            }
            tethered = false;
        }
    }
    Ok(())
}

/// Ends a cluster. The supervisor and the owner may both call this, so either can do without the
/// other: the first does the work, and the second waits for it.
pub(crate) fn tear_down(state: &State) -> Result<()> {
    let Ok(dir) = File::open(&state.dir) else {
        return Ok(());
    };
    dir.lock()?;
    if !state.dir.exists() {
        return Ok(());
    }
    if let Ok(init) = state.init() {
        init.kill()?;
    }
    if let Err(error) = save_logs(state) {
        eprintln!("cannot save the cluster's logs: {error:#}");
    }
    for node in state.nodes() {
        loops::release(&node)?;
        loops::release_disk(&node)?;
    }
    files::remove_tree(&state.dir)
}

pub(crate) fn saved_logs(state: &State) -> PathBuf {
    let name = state.dir.file_name().unwrap_or_default();
    state.spec.log_archive.join(name)
}

/// Logs are always saved: an owner that is killed or shares its cluster cannot report a failure.
fn save_logs(state: &State) -> Result<()> {
    let destination = saved_logs(state);
    fs::create_dir_all(&destination)?;
    let copy = |from: &Path, to: &Path| Cmd::new("cp").arg("-RT").args([from, to]).run();
    copy(&state.dir.join("log"), &destination)?;
    for node in state.nodes() {
        let pods = node.var_log().join("pods");
        if pods.exists() {
            copy(&pods, &destination.join(format!("{}-pods", node.name)))?;
        }
    }
    let mut saved = files::list(&state.spec.log_archive);
    saved.sort_by_cached_key(|dir| dir.metadata().and_then(|m| m.modified()).ok());
    let mut oldest = saved.iter().rev().skip(SAVED_CLUSTERS);
    oldest.try_for_each(|dir| files::remove_tree(dir))
}
