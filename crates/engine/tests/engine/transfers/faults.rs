//! Connections that end, sources that change under a pass, and the throttle.

use api::{Bytes, local_volume::Step};
use lab::isolated;
use mountwright_engine::{CopyFailure, Error, Received};

use super::{BALLAST, BLANK_MIB, Line, Move, Writer, contents, file_node, scribble};
use crate::{copies::snapshot_id, id, sh};

#[track_caller]
fn cut(moving: &Move, after: u64) {
    let outcome = moving.slice_over(Line { cut_after: Some(after), ..Line::default() });
    assert!(matches!(outcome, Err(Error::Copy(CopyFailure::Disconnected(_)))), "{outcome:?}");
}

#[test]
fn a_move_goes_on_after_its_connection_is_cut_in_any_pass() {
    isolated(|dir| {
        let [ext4, xfs] = ["ext4", "xfs"].map(|disk| file_node(dir, disk, disk));
        for (from, to, filesystem) in [(&ext4, &xfs, "none"), (&xfs, &ext4, "ext4")] {
            let moving = Move::new(from, to, filesystem);
            // Within the answer that begins a pass, and within its blocks.
            let cut_twice = || [20, 1 << 20].map(|after| cut(&moving, after));
            let writer = Writer::start(&moving.path);
            for pass in [1, 2] {
                scribble(&moving.path, 4, 4);
                cut_twice();
                moving.pass(pass);
            }
            drop(writer);
            scribble(&moving.path, 6, 4);
            let expected = moving.stop();
            cut_twice();
            assert!(to.engine.describe(&id("b"), &to.pool.location).unwrap().is_none());
            moving.complete(&expected);
            moving.clean_up();
        }
    });
}

#[test]
fn a_last_pass_does_not_count_if_its_volume_has_been_open_meanwhile() {
    isolated(|dir| {
        let [ext4, xfs] = ["ext4", "xfs"].map(|disk| file_node(dir, disk, disk));
        for (from, to) in [(&ext4, &xfs), (&xfs, &ext4)] {
            let moving = Move::new(from, to, "none");
            moving.pass(2);
            scribble(&moving.path, 0, 4);
            moving.stop();
            cut(&moving, 1 << 20);

            moving.reopen();
            scribble(&moving.path, BLANK_MIB, 1);
            moving.complete(&moving.stop());
            moving.clean_up();
        }
    });
}

/// A snapshot of an idle volume first replays its journal, which writes to it.
#[test]
fn a_snapshot_during_the_last_pass_of_a_crashed_filesystem_loses_nothing() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let moving = Move::of_size(&from, &to, "ext4", 200);
        let path = &moving.path;
        sh(&format!("cd {path}; for n in $(seq 600); do echo old > $n; done"));
        moving.pass(2);
        // Only the journal has the new lengths.
        sh(&format!("cd {path}; for n in $(seq 600); do echo more >> $n; done; sync $(seq 600)"));
        let expected = contents(path, moving.size);
        sh(&format!("xfs_io -x -c shutdown {path}"));
        from.unmount("a");
        lab::wait_until("the volume to be unused", || Ok(moving.order(Step::Close))).unwrap();

        let snapshot = || drop(from.snapshot("s", "ext4").unwrap());
        moving.slice_over(Line { before_reads: Some(&snapshot), ..Line::default() }).unwrap();
        moving.complete(&expected);
        from.erase(&snapshot_id("s"));
        moving.clean_up();
    });
}

#[test]
fn the_second_pass_mends_what_the_targets_disk_has_not_kept() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let moving = Move::new(&from, &to, "none");
        moving.pass(1);
        scribble(to.file("b.partial").to_str().unwrap(), 8, 1);
        moving.complete(&moving.stop());
        moving.clean_up();
    });
}

#[test]
fn a_volume_that_grows_during_its_move_is_refused_by_a_smaller_target_and_copied_anew_to_a_larger() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let mut moving = Move::of_size(&from, &to, "none", 32);
        moving.spec.size = Bytes::mib(48);
        moving.pass(1);
        moving.size = from.grow("a", "none", 40).unwrap();
        scribble(&moving.path, 36, 4);
        assert!(matches!(moving.run_until(|_| false), Err(Error::Copy(CopyFailure::Differs))));
        moving.pass(1);
        moving.complete(&moving.stop());

        to.erase(&id("b"));
        moving.reopen();
        moving.pass(1);
        from.grow("a", "none", 56).unwrap();
        assert!(matches!(moving.run_until(|_| false), Err(Error::Copy(CopyFailure::TooSmall { .. }))));
        moving.clean_up();
    });
}

#[test]
fn a_throttle_limits_each_slice_until_the_source_is_closed() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let mut moving = Move::new(&from, &to, "none");
        moving.intake.bytes_per_second = Some(Bytes::MIB);
        let Received::Underway(first, _) = moving.slice_over(Line::default()).unwrap() else { panic!() };
        // A slice asks for two seconds, and a quarter of a second's worth may be on its way then.
        assert!(first.sent > Bytes::ZERO && first.sent <= Bytes::mib(3), "{first:?}");
        assert!(first.total >= BALLAST);

        // At this rate, the rest would take longer than the test waits.
        moving.intake.bytes_per_second = Some(Bytes(1));
        moving.complete(&moving.stop());
        moving.clean_up();
    });
}

#[test]
fn a_move_that_is_undone_leaves_nothing_at_either_end() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let moving = Move::new(&from, &to, "ext4");
        for is_whole in [false, true] {
            moving.pass(1);
            assert_eq!(to.engine.copies_under_way().unwrap(), [(id("b"), to.pool.location.clone())]);
            let expected = moving.stop();
            if is_whole {
                moving.run_until(|_| false).unwrap();
            }
            assert!(from.engine.tidy_trackers(|target| target == "b").unwrap());
            moving.undo();
            to.assert_nothing_left(&to.pool);
            assert!(!from.engine.tidy_trackers(|_| false).unwrap());
            assert_eq!(from.files(), "a.img a.json");
            moving.reopen();
            assert_eq!(contents(&moving.path, moving.size), expected);
        }
        moving.clean_up();
    });
}
