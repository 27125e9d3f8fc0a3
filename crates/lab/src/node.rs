//! A node, as its cluster's owner drives it. A node is a set of namespaces on this machine's
//! kernel, or a guest. Either way it has a PID 1 on the machine, and it runs as long as that does.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, RenameFlags};

use crate::helper::{self, KUBELET_PID_FILE, Role};
use crate::network::{API_SERVICE_ADDRESS, BRIDGE};
use crate::state::{NodeState, State};
use crate::{Cmd, LoopDevice, Mount, loops, mounts, wait_for, wait_until};

#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) cluster: State,
    pub(crate) own: NodeState,
}

impl Node {
    pub fn name(&self) -> &str {
        &self.own.name
    }

    pub fn is_running(&self) -> bool {
        self.own.init().is_ok()
    }

    /// A command on the node, run from its root directory, with the administrator's kubeconfig.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        let init = self.own.init().map(|init| init.pid);
        let command = if self.own.guest {
            let [helper, role @ ..] = helper::command_line(&self.cluster, Role::RemoteClient);
            Cmd::inside(init, Path::new("/"), helper).args(role).arg(self.name()).launching(program)
        } else {
            Cmd::inside(init, Path::new("/"), program)
        };
        self.cluster.as_admin(command)
    }

    /// Runs a program and its arguments on the node, and returns its stdout.
    pub fn run(&self, command: &[&str]) -> Result<String> {
        let (program, args) = command.split_first().context("no program to run")?;
        self.command(program).args(args).run()
    }

    /// Cuts the power: the node's processes, mounts and loop devices go, and its disk stays.
    /// A guest also loses what it had not yet written to its disks.
    pub fn stop(&self) -> Result<()> {
        if let Ok(init) = self.own.init() {
            init.kill()?;
        }
        loops::release(&self.own)
    }

    /// Shuts down the filesystem that is mounted there, which loses what it has not yet written. A power cut also ends
    /// a freeze, which this machine's kernel would keep after the node has stopped. No new freeze can follow.
    pub fn shut_down_filesystem(&self, point: &Path) -> Result<()> {
        // If it has just been unmounted, the path leads to the node's own disk. The thaw fails if nothing was frozen.
        let script = r#"cd "$0" && [ $(stat -c %d .) != $(stat -c %d /srv) ] || exit 1
            xfs_io -x -c shutdown -c thaw .
            ! touch ."#;
        self.command("sh").args(["-c", script]).arg(point).run().map(drop)
    }

    /// Boots a stopped node, and waits until it can run pods.
    pub fn start(&self) -> Result<()> {
        self.power_on()?;
        self.load_images()?;
        self.wait_until_ready()
    }

    /// Makes this node the machine that `other` was, under a new name. Both must be stopped, and have
    /// plain directories.
    pub fn take_disk_of(&self, other: &Node) -> Result<()> {
        ensure!(
            !self.is_running() && !other.is_running() && self.cluster.spec.disk.is_none(),
            "the disk cannot be moved"
        );
        Ok(rustix::fs::renameat_with(CWD, self.own.disk(), CWD, other.own.disk(), RenameFlags::EXCHANGE)?)
    }

    /// Kills kubelet and waits until its successor serves. Pods keep running.
    pub fn restart_kubelet(&self) -> Result<()> {
        let current = || self.run(&["cat", KUBELET_PID_FILE]);
        let old = current()?;
        self.run(&["sh", "-c", &format!("kill -KILL {old}")])?;
        wait_until("a new kubelet", || Ok(current()? != old))?;
        self.wait_until_ready()
    }

    /// The loop devices that are backed by files on this node's disk, deleted files included.
    pub fn loop_devices(&self) -> Result<Vec<LoopDevice>> {
        if self.own.guest && self.is_running() {
            return loops::all_seen_by(self.command("losetup"));
        }
        loops::of_node(&self.own)
    }

    /// An absolute path of the node, as the machine can reach it. A guest's is out of reach.
    pub fn reach(&self, path: &str) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root{path}", self.own.init()?.pid.as_raw_nonzero()).into())
    }

    /// The same for the node's own /proc.
    pub fn proc_dir(&self) -> Result<PathBuf> {
        self.reach("/proc")
    }

    /// The node's mount table, as kubelet sees it. A stopped node has no mounts.
    pub fn mounts(&self) -> Result<Vec<Mount>> {
        let Ok(init) = self.own.init() else {
            return Ok(Vec::new());
        };
        if self.own.guest {
            return mounts::parse(&self.run(&["cat", "/proc/1/mountinfo"])?);
        }
        let path = format!("/proc/{}/mountinfo", init.pid.as_raw_nonzero());
        mounts::parse(&fs::read_to_string(path)?)
    }

    pub(crate) fn power_on(&self) -> Result<()> {
        let name = self.name();
        ensure!(!self.is_running(), "{name} is already running");
        // qemu stays on the cluster's network, where its port on the bridge is.
        let namespaces = helper::NEW_NAMESPACES.into_iter().filter(|flag| !(self.own.guest && *flag == "--net"));
        let role = if self.own.guest { Role::Emulator } else { Role::Node };
        // setsid leaves the node to the cluster's PID 1, so it does not depend on this process.
        (self.cluster.command("setsid"))
            .args(["--fork", "unshare"])
            .args(namespaces)
            .args(helper::command_line(&self.cluster, role))
            .arg(name)
            .log_to(self.cluster.log(name))
            .run()?;
        let init = wait_for(&format!("{name} to boot"), || self.own.init().map(Some))?;
        if self.own.guest {
            return Ok(());
        }

        // The kernel takes its time to remove the link of the node's previous life.
        let ip = || self.cluster.command("ip").arg("link");
        ip().args(["delete", name]).output()?;
        ip().args(["add", name, "master", BRIDGE, "up", "type", "veth"])
            .args(["peer", "name", "eth0", "netns"])
            .arg(helper::network_namespace(init.pid))
            .run()
            .map(drop)
    }

    /// Imports the cluster's image archives that this node has not seen yet.
    pub(crate) fn load_images(&self) -> Result<()> {
        self.wait_for("containerd", || self.run(&["test", "-S", helper::CONTAINERD_SOCKET]))?;
        self.own.load_images(&self.cluster, || self.command("ctr"))
    }

    pub(crate) fn wait_until_ready(&self) -> Result<()> {
        // After a reboot the Node's condition may be stale, so first ask the daemons themselves.
        for (daemon, port) in [("kubelet", 10248), ("kube-proxy", 10256)] {
            let url = format!("http://127.0.0.1:{port}/healthz");
            // Unlike curl, busybox starts quickly in a guest.
            self.wait_for(daemon, || self.run(&["busybox", "timeout", "5", "busybox", "wget", "-qO-", "-Yoff", &url]))?;
        }
        if self.own.guest {
            // kube-proxy is healthy before its first rules are in place, which takes a guest long.
            // A pod that connects in that gap hangs until its own timeout.
            self.wait_for("Services", || self.run(&["busybox", "nc", "-w", "1", API_SERVICE_ADDRESS, "443"]))?;
        }
        self.wait_for("Ready condition", || {
            let node = self.cluster.api().get(&format!("node/{}", self.name()))?;
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            let is_ready = conditions.any(|found| found["type"] == "Ready" && found["status"] == "True");
            let taints = node["spec"]["taints"].to_string();
            let is_tainted = taints.contains("/not-ready") || taints.contains("/unreachable");
            ensure!(is_ready && !is_tainted, "Ready is {is_ready}, and its taints are {taints}");
            Ok(taints)
        })
    }

    /// Waits until `probe` succeeds, but not for a node that has died.
    fn wait_for(&self, what: &str, probe: impl Fn() -> Result<String>) -> Result<()> {
        let what = format!("{}'s {what}", self.name());
        wait_for(&what, || match self.own.init() {
            Ok(_) => probe().map(|_| Some(Ok(()))),
            Err(error) => Ok(Some(Err(error))),
        })?
    }
}
