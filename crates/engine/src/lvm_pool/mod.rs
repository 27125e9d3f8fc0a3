//! A pool in a volume group, or in one of its thin pools. A volume is a logical volume that has its id as its name
//! and in its tags. It is allocated with the tag `partial`, and committed by replacing that tag with its record.

mod allocation;
mod setup;
mod space;
mod tags;
mod views;
pub(crate) mod wipe;

use std::{collections::BTreeMap, fs::File, io::ErrorKind};

use host::{
    block,
    block_map::BlockMap,
    lvm::{LogicalVolume, Lvm, VolumeGroup},
};
use values::{Bytes, Location, NodePool, VolumeId};

pub(crate) use self::tags::LOCAL_LVM_PROVISIONER;
use crate::{
    Error, Refusal,
    locks::Locks,
    pool::{Allocation, Inventory, Pool, Stored},
    records::{DecodeError, Record},
    stack::Base,
};

/// Begins the name of a temporary logical volume. It holds the extents that a raw volume is about to gain,
/// while they are zeroed.
const GROWING: &str = "mountwright-growing-";
/// An LVM command has fewer than 64 words.
const RANGES_AT_ONCE: usize = 50;

pub(crate) struct LvmPool<'a> {
    lvm: &'a Lvm,
    /// A group's lock is held while its space is counted and taken.
    group_locks: &'a Locks<String>,
    location: Location,
    group: String,
    thin: Option<String>,
}

impl<'a> LvmPool<'a> {
    /// `name` is `group`, or `group/pool`.
    pub(crate) fn open(
        lvm: &'a Lvm,
        group_locks: &'a Locks<String>,
        location: &Location,
        name: &str,
    ) -> Result<Self, Error> {
        let (group, thin) = match name.split_once('/') {
            Some((group, thin)) => (group, Some(thin.into())),
            None => (name, None),
        };
        if thin.is_some() {
            lvm.load_thin_support()?;
        }
        Ok(Self { lvm, group_locks, location: location.clone(), group: group.into(), thin })
    }

