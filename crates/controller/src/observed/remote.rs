//! What the controller knows for remote filesystems: their volumes, the pods that run on claims, and
//! the helpers.

use api::{
    NodeName,
    builtin::{claims_of, has_ended, phase},
    names::DRIVER,
    node_remotes::{HealedPod, Repair},
    persistent_volume::{PROVISIONED_BY, claim_key},
    remote_filesystem::{self, FILESYSTEM},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, Pod};
use kube::{Resource, ResourceExt};
use runtime::{Cached, client::Revision};

const REPAIR: &str = "mountwright.dev/repair";
/// On a helper: its client's name, and a digest of the spec that it was made from.
pub(crate) const CLIENT: &str = "mountwright.dev/client";
pub(crate) const SPEC_DIGEST: &str = "mountwright.dev/spec";
/// On a helper: the version of its Secret that it has been given.
pub(crate) const SECRET_VERSION: &str = "mountwright.dev/secret";
/// On a helper: when the keys of that version expire, if a rotation fetched them.
pub(crate) const KEYS_EXPIRE: &str = "mountwright.dev/keys-expire";

/// A PersistentVolume on a remote filesystem, found by its claim's key and by the filesystem's name.
#[derive(Debug, PartialEq)]
pub(crate) struct RemoteVolume {
    pub(crate) revision: Revision,
    pub(crate) reference: ObjectReference,
    pub(crate) filesystem: String,
    pub(crate) path: Result<String, String>,
    /// Or why it asks for something that we would not obey.
    pub(crate) options: Result<Vec<String>, String>,
    /// No pod may write to it, whatever the pod says.
    pub(crate) read_only: bool,
    /// `namespace/name`, while it is bound.
    pub(crate) claim: Option<String>,
    pub(crate) claim_reference: Option<ObjectReference>,
    /// We made it, its policy is Delete, and it has been released.
    pub(crate) doomed: bool,
}

impl Cached for RemoteVolume {
    type Source = PersistentVolume;

    fn from_source(volume: PersistentVolume) -> Option<Self> {
        let spec = volume.spec.as_ref()?;
        let attributes = spec.csi.as_ref().filter(|csi| csi.driver == DRIVER)?.volume_attributes.as_ref()?;
        let claim = spec.claim_ref.as_ref().filter(|claim| claim.uid.is_some());
        let released =
            matches!(volume.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Released" | "Failed"));
        let ours = volume.annotations().get(PROVISIONED_BY).is_some_and(|name| name == DRIVER);
        Some(Self {
            revision: (&volume.metadata).into(),
            reference: volume.object_ref(&()),
            filesystem: attributes.get(FILESYSTEM)?.clone(),
            path: remote_filesystem::directory_in(attributes),
            options: remote_filesystem::check_settings(spec)
                .and_then(|()| remote_filesystem::mount_options(spec.mount_options.as_deref().unwrap_or_default())),
            read_only: api::persistent_volume::is_read_only(spec),
            claim: claim.filter(|_| !released).and_then(claim_key),
            claim_reference: claim.filter(|_| !released).cloned(),
            doomed: ours
                && released
                && claim.is_some()
                && spec.persistent_volume_reclaim_policy.as_deref() == Some("Delete"),
        })
    }

    fn found_by(&self) -> Vec<String> {
        self.claim.iter().cloned().chain([self.filesystem.clone()]).collect()
    }
}

/// A pod that has a node and a claim or a CSI volume, found by the node's name and by each claim's key.
#[derive(Debug, PartialEq)]
pub(crate) struct PlacedPod {
    pub(crate) identity: HealedPod,
    pub(crate) node: NodeName,
    pub(crate) claims: Vec<String>,
    pub(crate) running: bool,
    pub(crate) outlasts_drain: bool,
}

impl Cached for PlacedPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let (spec, claims) = (pod.spec.as_ref()?, claims_of(&pod));
        let inline = spec.volumes.iter().flatten().any(|volume| volume.csi.is_some());
        let (ended, running) = (has_ended(&pod), phase(&pod) == "Running");
        let repair = match pod.annotations().get(REPAIR).map(|value| value.to_ascii_lowercase()).as_deref() {
            Some("restart") => Repair::Restart,
            Some("off") => Repair::Off,
            _ => Repair::Remount,
        };
        let (node, terminating) = (NodeName(spec.node_name.clone()?), pod.metadata.deletion_timestamp.is_some());
        let identity =
            HealedPod { uid: pod.uid()?, namespace: pod.namespace()?, name: pod.name_any(), repair, terminating };
        let outlasts_drain = pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet");
        (!ended && (inline || !claims.is_empty())).then_some(Self { identity, node, claims, running, outlasts_drain })
    }

    fn found_by(&self) -> Vec<String> {
        self.claims.iter().cloned().chain([self.node.to_string()]).collect()
    }
}

/// A helper pod, found by its node's name.
#[derive(Debug, PartialEq)]
pub(crate) struct Helper {
    pub(crate) revision: Revision,
    pub(crate) node: NodeName,
    pub(crate) client: String,
    pub(crate) digest: String,
    pub(crate) secret_version: Option<String>,
    pub(crate) keys_expire: Option<Timestamp>,
    /// Where it listens, if it is an NFS server.
    pub(crate) nfs_port: Option<u16>,
    pub(crate) terminating: bool,
    /// Kubelet has given up on it, as after an eviction.
    pub(crate) ended: bool,
    /// Why its container does not start.
    pub(crate) problem: Option<String>,
}

impl Cached for Helper {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let status = pod.status.clone().unwrap_or_default();
        let containers = status.init_container_statuses.into_iter().chain(status.container_statuses).flatten();
        let mut waiting = containers.filter_map(|container| container.state?.waiting);
        let mut ports = pod.spec.as_ref()?.containers.iter().flat_map(|container| container.ports.iter().flatten());
        let nfs_port = ports.find(|port| port.name.as_deref() == Some(super::NFS_PORT_NAME));
        Some(Self {
            revision: (&pod.metadata).into(),
            node: NodeName(pod.spec.as_ref()?.node_name.clone()?),
            client: pod.labels().get(CLIENT)?.clone(),
            digest: pod.annotations().get(SPEC_DIGEST).cloned().unwrap_or_default(),
            secret_version: pod.annotations().get(SECRET_VERSION).cloned(),
            keys_expire: pod.annotations().get(KEYS_EXPIRE).and_then(|time| time.parse().ok()),
            nfs_port: nfs_port.and_then(|port| port.container_port.try_into().ok()),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            ended: has_ended(&pod),
            problem: waiting.find_map(|state| state.message).or(status.message),
        })
    }

    fn found_by(&self) -> Vec<String> {
        vec![self.node.to_string()]
    }
}
