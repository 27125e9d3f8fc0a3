//! The system calls that rustix does not wrap. This is the project's only `unsafe` code.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

use linux_raw_sys::{general::mount_attr, loop_device as raw};

fn check(result: i64) -> io::Result<u32> {
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// # Safety
/// `argument` must be what `request` expects: a number, or a pointer to its structure.
unsafe fn ioctl(fd: BorrowedFd<'_>, request: u32, argument: *mut c_void) -> io::Result<u32> {
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, argument) }.into())
}

/// The number of a loop device that has no file, which the kernel makes if need be.
pub(crate) fn loop_get_free(control: BorrowedFd<'_>) -> io::Result<u32> {
    // SAFETY: LOOP_CTL_GET_FREE takes no argument.
    unsafe { ioctl(control, raw::LOOP_CTL_GET_FREE, ptr::null_mut()) }
}

pub(crate) fn loop_configure(
    device: BorrowedFd<'_>,
    file: BorrowedFd<'_>,
    block_size: u32,
    flags: u32,
) -> io::Result<()> {
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut config: raw::loop_config = unsafe { std::mem::zeroed() };
    config.fd = file.as_raw_fd().cast_unsigned();
    config.block_size = block_size;
    config.info.lo_flags = flags;
    // SAFETY: LOOP_CONFIGURE reads one loop_config, which outlives the call.
    unsafe { ioctl(device, raw::LOOP_CONFIGURE, (&raw mut config).cast()) }.map(drop)
}

pub(crate) fn loop_status(device: BorrowedFd<'_>) -> io::Result<raw::loop_info64> {
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut info: raw::loop_info64 = unsafe { std::mem::zeroed() };
    // SAFETY: LOOP_GET_STATUS64 writes one loop_info64, which outlives the call.
    unsafe { ioctl(device, raw::LOOP_GET_STATUS64, (&raw mut info).cast()) }?;
    Ok(info)
}

/// Sets attributes on the mount that `mount` refers to.
pub(crate) fn mount_setattr(mount: BorrowedFd<'_>, set: u32) -> io::Result<()> {
    let attr = mount_attr { attr_set: set.into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of::<mount_attr>());
    // SAFETY: the call reads a C string and `size` bytes of `attr`; both outlive it.
    let result =
        unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, &raw const attr, size) };
    check(result).map(drop)
}
