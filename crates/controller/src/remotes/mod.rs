//! Remote filesystems. `grants` works out what each node's pods may mount, `assignment` through which client, and
//! `clients` which helper pods that takes. `provision` and `reclaim` create and delete the PersistentVolumes.

mod assignment;
mod clients;
mod fronts;
mod grants;
mod kept_specs;
mod metrics;
mod provision;
mod reclaim;
mod status;
#[cfg(test)]
mod testing;
mod view;

use std::{collections::BTreeMap, sync::Arc};

use api::{NodeName, RemoteFilesystem, persistent_volume::Claim, storage_node::StorageNodeSpec};
use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use parking_lot::Mutex;
use runtime::{
    ApiError, Client, Queue,
    events::{RECHECK, Recorder},
};

use self::{grants::Grants, view::View};
use crate::{
    cluster::Node,
    feature::{Feature, PARALLEL_JOBS, SOON, Setup, UNHURRIED},
    helpers::{HelperUser, Helpers, Wanted},
    metrics::Metric,
    shares::Shares,
    storage_nodes::{Part, StorageNodes},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    /// Create the PersistentVolume of the claim with this key.
    Provision(String),
    /// Erase and delete the released PersistentVolume of this name.
    Reclaim(String),
    /// Look again at every pending claim.
    PendingClaims,
    /// Look again at every released PersistentVolume.
    ReleasedVolumes,
    /// Write the status of the RemoteFilesystem of this name, and keep a copy of its spec while it is mounted.
    Status(String),
}

pub(crate) struct Remotes {
    view: View,
    /// The node that is to erase each released volume's directory, by the volume's name.
    erasures: Mutex<BTreeMap<String, NodeName>>,
    client: Client,
    events: Arc<Recorder>,
    helpers: Arc<Helpers>,
    storage_nodes: Arc<StorageNodes>,
    /// A node's mounts of ReadWriteMany volumes are granted with its other mounts.
    shares: Arc<Shares>,
    queue: Queue<Job>,
}

impl Feature for Remotes {
    const METRICS: &'static [Metric<Self>] = metrics::METRICS;

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![RemoteFilesystem::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let helpers = setup.feature::<Helpers>();
        let remotes = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone(), setup.config.clone(), helpers.pods.clone()),
            erasures: Mutex::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            helpers,
            storage_nodes: setup.feature(),
            shares: setup.feature(),
            queue: Queue::default(),
        });
        remotes.helpers.register(remotes.clone());
        remotes.storage_nodes.register(remotes.clone());
        remotes.listen();
        setup.wiring.jobs(&remotes, &remotes.queue, PARALLEL_JOBS, Self::run);
        remotes
    }
}

impl Part for Remotes {
    fn fill(&self, node: &Node, spec: &mut StorageNodeSpec) {
        let grants = self.grants_for(node);
        spec.remotes = grants.clients;
        spec.pods = grants.pods;
        for (pod, problem) in grants.refusals {
            self.events.record(pod, problem);
            self.storage_nodes.wake_within(&node.name, RECHECK);
        }
    }

    fn confirm<'a>(&'a self, node: &'a Node, spec: &'a mut StorageNodeSpec) -> BoxFuture<'a, Result<(), ApiError>> {
        Box::pin(self.drop_unconfirmed_erasures(&node.name, &mut spec.remotes))
    }
}

impl HelperUser for Remotes {
    fn wanted_helpers(&self, node: &Node) -> Vec<Wanted> {
        clients::wanted(&self.view, node, self.grants_for(node).clients)
    }
}

impl Remotes {
    fn grants_for(&self, node: &Node) -> Grants {
        let erasures = self.erasures.lock();
        let erasing =
            erasures.iter().filter(|(_, assigned)| **assigned == node.name).map(|(volume, _)| volume.as_str());
        grants::plan(&self.view, &self.shares.plan(), node, &Vec::from_iter(erasing))
    }

