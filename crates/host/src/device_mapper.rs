//! Devices of device-mapper that are not LVM's. They are changed by dmsetup and found through sysfs. The crate
//! devicemapper would need libclang to build, and waits for udev, which a node may not run.

use std::{
    fs::{self, File},
    io,
    path::Path,
    time::Duration,
};

use crate::{Context, DeviceNumber, Result, command, error::if_present};

/// A swap of tables waits for the requests that are under way, and for a filesystem's flush.
const DEADLINE: Duration = Duration::from_secs(120);

/// It stays at least as long as this value lives.
#[derive(Debug)]
pub struct Mapped {
    pub name: String,
    pub number: DeviceNumber,
    open: File,
}

/// Whether writers are frozen while a device's table is replaced, so that its filesystem is clean at that instant.
#[derive(Clone, Copy, PartialEq)]
pub enum Swap {
    Frozen,
    Unfrozen,
}

/// Whether the kernel has this target. It loads the target's module from the node, which LVM would look for in
/// our image.
pub fn load_target(target: &str) -> Result<()> {
    // dmsetup would make a node for a driver that does not exist.
    if !Path::new("/sys/class/misc/device-mapper").exists() {
        File::open("/dev/mapper/control").context(|| "open /dev/mapper/control")?;
    }
    command::run("dmsetup", &["target-version", target], None, DEADLINE).map(drop)
}

/// `None` if the device is not one of device-mapper.
pub fn name_of(device: DeviceNumber) -> Result<Option<String>> {
    let name = if_present(fs::read_to_string(format!("/sys/dev/block/{device}/dm/name")));
    Ok(name.context(|| format!("examine device {device}"))?.map(|name| name.trim_end().into()))
}

/// The devices that are built on this one.
pub fn above(device: DeviceNumber) -> Result<Vec<DeviceNumber>> {
    neighbours(device, "holders")
}

/// The devices that this one is built on.
pub fn below(device: DeviceNumber) -> Result<Vec<DeviceNumber>> {
    neighbours(device, "slaves")
}

fn neighbours(device: DeviceNumber, directory: &str) -> Result<Vec<DeviceNumber>> {
    let list = || {
        let mut found = Vec::new();
        for entry in if_present(fs::read_dir(format!("/sys/dev/block/{device}/{directory}")))?.into_iter().flatten() {
            // One that goes just now has no number any more.
            let text = fs::read_to_string(entry?.path().join("dev")).unwrap_or_default();
            found.extend(DeviceNumber::parse(text.trim_end()));
        }
        io::Result::Ok(found)
    };
    list().context(|| format!("list the {directory} of device {device}"))
}

/// Has dmsetup make or remove the node in /dev/mapper, by which our `lvm` knows to skip the device. A swap must go
/// without it, or it would make a node for a device that goes by itself.
const WITH_NODE: &str = "--verifyudev";

/// Like our `lvm`, it waits for no udev.
fn dmsetup(command: &str, args: &[&str]) -> Result<String> {
    let words = [&["--noudevsync", "--noudevrules", command], args].concat();
    command::run("dmsetup", &words, None, DEADLINE)
}

impl Mapped {
    /// The device of this name that is built on `base`. One that is going just now does not count.
    pub fn find(base: DeviceNumber, name: &str) -> Result<Option<Self>> {
        for number in above(base)? {
            if name_of(number).ok().flatten().as_deref() == Some(name) {
                return Self::open(number).map(|opened| opened.filter(|opened| opened.name == name));
            }
        }
        Ok(None)
    }

    /// `None` if it is another kind of device, or has just gone.
    pub fn open(number: DeviceNumber) -> Result<Option<Self>> {
        let Ok(node) = number.node() else { return Ok(None) };
        let open = match File::open(&node) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)) => return Ok(None),
            opened => opened.context(|| format!("open {}", node.display()))?,
        };
        Ok(name_of(number)?.map(|name| Self { name, number, open }))
    }

    /// `table` must use `base`.
    pub fn create(base: DeviceNumber, name: &str, table: &str) -> Result<Self> {
        let create = || dmsetup("create", &[WITH_NODE, name, "--table", table]);
        if let Err(error) = create() {
            // A dmsetup that was killed between its calls has left the name to a device with no table.
            if !dmsetup("table", &[name]).is_ok_and(|live| live.trim().is_empty()) {
                return Err(error);
            }
            dmsetup("remove", &["--retry", name]).and_then(|_| create())?;
        }
        Self::find(base, name)?.ok_or(io::ErrorKind::NotFound).context(|| format!("find the new device {name}"))
    }

    pub fn into_file(self) -> File {
        self.open
    }

    /// The target and the status of its one segment, such as `linear` and nothing.
    pub fn status(&self) -> Result<(String, String)> {
        let line = dmsetup("status", &["--noflush", &self.name])?;
        let mut words = line.split_whitespace().skip(2).map(String::from);
        Ok((words.next().unwrap_or_default(), words.next().unwrap_or_default()))
    }

    pub(crate) fn table(&self) -> Result<String> {
        dmsetup("table", &[&self.name])
    }

    pub(crate) fn message(&self, text: &str) -> Result<()> {
        dmsetup("message", &[&self.name, "0", text]).map(drop)
    }

    /// Prepares a table for [`Mapped::swap`].
    pub fn load(&self, table: &str) -> Result<()> {
        dmsetup("load", &[&self.name, "--table", table]).map(drop)
    }

    /// The kernel holds the writers, swaps the tables and lets the writers go on, all within one call. So no
    /// death of ours can leave the device suspended.
    pub fn swap(&self, swap: Swap) -> Result<()> {
        let unfrozen = (swap == Swap::Unfrozen).then_some("--nolockfs");
        dmsetup("resume", &Vec::from_iter(unfrozen.into_iter().chain([self.name.as_str()]))).map(drop)
    }

    /// Whether the device stays when nothing has it open. Only one that stays has a node in /dev/mapper.
    pub fn persist(&self, persist: bool) -> Result<()> {
        if !persist {
            return dmsetup("remove", &[WITH_NODE, "--deferred", &self.name]).map(drop);
        }
        self.message("@cancel_deferred_remove")?;
        dmsetup("mknodes", &[&self.name]).map(drop)
    }

    /// It waits a few seconds for a program that only probes the device.
    pub fn remove(self) -> Result<()> {
        let Self { name, open, .. } = self;
        drop(open);
        dmsetup("remove", &[WITH_NODE, "--retry", &name]).map(drop)
    }
}
