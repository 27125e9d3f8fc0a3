//! Freezes of our own. The guard thaws a filesystem if we die. In case the guard dies too, a note names each
//! frozen filesystem, and it is thawed at the next start and before any unmount: one that is unmounted while
//! frozen cannot be mounted again.

use std::{fs::File, io::ErrorKind, time::Duration};

use host::{
    DeviceNumber, block,
    dir::Dir,
    freeze::{self, Guard},
    superblock,
};
use values::VolumeId;

use crate::{
    CopyFailure, Engine, Error,
    view::{Held, open_mounted},
};

/// Dropping it thaws the filesystem too.
pub(crate) struct Frozen<'a> {
    filesystem: freeze::Frozen,
    notes: &'a Dir,
    id: VolumeId,
    limit: Duration,
    has_ended: bool,
}

impl Frozen<'_> {
    pub(crate) fn elapsed(&self) -> Duration {
        self.filesystem.elapsed()
    }

    /// Returns the pause, or `None` if the guard has ended the freeze because its time was up.
    pub(crate) fn thaw(&mut self) -> Result<Option<Duration>, Error> {
        self.has_ended = true;
        let pause = self.filesystem.thaw()?;
        let is_early = self.elapsed() < self.limit;
        // A note that stayed would have us end a later freeze that is another's.
        self.notes.remove_file(self.id.as_str())?;
        if pause.is_none() && is_early {
            return Err(CopyFailure::ThawedByAnother.into());
        }
        Ok(pause)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            // If this fails, the note stays for the next look.
            let _ = self.thaw();
        }
    }
}

impl Engine {
    pub(crate) fn freeze(&self, volume: &Held, root: &File, limit: Duration) -> Result<Frozen<'_>, Error> {
        let mut guard = Guard::start(&self.own_program, root, limit)?;
        guard.leave_container(&self.host_root).map_err(CopyFailure::NoGuard)?;
        self.freeze_notes.replace(volume.id.as_str(), volume.stack.top().to_string().as_bytes())?;
        match guard.freeze() {
            Ok(filesystem) => {
                Ok(Frozen { filesystem, notes: &self.freeze_notes, id: volume.id.clone(), limit, has_ended: false })
            }
            Err(error) => {
                self.freeze_notes.remove_file(volume.id.as_str())?;
                Err(if error.kind() == ErrorKind::ResourceBusy {
                    CopyFailure::FrozenByAnother.into()
                } else {
                    error.into()
                })
            }
        }
    }

    /// Call it at the start.
    pub fn thaw_all(&self) {
        for name in self.freeze_notes.names().unwrap_or_default() {
            let Ok(id) = name.parse() else {
                // The draft of a note, whose freeze never began.
                let _ = self.freeze_notes.remove_file(&name);
                continue;
            };
            if let Err(error) = self.thaw_if_left_frozen(&id) {
                tracing::warn!(volume = %id, %error, "the volume may still be frozen");
            }
        }
    }

    pub(crate) fn thaw_if_left_frozen(&self, id: &VolumeId) -> host::Result<()> {
        let Some(note) = self.freeze_notes.read(id.as_str())? else { return Ok(()) };
        let device = DeviceNumber::parse(&String::from_utf8_lossy(&note));
        // After a reboot the number may be that of another device, or of none.
        if let Some(device) = device.filter(|device| is_mounted_image(id, *device))
            && let Some(found) = superblock::read(&block::open(device)?)?
            && freeze::thaw(&open_mounted(device, found.kind)?.0)?
        {
            tracing::warn!(volume = %id, "thawed a filesystem that was left frozen");
        }
        self.freeze_notes.remove_file(id.as_str()).map(drop)
    }
}

fn is_mounted_image(id: &VolumeId, device: DeviceNumber) -> bool {
    let found = host::loop_device::LoopDevice::open(device).ok().flatten();
    let is_ours = found.is_some_and(|found| found.serves(&crate::file_pool::image_name(id)).unwrap_or(false));
    is_ours && block::is_claimed(device).unwrap_or(false)
}
