//! Local volumes. The engine does the work on disk. `reconcile` connects it to LocalVolumes, as `plan` decides,
//! `monitor` watches the volumes that are mounted, and `scan` examines the pools for the StorageNode's status.
//! `snapshots` does for LocalSnapshots what `reconcile` does for LocalVolumes. `sending` and `receiving` are the
//! two ends of a transfer. `backups` hands views and partial volumes to the helpers of BackupJobs.

mod backups;
mod delivery;
mod fsck;
mod monitor;
mod plan;
mod receiving;
mod reconcile;
mod report;
mod scan;
mod sending;
mod snapshots;
mod turns;

use std::{collections::HashMap, sync::Arc, time::Duration};

use api::{
    BackupJob, LocalSnapshot, LocalVolume, Problem, StorageNode, VolumeId,
    local_volume::{Filesystem, FsckReport, LocalVolumeSpec, Location, SOURCE_NODE_LABEL, Source, State},
    names::NODE_LABEL,
    storage_node::NodePool,
};
use engine::{Claim, Engine, VolumeSpec};
use kube::ResourceExt;
use parking_lot::Mutex;
use runtime::{Cache, Client, Index, Queue, Selection, Wiring, cache::Whole};

use self::{backups::Desk, monitor::Watched, report::Scans, sending::Outlet, turns::Turns};
use crate::{config::Config, error::JobError, node::ThisNode, status::StatusWriter, threads};

/// Enough to keep a disk busy. Each job holds a thread, and perhaps a mkfs.
const PARALLEL_JOBS: usize = 8;
/// How soon a job that waits for another's copy looks again.
const AFTER_ANOTHER_COPY: Duration = Duration::from_millis(500);

pub(crate) struct Volumes {
    config: Arc<Config>,
    client: Client,
    pub(crate) engine: Arc<Engine>,
    node: ThisNode,
    status: Arc<StatusWriter>,
    /// This node's LocalVolumes.
    cache: Arc<Cache<Whole<LocalVolume>>>,
    by_location: Index<Location, Whole<LocalVolume>>,
    /// This node's LocalSnapshots.
    snapshots: Arc<Cache<Whole<LocalSnapshot>>>,
    snapshots_by_location: Index<Location, Whole<LocalSnapshot>>,
    /// The LocalVolumes of any node that are filled from this one, and what serves each.
    outgoing: Arc<Cache<Whole<LocalVolume>>>,
    outlets: Mutex<HashMap<VolumeId, Outlet>>,
    /// This node's BackupJobs, and what answers the helper of each.
    backup_jobs: Arc<Cache<Whole<BackupJob>>>,
    desks: Mutex<HashMap<String, Desk>>,
    copy_turns: Turns,
    queue: Queue<Job>,
    scans: Mutex<Scans>,
    watched: Mutex<HashMap<VolumeId, Watched>>,
    /// The result of each volume's last fsck.
    fsck_reports: Mutex<HashMap<VolumeId, FsckReport>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    /// Do what a LocalVolume's spec says, and write its status.
    Reconcile(VolumeId),
    /// The same for a LocalSnapshot.
    Snapshot(VolumeId),
    /// End a copy whose object is gone.
    StrayCopy(VolumeId, Location),
    /// Serve the source of the volume of this id, or stop that.
    Send(VolumeId),
    /// Close the trackers that are lost, or are of no use any more.
    Trackers,
    /// Serve the helpers of the BackupJobs that run, and no others.
    Desks,
    /// Close a backup's view, if it is lost or its job does not run.
    BackupView(VolumeId, Location),
    /// Finish wiping an erased volume whose LocalVolume is gone.
    Wipe(VolumeId, Location),
    /// Examine one location of a pool.
    Scan(Location),
    /// Look at each volume that is mounted.
    Monitor,
}

