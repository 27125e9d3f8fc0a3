//! Credential rotation. The target Secret holds the credential together with all that is known of it, so one write
//! changes both. `timing` says when to fetch, `request` fetches, `target` stores, and `after` runs the Jobs.

mod after;
mod error;
mod exchange;
mod reply;
mod request;
mod rotation;
mod sts;
mod target;
mod timing;

use std::{collections::BTreeMap, sync::Arc};

use api::{CredentialRotation, condition, credential_rotation::CredentialRotationStatus};
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{CustomResourceExt, ResourceExt};
use parking_lot::Mutex;
use runtime::{Cache, Client, Index, Queue, Selection, cache::Whole, events::Recorder};
use tokio::sync::RwLock;

use self::{after::AfterJob, rotation::Failure};
use crate::{
    cluster::Cluster,
    config::Config,
    feature::{Feature, PARALLEL_JOBS, Setup},
    metrics::{Metric, Samples},
};

pub(crate) struct Credentials {
    cluster: Arc<Cluster>,
    config: Arc<Config>,
    rotations: Arc<Cache<Whole<CredentialRotation>>>,
    rotations_by_namespace: Index<String, Whole<CredentialRotation>>,
    /// By their rotation's UID.
    jobs: Index<String, AfterJob>,
    /// By the rotation's UID.
    failures: Mutex<BTreeMap<String, Failure>>,
    /// Each request holds a read lock until its credential is stored.
    unstored: Arc<RwLock<()>>,
    client: Client,
    events: Arc<Recorder>,
    /// Of rotations' keys.
    queue: Queue<String>,
}

impl Feature for Credentials {
    const METRICS: &'static [Metric<Self>] = &[
        Metric::new("mountwright_credential_ready", &["name"], "1 if the CredentialRotation is Ready", |credentials| {
            credentials.sample(|status| Some(condition::is_ready(&status.conditions).into()))
        }),
        Metric::new(
            "mountwright_credential_rotation_timestamp_seconds",
            &["name"],
            "When its credential was fetched",
            |credentials| credentials.sample(|status| status.last_rotation.as_ref().map(seconds)),
        ),
        Metric::new(
            "mountwright_credential_expiry_timestamp_seconds",
            &["name"],
            "When its credential expires",
            |credentials| credentials.sample(|status| status.expires_at.as_ref().map(seconds)),
        ),
    ];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![CredentialRotation::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let rotations = setup.wiring.cache::<Whole<CredentialRotation>>(Selection::all());
        let jobs =
            setup.wiring.cache::<AfterJob>(Selection::within(&setup.config.namespace).labels(after::ROTATION_LABEL));
        let credentials = Arc::new(Self {
            cluster: setup.cluster.clone(),
            config: setup.config.clone(),
            rotations_by_namespace: rotations.index(|rotation| rotation.namespace()),
            rotations,
            jobs: jobs.index(|job| [job.rotation.clone()]),
            failures: Mutex::default(),
            unstored: Arc::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            queue: Queue::default(),
        });
        credentials.rotations.on_change(&credentials, |credentials, rotation| {
            credentials.queue.add(key_of(rotation));
            // Another rotation may have the same target. One in a tenant's namespace concerns no other.
            if rotation.metadata.namespace.as_ref() == Some(&credentials.config.namespace) {
                credentials.wake(|_| true);
            }
        });
        setup.cluster.secrets.on_change(&credentials, |credentials, secret| {
            credentials.wake(|rotation| request::secrets_of(rotation).any(|name| *name == secret.name));
        });
        jobs.on_change(&credentials, |credentials, _| credentials.wake(|rotation| !rotation.spec.after.is_empty()));
        setup.wiring.jobs(&credentials, &credentials.queue, PARALLEL_JOBS, Self::reconcile);
        credentials
    }
}

impl Credentials {
    /// The process must not end before this returns: a credential in memory may be the only valid one.
    pub(crate) async fn wait_until_stored(&self) {
        if self.unstored.try_write().is_err() {
            tracing::warn!("no longer leading, but staying until a new credential is stored");
            drop(self.unstored.write().await);
        }
    }

    /// The rotations in our own namespace. Those elsewhere do nothing.
    fn active_rotations(&self) -> Vec<Arc<Whole<CredentialRotation>>> {
        self.rotations_by_namespace.get(&self.config.namespace)
    }

    fn wake(&self, is_concerned: impl Fn(&CredentialRotation) -> bool) {
        for rotation in self.active_rotations().iter().filter(|rotation| is_concerned(rotation)) {
            self.queue.add(key_of(rotation));
        }
    }

    fn sample(&self, figure: impl Fn(&CredentialRotationStatus) -> Option<f64>) -> Samples {
        let rotations = self.active_rotations();
        rotations
            .iter()
            .filter_map(|rotation| Some((vec![rotation.name_any()], figure(rotation.status.as_ref()?)?)))
            .collect()
    }
}

fn key_of(rotation: &CredentialRotation) -> String {
    format!("{}/{}", rotation.namespace().unwrap_or_default(), rotation.name_any())
}

fn seconds(time: &Time) -> f64 {
    time.0.as_second() as f64
}
