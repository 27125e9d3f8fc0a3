//! PID 1 of a node. It covers the machine's /var/lib, /var/log, /srv and /run with the node's own,
//! then runs containerd, kubelet and kube-proxy, and restarts whichever of them ends.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind, mount_bind_recursive, mount_change, mount_move,
    mount_remount, unmount,
};
use rustix::process::Pid;

use super::daemons::{self, RESTART_PAUSE, mount_new};
use super::{MACHINE_PROC, node_config};
use crate::guest::machine::SYSTEM_MOUNT;
use crate::platform::Runtime;
use crate::process::Process;
use crate::state::{NodeState, State};
use crate::{Cmd, files, mounts, network, wait_until};

pub(crate) const KUBELET_PID_FILE: &str = "/run/lab/kubelet.pid";
pub(crate) const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const CNI_RECORDS: &str = "/var/lib/cni";

/// Kubelet writes these for the whole machine, unless it reads the values that it wants. They are
/// in `setupKernelTunables` of its container manager.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

pub(super) fn run(state: &State, node: &NodeState) -> Result<()> {
    // The node's /run is about to hide the machine's /proc, but a working directory stays.
    std::env::set_current_dir(MACHINE_PROC)?;
    mount_kernel_filesystems()?;
    if state.spec.platform.runtime == Runtime::Runc {
        protect_cgroups()?;
    }
    mount_disk(node, &node.disk())?;
    // Bidirectional volume mounts need this. The peer groups are new, so nothing leaves the node.
    let shared = MountPropagationFlags::SHARED | MountPropagationFlags::REC;
    mount_change("/", shared)?;
    rustix::system::sethostname(node.name.as_bytes())?;
    node_config::write(state, node)?;
    // Commands can enter the node from here on, so its own directories must be in place.
    Process::record_self(Path::new("."), &node.init_record())?;
    std::env::set_current_dir("/")?;
    serve(state, node)
}

/// A guest comes with the kernel's filesystems, shared mounts and settings of its own.
pub(super) fn run_in_guest(state: &State, node: &NodeState) -> Result<()> {
    mount_disk(node, Path::new(SYSTEM_MOUNT))?;
    // Otherwise each mount below /var/lib would appear a second time, there.
    unmount(SYSTEM_MOUNT, UnmountFlags::empty())?;
    // kube-proxy exits if connection tracking is not there when it starts.
    Cmd::new("modprobe").args(["--all", "virtio_net", "br_netfilter", "nf_conntrack"]).run()?;
    rustix::system::sethostname(node.name.as_bytes())?;
    fs::create_dir("/run/lab")?;
    node_config::write(state, node)?;
    serve(state, node)
}

fn serve(state: &State, node: &NodeState) -> Result<()> {
    wait_for_path("/sys/class/net/eth0")?;
    network::set_up_node(state, node)?;
    // A full disk or a power cut can leave containerd's record of a pod's network empty. That pod would then
    // neither start nor stop.
    fs::create_dir_all(CNI_RECORDS)?;
    mount_new("tmpfs", CNI_RECORDS)?;

    let mut running = Vec::new();
    let mut launch = |name| start(state, node, name).map(|pid| running.push((pid, name)));
    if node.guest {
        launch(node_config::COMMAND_SERVER)?;
    }
    launch("containerd")?;
    wait_for_path(CONTAINERD_SOCKET)?;
    // Started any earlier, kubelet would back off from the API server, and be ready later.
    wait_for_path(state.api_ready())?;
    launch("kubelet")?;
    launch("kube-proxy")?;
    loop {
        let ended = daemons::reap()?;
        if let Some((pid, name)) = running.iter_mut().find(|(pid, _)| *pid == ended) {
            eprintln!("{name} ended; restarting it");
            std::thread::sleep(RESTART_PAUSE);
            *pid = start(state, node, name)?;
        }
    }
}

fn start(state: &State, node: &NodeState, name: &str) -> Result<Pid> {
    let daemon = node_config::daemon(state, node, name);
    let pid = daemons::start(state, &format!("{}-{name}", node.name), daemon)?;
    let record = format!("/run/lab/{name}.pid");
    files::write(Path::new(&record), pid.as_raw_nonzero().to_string())?;
    Ok(pid)
}

fn wait_for_path(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    wait_until(&path.to_string_lossy(), || Ok(path.exists()))
}

fn mount_kernel_filesystems() -> Result<()> {
    mount_new("proc", "/proc")?;
    mount_new("tmpfs", "/run")?;

    // Only a new sysfs shows this namespace's links. Kubelet still needs the machine's cgroups.
    fs::create_dir_all("/run/lab/sys")?;
    mount_new("sysfs", "/run/lab/sys")?;
    mount_bind_recursive("/sys/fs", "/run/lab/sys/fs")?;
    mount_move("/run/lab/sys", "/sys")?;
    // crun refuses a machine that mounts both versions of cgroups.
    let second_version = Path::new("/sys/fs/cgroup/unified");
    if second_version.join("cgroup.controllers").exists() {
        unmount(second_version, UnmountFlags::DETACH)?;
    }

    for (name, value) in KUBELET_SYSCTLS {
        let stand_in = Path::new("/run/lab/sysctl").join(name);
        files::write(&stand_in, value)?;
        mount_bind(&stand_in, format!("/proc/sys/{name}"))
            .with_context(|| format!("cannot cover the sysctl {name}"))?;
    }
    Ok(())
}

/// runc has no switch that keeps it from making cgroups. This changes only the node's own mounts.
fn protect_cgroups() -> Result<()> {
    for mount in mounts::parse(&fs::read_to_string("/proc/self/mountinfo")?)? {
        // The table also lists the mounts that the node's /sys hides.
        let is_visible = mount.target.join("cgroup.procs").exists();
        if mount.target.starts_with("/sys/fs/cgroup") && is_visible {
            mount_remount(&mount.target, MountFlags::BIND | MountFlags::RDONLY, "")
                .with_context(|| format!("cannot make {} read-only", mount.target.display()))?;
        }
    }
    Ok(())
}

fn mount_disk(node: &NodeState, disk: &Path) -> Result<()> {
    for (source, target) in
        [(disk.join("var/lib"), "/var/lib"), (disk.join("srv"), "/srv"), (node.var_log(), "/var/log")]
    {
        fs::create_dir_all(&source)?;
        mount_bind(&source, target).with_context(|| format!("cannot mount the node's {target}"))?;
    }
    Ok(())
}
