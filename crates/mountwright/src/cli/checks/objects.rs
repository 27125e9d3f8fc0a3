//! The objects that users write, apart from claims.

use api::{
    Condition, Explain, StoragePool, condition,
    local_volume::{ClaimRef, reason as volume_reason},
    names::DRIVER,
    parameters::Parameters,
    remote_filesystem::NOT_UPLOADED,
    remote_settings::{self, ClaimDirectory, FILESYSTEM},
    storage_pool::reason as pool_reason,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};

use crate::cli::{
    findings::Finding,
    snapshot::{Snapshot, is_within, key, named},
};

const CREATE_AGAIN: &str = "delete the class and create it again with that corrected; its volumes stay";

pub fn class(cluster: &Snapshot, class: &StorageClass) -> Option<Finding> {
    if class.provisioner != DRIVER {
        return None;
    }
    let parameters = class.parameters.clone().unwrap_or_default();
    let object = format!("storageclass/{}", class.name_any());
    let missing = |kind: &str, name: &str| {
        Finding::error(&object, format!("{kind} {name:?} does not exist"), format!("create it, or {CREATE_AGAIN}"))
    };
    let Some(filesystem) = parameters.get(FILESYSTEM) else {
        return match Parameters::parse(&parameters) {
            Err(error) => Some(Finding::error(&object, error.to_string(), CREATE_AGAIN)),
            Ok(parsed) => named(&cluster.pools, &parsed.pool).is_none().then(|| missing("StoragePool", &parsed.pool)),
        };
    };
    if let Err(error) = ClaimDirectory::parse(&parameters) {
        return Some(Finding::error(&object, error.to_string(), CREATE_AGAIN));
    }
    if let Err(error) = remote_settings::mount_options(class.mount_options.as_deref().unwrap_or_default()) {
        return Some(Finding::error(&object, error.problem("Invalid").to_string(), CREATE_AGAIN));
    }
    named(&cluster.filesystems, filesystem).is_none().then(|| missing("RemoteFilesystem", filesystem))
}

/// Only what no node's own check finds.
pub fn pool(pool: &StoragePool) -> Option<Finding> {
    let conditions = &pool.status.as_ref()?.conditions;
    let reason = condition::ready(conditions)?.reason.as_str();
    unready(pool, conditions).filter(|_| [pool_reason::NO_NODES, pool_reason::LOCATION_CONFLICT].contains(&reason))
}

pub(super) fn others(cluster: &Snapshot, namespace: Option<&str>) -> Vec<Finding> {
    let shares = cluster.shares.iter().filter(|share| is_within(namespace, Some(&key(*share))));
    let faulty_volume = |local: &api::LocalVolume| {
        // If the whole pool is unavailable, the pool's own finding says it all.
        let fault = local.fault().filter(|fault| fault.reason != volume_reason::POOL_UNAVAILABLE)?;
        let claim = local.spec.claim.as_ref().map(ClaimRef::key);
        let fault =
            fault.context(format!("on node {}, of claim {}", local.spec.node, claim.as_deref().unwrap_or("none")));
        let finding =
            Finding::reported(&format!("localvolume/{}", local.name_any()), fault, "check the node's kernel log");
        is_within(namespace, claim.as_deref()).then_some(finding)
    };
    let mut findings = Vec::from_iter(cluster.locals.iter().filter_map(faulty_volume));
    findings.extend(cluster.filesystems.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(shares.filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(cluster.rotations.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(cluster.directories.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(cluster.profiles.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings
}

fn unready<K: Resource<DynamicType = ()>>(object: &K, conditions: &[Condition]) -> Option<Finding> {
    // A rotation runs its Jobs after every renewal, and is suspended only on purpose. Files that could not be
    // uploaded are their node's finding.
    let ready = condition::ready(conditions).filter(|ready| {
        ready.status == "False" && !["JobRunning", "Suspended", NOT_UPLOADED].contains(&ready.reason.as_str())
    })?;
    let kind = K::kind(&()).to_lowercase();
    let within = object.namespace().map(|name| format!("-n {name} ")).unwrap_or_default();
    let otherwise = format!("put that right; `kubectl {within}describe {kind} {}` shows more", object.name_any());
    Some(Finding::reported(&format!("{kind}/{}", key(object)), ready.to_problem(), otherwise))
}
