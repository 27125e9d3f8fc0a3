//! A node's mounts of remote filesystems and of ReadWriteMany volumes.

use api::{
    StorageNode,
    builtin::is_running,
    helper::CLIENT_LABEL,
    node_remotes::{RemoteClient, reason},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::installation::{pod_security, why_not_running};
use crate::cli::{
    cluster::{Cluster, kubectl, node_of},
    findings::Finding,
};

pub(super) fn all(cluster: &Cluster, node: &StorageNode) -> Vec<Finding> {
    let object = format!("node/{}", node.name_any());
    let mut findings = Vec::from_iter(node.spec.remotes.iter().filter_map(|grant| check(cluster, node, grant, None)));
    let is_of_another_driver = |of: &String| node.spec.remotes.iter().all(|grant| grant.title() != *of);
    for failing in node
        .status
        .iter()
        .flat_map(|status| &status.repairs.failing)
        .filter(|failing| is_of_another_driver(&failing.of))
    {
        let message = format!("pods have dead mounts of {}: {}", failing.of, failing.problem);
        let cure = "delete the pods that `kubectl get events -A --field-selector=reason=MountRepairFailed` lists";
        findings.push(Finding::error(&object, message, cure));
    }
    for files in node.unsent_files() {
        findings.push(Finding::reported(&object, files.to_problem(&node.name_any(), files.example_in("")), ""));
    }
    for grant in &node.spec.remotes {
        for file in node.lost_files(grant) {
            let problem = file.to_problem(&node.name_any(), file.path.as_ref()).context(grant.title());
            findings.push(Finding::reported(&object, problem, ""));
        }
        if let Some(obstacle) = node.report_on_client(&grant.name).and_then(|report| report.handover.as_ref()) {
            let message = format!("a new client of {} waits, because {obstacle}", grant.title());
            let cure = "it takes over by itself once nothing is written; to hurry that, restart the pods that write";
            findings.push(Finding::warning(&object, message, cure));
        }
    }
    findings
}

/// Nothing, unless pods feel a fault of this mount. With a `volume`, only its pods count.
pub fn check(cluster: &Cluster, node: &StorageNode, grant: &RemoteClient, volume: Option<&str>) -> Option<Finding> {
    let name = node.name_any();
    let mut problem = node.fault_for(grant, volume)?;
    let helper = helper_of(cluster, node, grant);
    if let Some(helper) = helper.filter(|helper| problem.reason == reason::DEAD && !is_running(helper)) {
        problem.cause += &format!(". Its helper pod does not run: {}", why_not_running(cluster, helper));
    }
    let evidence = match helper {
        Some(pod) if is_running(pod) => format!(
            "`{0} logs {1}` has the helper's log, and `{0} delete pod {1}` makes an edit of the filesystem count",
            kubectl(pod),
            pod.name_any()
        ),
        Some(pod) => format!("`{} describe pod {}` shows the helper", kubectl(pod), pod.name_any()),
        None => format!("`kubectl get storagenode {name} -o yaml` shows the mount"),
    };
    let settings = format!("correct what that names, as with `kubectl edit remotefilesystem {}`", grant.filesystem);
    let exemption =
        pod_security(cluster).and_then(|found| found.cure).filter(|_| helper.is_none() && grant.problem.is_some());
    let mut parts =
        Vec::from_iter(problem.cure.clone().or(exemption).or((!grant.is_shared_volume()).then_some(settings)));
    let kernel = node.status.as_ref().map_or("", |status| &status.machine.kernel);
    if grant.is_shared_volume() && problem.reason == reason::BACKEND_SLOW && may_keep_an_old_address(kernel) {
        parts.push("under Cilium without kube-proxy, this kernel may keep the server's old address: stop all of the volume's pods on the node".into());
    }
    parts.push(evidence);
    Some(Finding::error(
        &format!("node/{name}"),
        format!("{} does not work: {}", grant.title(), problem.cause),
        parts.join("; "),
    ))
}

/// A FUSE client's helper on this node, or the NFS server of a ReadWriteMany volume wherever that is.
pub fn helper_of<'a>(cluster: &'a Cluster, node: &StorageNode, grant: &RemoteClient) -> Option<&'a Pod> {
    let exports =
        cluster.storage_nodes.iter().flat_map(|home| home.spec.exports.iter().map(move |export| (home, export)));
    let mut servers = exports
        .filter(|(_, export)| grant.is_shared_volume() && export.volume == grant.filesystem && export.path == "/");
    let (home, client) = servers.next().map_or((node, &grant.name), |(home, export)| (home, &export.name));
    let helpers = cluster.component("helper").filter(|pod| node_of(pod) == home.metadata.name.as_deref());
    helpers
        .filter(|pod| pod.labels().get(CLIENT_LABEL) == Some(client))
        .min_by_key(|pod| pod.metadata.deletion_timestamp.is_some())
}

/// Before Linux 6.6 and its backports, a load balancer in the socket layer overwrites the address that NFS keeps.
fn may_keep_an_old_address(kernel: &str) -> bool {
    let mut numbers = kernel.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    numbers.next().zip(numbers.next()).is_some_and(|version| version < (6, 6))
}

/// Nothing, unless the mount needs a kernel module that the node lacks.
pub fn missing_module(node: &StorageNode, grant: &RemoteClient) -> Option<Finding> {
    let module = match &grant.kernel {
        None if !grant.is_shared_volume() => "fuse",
        Some(mount) if mount.kind.starts_with("nfs") => "nfsv4",
        _ => return None,
    };
    // A module may have been loaded since the agent started.
    let is_mounted = node.report_on_client(&grant.name).is_some_and(|report| report.serving);
    let is_lacking = node.status.as_ref()?.machine.lacks.iter().any(|name| name == module);
    let message = format!("it lacks the kernel module {module}, which {} needs", grant.title());
    let cure = format!("on the node, run `modprobe {module}`, after installing the kernel's extra modules if need be");
    (is_lacking && !is_mounted).then(|| Finding::error(&format!("node/{}", node.name_any()), message, cure))
}
