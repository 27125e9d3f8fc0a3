//! Pods' volumes that have been published and are not mounted. Kubelet would start the pod's next container on
//! the bare directory.

use std::{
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

use super::publish::{bind, reaches_neighbours};
use crate::Agent;

pub(crate) fn find<'a>(grant: &'a RemoteClient, pods_dir: &Path, mounts: &[Mount]) -> Vec<(&'a RemoteUser, PathBuf)> {
    let target =
        |user: &RemoteUser| pods_dir.join(format!("{}/volumes/kubernetes.io~csi/{}/mount", user.pod, user.volume));
    let granted = grant.users.iter().filter(|user| user.refusal.is_none()).map(|user| (user, target(user)));
    granted.filter(|(_, target)| mounts.iter().all(|mount| mount.point != *target) && target.is_dir()).collect()
}

pub(super) fn restore(
    agent: &Agent,
    grant: &RemoteClient,
    pods_dir: &Path,
    mounts: &[Mount],
    live: &Mount,
) -> host::Result<()> {
    for (user, target) in find(grant, pods_dir, mounts) {
        if reaches_neighbours(grant, user, live) {
            continue;
        }
        let Ok(place) = beneath::open(swap::open(live)?.as_fd(), Path::new(&user.path)) else { continue };
        // Unpublishing removes the directory, under the same lock.
        let _target = agent.remotes.targets.lock(&(user.pod.clone(), user.volume.clone()));
        if mountinfo::at(&target)?.is_none() && target.is_dir() {
            let options = user.options.iter().map(String::as_str).chain(grant.read_only.then_some("ro"));
            bind(place, &MountOptions::parse(&Vec::from_iter(options)), &target)?;
            tracing::info!(path = %target.display(), "mounted a pod's volume again that was not mounted");
            agent.remotes.wake(grant.name.clone());
        }
    }
    Ok(())
}
