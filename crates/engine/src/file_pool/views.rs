//! Views of a file pool's volumes. `OWNER.room` is the view's room: dm-snapshot's store, or for a reflink only a
//! length that counts against the pool. `OWNER.view` is the reflink.

use std::{fs::File, time::Duration};

use host::{
    Context, block,
    changes::{self, Changes},
    device_mapper::Swap,
    extents, filesystem,
    loop_device::LoopDevice,
};
use values::{Bytes, NodePool, VolumeId, snapshot::Method};

use super::{FilePool, ROOM, name};
use crate::{
    CopyFailure, Error, layer,
    view::{Held, Purpose, Views},
};

const REFLINK: &str = "view";
/// XFS took 1.3 s for 31,000 extents on the lab's disk.
const REFLINK_TIME_PER_EXTENT: Duration = Duration::from_micros(42);
/// More than any disk takes in while one slice is copied.
const AMPLE_FREE_SPACE: u64 = 8 << 30;

impl FilePool<'_> {
    fn can_reflink_within(&self, id: &VolumeId, max_pause: Duration) -> Result<bool, Error> {
        let has_reflinks = self.volumes.unnamed_file().and_then(|empty| extents::can_share(&empty)).unwrap_or(false);
        Ok(has_reflinks && REFLINK_TIME_PER_EXTENT * extents::count(&self.image(id)?)? <= max_pause)
    }

    fn room_device(&self, owner: &VolumeId) -> host::Result<Option<LoopDevice>> {
        let file_name = name(owner, ROOM);
        self.volumes.open_file(&file_name)?.map_or(Ok(None), |file| LoopDevice::find(&file, &file_name))
    }

    /// Nothing can reserve the space that a write to a shared extent takes. So the reflink is given up while the
    /// disk still has some, if other programs fill it.
    fn is_short_of_space(&self, owner: &VolumeId) -> host::Result<bool> {
        let room = self.volumes.size_of(&name(owner, ROOM))?.map_or(0, |size| size.length);
        Ok(self.volumes.usage()?.bytes.available < (room / 2).min(AMPLE_FREE_SPACE))
    }
}

impl Views for FilePool<'_> {
    fn method(&self, volume: &Held, max_pause: Duration) -> Result<Method, Error> {
        let has_layer = volume.stack.layer().is_some();
        if has_layer || (!volume.is_in_use && layer::is_supported()) {
            Ok(Method::DeviceMapper)
        } else if self.can_reflink_within(&volume.id, max_pause)? {
            Ok(Method::Reflink)
        } else if !volume.is_in_use {
            Ok(Method::Idle)
        } else if volume.root.is_some() {
            Ok(Method::Freeze)
        } else {
            Err(CopyFailure::RawInUse { restage_helps: layer::is_supported() }.into())
        }
    }

    fn prepare_view(
        &self,
        owner: &VolumeId,
        volume: &Held,
        method: Method,
        purpose: Purpose,
        room: Bytes,
        settings: &NodePool,
    ) -> Result<(), Error> {
        if room == Bytes::ZERO {
            return Ok(());
        }
        let disk = self.disk_locks.lock(&self.volumes.device()?)?;
        self.inventory_locked(settings)?.admit(room, settings)?;
        let file = self.volumes.create_file(&name(owner, ROOM))?;
        let Some(base) = volume.stack.loop_device().filter(|_| method == Method::DeviceMapper) else {
            return Ok(file.set_len(room.0).context(|| "count the view's room")?);
        };
        filesystem::overwrite_in_place(&file)?;
        filesystem::allocate(&file, room.0)?;
        drop(disk);
        let room = LoopDevice::attach(&file, block::sector_size(base.number()?)?)?;
        Ok(layer::prepare_view(base, volume.stack.layer(), &room, purpose)?)
    }

    fn open_view(&self, owner: &VolumeId, volume: &Held, method: Method, _: Bytes, _: &NodePool) -> Result<(), Error> {
        if method == Method::Reflink {
            extents::share(&self.image(&volume.id)?, &self.volumes.create_file(&name(owner, REFLINK))?)?;
        } else if let Some(layer) = volume.stack.layer() {
            layer.swap(if volume.is_sound { Swap::Frozen } else { Swap::Unfrozen })?;
        }
        Ok(())
    }

    fn read_view(&self, owner: &VolumeId, method: Method) -> Result<Option<File>, Error> {
        if method != Method::Reflink {
            let Some(room) = self.room_device(owner)? else { return Ok(None) };
            return Ok(layer::sound_view(&room)?.map(|view| view.into_file()));
        }
        let Some(view) = self.volumes.open_file(&name(owner, REFLINK))? else { return Ok(None) };
        // After a power cut it must be whole, or absent.
        view.sync_all().context(|| "read back the reflink")?;
        Ok((!self.is_short_of_space(owner)?).then_some(view))
    }

    fn changes(&self, owner: &VolumeId, volume: &VolumeId, method: Method, size: u64) -> Result<Changes, Error> {
        let open =
            |extension| self.volumes.open_file(&name(owner, extension))?.ok_or(Error::Copy(CopyFailure::ViewLost));
        Ok(match method {
            Method::Reflink => changes::since_reflink(&self.image(volume)?, &open(REFLINK)?, size)?,
            _ => changes::in_snapshot_store(&open(ROOM)?, size)?,
        })
    }

    fn read_storage(&self, id: &VolumeId) -> Result<File, Error> {
        self.image(id)
    }

    fn close_view(&self, owner: &VolumeId) -> Result<(), Error> {
        if let Some(room) = self.room_device(owner)? {
            layer::close_view(&room)?;
        }
        for extension in [REFLINK, ROOM] {
            self.volumes.remove_file(&name(owner, extension))?;
        }
        Ok(())
    }
}