impl Volumes {
    pub(crate) fn new(
        wiring: &mut Wiring,
        config: &Arc<Config>,
        client: &Client,
        engine: &Arc<Engine>,
        node: &ThisNode,
        status: &Arc<StatusWriter>,
    ) -> Arc<Self> {
        let on_this_node = format!("{NODE_LABEL}={}", config.node.label());
        let cache = wiring.cache::<Whole<LocalVolume>>(Selection::all().labels(&on_this_node));
        let snapshots = wiring.cache::<Whole<LocalSnapshot>>(Selection::all().labels(&on_this_node));
        let from_this_node = format!("{SOURCE_NODE_LABEL}={}", config.node.label());
        let volumes = Arc::new(Self {
            config: config.clone(),
            client: client.clone(),
            engine: engine.clone(),
            node: node.clone(),
            status: status.clone(),
            by_location: cache.index(|volume| [volume.spec.location.clone()]),
            cache,
            snapshots_by_location: snapshots.index(|snapshot| [snapshot.spec.location.clone()]),
            snapshots,
            outgoing: wiring.cache(Selection::all().labels(&from_this_node)),
            outlets: Mutex::default(),
            backup_jobs: wiring.cache(Selection::all().labels(&on_this_node)),
            desks: Mutex::default(),
            copy_turns: Turns::default(),
            queue: Queue::default(),
            scans: Mutex::default(),
            watched: Mutex::default(),
            fsck_reports: Mutex::default(),
        });
        volumes.queue.add(Job::Monitor);
        volumes.queue.add(Job::Trackers);
        volumes.queue.add(Job::Desks);
        volumes.backup_jobs.on_change(&volumes, |volumes, job| volumes.backup_job_changed(job));
        volumes.outgoing.on_change(&volumes, |volumes, target| volumes.outgoing_changed(target));
        volumes.cache.on_change(&volumes, |volumes, volume| volumes.volume_changed(volume));
        volumes.snapshots.on_change(&volumes, |volumes, snapshot| volumes.snapshot_changed(snapshot));
        node.on_change(&volumes, Self::node_changed);
        status.add_part(&volumes);
        wiring.jobs(&volumes, &volumes.queue, PARALLEL_JOBS, Self::run_job);
        volumes
    }

    /// The LocalVolume of this id. Until the cache is [filled](Self::filled), `None` means nothing.
    pub(crate) fn get(&self, id: &str) -> Option<Arc<Whole<LocalVolume>>> {
        self.cache.get(id)
    }

    pub(crate) async fn filled(&self) {
        self.cache.filled().await;
    }

    /// Call it when kubelet has asked about one of its mounts of the volume, with the fault if that mount is gone.
    pub(crate) fn record_vanished(&self, id: &VolumeId, fault: Option<Problem>) {
        self.update(id, |watched| watched.vanished = fault);
    }

    /// Call it after an attempt to mount the volume.
    pub(crate) fn record_mounting<T>(&self, id: &VolumeId, outcome: &Result<T, engine::Error>) {
        match outcome {
            Ok(_) => self.update(id, |watched| watched.unmountable = None),
            Err(error @ engine::Error::Damaged { .. }) => {
                self.update(id, |watched| watched.unmountable = Some(error.to_problem()))
            }
            // The volume's own check finds any other cause that lasts.
            Err(_) => self.queue.add(Job::Reconcile(id.clone())),
        }
    }

    /// Call it when the volume has been unmounted. That ends its fault, and an erasure may have been waiting for it.
    pub(crate) fn record_unstaged(&self, id: VolumeId) {
        self.update(&id, Watched::note_unmounted);
        self.queue.add(Job::Reconcile(id));
    }

    /// Call it when a pod has let go of the volume. A move may be waiting for that.
    pub(crate) fn record_unpublished(&self, id: VolumeId) {
        if self.get(id.as_str()).is_some_and(|volume| volume.spec.succession.is_some()) {
            self.queue.add(Job::Reconcile(id));
        }
    }

