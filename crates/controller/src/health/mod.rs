//! Shows on each claim what its pods feel: a condition for as long as it lasts, and an Event at each change.
//! `plan` works that out from the agents' reports. Kubernetes leaves conditions that it does not know alone.

mod heartbeats;
mod plan;
mod view;

use std::{collections::HashMap, sync::Arc};

use api::{
    NodeName, Problem, StorageNode,
    persistent_volume::{Claim, UNHEALTHY},
    volume_usage::NEARLY_FULL,
};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{PersistentVolumeClaim, PersistentVolumeClaimCondition},
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;
use parking_lot::Mutex;
use runtime::{
    ApiError, Cached, Client, Queue,
    events::{Notice, RECHECK, Recorder},
};
use serde_json::json;
use tokio::time::Instant;

use self::{
    heartbeats::Heartbeat,
    plan::{Findings, Settling},
    view::View,
};
use crate::{
    feature::{Feature, PARALLEL_JOBS, SOON, Setup},
    metrics::Metric,
};

/// The reason of the Event for a mount that has died and been replaced. Nothing lasts, so it has no condition.
const RESTARTED: &str = "ClientRestarted";

pub(crate) struct Health {
    view: View,
    /// Each comes up when it would count as silent.
    nodes: Queue<NodeName>,
    /// These two are by the claim's key.
    settling: Mutex<HashMap<String, Settling>>,
    queue: Queue<String>,
    client: Client,
    events: Arc<Recorder>,
}

impl Feature for Health {
    const METRICS: &'static [Metric<Self>] = &[Metric::new(
        "mountwright_claims_unhealthy",
        &["reason"],
        "Claims that have the condition VolumeUnhealthy, by its reason",
        |health| {
            let claims = health.view.marked.all();
            let conditions = claims.iter().filter_map(|claim| claim.conditions.get(UNHEALTHY));
            conditions.map(|shown| (vec![shown.reason.clone()], 1.0)).collect()
        },
    )];

    fn start(setup: &mut Setup) -> Arc<Self> {
        let health = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone(), setup.config.clone()),
            nodes: Queue::default(),
            settling: Mutex::default(),
            queue: Queue::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
        });
        let view = &health.view;
        view.marked.on_change(&health, |health, claim| health.wake(claim.key.clone()));
        view.troubled.on_change(&health, |health, volume| health.wake(volume.claim.clone()));
        view.cluster.volumes.on_change(&health, |health, volume| {
            if let Some(claim) = &volume.claim {
                health.wake(claim.key());
            }
        });
        view.cluster.pods.on_change(&health, |health, pod| pod.claims.iter().for_each(|key| health.wake(key.clone())));
        view.cluster.on_node_change(&health, Self::node_changed);
        view.cluster.storage_nodes.on_change(&health, |health, node| health.mounts_changed(node));
        view.heartbeats.on_change(&health, |health, beat| health.heard(&beat.node));
        setup.wiring.jobs(&health, &health.nodes, 1, Self::listen);
        setup.wiring.jobs(&health, &health.queue, PARALLEL_JOBS, Self::reconcile);
        health
    }
}

impl Health {
    fn wake(&self, claim: String) {
        self.queue.add(claim);
    }

    fn node_changed(&self, node: &NodeName) {
        for pod in self.view.cluster.pods_by_node.get(node) {
            pod.claims.iter().for_each(|key| self.wake(key.clone()));
        }
        // The pods of a shared volume may all be elsewhere.
        let exports = self.view.cluster.storage_nodes.get(node.as_str());
        for export in exports.iter().flat_map(|found| &found.spec.exports) {
            self.wake_claim_of(&export.volume);
        }
    }

    fn heard(&self, node: &NodeName) {
        let was_silent = self.view.is_silent(node);
        match self.view.heartbeats.get(&format!("{}/{node}", heartbeats::NAMESPACE)) {
            Some(beat) => self.view.silences.lock().hear(&beat, Instant::now(), jiff::Timestamp::now()),
            None => self.view.silences.lock().forget(node),
        }
        if was_silent {
            self.node_changed(node);
        }
        self.nodes.add(node.clone());
    }

