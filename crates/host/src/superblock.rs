//! What the first blocks of an ext4 or an XFS filesystem say about it. Reading them needs no mount,
//! so this is how a volume that no pod uses is checked.

use std::{fs::File, os::unix::fs::FileExt};

use crate::{Context, Result, filesystem::Kind};

/// Both superblocks lie within this many bytes from the start.
const START: usize = 2048;
const EXT4_OFFSET: usize = 1024;
const EXT4_MAGIC: u64 = 0xef53;
const EXT4_ERROR_FLAG: u64 = 2;
const EXT4_RECOVER_FLAG: u64 = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Superblock {
    pub kind: Kind,
    /// As blkid prints it.
    pub uuid: String,
    /// The errors that the kernel has met since the last repair. XFS keeps no such count.
    pub errors: u32,
    /// The size up to which resize2fs only adds to an ext4 filesystem, and moves no data. Zero for XFS.
    pub grows_in_place_to: u64,
    pub size: u64,
    pub block_size: u64,
    /// The blocks in one of ext4's block groups, or in one of XFS's allocation groups.
    pub group_blocks: u64,
    /// ext4 has a journal to replay, as it has while it is mounted and not frozen. XFS does not tell.
    pub needs_recovery: bool,
}

/// `None` if the storage begins with neither filesystem.
pub fn read(storage: &File) -> Result<Option<Superblock>> {
    let mut start = [0; START];
    storage.read_exact_at(&mut start, 0).context(|| "read the volume's superblock")?;
    Ok(parse(&start))
}

/// The offsets are those of `struct xfs_dsb` and `struct ext4_super_block`.
fn parse(start: &[u8; START]) -> Option<Superblock> {
    if start.starts_with(b"XFSB") {
        let number = |offset: usize| start[offset..offset + 4].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        return Some(Superblock {
            kind: Kind::Xfs,
            uuid: uuid(&start[32..48]),
            errors: 0,
            grows_in_place_to: 0,
            size: (number(8) << 32 | number(12)).saturating_mul(number(4)),
            block_size: number(4),
            group_blocks: number(84),
            needs_recovery: false,
        });
    }
    let ext4 = &start[EXT4_OFFSET..];
    let number = |offset: usize, length: usize| {
        ext4[offset..offset + length].iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
    };
    if number(0x38, 2) != EXT4_MAGIC {
        return None;
    }
    let block_size = 1024u64.checked_shl(number(0x18, 4) as u32).unwrap_or(0);
    let blocks_per_group = number(0x20, 4);
    let blocks = number(0x150, 4) << 32 | number(0x04, 4);
    let grows_in_place_to = || {
        let groups_per_table_block = block_size / number(0xfe, 2).max(32);
        let blocks_per_table_block = blocks_per_group.checked_mul(groups_per_table_block).filter(|count| *count > 0)?;
        let table_blocks = blocks.div_ceil(blocks_per_table_block).checked_add(number(0xce, 2))?;
        table_blocks.checked_mul(blocks_per_table_block)?.checked_mul(block_size)
    };
    Some(Superblock {
        kind: Kind::Ext4,
        uuid: uuid(&ext4[0x68..0x78]),
        // A resize2fs that was cut short leaves the flag, and no count.
        errors: (number(0x194, 4) as u32).max((number(0x3a, 2) & EXT4_ERROR_FLAG != 0).into()),
        grows_in_place_to: grows_in_place_to().unwrap_or(0),
        size: blocks.saturating_mul(block_size),
        block_size,
        group_blocks: blocks_per_group,
        needs_recovery: number(0x60, 4) & EXT4_RECOVER_FLAG != 0,
    })
}

fn uuid(bytes: &[u8]) -> String {
    let hex = |part: &[u8]| part.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&bytes[range])).join("-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ext4(fields: &[(usize, &[u8])]) -> Option<Superblock> {
        let mut start = [0; START];
        for (offset, bytes) in [(0x38, &[0x53, 0xef][..])].iter().chain(fields) {
            start[EXT4_OFFSET + offset..][..bytes.len()].copy_from_slice(bytes);
        }
        parse(&start)
    }

    #[test]
    fn ext4_grows_in_place_as_far_as_its_reserved_table_blocks_reach() {
        // 32 MiB in blocks of 4 KiB. One block of the table describes 64 groups of 128 MiB.
        let fields: [(usize, &[u8]); 5] =
            [(0x18, &[2]), (0x04, &[0, 0x20]), (0x20, &[0, 0x80]), (0xfe, &[64]), (0xce, &[3])];
        assert_eq!(ext4(&fields).unwrap().grows_in_place_to, 32 << 30);
    }

    #[test]
    fn ext4_has_errors_by_its_count_or_by_its_flag() {
        let errors = |fields: &[(usize, &[u8])]| ext4(fields).unwrap().errors;
        assert_eq!([errors(&[(0x3a, &[1])]), errors(&[(0x3a, &[3])]), errors(&[(0x194, &[7])])], [0, 1, 7]);
    }

    #[test]
    fn nonsense_is_no_filesystem_or_one_that_cannot_grow() {
        assert_eq!(parse(&[0; START]), None);
        assert_eq!(ext4(&[]).unwrap().grows_in_place_to, 0);
        assert_eq!(ext4(&[(0x00, &[0xff; 0x38]), (0x150, &[0xff; 4])]).unwrap().grows_in_place_to, 0);
    }
}
