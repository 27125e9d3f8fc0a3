//! Locks behind a client that passes them on to its backend. The model client's own mount stands for that backend:
//! a lock that is taken directly on it is another node's.

use std::{os::unix::fs::FileExt, path::Path};

use api::node_remotes::Loss;

use crate::{
    client::Manner,
    locker::{self, Kind, Lock, Locker, Wish},
    open,
    processes::isolated,
    rig::Rig,
    wait_until,
};

const KINDS: [Kind; 3] = [Kind::Flock, Kind::Ofd { start: 10, length: 10 }, Kind::Posix { start: 10, length: 10 }];
const REFUSED: Option<i32> = Some(libc::EAGAIN);

fn for_each_kind(test: impl Fn(&Rig, Kind)) {
    isolated(|scratch| {
        for kind in KINDS {
            test(&rig_with_locks(scratch, kind), kind);
        }
    });
}

fn rig_with_locks(scratch: &Path, kind: Kind) -> Rig {
    let mut rig = Rig::new(scratch, Manner::Bindfs, 0);
    rig.traits.has_locks = true;
    rig.journal.note(format_args!("{kind:?}"));
    rig.resume();
    rig
}

fn on_this_node(rig: &Rig) -> Locker {
    Locker::start(&rig.point.join("file"))
}

fn on_another_node(rig: &Rig) -> Locker {
    Locker::start(&rig.client().mount.join("file"))
}

#[test]
fn locks_of_two_processes_conflict_before_and_after_a_crash() {
    for_each_kind(|rig, kind| {
        let mut first = on_this_node(rig);
        let mut second = on_this_node(rig);
        assert_eq!(first.try_to(Wish::Shared, kind), None);
        assert_eq!(second.try_to(Wish::Exclusive, kind), REFUSED);
        rig.crash_and_resume();
        assert_eq!(second.try_to(Wish::Exclusive, kind), REFUSED);
        assert_eq!(second.try_to(Wish::Shared, kind), None);
        assert_eq!(first.try_to(Wish::Unlock, kind), None);
        assert_eq!(second.try_to(Wish::Exclusive, kind), None);
        assert_eq!(first.try_to(Wish::Shared, kind), REFUSED);
        rig.assert_nothing_lost();
    });
}

#[test]
fn a_process_waits_for_a_lock_through_a_crash_and_gets_it_when_it_is_free() {
    for_each_kind(|rig, kind| {
        let mut first = on_this_node(rig);
        let mut second = on_this_node(rig);
        assert_eq!(first.try_to(Wish::Exclusive, kind), None);
        second.wait_for(Wish::Exclusive, kind);
        rig.crash_and_resume();
        wait_until("the second process to be waiting still", || second.is_waiting());
        assert_eq!(first.try_to(Wish::Unlock, kind), None);
        assert_eq!(second.answer(), None);

        first.wait_for(Wish::Exclusive, kind);
        second.kill();
        assert_eq!(first.answer(), None);
    });
}

#[test]
fn a_process_that_waits_for_a_lock_can_be_killed_and_leaves_no_lock() {
    for_each_kind(|rig, kind| {
        let mut holder = on_another_node(rig);
        let mut waiter = on_this_node(rig);
        assert_eq!(holder.try_to(Wish::Exclusive, kind), None);
        waiter.wait_for(Wish::Exclusive, kind);
        waiter.kill();
        assert_eq!(holder.try_to(Wish::Unlock, kind), None);
        let mut next = on_this_node(rig);
        wait_until("the lock to be free", || next.try_to(Wish::Exclusive, kind).is_none());
    });
}

#[test]
fn the_new_client_holds_a_lock_until_it_is_given_up() {
    for_each_kind(|rig, kind| {
        let mut holder = on_this_node(rig);
        assert_eq!(holder.try_to(Wish::Exclusive, kind), None);
        assert_eq!(on_another_node(rig).try_to(Wish::Shared, kind), REFUSED);
        rig.crash_and_resume();
        let mut other = on_another_node(rig);
        assert_eq!(other.try_to(Wish::Shared, kind), REFUSED);
        if !matches!(kind, Kind::Flock) {
            assert_eq!(other.try_to(Wish::Exclusive, Kind::Ofd { start: 20, length: 10 }), None);
        }
        assert_eq!(holder.try_to(Wish::Unlock, kind), None);
        assert_eq!(other.try_to(Wish::Exclusive, kind), None);
    });
}

#[test]
fn a_file_fails_if_another_node_took_its_lock_during_the_pause() {
    for_each_kind(|rig, kind| {
        let lock = Lock { kind, wish: Wish::Exclusive, waits: false };
        let file = open(&rig.point.join("file"));
        locker::take(&file, lock).unwrap();
        rig.crash();
        let theirs = open(&rig.start_client(None).mount.join("file"));
        locker::take(&theirs, lock).unwrap();
        rig.attach();
        rig.await_recovery();
        assert!(file.write_at(b"unguarded", 0).is_err());
        rig.await_loss("file", Loss::LockTaken);
        rig.await_stored("file", b"");
    });
}
