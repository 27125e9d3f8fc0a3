//! The engine's operations on storage. Each blocks, may be repeated, converges after a crash at any
//! line, and holds no lock but its volume's and, while it takes space, its disk's or group's.

use std::path::{Path, PathBuf};

use api::{
    Bytes, VolumeId,
    local_volume::{Filesystem, LocalVolumeSpec, Location},
    names::digest,
    orphan::Orphan,
    storage_node::NodePool,
};
use host::{DeviceNumber, dir::Dir, lvm::Lvm};

use super::{
    Error,
    file_pool::FilePool,
    locks::Locks,
    lvm_pool::{LvmPool, wipe},
    mounts,
    records::Record,
    store::{Blueprint, Inventory, Store, Stored, kind_of},
};

pub struct Engine {
    /// Where we find the node's `/`, and that directory.
    pub(super) host_root: PathBuf,
    root: Dir,
    /// A file for each directory that has held a pool. It lies apart from the pools, so it still
    /// knows of one whose disk is not mounted.
    known_pools: Dir,
    /// A file for each volume that no pod may write to. After a reboot, kubelet can ask before we hear of that again.
    read_only: Dir,
    pub(super) lvm: Lvm,
    pub(super) volumes: Locks<VolumeId>,
    /// Apart from `volumes`, so that a look at a hung filesystem does not block unmounting it.
    pub(super) inspections: Locks<VolumeId>,
    scrubs: Locks<VolumeId>,
    disks: Locks<DeviceNumber>,
    groups: Locks<String>,
}

/// What a finished volume's record says.
#[derive(Debug, PartialEq)]
pub struct Description {
    pub size: Bytes,
    pub filesystem: Option<Filesystem>,
}

impl Engine {
    /// `home` is a directory for the engine's own notes.
    pub fn new(host_root: &Path, home: &Path) -> host::Result<Self> {
        Ok(Self {
            host_root: host_root.into(),
            root: Dir::root(host_root)?,
            known_pools: Dir::root(Path::new("/"))?.resolve_or_create(&home.join("known-pools"))?,
            read_only: Dir::root(Path::new("/"))?.resolve_or_create(&home.join("read-only"))?,
            lvm: Lvm::new(host_root, &home.join("lvm")),
            volumes: Locks::default(),
            inspections: Locks::default(),
            scrubs: Locks::default(),
            disks: Locks::with_queues(),
            groups: Locks::with_queues(),
        })
    }

    pub fn lvm_processes_started(&self) -> u64 {
        self.lvm.processes_started()
    }

    pub fn was_read_only(&self, id: &VolumeId) -> host::Result<bool> {
        Ok(self.read_only.size_of(id.as_str())?.is_some())
    }

    pub fn note_read_only(&self, id: &VolumeId, read_only: bool) -> host::Result<()> {
        if self.was_read_only(id)? == read_only {
            return Ok(());
        }
        if read_only {
            self.read_only.create_file(id.as_str())?;
        } else {
            self.read_only.remove_file(id.as_str())?;
        }
        self.read_only.sync()
    }

    /// Keeps the node's udev and LVM out of raw volumes. Call it before one is staged.
    pub fn hide_raw_volumes(&self) -> host::Result<()> {
        host::lvm::hide_tenants_devices(&self.host_root)
    }

    /// Measures a pool, after starting it if it is new. `has_volumes` says that it is not.
    pub fn survey(&self, pool: &NodePool, has_volumes: bool) -> Result<Inventory, Error> {
        match &pool.location {
            Location::Directory(path) => {
                let note = digest(path);
                let known = self.known_pools.size_of(&note)?.is_some();
                FilePool::start(&self.root, path, &pool.name, !known && !has_volumes)?;
                if !known {
                    self.known_pools.replace(&note, format!("{path}\n").as_bytes())?;
                    self.known_pools.sync()?;
                }
            }
            Location::VolumeGroup(name) | Location::ThinPool(name) => {
                LvmPool::open(&self.lvm, &self.groups, &pool.location, name)?.set_up(pool)?
            }
            Location::HostPath(_) => {}
        }
        self.store(&pool.location)?.inventory(pool)
    }

