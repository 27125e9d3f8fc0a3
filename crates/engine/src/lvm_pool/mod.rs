//! A volume group, or a thin pool in one. A volume is a logical volume that has its id as its name
//! and in its tags. It bears the tag `partial` until it is whole, and is formatted only while it does.

mod setup;
mod space;
mod tags;
pub(super) mod wipe;

use std::collections::BTreeMap;

use api::{Bytes, VolumeId, local_volume::Location, storage_node::NodePool};
use host::{
    block, filesystem,
    lvm::{LogicalVolume, Lvm, VolumeGroup},
};

use self::tags::PARTIAL;
use super::{
    Error,
    locks::Locks,
    records::{DecodeError, Record},
    store::{Blueprint, Device, Hold, Inventory, Store, Stored, kind_of},
};

/// Begins the name of the extents that a raw volume is about to gain, while they are zeroed.
const ANNEX: &str = "mountwright-growing-";
/// An LVM command has fewer than 64 words.
const RANGES_AT_ONCE: usize = 50;

pub(super) struct LvmPool<'a> {
    lvm: &'a Lvm,
    /// Held while space is counted and taken.
    groups: &'a Locks<String>,
    location: Location,
    group: String,
    thin: Option<String>,
}

impl<'a> LvmPool<'a> {
    /// `name` is `group`, or `group/pool`.
    pub(super) fn open(
        lvm: &'a Lvm,
        groups: &'a Locks<String>,
        location: &Location,
        name: &str,
    ) -> Result<Self, Error> {
        let (group, thin) = name.split_once('/').map_or((name, None), |(group, thin)| (group, Some(thin.into())));
        if thin.is_some() {
            lvm.load_thin_support()?;
        }
        Ok(Self { lvm, groups, location: location.clone(), group: group.into(), thin })
    }

    fn require_group(&self) -> Result<VolumeGroup, Error> {
        let absent = || {
            format!("volume group {} is not on this node; attach its disks, make it, or correct the pool", self.group)
        };
        self.lvm.group(&self.group)?.ok_or_else(|| Error::Unusable(absent()))
    }

    /// Our logical volume of this name that belongs to `id`.
    fn lookup(&self, id: &VolumeId, name: &str) -> Result<Option<LogicalVolume>, Error> {
        let tagged = self.lvm.volumes_tagged(&tags::tag("id", id))?.into_iter();
        let named = tagged.filter(|volume| volume.name == name && tags::owner(volume).is_some());
        let (mut here, elsewhere): (Vec<_>, Vec<_>) = named.partition(|volume| volume.group == self.group);
        match (here.pop(), elsewhere.first()) {
            (Some(volume), _) => match tags::later_format(&volume) {
                None => Ok(Some(volume)),
                Some(format) => Err(Error::Unreadable {
                    location: self.location.clone(),
                    file: volume.name,
                    problem: DecodeError::LaterFormat(format).to_string(),
                }),
            },
            (None, Some(other)) => Err(Error::Elsewhere(Location::lvm(
                &other.group,
                Some(other.thin_pool.as_str()).filter(|thin| !thin.is_empty()),
            ))),
            // A group whose disks are away must not look like one that lacks the volume.
            (None, None) => self.require_group().map(|_| None),
        }
    }

    fn finished(&self, id: &VolumeId) -> Result<LogicalVolume, Error> {
        self.lookup(id, id.as_str())?.filter(is_finished).ok_or_else(|| Error::Missing(self.location.clone()))
    }

    /// Checks that `size` more fits, and returns it in whole extents. The caller holds the group's lock.
    fn admit(&self, size: Bytes, pool: &NodePool) -> Result<Bytes, Error> {
        // Only an active thin pool tells how full it is.
        if let Some(thin) = &self.thin
            && let Some(inactive) = self
                .lvm
                .volumes_in(&self.group)?
                .iter()
                .find(|volume| volume.name == *thin && volume.data_percent.is_none())
        {
            self.lvm.run(&["lvchange", "--activate=y", &inactive.full_name()])?;
        }
        let inventory = self.inventory(pool)?;
        let size = size.round_up(inventory.unit);
        inventory.admit(size, pool).map(|()| size)
    }

