//! The same stories on each kind of pool, and so with each kind of tracker.

use std::{fs::File, os::unix::fs::FileExt};

use api::{Bytes, local_volume::Step};
use lab::{in_guest, isolated};
use mountwright_engine::{CopyFailure, Error};

use super::{
    BALLAST, BLANK_MIB, Line, Move, Writer, a_busy_volume_moves, contents, file_node, scribble, thick_node, thin_node,
};
use crate::{
    Rig,
    copies::{has_device_mapper, snapshot_id},
    id, sh,
};

#[derive(Clone, Copy)]
enum Clear {
    Discard,
    WriteZeros,
    /// What a loop device does for a request to write zeros, unless its kernel writes them out.
    PunchImage,
}

/// A block that is cleared may have no storage again, just as at the tracker's instant.
fn what_is_cleared_between_passes_is_zeros(from: &Rig, to: &Rig, how: Clear) {
    let moving = Move::new(from, to, "none");
    let path = &moving.path;
    let command = match how {
        Clear::Discard => format!("blkdiscard {path}"),
        Clear::WriteZeros => format!("blkdiscard --zeroout {path}"),
        Clear::PunchImage => format!("fallocate --punch-hole {}", from.file("a.img").display()),
    };
    let clear = |at_mib: u64| sh(&format!("{command} --offset {at_mib}MiB --length 1MiB; blockdev --flushbufs {path}"));
    let is_tracked = moving.pass(1).tracked;
    scribble(path, BLANK_MIB, 2);
    moving.pass(2);
    clear(BLANK_MIB);
    clear(8);
    sh(&format!("cmp -i {BLANK_MIB}M -n 1M {path} /dev/zero"));
    assert_eq!(moving.complete(&moving.stop()).tracked, is_tracked);
    moving.clean_up();
}

/// The kernel writes out a device's cache only when its last user closes it, and that need not be the pod.
fn what_a_pod_left_in_the_cache_arrives(from: &Rig, to: &Rig) {
    let moving = Move::new(from, to, "none");
    moving.pass(2);
    let node = host::block::at(moving.path.as_ref()).unwrap().unwrap().node().unwrap();
    let onlooker = File::open(&node).unwrap();
    File::options().write(true).open(&node).unwrap().write_all_at(b"unsynced", BLANK_MIB << 20).unwrap();
    moving.complete(&moving.stop());
    drop(onlooker);
    moving.clean_up();
}

fn a_tracker_with_many_changes_is_replaced(from: &Rig, to: &Rig, filesystem: &str) {
    let moving = Move::of_size(from, to, filesystem, 128);
    let trackers = || sh(&format!("ls {}/home/trackers", from.dir.display()));
    let writer = Writer::start(&moving.path);
    moving.pass(1);
    let first = trackers();
    scribble(&moving.path, BLANK_MIB, 66);
    moving.pass(2);
    assert!(trackers() != first && trackers().lines().count() == 1, "{first} became {}", trackers());
    writer.await_writes();
    drop(writer);
    let last = moving.complete(&moving.stop());
    assert!(last.tracked && last.total < BALLAST, "{last:?}");
    moving.clean_up();
}

/// The snapshot is under way during the second pass, and takes the place of the tracker.
fn a_snapshot_in_the_middle_is_right_and_so_is_the_move(from: &Rig, to: &Rig) {
    let moving = Move::new(from, to, "ext4");
    assert!(moving.pass(1).tracked);
    scribble(&moving.path, 0, 6);
    let at_the_instant = contents(&moving.path, moving.size);
    from.step("s", "ext4").unwrap();
    assert!(!from.engine.tidy_trackers(|_| true).unwrap());
    let writer = Writer::start(&moving.path);
    moving.pass(2);
    from.snapshot("s", "ext4").unwrap();
    writer.await_writes();
    drop(writer);
    moving.complete(&moving.stop());

    from.copy("c", from.source(snapshot_id("s"), "ext4"), moving.size.0 >> 20).unwrap();
    assert_eq!(contents(&from.mount("c", "ext4"), moving.size), at_the_instant);
    from.unmount("c");
    [id("c"), snapshot_id("s")].iter().for_each(|id| from.erase(id));
    moving.clean_up();
}