    fn find_group(&self) -> Result<Option<VolumeGroup>, Error> {
        self.lvm.group(&self.group).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Refusal::Namesakes(error).into(),
            _ => error.into(),
        })
    }

    fn require_group(&self) -> Result<VolumeGroup, Error> {
        self.find_group()?.ok_or_else(|| Refusal::NoGroup { group: self.group.clone() }.into())
    }

    /// Our logical volumes that belong to `id`, in every group.
    fn owned_by(&self, id: &VolumeId) -> host::Result<impl Iterator<Item = LogicalVolume>> {
        let tagged = self.lvm.volumes_tagged(&tags::tag("id", id))?;
        Ok(tagged.into_iter().filter(|volume| tags::owner(volume).is_some()))
    }

    /// Our logical volume of this name that belongs to `id`, partial or committed.
    fn lookup(&self, id: &VolumeId, name: &str) -> Result<Option<LogicalVolume>, Error> {
        let named = self.owned_by(id)?.filter(|volume| volume.name == name);
        let (mut here, elsewhere): (Vec<_>, Vec<_>) = named.partition(|volume| volume.group == self.group);
        if let Some(volume) = here.pop() {
            return match tags::later_format(&volume) {
                None => Ok(Some(volume)),
                Some(format) => Err(Error::Unreadable {
                    location: self.location.clone(),
                    file: volume.name,
                    cause: DecodeError::LaterFormat(format),
                }),
            };
        }
        if let Some(other) = elsewhere.first() {
            let thin = Some(other.thin_pool.as_str()).filter(|thin| !thin.is_empty());
            return Err(Error::Elsewhere(Location::lvm(&other.group, thin)));
        }
        // A group whose disks are away must not look like a group that lacks the volume.
        self.require_group()?;
        Ok(None)
    }

    fn committed(&self, id: &VolumeId) -> Result<LogicalVolume, Error> {
        self.lookup(id, id.as_str())?.filter(tags::is_committed).ok_or_else(|| Error::Missing(self.location.clone()))
    }

    /// Checks that `size` more fits, and returns it in whole extents. The caller holds the group's lock.
    fn admit(&self, size: Bytes, settings: &NodePool) -> Result<Bytes, Error> {
        self.activate_thin_pool()?;
        let inventory = self.inventory(settings)?;
        let size = size.round_up(inventory.unit);
        inventory.admit(size, settings)?;
        Ok(size)
    }

    /// Only an active thin pool tells how full it is.
    fn activate_thin_pool(&self) -> host::Result<()> {
        let Some(thin) = &self.thin else { return Ok(()) };
        let volumes = self.lvm.volumes_in(&self.group)?;
        match volumes.iter().find(|volume| volume.name == *thin && volume.data_percent.is_none()) {
            Some(inactive) => self.lvm.run(&["lvchange", "--activate=y", &inactive.full_name()]),
            None => Ok(()),
        }
    }

    /// A logical volume has the largest sector size of its disks, so extents on another disk can change it.
    fn refuse_larger_sectors(&self, volume: &LogicalVolume) -> Result<(), Error> {
        let (_open, device) = self.lvm.active(volume)?.open()?;
        let own = block::sector_size(device)?;
        for disk in self.lvm.disks_of(&self.group)? {
            let size = block::sector_size(disk)?;
            if size > own {
                return Err(Refusal::LargerSectors { disk: disk.node()?, size, own, group: self.group.clone() }.into());
            }
        }
        Ok(())
    }

    /// A pod sees a raw volume's new extents at once. So they are zeroed in a temporary logical volume first,
    /// and then exactly those extents are added.
    fn extend_with_zeros(
        &self,
        id: &VolumeId,
        volume: &LogicalVolume,
        more: Bytes,
        settings: &NodePool,
    ) -> Result<(), Error> {
        self.refuse_larger_sectors(volume)?;
        let temporary = self.ensure_partial(id, &format!("{GROWING}{}", volume.uuid()), more, None, settings)?;
        wipe::zero(self.lvm, &temporary)?;
        let _group = self.group_locks.lock(&self.group)?;
        let extents = self.lvm.extents_of(&temporary)?;
        self.lvm.remove(&temporary)?;
        let name = volume.full_name();
        for ranges in extents.chunks(RANGES_AT_ONCE) {
            let mut words = vec!["lvextend", "--extents=+100%PVS", &name];
            words.extend(ranges.iter().map(String::as_str));
            self.lvm.run_to_its_end(&words)?;
        }
        Ok(())
    }
}

