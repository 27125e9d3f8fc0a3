//! A pool of image files in one directory. A volume is allocated as `ID.partial`, and committed by renaming
//! that to `ID.img`, so an image is always whole. Its record is `ID.json`. A snapshot is stored in the same way,
//! as a sparse image.

mod views;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::ErrorKind,
    path::Path,
    time::Duration,
};

use host::{
    Context, DeviceNumber, block,
    block_map::BlockMap,
    dir::{Dir, FileSize},
    extents, features,
    filesystem::{self, Amounts},
    fstab,
    loop_device::{self, LoopDevice},
    sectors, superblock,
};
use values::{Bytes, Filesystem, Location, NodePool, Problem, Reserve, VolumeId, volume::reason};

use crate::{
    Error, Refusal,
    error::MAKE_WRITABLE,
    locks::Locks,
    pool::{Allocation, Inventory, Pool, Stored},
    records::{self, DecodeError, MARKER, Marker, Record},
    stack::{Base, Stack},
};

const VOLUMES: &str = "volumes";
const IMAGE: &str = "img";
const PARTIAL: &str = "partial";
const RECORD: &str = "json";
const ROOM: &str = "room";
/// Its image, its record, and the draft of its next record.
const INODES_OF_A_VOLUME: u64 = 3;
/// A program that copies an image writes to it more often than this.
const COPY_PAUSE: Duration = Duration::from_secs(5);

pub(crate) struct FilePool<'a> {
    location: Location,
    directory: Dir,
    volumes: Dir,
    /// One lock for each filesystem, because pools can share one. It is held while space is counted and taken.
    disk_locks: &'a Locks<DeviceNumber>,
}

struct PartialImage<'a> {
    volumes: &'a Dir,
    id: VolumeId,
    file: File,
    sector_size: u32,
}

fn name(id: &VolumeId, extension: &str) -> String {
    format!("{id}.{extension}")
}

pub(crate) fn image_name(id: &VolumeId) -> String {
    name(id, IMAGE)
}

/// A volume's holes are promised to it. A snapshot's are not.
fn room_of(id: &VolumeId, image: FileSize) -> Bytes {
    Bytes(if id.is_snapshot() { image.allocated.min(image.length) } else { image.length })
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
        Some(mount_point) => Err(Refusal::DiskNotMounted { path: path.into(), mount_point }.into()),
    }
}

/// Gives back the space of an attempt that has failed.
fn discard_partial(volumes: &Dir, id: &VolumeId) {
    if let Err(error) = volumes.remove_file(&name(id, PARTIAL)) {
        tracing::warn!(volume = %id, %error, "a failed attempt left its file");
    }
}

impl<'a> FilePool<'a> {
    /// Opens a pool that has been set up.
    pub(crate) fn open(root: &Dir, path: &str, disk_locks: &'a Locks<DeviceNumber>) -> Result<Self, Error> {
        let location = Location::Directory(path.into());
        let Some(dir) = root.resolve(Path::new(path))? else { return Err(Error::Unmarked(location)) };
        let Some(marker) = dir.read(MARKER)? else { return Err(Error::Unmarked(location)) };
        // An empty marker is how an operator says that this directory is the right one.
        let volumes = if marker.trim_ascii().is_empty() {
            dir.create_dir(VOLUMES, 0o700)?
        } else if let Err(cause) = records::decode::<Marker>(&marker) {
            return Err(Error::Unreadable { location, file: MARKER.into(), cause });
        } else {
            dir.open_dir(VOLUMES)?
        };
        Ok(Self { location, directory: dir, volumes, disk_locks })
    }

    /// Writes the pool's marker if that is empty, or if it is absent and the pool `may_be_new`.
    pub(crate) fn set_up(root: &Dir, path: &str, pool: &str, may_be_new: bool) -> Result<(), Error> {
        let dir = if may_be_new {
            refuse_bare_directory(root, path)?;
            Some(root.resolve_or_create(Path::new(path))?)
        } else {
            root.resolve(Path::new(path))?
        };
        let Some(dir) = dir else { return Ok(()) };
        let needs_marker = match dir.read(MARKER)? {
            Some(marker) => marker.trim_ascii().is_empty(),
            None => may_be_new,
        };
        if needs_marker {
            dir.create_dir(VOLUMES, 0o700)?;
            dir.replace(MARKER, &records::encode(&Marker::new(pool)))?;
            dir.sync()?;
            tracing::info!(pool, path, "started a pool");
        }
        Ok(())
    }

