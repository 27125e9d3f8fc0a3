//! The start of a copy: its room is admitted, its view opened, and its target allocated. The source's lock is held
//! throughout, so the source is neither mounted nor unmounted meanwhile.

use std::{
    fs::File,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use host::{DeviceNumber, block, block_map::BlockMap};
use values::{Bytes, Filesystem, Location, NodePool, VolumeId, snapshot::Method};

use super::{Note, Progress, Request, blocks::Cursor, fit_map, note::Original, stamp_of, transfer};
use crate::{
    CopyFailure, Engine, Error, layer,
    pool::{Allocation, Pool},
    records::Record,
    snapshots,
    stack::Stack,
    view::{self, Held, Purpose},
    volumes::ensure_same_filesystem,
};

/// Each open view slows its volume's writes and takes room, and more would only make each copy take longer.
const VIEWS_OF_A_POOL: usize = 4;

/// A copy that has begun, but has no view yet.
struct Start<'a, 'b> {
    id: &'b VolumeId,
    pool: &'a dyn Pool,
    source_pool: &'b dyn Pool,
    request: Request<'b>,
    note: Note,
    /// The source's device, if it is a raw volume. No freeze writes out its cache.
    raw_device: Option<DeviceNumber>,
}

impl Engine {
    pub(super) fn begin_copy<'a>(
        &self,
        id: &VolumeId,
        pool: &'a dyn Pool,
        request: Request<'_>,
    ) -> Result<Progress<'a>, Error> {
        let source = request.source;
        // Another copy may hold the lock for the whole of its pause.
        if !source.id.is_snapshot() && (self.has_sole_view(&source.id) || self.has_all_views(&source.pool.location)?) {
            return Err(Error::AwaitsCopy);
        }
        let _source = self.volume_locks.lock(&source.id)?;
        let (source_pool, stored) = self.source_pool(source)?;
        ensure_same_filesystem(&*source_pool, &source.id, &stored)?;
        let mut original = Original::of(source, &stored);
        let held = if source.id.is_snapshot() {
            snapshots::whole(&stored)?;
            None
        } else if self.has_sole_view(&source.id) {
            return Err(Error::AwaitsCopy);
        } else {
            self.thaw_if_left_frozen(&source.id)?;
            self.stop_tracking(&*source_pool, &source.id)?;
            let held = Held::new(&source.id, Stack::on(source_pool.attach(&source.id)?)?, original.filesystem)?;
            original.size = held.size.0;
            original.sector_size = Some(block::sector_size(held.stack.top())?);
            original.is_clean = held.is_sound;
            Some(held)
        };
        let note = Note {
            record: target_record(request.record.clone(), &original)?,
            location: request.settings.location.clone(),
            source: original,
            method: held.as_ref().map(|held| source_pool.method(held, source.max_pause)).transpose()?,
            is_open: false,
            stamp: None,
            pause: Duration::ZERO,
            cursor: Cursor::default(),
            total: 0,
        };
        // The note comes first, so that whatever a crash leaves is found.
        self.notes.write(id, &note)?;
        let raw_device =
            held.as_ref().filter(|_| note.source.filesystem == Filesystem::Raw).map(|held| held.stack.top());
        let mut start = Start { id, pool, source_pool: &*source_pool, request, note, raw_device };
        if let Some(shared) = start.share()? {
            return Ok(Progress::Whole(shared, start.note));
        }
        match held.zip(start.note.method) {
            Some((held, method)) => self.begin_with_view(start, held, method),
            None => {
                start.allocate(None)?;
                start.note.is_open = true;
                self.notes.write(id, &start.note)?;
                Ok(Progress::Underway(start.note))
            }
        }
    }

    fn has_all_views(&self, location: &Location) -> host::Result<bool> {
        let is_view_there = |note: &Note| note.method.is_some() && note.source.location == *location;
        Ok(self.notes.all()?.iter().filter(|(_, note)| is_view_there(note)).count() >= VIEWS_OF_A_POOL)
    }

    fn begin_with_view<'a>(&self, mut start: Start<'a, '_>, held: Held, method: Method) -> Result<Progress<'a>, Error> {
        let id = start.id;
        let source = start.request.source;
        let room = start.admit(&held, method, self.setbacks.known_room(id))?;
        // A snapshot is allocated once its blocks are known.
        let volume = if id.is_snapshot() { None } else { Some(start.allocate(None)?) };
        // One that an earlier attempt made, and whose note is lost.
        start.source_pool.close_view(id)?;
        start.source_pool.prepare_view(id, &held, method, Purpose::Copy, room, &source.pool)?;

        start.note_the_time()?;
        let must_freeze = matches!(method, Method::Reflink | Method::Freeze);
        let root = held.root.as_ref().filter(|_| must_freeze);
        let mut frozen = root.map(|root| self.freeze(&held, root, source.max_pause)).transpose()?;
        let opening = Instant::now();
        start.source_pool.open_view(id, &held, method, room, &source.pool)?;
        if held.is_in_use {
            start.note.pause = opening.elapsed();
        }
        let too_long =
            |used| CopyFailure::TooLong { used, limit: source.max_pause, restage_helps: layer::is_supported() };
        if let Some(mut frozen) = frozen.take_if(|_| method == Method::Reflink) {
            start.note.pause = frozen.thaw()?.ok_or(too_long(held.used))?;
        }

        if method == Method::Idle {
            start.note.stamp = stamp_of(&start.source_pool.read_storage(&source.id)?);
        }
        let view = self.read_source(id, &start.note)?.ok_or(CopyFailure::ViewLost)?;
        let (target, map) = self.map_and_allocate(&mut start, &view, volume)?;
        let mut note = start.note;
        note.total = map.bytes();
        if let Some(mut frozen) = frozen {
            // The time so far went into freezing and allocating, and says nothing of the copy's speed.
            let left = source.max_pause.saturating_sub(frozen.elapsed());
            let started = Instant::now();
            let may_go_on = |cursor: &Cursor| may_stay_frozen(started.elapsed(), left, cursor.done, map.bytes());
            let is_whole = transfer(&view, &*target, &map, &mut note, may_go_on)?;
            note.pause = frozen.thaw()?.filter(|_| is_whole).ok_or(too_long(Bytes(note.total)))?;
            return self.record_progress(id, target, note, true);
        }
        note.is_open = true;
        self.notes.write(id, &note)?;
        if method == Method::Idle {
            // Still under the lock, so that a later write cannot fall within the same tick of the clock as the stamp.
            return self.go_on(id, start.pool, note)?.ok_or(CopyFailure::ViewLost.into());
        }
        Ok(Progress::Underway(note))
    }

    fn map_and_allocate<'a>(
        &self,
        start: &mut Start<'a, '_>,
        view: &File,
        volume: Option<Box<dyn Allocation + 'a>>,
    ) -> Result<(Box<dyn Allocation + 'a>, Arc<BlockMap>), Error> {
        let in_use = start.note.source.blocks_in_use(view).unwrap_or_else(|error| {
            tracing::warn!(volume = start.note.source.id, %error, "copying every block");
            start.note.source.is_clean = false;
            BlockMap::whole(start.note.source.size)
        });
        if let Some(snapshot) = &mut start.note.record.snapshot {
            snapshot.clean = start.note.source.is_clean;
        }
        let target = match volume {
            Some(volume) => volume,
            None => {
                let mut blocks = in_use.clone();
                blocks.leave_out_holes(view)?;
                self.setbacks.note_room(start.id, Bytes(blocks.bytes()));
                start.allocate(Some(&blocks))?
            }
        };
        let map = fit_map(in_use, view, &*target, &start.note)?;
        Ok((target, self.notes.keep_map(start.id, map)))
    }
}

