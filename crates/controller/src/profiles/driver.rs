//! Installing and removing a bundle's objects. They have no owner, because the garbage collector would
//! take them from under their volumes in a foreground deletion.

use api::{condition::Verdict, storage_class_profile::Driver};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    storage::v1::{CSIDriver, CSINode},
};
use kube::{Resource, ResourceExt};
use runtime::{
    ApiError, Cache, Cached,
    client::{Object, Objects, Revision},
};

use super::{
    PROGRESSING,
    bundle::{BUNDLE_LABEL, Bundle, Part},
    refused,
};
use crate::Controller;

/// An object of a kind that bundles have, whoever made it. Found by its bundle's name.
pub(crate) struct Installed<K> {
    revision: Revision,
    bundle: Option<String>,
    kind: std::marker::PhantomData<K>,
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
            kind: Default::default(),
        })
    }

    fn found_by(&self) -> Vec<String> {
        self.bundle.iter().cloned().collect()
    }
}

/// The drivers that a node's kubelet has accepted. Found by each of them.
#[derive(PartialEq)]
pub(crate) struct Registrations(Vec<String>);

impl Cached for Registrations {
    type Source = CSINode;

    fn from_source(node: CSINode) -> Option<Self> {
        Some(Self(node.spec.drivers.into_iter().map(|driver| driver.name).collect()))
    }

    fn found_by(&self) -> Vec<String> {
        self.0.clone()
    }
}

/// Applies the bundle, and says what keeps it from serving, if anything. Nothing is ever removed here.
pub(super) async fn install(
    controller: &Controller,
    bundle: &Bundle,
    driver: &Driver,
) -> Result<Result<(), Verdict>, ApiError> {
    let Controller { observed, client, config, .. } = controller;
    let parts = match prepare(controller, bundle, driver) {
        Ok(parts) => parts,
        Err(verdict) => return Ok(Err(verdict)),
    };
    let mut waiting = None;
    for part in parts {
        let applied = match part {
            Part::Driver(object) => client.all().apply(&*object).await.map(|_| None),
            Part::Nodes(object) => client.within(&config.namespace).apply(&*object).await.map(|set| nodes_behind(&set)),
            Part::Controller(object) => {
                client.within(&config.namespace).apply(&*object).await.map(|set| replicas_behind(&set))
            }
        };
        match refused(applied)? {
            Ok(behind) => waiting = waiting.or(behind),
            Err(verdict) => return Ok(Err(verdict)),
        }
    }
    let name = bundle.class.provisioner.as_deref().unwrap_or_default();
    let unregistered = || {
        observed.registrations.find(name).is_empty().then(|| format!("no node's kubelet has accepted driver {name}"))
    };
    Ok(waiting.or_else(unregistered).map_or(Ok(()), |why| {
        Err(Verdict::not_ready(
            PROGRESSING,
            format!("{why}; if this lasts, check its pods in namespace {}", config.namespace),
        ))
    }))
}

fn prepare(controller: &Controller, bundle: &Bundle, driver: &Driver) -> Result<Vec<Part>, Verdict> {
    let (observed, namespace) = (&controller.observed, &controller.config.namespace);
    let secret = driver.secret_name.as_ref().and_then(|name| observed.secrets.get(&format!("{namespace}/{name}")));
    if let Some(key) =
        bundle.secret_keys.iter().find(|key| secret.as_ref().is_none_or(|secret| !secret.keys.contains(key)))
    {
        let cure = format!("a Secret in namespace {namespace} with the keys {}", bundle.secret_keys.join(" and "));
        return Err(Verdict::not_ready(
            "SecretMissing",
            match (&driver.secret_name, secret) {
                (None, _) => format!("set driver.secretName to {cure}"),
                (Some(name), None) => format!("Secret {name} does not exist; create {cure}"),
                (Some(name), Some(_)) => format!("Secret {name} lacks the key {key}; add it"),
            },
        ));
    }
    let given = [
        ("KUBELET_DIR", &*controller.config.kubelet_dir),
        ("SECRET_VERSION", secret.as_ref().map_or("", |found| &found.version)),
    ];
    let parts = bundle.render(driver, &given).map_err(|why| Verdict::not_ready("Invalid", why))?;
    let within = format!("{namespace}/");
    for part in &parts {
        match part {
            Part::Driver(object) => check_name(&observed.csi_drivers, "", object),
            Part::Nodes(object) => check_name(&observed.daemon_sets, &within, object),
            Part::Controller(object) => check_name(&observed.deployments, &within, object),
        }?;
    }
    Ok(parts)
}

fn check_name<K: Object>(cache: &Cache<Installed<K>>, within: &str, object: &K) -> Result<(), Verdict> {
    let name = object.name_any();
    if cache
        .get(&format!("{within}{name}"))
        .is_some_and(|found| found.bundle.as_ref() != object.labels().get(BUNDLE_LABEL))
    {
        let why =
            format!("{} {name} is another installation's; uninstall that, or use it with the mode class", K::kind(&()));
        return Err(Verdict::not_ready("NameClash", why));
    }
    Ok(())
}

fn nodes_behind(set: &DaemonSet) -> Option<String> {
    let status = set.status.clone().unwrap_or_default();
    let counts = [status.updated_number_scheduled, status.number_available];
    behind(set, status.observed_generation, status.desired_number_scheduled, &counts)
}

fn replicas_behind(set: &Deployment) -> Option<String> {
    let (status, wanted) = (set.status.clone().unwrap_or_default(), set.spec.as_ref().and_then(|spec| spec.replicas));
    // An old replica is available too, so there must be none.
    let old = status.replicas.unwrap_or(0) - status.updated_replicas.unwrap_or(0);
    let counts = [status.updated_replicas, status.available_replicas.map(|available| (available - old).max(0))];
    behind(set, status.observed_generation, wanted.unwrap_or(1), &counts)
}

fn behind<K: Resource<DynamicType = ()>>(
    set: &K,
    seen: Option<i64>,
    wanted: i32,
    counts: &[Option<i32>],
) -> Option<String> {
    let done =
        counts.iter().map(|count| count.filter(|_| seen >= set.meta().generation).unwrap_or(0)).min().unwrap_or(0);
    (done < wanted || wanted == 0)
        .then(|| format!("{} {} has rolled out {done} of {wanted} pods", K::kind(&()), set.name_any()))
}

pub(super) fn is_installed(controller: &Controller, bundle: &str) -> bool {
    let observed = &controller.observed;
    observed.csi_drivers.find(bundle).len()
        + observed.daemon_sets.find(bundle).len()
        + observed.deployments.find(bundle).len()
        > 0
}

/// Deletes the bundle's objects, and returns whether they are all gone.
pub(super) async fn uninstall(controller: &Controller, bundle: &str) -> Result<bool, ApiError> {
    async fn delete<K: Object>(
        objects: Objects<K>,
        cache: &Cache<Installed<K>>,
        bundle: &str,
    ) -> Result<bool, ApiError> {
        let found = cache.find(bundle);
        for object in &found {
            objects.delete(&object.revision).await?;
        }
        Ok(found.is_empty())
    }
    let (observed, client, namespace) = (&controller.observed, &controller.client, &controller.config.namespace);
    Ok(delete(client.within(namespace), &observed.deployments, bundle).await?
        & delete(client.within(namespace), &observed.daemon_sets, bundle).await?
        & delete(client.all::<CSIDriver>(), &observed.csi_drivers, bundle).await?)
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
