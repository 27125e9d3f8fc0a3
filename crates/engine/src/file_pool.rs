//! A file pool's directory. A volume is built as `ID.partial` and becomes `ID.img` by one rename,
//! so an image is always whole, and nothing here ever formats a file of that name.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
};

use api::{Bytes, VolumeId, local_volume::Location, storage_node::NodePool, storage_pool::Reserve};
use host::{
    Context, DeviceNumber, block,
    dir::Dir,
    filesystem, fstab,
    loop_device::{self, LoopDevice},
    sectors,
};

use super::{
    Error,
    locks::Locks,
    records::{self, DecodeError, MARKER, Marker, Record},
    store::{Blueprint, Device, Hold, Inventory, Store, Stored, kind_of},
};

const VOLUMES: &str = "volumes";
const IMAGE: &str = "img";
const PARTIAL: &str = "partial";
const RECORD: &str = "json";

pub(super) struct FilePool<'a> {
    location: Location,
    volumes: Dir,
    /// By filesystem, because pools can share one.
    disks: &'a Locks<DeviceNumber>,
}

fn name(id: &VolumeId, extension: &str) -> String {
    format!("{id}.{extension}")
}

pub(super) fn image_name(id: &VolumeId) -> String {
    name(id, IMAGE)
}

/// A pool that started under a disk's mount point would be hidden, volumes and all, when the disk is mounted.
fn refuse_bare_directory(root: &Dir, path: &str) -> Result<(), Error> {
    if let Some(dir) = root.resolve(Path::new(path))?
        && dir.size_of(MARKER)?.is_some()
    {
        return Ok(());
    }
    match fstab::missing_mount(root, Path::new(path))? {
        None => Ok(()),
        Some(point) => Err(Error::Unusable(format!(
            "{path} belongs on the disk at {}, which is not mounted; mount it, or take it out of the node's /etc/fstab and mount units",
            point.display()
        ))),
    }
}

impl<'a> FilePool<'a> {
    /// Opens a pool that has been started. Changes nothing.
    pub(super) fn open(root: &Dir, path: &str, disks: &'a Locks<DeviceNumber>) -> Result<Self, Error> {
        let location = Location::Directory(path.into());
        let Some(dir) = root.resolve(Path::new(path))? else { return Err(Error::Unmarked(location)) };
        match dir.read(MARKER)? {
            None => Err(Error::Unmarked(location)),
            // The operator's word that this directory is right.
            Some(text) if text.trim_ascii().is_empty() => {
                Ok(Self { location, disks, volumes: dir.create_dir(VOLUMES, 0o700)? })
            }
            Some(text) => match records::decode::<Marker>(&text) {
                Ok(_) => Ok(Self { location, disks, volumes: dir.open_dir(VOLUMES)? }),
                Err(problem) => Err(Error::Unreadable { location, file: MARKER.into(), problem: problem.to_string() }),
            },
        }
    }

    /// Starts the pool if its marker is empty, or is absent and it `may_be_new`.
    pub(super) fn start(root: &Dir, path: &str, pool: &str, may_be_new: bool) -> Result<(), Error> {
        if may_be_new {
            refuse_bare_directory(root, path)?;
        }
        let dir =
            if may_be_new { Some(root.resolve_or_create(Path::new(path))?) } else { root.resolve(Path::new(path))? };
        if let Some(dir) = dir
            && dir.read(MARKER)?.map_or(may_be_new, |text| text.trim_ascii().is_empty())
        {
            dir.create_dir(VOLUMES, 0o700)?;
            dir.replace(MARKER, &records::encode(&Marker::new(pool)))?;
            dir.sync()?;
            tracing::info!(pool, path, "started a pool");
        }
        Ok(())
    }

    fn count(&self, pool: &NodePool) -> Result<Inventory, Error> {
        let (mut volumes, mut allocated) = (BTreeMap::new(), Bytes::ZERO);
        for file in self.volumes.names()? {
            let Some((stem, IMAGE | PARTIAL)) = file.rsplit_once('.') else { continue };
            let Ok(id) = stem.parse::<VolumeId>() else { continue };
            // A finished volume may have taken its final name since the listing.
            let size = match self.volumes.size_of(&file)? {
                None => self.volumes.size_of(&name(&id, IMAGE))?,
                found => found,
            };
            if let Some(size) = size
                && volumes.insert(id, Bytes(size.length)).is_none()
            {
                allocated = allocated + Bytes(size.allocated.min(size.length));
            }
        }
        // A hole in an image adds to the disk's free space and takes as much from `allocated`, so
        // it is never promised twice.
        let disk = self.volumes.usage()?.bytes;
        let total = Bytes(disk.total);
        let reserve = pool.reserve.map_or(Reserve::default_for(total), |reserve| reserve.of(total));
        let on_disk = Bytes(disk.available) + allocated - reserve;
        let closed = self.volumes.cannot_reserve()?.map(|filesystem| {
            format!(
                "{} is on {filesystem}, which cannot reserve a volume's space; give the pool a directory on ext4, XFS or Btrfs, such as on a zvol",
                self.location
            )
        });
        Ok(Inventory {
            capacity: pool.limit.map_or(on_disk, |limit| limit.min(on_disk)).round_down(Bytes::MIB),
            unit: Bytes::MIB,
            volumes,
            ended: BTreeSet::new(),
            closed,
            thin: None,
        })
    }

    fn image(&self, id: &VolumeId) -> Result<File, Error> {
        self.volumes.open_file(&name(id, IMAGE))?.ok_or_else(|| Error::Missing(self.location.clone()))
    }

