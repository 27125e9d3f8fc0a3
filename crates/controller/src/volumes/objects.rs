//! What the caches keep of the objects that concern only local volumes.

use api::{
    Bytes, LocalVolume, NodeName, Problem, StorageNode, VolumeId,
    attributes::{Attributes, InvalidAttributes},
    builtin::{self, claims_of},
    condition,
    local_volume::{ClaimRef, Filesystem, LocalVolumeSpec, PENDING, Step, Succession},
    names::{DRIVER, NODE_LABEL},
    orphan::REOPENS,
    persistent_volume::{Claim, FINALIZER, Kind, Phase, Volume},
    storage_node::{NodePool, PoolReport, reason},
};
use k8s_openapi::{
    api::{
        core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimCondition, Pod},
        storage::v1::CSIStorageCapacity,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::ResourceExt;
use runtime::{Cached, client::Revision};
use serde::{Deserialize, Serialize};

/// How many claims of one pod are placed together. The work for that grows with the square of their number.
pub(super) const MOST_SIBLINGS: usize = 64;

/// A LocalVolume whose name is a valid id.
#[derive(Debug, PartialEq)]
pub(super) struct Local {
    pub(super) id: VolumeId,
    object: LocalVolume,
}

impl Cached for Local {
    type Source = LocalVolume;

    fn from_source(object: LocalVolume) -> Option<Self> {
        Some(Self { id: object.name_any().parse().ok()?, object })
    }
}

impl std::ops::Deref for Local {
    type Target = LocalVolume;

    fn deref(&self) -> &LocalVolume {
        &self.object
    }
}

impl Local {
    /// What it has yet to be filled from, directly or through a snapshot that is taken for it.
    pub(super) fn awaited_sources(&self) -> Vec<String> {
        let Some(source) = self.awaited_source() else { return Vec::new() };
        let through_a_snapshot =
            self.spec.transfer.iter().filter_map(|transfer| Some(transfer.snapshot_of.as_ref()?.id.clone()));
        through_a_snapshot.chain([source.into()]).collect()
    }

    pub(super) fn revision(&self) -> Revision {
        (&self.metadata).into()
    }
}

/// What the PersistentVolume takes from the claim and the class, which may be gone by the time it is created.
/// A LocalVolume has this in its annotation [`PENDING`] until then.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PendingSettings {
    pub(super) access_modes: Vec<String>,
    pub(super) reclaim_policy: Option<String>,
    pub(super) mount_options: Option<Vec<String>>,
}

impl PendingSettings {
    pub(super) fn of(local: &LocalVolume) -> Option<Self> {
        serde_json::from_str(local.annotations().get(PENDING)?).ok()
    }
}

/// The PersistentVolume of a local volume: one of our driver, whoever wrote it, or one that
/// local-lvm-provisioner made.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LocalPv {
    pub(super) revision: Revision,
    pub(super) id: VolumeId,
    pub(super) attributes: Result<Attributes, InvalidAttributes>,
    /// The provisioner that made it, if it is a hostPath volume.
    pub(super) inherited_from: Option<String>,
    pub(super) size: Bytes,
    filesystem: Filesystem,
    /// No pod may write to it.
    pub(super) read_only: bool,
    /// Only a claim that it is or was bound to, and not one that it is reserved for.
    pub(super) claim: Option<ClaimRef>,
    /// The key of the claim that `recover` has reserved it for.
    pub(super) recovered_for: Option<String>,
    /// The successor that `recover` has found it need not wait for.
    reopens: Option<String>,
    pub(super) phase: Phase,
    /// Its policy is Delete, and we are its provisioner or have taken that one's place.
    pub(super) ours_to_delete: bool,
    pub(super) terminating: bool,
    pub(super) finalizers: Vec<String>,
}

impl Cached for LocalPv {
    type Source = PersistentVolume;

