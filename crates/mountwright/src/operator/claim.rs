//! Why one claim is not bound or not mounted: first what Kubernetes says of it and of its pods, then the
//! state of all that it depends on.

use anyhow::{Context, Result};
use api::{
    builtin::{claims_of, has_ended, phase},
    names::DRIVER,
    parameters::Parameters,
    remote_filesystem::FILESYSTEM,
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
    snapshot::{Snapshot, key, named, node_of, our_source, place_of, volume_of},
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
            findings.extend(findings.is_empty().then(|| progress(&claim, &pods)));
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

/// By the words of the scheduler's volume plug-ins.
fn is_about_storage(why: &str) -> bool {
    ["volume", "free storage"].iter().any(|word| why.to_lowercase().contains(word))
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
    class_of(cluster, claim).is_some_and(|class| class.provisioner == DRIVER)
        || volume_of(claim).is_some_and(|name| {
            named(&cluster.locals, name).is_some() || named(&cluster.volumes, name).and_then(our_source).is_some()
        })
}

/// What is visibly wrong with the claim, if it is ours.
pub fn symptoms(cluster: &Snapshot, claim: &PersistentVolumeClaim) -> Vec<Finding> {
    let found = complaints(cluster, claim);
    if !found.is_empty() && is_ours(cluster, claim) { found } else { Vec::new() }
}

fn complaints(cluster: &Snapshot, claim: &PersistentVolumeClaim) -> Vec<Finding> {
    let (object, status) = (format!("pvc/{}", key(claim)), claim.status.clone().unwrap_or_default());
    let more = format!(
        "`mountwright doctor -n {} pvc/{}` checks all that it depends on",
        claim.namespace().unwrap_or_default(),
        claim.name_any()
    );
    let mut findings = Vec::new();
    match (status.phase.as_deref(), cluster.warning_on(claim).and_then(|event| event.message.as_ref())) {
        (Some("Lost"), _) => {
            let cure =
                "if its data is among `mountwright orphans`, run `mountwright recover`; otherwise delete the claim";
            findings.push(Finding::error(&object, "its PersistentVolume is gone", cure));
        }
        (Some("Pending"), Some(why)) => {
            findings.push(Finding::reported(&object, &format!("it is not bound: {why}"), &more))
        }
        _ => {}
    }
    let stuck = status.conditions.iter().flatten().find(|condition| condition.type_ == "ControllerResizeError");
    findings.extend(
        stuck.and_then(|stuck| Some(Finding::reported(&object, stuck.message.as_ref()?, "make room, or ask for less"))),
    );
    for pod in cluster.pending_pods.iter().filter(|pod| uses(pod, claim)) {
        let Some(event) = cluster.warning_on(pod) else { continue };
        let (name, why) = (pod.name_any(), event.message.as_deref().unwrap_or_default());
        match event.reason.as_deref() {
            Some("FailedMount" | "FailedMapVolume")
                if !has_its_volumes(pod) && volume_of(claim).is_some_and(|volume| why.contains(volume)) =>
            {
                findings.push(Finding::reported(&object, &format!("pod {name} cannot mount it: {why}"), &more));
            }
            Some("FailedScheduling") if findings.is_empty() && node_of(pod).is_none() && is_about_storage(why) => {
                let cure = "a pod runs only where its local volumes are, or fit: make room there, or lift what keeps it off that node";
                findings.push(Finding::error(&object, format!("pod {name} has no node: {why}"), cure));
            }
            _ => {}
        }
    }
    findings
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
    let (object, class) = (format!("pvc/{}", key(claim)), class_of(cluster, claim));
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
    let on_node = |name: &str, pool: &str| {
        named(&cluster.storage_nodes, name).map(|node| checks::node(cluster, node, Some(pool)))
    };
    let Some(volume) = volume_of(claim) else {
        let class = class_of(cluster, claim);
        findings.extend(class.and_then(|class| checks::class(cluster, class)));
        let parameters = class.and_then(|class| Parameters::parse(&class.parameters.clone().unwrap_or_default()).ok());
        if let Some(pool) = parameters.and_then(|parameters| named(&cluster.pools, &parameters.pool)) {
            findings.extend(checks::pool(pool));
            let nodes = cluster
                .storage_nodes
                .iter()
                .filter(|node| node.spec.pools.iter().any(|place| place.name == pool.name_any()));
            findings.extend(nodes.flat_map(|node| checks::node(cluster, node, Some(&pool.name_any()))));
        }
        return findings;
    };
    let (volume, object) = (named(&cluster.volumes, volume), format!("pvc/{}", key(claim)));
    let source = volume.and_then(our_source);
    let local = named(&cluster.locals, source.map_or(volume_of(claim).unwrap_or_default(), |csi| &csi.volume_handle));
    findings.extend(
        local.and_then(|local| Some(Finding::reported(&object, local.ailment()?, "check the node's kernel log"))),
    );
    if let Some(place) = volume.and_then(place_of) {
        // A pool that is full, or has orphans, is no trouble to a volume that exists.
        findings.extend(
            on_node(place.node.as_str(), "")
                .unwrap_or_else(|| vec![checks::not_in_cluster(place.node.as_str(), "the volume")]),
        );
    }
    let filesystem = source
        .and_then(|csi| csi.volume_attributes.as_ref()?.get(FILESYSTEM))
        .cloned()
        .or(volume.map(ResourceExt::name_any));
    let directory = source.and_then(|csi| api::remote_filesystem::directory_in(csi.volume_attributes.as_ref()?).ok());
    for node in &cluster.storage_nodes {
        for files in node.unsent_files().filter(|files| Some(&files.filesystem) == filesystem.as_ref()) {
            if let Some(example) = directory.as_ref().and_then(|directory| files.example_in(directory)) {
                let (cause, cure) = files.describe(&node.name_any(), Some(example));
                findings.push(Finding::error(&object, cause, cure));
            }
        }
    }
    for node in pods.iter().filter_map(|pod| named(&cluster.storage_nodes, node_of(pod)?)) {
        findings.extend(on_node(&node.name_any(), "").into_iter().flatten());
        for grant in node.spec.remotes.iter().filter(|grant| Some(&grant.filesystem) == filesystem.as_ref()) {
            let failing = || {
                node.failing_repairs()
                    .into_iter()
                    .find(|failing| failing.of == grant.title())
                    .map(|failing| failing.problem)
            };
            let problem =
                grant.problem.clone().or_else(|| node.report_on_client(&grant.name)?.problem.clone()).or_else(failing);
            let message = problem
                .map(|problem| format!("{} does not work on node {}: {problem}", grant.title(), node.name_any()));
            findings.extend(message.map(|message| {
                Finding::reported(&object, &message, "put that right, and the mount follows by itself")
            }));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::operator::snapshot::tests::{bind, cluster, report};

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
