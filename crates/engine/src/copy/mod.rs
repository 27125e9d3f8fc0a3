//! A *copy* fills a partial volume or snapshot from a view of a volume, or from a snapshot. `begin` opens the view.
//! After that the work comes in slices, and a note keeps its progress, so it holds no lock for long and goes on
//! after a crash. Nothing here can format.

mod begin;
mod blocks;
mod note;
mod setbacks;

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::{Duration, Instant},
};

use host::{Context, block, block_map::BlockMap};
use values::{Filesystem, Location, NodePool, VolumeId, snapshot::Method};

use self::blocks::{Transfer, Zeros};
pub use self::setbacks::MOST_FAILURES;
pub(crate) use self::{
    begin::{ensure_same_sectors, target_record},
    blocks::{Cursor, checksum_of, is_zeros},
    note::{CLOSED, Note, Notes, Original},
    setbacks::Setbacks,
};
use crate::{
    CopyFailure, Engine, Error,
    lvm_pool::wipe::SLICE,
    pool::{Allocation, Pool, Stored},
    records::Record,
};

/// A volume or a snapshot to copy.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub id: VolumeId,
    /// Its pool, which gives the view its room.
    pub pool: NodePool,
    /// It counts as raw if this or its record says so. Any other value counts only if the record has none.
    pub filesystem: Filesystem,
    /// How long its writers may be made to wait.
    pub max_pause: Duration,
}

/// A copy that is to begin.
pub(crate) struct Request<'a> {
    pub(crate) source: &'a Source,
    /// The target's pool.
    pub(crate) settings: &'a NodePool,
    /// The target's record. The source decides its filesystem, and a snapshot's size too.
    pub(crate) record: Record,
}

pub(crate) enum Progress<'a> {
    Underway(Note),
    /// The target is whole and flushed. The caller commits it, and calls [`Engine::end_copy`].
    Whole(Box<dyn Allocation + 'a>, Note),
}

