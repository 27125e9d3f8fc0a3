//! What cannot be copied says why, leaves nothing, and lets the volume's writers go on.

use std::{fs, path::Path, time::Duration};

use api::Bytes;
use lab::{in_guest, isolated};
use mountwright_engine::{CopyFailure, Error, MOST_FAILURES, SnapshotSpec, Source, VolumeSpec};
use rustix::fs::{FallocateFlags, fallocate};

use super::{finish, snapshot_id, writer::Writer};
use crate::{Rig, id, new_engine, sh};

/// One node's two pools, and the spec of a clone in the second of the raw volume `a` in the first.
fn clone_between_two_pools(dir: &Path) -> (Rig, Rig, VolumeSpec) {
    let rig = Rig::on_disk(dir, "mkfs.xfs -q", 512);
    fs::create_dir(dir.join("other")).unwrap();
    let mut other = Rig::new(&dir.join("other"));
    other.engine = new_engine(dir);
    rig.create("a", "none", 8).unwrap();
    let spec = other.copy_spec(rig.source(id("a"), "none"), 8);
    (rig, other, spec)
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T, Error>, reason: &str, words: &str) {
    let problem = outcome.unwrap_err().to_problem();
    assert!(problem.reason == reason && problem.to_string().contains(words), "{problem:?}");
}

#[test]
fn a_snapshot_with_no_room_or_no_time_or_no_instant_is_refused() {
    isolated(|dir| {
        let mut rig = Rig::new(dir);
        rig.create("a", "ext4", 64).unwrap();
        let path = rig.mount_without_layer();
        let writer = Writer::start(&path);
        sh(&format!("yes | head -c 40M > {path}/large"));
        let files = rig.files();

        rig.pool.limit = Some(Bytes::mib(80));
        assert_says(rig.step("s", "ext4"), "NoSpace", "has room for 16Mi");
        rig.pool.limit = None;

        let hurried = Source { max_pause: Duration::from_millis(1), ..rig.source(id("a"), "ext4") };
        let spec = SnapshotSpec { volume: hurried.clone(), origin: None };
        assert_says(
            rig.engine.snapshot(&snapshot_id("s"), &rig.pool.location, Some(&spec)),
            "GivenUp",
            "longer maxPause",
        );
        assert_says(rig.copy("b", hurried, 64), "GivenUp", "would have to wait");
        writer.await_step();

        // Another's freeze is not ours to end.
        sh(&format!("fsfreeze --freeze {path}"));
        let refused = rig.step("s", "ext4");
        sh(&format!("fsfreeze --unfreeze {path}"));
        assert_says(refused, "Failed", "another program has frozen");
        writer.await_step();
        assert_eq!(rig.files(), files);
        drop(writer);
        rig.unmount("a");
        rig.erase(&id("a"));

        rig.create("a", "none", 8).unwrap();
        let device = sh(&format!("losetup --find --show {}", rig.file("a.img").display()));
        let refused = rig.step("s", "none");
        sh(&format!("losetup --detach {device}"));
        assert_says(refused, "Failed", "stop ");
        rig.await_detached("a");
        rig.snapshot("s", "none").unwrap();
    });
}

#[test]
fn a_raw_volumes_bytes_are_never_mounted_and_a_snapshot_never_at_all() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "none", 32).unwrap();
        sh(&format!("mkfs.ext4 -q -E nodiscard {}", rig.file("a.img").display()));
        // Whatever the caller believes, the record says that it is raw.
        rig.snapshot("s", "ext4").unwrap();
        for source in [id("a"), snapshot_id("s")] {
            assert_says(rig.copy("b", rig.source(source, "ext4"), 32), "GivenUp", "is a raw block volume");
        }
        assert_says(rig.copy("b", rig.source(snapshot_id("s"), "none"), 31), "GivenUp", "at least 32Mi");
        assert_says(rig.engine.stage(&rig.staging(snapshot_id("s").as_str(), &[])), "PoolUnavailable", "never mounted");

        // Its user may put another filesystem on a copy, and it is still the same volume.
        rig.copy("b", rig.source(snapshot_id("s"), "none"), 32).unwrap();
        sh(&format!("mkfs.ext4 -qF -E nodiscard {}", rig.file("b.img").display()));
        rig.engine.check(&id("b"), &rig.spec("none", 32)).unwrap();

        fs::remove_file(rig.file(&format!("{}.json", snapshot_id("s")))).unwrap();
        assert_says(rig.copy("c", rig.source(snapshot_id("s"), "ext4"), 32), "Failed", "record is missing");
    });
}

