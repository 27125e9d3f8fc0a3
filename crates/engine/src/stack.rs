//! A volume's block devices. Its pool provides the base: a loop device or a logical volume. Filesystems and pods
//! use the top, which on a loop device is its `layer` wherever the kernel has device-mapper.

use std::{fs::File, thread, time::Duration};

use host::{DeviceNumber, block, device_mapper::Mapped, filesystem::Kind, loop_device::LoopDevice};
use values::Filesystem;

use crate::{Error, layer, read_only_loops};

/// A program that was started meanwhile holds a mount for a moment.
const UNMOUNT_POLLS: u32 = 200;
const UNMOUNT_POLL: Duration = Duration::from_millis(10);

/// The lowest device of a stack. It stays attached as long as this value lives.
pub(crate) enum Base {
    Loop(LoopDevice),
    LogicalVolume {
        number: DeviceNumber,
        _open: File,
    },
    /// A device that only the mount of its filesystem holds.
    Mounted(DeviceNumber),
}

pub(crate) struct Stack {
    layer: Option<Mapped>,
    base: Base,
    top: DeviceNumber,
}

impl Stack {
    /// The stack as it is. While a view is open no write may pass it by, so then there is always a layer.
    pub(crate) fn on(base: Base) -> host::Result<Self> {
        let (top, layer) = match &base {
            Base::Loop(device) => (device.number()?, layer::find_whole(device)?),
            Base::LogicalVolume { number, .. } | Base::Mounted(number) => (*number, None),
        };
        let mut stack = Self { top: layer.as_ref().map_or(top, |layer| layer.number), layer, base };
        if let Some(device) = stack.bare_loop_device()
            && layer::has_view(device)?
        {
            stack.add_layer(false)?;
        }
        Ok(stack)
    }

    /// The stack under a device that is mounted.
    pub(crate) fn under(top: DeviceNumber) -> host::Result<Self> {
        let Some(below) = layer::base_of(top)? else {
            let base = LoopDevice::open(top)?.map_or(Base::Mounted(top), Base::Loop);
            return Ok(Self { layer: None, base, top });
        };
        let base = LoopDevice::open(below)?.map_or(Base::Mounted(below), Base::Loop);
        Ok(Self { layer: Mapped::open(top)?, base, top })
    }

    /// Adds the layer, unless the kernel has none to give or the volume is in use without one.
    pub(crate) fn prepare_for_pods(&mut self, is_raw: bool) -> host::Result<()> {
        if self.bare_loop_device().is_some() && layer::is_supported() && !self.is_in_use()? {
            self.add_layer(is_raw)?;
        }
        Ok(())
    }

    /// A layer that does not `persist` goes with its last user, as a loop device does.
    fn add_layer(&mut self, persist: bool) -> host::Result<()> {
        let Some(device) = self.loop_device() else { return Ok(()) };
        // The layer takes its limits from the device as they are now. The caller warns if this fails.
        let _ = device.forbid_discards();
        let layer = layer::create(device)?;
        if !persist {
            layer.persist(false)?;
        }
        self.top = layer.number;
        self.layer = Some(layer);
        Ok(())
    }

    pub(crate) fn top(&self) -> DeviceNumber {
        self.top
    }

    pub(crate) fn layer(&self) -> Option<&Mapped> {
        self.layer.as_ref()
    }

    pub(crate) fn loop_device(&self) -> Option<&LoopDevice> {
        match &self.base {
            Base::Loop(device) => Some(device),
            Base::LogicalVolume { .. } | Base::Mounted(_) => None,
        }
    }

    /// The loop device, if it has no layer.
    pub(crate) fn bare_loop_device(&self) -> Option<&LoopDevice> {
        self.loop_device().filter(|_| self.layer.is_none())
    }

    /// Whether its filesystem is mounted anywhere, or it is staged or published as a raw volume.
    pub(crate) fn is_in_use(&self) -> host::Result<bool> {
        let is_kept = self.bare_loop_device().map_or(Ok(false), LoopDevice::is_persistent)?;
        Ok(is_kept
            || block::is_claimed(self.top)?
            || block::is_bound(self.top)?
            || !read_only_loops::of(self.top)?.is_empty())
    }

    /// Whether the top stays when nothing holds it, as a raw volume's must. A logical volume always does.
    pub(crate) fn persist(&self, persist: bool) -> host::Result<()> {
        match (&self.layer, self.loop_device()) {
            (Some(layer), _) => layer.persist(persist),
            (None, Some(device)) => device.persist(persist),
            (None, None) => Ok(()),
        }
    }

    /// Lets go of the devices, and removes the loop device unless something still uses it.
    pub(crate) fn remove(self) -> host::Result<()> {
        let Self { layer, base: Base::Loop(device), .. } = self else { return Ok(()) };
        if let Some(layer) = layer {
            drop(layer);
            layer::await_removal(&device);
        }
        device.remove()
    }

    /// The same for a partial volume whose filesystem has been filled and unmounted. It is flushed first.
    pub(crate) fn remove_once_unmounted(self) -> Result<(), Error> {
        let is_mounted = || block::is_claimed(self.top).unwrap_or(true);
        for _ in (0..UNMOUNT_POLLS).take_while(|_| is_mounted()) {
            thread::sleep(UNMOUNT_POLL);
        }
        if is_mounted() {
            return Err(Error::InUse { device: self.top.node()? });
        }
        block::flush(self.top)?;
        Ok(self.remove()?)
    }

    /// Makes each device as large as the storage under it has become. LVM does this itself for a logical volume.
    pub(crate) fn follow_growth(&self) -> host::Result<()> {
        let Some(device) = self.loop_device() else { return Ok(()) };
        device.follow_growth()?;
        self.layer.as_ref().map_or(Ok(()), |layer| layer::follow_growth(layer, device))
    }
}

/// The filesystem that goes on top of the stack, or `None` for a raw volume.
pub(crate) fn kind_of(filesystem: Filesystem) -> Option<Kind> {
    match filesystem {
        Filesystem::Ext4 => Some(Kind::Ext4),
        Filesystem::Xfs => Some(Kind::Xfs),
        Filesystem::Raw => None,
    }
}
