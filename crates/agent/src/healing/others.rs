//! Repair for other vendors' CSI drivers. We never call or restart them: once a driver's own mount is
//! alive again, we replace the mounts that still show the dead one.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Instant,
};

use host::{
    DeviceNumber,
    mountinfo::{self, Mount},
    namespace,
    probe::Liveness,
};
use serde::Deserialize;

use super::{
    Healing, Subject,
    pass::{Pass, liveness},
    select::Scope,
};
use crate::mount_table::{KubeletMount, Table, in_containers, kubelet_mount};

/// The filesystems that each pod's volume has had, by the volume's path. They tell a dead mount in a
/// container from the mounts of the pod's other volumes.
pub(super) type DevicesByVolume = HashMap<PathBuf, Vec<DeviceNumber>>;

/// What kubelet keeps beside each published volume.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeData {
    driver_name: String,
    volume_handle: String,
}

impl Healing {
    /// Returns whether to look again soon.
    pub(super) fn repair_other_drivers(&self) -> host::Result<bool> {
        let started = Instant::now();
        let node = self.node.get();
        let pods = node.as_ref().map(|node| &node.spec.pods[..]);
        let mounts = mountinfo::read()?;
        let host = Table::new(&mounts);
        let kubelet_dir = self.config.real_kubelet_dir()?;
        let pods_dir = kubelet_dir.join("pods");

        let mut devices_by_volume = DevicesByVolume::new();
        let mut namespaces = None;
        let mut is_unsettled = false;
        for (target, found, data) in published_volumes(&host, &pods_dir, &self.config.other_drivers) {
            let mut devices = self.other_devices.lock().get(&target.point).cloned().unwrap_or_default();
            if !devices.contains(&target.device) {
                devices.push(target.device);
            }
            let staging_path = kubelet_dir.join(api::names::staging_path(&data.driver_name, &data.volume_handle));
            let staged = mounts.iter().filter(|mount| mount.point == staging_path && host.is_visible(mount));
            if let Some(live) = [target].into_iter().chain(staged).find(|mount| is_alive(mount)) {
                let dead: Vec<DeviceNumber> =
                    devices.into_iter().filter(|device| *device != live.device && !is_reused(&host, *device)).collect();
                let namespaces: &Vec<_> = match &mut namespaces {
                    Some(known) => known,
                    unknown => unknown.insert(namespace::others()?),
                };
                let users = [(found.pod, [found.volume].into())].into();
                let scope = Scope { host: &host, pods_dir: &pods_dir, live, dead: &dead, may_guess: true, users, pods };
                let pass = Pass { scope, pod_volumes: &self.pod_volumes, successors: &HashMap::new() };
                let outcome = pass.run(namespaces)?;
                let subject = Subject {
                    key: &target.point.to_string_lossy(),
                    title: &format!("volume {} of {}", found.volume, data.driver_name),
                    outage: started.elapsed(),
                    is_planned: false,
                    old_client_serves: false,
                };
                self.conclude(&subject, &outcome, namespaces, pods.unwrap_or_default());
                is_unsettled |= outcome.is_unsettled;
                devices = in_containers(namespaces, &dead);
                devices.push(live.device);
            }
            devices_by_volume.insert(target.point.clone(), devices);
        }
        // The other keys are the names of our own clients.
        let is_gone = |key: &str| key.starts_with('/') && !devices_by_volume.contains_key(Path::new(key));
        if self.history.lock().forget(is_gone) {
            self.status.request_write();
        }
        *self.other_devices.lock() = devices_by_volume;
        Ok(is_unsettled)
    }
}

/// Pods' FUSE volumes that belong to one of these drivers.
fn published_volumes<'a>(
    host: &Table<'a>,
    pods_dir: &Path,
    drivers: &[String],
) -> impl Iterator<Item = (&'a Mount, KubeletMount<'a>, VolumeData)> {
    let of_fuse = host.mounts.iter().filter(|mount| mount.filesystem.starts_with("fuse") && host.is_visible(mount));
    let published = of_fuse.filter_map(|mount| {
        let found = kubelet_mount(pods_dir, &mount.point).filter(|found| !found.is_sub_path)?;
        let json = std::fs::read(mount.point.with_file_name("vol_data.json")).ok()?;
        Some((mount, found, serde_json::from_slice::<VolumeData>(&json).ok()?))
    });
    published.filter(|(_, _, data)| drivers.contains(&data.driver_name))
}

fn is_alive(mount: &Mount) -> bool {
    liveness(mount) == Some(Liveness::Alive)
}

/// The kernel reuses a device number at once, so it may belong to another volume by now.
fn is_reused(host: &Table, device: DeviceNumber) -> bool {
    host.mounts.iter().any(|mount| mount.device == device && host.is_visible(mount) && is_alive(mount))
}
