//! A copy is made on its source's node, whatever its pod asks for. If the pod cannot run there, the scheduler tells
//! only the pod, and not why its volume is on that node. So the claim gets an Event that says both.

use std::{collections::HashMap, sync::Arc, time::Duration};

use api::{
    Problem,
    builtin::{UNBOUND_CLAIMS, claims_of},
    persistent_volume::POD_CANNOT_FOLLOW,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use runtime::{
    ApiError, Cache, Cached, Index, Queue, Selection, Wiring,
    events::{RECHECK, Recorder},
};
use tokio::time::Instant;

use super::objects::Local;
use crate::{cluster::Cluster, feature::Setup};

/// The scheduler may pause for 10 s before it tries a pod again. Until then its verdict may be old.
const SETTLE: Duration = Duration::from_secs(12);
/// Of the scheduler's words, which a tenant's pod can make long.
const QUOTED_BYTES: usize = 400;

#[derive(Debug, PartialEq)]
struct Unschedulable {
    name: String,
    claims: Vec<String>,
    message: String,
}

impl Cached for Unschedulable {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let conditions = pod.status.as_ref()?.conditions.as_ref()?;
        let verdict = conditions.iter().find(|condition| condition.reason.as_deref() == Some("Unschedulable"))?;
        let message = verdict.message.as_deref().unwrap_or_default();
        // The scheduler gives this verdict before it looks at any node, so the copy's node is not the cause.
        if message.contains(UNBOUND_CLAIMS) {
            return None;
        }
        let message = message[..message.floor_char_boundary(QUOTED_BYTES)].into();
        let claims = Vec::from_iter(claims_of(&pod));
        (!claims.is_empty()).then(|| Self { name: pod.name_any(), claims, message })
    }
}

struct View {
    cluster: Arc<Cluster>,
    locals: Arc<Cache<Local>>,
    pods: Arc<Cache<Unschedulable>>,
    pods_by_claim: Index<String, Unschedulable>,
}

impl View {
    fn new(wiring: &mut Wiring, cluster: Arc<Cluster>, locals: Arc<Cache<Local>>) -> Self {
        let pods = wiring.cache::<Unschedulable>(Selection::all().fields("spec.nodeName="));
        Self { cluster, locals, pods_by_claim: pods.index(|pod| pod.claims.clone()), pods }
    }

    /// Only for a copy that no pod has had yet. After that it is a volume like any other.
    fn problem_of(&self, key: &String) -> Option<Problem> {
        let volume = self.cluster.volume_of(&*self.cluster.claims.get(key)?)?;
        let on_node = volume.local.as_ref().filter(|local| !local.shared)?;
        self.locals.get(&on_node.id).filter(|local| local.spec.source.is_some() && local.usage().is_none())?;
        let node = &on_node.node;
        let has_all_volumes = |pod: &&Arc<Unschedulable>| {
            let is_unbound = |claim| self.cluster.claims.get(claim).is_none_or(|claim| claim.volume.is_none());
            let is_being_made =
                |claim| self.cluster.pending_claims.get(claim).is_some_and(|claim| claim.selected_node.is_some());
            !pod.claims.iter().any(|claim| is_unbound(claim) && is_being_made(claim))
        };
        let elsewhere = self.cluster.pods_by_claim.first(key, 16).into_iter().find(|pod| pod.node != *node);
        let why = match elsewhere {
            Some(pod) => format!("pod {} has been put on node {}", pod.identity.name, pod.node),
            None => {
                let pods = self.pods_by_claim.first(key, 16);
                let pod = pods.iter().find(has_all_volumes)?;
                format!("pod {} cannot be scheduled there: {}", pod.name, pod.message)
            }
        };
        let cause = format!("the claim is a copy, which is made on its source's node {node}, and {why}");
        Some(Problem::new(POD_CANNOT_FOLLOW, cause).with_cure(format!("let the pod run on node {node}")))
    }
}

struct Reporter {
    view: View,
    events: Arc<Recorder>,
    /// Since when each claim has had the problem.
    since: Mutex<HashMap<String, Instant>>,
    /// Of claims' keys.
    queue: Queue<String>,
}

pub(super) fn start(setup: &mut Setup, locals: Arc<Cache<Local>>) {
    let view = View::new(&mut setup.wiring, setup.cluster.clone(), locals);
    let reporter =
        Arc::new(Reporter { view, events: setup.events.clone(), since: Mutex::default(), queue: Queue::default() });
    reporter.view.pods.on_change(&reporter, |reporter, pod| reporter.wake(&pod.claims));
    setup.cluster.pods.on_change(&reporter, |reporter, pod| reporter.wake(&pod.claims));
    setup.cluster.claims.on_change(&reporter, |reporter, claim| {
        reporter.wake(&[claim.key()]);
        for pod in reporter.view.pods_by_claim.first(&claim.key(), 16) {
            reporter.wake(&pod.claims);
        }
    });
    setup.wiring.jobs(&reporter, &reporter.queue, 1, Reporter::report);
}

impl Reporter {
    /// The other caches have caught up by then.
    fn wake(&self, claims: &[String]) {
        for key in claims {
            self.queue.add_within(key.clone(), crate::feature::UNHURRIED);
        }
    }

    async fn report(self: Arc<Self>, key: String) -> Result<(), ApiError> {
        let Some((problem, claim)) = self.view.problem_of(&key).zip(self.view.cluster.claims.get(&key)) else {
            self.since.lock().remove(&key);
            return Ok(());
        };
        let left = SETTLE.saturating_sub(self.since.lock().entry(key.clone()).or_insert_with(Instant::now).elapsed());
        if left.is_zero() {
            self.events.record(claim.reference(), problem);
        }
        self.queue.add_within(key, if left.is_zero() { RECHECK } else { left });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_only_waits_for_a_binding_is_not_stranded() {
        for (message, is_stranded) in [
            ("0/2 nodes are available: pod has unbound immediate PersistentVolumeClaims. not found", false),
            ("0/2 nodes are available: 1 node(s) didn't match Pod's node affinity/selector", true),
        ] {
            let verdict =
                json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
            let pod = json!({"metadata": {"namespace": "a", "name": "app"}, "status": {"conditions": [verdict]},
                "spec": {"containers": [], "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "copy"}}]}});
            assert_eq!(Unschedulable::from_source(serde_json::from_value(pod).unwrap()).is_some(), is_stranded);
        }
    }
}
