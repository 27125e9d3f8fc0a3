//! Growing a volume: first its storage, then its devices and its filesystem, and last its record.
//! The record has the old size until all else is done, so the next attempt finishes one that was cut short.

use std::{fs::File, io::ErrorKind, path::Path};

use host::{
    DeviceNumber, block, features,
    filesystem::{self, Kind},
    fsck,
    loop_device::LoopDevice,
    mount::Detached,
    mount_options::MountOptions,
    mountinfo::{self, Mount},
    superblock,
};
use values::{Bytes, NodePool, VolumeId};

use crate::{
    CopyFailure, Damage, Engine, Error, Refusal, VolumeSpec,
    mounts::mount_filesystem,
    read_only_loops,
    stack::{Stack, kind_of},
    succession::ensure_open,
    volumes::current_record,
};

impl Engine {
    /// Grows the volume to `spec.size`, and returns the size that it then has.
    pub fn grow(&self, id: &VolumeId, spec: &VolumeSpec, settings: &NodePool) -> Result<Bytes, Error> {
        let _volume = self.volume_locks.lock(id)?;
        let (pool, stored) = self.existing(id, &spec.location)?;
        ensure_open(stored.record.as_ref())?;
        self.stop_tracking(&*pool, id)?;
        let mut record = current_record(&*pool, id, spec, &stored)?;
        // The volume counts as raw if the spec or the record says so: a pod that has had the device may have
        // put anything on it.
        let kind = kind_of(spec.filesystem).and(record.filesystem().and_then(kind_of));
        if stored.record.is_none() {
            // The old size must be on record first, or a crash would hide that the filesystem has not grown.
            pool.write_record(id, &record)?;
        }
        if stored.size < spec.size {
            // Storage cannot be given back, so a size that is out of reach must be refused first.
            if kind == Some(Kind::Ext4) && !features::may_exceed_limits() {
                ensure_grows_in_place(Stack::on(pool.attach(id)?)?.top(), spec.size.0)?;
            }
            pool.extend(id, spec.size, kind.is_none(), settings)?;
        }
        record.size = use_added_space(id, &Stack::on(pool.attach(id)?)?, kind)?;
        pool.write_record(id, &record)?;
        Ok(Bytes(record.size))
    }

    /// Lets what is mounted at `point` use all of its storage, and returns the size of its device.
    pub fn grow_mounted(&self, id: &VolumeId, point: &Path) -> Result<u64, Error> {
        let _volume = self.volume_locks.lock(id)?;
        let found = block::mounted_at(point)?.ok_or_else(|| Error::NothingAt(point.to_owned()))?;
        let kind = [Kind::Ext4, Kind::Xfs].into_iter().find(|kind| kind.name() == found.mount.filesystem);
        use_added_space(id, &Stack::under(found.device)?, kind)
    }
}

/// Grows the devices, and the filesystem if there is one. Returns the size of the top device.
fn use_added_space(id: &VolumeId, stack: &Stack, kind: Option<Kind>) -> Result<u64, Error> {
    let device = stack.top();
    stack.follow_growth()?;
    let Some(kind) = kind else {
        read_only_loops::of(device)?.iter().try_for_each(LoopDevice::follow_growth)?;
        return Ok(block::size(device)?);
    };
    let size = block::size(device)?;
    let mounts: Vec<Mount> = mountinfo::read()?.into_iter().filter(|mount| mount.device == device).collect();
    if mounts.iter().any(Mount::is_filesystem_read_only) {
        return Err(Refusal::ReadOnlyCannotGrow.into());
    }
    // The kernel journals a growth, so it is the safest way. Mount a filesystem that is not mounted.
    let mount = match mounts.iter().find(|mount| !mount.read_only && mount.root == Path::new("/")) {
        Some(mounted) => Detached::bind(&mounted.point, false)?,
        None => mount_filesystem(id, device, kind, &MountOptions::default())?,
    };
    let grown = filesystem::grow(&mount, device, kind, size);
    drop(mount);
    match grown {
        Err(error) if kind == Kind::Ext4 && error.kind() == ErrorKind::PermissionDenied => {
            // The kernel also refuses to grow a filesystem that has errors.
            if features::may_exceed_limits() {
                return Err(Error::Damaged { id: id.clone(), damage: Damage::GrowthFailed(error) });
            }
            grow_unmounted_ext4(id, device, size)?;
        }
        grown => grown?,
    }
    Ok(size)
}

/// Whether the source of this copy had grown to `size`, and its filesystem had not followed yet.
pub(crate) fn was_half_grown(copy: &File, size: u64) -> host::Result<bool> {
    /// mkfs leaves out a last group that is smaller than this.
    const UNUSED_END: u64 = 16 << 20;
    Ok(superblock::read(copy)?.is_some_and(|found| found.size <= size.saturating_sub(UNUSED_END)))
}

/// Lets the filesystem of a partial copy use all of its storage. A crash starts the copy again, so resize2fs may
/// move data here, and it needs no privilege.
pub(crate) fn grow_copy(id: &VolumeId, stack: &Stack, kind: Kind) -> Result<(), Error> {
    let device = stack.top();
    let grown = match kind {
        Kind::Ext4 => fsck::grow_ext4(device),
        Kind::Xfs => {
            let mount = match mount_filesystem(id, device, kind, &MountOptions::default()) {
                Err(Error::Damaged { damage, .. }) => return Err(CopyFailure::CannotGrow(damage.to_string()).into()),
                mounted => mounted?,
            };
            filesystem::grow(&mount, device, kind, block::size(device)?)
        }
    };
    grown.and_then(|()| block::flush(device)).map_err(|error| CopyFailure::CannotGrow(error.to_string()).into())
}

/// For an agent that the kernel does not let grow ext4.
fn grow_unmounted_ext4(id: &VolumeId, device: DeviceNumber, size: u64) -> Result<(), Error> {
    ensure_grows_in_place(device, size)?;
    if block::is_claimed(device)? {
        return Err(Refusal::MountedCannotGrow.into());
    }
    fsck::grow_ext4(device).map_err(|error| Error::Damaged { id: id.clone(), damage: Damage::GrowthFailed(error) })
}

/// resize2fs has no journal, so it is used only as far as it moves no data. Then a crash leaves nothing that
/// e2fsck cannot mend.
fn ensure_grows_in_place(device: DeviceNumber, size: u64) -> Result<(), Error> {
    let found = superblock::read(&block::open(device)?)?;
    let most = found.map_or(0, |found| found.grows_in_place_to);
    if size > most { Err(Refusal::CannotGrowInPlace { most: Bytes(most) }.into()) } else { Ok(()) }
}
