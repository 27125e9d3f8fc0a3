//! What happens to a volume or its disk behind the engine's back, and the way out of each fault.

use std::{fs, os::unix::fs::FileExt, path::Path};

use api::{
    Bytes,
    fsck::{Mode, Outcome},
};
use lab::isolated;
use mountwright_engine::{Error, Refusal};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::{Rig, id, sh};

const USE_ALL_INODES: &str = "mkdir many; cd many; seq 70000 | xargs touch 2>&- || true";

#[test]
fn an_image_that_has_been_swapped_for_another_is_not_mounted() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let [mine, theirs] = ["mine", "theirs"].map(|name| rig.volume_with_data(name));
        [&mine, &theirs].into_iter().for_each(|staging| rig.unstage(staging));
        let swap = |suffixes: &str| {
            let script = format!("for s in {suffixes}; do mv mine.$s x; mv theirs.$s mine.$s; mv x theirs.$s; done");
            sh(&format!("cd {}; {script}", rig.file("").display()))
        };
        for suffixes in ["img", "img json"] {
            swap(suffixes);
            assert!(matches!(rig.engine.check(&mine.id, &rig.spec("ext4", 32)), Err(Error::Replaced(_))));
            assert!(matches!(rig.engine.stage(&mine), Err(Error::Replaced(_))));
            swap(suffixes);
        }
        rig.engine.check(&mine.id, &rig.spec("ext4", 32)).unwrap();
        rig.engine.stage(&mine).unwrap();
        assert_eq!(fs::read_to_string(mine.point.join("kept")).unwrap(), "mine");
    });
}

#[test]
fn a_disk_that_cannot_take_a_volume_says_why_for_as_long_as_that_lasts() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let problem = || rig.engine.scan(&rig.pool, true).unwrap().problem.map(|problem| problem.cause);
        for (fault, words, cure) in [
            ("mount -o remount,ro disk", "read-only disk", "mount -o remount,rw disk"),
            ("chattr +i disk/pool/volumes", "not permitted", "chattr -i disk/pool/volumes"),
            (&format!("cd disk; {USE_ALL_INODES}"), "no free inodes", "rm -r disk/many"),
        ] {
            sh(&format!("cd {}; {fault}", dir.display()));
            assert!(problem().is_some_and(|cause| cause.contains(words)), "{fault}: {:?}", problem());
            assert!(rig.create("a", "ext4", 16).is_err());
            sh(&format!("cd {}; {cure}", dir.display()));
            assert_eq!(problem(), None);
        }
    });
}

/// XFS is the filesystem that refuses even a `stat` once it has shut down.
fn rig_on_xfs(dir: &Path) -> Rig {
    Rig::on_disk(dir, "mkfs.xfs -q", 512)
}

#[test]
fn a_namesake_on_a_failed_disk_does_not_hold_up_a_volume() {
    isolated(|dir| {
        let [failed, sound] = ["failed", "sound"].map(|name| dir.join(name));
        [&failed, &sound].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        rig_on_xfs(&failed).volume_with_data("twin");
        sh(&format!("xfs_io -xc shutdown {}/disk", failed.display()));

        let rig = Rig::new(&sound);
        let staging = rig.volume_with_data("twin");
        rig.engine.stage(&staging).unwrap();
        assert_eq!(rig.loop_devices("twin"), "1 512");
        rig.unstage(&staging);
        rig.engine.stage(&staging).unwrap();
        assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "twin");
        rig.unstage(&staging);
        rig.engine.erase(&staging.id, &staging.location).unwrap();
        assert_eq!(rig.files(), "");
    });
}

#[test]
fn volumes_on_a_disk_that_has_shut_down_are_unstaged_and_come_back_with_it() {
    isolated(|dir| {
        let rig = rig_on_xfs(dir);
        let in_dir = |script: &str| sh(&format!("cd {}; {script}", dir.display()));
        let staging = rig.volume_with_data("a");
        let (raw, device) = rig.raw_volume("raw", 8);
        in_dir("sync -f kubelet/a; xfs_io -xc 'shutdown -f' disk");

        rig.engine.unstage(&staging.id, &staging.point).unwrap();
        rig.engine.unpublish(&raw.id, device.as_ref()).unwrap();
        rig.engine.unstage(&raw.id, &raw.point).unwrap();
        let unmount = || lab::Cmd::new("umount").arg(dir.join("disk")).run().map(Some);
        lab::wait_for("the disk to be let go", unmount).unwrap();
        in_dir("mount -o loop disk.raw disk");
        rig.engine.stage(&staging).unwrap();
        assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "a");
    });
}

