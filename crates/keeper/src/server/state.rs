//! Every decision of an NFS server's keeper. [`State::step`] takes what was observed and the time, and returns
//! what to do. The caller passes each action's result to `step` before any other input.

use std::{
    io,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use api::Explain;

use super::error::ServerError;
use crate::{LAST_BACKOFF, PROBE_INTERVAL, process::Exit, protocol::Report};

/// Ganesha tells its starts apart by the second in which they happen.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
/// How often to ask while an answer, or the predecessor's end, is expected soon.
const SHORT_WAIT: Duration = Duration::from_millis(25);
/// A configuration that has not answered after this long is reported as a problem.
const OVERDUE: Duration = Duration::from_secs(5);
/// Until the nodes have the successor's address, we refuse connections, which clients retry at once.
/// With our address gone, they would wait for a timeout.
const LINGER: Duration = Duration::from_secs(3);

/// An export that has rules and a mounted volume.
#[derive(Clone, Debug, Default)]
pub(super) struct Wanted {
    /// Of the export's settings.
    pub(super) digest: String,
    pub(super) mount_id: u64,
    pub(super) filesystem: String,
}

#[derive(Debug)]
pub(super) enum Input {
    /// What the export's directory holds now.
    Scanned(Option<Wanted>),
    Exited {
        process: u32,
        exit: Exit,
    },
    /// The helper pod is being deleted.
    Terminate,
    Dismiss,

    // The results of actions.
    Locked,
    PredecessorServes,
    Started {
        process: u32,
        prober: Ipv4Addr,
    },
    Reloaded {
        prober: Ipv4Addr,
    },
    Probed(io::Result<()>),
    Output(String),
    Failed(ServerError),
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// Take the export's lock, and hold its volume. Result: `Locked`, `PredecessorServes` or `Failed`.
    Lock,
    /// Result: `Started` or `Failed`.
    Start { prober: Ipv4Addr },
    /// Give the running server the wanted settings. Result: `Reloaded` or `Failed`.
    Reload { prober: Ipv4Addr },
    /// Result: `Probed`.
    Probe { prober: Ipv4Addr },
    /// Result: `Output`.
    CollectOutput,
    /// Always by SIGKILL: a server that shuts down in order tells its clients that their files are gone.
    Kill,
}

struct Configuration {
    digest: String,
    /// The only address from which this configuration answers probes.
    prober: Ipv4Addr,
    since: Instant,
}

struct Server {
    process: u32,
    mount_id: u64,
    configuration: Configuration,
    /// Ganesha takes no signal before it has answered.
    has_answered: bool,
}

pub(super) struct State {
    report: Report,
    /// What the last scan found, if it found an export.
    wanted: Wanted,
    server: Option<Server>,
    /// Why the server is about to be stopped, while its output is collected.
    failure: Option<ServerError>,
    next_start: Instant,
    backoff: Duration,
    next_scan_in: Duration,
    /// Once dismissed: how long to stay before exiting.
    linger: Option<Duration>,
}

impl State {
    pub(super) fn new(report: Report, now: Instant) -> Self {
        Self {
            report,
            wanted: Wanted::default(),
            server: None,
            failure: None,
            next_start: now,
            backoff: FIRST_BACKOFF,
            next_scan_in: Duration::ZERO,
            linger: None,
        }
    }

    pub(super) fn report(&self) -> &Report {
        &self.report
    }

    pub(super) fn next_scan_in(&self) -> Duration {
        self.next_scan_in
    }

    /// After how long the keeper is to exit, if it is. A server in a deleted helper runs until it is dismissed.
    pub(super) fn exit_in(&self) -> Option<Duration> {
        let has_nothing_to_do = self.report.retiring && self.server.is_none();
        self.linger.or(has_nothing_to_do.then_some(Duration::ZERO))
    }

    pub(super) fn step(&mut self, input: Input, now: Instant) -> Vec<Action> {
        match input {
            Input::Scanned(Some(wanted)) => self.reconcile(wanted, now),
            Input::Scanned(None) => {
                self.next_scan_in = PROBE_INTERVAL;
                self.stop(None)
            }
            Input::Exited { process, exit } if self.server.as_ref().is_some_and(|server| server.process == process) => {
                self.fail_with_output(ServerError::Exited(exit))
            }
            Input::Exited { .. } => Vec::new(),
            Input::Terminate => {
                self.report.retiring = true;
                Vec::new()
            }
            Input::Dismiss => {
                self.linger = Some(if self.server.is_some() { LINGER } else { Duration::ZERO });
                self.stop(None)
            }
            Input::PredecessorServes => {
                self.next_start = now + SHORT_WAIT;
                self.next_scan_in = SHORT_WAIT;
                Vec::new()
            }
            Input::Locked => {
                self.next_start = now + self.backoff;
                self.backoff = (self.backoff * 2).min(LAST_BACKOFF);
                self.report.generation += 1;
                vec![Action::Start { prober: next_prober(Ipv4Addr::LOCALHOST) }]
            }
            Input::Started { process, prober } => {
                tracing::info!(generation = self.report.generation, "started the NFS server");
                let configuration = Configuration { digest: self.wanted.digest.clone(), prober, since: now };
                self.server =
                    Some(Server { process, mount_id: self.wanted.mount_id, configuration, has_answered: false });
                vec![Action::Probe { prober }]
            }
            Input::Reloaded { prober } => {
                if let Some(server) = &mut self.server {
                    server.configuration = Configuration { digest: self.wanted.digest.clone(), prober, since: now };
                }
                vec![Action::Probe { prober }]
            }
            Input::Probed(answer) => self.on_probed(answer, now),
            Input::Output(output) => {
                let problem = self.failure.take().map(|failure| format!("{failure}. {output}"));
                self.stop(problem)
            }
            Input::Failed(error) => {
                self.next_scan_in = FIRST_BACKOFF;
                let problem = error.problem("Failed");
                self.report.cure.clone_from(&problem.cure);
                self.stop(Some(problem.to_string()))
            }
        }
    }

    fn reconcile(&mut self, wanted: Wanted, now: Instant) -> Vec<Action> {
        self.wanted = wanted;
        let is_on_old_mount = self.server.as_ref().is_some_and(|server| server.mount_id != self.wanted.mount_id);
        let mut actions = if is_on_old_mount { self.stop(None) } else { Vec::new() };
        match &self.server {
            None if now >= self.next_start => actions.push(Action::Lock),
            None => self.next_scan_in = (self.next_start - now).max(SHORT_WAIT),
            // SIGHUP gives no result. An answer to a new address shows that the new settings are in force.
            Some(server) if server.has_answered && server.configuration.digest != self.wanted.digest => {
                actions.push(Action::Reload { prober: next_prober(server.configuration.prober) });
            }
            Some(server) => actions.push(Action::Probe { prober: server.configuration.prober }),
        }
        actions
    }

    fn on_probed(&mut self, answer: io::Result<()>, now: Instant) -> Vec<Action> {
        let Some(server) = &mut self.server else { return Vec::new() };
        let Configuration { digest, since, .. } = &server.configuration;
        let Err(error) = answer else {
            server.has_answered = true;
            self.report.serving = true;
            self.report.answered = Some(digest.clone());
            self.report.problem = None;
            self.backoff = FIRST_BACKOFF;
            self.next_start = self.next_start.min(*since + FIRST_BACKOFF);
            // Settings that changed while the server started can be given to it now.
            self.next_scan_in = if *digest == self.wanted.digest { PROBE_INTERVAL } else { Duration::ZERO };
            return Vec::new();
        };

        self.report.serving = false;
        self.report.answered = None;
        let waited = now - *since;
        if waited < OVERDUE {
            self.next_scan_in = SHORT_WAIT;
            return Vec::new();
        }
        self.next_scan_in = FIRST_BACKOFF;
        // Slow is not dead: a server that has once answered is never killed for its silence.
        if server.has_answered {
            self.report
                .set_problem(format!("the NFS server does not answer: {error}"), Some("check the volume's disk"));
        } else if waited < LAST_BACKOFF {
            let filesystem = &self.wanted.filesystem;
            self.report.problem = Some(format!("the NFS server does not serve the {filesystem} volume: {error}"));
        } else {
            return self.fail_with_output(ServerError::NeverServed(error));
        }
        Vec::new()
    }

    fn fail_with_output(&mut self, failure: ServerError) -> Vec<Action> {
        self.failure = Some(failure);
        vec![Action::CollectOutput]
    }

    fn stop(&mut self, problem: Option<String>) -> Vec<Action> {
        if problem != self.report.problem
            && let Some(problem) = &problem
        {
            tracing::warn!("{problem}");
        }
        self.report.serving = false;
        self.report.answered = None;
        self.report.problem = problem;
        if self.server.take().is_some() { vec![Action::Kill] } else { Vec::new() }
    }
}

/// The address for the next configuration's probes. It is never 127.0.0.1, where a forwarded port arrives.
fn next_prober(last: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 1, last.octets()[3] % 250 + 1)
}

