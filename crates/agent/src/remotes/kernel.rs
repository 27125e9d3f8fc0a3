//! Filesystems that the node's kernel mounts itself, such as NFS. They need no helper, so the agent makes
//! each generation itself.

use std::{
    io,
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    path::Path,
    time::Duration,
};

use api::{
    Problem,
    node_exports::PORT,
    node_remotes::{RemoteClient, reason},
    remote_filesystem::KernelMount,
};
use host::{
    Context,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    namespace,
    probe::{self, Liveness},
    swap,
};

use super::{UNHEALTHY, generations::KERNEL};
use crate::healing::PROBE_TIMEOUT;

/// A server that takes longer to answer is reported.
const SLOW: Duration = Duration::from_secs(5);
/// Less than TCP takes to try again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(900);

#[derive(Default)]
pub(super) struct KernelState {
    pub(super) live: Option<Mount>,
    /// What keeps new pods from the mount.
    pub(super) problem: Option<Problem>,
    /// Whether that is worth reporting yet.
    pub(super) is_lasting: bool,
    /// The server answers `statfs` with an error. Other calls may work, so this keeps no pod away.
    pub(super) failure: Option<Problem>,
}

/// Finds the kernel's mount for a grant that has one, and makes it if all are dead. A slow mount stays.
/// After mounting, it reads `mounts` again.
pub(super) fn ensure_mounted(
    grant: Option<&RemoteClient>,
    directory: &Path,
    mounts: &mut Vec<Mount>,
) -> host::Result<KernelState> {
    let Some(grant @ RemoteClient { kernel: Some(spec), .. }) = grant else { return Ok(KernelState::default()) };
    let mut found = newest_that_is_not_dead(mounts, directory);
    let mut problem = None;
    if found.is_none() && grant.problem.is_none() {
        problem = mount_new_generation(spec, directory).err().map(|error| Problem::new(UNHEALTHY, error.to_string()));
        *mounts = mountinfo::read()?;
        found = newest_that_is_not_dead(mounts, directory);
    }
    // Our own NFS server is made on demand. Its Service leads nowhere for a moment after it has answered.
    let mut is_lasting = !grant.is_shared_volume();
    let fault = |why, what: String| {
        let problem = Problem::new(why, format!("{} {what}", spec.source));
        Some(problem.with_cure("check the server, and the network from the node to it"))
    };
    let mut failure = None;
    match &found {
        Some((mount, None)) => {
            problem = fault(reason::BACKEND_SLOW, "is slow to answer".into());
            is_lasting = probe::unanswered_for(mount.device) >= SLOW;
        }
        Some((_, Some(Err(errno)))) => failure = fault(reason::BACKEND_FAILING, format!("fails calls: {errno}")),
        _ => {}
    }
    Ok(KernelState { live: found.map(|(mount, _)| mount), problem, is_lasting, failure })
}

/// With its answer to `statfs`, which a network filesystem passes on to its server.
fn newest_that_is_not_dead(mounts: &[Mount], directory: &Path) -> Option<(Mount, probe::Answer)> {
    let generations = mounts.iter().rev().filter(|mount| mount.point.parent() == Some(directory));
    let ask = |mount: &Mount| Some((mount.clone(), probe::ask(swap::open(mount).ok()?, mount.device, PROBE_TIMEOUT)));
    generations.filter_map(ask).find(|(_, answer)| Liveness::of(answer) != Liveness::Dead)
}

fn mount_new_generation(spec: &KernelMount, directory: &Path) -> host::Result<()> {
    let mut options = spec.options.clone();
    if spec.kind.starts_with("nfs") {
        // Otherwise a new mount would share the stale one's superblock.
        options.insert(0, "nosharecache".into());
        let address = resolve_server(spec)?;
        options.push(format!("addr={}", address.ip()));
        let uses_rdma = option(spec, "proto=rdma").is_some() || option(spec, "rdma").is_some();
        // The kernel would wait two minutes on a connection that began before the server's Service had rules.
        if spec.kind == "nfs4" && !uses_rdma {
            TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).context(|| format!("reach {address}"))?;
        }
    }
    let mounted = Detached::of_type(&spec.kind, Path::new(&spec.source), &[], &MountOptions::parse(&options))?;
    std::fs::create_dir_all(directory).context(|| format!("make {}", directory.display()))?;
    let mut points = (1..).map(|number| directory.join(format!("{KERNEL}.{number}")));
    let point = points.find(|point| !is_mounted(point)).unwrap_or_default();
    mount::make_point(&point)?;
    mounted.attach(&point)
}

/// What follows `prefix` in the first mount option that begins with it.
fn option<'a>(spec: &'a KernelMount, prefix: &str) -> Option<&'a str> {
    spec.options.iter().flat_map(|entry| entry.split(',')).find_map(|option| option.strip_prefix(prefix))
}

/// The kernel resolves no names. Elsewhere, mount.nfs does this.
fn resolve_server(spec: &KernelMount) -> host::Result<SocketAddr> {
    let port = option(spec, "port=").and_then(|port| port.parse().ok()).filter(|port| *port != 0).unwrap_or(PORT);
    let resolve = || {
        let host = option(spec, "addr=").or(spec.server()).ok_or_else(|| io::Error::other("write it as host:/path"))?;
        (host, port).to_socket_addrs()?.next().ok_or(io::Error::from(io::ErrorKind::NotFound))
    };
    // Among the node's files, our C library would load the node's resolver plug-ins.
    let address = namespace::within(Path::new("/proc/self/ns/mnt"), resolve)?;
    address.context(|| format!("find the server of {}", spec.source))
}

/// Does not look inside, where a stale mount would fail or hang.
fn is_mounted(point: &Path) -> bool {
    mountinfo::at(point).is_ok_and(|mount| mount.is_some())
}