impl Engine {
    /// Takes the next step of the copy into `id`, whose lock the caller holds. With no `request` it begins none.
    pub(crate) fn advance_copy<'a>(
        &self,
        id: &VolumeId,
        pool: &'a dyn Pool,
        request: Option<Request<'_>>,
    ) -> Result<Option<Progress<'a>>, Error> {
        if let Some(note) = self.notes.read(id)? {
            let had_instant = note.has_instant();
            match if note.is_open { self.go_on(id, pool, note) } else { Ok(None) } {
                Ok(None) => {}
                Err(Error::Copy(failure)) if failure.is_final() => {
                    self.discard_copy(id, pool)?;
                    return Err(failure.into());
                }
                outcome => return outcome,
            }
            self.discard_copy(id, pool)?;
            if had_instant {
                return Err(CopyFailure::ViewLost.into());
            }
        }
        let Some(request) = request else { return Ok(None) };
        self.begin_copy(id, pool, request).map(Some).inspect_err(|_| {
            if let Err(error) = self.discard_copy(id, pool) {
                tracing::warn!(copy = %id, error = %error.to_problem(), "a failed copy still takes room");
            }
        })
    }

    pub(crate) fn source_pool(&self, source: &Source) -> Result<(Box<dyn Pool + '_>, Stored), Error> {
        self.existing(&source.id, &source.pool.location).map_err(|error| match error {
            Error::Missing(location) => CopyFailure::NoSource(location).into(),
            other => other,
        })
    }

    /// Copies one slice. `None` if the view or the target is lost.
    fn go_on<'a>(&self, id: &VolumeId, pool: &'a dyn Pool, mut note: Note) -> Result<Option<Progress<'a>>, Error> {
        let Some(target) = pool.reopen(id)? else { return Ok(None) };
        let Some(view) = self.read_source(id, &note)? else { return Ok(None) };
        let copied = self.map_again(id, &view, &*target, &note).and_then(|map| {
            let started = Instant::now();
            transfer(&view, &*target, &map, &mut note, |_| started.elapsed() < SLICE)
        });
        // A view that has run out of room fails a read, or shows newer data to one that was under way.
        if self.read_source(id, &note)?.is_none() {
            return Ok(None);
        }
        self.record_progress(id, target, note, copied?).map(Some)
    }

    fn map_again(
        &self,
        id: &VolumeId,
        view: &File,
        target: &dyn Allocation,
        note: &Note,
    ) -> Result<Arc<BlockMap>, Error> {
        if let Some(map) = self.notes.map(id) {
            return Ok(map);
        }
        let in_use = match note.method {
            None => note.source.blocks_of_snapshot(view)?,
            Some(_) => note.source.blocks_in_use(view)?,
        };
        Ok(self.notes.keep_map(id, fit_map(in_use, view, target, note)?))
    }

    fn record_progress<'a>(
        &self,
        id: &VolumeId,
        target: Box<dyn Allocation + 'a>,
        mut note: Note,
        is_whole: bool,
    ) -> Result<Progress<'a>, Error> {
        let storage = target.open()?;
        storage.sync_all().and_then(|()| block::drop_cache(&storage, 0)).context(|| "flush the copy")?;
        if !is_whole {
            self.notes.write(id, &note)?;
            return Ok(Progress::Underway(note));
        }
        if !note.source.has_checksum(note.cursor.checksum) {
            return Err(CopyFailure::Corrupt.into());
        }
        if let Some(snapshot) = &mut note.record.snapshot {
            snapshot.checksum = Some(format!("{:016x}", note.cursor.checksum));
        }
        Ok(Progress::Whole(target, note))
    }

    /// What the copy reads, or `None` if that no longer shows its instant.
    fn read_source(&self, id: &VolumeId, note: &Note) -> Result<Option<File>, Error> {
        let pool = self.open_pool(&note.source.location)?;
        let Ok(source) = note.source.id.parse() else { return Ok(None) };
        let storage = match note.method {
            None | Some(Method::Freeze) => Some(pool.read_storage(&source)?),
            Some(Method::Idle) => Some(pool.read_storage(&source)?).filter(|image| stamp_of(image) == note.stamp),
            Some(method) => pool.read_view(id, method)?,
        };
        // The cache may have pages from before the instant.
        storage.iter().try_for_each(|storage| block::drop_cache(storage, 0)).context(|| "open the view")?;
        Ok(storage)
    }

    /// Closes the view of the copy into `id`, and forgets the copy. The caller holds that one's lock.
    pub(crate) fn end_copy(&self, id: &VolumeId) -> Result<(), Error> {
        self.close_view(id)?;
        self.setbacks.forget(id);
        self.transfers.remove(id)?;
        Ok(self.notes.remove(id)?)
    }

    /// The same, and the partial target goes too.
    pub(crate) fn discard_copy(&self, id: &VolumeId, pool: &dyn Pool) -> Result<(), Error> {
        if (self.close_view(id)? || self.transfers.has(id)?) && pool.find(id)?.is_none() {
            pool.remove(id, false)?;
        }
        self.transfers.remove(id)?;
        Ok(self.notes.remove(id)?)
    }

    /// Returns whether there was a copy.
    fn close_view(&self, id: &VolumeId) -> Result<bool, Error> {
        let Some(note) = self.notes.read(id)? else { return Ok(false) };
        // A view that is half closed can look sound, and must not be read again.
        if note.is_open {
            self.notes.mark_closed(id)?;
        }
        if let Ok(source) = note.source.id.parse()
            && note.method.is_some()
        {
            let _source = self.volume_locks.lock(&source)?;
            let pool = self.open_pool(&note.source.location)?;
            // This resumes a volume that an LVM command has left suspended when it was killed.
            let _ = pool.peek(&source);
            pool.close_view(id)?;
        }
        Ok(true)
    }

    /// The volumes and snapshots that are being filled, each with its location.
    pub fn copies_under_way(&self) -> host::Result<Vec<(VolumeId, Location)>> {
        Ok(self.notes.all()?.into_iter().map(|(id, note)| (id, note.location)).chain(self.transfers.all()?).collect())
    }

    /// Whether the copy into `id` holds a volume, which no other copy can read meanwhile.
    pub fn has_view(&self, id: &VolumeId) -> bool {
        self.notes.read(id).is_ok_and(|note| note.is_some_and(|note| note.method.is_some()))
    }

    pub fn is_being_read(&self, id: &VolumeId) -> bool {
        self.is_being_copied(id) || self.backups.methods_on(id).is_ok_and(|methods| !methods.is_empty())
    }

    fn is_being_copied(&self, id: &VolumeId) -> bool {
        self.notes.reading(id).is_ok_and(|copies| !copies.is_empty())
    }

    /// Whether no other view of the volume can be opened now. A backup may last for hours, so it keeps others out
    /// only with dm-snapshot, where a second view would not get its instant from a freeze.
    pub(crate) fn has_sole_view(&self, id: &VolumeId) -> bool {
        self.is_being_copied(id)
            || self.backups.methods_on(id).is_ok_and(|methods| methods.contains(&Method::DeviceMapper))
    }

    /// Ends a copy that nobody waits for, so that its view does not stay open. A snapshot's instant may have been
    /// published, so that is finished, in slices. A volume's copy is given up, and can begin again.
    pub fn end_stray_copy(&self, id: &VolumeId, location: &Location) -> Result<(), Error> {
        if id.is_snapshot() {
            return match self.snapshot(id, location, None) {
                Err(Error::Copy(_)) => Ok(()),
                found => found?.ensure_whole(),
            };
        }
        let _target = self.volume_locks.lock(id)?;
        self.give_up_if_stalled(id, self.open_pool(location).and_then(|pool| self.discard_copy(id, &*pool)))
    }
}

/// It moves before the data of a write does.
pub(crate) fn stamp_of(image: &File) -> Option<i128> {
    let found = image.metadata().ok()?;
    Some(i128::from(found.ctime()) * 1_000_000_000 + i128::from(found.ctime_nsec()))
}

/// A target that reads as zeros needs none of the source's holes. Any other needs them all, and a raw volume's
/// user sees what lies beyond the source's end too.
fn fit_map(mut map: BlockMap, view: &File, target: &dyn Allocation, note: &Note) -> host::Result<BlockMap> {
    if target.reads_as_zeros() {
        map.leave_out_holes(view)?;
    } else if note.source.filesystem == Filesystem::Raw {
        map = BlockMap::whole(note.record.size);
    }
    Ok(map)
}

fn transfer(
    view: &File,
    target: &dyn Allocation,
    map: &BlockMap,
    note: &mut Note,
    may_go_on: impl Fn(&Cursor) -> bool,
) -> Result<bool, Error> {
    let storage = target.open_writable()?;
    let is_image = storage.metadata().is_ok_and(|found| found.is_file());
    let zeros = match (target.reads_as_zeros(), note.record.snapshot.is_some() && is_image) {
        (false, _) => Zeros::Write,
        (true, false) => Zeros::Skip,
        (true, true) => Zeros::Release,
    };
    let is_urgent = note.method == Some(Method::Freeze);
    let transfer = Transfer { source: view, source_size: note.source.size, target: &storage, zeros, is_urgent };
    note.total = map.bytes();
    let is_whole = transfer.run(map, &mut note.cursor, may_go_on)?;
    // A device's cache is written out when it is closed, and an error of that would go unheard.
    if !is_image {
        storage.sync_all().context(|| "flush the copy")?;
    }
    Ok(is_whole)
}
