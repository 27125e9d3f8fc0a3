//! A volume's life on disk: it is created once, checked often, and erased only on request.
//! The methods that return a `bool` say whether they changed anything.

use host::{filesystem::Fault, superblock};
use values::{
    Bytes, Filesystem, Location, NodePool, Orphan, RootDirectory, VolumeId, snapshot::OrphanSnapshot,
    transfer::Succession,
};

use crate::{
    Damage, Engine, Error, Source,
    copy::{Original, Progress, Request},
    error::Mismatch,
    growth::{grow_copy, was_half_grown},
    lvm_pool::wipe,
    partial::Partial,
    pool::{Allocation, Pool, Stored},
    records::{Claim, Record},
    stack::{Stack, kind_of},
    succession::{ensure_open, promoted},
};

/// What a volume should be.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeSpec {
    /// The pool's name, for the volume's record.
    pub pool: String,
    pub location: Location,
    pub size: Bytes,
    pub filesystem: Filesystem,
    /// The owner and mode that a new filesystem's root starts with.
    pub root: RootDirectory,
    pub claim: Option<Claim>,
    /// What a new volume starts as a copy of. It keeps that one's filesystem.
    pub source: Option<Source>,
    /// A new volume is to replace its claim's present one.
    pub standby: bool,
    /// Another volume is to replace this one, or no longer is.
    pub succession: Option<Succession>,
}

/// What a committed volume's record says.
#[derive(Debug, PartialEq)]
pub struct Description {
    pub size: Bytes,
    pub filesystem: Option<Filesystem>,
    /// The id of what it was copied from.
    pub source: Option<String>,
}