    async fn listen(self: Arc<Self>, node: NodeName) -> Result<(), ApiError> {
        let time_left = || self.view.silences.lock().time_left(&node, Instant::now());
        if time_left().is_some_and(|left| left.is_zero()) {
            let lease = self.client.within::<Lease>(heartbeats::NAMESPACE).get(node.as_str()).await?;
            if let Some(beat) = lease.and_then(Heartbeat::from_source) {
                self.view.silences.lock().hear(&beat, Instant::now(), jiff::Timestamp::now());
            }
            self.view.silences.lock().confirm(&node, Instant::now());
            self.node_changed(&node);
        }
        if let Some(left) = time_left().filter(|left| !left.is_zero()) {
            self.nodes.add_within(node, left);
        }
        Ok(())
    }

    fn mounts_changed(&self, node: &StorageNode) {
        for user in node.spec.remotes.iter().flat_map(|grant| &grant.users) {
            self.wake_claim_of(&user.volume);
        }
    }

    fn wake_claim_of(&self, volume: &str) {
        if let Some(claim) = self.view.cluster.volumes.get(volume).and_then(|volume| volume.claim.clone()) {
            self.queue.add_within(claim.key(), SOON);
        }
    }

    async fn reconcile(self: Arc<Self>, key: String) -> Result<(), ApiError> {
        let marked = self.view.marked.get(&key);
        let Some((claim, findings)) = plan::examine(&self.view, &key) else {
            self.settling.lock().remove(&key);
            // A claim that has lost its volume has no pods to feel anything.
            return match marked {
                Some(marked) => self.write(&marked.claim, &Findings::default()).await,
                None => Ok(()),
            };
        };
        let is_shown = marked.as_ref().is_some_and(|marked| marked.conditions.contains_key(UNHEALTHY));
        if let Some(wait) = plan::settle(&mut self.settling.lock(), &key, &findings, is_shown, Instant::now()) {
            self.queue.add_within(key, wait);
            return Ok(());
        }

        let about = claim.reference();
        for (reason, problem) in findings.conditions().into_iter().chain([(RESTARTED, &findings.restarted)]) {
            match problem {
                Some(problem) => {
                    self.events.record(about.clone(), problem.clone().with_reason(reason));
                    self.queue.add_within(key.clone(), RECHECK);
                }
                None => self.events.forget(&about, reason),
            }
        }
        let is_current = |(kind, problem): (&str, &Option<Problem>)| {
            marked.as_ref().and_then(|marked| marked.conditions.get(kind)) == problem.as_ref().map(Into::into).as_ref()
        };
        if findings.conditions().into_iter().all(is_current) { Ok(()) } else { self.write(&claim, &findings).await }
    }

    async fn write(&self, claim: &Claim, findings: &Findings) -> Result<(), ApiError> {
        let claims = self.client.within::<PersistentVolumeClaim>(&claim.namespace);
        let Some(live) = claims.get(&claim.name).await?.filter(|live| live.uid() == claim.uid) else { return Ok(()) };
        let stored = live.status.and_then(|status| status.conditions).unwrap_or_default();
        let conditions = with_findings(&stored, findings);
        if conditions == stored {
            return Ok(());
        }
        claims.set_status(&(&live.metadata).into(), json!({"conditions": conditions})).await?;
        let has_ended = |kind: &str| {
            let is_it = |condition: &PersistentVolumeClaimCondition| condition.type_ == kind;
            stored.iter().any(is_it) && !conditions.iter().any(is_it)
        };
        for (kind, reason, message) in
            [(UNHEALTHY, "VolumeHealthy", "the fault has ended"), (NEARLY_FULL, "VolumeHasRoom", "it has room again")]
        {
            if has_ended(kind) {
                self.events.record(claim.reference(), Notice::normal(reason, message));
            }
        }
        Ok(())
    }
}

/// The claim's conditions, with ours brought up to date. Each of ours is there only while it is true.
fn with_findings(
    stored: &[PersistentVolumeClaimCondition],
    findings: &Findings,
) -> Vec<PersistentVolumeClaimCondition> {
    let mut conditions = stored.to_vec();
    for (kind, problem) in findings.conditions() {
        let Some(problem) = problem else {
            conditions.retain(|condition| condition.type_ != kind);
            continue;
        };
        if conditions.iter().all(|condition| condition.type_ != kind) {
            conditions.push(PersistentVolumeClaimCondition {
                type_: kind.into(),
                status: "True".into(),
                last_transition_time: Some(Time(jiff::Timestamp::now())),
                ..Default::default()
            });
        }
        for condition in conditions.iter_mut().filter(|condition| condition.type_ == kind) {
            condition.reason = Some(problem.reason.to_string());
            condition.message = Some(problem.to_string());
        }
    }
    conditions
}