    /// A logical volume has the largest sector size of its disks, so extents on another disk can change it.
    fn refuse_larger_sectors(&self, volume: &LogicalVolume) -> Result<(), Error> {
        let (_held, device) = self.lvm.active(volume)?.open()?;
        let own = block::sector_size(device)?;
        for disk in self.lvm.disks_of(&self.group)? {
            let size = block::sector_size(disk)?;
            if size > own {
                return Err(Error::Unusable(format!(
                    "{} has sectors of {size} bytes, and would change the raw volume's own of {own}; take that disk out of volume group {}",
                    disk.node()?.display(),
                    self.group
                )));
            }
        }
        Ok(())
    }

    /// An unfinished logical volume of this size: the one that an earlier attempt left, or a new one.
    fn partial(&self, id: &VolumeId, name: &str, size: Bytes, pool: &NodePool) -> Result<LogicalVolume, Error> {
        if let Some(earlier) = self.lookup(id, name)? {
            let unit = Bytes(self.require_group()?.extent).max(Bytes::MIB);
            if is_finished(&earlier) {
                return Err(Error::Unusable(format!("{} has appeared meanwhile", earlier.full_name())));
            } else if earlier.size == size.round_up(unit).0
                && earlier.thin_pool == self.thin.as_deref().unwrap_or_default()
            {
                return Ok(self.lvm.active(&earlier)?);
            }
            wipe::remove(self.lvm, &earlier)?;
        }
        let _group = self.groups.lock(&self.group)?;
        let size = self.admit(size, pool)?.0;
        let shape = match &self.thin {
            Some(thin) => [format!("--virtualsize={size}b"), format!("--thinpool={thin}"), "--type=thin".into()],
            // An old signature at either end would mislead mkfs, and the node's udev.
            None => [format!("--size={size}b"), "--zero=y".into(), "--wipesignatures=y".into()],
        };
        let marks = tags::identity(id).into_iter().chain([PARTIAL.into()]).map(|tag| format!("--addtag={tag}"));
        let options: Vec<String> = shape.into_iter().chain(marks).collect();
        let words = ["lvcreate", "--yes", "--name", name]
            .into_iter()
            .chain(options.iter().map(String::as_str))
            .chain([self.group.as_str()]);
        self.lvm.run(&words.collect::<Vec<_>>())?;
        Ok(self.lvm.active(&self.lvm.volume(&format!("{}/{name}", self.group))?)?)
    }
}

fn is_finished(volume: &LogicalVolume) -> bool {
    volume.tags.iter().all(|tag| tag != PARTIAL)
}

