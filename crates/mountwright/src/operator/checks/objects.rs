//! The objects that users write, apart from claims.

use api::{
    Condition, StoragePool, condition,
    names::DRIVER,
    parameters::Parameters,
    remote_filesystem::{self, ClaimDirectory, FILESYSTEM, NOT_UPLOADED},
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};

use crate::operator::{
    findings::Finding,
    snapshot::{Snapshot, is_within, key, named},
};

pub fn class(cluster: &Snapshot, class: &StorageClass) -> Option<Finding> {
    let parameters = (class.provisioner == DRIVER).then(|| class.parameters.clone().unwrap_or_default())?;
    let (object, again) = (
        format!("storageclass/{}", class.name_any()),
        "delete the class and create it again with that corrected; its volumes stay",
    );
    let missing = |kind: &str, name: &str| {
        Finding::error(&object, format!("{kind} {name:?} does not exist"), format!("create it, or {again}"))
    };
    match parameters.get(FILESYSTEM) {
        Some(name) => match ClaimDirectory::parse(&parameters)
            .and(remote_filesystem::mount_options(class.mount_options.as_deref().unwrap_or_default()))
        {
            Err(problem) => Some(Finding::error(&object, problem, again)),
            Ok(_) => named(&cluster.filesystems, name).is_none().then(|| missing("RemoteFilesystem", name)),
        },
        None => match Parameters::parse(&parameters) {
            Err(problem) => Some(Finding::error(&object, problem.to_string(), again)),
            Ok(parsed) => named(&cluster.pools, &parsed.pool).is_none().then(|| missing("StoragePool", &parsed.pool)),
        },
    }
}

/// Only what no node's own check finds.
pub fn pool(pool: &StoragePool) -> Option<Finding> {
    let status = pool.status.as_ref()?;
    let is_its_own = status.nodes == 0 || condition::ready(&status.conditions)?.message.contains("give each its own");
    unready(pool, &status.conditions).filter(|_| is_its_own)
}

pub(super) fn others(cluster: &Snapshot, namespace: Option<&str>) -> Vec<Finding> {
    let shares = cluster.shares.iter().filter(|share| is_within(namespace, Some(&key(*share))));
    let ailing = cluster.locals.iter().filter_map(|local| {
        let claim = local.spec.claim.as_ref().map(api::local_volume::ClaimRef::key);
        let message = format!(
            "on node {}, of claim {}: {}",
            local.spec.node,
            claim.as_deref().unwrap_or("none"),
            local.ailment()?
        );
        // Its pool's own finding says it all.
        let is_its_own = local.answer()?.reason != api::local_volume::reason::POOL_UNAVAILABLE;
        (is_its_own && is_within(namespace, claim.as_deref())).then(|| {
            Finding::reported(&format!("localvolume/{}", local.name_any()), &message, "check the node's kernel log")
        })
    });
    (ailing.chain(cluster.filesystems.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions))))
        .chain(shares.filter_map(|found| unready(found, &found.status.as_ref()?.conditions)))
        .chain(cluster.rotations.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)))
        .chain(cluster.directories.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)))
        .chain(cluster.profiles.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)))
        .collect()
}

fn unready<K: Resource<DynamicType = ()>>(object: &K, conditions: &[Condition]) -> Option<Finding> {
    // A rotation runs its Jobs after every renewal, and is suspended only on purpose. Files that could not be
    // uploaded are their node's finding.
    let ready = condition::ready(conditions).filter(|ready| {
        ready.status == "False" && !["JobRunning", "Suspended", NOT_UPLOADED].contains(&ready.reason.as_str())
    })?;
    let (kind, within) =
        (K::kind(&()).to_lowercase(), object.namespace().map(|name| format!("-n {name} ")).unwrap_or_default());
    let otherwise = format!("put that right; `kubectl {within}describe {kind} {}` shows more", object.name_any());
    Some(Finding::reported(&format!("{kind}/{}", key(object)), &ready.message, otherwise))
}
