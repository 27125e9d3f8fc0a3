//! Ending a client: when no pod needs it, for a successor, or for its stalled uploads.

use super::{
    super::ending::{RELIEVED_LIFE, STOP_DEADLINE},
    *,
};

#[test]
fn deleting_the_helper_ends_only_a_keeper_that_no_pod_depends_on() {
    let with_waiting_callers = || {
        let mut rig = Rig::running();
        rig.die(SIGKILL);
        rig.exit(Exit::Status(1));
        rig
    };
    let cases: [(&str, Situation, bool); 6] = [
        ("a standby", || Rig::standby(Writes::Cached), true),
        ("failing", Rig::backing_off, true),
        ("failing, with callers that wait", with_waiting_callers, false),
        ("starting", Rig::starting, false),
        ("serving", Rig::running, false),
        ("paused", Rig::paused, false),
    ];
    for (case, situation, exits) in cases {
        let mut rig = situation();
        assert_eq!(rig.send(Input::Terminate), [], "{case}");
        assert_eq!((rig.report().retiring, rig.state.is_done()), (true, exits), "{case}");
    }
}

#[test]
fn a_keeper_without_an_agent_stops_only_if_its_helper_is_deleted() {
    let mut rig = Rig::running();
    rig.send(Input::Abandoned);
    assert!(rig.report().serving);
    rig.send(Input::Terminate);
    rig.send(Input::Abandoned);
    assert!(rig.report().flushing);
}

#[test]
fn a_dismissed_client_runs_until_its_uploads_end_and_a_possible_loss_is_reported() {
    use Writes::{AtClose, Cached, Unknown};
    // The flush period is 10 s, and the upload timeout 60 s.
    for (writes, before, after, stops_after, cut_short) in [
        (AtClose, QUIET, None, 10, false),
        (Cached, BUSY, Some(QUIET), 10, false),
        (Cached, QUIET, Some(STALLED), 10, false),
        (Cached, QUIET, Some(BUSY), 70, false),
        (Unknown, BUSY, Some(QUIET), 10, false),
        (Unknown, QUIET, Some(BUSY), 70, true),
        // A measurement from before the dismissal may have missed the last write.
        (Cached, QUIET, None, 70, false),
        (Cached, STALLED, None, 70, false),
        (Unknown, QUIET, None, 70, true),
    ] {
        let mut rig = Rig::serving(writes);
        rig.measure(before);
        rig.wait(seconds(1));
        rig.order(Order::Dismiss);
        if let Some(uploads) = after {
            rig.measure(uploads);
        }
        let case = format!("{writes:?}, {before:?}, then {after:?}");
        assert!(rig.report().flushing && !rig.report().serving, "{case}");
        assert_eq!(rig.time_until(&Terminate), Some(seconds(stops_after)), "{case}");
        assert_eq!(rig.report().cut_short, cut_short, "{case}");
    }
}

#[test]
fn a_client_stops_as_soon_as_its_last_upload_is_done_however_often_it_is_dismissed() {
    let mut rig = Rig::running();
    rig.order(Order::Dismiss);
    rig.measure(BUSY);
    rig.wait(seconds(30));
    assert_eq!(rig.order(Order::Dismiss), []);
    assert_eq!(rig.measure(QUIET), [DropConnection, Terminate]);
}

#[test]
fn a_recalled_client_serves_again_and_is_not_stopped() {
    let mut rig = Rig::running();
    rig.order(Order::Dismiss);
    rig.order(Order::Recall);
    assert!(rig.report().serving && !rig.report().flushing);
    assert_eq!(rig.time_until(&Terminate), None);
}

#[test]
fn a_stopping_keeper_exits_with_its_last_process_or_after_half_a_minute() {
    let stopping = || {
        let mut rig = Rig::serving(Writes::AtClose);
        rig.order(Order::Dismiss);
        rig.time_until(&Terminate);
        rig
    };
    let exited = |others_remain| Input::Exited { process: PROCESS, exit: Exit::Success, others_remain };
    for (input, exits) in [
        (exited(true), false),
        (Input::Order(Order::Dismiss), false),
        (exited(false), true),
        (Input::NoProcessLeft, true),
    ] {
        let mut rig = stopping();
        rig.send(input);
        assert_eq!(rig.state.is_done(), exits);
        rig.wait(STOP_DEADLINE);
        assert!(rig.state.is_done());
    }
}

#[test]
fn a_dismissed_or_relieved_client_that_dies_is_not_started_again() {
    for order in [Order::Dismiss, Order::Relieve] {
        let mut rig = Rig::running();
        rig.order(order);
        assert!(!rig.die(SIGKILL).contains(&Start));
        assert_eq!(rig.time_until(&Start), None);
    }
}

