//! What the engine asks of a pool's place, whatever kind it is. The engine holds the volume's lock
//! during each call, and keeps the rules that all kinds share.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
};

use api::{
    Bytes, VolumeId,
    local_volume::{Filesystem, RootDirectory},
    storage_node::{NodePool, ThinUse},
};
use host::{
    DeviceNumber, filesystem, filesystem::Kind, loop_device::LoopDevice, mount::Detached, mount_options::MountOptions,
};

use super::{Error, records::Record};

pub(super) trait Store {
    fn inventory(&self, pool: &NodePool) -> Result<Inventory, Error>;

    /// The volume, if it has been finished.
    fn find(&self, id: &VolumeId) -> Result<Option<Stored>, Error>;

    /// The records of those of these volumes that are finished and have one.
    fn records(&self, ids: &[VolumeId]) -> Result<BTreeMap<VolumeId, Record>, Error> {
        Ok(ids.iter().filter_map(|id| Some((id.clone(), self.find(id).ok()??.record?))).collect())
    }

    /// Makes a volume that [`Store::find`] did not find. One step finishes it, record and all.
    fn build(&self, blueprint: &Blueprint<'_>, pool: &NodePool) -> Result<(), Error>;

    fn write_record(&self, id: &VolumeId, record: &Record) -> Result<(), Error>;

    /// Enlarges the volume's device. If it is `raw`, the new part reads as zeros from the start.
    fn extend(&self, id: &VolumeId, size: Bytes, raw: bool, pool: &NodePool) -> Result<(), Error>;

    /// The volume's block device, attached or activated if need be.
    fn device(&self, id: &VolumeId) -> Result<Device, Error>;

    /// Ends the volume, unless it is in use, and returns whether there was anything of it. If it
    /// `was_used`, its data may remain, to be wiped.
    fn remove(&self, id: &VolumeId, was_used: bool) -> Result<bool, Error>;

    /// The sector size to record for the volume, where we choose it.
    fn sector_size(&self, _id: &VolumeId) -> Result<Option<u32>, Error> {
        Ok(None)
    }

    /// Takes back any of the volume's space that has been given away.
    fn keep_reserved(&self, _id: &VolumeId) {}
}

/// What a pool's place holds and can hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Inventory {
    /// What volumes can add up to, those that exist included.
    pub capacity: Bytes,
    /// A volume's size is a multiple of this.
    pub unit: Bytes,
    /// The space that each volume takes, finished or not.
    pub volumes: BTreeMap<VolumeId, Bytes>,
    /// Those of them that have been ended, and wait to be wiped.
    pub ended: BTreeSet<VolumeId>,
    /// Why nothing may be added now, though what is there works.
    pub closed: Option<String>,
    pub thin: Option<ThinUse>,
}

impl Inventory {
    pub fn room(&self) -> Bytes {
        self.capacity - self.volumes.values().copied().sum()
    }

    pub(super) fn admit(&self, size: Bytes, pool: &NodePool) -> Result<(), Error> {
        match (&self.closed, self.room()) {
            (Some(why), _) => Err(Error::Unusable(why.clone())),
            (None, room) if size > room => Err(Error::NoSpace { location: pool.location.clone(), size, room }),
            _ => Ok(()),
        }
    }
}

pub(super) struct Stored {
    /// Of its device.
    pub(super) size: Bytes,
    /// `None` if it is absent or damaged. The volume is sound without it.
    pub(super) record: Option<Record>,
}

/// A block device, which stays as long as this value lives.
pub(super) struct Device {
    pub(super) number: DeviceNumber,
    pub(super) hold: Hold,
}

pub(super) enum Hold {
    Loop(LoopDevice),
    Open {
        _file: File,
    },
    /// Only by a mount of its filesystem.
    Mounted,
}

pub(super) struct Blueprint<'a> {
    pub(super) id: &'a VolumeId,
    pub(super) size: Bytes,
    pub(super) filesystem: Filesystem,
    pub(super) root: RootDirectory,
    pub(super) record: Record,
}

impl Blueprint<'_> {
    /// Sets up the new filesystem's root. The mount also proves, before any data depends on it,
    /// that this kernel accepts what mkfs made.
    pub(super) fn prepare_root(&self, device: &Path, kind: Kind) -> host::Result<()> {
        let mount = Detached::filesystem(device, kind, &MountOptions::default())?;
        filesystem::prepare_root(&mount, self.root.uid, self.root.gid, self.root.mode)
    }
}

/// `None` for a raw volume.
pub(super) fn kind_of(filesystem: Filesystem) -> Option<Kind> {
    match filesystem {
        Filesystem::Ext4 => Some(Kind::Ext4),
        Filesystem::Xfs => Some(Kind::Xfs),
        Filesystem::Raw => None,
    }
}
