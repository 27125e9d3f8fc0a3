//! Zeroing logical volumes. The work is cut into slices, and a tag keeps its progress, so it holds
//! no lock for long, can be called off, and goes on after a crash.

use std::time::{Duration, Instant};

use host::{
    block::{self, Exclusive},
    lvm::{LogicalVolume, Lvm},
};
use values::VolumeId;

use super::tags::{self, LOCAL_LVM_PROVISIONER, ZEROED};
use crate::{Error, Refusal};

/// Begins the name of a volume whose erasure has begun. Its space stays taken until it is wiped.
const ERASING: &str = "mountwright-erasing-";
/// Long enough that writing the tag costs little, short enough that nobody waits long for a lock.
pub(crate) const SLICE: Duration = Duration::from_secs(5);
/// A slow disk writes this many bytes in a fraction of a slice.
const STEP: u64 = 32 << 20;

/// Zeroes the volume, or returns [`Error::Unfinished`] after one slice of the work.
pub(super) fn zero(lvm: &Lvm, volume: &LogicalVolume) -> Result<(), Error> {
    let mut done = tags::value(&volume.tags, ZEROED).and_then(|text| text.parse().ok()).unwrap_or(0);
    let device = Exclusive::new(&lvm.active(volume)?.open()?.0)?;
    let started = Instant::now();
    while done < volume.size && started.elapsed() < SLICE {
        let end = volume.size.min(done + STEP);
        device.zero(done..end)?;
        done = end;
    }
    device.flush()?;
    if done >= volume.size {
        return Ok(());
    }
    let mut options = vec![tags::add(tags::tag(ZEROED, done))];
    options.extend(forget_progress(volume));
    lvm.change(volume, &options)?;
    Err(Error::Unfinished { work: "zeroing the volume", percent: done * 100 / volume.size })
}

/// The option of `lvchange` that deletes the tag with the progress, if the volume has one.
pub(super) fn forget_progress(volume: &LogicalVolume) -> Option<String> {
    tags::value(&volume.tags, ZEROED).map(|done| tags::delete(tags::tag(ZEROED, done)))
}

pub(super) fn is_erasing(volume: &LogicalVolume) -> bool {
    volume.name.starts_with(ERASING)
}

/// Fails if the volume has a snapshot, is open, or has its device node bound somewhere for a pod to open.
pub(super) fn ensure_unused(volume: &LogicalVolume) -> Result<(), Error> {
    if volume.has_snapshots() {
        return Err(Refusal::HasSnapshot { volume: volume.full_name() }.into());
    }
    let Some(device) = volume.device() else { return Ok(()) };
    if volume.is_open() || block::is_bound(device)? { Err(Error::InUse { device: device.node()? }) } else { Ok(()) }
}

/// The point of no return: once renamed, the volume is never mounted again, only wiped.
pub(crate) fn begin_erasing(lvm: &Lvm, volume: &LogicalVolume, id: &VolumeId) -> Result<(), Error> {
    ensure_unused(volume)?;
    // A volume of local-lvm-provisioner lacks the tags by which `finish_erasing` finds it.
    let missing = tags::identity(id).into_iter().filter(|tag| !volume.tags.contains(tag));
    let mut options: Vec<String> = missing.map(tags::add).collect();
    options.extend(forget_progress(volume));
    lvm.change(volume, &options)?;
    let new_name = format!("{}/{ERASING}{}", volume.group, volume.uuid());
    Ok(lvm.run(&["lvrename", &volume.full_name(), &new_name])?)
}

/// Wipes and removes each logical volume with this id whose erasure has begun, in every group.
pub(crate) fn finish_erasing(lvm: &Lvm, id: &VolumeId) -> Result<(), Error> {
    let tagged = lvm.volumes_tagged(&tags::tag("id", id))?;
    for volume in tagged.iter().filter(|volume| is_erasing(volume) && tags::owner(volume).is_some()) {
        // With this tag, local-lvm-provisioner's boot script would mount the volume again.
        if volume.tags.iter().any(|tag| tag == LOCAL_LVM_PROVISIONER) {
            lvm.change(volume, &[tags::delete(LOCAL_LVM_PROVISIONER)])?;
        }
        zero(lvm, volume)?;
        lvm.remove(volume)?;
    }
    Ok(())
}