#[test]
fn a_handover_ends_a_client_that_pods_use_only_while_it_is_paused_or_by_force() {
    let ended = [Park { generation: 1 }, Kill, KillAndWait, ReleaseCache];
    let counted_and_ended = [&[CountCalls { then: AfterPause::GiveWay }], &ended[..]].concat();
    let unused = [DropConnection, Kill, KillAndWait, ReleaseCache];
    let cases: [(Situation, Order, &[Action], Role); 11] = [
        (Rig::running, Order::GiveWay, &[], Role::Writer),
        (Rig::running, Order::Retry, &[], Role::Writer),
        (Rig::running, Order::Relieve, &[], Role::Relieved),
        (Rig::running, Order::End, &ended, Role::Relieved),
        (Rig::paused, Order::GiveWay, &counted_and_ended, Role::Relieved),
        (Rig::paused, Order::Relieve, &ended, Role::Relieved),
        (Rig::paused, Order::Resume, &[Resume], Role::Writer),
        (Rig::paused, Order::Dismiss, &[Resume], Role::Writer),
        (Rig::starting, Order::GiveWay, &unused, Role::Relieved),
        (Rig::taking_over, Order::Relieve, &unused, Role::Relieved),
        (Rig::backing_off, Order::GiveWay, &[DropConnection, Kill, ReleaseCache], Role::Relieved),
    ];
    for (row, (situation, order, actions, role)) in cases.into_iter().enumerate() {
        let mut rig = situation();
        assert_eq!(rig.order(order), actions, "row {row}");
        assert_eq!((rig.report().role, rig.report().paused), (role, false), "row {row}");
    }
}

#[test]
fn a_call_under_way_prevents_a_pause_and_ends_one() {
    let mut rig = Rig { has_a_call: true, ..Rig::running() };
    rig.order(Order::Pause);
    assert!(!rig.report().paused);
    for (order, then) in [(Order::GiveWay, AfterPause::GiveWay), (Order::Retry, AfterPause::Retry)] {
        let mut rig = Rig { has_a_call: true, ..Rig::paused() };
        assert_eq!(rig.order(order), [CountCalls { then }, Resume]);
        assert!(rig.report().serving);
    }
}

#[test]
fn a_paused_client_goes_on_by_itself_and_a_late_request_does_not_end_it() {
    let mut rig = Rig::paused();
    assert_eq!(rig.time_until(&Resume), Some(seconds(2)));
    assert_eq!(rig.order(Order::GiveWay), []);
}

#[test]
fn a_keeper_that_has_given_way_never_writes_again() {
    let mut rig = Rig::paused();
    rig.order(Order::GiveWay);
    assert_eq!(rig.order(Order::Serve { alone: true }), []);
    assert_eq!(rig.time_until(&Start), None);
    rig.order(Order::Dismiss);
    assert!(rig.state.is_done());
}

#[test]
fn a_relieved_client_serves_its_readers_for_an_hour() {
    let mut rig = Rig::serving(Writes::Unknown);
    rig.order(Order::Relieve);
    rig.measure(BUSY);
    assert_eq!(rig.time_until(&Terminate), Some(RELIEVED_LIFE));
    assert!(!rig.report().cut_short);
}

#[test]
fn stalled_uploads_are_set_aside_unasked_only_when_no_pod_has_the_client() {
    let mut rig = Rig::running();
    assert_eq!(rig.measure(STALLED), []);
    rig.order(Order::Dismiss);
    assert_eq!(rig.measure(STALLED), [SetAside { in_use: Vec::new() }]);
}

#[test]
fn a_request_to_set_files_aside_is_counted_even_if_it_cannot_be_met() {
    let mut rig = Rig::starting();
    assert_eq!(rig.order(Order::SetAside { in_use: Vec::new() }), []);
    assert_eq!((rig.report().asides, rig.report().set_aside), (1, false));
}

#[test]
fn files_that_are_set_aside_wait_twice_as_long_each_time_until_all_are_uploaded() {
    let mut rig = Rig::running();
    let fail_and_retry = |rig: &mut Rig, delay: u64| {
        rig.order(Order::SetAside { in_use: Vec::new() });
        rig.wait(seconds(delay - 1));
        assert!(!rig.report().retry_is_due, "{delay}");
        rig.wait(seconds(1));
        assert!(rig.report().retry_is_due, "{delay}");
        rig.send(Input::ProbeAnswered { generation: rig.report().generation, is_mounted: true });
        rig.order(Order::Pause);
        assert!(rig.order(Order::Retry).ends_with(&[Kill, KillAndWait, Start]));
        rig.mount();
        assert!(!rig.report().set_aside);
    };
    for delay in [5, 10, 20, 40, 80, 160, 300, 300] {
        fail_and_retry(&mut rig, delay);
    }
    rig.measure(QUIET);
    fail_and_retry(&mut rig, 5);
}