impl<'a> Start<'a, '_> {
    fn is_in_the_sources_pool(&self) -> bool {
        self.request.settings.location == self.request.source.pool.location
    }

    /// Just before the instant, so that the snapshot has all that was written before its time.
    fn note_the_time(&mut self) -> host::Result<()> {
        if let Some(snapshot) = &mut self.note.record.snapshot {
            snapshot.time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        }
        self.raw_device.map_or(Ok(()), block::flush)
    }

    fn share(&mut self) -> Result<Option<Box<dyn Allocation + 'a>>, Error> {
        if !self.is_in_the_sources_pool() {
            return Ok(None);
        }
        self.note_the_time()?;
        let started = Instant::now();
        let size = Bytes(self.note.record.size);
        let shared = self.pool.share(self.id, size, &self.request.source.id, self.request.settings);
        if shared.is_some() {
            self.note.pause = started.elapsed();
        }
        shared.transpose()
    }

    /// Checks that the target and the view fit, before any writer is made to wait. Returns the view's room.
    /// Scattered blocks take more than their filesystem counts, which only an earlier attempt can have `known`.
    fn admit(&self, held: &Held, method: Method, known: Bytes) -> Result<Bytes, Error> {
        let mut used = held.used;
        let mut viewed = held.used;
        if method != Method::DeviceMapper && method != Method::ThinSnapshot {
            let written = view::written(&self.source_pool.read_storage(&held.id)?, held.size)?;
            used = used.min(written.bytes);
            viewed = written.shared_by_a_reflink;
        }
        let size = Bytes(self.note.record.size);
        let mut target = if self.id.is_snapshot() { self.pool.room_of_snapshot(size, used.max(known)) } else { size };
        if !self.is_in_the_sources_pool() {
            spare(self.pool, self.request.settings, target)?;
            target = Bytes::ZERO;
        }
        let range @ (least, _) = view::room_range(method, held.size, viewed);
        let left = spare(self.source_pool, &self.request.source.pool, target + least)?;
        Ok(view::choose_room(range, left + least))
    }

    fn allocate(&self, blocks: Option<&BlockMap>) -> Result<Box<dyn Allocation + 'a>, Error> {
        let Note { record, source, .. } = &self.note;
        let Request { settings, source: from, .. } = self.request;
        let target = self.pool.allocate_copy(self.id, Bytes(record.size), &from.id, blocks, settings)?;
        if !self.id.is_snapshot() {
            ensure_same_sectors(source.filesystem, source.sector_size, &*target)?;
        }
        Ok(target)
    }
}

