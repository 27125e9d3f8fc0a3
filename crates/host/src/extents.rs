//! The extents of an image file: reserving some, giving some back, and sharing all with a second file.

use std::{fs::File, io, ops::Range, os::fd::AsFd};

use rustix::{
    fs::{FallocateFlags, fallocate, ioctl_ficlone},
    io::{Errno, retry_on_intr},
};

use crate::{Context, Result, block_map::BlockMap, filesystem, sys};

/// Gives an empty file this length, and reserves only what the map has.
pub fn reserve(file: &File, length: u64, map: &BlockMap) -> Result<()> {
    let reserve = || {
        file.set_len(length)?;
        for range in map.ranges() {
            retry_on_intr(|| fallocate(file, FallocateFlags::empty(), range.start, range.end - range.start))?;
        }
        io::Result::Ok(())
    };
    reserve().context(|| format!("reserve {} bytes", map.bytes()))
}

/// The range reads as zeros afterwards.
pub fn release(file: &File, range: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(retry_on_intr(|| fallocate(file, flags, range.start, range.end - range.start))?)
}

pub fn count(file: &File) -> Result<u32> {
    sys::count_extents(file.as_fd()).context(|| "examine the image's extents")
}

/// Whether the filesystem of this empty file has reflinks. It checks that before it sees that there is nothing to do.
pub fn can_share(empty: &File) -> Result<bool> {
    match ioctl_ficlone(empty, empty) {
        Err(Errno::OPNOTSUPP | Errno::NOTTY | Errno::INVAL | Errno::XDEV) => Ok(false),
        outcome => outcome.map(|()| true).context(|| "look for reflinks"),
    }
}

/// Whether a reflink of the image would share its reserved extents too, as on Btrfs.
pub fn shares_unwritten(image: &File) -> bool {
    filesystem::is_overwritten_in_place(image)
}

/// Makes an empty file a reflink of `image`. Writes to the image wait meanwhile, so it shows one instant.
pub fn share(image: &File, empty: &File) -> Result<()> {
    // Btrfs shares extents only between files that agree on copy-on-write.
    if filesystem::is_overwritten_in_place(image) {
        filesystem::overwrite_in_place(empty)?;
    }
    ioctl_ficlone(empty, image).context(|| "make a reflink of the image")
}