#[cfg(test)]
mod tests {
    use Action::*;

    use super::*;

    const FIRST: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 2);
    const SECOND: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 3);
    const CRASH: Input = Input::Exited { process: 7, exit: Exit::Signal(11) };

    /// Stands in for the loop around the state machine, and for the server.
    struct Rig {
        state: State,
        now: Instant,
        answers: bool,
        has_predecessor: bool,
    }

    impl Rig {
        fn new(answers: bool) -> Self {
            let now = Instant::now();
            Self { state: State::new(Report::default(), now), now, answers, has_predecessor: false }
        }

        fn serving() -> Self {
            let mut rig = Self::new(true);
            rig.scan("a", 1);
            rig.now += PROBE_INTERVAL;
            rig
        }

        fn scan(&mut self, digest: &str, mount_id: u64) -> Vec<Action> {
            self.send(Input::Scanned(Some(Wanted { digest: digest.into(), mount_id, filesystem: "xfs".into() })))
        }

        fn send(&mut self, input: Input) -> Vec<Action> {
            let mut actions = self.state.step(input, self.now);
            let result = match actions.last() {
                Some(Lock) if self.has_predecessor => Input::PredecessorServes,
                Some(Lock) => Input::Locked,
                Some(&Start { prober }) => Input::Started { process: 7, prober },
                Some(&Reload { prober }) => Input::Reloaded { prober },
                Some(Probe { .. }) if self.answers => Input::Probed(Ok(())),
                Some(Probe { .. }) => Input::Probed(Err(io::Error::other("no"))),
                Some(CollectOutput) => Input::Output("It printed nothing".into()),
                Some(Kill) | None => return actions,
            };
            actions.extend(self.send(result));
            actions
        }
    }

    #[test]
    fn a_server_starts_only_once_its_predecessor_has_let_go() {
        let mut rig = Rig { has_predecessor: true, ..Rig::new(true) };
        assert_eq!(rig.scan("a", 1), [Lock]);
        rig.has_predecessor = false;
        rig.now += rig.state.next_scan_in();
        assert_eq!(rig.scan("a", 1), [Lock, Start { prober: FIRST }, Probe { prober: FIRST }]);
        assert_eq!((rig.state.report.generation, rig.state.report.answered.as_deref()), (1, Some("a")));
    }

    #[test]
    fn new_settings_count_only_when_a_new_address_is_answered() {
        let mut rig = Rig { answers: false, ..Rig::serving() };
        assert_eq!(rig.scan("b", 1), [Reload { prober: SECOND }, Probe { prober: SECOND }]);
        assert_eq!(rig.state.report.answered, None);
        rig.answers = true;
        assert_eq!(rig.scan("b", 1), [Probe { prober: SECOND }]);
        assert_eq!(rig.state.report.answered.as_deref(), Some("b"));
    }

    #[test]
    fn a_server_gets_no_signal_before_its_first_answer() {
        let mut rig = Rig::new(false);
        rig.scan("a", 1);
        rig.answers = true;
        assert_eq!(rig.scan("b", 1), [Probe { prober: FIRST }]);
        assert_eq!((rig.state.report.answered.as_deref(), rig.state.next_scan_in()), (Some("a"), Duration::ZERO));
    }

    #[test]
    fn a_server_ends_with_its_export_and_starts_again_on_a_new_mount() {
        assert_eq!(Rig::serving().send(Input::Scanned(None)), [Kill]);
        assert_eq!(Rig::serving().scan("a", 2), [Kill, Lock, Start { prober: FIRST }, Probe { prober: FIRST }]);
    }

    #[test]
    fn a_silent_server_is_killed_only_if_it_has_never_answered() {
        for (has_answered, seconds, problem, is_killed) in [
            (false, 4, None, false),
            (false, 5, Some("the NFS server does not serve the xfs volume: no"), false),
            (false, 30, Some("the NFS server does not serve: no. It printed nothing"), true),
            (true, 3600, Some("the NFS server does not answer: no; check the volume's disk"), false),
        ] {
            let mut rig = Rig::new(has_answered);
            rig.scan("a", 1);
            rig.answers = false;
            rig.now += Duration::from_secs(seconds);
            assert_eq!(rig.scan("a", 1).contains(&Kill), is_killed, "{seconds}");
            assert_eq!((rig.state.report.problem.as_deref(), rig.state.report.serving), (problem, false));
        }
    }

    #[test]
    fn a_server_that_keeps_dying_backs_off_and_never_starts_twice_in_a_second() {
        for (answers, delays) in [(false, [1, 2, 4, 8, 16, 30, 30]), (true, [1; 7])] {
            let mut rig = Rig::new(answers);
            for delay in delays {
                assert!(rig.scan("a", 1).contains(&Lock));
                assert_eq!(rig.send(CRASH), [CollectOutput, Kill]);
                assert_eq!(rig.scan("a", 1), []);
                assert!(rig.state.report.problem.as_ref().unwrap().contains("was killed by signal 11"));
                assert_eq!(rig.state.next_scan_in(), Duration::from_secs(delay));
                rig.now += rig.state.next_scan_in();
            }
        }
    }

    #[test]
    fn a_deleted_helper_serves_until_it_is_dismissed_and_then_lingers() {
        for (is_serving, then, exit_in) in [
            (true, Input::Terminate, None),
            (true, Input::Dismiss, Some(LINGER)),
            (true, CRASH, Some(Duration::ZERO)),
            (false, Input::Terminate, Some(Duration::ZERO)),
            (false, Input::Dismiss, Some(Duration::ZERO)),
        ] {
            let mut rig = if is_serving { Rig::serving() } else { Rig::new(true) };
            rig.send(Input::Terminate);
            rig.send(then);
            assert_eq!(rig.state.exit_in(), exit_in);
        }
    }
}
