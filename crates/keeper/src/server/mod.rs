//! The keeper of an NFS server. It runs Ganesha while its directory holds an export and a mounted
//! volume, so it needs the agent only to hear of a change at once.

mod config;
mod ganesha;
mod probe;
mod records;

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::mpsc,
    time::{Duration, Instant},
};

use api::{
    helper::EXPORT_DIR,
    node_exports::{NodeExport, RECOVERY, SETTINGS},
};
use host::{Context, block, mountinfo};
use rustix::process::Signal;

use crate::{
    Error, Event, LAST_BACKOFF, PROBE_INTERVAL,
    daemon::Daemon,
    link::Link,
    protocol::{Order, Report},
};

const CONFIG: &str = "/run/ganesha.conf";
/// Ganesha tells its starts apart by the second in which they happen.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
/// How often to ask while an answer is due, and how long it may take before that is a problem.
const EAGER: Duration = Duration::from_millis(25);
const OVERDUE: Duration = Duration::from_secs(5);
/// Until the nodes have the successor's address, we refuse connections, which clients retry at once.
/// With our address gone, they would wait for a time-out.
const LINGER: Duration = Duration::from_secs(3);

struct Configuration {
    digest: String,
    /// The only address that it answers probes from.
    prober: Ipv4Addr,
    since: Instant,
}

struct Running {
    daemon: Daemon,
    mount: u64,
    /// The volume's root. While it is open the volume cannot be unmounted, and so bare.
    root: File,
    /// Two servers of one export would each grant the same locks.
    _only_server: File,
    told: Configuration,
    /// It takes no signal before it has answered.
    has_answered: bool,
}

struct Keeper {
    port: u16,
    report: Report,
    running: Option<Running>,
    next_start: Instant,
    backoff: Duration,
}

fn inside(name: &str) -> PathBuf {
    Path::new(EXPORT_DIR).join(name)
}

/// Serves the export of this name until the helper pod is deleted and no longer needed.
pub fn run(name: String, port: u16) -> Result<(), Error> {
    let (events, inbox) = mpsc::channel();
    let report = crate::begin(name, &events)?;
    let link = Link::start(report.clone(), events);
    let mut keeper = Keeper { port, report, running: None, next_start: Instant::now(), backoff: FIRST_BACKOFF };
    // If the export has ended and begun again, only a new container gets its new directory.
    while fs::metadata(EXPORT_DIR).is_ok_and(|directory| directory.nlink() > 0) {
        let pause = keeper.tend().unwrap_or_else(|problem| {
            keeper.stop(Some(problem));
            FIRST_BACKOFF
        });
        link.report(&keeper.report);
        match inbox.recv_timeout(pause) {
            Ok(Event::Exited(pid, how)) if keeper.running.as_ref().is_some_and(|ours| ours.daemon.process == pid) => {
                let output = keeper.running.as_ref().map(|ours| ours.daemon.last_output()).unwrap_or_default();
                keeper.stop(Some(format!("the NFS server {}. {output}", how.as_deref().unwrap_or("exited"))));
            }
            Ok(Event::Terminate) => keeper.report.retiring = true,
            Ok(Event::Order(Order::Dismiss)) => {
                let served = keeper.running.is_some();
                keeper.stop(None);
                link.report(&keeper.report);
                std::thread::sleep(if served { LINGER } else { Duration::ZERO });
                break;
            }
            _ => {}
        }
        if keeper.report.retiring && keeper.running.is_none() {
            break;
        }
    }
    Ok(())
}