    fn build_partial(&self, blueprint: &Blueprint<'_>, pool: &NodePool) -> Result<(), Error> {
        let disk = self.disks.lock(&self.volumes.device()?)?;
        self.count(pool)?.admit(blueprint.size, pool)?;
        let image = self.volumes.create_file(&name(blueprint.id, PARTIAL))?;
        filesystem::overwrite_in_place(&image)?;
        filesystem::allocate(&image, blueprint.size.0)?;
        drop(disk);

        let sector_size = loop_device::best_sector_size(&image);
        match kind_of(blueprint.filesystem) {
            Some(kind) => {
                filesystem::format(&image, kind, true)?;
                let device = LoopDevice::attach(&image, sector_size)?;
                blueprint.prepare_root(&device.path(), kind)?;
            }
            None => image.sync_all().context(|| "flush the image")?,
        }
        let record = Record { sector_size: Some(sector_size), ..blueprint.record.clone() };
        Ok(self.volumes.replace(&name(blueprint.id, RECORD), &records::encode(&record))?)
    }

    /// The size on record. A volume that has none keeps what it is found with: the size of its attached device,
    /// or the one that its content depends on, or else the one that it would get on this disk.
    fn kept_sector_size(&self, id: &VolumeId) -> Result<u32, Error> {
        if let Some(recorded) = self.find(id)?.and_then(|stored| stored.record?.sector_size) {
            return Ok(recorded);
        }
        let image = self.image(id)?;
        Ok(match LoopDevice::find(&image, &name(id, IMAGE))? {
            Some(attached) => block::sector_size(attached.number()?)?,
            None => sectors::shown_by(&image)?.unwrap_or_else(|| loop_device::best_sector_size(&image)),
        })
    }
}

impl Store for FilePool<'_> {
    /// Counts under the disk's lock, so that no allocation falls between the two measurements.
    fn inventory(&self, pool: &NodePool) -> Result<Inventory, Error> {
        let _disk = self.disks.lock(&self.volumes.device()?)?;
        self.count(pool)
    }

    fn find(&self, id: &VolumeId) -> Result<Option<Stored>, Error> {
        let file = name(id, RECORD);
        let record = match self.volumes.read(&file)?.map(|text| records::decode(&text)) {
            Some(Ok(record)) => Some(record),
            None | Some(Err(DecodeError::Damaged(_))) => None,
            Some(Err(problem)) => {
                return Err(Error::Unreadable { location: self.location.clone(), file, problem: problem.to_string() });
            }
        };
        Ok(self.volumes.size_of(&name(id, IMAGE))?.map(|size| Stored { size: Bytes(size.length), record }))
    }

    fn build(&self, blueprint: &Blueprint<'_>, pool: &NodePool) -> Result<(), Error> {
        let partial = name(blueprint.id, PARTIAL);
        // Start afresh: an earlier attempt's mkfs may still be writing to its file.
        self.volumes.remove_file(&partial)?;
        self.build_partial(blueprint, pool).inspect_err(|_| {
            if let Err(error) = self.volumes.remove_file(&partial) {
                tracing::warn!(volume = %blueprint.id, %error, "a failed attempt left its file");
            }
        })?;
        self.volumes.rename(&partial, &name(blueprint.id, IMAGE))?;
        Ok(self.volumes.sync()?)
    }

    fn write_record(&self, id: &VolumeId, record: &Record) -> Result<(), Error> {
        self.volumes.replace(&name(id, RECORD), &records::encode(record))?;
        Ok(self.volumes.sync()?)
    }

    fn extend(&self, id: &VolumeId, size: Bytes, _raw: bool, pool: &NodePool) -> Result<(), Error> {
        let (image, disk) = (self.image(id)?, self.disks.lock(&self.volumes.device()?)?);
        let inventory = self.count(pool)?;
        inventory.admit(size - inventory.volumes.get(id).copied().unwrap_or_default(), pool)?;
        filesystem::allocate(&image, size.0)?;
        drop(disk);
        Ok(image.sync_all().context(|| "flush the image")?)
    }

    fn device(&self, id: &VolumeId) -> Result<Device, Error> {
        let image = self.image(id)?;
        let device = match LoopDevice::find(&image, &name(id, IMAGE))? {
            Some(attached) => attached,
            None => LoopDevice::attach(&image, self.kept_sector_size(id)?)?,
        };
        Ok(Device { number: device.number()?, hold: Hold::Loop(device) })
    }

    fn remove(&self, id: &VolumeId, _was_used: bool) -> Result<bool, Error> {
        let file = name(id, IMAGE);
        if let Some(image) = self.volumes.open_file(&file)?
            && let Some(device) = LoopDevice::find(&image, &file)?
        {
            return Err(Error::InUse { device: device.path() });
        }
        let mut changed = false;
        // The record goes last, so whatever a crash leaves still says whose it is.
        for extension in [IMAGE, PARTIAL, &Dir::draft_of(RECORD), RECORD] {
            changed |= self.volumes.remove_file(&name(id, extension))?;
        }
        self.volumes.sync()?;
        Ok(changed)
    }

    fn sector_size(&self, id: &VolumeId) -> Result<Option<u32>, Error> {
        self.kept_sector_size(id).map(Some)
    }

    /// Fills holes, such as those of an image that was restored from a backup.
    fn keep_reserved(&self, id: &VolumeId) {
        let refill = || match self.volumes.size_of(&name(id, IMAGE))? {
            Some(size) if size.allocated < size.length => Ok(filesystem::allocate(&self.image(id)?, size.length)?),
            _ => Ok::<_, Error>(()),
        };
        if let Err(error) = refill() {
            tracing::warn!(volume = %id, %error, "the volume's space is not all reserved");
        }
    }
}
