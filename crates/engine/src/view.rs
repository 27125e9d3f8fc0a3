//! A *view* is a volume's contents at one instant. It belongs to the copy or backup that reads it, its *owner*, and
//! lives in the volume's pool until that ends. A view that runs out of room is lost; the volume's writes never fail for it.

use std::{fs::File, time::Duration};

use host::{
    DeviceNumber, block,
    block_map::BlockMap,
    changes::Changes,
    extents,
    filesystem::{self, Kind},
    mount::Detached,
    mount_options::MountOptions,
    mountinfo, swap,
};
use values::{Bytes, Filesystem, NodePool, VolumeId, snapshot::Method};

use crate::{
    Engine, Error, Source,
    fsck::replay_journal,
    pool::Pool,
    stack::{Stack, kind_of},
};

/// A burst of writes to a nearly empty volume must not lose its view.
const AMPLE_ROOM: Bytes = Bytes::mib(1024);
const LEAST_ROOM: Bytes = Bytes::mib(16);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Copy,
    /// It must be able to tell its [changes](Views::changes). A volume can have two such views, but no other beside them.
    Tracking,
}

/// How a pool holds its volumes still.
pub(crate) trait Views {
    /// The way with the shortest pause, or why there is none within `max_pause`.
    fn method(&self, volume: &Held, max_pause: Duration) -> Result<Method, Error>;

    /// Reserves the view's room, and does all else that can be done before its instant.
    fn prepare_view(
        &self,
        owner: &VolumeId,
        volume: &Held,
        method: Method,
        purpose: Purpose,
        room: Bytes,
        settings: &NodePool,
    ) -> Result<(), Error>;

    /// Fixes the view's instant. The volume's writers may wait for as long as this call takes.
    fn open_view(
        &self,
        owner: &VolumeId,
        volume: &Held,
        method: Method,
        room: Bytes,
        settings: &NodePool,
    ) -> Result<(), Error>;

    /// The view, or `None` if it is lost. What has been read counts only if this still succeeds afterwards.
    fn read_view(&self, owner: &VolumeId, method: Method) -> Result<Option<File>, Error>;

    /// The blocks of the volume that have been written since the instant of a view that is sound.
    fn changes(&self, owner: &VolumeId, volume: &VolumeId, method: Method, size: u64) -> Result<Changes, Error>;

    /// The storage itself, of a snapshot or of a volume that nothing writes to.
    fn read_storage(&self, id: &VolumeId) -> Result<File, Error>;

    /// Removes whatever there is of the owner's view.
    fn close_view(&self, owner: &VolumeId) -> Result<(), Error>;
}

/// A volume that is about to be viewed. Its lock is held, so nothing stages or unstages it meanwhile.
pub(crate) struct Held {
    pub(crate) id: VolumeId,
    pub(crate) stack: Stack,
    pub(crate) size: Bytes,
    /// What its filesystem has in use, or else its size.
    pub(crate) used: Bytes,
    pub(crate) is_in_use: bool,
    /// The root of its filesystem, if that is mounted.
    pub(crate) root: Option<File>,
    /// Freezing leaves its filesystem clean, or it is clean already. Otherwise every block must be copied.
    pub(crate) is_sound: bool,
}

impl Held {
    /// Also writes out what is in memory, which the writers would otherwise have to wait for.
    pub(crate) fn new(id: &VolumeId, stack: Stack, filesystem: Filesystem) -> Result<Self, Error> {
        let device = stack.top();
        let size = Bytes(block::size(device)?);
        let is_in_use = stack.is_in_use()?;
        let mut held = Self { id: id.clone(), stack, size, used: size, is_in_use, root: None, is_sound: false };
        let Some(kind) = kind_of(filesystem) else {
            block::flush(device)?;
            return Ok(held);
        };
        // A volume that is damaged is worth a snapshot before its repair, so a failure here is no refusal.
        let usage = if block::is_claimed(device)? {
            let (root, has_fault) = open_mounted(device, kind)?;
            let usage = filesystem::flush(&root).ok().filter(|_| !has_fault);
            held.root = Some(root);
            usage
        } else if is_in_use {
            // A pod has the device itself.
            None
        } else {
            let root = replay_journal(device, kind).and_then(|mount| filesystem::open_root(mount, device));
            root.and_then(|root| filesystem::flush(&root)).ok()
        };
        if let Some(usage) = usage {
            held.used = size - Bytes(usage.bytes.total - usage.bytes.used);
            held.is_sound = true;
        }
        Ok(held)
    }
}

