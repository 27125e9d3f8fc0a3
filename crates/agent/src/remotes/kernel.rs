//! Filesystems that the node's kernel mounts itself, such as NFS. They need no helper.

use std::{io, net::ToSocketAddrs, path::Path};

use api::remote_filesystem::KernelMount;
use host::{
    Context,
    mount::{self, Detached},
    mount_options::MountOptions,
    namespace,
};

/// Mounts it at a new directory in `directory`.
pub(super) fn mount(spec: &KernelMount, directory: &Path) -> host::Result<()> {
    let mut options = spec.options.clone();
    if spec.kind.starts_with("nfs") {
        // Otherwise a new mount would share the stale one's superblock.
        options.insert(0, "nosharecache".into());
        // The kernel resolves no names; that is mount.nfs's part.
        if !options.iter().flat_map(|entry| entry.split(',')).any(|option| option.starts_with("addr=")) {
            let host = spec.server().ok_or_else(|| io::Error::other("write it as host:/path"));
            let resolve =
                || host.and_then(|host| (host, 0).to_socket_addrs()?.next().ok_or(io::ErrorKind::NotFound.into()));
            // Among the node's files, our C library would load the node's resolver plug-ins.
            let address = namespace::within(Path::new("/proc/self/ns/mnt"), resolve)?;
            options.push(format!("addr={}", address.context(|| format!("find the server of {}", spec.source))?.ip()));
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
    host::mountinfo::at(point).is_ok_and(|mount| mount.is_some())
}
