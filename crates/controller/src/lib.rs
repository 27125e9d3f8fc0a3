//! The controller decides. It resolves pools into StorageNodes, turns claims into LocalVolumes and
//! PersistentVolumes, and orders erasure. It never touches a disk.

mod credentials;
mod default_pool;
mod definitions;
mod directories;
mod helpers;
mod leader;
mod local_lvm;
pub mod metrics;
mod nodes;
mod observed;
mod profiles;
mod remotes;
mod shares;
mod volumes;
mod watches;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use api::{NodeName, VolumeId};
use parking_lot::Mutex;
use runtime::{Client, Queue, events::Recorder, probes::Probes};

use crate::{leader::Election, observed::Observed};
pub use crate::{
    leader::{LEASE, LeaseLost},
    local_lvm::{LocalLvm, SOURCE as LOCAL_LVM_SOURCE, pool_for as local_lvm_pool},
    profiles::Bundles,
    shares::ShareSettings,
};

/// Jobs only wait for the API server, whose fairness rules pace us.
const PARALLEL_JOBS: usize = 32;
/// Nothing tells us when the API server would take an object that it has refused, as after a quota is raised.
const REFUSAL_RETRY: Duration = Duration::from_secs(10);

pub struct Config {
    /// Mountwright's own namespace.
    pub namespace: String,
    /// This controller's name in the Lease. No two running controllers may share one.
    pub identity: String,
    /// How long a released volume waits for its deleted Node to come back and erase it.
    pub departed_node_grace: Duration,
    /// Take local-lvm-provisioner's place.
    pub local_lvm: Option<LocalLvm>,
    /// Kubelet's `--root-dir` on the nodes.
    pub kubelet_dir: String,
    /// The agents repair other drivers' mounts, and so must know of their pods.
    pub heal_other_drivers: bool,
    pub shares: ShareSettings,
    pub bundles: Bundles,
    /// The pool `default`, to make at the start if it is missing.
    pub default_pool: Option<api::storage_pool::StoragePoolSpec>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    /// Move one volume on, from its claim to its erasure. One key covers every object of a volume,
    /// so making it and erasing it can never race.
    Volume(VolumeId),
    /// Look again at every claim that waits for a volume or for more room.
    Claims,
    /// Refuse the settings of a PersistentVolume and its claim that we do not obey.
    Unobeyed(String),
    /// Write a node's StorageNode.
    Node(NodeName),
    /// Tell the scheduler how much room a node has.
    Capacity(NodeName),
    /// Write a StoragePool's status.
    Pool(String),
    /// Write the pool that stands for local-lvm-provisioner's ConfigMap.
    LocalLvm,
    /// Make the default pool.
    DefaultPool,
    /// Start and stop a node's helpers.
    Helpers(NodeName),
    /// Remove a released PersistentVolume on a remote filesystem.
    RemoteVolume(String),
    /// Write a RemoteFilesystem's status.
    Filesystem(String),
    /// Work out every export again.
    Shares,
    /// Write or delete a Service in front of an NFS server.
    Service(String),
    /// Write an NFSShare's status.
    Share(String),
    /// Keep the NFSShares that a pod's label asks for.
    LabelledPod(String),
    /// Move a CredentialRotation on.
    Rotation(String),
    /// Write a NodeDirectory's status.
    Directory(String),
    /// Keep some profiles' driver and classes.
    Profiles(profiles::Group),
}

struct Controller {
    config: Config,
    client: Client,
    events: Arc<Recorder>,
    queue: Queue<Job>,
    observed: Observed,
    /// It leads, and its caches are full.
    working: AtomicBool,
    memory: Mutex<volumes::Memory>,
    /// The node that is to erase each released remote volume's directory, by the volume's name.
    erasures: Mutex<BTreeMap<String, NodeName>>,
    /// Why a client's helper could not be made, by node and client.
    refused_helpers: Mutex<BTreeMap<(NodeName, String), String>>,
    /// Why a Service could not be written, by its name.
    refused_services: Mutex<BTreeMap<String, String>>,
    share_plan: Mutex<Arc<shares::Plan>>,
    credentials: credentials::Credentials,
}

