//! Why one claim is not bound or not mounted: first what Kubernetes says of it and of its pods, then the
//! state of all that it depends on.

use anyhow::{Context, Result};
use api::{
    Problem,
    builtin::{claims_of, has_ended, phase},
    names::DRIVER,
    parameters::Parameters,
    persistent_volume::{Kind, Volume},
    problem::LIMIT_EXCEEDED,
};
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ListParams};
use runtime::Client;

use super::{
    checks,
    findings::{Finding, Findings},
    snapshot::{Snapshot, key, named, node_of, volume_of},
    warnings::{self, Complaint},
};

pub async fn diagnose(client: &Client, namespace: &str, name: &str) -> Result<Findings> {
    let claim: PersistentVolumeClaim = (client.within(namespace).get(name).await?)
        .with_context(|| format!("namespace {namespace} has no claim {name}; name another with -n"))?;
    let mut pods: Vec<Pod> = client.within(namespace).list(ListParams::default()).await?;
    pods.retain(|pod| uses(pod, &claim) && !has_ended(pod));
    match Snapshot::read(client).await {
        Ok(cluster) => Ok(Findings::new(examine(&cluster, &claim, &pods))),
        Err(error) if error.is_forbidden() => {
            let warnings = client.within(namespace).list(ListParams::default().fields("type=Warning")).await?;
            let tenants = Snapshot {
                pending_pods: Vec::from_iter(pods.iter().filter(|pod| phase(pod) == "Pending").cloned()),
                warnings,
                ..Snapshot::default()
            };
            let mut findings = complaints(&tenants, &claim);
            if findings.is_empty() {
                findings.push(progress(&claim, &pods));
            }
            findings
                .push(Finding::ok("cluster", "you may not read its nodes and pools, so only Events were looked at"));
            Ok(Findings::new(findings))
        }
        Err(error) => Err(error.into()),
    }
}

/// Kubelet makes a pod's sandbox only after it has mounted every volume.
fn has_its_volumes(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "PodReadyToStartContainers" && condition.status == "True")
}

fn uses(pod: &Pod, claim: &PersistentVolumeClaim) -> bool {
    pod.metadata.namespace == claim.metadata.namespace && claims_of(pod).contains(&key(claim))
}

fn class_name(claim: &PersistentVolumeClaim) -> &str {
    claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default()
}

fn class_of<'a>(cluster: &'a Snapshot, claim: &PersistentVolumeClaim) -> Option<&'a StorageClass> {
    named(&cluster.classes, class_name(claim))
}

fn is_ours(cluster: &Snapshot, claim: &PersistentVolumeClaim) -> bool {
    let has_our_driver =
        |name| named(&cluster.volumes, name).is_some_and(|volume| Volume::parse(volume).driver() == Some(DRIVER));
    class_of(cluster, claim).is_some_and(|class| class.provisioner == DRIVER)
        || volume_of(claim).is_some_and(|name| named(&cluster.locals, name).is_some() || has_our_driver(name))
}

/// What is visibly wrong with the claim, if it is ours.
pub fn symptoms(cluster: &Snapshot, claim: &PersistentVolumeClaim) -> Vec<Finding> {
    let found = complaints(cluster, claim);
    if !found.is_empty() && is_ours(cluster, claim) { found } else { Vec::new() }
}

/// What the claim's status and the Events on it and on its pods say.
fn complaints(cluster: &Snapshot, claim: &PersistentVolumeClaim) -> Vec<Finding> {
    let object = format!("pvc/{}", key(claim));
    let status = claim.status.clone().unwrap_or_default();
    let more = format!(
        "`mountwright doctor -n {} pvc/{}` checks all that it depends on",
        claim.namespace().unwrap_or_default(),
        claim.name_any()
    );
    let mut findings = Vec::new();
    match (status.phase.as_deref(), cluster.latest_warning_on(claim)) {
        (Some("Lost"), _) => {
            let cure =
                "if its data is among `mountwright orphans`, run `mountwright recover`; otherwise delete the claim";
            findings.push(Finding::error(&object, "its PersistentVolume is gone", cure));
        }
        (Some("Pending"), Some(event)) => {
            findings.push(Finding::reported(&object, warnings::to_problem(event).context("it is not bound"), &more));
        }
        _ => {}
    }
    let resize_error = status.conditions.iter().flatten().find(|condition| condition.type_ == "ControllerResizeError");
    if let Some(message) = resize_error.and_then(|condition| condition.message.as_ref()) {
        // Kubernetes' condition has no field for the cure, but the Event with the same message has.
        let event = cluster.warnings_on(claim).find(|event| event.message.as_ref() == Some(message));
        let problem = event.map_or_else(|| Problem::new("VolumeResizeFailed", message), warnings::to_problem);
        findings.push(Finding::reported(&object, problem, "remove that cause, or ask for less"));
    }
    for pod in cluster.pending_pods.iter().filter(|pod| uses(pod, claim)) {
        let Some(latest) = cluster.latest_warning_on(pod) else { continue };
        let name = pod.name_any();
        let cannot_mount = |event| {
            Finding::reported(
                &object,
                warnings::to_problem(event).context(format!("pod {name} cannot mount it")),
                &more,
            )
        };
        // Kubelet knows only that the mount was not granted, and repeats that long after we have said why.
        let refusal = cluster.warnings_on(pod).find(|event| event.reason.as_deref() == Some(LIMIT_EXCEEDED));
        match (refusal.filter(|_| lacks_grant(cluster, pod, claim)), warnings::parse(latest)) {
            _ if has_its_volumes(pod) => {}
            (Some(refusal), _) => findings.push(cannot_mount(refusal)),
            (None, Complaint::Mount { volume }) if volume_of(claim) == Some(volume) => {
                findings.push(cannot_mount(latest))
            }
            (None, Complaint::NoNodeForVolumes) if findings.is_empty() && node_of(pod).is_none() => {
                let cure = "a pod runs only where its local volumes are, or fit: make room there, or lift what keeps it off that node";
                findings.push(Finding::error(
                    &object,
                    format!("pod {name} has no node: {}", warnings::to_problem(latest)),
                    cure,
                ));
            }
            _ => {}
        }
    }
    findings
}

