//! How full and how sound a mounted volume is. An inspection changes nothing, and has a lock of its own
//! because it can hang with the filesystem.

use std::path::Path;

use host::{
    block,
    filesystem::{self, Usage},
    loop_device::LoopDevice,
};
use values::{Problem, VolumeId, volume::reason};

use crate::{Engine, Error, views};

#[derive(Debug, Default)]
pub struct Health {
    pub usage: Option<Usage>,
    /// Only for a raw volume, which has no usage.
    pub device_size: Option<u64>,
    pub fault: Option<Problem>,
}

impl Engine {
    pub fn inspect(&self, id: &VolumeId, point: &Path) -> Result<Health, Error> {
        let _inspection = self.inspection_locks.lock(id)?;
        let mut health = Health::default();
        let Some(found) = block::mounted_at(point)? else {
            if !point.exists() {
                return Err(Error::NothingAt(point.to_owned()));
            }
            health.fault = fault(format!("the volume has been unmounted from {}", point.display()), "recreate the pod");
            return Ok(health);
        };

        if found.is_raw {
            health.device_size = Some(block::size(found.device)?);
        } else {
            if let Some(what) = filesystem::fault(&found.mount) {
                let cure = "read the node's kernel log, stop the pods and the NFS shares that use the volume, \
                            and repair it as docs/volumes.md says";
                health.fault = fault(format!("the filesystem {what}"), cure);
            }
            health.usage = filesystem::usage(point).ok();
        }

        let origin = if found.is_raw { views::origin(found.device)? } else { found.device };
        if let Some(device) = LoopDevice::open(origin)?
            && device.lost_its_file()?
        {
            health.fault = fault("the volume's image has been deleted", "copy the data out now, before the pod stops");
        }
        Ok(health)
    }
}

fn fault(cause: impl Into<String>, cure: &str) -> Option<Problem> {
    Some(Problem::new(reason::FAILED, cause).with_cure(cure))
}
