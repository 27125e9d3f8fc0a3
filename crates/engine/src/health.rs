//! How full and how sound a mounted volume is. An inspection changes nothing, and has a lock of its own
//! because it can hang with the filesystem.

use std::path::Path;

use host::{
    block::{self, MountedDevice},
    filesystem::{self, Usage},
    loop_device,
};
use values::{Problem, VolumeId, fsck, volume::reason};

use crate::{Engine, Error, file_pool::image_name, layer, read_only_loops};

#[derive(Debug, Default)]
pub struct Health {
    pub usage: Option<Usage>,
    /// Only for a raw volume, which has no usage.
    pub device_size: Option<u64>,
    pub fault: Option<Problem>,
    /// Nothing is mounted where the volume should be.
    pub is_unmounted: bool,
    /// It is mounted without the layer that it would get now, and that makes a snapshot's pause short.
    pub lacks_layer: bool,
}

impl Engine {
    pub fn inspect(&self, id: &VolumeId, point: &Path) -> Result<Health, Error> {
        let _inspection = self.inspection_locks.lock(id)?;
        let Some(mut found) = block::mounted_at(point)? else {
            if !point.exists() {
                return Err(Error::NothingAt(point.to_owned()));
            }
            let fault = fault(format!("the volume has been unmounted from {}", point.display()), "recreate the pod");
            return Ok(Health { fault, is_unmounted: true, ..Health::default() });
        };
        if found.is_raw {
            found.device = read_only_loops::origin(found.device)?;
        }
        examine(id, &found)
    }
}

/// The same for a mount that has been found already. It reads only what the kernel has in memory.
pub fn examine(id: &VolumeId, found: &MountedDevice) -> Result<Health, Error> {
    let mut health = Health::default();
    if found.is_raw {
        health.device_size = Some(block::size(found.device)?);
    } else {
        health.fault =
            filesystem::fault(&found.mount).and_then(|what| fault(format!("the filesystem {what}"), fsck::cure(id)));
        health.usage = filesystem::usage_of(&found.mount);
    }
    let lowest = layer::base_of(found.device)?.unwrap_or(found.device);
    if loop_device::has_lost_its_file(lowest, &image_name(id))? {
        let cause = "the volume's image has been deleted or renamed";
        health.fault = fault(cause, "give it its name again, or copy the data out now, before the pod stops");
    }
    health.lacks_layer = loop_device::is_loop(found.device) && layer::is_supported();
    Ok(health)
}

fn fault(cause: impl Into<String>, cure: impl Into<String>) -> Option<Problem> {
    Some(Problem::new(reason::FAILED, cause).with_cure(cure))
}
