//! Pods that have a node, and a volume that we may have to mount or repair.

use api::{
    NodeName,
    builtin::{claims_of, has_ended, has_started, phase},
    node_remotes::{HealedPod, Repair},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use runtime::Cached;

/// The annotation that says how a pod's mounts are repaired.
const REPAIR: &str = "mountwright.dev/repair";

#[derive(Debug, PartialEq)]
pub(crate) struct ScheduledPod {
    pub(crate) identity: HealedPod,
    pub(crate) node: NodeName,
    /// The key of each, once.
    pub(crate) claims: Vec<String>,
    pub(crate) running: bool,
    /// Kubelet has mounted its volumes at some time.
    pub(crate) has_started: bool,
    pub(crate) created: Option<Timestamp>,
    /// The end of its grace period, once it is deleted.
    pub(crate) gone_by: Option<Timestamp>,
    /// A DaemonSet owns it, so a drain leaves it running.
    pub(crate) outlasts_drain: bool,
}

impl Cached for ScheduledPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let claims = Vec::from_iter(claims_of(&pod));
        let has_inline_volume = spec.volumes.iter().flatten().any(|volume| volume.csi.is_some());
        if has_ended(&pod) || (claims.is_empty() && !has_inline_volume) {
            return None;
        }
        let repair = match pod.annotations().get(REPAIR).map(|value| value.to_ascii_lowercase()).as_deref() {
            Some("restart") => Repair::Restart,
            Some("off") => Repair::Off,
            _ => Repair::Remount,
        };
        let identity = HealedPod {
            uid: pod.uid()?,
            namespace: pod.namespace()?,
            name: pod.name_any(),
            repair,
            terminating: pod.metadata.deletion_timestamp.is_some(),
        };
        Some(Self {
            identity,
            node: NodeName(spec.node_name.clone()?),
            claims,
            running: phase(&pod) == "Running",
            has_started: has_started(&pod),
            created: pod.creation_timestamp().map(|time| time.0),
            gone_by: pod.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            outlasts_drain: pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet"),
        })
    }
}
