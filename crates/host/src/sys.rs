//! The system calls that rustix does not wrap. This is the program's only `unsafe` code.
//! Each function makes one request of the kernel, and leaves every decision to its caller.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io,
    ops::Range,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::CommandExt,
    },
    process::Command,
    ptr,
};

use linux_raw_sys::{
    general::mount_attr,
    ioctl::{BLKZEROOUT, EXT4_IOC_RESIZE_FS, FIFREEZE, FITHAW, FS_IOC_FIEMAP},
    loop_device as raw,
};
use rustix::{
    ioctl::opcode,
    mount::{MountAttrFlags, MountPropagationFlags},
};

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

pub(crate) fn loop_remove(control: BorrowedFd<'_>, index: u32) -> io::Result<()> {
    // SAFETY: LOOP_CTL_REMOVE takes a number.
    unsafe { ioctl(control, raw::LOOP_CTL_REMOVE, ptr::without_provenance_mut(index as usize)) }.map(drop)
}

pub(crate) fn loop_configure(
    device: BorrowedFd<'_>,
    file: BorrowedFd<'_>,
    block_size: u32,
    flags: u32,
    label: &str,
) -> io::Result<()> {
    // SAFETY: the structure holds only integers, for which zero is valid.
    let mut config: raw::loop_config = unsafe { std::mem::zeroed() };
    config.fd = file.as_raw_fd().cast_unsigned();
    config.block_size = block_size;
    config.info.lo_flags = flags;
    config.info.lo_file_name.iter_mut().zip(label.bytes()).for_each(|(slot, byte)| *slot = byte);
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

/// Adds attributes to the mount that `mount` refers to, and sets its propagation if one is given.
pub(crate) fn mount_setattr(mount: BorrowedFd<'_>, set: u32, propagation: MountPropagationFlags) -> io::Result<()> {
    // The ways of keeping access times are values of one field, which must be cleared to take another.
    let times = MountAttrFlags::MOUNT_ATTR__ATIME.bits();
    let attr_clr = if set & times == 0 { 0 } else { times.into() };
    let attr = mount_attr { attr_set: set.into(), attr_clr, propagation: propagation.bits().into(), userns_fd: 0 };
    let fd = mount.as_raw_fd();
    let size = size_of::<mount_attr>();
    // SAFETY: the call reads a C string and `size` bytes of `attr`; both outlive it.
    let result =
        unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, &raw const attr, size) };
    check(result).map(drop)
}

/// Sets the flags that can change on an attached loop device.
pub(crate) fn loop_set_flags(device: BorrowedFd<'_>, flags: u32) -> io::Result<()> {
    let mut info = raw::loop_info64 { lo_flags: flags, ..loop_status(device)? };
    // SAFETY: LOOP_SET_STATUS64 reads one loop_info64, which outlives the call.
    unsafe { ioctl(device, raw::LOOP_SET_STATUS64, (&raw mut info).cast()) }.map(drop)
}

/// Makes a loop device as large as its file is now.
pub(crate) fn loop_set_capacity(device: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: LOOP_SET_CAPACITY takes no argument.
    unsafe { ioctl(device, raw::LOOP_SET_CAPACITY, ptr::null_mut()) }.map(drop)
}

/// Detaches the device as soon as nothing holds it.
pub(crate) fn loop_clear(device: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: LOOP_CLR_FD takes no argument.
    unsafe { ioctl(device, raw::LOOP_CLR_FD, ptr::null_mut()) }.map(drop)
}

pub(crate) fn zero_out(device: BorrowedFd<'_>, range: Range<u64>) -> io::Result<()> {
    let mut start_and_length = [range.start, range.end - range.start];
    // SAFETY: BLKZEROOUT reads two 64-bit numbers, which outlive the call.
    unsafe { ioctl(device, BLKZEROOUT, (&raw mut start_and_length).cast()) }.map(drop)
}

pub(crate) fn ext4_resize(root: BorrowedFd<'_>, mut blocks: u64) -> io::Result<()> {
    // SAFETY: EXT4_IOC_RESIZE_FS reads one 64-bit number, which outlives the call.
    unsafe { ioctl(root, EXT4_IOC_RESIZE_FS, (&raw mut blocks).cast()) }.map(drop)
}

pub(crate) fn freeze(root: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: FIFREEZE reads no argument.
    unsafe { ioctl(root, FIFREEZE, ptr::null_mut()) }.map(drop)
}

pub(crate) fn thaw(root: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: FITHAW reads no argument.
    unsafe { ioctl(root, FITHAW, ptr::null_mut()) }.map(drop)
}

