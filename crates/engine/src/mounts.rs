//! Staging volumes, and publishing them to pods. The kernel's table of mounts is the only state, so an agent
//! that restarts has nothing to recover. The methods that return a `bool` say whether they changed anything.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use host::{
    DeviceNumber,
    block::{self, MountedDevice},
    filesystem::Kind,
    mount::{self, Detached},
    mount_options::MountOptions,
    mountinfo::{self, Mount},
};
use values::{
    Filesystem, Location, VolumeId,
    names::{DRIVER, raw_staging_path, staging_path},
};

use crate::{
    Damage, Engine, Error, Refusal,
    file_pool::image_name,
    make_read_only,
    pool::Pool,
    read_only_loops,
    records::Record,
    stack::{Stack, kind_of},
    succession::admit_mount,
    volumes::ensure_same_filesystem,
};

/// In a raw volume's staging directory, the node of its device is bound on this file.
const DEVICE_FILE: &str = "device";

/// A volume's one mount of its filesystem or its device, from which pods get theirs.
#[derive(Clone, Debug)]
pub struct Staging {
    pub id: VolumeId,
    pub location: Location,
    /// `Raw` asks for the device. Any other value counts only if the volume's record names no filesystem.
    pub filesystem: Filesystem,
    pub options: MountOptions,
    pub point: PathBuf,
}

impl Staging {
    /// What pods' mounts are bound from.
    fn source(&self) -> PathBuf {
        if self.filesystem == Filesystem::Raw { self.point.join(DEVICE_FILE) } else { self.point.clone() }
    }
}

impl Engine {
    pub fn stage(&self, staging: &Staging) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(&staging.id)?;
        self.ensure_staged(staging, &staging.source()).map(|(_, changed)| changed)
    }

    /// `wanted` is the mount that the caller is after.
    fn ensure_staged(&self, staging: &Staging, wanted: &Path) -> Result<(DeviceNumber, bool), Error> {
        if staging.id.is_snapshot() {
            return Err(Refusal::IsSnapshot.into());
        }
        let (pool, mut stored) = self.existing(&staging.id, &staging.location)?;
        admit_mount(&*pool, &staging.id, &mut stored.record, wanted)?;
        let recorded = stored.record.as_ref().and_then(Record::filesystem).and_then(kind_of);
        let kind = kind_of(staging.filesystem).map(|asked| recorded.unwrap_or(asked));
        ensure_same_filesystem(&*pool, &staging.id, &stored)?;
        let mut stack = Stack::on(pool.attach(&staging.id)?)?;
        // A failure here is no reason to keep a pod from its data.
        if let Err(error) = stack.prepare_for_pods(kind.is_none()) {
            tracing::warn!(volume = %staging.id, %error, "the volume has no layer, so a snapshot will pause it for longer");
            stack = Stack::on(pool.attach(&staging.id)?)?;
        }
        // A failure here is no reason to keep a pod from its data. The volume's next check tries again.
        if let Err(error) = record_sector_size(&*pool, &staging.id, stored.record) {
            tracing::warn!(volume = %staging.id, error = %error.to_problem(), "the volume's sector size is not on record");
        }
        let source = staging.source();
        let changed = match block::mounted_at(&source)? {
            Some(found) if found.device == stack.top() => false,
            Some(found) if !found.is_raw => return Err(Error::Occupied(source)),
            // A bound device node may be stale, after a crash or after its volume group was deactivated.
            _ => {
                mount::unmount(&source)?;
                mount::make_point(&staging.point)?;
                // The kernel gives no read-only mount of a filesystem that a share has writable.
                if staging.options.read_only() {
                    make_read_only(stack.top())?;
                }
                mount_stack(&stack, kind, staging)?.attach(&source)?;
                true
            }
        };
        // No filesystem holds a raw volume's device. It may persist only now that `unstage` can find it.
        if kind.is_none() {
            stack.persist(true)?;
        }
        Ok((stack.top(), changed))
    }

    /// Unmounts the volume, and frees its loop device if it has one.
    pub fn unstage(&self, id: &VolumeId, point: &Path) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(id)?;
        self.thaw_if_left_frozen(id)?;
        unstage_locked(id, point)
    }

    /// Unstages the volume as kubelet would, unless a pod has it. A kubelet that restarts just after a volume's
    /// last pod has gone never unstages the volume itself. The path `kubelet_dir` must hold no link.
    /// `name` is that of its PersistentVolume.
    pub fn unstage_if_idle(&self, id: &VolumeId, name: &str, kubelet_dir: &Path) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(id)?;
        self.thaw_if_left_frozen(id)?;
        let mut changed = false;
        for point in [staging_path(DRIVER, id.as_str()), raw_staging_path(name)] {
            let point = kubelet_dir.join(point);
            if let (_, Some(staged)) = staged_at(&point)? {
                if is_published(&staged, kubelet_dir)? {
                    continue;
                }
                changed |= unstage_locked(id, &point)?;
            }
            // This also detaches the copies in containers that get no propagation.
            mount::remove_point(&point)?;
        }
        Ok(changed)
    }

    /// Binds the volume to `target`. The volume is staged first if need be: kubelet may wrongly believe that
    /// it is staged, and binding the bare directory would lose the pod's writes.
    pub fn publish(&self, staging: &Staging, target: &Path, read_only: bool) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(&staging.id)?;
        let (device, newly_staged) = self.ensure_staged(staging, target)?;
        let read_only = read_only || staging.options.read_only();
        if let Some(found) = block::mounted_at(target)? {
            if found.device == device && found.mount.read_only == read_only {
                return Ok(newly_staged);
            }
            // The node of another device is a read-only loop of this volume, or is stale and is replaced.
            let is_another_node = found.is_raw && found.device != device;
            if !is_another_node {
                return Err(Error::Occupied(target.to_owned()));
            }
        }
        if staging.filesystem != Filesystem::Raw {
            reconcile_read_only(staging, read_only)?;
            mount::unmount(target)?;
            mount::make_point(target)?;
        } else if read_only {
            return Ok(read_only_loops::publish(device, target)? || newly_staged);
        } else if read_only_loops::exists(target)? {
            return Err(Error::Occupied(target.to_owned()));
        } else {
            mount::unmount(target)?;
            mount::make_file_point(target)?;
        }
        Detached::bind(&staging.source(), read_only)?.attach(target)?;
        Ok(true)
    }

    pub fn unpublish(&self, id: &VolumeId, target: &Path) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(id)?;
        read_only_loops::release(target)?;
        let changed = mount::unmount(target)?;
        mount::remove_point(target)?;
        Ok(changed)
    }
}

