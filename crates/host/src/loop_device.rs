//! Loop devices with direct I/O. Unless it is told to persist, a device detaches itself when its last mount and its last
//! descriptor are gone, so no crash can leak one. That takes `LOOP_CONFIGURE`, which attaches the file and sets
//! the flags in one step. The crate loopdev attaches first, with `LOOP_SET_FD`, so we make the ioctls ourselves.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use linux_raw_sys::loop_device::{LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LO_FLAGS_READ_ONLY, loop_info64};
use rustix::{
    fs::{AtFlags, StatxFlags, statx},
    io::Errno,
};

use crate::{Context, DeviceNumber, Result, block, error::if_present, filesystem, sectors, sys};

const CONTROL: &str = "/dev/loop-control";
/// `LOOP_MAJOR` in linux/major.h.
const LOOP_MAJOR: u32 = 7;
/// Another process can take or remove a free device between the kernel's naming it and our using it.
const ATTEMPTS: usize = 64;

/// An attached loop device. It stays attached at least as long as this value lives.
#[derive(Debug)]
pub struct LoopDevice {
    name: String,
    /// Read-only: a kernel may refuse to mount a device that is open for writing.
    fd: File,
}

/// A read-only loop device on top of a volume's device.
pub struct ReadOnlyLoop {
    pub device: LoopDevice,
    pub origin: DeviceNumber,
    pub label: String,
}

impl LoopDevice {
    /// Attaches `image` to a free device. Two devices on one image corrupt it: ask
    /// [`LoopDevice::find`] first.
    pub fn attach(image: &File, sector_size: u32) -> Result<Self> {
        Self::configure(image, sector_size, 0, "")
    }

    /// Attaches a device that shows `origin` and refuses every write. `label` has at most 63 bytes.
    pub fn attach_read_only(origin: DeviceNumber, label: &str) -> Result<Self> {
        Self::configure(&block::open(origin)?, block::sector_size(origin)?, LO_FLAGS_READ_ONLY as u32, label)
    }

    /// The same for a view, which may be a file.
    pub fn attach_view(view: &File, sector_size: u32) -> Result<Self> {
        Self::configure(view, sector_size, LO_FLAGS_READ_ONLY as u32, "")
    }

    /// Every one on the machine.
    pub fn read_only_loops() -> Result<Vec<ReadOnlyLoop>> {
        let search = || {
            let mut found = Vec::new();
            for (name, _) in attached()?.into_iter().filter(|(_, file)| is_volume_node(file)) {
                let Some((device, status)) = Self::open_attached(name)? else { continue };
                if status.lo_flags & LO_FLAGS_READ_ONLY as u32 != 0 {
                    let label = status.lo_file_name.split(|byte| *byte == 0).next().unwrap_or_default();
                    let label = String::from_utf8_lossy(label).into_owned();
                    found.push(ReadOnlyLoop { device, origin: DeviceNumber::from_raw(status.lo_rdevice), label });
                }
            }
            io::Result::Ok(found)
        };
        search().context(|| "look for read-only loop devices")
    }

    /// `None` if the device has detached just now.
    fn open_attached(name: String) -> io::Result<Option<(Self, loop_info64)>> {
        let opened = File::open(Path::new("/dev").join(&name));
        match opened.and_then(|fd| Ok((sys::loop_status(fd.as_fd())?, fd))) {
            Ok((status, fd)) => Ok(Some((Self { name, fd }, status))),
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NXIO | Errno::NOENT)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn configure(image: &File, sector_size: u32, flags: u32, label: &str) -> Result<Self> {
        let control = File::open(CONTROL).context(|| "open /dev/loop-control (is the kernel module loop loaded?)")?;
        let flags = flags | LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
        let attempt = || {
            let name = format!("loop{}", sys::loop_get_free(control.as_fd())?);
            let path = Path::new("/dev").join(&name);
            let writable = File::options().read(true).write(true).open(&path)?;
            sys::loop_configure(writable.as_fd(), image.as_fd(), sector_size, flags, label)?;
            Ok(Self { name, fd: File::open(&path)? })
        };
        let lost_race =
            |error: &io::Error| matches!(Errno::from_io_error(error), Some(Errno::BUSY | Errno::NXIO | Errno::NOENT));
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
            let wanted = image.metadata()?;
            for (name, _) in attached()?.into_iter().filter(|(_, file)| file.ends_with(file_name)) {
                match Self::open_attached(name) {
                    Ok(Some((device, status)))
                        if (status.lo_device, status.lo_inode) == (wanted.dev(), wanted.ino()) =>
                    {
                        return Ok(Some(device));
                    }
                    Ok(_) => {}
                    // Reading the status examines the device's file. So this one serves a namesake on a failed disk.
                    Err(error)
                        if Errno::from_io_error(&error) == Some(Errno::IO) && filesystem::has_never_failed(image) => {}
                    Err(error) => return Err(error),
                }
            }
            io::Result::Ok(None)
        };
        search().context(|| format!("look for the loop device of {file_name}"))
    }

