//! A helper's priority. Kubelet never evicts a critical pod, starts it on a node under pressure, and stops it last
//! at a shutdown, all of which protects data. But it also kills other pods to make room for one. So a helper is
//! critical only where it needs no room.

use api::Bytes;
use k8s_openapi::{
    api::core::v1::{Pod, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};

const CRITICAL: &str = "system-node-critical";
/// The chart makes it, with the highest priority that is not critical.
const ORDINARY: &str = "mountwright-helper";
/// The scheduler may be binding more pods to the node while we count them.
const SPARE_SLOTS: usize = 8;
const USUAL_RESOURCES: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];

/// `free_slots` is how many more pods the node takes. A template's own priority class stays.
pub(super) fn assign(mut pod: Pod, free_slots: usize) -> Pod {
    let spec = pod.spec.get_or_insert_default();
    // A runtime class can add an overhead to the pod's requests.
    let mut needs_room = free_slots <= SPARE_SLOTS || spec.runtime_class_name.is_some();
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        let resources = container.resources.get_or_insert_default();
        spell_out_zeros(resources);
        needs_room |= asks_for_any(resources);
    }
    spec.priority_class_name.get_or_insert_with(|| if needs_room { ORDINARY } else { CRITICAL }.into());
    pod
}

/// Its requests are left to the API server.
pub(super) fn ordinary(mut pod: Pod) -> Pod {
    pod.spec.get_or_insert_default().priority_class_name.get_or_insert_with(|| ORDINARY.into());
    pod
}

/// The API server would fill in a missing request from a limit or a LimitRange.
fn spell_out_zeros(resources: &mut ResourceRequirements) {
    for name in USUAL_RESOURCES {
        resources.requests.get_or_insert_default().entry(name.into()).or_insert_with(|| Quantity("0".into()));
    }
}

/// A limit on any other resource, such as a device, is a request too.
fn asks_for_any(resources: &ResourceRequirements) -> bool {
    resources.limits.iter().flatten().any(|(name, _)| !USUAL_RESOURCES.contains(&name.as_str()))
        || resources.requests.iter().flatten().any(|(_, amount)| amount.0.parse() != Ok(Bytes::ZERO))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_helper_is_critical_only_where_kubelet_would_kill_nothing_for_it() {
        let with = |resources| json!({"containers": [{"name": "client", "resources": resources}]});
        for (spec, free_slots, expected) in [
            (with(json!({})), 9, CRITICAL),
            (with(json!({})), 8, ORDINARY),
            (with(json!({"limits": {"memory": "1Gi"}})), 100, CRITICAL),
            (with(json!({"requests": {"cpu": "1m"}})), 100, ORDINARY),
            (with(json!({"limits": {"example.com/fuse": "1"}})), 100, ORDINARY),
            (
                json!({"containers": [], "initContainers": [{"name": "i", "resources": {"requests": {"cpu": "1"}}}]}),
                100,
                ORDINARY,
            ),
            (json!({"containers": [], "priorityClassName": "own"}), 100, "own"),
        ] {
            let pod = assign(from_value(json!({"spec": spec})).unwrap(), free_slots);
            assert_eq!(pod.spec.unwrap().priority_class_name.unwrap(), expected, "{spec} {free_slots}");
        }
    }
}
