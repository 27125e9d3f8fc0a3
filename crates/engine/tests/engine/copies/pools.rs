//! The same story on each kind of pool, and what is particular to each.

use std::{fs, path::Path};

use api::{Bytes, local_snapshot::Method};
use lab::{in_guest, isolated};
use mountwright_engine::{CopyFailure, Error, SnapshotState};

use super::{copies_show_one_instant, finish, has_device_mapper, size_for, snapshot_id, writer::Writer};
use crate::{Rig, id, new_engine, sh};

fn or_layer(method: Method) -> Method {
    if has_device_mapper() { Method::DeviceMapper } else { method }
}

/// XFS needs 300 MiB three times over.
fn rig_on(dir: &Path, mkfs: &str) -> Rig {
    Rig::on_disk(dir, &format!("truncate -s 2G disk.raw; {mkfs}"), 512)
}

fn mapped_devices() -> String {
    sh("(dmsetup info -Co name --noheadings; ls /dev/mapper) | grep mountwright- || true")
}

#[test]
fn copies_in_a_file_pool_on_ext4_show_one_instant() {
    isolated(|dir| {
        let rig = rig_on(dir, "mkfs.ext4 -q -m0");
        for filesystem in ["ext4", "xfs"] {
            copies_show_one_instant(&rig, filesystem, or_layer(Method::Freeze));
        }
    });
}

#[test]
fn copies_in_a_file_pool_with_reflinks_show_one_instant() {
    isolated(|dir| {
        for mkfs in ["mkfs.xfs -q", "mkfs.btrfs -q"] {
            let dir = dir.join(&mkfs[5..8]);
            fs::create_dir(&dir).unwrap();
            let rig = rig_on(&dir, mkfs);
            for filesystem in ["ext4", "xfs", "none"] {
                copies_show_one_instant(&rig, filesystem, or_layer(Method::Reflink));
            }
        }
    });
}

#[test]
fn copies_through_the_layer_show_one_instant() {
    in_guest(|dir| {
        let rig = Rig::new(dir);
        for filesystem in ["ext4", "none"] {
            copies_show_one_instant(&rig, filesystem, Method::DeviceMapper);
        }
        assert_eq!(mapped_devices(), "");

        // The view of a tenant's raw image that looks like one of our groups must not be taken for it.
        fs::create_dir(dir.join("lvm")).unwrap();
        let thick = Rig::on_lvm(&dir.join("lvm"), "thick", &["/dev/scratch0"]);
        let (_, device) = rig.raw_volume("a", 8);
        sh(&format!("dd if=/dev/scratch0 of={device} bs=1M count=8 conv=fsync status=none"));
        rig.step("s", "none").unwrap();
        assert!(mapped_devices().contains("-view"));
        assert!(thick.create("more", "ext4", 16).unwrap());
    });
}

#[test]
#[ignore = "wide"]
fn copies_on_lvm_show_one_instant_and_leave_no_data_behind() {
    in_guest(|dir| {
        sh("yes old | dd of=/dev/scratch0 bs=1M seek=1 count=200 iflag=fullblock status=none");
        let thick = Rig::on_lvm(dir, "thick", &["/dev/scratch0"]);
        copies_show_one_instant(&thick, "ext4", Method::DeviceMapper);
        // Each number of the writer's has zeros in it. What was there before has none.
        assert_eq!(sh(r"tail -c +1048577 /dev/scratch0 | head -c 200M | tr -d '\0old\n' | wc -c"), "0");
        let thin = Rig::on_lvm(dir, "vg/thin", &["/dev/scratch1"]);
        copies_show_one_instant(&thin, "ext4", Method::ThinSnapshot);

        // As an lvm leaves it that is killed.
        let writer = thin.busy_volume("ext4");
        sh("dmsetup suspend vg-a");
        thin.engine.check(&id("a"), &thin.spec("ext4", 32)).unwrap();
        writer.await_step();
    });
}

