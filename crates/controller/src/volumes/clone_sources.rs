//! Keeps a claim until the clones that have been asked of it have their data, as Kubernetes' own provisioner does.

use std::sync::Arc;

use api::volume_snapshot::CLONE_FINALIZER;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use runtime::{
    ApiError, Client, Queue,
    events::{Notice, Recorder},
};

use crate::{
    cluster::{AnyClaim, Cluster, DataSource},
    feature::{PARALLEL_JOBS, Setup},
};

#[derive(Debug, PartialEq)]
enum Step {
    SetFinalizer(bool),
    /// Say that the claim stays for the clone of this name.
    Explain(String),
}

fn next(cluster: &Cluster, source: &AnyClaim) -> Option<Step> {
    let is_held = source.finalizers.iter().any(|finalizer| finalizer == CLONE_FINALIZER);
    let volume = cluster.volume_of(source);
    if volume.as_ref().is_some_and(|volume| volume.local.is_none()) {
        return None;
    }
    let clones = cluster.pending_claims_by_source.get(&DataSource::Claim(source.key()));
    let clone = clones.iter().find(|clone| volume.is_some() && cluster.classes.get(&clone.class).is_some());
    match clone {
        None => is_held.then_some(Step::SetFinalizer(false)),
        // No finalizer can be added any more.
        Some(clone) if source.terminating => is_held.then(|| Step::Explain(clone.revision.name.clone())),
        Some(_) => (!is_held).then_some(Step::SetFinalizer(true)),
    }
}

struct Sources {
    cluster: Arc<Cluster>,
    client: Client,
    events: Arc<Recorder>,
    /// Of claims' keys.
    queue: Queue<String>,
}

pub(super) fn start(setup: &mut Setup) {
    let sources = Arc::new(Sources {
        cluster: setup.cluster.clone(),
        client: setup.client.clone(),
        events: setup.events.clone(),
        queue: Queue::default(),
    });
    setup.cluster.claims.on_change(&sources, |sources, claim| sources.queue.add(claim.key()));
    setup.cluster.volumes.on_change(&sources, |sources, volume| {
        volume.claim.iter().for_each(|claim| sources.queue.add(claim.key()));
    });
    setup.cluster.pending_claims.on_change(&sources, |sources, claim| {
        if let Ok(Some(DataSource::Claim(key))) = claim.data_source() {
            sources.queue.add(key);
        }
    });
    setup.wiring.jobs(&sources, &sources.queue, PARALLEL_JOBS, Sources::reconcile);
}

impl Sources {
    async fn reconcile(self: Arc<Self>, key: String) -> Result<(), ApiError> {
        let Some(source) = self.cluster.claims.get(&key) else { return Ok(()) };
        match next(&self.cluster, &source) {
            None => {}
            Some(Step::SetFinalizer(present)) => {
                let claims = self.client.within::<PersistentVolumeClaim>(&source.namespace);
                claims.set_finalizer(&source.revision, &source.finalizers, CLONE_FINALIZER, present).await?;
            }
            Some(Step::Explain(clone)) => {
                let message = format!("the claim stays until its clone {clone} has the data, or is deleted");
                self.events.record(source.reference(), Notice::normal("ClonePending", message));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::PersistentVolume;
    use serde_json::json;

    use super::*;
    use crate::{
        cluster::testing::{DELETED, bound_claim, merged, pending_claim},
        volumes::testing::{Scene, pv},
    };

    #[test]
    fn a_claim_is_held_exactly_while_a_clone_of_ours_waits_for_it() {
        let held = || json!({"finalizers": [CLONE_FINALIZER]});
        let deleted = || json!({"deletionTimestamp": DELETED});
        let ours = || Some(json!({}));
        for (source, clone, expected) in [
            (json!({}), None, None),
            (json!({}), ours(), Some(Step::SetFinalizer(true))),
            (json!({}), Some(json!({"storageClassName": "anothers"})), None),
            (held(), ours(), None),
            (held(), None, Some(Step::SetFinalizer(false))),
            (deleted(), ours(), None),
            (merged(held(), deleted()), ours(), Some(Step::Explain("c".into()))),
        ] {
            let mut scene = Scene::new();
            scene.put::<PersistentVolume>(pv("old"));
            scene.put::<PersistentVolumeClaim>(merged(bound_claim("a/old"), json!({"metadata": source})));
            if let Some(spec) = clone {
                let spec = merged(spec, json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "old"}}));
                scene.put::<PersistentVolumeClaim>(merged(pending_claim("a/c", "1Gi"), json!({"spec": spec})));
            }
            let cluster = &scene.view.cluster;
            assert_eq!(next(cluster, &cluster.claims.get("a/old").unwrap()), expected, "{source}");
        }
    }
}
