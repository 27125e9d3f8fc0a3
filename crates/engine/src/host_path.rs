//! Volumes that local-lvm-provisioner made. Pods reach them by a hostPath, so kubelet starts those
//! pods whether or not the volume is mounted. We mount it, and make the bare directory harmless.

use std::path::Path;

use api::{VolumeId, local_volume::Location};
use host::{
    Context, DeviceNumber,
    bare::BareDirectory,
    filesystem::{self, Kind},
    lvm::LogicalVolume,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo, namespace,
};

use super::{Engine, Error, lvm_pool::wipe};

/// On every logical volume of the old tool.
pub(super) const TAG: &str = "local-lvm-provisioner";

pub struct Tended {
    /// Something was mounted or restarted.
    pub changed: bool,
    /// A pod once wrote to the bare directory, and those files are still there.
    pub hidden_files: bool,
}

impl Engine {
    /// Guards the volume's directory and, if it should be `mounted`, mounts it and restarts the
    /// containers that started without it.
    pub fn tend_host_path(&self, id: &VolumeId, path: &str, mounted: bool) -> Result<Tended, Error> {
        let _volume = self.volumes.lock(id)?;
        let point = Path::new(path);
        // The guard comes first, so that pods are kept off the directory even if LVM fails.
        let guarded = namespace::on_host(&self.host_root, || {
            std::fs::create_dir_all(point).context(|| format!("make {path}"))?;
            let bare = BareDirectory::under(point)?;
            bare.set_immutable(true)?;
            bare.is_empty()
        })?;
        let volume = self.old_volume(id, path)?.ok_or_else(|| Error::Missing(Location::HostPath(path.into())))?;
        let mut changed = false;
        if mounted {
            let (_held, device) = self.lvm.active(&volume)?.open()?;
            changed = namespace::on_host(&self.host_root, || {
                Ok::<_, Error>(mount_on(point, device)? | restart_strays(point)?)
            })??;
        }
        Ok(Tended { changed, hidden_files: !guarded? })
    }

    /// Unmounts and wipes the volume, and removes its directory unless another volume `shares` that.
    /// It counts as gone only if it is in no group while all of `groups` are present.
    pub fn erase_host_path(&self, id: &VolumeId, path: &str, shares: bool, groups: &[String]) -> Result<bool, Error> {
        let guard = self.volumes.lock(id)?;
        let volume = self.old_volume(id, path)?;
        namespace::on_host(&self.host_root, || {
            vacate(Path::new(path), volume.as_ref().and_then(LogicalVolume::device), shares)
        })??;
        if let Some(volume) = &volume {
            wipe::end(&self.lvm, &self.lvm.volume(&volume.full_name())?, id)?;
        }
        drop(guard);
        self.scrub(id, &Location::HostPath(path.into()))?;
        for group in groups.iter().filter(|_| volume.is_none()) {
            let absent = || {
                Error::Unusable(format!(
                    "the volume may be in volume group {group}, which is not on this node; attach its disks, or take it out of the ConfigMap"
                ))
            };
            self.lvm.group(group)?.ok_or_else(absent)?;
        }
        Ok(volume.is_some())
    }

    /// The old tool's logical volume for this PersistentVolume, which does not record its group.
    fn old_volume(&self, id: &VolumeId, path: &str) -> Result<Option<LogicalVolume>, Error> {
        let mut named = self.lvm.volumes_tagged(TAG)?.into_iter().filter(|volume| volume.name == id.as_str());
        let Some(volume) = named.next() else { return Ok(None) };
        if let Some(other) = named.next() {
            let (one, other) = (volume.full_name(), other.full_name());
            return Err(Error::Unusable(format!(
                "both {one} and {other} could be this volume; take the tag {TAG} off the one without its data"
            )));
        }
        let value = |key: &str| volume.tags.iter().find_map(|tag| tag.strip_prefix(key)).map(Path::new);
        // The oldest volumes have no `mount` tag.
        let agrees = value("pvname=").is_none_or(|name| Path::new(path).ends_with(name))
            && value("mount=").is_none_or(|parent| Path::new(path).parent() == Some(parent));
        if !agrees {
            return Err(Error::Unusable(format!(
                "the tags of {} name another directory than {path}; correct them with lvchange",
                volume.full_name()
            )));
        }
        Ok(Some(volume))
    }
}

fn vacate(point: &Path, device: Option<DeviceNumber>, keep_directory: bool) -> host::Result<()> {
    // Two claims can share a path, so unmount only what is really this volume.
    while mountinfo::at(point)?.is_some_and(|top| device == Some(top.device)) {
        mount::unmount_top(point)?;
    }
    // Removing it also ends the copies of the mount in containers that see the node's directories.
    if !keep_directory && point.is_dir() && mountinfo::at(point)?.is_none() {
        BareDirectory::under(point)?.set_immutable(false)?;
        mount::remove_point(point)
            .unwrap_or_else(|error| tracing::warn!(%error, "leaving a directory that is not empty"));
    }
    Ok(())
}

fn mount_on(point: &Path, device: DeviceNumber) -> Result<bool, Error> {
    match mountinfo::at(point)? {
        Some(top) if top.device != device => Err(Error::Occupied(point.into())),
        Some(top) => filesystem::fault(&top).map_or(Ok(false), |fault| {
            Err(Error::Unusable(format!(
                "the filesystem {fault}; stop its pods, and repair it as docs/volumes.md says"
            )))
        }),
        None => {
            Detached::filesystem(&device.node()?, Kind::Ext4, &MountOptions::default())?.attach(point)?;
            tracing::info!(path = %point.display(), "mounted a volume of local-lvm-provisioner");
            Ok(true)
        }
    }
}

/// Kills the containers that have the bare directory in place of the volume. Kubelet starts them again.
fn restart_strays(point: &Path) -> host::Result<bool> {
    let bare = BareDirectory::under(point)?;
    // Kubelet's binds of a subPath reach every container that sees its directory, such as a CSI plugin's.
    let is_own = |mount: &mountinfo::Mount| mount.point.iter().all(|part| part != "volume-subpaths");
    let namespaces = namespace::others()?.into_iter();
    let strays: Vec<_> =
        namespaces.filter(|found| bare.exposed_in(&found.mounts).any(is_own) && found.container().is_some()).collect();
    for stray in &strays {
        tracing::warn!(path = %point.display(), "restarting a container that started before its volume was mounted");
        stray.kill();
    }
    Ok(!strays.is_empty())
}
