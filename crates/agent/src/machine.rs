//! What the agent finds of its machine when it starts, for `doctor`.

use std::path::PathBuf;

use api::storage_node::Machine;
use host::{features, mountinfo, namespace};

use crate::Config;

pub(crate) fn examine(config: &Config) -> Machine {
    let resends = features::fuse_can_resend();
    let modules = [
        ("loop", features::has_loop_devices()),
        ("fuse", resends.is_ok()),
        ("nfsv4", features::has_nfs_client(&config.host_root)),
    ];
    let programs = ["mkfs.ext4", "mkfs.xfs", "lvm"].map(|name| (name, features::has_program(name)));
    Machine {
        version: env!("CARGO_PKG_VERSION").into(),
        kernel: features::kernel_release(),
        swaps_beneath: features::can_mount_beneath(),
        callers_wait: resends.unwrap_or(false),
        lacks: modules.into_iter().chain(programs).filter(|(_, has)| !has).map(|(name, _)| name.into()).collect(),
    }
}

/// Kubelet's directory, as its mounts of pods' tokens show it, if that is not the one that we were given.
pub(crate) fn other_kubelet_dir(config: &Config) -> Option<PathBuf> {
    let look = || {
        let mounts = mountinfo::read().ok()?;
        let of_tokens = mounts.iter().filter_map(|mount| {
            let (pod, _) = mount.point.to_str()?.split_once("/volumes/kubernetes.io~projected/")?;
            Some(PathBuf::from(pod.rsplit_once("/pods/")?.0))
        });
        let (found, ours): (Vec<PathBuf>, _) = (of_tokens.collect(), config.real_kubelet_dir().ok()?);
        found.first().filter(|_| !found.contains(&ours)).cloned()
    };
    namespace::on_host(&config.host_root, look).ok()?
}
