//! A pod that may only read a raw volume gets a read-only loop device on top of the volume's device.
//! A read-only mount of a device's node would stop no write. Each of these devices bears a label that stands for its target.

use std::path::Path;

use host::{
    DeviceNumber, block,
    loop_device::LoopDevice,
    mount::{self, Detached},
};
use values::names::digest;

use crate::Error;

fn label(target: &Path) -> String {
    format!("mountwright-view-{}", digest(&target.to_string_lossy()))
}

fn at(target: &Path) -> host::Result<Option<LoopDevice>> {
    let label = label(target);
    Ok(LoopDevice::read_only_loops()?.into_iter().find(|found| found.label == label).map(|found| found.device))
}

/// Those that pods have of this device.
pub(crate) fn of(device: DeviceNumber) -> host::Result<Vec<LoopDevice>> {
    Ok(LoopDevice::read_only_loops()?
        .into_iter()
        .filter(|found| found.origin == device)
        .map(|found| found.device)
        .collect())
}

/// The device that `device` is a read-only loop of, or else `device` itself.
pub(crate) fn origin(device: DeviceNumber) -> host::Result<DeviceNumber> {
    for found in LoopDevice::read_only_loops()? {
        if found.device.number()? == device {
            return Ok(found.origin);
        }
    }
    Ok(device)
}

pub(crate) fn exists(target: &Path) -> host::Result<bool> {
    Ok(at(target)?.is_some())
}

/// Binds a read-only loop of `device` to `target`, and returns whether that changed anything.
pub(crate) fn publish(device: DeviceNumber, target: &Path) -> Result<bool, Error> {
    let found = match at(target)? {
        Some(found) if origin(found.number()?)? != device => return Err(Error::Occupied(target.into())),
        Some(found) => found,
        None => LoopDevice::attach_read_only(device, &label(target))?,
    };
    let number = found.number()?;
    let changed = block::mounted_at(target)?.is_none_or(|bound| bound.device != number);
    if changed {
        mount::unmount(target)?;
        mount::make_file_point(target)?;
        Detached::bind(&found.path(), true)?.attach(target)?;
    }
    found.persist(true)?;
    Ok(changed)
}

/// Has the target's device, if there is one, detach itself when its last user has closed it.
pub(crate) fn release(target: &Path) -> host::Result<()> {
    at(target)?.map_or(Ok(()), |found| found.persist(false))
}
