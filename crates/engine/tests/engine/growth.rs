//! Growth and raw volumes, with the same expectations of every kind of pool. They run in a guest,
//! because growing ext4 takes a capability that a container may lack.

use std::fs;

use api::{Bytes, local_volume::Filesystem};
use lab::in_guest;
use mountwright_engine::{Error, Staging};

use crate::{Rig, id, sh};

impl Rig {
    pub fn grow(&self, name: &str, filesystem: &str, mib: u64) -> Result<Bytes, Error> {
        self.engine.grow(&id(name), &self.spec(filesystem, mib), &self.pool)
    }

    /// Makes a raw volume, and publishes it at the path that is returned.
    pub fn raw_volume(&self, name: &str, mib: u64) -> (Staging, String) {
        self.create(name, "none", mib).unwrap();
        let staging = Staging { filesystem: Filesystem::Raw, ..self.staging(name, &[]) };
        let target = self.dir.join(format!("{name}-device"));
        assert!(self.engine.publish(&staging, &target, false).unwrap());
        (staging, target.display().to_string())
    }

    pub fn erase_raw(&self, staging: &Staging, target: &str) {
        self.engine.unpublish(&staging.id, target.as_ref()).unwrap();
        self.engine.unstage(&staging.id, &staging.point).unwrap();
        assert!(!fs::exists(target).unwrap() && fs::read_dir(&staging.point).unwrap().next().is_none());
        lab::wait_for("the erasure", || Ok(Some(self.engine.erase(&staging.id, &staging.location)?))).unwrap();
    }
}

pub fn assert_zeros(device: &str, skip_mib: u64, mib: u64) {
    assert_eq!(sh(&format!("blockdev --getsize64 {device}")), ((skip_mib + mib) << 20).to_string());
    sh(&format!("cmp -i {skip_mib}M -n {mib}M {device} /dev/zero"));
}

fn filesystems_grow_mounted_or_not(rig: &Rig) {
    for (filesystem, sizes) in [("ext4", [16, 64, 128]), ("xfs", [300, 400, 500])] {
        rig.create(filesystem, filesystem, sizes[0]).unwrap();
        let staging = rig.staging(filesystem, &[]);
        let total = || host::filesystem::usage(&staging.point).unwrap().bytes.total >> 20;
        rig.engine.stage(&staging).unwrap();
        fs::write(staging.point.join("kept"), "x").unwrap();
        let before = total();
        assert_eq!(rig.grow(filesystem, filesystem, sizes[1]).unwrap(), Bytes::mib(sizes[1]));
        assert!(total() - before >= (sizes[1] - sizes[0]) * 9 / 10, "{filesystem} went from {before} to {}", total());

        rig.engine.unstage(&staging.id, &staging.point).unwrap();
        assert!(matches!(rig.grow(filesystem, filesystem, 100_000), Err(Error::NoSpace { .. })));
        assert_eq!(rig.grow(filesystem, filesystem, sizes[2]).unwrap(), Bytes::mib(sizes[2]));
        assert_eq!(rig.engine.check(&staging.id, &rig.spec(filesystem, sizes[2])).unwrap(), Bytes::mib(sizes[2]));
        rig.engine.stage(&staging).unwrap();
        assert!(total() - before >= (sizes[2] - sizes[0]) * 9 / 10, "{filesystem} went from {before} to {}", total());
        assert_eq!(sh(&format!("ls -A {}", staging.point.display())), "kept");
    }
}

fn a_raw_volume_grows_with_zeros_and_stays_until_it_is_unstaged(rig: &Rig) {
    let (staging, device) = rig.raw_volume("raw", 8);
    assert_zeros(&device, 0, 8);
    sh(&format!("echo mine | dd of={device} conv=fsync status=none"));
    assert!(!rig.engine.publish(&staging, device.as_ref(), false).unwrap());
    assert_eq!(rig.grow("raw", "none", 24).unwrap(), Bytes::mib(24));
    assert_eq!(sh(&format!("head -1 {device}")), "mine");
    assert_zeros(&device, 1, 23);
    assert_eq!(rig.engine.inspect(&staging.id, device.as_ref()).unwrap().device_size, Some(24 << 20));
    assert!(matches!(rig.engine.erase(&staging.id, &staging.location), Err(Error::InUse { .. })));
    rig.erase_raw(&staging, &device);
}

#[test]
fn volumes_grow_in_a_file_pool() {
    in_guest(|dir| {
        let rig = Rig::new(dir);
        a_raw_volume_grows_with_zeros_and_stays_until_it_is_unstaged(&rig);
        assert_eq!(rig.files(), "");

        // The next user of a loop device's number must get discards again.
        let staging = rig.volume_with_data("a");
        let queue = sh(&format!("echo /sys/block/$(basename $(findmnt -no SOURCE {}))/queue", staging.point.display()));
        assert_eq!(sh(&format!("cat {queue}/discard_max_bytes")), "0");
        rig.unstage(&staging);
        assert!(!fs::exists(queue).unwrap());
        filesystems_grow_mounted_or_not(&rig);
    });
}

#[test]
fn volumes_grow_in_a_thick_pool_beside_udev() {
    in_guest(|dir| {
        lab::guest::start_udev();
        // What others left on the disk must not show either.
        sh("yes old | dd of=/dev/scratch0 bs=1M seek=1 count=40 iflag=fullblock status=none");
        let rig = Rig::on_lvm(dir, "vg", &["/dev/scratch0"]);
        a_raw_volume_grows_with_zeros_and_stays_until_it_is_unstaged(&rig);
        sh("udevadm settle");
        assert_eq!(sh("lvs --noheadings; find /dev/mapper /dev/vg -name '*vg*' -not -type d 2>/dev/null || true"), "");
        filesystems_grow_mounted_or_not(&rig);
    });
}

#[test]
#[ignore = "wide"]
fn volumes_grow_in_a_thin_pool() {
    in_guest(|dir| {
        let rig = Rig::on_lvm(dir, "vg/thin", &["/dev/scratch0"]);
        a_raw_volume_grows_with_zeros_and_stays_until_it_is_unstaged(&rig);
        filesystems_grow_mounted_or_not(&rig);
    });
}