    async fn run(self: Arc<Self>, job: Job) -> Result<(), ApiError> {
        match job {
            Job::Provision(claim) => self.provision(&claim).await?,
            Job::Reclaim(volume) => self.reclaim(&volume).await?,
            Job::Status(filesystem) => {
                // Neither may wait for the other to succeed.
                let kept = self.keep_spec(&filesystem).await;
                self.write_status(&filesystem).await?;
                kept?;
            }
            Job::PendingClaims => {
                for claim in self.view.cluster.pending_claims.all() {
                    self.queue.add(Job::Provision(claim.key()));
                }
            }
            Job::ReleasedVolumes => {
                for volume in self.view.volumes_to_delete() {
                    self.queue.add(Job::Reclaim(volume.revision.name.clone()));
                }
            }
        }
        Ok(())
    }

    /// Which jobs each change calls for.
    fn listen(self: &Arc<Self>) {
        let view = &self.view;
        let cluster = &view.cluster;
        cluster.on_node_change(self, Self::node_changed);
        cluster.on_storage_node_change(self, Self::node_changed);
        cluster.namespaces.on_change(self, |remotes, _| remotes.rules_changed());
        cluster.classes.on_change(self, |remotes, _| remotes.queue.add_within(Job::PendingClaims, SOON));
        cluster.pending_claims.on_change(self, |remotes, claim| remotes.queue.add(Job::Provision(claim.key())));
        cluster.pods.on_change(self, |remotes, pod| remotes.grants_changed(&pod.node));
        cluster.secrets.on_change(self, |remotes, _| remotes.secret_changed());
        cluster.volumes.on_change(self, |remotes, volume| {
            if volume.shared().is_some() {
                remotes.claim_changed(volume.claim.as_ref());
            }
        });
        view.helpers.on_change(self, Self::grants_changed);
        self.shares.on_mount_change(self, Self::grants_changed);
        view.filesystems.on_change(self, |remotes, filesystem| {
            remotes.queue.add_within(Job::Status(filesystem.name_any()), UNHURRIED);
            remotes.rules_changed();
        });
        view.kept_specs.on_change(self, |remotes, kept| {
            remotes.queue.add(Job::Status(kept.filesystem.clone()));
            // A helper is made from the copy only once its filesystem has gone.
            if remotes.view.filesystems.get(&kept.filesystem).is_none() {
                remotes.rules_changed();
            }
        });
        view.volumes.on_change(self, |remotes, volume| {
            remotes.queue.add(Job::Reclaim(volume.revision.name.clone()));
            remotes.claim_changed(volume.claim.as_ref());
        });
    }

    fn claim_changed(&self, claim: Option<&Claim>) {
        for pod in claim.into_iter().flat_map(|claim| self.view.cluster.pods_by_claim.get(&claim.key())) {
            self.grants_changed(&pod.node);
        }
    }

    fn grants_changed(&self, node: &NodeName) {
        self.storage_nodes.wake(node);
        self.helpers.wake(node);
        self.wake_statuses();
    }

    fn node_changed(&self, _: &NodeName) {
        self.queue.add_within(Job::ReleasedVolumes, SOON);
        self.wake_statuses();
    }

    /// Who may use what, or how, has changed.
    fn rules_changed(&self) {
        self.queue.add_within(Job::PendingClaims, SOON);
        self.queue.add_within(Job::ReleasedVolumes, SOON);
        for node in self.view.cluster.nodes.all() {
            self.grants_changed(&node.name);
        }
    }

    fn secret_changed(&self) {
        // Kubelet should have heard of the change before a helper asks it for the Secret.
        for node in self.view.cluster.nodes.all() {
            if !self.view.helpers.on_node(&node.name).is_empty() {
                self.helpers.wake_within(&node.name, UNHURRIED);
            }
        }
    }

    fn wake_statuses(&self) {
        for filesystem in self.view.filesystems.all() {
            self.queue.add_within(Job::Status(filesystem.name_any()), UNHURRIED);
        }
        for kept in self.view.kept_specs.all() {
            self.queue.add_within(Job::Status(kept.filesystem.clone()), UNHURRIED);
        }
    }
}
