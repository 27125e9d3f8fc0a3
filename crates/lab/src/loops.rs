//! Which loop devices are a node's. Loop devices belong to the machine, and nodes use the same
//! paths, so only the backing file's device and inode tell. On a disk image the device is enough.
//! In a plain directory we look for the inode, and note the answer for when the file is deleted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::makedev;
use serde::Deserialize;

use crate::state::{NodeState, State};
use crate::{Cmd, files, wait_until};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoopDevice {
    /// Such as /dev/loop3.
    pub device: PathBuf,
    /// The path as the process that attached the device saw it. Once that process's container is
    /// gone, the kernel only knows the part below the container's mount point.
    pub backing_file: PathBuf,
    pub deleted: bool,
    pub direct_io: bool,
}

/// A row of `losetup --list`.
#[derive(Deserialize)]
struct Attached {
    name: PathBuf,
    #[serde(rename = "back-file")]
    file: Option<String>,
    #[serde(rename = "back-ino")]
    inode: Option<u64>,
    #[serde(rename = "back-maj:min")]
    filesystem: Option<String>,
    dio: bool,
}

/// The device and inode numbers of a file.
type FileId = (u64, u64);

impl Attached {
    fn list(only: Option<&Path>) -> Result<Vec<Self>> {
        Self::ask(Cmd::new("losetup"), only)
    }

    fn ask(losetup: Cmd, only: Option<&Path>) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Table {
            loopdevices: Vec<Attached>,
        }
        let json = losetup
            .args(["--list", "--json", "--output"])
            .arg("NAME,BACK-FILE,BACK-INO,BACK-MAJ:MIN,DIO")
            .args(only)
            .run()?;
        if json.trim().is_empty() {
            return Ok(Vec::new());
        }
        let table: Table = serde_json::from_str(&json).context("cannot parse losetup's list")?;
        Ok(table.loopdevices)
    }

    /// None if the device was detached while losetup looked at it.
    fn backing(&self) -> Option<FileId> {
        let (major, minor) = self.filesystem.as_ref()?.trim().split_once(':')?;
        let device = makedev(major.parse().ok()?, minor.parse().ok()?);
        Some((device, self.inode?))
    }

    /// Whether the backing file is among the node's files, or was when we last looked.
    fn claim(&self, node: &NodeState, present: &HashSet<FileId>) -> Result<bool> {
        let note = self.note(node);
        if note.as_ref().is_some_and(|note| note.exists()) {
            return Ok(true);
        }
        let ours = self.backing().is_some_and(|id| present.contains(&id));
        if ours && let Some(note) = note {
            files::write(&note, "")?;
        }
        Ok(ours)
    }

    /// The devices of device-mapper that are built on it, on a machine that has that.
    fn layers(&self) -> Vec<PathBuf> {
        let holders = Path::new("/sys/block").join(self.name.file_name().unwrap_or_default()).join("holders");
        fs::read_dir(holders)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| Path::new("/dev").join(entry.file_name()))
            .collect()
    }

    /// The file whose existence says that this attachment is the node's.
    fn note(&self, node: &NodeState) -> Option<PathBuf> {
        let name = format!("{}-{}", attachment(&self.name)?, self.inode?);
        Some(node.dir.join("loops").join(name))
    }
}

/// Names one attachment of a device: `diskseq` never repeats while the machine runs.
fn attachment(device: &Path) -> Option<String> {
    let name = device.file_name()?.to_str()?;
    let sys = Path::new("/sys/block").join(name);
    if !sys.join("loop").exists() {
        return None;
    }
    let sequence = fs::read_to_string(sys.join("diskseq")).ok()?;
    Some(format!("{name}-{}", sequence.trim()))
}

fn file_id(path: &Path) -> Option<FileId> {
    let metadata = fs::symlink_metadata(path).ok()?;
    Some((metadata.dev(), metadata.ino()))
}

/// The loop device that is the node's disk.
fn disk(node: &NodeState) -> Result<Vec<Attached>> {
    let Some(image) = file_id(&node.disk_image()) else {
        return Ok(Vec::new());
    };
    let mut devices = Attached::list(None)?;
    devices.retain(|device| device.backing() == Some(image));
    Ok(devices)
}

/// Those of `devices` that are backed by a file on the node's disk.
fn on_disk(node: &NodeState, mut devices: Vec<Attached>) -> Result<Vec<Attached>> {
    if devices.is_empty() {
        return Ok(devices);
    }
    if node.disk_image().exists() {
        let Some(disk) = disk(node)?.pop() else {
            return Ok(Vec::new());
        };
        let filesystem = fs::metadata(disk.name)?.rdev();
        devices.retain(|device| device.backing().is_some_and(|id| id.0 == filesystem));
        return Ok(devices);
    }
    let present = files_of(node);
    let mut ours = Vec::new();
    for device in devices {
        if device.claim(node, &present)? {
            ours.push(device);
        }
    }
    Ok(ours)
}

