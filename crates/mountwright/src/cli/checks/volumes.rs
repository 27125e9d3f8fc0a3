//! Local volumes that are damaged or full, and PersistentVolumes whose data does not go.

use api::{
    Bytes, LocalVolume,
    local_volume::{ClaimRef, Location, State, reason},
    names::DRIVER,
    persistent_volume::{NOT_DELETED, Phase, Volume},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;

use crate::cli::{
    cluster::{Cluster, is_within, named},
    findings::{Finding, Severity},
    warnings,
};

pub(super) fn all(cluster: &Cluster, namespace: Option<&str>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for local in &cluster.locals {
        let claim = local.spec.claim.as_ref().map(ClaimRef::key);
        if !is_within(namespace, claim.as_deref()) {
            continue;
        }
        // If the whole pool is unavailable, the pool's own finding says it all.
        let has_own_fault =
            local.fault().is_some_and(|fault| fault.reason != reason::POOL_UNAVAILABLE || !has_pool(cluster, local));
        findings.extend(fault(local).filter(|_| has_own_fault));
        findings.extend(restage(local));
        // A later claim may have the same name.
        let owner = claim.and_then(|key| cluster.claim(&key)?.metadata.uid.as_ref());
        findings.extend(fill(local).filter(|_| owner == local.spec.claim.as_ref().map(|claim| &claim.uid)));
    }
    findings.extend(cluster.volumes.iter().filter_map(|volume| not_erased(cluster, volume, namespace)));
    findings
}

fn has_pool(cluster: &Cluster, local: &LocalVolume) -> bool {
    let mut reports =
        named(&cluster.storage_nodes, local.spec.node.as_str()).into_iter().flat_map(|node| node.pool_reports());
    reports.any(|report| report.location == local.spec.location && report.problem.is_some())
}

pub fn fault(local: &LocalVolume) -> Option<Finding> {
    let node = &local.spec.node;
    let claim = local.spec.claim.as_ref().map_or("none".into(), ClaimRef::key);
    let fault = local.fault()?.context(format!("on node {node}, of claim {claim}"));
    Some(Finding::reported(
        &format!("localvolume/{}", local.name_any()),
        fault,
        format!("`dmesg` on node {node} shows the disk's errors"),
    ))
}

/// The volume works, and only its snapshots are affected.
pub fn restage(local: &LocalVolume) -> Option<Finding> {
    let claim = local.spec.claim.as_ref().map_or("none".into(), ClaimRef::key);
    let problem = local.restage_needed()?.context(format!("of claim {claim}"));
    let cure = problem.cure.unwrap_or("stop all pods that use it, and start them again".into());
    Some(Finding::note(&format!("localvolume/{}", local.name_any()), problem.cause, cure))
}

pub fn fill(local: &LocalVolume) -> Option<Finding> {
    let problem = local.nearly_full()?;
    let usage = local.usage()?;
    let claim = local.spec.claim.as_ref()?;
    let larger = Bytes(local.size().0.saturating_mul(2));
    let cure = format!(
        r#"delete files, or grow it: `kubectl -n {} patch pvc {} -p '{{"spec": {{"resources": {{"requests": {{"storage": "{larger}"}}}}}}}}'`"#,
        claim.namespace, claim.name
    );
    let cure = problem.cure.filter(|_| matches!(local.spec.location, Location::HostPath(_))).unwrap_or(cure);
    let is_full = usage.percent_of_bytes().max(usage.percent_of_inodes()) == 100;
    let severity = if is_full { Severity::Error } else { Severity::Warning };
    Some(Finding { severity, ..Finding::error(&format!("pvc/{}", claim.key()), problem.cause, cure) })
}

/// A volume whose claim has been deleted under the policy Delete.
fn not_erased(cluster: &Cluster, object: &PersistentVolume, namespace: Option<&str>) -> Option<Finding> {
    let volume = Volume::parse(object);
    let claim = volume.claim.as_ref()?.key();
    let is_due = volume.phase == Phase::Released && volume.deletes_data && volume.driver() == Some(DRIVER);
    if !is_due || !is_within(namespace, Some(&claim)) {
        return None;
    }
    let name = format!("pv/{}", volume.name);
    let context = format!("its claim {claim} has been deleted, but it stays");
    let local = volume
        .local_handle()
        .and_then(|id| named(&cluster.locals, id))
        .filter(|local| local.spec.state == State::Erase);
    // Zeroing a volume can take hours.
    let is_failure = |ready: &&api::Condition| ![reason::WORKING, reason::ERASED].contains(&ready.reason.as_str());
    let of_agent = local.and_then(|local| local.current_ready().filter(is_failure)).map(api::Condition::to_problem);
    let is_at_work = local.is_some_and(|local| local.current_ready().is_some());
    let of_controller =
        cluster.latest_warning_on(object).filter(|event| event.reason.as_deref() == Some(NOT_DELETED) && !is_at_work);
    let problem = of_agent.or(of_controller.map(warnings::to_problem))?;
    let otherwise = format!(
        r#"supply what that names or, to keep the data, `kubectl patch {name} -p '{{"spec": {{"persistentVolumeReclaimPolicy": "Retain"}}}}'`"#
    );
    Some(Finding::reported(&name, problem.context(context), otherwise))
}
