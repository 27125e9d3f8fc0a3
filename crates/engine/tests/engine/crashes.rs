//! A volume's whole life, cut off after each step. The engine keeps nothing in memory, and a panic closes its
//! descriptors and drops its locks as a kill does, so the same engine stands for the one that starts next.

use std::{
    collections::BTreeSet,
    fs,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Mutex,
};

use api::{
    Bytes,
    local_volume::{Filesystem, Location},
};
use lab::{in_guest, isolated};
use mountwright_engine::{Error, Staging};

use crate::{Rig, growth::assert_zeros, id, sh};

struct Crash;

/// Which steps to crash after: only the one of this number, or else each once.
#[derive(Default)]
struct Plan {
    only: Option<usize>,
    passed: usize,
    operation: Option<&'static str>,
    this_attempt: Vec<String>,
    crashes: BTreeSet<String>,
}

static PLAN: Mutex<Option<Plan>> = Mutex::new(None);

fn with_plan<T>(work: impl FnOnce(&mut Plan) -> T) -> T {
    work(PLAN.lock().unwrap().get_or_insert_default())
}

fn passed(step: &str) {
    let is_due = with_plan(|plan| {
        let Some(operation) = plan.operation else { return false };
        let step = host::steps::outline(step);
        let name =
            format!("{operation}: {step} #{}", plan.this_attempt.iter().filter(|earlier| **earlier == step).count());
        plan.this_attempt.push(step);
        plan.passed += 1;
        plan.only.is_none_or(|only| only == plan.passed) && plan.crashes.insert(name)
    });
    if is_due {
        resume_unwind(Box::new(Crash));
    }
}

/// Returns whether it came to its end.
fn attempt<T>(operation: &'static str, work: &impl Fn() -> Result<T, Error>) -> bool {
    with_plan(|plan| (plan.operation, plan.this_attempt) = (Some(operation), Vec::new()));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let crashes = with_plan(|plan| plan.operation.take().map(|_| plan.crashes.clone()));
    match outcome {
        Ok(Ok(_)) => true,
        // The kernel lets a loop device go a moment after its last user, and zeroing comes in slices.
        Ok(Err(Error::InUse { .. } | Error::Unfinished { .. })) => false,
        Ok(Err(error)) => panic!("{operation} failed: {error}, after {crashes:#?}"),
        Err(panic) if panic.is::<Crash>() => false,
        Err(panic) => resume_unwind(panic),
    }
}

/// Repeats the operation until it ends, and checks what must hold after each crash.
fn persist<T>(operation: &'static str, work: impl Fn() -> Result<T, Error>, meanwhile: impl Fn()) {
    let has_ended = |_| {
        let has_ended = attempt(operation, &work);
        if !has_ended {
            meanwhile();
        }
        has_ended
    };
    lab::wait_until(operation, || Ok((0..100).any(has_ended))).unwrap();
}

/// Returns the steps after which it crashed.
fn live(rig: &Rig, filesystem: &str, only: Option<usize>) -> BTreeSet<String> {
    host::steps::observe(passed);
    with_plan(|plan| *plan = Plan { only, ..Plan::default() });
    let engine = &rig.engine;
    let raw = filesystem == "none";
    let sizes = if filesystem == "xfs" { [300, 332] } else { [16, 32] };
    let staging = Staging { filesystem: if raw { Filesystem::Raw } else { Filesystem::Ext4 }, ..rig.staging("a", &[]) };
    let volume = &staging.id;
    let location = &staging.location;
    let target = rig.dir.join("target");
    let data = if raw { target.clone() } else { target.join("kept") }.display().to_string();
    let is_mounted = || host::mountinfo::at(&target).unwrap().is_some();
    let assert_data = || assert_eq!(sh(&format!("head -c 8 {data}")), "precious");

    let assert_whole_or_absent =
        || assert!(engine.describe(volume, location).unwrap().is_none_or(|found| found.filesystem.is_some()));
    persist("create", || rig.create("a", filesystem, sizes[0]), assert_whole_or_absent);
    persist("stage", || engine.stage(&staging), || {});
    persist("publish", || engine.publish(&staging, &target, false), || {});
    assert!(is_mounted());
    if raw {
        assert_zeros(&data, 0, sizes[0]);
    } else {
        assert_eq!(sh(&format!("ls -A {0}; stat -c %a {0}", target.display())), "777");
    }
    sh(&format!("printf precious | dd of={data} conv=fsync status=none"));

    // The order is repeated, as after a crash before its answer. That must format nothing.
    persist("create again", || rig.create("a", filesystem, sizes[0]), assert_data);
    // Growing ext4 takes a capability that the machine may lack, so that is left to the guest.
    if filesystem != "ext4" || !matches!(location, Location::Directory(_)) {
        let usable = || host::filesystem::usage(&target).unwrap().bytes.total >> 20;
        let before = usable();
        persist(
            "grow",
            || rig.grow("a", filesystem, sizes[1]),
            || {
                let reported = engine.check(volume, &rig.spec(filesystem, sizes[1])).unwrap();
                assert!(
                    reported == Bytes::mib(sizes[0]) || raw || usable() > before,
                    "it reports a size that it lacks"
                );
            },
        );
        assert_eq!(engine.check(volume, &rig.spec(filesystem, sizes[1])).unwrap(), Bytes::mib(sizes[1]));
        if raw {
            assert_zeros(&data, 1, sizes[1] - 1);
        } else {
            assert!(usable() - before >= (sizes[1] - sizes[0]) * 8 / 10);
        }
    }

    let take_away = || {
        persist("unpublish", || engine.unpublish(volume, &target), || {});
        persist("unstage", || engine.unstage(volume, &staging.point), || {});
    };
    take_away();
    let assert_never_writable = || assert!(host::mountinfo::at(&target).unwrap().is_none_or(|mount| mount.read_only));
    persist("publish unstaged", || engine.publish(&staging, &target, true), assert_never_writable);
    assert_data();
    take_away();

    persist("erase", || engine.erase(volume, location), || {});
    assert!(!fs::exists(&target).unwrap() && fs::read_dir(&staging.point).unwrap().next().is_none());
    assert_empty(rig);
    with_plan(|plan| plan.crashes.clone())
}

