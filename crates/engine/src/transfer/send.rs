//! The sending side of a transfer. It serves one volume or snapshot, whatever it is asked for.

use std::{
    io::{self, Write},
    ops::Range,
    os::unix::net::UnixStream,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use host::{
    Context,
    block_map::{BLOCK, BlockMap},
    changes::Changes,
    direct::Reader,
};
use values::{Bytes, VolumeId};

use super::wire::{self, Block, HEARTBEAT, LARGEST_READ, Link, Pass, PassMaps, Reply, Request};
use crate::{
    CopyFailure, Engine, Error, Source,
    copy::{Original, is_zeros},
    pool::Pool,
    snapshots,
    stack::Stack,
    succession::Closing,
    tracking::Tracker,
    view::Held,
    volumes::ensure_same_filesystem,
};

/// How long a request for the last pass is held, in case the source's pods stop meanwhile.
const HOLD: Duration = Duration::from_secs(2);
/// Up to here a tracker stays, and each pass compares all that it lists. That takes less time than a new tracker.
const FEW_CHANGES: Bytes = Bytes::mib(64);

impl Engine {
    /// Answers the engine that fills `target`, until it hangs up.
    pub fn send(&self, stream: UnixStream, source: &Source, target: &VolumeId) -> Result<(), Error> {
        let mut link = Link::new(stream).map_err(CopyFailure::Disconnected)?;
        let outcome = self.answer(&mut link, source, target);
        if let Err(error) = &outcome {
            let problem = error.to_problem();
            let _ = link.say(&Reply::Failed { cause: problem.cause, cure: problem.cure }).and_then(|()| link.flush());
            // Hanging up on requests that are unread would discard that reply.
            let _ = io::copy(&mut link.incoming, &mut io::sink());
        }
        outcome
    }

    fn answer(&self, link: &mut Link, source: &Source, target: &VolumeId) -> Result<(), Error> {
        let mut storage = None;
        while let Some(request) = link.hear().map_err(CopyFailure::Disconnected)? {
            let sent = match request {
                Request::Begin { source: asked, .. } if asked != source.id.as_str() => Err(wire::unexpected()),
                Request::Begin { since, only_the_last, .. } => {
                    match with_heartbeat(link, || self.begin_pass(source, target, since.as_deref(), only_the_last))? {
                        None => link.say(&Reply::NotYet),
                        Some((pass, maps)) => {
                            link.say(&Reply::Pass(pass)).and_then(|()| maps.write(&mut link.outgoing))
                        }
                    }
                }
                Request::Read { range, hashes } if !is_valid(&range, &hashes) => Err(wire::unexpected()),
                Request::Read { range, hashes } => {
                    let storage = match &mut storage {
                        Some(storage) => storage,
                        None => storage.insert(Reader::new(&self.source_pool(source)?.0.read_storage(&source.id)?)?),
                    };
                    let bytes = storage.read(range)?;
                    send_blocks(link, bytes, &hashes, self.closings.of(&source.id))
                }
            };
            sent.and_then(|()| link.flush()).map_err(CopyFailure::Disconnected)?;
        }
        Ok(())
    }

    fn begin_pass(
        &self,
        source: &Source,
        target: &VolumeId,
        since: Option<&str>,
        only_the_last: bool,
    ) -> Result<Option<(Pass, PassMaps)>, Error> {
        if only_the_last && !self.closings.await_unused(&source.id, HOLD) {
            return Ok(None);
        }
        let _source = self.volume_locks.lock(&source.id)?;
        let (pool, stored) = self.source_pool(source)?;
        ensure_same_filesystem(&*pool, &source.id, &stored)?;
        let mut original = Original::of(source, &stored);
        let storage = pool.read_storage(&source.id)?;
        let size = original.size;
        let maps_of_all = |blocks| {
            let mut data = BlockMap::whole(size);
            data.leave_out_holes(&storage).map(|()| PassMaps { blocks, data, blank: BlockMap::empty(size) })
        };
        if source.id.is_snapshot() {
            snapshots::whole(&stored)?;
            let maps = maps_of_all(original.blocks_of_snapshot(&storage)?)?;
            return Ok(Some((Pass { source: original, tracker: None, has_only_changes: false, closing: None }, maps)));
        }

        let successor = stored.record.as_ref().and_then(|record| record.successor.as_deref());
        let stack = Stack::on(pool.attach(&source.id)?)?;
        original.sector_size = Some(host::block::sector_size(stack.top())?);
        let is_last = successor == Some(target.as_str()) && !stack.is_in_use()?;
        if is_last {
            // A pod's last writes to a raw volume stay in the device's cache while anything else has that open.
            host::block::flush(stack.top())?;
        }
        drop(stack);
        if !is_last && only_the_last {
            // Something has looked at the volume just then.
            std::thread::sleep(HOLD / 20);
            return Ok(None);
        }

        let tracking = Tracking { engine: self, pool: &*pool, source, target, original: &original };
        let changes = tracking.changes(since, is_last).unwrap_or_else(|error| tracking.do_without(&error));
        let has_only_changes = changes.is_some();
        let (tracker, maps) = match changes {
            Some((tracker, Changes { written, blank })) => {
                (Some(tracker), PassMaps { blocks: written, data: BlockMap::whole(size), blank })
            }
            None => {
                let (tracker, blocks) = tracking.start_afresh(is_last)?;
                (tracker, maps_of_all(blocks)?)
            }
        };
        let tracker = tracker.map(|tracker| tracker.id.to_string());
        let closing = is_last.then(|| self.closings.note_closed(&source.id, true));
        Ok(Some((Pass { source: original, tracker, has_only_changes, closing }, maps)))
    }
}

/// A volume whose lock is held.
struct Tracking<'a> {
    engine: &'a Engine,
    pool: &'a dyn Pool,
    source: &'a Source,
    target: &'a VolumeId,
    original: &'a Original,
}

