//! The lab's background processes: the supervisor, and the PID 1 of the control plane and of each
//! node. They are roles of one program, which can be any that calls [`dispatch`] first.

mod control_plane;
mod daemons;
mod node_config;
mod node_init;
mod supervisor;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::process::Pid;

use crate::state::State;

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
}

/// If the lab started this process as a helper, plays that role and exits. Otherwise returns.
pub fn dispatch() {
    let mut args = std::env::args_os().skip(1);
    if args.next().is_none_or(|first| first != MARKER) {
        return;
    }
    let args: Vec<_> = args.map(|a| a.to_string_lossy().into_owned()).collect();
    let result = play(&args.iter().map(String::as_str).collect::<Vec<_>>());
    if let Err(error) = &result {
        eprintln!("error: {error:#}");
    }
    std::process::exit(i32::from(result.is_err()));
}

fn play(args: &[&str]) -> Result<()> {
    let open = |dir| State::open(Path::new(dir));
    if let ["Supervisor", dir] = args {
        return supervisor::run(&open(dir)?);
    }
    // The other roles mount over /run and /var/lib, which must never happen to the machine.
    let in_namespaces = rustix::process::getpid().is_init();
    ensure!(in_namespaces, "this role only runs as a namespace's PID 1");
    match args {
        ["ControlPlane", dir] => control_plane::run(&open(dir)?),
        ["Node", dir, name] => {
            let state = open(dir)?;
            node_init::run(&state, &state.node(name)?)
        }
        _ => bail!("unknown role {args:?}"),
    }
}

/// The program and arguments that start a role.
pub(crate) fn command_line(state: &State, role: Role) -> [OsString; 4] {
    let (program, role) = (state.helper().into(), format!("{role:?}").into());
    [program, MARKER.into(), role, state.dir.clone().into()]
}

/// The network namespace of one of the machine's processes, as the control plane can open it.
pub(crate) fn network_namespace(pid: Pid) -> String {
    format!("{MACHINE_PROC}/{}/ns/net", pid.as_raw_nonzero())
}
