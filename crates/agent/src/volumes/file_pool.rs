//! A file pool's directory. A volume is built as `ID.partial` and becomes `ID.img` by one rename,
//! so an image is always whole, and nothing here ever formats a file of that name.

use std::{collections::BTreeMap, path::Path};

use api::{
    Bytes, VolumeId,
    local_volume::{Filesystem, LocalVolumeSpec, Location},
    storage_node::NodePool,
    storage_pool::Reserve,
};
use host::{DeviceNumber, dir::Dir, filesystem, loop_device::LoopDevice, mount::Detached, mount_options::MountOptions};

use super::{
    Error, Inventory, kind_of,
    locks::Locks,
    records::{self, DecodeError, MARKER, Marker, Record},
};

const VOLUMES: &str = "volumes";
const IMAGE: &str = "img";
const PARTIAL: &str = "partial";
const RECORD: &str = "json";

pub(super) struct FilePool {
    location: Location,
    volumes: Dir,
}

fn name(id: &VolumeId, extension: &str) -> String {
    format!("{id}.{extension}")
}

impl FilePool {
    /// Opens a pool that has been started. Changes nothing.
    pub(super) fn open(root: &Dir, path: &str) -> Result<Self, Error> {
        let location = Location::Directory(path.into());
        let Some(dir) = root.resolve(Path::new(path))? else { return Err(Error::Unmarked(location)) };
        match dir.read(MARKER)? {
            None => Err(Error::Unmarked(location)),
            // The operator's word that this directory is right.
            Some(text) if text.trim_ascii().is_empty() => {
                Ok(Self { location, volumes: dir.create_dir(VOLUMES, 0o700)? })
            }
            Some(text) => match records::decode::<Marker>(&text) {
                Ok(_) => Ok(Self { location, volumes: dir.open_dir(VOLUMES)? }),
                Err(problem) => Err(Error::Unreadable { location, file: MARKER.into(), problem: problem.to_string() }),
            },
        }
    }

    /// Opens the pool, and starts it if its marker is empty, or is absent and `may_be_new`.
    pub(super) fn open_or_start(root: &Dir, path: &str, pool: &str, may_be_new: bool) -> Result<Self, Error> {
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
        Self::open(root, path)
    }

    /// Counts under the disk's lock, so that no allocation falls between the two measurements.
    pub(super) fn inventory(&self, terms: &NodePool, disks: &Locks<DeviceNumber>) -> Result<Inventory, Error> {
        let _disk = disks.lock(&self.volumes.device()?)?;
        self.count(terms)
    }

    fn count(&self, terms: &NodePool) -> Result<Inventory, Error> {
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
        let reserve = terms.reserve.map_or(Reserve::default_for(total), |reserve| reserve.of(total));
        let on_disk = Bytes(disk.available) + allocated - reserve;
        Ok(Inventory {
            capacity: terms.limit.map_or(on_disk, |limit| limit.min(on_disk)).round_down(Bytes::MIB),
            volumes,
        })
    }

    /// Returns whether the volume is new.
    pub(super) fn create(
        &self,
        id: &VolumeId,
        order: &str,
        spec: &LocalVolumeSpec,
        terms: &NodePool,
        disks: &Locks<DeviceNumber>,
    ) -> Result<bool, Error> {
        if self.volumes.size_of(&name(id, IMAGE))?.is_some() {
            self.check(id, spec)?;
            // The last attempt may have died between the rename and this.
            self.volumes.sync()?;
            return Ok(false);
        }
        // Start afresh: an earlier attempt's mkfs may still be writing to its file.
        self.remove_files(id, &[PARTIAL])?;
        self.build(id, order, spec, terms, disks).inspect_err(|_| {
            if let Err(error) = self.volumes.remove_file(&name(id, PARTIAL)) {
                tracing::warn!(volume = %id, %error, "a failed attempt left its file");
            }
        })?;
        Ok(true)
    }

    fn build(
        &self,
        id: &VolumeId,
        order: &str,
        spec: &LocalVolumeSpec,
        terms: &NodePool,
        disks: &Locks<DeviceNumber>,
    ) -> Result<(), Error> {
        let disk = disks.lock(&self.volumes.device()?)?;
        let room = self.count(terms)?.room();
        if spec.size > room {
            return Err(Error::NoSpace { location: self.location.clone(), size: spec.size, room });
        }
        let image = self.volumes.create_file(&name(id, PARTIAL))?;
        filesystem::allocate(&image, spec.size.0)?;
        drop(disk);

        let (kind, root) = (kind_of(spec.filesystem), spec.root.unwrap_or_default());
        filesystem::format(&image, kind)?;
        // This mount also proves, before any data depends on it, that the kernel accepts the result.
        let device = LoopDevice::attach(&image)?;
        let mount = Detached::filesystem(&device.path(), kind, &MountOptions::default())?;
        filesystem::prepare_root(&mount, root.uid, root.gid, root.mode)?;
        drop((mount, device));

        self.volumes.replace(&name(id, RECORD), &records::encode(&Record::new(id, spec, spec.size, order)))?;
        self.volumes.rename(&name(id, PARTIAL), &name(id, IMAGE))?;
        Ok(self.volumes.sync()?)
    }

