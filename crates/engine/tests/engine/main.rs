//! The engine on real kernels: loop devices, LVM, ext4 and XFS. Each test has its own mount namespace
//! or its own guest, and its own disks.

mod copies;
mod crashes;
mod disks;
mod faults;
mod features;
mod formats;
mod growth;
mod lvm;
mod mounts;
mod read_only;
mod repair;
mod sectors;
mod storage;
mod transfers;

use std::{
    fs,
    path::{Path, PathBuf},
};

use api::{Bytes, VolumeId, local_volume::Location, storage_node::NodePool, storage_pool::Reserve};
use host::mount_options::MountOptions;
use lab::Cmd;
use mountwright_engine::{Engine, Error, Staging, VolumeSpec};
use serde_json::{from_value, json};

fn sh(script: &str) -> String {
    Cmd::new("sh").args(["-ec", script]).run().unwrap().trim().to_owned()
}

fn id(name: &str) -> VolumeId {
    name.parse().unwrap()
}

const MORTAL_ENGINE: &str = env!("CARGO_BIN_EXE_mortal_engine");

fn new_engine(dir: &Path) -> Engine {
    Engine::new(Path::new("/"), &dir.join("home")).unwrap().with_guard_program(Path::new(MORTAL_ENGINE))
}

/// A node whose pool lies on a disk of 1 GiB.
struct Rig {
    dir: PathBuf,
    engine: Engine,
    pool: NodePool,
}

impl Rig {
    fn new(dir: &Path) -> Self {
        Self::with_sectors(dir, 512)
    }

    fn with_sectors(dir: &Path, sector: u32) -> Self {
        Self::on_disk(dir, "mkfs.ext4 -q -m0 -b4096", sector)
    }

    fn on_disk(dir: &Path, mkfs: &str, sector: u32) -> Self {
        // Once it is mounted, detaching makes the device go with the mount.
        sh(&format!(
            "cd {}; mkdir disk kubelet; truncate -s 1G disk.raw; {mkfs} disk.raw
             device=$(losetup --find --show --sector-size {sector} disk.raw)
             trap 'losetup -d $device' EXIT; mount $device disk",
            dir.display()
        ));
        let location = Location::Directory(format!("{}/disk/pool", dir.display()));
        let pool = NodePool { reserve: Some(Reserve::Percent(0)), ..NodePool::new("p", location) };
        let engine = new_engine(dir);
        engine.scan(&pool, false).unwrap();
        Self { dir: dir.into(), engine, pool }
    }

    fn spec(&self, filesystem: &str, mib: u64) -> VolumeSpec {
        let claim = json!({"namespace": "team", "name": "data", "uid": "1", "storageClassName": "", "accessModes": ["ReadWriteMany"]});
        VolumeSpec {
            pool: "p".into(),
            location: self.pool.location.clone(),
            size: Bytes::mib(mib),
            filesystem: from_value(json!(filesystem)).unwrap(),
            root: Default::default(),
            claim: from_value(claim).unwrap(),
            source: None,
            standby: false,
            succession: None,
        }
    }

    fn create(&self, name: &str, filesystem: &str, mib: u64) -> Result<bool, Error> {
        self.engine.create(&id(name), "first", &self.spec(filesystem, mib), &self.pool)
    }

    fn staging(&self, name: &str, options: &[&str]) -> Staging {
        let location = self.pool.location.clone();
        let point = self.dir.join("kubelet").join(name);
        Staging { id: id(name), location, filesystem: Default::default(), options: MountOptions::parse(options), point }
    }

    /// Makes a volume, stages it, and writes the file `kept` to it.
    fn volume_with_data(&self, name: &str) -> Staging {
        self.create(name, "ext4", 32).unwrap();
        let staging = self.staging(name, &[]);
        self.engine.stage(&staging).unwrap();
        fs::write(staging.point.join("kept"), name).unwrap();
        staging
    }

    fn unstage(&self, staging: &Staging) {
        self.engine.unstage(&staging.id, &staging.point).unwrap();
        self.await_detached(staging.id.as_str());
    }

    /// A loop device goes only when no other test is looking at it.
    fn await_detached(&self, name: &str) {
        lab::wait_until("the loop device to go", || Ok(self.loop_devices(name).is_empty())).unwrap();
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.join("disk/pool/volumes").join(name)
    }

    fn files(&self) -> String {
        sh(&format!("ls -A {} | xargs", self.file("").display()))
    }

    /// For each of the volume's loop devices: whether it uses direct I/O, and its sector size.
    fn loop_devices(&self, name: &str) -> String {
        sh(&format!("losetup -nO DIO,LOG-SEC -j {}.img | xargs", self.file(name).display()))
    }
}
