//! Making and growing ext4 and XFS, and telling how full and how sound a mounted filesystem is.
//! Only formatting runs a program. Growing is a request to the kernel, on a mounted filesystem.

use std::{fmt, fs::File, os::fd::AsFd, path::Path, time::Duration};

use rustix::{
    fs::{self, AtFlags, FallocateFlags, Gid, IFlags, Mode, OFlags, StatVfs, Uid},
    io::Errno,
};

use crate::{
    Context, DeviceNumber, Result,
    command::{self, GIVEN_FILE},
    error::if_present,
    mount::Detached,
    mountinfo::Mount,
    sectors, sys,
};

/// mkfs writes a few megabytes; only a dying disk takes this long.
const MKFS_DEADLINE: Duration = Duration::from_secs(300);

/// Linux 5.12 must mount what we make, and a node's older tools must check it. So every feature is named, and
/// none is left to mkfs's defaults. `none` clears those, such as orphan_file (Linux 5.15, e2fsprogs 1.47).
const EXT4_FEATURES: &str = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,\
    sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";
/// The same for XFS, each with the first xfsprogs that knows it: an older mkfs.xfs refuses the word. The newest
/// that are on, bigtime and inobtcount, came with Linux 5.10.
const XFS_FEATURES: [((u32, u32), [&str; 2]); 7] = [
    ((4, 9), ["-m", "crc=1,finobt=1,reflink=1,rmapbt=0"]),
    ((4, 9), ["-i", "sparse=1"]),
    ((5, 10), ["-m", "bigtime=1,inobtcount=1"]),
    ((5, 19), ["-i", "nrext64=0"]),
    ((6, 10), ["-i", "exchange=0"]),
    ((6, 10), ["-n", "parent=0"]),
    ((6, 13), ["-m", "metadir=0"]),
];

const LOST_AND_FOUND: &str = "lost+found";

// Values of statfs's `f_type`.
const BTRFS: u32 = 0x9123_683e;
const ZFS: u32 = 0x2fc1_2fc1;
const BCACHEFS: u32 = 0xca45_1a4e;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Ext4,
    Xfs,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }

    pub(crate) fn mount_flags(self) -> &'static [&'static str] {
        match self {
            Self::Ext4 => &[],
            // Without it, a copy of a volume does not mount beside its original.
            Self::Xfs => &["nouuid"],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Reserves the first `length` bytes of `file` on its disk. Data stays; holes go on reading as zeros.
pub fn allocate(file: &File, length: u64) -> Result<()> {
    loop {
        match fs::fallocate(file, FallocateFlags::empty(), 0, length) {
            Err(Errno::INTR) => {}
            result => return result.context(|| format!("reserve {length} bytes")),
        }
    }
}

/// Switches off copy-on-write for an empty file. Btrfs would otherwise take new space for each write after a block's
/// first, and so fail it on a full disk.
pub fn overwrite_in_place(file: &File) -> Result<()> {
    let set = || {
        if fs::fstatfs(file)?.f_type as u32 != BTRFS {
            return Ok(());
        }
        let flags = fs::ioctl_getflags(file)?.difference(IFlags::COMPRESSED);
        // Btrfs refuses NOCOW while the file is marked for compression.
        fs::ioctl_setflags(file, flags)?;
        fs::ioctl_setflags(file, flags | IFlags::NOCOW)
    };
    set().context(|| "switch off copy-on-write for the image")
}

pub(crate) fn is_overwritten_in_place(file: &File) -> bool {
    fs::ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::NOCOW))
}

/// Whether every `stat` of this open file must have succeeded so far. A filesystem on a local disk fails for good,
/// if at all. Nothing can be said of one on the network, which may have failed a moment ago and work now.
pub(crate) fn has_never_failed(file: &File) -> bool {
    let (Ok(stat), Ok(filesystem)) = (fs::fstat(file), fs::fstatfs(file)) else { return false };
    // These three are local, although they show no disk's device number.
    DeviceNumber::from_raw(stat.st_dev).major != 0 || matches!(filesystem.f_type as u32, BTRFS | ZFS | BCACHEFS)
}

