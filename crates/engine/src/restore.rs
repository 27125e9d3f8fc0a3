//! The volume that a backup is restored into. The engine hands a partial volume to a helper, and commits it when that
//! says that it is whole. Until then no pod can have it.

use std::os::fd::OwnedFd;

use host::{Context, block, mount::Detached, mount_options::MountOptions};
use values::{Filesystem, NodePool, VolumeId};

use crate::{
    CopyFailure, Engine, Error, VolumeSpec,
    copy::ensure_same_sectors,
    partial::Partial,
    records::Record,
    stack::{Stack, kind_of},
    volumes::new_record,
};

#[derive(Clone, Debug)]
pub struct Restore {
    pub id: VolumeId,
    /// As for [`Engine::create`].
    pub creator: String,
    pub spec: VolumeSpec,
    /// The backup's id, the sectors of its volume, and the inodes that its files take.
    pub backup: String,
    pub sector_size: u32,
    pub inodes: Option<u64>,
}

impl Engine {
    /// Whether the volume is committed, and is that backup's.
    pub fn is_restored(&self, restore: &Restore) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(&restore.id)?;
        let is_restored =
            self.is_filled_from(&restore.id, &*self.open_pool(&restore.spec.location)?, &restore.backup)?;
        if is_restored {
            self.end_copy(&restore.id)?;
        }
        Ok(is_restored)
    }

    /// A mount of a new, empty filesystem, or a raw volume that has zeros wherever its backup has. `None` if the volume
    /// is committed already. Zeroing comes in slices, each of which ends with [`Error::Unfinished`].
    pub fn open_restore(&self, restore: &Restore, settings: &NodePool) -> Result<Option<OwnedFd>, Error> {
        let Restore { id, spec, .. } = restore;
        let _volume = self.volume_locks.lock(id)?;
        let pool = self.open_pool(&spec.location)?;
        if self.is_filled_from(id, &*pool, &restore.backup)? {
            return Ok(None);
        }
        let Some(kind) = kind_of(spec.filesystem) else {
            // An earlier attempt has written the same bytes to the same places, so it can go on from there.
            let (target, _) = self.resume(id, &*pool, spec, || {
                let target = pool.allocate_copy(id, spec.size, id, None, settings)?;
                ensure_same_sectors(Filesystem::Raw, Some(restore.sector_size), &*target)?;
                target.ensure_zeros()
            })?;
            return Ok(Some(target.open_writable()?.into()));
        };
        // restic leaves no holes in a file that it finds, and a power cut may have torn anything.
        self.transfers.reset(id, &spec.location)?;
        let (target, _) = self.resume(id, &*pool, spec, || {
            let partial = Partial::allocate_for_files(&*pool, id, spec.size, settings)?;
            partial.fill(spec.filesystem, &spec.root, restore.inodes).map(drop)
        })?;
        let stack = Stack::on(target.attach()?)?;
        let options = MountOptions::parse(&["noatime", "nodev", "nosuid", "noexec"]);
        Ok(Some(Detached::filesystem(&stack.top().node()?, kind, &options)?.into()))
    }

    /// Commits the volume, which the helper has filled and let go of.
    pub fn commit_restore(&self, restore: &Restore) -> Result<(), Error> {
        let Restore { id, spec, .. } = restore;
        let _volume = self.volume_locks.lock(id)?;
        let pool = self.open_pool(&spec.location)?;
        if self.is_filled_from(id, &*pool, &restore.backup)? {
            return self.end_copy(id);
        }
        let (target, _) = self.prepared(id, &*pool, spec)?.ok_or(CopyFailure::Differs)?;
        let is_raw = spec.filesystem == Filesystem::Raw;
        if !is_raw {
            Stack::on(target.attach()?)?.remove_once_unmounted()?;
        }
        let storage = target.open()?;
        storage.sync_all().and_then(|()| block::drop_cache(&storage, 0)).context(|| "flush the restored volume")?;
        drop(storage);
        let record = Record {
            source: Some(restore.backup.clone()),
            sector_size: is_raw.then_some(restore.sector_size),
            ..new_record(id, spec, spec.size, &restore.creator)
        };
        target.commit(record)?;
        pool.keep_reserved(id);
        self.end_copy(id)
    }
}