#[test]
fn a_damaged_snapshot_gives_no_volume_and_a_copy_is_never_formatted() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        rig.snapshot("s", "ext4").unwrap();
        let image = rig.file(&format!("{}.img", snapshot_id("s"))).display().to_string();
        sh(&format!("printf '\\0\\0' | dd of={image} bs=1 seek=1080 conv=notrunc status=none"));
        assert_says(rig.copy("b", rig.source(snapshot_id("s"), "ext4"), 32), "GivenUp", "does not match the checksum");
        assert!(!rig.files().contains("b."), "{}", rig.files());

        // The manual's way to accept it. The copy has no superblock then, and gets none.
        sh(&format!("sed -i '/checksum/d; s/\"clean\": true,/\"clean\": true/' {}", image.replace(".img", ".json")));
        rig.copy("b", rig.source(snapshot_id("s"), "ext4"), 32).unwrap();
        assert!(matches!(rig.engine.stage(&rig.staging("b", &[])), Err(Error::Damaged { .. })));
        sh(&format!("cmp {image} {}", rig.file("b.img").display()));
        rig.unstage(&staging);
    });
}

#[test]
fn a_source_outlasts_the_copies_that_read_it_and_a_copy_that_is_undone_leaves_nothing() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        rig.snapshot("s", "ext4").unwrap();
        rig.unstage(&staging);
        rig.erase(&id("a"));
        let spec = rig.copy_spec(rig.source(snapshot_id("s"), "ext4"), 32);
        let begin = |name, spec: &VolumeSpec| rig.engine.create(&id(name), "first", spec, &rig.pool);
        for name in ["undone", "stray"] {
            assert!(matches!(begin(name, &spec), Err(Error::Unfinished { .. })));
        }
        assert!(matches!(rig.engine.erase(&snapshot_id("s"), &rig.pool.location), Err(Error::AwaitsCopy)));
        rig.engine.undo_create(&id("undone"), "first", &rig.pool.location).unwrap();
        finish(|| rig.engine.end_stray_copy(&id("stray"), &rig.pool.location)).unwrap();
        rig.erase(&snapshot_id("s"));
        assert!(matches!(begin("late", &spec), Err(Error::Copy(CopyFailure::NoSource(_)))));
        rig.assert_nothing_left(&rig.pool);
    });
}

#[test]
fn a_reflink_is_given_up_on_a_disk_that_is_too_full_for_a_note() {
    isolated(|dir| {
        let mut rig = Rig::on_disk(dir, "mkfs.xfs -q", 512);
        rig.engine = new_engine(&dir.join("disk"));
        rig.create("a", "ext4", 64).unwrap();
        let path = rig.mount_without_layer();
        sh(&format!("cd {path}; yes | head -c 40M > gone; sync -f .; rm gone"));
        rig.step("s", "ext4").unwrap();
        let room = fs::metadata(rig.file(&format!("{}.room", snapshot_id("s")))).unwrap().len();
        assert!(room > 40 << 20, "the freed blocks are shared too");

        sh(&format!("cd {}/disk; yes > filler || true; n=0; while echo > $n; do n=$((n + 1)); done", dir.display()));
        assert!(matches!(rig.step("s", "ext4"), Err(Error::Copy(CopyFailure::ViewLost))));
        assert_eq!(rig.files(), "a.img a.json");
        sh(&format!("yes | dd of={path}/more bs=1M count=50 iflag=fullblock conv=fsync status=none"));
        rig.unmount("a");
    });
}

