//! The engine's operations on storage. Each blocks, may be repeated, converges after a crash at any
//! line, and holds no lock but its volume's and, while it allocates, its disk's.

use std::{collections::BTreeMap, path::Path};

use api::{
    Bytes, VolumeId,
    local_volume::{LocalVolumeSpec, Location},
    names::digest,
    storage_node::NodePool,
};
use host::{DeviceNumber, dir::Dir};

use super::{Error, file_pool::FilePool, locks::Locks};

pub struct Engine {
    /// The node's `/`.
    root: Dir,
    /// A file for each directory that has held a pool. It lies apart from the pools, so it still
    /// knows of one whose disk is not mounted.
    known_pools: Dir,
    pub(super) volumes: Locks<VolumeId>,
    /// Apart from `volumes`, so that a look at a hung filesystem does not block unmounting it.
    pub(super) inspections: Locks<VolumeId>,
    /// By filesystem, because pools can share one.
    disks: Locks<DeviceNumber>,
}

/// What a pool's place holds and can hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Inventory {
    /// What volumes can add up to, those that exist included.
    pub capacity: Bytes,
    pub volumes: BTreeMap<VolumeId, Bytes>,
}

impl Inventory {
    pub fn room(&self) -> Bytes {
        self.capacity - self.volumes.values().copied().sum()
    }
}

impl Engine {
    /// `home` is a directory for the engine's own notes.
    pub fn new(host_root: &Path, home: &Path) -> host::Result<Self> {
        Ok(Self {
            root: Dir::root(host_root)?,
            known_pools: Dir::root(Path::new("/"))?.resolve_or_create(&home.join("known-pools"))?,
            volumes: Locks::default(),
            inspections: Locks::default(),
            disks: Locks::default(),
        })
    }

    /// Measures a pool, after starting it if it is new. `has_volumes` says that it is not.
    pub fn survey(&self, pool: &NodePool, has_volumes: bool) -> Result<Inventory, Error> {
        let path = directory_of(&pool.location)?;
        let note = digest(path);
        let known = self.known_pools.size_of(&note)?.is_some();
        let opened = FilePool::open_or_start(&self.root, path, &pool.name, !known && !has_volumes)?;
        if !known {
            self.known_pools.replace(&note, format!("{path}\n").as_bytes())?;
            self.known_pools.sync()?;
        }
        opened.inventory(pool, &self.disks)
    }

    /// Makes and formats the volume, unless that is done. Returns whether it was not. `order` is a
    /// name for this one attempt to give a claim its volume.
    pub fn create(&self, id: &VolumeId, order: &str, spec: &LocalVolumeSpec, pool: &NodePool) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        self.pool(&spec.location)?.create(id, order, spec, pool, &self.disks)
    }

    /// Checks that a committed volume is there. Never makes one.
    pub fn check(&self, id: &VolumeId, spec: &LocalVolumeSpec) -> Result<(), Error> {
        let _volume = self.volumes.lock(id)?;
        self.pool(&spec.location)?.check(id, spec)
    }

    /// Destroys the volume, unless it is in use. Returns whether there was anything of it.
    pub fn erase(&self, id: &VolumeId, location: &Location) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        self.pool(location)?.erase(id, None)
    }

    /// Destroys what `order` made. A volume that it found may hold data, as after etcd is restored
    /// to a time when the claim still waited, so that stays.
    pub fn undo(&self, id: &VolumeId, order: &str, location: &Location) -> Result<bool, Error> {
        let _volume = self.volumes.lock(id)?;
        self.pool(location)?.erase(id, Some(order))
    }

    /// The claim that last had the volume, as `namespace/name`, if its record can be read.
    pub fn last_claim(&self, id: &VolumeId, location: &Location) -> Option<String> {
        let claim = self.pool(location).ok()?.record(id).ok()??.claim?;
        Some(format!("{}/{}", claim.namespace, claim.name))
    }

    pub(super) fn pool(&self, location: &Location) -> Result<FilePool, Error> {
        FilePool::open(&self.root, directory_of(location)?)
    }
}

fn directory_of(location: &Location) -> Result<&str, Error> {
    match location {
        Location::Directory(path) => Ok(path),
        Location::VolumeGroup(_) => Err(Error::Unsupported(location.clone())),
    }
}
