//! What the records of the two volumes say, and what follows from that.

use api::{
    Bytes,
    local_volume::{Step, Succession},
};
use lab::{in_guest, isolated};
use mountwright_engine::{Error, Refusal, Staging, VolumeSpec};
use values::Orphan;

use super::{Move, contents, file_node, thick_node, thin_node};
use crate::{Rig, id, new_engine};

fn on_record(rig: &Rig, name: &str) -> Orphan {
    rig.engine.identify(vec![(id(name), Bytes::ZERO)], &rig.pool.location).unwrap().remove(0)
}

fn only_one_of_the_two_can_be_written(from: &Rig, to: &Rig, filesystem: &str) {
    let mut moving = Move::new(from, to, filesystem);
    // The longest that Kubernetes allows.
    let long = |letter: &str| letter.repeat(253);
    let claim = moving.spec.claim.as_mut().unwrap();
    claim.name = long("c");
    claim.storage_class_name = long("s");
    claim.volume_name = Some(long("v"));

    let staging = Staging { filesystem: moving.source.filesystem, ..from.staging("a", &[]) };
    let [running, late] = ["running", "late"].map(|pod| from.dir.join(pod));
    let is_closed = |outcome: Result<bool, Error>| matches!(outcome, Err(Error::Unusable(Refusal::Closed { .. })));
    from.engine.publish(&staging, &running, false).unwrap();
    moving.pass(1);
    assert!(!moving.order(Step::Close));
    assert!(is_closed(from.engine.publish(&staging, &late, false)));
    assert!(!from.engine.publish(&staging, &running, false).unwrap());
    moving.pass(2);
    assert!(to.engine.stage(&to.staging("b", &[])).is_err());

    from.engine.unpublish(&staging.id, &running).unwrap();
    let expected = moving.stop();
    let assert_closed = || {
        let fresh = new_engine(&from.dir);
        assert!(is_closed(fresh.stage(&staging)) && is_closed(fresh.publish(&staging, &late, true)));
        assert!(is_closed(fresh.grow(&staging.id, &from.spec(filesystem, 64), &from.pool).map(|_| true)));
    };
    assert_closed();
    moving.run_until(|_| false).unwrap();
    let new = on_record(to, "b");
    assert_eq!((new.standby, new.volume_name, new.claim), (true, Some(long("v")), Some(format!("team/{}", long("c")))));
    let old = on_record(from, "a");
    assert_eq!((old.successor.as_deref(), old.replaced), (Some("b"), false));

    // Only the move that has closed it can open it.
    let succession = Some(Succession { successor: "c".into(), step: Step::CallOff });
    from.engine.follow_succession(&staging.id, &VolumeSpec { succession, ..from.spec(filesystem, 41) }).unwrap();
    assert_closed();
    moving.reopen();
    assert_eq!(on_record(from, "a").successor, None);
    moving.stop();

    moving.order(Step::Replace);
    moving.order(Step::CallOff);
    assert!(on_record(from, "a").replaced);
    assert_closed();

    // Once the new one has been mounted it may have new data, so nothing undoes it.
    moving.assert_target(&expected);
    let new = on_record(to, "b");
    assert_eq!((new.standby, new.volume_name), (false, Some(long("v"))));
    assert!(!to.engine.undo_create(&id("b"), "first", &to.pool.location).unwrap());

    moving.order(Step::Reopen);
    assert_eq!(contents(&from.mount("a", filesystem), moving.size), expected);
    moving.clean_up();
}

#[test]
fn a_closed_file_volume_takes_no_new_mount_until_it_is_reopened() {
    isolated(|dir| {
        let [from, to] = ["xfs", "ext4"].map(|disk| file_node(dir, disk, disk));
        for filesystem in ["ext4", "none"] {
            only_one_of_the_two_can_be_written(&from, &to, filesystem);
        }
    });
}

#[test]
#[ignore = "wide"]
fn a_closed_logical_volume_takes_no_new_mount_until_it_is_reopened() {
    in_guest(|dir| {
        let [thick, thin] = [thick_node(dir), thin_node(dir)];
        only_one_of_the_two_can_be_written(&thick, &thin, "ext4");
        only_one_of_the_two_can_be_written(&thin, &thick, "none");
    });
}
