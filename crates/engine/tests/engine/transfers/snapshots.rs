//! A snapshot as the source.

use api::Bytes;
use lab::{in_guest, isolated};
use mountwright_engine::{CopyFailure, Error};

use super::{Move, contents, file_node, scribble, thick_node, thin_node};
use crate::{Rig, copies::snapshot_id, sh};

/// A transfer of a snapshot of `a`, and what that has. The volume has changed since.
fn of_snapshot<'a>(from: &'a Rig, to: &'a Rig, filesystem: &'a str) -> (Move<'a>, String) {
    let mut moving = Move::new(from, to, filesystem);
    let expected = contents(&moving.path, moving.size);
    from.snapshot("s", filesystem).unwrap();
    scribble(&moving.path, 0, 8);
    moving.source.id = snapshot_id("s");
    moving.intake.source = snapshot_id("s").to_string();
    (moving, expected)
}

/// As when a claim that has grown is rolled back.
fn a_snapshot_fills_a_larger_volume(from: &Rig, to: &Rig, filesystem: &str) {
    let (mut moving, expected) = of_snapshot(from, to, filesystem);
    moving.spec.size = moving.size + Bytes::mib(12);
    assert_eq!(moving.complete(&expected).pass, 2);
    if filesystem != "none" {
        let usable = |path: &str| Bytes(host::filesystem::usage(path.as_ref()).unwrap().bytes.total);
        let gained = usable(&to.mount("b", filesystem)) - usable(&moving.path);
        assert!(gained >= Bytes::mib(10), "{filesystem} has gained {gained}");
        to.unmount("b");
    }
    from.erase(&snapshot_id("s"));
    moving.clean_up();
}

#[test]
fn a_snapshot_of_a_file_pool_fills_a_larger_volume() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        for filesystem in ["ext4", "xfs", "none"] {
            a_snapshot_fills_a_larger_volume(&from, &to, filesystem);
        }
    });
}

#[test]
#[ignore = "wide"]
fn snapshots_go_between_all_kinds_of_pool() {
    in_guest(|dir| {
        let [files, thick, thin] = [file_node(dir, "files", "ext4"), thick_node(dir), thin_node(dir)];
        for filesystem in ["ext4", "none"] {
            for (from, to) in [(&files, &thick), (&thick, &thin), (&thin, &files)] {
                a_snapshot_fills_a_larger_volume(from, to, filesystem);
            }
        }
    });
}

#[test]
fn a_snapshot_or_a_copy_that_has_changed_on_its_disk_gives_no_volume() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let (moving, _) = of_snapshot(&from, &to, "none");
        moving.pass(1);
        scribble(to.file("b.partial").to_str().unwrap(), 8, 1);
        assert!(matches!(moving.run_until(|_| false), Err(Error::Copy(CopyFailure::Differs))));
        to.assert_nothing_left(&to.pool);

        let image = from.file(&format!("{}.img", snapshot_id("s")));
        sh(&format!("printf x | dd of={} bs=1 seek=9000000 conv=notrunc,fsync status=none", image.display()));
        assert!(matches!(moving.run_until(|_| false), Err(Error::Copy(CopyFailure::Corrupt))));
        to.assert_nothing_left(&to.pool);

        from.erase(&snapshot_id("s"));
        assert!(matches!(moving.run_until(|_| false), Err(Error::Copy(CopyFailure::AtTheSource(_)))));
        moving.clean_up();
    });
}
