//! The keeper of an NFS server. It runs Ganesha while its directory holds an export and a mounted
//! volume, so it needs the agent only to hear of a change at once.
//!
//! `state` makes every decision. This file passes it what happens, and does what it says.

mod config;
mod error;
mod ganesha;
mod probe;
mod records;
mod state;

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::mpsc,
    time::Instant,
};

use api::{
    helper::EXPORT_DIR,
    node_exports::{NodeExport, RECOVERY, SETTINGS},
};
use host::{
    Context, block,
    mountinfo::{self, Mount},
};
use rustix::process::Signal;

use self::{
    error::ServerError,
    state::{Action, Input, State, Wanted},
};
use crate::{Error, Event, daemon::Daemon, link::Link, process, protocol::Order};

const CONFIG: &str = "/run/ganesha.conf";

/// What a keeper holds for as long as its server runs.
struct Held {
    /// The volume's root. While it is open the volume cannot be unmounted, so the server never has the bare directory.
    root: File,
    /// Two servers of one export would each grant the same locks.
    _export_lock: File,
}

struct Keeper {
    state: State,
    port: u16,
    /// The export and its volume's mount, from the last scan.
    export: Option<(NodeExport, Mount)>,
    /// From [`Action::Lock`] until the server starts.
    held: Option<Held>,
    server: Option<(Daemon, Held)>,
}

fn inside(name: &str) -> PathBuf {
    Path::new(EXPORT_DIR).join(name)
}

/// Serves the export of this name until the helper pod is deleted and no longer needed.
pub fn run(name: String, port: u16) -> Result<(), Error> {
    let (events, inbox) = mpsc::channel();
    let state = State::new(process::begin(name, &events)?, Instant::now());
    let link = Link::start(state.report().clone(), events);
    let mut keeper = Keeper { state, port, export: None, held: None, server: None };
    // If the export has ended and begun again, only a new container gets its new directory.
    while fs::metadata(EXPORT_DIR).is_ok_and(|directory| directory.nlink() > 0) {
        let scanned = keeper.scan().unwrap_or_else(Input::Failed);
        keeper.decide(scanned);
        link.report(keeper.state.report());
        match inbox.recv_timeout(keeper.state.next_scan_in()) {
            Ok(Event::Exited { process, exit }) => keeper.decide(Input::Exited { process, exit }),
            Ok(Event::Terminate | Event::Order(Order::Retire)) => keeper.decide(Input::Terminate),
            Ok(Event::Order(Order::Dismiss)) => keeper.decide(Input::Dismiss),
            // Anything else, such as `Order::Reload`, only brings the next scan forward.
            _ => {}
        }
        if let Some(delay) = keeper.state.exit_in() {
            link.report(keeper.state.report());
            std::thread::sleep(delay);
            break;
        }
    }
    Ok(())
}

impl Keeper {
    fn scan(&mut self) -> Result<Input, ServerError> {
        self.export = None;
        let settings = fs::read(inside(SETTINGS)).ok();
        let Some(export) = settings.and_then(|text| serde_json::from_slice::<NodeExport>(&text).ok()) else {
            return Ok(Input::Scanned(None));
        };
        let Some(mount) = mountinfo::at(&inside(&export.data_path()))? else { return Ok(Input::Scanned(None)) };
        // The agent withdraws an export by taking its rules away.
        if export.rules.is_empty() {
            return Ok(Input::Scanned(None));
        }
        let wanted = Wanted { digest: export.digest(), mount_id: mount.id, filesystem: mount.filesystem.clone() };
        self.export = Some((export, mount));
        Ok(Input::Scanned(Some(wanted)))
    }

    /// Passes `input` to the state machine, and then the result of each action that follows from it.
    fn decide(&mut self, input: Input) {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            for action in self.state.step(input, Instant::now()) {
                inputs.extend(self.perform(action));
            }
        }
    }

    /// Returns the action's result, if it has one.
    fn perform(&mut self, action: Action) -> Option<Input> {
        let name = &self.state.report().client;
        let result = match action {
            Action::Lock => {
                let (_, mount) = self.export.as_ref()?;
                lock(mount).map(|held| {
                    self.held = held;
                    if self.held.is_some() { Input::Locked } else { Input::PredecessorServes }
                })
            }
            Action::Start { prober } => {
                let (export, mount) = self.export.as_ref()?;
                let held = self.held.take()?;
                let started =
                    configure(name, self.port, export, prober).and_then(|()| ganesha::start(CONFIG, &mount.point));
                started.map(|daemon| {
                    let process = daemon.process;
                    self.server = Some((daemon, held));
                    Input::Started { process, prober }
                })
            }
            Action::Reload { prober } => {
                let (export, _) = self.export.as_ref()?;
                let (daemon, _) = self.server.as_ref()?;
                configure(name, self.port, export, prober).map(|()| {
                    daemon.signal(Signal::HUP);
                    Input::Reloaded { prober }
                })
            }
            Action::Probe { prober } => {
                let (export, _) = self.export.as_ref()?;
                let (_, held) = self.server.as_ref()?;
                Ok(Input::Probed(check_root(self.port, export, &held.root, prober)))
            }
            Action::CollectOutput => {
                let (daemon, _) = self.server.as_ref()?;
                Ok(Input::Output(daemon.last_output()))
            }
            Action::Kill => {
                let (daemon, held) = self.server.take()?;
                daemon.kill();
                // Only now may a successor start, or the volume be unmounted.
                drop(held);
                return None;
            }
        };
        Some(result.unwrap_or_else(Input::Failed))
    }
}

/// Takes what a server needs before it starts. `None` while our predecessor still serves.
fn lock(mount: &Mount) -> Result<Option<Held>, ServerError> {
    let export_lock = File::open(inside(RECOVERY)).context(|| "open the server's records")?;
    if export_lock.try_lock().is_err() {
        return Ok(None);
    }
    // Serving without some clients' locks is better than not serving.
    if let Err(error) = records::restore(&inside(RECOVERY)) {
        tracing::warn!("cannot restore the records of clients, which may lose their locks: {error}");
    }
    let root = host::swap::open(mount)?.into();
    // Ganesha takes file handles from the filesystem's UUID only if it finds the device. Without
    // that, the handles of XFS would change with the device's number.
    if mount.device.major != 0 {
        block::make_node(mount.device)?;
    }
    Ok(Some(Held { root, _export_lock: export_lock }))
}

/// Replaces Ganesha's configuration file in one step.
fn configure(name: &str, port: u16, export: &NodeExport, prober: Ipv4Addr) -> Result<(), ServerError> {
    let text = config::render(name, port, export, prober)?;
    let draft = format!("{CONFIG}.new");
    let written = fs::write(&draft, text).and_then(|()| fs::rename(&draft, CONFIG));
    Ok(written.context(|| format!("write {CONFIG}"))?)
}

/// Without its export, Ganesha answers from an empty root of its own. So only the volume's own inode counts.
fn check_root(port: u16, export: &NodeExport, root: &File, prober: Ipv4Addr) -> io::Result<()> {
    if probe::inode_at(port, &export.path, prober)? == root.metadata()?.ino() {
        Ok(())
    } else {
        Err(io::Error::other("it has not exported the volume"))
    }
}
