//! Snapshots and clones, on every kind of pool. Each is judged by what a mount of its copy shows.

mod kills;
mod pools;
mod refusals;
mod writer;

use std::{fs, time::Duration};

use api::{Bytes, VolumeId, local_snapshot::Method, local_volume::Filesystem, storage_node::NodePool};
use mountwright_engine::{Error, Snapshot, SnapshotSpec, Source, Staging, VolumeSpec};
use serde_json::{from_value, json};

use self::writer::Writer;
use crate::{Rig, id, sh};

/// No test is about how fast the machine is.
const AMPLE_PAUSE: Duration = Duration::from_secs(600);

pub fn snapshot_id(name: &str) -> VolumeId {
    VolumeId::for_snapshot(name)
}

fn size_for(filesystem: &str) -> u64 {
    if filesystem == "xfs" { 300 } else { 32 }
}

/// Repeats work that comes in slices. The kernel also lets a device go only a moment after its last user.
#[track_caller]
pub fn finish<T>(mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let attempt = || match work() {
        Err(Error::Unfinished { .. } | Error::InUse { .. }) => Ok(None),
        outcome => Ok(Some(outcome)),
    };
    lab::wait_for("the work to end", attempt).unwrap()
}

impl Rig {
    pub fn source(&self, id: VolumeId, filesystem: &str) -> Source {
        Source {
            id,
            pool: self.pool.clone(),
            filesystem: from_value(json!(filesystem)).unwrap(),
            max_pause: AMPLE_PAUSE,
        }
    }

    /// One step of the snapshot `name` of the volume `a`.
    pub fn step(&self, name: &str, filesystem: &str) -> Result<Snapshot, Error> {
        let spec = SnapshotSpec { volume: self.source(id("a"), filesystem), origin: None };
        self.engine.snapshot(&snapshot_id(name), &self.pool.location, Some(&spec))
    }

    pub fn snapshot(&self, name: &str, filesystem: &str) -> Result<Snapshot, Error> {
        finish(|| self.step(name, filesystem).and_then(|found| found.ensure_whole().map(|()| found)))
    }

    fn copy_spec(&self, source: Source, mib: u64) -> VolumeSpec {
        // As from a class whose filesystem is not the source's.
        let filesystem = if source.filesystem == Filesystem::Raw { "none" } else { "ext4" };
        VolumeSpec { source: Some(source), ..self.spec(filesystem, mib) }
    }

    pub fn copy(&self, name: &str, source: Source, mib: u64) -> Result<bool, Error> {
        let spec = self.copy_spec(source, mib);
        finish(|| self.engine.create(&id(name), "first", &spec, &self.pool))
    }

    /// Stages the volume, and returns the path of its data: a directory, or a device.
    pub fn mount(&self, name: &str, filesystem: &str) -> String {
        let staging = Staging { filesystem: from_value(json!(filesystem)).unwrap(), ..self.staging(name, &[]) };
        self.engine.stage(&staging).unwrap();
        let path = if filesystem == "none" { staging.point.join("device") } else { staging.point };
        path.display().to_string()
    }

    /// Mounts `a` on its bare loop device, as release 0.1 did, so that the test is the same on every kernel.
    fn mount_without_layer(&self) -> String {
        let path = self.staging("a", &[]).point.display().to_string();
        sh(&format!("mkdir -p {path}; mount -o loop {} {path}", self.file("a.img").display()));
        path
    }

    pub fn unmount(&self, name: &str) {
        self.engine.unstage(&id(name), &self.staging(name, &[]).point).unwrap();
    }

    pub fn erase(&self, id: &VolumeId) {
        finish(|| self.engine.erase(id, &self.pool.location)).unwrap();
    }

    /// Makes and stages the volume `a`, and starts writing to it.
    fn busy_volume(&self, filesystem: &str) -> Writer {
        finish(|| self.create("a", filesystem, size_for(filesystem))).unwrap();
        Writer::start(&self.mount("a", filesystem))
    }

    /// Mounts the copy, judges it, and erases it.
    #[track_caller]
    fn assert_copy(&self, name: &str, filesystem: &str, steps: std::ops::RangeInclusive<u64>, mib: u64) {
        let spec = self.spec(filesystem, mib);
        assert_eq!(self.engine.check(&id(name), &spec).unwrap(), Bytes::mib(mib));
        if filesystem != "none" {
            let (outcome, output) = finish(|| self.engine.fsck(&id(name), &spec, api::fsck::Mode::Check)).unwrap();
            assert!(outcome.is_sound(), "{output}");
        }
        let path = self.mount(name, filesystem);
        let found = writer::judge(&path);
        assert!(steps.contains(&found), "{name} has step {found}, and not one of {steps:?}");
        if filesystem == "none" {
            crate::growth::assert_zeros(&path, writer::RAW_MIB, mib - writer::RAW_MIB);
        } else {
            let usable = host::filesystem::usage(path.as_ref()).unwrap().bytes.total >> 20;
            assert!(usable + if filesystem == "xfs" { 70 } else { 10 } >= mib, "{name} has only {usable} MiB");
        }
        self.unmount(name);
        self.erase(&id(name));
    }

    /// No storage, view, note or device is left.
    #[track_caller]
    pub fn assert_nothing_left(&self, pool: &NodePool) {
        for erasing in self.engine.scan(pool, true).unwrap().erasing {
            finish(|| self.engine.wipe(&erasing, &pool.location)).unwrap();
        }
        assert_eq!(self.engine.scan(pool, true).unwrap().volumes, [].into());
        assert_eq!(sh(&format!("cd {}/home; find copies frozen received trackers -type f", self.dir.display())), "");
        if self.file("").exists() {
            assert_eq!(self.files(), "");
        }
        let attached = || sh(&format!("losetup -nO BACK-FILE | grep -F {} || true", self.file("").display()));
        lab::wait_until("the loop devices to go", || Ok(attached().is_empty())).unwrap();
    }
}

/// A snapshot and a clone of a volume that is being written, and a larger volume from the snapshot after the first
/// volume is gone. `method` is how the pool must hold the volume.
fn copies_show_one_instant(rig: &Rig, filesystem: &str, method: Method) {
    let mib = size_for(filesystem);
    let writer = rig.busy_volume(filesystem);
    let before = writer.await_step();
    let first = rig.step("s", filesystem).unwrap();
    let at_the_instant = before..=writer.steps() + 1;
    assert!(first.instant.is_some());
    assert_eq!(first.taking.map(|(method, _)| method), Some(method));
    // It replaces all of its data while the view is open.
    writer.await_step();
    writer.await_step();
    assert_eq!(rig.snapshot("s", filesystem).unwrap().instant, first.instant);

    let before = writer.await_step();
    rig.copy("clone", rig.source(id("a"), filesystem), mib).unwrap();
    let while_cloned = before..=writer.await_step() + 1;
    drop(writer);
    rig.assert_copy("clone", filesystem, while_cloned, mib);
    rig.unmount("a");
    rig.erase(&id("a"));

    rig.copy("larger", rig.source(snapshot_id("s"), filesystem), mib + 64).unwrap();
    rig.erase(&snapshot_id("s"));
    rig.assert_copy("larger", filesystem, at_the_instant, mib + 64);
    rig.assert_nothing_left(&rig.pool);
}

/// Whether the machine's own kernel gives file volumes a layer. A guest's always does.
pub fn has_device_mapper() -> bool {
    fs::exists("/sys/module/dm_snapshot").unwrap()
}
