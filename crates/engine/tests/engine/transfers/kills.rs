//! The process at one end of a move dies after each of its steps, and another takes over.

use std::{collections::BTreeSet, time::Duration};

use api::Bytes;
use lab::{Cmd, in_guest_within, isolated};
use serde_json::json;

use super::{Line, Move, Writer, file_node, thick_node, thin_node};
use crate::{MORTAL_ENGINE, Rig, id, sh};

/// Each test makes a whole move for each of its steps, which takes up to 20 s in a guest.
const DEADLINE: Duration = Duration::from_secs(1500);

#[derive(Clone, Copy, PartialEq)]
enum End {
    Receiver,
    Sender,
}

/// Has a process do that end of one slice. Returns the step that it died after, unless it had fewer.
fn mortal_slice(moving: &Move, end: End, is_closed: bool, step: usize) -> Option<String> {
    let mortal = |role, rig: &Rig, socket| {
        let size = moving.size.0.to_string();
        let rest = [&json!(rig.pool).to_string(), moving.filesystem, &size, &step.to_string()];
        Cmd::new(MORTAL_ENGINE).arg(role).arg(socket).arg(rig.dir.join("home")).args(rest)
    };
    let output = if end == End::Receiver {
        moving.serve(Line::default(), || mortal("receive", moving.to, &moving.intake.socket).output())
    } else {
        let socket = moving.from.dir.join("sender");
        let listener = host::socket::listen(&socket).unwrap();
        let sender = mortal(if is_closed { "close-and-send" } else { "send" }, moving.from, &socket).spawn().unwrap();
        let (stream, _) = lab::wait_for("the sender", || Ok(Some(listener.accept()?))).unwrap();
        let _ = Line::default().carry(&moving.intake.socket, stream, || moving.receive());
        sender.wait(Duration::from_secs(180))
    };
    let output = output.unwrap();
    assert!(matches!(output.status.code(), Some(0 | 9)), "{}", output.stderr);
    (!output.status.success()).then(|| output.stdout.trim().to_owned())
}

/// In each move, that end dies after the same number of steps in the first pass, in the second and in the last.
fn die_after_each_step(from: &Rig, to: &Rig, end: End, expected_steps: &[&str]) {
    let moving = Move::with_ballast(from, to, "ext4", 16, Bytes::MIB);
    // Like each later move, the first finds the tracker of an earlier one, so the steps keep their numbers.
    moving.pass(1);
    moving.undo();
    let mut steps = BTreeSet::new();
    for step in 1.. {
        let mut deaths = Vec::new();
        let writer = Writer::start(&moving.path);
        for pass in [1, 2] {
            let death = mortal_slice(&moving, end, false, step);
            writer.await_writes();
            // The last pass takes over from the second in every other move.
            if death.is_some() && (pass == 1 || step % 2 == 0) {
                moving.pass(pass);
            }
            deaths.extend(death);
        }
        drop(writer);
        let expected = moving.stop();
        deaths.extend(mortal_slice(&moving, end, true, step));
        moving.complete(&expected);
        to.erase(&id("b"));
        to.assert_nothing_left(&to.pool);
        moving.reopen();
        if deaths.is_empty() {
            break;
        }
        steps.extend(deaths);
    }
    moving.clean_up();
    assert!(expected_steps.iter().all(|start| steps.iter().any(|step| step.starts_with(start))), "{steps:#?}");
}

#[test]
#[ignore = "wide"]
fn no_death_of_a_receiver_makes_a_move_wrong() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        die_after_each_step(&from, &to, End::Receiver, &["reserve", "flush the copy", "rename"]);
    });
}

#[test]
fn no_death_of_a_sender_makes_a_move_wrong_or_leaves_its_volume_frozen() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        let holding = if crate::copies::has_device_mapper() { "run dmsetup" } else { "freeze the filesystem" };
        die_after_each_step(&from, &to, End::Sender, &[holding, "rename"]);
    });
}

#[test]
#[ignore = "wide"]
fn no_death_of_a_sender_loses_a_write_between_two_trackers() {
    in_guest_within(DEADLINE, |dir| {
        let [from, to] = ["from", "to"].map(|name| file_node(dir, name, "ext4"));
        let moving = Move::with_ballast(&from, &to, "none", 72, Bytes::MIB);
        let dies = |step: &usize| {
            let writer = Writer::start(&moving.path);
            moving.pass(1);
            // Zeros count as changes, and cost the least to move.
            sh(&format!("blkdiscard --zeroout --offset 6MiB {}", moving.path));
            let death = mortal_slice(&moving, End::Sender, false, *step);
            writer.await_writes();
            drop(writer);
            moving.complete(&moving.stop());
            to.erase(&id("b"));
            moving.reopen();
            death.is_some()
        };
        assert!((1..).take_while(dies).count() > 10);
        moving.clean_up();
    });
}

#[test]
#[ignore = "wide"]
fn no_death_of_a_receiver_makes_a_thick_volume_wrong() {
    in_guest_within(DEADLINE, |dir| {
        let steps = ["run lvcreate", "flush the copy", "run lvchange"];
        die_after_each_step(&file_node(dir, "files", "ext4"), &thick_node(dir), End::Receiver, &steps);
    });
}

#[test]
#[ignore = "wide"]
fn no_death_of_a_sender_leaves_a_layer_suspended_or_a_move_wrong() {
    in_guest_within(DEADLINE, |dir| {
        let [from, to] = ["from", "to"].map(|name| file_node(dir, name, "ext4"));
        die_after_each_step(&from, &to, End::Sender, &["run dmsetup"]);
    });
}

#[test]
#[ignore = "wide"]
fn no_death_of_a_sender_leaves_a_thick_volume_suspended_or_a_move_wrong() {
    in_guest_within(DEADLINE, |dir| {
        let steps = ["run lvcreate", "run lvconvert"];
        die_after_each_step(&thick_node(dir), &file_node(dir, "files", "ext4"), End::Sender, &steps);
    });
}

#[test]
#[ignore = "wide"]
fn no_death_of_a_sender_leaves_a_thin_volume_suspended_or_a_move_wrong() {
    in_guest_within(DEADLINE, |dir| {
        let steps = ["run lvcreate", "run dmsetup"];
        die_after_each_step(&thin_node(dir), &file_node(dir, "files", "ext4"), End::Sender, &steps);
    });
}