    /// Makes and formats the volume, unless that is done. Returns whether it was not. `order` is a
    /// name for this one attempt to give a claim its volume.
    pub fn create(&self, id: &VolumeId, order: &str, spec: &LocalVolumeSpec, pool: &NodePool) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        let store = self.store(&spec.location)?;
        if let Some(stored) = store.find(id)? {
            // The last attempt may have died before its work was durable.
            store.write_record(id, &current_record(&*store, id, spec, &stored)?)?;
            return Ok(false);
        }
        let record = Record::new(id, spec, spec.size, order);
        store.build(
            &Blueprint {
                id,
                size: spec.size,
                filesystem: spec.filesystem,
                root: spec.root.unwrap_or_default(),
                record,
            },
            pool,
        )?;
        Ok(true)
    }

    /// Checks that a committed volume is there, and returns its size. Never makes one.
    pub fn check(&self, id: &VolumeId, spec: &LocalVolumeSpec) -> Result<Bytes, Error> {
        let _volume = self.volumes.lock(id)?;
        let (store, stored) = self.existing(id, &spec.location)?;
        if let Some(record) = stored.record.as_ref().filter(|record| stored.size.0 < record.size) {
            return Err(Error::Truncated { size: Bytes(record.size), found: stored.size });
        }
        let record = current_record(&*store, id, spec, &stored)?;
        store.keep_reserved(id);
        if stored.record.as_ref() != Some(&record) {
            store.write_record(id, &record)?;
        }
        Ok(Bytes(record.size))
    }

    /// Grows the device to `spec.size`, then the filesystem, then the record, and returns the size.
    pub fn grow(&self, id: &VolumeId, spec: &LocalVolumeSpec, pool: &NodePool) -> Result<Bytes, Error> {
        let _volume = self.volumes.lock(id)?;
        let (store, stored) = self.existing(id, &spec.location)?;
        let mut record = current_record(&*store, id, spec, &stored)?;
        // A pod that has the device may have put anything on it.
        let kind = kind_of(spec.filesystem).and(record.filesystem().and_then(kind_of));
        if stored.record.is_none() {
            // Its size must be on record first, or a crash would hide that the filesystem lags.
            store.write_record(id, &record)?;
        }
        if stored.size < spec.size {
            store.extend(id, spec.size, kind.is_none(), pool)?;
        }
        record.size = mounts::fill_device(&store.device(id)?, kind)?;
        store.write_record(id, &record)?;
        Ok(Bytes(record.size))
    }

    /// Destroys the volume, unless it is in use. Returns whether there was anything of it.
    pub fn erase(&self, id: &VolumeId, location: &Location) -> Result<bool, Error> {
        let changed = self.remove(id, location, None)?;
        self.scrub(id, location).map(|()| changed)
    }

    /// Destroys what `order` made. A volume that it found may hold data, as after etcd is restored
    /// to a time when the claim still waited, so that stays.
    pub fn undo(&self, id: &VolumeId, order: &str, location: &Location) -> Result<bool, Error> {
        self.remove(id, location, Some(order))
    }

    /// Goes on wiping what an erasure has ended. It touches no other volume, so it needs no order.
    pub fn scrub(&self, id: &VolumeId, location: &Location) -> Result<(), Error> {
        let _scrub = self.scrubs.lock(id)?;
        match location {
            Location::Directory(_) => Ok(()),
            _ => wipe::scrub(&self.lvm, id),
        }
    }

    pub fn describe(&self, id: &VolumeId, location: &Location) -> Result<Option<Description>, Error> {
        let describe = |Stored { size, record }| Description {
            size: record.as_ref().map_or(size, |record| Bytes(record.size)),
            filesystem: record.as_ref().and_then(Record::filesystem),
        };
        Ok(self.store(location)?.find(id)?.map(describe))
    }

    /// What the disk says about these volumes, which take this much space.
    pub fn identify(&self, volumes: Vec<(VolumeId, Bytes)>, location: &Location) -> Result<Vec<Orphan>, Error> {
        if volumes.is_empty() {
            return Ok(Vec::new());
        }
        let mut records = self.store(location)?.records(&Vec::from_iter(volumes.iter().map(|(id, _)| id.clone())))?;
        let identify = |(id, size): (VolumeId, Bytes)| {
            let mut orphan = Orphan { id: id.to_string(), size, ..Orphan::default() };
            let Some(record) = records.remove(&id) else { return orphan };
            (orphan.size, orphan.filesystem) = (Bytes(record.size), record.filesystem());
            orphan.order = record.order;
            if let Some(claim) = record.claim {
                orphan.claim = Some(format!("{}/{}", claim.namespace, claim.name));
                (orphan.storage_class_name, orphan.access_modes) = (claim.storage_class_name, claim.access_modes);
            }
            orphan
        };
        Ok(volumes.into_iter().map(identify).collect())
    }

    fn remove(&self, id: &VolumeId, location: &Location, only_of: Option<&str>) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        let store = self.store(location)?;
        // This fails on a later format, which may keep more than we know to remove.
        let stored = match store.find(id) {
            Err(Error::Elsewhere(_)) if only_of.is_some() => return Ok(false),
            found => found?,
        };
        let made_by = |stored: Stored| stored.record.map(|record| record.order);
        if only_of.is_some() && stored.is_some_and(|stored| made_by(stored).as_deref() != only_of) {
            return Ok(false);
        }
        store.remove(id, only_of.is_none())
    }

    pub(super) fn existing(&self, id: &VolumeId, location: &Location) -> Result<(Box<dyn Store + '_>, Stored), Error> {
        let store = self.store(location)?;
        let stored = store.find(id)?.ok_or_else(|| Error::Missing(location.clone()))?;
        Ok((store, stored))
    }

    fn store(&self, location: &Location) -> Result<Box<dyn Store + '_>, Error> {
        match location {
            Location::Directory(path) => Ok(Box::new(FilePool::open(&self.root, path, &self.disks)?)),
            Location::VolumeGroup(name) | Location::ThinPool(name) => {
                Ok(Box::new(LvmPool::open(&self.lvm, &self.groups, location, name)?))
            }
            Location::HostPath(path) => Err(Error::Unusable(format!(
                "{path} is a volume of local-lvm-provisioner, which is only mounted and erased"
            ))),
        }
    }
}

/// What the volume's record should say now.
fn current_record(store: &dyn Store, id: &VolumeId, spec: &LocalVolumeSpec, stored: &Stored) -> Result<Record, Error> {
    Ok(Record { sector_size: store.sector_size(id)?, ..Record::updated(id, spec, stored) })
}
