//! What a feature is, and what it is given when it starts. A feature owns its caches, its memory and its
//! queue. It keeps only the shared caches and the other features that it asks for by name.

use std::{any::Any, sync::Arc, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use runtime::{Client, Wiring, events::Recorder};

use crate::{
    cluster::Cluster,
    config::Config,
    metrics::{Description, Metric, Metrics},
};

/// For each feature's queue. Jobs only wait for the API server, whose fairness rules pace us.
pub(crate) const PARALLEL_JOBS: usize = 32;
/// A delay that lets a burst of changes share one run. The scheduler takes a second to try a pod again.
pub(crate) const SOON: Duration = Duration::from_millis(100);
/// A delay for statuses that only people read.
pub(crate) const UNHURRIED: Duration = Duration::from_secs(1);
/// Nothing tells us when the API server would take an object that it has refused, as after a quota is raised.
pub(crate) const REFUSAL_RETRY: Duration = Duration::from_secs(10);

pub(crate) trait Feature: Send + Sync + Sized + 'static {
    const METRICS: &'static [Metric<Self>] = &[];

    /// The CRDs of the kinds that the feature looks after.
    fn kinds() -> Vec<CustomResourceDefinition> {
        Vec::new()
    }

    /// Asks for the feature's caches, listens to changes and registers its jobs. Nothing runs yet.
    fn start(setup: &mut Setup) -> Arc<Self>;
}

/// A feature's line in the controller's list.
pub(crate) struct Entry {
    pub(crate) kinds: fn() -> Vec<CustomResourceDefinition>,
    pub(crate) metrics: fn() -> Vec<Description>,
    pub(crate) start: fn(&mut Setup),
}

impl Entry {
    pub(crate) const fn of<F: Feature>() -> Self {
        Self {
            kinds: F::kinds,
            metrics: || F::METRICS.iter().map(|metric| metric.description).collect(),
            start: |setup| drop(setup.feature::<F>()),
        }
    }
}

/// Exists only while the features start.
pub(crate) struct Setup {
    pub(crate) config: Arc<Config>,
    pub(crate) client: Client,
    pub(crate) events: Arc<Recorder>,
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) wiring: Wiring,
    metrics: Metrics,
    started: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Setup {
    pub(crate) fn new(config: Config, client: Client) -> Self {
        let mut wiring = Wiring::default();
        let cluster = Arc::new(Cluster::new(&mut wiring, &config));
        let events = Arc::new(Recorder::new(client.clone(), api::names::DRIVER));
        let metrics = Metrics::new(events.clone());
        Self { config: Arc::new(config), client, events, cluster, wiring, metrics, started: Vec::new() }
    }

    /// The one instance of a feature, which is started if nobody has asked for it yet.
    pub(crate) fn feature<F: Feature>(&mut self) -> Arc<F> {
        if let Some(started) = self.started.iter().find_map(|feature| feature.clone().downcast().ok()) {
            return started;
        }
        let feature = F::start(self);
        self.metrics.add(&feature, F::METRICS);
        self.started.push(feature.clone());
        feature
    }

    pub(crate) fn finish(self) -> (Wiring, Arc<Metrics>) {
        (self.wiring, Arc::new(self.metrics))
    }
}
