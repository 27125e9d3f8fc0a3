//! Reads Warning Events. Ours have a reason and a cure of their own. Kubernetes' components give their details only
//! as text, and this is the one place that looks at such text.

use api::{Problem, problem::CURE};
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;

/// What one of Kubernetes' own components complains of.
#[derive(Debug, PartialEq)]
pub enum Complaint<'a> {
    /// Kubelet cannot set up the volume of this name: a PersistentVolume's, or one of the pod's own.
    Mount {
        volume: &'a str,
    },
    Scheduling,
    /// These three keep a pod from being created.
    PodSecurity,
    SecurityContextConstraints,
    CriticalPodsNeedQuota,
    Other,
}

pub fn to_problem(event: &Event) -> Problem {
    let cure = event.annotations().get(CURE).map(String::as_str);
    Problem::from_status(event.reason.clone().unwrap_or_default(), event.message.as_deref().unwrap_or_default(), cure)
}

pub fn parse(event: &Event) -> Complaint<'_> {
    let message = event.message.as_deref().unwrap_or_default();
    match event.reason.as_deref().unwrap_or_default() {
        "FailedMount" | "FailedMapVolume" => {
            let name = message.split_once("for volume \"").and_then(|(_, rest)| rest.split_once('"'));
            name.map_or(Complaint::Other, |(volume, _)| Complaint::Mount { volume })
        }
        "FailedScheduling" => Complaint::Scheduling,
        "FailedCreate" if message.contains("violates PodSecurity") => Complaint::PodSecurity,
        "FailedCreate" if message.contains("security context constraint") => Complaint::SecurityContextConstraints,
        "FailedCreate" if message.contains("quota to match these scopes") => Complaint::CriticalPodsNeedQuota,
        _ => Complaint::Other,
    }
}

/// Whether runc or crun says that a mount cannot be id-mapped.
pub fn is_about_id_mapping(message: &str) -> bool {
    message.contains("idmap")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_complaint_is_known_by_its_reason_and_its_words() {
        for (reason, message, complaint) in [
            (
                "FailedMount",
                "MountVolume.MountDevice failed for volume \"pvc-1\" : rpc error",
                Complaint::Mount { volume: "pvc-1" },
            ),
            (
                "FailedMapVolume",
                "MapVolume.SetUpDevice failed for volume \"pvc-1\" : x",
                Complaint::Mount { volume: "pvc-1" },
            ),
            ("FailedMount", "timed out waiting for the condition", Complaint::Other),
            (
                "FailedCreate",
                "insufficient quota to match these scopes: [{PriorityClass In",
                Complaint::CriticalPodsNeedQuota,
            ),
            (
                "FailedCreate",
                "unable to validate against any security context constraint",
                Complaint::SecurityContextConstraints,
            ),
            ("FailedScheduling", "1 Insufficient cpu", Complaint::Scheduling),
            (
                "FailedCreate",
                "pods \"a\" is forbidden: violates PodSecurity \"baseline:latest\"",
                Complaint::PodSecurity,
            ),
        ] {
            let event = Event { reason: Some(reason.into()), message: Some(message.into()), ..Default::default() };
            assert_eq!(parse(&event), complaint, "{message}");
        }
    }
}
