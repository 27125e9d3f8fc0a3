//! Storage class profiles. Those of one bundle share its installation, so one job tends them all: it
//! installs the `driver`, keeps each `class`, and lets a profile go when no volume needs it.

mod bundle;
mod class;
mod driver;

use std::sync::Arc;

use api::{
    StorageClassProfile,
    condition::{self, Verdict},
    names::DRIVER,
    storage_class_profile::{ClassSpec, Driver, StorageClassProfileStatus},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Resource, ResourceExt};
use runtime::{ApiError, Cached, events::Notice};

pub use self::bundle::Bundles;
pub(crate) use self::driver::{Installed, Registrations};
use crate::{
    Controller, Job, REFUSAL_RETRY,
    observed::{Claim, ShareableVolume},
};

/// Keeps a profile while volumes use its driver.
const FINALIZER: &str = "mountwright.dev/driver";
/// A reason of `Ready`, and the type of the second condition.
const PROGRESSING: &str = "Progressing";
const REFUSED: &str = "Refused";

/// The profiles that one job tends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Group {
    Bundle(String),
    Alone(String),
}

impl Group {
    pub(crate) fn of(profile: &StorageClassProfile) -> Self {
        profile
            .spec
            .driver
            .as_ref()
            .map_or_else(|| Self::Alone(profile.name_any()), |driver| Self::Bundle(driver.bundle.clone()))
    }
}

fn is_held(profile: &StorageClassProfile) -> bool {
    profile.finalizers().iter().any(|found| found == FINALIZER)
}

/// What the API server will not have belongs in the status.
fn refused<T>(outcome: Result<T, ApiError>) -> Result<Result<T, Verdict>, ApiError> {
    match outcome {
        Err(error) if error.is_stale() => Err(error),
        outcome => Ok(outcome.map_err(|error| Verdict::not_ready(REFUSED, error.to_string()))),
    }
}

pub(crate) async fn tend(controller: &Controller, group: &Group) -> Result<(), ApiError> {
    let mut members = controller.observed.profiles.all();
    members.retain(|profile| {
        Group::of(profile) == *group && (profile.metadata.deletion_timestamp.is_none() || is_held(profile))
    });
    // The oldest decides, for as long as it is there.
    members.sort_by_key(|profile| profile.creation_timestamp());
    let (mut first_error, profiles) = (Ok(()), Vec::from_iter(members.iter().map(|profile| &profile.0)));
    for profile in &profiles {
        first_error = first_error.and(tend_one(controller, profile, &profiles).await);
    }
    first_error
}

async fn tend_one(
    controller: &Controller,
    profile: &StorageClassProfile,
    members: &[&StorageClassProfile],
) -> Result<(), ApiError> {
    let (observed, name) = (&controller.observed, profile.name_any());
    let (deleted, held) = (profile.metadata.deletion_timestamp.is_some(), is_held(profile));
    let bundle = profile.spec.driver.as_ref().map(|driver| controller.config.bundles.get(&driver.bundle));
    let wanted = class::wanted(
        profile,
        bundle.clone().and_then(Result::ok).map_or(&ClassSpec::default(), |bundle| &bundle.class),
    );
    let outcome = match (&profile.spec.existing_class, profile.spec.driver.as_ref().zip(bundle)) {
        (Some(class), _) => observed.all_classes.get(class).map(drop).ok_or_else(|| {
            Verdict::not_ready("ClassMissing", format!("StorageClass {class} does not exist; create it"))
        }),
        (None, None) => class::keep(controller, profile, &wanted).await?,
        (None, Some((_, Err(why)))) if deleted => {
            Err(Verdict::not_ready("Deleting", format!("its driver cannot be removed: {why}")))
        }
        (None, Some((_, Err(why)))) => Err(Verdict::not_ready("BundleUnavailable", why)),
        (None, Some(_)) if !held => return set_finalizer(controller, profile, true).await,
        (None, Some((driver, Ok(bundle)))) => {
            // All the driver's volumes are for the last profile to wait for, or for one whose successor would change it.
            let has_heir = members.iter().any(|other| {
                other.uid() != profile.uid()
                    && other.metadata.deletion_timestamp.is_none()
                    && other.spec.driver.as_ref() == Some(driver)
            });
            let decides = members[0].uid() == profile.uid() && !has_heir;
            let owns_driver = decides && driver::is_installed(controller, &driver.bundle);
            let mut users = Vec::new();
            if deleted {
                users = users_of(controller, &name, &wanted.provisioner, owns_driver).await?;
            }
            if deleted && users.is_empty() {
                let gone = !owns_driver || driver::uninstall(controller, &driver.bundle).await?;
                return if gone { set_finalizer(controller, profile, false).await } else { Ok(()) };
            }
            let serving = match rival(driver, members[0]).filter(|_| bundle.installs()) {
                Some(verdict) => Err(verdict),
                None => {
                    driver::install(controller, bundle, driver).await?.and_then(|()| pool_works(controller, &wanted))
                }
            };
            // A class that was made stays, and is kept in order, through a rollout that fails.
            let was_made =
                !deleted && profile.status.as_ref().is_some_and(|status| status.storage_class_name.is_some());
            let made = was_made || observed.all_classes.get(&name).is_some();
            let kept = if made || (serving.is_ok() && !deleted) {
                class::keep(controller, profile, &wanted).await?
            } else {
                Ok(())
            };
            match users.first() {
                Some(first) => Err(Verdict::not_ready(
                    "Deleting",
                    format!(
                        "it stays while {} volumes or waiting claims use its driver, such as {first}; delete those",
                        users.len()
                    ),
                )),
                None => kept.and(serving),
            }
        }
    };
    let class = match &profile.spec.existing_class {
        Some(class) => observed.all_classes.get(class).map(|_| class.clone()),
        None => (outcome.is_ok()
            || observed.all_classes.get(&name).is_some_and(|found| class::accept(profile, &found, &wanted).is_ok()))
        .then_some(name),
    };
    report(controller, profile, outcome, class).await
}

