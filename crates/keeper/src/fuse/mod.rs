//! This keeper runs one FUSE client, and starts it again on a new mount whenever it dies. Meanwhile it holds
//! the old connection, so that callers wait until the agent has moved their pod's mounts. It serves only once
//! the agent has said that no other client writes to the same files.
//!
//! Behind a front, callers wait there instead. The front itself is a client to a keeper of its own.
//!
//! `state` makes every decision. This file passes it what happens, and does what it says.

mod cache;
mod check;
mod client;
mod front_link;
pub mod held;
pub(crate) mod leftovers;
mod state;
mod uploads;

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
    sync::mpsc::{self, Sender},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use api::{
    fuse_client::{Program, Traits, Writes},
    helper::{BEHIND_FRONT, MOUNTS_DIR, SHARES_CACHE},
};
use host::{fuse::Connection, processes};
use rustix::process::Signal;

use self::{
    cache::{Caches, Preparation},
    client::{Client, Launch},
    front_link::{FrontLink, Offer},
    state::{Action, Input, Search, State},
    uploads::Monitor,
};
use crate::{Error, Event, link::Link, process, protocol::Order};

/// How long the warning of a cut upload waits for an agent. One that restarts is back well within this.
const WARNING_DEADLINE: Duration = Duration::from_secs(15);

struct Keeper {
    state: State,
    /// What `state` has yet to hear, oldest first.
    inputs: VecDeque<Input>,
    command: Vec<String>,
    credential_process: bool,
    events: Sender<Event>,
    client: Option<Client>,
    /// The connection of a client that has mounted, until `state` has said whether to hold it.
    offered: Option<Connection>,
    connection: Option<Connection>,
    /// The connections of dead clients, by generation.
    parked: BTreeMap<u64, Connection>,
    /// The threads that answer the callers of released connections.
    releases: Vec<JoinHandle<()>>,
    /// Only for rclone.
    caches: Option<Caches>,
    /// A takeover has the old caches locked, even if its client has died.
    is_taking_over: bool,
    /// What takeovers have kept aside, until the front has heard of it.
    kept: Vec<std::ffi::OsString>,
}

/// Runs `command`, which is not empty, until the helper pod is deleted and no pod needs it.
pub fn run(client: String, command: Vec<String>, credential_process: bool) -> Result<(), Error> {
    let (events, inbox) = mpsc::channel();
    let mut identity = process::begin(client, &events)?;
    identity.behind_front = std::env::var_os(BEHIND_FRONT).map(|_| Traits::of(&command));
    let is_front = identity.is_of_front();
    // A front has nothing to upload. Only one may run, because it has the socket.
    let writes = if is_front { Writes::AtClose } else { Writes::of(&command) };
    let shares_cache = is_front || std::env::var_os(SHARES_CACHE).is_some();
    let state = State::new(identity, writes, shares_cache, Instant::now());
    let link = Link::start(state.report().clone(), events.clone());
    let mut keeper = Keeper {
        state,
        inputs: VecDeque::new(),
        command,
        credential_process,
        events,
        client: None,
        offered: None,
        connection: None,
        parked: BTreeMap::new(),
        releases: Vec::new(),
        caches: None,
        is_taking_over: false,
        kept: Vec::new(),
    };
    let mut told_timeout = None;
    while !keeper.state.is_done() {
        if let Ok(event) = inbox.recv_timeout(keeper.state.next_tick().saturating_duration_since(Instant::now())) {
            keeper.receive(event);
        }
        keeper.decide(Input::Tick);
        if let Some(client) = keeper.client.as_mut().filter(|_| keeper.state.report().serving && !is_front) {
            client.keep_checking(Program::of(&keeper.command));
        }
        let wanted = keeper.state.wanted_of_front();
        if let Some(front) = keeper.client.as_ref().and_then(|client| client.front.as_ref()) {
            front.update(wanted);
        }
        let timeout = wanted.settings.pause_timeout;
        if is_front && told_timeout.replace(timeout) != Some(timeout) {
            front_link::set_pause_timeout(timeout);
        }
        link.report(keeper.state.report());
    }

    processes::signal_all(Signal::KILL);
    for release in keeper.releases {
        let _ = release.join();
    }
    // Only this report tells anyone that writes may be missing, so it must not end with the process.
    if keeper.state.report().cut_short {
        tracing::warn!("the client was stopped at its upload timeout, so writes may be missing on the backend");
        link.close(WARNING_DEADLINE);
    }
    Ok(keeper.caches.map_or(Ok(()), Caches::close)?)
}

