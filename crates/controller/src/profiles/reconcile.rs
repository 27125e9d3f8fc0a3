//! Reconciles the profiles of one group, oldest first, and writes their status.

use std::sync::Arc;

use api::{
    Bytes, Explain, Problem, StorageClassProfile,
    condition::{self, Verdict},
    names::DRIVER,
    parameters::Parameters,
    remote_settings::FILESYSTEM,
    storage_class_profile::{ClassSpec, Driver, StorageClassProfileStatus},
};
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::StorageClass};
use kube::{Resource, ResourceExt};
use runtime::{ApiError, Cached};

use super::{Group, PROGRESSING, Profiles, REFUSED, Setback, bundle::Bundle, class};
use crate::{cluster::AnyVolume, feature::REFUSAL_RETRY};

/// Keeps a profile while volumes use its driver.
const FINALIZER: &str = "mountwright.dev/driver";
const DELETING: &str = "Deleting";

/// A profile that names a bundle which exists.
struct WithDriver<'a> {
    profile: &'a StorageClassProfile,
    driver: &'a Driver,
    bundle: &'a Bundle,
    class: &'a StorageClass,
    /// Every profile of the bundle, oldest first. The oldest decides how the driver is installed.
    members: &'a [&'a StorageClassProfile],
}

impl Profiles {
    pub(super) async fn reconcile(self: Arc<Self>, group: Group) -> Result<(), ApiError> {
        let mut members = self.profiles.all();
        members.retain(|profile| Group::of(profile) == group && (!is_deleted(profile) || has_finalizer(profile)));
        members.sort_by_key(|profile| profile.creation_timestamp());
        let members = Vec::from_iter(members.iter().map(|profile| &profile.0));
        // One profile's failure must not keep the others waiting.
        let mut first_error = Ok(());
        for profile in &members {
            first_error = first_error.and(self.reconcile_one(profile, &members).await);
        }
        first_error
    }

    async fn reconcile_one(
        &self,
        profile: &StorageClassProfile,
        members: &[&StorageClassProfile],
    ) -> Result<(), ApiError> {
        if let Some(name) = &profile.spec.existing_class {
            let exists = self.classes.get(name).is_some();
            let missing =
                Problem::new("ClassMissing", format!("StorageClass {name} does not exist")).with_cure("create it");
            return self.write_status(profile, (!exists).then_some(missing), exists.then(|| name.clone())).await;
        }
        let driver = profile.spec.driver.as_ref().map(|driver| (driver, self.bundles.get(&driver.bundle)));
        let class = match &driver {
            Some((_, Ok(bundle))) => class::wanted(profile, &bundle.class),
            _ => class::wanted(profile, &ClassSpec::default()),
        };
        let outcome = match driver {
            None => self.keep_class(profile, &class).await,
            Some((_, Err(error))) if is_deleted(profile) => {
                Err(error.problem(DELETING).context("its driver cannot be removed").into())
            }
            Some((_, Err(error))) => Err(error.problem("BundleUnavailable").into()),
            Some(_) if !has_finalizer(profile) => return self.set_finalizer(profile, true).await,
            Some((driver, Ok(bundle))) => {
                let with_driver = WithDriver { profile, driver, bundle, class: &class, members };
                let mut users = Vec::new();
                if is_deleted(profile) {
                    let removes_driver = with_driver.is_last() && self.is_installed(&driver.bundle);
                    users = self.users_of(&class, removes_driver).await?;
                    match (users.is_empty(), removes_driver) {
                        // The job runs again when the driver's objects have gone.
                        (true, true) => return self.uninstall(&driver.bundle).await,
                        (true, false) => return self.set_finalizer(profile, false).await,
                        (false, _) => {}
                    }
                }
                match (self.keep_driver_and_class(&with_driver).await, users.first()) {
                    (Ok(()) | Err(Setback::Problem(_)), Some(first)) => {
                        let cause = format!(
                            "it stays while {} volumes or waiting claims use its driver, such as {first}",
                            users.len()
                        );
                        Err(Problem::new(DELETING, cause).with_cure("delete those").into())
                    }
                    (outcome, _) => outcome,
                }
            }
        };
        let problem = match outcome {
            Ok(()) => None,
            Err(Setback::Problem(problem)) => Some(problem),
            Err(Setback::Stale(error)) => return Err(error),
        };
        let found = self.classes.get(&profile.name_any());
        let has_class =
            problem.is_none() || found.is_some_and(|found| class::check_usable(profile, &found, &class).is_ok());
        self.write_status(profile, problem, has_class.then(|| profile.name_any())).await
    }

    async fn keep_driver_and_class(&self, with_driver: &WithDriver<'_>) -> Result<(), Setback> {
        let WithDriver { profile, class, .. } = with_driver;
        let serving = self.keep_driver(with_driver).await;
        if let Err(Setback::Stale(_)) = serving {
            return serving;
        }
        // A class is first made once its driver serves. After that it is kept, also through a rollout that fails.
        let had_class = profile.status.as_ref().is_some_and(|status| status.storage_class_name.is_some());
        let may_create = !is_deleted(profile) && (serving.is_ok() || had_class);
        if may_create || self.classes.get(&profile.name_any()).is_some() {
            self.keep_class(profile, class).await?;
        }
        serving
    }

