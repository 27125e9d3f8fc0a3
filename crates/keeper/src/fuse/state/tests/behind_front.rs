//! A client behind a front.

use api::fuse_client::Traits;

use super::*;

const BACKLOG: Uploads = Uploads { files: 1, bytes: 1 << 30, stalled: false };

fn fronted(writes: Writes) -> Rig {
    let mut rig = Rig::new(writes, false);
    rig.state.report.behind_front = Some(Traits::of(&[]));
    rig.order(Order::Serve { alone: false });
    assert!(rig.mount().contains(&OfferToFront));
    rig.send(Input::Front { generation: 1, status: Some(Default::default()) });
    rig
}

fn flushed(writes: Writes, must_upload: bool, uploads: Option<Uploads>) -> Rig {
    let mut rig = fronted(writes);
    rig.order(Order::Flush { must_upload });
    assert!(rig.state.wanted_of_front().holds_calls && !rig.report().paused);
    rig.send(Input::Flushed { generation: 1, uploads });
    rig
}

#[test]
fn a_crash_loop_is_counted_and_not_slowed() {
    let mut rig = fronted(Writes::AtClose);
    for deaths in 1..=50 {
        assert!(rig.die(SIGSEGV).contains(&Start));
        rig.mount();
        assert_eq!(rig.report().deaths, deaths);
    }
    rig.wait(seconds(31));
    assert_eq!(rig.report().deaths, 0);
}

#[test]
fn once_a_client_has_served_its_successors_are_tried_each_second() {
    let mut rig = fronted(Writes::AtClose);
    rig.die(SIGKILL);
    for _ in 0..10 {
        rig.exit(Exit::Status(1));
        assert!(rig.time_until(&Start).unwrap() <= seconds(1));
    }
}

#[test]
fn calls_are_held_only_for_uploads_that_a_successor_cannot_take_over() {
    for (case, writes, must_upload, uploads, waits) in [
        ("stored by the front", Writes::AtClose, false, None, false),
        ("a few files", Writes::Cached, false, Some(BUSY), false),
        ("the successor has another cache", Writes::Cached, true, Some(BUSY), true),
        ("a backlog", Writes::Cached, false, Some(BACKLOG), true),
        ("an unknown client", Writes::Unknown, false, None, true),
    ] {
        assert_eq!(flushed(writes, must_upload, uploads).report().paused, !waits, "{case}");
    }
    let mut rig = flushed(Writes::Cached, false, Some(BACKLOG));
    assert!(!rig.order(Order::GiveWay).contains(&KillAndWait));
    rig.measure(Uploads { stalled: true, ..BACKLOG });
    assert!(rig.order(Order::GiveWay).contains(&KillAndWait));
    assert_eq!(rig.report().role, Role::Relieved);
}

#[test]
fn a_flushed_client_is_started_again_if_the_agent_does_not_take_it_away() {
    let mut rig = flushed(Writes::AtClose, false, None);
    assert_eq!(rig.time_until(&Start), Some(seconds(5)));
    assert!(!rig.state.wanted_of_front().holds_calls && rig.report().deaths == 0);
}

#[test]
fn a_client_that_hangs_is_shown_to_the_front_and_makes_way_without_a_flush() {
    let mut rig = fronted(Writes::AtClose);
    rig.wait(seconds(9));
    assert!(!rig.state.wanted_of_front().is_hung);
    rig.wait(seconds(2));
    assert!(rig.state.wanted_of_front().is_hung);
    assert!(rig.order(Order::Flush { must_upload: false }).contains(&KillAndWait));
}

#[test]
fn a_client_that_does_not_finish_its_flush_holds_calls_only_for_the_pause_timeout() {
    let mut rig = fronted(Writes::AtClose);
    rig.order(Order::Flush { must_upload: false });
    rig.wait(seconds(59));
    assert!(!rig.report().paused);
    rig.wait(seconds(2));
    assert!(rig.report().paused);
}

#[test]
fn a_dismissed_client_runs_until_the_front_has_written_its_files_again() {
    let mut rig = fronted(Writes::AtClose);
    let status = front::protocol::Status { is_recovering: true, ..Default::default() };
    rig.send(Input::Front { generation: 1, status: Some(status) });
    rig.order(Order::Dismiss);
    assert!(!rig.wait(seconds(30)).contains(&Terminate));
    assert!(rig.send(Input::Front { generation: 1, status: Some(Default::default()) }).contains(&Terminate));
}
