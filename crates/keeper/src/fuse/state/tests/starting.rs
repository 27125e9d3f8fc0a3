//! Starting a client, and starting it again.

use super::*;

#[test]
fn a_standby_mounts_but_neither_serves_nor_touches_leftovers_before_its_turn() {
    let mut rig = Rig::new(Writes::Cached, false);
    assert_eq!(rig.mount(), [HoldConnection]);
    assert_eq!(rig.wait(seconds(600)), []);
    assert!(rig.report().prepared && !rig.report().serving);
    assert_eq!(rig.order(Order::Serve { alone: true }), [SearchLeftovers { is_alone: true }]);
    assert!(rig.report().serving);
    assert_eq!(rig.report().outage, 0);
}

#[test]
fn a_client_that_shares_its_cache_does_not_start_before_its_turn() {
    let mut rig = Rig::new(Writes::Cached, true);
    assert_eq!(rig.wait(seconds(600)), []);
    assert_eq!((rig.report().prepared, rig.report().generation), (true, 0));
    assert_eq!(rig.order(Order::Serve { alone: true }), [Start]);
}

#[test]
fn no_pod_is_served_until_the_leftovers_are_taken_over() {
    let mut rig = Rig::taking_over();
    assert_eq!(rig.wait(seconds(600)), []);
    assert!(!rig.report().serving && rig.problem().contains("is taking over"));
    assert_eq!(rig.send(Input::TakenOver { generation: 1, outcome: Ok(()) }), [ConfirmCache]);
    assert!(rig.report().serving && rig.report().problem.is_none());
}

#[test]
fn a_swapped_cache_is_used_only_by_a_new_client_after_the_old_one_has_gone() {
    let mut rig = Rig::starting();
    rig.state.step(Input::Mounted { generation: 1, can_park: true }, rig.now);
    assert_eq!(rig.send(Input::Searched(Ok(Search::CacheSwapped))), [DropConnection, Kill, KillAndWait, Start]);
}

#[test]
fn each_failure_to_start_kills_the_client_and_is_reported_with_its_output() {
    let exited = |exit| Input::Exited { process: PROCESS, exit, others_remain: false };
    let cases: [(Situation, Input, &str); 6] = [
        (Rig::starting, exited(Exit::Status(2)), "exited with status 2"),
        (Rig::starting, exited(SIGSEGV), "was killed by signal 11"),
        (Rig::starting, exited(Exit::Success), "exited without mounting"),
        (
            Rig::starting,
            Input::MountUnusable { generation: 1, error: error() },
            "mounted, but does not work: cannot do it: no",
        ),
        (Rig::taking_over, Input::Died { generation: 1 }, "died just after mounting"),
        (
            Rig::taking_over,
            Input::TakenOver { generation: 1, outcome: Err(error()) },
            "cannot take over the files that are not uploaded yet: cannot do it: no",
        ),
    ];
    for (situation, input, cause) in cases {
        let mut rig = situation();
        let expected = match input {
            Input::MountUnusable { .. } => [CollectOutput, Kill, DropConnection, ForgetClient],
            _ => [Kill, DropConnection, CollectOutput, ForgetClient],
        };
        assert_eq!(rig.send(input), expected, "{cause}");
        assert_eq!(rig.problem(), format!("the client {cause}. It printed nothing"));
        assert!(!rig.report().prepared && !rig.report().serving);
    }
}

#[test]
fn a_client_may_put_itself_in_the_background() {
    let mut rig = Rig::starting();
    assert_eq!(rig.send(Input::Exited { process: PROCESS, exit: Exit::Success, others_remain: true }), []);
    rig.mount();
    assert!(rig.report().serving);
}

#[test]
fn a_client_has_a_minute_to_mount_and_longer_while_it_uploads() {
    for (uploads, deadline) in [(QUIET, 60), (BUSY, 170)] {
        let mut rig = Rig::starting();
        rig.measure(uploads);
        rig.wait(SLOW);
        assert_eq!(rig.problem(), "the client has not mounted $(MOUNT_POINT) yet. It printed nothing");
        assert_eq!(rig.time_until(&Kill), Some(seconds(deadline) - SLOW));
    }
}

