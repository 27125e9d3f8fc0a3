//! `VolumeMove` and `VolumeRestore`: a claim gets a new volume in place of its present one, and stays the same claim.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use values::transfer::TransferProgress;

use crate::{Bytes, Condition, NodeName, duration};

pub const DEFAULT_KEEP_ORIGINAL: &str = "24h";

/// The reasons of the `Ready` condition that are no phase.
pub mod reason {
    /// Nothing was copied or stopped.
    pub const REFUSED: &str = "Refused";
    /// Something keeps it from going on, and it goes on when that ends.
    pub const HELD_UP: &str = "HeldUp";
    /// Its VolumeReplacement was deleted, so nothing has undone what was begun.
    pub const ABANDONED: &str = "Abandoned";
}

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "VolumeMove",
    namespaced,
    status = "MoveStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Moves a claim's data to another node or pool, or imports it from another driver. Deleting it before the switch cancels it.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claimName"}"#,
    printcolumn = r#"{"name": "To", "type": "string", "jsonPath": ".status.nodeName"}"#,
    printcolumn = r#"{"name": "Done", "type": "string", "jsonPath": ".status.progress.done"}"#,
    printcolumn = r#"{"name": "Total", "type": "string", "jsonPath": ".status.progress.total"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = fixed("claimName"),
    validation = fixed("nodeName"),
    validation = fixed("storageClassName")
)]
#[serde(rename_all = "camelCase")]
/// What to move, and where.
pub struct VolumeMoveSpec {
    /// A claim in this namespace. The other local claims of its pods go along, if they must.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// The node to move it to. Absent: its present node if only the pool changes, or else the one with most room
    /// on which its pods can run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub node_name: Option<String>,
    /// The class whose pool it goes to. Absent: the same pool. Required for another driver's volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub storage_class_name: Option<String>,
    /// `Wait`: switch once you have stopped the claim's pods. `Evict`: stop them, as their disruption budgets allow.
    #[serde(default)]
    pub pods: Pods,
    /// How long the old volume stays after the switch, from `0s` to `720h`. Another driver's stays until you delete it.
    #[serde(default = "default_keep")]
    #[schemars(length(max = 20))]
    #[x_kube(validation = duration::rule())]
    pub keep_original: String,
    /// The most that is sent in a second while the pods run, such as `50Mi`. Absent or 0: no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<Bytes>,
}

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "VolumeRestore",
    namespaced,
    status = "MoveStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Rolls a claim back to a snapshot or a backup. Deleting it before the switch cancels it.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claimName"}"#,
    printcolumn = r#"{"name": "Snapshot", "type": "string", "jsonPath": ".spec.from.snapshotName"}"#,
    printcolumn = r#"{"name": "Backup", "type": "string", "jsonPath": ".spec.from.backupName"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("self.claimName == oldSelf.claimName && self.from == oldSelf.from")
        .message("claimName and from are fixed; delete the restore, and create another")
)]
#[serde(rename_all = "camelCase")]
/// What to roll back, and to what.
pub struct VolumeRestoreSpec {
    /// A claim in this namespace.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// What the claim is to hold.
    pub from: RestoreSource,
    /// `Wait`: switch once you have stopped the claim's pods. `Evict`: stop them, as their disruption budgets allow.
    #[serde(default)]
    pub pods: Pods,
    /// How long the replaced contents stay after the switch, from `0s` to `720h`.
    #[serde(default = "default_keep")]
    #[schemars(length(max = 20))]
    #[x_kube(validation = duration::rule())]
    pub keep_original: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("[has(self.snapshotName), has(self.backupName), has(self.originalId)].exists_one(given, given)")
    .message("give one of snapshotName, backupName and originalId"))]
