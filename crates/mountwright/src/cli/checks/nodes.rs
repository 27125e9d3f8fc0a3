//! A node's agent, its kernel, its pools and its mounts.

use std::collections::BTreeMap;

use api::{
    StorageNode,
    builtin::is_running,
    condition,
    local_volume::{Filesystem, Location},
    names::DRIVER,
    storage_node::{Machine, reason},
};
use kube::ResourceExt;

use super::installation::{look_at, why_not_running};
use crate::cli::{
    findings::Finding,
    output::{count, size},
    snapshot::{PoolUse, Snapshot, attributes_of, named},
    warnings::{self, Complaint},
};

/// As in the chart's alerts.
pub const NEARLY_FULL_PERCENT: u64 = 90;
const THIN_NEARLY_FULL_PERCENT: u32 = 70;

/// With `pool`, only that one of its pools is looked at.
pub fn check(cluster: &Snapshot, node: &StorageNode, pool: Option<&str>) -> Vec<Finding> {
    let name = node.name_any();
    let object = format!("node/{name}");
    let has_work = !node.spec.pools.is_empty() || !node.spec.remotes.is_empty() || !node.spec.directories.is_empty();
    let has_volumes = cluster.locals.iter().any(|local| local.spec.node.as_str() == name);
    if !has_work && !has_volumes && cluster.agent_on(&name).is_none() {
        return Vec::new();
    }
    // What an absent agent once reported may no longer hold.
    if let Some(finding) = agent(cluster, node, &object) {
        return vec![finding];
    }
    let mut findings = node.status.as_ref().map(|status| machine(node, &status.machine, &object)).unwrap_or_default();
    let is_wanted =
        |found: &PoolUse<'_>| found.node.name_any() == name && pool.is_none_or(|pool| found.report.name == pool);
    findings.extend(cluster.pool_uses().filter(is_wanted).flat_map(|found| storage(&found, &object)));
    if pool.is_none() {
        findings.extend(mounts(node, &object));
    }
    findings
}

fn mounts(node: &StorageNode, object: &str) -> Vec<Finding> {
    let mut findings = Vec::new();
    for failing in node.failing_repairs() {
        let message = format!("pods have dead mounts of {}: {}", failing.of, failing.problem);
        findings.push(Finding::error(
            object,
            message,
            "put that right, and the repair goes on by itself; or restart those pods",
        ));
    }
    for files in node.unsent_files() {
        findings.push(Finding::reported(object, files.to_problem(&node.name_any(), files.example_in("")), ""));
    }
    for grant in &node.spec.remotes {
        if let Some(obstacle) = node.report_on_client(&grant.name).and_then(|report| report.handover.as_ref()) {
            let message = format!("a new client of {} waits, because {obstacle}", grant.title());
            let cure = "it takes over by itself once nothing is written; to hurry that, restart the pods that write";
            findings.push(Finding::warning(object, message, cure));
        }
    }
    findings
}

fn agent(cluster: &Snapshot, node: &StorageNode, object: &str) -> Option<Finding> {
    let name = node.name_any();
    let ready = condition::ready(node.conditions());
    if cluster.is_up(&name) != Some(true) {
        let cure = format!("bring it back or, if it is gone for good, run `mountwright node forget {name}`");
        return Some(Finding::error(object, "it is not Ready, so its volumes cannot be used", cure));
    }
    if let Some(pod) = cluster.agent_on(&name).filter(|pod| !is_running(pod)) {
        let why = why_not_running(cluster, pod);
        let complaint = cluster.latest_warning_on(pod).map(warnings::parse);
        return Some(if complaint == Some(Complaint::Mount { volume: "kubelet" }) {
            let cure =
                "set the chart's kubeletDir to kubelet's --root-dir; on the node, `findmnt | grep /pods/` shows it";
            Finding::error(object, format!("its agent cannot start, because kubeletDir is not there: {why}"), cure)
        } else {
            Finding::error(object, format!("its agent does not run: {why}"), look_at(pod))
        });
    }
    let mut drivers = named(&cluster.registrations, &name).into_iter().flat_map(|found| &found.spec.drivers);
    let restart = "restart the agent, by deleting its pod";
    match ready.filter(|ready| ready.reason != reason::STOPPED) {
        None => {
            let cure = "let the chart's agent.nodeSelector and agent.tolerations cover it, or keep the pools off it; a new agent reports within seconds";
            Some(Finding::error(object, "no agent reports from it", cure))
        }
        Some(ready) if ready.reason == reason::NOT_REGISTERED => {
            Some(Finding::reported(object, ready.to_problem(), restart))
        }
        Some(_) if !drivers.any(|driver| driver.name == DRIVER) => {
            Some(Finding::error(object, "its CSINode does not list the driver", restart))
        }
        Some(_) => None,
    }
}

