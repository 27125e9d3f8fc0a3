//! Remote filesystems on this node. The controller grants each client to some pods. A client's mounts lie in a
//! directory of its own, one for each of its starts, and pods get copies. The jobs need no API server.

mod caches;
mod deaths;
mod erase;
#[cfg(test)]
mod fixture;
mod front;
mod generations;
mod handover;
mod keeper_orders;
mod kernel;
mod open_files;
mod publish;
mod read_only;
mod reconcile;
mod report;
mod schedule;
mod stalled;
mod unsent;
mod vanished;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    sync::Arc,
};

use api::{
    Problem, StorageNode,
    node_remotes::{ClientReport, REMOTES_DIR, RemoteClient},
    remote_filesystem::RemoteFilesystem,
};
use host::mountinfo::Mount;
use parking_lot::Mutex;
use runtime::{
    Client, Queue,
    events::{Recorder, reference_to},
};
use tokio::sync::watch;

pub(crate) use self::publish::PublishError;
use self::{deaths::Deaths, handover::Handover, schedule::Schedule};
use crate::{
    config::Config,
    error::JobError,
    healing::Healing,
    keepers::{Keeper, Keepers},
    mount_watch::MountWatch,
    node::ThisNode,
    status::StatusWriter,
    threads,
};

/// Each job holds a thread or two.
const PARALLEL_JOBS: usize = 8;
/// The reason of every problem with a client, as its pods' Events show it.
const UNHEALTHY: &str = "RemoteUnhealthy";

pub(crate) struct Remotes {
    config: Arc<Config>,
    api: Client,
    events: Arc<Recorder>,
    node: ThisNode,
    status: Arc<StatusWriter>,
    keepers: Arc<Keepers>,
    healing: Arc<Healing>,
    callers_can_wait: bool,
    queue: Queue<Job>,
    /// By the client's name. Never hold this lock over I/O: every publish needs it.
    clients: Mutex<BTreeMap<String, ClientState>>,
    /// The clients that had a directory when the agent started, and have not been reconciled since.
    unexamined: Mutex<BTreeSet<String>>,
    /// Ticks whenever a publish that waits should look again.
    changes: watch::Sender<()>,
}

/// What the feature is built from.
pub(crate) struct Needs<'a> {
    pub(crate) config: &'a Arc<Config>,
    pub(crate) client: &'a Client,
    pub(crate) events: &'a Arc<Recorder>,
    pub(crate) node: &'a ThisNode,
    pub(crate) status: &'a Arc<StatusWriter>,
    pub(crate) keepers: &'a Arc<Keepers>,
    pub(crate) mount_watch: &'a MountWatch,
    pub(crate) healing: &'a Arc<Healing>,
    /// Whether the kernel can make a FUSE filesystem's callers wait while no client runs.
    pub(crate) callers_can_wait: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    /// Reconcile one client's mounts and keepers.
    Reconcile(String),
    /// Remove the directories of one client's deleted claims. That can take long, so it is apart from repair.
    Erase(String),
    /// Find the clients of pods' volumes that someone has unmounted.
    FindVanished,
}

/// What the agent remembers of a client between two jobs. The kernel's tables and the keepers' reports
/// are the real state, so a restart can lose all of this.
#[derive(Clone, Default)]
struct ClientState {
    report: ClientReport,
    /// The mount that new pods get a copy of.
    live: Option<Mount>,
    /// What keeps new pods from that mount. The report also has the faults that do not.
    obstacle: Option<Problem>,
    deaths: Deaths,
    schedule: Schedule,
    handover: Option<Handover>,
    /// Since when pods' calls have waited in the front.
    paused_since: Option<std::time::Instant>,
    /// As the client's last grant had it.
    filesystem: Option<String>,
}

