//! Moves the blocks of a map from one storage to another, with one buffer of memory. It can stop after any step,
//! and go on from its cursor.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use host::{
    Context, block,
    block_map::{BLOCK, BlockMap},
    extents,
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Large enough that the calls cost nothing, small enough to stay in a processor's cache.
const STEP: u64 = 8 * BLOCK;
/// After so many bytes the disk is given what has been written, and the cache is rid of what has been read.
const WINDOW: u64 = 16 << 20;
static ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// All before it has been copied.
    pub(crate) offset: u64,
    /// How much of the map that is.
    pub(crate) done: u64,
    /// The sum of the hashes of the blocks, each seeded with its offset. A block of zeros adds nothing, so a hole
    /// and the zeros that it stands for have one checksum. Snapshots' records hold it: it must never change.
    pub(crate) checksum: u64,
}

pub(crate) fn is_zeros(block: &[u8]) -> bool {
    *block == ZEROS[..block.len()]
}

/// What a block that is not zeros adds to a cursor's checksum.
pub(crate) fn checksum_of(block: &[u8], offset: u64) -> u64 {
    xxh3_64_with_seed(block, offset)
}

/// What becomes of a block of zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Zeros {
    /// The target reads as zeros already.
    Skip,
    /// The same, and the target is a snapshot's image, which gives the block's space back.
    Release,
    Write,
}

pub(crate) struct Transfer<'a> {
    pub(crate) source: &'a File,
    /// Past this, the source counts as zeros.
    pub(crate) source_size: u64,
    pub(crate) target: &'a File,
    pub(crate) zeros: Zeros,
    /// Writers are waiting, so the disk is left to catch up afterwards.
    pub(crate) is_urgent: bool,
}

impl Transfer<'_> {
    /// Copies for as long as `may_go_on` says so, and returns whether all is copied. Nothing is flushed.
    pub(crate) fn run(
        &self,
        map: &BlockMap,
        cursor: &mut Cursor,
        may_go_on: impl Fn(&Cursor) -> bool,
    ) -> host::Result<bool> {
        let mut copy = || {
            let mut buffer = vec![0; STEP as usize];
            let mut window_end = cursor.done + WINDOW;
            for range in map.ranges() {
                while cursor.offset < range.end {
                    let start = cursor.offset.max(range.start);
                    self.step(start..range.end.min(start + STEP), &mut buffer, cursor)?;
                    if cursor.done >= window_end {
                        window_end = cursor.done + WINDOW;
                        block::drop_cache(self.source, cursor.offset)?;
                        if !self.is_urgent {
                            block::drop_cache(self.target, cursor.offset)?;
                        }
                        if !may_go_on(cursor) {
                            return Ok(false);
                        }
                    }
                }
            }
            io::Result::Ok(true)
        };
        copy().context(|| "move the blocks")
    }

    fn step(&self, range: Range<u64>, buffer: &mut [u8], cursor: &mut Cursor) -> io::Result<()> {
        let buffer = &mut buffer[..(range.end - range.start) as usize];
        let (inside, beyond) =
            buffer.split_at_mut(self.source_size.clamp(range.start, range.end) as usize - range.start as usize);
        self.source.read_exact_at(inside, range.start)?;
        beyond.fill(0);

        let mut blocks = Vec::new();
        let mut checksum = cursor.checksum;
        for (block, offset) in buffer.chunks(BLOCK as usize).zip(range.clone().step_by(BLOCK as usize)) {
            let is_zeros = is_zeros(block);
            if !is_zeros {
                checksum = checksum.wrapping_add(checksum_of(block, offset));
            }
            blocks.push((offset, !is_zeros || self.zeros == Zeros::Write));
        }
        for run in blocks.chunk_by(|(_, one), (_, next)| one == next) {
            let (start, is_written) = run[0];
            let end = range.end.min(start + run.len() as u64 * BLOCK);
            if is_written {
                self.target
                    .write_all_at(&buffer[(start - range.start) as usize..(end - range.start) as usize], start)?;
            } else if self.zeros == Zeros::Release {
                extents::release(self.target, start..end)?;
            }
        }
        *cursor = Cursor { offset: range.end, done: cursor.done + (range.end - range.start), checksum };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn file_of(blocks: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        for (index, byte) in blocks.iter().enumerate() {
            file.write_all_at(&[*byte; BLOCK as usize], index as u64 * BLOCK).unwrap();
        }
        file
    }

    /// The first byte of each of the target's blocks afterwards, and the checksum.
    fn copy(source: &[u8], target: &[u8], free: &[u64], zeros: Zeros) -> (Vec<u8>, u64) {
        let mut map = BlockMap::whole(target.len() as u64 * BLOCK);
        free.iter().for_each(|block| map.leave_out(block * BLOCK..(block + 1) * BLOCK));
        let source_size = source.len() as u64 * BLOCK;
        let transfer =
            Transfer { source: &file_of(source), source_size, target: &file_of(target), zeros, is_urgent: false };
        let mut cursor = Cursor::default();
        while !transfer.run(&map, &mut cursor, |_| false).unwrap() {}
        assert_eq!(cursor.done, map.bytes());
        let first_byte = |block: u64| {
            let mut byte = [0];
            transfer.target.read_exact_at(&mut byte, block * BLOCK).unwrap();
            byte[0]
        };
        ((0..target.len() as u64).map(first_byte).collect(), cursor.checksum)
    }

    #[test]
    fn the_checksum_is_the_one_that_records_hold_and_tells_where_a_block_is() {
        let checksum = |blocks: &[u8]| copy(blocks, &[0; 3], &[], Zeros::Skip).1;
        assert_eq!(format!("{:016x}", checksum(&[1, 0, 2])), "cdfda202dacabbdc");
        assert_ne!(checksum(&[1, 0, 2]), checksum(&[2, 0, 1]));
    }

    #[test]
    fn a_copy_that_is_stopped_at_every_chance_ends_the_same() {
        let source = Vec::from_iter((0..600).map(|block| (block % 7) as u8));
        let (copied, checksum) = copy(&source, &[0; 600], &[], Zeros::Skip);
        let hash = |(block, byte): (usize, &u8)| xxh3_64_with_seed(&[*byte; BLOCK as usize], block as u64 * BLOCK);
        let expected = source.iter().enumerate().filter(|(_, byte)| **byte > 0).map(hash).fold(0, u64::wrapping_add);
        assert_eq!((copied, checksum), (source, expected));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..testkit::seeded() })]

        #[test]
        fn exactly_the_blocks_of_the_map_arrive_over_old_data(
            source in prop::collection::vec(0..3u8, 1..20),
            free in prop::collection::vec(0..24u64, 0..6),
        ) {
            let (copied, checksum) = copy(&source, &[9; 24], &free, Zeros::Write);
            for (block, byte) in copied.into_iter().enumerate() {
                let expected = if free.contains(&(block as u64)) { 9 } else { source.get(block).copied().unwrap_or(0) };
                prop_assert_eq!(byte, expected);
            }
            prop_assert_eq!(copy(&source, &[0; 24], &free, Zeros::Release).1, checksum);
        }
    }
}
