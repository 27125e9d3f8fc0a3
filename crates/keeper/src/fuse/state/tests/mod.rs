//! The keeper's rules, on a clock that only the test moves.

mod behind_front;
mod ending;
mod starting;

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
