//! Filesystems that the node's kernel mounts itself, such as NFS. They need no helper.

use std::{
    io,
    net::{TcpStream, ToSocketAddrs},
    path::Path,
    time::Duration,
};

use api::{node_exports::PORT, remote_filesystem::KernelMount};
use host::{
    Context,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    namespace,
    probe::Vitality,
};

use crate::healing::pass::vitality;

/// Less than TCP takes to try again.
const CONNECT_DEADLINE: Duration = Duration::from_millis(900);

/// The kernel's mount, which is made if it `may_mount` and there is none that lives. One that is slow stays.
pub(super) fn live_mount(
    spec: &KernelMount,
    may_mount: bool,
    directory: &Path,
    mounts: &mut Vec<Mount>,
    problem: &mut Option<String>,
) -> host::Result<Option<Mount>> {
    let find = |mounts: &[Mount]| {
        let ours = mounts.iter().rev().filter(|mount| mount.point.parent() == Some(directory));
        ours.filter_map(|mount| Some((mount.clone(), vitality(mount)?)))
            .find(|(_, vitality)| *vitality != Vitality::Dead)
    };
    let mut found = find(mounts);
    if found.is_none() && may_mount {
        *problem = mount(spec, directory).err().map(|error| error.to_string());
        *mounts = mountinfo::read()?;
        found = find(mounts);
    }
    if found.as_ref().is_some_and(|(_, vitality)| *vitality == Vitality::Slow) {
        *problem = Some(format!("{} is slow to answer; check the server", spec.source));
    }
    Ok(found.map(|(mount, _)| mount))
}

/// Mounts it at a new directory in `directory`.
fn mount(spec: &KernelMount, directory: &Path) -> host::Result<()> {
    let mut options = spec.options.clone();
    if spec.kind.starts_with("nfs") {
        // Otherwise a new mount would share the stale one's superblock.
        options.insert(0, "nosharecache".into());
        let given = |key: &str| {
            spec.options.iter().flat_map(|entry| entry.split(',')).find_map(|option| option.strip_prefix(key))
        };
        // The kernel resolves no names; that is mount.nfs's part.
        let host = given("addr=").or(spec.server()).ok_or_else(|| io::Error::other("write it as host:/path"));
        let port = given("port=").and_then(|port| port.parse().ok()).filter(|port| *port != 0).unwrap_or(PORT);
        let resolve =
            || host.and_then(|host| (host, port).to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound.into()));
        // Among the node's files, our C library would load the node's resolver plug-ins.
        let address = namespace::within(Path::new("/proc/self/ns/mnt"), resolve)?;
        let address = address.context(|| format!("find the server of {}", spec.source))?;
        options.push(format!("addr={}", address.ip()));
        // The kernel would wait two minutes on a connection that began before its Service had rules.
        if spec.kind == "nfs4" && given("proto=rdma").or(given("rdma")).is_none() {
            TcpStream::connect_timeout(&address, CONNECT_DEADLINE).context(|| format!("reach {address}"))?;
        }
    }
    let mounted = Detached::of_type(&spec.kind, Path::new(&spec.source), &[], &MountOptions::parse(&options))?;
    std::fs::create_dir_all(directory).context(|| format!("make {}", directory.display()))?;
    let point =
        (1..).map(|number| directory.join(format!("kernel.{number}"))).find(|point| !taken(point)).unwrap_or_default();
    mount::make_point(&point)?;
    mounted.attach(&point)
}

/// Does not look inside, where a stale mount would fail or hang.
fn taken(point: &Path) -> bool {
    mountinfo::at(point).is_ok_and(|mount| mount.is_some())
}