    /// The caller holds the disk's lock, so that no allocation falls between counting the files and the free space.
    fn inventory_locked(&self, settings: &NodePool) -> Result<Inventory, Error> {
        let mut volumes = BTreeMap::new();
        let mut views = Vec::new();
        let mut allocated = Bytes::ZERO;
        for file in self.volumes.names()? {
            let Some((stem, extension @ (IMAGE | PARTIAL | ROOM))) = file.rsplit_once('.') else { continue };
            let Ok(id) = stem.parse::<VolumeId>() else { continue };
            // A partial volume may have been committed since the listing.
            let size = match self.volumes.size_of(&file)? {
                None if extension == PARTIAL => self.volumes.size_of(&name(&id, IMAGE))?,
                found => found,
            };
            let Some(size) = size else { continue };
            if extension == ROOM {
                views.push((id, Bytes(size.length)));
            } else if volumes.insert(id.clone(), room_of(&id, size)).is_some() {
                continue;
            }
            allocated = allocated + Bytes(size.allocated.min(size.length));
        }
        for (owner, room) in views {
            let taken: &mut Bytes = volumes.entry(owner).or_default();
            *taken = *taken + room;
        }
        // A hole in an image adds to the disk's free space and takes as much from `allocated`, so
        // its space is never promised twice.
        let usage = self.volumes.usage()?;
        let total = Bytes(usage.bytes.total);
        let reserve = settings.reserve.map_or(Reserve::default_for(total), |reserve| reserve.of(total));
        let on_disk = Bytes(usage.bytes.available) + allocated - reserve;
        let problem = self.obstacle(usage.inodes)?;
        Ok(Inventory {
            capacity: settings.limit.map_or(on_disk, |limit| limit.min(on_disk)).round_down(Bytes::MIB),
            unit: Bytes::MIB,
            volumes,
            erasing: BTreeSet::new(),
            problem,
            thin: None,
        })
    }

    /// What would keep a new volume from being made, however much space is free.
    fn obstacle(&self, inodes: Amounts) -> Result<Option<Problem>, Error> {
        let location = &self.location;
        // ext4 shows that an error has made it read-only only to one who opens a file for writing.
        let marker_is_writable = match self.directory.open_file(MARKER) {
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => Err(error),
            _ => Ok(()),
        };
        let (cause, cure) = if let Some(filesystem) = self.volumes.cannot_reserve()? {
            (
                format!("{location} is on {filesystem}, which cannot reserve a volume's space"),
                "give the pool a directory on ext4, XFS or Btrfs, such as on a zvol".into(),
            )
        } else if let Err(error) = marker_is_writable.and_then(|()| self.volumes.ensure_writable()) {
            match error.kind() {
                ErrorKind::ReadOnlyFilesystem => (format!("{location} is on a read-only disk"), MAKE_WRITABLE.into()),
                _ => (error.to_string(), format!("on the node, run `chattr -i {location}/{VOLUMES}`")),
            }
        } else if inodes.total > 0 && inodes.available < INODES_OF_A_VOLUME {
            (format!("the disk of {location} has no free inodes"), "delete files on it; `df -i` shows it".into())
        } else if !features::has_loop_devices() {
            ("the node has no loop devices".into(), "run `modprobe loop` on it".into())
        } else {
            return Ok(None);
        };
        Ok(Some(Problem::new(reason::POOL_UNAVAILABLE, cause).with_cure(cure)))
    }

    fn image(&self, id: &VolumeId) -> Result<File, Error> {
        self.volumes.open_file(&name(id, IMAGE))?.ok_or_else(|| Error::Missing(self.location.clone()))
    }