#[test]
fn a_pool_has_only_four_views_open() {
    isolated(|dir| {
        let rig = Rig::on_disk(dir, "mkfs.xfs -q", 512);
        let step = |name: &str| {
            rig.create(name, "none", 1).unwrap();
            let spec = SnapshotSpec { volume: rig.source(id(name), "none"), origin: None };
            rig.engine.snapshot(&snapshot_id(name), &rig.pool.location, Some(&spec))
        };
        let names = ["a", "b", "c", "d"];
        assert!(names.iter().all(|name| step(name).unwrap().ensure_whole().is_err()));
        assert!(matches!(step("e"), Err(Error::AwaitsCopy)));
        names.iter().for_each(|name| rig.erase(&snapshot_id(name)));
        step("e").unwrap();
        rig.erase(&snapshot_id("e"));
    });
}

#[test]
fn a_copy_that_keeps_failing_closes_its_view_and_says_why() {
    isolated(|dir| {
        let (rig, other, spec) = clone_between_two_pools(dir);
        let clone = || other.engine.create(&id("b"), "first", &spec, &other.pool);
        assert!(matches!(clone(), Err(Error::Unfinished { .. })));

        let unmark = |disk: &str| sh(&format!("cd {}/{disk}/pool; mv mountwright-pool.json away", dir.display()));
        let mark = |disk: &str| sh(&format!("cd {}/{disk}/pool; mv away mountwright-pool.json", dir.display()));
        unmark("other/disk");
        let undone = other.engine.undo_create(&id("b"), "first", &other.pool.location);
        assert_says(undone, "PoolUnavailable", "has lost its marker");
        assert_eq!(rig.files(), "a.img a.json");

        mark("other/disk");
        assert!(matches!(clone(), Err(Error::Unfinished { .. })));
        unmark("other/disk");
        for _ in 1..MOST_FAILURES {
            assert_says(clone(), "PoolUnavailable", "has lost its marker");
            assert!(matches!(rig.step("s", "none"), Err(Error::AwaitsCopy)));
        }
        assert_says(clone(), "GivenUp", "has lost its marker");
        assert_eq!(rig.files(), "a.img a.json");

        // While its own pool is away, giving up would free nothing.
        let instant = rig.step("patient", "none").unwrap().instant;
        unmark("disk");
        for _ in 0..=MOST_FAILURES {
            assert_says(rig.step("patient", "none"), "PoolUnavailable", "has lost its marker");
        }
        mark("disk");
        assert_eq!(rig.snapshot("patient", "none").unwrap().instant, instant);

        rig.step("s", "none").unwrap();
        let partial = rig.file(&format!("{}.partial", snapshot_id("s"))).display().to_string();
        sh(&format!("chattr +i {partial}"));
        let last = Vec::from_iter((0..MOST_FAILURES).map(|_| rig.step("s", "none"))).pop().unwrap();
        sh(&format!("chattr -i {partial}"));
        assert_says(last, "GivenUp", "not permitted");
        rig.snapshot("next", "none").unwrap();
        for id in [snapshot_id("patient"), snapshot_id("s"), snapshot_id("next"), id("a")] {
            rig.erase(&id);
        }
        rig.assert_nothing_left(&rig.pool);
    });
}