/// Opens the root directory of a mount, which must be of the filesystem on `device`.
pub fn open_root(mount: impl AsFd, device: DeviceNumber) -> Result<File> {
    let open = || {
        let root = fs::openat(mount, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        if DeviceNumber::from_raw(fs::fstat(&root)?.st_dev) != device {
            return Err(std::io::Error::other("it has just been unmounted"));
        }
        Ok(root.into())
    };
    open().context(|| "open the filesystem's root")
}

/// Writes out what the filesystem has in memory, and returns how full it is.
pub fn flush(root: &File) -> Result<Usage> {
    fs::syncfs(root).and_then(|()| fs::fstatvfs(root)).map(Usage::from).context(|| "flush the filesystem")
}

/// The name of a filesystem that accepts `fallocate`, and still takes new space when a file is overwritten.
pub(crate) fn cannot_reserve(filesystem_type: u32) -> Option<&'static str> {
    match filesystem_type {
        ZFS => Some("ZFS"),
        BCACHEFS => Some("bcachefs"),
        _ => None,
    }
}

/// Makes a filesystem on `target`, over whatever is there. `zeroed` says that it reads as zeros
/// throughout. Nothing is discarded, because that would punch holes in an image. It gets at least `inodes` inodes.
pub fn format(target: &File, kind: Kind, zeroed: bool, inodes: Option<u64>) -> Result<()> {
    let ratio = match inodes {
        // XFS makes inodes as it needs them.
        Some(inodes) if kind == Kind::Ext4 => {
            let size = fs::seek(target, fs::SeekFrom::End(0)).context(|| "measure the volume")?;
            ext4_inode_ratio(size, inodes).map(|ratio| format!("-i{ratio}"))
        }
        _ => None,
    };
    let block = sectors::LARGE.to_string();
    let sector = format!("size={}", sectors::LARGE);
    // Unless told of the zeros, the kernel writes them after the first mount, and a loop device does
    // that by punching holes too.
    let extended = format!("nodiscard,assume_storage_prezeroed={}", u8::from(zeroed));
    let mut args = match kind {
        // No blocks are kept for root.
        Kind::Ext4 => vec!["-qF", "-b", &block, "-m0", "-e", "remount-ro", "-E", &extended, "-O", EXT4_FEATURES],
        Kind::Xfs => {
            let version = command::run("mkfs.xfs", &["-V"], None, MKFS_DEADLINE)?;
            [vec!["-qfK", "-s", &sector], xfs_features(&version)].concat()
        }
    };
    args.extend(ratio.as_deref());
    args.push(GIVEN_FILE);
    command::run(&format!("mkfs.{kind}"), &args, Some(target), MKFS_DEADLINE).map(drop)
}

/// The bytes for each inode, if mkfs.ext4 would otherwise make too few. It gives a small filesystem more of them, and
/// growth keeps them as dense. Halving leaves the files some spare, and takes little room from a volume that was full.
fn ext4_inode_ratio(size: u64, inodes: u64) -> Option<u64> {
    // By the size in MiB, as in e2fsprogs' mke2fs.conf.
    let usual = match size >> 20 {
        ..3 => 8192,
        3..512 => 4096,
        512..4_194_304 => 16384,
        4_194_304..16_777_216 => 32768,
        _ => 65536,
    };
    let mut ratio = usual;
    // mkfs.ext4 takes no less than 1024.
    while size / ratio < inodes && ratio > 1024 {
        ratio /= 2;
    }
    (ratio != usual).then_some(ratio)
}

/// `version` is like "mkfs.xfs version 6.13.0". One that cannot be read counts as the newest.
fn xfs_features(version: &str) -> Vec<&'static str> {
    let mut numbers = version.split([' ', '.']).filter_map(|word| word.parse::<u32>().ok());
    let version = numbers.next().zip(numbers.next());
    let known = XFS_FEATURES.into_iter().filter(|(since, _)| version.is_none_or(|version| version >= *since));
    known.flat_map(|(_, words)| words).collect()
}

/// Grows a mounted filesystem to `size` bytes. The kernel journals this, so a crash does no harm.
pub fn grow(mount: &Detached, device: DeviceNumber, kind: Kind, size: u64) -> Result<()> {
    let root = open_root(mount, device)?;
    let grow = || {
        let blocks = size / fs::fstatvfs(&root)?.f_frsize;
        match kind {
            Kind::Ext4 => sys::ext4_resize(root.as_fd(), blocks)?,
            Kind::Xfs => sys::xfs_grow(root.as_fd(), blocks)?,
        }
        std::io::Result::Ok(fs::syncfs(&root)?)
    };
    grow().context(|| format!("grow {kind}"))
}

