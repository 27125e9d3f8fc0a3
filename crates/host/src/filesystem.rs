//! Making filesystems, and telling how full and how sound a mounted one is.

use std::{fmt, fs::File, os::fd::AsFd, path::Path, time::Duration};

use rustix::{
    fs::{self, AtFlags, FallocateFlags, Gid, Mode, OFlags, StatVfs, Uid},
    io::Errno,
};

use crate::{
    Context, DeviceNumber, Result,
    command::{self, GIVEN_FILE},
    error::if_present,
    loop_device::LARGE_BLOCK,
    mount::Detached,
    mountinfo::Mount,
    sys,
};

/// mkfs writes a few megabytes; only a dying disk takes this long.
const MKFS_DEADLINE: Duration = Duration::from_secs(300);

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

/// Makes a filesystem on `target`, over whatever is there. `zeroed` says that it reads as zeros
/// throughout. Nothing is discarded, because that would punch holes in an image.
pub fn format(target: &File, kind: Kind, zeroed: bool) -> Result<()> {
    let (block, sector) = (LARGE_BLOCK.to_string(), format!("size={LARGE_BLOCK}"));
    // Unless told of the zeros, the kernel writes them after the first mount, and a loop device does
    // that by punching holes too.
    let extended = format!("nodiscard,assume_storage_prezeroed={}", u8::from(zeroed));
    let args: &[&str] = match kind {
        // No blocks are kept for root.
        Kind::Ext4 => &["-qF", "-b", &block, "-m0", "-e", "remount-ro", "-E", &extended, GIVEN_FILE],
        Kind::Xfs => &["-qfK", "-s", &sector, GIVEN_FILE],
    };
    command::run(&format!("mkfs.{kind}"), args, Some(target), MKFS_DEADLINE).map(drop)
}

/// Grows a mounted filesystem to `size` bytes. The kernel journals this, so a crash does no harm.
pub fn grow(mount: &Detached, device: DeviceNumber, kind: Kind, size: u64) -> Result<()> {
    let grow = || {
        let root = fs::openat(mount.as_fd(), ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        if DeviceNumber::from_raw(fs::fstat(&root)?.st_dev) != device {
            return Err(std::io::Error::other("it has just been unmounted"));
        }
        let blocks = size / fs::fstatvfs(&root)?.f_frsize;
        match kind {
            Kind::Ext4 => sys::ext4_resize(root.as_fd(), blocks)?,
            Kind::Xfs => sys::xfs_grow(root.as_fd(), blocks)?,
        }
        std::io::Result::Ok(fs::syncfs(&root)?)
    };
    let needs =
        if kind == Kind::Ext4 { " (which takes CAP_SYS_RESOURCE, and a filesystem without errors)" } else { "" };
    grow().context(|| format!("grow {kind}{needs}"))
}

/// Leaves the root of a new filesystem empty, with this owner and mode, and flushes it.
pub fn prepare_root(mount: &Detached, uid: u32, gid: u32, mode: u32) -> Result<()> {
    let prepare = || {
        let root = fs::openat(mount.as_fd(), ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        // Databases refuse a directory that is not empty. e2fsck makes it again when it needs it.
        if_present(fs::unlinkat(&root, "lost+found", AtFlags::REMOVEDIR))?;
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

/// What is wrong with a mounted filesystem, in words that follow "the filesystem".
pub fn fault(mount: &Mount) -> Option<String> {
    let has = |option: &str| mount.filesystem_options.iter().any(|found| found == option);
    if let Err(error) = std::fs::metadata(&mount.point) {
        return Some(format!("does not answer: {error}"));
    }
    if has("shutdown") {
        return Some("has shut down".into());
    }
    // Linux 6.15 began to show ext4's reaction to an error as emergency_ro.
    if has("emergency_ro") || (has("ro") && !mount.read_only) {
        return Some("has become read-only".into());
    }
    let counter = format!("/sys/fs/ext4/{}/errors_count", mount.device.kernel_name().ok()?);
    let errors: u32 = std::fs::read_to_string(counter).ok()?.trim().parse().ok()?;
    (errors > 0).then(|| format!("has recorded {errors} errors"))
}
