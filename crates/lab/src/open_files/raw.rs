//! The two calls that the standard library lacks: a `close` that reports its error, and `mmap`.
#![allow(unsafe_code, reason = "neither call has a safe form")]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};

mod c {
    use super::{c_int, c_void};

    /// From mman.h. They are the same on amd64 and arm64.
    pub const READ_AND_WRITE: c_int = 3;
    pub const MAP_SHARED: c_int = 1;

    unsafe extern "C" {
        pub fn close(fd: c_int) -> c_int;
        pub fn mmap(at: *mut c_void, length: usize, access: c_int, flags: c_int, fd: c_int, from: i64) -> *mut c_void;
    }
}

pub(super) fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor was the file's own, and nothing uses it afterwards.
    let status = unsafe { c::close(file.into_raw_fd()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A shared mapping of a whole file. It lasts as long as the process.
pub(super) struct Mapping {
    start: *mut u8,
    length: usize,
}

impl Mapping {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let length = file.metadata()?.len() as usize;
        // SAFETY: the kernel chooses the address, so no memory that is in use changes.
        let start =
            unsafe { c::mmap(std::ptr::null_mut(), length, c::READ_AND_WRITE, c::MAP_SHARED, file.as_raw_fd(), 0) };
        if start as isize == -1 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), length })
    }

    pub(super) fn read(&self, offset: usize) -> u8 {
        assert!(offset < self.length);
        // SAFETY: the byte is within the mapping, which is never removed.
        unsafe { self.start.add(offset).read_volatile() }
    }

    pub(super) fn write(&self, offset: usize, byte: u8) {
        assert!(offset < self.length);
        // SAFETY: the byte is within the mapping, which is never removed, and no reference points into it.
        unsafe { self.start.add(offset).write_volatile(byte) }
    }
}
