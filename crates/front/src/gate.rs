//! Every call passes here on its way to the client. The gate holds calls while there is no client, repeats those
//! that a death cut short, and fails those that have waited too long or were interrupted.
//!
//! The gate has each call's reply, so it can answer for a thread that is stuck in a client that hangs.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};

use crate::client::{Client, Doubt, User};

/// The error of a call that no client came for. No filesystem gives it, and the caller gets EIO.
pub(crate) const NO_CLIENT: Errno = Errno::RESTART;
/// Programs get signals all the time, and few expect EINTR from a file. So a short pause ignores them.
const UNINTERRUPTED: Duration = Duration::from_secs(1);
/// A keeper tells of its client's death well within this. Without that, the error was the backend's own.
const DEATH_NOTICE: Duration = Duration::from_secs(10);
/// The calls in a client that has died end well within this.
const LAST_CALLS: Duration = Duration::from_millis(200);
/// A call that has been in so many clients as they died is not repeated beyond the timeout.
const MOST_DEATHS: u32 = 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) trait Reply: Any + Send {
    fn fail(self: Box<Self>, errno: Errno);
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    /// The kernel's number for it. Our own work has none, and never waits for a client.
    pub(crate) id: Option<u64>,
    pub(crate) user: User,
}

impl Call {
    pub(crate) const OWN: Self = Self { id: None, user: User::ROOT };
}

struct Pending {
    reply: Box<dyn Reply>,
    began: Instant,
    is_interrupted: bool,
    is_in_client: bool,
    deaths: u32,
    /// To make it twice would not be the same as to make it once.
    happens_once: bool,
}

/// Whether calls pass, and since when they have not.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flow {
    Open,
    /// The client stores its files for a successor. Its keeper limits how long that takes.
    Held(Instant),
    Hung(Instant),
    Closed(Instant),
}

struct State {
    flow: Flow,
    client: Option<Arc<Client>>,
    last_client: Weak<Client>,
    /// When calls last stopped passing.
    paused: Option<Instant>,
    /// How many threads are in a client.
    attempts: usize,
    calls: HashMap<u64, Pending>,
    timeout: Duration,
}

pub(crate) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

impl Flow {
    fn has_timed_out(self, timeout: Duration, now: Instant) -> bool {
        matches!(self, Self::Hung(since) | Self::Closed(since) if now - since >= timeout)
    }

    /// The error that ends a call now, if any.
    fn verdict(self, call: &Pending, timeout: Duration, now: Instant) -> Option<Errno> {
        let since = match self {
            Self::Open => return None,
            // The call is about to end by itself, and may have taken effect.
            Self::Held(_) if call.is_in_client => return None,
            Self::Held(since) | Self::Hung(since) | Self::Closed(since) => since,
        };
        // Programs repeat a call after EINTR.
        let may_have_happened = call.happens_once && (call.is_in_client || call.deaths > 0);
        if call.is_interrupted && !may_have_happened && now - since.max(call.began) >= UNINTERRUPTED {
            return Some(Errno::INTR);
        }
        self.has_timed_out(timeout, now).then_some(NO_CLIENT)
    }
}