/// Its pods stop and start between the passes, so its devices go and come again while it is tracked.
fn a_volume_that_is_idle_at_times_moves(from: &Rig, to: &Rig, filesystem: &str) {
    let moving = Move::new(from, to, filesystem);
    from.unmount("a");
    assert!(moving.pass(1).tracked);
    scribble(&from.mount("a", filesystem), 2, 4);
    let expected = contents(&moving.path, moving.size);
    from.unmount("a");
    moving.pass(2);
    lab::wait_until("the volume to be unused", || Ok(moving.order(Step::Close))).unwrap();
    let last = moving.complete(&expected);
    assert!(last.tracked && last.total < BALLAST, "{last:?}");
    moving.clean_up();
}

/// The pool has little to spare, so the tracker's room is less than what is written.
fn a_tracker_that_runs_out_of_room_is_done_without(from: &Rig, to: &Rig) {
    let mut moving = Move::of_size(from, to, "none", 64);
    moving.source.pool.limit = Some(Bytes::mib(96));
    assert!(moving.pass(2).tracked);
    scribble(&moving.path, 0, 40);
    let last = moving.complete(&moving.stop());
    assert!(!last.tracked);
    moving.clean_up();
}

#[test]
fn a_volume_moves_from_a_file_pool_on_ext4() {
    isolated(|dir| {
        let from = file_node(dir, "from", "ext4");
        let to = file_node(dir, "to", "xfs");
        for filesystem in ["ext4", "xfs", "none"] {
            a_busy_volume_moves(&from, &to, filesystem, has_device_mapper());
        }
        what_is_cleared_between_passes_is_zeros(&from, &to, Clear::PunchImage);
        what_a_pod_left_in_the_cache_arrives(&from, &to);
        a_volume_that_is_idle_at_times_moves(&from, &to, "xfs");
    });
}

/// Runs the story from a pool on XFS to one on Btrfs, and the other way.
fn with_reflinks(story: impl Fn(&Rig, &Rig)) {
    isolated(|dir| {
        let [xfs, btrfs] = ["xfs", "btrfs"].map(|disk| file_node(dir, disk, disk));
        story(&xfs, &btrfs);
        story(&btrfs, &xfs);
    });
}

#[test]
fn a_reflink_keeps_the_last_pass_short() {
    with_reflinks(|from, to| {
        for filesystem in ["ext4", "xfs", "none"] {
            a_busy_volume_moves(from, to, filesystem, true);
        }
        a_volume_that_is_idle_at_times_moves(from, to, "ext4");
    });
}

#[test]
fn a_reflink_misses_no_block_that_is_written_and_then_zeroed() {
    with_reflinks(|from, to| what_is_cleared_between_passes_is_zeros(from, to, Clear::PunchImage));
}

#[test]
fn a_reflink_misses_no_write_that_is_still_in_the_cache() {
    with_reflinks(what_a_pod_left_in_the_cache_arrives);
}

#[test]
fn a_reflink_gives_way_to_a_newer_one_and_to_a_snapshot() {
    with_reflinks(|from, to| {
        a_tracker_with_many_changes_is_replaced(from, to, "ext4");
        a_snapshot_in_the_middle_is_right_and_so_is_the_move(from, to);
    });
}

#[test]
fn a_raw_volume_keeps_its_sector_size_and_a_filesystem_takes_the_disks() {
    isolated(|dir| {
        let [small, large] = crate::sectors::two_nodes(dir);
        for (from, to, filesystem, expected) in
            [(&small, &large, "none", "512"), (&large, &small, "none", "4096"), (&small, &large, "ext4", "4096")]
        {
            let moving = Move::new(from, to, filesystem);
            moving.pass(1);
            scribble(&moving.path, 2, 4);
            moving.complete(&moving.stop());
            assert_eq!(to.sector_size("b", moving.source.filesystem), expected);
            moving.clean_up();
        }
    });
}