    /// The loop device with this number, or `None` if it is another kind of device.
    pub fn open(number: DeviceNumber) -> Result<Option<Self>> {
        if !is_loop(number) {
            return Ok(None);
        }
        let name = number.kernel_name()?;
        let fd = File::open(Path::new("/dev").join(&name)).context(|| format!("open /dev/{name}"))?;
        Ok(Some(Self { name, fd }))
    }

    /// Such as `loop3`.
    pub fn name(&self) -> &str {
        &self.name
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

    pub fn is_persistent(&self) -> Result<bool> {
        let status = sys::loop_status(self.fd.as_fd()).context(|| format!("examine /dev/{}", self.name))?;
        Ok(status.lo_flags & LO_FLAGS_AUTOCLEAR as u32 == 0)
    }

    /// Whether the device stays attached when nothing holds it, as a raw volume's must.
    pub fn persist(&self, persist: bool) -> Result<()> {
        let set = || {
            let flags = sys::loop_status(self.fd.as_fd())?.lo_flags;
            let wanted = if persist { flags & !(LO_FLAGS_AUTOCLEAR as u32) } else { flags | LO_FLAGS_AUTOCLEAR as u32 };
            if wanted == flags { Ok(()) } else { sys::loop_set_flags(self.fd.as_fd(), wanted) }
        };
        match set() {
            // Reading the flags examines the image, which fails once its disk has failed. This request does not.
            Err(_) if !persist => sys::loop_clear(self.fd.as_fd()),
            outcome => outcome,
        }
        .context(|| format!("set the flags of /dev/{}", self.name))
    }

    /// Makes the device as large as its image has become.
    pub fn follow_growth(&self) -> Result<()> {
        // If the image cannot be examined, Linux 7.3 would set the size to zero. Asking for the status fails then.
        sys::loop_status(self.fd.as_fd())
            .and_then(|_| sys::loop_set_capacity(self.fd.as_fd()))
            .context(|| format!("enlarge /dev/{}", self.name))
    }

    /// Whether its image has this name, or had it until it was deleted.
    pub fn serves(&self, file_name: &str) -> Result<bool> {
        let path = backing_file(&self.name).context(|| format!("examine /dev/{}", self.name))?;
        Ok(path
            .is_some_and(|path| Path::new(path.to_string_lossy().trim_end_matches(" (deleted)")).ends_with(file_name)))
    }

    /// A discard punches a hole in the image, which gives its reserved space away. On recent kernels
    /// this setting outlives the attachment and cannot be undone, so [`LoopDevice::remove`] the device after use.
    pub fn forbid_discards(&self) -> Result<()> {
        let limit = format!("/sys/block/{}/queue/discard_max_bytes", self.name);
        fs::write(limit, "0").context(|| format!("switch off discards on /dev/{}", self.name))
    }

    /// Lets go of the device and has the kernel forget it, so that the next user of its number gets default
    /// settings. The kernel refuses while anyone still uses it.
    pub fn remove(self) -> Result<()> {
        let Self { name, fd } = self;
        let remove = || {
            let index = name.trim_start_matches("loop").parse().map_err(io::Error::other)?;
            let control = File::open(CONTROL)?;
            drop(fd);
            sys::loop_remove(control.as_fd(), index)
        };
        remove().context(|| format!("remove /dev/{name}"))
    }
}

pub fn is_loop(device: DeviceNumber) -> bool {
    device.major == LOOP_MAJOR
}

/// Whether this is a loop device whose image has been deleted, or no longer has the name `file_name`.
/// It does not open the device.
pub fn has_lost_its_file(device: DeviceNumber, file_name: &str) -> Result<bool> {
    if !is_loop(device) {
        return Ok(false);
    }
    let name = device.kernel_name()?;
    let path = backing_file(&name).context(|| format!("examine /dev/{name}"))?;
    Ok(path.is_some_and(|path| !path.ends_with(file_name)))
}

/// Each loop device that has a file, by name.
pub(crate) fn attached() -> io::Result<Vec<(String, PathBuf)>> {
    let mut devices = Vec::new();
    for entry in fs::read_dir("/sys/block")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.starts_with("loop") {
            devices.extend(backing_file(&name)?.map(|file| (name, file)));
        }
    }
    devices.sort();
    Ok(devices)
}

/// Whether a backing file is the node of a loop device or a logical volume. Once the container that attached it
/// is gone, the kernel shows its path without `/dev`.
pub(crate) fn is_volume_node(file: &Path) -> bool {
    let path = file.to_string_lossy();
    let path = path.strip_prefix("/dev").unwrap_or(&path);
    let number = path.strip_prefix("/loop").or(path.strip_prefix("/dm-"));
    number.is_some_and(|number| number.parse::<u32>().is_ok())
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
pub fn best_sector_size(image: &File) -> u32 {
    let Ok(stat) = statx(image, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) else {
        return sectors::LARGE;
    };
    // Zero means unknown: kernels before 6.1 do not tell.
    if (1..=sectors::SMALL).contains(&stat.stx_dio_offset_align) { sectors::SMALL } else { sectors::LARGE }
}
