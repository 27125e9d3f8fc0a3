//! What the agent finds out about its machine when it starts. It goes into the status, for `doctor`.

use std::path::{Path, PathBuf};

use api::{
    StorageNode,
    distribution::{Distribution, USUAL_KUBELET_DIR},
    storage_node::{Machine, StorageNodeStatus},
};
use host::{
    dir::Dir,
    features,
    mountinfo::{self, Mount},
    namespace,
};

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
        distribution: name_of(find_distribution(config)),
        installed_for: name_of(config.distribution),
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

fn name_of(distribution: Option<Distribution>) -> String {
    distribution.map(Distribution::name).unwrap_or_default().into()
}

fn find_distribution(config: &Config) -> Option<Distribution> {
    let root = Dir::root(&config.host_root).ok()?;
    let has_landmark = |known: &Distribution| root.resolve(Path::new(known.landmark())).is_ok_and(|dir| dir.is_some());
    // A machine can keep the directories of a distribution that it ran before.
    config.distribution.into_iter().chain(Distribution::ALL).find(has_landmark)
}

/// What to set in the chart, if the agent does not have kubelet's directory as kubelet spells it.
pub(crate) fn cure_for_kubelet_dir(config: &Config) -> Option<String> {
    let find = || Some((config.real_kubelet_dir().ok()?, kubelet_dirs(&mountinfo::read().ok()?)));
    let (real, in_use) = namespace::on_host(&config.host_root, find).ok()??;
    cure(&config.kubelet_dir, &real, &in_use, find_distribution(config))
}

/// Kubelet's directory as the mounts of pods' tokens show it.
fn kubelet_dirs(mounts: &[Mount]) -> Vec<PathBuf> {
    let kubelet_dir = |mount: &Mount| {
        let (pod, _) = mount.point.to_str()?.split_once("/volumes/kubernetes.io~projected/")?;
        Some(PathBuf::from(pod.rsplit_once("/pods/")?.0))
    };
    mounts.iter().filter_map(kubelet_dir).collect()
}

/// `real` is where the `configured` directory leads.
fn cure(configured: &Path, real: &Path, in_use: &[PathBuf], distribution: Option<Distribution>) -> Option<String> {
    // MicroK8s links the usual directory to its own. Kubelet finds the driver there, but spells its paths the other way.
    let is_microk8s_link = real == Path::new(Distribution::MicroK8s.kubelet_dir()) && configured != real;
    if in_use.iter().any(|dir| dir == real) && !is_microk8s_link {
        return None;
    }
    let actual = in_use.first()?;
    let is_of_a_distribution = Distribution::ALL.iter().any(|known| configured == Path::new(known.kubelet_dir()));
    Some(match distribution {
        Some(known) if actual == Path::new(known.kubelet_dir()) => {
            format!("set the chart's distribution to {known}, and leave its kubeletDir empty")
        }
        None if actual == Path::new(USUAL_KUBELET_DIR) && is_of_a_distribution => {
            "leave the chart's distribution and its kubeletDir empty, because this node runs none that needs them"
                .into()
        }
        _ => format!("set the chart's kubeletDir to kubelet's --root-dir, which is {}", actual.display()),
    })
}

#[cfg(test)]
mod tests {
    use api::distribution::{Distribution::*, USUAL_KUBELET_DIR as USUAL};

    use super::*;

    #[test]
    fn a_wrong_directory_is_cured_by_the_distribution_where_that_fits() {
        for (real, in_use, distribution, expected) in [
            (USUAL, USUAL, Some(K3s), None),
            ("/data/kubelet", "/data/kubelet", None, None),
            (USUAL, K0s.kubelet_dir(), Some(K0s), Some("distribution to k0s")),
            (USUAL, "/data/k0s/kubelet", Some(K0s), Some("which is /data/k0s/kubelet")),
            (MicroK8s.kubelet_dir(), MicroK8s.kubelet_dir(), Some(MicroK8s), Some("distribution to microk8s")),
        ] {
            let found = cure(Path::new(USUAL), Path::new(real), &[in_use.into()], distribution);
            assert_eq!(found.is_some(), expected.is_some(), "{in_use}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()), "{in_use}");
        }
        let of_k0s = Path::new(K0s.kubelet_dir());
        assert!(cure(of_k0s, of_k0s, &[USUAL.into()], None).unwrap().contains("distribution and its kubeletDir empty"));
    }
}
