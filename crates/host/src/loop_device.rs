//! Loop devices with direct I/O. A device detaches itself when its last mount and its last
//! descriptor are gone, so no crash can leak one.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use linux_raw_sys::loop_device::{LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO};
use rustix::{
    fs::{AtFlags, StatxFlags, statx},
    io::Errno,
};

use crate::{Context, DeviceNumber, Result, error::if_present, sys};

/// `LOOP_MAJOR` in linux/major.h.
const LOOP_MAJOR: u32 = 7;
/// Another process can take a free device between the kernel's naming it and our using it.
const ATTEMPTS: usize = 64;
const SMALL_BLOCK: u32 = 512;
/// The sector size of the filesystems that we make. They mount on either size of block.
pub(crate) const LARGE_BLOCK: u32 = 4096;

/// An attached loop device. It stays attached at least as long as this value lives.
#[derive(Debug)]
pub struct LoopDevice {
    name: String,
    /// Read-only: a kernel may refuse to mount a device that is open for writing.
    fd: File,
}

impl LoopDevice {
    /// Attaches `image` to a free device. Two devices on one image corrupt it: ask
    /// [`LoopDevice::find`] first.
    pub fn attach(image: &File) -> Result<Self> {
        let control =
            File::open("/dev/loop-control").context(|| "open /dev/loop-control (is the kernel module loop loaded?)")?;
        let flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
        let block_size = block_size_for(image);
        let attempt = || {
            let name = format!("loop{}", sys::loop_get_free(control.as_fd())?);
            let path = Path::new("/dev").join(&name);
            let writable = File::options().read(true).write(true).open(&path)?;
            sys::loop_configure(writable.as_fd(), image.as_fd(), block_size, flags)?;
            Ok(Self { name, fd: File::open(&path)? })
        };
        let lost_race = |error: &io::Error| matches!(Errno::from_io_error(error), Some(Errno::BUSY | Errno::NXIO));
        let mut outcome = attempt();
        for _ in 1..ATTEMPTS {
            if outcome.as_ref().is_err_and(lost_race) {
                outcome = attempt();
            }
        }
        outcome.context(|| "attach a loop device")
    }

    /// The device that `image` is attached to. Only devices whose file has the name `file_name`
    /// are opened, so those of other programs are left alone.
    pub fn find(image: &File, file_name: &str) -> Result<Option<Self>> {
        let search = || {
            let image = image.metadata()?;
            for entry in fs::read_dir("/sys/block")? {
                let name = entry?.file_name().to_string_lossy().into_owned();
                if !name.starts_with("loop") || backing_file(&name)?.is_none_or(|path| !path.ends_with(file_name)) {
                    continue;
                }
                let opened = File::open(Path::new("/dev").join(&name));
                match opened.and_then(|fd| Ok((sys::loop_status(fd.as_fd())?, fd))) {
                    Ok((status, fd)) if (status.lo_device, status.lo_inode) == (image.dev(), image.ino()) => {
                        return Ok(Some(Self { name, fd }));
                    }
                    Err(error) if Errno::from_io_error(&error) != Some(Errno::NXIO) => {
                        return Err(error);
                    }
                    // Another file of that name, or a device that detached just now.
                    _ => {}
                }
            }
            Ok(None)
        };
        search().context(|| format!("look for the loop device of {file_name}"))
    }

    /// The loop device with this number, or `None` if it is another kind of device.
    pub fn open(number: DeviceNumber) -> Result<Option<Self>> {
        if number.major != LOOP_MAJOR {
            return Ok(None);
        }
        let name = number.kernel_name()?;
        let fd = File::open(Path::new("/dev").join(&name)).context(|| format!("open /dev/{name}"))?;
        Ok(Some(Self { name, fd }))
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(&self.name)
    }

    pub fn number(&self) -> Result<DeviceNumber> {
        let metadata = self.fd.metadata().context(|| format!("examine /dev/{}", self.name))?;
        Ok(DeviceNumber::from_raw(metadata.rdev()))
    }

    /// False where the image's filesystem cannot do direct I/O, so that data is cached twice.
    pub fn uses_direct_io(&self) -> Result<bool> {
        let status = sys::loop_status(self.fd.as_fd()).context(|| format!("examine /dev/{}", self.name))?;
        Ok(status.lo_flags & LO_FLAGS_DIRECT_IO as u32 != 0)
    }

    /// Whether the image has been deleted from under the device.
    pub fn lost_its_file(&self) -> Result<bool> {
        let path = backing_file(&self.name).context(|| format!("examine /dev/{}", self.name))?;
        Ok(path.is_some_and(|path| path.to_string_lossy().ends_with(" (deleted)")))
    }

    /// A discard punches a hole in the image, which gives its reserved space away. The setting
    /// outlives the attachment, so switch it on again for the device's next user.
    pub fn allow_discards(&self, allow: bool) -> Result<()> {
        let queue = Path::new("/sys/block").join(&self.name).join("queue");
        let number = |name| fs::read_to_string(queue.join(name))?.trim().parse::<u64>().map_err(io::Error::other);
        // The kernel takes only whole units, although its own maximum is not one.
        let most = || {
            let (most, unit) = (number("discard_max_hw_bytes")?, number("discard_granularity")?.max(1));
            io::Result::Ok(most / unit * unit)
        };
        let limit = if allow { most() } else { Ok(0) };
        let written = limit.and_then(|limit| fs::write(queue.join("discard_max_bytes"), limit.to_string()));
        written.context(|| format!("set the discard limit of /dev/{}", self.name))
    }
}

fn backing_file(device: &str) -> io::Result<Option<PathBuf>> {
    match if_present(fs::read_to_string(format!("/sys/block/{device}/loop/backing_file"))) {
        // The device detached between our opening the attribute and reading it.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NODEV) => Ok(None),
        // Not UTF-8, so not a path of ours.
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(None),
        result => Ok(result?.map(|text| text.trim_end_matches('\n').into())),
    }
}

/// The kernel silently drops direct I/O when a device's blocks are smaller than those of the disk
/// below. Small blocks suit more applications, so take them wherever they work.
fn block_size_for(image: &File) -> u32 {
    let Ok(stat) = statx(image, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) else {
        return LARGE_BLOCK;
    };
    // Zero means unknown: kernels before 6.1 do not tell.
    if (1..=SMALL_BLOCK).contains(&stat.stx_dio_offset_align) { SMALL_BLOCK } else { LARGE_BLOCK }
}