impl Store for LvmPool<'_> {
    /// It takes no lock, so a survey does not queue behind a burst of claims.
    fn inventory(&self, pool: &NodePool) -> Result<Inventory, Error> {
        let (group, volumes) = (self.require_group()?, self.lvm.volumes_in(&self.group)?);
        match &self.thin {
            None => Ok(space::thick(&self.group, &group, &volumes)),
            Some(thin) => space::thin(&self.group, &group, &volumes, thin, pool.overcommit_percent.unwrap_or(100)),
        }
    }

    fn find(&self, id: &VolumeId) -> Result<Option<Stored>, Error> {
        let finished = self.lookup(id, id.as_str())?.filter(is_finished);
        Ok(finished.map(|volume| Stored { size: Bytes(volume.size), record: tags::decode(&volume.tags) }))
    }

    fn records(&self, ids: &[VolumeId]) -> Result<BTreeMap<VolumeId, Record>, Error> {
        let record = |volume: &LogicalVolume| {
            let id = tags::owner(volume).filter(|id| volume.name == id.as_str() && ids.contains(id))?;
            Some((id, tags::decode(&volume.tags).filter(|_| tags::later_format(volume).is_none())?))
        };
        Ok(self.lvm.volumes_in(&self.group)?.iter().filter(|volume| is_finished(volume)).filter_map(record).collect())
    }

    fn build(&self, blueprint: &Blueprint<'_>, pool: &NodePool) -> Result<(), Error> {
        let volume = self.partial(blueprint.id, blueprint.id.as_str(), blueprint.size, pool)?;
        match kind_of(blueprint.filesystem) {
            Some(kind) => {
                let (file, device) = volume.open()?;
                filesystem::format(&file, kind, self.thin.is_some())?;
                blueprint.prepare_root(&device.node()?, kind)?;
            }
            // We wipe what we free, but these extents may have been somebody else's.
            None if self.thin.is_none() => wipe::zero(self.lvm, &volume)?,
            None => {}
        }
        let record = tags::changes(&volume.tags, &Record { size: volume.size, ..blueprint.record.clone() });
        wipe::change(
            self.lvm,
            &volume,
            record.into_iter().chain(wipe::forget_progress(&volume)).chain([format!("--deltag={PARTIAL}")]),
        )
    }

    fn write_record(&self, id: &VolumeId, record: &Record) -> Result<(), Error> {
        let volume = self.finished(id)?;
        wipe::change(self.lvm, &volume, tags::changes(&volume.tags, record))
    }

    fn extend(&self, id: &VolumeId, size: Bytes, raw: bool, pool: &NodePool) -> Result<(), Error> {
        let volume = self.finished(id)?;
        let more = size - Bytes(volume.size);
        if !raw || self.thin.is_some() {
            let _group = self.groups.lock(&self.group)?;
            let size = format!("--size={}b", volume.size + self.admit(more, pool)?.0);
            return Ok(self.lvm.run(&["lvextend", &size, &volume.full_name()])?);
        }
        self.refuse_larger_sectors(&volume)?;
        // A pod sees new extents at once, so zero them apart, and then add exactly those.
        let annex = self.partial(id, &format!("{ANNEX}{}", volume.uuid()), more, pool)?;
        wipe::zero(self.lvm, &annex)?;
        let _group = self.groups.lock(&self.group)?;
        let (extents, name) = (self.lvm.extents_of(&annex)?, volume.full_name());
        wipe::remove(self.lvm, &annex)?;
        for ranges in extents.chunks(RANGES_AT_ONCE) {
            let words = ["lvextend", "--extents=+100%PVS", &name].into_iter().chain(ranges.iter().map(String::as_str));
            self.lvm.run(&words.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn device(&self, id: &VolumeId) -> Result<Device, Error> {
        let (file, number) = self.lvm.active(&self.finished(id)?)?.open()?;
        Ok(Device { number, hold: Hold::Open { _file: file } })
    }

    fn remove(&self, id: &VolumeId, was_used: bool) -> Result<bool, Error> {
        let tagged = self.lvm.volumes_tagged(&tags::tag("id", id))?.into_iter();
        let here: Vec<_> =
            tagged.filter(|volume| volume.group == self.group && tags::owner(volume).is_some()).collect();
        let main = here.iter().find(|volume| volume.name == id.as_str());
        main.map(wipe::ensure_unused).transpose()?;
        for annex in here.iter().filter(|volume| volume.name.starts_with(ANNEX)) {
            wipe::remove(self.lvm, annex)?;
        }
        match main {
            // A thin pool zeroes each block when it hands it out again.
            Some(volume) if was_used && is_finished(volume) && volume.thin_pool.is_empty() => {
                wipe::end(self.lvm, volume, id)?
            }
            Some(volume) => wipe::remove(self.lvm, volume)?,
            None => {}
        }
        Ok(main.is_some())
    }
}
