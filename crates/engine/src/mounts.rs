//! The engine's operations on mounts. The kernel's table of mounts is their only state, so an
//! agent that restarts has nothing to recover. None of them formats or makes a volume.

use std::path::{Path, PathBuf};

use api::{
    VolumeId,
    local_volume::{Filesystem, Location},
    names::{DRIVER, raw_staging_path, staging_path},
};
use host::{
    DeviceNumber, block,
    filesystem::{self, Kind, Usage},
    loop_device::LoopDevice,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo, swap,
};

use super::{
    Engine, Error,
    file_pool::image_name,
    records::Record,
    store::{Device, Hold, Store, kind_of},
    views,
};

/// In a raw volume's staging directory, its device's node is bound on this file.
const NODE: &str = "device";

/// A volume's one mount of its filesystem or its device, from which pods get theirs.
#[derive(Clone, Debug)]
pub struct Staging {
    pub id: VolumeId,
    pub location: Location,
    /// `Raw` asks for the device. Any other counts only if the volume's record names none.
    pub filesystem: Filesystem,
    pub options: MountOptions,
    pub point: PathBuf,
}

#[derive(Debug, Default)]
pub struct Health {
    pub usage: Option<Usage>,
    /// Of a raw volume, which has no usage.
    pub device_size: Option<u64>,
    /// What is wrong, and the cure.
    pub fault: Option<String>,
}

/// What is mounted at a path: a filesystem on a device, or a device's node.
pub(super) struct Attachment {
    pub(super) device: DeviceNumber,
    raw: bool,
    mount: mountinfo::Mount,
}

pub(super) fn attachment(point: &Path) -> host::Result<Option<Attachment>> {
    let Some(mount) = mountinfo::at(point)? else { return Ok(None) };
    // A filesystem of ours has a real device. Do not touch it: it may have failed.
    let node = if mount.device.major == 0 { block::at(point)? } else { None };
    Ok(Some(Attachment { device: node.unwrap_or(mount.device), raw: node.is_some(), mount }))
}

/// The methods that return a `bool` say whether they changed anything.
impl Engine {
    pub fn stage(&self, staging: &Staging) -> Result<bool, Error> {
        let _volume = self.volumes.lock(&staging.id)?;
        self.ensure_staged(staging).map(|(_, changed)| changed)
    }

    fn ensure_staged(&self, staging: &Staging) -> Result<(DeviceNumber, bool), Error> {
        let (store, stored) = self.existing(&staging.id, &staging.location)?;
        let recorded = stored.record.as_ref().and_then(Record::filesystem).and_then(kind_of);
        let kind = kind_of(staging.filesystem).map(|asked| recorded.unwrap_or(asked));
        let (device, source) = (store.device(&staging.id)?, staging.source());
        // This is no reason to keep a pod from its data. The volume's next check tries again.
        if let Err(error) = record_sector_size(&*store, &staging.id, stored.record) {
            tracing::warn!(volume = %staging.id, %error, "the volume's sector size is not on record");
        }
        let changed = match attachment(&source)? {
            Some(found) if found.device == device.number => false,
            Some(found) if !found.raw => return Err(Error::Occupied(source)),
            // A node may have lost its device, in a crash or when its group was deactivated.
            _ => {
                mount::unmount(&source)?;
                mount::make_point(&staging.point)?;
                // The kernel gives no read-only mount of a filesystem that a share has writable.
                if staging.options.read_only() {
                    make_read_only(device.number)?;
                }
                mount_device(&device, kind, staging)?.attach(&source)?;
                true
            }
        };
        // Only now that `unstage` can find the device may it stay by itself.
        if let (None, Hold::Loop(held)) = (kind, &device.hold) {
            held.persist(true)?;
        }
        Ok((device.number, changed))
    }