    fn volume_changed(&self, volume: &LocalVolume) {
        if let Ok(id) = volume.name_any().parse() {
            self.queue.add(Job::Reconcile(id));
        }
        self.queue.add_within(Job::Scan(volume.spec.location.clone()), scan::AFTER_A_CHANGE);
    }

    /// The agent's own status writes change the object too, so only a pool with new settings is scanned.
    fn node_changed(&self, node: &StorageNode) {
        for pool in &node.spec.pools {
            if self.scans.lock().current(pool).is_none() {
                self.queue.add(Job::Scan(pool.location.clone()));
            }
        }
    }

    async fn run_job(self: Arc<Self>, job: Job) -> Result<(), JobError> {
        let outcome = match job.clone() {
            Job::Reconcile(id) => self.reconcile(id).await,
            Job::Snapshot(id) => self.reconcile_snapshot(id).await,
            Job::StrayCopy(id, location) => self.end_stray_copy(id, location).await,
            Job::Send(id) => self.serve_source(&id),
            Job::Trackers => self.clone().tidy_trackers().await,
            Job::Desks => self.keep_desks().await,
            Job::BackupView(id, location) => self.tidy_backup_view(id, location).await,
            Job::Wipe(id, location) => self.on_disk(move |engine| Ok(engine.wipe(&id, &location)?)).await,
            Job::Scan(location) => self.scan(location).await,
            Job::Monitor => self.clone().monitor().await,
        };
        match outcome {
            // Long work comes in slices, and other jobs get their turn between two.
            Err(JobError::Engine(engine::Error::Unfinished { .. })) => self.queue.add(job),
            Err(JobError::Engine(engine::Error::AwaitsCopy)) => self.queue.add_within(job, AFTER_ANOTHER_COPY),
            outcome => return outcome,
        }
        Ok(())
    }

    /// A source whose pool has been deleted can still be copied, within the default limits.
    fn engine_source(&self, source: &Source) -> Result<engine::Source, engine::Error> {
        let location = &source.location;
        let pool = self.pools().into_iter().find(|pool| pool.location == *location);
        Ok(engine::Source {
            id: source.id.parse().map_err(|_| engine::CopyFailure::NoSource(location.clone()))?,
            pool: pool.unwrap_or_else(|| NodePool::new("", location.clone())),
            filesystem: source.filesystem,
            max_pause: Duration::from_secs(source.max_pause_seconds.into()),
        })
    }

    /// A copy attaches its source, which no pod may have had since the node's start.
    async fn hide_if_raw(&self, source: Option<&engine::Source>) {
        if let Some(source) = source.filter(|source| source.filesystem == Filesystem::Raw) {
            self.hide_raw(&source.id).await;
        }
    }

    async fn hide_raw(&self, id: &VolumeId) {
        if let Err(error) = self.on_disk(Engine::hide_raw_volumes).await {
            tracing::warn!(volume = %id, %error, "the node's own LVM can see into the volume");
        }
    }

    fn pools(&self) -> Vec<NodePool> {
        self.node.get().map(|node| node.spec.pools.clone()).unwrap_or_default()
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        threads::blocking(&self.engine, work).await
    }
}

/// The part of a LocalVolume's spec that concerns the disk, but for its source.
pub(crate) fn engine_spec(spec: &LocalVolumeSpec) -> VolumeSpec {
    VolumeSpec {
        pool: spec.pool.clone(),
        location: spec.location.clone(),
        size: spec.size,
        filesystem: spec.filesystem,
        root: spec.root.unwrap_or_default(),
        claim: spec.claim.clone().map(|claim| Claim {
            namespace: claim.namespace,
            name: claim.name,
            uid: claim.uid,
            storage_class_name: claim.storage_class_name,
            access_modes: claim.access_modes,
            volume_name: claim.volume_name,
        }),
        source: None,
        standby: spec.standby && spec.state == State::Provisioning,
        succession: spec.succession.clone(),
    }
}
