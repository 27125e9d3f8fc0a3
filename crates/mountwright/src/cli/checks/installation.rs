//! Whether Mountwright is installed, may run, and has a leader and a standby.

use api::{builtin::is_running, distribution::Distribution, names::DRIVER};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::cli::{
    cluster::{Cluster, kubectl, node_of},
    findings::Finding,
    warnings::{self, Complaint},
};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// A leader renews every 2 s. The rest is for a clock that differs from the cluster's.
const STALE_LEASE: SignedDuration = SignedDuration::from_secs(60);
const LEASE_DURATION: SignedDuration = SignedDuration::from_secs(15);

pub fn check(cluster: &Cluster) -> Vec<Finding> {
    let of_pods = [pod_security(cluster), refused_agents(cluster), standby(cluster)];
    of_pods.into_iter().flatten().chain(controller(cluster)).collect()
}

/// Nothing, if it is.
pub fn installed(cluster: &Cluster) -> Option<Finding> {
    let message = format!(
        "Mountwright is not installed: there is no CSIDriver {DRIVER}. No pod with one of its volumes can start or finish stopping"
    );
    let cure =
        "`helm install mountwright CHART -n mountwright --create-namespace`, which finds every volume as it was left";
    cluster.drivers.is_empty().then(|| Finding::error("cluster", message, cure))
}

pub fn controller(cluster: &Cluster) -> Option<Finding> {
    installed(cluster).or_else(|| Some(leader(cluster)))
}

pub(super) fn pod_security(cluster: &Cluster) -> Option<Finding> {
    let namespace = cluster.own_namespace.as_ref()?;
    let name = namespace.name_any();
    let level = namespace.labels().get(ENFORCE);
    // The API server may have a default for namespaces with no label.
    let mut warnings = cluster.daemon_sets.iter().filter_map(|set| cluster.latest_warning_on(set));
    let is_refused = warnings.any(|event| warnings::parse(event) == Complaint::PodSecurity);
    let object = format!("namespace/{name}");
    Some(if level.map_or(is_refused, |level| level != "privileged") {
        let cure = format!("`kubectl label --overwrite namespace {name} {ENFORCE}=privileged`");
        Finding::error(&object, "Pod Security forbids new agents and helpers, which are privileged", cure)
    } else {
        Finding::ok(&object, "Pod Security does not stand in the way")
    })
}

/// Why the API server takes no pod from the agents' DaemonSet, while one is missing.
pub(super) fn refused_agents(cluster: &Cluster) -> Option<Finding> {
    let set = cluster.daemon_sets.first()?;
    let is_short = set
        .status
        .as_ref()
        .is_none_or(|status| status.current_number_scheduled < status.desired_number_scheduled.max(1));
    let event = cluster.latest_warning_on(set).filter(|_| is_short)?;
    let cure = match warnings::parse(event) {
        Complaint::PodSecurity => return pod_security(cluster).filter(Finding::is_problem),
        Complaint::SecurityContextConstraints => cluster.helm_set("distribution=openshift"),
        Complaint::CriticalPodsNeedQuota => cluster.helm_set("criticalPodsQuota=true"),
        _ => format!("exempt namespace {} from the policy that this names", cluster.home()),
    };
    let message = format!("its pods are refused: {}", event.message.as_deref().unwrap_or_default());
    Some(Finding::error(&format!("daemonset/{}", set.name_any()), message, cure))
}

fn leader(cluster: &Cluster) -> Finding {
    let lease = cluster.leases.iter().find_map(|lease| lease.spec.as_ref());
    let renewed = lease.and_then(|lease| lease.renew_time.as_ref());
    let holder = lease.and_then(|lease| lease.holder_identity.as_ref()).filter(|holder| !holder.is_empty());
    let pods = Vec::from_iter(cluster.component("controller"));
    let is_lost = |pod: &&Pod| node_of(pod).is_some_and(|node| cluster.is_up(node) != Some(true));
    let holder_is_lost = pods.iter().filter(|pod| Some(&pod.name_any()) == holder).any(is_lost);
    // A container outlives its kubelet, and may go on leading.
    let patience = if holder_is_lost { LEASE_DURATION } else { STALE_LEASE };
    if let Some(holder) = holder.filter(|_| renewed.is_some_and(|at| cluster.now.duration_since(at.0) < patience)) {
        return Finding::ok("controller", format!("{holder} leads"));
    }
    let error = |why: &str, cure: String| {
        Finding::error(
            "controller",
            format!("no controller leads, so no claim is served and no status is current: {why}"),
            cure,
        )
    };
    let deployment = format!("kubectl -n {} scale deployment/mountwright-controller --replicas=2", cluster.home());
    if let Some(pod) = pods.iter().find(|pod| !is_running(pod) && !is_lost(pod)) {
        error(&why_not_running(cluster, pod), look_at(pod))
    } else if let Some(pod) = pods.first().filter(|_| pods.iter().all(is_lost)) {
        let why = format!("it was on node {}, which is not Ready", node_of(pod).unwrap_or_default());
        error(
            &why,
            format!(
                "`{} delete pod {} --wait=false`, and another starts on a healthy node",
                kubectl(*pod),
                pod.name_any()
            ),
        )
    } else if holder_is_lost {
        error(
            "the leader's node is not Ready, and the standby has not taken over",
            format!("`{}` shows why", cluster.controller_logs()),
        )
    } else if pods.is_empty() {
        error("it has no pod", format!("`{deployment}`"))
    } else {
        let cure =
            format!("`{}` shows why; if it says that it leads, set this machine's clock", cluster.controller_logs());
        error("its pod runs, but has not renewed the Lease for a minute", cure)
    }
}

/// The replicas of a cluster that began with one node stay on that node.
fn standby(cluster: &Cluster) -> Option<Finding> {
    let pods = Vec::from_iter(
        cluster.component("controller").filter(|pod| is_running(pod) && pod.metadata.deletion_timestamp.is_none()),
    );
    let [first, _, ..] = pods[..] else { return None };
    let node = node_of(first).filter(|node| pods.iter().all(|pod| node_of(pod) == Some(node)))?;
    let spec = first.spec.as_ref().filter(|spec| spec.affinity.is_none())?;
    let would_do = |other: &&Node| {
        let is_tainted =
            other.spec.iter().flat_map(|spec| &spec.taints).flatten().any(|taint| taint.effect != "PreferNoSchedule");
        let is_selected =
            spec.node_selector.iter().flatten().all(|(key, value)| other.labels().get(key) == Some(value));
        other.name_any() != node && !is_tainted && is_selected
    };
    let other = cluster.nodes.iter().find(would_do)?.name_any();
    let message = format!(
        "all its pods are on node {node}, so new claims would wait a minute or more if that died. {other} could have one"
    );
    Some(Finding::warning(
        "controller",
        message,
        format!("`{} rollout restart deployment/mountwright-controller`", kubectl(first)),
    ))
}

/// The value for the chart's `distribution` that a node with no agent calls for.
pub(super) fn distribution_of(cluster: &Cluster, node: &str) -> Option<Distribution> {
    Distribution::of(crate::cli::cluster::named(&cluster.nodes, node)?)
}

pub(super) fn why_not_running(cluster: &Cluster, pod: &Pod) -> String {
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
    format!("supply what that names; `{} describe pod {}` shows more", kubectl(pod), pod.name_any())
}
