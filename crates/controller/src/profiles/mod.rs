//! Storage class profiles. The profiles of one bundle share its installation, so one job reconciles them all: it
//! installs the `driver`, keeps each `class`, and lets a deleted profile go once no volume needs it.

mod bundle;
mod class;
mod driver;
mod reconcile;

use std::sync::Arc;

use api::{Problem, StorageClassProfile, condition};
use k8s_openapi::{
    api::storage::v1::StorageClass, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{CustomResourceExt, ResourceExt};
use runtime::{ApiError, Cache, Client, Queue, Selection, cache::Whole, events::Recorder};

pub use self::bundle::read_bundles;
use self::{
    bundle::Bundles,
    driver::{DriverObjects, Registrations},
};
use crate::{
    cluster::Cluster,
    config::Config,
    feature::{Feature, PARALLEL_JOBS, SOON, Setup},
    metrics::{Metric, Samples},
};

/// A reason of `Ready`, and the type of the second condition.
const PROGRESSING: &str = "Progressing";
/// The reason when the API server refuses one of a profile's objects.
const REFUSED: &str = "Refused";

pub(crate) struct Profiles {
    cluster: Arc<Cluster>,
    config: Arc<Config>,
    bundles: Bundles,
    profiles: Arc<Cache<Whole<StorageClassProfile>>>,
    /// Those of every provisioner.
    classes: Arc<Cache<Whole<StorageClass>>>,
    registrations: Arc<Cache<Registrations>>,
    /// `None` if no bundle is enabled, because we then have no right to read them.
    driver_objects: Option<DriverObjects>,
    client: Client,
    events: Arc<Recorder>,
    queue: Queue<Group>,
}

/// The profiles that one job reconciles.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Group {
    Bundle(String),
    Alone(String),
}

impl Group {
    fn of(profile: &StorageClassProfile) -> Self {
        match &profile.spec.driver {
            Some(driver) => Self::Bundle(driver.bundle.clone()),
            None => Self::Alone(profile.name_any()),
        }
    }
}

/// Why a profile is not Ready after a run.
enum Setback {
    /// For its status.
    Problem(Problem),
    /// A cache was behind, so the job must run again.
    Stale(ApiError),
}

impl From<Problem> for Setback {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl From<ApiError> for Setback {
    fn from(error: ApiError) -> Self {
        if error.is_stale() { Self::Stale(error) } else { Self::Problem(Problem::new(REFUSED, error.to_string())) }
    }
}

impl Feature for Profiles {
    const METRICS: &'static [Metric<Self>] = &[Metric::new(
        "mountwright_profile_ready",
        &["name"],
        "1 if the StorageClassProfile is Ready",
        Self::sample_readiness,
    )];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![StorageClassProfile::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let bundles = Bundles::parse(&setup.config.bundles);
        let profiles = Arc::new(Self {
            cluster: setup.cluster.clone(),
            config: setup.config.clone(),
            profiles: setup.wiring.cache(Selection::all()),
            classes: setup.wiring.cache(Selection::all()),
            registrations: setup.wiring.cache(Selection::all()),
            driver_objects: bundles
                .has_more_than_nfs()
                .then(|| DriverObjects::new(&mut setup.wiring, &setup.config.namespace)),
            bundles,
            client: setup.client.clone(),
            events: setup.events.clone(),
            queue: Queue::default(),
        });
        profiles.listen();
        setup.wiring.jobs(&profiles, &profiles.queue, PARALLEL_JOBS, Self::reconcile);
        profiles
    }
}

impl Profiles {
    /// Which jobs each change calls for.
    fn listen(self: &Arc<Self>) {
        self.profiles.on_change(self, |profiles, profile| profiles.queue.add(Group::of(profile)));
        self.classes.on_change(self, |profiles, _| profiles.wake_all());
        self.registrations.on_change(self, |profiles, _| profiles.wake_all());
        if let Some(objects) = &self.driver_objects {
            objects.on_change(self, Self::wake_all);
        }
        self.cluster.volumes.on_change(self, |profiles, _| profiles.wake_deleted());
        self.cluster.pending_claims.on_change(self, |profiles, _| profiles.wake_deleted());
        self.cluster.secrets.on_change(self, |profiles, secret| {
            let secret_of = |profile: &StorageClassProfile| profile.spec.driver.as_ref()?.secret_name.clone();
            profiles.wake(|profile| secret_of(profile).as_ref() == Some(&secret.name));
        });
        // A bundle without objects is a class of our own driver, which needs its pool.
        self.cluster.pools.on_change(self, |profiles, _| {
            let brings_driver = |name: &str| profiles.bundles.get(name).is_ok_and(|bundle| bundle.has_objects());
            profiles.wake(|profile| profile.spec.driver.as_ref().is_some_and(|driver| !brings_driver(&driver.bundle)));
        });
    }

    fn wake(&self, is_concerned: impl Fn(&StorageClassProfile) -> bool) {
        for profile in self.profiles.all().iter().filter(|profile| is_concerned(profile)) {
            self.queue.add_within(Group::of(profile), SOON);
        }
    }

    fn wake_all(&self) {
        self.wake(|_| true);
    }

    fn wake_deleted(&self) {
        self.wake(|profile| profile.metadata.deletion_timestamp.is_some());
    }

    fn sample_readiness(&self) -> Samples {
        let is_ready = |found: &StorageClassProfile| {
            found.status.as_ref().is_some_and(|status| condition::is_ready(&status.conditions))
        };
        self.profiles.all().iter().map(|found| (vec![found.name_any()], is_ready(found).into())).collect()
    }
}
