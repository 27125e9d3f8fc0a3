//! What the controller, the agent and the command line all read from Kubernetes' own kinds.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{ObjectReference, Pod, TopologySelectorTerm, Volume},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{Bytes, selector::Labels};

/// On a claim, set by the scheduler. Removing it asks the scheduler to choose again.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// The scheduler's words for a pod that waits for a claim. They can outlast the wait by five minutes, because the
/// scheduler can miss the binding (kubernetes#93552).
pub const UNBOUND_CLAIMS: &str = "pod has unbound immediate PersistentVolumeClaims";

/// To an object of the core group, as an Event or a `claimRef` names it.
pub fn reference(kind: &str, namespace: Option<&str>, name: &str, uid: Option<&str>) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: namespace.map(Into::into),
        name: Some(name.into()),
        uid: uid.map(Into::into),
        ..Default::default()
    }
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

/// Whether kubelet will never start one of its containers again.
pub fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

/// Whether one of its containers runs just now, which its phase does not tell.
pub fn is_running(pod: &Pod) -> bool {
    let mut containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    containers.any(|container| container.state.as_ref().is_some_and(|state| state.running.is_some()))
}

/// Whether any of its containers has ever been started, so that kubelet has mounted its volumes.
pub fn has_started(pod: &Pod) -> bool {
    let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten().any(|container| container.container_id.is_some() || container.restart_count > 0)
}

/// `namespace/name` of each of a pod's claims, once, however many of its volumes name the claim.
pub fn claims_of(pod: &Pod) -> BTreeSet<String> {
    let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| Some(format!("{namespace}/{}", claim_name(pod, volume)?))).collect()
}

/// The name of a volume's claim. An ephemeral volume has one too.
pub fn claim_name(pod: &Pod, volume: &Volume) -> Option<String> {
    match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(source), _) => Some(source.claim_name.clone()),
        (_, Some(_)) => Some(format!("{}-{}", pod.metadata.name.as_ref()?, volume.name)),
        _ => None,
    }
}

/// A size for a field of one of Kubernetes' own kinds.
pub fn quantity(size: Bytes) -> Quantity {
    Quantity(size.to_string())
}

/// Each mode once, in the order given. Kubernetes lets a claim repeat a mode any number of times, and the
/// modes end up in a volume's record and in its node's status.
pub fn distinct_access_modes(mut modes: Vec<String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    modes.retain(|mode| seen.insert(mode.clone()));
    modes.shrink_to_fit();
    modes
}

/// Whether a storage class with these `allowedTopologies` may make a volume on a node with these labels.
pub fn topology_allows(terms: &[TopologySelectorTerm], labels: &Labels) -> bool {
    let matches = |term: &TopologySelectorTerm| {
        let mut requirements = term.match_label_expressions.iter().flatten();
        requirements.all(|wanted| labels.get(&wanted.key).is_some_and(|value| wanted.values.contains(value)))
    };
    terms.is_empty() || terms.iter().any(matches)
}