impl Gate {
    pub(crate) fn new() -> Self {
        let state = State {
            flow: Flow::Open,
            client: None,
            last_client: Weak::new(),
            paused: None,
            attempts: 0,
            calls: HashMap::new(),
            timeout: Duration::MAX,
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub(crate) fn begin(&self, id: u64, reply: impl Reply) {
        let call = Pending {
            reply: Box::new(reply),
            began: Instant::now(),
            is_interrupted: false,
            is_in_client: false,
            deaths: 0,
            happens_once: false,
        };
        self.state.lock().calls.insert(id, call);
    }

    /// Gives the reply back, unless the call has been answered already.
    pub(crate) fn finish<R: Reply>(&self, id: u64) -> Option<Box<R>> {
        let reply: Box<dyn Any> = self.state.lock().calls.remove(&id)?.reply;
        reply.downcast().ok()
    }

    /// Returns whether the call is known.
    pub(crate) fn interrupt(&self, id: u64) -> bool {
        self.state.lock().calls.get_mut(&id).map(|call| call.is_interrupted = true).is_some()
    }

    /// Call it first for a change that must not be made twice.
    pub(crate) fn do_once(&self, call: Call) -> Doubt {
        let mut state = self.state.lock();
        if let Some(pending) = call.id.and_then(|id| state.calls.get_mut(&id)) {
            pending.happens_once = true;
        }
        Doubt::default()
    }

    /// Whether its caller has had a signal, or an answer.
    pub(crate) fn is_unwanted(&self, call: Call) -> bool {
        call.id.is_some_and(|id| self.state.lock().calls.get(&id).is_none_or(|call| call.is_interrupted))
    }

    /// Runs `attempt` on the client as the call's user, and again on the next client if that one dies.
    pub(crate) fn run<T>(&self, call: Call, mut attempt: impl FnMut(&Client) -> Result<T>) -> Result<T> {
        loop {
            let client = self.enter(call)?;
            call.user.assume();
            let outcome = attempt(&client);
            let may_have_died = outcome.as_ref().is_err_and(|errno| client.may_have_died(*errno));
            self.leave(call);
            if !may_have_died || !self.await_death(&client) {
                return outcome;
            }
            self.count_death(call)?;
        }
    }

    /// This very call may be what kills each client.
    fn count_death(&self, call: Call) -> Result<()> {
        let mut state = self.state.lock();
        let timeout = state.timeout;
        let pending = call.id.and_then(|id| state.calls.get_mut(&id)).ok_or(NO_CLIENT)?;
        pending.deaths += 1;
        if pending.deaths >= MOST_DEATHS && pending.began.elapsed() >= timeout { Err(NO_CLIENT) } else { Ok(()) }
    }

    fn enter(&self, call: Call) -> Result<Arc<Client>> {
        let mut state = self.state.lock();
        loop {
            let is_answered = call.id.is_some_and(|id| !state.calls.contains_key(&id));
            if is_answered || state.flow.has_timed_out(state.timeout, Instant::now()) {
                return Err(NO_CLIENT);
            }
            if let (Flow::Open, Some(client)) = (state.flow, state.client.clone()) {
                state.attempts += 1;
                state.mark(call, true);
                return Ok(client);
            }
            if call.id.is_none() {
                return Err(NO_CLIENT);
            }
            self.changed.wait(&mut state);
        }
    }

    fn leave(&self, call: Call) {
        let mut state = self.state.lock();
        state.attempts -= 1;
        state.mark(call, false);
        if state.attempts == 0 && state.flow != Flow::Open {
            self.changed.notify_all();
        }
    }

    fn await_death(&self, client: &Arc<Client>) -> bool {
        let mut state = self.state.lock();
        let is_attached = |state: &mut State| state.client.as_ref().is_some_and(|now| Arc::ptr_eq(now, client));
        let is_alive = self.changed.wait_while_for(&mut state, is_attached, DEATH_NOTICE).timed_out();
        client.set_failing(is_alive);
        !is_alive
    }

    pub(crate) fn is_attached(&self, number: u32) -> bool {
        self.state.lock().client.as_ref().is_some_and(|client| client.number == number)
    }

    pub(crate) fn await_client(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| state.flow != Flow::Open);
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.state.lock().timeout = timeout;
    }

    /// Returns how long calls have been held, unless this is the first client.
    pub(crate) fn attach(&self, client: Client) -> Option<Duration> {
        let mut state = self.state.lock();
        state.client = Some(Arc::new(client));
        state.flow = Flow::Open;
        self.changed.notify_all();
        state.paused.take().map(|since| since.elapsed())
    }

    /// Ends the time of the client with this number, or else of any.
    pub(crate) fn detach(&self, number: Option<u32>) {
        let mut state = self.state.lock();
        let Some(client) = state.client.take_if(|client| number.is_none_or(|number| client.number == number)) else {
            return;
        };
        let now = Instant::now();
        state.last_client = Arc::downgrade(&client);
        state.paused.get_or_insert(now);
        state.flow = Flow::Closed(now);
        self.changed.notify_all();
    }

    /// Waits until no thread is in the client that was detached, so that all that it acknowledged is on record.
    pub(crate) fn await_last_calls(&self) {
        let mut state = self.state.lock();
        while self.changed.wait_while_for(&mut state, |state| state.attempts > 0, LAST_CALLS).timed_out() {
            // A process that is stuck in the kernel keeps its connection, although it has been killed.
            if let Some(client) = state.last_client.upgrade() {
                client.abort();
            }
        }
    }

    /// Lets no more calls pass, waits for those that have, and returns the client.
    pub(crate) fn hold(&self) -> Option<Arc<Client>> {
        let mut state = self.state.lock();
        let client = state.client.clone()?;
        let now = Instant::now();
        state.flow = Flow::Held(now);
        state.paused.get_or_insert(now);
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.attempts > 0 && matches!(state.flow, Flow::Held(_)));
        matches!(state.flow, Flow::Held(_)).then_some(client)
    }

