//! A pod that may only read a raw volume gets a view of it: a read-only loop device on top of the volume's device.
//! A read-only mount of a device's node would stop no write. Each view bears a label that stands for its target.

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
    Ok(LoopDevice::views()?.into_iter().find(|view| view.label == label).map(|view| view.device))
}

/// The views that pods have of this device.
pub(crate) fn of(device: DeviceNumber) -> host::Result<Vec<LoopDevice>> {
    Ok(LoopDevice::views()?.into_iter().filter(|view| view.origin == device).map(|view| view.device).collect())
}

/// The device that `device` is a view of, or else `device` itself.
pub(crate) fn origin(device: DeviceNumber) -> host::Result<DeviceNumber> {
    for view in LoopDevice::views()? {
        if view.device.number()? == device {
            return Ok(view.origin);
        }
    }
    Ok(device)
}

pub(crate) fn exists(target: &Path) -> host::Result<bool> {
    Ok(at(target)?.is_some())
}

/// Binds a view of `device` to `target`, and returns whether that changed anything.
pub(crate) fn publish(device: DeviceNumber, target: &Path) -> Result<bool, Error> {
    let view = match at(target)? {
        Some(view) if origin(view.number()?)? != device => return Err(Error::Occupied(target.into())),
        Some(view) => view,
        None => LoopDevice::attach_view(device, &label(target))?,
    };
    let number = view.number()?;
    let changed = block::mounted_at(target)?.is_none_or(|found| found.device != number);
    if changed {
        mount::unmount(target)?;
        mount::make_file_point(target)?;
        Detached::bind(&view.path(), true)?.attach(target)?;
    }
    view.persist(true)?;
    Ok(changed)
}

/// Has the target's view, if there is one, detach itself when its last user has closed it.
pub(crate) fn release(target: &Path) -> host::Result<()> {
    at(target)?.map_or(Ok(()), |view| view.persist(false))
}
