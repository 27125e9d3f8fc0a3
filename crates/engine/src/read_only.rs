//! Volumes that no pod may write to. A container runtime sets a bind mount's read-only flag anew, so the
//! filesystem itself must be read-only. A note on the node's disk remembers such a volume across a reboot.

use std::os::fd::OwnedFd;

use host::{
    DeviceNumber, mount,
    mountinfo::{self, Mount},
    swap,
};
use values::VolumeId;

use crate::{Engine, Error, Refusal};

impl Engine {
    pub fn was_read_only(&self, id: &VolumeId) -> host::Result<bool> {
        Ok(self.read_only_notes.size_of(id.as_str())?.is_some())
    }

    pub fn note_read_only(&self, id: &VolumeId, read_only: bool) -> host::Result<()> {
        if self.was_read_only(id)? == read_only {
            return Ok(());
        }
        if read_only {
            self.read_only_notes.create_file(id.as_str())?;
        } else {
            self.read_only_notes.remove_file(id.as_str())?;
        }
        self.read_only_notes.sync()
    }
}

/// Makes the device's filesystem read-only, if it is mounted. Each of its mounts gets the flag too, so that an
/// inspection can tell this from a filesystem that has failed.
pub fn make_read_only(device: DeviceNumber) -> Result<(), Error> {
    let mounts = mountinfo::read()?;
    let writable: Vec<&Mount> = mounts.iter().filter(|mount| mount.device == device && !mount.read_only).collect();
    let is_read_only_already = writable.iter().any(|mount| mount.is_filesystem_read_only());
    // A mount that is covered, or has just gone, cannot be opened.
    let opened: Vec<OwnedFd> = writable.iter().filter_map(|mount| swap::open(mount).ok()).collect();
    if !is_read_only_already && let Some(any_mount) = opened.first() {
        mount::set_read_only(any_mount, true).map_err(Refusal::StillWritten)?;
    }
    Ok(opened.iter().try_for_each(mount::restrict_to_reading)?)
}
