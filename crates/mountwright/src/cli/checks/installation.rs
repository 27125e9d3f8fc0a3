//! Whether Mountwright is installed, may run, and has a leader.

use api::{builtin::is_running, names::DRIVER};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::cli::{
    findings::Finding,
    snapshot::{Snapshot, node_of},
    warnings::{self, Complaint},
};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// A leader renews every 2 s. The rest is for a clock that differs from the cluster's.
const STALE_LEASE: SignedDuration = SignedDuration::from_secs(60);

pub fn check(cluster: &Snapshot) -> Vec<Finding> {
    if cluster.drivers.is_empty() {
        let cure = "run helm install, which finds every volume as it was left";
        return vec![Finding::error(
            "cluster",
            format!("Mountwright is not installed: there is no CSIDriver {DRIVER}"),
            cure,
        )];
    }
    pod_security(cluster).into_iter().chain([leader(cluster)]).collect()
}

fn pod_security(cluster: &Snapshot) -> Option<Finding> {
    let namespace = cluster.own_namespace.as_ref()?;
    let name = namespace.name_any();
    let level = namespace.labels().get(ENFORCE);
    // The API server may have a default for namespaces with no label.
    let mut warnings = cluster.daemon_sets.iter().filter_map(|set| cluster.latest_warning_on(set));
    let is_refused = warnings.any(|event| warnings::parse(event) == Complaint::PodSecurity);
    let object = format!("namespace/{name}");
    Some(if level.map_or(is_refused, |level| level != "privileged") {
        let cure = format!("kubectl label --overwrite namespace {name} {ENFORCE}=privileged");
        Finding::error(&object, "Pod Security forbids new agents and helpers, which are privileged", cure)
    } else {
        Finding::ok(&object, "Pod Security does not stand in the way")
    })
}

fn leader(cluster: &Snapshot) -> Finding {
    let mut leases = cluster.leases.iter().filter_map(|lease| lease.spec.as_ref());
    let holder = leases.find_map(|lease| {
        let is_fresh = cluster.now.duration_since(lease.renew_time.as_ref()?.0) < STALE_LEASE;
        lease.holder_identity.as_ref().filter(|holder| is_fresh && !holder.is_empty())
    });
    if let Some(holder) = holder {
        return Finding::ok("controller", format!("{holder} leads"));
    }
    let message = "no controller leads, so no claim is served and no status is current";
    let namespace = cluster.own_namespace.as_ref().map_or("mountwright".into(), ResourceExt::name_any);
    match cluster.component("controller").find(|pod| !is_running(pod)) {
        Some(pod) => {
            Finding::error("controller", format!("{message}: {}", why_not_running(cluster, pod)), look_at(pod))
        }
        None => Finding::error(
            "controller",
            message,
            format!(
                "kubectl -n {namespace} logs deployment/mountwright-controller; it needs one replica, and this machine's clock must be right"
            ),
        ),
    }
}

pub(super) fn why_not_running(cluster: &Snapshot, pod: &Pod) -> String {
    let mut containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    let of_container = containers.find_map(|container| {
        let last_words =
            container.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.message.as_ref()?.lines().last());
        last_words.or_else(|| container.state.as_ref()?.waiting.as_ref()?.message.as_deref())
    });
    let otherwise = if node_of(pod).is_some() { "it has not started yet" } else { "it has no node yet" };
    of_container.or_else(|| cluster.latest_warning_on(pod)?.message.as_deref()).unwrap_or(otherwise).into()
}

pub(super) fn look_at(pod: &Pod) -> String {
    format!("kubectl -n {} describe pod {}", pod.namespace().unwrap_or_default(), pod.name_any())
}
