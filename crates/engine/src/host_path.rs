//! Volumes that local-lvm-provisioner made. Pods reach them by a hostPath, so kubelet starts those pods whether
//! or not the volume is mounted. We mount the volume, and make the bare directory under it immutable.

use std::path::Path;

use host::{
    Context, DeviceNumber,
    bare::BareDirectory,
    filesystem::{self, Kind},
    lvm::LogicalVolume,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    namespace::{self, Namespace},
};
use values::{Location, VolumeId};

use crate::{
    Engine, Error, Refusal,
    lvm_pool::{LOCAL_LVM_PROVISIONER, wipe},
};

pub struct HostPathOutcome {
    /// The volume was mounted, or a container was restarted.
    pub changed: bool,
    /// A pod once wrote to the bare directory, and those files are still there.
    pub hidden_files: bool,
}

impl Engine {
    /// Guards the volume's directory. If the volume should be `mounted`, mounts it, and restarts the
    /// containers that started without it.
    pub fn reconcile_host_path(&self, id: &VolumeId, path: &str, mounted: bool) -> Result<HostPathOutcome, Error> {
        let _volume = self.volume_locks.lock(id)?;
        let point = Path::new(path);
        // The guard comes first, so that pods are kept off the directory even if LVM fails. Its own failure is
        // reported last, so that it does not keep the volume from being mounted.
        let is_bare_empty = namespace::on_host(&self.host_root, || guard_bare_directory(point))?;
        let volume = self.find_host_path(id, path)?.ok_or_else(|| Error::Missing(Location::HostPath(path.into())))?;
        let mut changed = false;
        if mounted {
            let (_open, device) = self.lvm.active(&volume)?.open()?;
            changed = namespace::on_host(&self.host_root, || {
                let has_mounted = mount_on(point, device)?;
                let has_restarted = restart_containers_on_bare_directory(point)?;
                Ok::<_, Error>(has_mounted || has_restarted)
            })??;
        }
        Ok(HostPathOutcome { changed, hidden_files: !is_bare_empty? })
    }

    /// Unmounts and wipes the volume, and removes its directory unless that `is_shared` with another volume.
    /// A volume that is not found counts as gone only while all of `groups` are present.
    pub fn erase_host_path(
        &self,
        id: &VolumeId,
        path: &str,
        is_shared: bool,
        groups: &[String],
    ) -> Result<bool, Error> {
        let lock = self.volume_locks.lock(id)?;
        let volume = self.find_host_path(id, path)?;
        let device = volume.as_ref().and_then(LogicalVolume::device);
        namespace::on_host(&self.host_root, || unmount_and_remove(Path::new(path), device, is_shared))??;
        if let Some(volume) = &volume {
            // Ask LVM again, because the volume was open until it was unmounted.
            let unmounted = self.lvm.volume(&volume.full_name())?;
            wipe::begin_erasing(&self.lvm, &unmounted, id)?;
        }
        drop(lock);
        self.wipe(id, &Location::HostPath(path.into()))?;
        if volume.is_some() {
            return Ok(true);
        }
        for group in groups {
            if self.lvm.group(group)?.is_none() {
                return Err(Refusal::HostPathGroupAbsent { group: group.clone() }.into());
            }
        }
        Ok(false)
    }

    /// The logical volume of this PersistentVolume. A PersistentVolume of local-lvm-provisioner does not name its group.
    fn find_host_path(&self, id: &VolumeId, path: &str) -> Result<Option<LogicalVolume>, Error> {
        let tagged = self.lvm.volumes_tagged(LOCAL_LVM_PROVISIONER)?;
        let mut named = tagged.into_iter().filter(|volume| volume.name == id.as_str());
        let Some(volume) = named.next() else { return Ok(None) };
        if let Some(other) = named.next() {
            let tag = LOCAL_LVM_PROVISIONER;
            return Err(Refusal::HostPathAmbiguous { one: volume.full_name(), other: other.full_name(), tag }.into());
        }
        let value = |key: &str| volume.tags.iter().find_map(|tag| tag.strip_prefix(key)).map(Path::new);
        let name_agrees = value("pvname=").is_none_or(|name| Path::new(path).ends_with(name));
        // The oldest volumes have no `mount` tag.
        let parent_agrees = value("mount=").is_none_or(|parent| Path::new(path).parent() == Some(parent));
        if !name_agrees || !parent_agrees {
            return Err(Refusal::HostPathMismatch { volume: volume.full_name(), path: path.into() }.into());
        }
        Ok(Some(volume))
    }
}

/// Returns whether the bare directory is empty.
fn guard_bare_directory(point: &Path) -> host::Result<bool> {
    std::fs::create_dir_all(point).context(|| format!("make {}", point.display()))?;
    let bare = BareDirectory::under(point)?;
    bare.set_immutable(true)?;
    bare.is_empty()
}

fn unmount_and_remove(point: &Path, device: Option<DeviceNumber>, keep_directory: bool) -> host::Result<()> {
    // Two claims can share a path, so unmount only what is really this volume.
    while mountinfo::at(point)?.is_some_and(|top| device == Some(top.device)) {
        mount::unmount_top(point)?;
    }
    // Removing the directory also ends the copies of the mount in containers that see the node's directories.
    if !keep_directory && point.is_dir() && mountinfo::at(point)?.is_none() {
        BareDirectory::under(point)?.set_immutable(false)?;
        if let Err(error) = mount::remove_point(point) {
            tracing::warn!(%error, "leaving a directory that is not empty");
        }
    }
    Ok(())
}

/// Returns whether the volume had to be mounted.
fn mount_on(point: &Path, device: DeviceNumber) -> Result<bool, Error> {
    match mountinfo::at(point)? {
        Some(top) if top.device != device => Err(Error::Occupied(point.into())),
        Some(top) => match filesystem::fault(&top) {
            Some(fault) => Err(Refusal::HostPathFault(fault).into()),
            None => Ok(false),
        },
        None => {
            Detached::filesystem(&device.node()?, Kind::Ext4, &MountOptions::default())?.attach(point)?;
            tracing::info!(path = %point.display(), "mounted a volume of local-lvm-provisioner");
            Ok(true)
        }
    }
}

/// Kills the containers that have the bare directory in place of the volume, and returns whether there were any.
/// Kubelet starts them again.
fn restart_containers_on_bare_directory(point: &Path) -> host::Result<bool> {
    let bare = BareDirectory::under(point)?;
    // Kubelet's bind mounts of a subPath reach every container that sees its directory, such as a CSI plugin's.
    let is_containers_own = |mount: &Mount| mount.point.iter().all(|part| part != "volume-subpaths");
    let is_affected =
        |found: &Namespace| bare.exposed_in(&found.mounts).any(is_containers_own) && found.container().is_some();
    let affected: Vec<Namespace> = namespace::others()?.into_iter().filter(is_affected).collect();
    for container in &affected {
        tracing::warn!(path = %point.display(), "restarting a container that started before its volume was mounted");
        container.kill();
    }
    Ok(!affected.is_empty())
}
