//! Carries out a LocalVolume's order and writes the answer. Only its spec is an order: a volume
//! whose object is terminating or gone is left as it is.

use std::{sync::Arc, time::Duration};

use api::{
    LocalVolume, VolumeId,
    condition::Verdict,
    local_volume::{LocalVolumeStatus, Location, PENDING, State, reason},
    orphan::ERASES,
    storage_node::NodePool,
};
use engine::{Error, Refusal};
use kube::ResourceExt;

use super::engine_spec;
use crate::{Agent, Job, JobError};

/// Surveys notice a missing volume sooner, but only where its pool still exists.
const RECHECK: Duration = Duration::from_secs(300);
/// A container that was being created while we mounted its volume has shown itself by then.
const SECOND_LOOK: Duration = Duration::from_secs(5);

/// One run of a volume's job.
struct Order<'a> {
    agent: &'a Arc<Agent>,
    id: VolumeId,
    volume: &'a LocalVolume,
    /// The answer, as far as it is known.
    status: LocalVolumeStatus,
}

pub(crate) async fn carry_out(agent: &Arc<Agent>, id: VolumeId) -> Result<(), JobError> {
    let Some(volume) = agent.volumes.get(id.as_str()).filter(|volume| volume.spec.node == agent.config.node) else {
        return Ok(());
    };
    let (noted, read_only) = (id.clone(), volume.spec.read_only && volume.spec.state == State::Committed);
    // A full disk must not hold up an erasure.
    if let Err(error) = agent.on_disk(move |engine| engine.note_read_only(&noted, read_only)).await {
        tracing::warn!(volume = %id, %error, "cannot note that the volume is read-only");
    }
    let status =
        LocalVolumeStatus { size: volume.status.as_ref().and_then(|status| status.size), ..Default::default() };
    let mut order = Order { agent, id, volume: &volume, status };
    let settled =
        volume.answer().is_some_and(|answer| [reason::AVAILABLE, reason::ERASED].contains(&answer.reason.as_str()));
    let outcome = match volume.spec.state {
        State::Committed => order.check().await,
        // The next move is the controller's.
        _ if settled => return Ok(()),
        State::Provisioning => order.create().await,
        State::Erase => {
            order.unstage_if_idle().await;
            // The order may have been called off while we could not hear. After etcd is restored, the same
            // object can even be back in an earlier state.
            let live = agent.client.all::<LocalVolume>().get(order.id.as_str()).await?;
            if !live.is_some_and(|live| is_same_order(&live, &volume)) {
                return Ok(());
            }
            order.erase().await
        }
    };
    let (verdict, growth) = match &outcome {
        Ok(verdict) if volume.spec.state == State::Committed && verdict.ready == Some(true) => {
            (verdict.clone(), order.grow().await)
        }
        Ok(verdict) => (verdict.clone(), Ok(())),
        Err(error) => (Verdict::not_ready(error.reason(), error.to_problem().to_string()), Ok(())),
    };
    order.answer(verdict, outcome.and(growth)).await
}

fn is_same_order(one: &LocalVolume, other: &LocalVolume) -> bool {
    one.uid() == other.uid() && one.spec == other.spec && one.annotations() == other.annotations()
}

fn available() -> Verdict {
    Verdict::ready(reason::AVAILABLE, "the volume is on its disk")
}

