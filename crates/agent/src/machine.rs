//! What the agent finds out about its machine when it starts. It goes into the status, for `doctor`.

use std::path::PathBuf;

use api::{
    StorageNode,
    storage_node::{Machine, StorageNodeStatus},
};
use host::{features, mountinfo, namespace};

use crate::{config::Config, status::StatusPart};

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

impl StatusPart for Machine {
    fn fill(&self, _: &StorageNode, status: &mut StorageNodeStatus) {
        status.machine = self.clone();
    }
}

/// Kubelet's directory as the mounts of pods' tokens show it, if that differs from the configured one.
pub(crate) fn other_kubelet_dir(config: &Config) -> Option<PathBuf> {
    let find = || {
        let mounts = mountinfo::read().ok()?;
        let kubelet_dirs = mounts.iter().filter_map(|mount| {
            let (pod, _) = mount.point.to_str()?.split_once("/volumes/kubernetes.io~projected/")?;
            Some(PathBuf::from(pod.rsplit_once("/pods/")?.0))
        });
        let found: Vec<PathBuf> = kubelet_dirs.collect();
        if found.contains(&config.real_kubelet_dir().ok()?) {
            return None;
        }
        found.into_iter().next()
    };
    namespace::on_host(&config.host_root, find).ok()?
}
