//! Installing and removing a bundle's objects. They have no owner, because the garbage collector would
//! take them from under their volumes in a foreground deletion.

use std::{marker::PhantomData, sync::Arc};

use api::{Explain, Problem, storage_class_profile::Driver};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    storage::v1::{CSIDriver, CSINode},
};
use kube::{Resource, ResourceExt};
use runtime::{
    ApiError, Cache, Cached, Selection, Wiring,
    client::{Object, Objects, Revision},
};

use super::{
    PROGRESSING, Profiles, Setback,
    bundle::{BUNDLE_LABEL, Bundle, Part},
};

/// An object of a kind that bundles have, whoever made it.
struct Installed<K> {
    revision: Revision,
    bundle: Option<String>,
    kind: PhantomData<K>,
}

impl<K> PartialEq for Installed<K> {
    fn eq(&self, other: &Self) -> bool {
        self.revision == other.revision
    }
}

impl<K: Object> Cached for Installed<K> {
    type Source = K;

    fn from_source(object: K) -> Option<Self> {
        Some(Self {
            revision: object.meta().into(),
            bundle: object.labels().get(BUNDLE_LABEL).cloned(),
            kind: PhantomData,
        })
    }
}

/// The objects of the kinds that bundles have.
pub(super) struct DriverObjects {
    csi_drivers: Arc<Cache<Installed<CSIDriver>>>,
    daemon_sets: Arc<Cache<Installed<DaemonSet>>>,
    deployments: Arc<Cache<Installed<Deployment>>>,
}

impl DriverObjects {
    pub(super) fn new(wiring: &mut Wiring, namespace: &str) -> Self {
        Self {
            csi_drivers: wiring.cache(Selection::all()),
            daemon_sets: wiring.cache(Selection::within(namespace)),
            deployments: wiring.cache(Selection::within(namespace)),
        }
    }

    pub(super) fn on_change(&self, profiles: &Arc<Profiles>, listener: fn(&Profiles)) {
        self.csi_drivers.on_change(profiles, move |profiles, _| listener(profiles));
        self.daemon_sets.on_change(profiles, move |profiles, _| listener(profiles));
        self.deployments.on_change(profiles, move |profiles, _| listener(profiles));
    }

    fn check_name(&self, part: &Part) -> Result<(), Problem> {
        match part {
            Part::Driver(object) => check_name(&self.csi_drivers, object),
            Part::Nodes(object) => check_name(&self.daemon_sets, object),
            Part::Controller(object) => check_name(&self.deployments, object),
        }
    }
}

/// The drivers that a node's kubelet has accepted.
#[derive(PartialEq)]
pub(super) struct Registrations(Vec<String>);

impl Cached for Registrations {
    type Source = CSINode;

    fn from_source(node: CSINode) -> Option<Self> {
        Some(Self(node.spec.drivers.into_iter().map(|driver| driver.name).collect()))
    }
}

impl Profiles {
    /// Applies the bundle, and fails until it serves. Nothing is ever removed here.
    pub(super) async fn install(&self, bundle: &Bundle, driver: &Driver) -> Result<(), Setback> {
        let namespace = &self.config.namespace;
        let mut awaited = None;
        for part in self.render(bundle, driver)? {
            let behind = match part {
                Part::Driver(object) => self.client.all().apply(&*object).await.map(|_| None)?,
                Part::Nodes(object) => nodes_behind(&self.client.within(namespace).apply(&*object).await?),
                Part::Controller(object) => replicas_behind(&self.client.within(namespace).apply(&*object).await?),
            };
            awaited = awaited.or(behind);
        }
        let name = bundle.class.provisioner.clone().unwrap_or_default();
        if awaited.is_none() && !self.registrations.all().iter().any(|node| node.0.contains(&name)) {
            awaited = Some(format!("no node's kubelet has accepted driver {name}"));
        }
        let Some(cause) = awaited else { return Ok(()) };
        Err(Problem::new(PROGRESSING, cause)
            .with_cure(format!("if this lasts, check its pods in namespace {namespace}"))
            .into())
    }

    pub(super) fn is_installed(&self, bundle: &str) -> bool {
        self.driver_objects.as_ref().is_some_and(|objects| {
            !of_bundle(&objects.csi_drivers, bundle).is_empty()
                || !of_bundle(&objects.daemon_sets, bundle).is_empty()
                || !of_bundle(&objects.deployments, bundle).is_empty()
        })
    }

    pub(super) async fn uninstall(&self, bundle: &str) -> Result<(), ApiError> {
        let Some(objects) = &self.driver_objects else { return Ok(()) };
        let namespace = &self.config.namespace;
        delete_all(self.client.within(namespace), &objects.deployments, bundle).await?;
        delete_all(self.client.within(namespace), &objects.daemon_sets, bundle).await?;
        delete_all(self.client.all(), &objects.csi_drivers, bundle).await
    }

