//! Repair for other vendors' CSI drivers. We never call or restart them: once a driver's own mount is
//! alive again, we rebind what still shows the dead one.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Instant,
};

use api::node_remotes::HealedPod;
use host::{
    DeviceNumber,
    mountinfo::{self, Mount},
    namespace,
    probe::Vitality,
};
use serde::Deserialize;

use super::{
    pass::{Pass, vitality},
    table::{Table, in_containers, kubelet_mount},
};
use crate::{Agent, Job};

/// The filesystem that each pod's volume last had, by its path. A dead mount in a container is told
/// from those of the pod's other volumes by this.
pub(crate) type Seen = HashMap<PathBuf, Vec<DeviceNumber>>;

/// What kubelet keeps beside each published volume.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeData {
    driver_name: String,
    volume_handle: String,
}

/// Runs in the node's mount namespace. Returns whether to look again soon.
pub(crate) fn heal(
    agent: &Agent,
    pods: Option<&[HealedPod]>,
    tell: impl Fn(crate::remotes::Notices),
) -> host::Result<bool> {
    let (started, mounts) = (Instant::now(), mountinfo::read()?);
    let kubelet_dir = agent.config.real_kubelet_dir()?;
    let (host, pods_dir) = (Table(&mounts), kubelet_dir.join("pods"));
    let published = mounts.iter().filter(|mount| mount.filesystem.starts_with("fuse") && host.is_visible(mount));
    let listed = published.filter_map(|mount| {
        let found = kubelet_mount(&pods_dir, &mount.point).filter(|found| !found.is_sub_path)?;
        let data: VolumeData =
            serde_json::from_slice(&std::fs::read(mount.point.with_file_name("vol_data.json")).ok()?).ok()?;
        agent.config.other_drivers.contains(&data.driver_name).then_some((mount, found, data))
    });

    let (mut seen, mut namespaces, mut unsettled) = (Seen::new(), None, false);
    for (target, found, data) in listed {
        let mut history = agent.remotes.seen.lock().get(&target.point).cloned().unwrap_or_default();
        history.extend((!history.contains(&target.device)).then_some(target.device));
        let staged = kubelet_dir.join(api::names::staging_path(&data.driver_name, &data.volume_handle));
        let candidates =
            [target].into_iter().chain(mounts.iter().filter(|mount| mount.point == staged && host.is_visible(mount)));
        let is_alive = |mount: &&Mount| vitality(mount) == Some(Vitality::Alive);
        if let Some(live) = candidates.into_iter().find(is_alive) {
            // The kernel reuses a number at once, so one that another volume has now is not ours.
            let is_taken = |device: &DeviceNumber| {
                mounts.iter().any(|mount| mount.device == *device && host.is_visible(mount) && is_alive(&mount))
            };
            let dead: Vec<DeviceNumber> =
                history.iter().copied().filter(|device| *device != live.device && !is_taken(device)).collect();
            let users = [(found.pod.to_owned(), [found.volume.to_owned()].into())].into();
            let pass = Pass {
                host,
                pods_dir: &pods_dir,
                targets: &agent.remotes.targets,
                live,
                dead: &dead,
                users,
                guesses: true,
                successors: &[],
                pods,
            };
            let namespaces: &Vec<_> = match &mut namespaces {
                Some(known) => known,
                unknown => unknown.insert(namespace::others()?),
            };
            let outcome = pass.run(namespaces)?;
            let (what, took) = (format!("volume {} of {}", found.volume, data.driver_name), started.elapsed());
            tell(super::conclude(&outcome, namespaces, pods.unwrap_or_default(), &what, took, false));
            if agent.repairs.enter(&target.point.to_string_lossy(), &what, &outcome, took) {
                agent.queue.add(Job::Report);
            }
            unsettled |= outcome.unsettled;
            history = in_containers(namespaces, &dead);
            history.push(live.device);
        }
        seen.insert(target.point.clone(), history);
    }
    if agent.repairs.forget(|key| key.starts_with('/') && !seen.contains_key(Path::new(key))) {
        agent.queue.add(Job::Report);
    }
    *agent.remotes.seen.lock() = seen;
    Ok(unsettled)
}