fn files_of(node: &NodeState) -> HashSet<FileId> {
    let mut found = HashSet::new();
    collect_files(&node.disk(), &mut found);
    found
}

fn collect_files(dir: &Path, found: &mut HashSet<FileId>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let path = entry.path();
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(file_id(&path));
        } else if !path.ends_with("var/lib/containerd") {
            // Image layers are most of a node's files, and none of them backs a loop device.
            collect_files(&path, found);
        }
    }
}

pub(crate) fn of_node(node: &NodeState) -> Result<Vec<LoopDevice>> {
    Ok(on_disk(node, Attached::list(None)?)?.into_iter().map(describe).collect())
}

/// For a guest, whose loop devices are all its own.
pub(crate) fn all_seen_by(losetup: Cmd) -> Result<Vec<LoopDevice>> {
    Ok(Attached::ask(losetup, None)?.into_iter().map(describe).collect())
}

fn describe(attached: Attached) -> LoopDevice {
    let file = attached.file.unwrap_or_default();
    let former = file.strip_suffix(" (deleted)");
    LoopDevice {
        device: attached.name,
        backing_file: former.unwrap_or(&file).into(),
        deleted: former.is_some(),
        direct_io: attached.dio,
    }
}

/// Detaches the devices that are backed by files on the node's disk.
pub(crate) fn release(node: &NodeState) -> Result<()> {
    detach_all(node, || {
        let ours = on_disk(node, Attached::list(None)?)?;
        // Kubelet holds a raw volume by a loop device of its own, on top of the volume's or of a read-only view.
        let second = on_top_of(&ours)?;
        // Their names have that of our loop device, so no other's device can be meant.
        for name in ours.iter().flat_map(Attached::layers).filter_map(|layer| mapped_name(&layer)) {
            Cmd::new("dmsetup").args(["--noudevsync", "remove", "--deferred", &name]).output()?;
        }
        Ok(on_top_of(&second)?.into_iter().chain(second).chain(ours).collect())
    })
}

fn mapped_name(layer: &Path) -> Option<String> {
    let name = fs::read_to_string(Path::new("/sys/block").join(layer.file_name()?).join("dm/name")).ok()?;
    Some(name.trim_end().to_owned()).filter(|name| name.starts_with("mountwright-loop"))
}

fn on_top_of(devices: &[Attached]) -> Result<Vec<Attached>> {
    let paths = devices.iter().flat_map(|device| device.layers().into_iter().chain([device.name.clone()]));
    let nodes = Vec::from_iter(paths.filter_map(|path| file_id(&path)));
    let mut all = Attached::list(None)?;
    all.retain(|device| device.backing().is_some_and(|id| nodes.contains(&id)));
    Ok(all)
}

/// Detaches the device that is the node's disk. Call [`release`] first.
pub(crate) fn release_disk(node: &NodeState) -> Result<()> {
    detach_all(node, || disk(node))
}

fn detach_all(node: &NodeState, list: impl Fn() -> Result<Vec<Attached>>) -> Result<()> {
    wait_until(&format!("{}'s loop devices to detach", node.name), || {
        let devices = list()?;
        for device in &devices {
            // The device may have been freed and given to someone else since we listed it. That
            // cannot happen while we hold it open, so look once more under that protection.
            let _held = File::open(&device.name)?;
            let now = Attached::list(Some(&device.name))?.pop();
            if now.is_some_and(|now| now.backing() == device.backing()) {
                let detach = Cmd::new("losetup").arg("--detach");
                detach.arg(&device.name).run()?;
            }
        }
        Ok(devices.is_empty())
    })
}

/// Notes the owner of each new attachment while its file can still be found.
#[derive(Default)]
pub(crate) struct Watcher {
    /// The kernel's count of device events, which every attachment raises.
    events: String,
    seen: HashSet<String>,
}

impl Watcher {
    pub fn catch_up(&mut self, state: &State) -> Result<()> {
        let events = fs::read_to_string("/sys/kernel/uevent_seqnum")?;
        if std::mem::replace(&mut self.events, events) == self.events {
            return Ok(());
        }
        let fresh: Vec<_> = files::list(Path::new("/sys/block"))
            .iter()
            .filter_map(|entry| Some(Path::new("/dev").join(entry.file_name()?)))
            .filter(|device| attachment(device).is_some_and(|name| self.seen.insert(name)))
            .collect();
        if fresh.is_empty() {
            return Ok(());
        }
        // The files come first: they can vanish, and losetup takes longer to start.
        let disks: Vec<_> = state.nodes().map(|node| (files_of(&node), node)).collect();
        for device in fresh {
            for attached in Attached::list(Some(&device))? {
                for (present, node) in &disks {
                    attached.claim(node, present)?;
                }
            }
        }
        Ok(())
    }
}