/// Leaves the root of a new filesystem empty, with this owner and mode, and flushes it.
pub fn prepare_root(mount: &Detached, uid: u32, gid: u32, mode: u32) -> Result<()> {
    let prepare = || {
        let root = fs::openat(mount.as_fd(), ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        // Databases refuse a directory that is not empty. e2fsck makes lost+found again when it needs one.
        if_present(fs::unlinkat(&root, LOST_AND_FOUND, AtFlags::REMOVEDIR))?;
        fs::fchown(&root, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
        fs::fchmod(&root, Mode::from_raw_mode(mode))?;
        std::io::Result::Ok(fs::syncfs(&root)?)
    };
    prepare().context(|| "prepare the new filesystem's root")
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub bytes: Amounts,
    pub inodes: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Amounts {
    pub total: u64,
    pub used: u64,
    /// To a user other than root. This is what kubelet's eviction looks at.
    pub available: u64,
}

impl From<StatVfs> for Usage {
    fn from(stat: StatVfs) -> Self {
        let amounts = |total: u64, free: u64, available: u64, unit: u64| Amounts {
            total: total.saturating_mul(unit),
            used: total.saturating_sub(free).saturating_mul(unit),
            available: available.saturating_mul(unit),
        };
        Self {
            bytes: amounts(stat.f_blocks, stat.f_bfree, stat.f_bavail, stat.f_frsize),
            inodes: amounts(stat.f_files, stat.f_ffree, stat.f_favail, 1),
        }
    }
}

pub fn usage(path: &Path) -> Result<Usage> {
    fs::statvfs(path).map(Usage::from).context(|| format!("measure {}", path.display()))
}

/// `None` if the filesystem does not answer, or has been unmounted since the table was read.
pub fn usage_of(mount: &Mount) -> Option<Usage> {
    let root = fs::open(&mount.point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    if DeviceNumber::from_raw(fs::fstat(&root).ok()?.st_dev) != mount.device {
        return None;
    }
    fs::fstatvfs(&root).ok().map(Usage::from)
}

/// What is wrong with a mounted filesystem. Its `Display` follows the words "the filesystem".
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("does not answer: {0}")]
    NoAnswer(Errno),
    #[error("has shut down")]
    ShutDown,
    #[error("has become read-only")]
    BecameReadOnly,
    #[error("has recorded {0} errors")]
    RecordedErrors(u32),
}

pub fn fault(mount: &Mount) -> Option<Fault> {
    let has = |option: &str| mount.filesystem_options.iter().any(|found| found == option);
    match fs::stat(&mount.point) {
        Ok(_) => {}
        // It has been unmounted since the table was read.
        Err(Errno::NOENT) => return None,
        Err(errno) => return Some(Fault::NoAnswer(errno)),
    }
    if has("shutdown") {
        return Some(Fault::ShutDown);
    }
    // Linux 6.15 began to show ext4's reaction to an error as emergency_ro.
    if has("emergency_ro") || (mount.is_filesystem_read_only() && !mount.read_only) {
        return Some(Fault::BecameReadOnly);
    }
    let recorded_errors = || {
        let counter = format!("/sys/fs/ext4/{}/errors_count", mount.device.kernel_name().ok()?);
        std::fs::read_to_string(counter).ok()?.trim().parse().ok().filter(|errors| *errors > 0)
    };
    // Before Linux 6.15, this is the one sign that ext4 has shut down.
    let has_shut_down = || fs::getxattr(&mount.point, "user.mountwright", &mut [0; 0]) == Err(Errno::IO);
    recorded_errors().map(Fault::RecordedErrors).or_else(|| has_shut_down().then_some(Fault::ShutDown))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ext4_gets_more_inodes_than_usual_only_if_it_needs_them() {
        for (mib, inodes, ratio) in [
            (256, 65_536, None),
            (256, 65_537, Some(2048)),
            (1024, 65_536, None),
            (1024, 100_000, Some(8192)),
            (1024, 262_144, Some(4096)),
            (1024, u64::MAX, Some(1024)),
            (4 << 20, 1 << 28, Some(16384)),
        ] {
            assert_eq!(ext4_inode_ratio(mib << 20, inodes), ratio, "{mib} {inodes}");
        }
    }

    #[test]
    fn mkfs_xfs_is_told_of_exactly_the_features_that_it_knows() {
        for (version, last) in
            [("6.1.0", "nrext64=0"), ("6.12.0", "parent=0"), ("6.13.0", "metadir=0"), ("7.0.1", "metadir=0")]
        {
            assert_eq!(xfs_features(&format!("mkfs.xfs version {version}\n")).last(), Some(&last));
        }
    }
}
