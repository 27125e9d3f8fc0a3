//! Carries out a LocalVolume's order and writes the answer. Only `spec.state` is an order: a
//! volume whose object is terminating or gone is left as it is.

use std::{sync::Arc, time::Duration};

use api::{
    LocalVolume, VolumeId,
    condition::Verdict,
    local_volume::{LocalVolumeStatus, PENDING, State, reason},
};

use kube::ResourceExt;

use super::{Engine, Error};
use crate::{Agent, Job, JobError};

/// Surveys notice a missing volume sooner, but only where its pool still exists.
const RECHECK: Duration = Duration::from_secs(300);

pub(crate) async fn carry_out(agent: &Arc<Agent>, id: VolumeId) -> Result<(), JobError> {
    let Some(volume) = agent.volumes.get(id.as_str()).filter(|volume| volume.spec.node == agent.config.node) else {
        return Ok(());
    };
    let settled =
        volume.answer().is_some_and(|answer| [reason::AVAILABLE, reason::ERASED].contains(&answer.reason.as_str()));
    let outcome = match volume.spec.state {
        State::Committed => check(agent, &id, &volume).await,
        // The next move is the controller's.
        _ if settled => return Ok(()),
        State::Provisioning => create(agent, &id, &volume).await,
        State::Erase => {
            // The order may have been called off while we could not hear.
            let live = agent.client.all::<LocalVolume>().get(id.as_str()).await?;
            if live.is_none_or(|live| live.uid() != volume.uid()) {
                return Ok(());
            }
            erase(agent, &id, &volume).await
        }
    };
    let verdict = match &outcome {
        Ok(verdict) => verdict.clone(),
        Err(error) => Verdict::not_ready(error.reason(), error.to_string()),
    };
    if verdict.reason == reason::NO_SPACE {
        // The capacity that we published was too high, if only by a little.
        agent.surveys.lock().remove(&volume.spec.location);
        agent.queue.add(Job::Survey(volume.spec.location.clone()));
    }
    let conditions = verdict.into_conditions(volume.metadata.generation, volume.conditions());
    if conditions != volume.conditions() {
        agent
            .client
            .all::<LocalVolume>()
            .set_status(&(&volume.metadata).into(), LocalVolumeStatus { conditions })
            .await?;
    }
    outcome?;
    Ok(())
}

fn available() -> Verdict {
    Verdict::ready(reason::AVAILABLE, "the volume is on its disk")
}

async fn create(agent: &Arc<Agent>, id: &VolumeId, volume: &LocalVolume) -> Result<Verdict, Error> {
    let (volume_id, order, spec) = (id.clone(), volume.uid().unwrap_or_default(), volume.spec.clone());
    let offered = agent
        .storage_node()
        .and_then(|node| node.spec.pools.iter().find(|pool| pool.location == spec.location).cloned());
    let Some(pool) = offered else {
        return Ok(Verdict::not_ready(
            reason::POOL_UNAVAILABLE,
            format!("pool {} no longer uses {}", spec.pool, spec.location),
        ));
    };
    if agent.on_disk(move |engine| engine.create(&volume_id, &order, &spec, &pool)).await? {
        tracing::info!(volume = %id, pool = volume.spec.pool, size = %volume.spec.size, "made a volume");
    }
    Ok(available())
}

async fn check(agent: &Arc<Agent>, id: &VolumeId, volume: &LocalVolume) -> Result<Verdict, Error> {
    agent.queue.add_within(Job::Volume(id.clone()), RECHECK);
    if let Some(fault) = agent.faults.lock().get(id) {
        return Ok(Verdict::not_ready(reason::FAILED, fault));
    }
    let (id, spec) = (id.clone(), volume.spec.clone());
    agent.on_disk(move |engine| engine.check(&id, &spec)).await?;
    Ok(available())
}

async fn erase(agent: &Arc<Agent>, id: &VolumeId, volume: &LocalVolume) -> Result<Verdict, Error> {
    let (volume_id, location) = (id.clone(), volume.spec.location.clone());
    let abandoned = volume.annotations().contains_key(PENDING).then(|| volume.uid().unwrap_or_default());
    let work = move |engine: &Engine| match abandoned {
        Some(order) => engine.undo(&volume_id, &order, &location),
        None => engine.erase(&volume_id, &location),
    };
    if agent.on_disk(work).await? {
        tracing::info!(volume = %id, "erased a volume");
    }
    Ok(Verdict::not_ready(reason::ERASED, "nothing is left of this order"))
}