fn assert_empty(rig: &Rig) {
    assert_eq!(rig.engine.scan(&rig.pool, true).unwrap().volumes, [].into());
    if rig.file("").exists() {
        assert_eq!(rig.files(), "");
        let attached = || sh(&format!("losetup -nO BACK-FILE | grep -F {} || true", rig.file("").display()));
        lab::wait_until("the loop devices to go", || Ok(attached().is_empty())).unwrap();
    }
}

#[track_caller]
fn assert_crashed_after(crashes: &BTreeSet<String>, steps: &[&str]) {
    println!("{} crashes", crashes.len());
    assert!(steps.iter().all(|step| crashes.iter().any(|crash| crash.starts_with(step))), "{crashes:#?}");
}

#[test]
fn a_file_volume_survives_one_crash_after_any_step() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for (filesystem, own) in [("ext4", "create: run mkfs"), ("xfs", "grow: grow"), ("none", "grow: reserve")] {
            let crashes =
                (1..).map(|step| live(&rig, filesystem, Some(step))).take_while(|crashes| !crashes.is_empty());
            let steps = ["create: rename", "stage: mount on", "publish: mount on", "unstage: ", "erase: remove", own];
            assert_crashed_after(&crashes.flatten().collect(), &steps);
        }
    });
}

#[test]
fn a_creation_that_is_undone_after_a_crash_at_any_step_leaves_nothing() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        host::steps::observe(passed);
        let cut_off = (1..).take_while(|step| {
            with_plan(|plan| *plan = Plan { only: Some(*step), ..Plan::default() });
            let ended = attempt("create", &|| rig.create("a", "ext4", 16));
            lab::wait_for("the undoing", || Ok(Some(rig.engine.undo_create(&id("a"), "first", &rig.pool.location)?)))
                .unwrap();
            assert_empty(&rig);
            !ended
        });
        assert!(cut_off.count() > 8);
    });
}

#[test]
#[ignore = "wide"]
fn logical_volumes_survive_a_crash_after_every_step() {
    in_guest(|dir| {
        sh("yes old | dd of=/dev/scratch0 bs=1M seek=1 count=40 iflag=fullblock status=none");
        let assert_zeroed =
            || assert_eq!(sh("tail -c +1048577 /dev/scratch0 | head -c 40M | grep -ac precious || true"), "0");
        let thick = Rig::on_lvm(dir, "thick", &["/dev/scratch0"]);
        assert_crashed_after(
            &live(&thick, "none", None),
            &["create: run lvcreate", "grow: run lvextend", "erase: run lvrename"],
        );
        assert_zeroed();
        assert_crashed_after(&live(&thick, "ext4", None), &["create: run mkfs", "grow: grow", "erase: run lvremove"]);
        assert_zeroed();
        let thin = Rig::on_lvm(dir, "vg/thin", &["/dev/scratch1"]);
        assert_crashed_after(
            &live(&thin, "ext4", None),
            &["create: run lvchange", "stage: mount on", "erase: run lvremove"],
        );
    });
}