    /// Checks that the volume is there, and brings its record up to date.
    pub(super) fn check(&self, id: &VolumeId, spec: &LocalVolumeSpec) -> Result<(), Error> {
        let size = self.volumes.size_of(&name(id, IMAGE))?.ok_or_else(|| Error::Missing(self.location.clone()))?;
        let found = Bytes(size.length);
        if found < spec.size {
            return Err(Error::Truncated { size: spec.size, found });
        }
        if size.allocated < size.length {
            self.refill(id, size.length);
        }
        let stored = self.record(id)?;
        let mut wanted = Record::new(id, spec, found, stored.as_ref().map_or("", |stored| &stored.order));
        // The disk knows its filesystem better than a PersistentVolume that was written by hand.
        if let Some(stored) = &stored {
            wanted.filesystem.clone_from(&stored.filesystem);
        }
        if stored.is_none_or(|stored| wanted.claim.is_some() && stored != wanted) {
            self.volumes.replace(&name(id, RECORD), &records::encode(&wanted))?;
            self.volumes.sync()?;
        }
        Ok(())
    }

    /// `None` if the record is absent or damaged. The volume is sound without it.
    pub(super) fn record(&self, id: &VolumeId) -> Result<Option<Record>, Error> {
        let file = name(id, RECORD);
        match self.volumes.read(&file)?.map(|text| records::decode(&text)) {
            Some(Ok(record)) => Ok(Some(record)),
            None | Some(Err(DecodeError::Damaged(_))) => Ok(None),
            Some(Err(problem)) => {
                Err(Error::Unreadable { location: self.location.clone(), file, problem: problem.to_string() })
            }
        }
    }

    pub(super) fn filesystem_of(&self, id: &VolumeId) -> Result<Option<Filesystem>, Error> {
        Ok(self.record(id)?.and_then(|record| record.filesystem.parse().ok()))
    }

    /// The volume's loop device, which is attached if need be.
    pub(super) fn device(&self, id: &VolumeId) -> Result<LoopDevice, Error> {
        let file = name(id, IMAGE);
        let image = self.volumes.open_file(&file)?.ok_or_else(|| Error::Missing(self.location.clone()))?;
        let device = match LoopDevice::find(&image, &file)? {
            Some(attached) => attached,
            None => LoopDevice::attach(&image)?,
        };
        if !device.uses_direct_io()? {
            tracing::warn!(volume = %id, "{} cannot do direct I/O, so the volume's data is cached twice", self.location);
        }
        // This is no reason to keep a pod from its data.
        if let Err(error) = device.allow_discards(false) {
            tracing::warn!(volume = %id, %error, "a trim would give the volume's reserved space away");
        }
        Ok(device)
    }

    /// Takes back the space of holes, such as those of an image that was restored from a backup.
    fn refill(&self, id: &VolumeId, length: u64) {
        let image = self.volumes.open_file(&name(id, IMAGE));
        if let Err(error) = image.and_then(|image| image.map_or(Ok(()), |image| filesystem::allocate(&image, length))) {
            tracing::warn!(volume = %id, %error, "the volume's space is not all reserved");
        }
    }

    /// Returns whether there was anything to remove.
    pub(super) fn erase(&self, id: &VolumeId, only_of: Option<&str>) -> Result<bool, Error> {
        // This fails on a later format, which may keep more than we know to remove.
        let made_by = self.record(id)?.map(|record| record.order);
        let file = name(id, IMAGE);
        if only_of.is_some() && only_of != made_by.as_deref() && self.volumes.size_of(&file)?.is_some() {
            return Ok(false);
        }
        if let Some(image) = self.volumes.open_file(&file)?
            && let Some(device) = LoopDevice::find(&image, &file)?
        {
            return Err(Error::InUse { device: device.path() });
        }
        // The record goes last, so whatever a crash leaves still says whose it is.
        let changed = self.remove_files(id, &[IMAGE, PARTIAL, &Dir::draft_of(RECORD), RECORD])?;
        self.volumes.sync()?;
        Ok(changed)
    }

    fn remove_files(&self, id: &VolumeId, extensions: &[&str]) -> host::Result<bool> {
        extensions
            .iter()
            .try_fold(false, |changed, extension| Ok(changed | self.volumes.remove_file(&name(id, extension))?))
    }
}