pub(crate) fn ensure_same_sectors(
    filesystem: Filesystem,
    sector_size: Option<u32>,
    target: &dyn Allocation,
) -> Result<(), Error> {
    match (sector_size, target.fixed_sector_size()?) {
        (Some(own), Some(found)) if filesystem == Filesystem::Raw && own != found => {
            Err(CopyFailure::OtherSectors { own, found }.into())
        }
        _ => Ok(()),
    }
}

/// What the pool has left after `needed`.
fn spare(pool: &dyn Pool, settings: &NodePool, needed: Bytes) -> Result<Bytes, Error> {
    let inventory = pool.inventory(settings)?;
    if needed > Bytes::ZERO {
        inventory.admit(needed, settings)?;
    }
    Ok(inventory.free_space() - needed)
}

pub(crate) fn target_record(mut record: Record, source: &Original) -> Result<Record, CopyFailure> {
    let is_raw = source.filesystem == Filesystem::Raw;
    if let Some(snapshot) = &mut record.snapshot {
        snapshot.clean = source.is_clean;
        record.size = source.size;
    } else if is_raw != (record.filesystem() == Some(Filesystem::Raw)) {
        return Err(CopyFailure::OtherMode { is_raw });
    } else if record.size < source.size {
        return Err(CopyFailure::TooSmall { source_size: Bytes(source.size) });
    }
    // Our filesystems mount on either size of sectors, and what is on a raw volume may not.
    let sector_size = source.sector_size.filter(|_| is_raw || record.snapshot.is_some());
    Ok(Record { filesystem: source.filesystem.name().into(), sector_size, source: Some(source.id.clone()), ..record })
}

/// A copy that is going to take too long lets the writers go as soon as that is plain.
fn may_stay_frozen(elapsed: Duration, limit: Duration, done: u64, total: u64) -> bool {
    let is_too_early_to_tell = elapsed < limit / 4;
    is_too_early_to_tell || elapsed.as_secs_f64() * total as f64 <= limit.as_secs_f64() * done as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freeze_ends_once_its_copy_is_seen_to_take_too_long() {
        for (seconds, percent, expected) in
            [(2, 1, true), (3, 31, true), (3, 29, false), (9, 91, true), (11, 100, false)]
        {
            let limit = Duration::from_secs(10);
            assert_eq!(may_stay_frozen(Duration::from_secs(seconds), limit, percent, 100), expected, "{seconds} s");
        }
    }

    #[test]
    fn a_copy_keeps_its_sources_filesystem_and_never_changes_its_mode_or_shrinks() {
        use Filesystem::*;
        for (from, to, size, expected) in [
            (Xfs, Ext4, 2, Ok("xfs")),
            (Raw, Raw, 3, Ok("none")),
            (Raw, Ext4, 2, Err("is a raw block volume")),
            (Ext4, Raw, 2, Err("has a filesystem")),
            (Ext4, Ext4, 1, Err("at least")),
        ] {
            let source = Original {
                id: "a".into(),
                location: Location::directory("/p"),
                size: 2,
                filesystem: from,
                sector_size: None,
                is_clean: true,
                checksum: None,
            };
            match (target_record(Record::new(&"b".parse().unwrap(), "p", size, to), &source), expected) {
                (Ok(record), Ok(filesystem)) => assert_eq!(record.filesystem, filesystem),
                (Err(failure), Err(words)) => assert!(Error::from(failure).to_problem().to_string().contains(words)),
                (outcome, _) => panic!("{from:?} to {to:?}: {outcome:?}"),
            }
        }
    }
}