    /// Unmounts the volume, and frees its loop device if it has one.
    pub fn unstage(&self, id: &VolumeId, point: &Path) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        unstage_locked(id, point)
    }

    /// Unstages the volume as kubelet would, unless it has another mount under `kubelet_dir`, which must hold
    /// no link. A kubelet that restarts just after a volume's last pod has gone never does that itself.
    pub fn unstage_if_idle(&self, id: &VolumeId, kubelet_dir: &Path) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        let mut changed = false;
        for point in [staging_path(DRIVER, id.as_str()), raw_staging_path(id.as_str())] {
            let point = kubelet_dir.join(point);
            if let (_, Some(Attachment { mount: staged, device, .. })) = staged_at(&point)? {
                let is_copy = |other: &mountinfo::Mount| {
                    other.point != staged.point
                        && other.point.starts_with(kubelet_dir)
                        && other.device == staged.device
                        && other.root.starts_with(&staged.root)
                };
                if mountinfo::read()?.iter().any(is_copy) || !views::of(device)?.is_empty() {
                    continue;
                }
                changed |= unstage_locked(id, &point)?;
            }
            // This also detaches the copies in containers that get no propagation.
            mount::remove_point(&point)?;
        }
        Ok(changed)
    }

    /// Binds the volume to `target`. It is staged first if need be, because kubelet's belief that
    /// it is staged may be wrong, and binding the bare directory would lose the pod's writes.
    pub fn publish(&self, staging: &Staging, target: &Path, read_only: bool) -> Result<bool, Error> {
        let _volume = self.volumes.lock(&staging.id)?;
        let (device, staged) = self.ensure_staged(staging)?;
        let read_only = read_only || staging.options.read_only();
        match attachment(target)? {
            Some(found) if (found.device, found.mount.read_only) == (device, read_only) => return Ok(staged),
            Some(found) if !found.raw || found.device == device => return Err(Error::Occupied(target.to_owned())),
            _ => {}
        }
        if staging.filesystem != Filesystem::Raw {
            match_read_only(staging, read_only)?;
            mount::unmount(target)?;
            mount::make_point(target)?;
        } else if read_only {
            return Ok(views::publish(device, target)? || staged);
        } else if views::exists(target)? {
            return Err(Error::Occupied(target.to_owned()));
        } else {
            mount::unmount(target)?;
            mount::make_file_point(target)?;
        }
        Detached::bind(&staging.source(), read_only)?.attach(target)?;
        Ok(true)
    }

    pub fn unpublish(&self, id: &VolumeId, target: &Path) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        views::release(target)?;
        let changed = mount::unmount(target)?;
        mount::remove_point(target)?;
        Ok(changed)
    }

    pub fn inspect(&self, id: &VolumeId, point: &Path) -> Result<Health, Error> {
        let _inspection = self.inspections.lock(id)?;
        let Some(found) = attachment(point)? else {
            let fault = format!("the volume has been unmounted from {}; recreate the pod", point.display());
            return if point.exists() {
                Ok(Health { fault: Some(fault), ..Health::default() })
            } else {
                Err(Error::NothingAt(point.to_owned()))
            };
        };
        let mut health = if found.raw {
            Health { device_size: Some(block::size(found.device)?), ..Health::default() }
        } else {
            let cure = "read the node's kernel log, stop the pods and the NFS shares that use the volume, and repair it as docs/volumes.md says";
            let fault = filesystem::fault(&found.mount).map(|fault| format!("the filesystem {fault}; {cure}"));
            Health { usage: filesystem::usage(point).ok(), device_size: None, fault }
        };
        let origin = if found.raw { views::origin(found.device)? } else { found.device };
        if let Some(device) = LoopDevice::open(origin)?
            && device.lost_its_file()?
        {
            health.fault =
                Some("the volume's image has been deleted; copy the data out now, before the pod stops".into());
        }
        Ok(health)
    }

    /// Makes the filesystem at `point` fill its device, and returns the device's size.
    pub fn fill(&self, id: &VolumeId, point: &Path) -> Result<u64, Error> {
        let _volume = self.volumes.lock(id)?;
        let found = attachment(point)?.ok_or_else(|| Error::NothingAt(point.to_owned()))?;
        let kind = [Kind::Ext4, Kind::Xfs].into_iter().find(|kind| kind.name() == found.mount.filesystem);
        let hold = LoopDevice::open(found.device)?.map_or(Hold::Mounted, Hold::Loop);
        fill_device(&Device { number: found.device, hold }, kind)
    }
}

impl Staging {
    /// What pods' mounts are bound from.
    fn source(&self) -> PathBuf {
        if self.filesystem == Filesystem::Raw { self.point.join(NODE) } else { self.point.clone() }
    }
}

/// Completes a record that has no sector size.
fn record_sector_size(store: &dyn Store, id: &VolumeId, record: Option<Record>) -> Result<(), Error> {
    let Some(record) = record.filter(|record| record.sector_size.is_none()) else { return Ok(()) };
    match store.sector_size(id)? {
        None => Ok(()),
        sector_size => store.write_record(id, &Record { sector_size, ..record }),
    }
}

/// A container runtime sets a bind's read-only flag anew, so a read-only volume's filesystem must itself be
/// read-only. It may have been staged before the volume became read-only, or before it ceased to be.
fn match_read_only(staging: &Staging, pod_only_reads: bool) -> Result<(), Error> {
    let Some(staged) = mountinfo::at(&staging.point)? else { return Err(Error::NothingAt(staging.point.clone())) };
    if staged.read_only && !pod_only_reads {
        return Err(Error::Unusable(
            "the volume is still mounted read-only on this node; stop all its pods, and start them again".into(),
        ));
    }
    if staging.options.read_only() { make_read_only(staged.device) } else { Ok(()) }
}

