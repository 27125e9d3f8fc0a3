//! Local volumes, from a claim to their erasure, and the pools that they are made in. `view` has the caches,
//! `plan` decides what one volume needs next, and `apply` carries that out.

mod apply;
mod capacity;
mod clone_sources;
mod committed;
mod default_pool;
mod erasure;
mod group;
mod growth;
pub(crate) mod local_lvm;
mod memory;
mod metrics;
mod objects;
mod offers;
mod old_volumes;
mod placement;
mod plan;
mod pool_status;
mod provision;
mod request;
mod source;
mod space;
mod steps;
#[cfg(test)]
mod testing;
mod unsupported;
mod view;

use std::sync::Arc;

use api::{LocalVolume, NodeName, StoragePool, VolumeId, local_volume::State, storage_node::StorageNodeSpec};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use parking_lot::Mutex;
use runtime::{ApiError, Client, Queue, events::Recorder};

use self::{
    memory::Memory,
    objects::{GrowingClaim, Local, LocalPv},
    plan::{Job, Now},
    view::View,
};
use crate::{
    cluster::{DataSource, Node},
    feature::{Feature, PARALLEL_JOBS, SOON, Setup, UNHURRIED},
    metrics::Metric,
    storage_nodes::{Part, StorageNodes},
};

pub(crate) struct Volumes {
    view: View,
    memory: Mutex<Memory>,
    client: Client,
    events: Arc<Recorder>,
    storage_nodes: Arc<StorageNodes>,
    queue: Queue<Job>,
}

impl Feature for Volumes {
    const METRICS: &'static [Metric<Self>] = metrics::METRICS;

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![StoragePool::crd(), LocalVolume::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let volumes = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone(), setup.config.clone()),
            memory: Mutex::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            storage_nodes: setup.feature(),
            queue: Queue::default(),
        });
        volumes.storage_nodes.register(volumes.clone());
        volumes.listen();
        setup.wiring.jobs(&volumes, &volumes.queue, PARALLEL_JOBS, Self::run);
        unsupported::start(setup, volumes.view.pvs.clone());
        clone_sources::start(setup);
        local_lvm::start(setup);
        default_pool::start(setup);
        volumes
    }
}

impl Part for Volumes {
    fn fill(&self, node: &Node, spec: &mut StorageNodeSpec) {
        spec.pools = space::pools_on(&self.view.cluster, node);
    }
}

impl Volumes {
    async fn run(self: Arc<Self>, job: Job) -> Result<(), ApiError> {
        match job {
            Job::Volume(id) => {
                let actions = plan::plan(&self.view, &mut self.memory.lock(), &id, Now::read());
                self.apply(&id, actions).await
            }
            Job::Claims => {
                self.wake_claims();
                Ok(())
            }
            Job::Capacity(node) => self.publish_capacity(&node).await,
            Job::PoolStatus(name) => self.write_pool_status(&name).await,
        }
    }

    /// Which jobs each change calls for.
    fn listen(self: &Arc<Self>) {
        let view = &self.view;
        let cluster = &view.cluster;
        cluster.pending_claims.on_change(self, |volumes, claim| {
            volumes.wake(&claim.volume);
            volumes.wake_siblings(&claim.key());
        });
        cluster.namespaces.on_change(self, |volumes, _| volumes.queue.add_within(Job::Claims, SOON));
        cluster.quotas.on_change(self, |volumes, _| volumes.queue.add_within(Job::Claims, SOON));
        cluster.classes.on_change(self, |volumes, _| volumes.offers_changed());
        cluster.pools.on_change(self, |volumes, pool| {
            volumes.offers_changed();
            volumes.queue.add_within(Job::PoolStatus(pool.name_any()), UNHURRIED);
            volumes.storage_nodes.wake_all_within(std::time::Duration::ZERO);
        });
        cluster.claims.on_change(self, |volumes, claim| volumes.wake_copies_of(DataSource::Claim(claim.key())));
        let snapshots = &cluster.snapshots;
        snapshots
            .objects
            .on_change(self, |volumes, snapshot| volumes.wake_copies_of(DataSource::Snapshot(snapshot.key())));
        snapshots.contents.on_change(self, |volumes, content| {
            volumes.wake_copies_of(DataSource::Snapshot(content.snapshot_key()));
        });
        snapshots.locals.on_change(self, |volumes, _| volumes.queue.add_within(Job::Claims, SOON));
        let backups = &cluster.backups;
        backups.requests.on_change(self, |volumes, request| volumes.wake_copies_of(DataSource::Backup(request.key())));
        backups.stored.on_change(self, |volumes, _| volumes.queue.add_within(Job::Claims, SOON));
        backups.repositories.on_change(self, |volumes, _| volumes.queue.add_within(Job::Claims, SOON));
        cluster.replacements.all.on_change(self, |volumes, replacement| {
            replacement.held_volumes().iter().filter_map(|id| id.parse().ok()).for_each(|id| volumes.wake(&id));
        });
        cluster.on_node_change(self, Self::node_changed);
        view.node_pools.on_change(self, |volumes, pools| volumes.node_changed(&pools.node));
        view.capacities.on_change(self, |volumes, capacity| volumes.space_changed(&capacity.node));
        view.growing_claims.on_change(self, Self::wake_growing);
        view.locals.on_change(self, Self::local_changed);
        view.pvs.on_change(self, Self::pv_changed);
        view.waiting_pods.on_change(self, |volumes, pod| {
            for claim in pod.claims.iter().filter_map(|key| volumes.view.cluster.pending_claims.get(key)) {
                volumes.wake(&claim.volume);
            }
        });
    }

