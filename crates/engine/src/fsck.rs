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
};

impl Engine {
    /// Returns the outcome, and the end of what e2fsck or xfs_repair printed.
    pub fn fsck(&self, id: &VolumeId, spec: &VolumeSpec, mode: Mode) -> Result<(Outcome, String), Error> {
        let _volume = self.volume_locks.lock(id)?;
        let (pool, stored) = self.existing(id, &spec.location)?;
        let recorded = stored.record.as_ref().and_then(Record::filesystem).unwrap_or(spec.filesystem);
        let kind = kind_of(spec.filesystem).and(kind_of(recorded)).ok_or(Refusal::NoFilesystem)?;
        let stack = Stack::on(pool.attach(id)?)?;
        if block::is_claimed(stack.top())? {
            return Err(Refusal::Mounted.into());
        }
        Ok(while_prepared(stack.top(), kind, || fsck::run(stack.top(), kind, mode))?)
    }
}

/// Runs a program on a filesystem that is not mounted. First the filesystem is mounted for a moment, if it can be,
/// which replays its journal: the programs would take an unreplayed one for damage.
///
/// e2fsck also takes a missing `lost+found` for damage, and our volumes have none. So it gets one while it runs.
pub(crate) fn while_prepared<T>(device: DeviceNumber, kind: Kind, run: impl FnOnce() -> T) -> T {
    let mount = || Detached::filesystem(&device.node().ok()?, kind, &MountOptions::default()).ok();
    let has_lent = mount().is_some_and(|mount| kind == Kind::Ext4 && filesystem::set_lost_and_found(&mount, true));
    let outcome = run();
    if has_lent && let Some(mount) = mount() {
        filesystem::set_lost_and_found(&mount, false);
    }
    outcome
}