impl Keeper {
    fn receive(&mut self, event: Event) {
        match event {
            Event::Terminate | Event::Order(Order::Retire) => self.decide(Input::Terminate),
            Event::Order(order) => self.decide(Input::Order(order)),
            Event::Abandoned => self.decide(Input::Abandoned),
            Event::Exited { process, exit } => {
                self.decide(Input::Exited { process, exit, others_remain: !processes::all().is_empty() });
            }
            Event::Mounted { generation, connection: Ok(connection) } => {
                let is_behind_front = self.state.report().behind_front.is_some();
                let connection = if is_behind_front { connection.without_parking() } else { connection };
                let can_park = connection.can_park();
                self.offered = Some(connection);
                self.decide(Input::Mounted { generation, can_park });
                self.offered = None;
            }
            Event::Mounted { generation, connection: Err(error) } => {
                self.decide(Input::MountUnusable { generation, error })
            }
            Event::Died { generation } => self.decide(Input::Died { generation }),
            Event::ProbeAnswered { generation, is_mounted } => {
                self.decide(Input::ProbeAnswered { generation, is_mounted })
            }
            Event::Checked { generation, fault } => self.decide(Input::Checked { generation, fault }),
            Event::Uploads { generation, measured, uploads } => {
                self.decide(Input::Uploads { generation, measured, uploads })
            }
            Event::Front { generation, status } => {
                if status.is_some() && generation == self.state.report().generation {
                    self.kept.clear();
                }
                self.decide(Input::Front { generation, status });
            }
            Event::Flushed { generation, uploads } => self.decide(Input::Flushed { generation, uploads }),
            Event::TakenOver { generation, outcome, leftovers } => {
                self.is_taking_over = false;
                self.kept.extend(leftovers.kept.iter().map(Into::into));
                self.decide(Input::TakenOver { generation, outcome });
                // Only now, when a failure has killed the client: closing a half-written file would upload it.
                drop(leftovers);
            }
        }
    }

    /// Passes `input` to the state machine, and then the result of each action that follows from it.
    fn decide(&mut self, input: Input) {
        self.inputs.push_back(input);
        while let Some(input) = self.inputs.pop_front() {
            for action in self.state.step(input, Instant::now()) {
                let result = self.perform(action);
                self.inputs.extend(result);
            }
        }
    }

