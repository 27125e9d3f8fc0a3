//! The lab's background processes: the supervisor, the PID 1 of the control plane and of each node,
//! and both ends of a command on a guest. They are roles of one program, which can be any that
//! calls [`dispatch`] first.

mod control_plane;
mod daemons;
mod node_config;
mod node_init;
mod remote;
mod supervisor;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::process::Pid;

use crate::guest;
use crate::process::Process;
use crate::state::State;

pub(crate) use control_plane::{ETCD_DATA, ETCD_PID_FILE};
pub(crate) use node_init::{CONTAINERD_SOCKET, KUBELET_PID_FILE};
pub(crate) use supervisor::{saved_logs, tear_down};

/// The first argument of every helper process.
const MARKER: &str = "--lab-helper";

/// Where the machine's /proc is visible in the control plane's namespaces.
const MACHINE_PROC: &str = "/run/machine-proc";

/// Arguments of unshare(1). It also makes the new mount table private.
pub(crate) const NEW_NAMESPACES: [&str; 7] = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Supervisor,
    ControlPlane,
    Node,
    /// A guest node's PID 1 on the machine, which runs qemu.
    Emulator,
    /// A guest node's PID 1 in the guest.
    GuestNode,
    RemoteClient,
    RemoteServer,
}

/// If the lab started this process as a helper, plays that role and exits. Otherwise returns.
pub fn dispatch() {
    let mut args = std::env::args_os().skip(1);
    if args.next().is_none_or(|first| first != MARKER) {
        return;
    }
    let status = play(&args.collect::<Vec<_>>()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    });
    std::process::exit(status.into());
}

/// Returns the exit status.
fn play(args: &[OsString]) -> Result<u8> {
    let [role, dir, rest @ ..] = args else {
        bail!("a role needs a cluster: {args:?}");
    };
    let state = State::open(Path::new(dir))?;
    let node = || state.node(&rest.first().context("this role needs a node")?.to_string_lossy());
    match &*role.to_string_lossy() {
        "Supervisor" => supervisor::run(&state),
        "RemoteClient" => return remote::client::run(&node()?, rest[1..].to_vec()),
        "RemoteServer" | "GuestNode" if !guest::is_inside() => bail!("this role only runs in a guest"),
        "RemoteServer" => remote::server::run(),
        // The other roles mount over /run and /var/lib, which must never happen to the machine.
        _ if !rustix::process::getpid().is_init() => bail!("this role only runs as a namespace's PID 1"),
        "ControlPlane" => control_plane::run(&state),
        "Node" => node_init::run(&state, &node()?),
        "GuestNode" => node_init::run_in_guest(&state, &node()?),
        "Emulator" => {
            let node = node()?;
            Process::record_self(Path::new(MACHINE_PROC), &node.init_record())?;
            guest::node::run(&state, &node)
        }
        _ => bail!("unknown role {args:?}"),
    }?;
    Ok(0)
}

/// The program and arguments that start a role.
pub(crate) fn command_line(state: &State, role: Role) -> [OsString; 4] {
    let program = state.helper().into();
    let role = format!("{role:?}").into();
    [program, MARKER.into(), role, state.dir.clone().into()]
}

/// The network namespace of one of the machine's processes, as the control plane can open it.
pub(crate) fn network_namespace(pid: Pid) -> String {
    format!("{MACHINE_PROC}/{}/ns/net", pid.as_raw_nonzero())
}