impl Order<'_> {
    async fn create(&mut self) -> Result<Verdict, Error> {
        let (id, order, spec) = (self.id.clone(), self.volume.uid().unwrap_or_default(), self.volume.spec.clone());
        let pool = self.pool()?;
        if self.agent.on_disk(move |engine| engine.create(&id, &order, &engine_spec(&spec), &pool)).await? {
            tracing::info!(volume = %self.id, pool = self.volume.spec.pool, size = %self.volume.spec.size, "made a volume");
        }
        Ok(available())
    }

    async fn check(&mut self) -> Result<Verdict, Error> {
        self.again_within(RECHECK);
        if let Some(fault) = self.agent.faults.lock().get(&self.id) {
            return Ok(Verdict::not_ready(reason::FAILED, fault));
        }
        let (id, spec) = (self.id.clone(), self.volume.spec.clone());
        let Location::HostPath(path) = spec.location else {
            self.status.size = Some(self.agent.on_disk(move |engine| engine.check(&id, &engine_spec(&spec))).await?);
            return Ok(available());
        };
        let tended = self.agent.on_disk(move |engine| engine.reconcile_host_path(&id, &path, spec.mounted)).await?;
        if tended.changed {
            self.again_within(SECOND_LOOK);
        }
        let hidden =
            "the volume is on its disk, but the bare directory under it holds files that a pod once wrote there";
        Ok(if tended.hidden_files { Verdict::ready(reason::AVAILABLE, hidden) } else { available() })
    }

    /// A volume that cannot grow is still Ready, so its problem has a field of its own.
    async fn grow(&mut self) -> Result<(), Error> {
        let (id, spec) = (self.id.clone(), self.volume.spec.clone());
        if self.status.size.is_none_or(|size| size >= spec.size) {
            return Ok(());
        }
        let grown = match self.pool() {
            Ok(pool) => self.agent.on_disk(move |engine| engine.grow(&id, &engine_spec(&spec), &pool)).await,
            Err(error) => Err(error),
        };
        match &grown {
            Ok(size) => {
                tracing::info!(volume = %self.id, %size, "grew a volume");
                self.status.size = Some(*size);
            }
            Err(Error::Unfinished { .. }) => {}
            Err(error) => self.status.growth_problem = Some(error.to_problem().to_string()),
        }
        grown.map(drop)
    }

    /// It needs no confirmed order, because publishing stages a volume again. If it fails, the erasure says
    /// that the volume is in use.
    async fn unstage_if_idle(&self) {
        let (id, kubelet_dir) = (self.id.clone(), self.agent.config.real_kubelet_dir());
        match self.agent.on_disk(move |engine| engine.unstage_if_idle(&id, &kubelet_dir?)).await {
            Ok(true) => tracing::info!(volume = %self.id, "unstaged a volume that no pod has"),
            Ok(false) => {}
            Err(error) => tracing::debug!(volume = %self.id, %error, "the volume stays staged"),
        }
    }

    async fn erase(&mut self) -> Result<Verdict, Error> {
        // The order for a stray copy cannot have its id as its name, which the real volume has.
        let id =
            self.volume.annotations().get(ERASES).and_then(|id| id.parse().ok()).unwrap_or_else(|| self.id.clone());
        let location = self.volume.spec.location.clone();
        let abandoned = self.volume.annotations().contains_key(PENDING).then(|| self.volume.uid().unwrap_or_default());
        let shared = self
            .agent
            .volumes
            .all()
            .iter()
            .any(|other| other.spec.location == location && other.spec.state != State::Erase);
        let places = self.agent.storage_node().map(|node| node.spec.pools.clone()).unwrap_or_default();
        let group = |place: NodePool| match place.location {
            Location::VolumeGroup(name) if place.name == self.volume.spec.pool => Some(name),
            _ => None,
        };
        let groups: Vec<String> = places.into_iter().filter_map(group).collect();
        let erased = self.agent.on_disk(move |engine| match (&location, abandoned) {
            (Location::HostPath(path), _) => engine.erase_host_path(&id, path, shared, &groups),
            (_, Some(order)) => engine.undo_create(&id, &order, &location),
            (_, None) => engine.erase(&id, &location),
        });
        if erased.await? {
            tracing::info!(volume = %self.id, "erased a volume");
        }
        Ok(Verdict::not_ready(reason::ERASED, "nothing is left of this order"))
    }

    async fn answer(mut self, verdict: Verdict, outcome: Result<(), Error>) -> Result<(), JobError> {
        let Self { agent, volume, .. } = self;
        let location = &volume.spec.location;
        match &outcome {
            Err(Error::Elsewhere(other)) => self.status.found_in = Some(other.to_string()),
            // What we published of the pool was too hopeful, if only by a little.
            Err(Error::NoSpace { .. } | Error::Unusable(_)) if volume.spec.state == State::Provisioning => {
                agent.surveys.lock().remove(location);
                agent.queue.add(Job::Survey(location.clone()));
            }
            _ => {}
        }
        self.status.conditions = verdict.into_conditions(volume.metadata.generation, volume.conditions());
        if volume.status.as_ref() != Some(&self.status) {
            agent.client.all::<LocalVolume>().set_status(&(&volume.metadata).into(), &self.status).await?;
        }
        agent.continue_if_unfinished(Job::Volume(self.id), outcome)
    }

    fn pool(&self) -> Result<NodePool, Error> {
        let spec = &self.volume.spec;
        self.agent
            .pool_at(&spec.location)
            .ok_or_else(|| Refusal::NoPool { location: spec.location.clone(), pool: spec.pool.clone() }.into())
    }

    fn again_within(&self, delay: Duration) {
        self.agent.queue.add_within(Job::Volume(self.id.clone()), delay);
    }
}