    /// Returns the action's result, if it has one.
    fn perform(&mut self, action: Action) -> Option<Input> {
        match action {
            Action::Start => return Some(Input::Started(self.start())),
            Action::HoldConnection => self.hold_connection(),
            Action::DropConnection => self.connection = None,
            Action::Park { generation } => {
                self.parked.insert(generation, self.connection.take()?);
            }
            Action::Release { generation } => {
                self.releases.retain(|release| !release.is_finished());
                self.releases.extend(self.parked.remove(&generation)?.release());
            }
            Action::Unpark { generation } => drop(self.parked.remove(&generation)),
            Action::Kill => {
                processes::signal_all(Signal::KILL);
            }
            Action::KillAndWait => self.client.take()?.daemon.kill(),
            Action::OfferToFront => self.offer_to_front(),
            Action::Terminate => {
                // The front's descriptors would keep the client from unmounting.
                self.client.iter_mut().for_each(|client| client.front = None);
                if !processes::signal_all(Signal::TERM) {
                    return Some(Input::NoProcessLeft);
                }
            }
            Action::CollectOutput => {
                let daemon = &self.client.as_ref()?.daemon;
                let output = daemon.last_output();
                self.inputs
                    .push_back(Input::Explained(daemon.key_refusals.within(Duration::MAX).map(check::key_refused)));
                return Some(Input::Output(output));
            }
            Action::ForgetClient => self.client = None,
            Action::SearchLeftovers { is_alone } => return Some(Input::Searched(self.search_leftovers(is_alone))),
            Action::ConfirmCache => self.caches.as_mut()?.confirm(),
            Action::ReleaseCache => self.caches.as_mut()?.release(),
            Action::Probe => {
                let client = self.client.as_ref()?;
                let has_changed = client.has_old_secret();
                client.probe();
                return Some(Input::SecretCompared { has_changed });
            }
            Action::Pause => {
                if self.client.as_ref()?.pause() {
                    return Some(Input::Paused);
                }
            }
            Action::Resume => self.client.as_ref()?.resume(),
            Action::CountCalls { then } => {
                let is_idle = self.client.as_ref().is_none_or(Client::is_idle);
                return Some(Input::CallsCounted { is_idle, then });
            }
            Action::SetAside { in_use } => match self.caches.as_mut()?.set_aside(&in_use) {
                Ok(true) => return Some(Input::FilesSetAside),
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "cannot set aside the files whose uploads have stalled"),
            },
        }
        None
    }

    /// Returns the id of the client's first process.
    fn start(&mut self) -> host::Result<u32> {
        let report = self.state.report();
        let name = report.mount_name();
        let mut launch = Launch::new(&self.command, Path::new(MOUNTS_DIR).join(&name));
        if report.writes == Writes::Cached && self.caches.is_none() {
            self.caches = Some(Caches::new(&report.client, &launch.words, &launch.variables)?);
        }
        if let Some(caches) = &mut self.caches {
            launch.words.extend(caches.prepare(&name)?);
            self.inputs.push_back(Input::CacheChosen(caches.location()));
        }
        let client = launch.start(self.credential_process, report.generation, &self.events)?;
        if report.writes != Writes::AtClose {
            let cache = self.caches.as_ref().and_then(|caches| Some((caches.current()?.into(), caches.write_back)));
            client.follow_uploads(Monitor::new(cache));
        }
        Ok(self.client.insert(client).daemon.process)
    }

    fn hold_connection(&mut self) {
        self.connection = self.offered.take();
        let events = self.events.clone();
        let generation = self.state.report().generation;
        if let Some(connection) = &self.connection {
            connection.on_death(move || drop(events.send(Event::Died { generation })));
        }
    }

    fn offer_to_front(&mut self) {
        let report = self.state.report();
        let Some((client, traits)) = self.client.as_mut().zip(report.behind_front) else { return };
        let offer = Offer {
            generation: report.generation,
            point: Path::new(MOUNTS_DIR).join(report.mount_name()),
            traits,
            kept: self.kept.clone(),
            cache: self.caches.as_ref().and_then(|caches| Some(caches.current()?.into())),
            events: self.events.clone(),
        };
        client.front = Some(FrontLink::start(offer, self.state.wanted_of_front()));
    }

    fn search_leftovers(&mut self, is_alone: bool) -> host::Result<Search> {
        let (Some(caches), Some(client)) = (&mut self.caches, &self.client) else { return Ok(Search::NothingFound) };
        if self.is_taking_over {
            return Err(host::Error::new(
                "look for unsent files",
                std::io::Error::other("the last takeover has not ended"),
            ));
        }
        let behind_front = self.state.report().behind_front;
        if behind_front.is_none() {
            caches.keep_held()?;
        }
        Ok(match caches.search_leftovers(is_alone)? {
            Preparation::None => Search::NothingFound,
            Preparation::Restart => Search::CacheSwapped,
            Preparation::TakeOver(leftovers) => {
                client.take_over(leftovers, behind_front);
                self.is_taking_over = true;
                Search::TakingOver
            }
        })
    }
}
