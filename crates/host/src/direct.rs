//! Reading a volume's storage from its disk. The page cache of an image or of a block device does not follow what a
//! filesystem writes through it, and would also hide what a write has really left on the disk.

use std::{
    fs::File,
    io,
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
};

use crate::{Context, Result};

/// The largest sector of any disk.
const ALIGNMENT: usize = 4096;

pub struct Reader {
    file: File,
    buffer: Vec<u8>,
}

impl Reader {
    pub fn new(storage: &File) -> Result<Self> {
        let path = format!("/proc/self/fd/{}", storage.as_raw_fd());
        let file = match File::options().read(true).custom_flags(libc::O_DIRECT).open(path) {
            // Where a pool cannot do direct I/O, its loop devices write through this same cache.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => storage.try_clone(),
            opened => opened,
        };
        Ok(Self { file: file.context(|| "open the storage for direct reads")?, buffer: Vec::new() })
    }

    /// The range must begin at a sector's start, and lie within the storage.
    pub fn read(&mut self, range: Range<u64>) -> Result<&[u8]> {
        let length = (range.end - range.start) as usize;
        let padded = length.next_multiple_of(ALIGNMENT);
        if self.buffer.len() < padded + ALIGNMENT {
            self.buffer = vec![0; padded + ALIGNMENT];
        }
        let start = self.buffer.as_ptr().align_offset(ALIGNMENT);
        let buffer = &mut self.buffer[start..start + padded];
        let mut fill = || {
            let mut done = 0;
            while done < length {
                match self.file.read_at(&mut buffer[done..], range.start + done as u64)? {
                    0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
                    count => done += count,
                }
            }
            Ok(())
        };
        fill().context(|| format!("read the blocks at {}", range.start))?;
        Ok(&buffer[..length])
    }
}
