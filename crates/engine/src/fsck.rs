//! Checking and repairing a volume's filesystem. The volume's lock is held throughout, so no pod can mount it
//! meanwhile, and the kernel tells whether anything has it mounted already.

use host::{
    DeviceNumber, block,
    filesystem::{self, Kind},
    fsck,
    mount::Detached,
    mount_options::MountOptions,
};
use values::{
    VolumeId,
    fsck::{Mode, Outcome},
};

use crate::{
    Engine, Error, Refusal, VolumeSpec,
    records::Record,
    stack::{Stack, kind_of},
    volumes::ensure_same_filesystem,
};

impl Engine {
    /// Returns the outcome, and the end of what e2fsck or xfs_repair printed.
    pub fn fsck(&self, id: &VolumeId, spec: &VolumeSpec, mode: Mode) -> Result<(Outcome, String), Error> {
        let _volume = self.volume_locks.lock(id)?;
        let (pool, stored) = self.existing(id, &spec.location)?;
        ensure_same_filesystem(&*pool, id, &stored)?;
        let recorded = stored.record.as_ref().and_then(Record::filesystem).unwrap_or(spec.filesystem);
        let kind = kind_of(spec.filesystem).and(kind_of(recorded)).ok_or(Refusal::NoFilesystem)?;
        let stack = Stack::on(pool.attach(id)?)?;
        if block::is_claimed(stack.top())? {
            return Err(Refusal::Mounted.into());
        }
        let device = stack.top();
        // A log that is stuck only because the disk is full or away is still good.
        if let Err(error) = replay_journal(device, kind)
            && mode == Mode::RepairWithoutLog
            && !error.is_corruption()
        {
            return Err(error.into());
        }
        if kind == Kind::Xfs || mode == Mode::Check {
            return Ok(fsck::run(device, kind, mode)?);
        }
        // e2fsck counts it as a repair that it adds `lost+found`, which our volumes do not have.
        let was_clean = fsck::run(device, kind, Mode::Check)?.0 == Outcome::Clean;
        let (outcome, output) = fsck::run(device, kind, mode)?;
        if outcome.is_sound() {
            remove_empty_lost_and_found(device);
        }
        Ok((if was_clean && outcome.is_sound() { Outcome::Clean } else { outcome }, output))
    }
}

/// The programs would take a journal that is not replayed for damage. A read-only mount writes nothing else.
fn replay_journal(device: DeviceNumber, kind: Kind) -> host::Result<()> {
    Detached::filesystem(&device.node()?, kind, &MountOptions::parse(&["ro"])).map(drop)
}

/// Call it when e2fsck has left the filesystem sound. A database may refuse a directory that is not empty.
pub(crate) fn remove_empty_lost_and_found(device: DeviceNumber) {
    let mount = device.node().and_then(|node| Detached::filesystem(&node, Kind::Ext4, &MountOptions::default()));
    if let Ok(mount) = mount {
        filesystem::remove_empty_lost_and_found(&mount);
    }
}
