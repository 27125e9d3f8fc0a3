//! The objects that users write, apart from claims.

use api::{
    Condition, Explain, StoragePool, condition,
    names::DRIVER,
    parameters::Parameters,
    remote_filesystem::NOT_UPLOADED,
    remote_settings::{self, ClaimDirectory, FILESYSTEM},
    storage_pool::reason as pool_reason,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};

use crate::cli::{
    cluster::{Cluster, is_within, key, kubectl, named},
    findings::Finding,
};

/// A provisioner that is within this many edits of ours is taken for a misspelling.
const MOST_TYPOS: usize = 3;

pub fn is_meant_for_us(provisioner: &str) -> bool {
    let name = provisioner.to_lowercase();
    name.contains("mountwright") || strsim::damerau_levenshtein(&name, DRIVER) <= MOST_TYPOS
}

pub fn create_class_again(name: &str) -> String {
    format!(
        "create it again, which leaves its volumes alone: `kubectl get storageclass {name} -o yaml > class.yaml`, \
         correct that, and `kubectl replace --force -f class.yaml`"
    )
}

/// Nothing, if it is valid or is another driver's.
pub fn class(cluster: &Cluster, class: &StorageClass) -> Option<Finding> {
    let name = class.name_any();
    let object = format!("storageclass/{name}");
    let create_again = create_class_again(&name);
    let invalid = |cause: String| Some(Finding::error(&object, cause, &create_again));
    if class.provisioner != DRIVER {
        let mut drivers = cluster.registrations.iter().flat_map(|node| &node.spec.drivers);
        let is_misspelt = is_meant_for_us(&class.provisioner) && drivers.all(|driver| driver.name != class.provisioner);
        return invalid(format!("no driver has the name {:?}, and ours is {DRIVER}", class.provisioner))
            .filter(|_| is_misspelt);
    }
    let parameters = class.parameters.clone().unwrap_or_default();
    let missing = |kind: &str, name: &str| {
        let cure = format!(
            "create it, or name one that `kubectl get {}s` lists in the class and {create_again}",
            kind.to_lowercase()
        );
        Finding::error(&object, format!("{kind} {name:?} does not exist"), cure)
    };
    let Some(filesystem) = parameters.get(FILESYSTEM) else {
        return match Parameters::parse(&parameters) {
            Err(error) => invalid(error.to_string()),
            Ok(parsed) => named(&cluster.pools, &parsed.pool).is_none().then(|| missing("StoragePool", &parsed.pool)),
        };
    };
    if let Err(error) = ClaimDirectory::parse(&parameters) {
        return invalid(error.to_string());
    }
    if let Err(error) = remote_settings::mount_options(class.mount_options.as_deref().unwrap_or_default()) {
        return invalid(error.problem("Invalid").to_string());
    }
    named(&cluster.filesystems, filesystem).is_none().then(|| missing("RemoteFilesystem", filesystem))
}

/// Only what no node's own check finds.
pub fn pool(cluster: &Cluster, pool: &StoragePool) -> Option<Finding> {
    let conditions = &pool.status.as_ref()?.conditions;
    let reason = condition::ready(conditions)?.reason.as_str();
    let mut names = pool.spec.nodes.iter().flat_map(|entry| &entry.node_names);
    if let Some(unknown) = names.find(|name| reason == pool_reason::NO_NODES && cluster.is_up(name.as_str()).is_none())
    {
        let message = format!("it gives no node any storage: it names the node {unknown}, which is not in the cluster");
        let cure =
            format!("`kubectl edit storagepool {}`, with a name that `kubectl get nodes` lists", pool.name_any());
        return Some(Finding::error(&format!("storagepool/{}", pool.name_any()), message, cure));
    }
    unready(pool, conditions).filter(|_| [pool_reason::NO_NODES, pool_reason::LOCATION_CONFLICT].contains(&reason))
}

/// For an object that is being deleted. `finalizers` are those of its own that nothing of ours or Kubernetes' removes.
pub fn held_by_finalizer(name: &str, kind: &str, object: &impl ResourceExt, finalizers: &[String]) -> Option<Finding> {
    let finalizer = finalizers.first()?;
    let position = object.finalizers().iter().position(|found| found == finalizer)?;
    let cure = format!(
        r#"start the program that owns it or, if that is gone for good, `{} patch {kind} {} --type=json -p '[{{"op": "remove", "path": "/metadata/finalizers/{position}"}}]'`"#,
        kubectl(object),
        object.name_any()
    );
    Some(Finding::error(name, format!("it is being deleted, and the finalizer {finalizer} holds it"), cure))
}

pub(super) fn others(cluster: &Cluster, namespace: Option<&str>) -> Vec<Finding> {
    let shares = cluster.shares.iter().filter(|share| is_within(namespace, Some(&key(*share))));
    // A fault that pods feel is their node's finding.
    let is_felt = |name: &String| {
        let has_fault = |node: &api::StorageNode| {
            node.spec.remotes.iter().any(|grant| grant.filesystem == *name && node.fault_of(grant).is_some())
        };
        cluster.storage_nodes.iter().any(has_fault)
    };
    let filesystems = cluster.filesystems.iter().filter(|found| !is_felt(&found.name_any()));
    let mut findings =
        Vec::from_iter(filesystems.filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(shares.filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(cluster.rotations.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(cluster.directories.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings.extend(cluster.profiles.iter().filter_map(|found| unready(found, &found.status.as_ref()?.conditions)));
    findings
}

pub(super) fn unready<K: Resource<DynamicType = ()>>(object: &K, conditions: &[Condition]) -> Option<Finding> {
    // A rotation runs its Jobs after every renewal, and is suspended only on purpose. Files that could not be
    // uploaded are their node's finding.
    let ready = condition::ready(conditions).filter(|ready| {
        ready.status == "False" && !["JobRunning", "Suspended", NOT_UPLOADED].contains(&ready.reason.as_str())
    })?;
    let kind = K::kind(&()).to_lowercase();
    let otherwise = format!("correct what that names, as with `{} edit {kind} {}`", kubectl(object), object.name_any());
    Some(Finding::reported(&format!("{kind}/{}", key(object)), ready.to_problem(), otherwise))
}
