//! The cluster's Warnings. Kubernetes' components work from caches, and some warn when one of those lags for a moment.
//! That happens without Mountwright too, so the rounds without faults allow those.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use crate::Cluster;

/// A reason, and words that its message must hold.
const LAGS: [(&str, &[&str]); 9] = [
    // Kubelet gives the API server one second to start the watch of a Secret or a ConfigMap.
    ("FailedMount", &["cache: timed out waiting for the condition"]),
    // The node authorizer can hear of a pod later than the pod's kubelet does.
    ("FailedMount", &["no relationship found between node"]),
    // The scheduler lets a pod go when its claim names a volume. The claim's phase is written after that.
    ("FailedMount", &["error processing PVC", "PVC is not bound"]),
    // The scheduler can hear of a pod before it hears of the claim that was made first.
    ("FailedScheduling", &["nodes are available: persistentvolumeclaim \"", "\" not found"]),
    // The API server can hear of a Service before it hears of the IPAddress that it made for it.
    ("ClusterIPNotAllocated", &["is not allocated; repairing"]),
    // The controllers of a Service's endpoints can write before they have heard of the last write or of a deletion.
    ("FailedToCreateEndpoint", &["already exists"]),
    ("FailedToUpdateEndpoint", &["Operation cannot be fulfilled"]),
    ("FailedToUpdateEndpointSlices", &["Operation cannot be fulfilled"]),
    ("FailedToUpdateEndpointSlices", &["endpointslices.discovery.k8s.io \"", "\" not found"]),
];

/// A Warning that is repeated for longer is not about a moment. Kubelet's first five tries take 7.5 s.
const LONGEST_LAG: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Warning {
    metadata: Metadata,
    reason: String,
    message: String,
    /// The scheduler and the API server give neither.
    first_timestamp: Option<Timestamp>,
    last_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
struct Metadata {
    name: String,
}

impl Warning {
    /// All but the one by which kubelet tells each pod that the lab has no DNS.
    pub(super) fn list(cluster: &Cluster) -> Result<Vec<Self>> {
        let mut list = cluster.api().get("-A events --field-selector=type=Warning,reason!=MissingClusterDNS")?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    pub(super) fn is_among(&self, others: &[Self]) -> bool {
        others.iter().any(|other| other.metadata.name == self.metadata.name)
    }

    pub(super) fn is_lag_of_kubernetes(&self) -> bool {
        let holds = |words: &[&str]| words.iter().all(|word| self.message.contains(word));
        let times = self.first_timestamp.zip(self.last_timestamp);
        let is_brief = times.is_none_or(|(first, last)| last.duration_since(first) <= LONGEST_LAG);
        is_brief && LAGS.iter().any(|(reason, words)| self.reason == *reason && holds(words))
    }
}

/// One line for each.
pub(super) fn describe(warnings: &[Warning]) -> String {
    let line = |warning: &Warning| format!("{} {}: {}", warning.metadata.name, warning.reason, warning.message);
    Vec::from_iter(warnings.iter().map(line)).join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_lag_within_kubernetes_is_allowed() {
        let claim = "Unable to attach or mount volumes: error processing PVC soak/app1:";
        let nodes = "0/2 nodes are available:";
        for (reason, message, is_lag) in [
            ("ClusterIPNotAllocated", "Cluster IP [IPv4]: 10.96.99.39 is not allocated; repairing", true),
            ("ClusterIPNotAllocated", "the ClusterIP [IPv4]: 10.96.99.39 has a wrong reference; repairing", false),
            ("ClusterIPAlreadyAllocated", "Cluster IP [IPv4]:10.96.99.39 was assigned to multiple services", false),
            ("FailedScheduling", &format!("{nodes} persistentvolumeclaim \"app1\" not found. not found"), true),
            ("FailedScheduling", &format!("{nodes} persistentvolumeclaim \"app1\" is being deleted. not found"), false),
            (
                "FailedScheduling",
                &format!("{nodes} pod has unbound immediate PersistentVolumeClaims. not found"),
                false,
            ),
            ("FailedScheduling", &format!("{nodes} 2 node(s) did not have enough free storage"), false),
            ("FailedMount", "failed to sync configmap cache: timed out waiting for the condition", true),
            ("FailedMount", &format!("{claim} no relationship found between node 'node1' and this object"), true),
            ("FailedMount", &format!("{claim} PVC is not bound"), true),
            ("FailedMount", "MountVolume.SetUp failed for volume \"pvc-1\" : rpc error: code = Unavailable", false),
            ("FailedToCreateEndpoint", "endpoints \"share-1\" already exists", true),
            ("FailedToCreateEndpoint", "endpoints \"share-1\" is forbidden: exceeded quota", false),
            ("FailedToUpdateEndpoint", "Operation cannot be fulfilled on endpoints \"share-1\"", true),
            ("FailedToUpdateEndpointSlices", "Operation cannot be fulfilled on endpointslices.discovery.k8s.io", true),
            ("FailedToUpdateEndpointSlices", "endpointslices.discovery.k8s.io \"share-1-a\" not found", true),
            ("ProvisioningFailed", "Operation cannot be fulfilled on localvolumes.mountwright.dev \"pvc-1\"", false),
        ] {
            let warning = Warning { reason: reason.into(), message: message.into(), ..Warning::default() };
            assert_eq!(warning.is_lag_of_kubernetes(), is_lag, "{reason}: {message}");
        }
    }

    #[test]
    fn a_lag_that_goes_on_is_not_allowed() {
        for (last, is_lag) in
            [(None, true), (Some("2030-01-01T00:00:10Z"), true), (Some("2030-01-01T00:00:11Z"), false)]
        {
            let event = json!({"reason": "FailedToCreateEndpoint", "message": "already exists",
                "firstTimestamp": "2030-01-01T00:00:00Z", "lastTimestamp": last});
            assert_eq!(Warning::deserialize(&event).unwrap().is_lag_of_kubernetes(), is_lag, "{event}");
        }
    }
}