/// The driver's PersistentVolumes, and the claims that it may be making one for: `all`, or those of the class.
async fn users_of(controller: &Controller, class: &str, driver: &String, all: bool) -> Result<Vec<String>, ApiError> {
    let claims = controller.observed.claims.all();
    let cached = users_among(&controller.observed.shareable.all(), &claims, class, driver, all);
    if !cached.is_empty() {
        return Ok(cached);
    }
    // The cache may be behind, and a volume whose driver has gone cannot be mounted or deleted.
    let live = controller.client.all::<PersistentVolume>().list(Default::default()).await?;
    let volumes = Vec::from_iter(live.into_iter().filter_map(ShareableVolume::from_source).map(Arc::new));
    Ok(users_among(&volumes, &claims, class, driver, all))
}

fn users_among(
    volumes: &[Arc<ShareableVolume>],
    claims: &[Arc<Claim>],
    class: &str,
    driver: &String,
    all: bool,
) -> Vec<String> {
    let volumes = volumes.iter().map(|volume| (volume.name.clone(), volume.driver.as_ref(), volume.class.as_deref()));
    let claims =
        claims.iter().map(|claim| (format!("claim {}", claim.key()), claim.provisioner.as_ref(), Some(&*claim.class)));
    volumes
        .chain(claims)
        .filter(|(_, of, its_class)| *of == Some(driver) && (all || *its_class == Some(class)))
        .map(|(name, ..)| name)
        .collect()
}

fn rival(driver: &Driver, first: &StorageClassProfile) -> Option<Verdict> {
    let why = || {
        format!(
            "profile {} installs bundle {} with other settings; give both the same driver",
            first.name_any(),
            driver.bundle
        )
    };
    (first.spec.driver.as_ref() != Some(driver)).then(|| Verdict::not_ready("Conflict", why()))
}

/// Our own driver serves a class only from a pool that works.
fn pool_works(controller: &Controller, class: &k8s_openapi::api::storage::v1::StorageClass) -> Result<(), Verdict> {
    let parameters = class.parameters.clone().unwrap_or_default();
    if class.provisioner != DRIVER || parameters.contains_key(api::remote_filesystem::FILESYSTEM) {
        return Ok(());
    }
    let name = api::parameters::Parameters::parse(&parameters)
        .map_err(|error| Verdict::not_ready("Invalid", error.to_string()))?
        .pool;
    let pool = controller.observed.pools.get(&name);
    let has_room =
        pool.and_then(|pool| Some(pool.status.as_ref()?.capacity)).is_some_and(|capacity| capacity > api::Bytes::ZERO);
    let why =
        || format!("StoragePool {name} does not exist, or works on no node; see kubectl get storagepools -o wide");
    has_room.then_some(()).ok_or_else(|| Verdict::not_ready("PoolUnavailable", why()))
}

async fn set_finalizer(controller: &Controller, profile: &StorageClassProfile, present: bool) -> Result<(), ApiError> {
    let (profiles, seen) = (controller.client.all::<StorageClassProfile>(), (&profile.metadata).into());
    profiles.set_finalizer(&seen, profile.finalizers(), FINALIZER, present).await.map(drop)
}

async fn report(
    controller: &Controller,
    profile: &StorageClassProfile,
    outcome: Result<(), Verdict>,
    storage_class_name: Option<String>,
) -> Result<(), ApiError> {
    let verdict = outcome.err().unwrap_or_else(|| Verdict::ready("Available", "the class can be used"));
    if verdict.reason == REFUSED {
        controller.queue.add_within(Job::Profiles(Group::of(profile)), REFUSAL_RETRY);
    }
    let (before, generation) = (profile.status.clone().unwrap_or_default(), profile.metadata.generation);
    let progress = Verdict { ready: Some(verdict.reason == PROGRESSING), ..verdict.clone() };
    let conditions = [(condition::READY, verdict.clone()), (PROGRESSING, progress)];
    let conditions =
        conditions.map(|(kind, verdict)| verdict.into_condition(kind, generation, &before.conditions)).into();
    let status = StorageClassProfileStatus { conditions, storage_class_name };
    if status != before {
        controller.client.all::<StorageClassProfile>().set_status(&(&profile.metadata).into(), status).await?;
        if verdict.ready == Some(false) && verdict.reason != PROGRESSING {
            controller.events.record(
                profile.object_ref(&()),
                Notice::from(api::Problem::from_status(verdict.reason, &verdict.message, None)),
            );
        }
    }
    Ok(())
}