#[serde(rename_all = "camelCase")]
pub struct RestoreSource {
    /// A VolumeSnapshot in this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub snapshot_name: Option<String>,
    /// A VolumeBackup in this namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub backup_name: Option<String>,
    /// A volume that an earlier move or restore of this claim has replaced, and still keeps. Its status has the id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 100))]
    pub original_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Pods {
    #[default]
    Wait,
    Evict,
}

fn default_keep() -> String {
    DEFAULT_KEEP_ORIGINAL.into()
}

fn fixed(field: &str) -> kube::core::Rule {
    let rule =
        format!("has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})");
    kube::core::Rule::new(rule).message(format!("{field} is fixed; delete the move, and create another").as_str())
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// How far it has come.
pub struct MoveStatus {
    /// `Ready` is true once the claim is bound to its new volume. Until then it says what is being done or waited for.
    pub conditions: Vec<Condition>,
    /// `Waiting`: the copy is ready, and the pods have not stopped. `Stopping`: no new pod starts, and the last pass
    /// follows the last pod. `Switching`: it can no longer be cancelled. `Failed`: the claim has its old volume, whole.
    pub phase: Phase,
    /// The node that had the claim at first.
    pub source_node_name: Option<NodeName>,
    /// The node that it goes to.
    pub node_name: Option<NodeName>,
    /// The copy, summed over all claims.
    pub progress: Option<TransferProgress>,
    /// How long no pod could start: from the first eviction, or the end of the last pod, until the claim was bound again.
    pub stopped_milliseconds: Option<u64>,
    /// What each claim had before. The first is the one that the spec names.
    pub originals: Vec<Original>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Copying,
    Waiting,
    Stopping,
    Switching,
    Succeeded,
    RollingBack,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Original {
    /// The claim.
    pub claim_name: String,
    /// The volume's id, or for another driver's the name of the PersistentVolume that now stands for it.
    pub id: String,
    /// Where its data is.
    pub place: String,
    /// When it is erased. Absent: the claim still has it, or it is another driver's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_until: Option<Time>,
}

impl Phase {
    pub const ALL: [Self; 8] = [
        Self::Pending,
        Self::Copying,
        Self::Waiting,
        Self::Stopping,
        Self::Switching,
        Self::Succeeded,
        Self::RollingBack,
        Self::Failed,
    ];

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Copying => "Copying",
            Self::Waiting => "Waiting",
            Self::Stopping => "Stopping",
            Self::Switching => "Switching",
            Self::Succeeded => "Succeeded",
            Self::RollingBack => "RollingBack",
            Self::Failed => "Failed",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum RequestKind {
    VolumeMove,
    VolumeRestore,
}

/// A VolumeMove or a VolumeRestore.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub metadata: kube::api::ObjectMeta,
    pub claim_name: String,
    pub aim: Aim,
    pub pods: Pods,
    pub keep_original: Duration,
    pub bytes_per_second: Option<Bytes>,
    pub status: MoveStatus,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Aim {
    Move { node: Option<NodeName>, class: Option<String> },
    Restore(RestoreSource),
}

impl From<VolumeMove> for Request {
    fn from(VolumeMove { metadata, spec, status }: VolumeMove) -> Self {
        Self {
            metadata,
            claim_name: spec.claim_name,
            aim: Aim::Move { node: spec.node_name.map(NodeName), class: spec.storage_class_name },
            pods: spec.pods,
            keep_original: duration::of_field(&spec.keep_original),
            bytes_per_second: spec.bytes_per_second.filter(|rate| *rate != Bytes::ZERO),
            status: status.unwrap_or_default(),
        }
    }
}

impl From<VolumeRestore> for Request {
    fn from(VolumeRestore { metadata, spec, status }: VolumeRestore) -> Self {
        Self {
            metadata,
            claim_name: spec.claim_name,
            aim: Aim::Restore(spec.from),
            pods: spec.pods,
            keep_original: duration::of_field(&spec.keep_original),
            bytes_per_second: None,
            status: status.unwrap_or_default(),
        }
    }
}

impl Request {
    pub fn kind(&self) -> RequestKind {
        match self.aim {
            Aim::Move { .. } => RequestKind::VolumeMove,
            Aim::Restore(_) => RequestKind::VolumeRestore,
        }
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn ready(&self) -> Option<&Condition> {
        crate::condition::ready(&self.status.conditions)
    }

    /// Whether it is about the claim of this name in its namespace, or takes that along.
    pub fn has_claim(&self, name: &str) -> bool {
        self.claim_name == name || self.status.originals.iter().any(|original| original.claim_name == name)
    }

    /// `namespace/name` of its claim.
    pub fn claim_key(&self) -> String {
        format!("{}/{}", self.namespace(), self.claim_name)
    }
}

impl RequestKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::VolumeMove => "VolumeMove",
            Self::VolumeRestore => "VolumeRestore",
        }
    }
}
