//! What this kernel can do. Each feature is tried out and never judged by the kernel's version,
//! because distributions backport features.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use rustix::{
    fs::{CWD, OFlags},
    io::Errno,
    mount::{FsOpenFlags, MoveMountFlags, fsconfig_create, fsconfig_set_string, fsopen, move_mount},
};

// From linux/fuse.h: where `flags2` lies in an INIT request, and FUSE_HAS_RESEND in it.
const INIT_FLAGS2_OFFSET: usize = 56;
const HAS_RESEND: u32 = 1 << (39 - 32);
/// Twice FUSE_MIN_READ_BUFFER.
const INIT_BYTES: usize = 16 << 10;

pub fn kernel_release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().into()
}

/// The kernel refuses a flag that it does not know before it looks for the path, which is empty.
pub fn can_mount_beneath() -> bool {
    move_mount(CWD, "", CWD, "", MoveMountFlags::MOVE_MOUNT_BENEATH) == Err(Errno::NOENT)
}

/// Whether FUSE can hand a dead daemon's requests back. It fails if there is no FUSE. The kernel says
/// so in the first request of a filesystem, which is never mounted.
pub fn fuse_can_resend() -> io::Result<bool> {
    let mut device =
        File::options().read(true).write(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open("/dev/fuse")?;
    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let descriptor = device.as_raw_fd().to_string();
    for (key, value) in [("fd", descriptor.as_str()), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")] {
        fsconfig_set_string(&context, key, value)?;
    }
    fsconfig_create(&context)?;
    let mut request = vec![0; INIT_BYTES];
    let length = device.read(&mut request)?;
    let flags = request[..length].get(INIT_FLAGS2_OFFSET..).and_then(|rest| rest.first_chunk());
    Ok(flags.is_some_and(|flags| u32::from_ne_bytes(*flags) & HAS_RESEND != 0))
}

/// Whether we have CAP_SYS_RESOURCE, which a node that is itself a container may lack.
pub fn may_exceed_limits() -> bool {
    use rustix::thread::{CapabilitySet, capabilities};
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
}

pub fn has_loop_devices() -> bool {
    File::open("/dev/loop-control").is_ok()
}

/// Whether the kernel has an NFSv4 client, or can load one from the node. This loads nothing.
pub fn has_nfs_client(host_root: &Path) -> bool {
    let mentions = |file: &Path, word: &str| fs::read_to_string(file).is_ok_and(|text| text.contains(word));
    let modules = host_root.join("lib/modules").join(kernel_release()).join("modules.dep");
    mentions(Path::new("/proc/filesystems"), "\tnfs4\n") || mentions(&modules, "/nfsv4.ko")
}

pub fn has_program(name: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|directory| directory.join(name).is_file())
}