    fn wake(&self, id: &VolumeId) {
        self.queue.add(Job::Volume(id.clone()));
    }

    fn wake_claims(&self) {
        for claim in self.view.cluster.pending_claims.all() {
            self.wake(&claim.volume);
        }
        for claim in self.view.growing_claims.all() {
            self.wake_growing(&claim);
        }
    }

    fn wake_copies_of(&self, source: DataSource) {
        for claim in self.view.cluster.pending_claims_by_source.get(&source) {
            self.wake(&claim.volume);
        }
    }

    fn wake_growing(&self, claim: &GrowingClaim) {
        if let Some(pv) = self.view.pvs.get(&claim.persistent_volume) {
            self.wake(&pv.id);
        }
    }

    fn wake_siblings(&self, claim: &str) {
        for sibling in self.view.siblings(claim) {
            self.wake(&sibling.volume);
        }
    }

    fn space_changed(&self, node: &NodeName) {
        self.queue.add_within(Job::Capacity(node.clone()), SOON);
    }

    fn offers_changed(&self) {
        self.queue.add_within(Job::Claims, SOON);
        for node in self.view.cluster.nodes.all() {
            self.space_changed(&node.name);
        }
    }

    fn pv_changed(&self, pv: &LocalPv) {
        self.wake(&pv.id);
        if let Some(claim) = &pv.claim {
            self.wake_copies_of(DataSource::Claim(claim.key()));
        }
        for other in self.view.others_at_host_path(pv) {
            self.wake(&other.id);
        }
        if let Some(claim) = pv.recovered_for.as_ref().and_then(|key| self.view.cluster.pending_claims.get(key)) {
            self.wake(&claim.volume);
        }
    }

    fn local_changed(&self, local: &Local) {
        self.wake(&local.id);
        self.queue.add_within(Job::PoolStatus(local.spec.pool.clone()), UNHURRIED);
        self.space_changed(&local.spec.node);
        if let Some(claim) = &local.spec.claim {
            self.wake_siblings(&claim.key());
            self.wake_copies_of(DataSource::Claim(claim.key()));
        }
        for source in local.awaited_sources().iter().filter_map(|id| id.parse().ok()) {
            self.wake(&source);
        }
        match self.view.locals.get(local.id.as_str()) {
            // The space of a volume that has gone may be what a claim waits for.
            None => self.queue.add_within(Job::Claims, SOON),
            // From here on the LocalVolume counts against the node's space, in place of the reservation.
            Some(current) if current.spec.state != State::Erase => drop(self.memory.lock().release(&local.id)),
            Some(_) => {}
        }
    }

    fn node_changed(&self, node: &NodeName) {
        self.queue.add_within(Job::Claims, SOON);
        self.space_changed(node);
        for pool in self.view.cluster.pools.all() {
            self.queue.add_within(Job::PoolStatus(pool.name_any()), UNHURRIED);
        }
        for local in self.view.locals_by_node.get(node).iter().filter(|local| local.spec.state != State::Committed) {
            self.wake(&local.id);
        }
    }
}