/// The root of a filesystem that is mounted somewhere, and whether the filesystem has failed.
pub(crate) fn open_mounted(device: DeviceNumber, kind: Kind) -> host::Result<(File, bool)> {
    for mount in mountinfo::read()?.iter().filter(|mount| mount.device == device) {
        if let Ok(root) = swap::open(mount).and_then(|opened| filesystem::open_root(opened, device)) {
            return Ok((root, filesystem::fault(mount).is_some()));
        }
    }
    // Only another mount namespace has it. Mounting it again gives the same filesystem, if both agree on `ro`.
    let writable = Detached::filesystem(&device.node()?, kind, &MountOptions::default());
    let mount = writable.or_else(|_| replay_journal(device, kind))?;
    Ok((filesystem::open_root(mount, device)?, false))
}

pub(crate) struct Written {
    pub(crate) bytes: Bytes,
    /// A reflink also shares the blocks that the volume's own filesystem has freed.
    pub(crate) shared_by_a_reflink: Bytes,
}

/// How much of an image has ever been written.
pub(crate) fn written(image: &File, size: Bytes) -> host::Result<Written> {
    let mut map = BlockMap::whole(size.0);
    map.leave_out_holes(image)?;
    let bytes = Bytes(map.bytes());
    Ok(Written { bytes, shared_by_a_reflink: if extents::shares_unwritten(image) { size } else { bytes } })
}

/// The least room with which a view is worth opening, and the most that is of use. `used` is what it must keep.
pub(crate) fn room_range(method: Method, size: Bytes, used: Bytes) -> (Bytes, Bytes) {
    match method {
        Method::Freeze | Method::Idle => (Bytes::ZERO, Bytes::ZERO),
        Method::ThinSnapshot => (size, size),
        // Each block that is shared takes new space when it is written.
        Method::Reflink => (used, used),
        // Saving a chunk costs the disk as much as copying it, so the copy seldom loses by more than twice.
        Method::DeviceMapper => {
            let never_runs_out = size + Bytes(size.0 / 64) + LEAST_ROOM;
            (Bytes(used.0 / 4).max(LEAST_ROOM), (used + used).max(AMPLE_ROOM).min(never_runs_out))
        }
    }
}

/// A view leaves at least half of what is `spare` to others, unless it needs more.
pub(crate) fn choose_room((least, most): (Bytes, Bytes), spare: Bytes) -> Bytes {
    Bytes(spare.0 / 2).clamp(least, most.max(least)).round_up(Bytes::MIB)
}

/// The room for a view that is all that its owner takes of the pool. `expected` is how much may change meanwhile.
pub(crate) fn admit_room(
    pool: &dyn Pool,
    held: &Held,
    method: Method,
    source: &Source,
    expected: Bytes,
) -> Result<Bytes, Error> {
    let viewed = match method {
        Method::Idle => return Ok(Bytes::ZERO),
        Method::Reflink => written(&pool.read_storage(&held.id)?, held.size)?.shared_by_a_reflink,
        _ => expected,
    };
    let range @ (least, _) = room_range(method, held.size, viewed);
    let inventory = pool.inventory(&source.pool)?;
    inventory.admit(least, &source.pool)?;
    Ok(choose_room(range, inventory.free_space()))
}

impl Engine {
    /// Opens a view by a method that lets the writers go on at once. Returns false if the freeze was cut short.
    pub(crate) fn open_lasting_view(
        &self,
        owner: &VolumeId,
        pool: &dyn Pool,
        held: &Held,
        (method, purpose): (Method, Purpose),
        room: Bytes,
        source: &Source,
    ) -> Result<bool, Error> {
        pool.prepare_view(owner, held, method, purpose, room, &source.pool)?;
        let root = held.root.as_ref().filter(|_| method == Method::Reflink);
        let frozen = root.map(|root| self.freeze(held, root, source.max_pause)).transpose()?;
        pool.open_view(owner, held, method, room, &source.pool)?;
        frozen.map_or(Ok(true), |mut frozen| frozen.thaw().map(|pause| pause.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_gets_room_by_what_is_in_use_and_by_what_the_pool_can_spare() {
        for (size, used, spare, expected) in [
            (128, 10, 100_000, 146),
            (100_000, 100, 100_000, 1024),
            (100_000, 8000, 100_000, 16_000),
            (100_000, 8000, 10_000, 5000),
            (100_000, 8000, 2000, 2000),
        ] {
            let range = room_range(Method::DeviceMapper, Bytes::mib(size), Bytes::mib(used));
            assert_eq!(choose_room(range, Bytes::mib(spare)), Bytes::mib(expected), "{size} {used} {spare}");
        }
    }
}
