//! The keeper's rules, on a clock that only the test moves.

use Action::*;

use super::*;
use crate::protocol::Order;

const PROCESS: u32 = 7;
const SIGKILL: Exit = Exit::Signal(9);
const SIGSEGV: Exit = Exit::Signal(11);
const BUSY: Uploads = Uploads { files: 1, bytes: 0, stalled: false };
const STALLED: Uploads = Uploads { files: 1, bytes: 0, stalled: true };
const QUIET: Uploads = Uploads { files: 0, bytes: 0, stalled: false };

/// Stands in for the loop around the state machine, and for a client that does what it is asked.
struct Rig {
    state: State,
    now: Instant,
    has_a_call: bool,
    has_leftovers: bool,
}

fn error() -> host::Error {
    host::Error::new("do it", std::io::Error::other("no"))
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Rig {
    fn new(writes: Writes, shares_cache: bool) -> Self {
        let now = Instant::now();
        let state = State::new(Report::default(), writes, shares_cache, now);
        let mut rig = Self { state, now, has_a_call: false, has_leftovers: false };
        rig.order(Order::Configure { hang_timeout: None, flush_period: 10 });
        rig.order(Order::LimitUploads { seconds: 60 });
        rig
    }

    fn starting() -> Self {
        let mut rig = Self::new(Writes::Cached, false);
        rig.order(Order::Serve { alone: false });
        rig
    }

    fn standby(writes: Writes) -> Self {
        let mut rig = Self::new(writes, false);
        rig.mount();
        rig
    }

    /// Its client has served for 2 s.
    fn serving(writes: Writes) -> Self {
        let mut rig = Self::standby(writes);
        rig.order(Order::Serve { alone: false });
        rig.wait(seconds(2));
        rig
    }

    fn running() -> Self {
        Self::serving(Writes::Cached)
    }

    fn paused() -> Self {
        let mut rig = Self::running();
        rig.order(Order::Pause);
        rig
    }

    fn backing_off() -> Self {
        let mut rig = Self::starting();
        rig.exit(Exit::Status(1));
        rig
    }

    fn taking_over() -> Self {
        let mut rig = Self { has_leftovers: true, ..Self::starting() };
        rig.mount();
        rig
    }

    fn report(&self) -> &Report {
        self.state.report()
    }

    fn problem(&self) -> &str {
        self.report().problem.as_deref().unwrap_or_default()
    }

    /// Returns every action that follows from the input and from the tick after it.
    fn send(&mut self, input: Input) -> Vec<Action> {
        let mut actions = self.decide(input);
        actions.extend(self.decide(Input::Tick));
        actions
    }

    fn decide(&mut self, input: Input) -> Vec<Action> {
        let mut actions = self.state.step(input, self.now);
        let results: Vec<Input> = actions.iter().filter_map(|action| self.result_of(action)).collect();
        for result in results {
            actions.extend(self.decide(result));
        }
        actions
    }

    fn result_of(&self, action: &Action) -> Option<Input> {
        Some(match action {
            Start => Input::Started(Ok(PROCESS)),
            CollectOutput => Input::Output("It printed nothing".into()),
            SearchLeftovers { .. } if self.has_leftovers => Input::Searched(Ok(Search::TakingOver)),
            SearchLeftovers { .. } => Input::Searched(Ok(Search::NothingFound)),
            Pause if !self.has_a_call => Input::Paused,
            CountCalls { then } => Input::CallsCounted { is_idle: !self.has_a_call, then: *then },
            SetAside { .. } => Input::FilesSetAside,
            _ => return None,
        })
    }

    /// Ticks only when the state machine asks for it, as the real loop does. No probe is answered.
    fn wait(&mut self, time: Duration) -> Vec<Action> {
        let end = self.now + time;
        let mut actions = Vec::new();
        while self.now < end && !self.state.is_done() {
            self.now = self.state.next_tick().min(end);
            actions.extend(self.decide(Input::Tick));
        }
        actions
    }

    /// How long it takes until `action`, if that is within two hours.
    fn time_until(&mut self, action: &Action) -> Option<Duration> {
        let start = self.now;
        while self.now - start < seconds(7200) && !self.state.is_done() {
            self.now = self.state.next_tick();
            if self.decide(Input::Tick).contains(action) {
                return Some(self.now - start);
            }
        }
        None
    }

    fn order(&mut self, order: Order) -> Vec<Action> {
        self.send(Input::Order(order))
    }

    fn mount(&mut self) -> Vec<Action> {
        self.send(Input::Mounted { generation: self.report().generation, can_park: true })
    }

    fn exit(&mut self, exit: Exit) -> Vec<Action> {
        self.send(Input::Exited { process: PROCESS, exit, others_remain: false })
    }

    fn die(&mut self, exit: Exit) -> Vec<Action> {
        self.exit(exit);
        self.send(Input::Died { generation: self.report().generation })
    }

    fn measure(&mut self, uploads: Uploads) -> Vec<Action> {
        self.send(Input::Uploads { generation: self.report().generation, measured: self.now, uploads })
    }
}

type Situation = fn() -> Rig;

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
