//! Other processes' mount namespaces: working inside one, and seeing what each has mounted.
//! A thread enters a namespace and ends there, so the rest of the process never changes its own.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    mount::{MountPropagationFlags, mount_change},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use crate::{
    Context, DeviceNumber, Result,
    mount::{self, Detached},
    mountinfo::{self, Mount},
    open_files::{self, entry},
    sys,
};

/// Where OpenShift pins the mount namespace of kubelet and CRI-O, if it hides their mounts from the node's
/// other processes. The node's own mounts show there too.
const KUBENS: &str = "run/kubens/mnt";
/// `NSFS_MAGIC` in linux/magic.h.
const NSFS: u32 = 0x6e73_6673;

/// Runs `work` on a thread of its own in the mount namespace that `link` names, such as
/// `/proc/1/ns/mnt`. Every absolute path there is that namespace's, programs' paths included. The
/// working directory is our own /proc.
pub fn within<T: Send>(link: &Path, work: impl FnOnce() -> T + Send) -> Result<T> {
    let enter = || {
        let namespace = File::open(link)?;
        let processes = File::open("/proc")?;
        sys::unshare_directories()?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        rustix::process::fchdir(processes)?;
        std::io::Result::Ok(work())
    };
    let outcome = std::thread::scope(|scope| scope.spawn(enter).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context(|| format!("enter {}", link.display()))
}

/// Runs `work` on a thread of its own, which alone has `mount` at `point`, as have the programs that it starts. So no
/// death leaves the mount behind. Whatever is unmounted elsewhere meanwhile is unmounted there too.
pub(crate) fn with_own_mount<T: Send>(
    mount: Detached,
    point: &Path,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let run = || {
        let enter = || {
            sys::unshare_mounts()?;
            Ok::<_, std::io::Error>(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
        };
        enter().context(|| "enter a new mount namespace")?;
        mount.attach(point)?;
        let outcome = work();
        mount::detach(point).and(outcome)
    };
    std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `work` where kubelet's mounts and the node's are seen. `host_root` is where we find the node's `/`.
pub fn on_host<T: Send>(host_root: &Path, work: impl FnOnce() -> T + Send) -> Result<T> {
    if host_root == Path::new("/") {
        return within(Path::new("/proc/self/ns/mnt"), work);
    }
    let pinned = host_root.join(KUBENS);
    // Its unit makes a plain file first, and leaves that behind when it stops.
    let is_pinned = rustix::fs::statfs(&pinned).is_ok_and(|found| found.f_type as u32 == NSFS);
    within(&if is_pinned { pinned } else { host_root.join("proc/1/ns/mnt") }, work)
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
    for pid in open_files::processes()? {
        if let Some(identity) = identity_of(pid).filter(|found| !own.contains(found)) {
            members.entry(identity).or_default().push(pid);
        }
    }
    let table = |pid: &Pid| mountinfo::parse(&fs::read(entry(*pid, "mountinfo")).ok()?).ok();
    let describe = |(identity, processes): (PathBuf, Vec<Pid>)| {
        Some(Namespace { mounts: processes.iter().find_map(table)?, identity, processes })
    };
    Ok(members.into_iter().filter_map(describe).collect())
}

fn identity_of(pid: Pid) -> Option<PathBuf> {
    fs::read_link(entry(pid, "ns/mnt")).ok()
}

impl Namespace {
    /// The UID of the pod and the name of the container whose namespace this is. Kubelet gives each
    /// container a file from `pods/UID/containers/NAME`.
    pub fn container(&self) -> Option<(&str, &str)> {
        self.mounts.iter().find_map(|mount| {
            let parts: Vec<&str> = mount.root.to_str()?.rsplit('/').collect();
            let [_, name, "containers", pod, "pods", ..] = parts[..] else { return None };
            Some((pod, name))
        })
    }

    pub fn has(&self, process: Pid) -> bool {
        self.processes.contains(&process)
    }

    /// Whether a container runtime is still setting the namespace up, so that its root is still the calling thread's.
    pub fn is_being_created(&self) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        self.processes.iter().any(|pid| identity(&entry(*pid, "root")) == identity(Path::new("/")))
    }

    /// Runs `work` inside, as [`within`] does. `None` if the namespace has ended.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Option<T> {
        let held = |pid: &Pid| {
            let file = File::open(entry(*pid, "ns/mnt")).ok()?;
            let link = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
            // The process may have ended, and its id may have been reused.
            if fs::read_link(&link).ok()? == self.identity { Some((file, link)) } else { None }
        };
        let (_file, link) = self.processes.iter().find_map(held)?;
        within(&link, work).ok()
    }

    /// The names of its processes that have a file of these filesystems open or mapped, or work in one.
    pub fn users_of(&self, devices: &[DeviceNumber]) -> Vec<String> {
        self.processes
            .iter()
            .filter(|pid| open_files::access(**pid, devices).is_some())
            .filter_map(|pid| Some(fs::read_to_string(entry(*pid, "comm")).ok()?.trim().to_owned()))
            .collect()
    }

    /// Kills the processes that are still in the namespace.
    pub fn kill(&self) {
        // Take hold of a process before checking it, so that a reused id cannot be hit.
        let hold = |pid: &Pid| -> Option<OwnedFd> {
            let process = pidfd_open(*pid, PidfdFlags::empty()).ok()?;
            if identity_of(*pid)? == self.identity { Some(process) } else { None }
        };
        for process in self.processes.iter().filter_map(hold) {
            // The process may have ended by itself.
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
    }
}
