//! A node's agent, its kernel and its pools.

use std::collections::BTreeMap;

use api::{
    StorageNode,
    builtin::is_running,
    condition,
    local_volume::{Filesystem, Location},
    names::DRIVER,
    node_fit::{self, Obstacle},
    storage_node::{Machine, PoolReport, reason},
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    installation::{distribution_of, look_at, refused_agents, why_not_running},
    mounts,
};
use crate::cli::{
    cluster::{Cluster, PoolUse, attributes_of, kubectl, named},
    findings::Finding,
    output::{count, size},
    snapshots::{self, Linked},
};

/// As in the chart's alerts.
pub const NEARLY_FULL_PERCENT: u64 = 90;
const THIN_NEARLY_FULL_PERCENT: u32 = 70;

/// With `pool`, only that one of its pools is looked at.
pub fn check(cluster: &Cluster, node: &StorageNode, pool: Option<&str>) -> Vec<Finding> {
    let name = node.name_any();
    let object = format!("node/{name}");
    let has_work = !node.spec.pools.is_empty() || !node.spec.remotes.is_empty() || !node.spec.directories.is_empty();
    let has_volumes = cluster.locals.iter().any(|local| local.spec.node.as_str() == name);
    let has_snapshots = cluster.local_snapshots.iter().any(|local| local.spec.node.as_str() == name);
    if !has_work && !has_volumes && !has_snapshots && cluster.agent_on(&name).is_none() {
        return Vec::new();
    }
    // What an absent agent once reported may no longer hold.
    if let Some(finding) = agent(cluster, node) {
        return vec![finding];
    }
    let mut findings =
        node.status.as_ref().map(|status| machine(cluster, node, &status.machine, &object)).unwrap_or_default();
    for report in node.pool_reports().iter().filter(|report| pool.is_none_or(|pool| report.name == pool)) {
        findings.extend(storage(&cluster.pool_use(node, report), &object));
    }
    if pool.is_none() {
        findings.extend(node.spec.remotes.iter().filter_map(|grant| mounts::missing_module(node, grant)));
        findings.extend(mounts::all(cluster, node));
    }
    findings
}

/// Nothing, if the node is up and its agent serves kubelet.
pub fn agent(cluster: &Cluster, node: &StorageNode) -> Option<Finding> {
    let name = node.name_any();
    let error = |message: &str, cure: String| Some(Finding::error(&format!("node/{name}"), message, cure));
    if cluster.is_up(&name) != Some(true) {
        let cure = format!("bring it back or, if it is gone for good, run `kubectl mountwright node forget {name}`");
        return error("it is not Ready, so its volumes cannot be used", cure);
    }
    let pod = cluster.agent_on(&name);
    if let Some(pod) = pod.filter(|pod| !is_running(pod)) {
        return error(&format!("its agent does not run: {}", why_not_running(cluster, pod)), look_at(pod));
    }
    let restart = pod.map_or("restart its agent".into(), |pod| {
        format!("`{} delete pod {}`, to restart its agent", kubectl(pod), pod.name_any())
    });
    let mut drivers = named(&cluster.registrations, &name).into_iter().flat_map(|found| &found.spec.drivers);
    let is_registered = drivers.any(|driver| driver.name == DRIVER);
    // An agent that runs as a plain process has no pod.
    let ready = condition::ready(node.conditions())
        .filter(|ready| ready.reason != reason::STOPPED && (pod.is_some() || is_registered));
    match (ready, pod) {
        (None, Some(pod)) => error(
            "its agent runs, but has not reported",
            format!("`{} logs {}` shows why", kubectl(pod), pod.name_any()),
        ),
        (None, None) => refused_agents(cluster).or_else(|| {
            let (why, setting) = match what_keeps_the_agent_from(cluster, &name) {
                Some(obstacle) if obstacle.is_the_nodes => {
                    (format!(": the node {}", obstacle.what), "'agent.tolerations[0].operator=Exists'")
                }
                Some(obstacle) => (format!(": the node {}", obstacle.what), "agent.nodeSelector=null"),
                None => (String::new(), "agent.nodeSelector=null"),
            };
            let cure = format!(
                "let the chart's agent.nodeSelector and agent.tolerations cover it, as with {}",
                cluster.helm_set(setting)
            );
            error(&format!("no agent runs there, so no pod there can mount or unmount a volume{why}"), cure)
        }),
        (Some(ready), _) if ready.reason == reason::NOT_REGISTERED => {
            Some(Finding::reported(&format!("node/{name}"), ready.to_problem(), restart))
        }
        _ if !is_registered => error("its CSINode does not list the driver", restart),
        _ => None,
    }
}

fn what_keeps_the_agent_from(cluster: &Cluster, node: &str) -> Option<Obstacle> {
    let template = &cluster.daemon_sets.first()?.spec.as_ref()?.template;
    let agent = Pod { spec: template.spec.clone(), ..Pod::default() };
    node_fit::obstacle(&agent, named(&cluster.nodes, node)?)
}