    pub(crate) fn set_hung(&self, is_hung: bool) {
        let mut state = self.state.lock();
        state.flow = match (state.flow, is_hung) {
            (Flow::Open, true) => Flow::Hung(Instant::now()),
            (Flow::Hung(_), false) => Flow::Open,
            (flow, _) => flow,
        };
        self.changed.notify_all();
    }

    /// Fails the calls that may wait no longer, for ever.
    pub(crate) fn watch(&self) {
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.flow == Flow::Open);
            let (flow, timeout, now) = (state.flow, state.timeout, Instant::now());
            let over = state.calls.extract_if(|_, call| flow.verdict(call, timeout, now).is_some());
            let over = Vec::from_iter(over.map(|(_, call)| (flow.verdict(&call, timeout, now), call.reply)));
            drop(state);
            if !over.is_empty() {
                self.changed.notify_all();
            }
            for (errno, reply) in over {
                reply.fail(errno.unwrap_or(NO_CLIENT));
            }
            std::thread::sleep(WATCH_INTERVAL);
        }
    }

    /// At ESTALE the kernel looks a path up again, and so finds the mount that has replaced ours.
    pub(crate) fn send_callers_away(&self) {
        let calls = std::mem::take(&mut self.state.lock().calls);
        for call in calls.into_values() {
            call.reply.fail(Errno::STALE);
        }
    }
}

impl State {
    fn mark(&mut self, call: Call, is_in_client: bool) {
        if let Some(pending) = call.id.and_then(|id| self.calls.get_mut(&id)) {
            pending.is_in_client = is_in_client;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Reply for () {
        fn fail(self: Box<Self>, _: Errno) {}
    }

    #[test]
    fn a_call_ends_at_the_timeout_or_at_a_signal_in_a_long_pause() {
        let start = Instant::now();
        let [held, hung, closed] = [Flow::Held(start), Flow::Hung(start), Flow::Closed(start)];
        for (flow, is_interrupted, is_in_client, milliseconds, expected) in [
            (Flow::Open, true, true, 99_000, None),
            (closed, true, false, 999, None),
            (closed, true, false, 1000, Some(Errno::INTR)),
            (closed, false, false, 59_999, None),
            (closed, false, false, 60_000, Some(NO_CLIENT)),
            (held, false, false, 99_000, None),
            (held, true, false, 1000, Some(Errno::INTR)),
            (held, true, true, 1000, None),
            (hung, true, true, 1000, Some(Errno::INTR)),
            (hung, false, true, 60_000, Some(NO_CLIENT)),
        ] {
            let call = Pending {
                reply: Box::new(()),
                began: start,
                is_interrupted,
                is_in_client,
                deaths: 0,
                happens_once: false,
            };
            let now = start + Duration::from_millis(milliseconds);
            assert_eq!(flow.verdict(&call, Duration::from_secs(60), now), expected, "{flow:?} {milliseconds}");
        }
    }

    #[test]
    fn a_change_that_may_have_been_made_is_never_interrupted() {
        let began = Instant::now();
        for (is_in_client, deaths, expected) in [(false, 0, Some(Errno::INTR)), (true, 0, None), (false, 1, None)] {
            let call =
                Pending { reply: Box::new(()), began, is_interrupted: true, is_in_client, deaths, happens_once: true };
            assert_eq!(Flow::Hung(began).verdict(&call, Duration::MAX, began + UNINTERRUPTED), expected);
        }
    }
}