/// Runs the stories that every tracker must pass.
fn tracks_every_change(from: &Rig, to: &Rig, clear: Clear) {
    a_busy_volume_moves(from, to, "ext4", true);
    what_is_cleared_between_passes_is_zeros(from, to, clear);
    what_a_pod_left_in_the_cache_arrives(from, to);
    a_tracker_with_many_changes_is_replaced(from, to, "none");
    a_snapshot_in_the_middle_is_right_and_so_is_the_move(from, to);
    a_volume_that_is_idle_at_times_moves(from, to, "ext4");
}

#[test]
#[ignore = "wide"]
fn a_layer_tracks_every_change() {
    in_guest(|dir| {
        let [from, to] = [file_node(dir, "files", "ext4"), thick_node(dir)];
        tracks_every_change(&from, &to, Clear::WriteZeros);
        a_tracker_that_runs_out_of_room_is_done_without(&from, &to);
    });
}

#[test]
#[ignore = "wide"]
fn a_thick_snapshot_tracks_every_change() {
    in_guest(|dir| tracks_every_change(&thick_node(dir), &file_node(dir, "files", "ext4"), Clear::WriteZeros));
}

#[test]
#[ignore = "wide"]
fn a_thin_snapshot_tracks_every_change() {
    in_guest(|dir| tracks_every_change(&thin_node(dir), &file_node(dir, "files", "ext4"), Clear::Discard));
}

#[test]
#[ignore = "wide"]
fn xfs_and_raw_volumes_move_between_all_kinds_of_pool_beside_udev() {
    in_guest(|dir| {
        lab::guest::start_udev();
        let [files, thick, thin] = [file_node(dir, "files", "ext4"), thick_node(dir), thin_node(dir)];
        for (from, to) in [(&files, &thick), (&thick, &thin), (&thin, &files)] {
            a_busy_volume_moves(from, to, "none", true);
        }
        for (from, to) in [(&files, &thin), (&thin, &thick), (&thick, &files)] {
            a_busy_volume_moves(from, to, "xfs", true);
        }
    });
}

#[test]
#[ignore = "wide"]
fn a_thick_target_refuses_other_sectors_and_is_zeroed_anew_when_its_note_is_lost() {
    in_guest(|dir| {
        let [small, large] = crate::sectors::two_nodes(dir);
        let thick = thick_node(dir);
        let moving = Move::new(&large, &thick, "none");
        let outcome = moving.slice_over(Line::default());
        assert!(matches!(outcome, Err(Error::Copy(CopyFailure::OtherSectors { .. }))), "{outcome:?}");
        moving.undo();
        moving.clean_up();

        // As a slow disk leaves it, whose zeroing takes several slices.
        let moving = Move::new(&small, &thick, "none");
        let lose_note = || sh(&format!("rm {}/home/received/b", thick.dir.display()));
        assert!(moving.receive().is_err());
        lose_note();
        sh("DM_DISABLE_UDEV=1 lvchange --addtag mountwright/zeroed=33554432 thick/b");
        moving.pass(1);
        lose_note();
        let expected = {
            moving.stop();
            sh(&format!("fallocate --punch-hole --offset 8MiB --length 1MiB {}", small.file("a.img").display()));
            contents(small.file("a.img").to_str().unwrap(), moving.size)
        };
        moving.complete(&expected);
        moving.clean_up();

        // An empty volume is committed in the same call that ends its zeroing.
        let tags = ["format=1", "id=c", "partial", "zeroed=4194304"].map(|tag| format!("--addtag mountwright/{tag}"));
        sh(&format!("DM_DISABLE_UDEV=1 lvcreate --yes --size 8m --name c {} thick", tags.join(" ")));
        assert!(thick.create("c", "none", 8).unwrap());
        assert!(!sh("lvs --noheadings -o tags thick/c").contains("zeroed"));
    });
}
