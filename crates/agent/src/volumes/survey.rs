//! Examines a pool's place: whether it works, what it can hold, and what lies there unclaimed.
//! Capacity includes the volumes that exist, so making or erasing one does not change the report.

use std::{cmp::Reverse, collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use api::{
    Bytes, VolumeId,
    local_volume::{Location, State},
    names::digest,
    orphan::LISTED_ORPHANS,
    storage_node::{NodePool, PoolReport},
};
use engine::{Error, Inventory};
use kube::ResourceExt;

use crate::{Agent, Job, JobError};

/// Lets a burst of changes share one survey.
pub(crate) const AFTER_A_CHANGE: Duration = Duration::from_millis(250);
/// Nothing tells us when another program fills the disk. A survey calls no API.
const INTERVAL: Duration = Duration::from_secs(30);
const DEADLINE: Duration = Duration::from_secs(10);
/// A capacity that has moved by less than this part of the free room is not worth a write.
const DRIFT_DIVISOR: u64 = 100;

pub(crate) struct Findings {
    /// The pool as it was when the place was examined.
    pool: NodePool,
    report: PoolReport,
}

impl Findings {
    pub(crate) fn report_on(&self, pool: &NodePool) -> Option<PoolReport> {
        (self.pool == *pool).then(|| self.report.clone())
    }
}

pub(crate) async fn run(agent: &Arc<Agent>, location: Location) -> Result<(), JobError> {
    let Some(pool) = agent.pool_at(&location) else {
        agent.surveys.lock().remove(&location);
        return Ok(());
    };
    let mut examination = pin!(examine(agent, &pool));
    let outcome = match tokio::time::timeout(DEADLINE, &mut examination).await {
        Ok(outcome) => outcome,
        Err(_) => {
            let problem = format!("{location} has not answered for {DEADLINE:?}; check its disk");
            publish(agent, &pool, failed_report(agent, &pool, problem));
            examination.await
        }
    };
    match outcome {
        Ok(report) => {
            publish(agent, &pool, report);
            agent.queue.add_within(Job::Survey(location), INTERVAL);
            Ok(())
        }
        Err(error) => {
            publish(agent, &pool, failed_report(agent, &pool, error.to_problem().to_string()));
            recheck_volumes(agent, &location, |_| false);
            Err(error.into())
        }
    }
}

async fn examine(agent: &Arc<Agent>, pool: &NodePool) -> Result<PoolReport, Error> {
    let here = || agent.volumes.all().into_iter().filter(|volume| volume.spec.location == pool.location);
    let mut claimed: BTreeSet<String> = here().map(|volume| volume.name_any()).collect();
    let (copy, has_volumes) = (pool.clone(), here().any(|volume| volume.spec.state != State::Provisioning));
    let mut inventory = agent.on_disk(move |engine| engine.scan(&copy, has_volumes)).await?;
    // A volume that came or went during the survey is no orphan.
    claimed.extend(here().map(|volume| volume.name_any()));
    recheck_volumes(agent, &pool.location, |id| inventory.volumes.contains_key(id));

    let mut orphans: Vec<(VolumeId, Bytes)> =
        inventory.volumes.clone().into_iter().filter(|(id, _)| !claimed.contains(id.as_str())).collect();
    // One that is being wiped, or that we know by another path to this place, only takes room.
    for (id, size) in
        orphans.extract_if(.., |(id, _)| inventory.erasing.contains(id) || agent.volumes.get(id.as_str()).is_some())
    {
        inventory.capacity = inventory.capacity - size;
        inventory.volumes.remove(&id);
    }
    for id in inventory
        .erasing
        .iter()
        .filter(|id| agent.volumes.get(id.as_str()).is_none_or(|volume| volume.spec.state != State::Erase))
    {
        agent.queue.add(Job::Scrub(id.clone(), pool.location.clone()));
    }
    orphans.sort_by_key(|(_, size)| Reverse(*size));
    let published = agent.surveys.lock().get(&pool.location).and_then(|findings| findings.report_on(pool));
    let mut report = PoolReport {
        capacity: steady_capacity(&inventory, published.map(|report| report.capacity)),
        unit: Some(inventory.unit),
        problem: inventory.problem.as_ref().map(ToString::to_string),
        cure: inventory.problem.and_then(|problem| problem.cure),
        thin: inventory.thin,
        orphan_count: orphans.len() as u32,
        orphan_size: orphans.iter().map(|(_, size)| *size).sum(),
        ..blank_report(pool)
    };
    let location = pool.location.clone();
    report.orphans = agent.on_disk(move |engine| engine.identify(orphans, &location)).await?;
    let unlisted = report.orphans.drain(report.orphans.len().min(LISTED_ORPHANS)..);
    report.unlisted_claims = unlisted.filter_map(|orphan| Some(digest(&orphan.claim?))).collect();
    Ok(report)
}

/// Queues each committed volume whose condition disagrees with what the survey saw.
fn recheck_volumes(agent: &Agent, location: &Location, present: impl Fn(&VolumeId) -> bool) {
    for volume in agent.volumes.all() {
        if let (State::Committed, Some(answer), Ok(id)) =
            (volume.spec.state, volume.answer(), volume.name_any().parse())
            && volume.spec.location == *location
            && (answer.status == "True") != present(&id)
        {
            agent.queue.add(Job::Volume(id));
        }
    }
}

fn steady_capacity(inventory: &Inventory, published: Option<Bytes>) -> Bytes {
    let close =
        |published: &Bytes| published.0.abs_diff(inventory.capacity.0) < inventory.free_space().0 / DRIFT_DIVISOR;
    published.filter(close).unwrap_or(inventory.capacity)
}

/// It keeps the orphans that were last seen, or the claims that are held for them would get empty volumes.
fn failed_report(agent: &Agent, pool: &NodePool, problem: String) -> PoolReport {
    let last =
        agent.storage_node().and_then(|node| node.report_on(pool).cloned()).unwrap_or_else(|| blank_report(pool));
    PoolReport {
        digest: Some(pool.digest()),
        problem: Some(problem),
        capacity: Bytes::ZERO,
        unit: None,
        thin: None,
        ..last
    }
}

fn blank_report(pool: &NodePool) -> PoolReport {
    PoolReport {
        name: pool.name.clone(),
        location: pool.location.clone(),
        digest: Some(pool.digest()),
        problem: None,
        cure: None,
        capacity: Bytes::ZERO,
        unit: None,
        orphan_count: 0,
        orphan_size: Bytes::ZERO,
        orphans: Vec::new(),
        unlisted_claims: Vec::new(),
        thin: None,
    }
}

fn publish(agent: &Agent, pool: &NodePool, report: PoolReport) {
    agent.surveys.lock().insert(pool.location.clone(), Findings { pool: pool.clone(), report });
    agent.queue.add(Job::Report);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drift_is_ignored_while_there_is_room_and_reported_when_there_is_not() {
        let holding = |mib| Inventory {
            capacity: Bytes::mib(10_000),
            unit: Bytes::MIB,
            erasing: BTreeSet::new(),
            problem: None,
            thin: None,
            volumes: [("a".parse().unwrap(), Bytes::mib(mib))].into(),
        };
        let published = Some(Bytes::mib(10_020));
        assert_eq!(steady_capacity(&holding(1_000), published), Bytes::mib(10_020));
        assert_eq!(steady_capacity(&holding(9_000), published), Bytes::mib(10_000));
    }
}