    fn from_source(object: PersistentVolume) -> Option<Self> {
        let volume = Volume::parse(&object);
        let (id, attributes, filesystem, inherited_from) = match volume.kind {
            Kind::Local { handle, attributes, filesystem, .. } => (handle, attributes, filesystem, None),
            Kind::HostPath(attributes) => {
                let filesystem = if volume.is_block { Filesystem::Raw } else { Filesystem::Ext4 };
                (volume.name, Ok(attributes), filesystem, Some(volume.provisioner.clone()?))
            }
            Kind::Remote { .. } | Kind::OtherDriver(_) | Kind::Other => return None,
        };
        let is_ours = inherited_from.is_some() || volume.provisioner.as_deref() == Some(DRIVER);
        let recovered_for = volume.claim.as_ref().filter(|_| volume.recovered).map(Claim::key);
        let claim = volume.claim.and_then(|claim| {
            Some(ClaimRef {
                namespace: claim.namespace,
                name: claim.name,
                uid: claim.uid?,
                storage_class_name: volume.class.unwrap_or_default(),
                access_modes: volume.access_modes,
                volume_name: Some(object.name_any()).filter(|name| *name != id),
            })
        });
        Some(Self {
            revision: (&object.metadata).into(),
            id: id.parse().ok()?,
            attributes,
            size: volume.size?,
            filesystem,
            // Kubelet mounts a hostPath volume without us.
            read_only: volume.read_only && inherited_from.is_none(),
            inherited_from,
            claim,
            recovered_for,
            reopens: object.annotations().get(REOPENS).cloned(),
            phase: volume.phase,
            ours_to_delete: volume.deletes_data && is_ours,
            terminating: object.metadata.deletion_timestamp.is_some(),
            finalizers: object.metadata.finalizers.unwrap_or_default(),
        })
    }
}

impl LocalPv {
    /// The node and the path of an inherited volume.
    pub(super) fn host_path(&self) -> Option<(NodeName, String)> {
        let attributes = self.attributes.as_ref().ok().filter(|_| self.inherited_from.is_some())?;
        Some((attributes.node.clone(), attributes.location.to_string()))
    }

    pub(super) fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    /// Whether its user has asked for the data to go.
    pub(super) fn asks_for_erasure(&self) -> bool {
        // Someone who deletes the object and strips our finalizer has asked only for the object to go.
        let is_forced_away = self.terminating && !self.has_finalizer();
        let claim_was_deleted = self.phase == Phase::Released && self.claim.is_some();
        self.ours_to_delete && claim_was_deleted && !is_forced_away
    }

    /// Whether it is about the very storage that `local` is about.
    pub(super) fn describes(&self, local: &LocalVolumeSpec) -> bool {
        self.attributes.as_ref().is_ok_and(|found| found.node == local.node && found.location == local.location)
    }

    /// The spec of its LocalVolume, if its attributes say where it is.
    pub(super) fn to_spec(&self) -> Option<LocalVolumeSpec> {
        let attributes = self.attributes.clone().ok()?;
        let spec = LocalVolumeSpec::committed(attributes, self.size, self.filesystem, self.claim.clone());
        let succession = self.reopens.clone().map(|successor| Succession { successor, step: Step::Reopen });
        Some(LocalVolumeSpec { read_only: self.read_only, succession, ..spec })
    }

    pub(super) fn reference(&self) -> ObjectReference {
        builtin::reference("PersistentVolume", None, &self.revision.name, Some(&self.revision.uid))
    }
}

/// A bound claim that asks for more than it has, or whose conditions still say that it does.
#[derive(Debug, PartialEq)]
pub(super) struct GrowingClaim {
    pub(super) revision: Revision,
    pub(super) namespace: String,
    pub(super) persistent_volume: String,
    pub(super) requested: Bytes,
    pub(super) conditions: Vec<PersistentVolumeClaimCondition>,
}

pub(super) fn is_about_resizing(condition: &PersistentVolumeClaimCondition) -> bool {
    ["Resizing", "ControllerResizeError", "FileSystemResizePending", "NodeResizeError"]
        .contains(&condition.type_.as_str())
}

impl Cached for GrowingClaim {
    type Source = PersistentVolumeClaim;

    fn from_source(claim: PersistentVolumeClaim) -> Option<Self> {
        let spec = claim.spec?;
        let status = claim.status?;
        let requested: Bytes = spec.resources?.requests?.get("storage")?.0.parse().ok()?;
        let capacity: Bytes = status.capacity?.get("storage")?.0.parse().ok()?;
        let conditions = status.conditions.unwrap_or_default();
        // Release 0.1 left this below the capacity, which makes kubelet try to grow the volume for ever.
        let allocated = status.allocated_resources.and_then(|amounts| amounts.get("storage")?.0.parse::<Bytes>().ok());
        let misleads_kubelet = allocated.is_some_and(|allocated| allocated < capacity);
        if requested <= capacity && !misleads_kubelet && !conditions.iter().any(is_about_resizing) {
            return None;
        }
        Some(Self {
            revision: (&claim.metadata).into(),
            namespace: claim.metadata.namespace?,
            persistent_volume: spec.volume_name?,
            requested,
            conditions,
        })
    }
}

