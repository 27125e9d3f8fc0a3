//! Kubernetes' snapshot API, with no sidecar. `contents` connects each VolumeSnapshotContent of our driver to a
//! LocalSnapshot. `stand_in` binds VolumeSnapshots to their contents where no snapshot-controller does.

mod apply;
mod contents;
mod install;
mod stand_in;
#[cfg(test)]
mod tests;
mod view;

use std::{collections::HashMap, sync::Arc, time::Duration};

use api::{LocalSnapshot, NodeName, VolumeId, local_volume::State};
use jiff::Timestamp;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use parking_lot::Mutex;
use runtime::{
    ApiError, Client, Queue,
    events::{RECHECK, Recorder},
};
use tokio::time::Instant;

pub(crate) use self::install::install;
use self::{contents::PATIENCE, stand_in::Hold, view::View};
use crate::{
    cluster::{DataSource, Outage},
    feature::{Feature, PARALLEL_JOBS, SOON, Setup, UNHURRIED},
    metrics::{Metric, Samples},
};

/// A snapshot-controller that runs takes a step well within this.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Snapshots {
    view: View,
    memory: Mutex<Memory>,
    client: Client,
    events: Arc<Recorder>,
    queue: Queue<Job>,
}

/// Losing it costs a wait, and nothing else.
#[derive(Default)]
struct Memory {
    /// By a VolumeSnapshot's key: the version for which a step is due, and since when.
    due_since: HashMap<String, (String, Instant)>,
    /// By its key: the last error that we have written to it ourselves.
    refusals: HashMap<String, String>,
    /// Since when each LocalSnapshot has been in its state, with its node as it is.
    waits: HashMap<VolumeId, ((State, Option<Outage>), Instant)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Job {
    /// One key covers a LocalSnapshot and all its contents, so taking it and erasing it never race.
    Data(VolumeId),
    /// A VolumeSnapshot, by its key.
    Snapshot(String),
    /// The finalizer of a claim, by its key.
    Claim(String),
}

impl Feature for Snapshots {
    const METRICS: &'static [Metric<Self>] = &[
        Metric::new(
            "mountwright_snapshots",
            &["node", "state"],
            "Snapshots, by state: Taking, Ready, Failed or Erase",
            Self::sample_states,
        ),
        Metric::new(
            "mountwright_snapshot_pause_seconds",
            &["node"],
            "The longest that a volume's writers can have waited for one of the node's snapshots",
            Self::sample_pauses,
        ),
    ];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![LocalSnapshot::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let snapshots = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone(), setup.config.clone()),
            memory: Mutex::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            queue: Queue::default(),
        });
        snapshots.listen();
        setup.wiring.jobs(&snapshots, &snapshots.queue, PARALLEL_JOBS, Self::run);
        snapshots
    }
}

impl Snapshots {
    /// Which jobs each change calls for.
    fn listen(self: &Arc<Self>) {
        let cluster = &self.view.cluster;
        cluster.snapshots.objects.on_change(self, |feature, snapshot| {
            feature.queue.add(Job::Snapshot(snapshot.key()));
            if let Some(claim) = snapshot.claim_key() {
                feature.queue.add_within(Job::Claim(claim), UNHURRIED);
            }
            if let Some(content) = feature.view.cluster.snapshots.contents.get(&snapshot.content_name()) {
                feature.queue.add(Job::Data(content.snapshot_id()));
            }
        });
        cluster.snapshots.contents.on_change(self, |feature, content| {
            if content.is_ours() {
                feature.queue.add(Job::Data(content.snapshot_id()));
            }
            for snapshot in feature.view.snapshots_by_content.get(&content.name_any()) {
                feature.queue.add(Job::Snapshot(snapshot.key()));
            }
        });
        cluster.snapshots.locals.on_change(self, |feature, local| {
            feature.wake_data(&local.name_any());
            if let Some(source) = &local.spec.source {
                feature.wake_new_contents(&source.id);
            }
        });
        cluster.claims.on_change(self, |feature, claim| feature.claim_changed(claim.key()));
        cluster.volumes.on_change(self, |feature, volume| {
            volume.claim.iter().for_each(|claim| feature.claim_changed(claim.key()));
        });
        cluster.pending_claims.on_change(self, |feature, claim| {
            if let Ok(Some(DataSource::Snapshot(key))) = claim.data_source() {
                feature.queue.add(Job::Snapshot(key));
            }
        });
        self.view.volumes.on_change(self, |feature, volume| {
            feature.wake_new_contents(&volume.id);
            volume.awaited_source.iter().for_each(|source| feature.wake_data(source));
        });
        self.view.classes.on_change(self, |feature, _| feature.wake_unready());
        cluster.pools.on_change(self, |feature, _| feature.wake_unready());
        cluster.namespaces.on_change(self, |feature, _| feature.wake_unready());
        cluster.on_node_change(self, Self::node_changed);
    }

    fn wake_data(&self, id: &str) {
        if let Some(id) = id.parse().ok().filter(VolumeId::is_snapshot) {
            self.queue.add(Job::Data(id));
        }
    }