impl Pool for LvmPool<'_> {
    /// It takes no lock, so a scan does not queue behind a burst of claims.
    fn inventory(&self, settings: &NodePool) -> Result<Inventory, Error> {
        let group = self.require_group()?;
        let volumes = self.lvm.volumes_in(&self.group)?;
        let mut inventory = match &self.thin {
            None => space::thick(&self.group, &group, &volumes),
            Some(thin) => space::thin(&self.group, &group, &volumes, thin, settings.overcommit_percent.unwrap_or(100))?,
        };
        if group.is_stranger {
            let refusal = Refusal::AnotherGroup { group: self.group.clone(), note: self.lvm.note_of(&self.group) };
            inventory.problem = Some(Error::from(refusal).to_problem());
        }
        Ok(inventory)
    }

    fn find(&self, id: &VolumeId) -> Result<Option<Stored>, Error> {
        let committed = self.lookup(id, id.as_str())?.filter(tags::is_committed);
        Ok(committed.map(|volume| {
            let size = Bytes(volume.size);
            Stored { size, room: size, record: tags::decode(&volume.tags) }
        }))
    }

    fn records(&self, ids: &[VolumeId]) -> Result<BTreeMap<VolumeId, Record>, Error> {
        let mut records = BTreeMap::new();
        for volume in self.lvm.volumes_in(&self.group)? {
            let Some(id) = tags::owner(&volume) else { continue };
            let is_wanted = volume.name == id.as_str() && ids.contains(&id);
            let is_readable = tags::is_committed(&volume) && tags::later_format(&volume).is_none();
            if is_wanted
                && is_readable
                && let Some(record) = tags::decode(&volume.tags)
            {
                records.insert(id, record);
            }
        }
        Ok(records)
    }

    fn allocate(&self, id: &VolumeId, size: Bytes, settings: &NodePool) -> Result<Box<dyn Allocation + '_>, Error> {
        Ok(self.partial(self.ensure_partial(id, id.as_str(), size, None, settings)?))
    }

    fn allocate_copy(
        &self,
        id: &VolumeId,
        size: Bytes,
        source: &VolumeId,
        _blocks: Option<&BlockMap>,
        settings: &NodePool,
    ) -> Result<Box<dyn Allocation + '_>, Error> {
        Ok(self.partial(self.ensure_partial(id, id.as_str(), size, Some(source), settings)?))
    }

    fn reopen(&self, id: &VolumeId) -> Result<Option<Box<dyn Allocation + '_>>, Error> {
        let Some(volume) = self.earlier_partial(id, id.as_str())? else { return Ok(None) };
        Ok(Some(self.partial(self.lvm.active(&volume)?)))
    }

    fn share(
        &self,
        id: &VolumeId,
        size: Bytes,
        source: &VolumeId,
        settings: &NodePool,
    ) -> Option<Result<Box<dyn Allocation + '_>, Error>> {
        self.thin.as_ref()?;
        Some(self.share_thin(id, size, source, settings).map(|volume| self.partial(volume)))
    }

    fn write_record(&self, id: &VolumeId, record: &Record) -> Result<(), Error> {
        let volume = self.committed(id)?;
        Ok(self.lvm.change(&volume, &tags::changes(&volume.tags, record))?)
    }

    fn extend(&self, id: &VolumeId, size: Bytes, is_raw: bool, settings: &NodePool) -> Result<(), Error> {
        let volume = self.committed(id)?;
        if volume.has_snapshots() {
            return Err(Refusal::SnapshotPreventsGrowth.into());
        }
        let more = size - Bytes(volume.size);
        if is_raw && self.thin.is_none() {
            return self.extend_with_zeros(id, &volume, more, settings);
        }
        let _group = self.group_locks.lock(&self.group)?;
        let new_size = volume.size + self.admit(more, settings)?.0;
        Ok(self.lvm.run_to_its_end(&["lvextend", &format!("--size={new_size}b"), &volume.full_name()])?)
    }

    fn attach(&self, id: &VolumeId) -> Result<Base, Error> {
        let (file, number) = self.lvm.active(&self.committed(id)?)?.open()?;
        Ok(Base::LogicalVolume { number, _open: file })
    }

    fn peek(&self, id: &VolumeId) -> Result<Option<File>, Error> {
        let volume = self.committed(id)?;
        if volume.device().is_none() {
            return Ok(None);
        }
        // LVM's lock makes this wait for a command that is still at work.
        let volume = if volume.is_suspended() { self.lvm.active(&volume)? } else { volume };
        Ok(Some(volume.open()?.0))
    }

    fn remove(&self, id: &VolumeId, was_used: bool) -> Result<bool, Error> {
        let here: Vec<LogicalVolume> = self.owned_by(id)?.filter(|volume| volume.group == self.group).collect();
        let main = here.iter().find(|volume| volume.name == id.as_str());
        if let Some(volume) = main {
            wipe::ensure_unused(volume)?;
        }
        for temporary in here.iter().filter(|volume| volume.name.starts_with(GROWING)) {
            self.lvm.remove(temporary)?;
        }
        let Some(volume) = main else { return Ok(false) };
        self.discard(id, volume, was_used)?;
        Ok(true)
    }
}
