//! PID 1 of the cluster. It makes the network and the nodes' disks, and runs etcd, the API server,
//! a proxy for it, the controller manager and the scheduler. If one of them ends unasked, so does the cluster.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::Path;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use super::MACHINE_PROC;
use super::daemons::{self, mount_new};
use crate::network::{self, API_ADDRESS, SERVICE_RANGE};
use crate::process::Process;
use crate::state::{NodeState, State};
use crate::{Cmd, files, tools, wait_for};

pub(crate) const ETCD_DATA: &str = "/run/etcd";
pub(crate) const ETCD_PID_FILE: &str = "/run/etcd.pid";

pub(super) fn run(state: &State) -> Result<()> {
    // First of all, so that whoever ends the cluster can end all that follows.
    Process::record_self(Path::new("/proc"), &state.init_record())?;
    mount_new("tmpfs", "/run")?;
    fs::create_dir(MACHINE_PROC)?;
    rustix::mount::mount_bind_recursive("/proc", MACHINE_PROC)?;
    mount_new("proc", "/proc")?;
    network::set_up_bridge(state)?;
    for node in state.nodes() {
        make_disk(&node, state.spec.disk)?;
    }

    files::write(&state.open_to_nodes(), "")?;

    loop {
        serve(state)?;
        fs::remove_file(state.api_ready())?;
        while state.outage().exists() {
            std::thread::sleep(daemons::RESTART_PAUSE);
        }
    }
}

/// Runs the daemons until an outage is asked for.
fn serve(state: &State) -> Result<()> {
    let mut running = Vec::new();
    let mut start = |name, daemon| daemons::start(state, name, daemon).inspect(|pid| running.push((*pid, name)));
    files::write(Path::new(ETCD_PID_FILE), start("etcd", etcd()?)?.as_raw_nonzero().to_string())?;
    wait_for("etcd", || Ok(Some(TcpStream::connect("127.0.0.1:2379")?)))?;
    start("kube-apiserver", api_server(state))?;
    start("kubectl-proxy", Cmd::new("kubectl").args(["proxy", "--unix-socket"]).arg(state.api().0))?;
    wait_for("the API server", || state.api().stream("/readyz").map(Some))?;
    start("kube-controller-manager", controller_manager(state))?;
    start("kube-scheduler", scheduler(state))?;
    files::write(&state.api_ready(), "")?;

    while !running.is_empty() {
        let ended = daemons::reap()?;
        if let Some((_, name)) = running.extract_if(.., |(pid, _)| *pid == ended).next() {
            ensure!(state.outage().exists(), "{name} ended");
        } else {
            continue;
        }
        running.iter().try_for_each(|(pid, _)| rustix::process::kill_process(*pid, Signal::KILL))?;
    }
    Ok(())
}

fn make_disk(node: &NodeState, size: Option<u64>) -> Result<()> {
    fs::create_dir_all(node.disk())?;
    let Some(size) = size else {
        return Ok(());
    };
    let image = node.disk_image();
    File::create(&image)?.set_len(size)?;
    let format = Cmd::new("mkfs.ext4").args(["-q", "-T", "default", "-E", "lazy_journal_init"]);
    format.arg(&image).run()?;
    // A new sparse file reads as zeroes, so the inode tables need no initialising.
    let mount = || Cmd::new("mount").args(["-o", "loop,noinit_itable"]).args([&image, &node.disk()]).run();
    // Another cluster's agent may remove the free loop device that mount has chosen.
    mount().or_else(|_| mount()).map(drop)
}

/// Its data is in memory, where an fsync costs nothing.
fn etcd() -> Result<Cmd> {
    Ok(Cmd::new("etcd")
        .args(["--data-dir", ETCD_DATA])
        // A lone member still waits out an election, 1 s by default.
        .args(["--heartbeat-interval=20", "--election-timeout=100"])
        // etcd 3.4 wants this on arm64, and ignores it on amd64.
        .env("ETCD_UNSUPPORTED_ARCH", tools::architecture()?))
}

fn api_server(state: &State) -> Cmd {
    let files = [
        ("--client-ca-file", "ca.crt"),
        ("--tls-cert-file", "api.crt"),
        ("--tls-private-key-file", "api.key"),
        ("--kubelet-client-certificate", "admin.crt"),
        ("--kubelet-client-key", "admin.key"),
        ("--service-account-key-file", "tokens.key"),
        ("--service-account-signing-key-file", "tokens.key"),
    ];
    tools::kubernetes_daemon(state.spec.platform.kubernetes, "kube-apiserver")
        .args(files.map(|(flag, file)| format!("{flag}={}", state.pki(file))))
        .args(["--advertise-address", API_ADDRESS])
        .args(["--service-cluster-ip-range", SERVICE_RANGE])
        .args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--allow-privileged",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc",
            // Streaming lists depend on progress reports that Debian's etcd 3.4 cannot give.
            "--feature-gates=WatchList=false",
        ])
}

fn controller_manager(state: &State) -> Cmd {
    api_client(state, "kube-controller-manager")
        .args(["--root-ca-file", &state.pki("ca.crt")])
        .arg("--service-account-private-key-file")
        .arg(state.pki("tokens.key"))
        // At the default of 20 requests a second, a burst of claims would only measure that limit.
        .args(["--kube-api-qps=500", "--kube-api-burst=1000"])
        // Otherwise it creates a directory under the machine's /usr.
        .arg("--flex-volume-plugin-dir=/run/flex-volumes")
}

/// The scheduler can try a pod again before its own cache has heard that the pod's claim is bound (kubernetes#93552).
/// If nothing else then changes, the pod by default waits five minutes, which is longer than a test does.
fn scheduler(state: &State) -> Cmd {
    api_client(state, "kube-scheduler").arg("--pod-max-in-unschedulable-pods-duration=30s")
}

fn api_client(state: &State, program: &str) -> Cmd {
    tools::kubernetes_daemon(state.spec.platform.kubernetes, program)
        .args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"])
        .arg(state.kubeconfig("admin"))
}