/// `struct fiemap_extent` in linux/fiemap.h.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    pub(crate) logical: u64,
    pub(crate) physical: u64,
    pub(crate) length: u64,
    _reserved: [u64; 2],
    pub(crate) flags: u32,
    _more_reserved: [u32; 3],
}

#[cfg(test)]
impl Extent {
    pub(crate) fn new(logical: u64, physical: u64, length: u64, flags: u32) -> Self {
        Self { logical, physical, length, flags, ..Self::default() }
    }
}

/// `struct fiemap`, with room for so many extents.
#[repr(C)]
struct ExtentRequest<const ROOM: usize> {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    reserved: u32,
    extents: [Extent; ROOM],
}

fn ask_for_extents<const ROOM: usize>(file: BorrowedFd<'_>, start: u64, flags: u32) -> io::Result<ExtentRequest<ROOM>> {
    let extents = [Extent::default(); ROOM];
    let mut request =
        ExtentRequest { start, length: u64::MAX, flags, found: 0, room: ROOM as u32, reserved: 0, extents };
    // SAFETY: FS_IOC_FIEMAP reads and writes one request, with no more extents than that says it has room for.
    unsafe { ioctl(file, FS_IOC_FIEMAP, (&raw mut request).cast()) }?;
    Ok(request)
}

pub(crate) fn count_extents(file: BorrowedFd<'_>) -> io::Result<u32> {
    Ok(ask_for_extents::<0>(file, 0, 0)?.found)
}

/// The next extents that end after `start`, once the file is flushed. There are none at its end.
pub(crate) fn list_extents(file: BorrowedFd<'_>, start: u64) -> io::Result<Vec<Extent>> {
    const FIEMAP_FLAG_SYNC: u32 = 1;
    let answer = ask_for_extents::<512>(file, start, FIEMAP_FLAG_SYNC)?;
    Ok(answer.extents.into_iter().take(answer.found as usize).collect())
}

/// From here on, only SIGKILL ends the process from outside.
pub(crate) fn ignore_termination() -> io::Result<()> {
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        // SAFETY: ignoring a signal runs no code of ours.
        if unsafe { libc::signal(signal, libc::SIG_IGN) } == libc::SIG_ERR {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// The requests and their structures are those of xfs/libxfs/xfs_fs.h, on a 64-bit machine.
pub(crate) fn xfs_grow(root: BorrowedFd<'_>, blocks: u64) -> io::Result<()> {
    /// `xfs_fsop_geom_v1`.
    #[repr(C)]
    #[derive(Default)]
    struct Geometry {
        _sizes: [u32; 7],
        inode_percent: u32,
        data_blocks: u64,
        _rest: [u64; 9],
    }
    /// `xfs_growfs_data`.
    #[repr(C)]
    struct Growth {
        blocks: u64,
        inode_percent: u32,
    }
    let mut geometry = Geometry::default();
    // SAFETY: XFS_IOC_FSGEOMETRY_V1 writes one Geometry, whose size is part of the request.
    unsafe { ioctl(root, opcode::read::<Geometry>(b'X', 100), (&raw mut geometry).cast()) }?;
    // Fewer blocks would shrink it.
    let mut growth = Growth { blocks: blocks.max(geometry.data_blocks), inode_percent: geometry.inode_percent };
    // SAFETY: XFS_IOC_FSGROWFSDATA reads one Growth, whose size is part of the request.
    unsafe { ioctl(root, opcode::write::<Growth>(b'X', 110), (&raw mut growth).cast()) }.map(drop)
}

/// Gives the calling thread a table of descriptors of its own, with only the standard three in it. The thread
/// must own no descriptor, and use none of another thread's afterwards.
pub(crate) fn leave_descriptors() -> io::Result<()> {
    // SAFETY: the table is unshared before anything is closed, so no other thread loses a descriptor.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) }).map(drop)
}

/// Gives the calling thread a root and a working directory of its own, as `setns` requires.
pub(crate) fn unshare_directories() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe, and that table stays shared.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }?)
}

/// Gives the calling thread a copy of its mount namespace.
pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: as above.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }?)
}

/// Lets the program inherit `fd`, which must stay open until the program has started.
pub(crate) fn pass_descriptor(command: &mut Command, fd: BorrowedFd<'_>) {
    let fd = fd.as_raw_fd();
    // SAFETY: between fork and exec, the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(move || check(libc::fcntl(fd, libc::F_SETFD, 0).into()).map(drop)) };
}

pub(crate) fn trim_heap() {
    // SAFETY: the call touches only memory that has been freed.
    unsafe { libc::malloc_trim(0) };
}