    async fn keep_driver(&self, with_driver: &WithDriver<'_>) -> Result<(), Setback> {
        let WithDriver { driver, bundle, class, members, .. } = with_driver;
        let oldest = members[0];
        if bundle.has_objects() && oldest.spec.driver.as_ref() != Some(driver) {
            let cause = format!("profile {} installs bundle {} with other settings", oldest.name_any(), driver.bundle);
            return Err(Problem::new("Conflict", cause).with_cure("give both the same driver").into());
        }
        self.install(bundle, driver).await?;
        Ok(self.check_pool(class)?)
    }

    /// Our own driver serves a class only from a pool that works.
    fn check_pool(&self, class: &StorageClass) -> Result<(), Problem> {
        let parameters = class.parameters.clone().unwrap_or_default();
        if class.provisioner != DRIVER || parameters.contains_key(FILESYSTEM) {
            return Ok(());
        }
        let name = Parameters::parse(&parameters).map_err(|error| Problem::new("Invalid", error.to_string()))?.pool;
        let capacity = self.cluster.pools.get(&name).and_then(|pool| Some(pool.status.as_ref()?.capacity));
        if capacity.is_some_and(|capacity| capacity > Bytes::ZERO) {
            return Ok(());
        }
        Err(Problem::new("PoolUnavailable", format!("StoragePool {name} does not exist, or works on no node"))
            .with_cure("see kubectl get storagepools -o wide"))
    }

    /// The names of the driver's PersistentVolumes, and of the claims that it may be making one for: those of the
    /// class, or with `of_any_class` all of them.
    async fn users_of(&self, class: &StorageClass, of_any_class: bool) -> Result<Vec<String>, ApiError> {
        let is_user = |driver: Option<&String>, class_name: Option<&String>| {
            driver == Some(&class.provisioner) && (of_any_class || class_name == class.metadata.name.as_ref())
        };
        let name_if_user =
            |volume: &AnyVolume| is_user(volume.driver.as_ref(), volume.class.as_ref()).then(|| volume.name.clone());
        let mut users = Vec::from_iter(self.cluster.volumes.all().iter().filter_map(|volume| name_if_user(volume)));
        let claims = self.cluster.pending_claims.all().into_iter();
        let claims = claims.filter(|claim| is_user(claim.provisioner.as_ref(), Some(&claim.class)));
        users.extend(claims.map(|claim| format!("claim {}", claim.key())));
        // The cache may be behind, and a volume whose driver has gone cannot be mounted or deleted.
        if users.is_empty() {
            let live = self.client.all::<PersistentVolume>().list(Default::default()).await?;
            users.extend(live.into_iter().filter_map(|volume| name_if_user(&AnyVolume::from_source(volume)?)));
        }
        Ok(users)
    }

    async fn set_finalizer(&self, profile: &StorageClassProfile, present: bool) -> Result<(), ApiError> {
        let profiles = self.client.all::<StorageClassProfile>();
        profiles.set_finalizer(&(&profile.metadata).into(), profile.finalizers(), FINALIZER, present).await.map(drop)
    }

    async fn write_status(
        &self,
        profile: &StorageClassProfile,
        problem: Option<Problem>,
        storage_class_name: Option<String>,
    ) -> Result<(), ApiError> {
        let ready = problem.clone().map_or_else(|| Verdict::ready("Available", "the class can be used"), Verdict::from);
        if ready.reason == REFUSED {
            self.queue.add_within(Group::of(profile), REFUSAL_RETRY);
        }
        let is_progressing = ready.reason == PROGRESSING;
        let progressing = Verdict { ready: Some(is_progressing), ..ready.clone() };
        let before = profile.status.clone().unwrap_or_default();
        let generation = profile.metadata.generation;
        let conditions = vec![
            ready.into_condition(condition::READY, generation, &before.conditions),
            progressing.into_condition(PROGRESSING, generation, &before.conditions),
        ];
        let status = StorageClassProfileStatus { conditions, storage_class_name };
        if status != before {
            self.client.all::<StorageClassProfile>().set_status(&(&profile.metadata).into(), status).await?;
            if let Some(problem) = problem.filter(|_| !is_progressing) {
                self.events.record(profile.object_ref(&()), problem);
            }
        }
        Ok(())
    }
}

impl WithDriver<'_> {
    /// Whether the driver, as it is installed, goes with this profile: it decides, and no profile that stays
    /// wants the same installation.
    fn is_last(&self) -> bool {
        let keeps_driver =
            |other: &&StorageClassProfile| !is_deleted(other) && other.spec.driver.as_ref() == Some(self.driver);
        self.members[0].uid() == self.profile.uid() && !self.members.iter().any(keeps_driver)
    }
}

fn is_deleted(profile: &StorageClassProfile) -> bool {
    profile.metadata.deletion_timestamp.is_some()
}

fn has_finalizer(profile: &StorageClassProfile) -> bool {
    profile.finalizers().iter().any(|found| found == FINALIZER)
}