    fn create_partial(
        &self,
        id: &VolumeId,
        size: Bytes,
        blocks: Option<&BlockMap>,
        settings: &NodePool,
    ) -> Result<File, Error> {
        let _disk = self.disk_locks.lock(&self.volumes.device()?)?;
        self.inventory_locked(settings)?.admit(blocks.map_or(size, |blocks| Bytes(blocks.bytes())), settings)?;
        let file = self.volumes.create_file(&name(id, PARTIAL))?;
        filesystem::overwrite_in_place(&file)?;
        match blocks {
            Some(blocks) => extents::reserve(&file, size.0, blocks)?,
            None => filesystem::allocate(&file, size.0)?,
        }
        Ok(file)
    }

    fn partial(&self, id: &VolumeId, file: File) -> Box<dyn Allocation + '_> {
        let sector_size = loop_device::best_sector_size(&file);
        Box::new(PartialImage { volumes: &self.volumes, id: id.clone(), file, sector_size })
    }

    fn ensure_detached(&self, id: &VolumeId) -> Result<(), Error> {
        let file = name(id, IMAGE);
        let Some(image) = self.volumes.open_file(&file)? else { return Ok(()) };
        let Some(device) = LoopDevice::find(&image, &file)? else { return Ok(()) };
        // A crash while the volume was being staged can leave a layer that nothing would ever remove.
        let stack = Stack::on(Base::Loop(device))?;
        if stack.layer().is_some() && !stack.is_in_use()? {
            stack.persist(false)?;
            let _ = stack.remove();
        } else {
            drop(stack);
        }
        match LoopDevice::find(&image, &file)? {
            Some(device) => Err(Error::InUse { device: device.path() }),
            None => Ok(()),
        }
    }

    /// The sector size on record. A volume that has none keeps what it is found with: the size of its attached
    /// device, or the size that its content depends on, or else the size that it would get on this disk.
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

    fn fill_holes(&self, id: &VolumeId) -> Result<(), Error> {
        if let Some(size) = self.volumes.size_of(&name(id, IMAGE))?
            && size.allocated < size.length
        {
            filesystem::allocate(&self.image(id)?, size.length)?;
        }
        Ok(())
    }
}

impl Pool for FilePool<'_> {
    fn inventory(&self, settings: &NodePool) -> Result<Inventory, Error> {
        let _disk = self.disk_locks.lock(&self.volumes.device()?)?;
        self.inventory_locked(settings)
    }

    fn find(&self, id: &VolumeId) -> Result<Option<Stored>, Error> {
        let file = name(id, RECORD);
        let record = match self.volumes.read(&file)?.map(|text| records::decode(&text)) {
            Some(Ok(record)) => Some(record),
            None | Some(Err(DecodeError::Damaged(_))) => None,
            Some(Err(cause)) => return Err(Error::Unreadable { location: self.location.clone(), file, cause }),
        };
        let size = self.volumes.size_of(&name(id, IMAGE))?;
        Ok(size.map(|size| Stored { size: Bytes(size.length), room: room_of(id, size), record }))
    }

    fn allocate(&self, id: &VolumeId, size: Bytes, settings: &NodePool) -> Result<Box<dyn Allocation + '_>, Error> {
        self.allocate_copy(id, size, id, None, settings)
    }

    fn allocate_copy(
        &self,
        id: &VolumeId,
        size: Bytes,
        _source: &VolumeId,
        blocks: Option<&BlockMap>,
        settings: &NodePool,
    ) -> Result<Box<dyn Allocation + '_>, Error> {
        // Start with a new file: an earlier attempt's mkfs may still be writing to the old one.
        self.volumes.remove_file(&name(id, PARTIAL))?;
        let created = self.create_partial(id, size, blocks, settings);
        Ok(self.partial(id, created.inspect_err(|_| discard_partial(&self.volumes, id))?))
    }

    fn reopen(&self, id: &VolumeId) -> Result<Option<Box<dyn Allocation + '_>>, Error> {
        Ok(self.volumes.open_file(&name(id, PARTIAL))?.map(|file| self.partial(id, file)))
    }

    fn room_of_snapshot(&self, _size: Bytes, used: Bytes) -> Bytes {
        used
    }

    fn write_record(&self, id: &VolumeId, record: &Record) -> Result<(), Error> {
        self.volumes.replace(&name(id, RECORD), &records::encode(record))?;
        Ok(self.volumes.sync()?)
    }

    fn extend(&self, id: &VolumeId, size: Bytes, _is_raw: bool, settings: &NodePool) -> Result<(), Error> {
        let image = self.image(id)?;
        let disk = self.disk_locks.lock(&self.volumes.device()?)?;
        let inventory = self.inventory_locked(settings)?;
        let taken = inventory.volumes.get(id).copied().unwrap_or_default();
        inventory.admit(size - taken, settings)?;
        filesystem::allocate(&image, size.0)?;
        drop(disk);
        Ok(image.sync_all().context(|| "flush the image")?)
    }

    fn attach(&self, id: &VolumeId) -> Result<Base, Error> {
        let image = self.image(id)?;
        let device = match LoopDevice::find(&image, &name(id, IMAGE))? {
            Some(attached) => attached,
            None => LoopDevice::attach(&image, self.kept_sector_size(id)?)?,
        };
        Ok(Base::Loop(device))
    }

    fn remove(&self, id: &VolumeId, _was_used: bool) -> Result<bool, Error> {
        self.ensure_detached(id)?;
        let mut changed = false;
        // The record goes last, so whatever a crash leaves still says whose it is.
        for extension in [IMAGE, PARTIAL, &Dir::draft_of(RECORD), RECORD] {
            changed |= self.volumes.remove_file(&name(id, extension))?;
        }
        self.volumes.sync()?;
        Ok(changed)
    }

    fn peek(&self, id: &VolumeId) -> Result<Option<File>, Error> {
        self.image(id).map(Some)
    }

    fn filesystem_uuid(&self, id: &VolumeId) -> Result<Option<String>, Error> {
        Ok(superblock::read(&self.image(id)?)?.map(|found| found.uuid))
    }

    fn is_being_copied(&self, id: &VolumeId) -> bool {
        let Ok(image) = self.image(id) else { return false };
        let age = image.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        age.is_some_and(|age| age < COPY_PAUSE) && matches!(LoopDevice::find(&image, &image_name(id)), Ok(None))
    }

    fn sector_size(&self, id: &VolumeId) -> Result<Option<u32>, Error> {
        self.kept_sector_size(id).map(Some)
    }

    /// An image can have holes, for example after it was restored from a backup.
    fn keep_reserved(&self, id: &VolumeId) {
        if let Err(error) = self.fill_holes(id) {
            tracing::warn!(volume = %id, error = %error.to_problem(), "the volume's space is not all reserved");
        }
    }
}