#[test]
#[ignore = "wide"]
fn copies_of_xfs_and_raw_volumes_on_lvm_show_one_instant_beside_udev() {
    in_guest(|dir| {
        lab::guest::start_udev();
        sh("yes old | dd of=/dev/scratch0 bs=1M seek=1 count=300 iflag=fullblock status=none");
        let thick = Rig::on_lvm(dir, "thick", &["/dev/scratch0"]);
        let thin = Rig::on_lvm(dir, "vg/thin", &["/dev/scratch1"]);
        for filesystem in ["none", "xfs"] {
            copies_show_one_instant(&thick, filesystem, Method::DeviceMapper);
            copies_show_one_instant(&thin, filesystem, Method::ThinSnapshot);
        }
    });
}

#[test]
#[ignore = "wide"]
fn a_copy_goes_from_any_kind_of_pool_to_any_other_beside_udev() {
    in_guest(|dir| {
        lab::guest::start_udev();
        sh("yes old | dd of=/dev/scratch0 bs=1M seek=1 count=300 iflag=fullblock status=none");
        let files = rig_on(dir, "mkfs.ext4 -q -m0");
        copies_show_one_instant(&files, "xfs", Method::DeviceMapper);
        let rigs =
            [files, Rig::on_lvm(dir, "thick", &["/dev/scratch0"]), Rig::on_lvm(dir, "vg/thin", &["/dev/scratch1"])];
        for filesystem in ["ext4", "none"] {
            for (from, to) in [(0, 1), (1, 2), (2, 0)].map(|(from, to)| (&rigs[from], &rigs[to])) {
                let writer = from.busy_volume(filesystem);
                from.snapshot("s", filesystem).unwrap();
                to.copy("clone", from.source(id("a"), filesystem), 32).unwrap();
                to.copy("larger", from.source(snapshot_id("s"), filesystem), 48).unwrap();
                let steps = 1..=writer.await_step();
                drop(writer);
                from.unmount("a");
                [id("a"), snapshot_id("s")].iter().for_each(|id| from.erase(id));
                to.assert_copy("clone", filesystem, steps.clone(), 32);
                to.assert_copy("larger", filesystem, steps, 48);
            }
        }
        rigs.iter().for_each(|rig| rig.assert_nothing_left(&rig.pool));
    });
}

#[test]
fn a_snapshot_takes_only_the_blocks_in_use() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for filesystem in ["ext4", "xfs"] {
            rig.create("a", filesystem, 400).unwrap();
            let path = rig.mount("a", filesystem);
            sh(&format!(
                "cd {path}; yes kept | head -c 10M > kept; yes deleted | head -c 100M > gone; sync -f .; rm gone"
            ));
            let free = rig.free_space();
            let SnapshotState::Whole { room } = rig.snapshot("s", filesystem).unwrap().state else { panic!() };
            assert!((Bytes::mib(10)..Bytes::mib(16)).contains(&room), "{filesystem} takes {room}");
            assert!((free - rig.free_space()).0.abs_diff(room.0) <= Bytes::mib(2).0);
            rig.unmount("a");
            [id("a"), snapshot_id("s")].iter().for_each(|id| rig.erase(id));
        }
    });
}

/// Its journal has blocks in use that its own lists of free blocks do not show yet.
#[test]
fn an_idle_volume_that_has_crashed_is_copied_with_all_that_it_had_synced() {
    isolated(|dir| {
        let rig = rig_on(dir, "mkfs.ext4 -q -m0");
        for filesystem in ["ext4", "xfs"] {
            let writer = rig.busy_volume(filesystem);
            let steps = writer.steps()..=u64::MAX;
            drop(writer);
            sh(&format!("xfs_io -x -c shutdown {}", rig.staging("a", &[]).point.display()));
            rig.unmount("a");
            rig.await_detached("a");
            let taken = rig.snapshot("s", filesystem).unwrap();
            assert_eq!(
                taken.taking.map(|(method, pause)| (method, pause.is_zero())),
                Some((or_layer(Method::Idle), true))
            );
            rig.copy("b", rig.source(snapshot_id("s"), filesystem), size_for(filesystem)).unwrap();
            rig.assert_copy("b", filesystem, steps, size_for(filesystem));
            [id("a"), snapshot_id("s")].iter().for_each(|id| rig.erase(id));
        }
    });
}

