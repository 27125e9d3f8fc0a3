//! The sector size that a disk image's content depends on, for an image whose record names none.
//! A partition table or a filesystem that was made on one size may not work on the other.

use std::{fs::File, os::unix::fs::FileExt};

use crate::{Context, Result};

pub const SMALL: u32 = 512;
/// Also the sector size of the filesystems that we make. They mount on either size.
pub const LARGE: u32 = 4096;

/// `None` if the content does not tell.
pub fn shown_by(image: &File) -> Result<Option<u32>> {
    let mut start = [0; 2 * LARGE as usize];
    image.read_exact_at(&mut start, 0).context(|| "read the start of the image")?;
    Ok(shown_in(&start))
}

fn shown_in(start: &[u8; 2 * LARGE as usize]) -> Option<u32> {
    let has = |offset: u32, magic: &[u8]| start[offset as usize..].starts_with(magic);
    let pair = |offset: usize| [start[offset], start[offset + 1]];
    let fitting = |unit: u16| if u32::from(unit) < LARGE { SMALL } else { LARGE };

    if has(0, b"XFSB") {
        // sb_sectsize. An XFS with large sectors mounts on either size.
        let sector_size = u32::from(u16::from_be_bytes(pair(102)));
        return if sector_size < LARGE { Some(SMALL) } else { None };
    }
    // ext4's s_magic and s_log_block_size. Blocks of 1 or 2 KiB need small sectors.
    if has(1080, &[0x53, 0xef]) && start[1048] < 2 {
        return Some(SMALL);
    }
    // A GUID partition table begins in the second sector.
    if let Some(size) = [SMALL, LARGE].into_iter().find(|size| has(*size, b"EFI PART")) {
        return Some(size);
    }
    // The boot sectors of NTFS and FAT name their sector size.
    let is_boot_sector = has(3, b"NTFS    ") || has(54, b"FAT1") || has(82, b"FAT32");
    is_boot_sector.then(|| fitting(u16::from_le_bytes(pair(11))))
}
