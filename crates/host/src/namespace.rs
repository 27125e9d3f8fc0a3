//! Other processes' mount namespaces: working inside one, and seeing what each has mounted.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::{
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use crate::{
    Context, Result,
    mountinfo::{self, Mount},
    sys,
};

/// Runs `work` on a thread of its own in the mount namespace that `link` names, such as
/// `/proc/1/ns/mnt`. Every path there is that namespace's, programs' paths included.
pub fn within<T: Send>(link: &Path, work: impl FnOnce() -> T + Send) -> Result<T> {
    let enter = || {
        let namespace = File::open(link)?;
        sys::unshare_directories()?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        std::io::Result::Ok(work())
    };
    let outcome = std::thread::scope(|scope| scope.spawn(enter).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context(|| format!("enter {}", link.display()))
}

/// A mount namespace other than the calling thread's and its process's, with the processes in it.
pub struct Namespace {
    pub mounts: Vec<Mount>,
    identity: PathBuf,
    processes: Vec<Pid>,
}

/// Processes that end while we look are left out.
pub fn others() -> Result<Vec<Namespace>> {
    let read = |who: &str| fs::read_link(format!("/proc/{who}/ns/mnt")).context(|| "find our mount namespace");
    let own = [read("self")?, read("thread-self")?];
    let mut members: BTreeMap<PathBuf, Vec<Pid>> = BTreeMap::new();
    for entry in fs::read_dir("/proc").context(|| "list the processes")?.flatten() {
        let pid = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some((pid, identity)) =
            pid.and_then(|pid| Some((pid, identity_of(pid)?))).filter(|(_, found)| !own.contains(found))
        {
            members.entry(identity).or_default().push(pid);
        }
    }
    let table = |pid: &Pid| mountinfo::parse(&fs::read(format!("/proc/{}/mountinfo", pid.as_raw_nonzero())).ok()?).ok();
    let describe = |(identity, processes): (PathBuf, Vec<Pid>)| {
        Some(Namespace { mounts: processes.iter().find_map(table)?, identity, processes })
    };
    Ok(members.into_iter().filter_map(describe).collect())
}

fn identity_of(pid: Pid) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{}/ns/mnt", pid.as_raw_nonzero())).ok()
}

impl Namespace {
    /// Kills the processes that are still in the namespace.
    pub fn kill(&self) {
        // Take hold of a process before checking it, so that a reused id cannot be hit.
        let hold = |pid: &Pid| -> Option<OwnedFd> {
            let process = pidfd_open(*pid, PidfdFlags::empty()).ok()?;
            (identity_of(*pid)? == self.identity).then_some(process)
        };
        for process in self.processes.iter().filter_map(hold) {
            // It may have ended by itself.
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
    }
}
