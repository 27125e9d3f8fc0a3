//! Logical volumes that bear the tag `partial`. One outlives a failed attempt, because zeroing it can take
//! many attempts, each of which goes on where the last one stopped.

use std::fs::File;

use host::lvm::{LogicalVolume, Lvm};
use values::{Bytes, NodePool, VolumeId};

use super::{
    LvmPool,
    tags::{self, PARTIAL},
    wipe,
};
use crate::{Error, Refusal, pool::Allocation, records::Record, stack::Base};

pub(super) struct PartialVolume<'a> {
    pub(super) lvm: &'a Lvm,
    /// It is active.
    pub(super) volume: LogicalVolume,
    pub(super) is_thin: bool,
}

impl LvmPool<'_> {
    /// An active, partial logical volume of this size: the one that an earlier attempt left, or a new one.
    pub(super) fn ensure_partial(
        &self,
        id: &VolumeId,
        name: &str,
        size: Bytes,
        settings: &NodePool,
    ) -> Result<LogicalVolume, Error> {
        if let Some(earlier) = self.lookup(id, name)? {
            let unit = Bytes(self.require_group()?.extent).max(Bytes::MIB);
            if tags::is_committed(&earlier) {
                return Err(Refusal::CommittedMeanwhile { volume: earlier.full_name() }.into());
            }
            let has_the_size = earlier.size == size.round_up(unit).0;
            let is_in_this_pool = earlier.thin_pool == self.thin.as_deref().unwrap_or_default();
            if has_the_size && is_in_this_pool {
                return Ok(self.lvm.active(&earlier)?);
            }
            self.lvm.remove(&earlier)?;
        }

        let _group = self.group_locks.lock(&self.group)?;
        let size = self.admit(size, settings)?.0;
        let mut options = match &self.thin {
            Some(thin) => vec![format!("--virtualsize={size}b"), format!("--thinpool={thin}"), "--type=thin".into()],
            // An old signature at either end would mislead mkfs, and the node's udev.
            None => vec![format!("--size={size}b"), "--zero=y".into(), "--wipesignatures=y".into()],
        };
        options.extend(tags::identity(id).map(tags::add));
        options.push(tags::add(PARTIAL));
        let mut words = vec!["lvcreate", "--yes", "--name", name];
        words.extend(options.iter().map(String::as_str));
        words.push(&self.group);
        self.lvm.run(&words)?;
        let created = self.lvm.volume(&format!("{}/{name}", self.group))?;
        Ok(self.lvm.active(&created)?)
    }
}

impl Allocation for PartialVolume<'_> {
    fn open(&self) -> Result<File, Error> {
        let (file, _) = self.volume.open()?;
        Ok(file)
    }

    fn attach(&self) -> Result<Base, Error> {
        let (file, number) = self.volume.open()?;
        Ok(Base::LogicalVolume { number, _open: file })
    }

    /// We wipe the thick volumes that we erase, but these extents may have been somebody else's.
    fn reads_as_zeros(&self) -> bool {
        self.is_thin
    }

    fn ensure_zeros(&self) -> Result<(), Error> {
        if self.reads_as_zeros() { Ok(()) } else { wipe::zero(self.lvm, &self.volume) }
    }

    fn commit(self: Box<Self>, record: Record) -> Result<(), Error> {
        let volume = &self.volume;
        let mut options = tags::changes(&volume.tags, &Record { size: volume.size, ..record });
        options.extend(wipe::forget_progress(volume));
        options.push(tags::delete(PARTIAL));
        Ok(self.lvm.change(volume, &options)?)
    }

    fn abandon(self: Box<Self>) {}
}
