//! A guest as a cluster's node. Its disks are files in the node's directory, and last until the
//! cluster ends. qemu runs under a PID 1 of its own, whose end is the power cut.

use std::fs;

use anyhow::{Result, ensure};

use super::machine::{self, DISKS, Machine, shell_words};
use crate::helper::{self, Role};
use crate::network::BRIDGE;
use crate::state::{NodeState, State};
use crate::tools::Kit;
use crate::{Cmd, files, wait_for};

/// These plugins would create /opt/containerd and /etc/cni on the machine.
const UNPACKER_CONFIG: &str = r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]
"#;

/// Makes the node's disks, with the cluster's images on them, and its port on the bridge.
pub(crate) fn create(state: &State, node: &NodeState) -> Result<()> {
    let machine = machine(state, node);
    let job = helper::command_line(state, Role::GuestNode).into_iter().chain([node.name.clone().into()]);
    let path = shell_words([["PATH".into(), crate::tools::search_path()].join("=".as_ref())]);
    // Collecting garbage less often spares the emulated processors.
    files::write(&machine.job, [&b"export GOGC=400"[..], &path, b"\nexec", &shell_words(job)].concat())?;
    unpack_images(state, node)?;
    machine.make_disks(Some(&node.disk()))?;
    files::remove_tree(&node.disk())?;
    let port = format!("tuntap add {0} mode tap\nlink set {0} master {BRIDGE} up", node.name);
    state.command("ip").args(["-batch", "-"]).stdin(port).run().map(drop)
}

/// Runs qemu until the guest ends. The caller is the node's PID 1, on the cluster's network.
pub(crate) fn run(state: &State, node: &NodeState) -> Result<()> {
    let qemu = (machine(state, node).qemu(&Kit::locate(state.spec.platform.kernel)))
        .args(machine::share(&state.dir))
        .args(["-netdev", &format!("tap,id=eth0,ifname={},script=no,downscript=no", node.name)])
        .args(["-device", "virtio-net-pci,netdev=eth0,romfile="]);
    let mut qemu = qemu.log_to(state.log(&node.name)).spawn_daemon()?;
    let status = qemu.wait()?;
    ensure!(status.success(), "qemu failed ({status})");
    Ok(())
}

fn machine(state: &State, node: &NodeState) -> Machine {
    Machine {
        processors: 2,
        memory_mib: 3072,
        disks: DISKS.map(|(name, _)| node.dir.join(format!("{name}.img"))),
        job: node.dir.join("job"),
        console: state.log(&format!("{}-console", node.name)),
    }
}

/// Fills the node's /var/lib/containerd at the machine's own speed.
fn unpack_images(state: &State, node: &NodeState) -> Result<()> {
    let config = node.dir.join("unpacker.toml");
    files::write(&config, UNPACKER_CONFIG)?;
    let root = node.disk().join("var/lib/containerd");
    fs::create_dir_all(&root)?;
    let run = format!("/run/unpacker-{}", node.name);
    let socket = format!("--address={run}/socket");
    let _containerd = (state.command("containerd").args([&socket, "--state", &run]))
        .args(["--config".as_ref(), config.as_path(), "--root".as_ref(), &root])
        .log_to(state.log(&format!("{}-unpacker", node.name)))
        .spawn()?;
    let ctr = || -> Cmd { state.command("ctr").arg(&socket) };
    wait_for("containerd", || state.command("test").args(["-S", &format!("{run}/socket")]).run().map(Some))?;
    node.load_images(state, ctr)
}