impl Remotes {
    pub(crate) fn new(needs: Needs) -> Arc<Self> {
        let entries = fs::read_dir(needs.config.home().join(REMOTES_DIR)).into_iter().flatten().flatten();
        let on_disk: BTreeSet<String> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
        let remotes = Arc::new(Self {
            config: needs.config.clone(),
            api: needs.client.clone(),
            events: needs.events.clone(),
            node: needs.node.clone(),
            status: needs.status.clone(),
            keepers: needs.keepers.clone(),
            healing: needs.healing.clone(),
            callers_can_wait: needs.callers_can_wait,
            queue: Queue::default(),
            clients: Mutex::default(),
            unexamined: Mutex::new(on_disk.clone()),
            changes: watch::Sender::default(),
        });
        for client in on_disk {
            remotes.wake(&client);
        }
        needs.node.on_change(&remotes, Self::node_changed);
        needs.keepers.client_changes.add(&remotes, |remotes, client| remotes.wake(client));
        needs.keepers.cut_uploads.add(&remotes, |remotes, client| remotes.warn_of_cut_upload(client));
        needs.mount_watch.changes.add(&remotes, |remotes, ()| {
            if remotes.node.get().is_some_and(|node| !node.spec.remotes.is_empty()) {
                remotes.queue.add(Job::FindVanished);
            }
        });
        needs.status.add_part(&remotes);
        remotes
    }

    /// Runs the jobs for ever.
    pub(crate) async fn run(self: &Arc<Self>) {
        self.node.filled_or_timed_out().await;
        self.queue.run(PARALLEL_JOBS, |job| self.clone().run_job(job)).await;
    }

    async fn run_job(self: Arc<Self>, job: Job) -> Result<(), JobError> {
        let work = move |remotes: &Self| match job {
            Job::Reconcile(client) => remotes.reconcile(&client),
            Job::Erase(client) => remotes.erase_directories(&client),
            Job::FindVanished => remotes.wake_clients_of_vanished_mounts(),
        };
        Ok(self.on_host(work).await??)
    }

    async fn on_host<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> host::Result<T> {
        threads::on_host(&self.config.host_root, self, work).await
    }

    fn node_changed(&self, node: &StorageNode) {
        for grant in &node.spec.remotes {
            self.queue.add(Job::Reconcile(grant.name.clone()));
        }
        self.reconcile_known_clients();
        self.changes.send_replace(());
    }

    fn reconcile_known_clients(&self) {
        for client in self.clients.lock().keys() {
            self.queue.add(Job::Reconcile(client.clone()));
        }
    }

    fn wake(&self, client: &str) {
        self.queue.add(Job::Reconcile(client.into()));
        self.changes.send_replace(());
    }

    /// Notes that we are about to end the client that serves this mount, so that its end is not taken for a crash.
    fn retire(&self, client: &str, mount: &Mount) {
        self.clients.lock().entry(client.into()).or_default().deaths.retire(mount.device);
    }

    /// The client's grant as it is at this moment.
    fn grant(&self, client: &str) -> Option<RemoteClient> {
        self.node.get()?.spec.remotes.iter().find(|grant| grant.name == client).cloned()
    }

    /// The keepers of the node's other clients that are, or may be, of the same RemoteFilesystem.
    fn sibling_keepers(&self, client: &str) -> Vec<Keeper> {
        let mut keepers = self.keepers.of_other_clients(client);
        let Some(RemoteClient { filesystem: ours, .. }) = self.grant(client) else { return keepers };
        let clients = self.clients.lock();
        keepers.retain(|keeper| {
            let theirs = clients.get(&keeper.report.client).and_then(|state| state.filesystem.as_ref());
            theirs.is_none_or(|theirs| *theirs == ours)
        });
        keepers
    }

    /// Kubelet's directory of pods, as kubelet's requests spell it.
    fn pods_dir(&self) -> PathBuf {
        self.config.kubelet_dir.join("pods")
    }

    /// The client's pods have gone and its helper is going, so neither can get the Event.
    fn warn_of_cut_upload(&self, client: &str) {
        // An agent that started after the last pod left has never learnt the filesystem.
        let filesystem = self.clients.lock().get(client).and_then(|state| state.filesystem.clone());
        let node = &self.config.node;
        let (about, client) = match filesystem {
            Some(name) => (reference_to::<RemoteFilesystem>(&name), format!("a client of {name}")),
            None => (reference_to::<StorageNode>(node.as_str()), format!("the client {client}")),
        };
        let cause = format!(
            "node {node}: {client} was stopped at its upload timeout while it still moved data, \
             so writes may be missing on the backend"
        );
        let cure = "check the files, and raise fuse.uploadTimeoutSeconds";
        self.events.record(about, Problem::new("UploadCutShort", cause).with_cure(cure));
    }
}
