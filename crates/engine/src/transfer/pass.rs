//! One slice of a pass, on the receiving side. Several requests are on their way at a time, so that both disks and
//! the network work at once.

use std::{
    collections::VecDeque,
    fs::File,
    io::Read,
    ops::Range,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use host::{
    Context, block,
    block_map::{BLOCK, BlockMap},
    direct::Reader,
};
use values::Problem;

use super::wire::{self, Block, LARGEST_READ, Link, Reply, Request};
use crate::{
    CopyFailure, Error,
    copy::{Cursor, checksum_of, is_zeros},
    succession::Closing,
};

/// Each ends with a flush, and with a report of the progress.
const SLICE: Duration = Duration::from_secs(2);
/// What may be on its way: enough for 1 GB/s at a delay of 16 ms.
const WINDOW: u64 = 16 << 20;
/// So many requests always fit into a socket's buffer, so the two sides never wait for each other to read.
const MOST_REQUESTS: usize = 64;
/// A slice waits out each block that it has asked for, and holds the volume's lock meanwhile.
const LEAST_BYTES_PER_SECOND: u64 = BLOCK;

pub(super) struct Slice<'a> {
    pub(super) link: &'a mut Link,
    pub(super) target: File,
    /// Nothing has been copied yet, so nothing is compared or read back. The next pass does both.
    pub(super) is_first_pass: bool,
    /// The target reads as zeros wherever no pass has been.
    pub(super) is_zeroed: bool,
    pub(super) bytes_per_second: Option<u64>,
    /// That of the source, if this is the last pass.
    pub(super) closing: Option<Closing>,
    /// Gets each block in which the target has anything but zeros.
    pub(super) filled: &'a mut BlockMap,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub(super) is_whole: bool,
    /// The bytes that have come, and those that differed. Zeros are not sent.
    pub(super) sent: u64,
    pub(super) differed: u64,
    pub(super) is_source_closed: bool,
    /// The source may have been written since the last pass began, so that pass counts for nothing.
    pub(super) is_void: bool,
}

/// The next reply that is more than a sign of life.
pub(super) fn next_reply(link: &mut Link) -> Result<Reply, CopyFailure> {
    link.flush().map_err(CopyFailure::Disconnected)?;
    loop {
        match link.hear().map_err(CopyFailure::Disconnected)? {
            None => return Err(CopyFailure::Disconnected(std::io::ErrorKind::ConnectionReset.into())),
            Some(Reply::Working) => {}
            Some(Reply::Failed { cause, cure }) => {
                return Err(CopyFailure::AtTheSource(Problem { cure, ..Problem::new("", cause) }));
            }
            Some(reply) => return Ok(reply),
        }
    }
}

