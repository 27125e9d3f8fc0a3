//! A move gets a tenant nothing that a new claim would not.

use api::{
    Bytes, names::DRIVER, node_fit, parameters::Parameters, persistent_volume::Volume, remote_settings::FILESYSTEM,
};
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::ResourceExt;

use super::{Facts, Obstacle, Wish, requested};

const ANOTHER_CLASS: &str = "name a class of Mountwright's local volumes";

pub(super) fn local_class<'a>(facts: &Facts<'a>, name: &str) -> Result<(&'a StorageClass, Parameters), Obstacle> {
    let refusal = |what: String| Obstacle::refuse(format!("storage class {name} {what}"), ANOTHER_CLASS);
    let class = facts.classes.iter().find(|class| class.name_any() == name);
    let class = class.ok_or_else(|| refusal("does not exist".into()))?;
    let parameters = class.parameters.clone().unwrap_or_default();
    if class.provisioner != DRIVER || parameters.contains_key(FILESYSTEM) {
        return Err(refusal("does not make local volumes of Mountwright's".into()));
    }
    Ok((class, Parameters::parse(&parameters).map_err(|error| refusal(format!("is not valid: {error}")))?))
}

pub(super) fn check_use(facts: &Facts<'_>, wish: &Wish<'_>, node: &Node) -> Result<(), Obstacle> {
    let name = &wish.pool;
    let pool = facts.pools.iter().find(|pool| pool.name_any() == *name);
    let pool = pool.ok_or_else(|| Obstacle::refuse(format!("StoragePool {name} does not exist"), ANOTHER_CLASS))?;
    if pool.spec.allowed_namespaces.as_ref().is_some_and(|allowed| !allowed.matches(facts.namespace_labels)) {
        let cause =
            format!("namespace {} may not use StoragePool {name}", wish.bound.claim.namespace().unwrap_or_default());
        return Err(Obstacle::refuse(
            cause,
            "label the namespace to match the pool's allowedNamespaces, or use another class",
        ));
    }
    let is_its_own =
        |class: &&StorageClass| class.metadata.name == wish.bound.volume.class && class.provisioner == DRIVER;
    match wish.class.or_else(|| facts.classes.iter().find(is_its_own)) {
        Some(class) if !node_fit::is_in_topology(node, class) => Err(Obstacle::refuse(
            format!("class {} does not allow that node", class.name_any()),
            "choose another node or class",
        )),
        _ => Ok(()),
    }
}

/// A claim keeps the name of its first class, and Kubernetes goes on charging that one. So the claims that have
/// moved into a class are counted here.
pub(super) fn check_quota(facts: &Facts<'_>, wish: &Wish<'_>) -> Result<(), Obstacle> {
    let Some(name) = wish.class.map(ResourceExt::name_any) else { return Ok(()) };
    let bound = &wish.bound;
    let is_charged = |claim: &PersistentVolumeClaim| {
        claim.spec.as_ref().is_some_and(|spec| spec.storage_class_name.as_ref() == Some(&name))
    };
    if is_charged(bound.claim) {
        return Ok(());
    }
    let moved_in = |claim: &PersistentVolumeClaim| {
        let under_way = facts.replacements_of(claim).filter(|other| other.spec.stage.is_under_way());
        let mut members = under_way.flat_map(|other| &other.spec.volumes);
        let arriving =
            members.find(|member| member.claim.name == claim.name_any() && member.claim.storage_class_name == name);
        let arrived = facts.volume_of(claim).map(Volume::parse).filter(|volume| volume.class.as_ref() == Some(&name));
        arriving.map(|member| member.target.size).or(arrived.and_then(|volume| volume.size))
    };
    let others = facts.claims.iter().filter(|claim| *claim != bound.claim);
    let charges = others.filter_map(|claim| if is_charged(claim) { Some(requested(claim)) } else { moved_in(claim) });
    let sizes = Vec::from_iter(charges.chain([wish.size]));
    let totals =
        [("requests.storage", sizes.iter().copied().sum()), ("persistentvolumeclaims", Bytes(sizes.len() as u64))];
    for quota in facts.quotas {
        for (resource, total) in totals {
            let key = format!("{name}.storageclass.storage.k8s.io/{resource}");
            let limit = quota.spec.as_ref().and_then(|spec| spec.hard.as_ref()?.get(&key));
            if let Some(limit) = limit.filter(|limit| limit.0.parse().is_ok_and(|limit: Bytes| total > limit)) {
                let cause = format!("ResourceQuota {} limits {key} to {}", quota.name_any(), limit.0);
                return Err(Obstacle::refuse(cause, "have that raised, or use another class"));
            }
        }
    }
    Ok(())
}
