//! Views of logical volumes, which are LVM's own snapshots: thin in a thin pool, and otherwise thick. LVM freezes
//! the filesystem while it makes one, and the view outlives a reboot.

use std::{fs::File, time::Duration};

use host::{
    block,
    changes::{self, Changes},
    device_mapper,
    lvm::LogicalVolume,
};
use values::{Bytes, NodePool, VolumeId, names::digest, snapshot::Method};

use super::{
    LvmPool,
    tags::{self, PARTIAL, SOURCE},
    wipe,
};
use crate::{
    CopyFailure, Error,
    layer::CHUNK,
    view::{Held, Purpose, Views},
};

fn view_name(owner: &VolumeId) -> String {
    format!("mountwright-view-{}", digest(owner.as_str()))
}

impl LvmPool<'_> {
    /// Makes an active snapshot of `source` that belongs to `owner`, and takes `room` of the pool.
    pub(super) fn create_snapshot(
        &self,
        owner: &VolumeId,
        name: &str,
        source: &VolumeId,
        room: Bytes,
        settings: &NodePool,
    ) -> Result<LogicalVolume, Error> {
        let origin = self.committed(source)?.full_name();
        let _group = self.group_locks.lock(&self.group)?;
        let room = self.admit(room, settings)?.0;
        let mut options = match self.thin {
            Some(_) => vec!["--setactivationskip=n".into()],
            None => vec![format!("--size={room}b"), format!("--chunksize={CHUNK}b")],
        };
        options.extend(tags::identity(owner).map(tags::add));
        options.extend([tags::add(PARTIAL), tags::add(tags::tag(SOURCE, source))]);
        let mut words = vec!["lvcreate", "--yes", "--snapshot", "--name", name];
        words.extend(options.iter().map(String::as_str));
        words.push(&origin);
        self.lvm.run_to_its_end(&words)?;
        Ok(self.lvm.volume(&format!("{}/{name}", self.group))?)
    }

    fn view_of(&self, owner: &VolumeId) -> Result<Option<LogicalVolume>, Error> {
        let name = view_name(owner);
        let view = self.owned_by(owner)?.find(|volume| volume.name == name && volume.group == self.group);
        if view.is_none() {
            // A group whose disks are away still has its views.
            self.require_group()?;
        }
        Ok(view)
    }
}

impl Views for LvmPool<'_> {
    fn method(&self, _: &Held, _: Duration) -> Result<Method, Error> {
        Ok(if self.thin.is_some() { Method::ThinSnapshot } else { Method::DeviceMapper })
    }

    fn prepare_view(
        &self,
        _: &VolumeId,
        _: &Held,
        method: Method,
        _: Purpose,
        _: Bytes,
        _: &NodePool,
    ) -> Result<(), Error> {
        if method == Method::DeviceMapper {
            self.lvm.load_snapshot_support()?;
        }
        Ok(())
    }

    fn open_view(
        &self,
        owner: &VolumeId,
        volume: &Held,
        _: Method,
        room: Bytes,
        settings: &NodePool,
    ) -> Result<(), Error> {
        self.create_snapshot(owner, &view_name(owner), &volume.id, room, settings).map(drop)
    }

    fn read_view(&self, owner: &VolumeId, _: Method) -> Result<Option<File>, Error> {
        let Some(view) = self.view_of(owner)? else { return Ok(None) };
        let view = self.lvm.active(&view)?;
        let is_view = view.is_snapshot() || !view.thin_pool.is_empty();
        Ok(if is_view && !view.is_invalid() { Some(view.open()?.0) } else { None })
    }

    fn changes(&self, owner: &VolumeId, volume: &VolumeId, method: Method, size: u64) -> Result<Changes, Error> {
        let (_view, view) = self.view_of(owner)?.ok_or(CopyFailure::ViewLost)?.open()?;
        if method == Method::ThinSnapshot {
            let (_volume, volume) = self.lvm.active(&self.committed(volume)?)?.open()?;
            return Ok(changes::since_thin_snapshot(volume, view, size)?);
        }
        // LVM's name for the store. The view's other device is the volume.
        let is_store =
            |device: &_| device_mapper::name_of(*device).ok().flatten().is_some_and(|name| name.ends_with("-cow"));
        let store = device_mapper::below(view)?.into_iter().find(is_store).ok_or(CopyFailure::ViewLost)?;
        Ok(changes::in_snapshot_store(&block::open(store)?, size)?)
    }

    fn read_storage(&self, id: &VolumeId) -> Result<File, Error> {
        Ok(self.lvm.active(&self.committed(id)?)?.open()?.0)
    }

    fn close_view(&self, owner: &VolumeId) -> Result<(), Error> {
        let Some(view) = self.view_of(owner)? else { return Ok(()) };
        if !view.thin_pool.is_empty() {
            return Ok(self.lvm.remove(&view)?);
        }
        // Its store has parts of the volume's data, so it is kept as a plain volume until that is wiped.
        let name = view.full_name();
        if view.is_snapshot() {
            self.lvm.run_to_its_end(&["lvconvert", "--yes", "--splitsnapshot", &name])?;
        }
        wipe::begin_erasing(self.lvm, &self.lvm.volume(&name)?, owner)
    }
}