fn machine(cluster: &Cluster, node: &StorageNode, machine: &Machine, object: &str) -> Vec<Finding> {
    if machine.version.is_empty() {
        return vec![Finding::ok(object, "kubelet has accepted the driver")];
    }
    let has_files = || node.spec.pools.iter().map(|pool| matches!(pool.location, Location::Directory(_)));
    let lack = |name: &String| {
        let (use_, is_needed, cure) = match name.as_str() {
            "loop" => ("file pools", has_files().any(|files| files), "on the node, run `modprobe loop`"),
            "lvm" => ("LVM pools", has_files().any(|files| !files), "install lvm2 where the agent runs"),
            // Each mount that needs one of these has a finding of its own.
            "fuse" => ("FUSE clients", false, ""),
            "nfsv4" => ("NFS mounts and ReadWriteMany claims", false, ""),
            _ => ("new volumes", !node.spec.pools.is_empty(), "install e2fsprogs and xfsprogs where the agent runs"),
        };
        if is_needed {
            let message = format!("it lacks {name}, which its {use_} need");
            Finding::error(object, message, format!("{cure}, then restart the agent"))
        } else {
            Finding::ok(object, format!("it lacks {name}, which only {use_} need"))
        }
    };
    let found = Some(machine.distribution.clone()).filter(|name| !name.is_empty());
    let found = found.or_else(|| distribution_of(cluster, &node.name_any()).map(|known| known.name().into()));
    let is_mistaken = |found: &String| !machine.installed_for.is_empty() && *found != machine.installed_for;
    let distribution = found.filter(is_mistaken).map(|found| {
        let message = format!("it runs {found}, but the chart was installed for {}", machine.installed_for);
        Finding::warning(object, message, cluster.helm_set(&format!("distribution={found}")))
    });
    let method = match (machine.callers_wait, machine.swaps_beneath) {
        (true, true) => "a repair swaps mounts while callers wait",
        (false, true) => "a repair swaps mounts, and calls fail meanwhile",
        (_, false) => "a repair mounts on top of the dead mount, and calls fail meanwhile",
    };
    let summary = format!("kubelet has accepted agent {}. On Linux {}, {method}", machine.version, machine.kernel);
    std::iter::once(Finding::ok(object, summary)).chain(machine.lacks.iter().map(lack)).chain(distribution).collect()
}

/// Nothing, if the location can take new volumes.
pub fn pool_fault(node: &StorageNode, report: &PoolReport) -> Option<Finding> {
    let name = node.name_any();
    let problem = report.to_problem()?.context(format!("pool {}", report.name));
    Some(Finding::reported(&format!("node/{name}"), problem, format!("`dmesg` on node {name} shows the disk's errors")))
}

fn storage(&PoolUse { node, report, used, .. }: &PoolUse<'_>, object: &str) -> Vec<Finding> {
    let pool = &report.name;
    let free = report.capacity - used;
    let mut findings = Vec::new();
    let more_space = match report.location {
        Location::Directory(_) => "free space on that disk, or raise the pool's limit or lower its reserve",
        Location::ThinPool(_) => "enlarge the thin pool with lvextend, or raise the pool's overcommitPercent",
        _ => "add a disk with vgextend, or to the pool's devices",
    };
    let what = if report.snapshot_size.0 > 0 { "claims or snapshots" } else { "claims" };
    let more_space = &format!("delete {what}, or {more_space} with `kubectl edit storagepool {pool}`");
    let fill = format!("{} of {} are taken in {}", size(used), size(report.capacity), report.location);
    let thin = report.thin.iter().flat_map(|thin| {
        [("data", thin.data_percent, "lvextend"), ("metadata", thin.metadata_percent, "lvextend --poolmetadatasize")]
    });
    findings.push(if let Some(finding) = pool_fault(node, report) {
        finding
    } else if free < Filesystem::default().minimum_size() {
        Finding::error(object, format!("pool {pool} is full: {fill}"), more_space)
    } else if used.0 > report.capacity.0 / 100 * NEARLY_FULL_PERCENT {
        Finding::warning(object, format!("pool {pool} is nearly full: {fill}"), more_space)
    } else if let Some((part, percent, command)) =
        thin.into_iter().find(|(_, percent, _)| *percent >= THIN_NEARLY_FULL_PERCENT)
    {
        let message = format!("pool {pool}: {} has used {percent}% of its {part} space", report.location);
        Finding::warning(object, message, format!("enlarge it with {command}"))
    } else {
        Finding::ok(object, format!("pool {pool} works: {fill}"))
    });
    if report.orphan_count > 0 {
        let message = format!(
            "pool {pool} has {} of {}",
            count(report.orphan_count as usize, "orphan"),
            size(report.orphan_size)
        );
        findings.push(Finding::warning(
            object,
            message,
            "list them with `kubectl mountwright orphans`, then `kubectl mountwright recover` or erase them",
        ));
    }
    findings
}

/// The nodes that PersistentVolumes or snapshots name, and that are not in the cluster.
pub(super) fn departed(cluster: &Cluster) -> Vec<Finding> {
    let mut held: BTreeMap<String, (usize, usize)> = BTreeMap::new();
    for attributes in cluster.volumes.iter().filter_map(attributes_of) {
        held.entry(attributes.node.0).or_default().0 += 1;
    }
    for node in snapshots::all(cluster).iter().filter_map(Linked::node) {
        held.entry(node).or_default().1 += 1;
    }
    let describe = |numbers| match numbers {
        (volumes, 0) => count(volumes, "volume"),
        (0, snapshots) => count(snapshots, "snapshot"),
        (volumes, snapshots) => format!("{} and {}", count(volumes, "volume"), count(snapshots, "snapshot")),
    };
    let gone = held.into_iter().filter(|(node, _)| cluster.is_up(node).is_none());
    gone.map(|(node, numbers)| not_in_cluster(&node, &describe(numbers))).collect()
}

pub fn not_in_cluster(node: &str, holds: &str) -> Finding {
    let cure = format!(
        "let it join again; if it has a new name, run `kubectl mountwright recover`; if it is gone for good, `kubectl mountwright node forget {node}`"
    );
    Finding::error(&format!("node/{node}"), format!("it holds {holds}, and is not in the cluster"), cure)
}
