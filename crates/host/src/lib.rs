//! Linux, as Mountwright needs it: commands, directories, loop devices, LVM, filesystems, mounts.
//! Every function here may block. Nothing here calls the Kubernetes API.

pub mod bare;
pub mod beneath;
pub mod block;
pub mod block_map;
mod cgroup;
pub mod changes;
pub mod command;
pub mod device_mapper;
pub mod dir;
pub mod direct;
mod error;
pub mod extents;
pub mod features;
pub mod filesystem;
pub mod followed;
pub mod freeze;
pub mod fsck;
pub mod fstab;
pub mod fuse;
pub mod hard_links;
pub mod loop_device;
pub mod lvm;
pub mod memory;
pub mod mount;
pub mod mount_options;
pub mod mountinfo;
pub mod namespace;
pub mod open_files;
pub mod probe;
pub mod processes;
pub mod rsync;
pub mod sectors;
pub mod socket;
pub mod steps;
pub mod superblock;
pub mod swap;
mod sys;

use std::{fmt, path::PathBuf};

pub use error::{Context, Error, Result};

/// The number of a block device, or of the filesystem on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    pub fn from_raw(device: u64) -> Self {
        Self { major: rustix::fs::major(device), minor: rustix::fs::minor(device) }
    }

    /// Reads `major:minor`.
    pub fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once(':')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }

    /// The node that the kernel itself makes for the block device.
    pub fn node(self) -> Result<PathBuf> {
        Ok(PathBuf::from("/dev").join(self.kernel_name()?))
    }

    /// The kernel's name for the block device, such as `loop3`.
    pub fn kernel_name(self) -> Result<String> {
        let link = std::fs::read_link(format!("/sys/dev/block/{self}")).context(|| format!("find device {self}"))?;
        Ok(link.file_name().unwrap_or_default().to_string_lossy().into_owned())
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}
