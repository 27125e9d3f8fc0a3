//! The device-mapper layer between a file pool's loop device and its filesystem or pod. It passes each request
//! straight on, until a view is opened: then dm-snapshot first saves what a write is about to replace.
//!
//! The view's device is made first, and shows no one instant yet. The instant is the swap of the layer's table.

use std::{sync::OnceLock, thread, time::Duration};

use host::{
    DeviceNumber, block,
    device_mapper::{self, Mapped, Swap},
    loop_device::LoopDevice,
};

use crate::view::Purpose;

/// Begins the names of the devices. The loop device's name follows, so they are unique on the machine.
const PREFIX: &str = "mountwright-";
const VIEW_SUFFIX: &str = "-view";
const SECTOR: u64 = 512;
/// What dm-snapshot saves at a time: small enough for a database's writes, large enough for a stream's.
pub(crate) const CHUNK: u64 = 64 << 10;
const PASSING: &str = "linear";
const SAVING: &str = "snapshot-origin";
/// The kernel removes a device some milliseconds after its last user has closed it.
const REMOVAL_POLLS: u32 = 40;
const REMOVAL_POLL: Duration = Duration::from_millis(5);

/// Whether the kernel has dm-snapshot. The answer stands until the process ends.
pub(crate) fn is_supported() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| device_mapper::load_target("snapshot").is_ok())
}

fn layer_name(base: &LoopDevice) -> String {
    format!("{PREFIX}{}", base.name())
}

/// The name of each of its views begins like this.
fn view_name(base: &LoopDevice) -> String {
    format!("{}{VIEW_SUFFIX}", layer_name(base))
}

fn table(base: &LoopDevice, target: &str) -> host::Result<String> {
    let number = base.number()?;
    let offset = if target == PASSING { " 0" } else { "" };
    Ok(format!("0 {} {target} {number}{offset}", block::size(number)? / SECTOR))
}

fn find(base: &LoopDevice) -> host::Result<Option<Mapped>> {
    Mapped::find(base.number()?, &layer_name(base))
}

/// The same for one who holds the volume's lock. A layer whose creation was cut short has no size, and is removed.
pub(crate) fn find_whole(base: &LoopDevice) -> host::Result<Option<Mapped>> {
    match find(base)? {
        Some(layer) if block::size(layer.number)? == 0 => layer.remove().map(|()| None),
        found => Ok(found),
    }
}

pub(crate) fn has_view(base: &LoopDevice) -> host::Result<bool> {
    Ok(count_views(base)? > 0)
}

fn count_views(base: &LoopDevice) -> host::Result<usize> {
    // One that goes just now has no name any more.
    let names =
        device_mapper::above(base.number()?)?.into_iter().filter_map(|device| device_mapper::name_of(device).ok()?);
    Ok(names.filter(|name| name.starts_with(&view_name(base))).count())
}

/// The loop device under `device`, if that is a layer.
pub(crate) fn base_of(device: DeviceNumber) -> host::Result<Option<DeviceNumber>> {
    let is_layer = device_mapper::name_of(device)?.is_some_and(|name| name.starts_with(&format!("{PREFIX}loop")));
    Ok(if is_layer { device_mapper::below(device)?.pop() } else { None })
}

/// The new layer stays until it is told not to persist.
pub(crate) fn create(base: &LoopDevice) -> host::Result<Mapped> {
    let target = if has_view(base)? { SAVING } else { PASSING };
    let create = || Mapped::create(base.number()?, &layer_name(base), &table(base, target)?);
    // An earlier layer can be going just now, and still have the name.
    create().or_else(|_| {
        await_removal(base);
        create()
    })
}

/// Gives a layer that nothing uses any more the time to go.
pub(crate) fn await_removal(base: &LoopDevice) {
    let is_there = || base.number().and_then(device_mapper::above).is_ok_and(|above| !above.is_empty());
    for _ in (0..REMOVAL_POLLS).take_while(|_| is_there()) {
        thread::sleep(REMOVAL_POLL);
    }
}

/// Makes the layer as large as its loop device.
pub(crate) fn follow_growth(layer: &Mapped, base: &LoopDevice) -> host::Result<()> {
    if block::size(layer.number)? == block::size(base.number()?)? {
        return Ok(());
    }
    layer.load(&table(base, &layer.status()?.0)?)?;
    layer.swap(Swap::Unfrozen)
}

/// Makes the device of a view that saves old data in `room`. With no layer nothing writes, so that is its instant.
/// With one, its instant is the layer's next swap. Beside another view, that swap only waits for the writes under way.
pub(crate) fn prepare_view(
    base: &LoopDevice,
    layer: Option<&Mapped>,
    room: &LoopDevice,
    purpose: Purpose,
) -> host::Result<()> {
    let number = base.number()?;
    let size = block::size(layer.map_or(number, |layer| layer.number))? / SECTOR;
    if let Some(layer) = layer
        && !has_view(base)?
    {
        stop_saving(base, layer)?;
    }
    // `N`: the list of what is saved is kept in memory only, which spares each write a flush. `P` puts it in the room.
    let list = if purpose == Purpose::Tracking { "P" } else { "N" };
    let view = format!("0 {size} snapshot {number} {} {list} {}", room.number()?, CHUNK / SECTOR);
    Mapped::create(number, &format!("{}-{}", view_name(base), room.name()), &view)?;
    layer.map_or(Ok(()), |layer| layer.load(&table(base, SAVING)?))
}

fn stop_saving(base: &LoopDevice, layer: &Mapped) -> host::Result<()> {
    if layer.status()?.0 == PASSING {
        return Ok(());
    }
    layer.load(&table(base, PASSING)?)?;
    layer.swap(Swap::Unfrozen)
}

/// The view that saves into `room`, and the loop device that it is a view of.
fn view_on(room: &LoopDevice) -> host::Result<Option<(Mapped, LoopDevice)>> {
    let room = room.number()?;
    let Some(view) = device_mapper::above(room)?.pop() else { return Ok(None) };
    let Some(base) = device_mapper::below(view)?.into_iter().find(|device| *device != room) else { return Ok(None) };
    Ok(Mapped::open(view)?.zip(LoopDevice::open(base)?))
}

/// The view, unless it has ceased to show its instant: its room has run out, or writes can pass it by.
pub(crate) fn sound_view(room: &LoopDevice) -> host::Result<Option<Mapped>> {
    let Some((view, base)) = view_on(room)? else { return Ok(None) };
    // A sound one says how much of its room it has used, as `16/2048`.
    let has_room = view.status()?.1.contains('/');
    let sees_all_writes = match find(&base)? {
        // One that is still being created has no size, and passes nothing on.
        Some(layer) => block::size(layer.number)? == 0 || layer.status()?.0 == SAVING,
        None => true,
    };
    Ok((has_room && sees_all_writes).then_some(view))
}

pub(crate) fn close_view(room: &LoopDevice) -> host::Result<()> {
    let Some((view, base)) = view_on(room)? else { return Ok(()) };
    if let Some(layer) = find(&base)?
        && count_views(&base)? == 1
    {
        stop_saving(&base, &layer)?;
    }
    view.remove()
}