/// Completes a record that has no sector size.
fn record_sector_size(pool: &dyn Pool, id: &VolumeId, record: Option<Record>) -> Result<(), Error> {
    let Some(record) = record.filter(|record| record.sector_size.is_none()) else { return Ok(()) };
    match pool.sector_size(id)? {
        None => Ok(()),
        sector_size => pool.write_record(id, &Record { sector_size, ..record }),
    }
}

/// The volume may have been staged before it became read-only, or before it became writable again.
fn reconcile_read_only(staging: &Staging, pod_only_reads: bool) -> Result<(), Error> {
    let Some(staged) = mountinfo::at(&staging.point)? else { return Err(Error::NothingAt(staging.point.clone())) };
    if staged.read_only && !pod_only_reads {
        return Err(Refusal::StillReadOnly.into());
    }
    if staging.options.read_only() { make_read_only(staged.device) } else { Ok(()) }
}

/// Whether a pod has a bind mount or a read-only loop of the staged volume.
fn is_published(staged: &MountedDevice, kubelet_dir: &Path) -> host::Result<bool> {
    let is_pods_mount = |other: &Mount| {
        let shows_the_volume = other.device == staged.mount.device && other.root.starts_with(&staged.mount.root);
        shows_the_volume && other.point != staged.mount.point && other.point.starts_with(kubelet_dir)
    };
    Ok(mountinfo::read()?.iter().any(is_pods_mount) || !read_only_loops::of(staged.device)?.is_empty())
}

/// Where the mount is in a staging directory, and what is mounted there.
fn staged_at(point: &Path) -> host::Result<(PathBuf, Option<MountedDevice>)> {
    if let Some(filesystem) = block::mounted_at(point)? {
        return Ok((point.to_owned(), Some(filesystem)));
    }
    let file = point.join(DEVICE_FILE);
    let raw = block::mounted_at(&file)?;
    Ok((file, raw))
}

fn unstage_locked(id: &VolumeId, point: &Path) -> Result<bool, Error> {
    let (source, found) = staged_at(point)?;
    // A stale device node can lead to a loop device that is now somebody else's, or to none.
    let is_this_volumes =
        |stack: &Stack| stack.loop_device().is_some_and(|device| device.serves(&image_name(id)).unwrap_or(false));
    let stack = found.and_then(|found| Stack::under(found.device).ok()).filter(is_this_volumes);
    if let Some(stack) = &stack {
        stack.persist(false)?;
    }
    let changed = mount::unmount(&source)?;
    if source != point {
        mount::remove_point(&source)?;
    }
    if let Some(stack) = stack
        && let Err(error) = stack.remove()
    {
        tracing::debug!(volume = %id, %error, "the loop device stays, with its discards off");
    }
    Ok(changed)
}

fn mount_stack(stack: &Stack, kind: Option<Kind>, staging: &Staging) -> Result<Detached, Error> {
    let mut options = staging.options.clone();
    if let Some(device) = stack.loop_device() {
        if !device.uses_direct_io()? {
            tracing::warn!(volume = %staging.id, "{} cannot do direct I/O, so the volume's data is cached twice", staging.location);
        }
        // A failure here is no reason to keep a pod from its data.
        if let Err(error) = device.forbid_discards() {
            tracing::warn!(volume = %staging.id, %error, "a trim would give the volume's reserved space away");
        }
        // Before Linux 5.19, discards get through a loop device even when they are switched off.
        options = options.without("discard");
    }
    Ok(match kind {
        Some(kind) => mount_filesystem(&staging.id, stack.top(), kind, &options)?,
        None => {
            mount::make_file_point(&staging.source())?;
            Detached::bind(&stack.top().node()?, false)?
        }
    })
}

/// The kernel says "Invalid argument" of a damaged filesystem and of a bad option alike, so a second attempt
/// with no options tells them apart.
pub(crate) fn mount_filesystem(
    id: &VolumeId,
    device: DeviceNumber,
    kind: Kind,
    options: &MountOptions,
) -> Result<Detached, Error> {
    let node = device.node()?;
    let error = match Detached::filesystem(&node, kind, options) {
        Ok(mount) => return Ok(mount),
        Err(error) => error,
    };
    let plain = MountOptions::parse(&[if options.read_only() { "ro" } else { "rw" }]);
    Err(if error.is_unknown_to_the_kernel() {
        Refusal::NoDriver(kind).into()
    } else if error.kind() == ErrorKind::ResourceBusy {
        Error::InUse { device: node }
    } else if !error.is_corruption() {
        error.into()
    } else if Detached::filesystem(&node, kind, &plain).is_ok() {
        Refusal::BadOptions(error).into()
    } else {
        Error::Damaged { id: id.clone(), damage: Damage::Unmountable(error) }
    })
}