/// Whether the claim's volume needs a grant in the StorageNode, and the pod has none. A tenant, who can see
/// neither LocalVolumes nor StorageNodes, gets `true`.
fn lacks_grant(cluster: &Snapshot, pod: &Pod, claim: &PersistentVolumeClaim) -> bool {
    let Some(volume) = volume_of(claim) else { return false };
    let mut modes = claim.spec.iter().flat_map(|spec| &spec.access_modes).flatten();
    let is_plain_local = named(&cluster.locals, volume).is_some() && !modes.any(|mode| mode == "ReadWriteMany");
    let mut users = cluster.storage_nodes.iter().flat_map(|node| &node.spec.remotes).flat_map(|client| &client.users);
    let is_granted = users
        .any(|user| Some(&user.pod) == pod.metadata.uid.as_ref() && user.volume == volume && user.refusal.is_none());
    !is_plain_local && !is_granted
}

/// How far a claim has come that nothing is known against.
fn progress(claim: &PersistentVolumeClaim, pods: &[Pod]) -> Finding {
    let object = format!("pvc/{}", key(claim));
    let waiting =
        Vec::from_iter(pods.iter().filter(|pod| phase(pod) == "Pending").map(ResourceExt::name_any)).join(", ");
    let again = "look again in a few seconds";
    match (volume_of(claim), pods.len()) {
        (None, 0) => Finding::warning(
            &object,
            "it is not bound, and no pod uses it",
            "start its pod: under WaitForFirstConsumer, that decides the volume's node",
        ),
        (None, _) => Finding::warning(&object, "it is not bound yet", again),
        (Some(volume), 0) => {
            Finding::ok(&object, format!("it is bound to {volume}, and not mounted because no pod uses it"))
        }
        (Some(volume), _) if waiting.is_empty() => {
            Finding::ok(&object, format!("it is bound to {volume}, and mounted"))
        }
        (Some(_), _) => Finding::warning(
            &object,
            format!("it is bound, but {waiting} has not started"),
            format!("{again}, or describe the pod"),
        ),
    }
}

fn examine(cluster: &Snapshot, claim: &PersistentVolumeClaim, pods: &[Pod]) -> Vec<Finding> {
    let object = format!("pvc/{}", key(claim));
    let class = class_of(cluster, claim);
    let mut findings = complaints(cluster, claim);
    if volume_of(claim).is_none() && class.is_none() {
        let classes = Vec::from_iter(cluster.classes.iter().map(ResourceExt::name_any)).join(", ");
        let message = match class_name(claim) {
            "" => "it names no storage class, and the cluster has no default one".into(),
            name => format!("its storage class {name:?} does not exist"),
        };
        return vec![Finding::error(
            &object,
            message,
            format!("create the claim again with one of these as storageClassName: {classes}"),
        )];
    }
    if is_ours(cluster, claim) {
        findings.extend(causes(cluster, claim, pods).into_iter().filter(Finding::is_problem));
    } else {
        findings.push(Finding::ok(&object, "it is not Mountwright's, so only Events were looked at"));
    }
    if findings.iter().all(|finding| finding.severity != super::findings::Severity::Error) {
        findings.push(progress(claim, pods));
    }
    findings
}

