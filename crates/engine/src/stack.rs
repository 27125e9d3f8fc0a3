//! A volume's block devices. Its pool provides the base: a loop device or a logical volume. Filesystems and pods
//! use the top. Today both are the same device, and [`Stack::on`] is the one place to put a layer between them.

use std::fs::File;

use host::{DeviceNumber, filesystem::Kind, loop_device::LoopDevice};
use values::Filesystem;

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
    base: Base,
    top: DeviceNumber,
}

impl Stack {
    pub(crate) fn on(base: Base) -> host::Result<Self> {
        let top = match &base {
            Base::Loop(device) => device.number()?,
            Base::LogicalVolume { number, .. } | Base::Mounted(number) => *number,
        };
        Ok(Self { base, top })
    }

    /// The stack under a device that is mounted.
    pub(crate) fn under(top: DeviceNumber) -> host::Result<Self> {
        let base = LoopDevice::open(top)?.map_or(Base::Mounted(top), Base::Loop);
        Ok(Self { base, top })
    }

    pub(crate) fn top(&self) -> DeviceNumber {
        self.top
    }

    pub(crate) fn loop_device(&self) -> Option<&LoopDevice> {
        match &self.base {
            Base::Loop(device) => Some(device),
            Base::LogicalVolume { .. } | Base::Mounted(_) => None,
        }
    }

    /// Makes each device as large as the storage under it has become. LVM does this itself for a logical volume.
    pub(crate) fn follow_growth(&self) -> host::Result<()> {
        self.loop_device().map_or(Ok(()), LoopDevice::follow_growth)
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