impl Allocation for PartialImage<'_> {
    fn open(&self) -> Result<File, Error> {
        Ok(self.file.try_clone().context(|| "open the partial image")?)
    }

    fn open_writable(&self) -> Result<File, Error> {
        self.open()
    }

    fn attach(&self) -> Result<Base, Error> {
        // An import's filesystem stays mounted for as long as its rsync runs, which may outlive an agent.
        let attached = LoopDevice::find(&self.file, &name(&self.id, PARTIAL))?;
        Ok(Base::Loop(attached.map_or_else(|| LoopDevice::attach(&self.file, self.sector_size), Ok)?))
    }

    fn fixed_sector_size(&self) -> Result<Option<u32>, Error> {
        Ok(None)
    }

    fn reads_as_zeros(&self) -> bool {
        true
    }

    fn ensure_zeros(&self) -> Result<(), Error> {
        Ok(self.file.sync_all().context(|| "flush the image")?)
    }

    fn commit(self: Box<Self>, record: Record) -> Result<(), Error> {
        let Self { volumes, id, file, sector_size } = *self;
        let found = superblock::read(&file).inspect_err(|_| discard_partial(volumes, &id))?;
        // What a copy of a raw volume holds is its user's to change.
        let uuid = found.filter(|_| record.filesystem() != Some(Filesystem::Raw)).map(|found| found.uuid);
        let record = Record { sector_size: record.sector_size.or(Some(sector_size)), uuid, ..record };
        // The record comes first, so that a committed image always says whose it is.
        volumes
            .replace(&name(&id, RECORD), &records::encode(&record))
            .inspect_err(|_| discard_partial(volumes, &id))?;
        volumes.rename(&name(&id, PARTIAL), &name(&id, IMAGE))?;
        Ok(volumes.sync()?)
    }

    fn abandon(self: Box<Self>) {
        discard_partial(self.volumes, &self.id);
    }
}
