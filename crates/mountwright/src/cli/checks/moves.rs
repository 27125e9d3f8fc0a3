//! Moves and restores that do not get on, or have failed.

use api::{
    VolumeReplacement, condition,
    volume_move::{
        Phase, Pods, Request,
        reason::{ABANDONED, HELD_UP},
    },
};
use kube::ResourceExt;

use crate::cli::{cluster::Cluster, findings::Finding};

pub(super) fn all(cluster: &Cluster, namespace: Option<&str>) -> Vec<Finding> {
    let is_wanted = |its: &str| namespace.is_none_or(|namespace| namespace == its);
    let requests = cluster.requests();
    let mut findings = Vec::new();
    for (position, request) in requests.iter().enumerate().filter(|(_, request)| is_wanted(request.namespace())) {
        let is_tried_again = requests[position + 1..].iter().any(|later| later.claim_key() == request.claim_key());
        findings.extend(check(request).filter(|_| !(request.status.phase.has_ended() && is_tried_again)));
    }
    // A request says the same as its replacement, until it ends or is deleted.
    let speaks_for_itself = |replacement: &&VolumeReplacement| {
        let its = &replacement.spec.request;
        is_wanted(&its.namespace) && !requests.iter().any(|one| one.uid() == its.uid && !one.status.phase.has_ended())
    };
    for replacement in cluster.replacements.iter().filter(speaks_for_itself) {
        let ready = replacement.status.as_ref().and_then(|status| condition::ready(&status.conditions));
        let object = format!("volumereplacement/{}", replacement.name_any());
        let trouble = ready.filter(|ready| ready.reason == HELD_UP);
        findings.extend(trouble.map(|ready| Finding::reported(&object, ready.to_problem(), cluster.controller_logs())));
    }
    findings
}

pub fn check(request: &Request) -> Option<Finding> {
    let ready = request.ready()?;
    let object = name_of(request);
    let delete = format!(
        "`kubectl -n {} delete {} {}`",
        request.namespace(),
        request.kind().name().to_lowercase(),
        request.name()
    );
    let problem = ready.to_problem();
    match request.status.phase {
        Phase::Failed => {
            let cure = problem.cure.map_or(delete.clone(), |cure| format!("{cure}. {delete} ends this warning"));
            let outcome = if ready.reason == ABANDONED { "" } else { ", and its claim is as it was" };
            Some(Finding::warning(&object, format!("it has failed{outcome}: {}", problem.cause), cure))
        }
        _ if ready.reason == HELD_UP => Some(Finding::reported(
            &object,
            problem.context("it is held up"),
            format!("correct that, or cancel it with {delete}"),
        )),
        Phase::Waiting if request.pods == Pods::Wait => Some(Finding::ok(&object, problem.cause)),
        _ => None,
    }
}

pub fn name_of(request: &Request) -> String {
    format!("{}/{}/{}", request.kind().name().to_lowercase(), request.namespace(), request.name())
}