fn machine(node: &StorageNode, machine: &Machine, object: &str) -> Vec<Finding> {
    if machine.version.is_empty() {
        return vec![Finding::ok(object, "kubelet has accepted the driver")];
    }
    let has_files = || node.spec.pools.iter().map(|pool| matches!(pool.location, Location::Directory(_)));
    // A module may have been loaded since the agent started.
    let unmounted = || {
        node.spec.remotes.iter().filter(|grant| node.report_on_client(&grant.name).is_none_or(|report| !report.serving))
    };
    let is_needed = |name: &str| match name {
        "loop" => has_files().any(|files| files),
        "lvm" => has_files().any(|files| !files),
        "fuse" => unmounted().any(|grant| grant.kernel.is_none()),
        "nfsv4" => unmounted().flat_map(|grant| &grant.kernel).any(|mount| mount.kind.starts_with("nfs")),
        _ => !node.spec.pools.is_empty(),
    };
    let lack = |name: &String| {
        let (use_, cure) = match name.as_str() {
            "loop" => ("file pools", "modprobe loop"),
            "fuse" => ("FUSE clients", "modprobe fuse"),
            "nfsv4" => ("NFS mounts and ReadWriteMany claims", "install the kernel's modules"),
            "lvm" => ("LVM pools", "install lvm2 where the agent runs"),
            _ => ("new volumes", "install e2fsprogs and xfsprogs where the agent runs"),
        };
        if is_needed(name) {
            Finding::error(
                object,
                format!("it lacks {name}, which its {use_} need"),
                format!("{cure}, then restart the agent"),
            )
        } else {
            Finding::ok(object, format!("it lacks {name}, which only {use_} would need"))
        }
    };
    let method = match (machine.callers_wait, machine.swaps_beneath) {
        (true, true) => "a repair swaps mounts while callers wait",
        (false, true) => "a repair swaps mounts, and calls fail meanwhile",
        (_, false) => "a repair mounts on top of the dead mount, and calls fail meanwhile",
    };
    let summary = format!("kubelet has accepted agent {}. On Linux {}, {method}", machine.version, machine.kernel);
    std::iter::once(Finding::ok(object, summary)).chain(machine.lacks.iter().map(lack)).collect()
}

fn storage(&PoolUse { report, used, .. }: &PoolUse<'_>, object: &str) -> Vec<Finding> {
    let pool = &report.name;
    let free = report.capacity - used;
    let mut findings = Vec::new();
    let more_space = match report.location {
        Location::Directory(_) => {
            "delete claims, free space on that disk, or raise the pool's limit or lower its reserve"
        }
        Location::ThinPool(_) => {
            "delete claims, enlarge the thin pool with lvextend, or raise the pool's overcommitPercent"
        }
        _ => "delete claims, or add a disk with vgextend or to the pool's devices",
    };
    let fill = format!("{} of {} are taken in {}", size(used), size(report.capacity), report.location);
    let thin = report.thin.iter().flat_map(|thin| {
        [("data", thin.data_percent, "lvextend"), ("metadata", thin.metadata_percent, "lvextend --poolmetadatasize")]
    });
    findings.push(if let Some(problem) = report.to_problem() {
        Finding::reported(object, problem.context(format!("pool {pool}")), "check that disk, and the node's kernel log")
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
            "list them with `mountwright orphans`, then `mountwright recover` or erase them",
        ));
    }
    findings
}

/// The nodes that PersistentVolumes name, and that are not in the cluster.
pub(super) fn departed(cluster: &Snapshot) -> Vec<Finding> {
    let mut volumes: BTreeMap<String, usize> = BTreeMap::new();
    for attributes in cluster.volumes.iter().filter_map(attributes_of) {
        *volumes.entry(attributes.node.0).or_default() += 1;
    }
    let gone = volumes.into_iter().filter(|(node, _)| cluster.is_up(node).is_none());
    gone.map(|(node, volumes)| not_in_cluster(&node, &count(volumes, "volume"))).collect()
}

pub fn not_in_cluster(node: &str, holds: &str) -> Finding {
    let cure = format!(
        "let it join again; if it has a new name, run `mountwright recover`; if it is gone for good, `mountwright node forget {node}`"
    );
    Finding::error(&format!("node/{node}"), format!("it holds {holds}, and is not in the cluster"), cure)
}
