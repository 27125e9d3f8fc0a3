//! Logical volumes that bear the tag `partial`. One outlives a failed attempt, because zeroing it can take
//! many attempts, each of which goes on where the last one stopped.

use std::fs::File;

use host::{
    block::{self, Exclusive},
    lvm::{LogicalVolume, Lvm},
};
use values::{Bytes, NodePool, VolumeId};

use super::{
    LvmPool,
    tags::{self, PARTIAL, SOURCE},
    wipe,
};
use crate::{Error, Refusal, pool::Allocation, records::Record, stack::Base};

struct PartialVolume<'a> {
    lvm: &'a Lvm,
    /// It is active.
    volume: LogicalVolume,
    is_thin: bool,
}

impl LvmPool<'_> {
    pub(super) fn partial(&self, volume: LogicalVolume) -> Box<dyn Allocation + '_> {
        Box::new(PartialVolume { lvm: self.lvm, volume, is_thin: self.thin.is_some() })
    }

    pub(super) fn earlier_partial(&self, id: &VolumeId, name: &str) -> Result<Option<LogicalVolume>, Error> {
        match self.lookup(id, name)? {
            Some(found) if tags::is_committed(&found) => {
                Err(Refusal::CommittedMeanwhile { volume: found.full_name() }.into())
            }
            partial => Ok(partial),
        }
    }

    /// Removes the logical volume, or begins to erase it if it `was_used` or may hold a copy of what was.
    pub(super) fn discard(&self, id: &VolumeId, volume: &LogicalVolume, was_used: bool) -> Result<(), Error> {
        let may_hold_data = (was_used && tags::is_committed(volume)) || tags::value(&volume.tags, SOURCE).is_some();
        // A thin volume needs no wipe: its pool zeroes each block when it hands the block out again.
        if may_hold_data && volume.thin_pool.is_empty() {
            wipe::begin_erasing(self.lvm, volume, id)
        } else {
            Ok(self.lvm.remove(volume)?)
        }
    }

    /// An active, partial thin snapshot of `source`, of at least this size.
    pub(super) fn share_thin(
        &self,
        id: &VolumeId,
        size: Bytes,
        source: &VolumeId,
        settings: &NodePool,
    ) -> Result<LogicalVolume, Error> {
        if let Some(earlier) = self.earlier_partial(id, id.as_str())? {
            self.discard(id, &earlier, false)?;
        }
        let volume = self.create_snapshot(id, id.as_str(), source, size, settings)?;
        if volume.size >= size.0 {
            return Ok(self.lvm.active(&volume)?);
        }
        let _group = self.group_locks.lock(&self.group)?;
        let new_size = volume.size + self.admit(size - Bytes(volume.size), settings)?.0;
        self.lvm.run(&["lvextend", &format!("--size={new_size}b"), &volume.full_name()])?;
        Ok(self.lvm.active(&self.lvm.volume(&volume.full_name())?)?)
    }

    /// An active, partial logical volume of this size: the one that an earlier attempt left, or a new one.
    pub(super) fn ensure_partial(
        &self,
        id: &VolumeId,
        name: &str,
        size: Bytes,
        source: Option<&VolumeId>,
        settings: &NodePool,
    ) -> Result<LogicalVolume, Error> {
        if let Some(earlier) = self.earlier_partial(id, name)? {
            let unit = Bytes(self.require_group()?.extent).max(Bytes::MIB);
            let has_the_size = earlier.size == size.round_up(unit).0;
            let is_in_this_pool = earlier.thin_pool == self.thin.as_deref().unwrap_or_default();
            let has_the_source = tags::value(&earlier.tags, SOURCE) == source.map(VolumeId::as_str);
            // A copy counts on a thin volume to read as zeros.
            let must_be_new = source.is_some() && self.thin.is_some();
            if has_the_size && is_in_this_pool && has_the_source && !must_be_new {
                return Ok(self.lvm.active(&earlier)?);
            }
            self.discard(id, &earlier, false)?;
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
        options.extend(source.map(|source| tags::add(tags::tag(SOURCE, source))));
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

    fn open_writable(&self) -> Result<File, Error> {
        Ok(Exclusive::new(&self.open()?)?.into_file())
    }

    fn fixed_sector_size(&self) -> Result<Option<u32>, Error> {
        Ok(Some(block::sector_size(self.volume.open()?.1)?))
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
        if self.reads_as_zeros() {
            return Ok(());
        }
        wipe::zero(self.lvm, &self.volume)?;
        // A transfer writes to it next, so one that starts again must not count on these zeros.
        Ok(self.lvm.change(&self.volume, &Vec::from_iter(wipe::forget_progress(&self.volume)))?)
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
