//! The engine's operations on mounts. The kernel's table of mounts is their only state, so an
//! agent that restarts has nothing to recover. None of them formats or makes a volume.

use std::path::{Path, PathBuf};

use api::{
    VolumeId,
    local_volume::{Filesystem, Location},
};
use host::{
    filesystem::{self, Usage},
    loop_device::LoopDevice,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
};

use super::{Engine, Error, kind_of};

/// A volume's one mount of its filesystem, from which pods get theirs.
#[derive(Clone, Debug)]
pub struct Staging {
    pub id: VolumeId,
    pub location: Location,
    /// Used only if the volume's record is lost.
    pub filesystem: Option<Filesystem>,
    pub options: MountOptions,
    pub point: PathBuf,
}

#[derive(Debug)]
pub struct Health {
    pub usage: Option<Usage>,
    /// What is wrong, and the cure.
    pub fault: Option<String>,
}

/// The methods that return a `bool` say whether they changed anything.
impl Engine {
    pub fn stage(&self, staging: &Staging) -> Result<bool, Error> {
        let _volume = self.volumes.lock(&staging.id)?;
        self.ensure_staged(staging).map(|(_, changed)| changed)
    }

    fn ensure_staged(&self, staging: &Staging) -> Result<(host::DeviceNumber, bool), Error> {
        let pool = self.pool(&staging.location)?;
        let filesystem = pool.filesystem_of(&staging.id)?.or(staging.filesystem).unwrap_or_default();
        let device = pool.device(&staging.id)?;
        let number = device.number()?;
        match mountinfo::at(&staging.point)? {
            Some(mounted) if mounted.device == number => Ok((number, false)),
            Some(_) => Err(Error::Occupied(staging.point.clone())),
            None => {
                mount::make_point(&staging.point)?;
                // Before Linux 5.19, discards get through a loop device even when they are switched off.
                let options = staging.options.without("discard");
                Detached::filesystem(&device.path(), kind_of(filesystem), &options)?.attach(&staging.point)?;
                Ok((number, true))
            }
        }
    }

    /// Unmounts the volume. Its loop device goes with its last mount.
    pub fn unstage(&self, id: &VolumeId, point: &Path) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        let Some(mounted) = mountinfo::at(point)? else { return Ok(false) };
        let device = LoopDevice::open(mounted.device)?;
        mount::unmount(point)?;
        if let Some(Err(error)) = device.map(|device| device.allow_discards(true)) {
            tracing::warn!(volume = %id, %error, "the loop device's next user gets no discards");
        }
        Ok(true)
    }

    /// Binds the volume to `target`. It is staged first if need be, because kubelet's belief that
    /// it is staged may be wrong, and binding the bare directory would lose the pod's writes.
    pub fn publish(&self, staging: &Staging, target: &Path, read_only: bool) -> Result<bool, Error> {
        let _volume = self.volumes.lock(&staging.id)?;
        let (device, staged) = self.ensure_staged(staging)?;
        let read_only = read_only || staging.options.read_only();
        match mountinfo::at(target)? {
            Some(mounted) if (mounted.device, mounted.read_only) == (device, read_only) => Ok(staged),
            Some(_) => Err(Error::Occupied(target.to_owned())),
            None => {
                mount::make_point(target)?;
                Detached::bind(&staging.point, read_only)?.attach(target)?;
                Ok(true)
            }
        }
    }

    pub fn unpublish(&self, id: &VolumeId, target: &Path) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        let changed = mount::unmount(target)?;
        mount::remove_point(target)?;
        Ok(changed)
    }

    pub fn inspect(&self, id: &VolumeId, point: &Path) -> Result<Health, Error> {
        let _inspection = self.inspections.lock(id)?;
        match mountinfo::at(point)? {
            Some(mounted) => Ok(Health { usage: filesystem::usage(point).ok(), fault: fault_of(&mounted)? }),
            None if point.exists() => Ok(Health {
                usage: None,
                fault: Some(format!("the volume has been unmounted from {}; recreate the pod", point.display())),
            }),
            None => Err(Error::NothingAt(point.to_owned())),
        }
    }
}

fn fault_of(mounted: &Mount) -> Result<Option<String>, Error> {
    if let Some(device) = LoopDevice::open(mounted.device)?
        && device.lost_its_file()?
    {
        return Ok(Some("the volume's image has been deleted; copy the data out now, before the pod stops".into()));
    }
    let cure = "read the node's kernel log, stop the pods that use the volume, and repair it";
    Ok(filesystem::fault(mounted).map(|fault| format!("the filesystem {fault}; {cure}")))
}