/// Waits for the Lease, then runs until `stop` completes. Either way it returns only when
/// every credential that it has fetched is stored.
pub async fn run(
    config: Config,
    client: Client,
    probes: Probes,
    stop: impl Future<Output = ()>,
) -> Result<(), LeaseLost> {
    let election = Election::new(&client, &config);
    let controller = Arc::new(Controller {
        events: Arc::new(Recorder::new(client.clone(), api::names::DRIVER)),
        observed: Observed::new(config.local_lvm.as_ref().map(|old| old.provisioner.clone())),
        config,
        client,
        queue: Queue::default(),
        working: AtomicBool::new(false),
        memory: Mutex::default(),
        erasures: Mutex::default(),
        refused_helpers: Mutex::default(),
        refused_services: Mutex::default(),
        share_plan: Mutex::default(),
        credentials: Default::default(),
    });
    probes.offer_metrics(metrics::renderer(controller.clone()));
    let lead = async {
        // A standby is ready, or a rolling update could never replace the leader.
        let since = election.win(|| probes.set_ready(true)).await;
        tokio::select! {
            lost = election.keep(since) => Err(lost),
            () = definitions::keep_applied(&controller.client) => Ok(()),
            () = watches::follow(&controller) => Ok(()),
            () = controller.work(&probes) => Ok(()),
        }
    };
    let outcome = tokio::select! {
        outcome = lead => outcome,
        () = stop => Ok(()),
    };
    if controller.credentials.unstored.try_write().is_err() {
        tracing::warn!("no longer leading, but staying until a new credential is stored");
        drop(controller.credentials.unstored.write().await);
    }
    outcome?;
    election.resign().await;
    Ok(())
}

impl Controller {
    async fn work(self: &Arc<Self>, probes: &Probes) {
        self.observed.filled().await;
        if self.config.local_lvm.is_some() {
            self.observed.local_lvm_config.filled().await;
            self.queue.add(Job::LocalLvm);
        }
        if !self.config.shares.pod_label_clients.is_empty() {
            self.observed.labelled_pods.filled().await;
        }
        if self.config.bundles.has_more_than_nfs() {
            tokio::join!(
                self.observed.csi_drivers.filled(),
                self.observed.daemon_sets.filled(),
                self.observed.deployments.filled()
            );
        }
        self.replan_shares();
        self.queue.add(Job::DefaultPool);
        self.working.store(true, Ordering::Relaxed);
        probes.set_ready(true);
        tracing::info!("the controller has started");
        let start = |job| {
            let controller = self.clone();
            async move {
                match job {
                    Job::Volume(id) => volumes::advance(&controller, &id).await,
                    Job::Node(node) => nodes::write(&controller, &node).await,
                    Job::Capacity(node) => volumes::capacity::publish(&controller, &node).await,
                    Job::Pool(name) => volumes::pool_status::write(&controller, &name).await,
                    Job::Helpers(node) => helpers::run(&controller, &node).await,
                    Job::RemoteVolume(name) => remotes::claims::reclaim(&controller, &name).await,
                    Job::Filesystem(name) => remotes::status::write(&controller, &name).await,
                    Job::Service(name) => shares::services::write(&controller, &name).await,
                    Job::Share(key) => shares::status::write(&controller, &key).await,
                    Job::LabelledPod(key) => shares::pod_label::translate(&controller, &key).await,
                    Job::Rotation(key) => credentials::advance(&controller, &key).await,
                    Job::Directory(name) => directories::write_status(&controller, &name).await,
                    Job::Profiles(group) => profiles::tend(&controller, &group).await,
                    Job::Shares => {
                        controller.replan_shares();
                        Ok(())
                    }
                    Job::Unobeyed(name) => {
                        volumes::unobeyed::refuse(&controller, &name);
                        Ok(())
                    }
                    Job::LocalLvm => local_lvm::write_pool(&controller).await,
                    Job::DefaultPool => default_pool::make(&controller).await,
                    Job::Claims => {
                        controller.wake_claims();
                        Ok(())
                    }
                }
            }
        };
        self.queue.run(PARALLEL_JOBS, start).await;
    }
}
