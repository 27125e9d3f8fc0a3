//! Which parts of a volume a copy must move. A map starts whole, and loses only what is known to be free, so any
//! doubt copies too much. It is a bitmap of bounded size, however large or fragmented the volume is.

use std::{fs::File, io, ops::Range, time::Duration};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::{
    Context, Error, Result,
    command::{self, GIVEN_FILE},
    filesystem::Kind,
    superblock::{self, Superblock},
};

/// The least that a bit stands for. Smaller reads would cost more than they save.
pub const BLOCK: u64 = 64 << 10;
/// So a map takes at most 128 KiB.
const MOST_BITS: u64 = 1 << 20;
/// The programs read one bitmap for each 128 MiB of the filesystem.
const DEADLINE: Duration = Duration::from_secs(1800);

#[derive(Clone, Debug, PartialEq)]
pub struct BlockMap {
    size: u64,
    /// The bytes that one bit stands for: a power of two, and at least [`BLOCK`].
    unit: u64,
    free: Vec<u64>,
}

impl BlockMap {
    pub fn whole(size: u64) -> Self {
        let unit = size.div_ceil(MOST_BITS).next_power_of_two().max(BLOCK);
        Self { size, unit, free: vec![0; size.div_ceil(unit).div_ceil(64) as usize] }
    }

    pub fn empty(size: u64) -> Self {
        let mut map = Self::whole(size);
        map.free.fill(u64::MAX);
        map
    }

    /// Adds each unit that `range` touches.
    pub fn add(&mut self, range: Range<u64>) {
        for bit in range.start / self.unit..range.end.min(self.size).div_ceil(self.unit) {
            self.free[(bit / 64) as usize] &= !(1 << (bit % 64));
        }
    }

    /// Adds all that another map of the same volume has.
    pub fn add_all(&mut self, other: &Self) {
        self.free.iter_mut().zip(&other.free).for_each(|(own, other)| *own &= other);
    }

    /// Leaves out all that another map of the same volume lacks.
    pub fn keep_only(&mut self, other: &Self) {
        self.free.iter_mut().zip(&other.free).for_each(|(own, other)| *own |= other);
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.free.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// Reads what [`Self::to_bytes`] gave for a volume of this size.
    pub fn read(size: u64, mut from: impl io::Read) -> io::Result<Self> {
        let mut map = Self::whole(size);
        for word in &mut map.free {
            let mut bytes = [0; 8];
            from.read_exact(&mut bytes)?;
            *word = u64::from_le_bytes(bytes);
        }
        Ok(map)
    }

    /// Leaves out each unit that lies wholly within `range`.
    pub fn leave_out(&mut self, range: Range<u64>) {
        let end = if range.end >= self.size { self.size.div_ceil(self.unit) } else { range.end / self.unit };
        for bit in range.start.div_ceil(self.unit)..end {
            self.free[(bit / 64) as usize] |= 1 << (bit % 64);
        }
    }

    /// In ascending order. Each begins at a multiple of [`BLOCK`].
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let is_free = |bit: u64| self.free[(bit / 64) as usize] & 1 << (bit % 64) != 0;
        let bits = self.size.div_ceil(self.unit);
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = (next..bits).find(|bit| !is_free(*bit))?;
            next = (start..bits).find(|bit| is_free(*bit)).unwrap_or(bits);
            Some(start * self.unit..self.size.min(next * self.unit))
        })
    }

    pub fn bytes(&self) -> u64 {
        self.ranges().map(|range| range.end - range.start).sum()
    }

    /// Leaves out what a regular file is known to read as zeros. Nothing may be writing to it.
    pub fn leave_out_holes(&mut self, file: &File) -> Result<()> {
        let mut search = || {
            let mut offset = 0;
            while file.metadata()?.is_file() && offset < self.size {
                let data = match seek(file, SeekFrom::Data(offset)) {
                    Err(Errno::NXIO) => self.size,
                    found => found?,
                };
                self.leave_out(offset..data);
                offset = if data < self.size { seek(file, SeekFrom::Hole(data))? } else { data };
            }
            io::Result::Ok(())
        };
        search().context(|| "look for holes in the image")
    }

    /// Leaves out what the filesystem on `storage` has free. It must be frozen or cleanly unmounted: blocks that
    /// only its journal knows to be in use would count as free.
    pub fn leave_out_free_space(&mut self, storage: &File) -> Result<()> {
        let Some(found) = superblock::read(storage)?.filter(|found| !found.needs_recovery && found.errors == 0) else {
            return Err(Error::new("list the free blocks", io::Error::other("the filesystem is not clean")));
        };
        let (program, args): (_, &[&str]) = match found.kind {
            Kind::Ext4 => ("dumpe2fs", &[GIVEN_FILE]),
            Kind::Xfs => ("xfs_db", &["-r", "-c", "freesp -d", GIVEN_FILE]),
        };
        command::read_lines(program, args, storage, DEADLINE, |line| {
            for range in free_ranges(&found, line) {
                self.leave_out(range);
            }
        })
    }
}

