//! Block devices: their size, where they are mounted, zeroing them, and telling whether one is blank.
//! A device goes by its number, because a name under /dev can be stale.

use std::{
    fs::File,
    io,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
    time::Duration,
};

use crate::{
    Context, DeviceNumber, Result,
    command::{self, GIVEN_FILE},
    mountinfo::{self, Mount},
    sys,
};

/// The unit of sysfs's `size`, whatever the device's sectors.
const SECTOR: u64 = 512;
/// A probe reads a few blocks at each end.
const PROBE_DEADLINE: Duration = Duration::from_secs(60);

/// The device that the node at `path` stands for, or `None` for any other kind of file.
pub fn at(path: &Path) -> Result<Option<DeviceNumber>> {
    let metadata = std::fs::metadata(path).context(|| format!("examine {}", path.display()))?;
    Ok(metadata.file_type().is_block_device().then(|| DeviceNumber::from_raw(metadata.rdev())))
}

/// A block device that is mounted: either its filesystem, or its node.
pub struct MountedDevice {
    pub device: DeviceNumber,
    /// The mount is a bind mount of the device's node.
    pub is_raw: bool,
    pub mount: Mount,
}

impl MountedDevice {
    pub fn of(mount: Mount) -> Result<Self> {
        // A node lies on a filesystem with no device of its own. Do not touch any other filesystem: it may have failed.
        let node = if mount.device.major == 0 { at(&mount.point)? } else { None };
        Ok(Self { device: node.unwrap_or(mount.device), is_raw: node.is_some(), mount })
    }
}

/// The device behind the topmost mount at `point`.
pub fn mounted_at(point: &Path) -> Result<Option<MountedDevice>> {
    mountinfo::at(point)?.map(MountedDevice::of).transpose()
}

/// Makes the kernel's node for the device, in a container's /dev that is older than the device.
pub fn make_node(device: DeviceNumber) -> Result<()> {
    use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
    let node = device.node()?;
    if at(&node).ok().flatten() == Some(device) {
        return Ok(());
    }
    let _ = std::fs::remove_file(&node);
    mknodat(CWD, &node, FileType::BlockDevice, Mode::RUSR, makedev(device.major, device.minor))
        .context(|| format!("make {}", node.display()))
}

pub fn size(device: DeviceNumber) -> Result<u64> {
    let text = std::fs::read_to_string(format!("/sys/dev/block/{device}/size"));
    let sectors = text.and_then(|text| text.trim().parse::<u64>().map_err(io::Error::other));
    Ok(sectors.context(|| format!("measure device {device}"))? * SECTOR)
}

/// A device's counters at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activity {
    pub completed: u64,
    pub in_flight: u64,
}

/// The columns are those of the kernel's Documentation/block/stat.rst.
pub fn activity(device: DeviceNumber) -> Option<Activity> {
    let text = std::fs::read_to_string(format!("/sys/dev/block/{device}/stat")).ok()?;
    let columns: Vec<u64> = text.split_whitespace().map_while(|word| word.parse().ok()).collect();
    let completed = [0, 4, 11, 15].into_iter().filter_map(|column| columns.get(column)).sum();
    Some(Activity { completed, in_flight: *columns.get(8)? })
}

/// Whether the device is mounted, in any mount namespace, or a program such as e2fsck has it to itself.
pub fn is_claimed(device: DeviceNumber) -> Result<bool> {
    let node = device.node()?;
    match File::options().read(true).custom_flags(libc::O_EXCL).open(&node) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(true),
        opened => opened.map(|_| false).context(|| format!("open {}", node.display())),
    }
}

/// Whether the device's node is bound somewhere, for a pod to open.
pub fn is_bound(device: DeviceNumber) -> Result<bool> {
    let path_in_dev = Path::new("/").join(device.kernel_name()?);
    Ok(mountinfo::read()?.iter().any(|mount| mount.filesystem == "devtmpfs" && mount.root == path_in_dev))
}

/// Writes out what has been written to the device through its cache.
pub fn flush(device: DeviceNumber) -> Result<()> {
    open(device)?.sync_all().context(|| format!("flush device {device}"))
}

/// For reading.
pub fn open(device: DeviceNumber) -> Result<File> {
    let node = device.node()?;
    File::open(&node).context(|| format!("open {}", node.display()))
}

/// Starts writing what is dirty in the first `length` bytes, and drops from the cache what is not. Zero means all.
pub fn drop_cache(storage: &File, length: u64) -> io::Result<()> {
    Ok(rustix::fs::fadvise(storage, 0, length.try_into().ok(), rustix::fs::Advice::DontNeed)?)
}

/// The least that the device reads or writes.
pub fn sector_size(device: DeviceNumber) -> Result<u32> {
    let read = |queue: &str| std::fs::read_to_string(format!("/sys/dev/block/{device}/{queue}/logical_block_size"));
    // A partition has no queue of its own, and has its disk's sector size.
    let text = read("queue").or_else(|_| read("../queue"));
    text.and_then(|text| text.trim().parse().map_err(io::Error::other))
        .context(|| format!("find the sector size of device {device}"))
}

/// A device that is open for writing, and that nothing has mounted or can mount meanwhile.
pub struct Exclusive(File);

impl Exclusive {
    pub fn new(device: &File) -> Result<Self> {
        let path = format!("/proc/self/fd/{}", device.as_raw_fd());
        File::options()
            .write(true)
            .custom_flags(libc::O_EXCL)
            .open(path)
            .map(Self)
            .context(|| "take the device for writing")
    }

    /// Makes the range read as zeros. The disk does the work itself if it can.
    pub fn zero(&self, range: Range<u64>) -> Result<()> {
        sys::zero_out(self.0.as_fd(), range).context(|| "write zeros")
    }

    pub fn into_file(self) -> File {
        self.0
    }

    pub fn flush(&self) -> Result<()> {
        self.0.sync_all().context(|| "flush the device")
    }
}

/// The filesystems, partition tables, RAID and LVM labels that the device bears. A device that is
/// in use or cannot be read is an error, never blank.
pub fn signatures(path: &Path) -> Result<Vec<String>> {
    let step = || format!("examine {}", path.display());
    let open = File::options().read(true).custom_flags(libc::O_EXCL).open(path).context(step)?;
    std::os::unix::fs::FileExt::read_exact_at(&open, &mut [0; 4096], 0).context(step)?;
    let args = ["--no-act", "--noheadings", "--output=TYPE", GIVEN_FILE];
    let mut found: Vec<String> =
        command::run("wipefs", &args, Some(&open), PROBE_DEADLINE)?.split_whitespace().map(Into::into).collect();
    found.dedup();
    Ok(found)
}