    fn wake_new_contents(&self, volume: &String) {
        for content in self.view.new_contents_by_volume.get(volume) {
            self.queue.add_within(Job::Data(content.snapshot_id()), SOON);
        }
    }

    fn claim_changed(&self, key: String) {
        let snapshots = self.view.cluster.snapshots.by_claim.get(&key);
        for snapshot in snapshots.iter().filter(|snapshot| !snapshot.is_ready()) {
            self.queue.add(Job::Snapshot(snapshot.key()));
        }
        if self.view.cluster.claims.get(&key).is_some_and(|claim| stand_in::is_held(&claim)) {
            // A snapshot-controller may have added the finalizer for a snapshot that our cache is about to get.
            self.queue.add_within(Job::Claim(key), UNHURRIED);
        }
    }

    fn wake_unready(&self) {
        let snapshots = &self.view.cluster.snapshots;
        for snapshot in snapshots.objects.all().iter().filter(|snapshot| !snapshot.is_ready()) {
            self.queue.add_within(Job::Snapshot(snapshot.key()), SOON);
        }
        for content in
            snapshots.contents.all().iter().filter(|content| content.is_ours() && content.handle_text().is_none())
        {
            self.queue.add_within(Job::Data(content.snapshot_id()), SOON);
        }
    }

    fn node_changed(&self, node: &NodeName) {
        for local in self.view.cluster.snapshots.locals_by_node.get(node).iter().filter(|local| !local.is_ready()) {
            self.wake_data(&local.name_any());
        }
    }

    async fn run(self: Arc<Self>, job: Job) -> Result<(), ApiError> {
        match &job {
            Job::Data(id) => {
                for action in contents::plan(&self.view, id, self.time_waited(id), Timestamp::now()) {
                    self.apply(id, action).await?;
                }
                Ok(())
            }
            Job::Snapshot(key) => self.stand_in(key).await,
            Job::Claim(key) => {
                let Some(claim) = self.view.cluster.claims.get(key) else { return Ok(()) };
                match stand_in::hold(&self.view, &claim) {
                    Hold::Keep => {}
                    Hold::KeepFor(problem) => {
                        self.events.record(claim.reference(), problem);
                        self.queue.add_within(job, RECHECK);
                    }
                    Hold::Release => self.hold_claim(&claim, false).await?,
                }
                Ok(())
            }
        }
    }

    /// How long the snapshot has waited for its node. Its job runs again when that starts to matter.
    fn time_waited(&self, id: &VolumeId) -> Duration {
        let waits = &mut self.memory.lock().waits;
        let Some(local) = self.view.cluster.snapshots.locals.get(id.as_str()).filter(|local| !local.is_ready()) else {
            waits.remove(id);
            return Duration::ZERO;
        };
        let situation = (local.spec.state, self.view.cluster.outage(&local.spec.node));
        let since = waits.get(id).filter(|(last, _)| *last == situation).map_or_else(Instant::now, |(_, since)| *since);
        waits.insert(id.clone(), (situation, since));
        let waited = since.elapsed();
        for limit in [PATIENCE, self.view.config.departed_node_grace].into_iter().filter(|limit| *limit > waited) {
            self.queue.add_within(Job::Data(id.clone()), limit - waited);
        }
        waited
    }

    async fn stand_in(&self, key: &String) -> Result<(), ApiError> {
        let snapshot = self.view.cluster.snapshots.objects.get(key);
        let step = snapshot.as_ref().and_then(|snapshot| stand_in::next(&self.view, snapshot));
        let Some((snapshot, step)) = snapshot.zip(step) else {
            let mut memory = self.memory.lock();
            memory.due_since.remove(key);
            memory.refusals.remove(key);
            return Ok(());
        };
        let left = self.grace_left(key, snapshot.revision().version);
        if !left.is_zero() && !stand_in::is_urgent(&self.view, &snapshot, &step) {
            self.queue.add_within(Job::Snapshot(key.clone()), left);
            return Ok(());
        }
        self.take_step(&snapshot, step).await
    }

    fn grace_left(&self, key: &str, version: String) -> Duration {
        let due_since = &mut self.memory.lock().due_since;
        let since =
            due_since.get(key).filter(|(last, _)| *last == version).map_or_else(Instant::now, |(_, since)| *since);
        due_since.insert(key.into(), (version, since));
        GRACE.saturating_sub(since.elapsed())
    }

    fn sample_states(&self) -> Samples {
        let state = |local: &LocalSnapshot| match local.spec.state {
            State::Erase => "Erase",
            _ if local.is_ready() => "Ready",
            _ if local.fault().is_some() => "Failed",
            _ => "Taking",
        };
        let locals = self.view.cluster.snapshots.locals.all();
        locals.iter().map(|local| (vec![local.spec.node.to_string(), state(local).into()], 1.0)).collect()
    }

    fn sample_pauses(&self) -> Samples {
        self.view.cluster.sample_nodes(|node| {
            let locals = self.view.cluster.snapshots.locals_by_node.get(&NodeName(node.name_any()));
            let longest = locals.iter().filter_map(|local| local.status.as_ref()?.pause_milliseconds).max()?;
            Some(f64::from(longest) / 1000.0)
        })
    }
}
