//! The agent acts on one node: it makes and erases volumes as LocalVolumes order, reports on its
//! pools, mounts volumes for kubelet, and repairs remote ones. Mounting a local volume needs
//! nothing from the API server.

mod csi;
mod directories;
mod healing;
mod keepers;
mod machine;
mod mount_watch;
mod node_report;
mod remotes;
mod shares;
mod volumes;

use std::{
    collections::HashMap,
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use api::{
    LocalVolume, NodeName, StorageNode, VolumeId,
    local_volume::Location,
    names::{DRIVER, NODE_LABEL},
    storage_node::{Machine, NodePool},
};
use engine::Engine;
use host::Context;
use kube::{ResourceExt, runtime::watcher};
use parking_lot::Mutex;
use runtime::{ApiError, Cache, Client, Queue, cache::Whole, events::Recorder, probes::Probes, queue::Failure};

use crate::csi::Registration;
pub use crate::csi::Standalone;

/// Enough to keep a disk busy. Each job holds a thread, and perhaps a mkfs.
const PARALLEL_JOBS: usize = 8;

pub struct Config {
    pub node: NodeName,
    /// Kubelet's `--root-dir`. The agent must see it at the same path as kubelet does.
    pub kubelet_dir: PathBuf,
    /// Where the agent finds the node's `/`.
    pub host_root: PathBuf,
    /// Other vendors' CSI drivers whose pods' mounts are repaired too.
    pub other_drivers: Vec<String>,
}

impl Config {
    /// Kubelet's directory as the calling thread's table of mounts spells it.
    fn real_kubelet_dir(&self) -> host::Result<PathBuf> {
        self.kubelet_dir.canonicalize().context(|| "find kubelet's directory")
    }

    /// The driver's own directory.
    fn home(&self) -> PathBuf {
        self.kubelet_dir.join("plugins").join(DRIVER)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another agent or plugin is using {0}; stop it first")]
    AlreadyRunning(PathBuf),
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error("{}", .0.to_problem())]
    Pool(#[from] engine::Error),
    #[error("the socket failed: {0}")]
    Serve(#[from] tonic::transport::Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    /// Carry out a LocalVolume's order.
    Volume(VolumeId),
    /// Finish wiping a volume whose order is gone.
    Scrub(VolumeId, Location),
    /// Examine one pool's place.
    Survey(Location),
    /// Give an NFS server its volume and its settings, or take them away.
    Export(String),
    /// Bring one NodeDirectory's directories in order.
    Directories(String),
    /// Write the StorageNode's status.
    Report,
}

#[derive(Debug, thiserror::Error)]
enum JobError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("{}", .0.to_problem())]
    Volume(#[from] engine::Error),
}

impl Failure for JobError {
    fn is_expected(&self) -> bool {
        match self {
            Self::Api(error) => error.is_stale(),
            Self::Volume(error) => {
                matches!(error, engine::Error::InUse { .. } | engine::Error::NoSpace { .. } | engine::Error::Busy)
            }
        }
    }
}

struct Agent {
    config: Config,
    client: Client,
    events: Arc<Recorder>,
    machine: Machine,
    /// Where kubelet really is, if `config` is wrong about that.
    other_kubelet_dir: Option<PathBuf>,
    repairs: healing::ledger::Ledger,
    keepers: keepers::Keepers,
    remotes: remotes::Remotes,
    shares: shares::Shares,
    directories: directories::Reports,
    engine: Arc<Engine>,
    queue: Queue<Job>,
    probes: Probes,
    /// Holds this node's object, or nothing.
    storage_node: Cache<Whole<StorageNode>>,
    volumes: Cache<Whole<LocalVolume>>,
    registration: Mutex<Registration>,
    surveys: Mutex<HashMap<Location, volumes::survey::Findings>>,
    /// What the last look at each mounted volume found wrong.
    faults: Mutex<HashMap<VolumeId, String>>,
}

/// Runs the agent until `stop` completes. Mounts and loop devices stay as they are.
pub async fn run(config: Config, client: Client, probes: Probes, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let home = config.home();
    let _only_agent = take_home(&home)?;
    let agent = Arc::new(Agent {
        engine: Arc::new(Engine::new(&config.host_root, &home)?),
        events: Arc::new(Recorder::new(client.clone(), DRIVER)),
        machine: machine::examine(&config),
        other_kubelet_dir: machine::other_kubelet_dir(&config),
        repairs: Default::default(),
        keepers: Default::default(),
        remotes: Default::default(),
        shares: Default::default(),
        directories: Default::default(),
        config,
        client,
        probes,
        queue: Queue::default(),
        storage_node: Cache::default(),
        volumes: Cache::default(),
        registration: Mutex::default(),
        surveys: Mutex::default(),
        faults: Mutex::default(),
    });
    tracing::info!(node = %agent.config.node, "the agent has started");
    tokio::select! {
        outcome = csi::serve(agent.clone(), &home) => outcome,
        outcome = remotes::serve(&agent) => outcome,
        () = agent.watch() => Ok(()),
        () = agent.work() => Ok(()),
        () = stop => Ok(()),
    }?;
    node_report::sign_off(&agent).await;
    Ok(())
}

/// The engine's locks live in one process, so there must be no second one.
fn take_home(home: &Path) -> Result<File, Error> {
    let step = || format!("use {}", home.display());
    DirBuilder::new().recursive(true).mode(0o700).create(home).context(step)?;
    let lock = File::open(home).context(step)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(home.to_owned())),
        Err(TryLockError::Error(error)) => Err(host::Error::new(step(), error).into()),
    }
}