/// Makes the device's filesystem read-only, if it is mounted. Each of its mounts gets the flag too, by which a check
/// tells this from a filesystem that has failed.
pub fn make_read_only(device: DeviceNumber) -> Result<(), Error> {
    let mounts = mountinfo::read()?;
    let writable = Vec::from_iter(mounts.iter().filter(|mount| mount.device == device && !mount.read_only));
    // One that is covered, or has just gone, cannot be opened.
    let opened = Vec::from_iter(writable.iter().filter_map(|mount| swap::open(mount).ok()));
    if let Some(any) = opened.first().filter(|_| !writable.iter().any(|mount| is_filesystem_read_only(mount))) {
        mount::set_read_only(any, true).map_err(|error| {
            Error::Unusable(format!("{error}; stop the pods and NFS clients that still write to this read-only volume"))
        })?;
    }
    Ok(opened.iter().try_for_each(mount::restrict_to_reading)?)
}

fn is_filesystem_read_only(mount: &mountinfo::Mount) -> bool {
    mount.filesystem_options.iter().any(|option| option == "ro")
}

/// Where the mount is in a staging directory, and what it holds.
fn staged_at(point: &Path) -> host::Result<(PathBuf, Option<Attachment>)> {
    Ok(match attachment(point)? {
        Some(found) => (point.to_owned(), Some(found)),
        None => (point.join(NODE), attachment(&point.join(NODE))?),
    })
}

fn unstage_locked(id: &VolumeId, point: &Path) -> Result<bool, Error> {
    let (source, found) = staged_at(point)?;
    // A stale node can lead to a loop device that is now somebody else's, or to none.
    let device = found.as_ref().and_then(|found| LoopDevice::open(found.device).ok().flatten());
    let device = device.filter(|device| device.serves(&image_name(id)).unwrap_or(false));
    device.as_ref().map(|device| device.persist(false)).transpose()?;
    let changed = mount::unmount(&source)?;
    if source != point {
        mount::remove_point(&source)?;
    }
    if let Some(Err(error)) = device.map(LoopDevice::retire) {
        tracing::debug!(volume = %id, %error, "the loop device stays, with its discards off");
    }
    Ok(changed)
}

fn mount_device(device: &Device, kind: Option<Kind>, staging: &Staging) -> Result<Detached, Error> {
    let mut options = staging.options.clone();
    if let Hold::Loop(held) = &device.hold {
        if !held.uses_direct_io()? {
            tracing::warn!(volume = %staging.id, "{} cannot do direct I/O, so the volume's data is cached twice", staging.location);
        }
        // This is no reason to keep a pod from its data.
        if let Err(error) = held.forbid_discards() {
            tracing::warn!(volume = %staging.id, %error, "a trim would give the volume's reserved space away");
        }
        // Before Linux 5.19, discards get through a loop device even when they are switched off.
        options = options.without("discard");
    }
    Ok(match kind {
        Some(kind) => Detached::filesystem(&device.number.node()?, kind, &options)?,
        None => {
            mount::make_file_point(&staging.source())?;
            Detached::bind(&device.number.node()?, false)?
        }
    })
}

/// Lets a device, and the filesystem on it, take up space that was added. Returns the device's size.
pub(super) fn fill_device(device: &Device, kind: Option<Kind>) -> Result<u64, Error> {
    if let Hold::Loop(held) = &device.hold {
        held.follow_growth()?;
    }
    if kind.is_none() {
        views::of(device.number)?.iter().try_for_each(LoopDevice::follow_growth)?;
    }
    let size = block::size(device.number)?;
    if let Some(kind) = kind {
        // A filesystem grows safely only while it is mounted, so mount one that is not.
        let mounts = Vec::from_iter(mountinfo::read()?.into_iter().filter(|mount| mount.device == device.number));
        if mounts.iter().any(is_filesystem_read_only) {
            return Err(Error::Unusable("the volume is mounted read-only; stop its pods, and it can grow".into()));
        }
        let mount = match mounts.iter().find(|mount| !mount.read_only && mount.root == Path::new("/")) {
            Some(mounted) => Detached::bind(&mounted.point, false)?,
            None => Detached::filesystem(&device.number.node()?, kind, &MountOptions::default())?,
        };
        filesystem::grow(&mount, device.number, kind, size)?;
    }
    Ok(size)
}