#[test]
#[ignore = "wide"]
fn a_view_outlasts_the_agent_and_its_volumes_pods_but_is_given_up_before_a_write_fails() {
    in_guest(|dir| {
        let mut rig = Rig::new(dir);
        let writer = rig.busy_volume("ext4");
        drop(writer);
        let last = super::writer::judge(&rig.mount("a", "ext4"));

        // The volume is idle at the instant. Then it is staged, written, grown and unstaged with the view open.
        rig.unmount("a");
        let instant = rig.step("s", "ext4").unwrap().instant.unwrap();
        assert!(matches!(rig.step("second", "ext4"), Err(Error::AwaitsCopy)));
        assert!(matches!(rig.engine.erase(&id("a"), &rig.pool.location), Err(Error::AwaitsCopy)));
        let path = rig.mount("a", "ext4");
        sh(&format!("dd if=/dev/zero of={path}/data bs=1M count=8 conv=notrunc,fsync status=none"));
        rig.grow("a", "ext4", 400).unwrap();
        rig.unmount("a");
        rig.engine = new_engine(dir);
        let found = finish(|| rig.engine.snapshot(&snapshot_id("s"), &rig.pool.location, None)).unwrap();
        assert_eq!((found.instant, found.ensure_whole().is_ok()), (Some(instant), true));
        rig.copy("b", rig.source(snapshot_id("s"), "ext4"), 32).unwrap();
        rig.assert_copy("b", "ext4", last..=last, 32);

        // The pool has little to spare, so the view's room is less than what is written.
        let path = rig.mount("a", "ext4");
        rig.pool.limit = Some(Bytes::mib(500));
        rig.step("lost", "ext4").unwrap();
        sh(&format!("dd if=/dev/zero of={path}/more bs=1M count=64 conv=fsync status=none"));
        let advance = || rig.engine.snapshot(&snapshot_id("lost"), &rig.pool.location, None);
        assert!(matches!(advance(), Err(Error::Copy(CopyFailure::ViewLost))));
        assert!(matches!(advance(), Err(Error::Copy(CopyFailure::NoSnapshot(_)))));
        drop(Writer::start(&path));
        assert!(sh("dmsetup table").contains(" linear "));

        rig.unmount("a");
        rig.await_detached("a");
        rig.mount_without_layer();
        assert!(rig.engine.inspect(&id("a"), path.as_ref()).unwrap().lacks_layer);
        rig.pool.limit = None;
        assert_eq!(rig.snapshot("old", "ext4").unwrap().taking.unwrap().0, Method::Freeze);
        rig.unmount("a");
        rig.mount("a", "ext4");
        assert!(!rig.engine.inspect(&id("a"), path.as_ref()).unwrap().lacks_layer);
        rig.unmount("a");

        // As a dmsetup leaves it that is killed after its first call, or after its second.
        for load in ["true", "dmsetup load $layer --table \"0 64 linear $device 0\""] {
            rig.await_detached("a");
            let device = sh(&format!("losetup --find --show {}", rig.file("a.img").display()));
            let held = fs::File::open(&device).unwrap();
            let layer = device.replace("/dev/", "mountwright-");
            sh(&format!("device={device} layer={layer}; dmsetup create $layer --notable; {load}; losetup -d $device"));
            super::writer::judge(&rig.mount("a", "ext4"));
            assert!(sh("dmsetup table").contains(" linear "));
            drop(held);
            rig.unmount("a");
        }

        // No write can pass such a layer, so a view that is open meanwhile is still sound.
        rig.await_detached("a");
        let instant = rig.step("half", "ext4").unwrap().instant;
        let device = sh(&format!("losetup -nO NAME -j {}", rig.file("a.img").display()));
        let layer = device.replace("/dev/", "mountwright-");
        sh(&format!("dmsetup create {layer} --notable; dmsetup load {layer} --table '0 64 linear {device} 0'"));
        assert_eq!(rig.snapshot("half", "ext4").unwrap().instant, instant);

        [id("a"), snapshot_id("s"), snapshot_id("old"), snapshot_id("half")].iter().for_each(|id| rig.erase(id));
        rig.assert_nothing_left(&rig.pool);
        assert_eq!(mapped_devices(), "");
    });
}
