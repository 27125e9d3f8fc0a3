//! A volume keeps its sector size, whatever disk or kernel it comes to.

use std::{fs, path::Path};

use api::local_volume::Filesystem;
use lab::{in_guest, isolated};
use mountwright_engine::Staging;
use serde_json::Value;

use crate::{Rig, id, sh};

/// A node whose disk has small sectors, and one whose disk has large ones.
pub fn two_nodes(dir: &Path) -> [Rig; 2] {
    [512, 4096].map(|sector| {
        let dir = dir.join(sector.to_string());
        fs::create_dir(&dir).unwrap();
        Rig::with_sectors(&dir, sector)
    })
}

impl Rig {
    fn copy_volume_to(&self, name: &str, other: &Rig) {
        sh(&format!("cp {}.* {}", self.file(name).display(), other.file("").display()));
    }

    /// Leaves the record as release 0.1 wrote it.
    fn forget_sector_size(&self, name: &str) {
        let file = self.file(&format!("{name}.json"));
        let mut record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        record.as_object_mut().unwrap().remove("sectorSize");
        fs::write(file, record.to_string()).unwrap();
    }

    /// What a pod that starts now finds.
    pub fn sector_size(&self, name: &str, filesystem: Filesystem) -> String {
        let staging = Staging { filesystem, ..self.staging(name, &[]) };
        self.engine.stage(&staging).unwrap();
        let found = self.loop_devices(name);
        self.unstage(&staging);
        found.rsplit(' ').next().unwrap().to_owned()
    }
}

#[test]
fn a_volume_keeps_its_sector_size_on_another_disk() {
    isolated(|dir| {
        let [small, large] = two_nodes(dir);
        for (from, to, name, filesystem) in [
            (&small, &large, "a", Filesystem::Raw),
            (&large, &small, "b", Filesystem::Raw),
            (&small, &large, "c", Filesystem::Ext4),
        ] {
            from.create(name, filesystem.name(), 16).unwrap();
            let first = from.sector_size(name, filesystem);
            from.copy_volume_to(name, to);
            assert_eq!(to.sector_size(name, filesystem), first, "{name}");
        }
    });
}

#[test]
fn an_old_volume_keeps_the_sector_size_of_its_attached_device() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "none", 16).unwrap();
        rig.forget_sector_size("a");
        // As a kernel before 6.1 had it.
        let attach = format!("losetup --find --show --sector-size 4096 {}", rig.file("a.img").display());
        let device = lab::wait_for("a loop device", || lab::Cmd::new("sh").args(["-c", &attach]).run().map(Some));
        let checked = rig.engine.check(&id("a"), &rig.spec("none", 16));
        sh(&format!("losetup --detach {}", device.unwrap()));
        checked.unwrap();
        rig.await_detached("a");
        assert_eq!(rig.sector_size("a", Filesystem::Raw), "4096");
    });
}

#[test]
fn an_old_volume_gets_the_sector_size_that_its_content_shows() {
    isolated(|dir| {
        let [small, large] = two_nodes(dir);
        let write =
            |text: &str, at: u32| format!("printf '{text}' | dd of=$image bs=1 seek={at} conv=notrunc status=none");
        for (rig, name, mib, content, expected) in [
            (&large, "xfs", 300, "mkfs.xfs -qK -s size=512 $image".into(), "512"),
            (&small, "ours", 300, "mkfs.xfs -qK -s size=4096 $image".into(), "512"),
            (&large, "ext4", 16, "mkfs.ext4 -q -b 1024 -E nodiscard $image".into(), "512"),
            (&large, "gpt", 16, write("EFI PART", 512), "512"),
            (&small, "gpt", 16, write("EFI PART", 4096), "4096"),
        ] {
            rig.create(name, "none", mib).unwrap();
            rig.forget_sector_size(name);
            sh(&format!("image={}.img; {content}", rig.file(name).display()));
            assert_eq!(rig.sector_size(name, Filesystem::Raw), expected, "{name}");
        }
        let (_, device) = large.raw_volume("xfs", 300);
        let mounted = lab::Cmd::new("mount").args(["--mkdir", &device]).arg(dir.join("inside")).run();
        large.engine.unpublish(&id("xfs"), device.as_ref()).unwrap();
        large.engine.unstage(&id("xfs"), &large.staging("xfs", &[]).point).unwrap();
        mounted.unwrap();
    });
}

#[test]
#[ignore = "wide"]
fn a_raw_logical_volume_does_not_grow_onto_larger_sectors() {
    in_guest(|dir| {
        sh(
            "export DM_DISABLE_UDEV=1; pvcreate -y --setphysicalvolumesize 17m /dev/scratch0; vgcreate vg /dev/scratch0",
        );
        let rig = Rig::on_lvm(dir, "vg", &[]);
        let (_, device) = rig.raw_volume("a", 16);
        sh(&format!(
            "export DM_DISABLE_UDEV=1; cd {}; truncate -s 64M large
             vgextend --config devices/allow_mixed_block_sizes=1 vg $(losetup --find --show --sector-size 4096 large)",
            dir.display()
        ));
        let grown = rig.grow("a", "none", 32);
        assert_eq!(sh(&format!("blockdev --getss {device}")), "512");
        assert!(grown.unwrap_err().to_string().contains("sectors of 4096 bytes"));
    });
}
