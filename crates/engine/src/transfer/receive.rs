//! The receiving side of a transfer of blocks: which pass comes next, and when the volume is whole.

use std::time::{Duration, Instant, SystemTime};

use host::block_map::BlockMap;
use values::{Bytes, Filesystem, NodePool, VolumeId};

use super::{
    Intake, Received,
    note::{Maps, Note},
    pass::{Slice, next_reply},
    wire::{self, Link, Pass, PassMaps, Reply, Request},
};
use crate::{
    CopyFailure, Engine, Error, VolumeSpec,
    copy::{Cursor, ensure_same_sectors, target_record},
    pool::{Allocation, Pool},
    volumes::new_record,
};

/// A volume that is not committed yet, and its note.
type Partial<'a> = (Box<dyn Allocation + 'a>, Note);

impl Engine {
    /// Takes the next step towards a volume that is a copy of the intake's source. `creator` is as for
    /// [`Engine::create`]. A copy of a volume is whole only once that is closed for it, and unused.
    pub fn receive(
        &self,
        id: &VolumeId,
        creator: &str,
        spec: &VolumeSpec,
        settings: &NodePool,
        intake: &Intake,
    ) -> Result<Received, Error> {
        let _volume = self.volume_locks.lock(id)?;
        let pool = self.open_pool(&spec.location)?;
        if self.is_filled_from(id, &*pool, &intake.source)? {
            return Ok(Received::Whole(None));
        }
        let source: VolumeId = intake.source.parse().map_err(|_| CopyFailure::NoSource(spec.location.clone()))?;
        let (target, mut note) = self.resume(id, &*pool, spec, || {
            let target = pool.allocate_copy(id, spec.size, &source, None, settings)?;
            if spec.filesystem == Filesystem::Raw {
                target.ensure_zeros()?;
            }
            Ok(())
        })?;
        let is_zeroed = target.reads_as_zeros() || spec.filesystem == Filesystem::Raw;
        let record_of = |pass: &Pass| target_record(new_record(id, spec, spec.size, creator), &pass.source);
        let mut link = host::socket::connect(&intake.socket).and_then(Link::new).map_err(CopyFailure::Disconnected)?;

        let started = Instant::now();
        if note.cursor.is_none() {
            let Some((pass, maps)) = ask_for_pass(&mut link, &note, intake)? else {
                return Ok(Received::Underway(note.progress, Duration::ZERO));
            };
            record_of(&pass)?;
            ensure_same_sectors(pass.source.filesystem, pass.source.sector_size, &*target)?;
            if note.pass.as_ref().is_some_and(|last| last.source.size != pass.source.size) {
                return Err(self.start_again(id, &*pool, target, CopyFailure::Differs));
            }
            begin(&mut note, pass, maps, is_zeroed);
            self.transfers.write(id, &note)?;
        }
        let (Some(pass), Some(maps), Some(cursor)) = (note.pass.clone(), &mut note.maps, &mut note.cursor) else {
            return Err(self.start_again(id, &*pool, target, CopyFailure::Differs));
        };

        let is_first_pass = note.progress.pass == 1 && !pass.is_last();
        // With no tracker, the last pass goes over everything anyway.
        let may_end_early = pass.tracker.is_none() && !pass.is_last() && note.progress.caught_up;
        let bytes_per_second = intake.bytes_per_second.map(|rate| rate.0).filter(|_| !pass.is_last());
        let slice = Slice {
            link: &mut link,
            target: target.open_writable()?,
            is_first_pass,
            is_zeroed,
            bytes_per_second,
            closing: pass.closing,
            filled: &mut maps.filled,
        };
        let outcome = slice.run(&maps.pass, cursor, may_end_early)?;
        drop(link);
        let cursor = *cursor;
        note.sent += outcome.sent;
        note.took += started.elapsed();
        note.progress.done = Bytes(cursor.done);
        note.progress.sent = note.progress.sent + Bytes(outcome.sent);

        if source.is_snapshot() {
            if outcome.is_whole && is_first_pass && !pass.source.has_checksum(cursor.checksum) {
                return Err(self.start_again(id, &*pool, target, CopyFailure::Corrupt));
            }
            if !is_first_pass && outcome.differed > 0 {
                return Err(self.start_again(id, &*pool, target, CopyFailure::Differs));
            }
        }
        if outcome.is_whole && (pass.is_last() || (source.is_snapshot() && !is_first_pass)) {
            self.finish_copy(id, &*pool, target, record_of(&pass)?, &pass.source)?;
            return Ok(Received::Whole(Some(note.progress)));
        }
        if outcome.is_void {
            note.abandon_pass();
        } else if outcome.is_whole || (may_end_early && outcome.is_source_closed) {
            note.end_pass(SystemTime::now());
        }
        self.transfers.write(id, &note)?;
        Ok(Received::Underway(note.progress, Duration::ZERO))
    }

