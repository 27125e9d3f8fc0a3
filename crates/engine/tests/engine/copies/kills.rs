//! A process that takes a snapshot dies after each of its steps, and stays dead.

use std::collections::BTreeSet;

use lab::{Cmd, in_guest, isolated};
use mountwright_engine::CopyFailure;
use serde_json::json;

use super::{AMPLE_PAUSE, has_device_mapper, size_for, snapshot_id, writer::Writer};
use crate::{MORTAL_ENGINE, Rig, id, new_engine, sh};

fn mortal(rig: &Rig, filesystem: &str, max_pause_seconds: u64, fate: &str) -> Cmd {
    let pause = max_pause_seconds.to_string();
    Cmd::new(MORTAL_ENGINE).arg(rig.dir.join("home")).args([&json!(rig.pool).to_string(), filesystem, &pause, fate])
}

/// The pause is longer than a test waits, so only the death itself can end a freeze. Returns the steps.
fn die_after_each_step(rig: &Rig, filesystem: &str) -> BTreeSet<String> {
    let writer = rig.busy_volume(filesystem);
    let mut steps = BTreeSet::new();
    for step in 1.. {
        let before = writer.steps();
        let output = mortal(rig, filesystem, AMPLE_PAUSE.as_secs(), &step.to_string()).output().unwrap();
        let published = rig.engine.describe_snapshot(&snapshot_id("s"), &rig.pool.location).unwrap();
        let at_its_death = writer.steps() + 1;
        writer.await_step();
        if output.status.success() {
            rig.erase(&snapshot_id("s"));
            break;
        }
        assert_eq!(output.status.code(), Some(9), "{}", output.stderr);
        steps.insert(output.stdout.trim().to_owned());

        // Every other one is deleted while it is being taken. The rest are finished by the next agent.
        if step % 2 == 0 || published.is_some() {
            let whole = rig.snapshot("s", filesystem).unwrap();
            let latest = if published.is_some() { at_its_death } else { writer.steps() + 1 };
            assert!(published.is_none_or(|published| published.instant == whole.instant), "{}", output.stdout);
            rig.copy("b", rig.source(snapshot_id("s"), filesystem), size_for(filesystem)).unwrap();
            rig.assert_copy("b", filesystem, before..=latest, size_for(filesystem));
        }
        rig.erase(&snapshot_id("s"));
    }
    drop(writer);
    rig.unmount("a");
    rig.erase(&id("a"));
    rig.assert_nothing_left(&rig.pool);
    println!("{} steps", steps.len());
    steps
}

#[track_caller]
fn assert_died_after(steps: &BTreeSet<String>, expected: &[&str]) {
    assert!(expected.iter().all(|start| steps.iter().any(|step| step.starts_with(start))), "{steps:#?}");
}

#[test]
fn no_death_leaves_a_file_volume_frozen_or_a_snapshot_wrong() {
    isolated(|dir| {
        for mkfs in ["mkfs.ext4 -q", "mkfs.xfs -q"] {
            let dir = dir.join(&mkfs[5..8]);
            std::fs::create_dir(&dir).unwrap();
            let steps = die_after_each_step(&Rig::on_disk(&dir, mkfs, 512), "ext4");
            let holding = if has_device_mapper() { "run dmsetup" } else { "freeze the filesystem" };
            assert_died_after(&steps, &[holding, "move the blocks", "rename"]);
        }
    });
}

#[test]
#[ignore = "wide"]
fn no_death_leaves_a_layer_suspended_or_a_snapshot_wrong() {
    in_guest(|dir| {
        assert_died_after(&die_after_each_step(&Rig::new(dir), "ext4"), &["run dmsetup", "move the blocks"])
    });
}

#[test]
#[ignore = "wide"]
fn no_death_leaves_a_thick_volume_suspended_or_a_snapshot_wrong() {
    in_guest(|dir| {
        let steps = die_after_each_step(&Rig::on_lvm(dir, "thick", &["/dev/scratch0"]), "ext4");
        assert_died_after(&steps, &["run lvcreate", "move the blocks", "run lvconvert"]);
    });
}

#[test]
#[ignore = "wide"]
fn no_death_leaves_a_thin_volume_suspended_or_a_snapshot_wrong() {
    in_guest(|dir| {
        let steps = die_after_each_step(&Rig::on_lvm(dir, "vg/thin", &["/dev/scratch0"]), "ext4");
        assert_died_after(&steps, &["run lvcreate", "run lvchange"]);
    });
}

#[test]
fn a_snapshot_whose_freeze_another_program_ends_is_not_kept_and_can_be_taken_again() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 32).unwrap();
        let path = rig.mount_without_layer();
        let output = mortal(&rig, "ext4", AMPLE_PAUSE.as_secs(), &path).output().unwrap();
        assert!(output.stderr.contains("ThawedByAnother"), "{}", output.stderr);
        assert!(!CopyFailure::ThawedByAnother.is_final());
        assert!(rig.engine.describe_snapshot(&snapshot_id("s"), &rig.pool.location).unwrap().is_none());
        rig.snapshot("s", "ext4").unwrap();
        rig.unmount("a");
    });
}

#[test]
fn a_guard_has_gone_when_its_freeze_is_over_so_that_an_unmount_can_follow() {
    isolated(|dir| {
        let path = dir.join("mounted").display().to_string();
        sh(&format!("mkfs.ext4 -q {path}.img 8M; mkdir {path}; mount -o loop {path}.img {path}"));
        let root = std::fs::File::open(&path).unwrap();
        let children = || std::fs::read_to_string("/proc/thread-self/children").unwrap();
        for _ in 0..20 {
            let guard = host::freeze::Guard::start(MORTAL_ENGINE.as_ref(), &root, AMPLE_PAUSE).unwrap();
            assert_ne!(children(), "");
            assert!(guard.freeze().unwrap().thaw().unwrap().is_some());
            assert_eq!(children(), "");
        }
        drop(root);
        sh(&format!("umount {path}"));
    });
}

#[test]
fn a_freeze_ends_if_its_process_hangs_and_even_if_its_guard_dies_too() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 32).unwrap();
        let path = rig.mount_without_layer();
        let is_frozen = || {
            !host::superblock::read(&std::fs::File::open(rig.file("a.img")).unwrap()).unwrap().unwrap().needs_recovery
        };
        let hang = |max_pause_seconds| {
            let process = mortal(&rig, "ext4", max_pause_seconds, "hang").spawn().unwrap();
            lab::wait_until("the freeze", || Ok(process.stdout()?.contains("frozen"))).unwrap();
            process
        };

        let hung = hang(3);
        drop(Writer::start(&path));
        drop(hung);

        // The next start thaws it, and so does an unmount, without which it could never be mounted again.
        let cures: [&dyn Fn(); 2] = [&|| new_engine(dir).thaw_all(), &|| rig.unmount("a")];
        for cure in cures {
            let hung = hang(AMPLE_PAUSE.as_secs());
            let guard = sh(&format!("cat /proc/{0}/task/{0}/children", hung.id())).trim().to_owned();
            sh(&format!("kill -KILL {guard}"));
            lab::wait_until("the guard's end", || Ok(sh(&format!("cat /proc/{guard}/stat")).contains(") Z "))).unwrap();
            drop(hung);
            assert!(is_frozen());
            cure();
            drop(Writer::start(&rig.mount("a", "ext4")));
        }
        let draft = dir.join("home/frozen/a.new");
        std::fs::write(&draft, "").unwrap();
        new_engine(dir).thaw_all();
        assert!(!draft.exists());
        rig.unmount("a");
    });
}
