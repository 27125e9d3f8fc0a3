//! Pods' volumes that have been published and are no longer mounted. Kubelet would start the pod's next
//! container on the bare directory, so the agent mounts them again.

use std::{
    collections::HashSet,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use api::node_remotes::{RemoteClient, RemoteUser};
use host::{
    beneath,
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    swap,
};

use super::{
    Remotes,
    publish::{attach_copy, reaches_neighbours},
    view::{View, allowed_users},
};

impl Remotes {
    pub(super) fn wake_clients_of_vanished_mounts(&self) -> host::Result<()> {
        let Some(node) = self.node.get() else { return Ok(()) };
        let pods_dir = self.config.real_kubelet_dir()?.join("pods");
        let mounts = mountinfo::read()?;
        let points = mount_points(&mounts);
        for grant in &node.spec.remotes {
            if find(grant, &pods_dir, &points).next().is_some() {
                self.wake(&grant.name);
            }
        }
        Ok(())
    }

    pub(super) fn restore_vanished_mounts(&self, view: &View) -> host::Result<()> {
        let Some((grant, live)) = view.grant.zip(view.live) else { return Ok(()) };
        for (user, target) in find(grant, view.pods_dir, &mount_points(view.table.mounts)) {
            if reaches_neighbours(grant, user, live) {
                continue;
            }
            let Ok(directory) = beneath::open(swap::open(live)?.as_fd(), Path::new(&user.path)) else { continue };
            // Unpublishing removes the target, under the same lock.
            let _lock = self.healing.pod_volumes.lock(&(user.pod.clone(), user.volume.clone()));
            if mountinfo::at(&target)?.is_none() && target.is_dir() {
                let mut options = user.options.clone();
                if grant.read_only {
                    options.push("ro".into());
                }
                attach_copy(directory, &MountOptions::parse(&options), &target)?;
                tracing::info!(path = %target.display(), "mounted a pod's volume again that was not mounted");
                self.wake(&grant.name);
            }
        }
        Ok(())
    }
}

fn mount_points(mounts: &[Mount]) -> HashSet<&Path> {
    mounts.iter().map(|mount| mount.point.as_path()).collect()
}

/// The users whose target directories exist and are not mount points.
fn find<'a>(
    grant: &'a RemoteClient,
    pods_dir: &Path,
    mount_points: &HashSet<&Path>,
) -> impl Iterator<Item = (&'a RemoteUser, PathBuf)> {
    let targets = allowed_users(grant)
        .map(|user| (user, pods_dir.join(format!("{}/volumes/kubernetes.io~csi/{}/mount", user.pod, user.volume))));
    targets.filter(|(_, target)| !mount_points.contains(target.as_path()) && target.is_dir())
}