#[test]
#[ignore = "wide"]
fn a_copy_waits_for_a_group_that_is_away_and_its_view_is_not_forgotten() {
    in_guest(|dir| {
        let mut other = Rig::new(dir);
        let rig = Rig::on_lvm(dir, "thick", &["/dev/scratch0"]);
        other.engine = new_engine(dir);
        finish(|| rig.create("a", "none", 8)).unwrap();
        let while_away = |work: &dyn Fn()| {
            sh("DM_DISABLE_UDEV=1 vgchange -an thick; head -c 4K /dev/scratch0 > /run/label");
            sh("dd if=/dev/zero of=/dev/scratch0 bs=4K count=1 conv=fsync status=none");
            work();
            sh("dd if=/run/label of=/dev/scratch0 conv=fsync status=none");
        };

        let instant = rig.step("s", "none").unwrap().instant.unwrap();
        while_away(&|| {
            (0..=MOST_FAILURES).for_each(|_| assert_says(rig.step("s", "none"), "PoolUnavailable", "thick"))
        });
        assert_eq!(rig.snapshot("s", "none").unwrap().instant, Some(instant));

        let spec = other.copy_spec(rig.source(id("a"), "none"), 8);
        let clone = || other.engine.create(&id("b"), "first", &spec, &other.pool);
        let undo = || other.engine.undo_create(&id("b"), "first", &other.pool.location);
        assert!(matches!(clone(), Err(Error::Unfinished { .. })));
        while_away(&|| {
            assert_says(clone(), "PoolUnavailable", "thick");
            assert_says(undo(), "PoolUnavailable", "thick");
        });
        finish(undo).unwrap();
        [snapshot_id("s"), id("a")].iter().for_each(|id| rig.erase(id));
        rig.assert_nothing_left(&rig.pool);
    });
}

#[test]
fn a_clone_that_keeps_losing_its_view_is_given_up() {
    isolated(|dir| {
        let (rig, other, spec) = clone_between_two_pools(dir);
        let clone = || other.engine.create(&id("b"), "first", &spec, &other.pool);
        for reason in ["Failed", "Failed", "GivenUp"] {
            assert!(matches!(clone(), Err(Error::Unfinished { .. })));
            fs::remove_file(other.file("b.partial")).unwrap();
            assert_says(clone(), reason, "while less is written");
        }
        assert_eq!([rig.files(), other.files()], ["a.img a.json", ""]);
    });
}

#[test]
fn a_snapshot_whose_scattered_blocks_did_not_fit_is_refused_before_its_next_pause() {
    isolated(|dir| {
        let mut rig = Rig::new(dir);
        rig.create("a", "ext4", 64).unwrap();
        let path = rig.mount_without_layer();
        sh(&format!("yes | head -c 40M > {path}/scattered; sync -f {path}"));
        let file = fs::File::options().write(true).open(format!("{path}/scattered")).unwrap();
        for block in 0..640 {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&file, flags, block << 16, 60 << 10).unwrap();
        }
        drop(file);
        rig.pool.limit = Some(Bytes::mib(64 + 30));
        // An attempt that gets as far as its freeze finds this one.
        let while_frozen = |rig: &Rig| {
            sh(&format!("fsfreeze --freeze {path}"));
            let outcome = rig.step("s", "ext4");
            sh(&format!("fsfreeze --unfreeze {path}"));
            outcome
        };
        assert_says(while_frozen(&rig), "Failed", "another program has frozen");
        assert_says(rig.step("s", "ext4"), "NoSpace", "has room for 30Mi");
        assert_says(while_frozen(&rig), "NoSpace", "has room for 30Mi");
        rig.pool.limit = None;
        rig.snapshot("s", "ext4").unwrap();
        rig.unmount("a");
    });
}

#[test]
fn a_copy_of_a_half_grown_volume_is_grown_and_one_that_cannot_grow_leaves_nothing() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        drop(rig.busy_volume("ext4"));
        rig.unmount("a");
        rig.await_detached("a");
        sh(&format!("fallocate -l 96M {}", rig.file("a.img").display()));
        rig.copy("b", rig.source(id("a"), "ext4"), 96).unwrap();
        rig.assert_copy("b", "ext4", 1..=u64::MAX, 96);

        rig.create("x", "xfs", 300).unwrap();
        rig.await_detached("x");
        sh(&format!("printf rot | dd of={} bs=1 seek=300 conv=notrunc status=none", rig.file("x.img").display()));
        assert_says(rig.copy("b", rig.source(id("x"), "xfs"), 400), "GivenUp", "did not grow");
        assert_eq!(rig.files(), "a.img a.json x.img x.json");
    });
}