impl Agent {
    async fn watch(&self) {
        let node = &self.config.node;
        let by_name = watcher::Config::default().fields(&format!("metadata.name={node}"));
        let by_label = watcher::Config::default().labels(&format!("{NODE_LABEL}={}", node.label()));
        tokio::join!(
            self.storage_node.follow(self.client.all(), by_name, |node| self.node_changed(node)),
            self.volumes.follow(self.client.all(), by_label, |volume| {
                if let Ok(id) = volume.name_any().parse() {
                    self.queue.add(Job::Volume(id));
                }
                self.queue.add_within(Job::Survey(volume.spec.location.clone()), volumes::survey::AFTER_A_CHANGE);
            }),
        );
    }

    /// Our own report changes the object too, so directories and pools are looked at only where there is news.
    fn node_changed(&self, node: &StorageNode) {
        self.queue.add(Job::Report);
        self.remotes.follow(&node.spec.remotes);
        shares::wake_all(self);
        for set in &node.spec.directories {
            if self.directories.lock().get(&set.name).is_none_or(|done| done.digest != set.digest()) {
                self.queue.add(Job::Directories(set.name.clone()));
            }
        }
        for pool in &node.spec.pools {
            if self.surveys.lock().get(&pool.location).is_none_or(|last| last.report_on(pool).is_none()) {
                self.queue.add(Job::Survey(pool.location.clone()));
            }
        }
    }

    async fn work(self: &Arc<Self>) {
        tokio::join!(self.storage_node.filled(), self.volumes.filled());
        let start = |job| {
            let agent = self.clone();
            async move {
                match job {
                    Job::Volume(id) => volumes::orders::carry_out(&agent, id).await,
                    Job::Survey(location) => volumes::survey::run(&agent, location).await,
                    Job::Scrub(id, location) => {
                        let job = Job::Scrub(id.clone(), location.clone());
                        agent
                            .continue_if_unfinished(job, agent.on_disk(move |engine| engine.wipe(&id, &location)).await)
                    }
                    Job::Export(name) => shares::tend(&agent, name).await,
                    Job::Directories(name) => directories::tend(&agent, name).await,
                    Job::Report => node_report::write(&agent).await,
                }
            }
        };
        self.queue.run(PARALLEL_JOBS, start).await;
    }

    fn storage_node(&self) -> Option<Arc<Whole<StorageNode>>> {
        self.storage_node.get(self.config.node.as_str())
    }

    /// The pool that uses this place.
    fn pool_at(&self, location: &Location) -> Option<NodePool> {
        self.storage_node()?.spec.pools.iter().find(|pool| pool.location == *location).cloned()
    }

    /// Tells the volume's job what is wrong with its mount, if that is news or if `wake`.
    fn note_fault(&self, id: VolumeId, fault: Option<String>, wake: bool) {
        let mut faults = self.faults.lock();
        if wake || faults.get(&id) != fault.as_ref() {
            match fault {
                Some(fault) => faults.insert(id.clone(), fault),
                None => faults.remove(&id),
            };
            self.queue.add(Job::Volume(id));
        }
    }

    /// Long work comes in slices, and other jobs get their turn between two.
    fn continue_if_unfinished(&self, job: Job, outcome: Result<(), engine::Error>) -> Result<(), JobError> {
        match outcome {
            Err(engine::Error::Unfinished { .. }) => self.queue.add(job),
            outcome => outcome?,
        }
        Ok(())
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        on_thread(self.engine.clone(), work).await
    }
}

/// Runs `work` on a thread. It runs to its end even if the caller stops waiting.
async fn on_thread<T: Send + 'static>(engine: Arc<Engine>, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
    let thread = tokio::task::spawn_blocking(move || work(&engine));
    thread.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