impl Keeper {
    /// Brings the server in line with the directory. Returns when to look again, or why it cannot run.
    fn tend(&mut self) -> Result<Duration, String> {
        let export = fs::read(inside(SETTINGS)).ok().and_then(|text| serde_json::from_slice::<NodeExport>(&text).ok());
        let mount = export.as_ref().map(|export| mountinfo::at(&inside(&export.data_path())));
        let mount = mount.transpose().map_err(|error| error.to_string())?.flatten();
        let Some((export, mount)) = export.filter(|export| !export.rules.is_empty()).zip(mount) else {
            self.stop(None);
            return Ok(PROBE_INTERVAL);
        };
        if self.running.as_ref().is_some_and(|running| running.mount != mount.id) {
            self.stop(None);
        }
        if self.running.is_none() && Instant::now() >= self.next_start {
            self.running = self.start(&export, &mount)?;
        }
        let Self { running: Some(running), report, port, .. } = self else {
            return Ok(self.next_start.saturating_duration_since(Instant::now()).max(EAGER));
        };
        if running.has_answered && running.told.digest != export.digest() {
            // SIGHUP gives no result. An answer to a new address shows that the new file is in force.
            running.told = configure(&report.client, *port, &export, running.told.prober)?;
            running.daemon.signal(Signal::HUP);
        }

        let Configuration { digest, prober, since } = &running.told;
        let answer = probe::inode_at(*port, &export.path, *prober).and_then(|inode| {
            // Without its export, Ganesha answers from an empty root of its own.
            let is_ours = inode == running.root.metadata()?.ino();
            is_ours.then_some(()).ok_or_else(|| std::io::Error::other("it has not exported the volume"))
        });
        (report.serving, report.answered) = (answer.is_ok(), answer.is_ok().then(|| digest.clone()));
        match answer {
            Ok(()) => {
                (running.has_answered, report.problem, self.backoff) = (true, None, FIRST_BACKOFF);
                self.next_start = self.next_start.min(*since + FIRST_BACKOFF);
                Ok(if *digest == export.digest() { PROBE_INTERVAL } else { Duration::ZERO })
            }
            Err(_) if since.elapsed() < OVERDUE => Ok(EAGER),
            Err(error) if running.has_answered => {
                report.problem = Some(format!("the NFS server does not answer: {error}; check the volume's disk"));
                Ok(FIRST_BACKOFF)
            }
            // It may only be slow.
            Err(error) if since.elapsed() < LAST_BACKOFF => {
                report.problem =
                    Some(format!("the NFS server does not serve the {} volume: {error}", mount.filesystem));
                Ok(FIRST_BACKOFF)
            }
            Err(error) => Err(format!("the NFS server does not serve: {error}. {}", running.daemon.last_output())),
        }
    }

    /// `None` while our predecessor still serves.
    fn start(&mut self, export: &NodeExport, mount: &mountinfo::Mount) -> Result<Option<Running>, String> {
        let prepare = || {
            let only_server = File::open(inside(RECOVERY)).context(|| "open the server's records")?;
            if only_server.try_lock().is_err() {
                return Ok(None);
            }
            // Serving without some clients' locks is better than not serving.
            if let Err(error) = records::restore(&inside(RECOVERY)) {
                tracing::warn!("cannot restore the records of clients, which may lose their locks: {error}");
            }
            let root = host::swap::open(mount)?;
            // Ganesha takes file handles from the filesystem's UUID only if it finds the device. Without
            // that, those of XFS would change with the device's number.
            if mount.device.major != 0 {
                block::make_node(mount.device)?;
            }
            host::Result::Ok(Some((only_server, File::from(root))))
        };
        let Some((only_server, root)) = prepare().map_err(|error| error.to_string())? else {
            self.next_start = Instant::now() + EAGER;
            return Ok(None);
        };
        (self.next_start, self.backoff) = (Instant::now() + self.backoff, (self.backoff * 2).min(LAST_BACKOFF));
        self.report.generation += 1;
        let told = configure(&self.report.client, self.port, export, Ipv4Addr::LOCALHOST)?;
        let daemon = ganesha::start(CONFIG, &mount.point)?;
        tracing::info!(generation = self.report.generation, "started the NFS server");
        Ok(Some(Running { daemon, mount: mount.id, root, _only_server: only_server, told, has_answered: false }))
    }

    /// Always by SIGKILL: a server that shuts down in order tells its clients that their files are gone.
    fn stop(&mut self, problem: Option<String>) {
        if let Some(running) = self.running.take() {
            running.daemon.kill();
        }
        if problem.is_some() && problem != self.report.problem {
            tracing::warn!("{}", problem.as_deref().unwrap_or_default());
        }
        (self.report.serving, self.report.answered, self.report.problem) = (false, None, problem);
    }
}

/// Writes the configuration, for the probing address after `last`. That is never 127.0.0.1, where
/// a forwarded port arrives.
fn configure(name: &str, port: u16, export: &NodeExport, last: Ipv4Addr) -> Result<Configuration, String> {
    let (prober, draft) = (Ipv4Addr::new(127, 0, 1, last.octets()[3] % 250 + 1), format!("{CONFIG}.new"));
    let written =
        fs::write(&draft, config::render(name, port, export, prober)?).and_then(|()| fs::rename(&draft, CONFIG));
    written.map_err(|error| format!("cannot write {CONFIG}: {error}"))?;
    Ok(Configuration { digest: export.digest(), prober, since: Instant::now() })
}