/// The free bytes that one line of dumpe2fs or xfs_db names. Any other line names none.
fn free_ranges(filesystem: &Superblock, line: &str) -> Vec<Range<u64>> {
    let bytes = |first: u64, count: u64| {
        Some(first.checked_mul(filesystem.block_size)?..first.checked_add(count)?.checked_mul(filesystem.block_size)?)
    };
    match filesystem.kind {
        // Only a group's list is indented. The header has a count under the same words.
        Kind::Ext4 => {
            let range = |text: &str| {
                let (first, last) = text.split_once('-').unwrap_or((text, text));
                let first: u64 = first.parse().ok()?;
                bytes(first, last.parse::<u64>().ok()?.checked_sub(first)?.checked_add(1)?)
            };
            line.strip_prefix("  Free blocks: ").unwrap_or_default().split(", ").filter_map(range).collect()
        }
        // The group, the first block in it, and the length. The histogram that follows has five columns.
        Kind::Xfs => {
            let range = || {
                let numbers: Vec<u64> = line.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
                let [group, first, count] = numbers[..] else { return None };
                bytes(group.checked_mul(filesystem.group_blocks)?.checked_add(first)?, count)
            };
            range().into_iter().collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filesystem(kind: Kind) -> Superblock {
        Superblock {
            kind,
            uuid: String::new(),
            errors: 0,
            grows_in_place_to: 0,
            size: 0,
            block_size: 10,
            group_blocks: 1000,
            needs_recovery: false,
        }
    }

    #[test]
    fn only_a_line_that_lists_free_blocks_frees_any() {
        for (kind, line, expected) in [
            (Kind::Ext4, "  Free blocks: 2-4, 7", &[(20, 50), (70, 80)][..]),
            (Kind::Ext4, "  Free blocks: ", &[]),
            (Kind::Ext4, "Free blocks:              6954", &[]),
            (Kind::Ext4, "  Free inodes: 12-8192", &[]),
            (Kind::Xfs, "       2       13        5", &[(20_130, 20_180)]),
            (Kind::Xfs, "    agno    agbno      len", &[]),
            (Kind::Xfs, "      1       1      16      16   0.03", &[]),
            (Kind::Xfs, "total free extents 21", &[]),
        ] {
            let found = free_ranges(&filesystem(kind), line);
            assert_eq!(Vec::from_iter(found.iter().map(|range| (range.start, range.end))), expected, "{line}");
        }
    }

    #[test]
    fn fuzz_lists_of_free_blocks() {
        testkit::fuzz(&["  Free blocks: 2-4, 7", " 2 13 5"], |input| {
            let line = str::from_utf8(input).ok()?;
            let mut map = BlockMap::whole(1 << 20);
            for range in [Kind::Ext4, Kind::Xfs].into_iter().flat_map(|kind| free_ranges(&filesystem(kind), line)) {
                assert!(range.start <= range.end);
                map.leave_out(range);
            }
            (map.bytes() <= 1 << 20).then_some(())
        });
    }

    #[test]
    fn the_map_of_a_huge_volume_is_small() {
        assert!(BlockMap::whole(1 << 50).free.len() * 8 <= 128 << 10);
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_byte_is_left_out_only_if_it_is_free_and_always_if_all_around_it_is(
            size in 1..40 * BLOCK,
            free in prop::collection::vec((0..40 * BLOCK, 0..8 * BLOCK), 0..6),
            byte in 0..40 * BLOCK,
        ) {
            let free = Vec::from_iter(free.iter().map(|(start, length)| *start..start + length));
            let mut map = BlockMap::whole(size);
            free.iter().for_each(|range| map.leave_out(range.clone()));
            let is_copied = map.ranges().any(|range| range.contains(&byte));
            let start = byte / BLOCK * BLOCK;
            if byte < size && !free.iter().any(|range| range.contains(&byte)) {
                prop_assert!(is_copied);
            } else if byte >= size || free.iter().any(|range| range.start <= start && start + BLOCK <= range.end) {
                prop_assert!(!is_copied);
            }
        }
    }
}