impl Tracking<'_> {
    fn do_without<T>(&self, error: &Error) -> Option<T> {
        tracing::warn!(volume = %self.source.id, error = %error.to_problem(), "cannot track which blocks change");
        None
    }

    fn hold(&self) -> Result<Held, Error> {
        let id = &self.source.id;
        self.engine.thaw_if_left_frozen(id)?;
        Held::new(id, Stack::on(self.pool.attach(id)?)?, self.original.filesystem)
    }

    fn open(&self, held: &Held, expected: Bytes) -> Option<Tracker> {
        let opened = self.engine.open_tracker(self.pool, held, self.source, self.target, expected);
        opened.unwrap_or_else(|error| self.do_without(&error))
    }

    /// What has changed since the tracker's instant, and the tracker for the next pass.
    fn changes(&self, since: Option<&str>, is_last: bool) -> Result<Option<(Tracker, Changes)>, Error> {
        let (mut known, others): (Vec<_>, Vec<_>) =
            self.engine.trackers.of(&self.source.id)?.into_iter().partition(|found| Some(found.id.as_str()) == since);
        others.iter().try_for_each(|other| self.engine.close_tracker(self.pool, other))?;
        let Some(old) = known.pop() else { return Ok(None) };
        if is_last && !old.is_idle() {
            // This replays the journal of a filesystem that has crashed. A snapshot would else do so during the pass.
            self.hold()?;
        }
        let changes = || old.changes(self.pool, &self.source.id, self.original.size);
        let Some(changed) = changes()? else { return Ok(None) };
        let amount = Bytes(changed.written.bytes());
        if is_last || amount <= FEW_CHANGES {
            return Ok(Some((old, changed)));
        }
        let Some(new) = self.open(&self.hold()?, amount) else { return Ok(Some((old, changed))) };
        // Opening the new one has waited for the writes that were under way, so no write falls between the two.
        let Some(changed) = changes()? else { return Ok(None) };
        self.engine.close_tracker(self.pool, &old)?;
        Ok(Some((new, changed)))
    }

    /// All blocks in use, and a tracker from that instant if one can be had.
    fn start_afresh(&self, is_last: bool) -> Result<(Option<Tracker>, BlockMap), Error> {
        self.engine.stop_tracking(self.pool, &self.source.id)?;
        let held = self.hold()?;
        let tracker = if is_last { None } else { self.open(&held, Bytes(held.used.0 / 4)) };
        let still = match &tracker {
            Some(tracker) => tracker.view(self.pool)?,
            None if held.is_in_use => None,
            None => Some(self.pool.read_storage(&held.id)?),
        };
        let mut blocks = BlockMap::whole(self.original.size);
        if let Some(still) = still.filter(|_| held.is_sound) {
            // The cache may have pages from before the instant.
            host::block::drop_cache(&still, 0).context(|| "open the view")?;
            if let Err(error) = blocks.leave_out_free_space(&still) {
                tracing::warn!(volume = %held.id, %error, "copying every block");
                blocks = BlockMap::whole(self.original.size);
            }
        }
        Ok((tracker, blocks))
    }
}

fn is_valid(range: &Range<u64>, hashes: &[u128]) -> bool {
    let length = range.end.saturating_sub(range.start);
    let has_all_hashes = hashes.is_empty() || hashes.len() as u64 == length.div_ceil(BLOCK);
    range.start.is_multiple_of(BLOCK) && (1..=LARGEST_READ).contains(&length) && has_all_hashes
}

fn with_heartbeat<T>(link: &mut Link, work: impl FnOnce() -> T) -> T {
    let (working, has_ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while has_ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                // The reply will meet the same failure.
                let _ = link.say(&Reply::Working).and_then(|()| link.flush());
            }
        });
        let outcome = work();
        drop(working);
        outcome
    })
}

fn send_blocks(link: &mut Link, bytes: &[u8], hashes: &[u128], closing: Option<Closing>) -> io::Result<()> {
    let judge = |(index, block): (usize, &[u8])| {
        let theirs = hashes.get(index).copied();
        let own = theirs.map(|_| wire::hash(block));
        match own {
            Some(_) if own == theirs => Block::Same,
            _ if is_zeros(block) => Block::Zeros,
            _ => Block::Data(own),
        }
    };
    let blocks = Vec::from_iter(bytes.chunks(BLOCK as usize).enumerate().map(judge));
    link.say(&Reply::Blocks { blocks: blocks.clone(), closing })?;
    for (block, bytes) in blocks.iter().zip(bytes.chunks(BLOCK as usize)) {
        if matches!(block, Block::Data(_)) {
            link.outgoing.write_all(bytes)?;
        }
    }
    Ok(())
}