#[test]
fn a_check_refuses_a_mounted_volume_changes_nothing_and_a_repair_mends_a_damaged_one() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for (filesystem, mib, superblock) in [("xfs", 300, 0), ("ext4", 160, 1024)] {
            rig.create(filesystem, filesystem, mib).unwrap();
            let staging = rig.staging(filesystem, &[]);
            let spec = rig.spec(filesystem, mib);
            let assert_fsck = |mode, expected| {
                let (outcome, output) = rig.engine.fsck(&staging.id, &spec, mode).unwrap();
                assert_eq!(outcome, expected, "{filesystem}: {output}");
                rig.await_detached(filesystem);
            };
            rig.engine.stage(&staging).unwrap();
            fs::write(staging.point.join("kept"), "precious").unwrap();
            let refusal = rig.engine.fsck(&staging.id, &spec, Mode::Repair);
            assert!(matches!(refusal, Err(Error::Unusable(Refusal::Mounted))), "{refusal:?}");
            rig.unstage(&staging);
            let checksum = || sh(&format!("cksum {}", rig.file(&format!("{filesystem}.img")).display()));
            let before = checksum();
            assert_fsck(Mode::Check, Outcome::Clean);
            // XFS tidies its log at any mount.
            assert!(checksum() == before || filesystem == "xfs");
            assert_fsck(Mode::Repair, Outcome::Clean);
            rig.engine.stage(&staging).unwrap();
            assert_eq!(sh(&format!("ls -A {}", staging.point.display())), "kept");
            rig.unstage(&staging);

            let image = fs::File::options().write(true).open(rig.file(&format!("{filesystem}.img"))).unwrap();
            image.write_all_at(&[0; 512], superblock).unwrap();
            image.sync_all().unwrap();
            for error in [rig.engine.check(&staging.id, &spec).map(drop), rig.engine.stage(&staging).map(drop)] {
                let problem = error.unwrap_err().to_problem();
                assert!(problem.cure.as_ref().is_some_and(|cure| cure.contains("mountwright fsck")), "{problem}");
            }
            let before = checksum();
            assert_fsck(Mode::Check, Outcome::Damaged);
            assert_eq!(checksum(), before);
            assert_fsck(Mode::Repair, Outcome::Repaired);
            rig.engine.check(&staging.id, &spec).unwrap();
            rig.engine.stage(&staging).unwrap();
            assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "precious");
        }
    });
}

#[test]
fn a_repair_finds_a_lost_file_even_where_no_inode_is_free() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for (name, filling) in [("roomy", "true"), ("full", USE_ALL_INODES)] {
            let staging = rig.volume_with_data(name);
            sh(&format!("cd {}; {filling}", staging.point.display()));
            rig.unstage(&staging);
            sh(&format!("debugfs -wR 'unlink kept' {}", rig.file(&format!("{name}.img")).display()));
            for (mode, expected) in
                [(Mode::Check, Outcome::Damaged), (Mode::Repair, Outcome::Repaired), (Mode::Check, Outcome::Clean)]
            {
                let (outcome, output) = rig.engine.fsck(&staging.id, &rig.spec("ext4", 32), mode).unwrap();
                assert_eq!(outcome, expected, "{name}: {output}");
                rig.await_detached(name);
            }
            rig.engine.check(&staging.id, &rig.spec("ext4", 32)).unwrap();
            rig.engine.stage(&staging).unwrap();
            assert_eq!(sh(&format!("find {} -name '#*' | xargs cat", staging.point.display())), name);
        }
    });
}

#[test]
fn without_the_capability_ext4_grows_once_it_is_unmounted() {
    isolated(|dir| {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::SYS_RESOURCE);
        set_capabilities(None, sets).unwrap();
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        sh(&format!("cd {}; {USE_ALL_INODES}", staging.point.display()));
        assert!(matches!(rig.grow("a", "ext4", 1 << 20), Err(Error::Unusable(Refusal::CannotGrowInPlace { .. }))));
        let refusal = rig.grow("a", "ext4", 96);
        assert!(matches!(refusal, Err(Error::Unusable(Refusal::MountedCannotGrow))), "{refusal:?}");
        assert_eq!(rig.engine.check(&staging.id, &rig.spec("ext4", 32)).unwrap(), Bytes::mib(32));

        rig.unstage(&staging);
        assert_eq!(rig.grow("a", "ext4", 96).unwrap(), Bytes::mib(96));
        rig.engine.stage(&staging).unwrap();
        assert!(host::filesystem::usage(&staging.point).unwrap().bytes.total > 80 << 20);
        assert_eq!(sh(&format!("cd {}; ls -A | xargs; cat kept", staging.point.display())), "kept many\na");
        rig.engine.check(&staging.id, &rig.spec("ext4", 96)).unwrap();
    });
}

#[test]
fn an_image_that_is_shorter_than_its_record_is_incomplete() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 32).unwrap();
        let is_incomplete = |mib| {
            sh(&format!("truncate -s {mib}M {0}; touch -d yesterday {0}", rig.file("a.img").display()));
            rig.engine.identify(vec![(id("a"), Bytes::mib(mib))], &rig.pool.location).unwrap()[0].incomplete
        };
        assert_eq!([is_incomplete(20), is_incomplete(32)], [true, false]);
    });
}