#[test]
fn the_back_off_doubles_up_to_half_a_minute() {
    let mut rig = Rig::starting();
    for milliseconds in [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000] {
        rig.exit(Exit::Status(1));
        assert_eq!(rig.time_until(&Start), Some(Duration::from_millis(milliseconds)));
    }
}

#[test]
fn a_dead_client_is_started_again_at_once_and_its_callers_wait_for_the_repair() {
    let mut rig = Rig::running();
    assert_eq!(rig.die(SIGKILL), [Park { generation: 1 }, Kill, ForgetClient, Start]);
    rig.wait(Duration::from_millis(40));
    rig.mount();
    assert_eq!((rig.report().generation, rig.report().serving, rig.report().outage), (2, true, 40));
    assert_eq!(rig.order(Order::Release { below: 1 }), []);
    assert_eq!(rig.order(Order::Release { below: 2 }), [Release { generation: 1 }]);
}

#[test]
fn callers_wait_half_a_minute_at_most_and_only_where_the_kernel_allows() {
    let mut rig = Rig::running();
    rig.die(SIGKILL);
    assert_eq!(rig.time_until(&Unpark { generation: 1 }), Some(seconds(30)));

    let mut rig = Rig::starting();
    rig.send(Input::Mounted { generation: 1, can_park: false });
    assert_eq!(rig.die(SIGKILL), [DropConnection, Kill, ForgetClient, Start]);
}

#[test]
fn a_second_death_backs_off_unless_the_client_had_lived_or_the_first_was_a_repaired_kill() {
    for (first, is_repaired, lived, starts_at_once) in [
        (SIGKILL, true, 0, true),
        (Exit::Signal(15), true, 0, true),
        (SIGKILL, false, 0, false),
        (SIGSEGV, true, 0, false),
        (Exit::Status(9), true, 0, false),
        (SIGSEGV, false, 1, true),
    ] {
        let mut rig = Rig::running();
        rig.die(first);
        rig.mount();
        if is_repaired {
            rig.order(Order::Release { below: 2 });
        }
        rig.wait(seconds(lived));
        assert_eq!(rig.die(SIGKILL).contains(&Start), starts_at_once, "{first:?} {is_repaired} {lived}");
    }
}

#[test]
fn news_of_an_earlier_client_changes_nothing() {
    let mut rig = Rig::running();
    rig.die(SIGKILL);
    rig.mount();
    let before = rig.report().clone();
    for input in [
        Input::Died { generation: 1 },
        Input::Mounted { generation: 1, can_park: true },
        Input::ProbeAnswered { generation: 1, is_mounted: false },
        Input::Uploads { generation: 1, measured: rig.now, uploads: BUSY },
        Input::TakenOver { generation: 1, outcome: Err(error()) },
    ] {
        assert_eq!(rig.send(input), []);
        assert_eq!(*rig.report(), before);
    }
}

#[test]
fn a_client_that_hangs_is_reported_and_probed_once_but_not_killed() {
    let mut rig = Rig::running();
    assert_eq!(rig.wait(seconds(600)), [Probe]);
    assert!(rig.report().serving && rig.problem().contains("has not answered"));
    rig.send(Input::ProbeAnswered { generation: 1, is_mounted: true });
    assert_eq!(rig.report().problem, None);
}

#[test]
fn a_hang_timeout_or_a_lost_mount_restarts_the_client() {
    let mut rig = Rig::running();
    rig.order(Order::Configure { hang_timeout: Some(8), flush_period: 10 });
    rig.time_until(&Probe);
    assert_eq!(rig.time_until(&Start), Some(seconds(8)));

    let mut rig = Rig::running();
    rig.time_until(&Probe);
    assert!(rig.send(Input::ProbeAnswered { generation: 1, is_mounted: false }).contains(&Start));
}