impl Engine {
    /// Creates the volume, unless it exists. `creator` names this one attempt to give a claim its volume, so that
    /// [`Engine::undo_create`] can tell what the attempt made from what it found. Zeroing and copying come in
    /// slices, each of which ends with [`Error::Unfinished`].
    pub fn create(&self, id: &VolumeId, creator: &str, spec: &VolumeSpec, settings: &NodePool) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(id)?;
        self.give_up_if_stalled(id, self.create_locked(id, creator, spec, settings))
    }

    fn create_locked(
        &self,
        id: &VolumeId,
        creator: &str,
        spec: &VolumeSpec,
        settings: &NodePool,
    ) -> Result<bool, Error> {
        let pool = self.open_pool(&spec.location)?;
        if let Some(stored) = pool.find(id)? {
            // The last attempt may have died before its commit was durable.
            pool.write_record(id, &current_record(&*pool, id, spec, &stored)?)?;
            return Ok(false);
        }
        let record = new_record(id, spec, spec.size, creator);
        match &spec.source {
            Some(source) => self.fill_from(id, &*pool, Request { source, settings, record })?,
            None => Partial::allocate(&*pool, id, spec.size, settings)?
                .fill(spec.filesystem, &spec.root, None)?
                .commit(record)?,
        }
        Ok(true)
    }

    fn fill_from(&self, id: &VolumeId, pool: &dyn Pool, request: Request<'_>) -> Result<(), Error> {
        let (target, note) = match self.advance_copy(id, pool, Some(request))? {
            Some(Progress::Whole(target, note)) => (target, note),
            Some(Progress::Underway(note)) => return Err(Error::copying(note.cursor.done, note.total)),
            None => return Err(Error::copying(0, 0)),
        };
        self.finish_copy(id, pool, target, note.record, &note.source)
    }

    /// Commits a volume that is the same as its source, after growing its filesystem if that is smaller.
    pub(crate) fn finish_copy(
        &self,
        id: &VolumeId,
        pool: &dyn Pool,
        target: Box<dyn Allocation + '_>,
        record: Record,
        source: &Original,
    ) -> Result<(), Error> {
        // A moved volume is larger only by its pool's rounding, and its pods are waiting.
        let is_moved = record.standby && !source.id.parse().is_ok_and(|source: VolumeId| source.is_snapshot());
        let must_grow = record.size > source.size && !is_moved;
        // From here on the target differs from its source, so a crash must start the copy again.
        self.end_copy(id)?;
        if let Some(kind) = kind_of(source.filesystem)
            && (must_grow || was_half_grown(&target.open()?, record.size)?)
        {
            let stack = Stack::on(target.attach()?)?;
            if let Err(error) = grow_copy(id, &stack, kind) {
                stack.remove()?;
                drop(target);
                pool.remove(id, false)?;
                return Err(error);
            }
        }
        target.commit(record)?;
        pool.keep_reserved(id);
        Ok(())
    }

    /// Checks that a committed volume is there, is the one on record and has no known damage, and returns its
    /// size. Never creates one.
    pub fn check(&self, id: &VolumeId, spec: &VolumeSpec) -> Result<Bytes, Error> {
        let _volume = self.volume_locks.lock(id)?;
        let (pool, stored) = self.existing(id, &spec.location)?;
        if let Some(record) = &stored.record
            && stored.size.0 < record.size
        {
            return Err(Error::Truncated { size: Bytes(record.size), found: stored.size });
        }
        ensure_same_filesystem(&*pool, id, &stored)?;
        let record = promoted(current_record(&*pool, id, spec, &stored)?);
        let closed_for = spec.succession.as_ref().filter(|order| order.step.closes()).map(|order| &order.successor);
        if record.successor.as_ref() != closed_for {
            ensure_open(Some(&record))?;
        }
        pool.keep_reserved(id);
        if stored.record.as_ref() != Some(&record) {
            pool.write_record(id, &record)?;
        }
        if let Some(storage) = pool.peek(id)?
            && has_filesystem(&record, spec)
        {
            let damage = match superblock::read(&storage)? {
                None => Some(Damage::NoSuperblock),
                Some(found) => (found.errors > 0).then_some(Damage::Fault(Fault::RecordedErrors(found.errors))),
            };
            if let Some(damage) = damage {
                return Err(Error::Damaged { id: id.clone(), damage });
            }
        }
        Ok(Bytes(record.size))
    }

    /// Destroys the volume or the snapshot, unless it is in use or being copied.
    pub fn erase(&self, id: &VolumeId, location: &Location) -> Result<bool, Error> {
        let changed = self.remove(id, location)?;
        self.wipe(id, location)?;
        Ok(changed)
    }

    /// Apart from [`Engine::erase`], so that the volume's lock is not held during the long wipe.
    pub(crate) fn remove(&self, id: &VolumeId, location: &Location) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(id)?;
        // First, because its view may be in another pool, which must not wait for this one.
        self.end_copy(id)?;
        let pool = self.open_pool(location)?;
        // This fails on a later format, which may keep more than this version knows to remove.
        pool.find(id)?;
        if self.is_being_read(id) {
            return Err(Error::AwaitsCopy);
        }
        self.stop_tracking(&*pool, id)?;
        self.closings.forget(id);
        // One whose note is lost.
        pool.close_view(id)?;
        pool.remove(id, true)
    }

    /// Destroys what `creator` made. A volume that it only found stays, because that may hold data: for example,
    /// after etcd is restored to a time when the claim still waited.
    pub fn undo_create(&self, id: &VolumeId, creator: &str, location: &Location) -> Result<bool, Error> {
        let _volume = self.volume_locks.lock(id)?;
        self.end_copy(id)?;
        let pool = self.open_pool(location)?;
        let committed = match pool.find(id) {
            Err(Error::Elsewhere(_)) => return Ok(false),
            found => found?,
        };
        if let Some(stored) = committed {
            let is_creators = stored.record.is_some_and(|record| record.creator == creator);
            if !is_creators {
                return Ok(false);
            }
        }
        pool.close_view(id)?;
        pool.remove(id, false)
    }

    /// Goes on wiping a volume whose erasure has begun. It touches no other volume, so it is always safe to call.
    pub fn wipe(&self, id: &VolumeId, location: &Location) -> Result<(), Error> {
        let _wipe = self.wipe_locks.lock(id)?;
        match location {
            Location::Directory(_) => Ok(()),
            _ => wipe::finish_erasing(&self.lvm, id),
        }
    }

    pub fn describe(&self, id: &VolumeId, location: &Location) -> Result<Option<Description>, Error> {
        let describe = |Stored { size, record, .. }| Description {
            size: record.as_ref().map_or(size, |record| Bytes(record.size)),
            filesystem: record.as_ref().and_then(Record::filesystem),
            source: record.and_then(|record| record.source),
        };
        Ok(self.open_pool(location)?.find(id)?.map(describe))
    }

    /// What the disk says about these volumes. Each comes with the space that it takes, which stands in for
    /// its size if it has no record.
    pub fn identify(&self, volumes: Vec<(VolumeId, Bytes)>, location: &Location) -> Result<Vec<Orphan>, Error> {
        if volumes.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<VolumeId> = volumes.iter().map(|(id, _)| id.clone()).collect();
        let pool = self.open_pool(location)?;
        let mut records = pool.records(&ids)?;
        let describe = |(id, size): (VolumeId, Bytes)| {
            let found = orphan(&id, size, records.remove(&id));
            Orphan { incomplete: size < found.size || pool.is_being_copied(&id), ..found }
        };
        Ok(volumes.into_iter().map(describe).collect())
    }
}