/// A pod with several claims and no node yet. The claims of a pod that has too many are placed one by one.
#[derive(Debug, PartialEq)]
pub(super) struct WaitingPod {
    pub(super) claims: Vec<String>,
}

impl Cached for WaitingPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let claims = Vec::from_iter(claims_of(&pod));
        let is_grouped = (2..=MOST_SIBLINGS).contains(&claims.len());
        (is_grouped && pod.metadata.deletion_timestamp.is_none()).then_some(Self { claims })
    }
}

/// The part of a StorageNode that is about pools. No change to its other parts shows here, so none of them
/// can outdate a report or wake a claim.
#[derive(Debug, PartialEq)]
pub(super) struct NodePools {
    pub(super) node: NodeName,
    pub(super) reports: Vec<PoolReport>,
    /// The entries of its spec that the agent has examined, each with the position of its report.
    examined: Vec<(NodePool, usize)>,
    /// An agent has examined all its pools at some time, and so has written its conditions.
    pub(super) has_reported: bool,
    /// Why kubelet has not accepted the driver.
    pub(super) unregistered: Option<Problem>,
}

impl Cached for NodePools {
    type Source = StorageNode;

    fn from_source(node: StorageNode) -> Option<Self> {
        let reports = node.pool_reports().to_vec();
        let with_report = |pool: &NodePool| {
            let current = node.current_report_on(pool)?;
            Some((pool.clone(), reports.iter().position(|report| report.location == current.location)?))
        };
        let unregistered = condition::ready(node.conditions()).filter(|ready| ready.reason == reason::NOT_REGISTERED);
        Some(Self {
            node: NodeName(node.name_any()),
            examined: node.spec.pools.iter().filter_map(with_report).collect(),
            reports,
            has_reported: !node.conditions().is_empty(),
            unregistered: unregistered.map(api::Condition::to_problem),
        })
    }
}

impl NodePools {
    /// The report on a location, if the agent has examined it with exactly these settings.
    pub(super) fn report_on(&self, pool: &NodePool) -> Option<&PoolReport> {
        let (_, position) = self.examined.iter().find(|(examined, _)| examined == pool)?;
        self.reports.get(*position)
    }
}

/// A CSIStorageCapacity of ours.
#[derive(Debug, PartialEq)]
pub(super) struct Capacity {
    pub(super) revision: Revision,
    pub(super) node: NodeName,
    pub(super) total: Option<Bytes>,
    pub(super) largest: Option<Bytes>,
}

impl Capacity {
    pub(super) const DRIVER_LABEL: &str = "csi.storage.k8s.io/drivername";
}

impl Cached for Capacity {
    type Source = CSIStorageCapacity;

    fn from_source(capacity: CSIStorageCapacity) -> Option<Self> {
        let bytes = |quantity: Option<Quantity>| quantity?.0.parse().ok();
        Some(Self {
            revision: (&capacity.metadata).into(),
            node: NodeName(capacity.metadata.annotations?.remove(NODE_LABEL)?),
            total: bytes(capacity.capacity),
            largest: bytes(capacity.maximum_volume_size),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::{cluster::testing::merged, volumes::testing::with_report};

    #[test]
    fn a_report_is_current_by_its_digest_or_by_the_generation_that_the_agent_has_observed() {
        for (report, generation, is_current) in [
            (json!({}), 1, true),
            (json!({}), 2, true),
            (json!({"digest": null}), 1, true),
            (json!({"digest": null}), 2, false),
            (json!({"digest": "of other settings"}), 2, false),
        ] {
            let node = merged(with_report("n1", report.clone()), json!({"metadata": {"generation": generation}}));
            let node: StorageNode = from_value(node).unwrap();
            let pools = NodePools::from_source(node.clone()).unwrap();
            assert_eq!(pools.report_on(&node.spec.pools[0]).is_some(), is_current, "{report} {generation}");
        }
    }
}
