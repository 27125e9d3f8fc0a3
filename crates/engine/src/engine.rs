//! The engine's state. Each of its operations blocks, may be repeated, and converges after a crash at any line.
//! An operation holds its volume's lock and, only while it takes space, the lock of its disk or volume group.
//! A copy takes its target's lock before its source's.

use std::path::{Path, PathBuf};

use host::{DeviceNumber, dir::Dir, lvm::Lvm};
use values::{Location, NodePool, VolumeId, names::digest};

use crate::{
    Error, Refusal,
    backup::BackupNotes,
    copy::{Notes, Setbacks},
    file_pool::FilePool,
    layer,
    locks::Locks,
    lvm_pool::LvmPool,
    pool::{Inventory, Pool, Stored},
    succession::Closings,
    tracking::Trackers,
    transfer::TransferNotes,
};

pub struct Engine {
    /// Where this process finds the node's `/`.
    pub(crate) host_root: PathBuf,
    /// The directory `host_root`, held open.
    root: Dir,
    /// A file for each directory that has held a pool. These files are kept apart from the pools, so the engine
    /// still knows of a pool whose disk is not mounted.
    known_pools: Dir,
    /// A file for each volume that no pod may write to. After a reboot, kubelet can ask for such a volume before
    /// the agent has heard from the API server.
    pub(crate) read_only_notes: Dir,
    pub(crate) notes: Notes,
    pub(crate) setbacks: Setbacks,
    pub(crate) transfers: TransferNotes,
    /// Each import mounts its volume there, in a mount namespace of its own.
    pub(crate) import_point: PathBuf,
    pub(crate) trackers: Trackers,
    pub(crate) backups: BackupNotes,
    pub(crate) closings: Closings,
    /// A file for each volume that we may have frozen, with the number of its device.
    pub(crate) freeze_notes: Dir,
    /// It is started as the guard of a freeze, and as rsync's relay.
    pub(crate) own_program: PathBuf,
    pub(crate) lvm: Lvm,
    pub(crate) volume_locks: Locks<VolumeId>,
    /// Apart from `volume_locks`, so that inspecting a hung filesystem does not block unmounting it.
    pub(crate) inspection_locks: Locks<VolumeId>,
    pub(crate) wipe_locks: Locks<VolumeId>,
    /// By the id of a backup's view. It is taken before any other.
    pub(crate) backup_locks: Locks<VolumeId>,
    disk_locks: Locks<DeviceNumber>,
    group_locks: Locks<String>,
}

impl Engine {
    /// `home` is a directory for the engine's own notes.
    pub fn new(host_root: &Path, home: &Path) -> host::Result<Self> {
        // This runs a program of our image, which a thread in the node's mount namespace would not find.
        layer::is_supported();
        let directory = |name| Dir::root(Path::new("/"))?.resolve_or_create(&home.join(name));
        Ok(Self {
            host_root: host_root.into(),
            root: Dir::root(host_root)?,
            known_pools: directory("known-pools")?,
            read_only_notes: directory("read-only")?,
            notes: Notes::new(directory("copies")?),
            setbacks: Setbacks::default(),
            transfers: TransferNotes(directory("received")?),
            import_point: home.join("import"),
            trackers: Trackers::new(directory("trackers")?),
            backups: BackupNotes(directory("backup-views")?),
            closings: Closings::default(),
            freeze_notes: directory("frozen")?,
            own_program: format!("/proc/{}/exe", std::process::id()).into(),
            lvm: Lvm::new(host_root, &home.join("lvm")),
            volume_locks: Locks::default(),
            inspection_locks: Locks::default(),
            wipe_locks: Locks::default(),
            backup_locks: Locks::default(),
            disk_locks: Locks::with_queues(),
            group_locks: Locks::with_queues(),
        })
    }

    /// For a program that cannot be its own [guard](host::freeze::Guard::start).
    pub fn with_guard_program(self, program: &Path) -> Self {
        Self { own_program: program.into(), ..self }
    }

    pub fn lvm_processes_started(&self) -> u64 {
        self.lvm.processes_started()
    }

    /// Keeps the node's udev and LVM out of raw volumes. Call this before a raw volume is staged.
    pub fn hide_raw_volumes(&self) -> host::Result<()> {
        host::lvm::hide_tenants_devices(&self.host_root)
    }

    /// Measures a pool, after setting it up if it is new. A pool that `has_volumes` is never taken for a new one.
    pub fn scan(&self, pool: &NodePool, has_volumes: bool) -> Result<Inventory, Error> {
        match &pool.location {
            Location::Directory(path) => self.set_up_directory(path, &pool.name, has_volumes)?,
            Location::VolumeGroup(name) | Location::ThinPool(name) => {
                LvmPool::open(&self.lvm, &self.group_locks, &pool.location, name)?.set_up(pool, has_volumes)?
            }
            Location::HostPath(_) => {}
        }
        self.open_pool(&pool.location)?.inventory(pool)
    }

    fn set_up_directory(&self, path: &str, pool_name: &str, has_volumes: bool) -> Result<(), Error> {
        let note = digest(path);
        let is_known = self.known_pools.size_of(&note)?.is_some();
        let may_be_new = !is_known && !has_volumes;
        FilePool::set_up(&self.root, path, pool_name, may_be_new)?;
        if !is_known {
            self.known_pools.replace(&note, format!("{path}\n").as_bytes())?;
            self.known_pools.sync()?;
        }
        Ok(())
    }

    /// A committed volume and its pool. A volume that is not there is an error.
    pub(crate) fn existing(&self, id: &VolumeId, location: &Location) -> Result<(Box<dyn Pool + '_>, Stored), Error> {
        let pool = self.open_pool(location)?;
        let stored = pool.find(id)?.ok_or_else(|| Error::Missing(location.clone()))?;
        Ok((pool, stored))
    }

    pub(crate) fn open_pool(&self, location: &Location) -> Result<Box<dyn Pool + '_>, Error> {
        match location {
            Location::Directory(path) => Ok(Box::new(FilePool::open(&self.root, path, &self.disk_locks)?)),
            Location::VolumeGroup(name) | Location::ThinPool(name) => {
                Ok(Box::new(LvmPool::open(&self.lvm, &self.group_locks, location, name)?))
            }
            Location::HostPath(path) => Err(Refusal::HostPathIsNoPool { path: path.clone() }.into()),
        }
    }
}