    /// Whether the volume is committed. An agent that knows no transfers makes an empty one in its place.
    pub(crate) fn is_filled_from(&self, id: &VolumeId, pool: &dyn Pool, source: &str) -> Result<bool, Error> {
        let Some(stored) = pool.find(id)? else { return Ok(false) };
        let record = stored.record.filter(|record| record.source.as_deref() == Some(source));
        // The last attempt may have died before its commit was durable.
        pool.write_record(id, &record.ok_or(CopyFailure::NotACopy)?)?;
        Ok(true)
    }

    /// The partial volume and its note, if both are there.
    pub(crate) fn prepared<'a>(
        &self,
        id: &VolumeId,
        pool: &'a dyn Pool,
        spec: &VolumeSpec,
    ) -> Result<Option<Partial<'a>>, Error> {
        match self.transfers.read(id)?.filter(|note| note.is_prepared && note.location == spec.location) {
            Some(note) => Ok(pool.reopen(id)?.zip(Some(note))),
            None => Ok(None),
        }
    }

    /// The same. If either is lost, `prepare` makes the volume anew.
    pub(crate) fn resume<'a>(
        &self,
        id: &VolumeId,
        pool: &'a dyn Pool,
        spec: &VolumeSpec,
        prepare: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Partial<'a>, Error> {
        if let Some(found) = self.prepared(id, pool, spec)? {
            return Ok(found);
        }
        let mut note = Note::new(&spec.location);
        self.transfers.write(id, &note)?;
        prepare()?;
        let target = pool.reopen(id)?.ok_or_else(|| Error::Missing(spec.location.clone()))?;
        note.is_prepared = true;
        self.transfers.write(id, &note)?;
        Ok((target, note))
    }

    /// Gives up what has been copied, and returns the failure.
    pub(super) fn start_again(
        &self,
        id: &VolumeId,
        pool: &dyn Pool,
        target: Box<dyn Allocation + '_>,
        failure: CopyFailure,
    ) -> Error {
        drop(target);
        self.discard_copy(id, pool).err().unwrap_or(failure.into())
    }
}

fn ask_for_pass(link: &mut Link, note: &Note, intake: &Intake) -> Result<Option<(Pass, PassMaps)>, CopyFailure> {
    let since = note.pass.as_ref().and_then(|last| last.tracker.clone());
    let only_the_last = !note.rest(SystemTime::now()).is_zero();
    link.say(&Request::Begin { source: intake.source.clone(), since, only_the_last })
        .map_err(CopyFailure::Disconnected)?;
    match next_reply(link)? {
        Reply::NotYet => Ok(None),
        Reply::Pass(pass) => {
            let maps = PassMaps::read(pass.source.size, &mut link.incoming).map_err(CopyFailure::Disconnected)?;
            Ok(Some((pass, maps)))
        }
        _ => Err(CopyFailure::Disconnected(wire::unexpected())),
    }
}

fn begin(note: &mut Note, pass: Pass, PassMaps { mut blocks, mut data, mut blank }: PassMaps, is_zeroed: bool) {
    let empty = || BlockMap::empty(pass.source.size);
    let previous = note.maps.take().unwrap_or_else(|| Maps { pass: empty(), ever: empty(), filled: empty() });
    let mut ever = previous.ever;
    if is_zeroed {
        // The source's holes are here already, unless an earlier pass found data in them.
        data.add_all(&ever);
        blocks.keep_only(&data);
    }
    // The previous pass may have copied what has been discarded since.
    blank.keep_only(&previous.filled);
    blocks.add_all(&blank);
    if pass.has_only_changes && note.must_repeat {
        blocks.add_all(&previous.pass);
    }
    note.begin_pass();
    // Nothing of the first pass is read back until the second.
    note.must_repeat = note.progress.pass == 1;
    ever.add_all(&blocks);
    note.progress.total = Bytes(blocks.bytes());
    note.progress.tracked = pass.tracker.is_some();
    note.maps = Some(Maps { pass: blocks, ever, filled: empty() });
    note.cursor = Some(Cursor::default());
    note.pass = Some(pass);
}