/// The findings on what the claim depends on.
fn causes(cluster: &Snapshot, claim: &PersistentVolumeClaim, pods: &[Pod]) -> Vec<Finding> {
    let mut findings = checks::installation(cluster);
    let Some(volume_name) = volume_of(claim) else {
        findings.extend(class_of(cluster, claim).into_iter().flat_map(|class| causes_in_class(cluster, class)));
        return findings;
    };
    let object = format!("pvc/{}", key(claim));
    let volume = named(&cluster.volumes, volume_name).map(Volume::parse);
    let local = named(&cluster.locals, volume.as_ref().and_then(Volume::local_handle).unwrap_or(volume_name));
    if let Some(fault) = local.and_then(|local| local.fault()) {
        findings.push(Finding::reported(&object, fault, "check the node's kernel log"));
    }
    // We name no pool: one that is full, or has orphans, is no trouble to a volume that exists.
    let check_node = |node| checks::node(cluster, node, Some(""));
    if let Some(attributes) = volume.as_ref().and_then(Volume::local_attributes) {
        match named(&cluster.storage_nodes, attributes.node.as_str()) {
            Some(node) => findings.extend(check_node(node)),
            None => findings.push(checks::not_in_cluster(attributes.node.as_str(), "the volume")),
        }
    }
    // A ReadWriteMany volume's mounts go by the name of its PersistentVolume.
    let mut mounted = volume_name;
    if let Some(Volume { kind: Kind::Remote { filesystem, path, .. }, .. }) = &volume {
        mounted = filesystem;
        findings.extend(path.iter().flat_map(|directory| unsent_files(cluster, &object, filesystem, directory)));
    }
    for node in pods.iter().filter_map(|pod| named(&cluster.storage_nodes, node_of(pod)?)) {
        findings.extend(check_node(node));
        findings.extend(broken_mounts(node, &object, mounted));
    }
    findings
}

fn causes_in_class(cluster: &Snapshot, class: &StorageClass) -> Vec<Finding> {
    let mut findings = Vec::from_iter(checks::class(cluster, class));
    let parameters = Parameters::parse(&class.parameters.clone().unwrap_or_default()).ok();
    if let Some(pool) = parameters.and_then(|parameters| named(&cluster.pools, &parameters.pool)) {
        let name = pool.name_any();
        findings.extend(checks::pool(pool));
        let nodes = cluster.storage_nodes.iter().filter(|node| node.spec.pools.iter().any(|entry| entry.name == name));
        findings.extend(nodes.flat_map(|node| checks::node(cluster, node, Some(&name))));
    }
    findings
}

fn unsent_files(cluster: &Snapshot, object: &str, filesystem: &str, directory: &str) -> Vec<Finding> {
    let mut findings = Vec::new();
    for node in &cluster.storage_nodes {
        for files in node.unsent_files().filter(|files| files.filesystem == filesystem) {
            if let Some(example) = files.example_in(directory) {
                findings.push(Finding::reported(object, files.to_problem(&node.name_any(), Some(example)), ""));
            }
        }
    }
    findings
}

fn broken_mounts(node: &api::StorageNode, object: &str, filesystem: &str) -> Vec<Finding> {
    let finding = |grant: &api::node_remotes::RemoteClient| {
        let failing_repair = || {
            let failing = node.failing_repairs().into_iter().find(|failing| failing.of == grant.title())?;
            Some(Problem::new("MountRepairFailed", failing.problem))
        };
        let problem =
            grant.to_problem().or_else(|| node.report_on_client(&grant.name)?.to_problem()).or_else(failing_repair)?;
        let problem = problem.context(format!("{} does not work on node {}", grant.title(), node.name_any()));
        Some(Finding::reported(object, problem, "put that right, and the mount follows by itself"))
    };
    node.spec.remotes.iter().filter(|grant| grant.filesystem == filesystem).filter_map(finding).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::snapshot::tests::{bind, cluster, report};

    fn says(edit: impl FnOnce(&mut Value)) -> String {
        let cluster = cluster(|all| {
            all["claims"] = json!([{"metadata": {"namespace": "team", "name": "data", "uid": "1"}, "spec": {"storageClassName": "c"}, "status": {"phase": "Pending"}}]);
            edit(all);
        });
        Findings::new(examine(&cluster, &cluster.claims[0], &cluster.pending_pods)).findings.remove(0).message
    }

    #[test]
    fn the_first_finding_is_the_cause() {
        assert!(says(|_| {}).contains("no pod uses it"));
        assert!(says(|all| all["classes"] = json!([])).contains("\"c\" does not exist"));
        assert!(says(|all| report(all)["capacity"] = json!("0")).contains("is full"));
        assert!(says(|all| bind(all, "a", "gone")).contains("not in the cluster"));
        let bound_in_a_full_pool = |all: &mut Value| {
            bind(all, "a", "n");
            report(all)["capacity"] = json!("0");
        };
        assert!(says(bound_in_a_full_pool).contains("bound to a"));
    }
}
