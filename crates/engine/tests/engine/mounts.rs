use std::{fs, io::ErrorKind};

use lab::isolated;
use mountwright_engine::Error;

use crate::{Rig, sh};

#[test]
fn every_step_can_be_repeated_and_leaves_nothing() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        let target = dir.join("kubelet/pod with space");
        assert!(!rig.engine.stage(&staging).unwrap());
        assert!(rig.engine.publish(&staging, &target, false).unwrap());
        assert!(!rig.engine.publish(&staging, &target, false).unwrap());
        assert!(matches!(rig.engine.publish(&staging, &target, true), Err(Error::Occupied(_))));
        assert_eq!(fs::read_to_string(target.join("kept")).unwrap(), "a");

        assert!(rig.engine.unpublish(&staging.id, &target).unwrap());
        assert!(!rig.engine.unpublish(&staging.id, &target).unwrap());
        rig.unstage(&staging);
        assert!(!rig.engine.unstage(&staging.id, &staging.point).unwrap());
        assert_eq!(sh(&format!("cd {}; find kubelet | xargs", dir.display())), "kubelet kubelet/a");
    });
}

#[test]
fn direct_io_holds_on_both_sizes_of_sector() {
    isolated(|dir| {
        for sector in [512, 4096] {
            let dir = dir.join(sector.to_string());
            fs::create_dir(&dir).unwrap();
            let rig = Rig::with_sectors(&dir, sector);
            rig.volume_with_data("a");
            let found = rig.loop_devices("a");
            assert!(["1 4096".into(), format!("1 {sector}")].contains(&found), "{found}");
        }
    });
}

#[test]
fn a_read_only_pod_shares_a_volume_with_a_writer() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 16).unwrap();
        let staging = rig.staging("a", &["noatime,nodev", "commit=17"]);
        let reader = dir.join("reader");
        let writer = dir.join("writer");
        rig.engine.publish(&staging, &reader, true).unwrap();
        rig.engine.publish(&staging, &writer, false).unwrap();
        fs::write(writer.join("f"), "x").unwrap();
        assert_eq!(fs::write(reader.join("f"), "y").unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
        let options = sh(&format!("findmnt -no OPTIONS {}", reader.display()));
        assert!(options.starts_with("ro,nodev,noatime") && options.contains("commit=17"), "{options}");
        assert_eq!(rig.engine.inspect(&staging.id, &reader).unwrap().fault, None);
    });
}

#[test]
fn publishing_never_binds_the_bare_directory_or_attaches_twice() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        let first = dir.join("first");
        let second = dir.join("second");
        rig.engine.publish(&staging, &first, false).unwrap();
        sh(&format!("umount {}", staging.point.display()));
        rig.engine.publish(&staging, &second, false).unwrap();
        assert_eq!(fs::read_to_string(second.join("kept")).unwrap(), "a");
        assert_eq!(rig.loop_devices("a").split(' ').count(), 2);
    });
}

#[test]
fn staging_never_makes_or_formats_a_volume() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        assert!(matches!(rig.engine.stage(&rig.staging("absent", &[])), Err(Error::Missing(_))));
        rig.create("blank", "ext4", 16).unwrap();
        let image = rig.file("blank.img");
        fs::write(&image, vec![0; 16 << 20]).unwrap();
        assert!(rig.engine.stage(&rig.staging("blank", &[])).is_err());
        assert!(fs::read(image).unwrap().iter().all(|byte| *byte == 0));
        assert_eq!(rig.files(), "blank.img blank.json");
    });
}

#[test]
fn a_bad_mount_option_is_named() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 16).unwrap();
        let staging = rig.staging("a", &["noatime", "sparkle"]);
        assert!(rig.engine.stage(&staging).unwrap_err().to_string().contains("sparkle"));
        rig.unstage(&staging);
    });
}

#[test]
fn files_in_a_bare_mount_point_are_never_deleted() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let target = dir.join("pod");
        fs::create_dir(&target).unwrap();
        fs::write(target.join("stray"), "x").unwrap();
        assert!(rig.engine.unpublish(&crate::id("a"), &target).is_err());
        assert!(target.join("stray").exists());
    });
}

#[test]
fn inspection_reports_usage_and_each_kind_of_fault() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("sound");
        let used = || rig.engine.inspect(&staging.id, &staging.point).unwrap().usage.unwrap().bytes.used;
        let before = used();
        sh(&format!("cd {}; head -c 8M /dev/zero > f; sync -f .", staging.point.display()));
        assert_eq!((used() - before) >> 20, 8);

        for (name, filesystem, accident, expected) in [
            ("deleted", "ext4", "rm $image", "has been deleted"),
            ("unmounted", "ext4", "umount $point", "has been unmounted"),
            (
                "damaged",
                "ext4",
                "echo test > /sys/fs/ext4/$(basename $(findmnt -no SOURCE $point))/trigger_fs_error",
                "the filesystem has",
            ),
            ("shut-down", "xfs", "xfs_io -x -c shutdown $point", "does not answer"),
        ] {
            rig.create(name, filesystem, if filesystem == "xfs" { 300 } else { 16 }).unwrap();
            let staging = rig.staging(name, &[]);
            rig.engine.stage(&staging).unwrap();
            sh(&format!("image={}.img point={}; {accident}", rig.file(name).display(), staging.point.display()));
            let fault = lab::wait_for(name, || Ok(rig.engine.inspect(&staging.id, &staging.point)?.fault)).unwrap();
            assert!(fault.cause.contains(expected), "{name}: {fault}");
            rig.engine.unstage(&staging.id, &staging.point).unwrap();
        }
    });
}
