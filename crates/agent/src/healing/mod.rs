//! Repairing mounts inside running pods. `table` finds what is broken, `pass` replaces it with what
//! `rebuild` makes, and `others` does so for other vendors' drivers.
//! This module tells the pods what came of it.

pub(crate) mod ledger;
pub(crate) mod others;
pub(crate) mod pass;
mod rebuild;
pub(crate) mod table;

use std::{collections::BTreeSet, time::Duration};

use api::node_remotes::{HealedPod, Repair};
use host::namespace::Namespace;
use k8s_openapi::api::core::v1::ObjectReference;
use runtime::events::Notice;

use self::pass::Outcome;

/// Looks for processes that still hold dead files, restarts their containers if the pod wants that,
/// and returns the pods' Events. It runs after waiting callers have been let go, as it is slower.
/// In a `planned` swap the old client goes on serving, so no file is dead.
pub(crate) fn conclude(
    outcome: &Outcome,
    namespaces: &[Namespace],
    pods: &[HealedPod],
    what: &str,
    took: Duration,
    planned: bool,
) -> Vec<(ObjectReference, Notice)> {
    let mut notices = Vec::new();
    for (pod, result) in pods.iter().filter_map(|pod| Some((pod, outcome.pods.get(&pod.uid)?))) {
        let mut holders = BTreeSet::new();
        for (namespace, devices) in result.containers.iter().map(|(index, devices)| (&namespaces[*index], devices)) {
            let (names, container) = (namespace.users_of(devices), namespace.container().unwrap_or_default().1);
            if !planned && pod.repair == Repair::Restart && !names.is_empty() {
                namespace.kill();
            }
            holders.extend(names.into_iter().map(|name| format!("{name} in container {container}")));
        }
        let holders = match (Vec::from_iter(holders).join(", "), pod.repair) {
            (names, _) if names.is_empty() => "No process holds a dead file".into(),
            (names, _) if planned => {
                format!("These stay with the old client until they open their files again: {names}")
            }
            (names, Repair::Restart) => format!("Restarting the containers that held dead files: {names}"),
            (names, _) => format!("These still hold dead files, and must open them again: {names}"),
        };
        if !result.containers.is_empty() && result.repaired > 0 {
            let message =
                format!("repaired {} mounts of {what} in {} ms. {holders}", result.repaired, took.as_millis());
            notices.push((pod.reference(), Notice::normal("MountRepaired", message)));
        }
        if !result.problems.is_empty() {
            let message = format!(
                "not all mounts of {what} work: {}. Put that right, or restart the pod",
                result.problems.join("; ")
            );
            notices.push((pod.reference(), Notice::warning("MountRepairFailed", message)));
        }
    }
    notices
}
