//! Remote filesystems on this node. Each client's mounts lie in a directory of its own, one for each
//! start of it, and pods get copies. These jobs have their own queue, which needs no API server.

mod erase;
mod generations;
mod handover;
mod instruct;
mod kernel;
pub(crate) mod publish;
mod read_only;
mod tend;
mod unsent;
pub(crate) mod vanished;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use api::{
    StorageNode,
    helper::{PROGRAM, SOCKET},
    node_remotes::{ClientReport, HELPERS_DIR, HealedPod, REMOTES_DIR, RemoteClient},
    remote_filesystem::RemoteFilesystem,
};
use engine::locks::Locks;
use host::{Context, namespace};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use runtime::{Queue, events::Notice};
use tokio::sync::watch;

use crate::{
    Agent, Error, JobError, healing,
    keepers::{self, Keeper},
};

/// A backstop: keepers and the table of mounts report what matters at once.
const SWEEP: Duration = Duration::from_secs(30);
/// For a container that was being created.
const SOON: Duration = Duration::from_millis(200);
/// Repair waits this long to learn which pods want none, and then goes ahead without the API server.
/// It is well within the time for which a keeper has callers wait.
const API_PATIENCE: Duration = Duration::from_secs(10);
/// Each job holds a thread or two.
const PARALLEL_JOBS: usize = 8;

pub(crate) type Notices = Vec<(ObjectReference, Notice)>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RemoteJob {
    /// Bring one client's mounts in order.
    Tend(String),
    /// Remove its deleted claims' directories. That can take long, so it is apart from repair.
    Erase(String),
    OtherDrivers,
}

#[derive(Default)]
pub(crate) struct Remotes {
    pub(crate) queue: Queue<RemoteJob>,
    pub(crate) targets: Locks<(String, String)>,
    pub(crate) seen: Mutex<healing::others::Seen>,
    clients: Mutex<BTreeMap<String, tend::ClientState>>,
    /// Ticks whenever a waiting publish should look again.
    news: watch::Sender<()>,
}

impl Remotes {
    pub(crate) fn reports(&self) -> Vec<ClientReport> {
        self.clients.lock().values().map(|state| state.report.clone()).collect()
    }

    pub(crate) fn wake(&self, client: String) {
        self.queue.add(RemoteJob::Tend(client));
        self.news.send_replace(());
    }

    /// Call it when the StorageNode has changed.
    pub(crate) fn follow(&self, clients: &[RemoteClient]) {
        let known: Vec<String> = self.clients.lock().keys().cloned().collect();
        clients.iter().map(|client| client.name.clone()).chain(known).for_each(|client| self.wake(client));
    }
}

impl Agent {
    pub(crate) fn mounts_of(&self, client: &str) -> PathBuf {
        self.config.home().join(REMOTES_DIR).join(client)
    }

    fn grant(&self, client: &str) -> Option<RemoteClient> {
        self.storage_node()?.spec.remotes.iter().find(|granted| granted.name == client).cloned()
    }

    /// The keepers of the node's other clients that are, or may be, of the same RemoteFilesystem.
    fn siblings_of(&self, client: &str) -> Vec<Keeper> {
        let mut keepers = self.keepers.beside(client);
        let ours = self.grant(client).map(|grant| grant.filesystem);
        let clients = self.remotes.clients.lock();
        keepers.retain(|keeper| {
            let theirs = clients.get(&keeper.report.client).and_then(|state| state.filesystem.as_ref());
            theirs.zip(ours.as_ref()).is_none_or(|(theirs, ours)| theirs == ours)
        });
        keepers
    }

    fn healed_pods(&self) -> Option<Vec<HealedPod>> {
        self.storage_node().map(|node| node.spec.pods.clone())
    }

    /// Runs `work` on a thread in the node's mount namespace, where Events can be sent from too.
    async fn on_host<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> host::Result<T> + Send + 'static,
    ) -> host::Result<T> {
        let (agent, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let inside = move |agent: &Arc<Self>| {
            let _context = runtime.enter();
            work(agent)
        };
        self.on_disk(move |_| namespace::on_host(&agent.config.host_root, || inside(&agent))).await?
    }

    /// Its pods have gone and its helper is going, so neither can get the Event.
    pub(crate) fn warn_of_cut_upload(&self, client: &str) {
        // An agent that started after the last pod left has never learnt this.
        let filesystem = self.remotes.clients.lock().get(client).and_then(|state| state.filesystem.clone());
        let node = &self.config.node;
        let (about, client) = match filesystem {
            Some(name) => (ObjectRef::<RemoteFilesystem>::new(&name).into(), format!("a client of {name}")),
            None => (ObjectRef::<StorageNode>::new(node.as_str()).into(), format!("the client {client}")),
        };
        let message = format!(
            "node {node}: {client} was stopped at its upload timeout while it still moved data, so writes may be missing on the backend; check the files, and raise fuse.uploadTimeoutSeconds"
        );
        self.events.record(about, Notice::warning("UploadCutShort", message));
    }

    fn tell(&self, notices: Notices) {
        notices.into_iter().for_each(|(pod, notice)| self.events.record(pod, notice));
    }
}

pub(crate) async fn serve(agent: &Arc<Agent>) -> Result<(), Error> {
    let shared = agent.config.home().join(HELPERS_DIR);
    install_keeper(&shared).context(|| format!("put the keeper in {}", shared.display()))?;
    let listener = keepers::listen(&shared.join(SOCKET))?;
    let work = async {
        let _ = tokio::time::timeout(API_PATIENCE, agent.storage_node.filled()).await;
        for entry in fs::read_dir(agent.mounts_of("")).into_iter().flatten().flatten() {
            agent.remotes.queue.add(RemoteJob::Tend(entry.file_name().to_string_lossy().into_owned()));
        }
        crate::mount_watch::start(agent);
        agent.remotes.queue.run(PARALLEL_JOBS, |job| run(agent.clone(), job)).await;
    };
    tokio::join!(keepers::accept(agent, listener), work);
    Ok(())
}

async fn run(agent: Arc<Agent>, job: RemoteJob) -> Result<(), JobError> {
    let again = match job.clone() {
        RemoteJob::Tend(client) => agent.on_host(move |agent| tend::tend(agent, &client)).await,
        RemoteJob::Erase(client) => agent.on_host(move |agent| erase::run(agent, &client).map(|()| None)).await,
        RemoteJob::OtherDrivers => {
            let unsettled = agent
                .on_host(|agent| {
                    healing::others::heal(agent, agent.healed_pods().as_deref(), |notices| agent.tell(notices))
                })
                .await;
            unsettled.map(|unsettled| Some(if unsettled { SOON } else { SWEEP }))
        }
    };
    if let Some(delay) = again.map_err(engine::Error::Host)? {
        agent.remotes.queue.add_within(job, delay);
    }
    Ok(())
}

/// Helpers run this very program, which is static and so needs nothing of their images. A helper
/// that is running keeps the file that it started from.
fn install_keeper(shared: &Path) -> std::io::Result<()> {
    let draft = shared.join("draft");
    fs::create_dir_all(shared)?;
    fs::copy("/proc/self/exe", &draft)?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))?;
    fs::rename(draft, shared.join(PROGRAM))
}
