//! What the engine asks of every kind of pool: to allocate, find, extend and remove storage. A pool never formats.
//! The engine holds the volume's lock during each call, and keeps the rules that all kinds share.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
};

use host::block_map::BlockMap;
use values::{Bytes, NodePool, Problem, ThinUse, VolumeId};

use crate::{Error, Refusal, records::Record, stack::Base, view::Views};

pub(crate) trait Pool: Views {
    fn inventory(&self, settings: &NodePool) -> Result<Inventory, Error>;

    /// The volume, if it has been committed.
    fn find(&self, id: &VolumeId) -> Result<Option<Stored>, Error>;

    /// The records of these volumes. A volume that is partial or has no record is left out.
    fn records(&self, ids: &[VolumeId]) -> Result<BTreeMap<VolumeId, Record>, Error> {
        let record_of = |id: &VolumeId| {
            let stored = self.find(id).ok().flatten()?;
            Some((id.clone(), stored.record?))
        };
        Ok(ids.iter().filter_map(record_of).collect())
    }

    /// Takes space for a new volume. It never returns the storage of a committed one.
    fn allocate(&self, id: &VolumeId, size: Bytes, settings: &NodePool) -> Result<Box<dyn Allocation + '_>, Error>;

    /// The same for a copy of `source`, in place of what an earlier attempt has left. A snapshot is never written
    /// again, so the pool need reserve no more than its `blocks`.
    fn allocate_copy(
        &self,
        id: &VolumeId,
        size: Bytes,
        source: &VolumeId,
        blocks: Option<&BlockMap>,
        settings: &NodePool,
    ) -> Result<Box<dyn Allocation + '_>, Error>;

    /// The partial copy, as an earlier call has left it.
    fn reopen(&self, id: &VolumeId) -> Result<Option<Box<dyn Allocation + '_>>, Error>;

    /// A partial volume that has the contents of `source` in this pool at once, if the pool can share blocks for good.
    fn share(
        &self,
        _id: &VolumeId,
        _size: Bytes,
        _source: &VolumeId,
        _settings: &NodePool,
    ) -> Option<Result<Box<dyn Allocation + '_>, Error>> {
        None
    }

    /// What a snapshot takes here, of a volume that has `used` of its `size` in use.
    fn room_of_snapshot(&self, size: Bytes, _used: Bytes) -> Bytes {
        size
    }

    fn write_record(&self, id: &VolumeId, record: &Record) -> Result<(), Error>;

    /// Enlarges the volume's storage. If the volume `is_raw`, the new part reads as zeros from the first moment.
    fn extend(&self, id: &VolumeId, size: Bytes, is_raw: bool, settings: &NodePool) -> Result<(), Error>;

    /// The committed volume's block device, attached or activated if need be.
    fn attach(&self, id: &VolumeId) -> Result<Base, Error>;

    /// Removes the volume, unless it is in use, and returns whether there was anything of it. The data of a volume
    /// that `was_used` may remain until it is wiped.
    fn remove(&self, id: &VolumeId, was_used: bool) -> Result<bool, Error>;

    /// The volume's storage, unless it would have to be activated first. One that is suspended is resumed.
    fn peek(&self, id: &VolumeId) -> Result<Option<File>, Error>;

    /// The UUID to record for the volume's filesystem, if this kind of pool needs one to tell volumes apart.
    fn filesystem_uuid(&self, _id: &VolumeId) -> Result<Option<String>, Error> {
        Ok(None)
    }

    /// Whether something other than a pod has just written to the volume's storage.
    fn is_being_copied(&self, _id: &VolumeId) -> bool {
        false
    }

    /// The sector size to record for the volume, if this kind of pool chooses one.
    fn sector_size(&self, _id: &VolumeId) -> Result<Option<u32>, Error> {
        Ok(None)
    }

    /// Reserves again any of the volume's space that has been given away.
    fn keep_reserved(&self, _id: &VolumeId) {}
}

/// The storage of a partial volume.
pub(crate) trait Allocation {
    /// The storage itself: an image file, or a logical volume.
    fn open(&self) -> Result<File, Error>;

    /// The same, for writing.
    fn open_writable(&self) -> Result<File, Error>;

    fn attach(&self) -> Result<Base, Error>;

    /// The size of its sectors, if it cannot be given another by its record.
    fn fixed_sector_size(&self) -> Result<Option<u32>, Error>;

    /// Whether the storage is known to have held nothing but zeros when it was allocated.
    fn reads_as_zeros(&self) -> bool;

    /// Makes all of the storage read as zeros, durably. It may return [`Error::Unfinished`].
    fn ensure_zeros(&self) -> Result<(), Error>;

    /// Turns the storage into a volume with this record, in one atomic step.
    fn commit(self: Box<Self>, record: Record) -> Result<(), Error>;

    /// Ends an attempt that did not fill the storage. A pool may keep the storage for the next attempt.
    fn abandon(self: Box<Self>);
}

/// A committed volume, as its pool has it.
pub(crate) struct Stored {
    /// The size of its storage.
    pub(crate) size: Bytes,
    /// What it takes of the pool. Only a snapshot can take less than its size.
    pub(crate) room: Bytes,
    /// `None` if the record is absent or damaged. The volume is sound without it.
    pub(crate) record: Option<Record>,
}

/// What a pool's location holds and can hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Inventory {
    /// What volumes can add up to, those that exist included.
    pub capacity: Bytes,
    /// A volume's size is a multiple of this.
    pub unit: Bytes,
    /// The space that each volume or snapshot takes, partial or committed, with the view that it is copied from.
    pub volumes: BTreeMap<VolumeId, Bytes>,
    /// The volumes whose erasure has begun. They take their space until they are wiped.
    pub erasing: BTreeSet<VolumeId>,
    /// Why nothing may be added now, although the volumes that exist work.
    pub problem: Option<Problem>,
    pub thin: Option<ThinUse>,
}

impl Inventory {
    pub fn free_space(&self) -> Bytes {
        self.capacity - self.volumes.values().copied().sum()
    }

    /// Checks that `size` more may be taken.
    pub(crate) fn admit(&self, size: Bytes, settings: &NodePool) -> Result<(), Error> {
        if let Some(problem) = &self.problem {
            return Err(Refusal::PoolClosed(problem.clone()).into());
        }
        let free = self.free_space();
        if size > free {
            return Err(Error::NoSpace { location: settings.location.clone(), size, free });
        }
        Ok(())
    }
}
