//! Checking and repairing a volume's filesystem. The volume's lock is held throughout, so no pod can mount it
//! meanwhile, and the kernel tells whether anything has it mounted already.

use host::{DeviceNumber, block, filesystem::Kind, fsck, mount::Detached, mount_options::MountOptions};
use values::{
    VolumeId,
    fsck::{Mode, Outcome},
};

use crate::{
    Engine, Error, Refusal, VolumeSpec,
    records::Record,
    stack::{Stack, kind_of},
    succession::ensure_open,
    volumes::ensure_same_filesystem,
};

impl Engine {
    /// Returns the outcome, and the end of what e2fsck or xfs_repair printed.
    pub fn fsck(&self, id: &VolumeId, spec: &VolumeSpec, mode: Mode) -> Result<(Outcome, String), Error> {
        let _volume = self.volume_locks.lock(id)?;
        let (pool, stored) = self.existing(id, &spec.location)?;
        ensure_same_filesystem(&*pool, id, &stored)?;
        ensure_open(stored.record.as_ref())?;
        let recorded = stored.record.as_ref().and_then(Record::filesystem).unwrap_or(spec.filesystem);
        let kind = kind_of(spec.filesystem).and(kind_of(recorded)).ok_or(Refusal::NoFilesystem)?;
        let stack = Stack::on(pool.attach(id)?)?;
        if block::is_claimed(stack.top())? {
            return Err(Refusal::Mounted.into());
        }
        let device = stack.top();
        // A log that is stuck only because the disk is full or away is still good.
        if let Err(error) = replay_journal(device, kind).map(drop)
            && mode == Mode::RepairWithoutLog
            && !error.is_corruption()
        {
            return Err(error.into());
        }
        Ok(fsck::run(device, kind, mode)?)
    }
}

/// The programs would take a journal that is not replayed for damage. A read-only mount writes nothing else.
pub(crate) fn replay_journal(device: DeviceNumber, kind: Kind) -> host::Result<Detached> {
    Detached::filesystem(&device.node()?, kind, &MountOptions::parse(&["ro"]))
}