    fn render(&self, bundle: &Bundle, driver: &Driver) -> Result<Vec<Part>, Problem> {
        let secret_version = self.secret_version(bundle, driver)?;
        let given = [("KUBELET_DIR", self.config.kubelet_dir.as_str()), ("SECRET_VERSION", &secret_version)];
        let parts = bundle.render(driver, &given).map_err(|error| error.problem("Invalid"))?;
        if let Some(objects) = &self.driver_objects {
            parts.iter().try_for_each(|part| objects.check_name(part))?;
        }
        Ok(parts)
    }

    /// The version of the driver's Secret, if that has every key that the bundle needs.
    fn secret_version(&self, bundle: &Bundle, driver: &Driver) -> Result<String, Problem> {
        let secret = driver.secret_name.as_ref().and_then(|name| self.cluster.secret(name));
        let is_missing = |key: &&String| secret.as_ref().is_none_or(|secret| !secret.keys.contains(key));
        let Some(key) = bundle.secret_keys.iter().find(is_missing) else {
            return Ok(secret.map(|secret| secret.version.clone()).unwrap_or_default());
        };
        let needed = format!(
            "a Secret in namespace {} with the keys {}",
            self.config.namespace,
            bundle.secret_keys.join(" and ")
        );
        let (cause, cure) = match (&driver.secret_name, secret) {
            (None, _) => ("the driver needs a Secret".into(), format!("set driver.secretName to {needed}")),
            (Some(name), None) => (format!("Secret {name} does not exist"), format!("create {needed}")),
            (Some(name), Some(_)) => (format!("Secret {name} lacks the key {key}"), "add it".into()),
        };
        Err(Problem::new("SecretMissing", cause).with_cure(cure))
    }
}

fn of_bundle<K: Object>(cache: &Cache<Installed<K>>, bundle: &str) -> Vec<Arc<Installed<K>>> {
    cache.all().into_iter().filter(|object| object.bundle.as_deref() == Some(bundle)).collect()
}

async fn delete_all<K: Object>(objects: Objects<K>, cache: &Cache<Installed<K>>, bundle: &str) -> Result<(), ApiError> {
    for object in of_bundle(cache, bundle) {
        objects.delete(&object.revision).await?;
    }
    Ok(())
}

fn check_name<K: Object>(cache: &Cache<Installed<K>>, object: &K) -> Result<(), Problem> {
    let name = object.name_any();
    let bundle = object.labels().get(BUNDLE_LABEL);
    if cache.all().iter().any(|found| found.revision.name == name && found.bundle.as_ref() != bundle) {
        return Err(Problem::new("NameClash", format!("{} {name} is another installation's", K::kind(&())))
            .with_cure("uninstall that, or use it with the mode class"));
    }
    Ok(())
}

fn nodes_behind(set: &DaemonSet) -> Option<String> {
    let status = set.status.clone().unwrap_or_default();
    let counts = [status.updated_number_scheduled, status.number_available];
    behind(set, status.observed_generation, status.desired_number_scheduled, &counts)
}

fn replicas_behind(set: &Deployment) -> Option<String> {
    let status = set.status.clone().unwrap_or_default();
    let wanted = set.spec.as_ref().and_then(|spec| spec.replicas);
    // An old replica is available too, so there must be none.
    let old = status.replicas.unwrap_or(0) - status.updated_replicas.unwrap_or(0);
    let counts = [status.updated_replicas, status.available_replicas.map(|available| (available - old).max(0))];
    behind(set, status.observed_generation, wanted.unwrap_or(1), &counts)
}

/// How far the rollout has come, unless it is done: each of `counts` must reach `wanted`.
fn behind<K: Resource<DynamicType = ()>>(
    set: &K,
    seen: Option<i64>,
    wanted: i32,
    counts: &[Option<i32>],
) -> Option<String> {
    let is_status_current = seen >= set.meta().generation;
    let done = if is_status_current { counts.iter().map(|count| count.unwrap_or(0)).min().unwrap_or(0) } else { 0 };
    (done < wanted || wanted == 0)
        .then(|| format!("{} {} has rolled out {done} of {wanted} pods", K::kind(&()), set.name_any()))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_rollout_is_done_only_when_its_new_pods_are_available_and_there_are_some() {
        for (replicas, seen, [all, updated, available], done) in [
            (1, 2, [1, 1, 1], true),
            (0, 2, [0, 0, 0], false),
            (1, 1, [1, 1, 1], false),
            (1, 2, [2, 1, 1], false),
            (2, 2, [2, 2, 1], false),
        ] {
            let status = json!({"observedGeneration": seen, "replicas": all, "updatedReplicas": updated, "availableReplicas": available});
            let set = json!({"metadata": {"generation": 2}, "spec": {"replicas": replicas}, "status": status});
            assert_eq!(replicas_behind(&from_value(set).unwrap()).is_none(), done, "{status}");
        }
    }
}