/// A pod that has had the device may have put anything on it, so a volume counts as raw if either source says so.
fn has_filesystem(record: &Record, spec: &VolumeSpec) -> bool {
    spec.filesystem != Filesystem::Raw && record.filesystem() != Some(Filesystem::Raw)
}

/// Fails if another volume has been put in this one's place. Its pods must not get another tenant's data.
pub(crate) fn ensure_same_filesystem(pool: &dyn Pool, id: &VolumeId, stored: &Stored) -> Result<(), Error> {
    if let Some(record) = stored.record.as_ref().filter(|record| record.id != id.as_str()) {
        return Err(Error::Replaced(Mismatch::Id(record.id.clone())));
    }
    let Some(recorded) = stored.record.as_ref().and_then(|record| record.uuid.clone()) else { return Ok(()) };
    match pool.filesystem_uuid(id)? {
        Some(found) if found != recorded => Err(Error::Replaced(Mismatch::Uuid { found, recorded })),
        _ => Ok(()),
    }
}

fn orphan(id: &VolumeId, size: Bytes, record: Option<Record>) -> Orphan {
    let mut orphan = Orphan { id: id.to_string(), size, ..Orphan::default() };
    let Some(record) = record else { return orphan };
    orphan.filesystem = record.filesystem();
    if let Some(snapshot) = record.snapshot {
        let taken = snapshot.time / 1_000_000;
        return Orphan { snapshot: Some(OrphanSnapshot { taken, origin: snapshot.origin.map(Into::into) }), ..orphan };
    }
    orphan.size = Bytes(record.size);
    orphan.order = record.creator;
    orphan.standby = record.standby;
    orphan.successor = record.successor;
    orphan.replaced = record.replaced;
    if let Some(claim) = record.claim {
        orphan.claim = Some(format!("{}/{}", claim.namespace, claim.name));
        orphan.storage_class_name = claim.storage_class_name;
        orphan.access_modes = claim.access_modes;
        orphan.volume_name = claim.volume_name;
    }
    orphan
}

/// What the volume's record should say now: what is on disk, with the claim that `spec` names. For the rest,
/// the disk knows better than a PersistentVolume that was written by hand.
pub(crate) fn current_record(
    pool: &dyn Pool,
    id: &VolumeId,
    spec: &VolumeSpec,
    stored: &Stored,
) -> Result<Record, Error> {
    let record = match stored.record.clone() {
        Some(old) => Record { claim: spec.claim.clone().or(old.claim), ..old },
        None => new_record(id, spec, stored.size, ""),
    };
    let uuid = match &record.uuid {
        None if has_filesystem(&record, spec) => pool.filesystem_uuid(id)?,
        known => known.clone(),
    };
    Ok(Record { sector_size: pool.sector_size(id)?, uuid, ..record })
}

pub(crate) fn new_record(id: &VolumeId, spec: &VolumeSpec, size: Bytes, creator: &str) -> Record {
    Record {
        claim: spec.claim.clone(),
        creator: creator.into(),
        standby: spec.standby,
        ..Record::new(id, &spec.pool, size.0, spec.filesystem)
    }
    .with_format()
}