impl Slice<'_> {
    /// Goes on from the cursor. All that it has passed is on the disk when this returns. `may_end_early` says that
    /// the pass is of no use once the source is closed.
    pub(super) fn run(mut self, map: &BlockMap, cursor: &mut Cursor, may_end_early: bool) -> Result<Outcome, Error> {
        let started = Instant::now();
        let mut limit = self.bytes_per_second.map(|rate| rate.max(LEAST_BYTES_PER_SECOND));
        let mut window = limit.map_or(WINDOW, |rate| (rate / 4).clamp(BLOCK, WINDOW));
        let mut to_ask = pieces(map, cursor.offset, window.min(LARGEST_READ) / BLOCK * BLOCK).peekable();
        let mut reader = Reader::new(&self.target)?;
        let mut asked: VecDeque<Range<u64>> = VecDeque::new();
        let mut written = Vec::new();
        let mut outcome = Outcome::default();
        let mut unflushed = 0;
        loop {
            let is_of_no_use = outcome.is_void || (may_end_early && outcome.is_source_closed);
            let may_ask = started.elapsed() < SLICE && !is_of_no_use;
            let on_its_way =
                |asked: &VecDeque<Range<u64>>| asked.iter().map(|range| range.end - range.start).sum::<u64>();
            while may_ask && asked.len() < MOST_REQUESTS && on_its_way(&asked) < window {
                let Some(range) = to_ask.next() else { break };
                self.ask(&range, &mut reader)?;
                asked.push_back(range);
            }
            let Some(range) = asked.pop_front() else { break };
            let before = outcome.differed;
            self.take(range, cursor, &mut written, &mut outcome)?;
            unflushed += outcome.differed - before;
            if unflushed >= WINDOW {
                unflushed = 0;
                block::drop_cache(&self.target, cursor.offset).context(|| "copy the blocks to the disk")?;
            }
            if outcome.is_source_closed {
                limit = None;
                window = WINDOW;
            }
            if let Some(rate) = limit {
                let due = Duration::from_secs_f64(outcome.sent as f64 / rate as f64);
                std::thread::sleep(due.saturating_sub(started.elapsed()));
            }
        }
        self.target.sync_all().and_then(|()| block::drop_cache(&self.target, 0)).context(|| "flush the copy")?;
        for (range, hash) in written {
            if wire::hash(reader.read(range)?) != hash {
                return Err(CopyFailure::NotKept.into());
            }
        }
        outcome.is_whole = to_ask.peek().is_none() && !outcome.is_void;
        Ok(outcome)
    }

    fn ask(&mut self, range: &Range<u64>, reader: &mut Reader) -> Result<(), Error> {
        let own = if self.is_first_pass { &[] } else { reader.read(range.clone())? };
        for (block, start) in own.chunks(BLOCK as usize).zip(range.clone().step_by(BLOCK as usize)) {
            if !is_zeros(block) {
                self.filled.add(start..start + BLOCK);
            }
        }
        let request =
            Request::Read { range: range.clone(), hashes: own.chunks(BLOCK as usize).map(wire::hash).collect() };
        Ok(self.link.say(&request).and_then(|()| self.link.flush()).map_err(CopyFailure::Disconnected)?)
    }

    /// Takes the reply for the range. `written` gets each block that is to be read back, with its hash at the source.
    fn take(
        &mut self,
        range: Range<u64>,
        cursor: &mut Cursor,
        written: &mut Vec<(Range<u64>, u128)>,
        outcome: &mut Outcome,
    ) -> Result<(), Error> {
        let count = (range.end - range.start).div_ceil(BLOCK);
        let (blocks, closing) = match next_reply(self.link)? {
            Reply::Blocks { blocks, closing } if blocks.len() as u64 == count => (blocks, closing),
            _ => return Err(CopyFailure::Disconnected(wire::unexpected()).into()),
        };
        outcome.is_source_closed = closing.is_some();
        outcome.is_void |= self.closing.is_some() && closing != self.closing;
        let mut buffer = [0; BLOCK as usize];
        for (block, start) in blocks.into_iter().zip(range.clone().step_by(BLOCK as usize)) {
            let end = range.end.min(start + BLOCK);
            let bytes = &mut buffer[..(end - start) as usize];
            let hash = match block {
                Block::Same => continue,
                Block::Zeros if self.is_first_pass && self.is_zeroed => continue,
                Block::Zeros => {
                    bytes.fill(0);
                    (!self.is_first_pass).then(|| wire::hash(bytes))
                }
                Block::Data(hash) => {
                    self.link.incoming.read_exact(bytes).map_err(CopyFailure::Disconnected)?;
                    cursor.checksum = cursor.checksum.wrapping_add(checksum_of(bytes, start));
                    self.filled.add(start..end);
                    outcome.sent += end - start;
                    hash
                }
            };
            self.target.write_all_at(bytes, start).context(|| "copy the blocks to the disk")?;
            outcome.differed += end - start;
            written.extend(hash.map(|hash| (start..end, hash)));
        }
        cursor.offset = range.end;
        cursor.done += range.end - range.start;
        Ok(())
    }
}

/// The map from `offset` on, in ranges of at most `largest` bytes.
fn pieces(map: &BlockMap, offset: u64, largest: u64) -> impl Iterator<Item = Range<u64>> {
    map.ranges().flat_map(move |range| {
        (range.start.max(offset)..range.end)
            .step_by(largest as usize)
            .map(move |start| start..range.end.min(start + largest))
    })
}
