//! Read-only holds beneath the bind, whose own flag a container runtime sets anew.

use std::{fs, io::ErrorKind, path::Path};

use api::{local_volume::Filesystem, names::raw_staging_path};
use lab::{Cmd, in_guest, isolated};
use mountwright_engine::Staging;

use crate::{Rig, sh};

/// Writes through a copy of the mount whose flag is cleared, as in a container that omits `readOnly`.
fn write_as_a_container(target: &Path) -> std::io::Result<()> {
    let copy = target.with_extension("container");
    sh(&format!("mount --mkdir --bind {} {1}; mount -o remount,bind,rw {1}", target.display(), copy.display()));
    let written = fs::write(copy.join("kept"), "overwritten");
    sh(&format!("umount {}", copy.display()));
    written
}

#[test]
fn a_read_only_volume_stays_so_when_the_binds_flag_is_cleared() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let writable = rig.volume_with_data("a");
        let target = dir.join("pod");
        let staging = rig.staging("a", &["ro"]);
        // First over a mount that was staged writable, then by itself.
        for _ in 0..2 {
            rig.engine.publish(&staging, &target, false).unwrap();
            assert_eq!(write_as_a_container(&target).unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
            assert_eq!(fs::read_to_string(target.join("kept")).unwrap(), "a");
            assert_eq!(rig.engine.inspect(&staging.id, &target).unwrap().fault, None);
            let refused = rig.engine.publish(&writable, &dir.join("writer"), false).unwrap_err();
            assert!(refused.to_string().contains("read-only"), "{refused}");
            rig.engine.unpublish(&staging.id, &target).unwrap();
            rig.unstage(&staging);
        }
    });
}

#[test]
fn a_volume_that_a_share_has_mounted_becomes_read_only_there_too_and_counts_as_sound() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let share = rig.volume_with_data("a");
        let staging = Staging { point: dir.join("for-pods"), ..rig.staging("a", &["ro"]) };
        rig.engine.stage(&staging).unwrap();
        assert_eq!(write_as_a_container(&share.point).unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
        assert_eq!(rig.engine.inspect(&share.id, &share.point).unwrap().fault, None);
    });
}

fn a_raw_reader_cannot_write_beside_a_writer(rig: &Rig) {
    let kubelet = rig.dir.join("kubelet");
    let point = kubelet.join(raw_staging_path("raw"));
    let staging = Staging { filesystem: Filesystem::Raw, point, ..rig.staging("raw", &[]) };
    let writer = kubelet.join("writer");
    let reader = kubelet.join("reader");
    let write = |device: &Path, text: &str| {
        let script = format!("echo {text} | dd of={} conv=fsync status=none", device.display());
        Cmd::new("sh").args(["-c", &script]).run().is_ok()
    };
    let shape = |device: &Path| sh(&format!("blockdev --getss --getsize64 {}", device.display()));
    fs::create_dir_all(&staging.point).unwrap();
    rig.create("raw", "none", 8).unwrap();
    rig.engine.publish(&staging, &writer, false).unwrap();
    assert!(rig.engine.publish(&staging, &reader, true).unwrap());
    assert!(!rig.engine.publish(&staging, &reader, true).unwrap());

    let written = [write(&writer, "mine"), write(&reader, "theirs")];
    let read = sh(&format!("head -1 {}", reader.display()));
    rig.grow("raw", "none", 16).unwrap();
    let shapes = [shape(&reader), shape(&writer)];
    rig.engine.unpublish(&staging.id, &writer).unwrap();
    let unstaged_under_the_reader = rig.engine.unstage_if_idle(&staging.id, staging.id.as_str(), &kubelet).unwrap();
    rig.erase_raw(&staging, &reader.display().to_string());

    assert_eq!((written, read.as_str()), ([true, false], "mine"));
    assert_eq!(shapes[0], shapes[1]);
    assert!(!unstaged_under_the_reader);
}

#[test]
fn a_read_only_raw_volume_of_a_file_pool_refuses_writes() {
    isolated(|dir| a_raw_reader_cannot_write_beside_a_writer(&Rig::with_sectors(dir, 4096)));
}

#[test]
#[ignore = "wide"]
fn a_read_only_raw_logical_volume_refuses_writes() {
    in_guest(|dir| a_raw_reader_cannot_write_beside_a_writer(&Rig::on_lvm(dir, "vg", &["/dev/scratch0"])));
}
