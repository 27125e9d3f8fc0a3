//! Zeroing logical volumes. The work is cut into slices, and a tag keeps its progress, so it holds
//! no lock for long, can be called off, and goes on after a crash.

use std::time::{Duration, Instant};

use api::VolumeId;
use host::{
    block::Exclusive,
    lvm::{LogicalVolume, Lvm},
    mountinfo,
};

use super::tags::{self, ZEROED};
use crate::{Error, host_path};

/// Begins the name of a volume that has been ended. Its space stays taken until it is wiped.
const ENDED: &str = "mountwright-erasing-";
/// Long enough that writing the tag costs little, short enough that nobody waits long for a lock.
const SLICE: Duration = Duration::from_secs(5);
/// A slow disk writes this in a fraction of a slice.
const STEP: u64 = 32 << 20;

/// Zeroes the volume, or returns [`Error::Unfinished`] after a slice of that.
pub(super) fn zero(lvm: &Lvm, volume: &LogicalVolume) -> Result<(), Error> {
    let noted = tags::value(&volume.tags, ZEROED);
    let mut done = noted.and_then(|text| text.parse().ok()).unwrap_or(0);
    let (device, started) = (Exclusive::new(&lvm.active(volume)?.open()?.0)?, Instant::now());
    while done < volume.size && started.elapsed() < SLICE {
        let end = volume.size.min(done + STEP);
        device.zero(done..end)?;
        done = end;
    }
    device.flush()?;
    if done >= volume.size {
        return Ok(());
    }
    let note = std::iter::once(format!("--addtag={}", tags::tag(ZEROED, done)));
    change(lvm, volume, note.chain(forget_progress(volume)))?;
    Err(Error::Unfinished { percent: done * 100 / volume.size })
}

/// The options of `lvchange` that drop the note of progress.
pub(super) fn forget_progress(volume: &LogicalVolume) -> Option<String> {
    tags::value(&volume.tags, ZEROED).map(|noted| format!("--deltag={}", tags::tag(ZEROED, noted)))
}

pub(super) fn change(
    lvm: &Lvm,
    volume: &LogicalVolume,
    options: impl IntoIterator<Item = String>,
) -> Result<(), Error> {
    let words: Vec<String> = std::iter::once("lvchange".into()).chain(options).chain([volume.full_name()]).collect();
    if words.len() > 2 {
        lvm.run(&words.iter().map(String::as_str).collect::<Vec<_>>())?;
    }
    Ok(())
}

pub(super) fn is_ended(volume: &LogicalVolume) -> bool {
    volume.name.starts_with(ENDED)
}

/// Fails if the volume has a snapshot, is open, or has its node bound somewhere for a pod to open.
pub(super) fn ensure_unused(volume: &LogicalVolume) -> Result<(), Error> {
    if volume.has_snapshots() {
        return Err(Error::Unusable(format!(
            "{} has a snapshot, which would go with it; remove that first",
            volume.full_name()
        )));
    }
    let Some(device) = volume.device() else { return Ok(()) };
    let inner_path = std::path::Path::new("/").join(device.kernel_name()?);
    let bound = mountinfo::read()?.iter().any(|mount| mount.filesystem == "devtmpfs" && mount.root == inner_path);
    if volume.is_open() || bound { Err(Error::InUse { device: device.node()? }) } else { Ok(()) }
}

/// The point of no return: once renamed, the volume is never mounted again, only wiped.
pub(crate) fn end(lvm: &Lvm, volume: &LogicalVolume, id: &VolumeId) -> Result<(), Error> {
    ensure_unused(volume)?;
    let missing = tags::identity(id).into_iter().filter(|tag| !volume.tags.contains(tag));
    change(lvm, volume, missing.map(|tag| format!("--addtag={tag}")).chain(forget_progress(volume)))?;
    Ok(lvm.run(&["lvrename", &volume.full_name(), &format!("{}/{ENDED}{}", volume.group, volume.uuid())])?)
}

/// Wipes and removes the ended volumes with this id, in every group.
pub(crate) fn scrub(lvm: &Lvm, id: &VolumeId) -> Result<(), Error> {
    let tagged = lvm.volumes_tagged(&tags::tag("id", id))?;
    for volume in tagged.iter().filter(|volume| is_ended(volume) && tags::owner(volume).is_some()) {
        // The old tool's boot script would mount it again.
        change(
            lvm,
            volume,
            volume.tags.iter().find(|tag| *tag == host_path::TAG).map(|tag| format!("--deltag={tag}")),
        )?;
        zero(lvm, volume)?;
        remove(lvm, volume)?;
    }
    Ok(())
}

/// LVM itself refuses a volume that is open.
pub(super) fn remove(lvm: &Lvm, volume: &LogicalVolume) -> host::Result<()> {
    lvm.run(&["lvremove", "--yes", &volume.full_name()])
}
