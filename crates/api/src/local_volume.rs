//! `LocalVolume`: the controller's order for one volume, and the agent's answer. Only `spec.state`
//! gives an order. Deleting the object orders nothing.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use values::{
    Filesystem, Location, RootDirectory,
    transfer::{Step, Succession, TransferProgress},
    volume::{UnknownFilesystem, reason},
};

use crate::{
    Bytes, Condition, NodeName, Problem, VolumeId,
    attributes::Attributes,
    builtin, condition, fsck,
    names::NODE_LABEL,
    stored_backup::StoredBackupSpec,
    volume_usage::{NEARLY_FULL, VolumeUsage},
};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "LocalVolume",
    status = "LocalVolumeStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "One volume on one node, named by its id. Read it; Mountwright writes it.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".spec.state"}"#,
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".spec.node"}"#,
    printcolumn = r#"{"name": "Pool", "type": "string", "jsonPath": ".spec.pool"}"#,
    printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".spec.size"}"#,
    printcolumn = r#"{"name": "Namespace", "type": "string", "jsonPath": ".spec.claim.namespace"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claim.name"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("self.state == oldSelf.state || self.state == 'Erase' || oldSelf.state == 'Provisioning'")
        .message("state moves one way: Provisioning, Committed, Erase"),
    validation = Rule::new("self.node == oldSelf.node && (self.location == oldSelf.location || oldSelf.state == 'Provisioning')")
        .message("a volume cannot move: node and location are fixed")
)]
#[serde(rename_all = "camelCase")]
/// What the controller asks of the node.
pub struct LocalVolumeSpec {
    /// `Provisioning`: make it; it holds no data yet. `Committed`: keep it; it is never made or
    /// formatted again. `Erase`: destroy it. The state never moves back.
    pub state: State,
    /// The node that holds it.
    pub node: NodeName,
    /// The StoragePool that it was made from. The volume outlives the pool.
    pub pool: String,
    /// Where it is on the node.
    pub location: Location,
    /// The size that it should have. Raising it grows the volume.
    pub size: Bytes,
    /// Its filesystem; `none` for a raw block volume.
    pub filesystem: Filesystem,
    /// The owner and mode that its root directory starts with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<RootDirectory>,
    /// The snapshot or the volume that it starts as a copy of. Absent: it starts empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// How it is filled from another node or another driver, or from a volume that goes on changing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transfer>,
    /// The backup that it is filled from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupSource>,
    /// It is made to replace its claim's present volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub standby: bool,
    /// Another volume is to replace it, has done so, or no longer will.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub succession: Option<Succession>,
    /// The claim that has it, or last had it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<ClaimRef>,
    /// Keep the volume mounted at its `hostPath`, if it has one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mounted: bool,
    /// Its PersistentVolume allows no writes, so no pod may write to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// The last request of `mountwright fsck`. The agent carries out each request once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fsck: Option<FsckRequest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    /// The id of a volume or a snapshot. It is on the same node, unless `transfer` names another.
    pub id: String,
    /// Where that is on the node.
    pub location: Location,
    /// Its filesystem; `none` for a raw block volume.
    pub filesystem: Filesystem,
    /// How long its writers may be made to wait.
    #[schemars(with = "i32", range(min = 1))]
    pub max_pause_seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupSource {
    /// The BackupRepository that holds it.
    pub repository: String,
    /// Its id.
    pub id: String,
    /// That of the volume that it was taken of. A raw volume keeps it.
    pub sector_size: u32,
    /// How many inodes its files take. A filesystem is made with at least as many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inodes: Option<u64>,
}

impl From<&StoredBackupSpec> for BackupSource {
    fn from(stored: &StoredBackupSpec) -> Self {
        let StoredBackupSpec { repository, subject, contents, .. } = stored;
        Self {
            repository: repository.clone(),
            id: subject.id.clone(),
            sector_size: contents.sector_size,
            inodes: contents.inodes,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Transfer {
    /// The node that has the source, or that mounts another driver's volume.
    pub node: NodeName,
    /// The volume on that node of which `source` is a snapshot, taken only for this copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_of: Option<Source>,
    /// The most that is sent in a second, until the source's pods are being stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<Bytes>,
    /// For another driver's volume: its pods have stopped, so the next pass is the last.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub last: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FsckRequest {
    /// This LocalVolume's `metadata.uid`. So a copy that is restored from a backup does not run an old request again.
    pub volume_uid: String,
    /// Any text that differs from the last request's.
    #[schemars(length(min = 1, max = 64))]
    pub id: String,
    /// `Check` mends nothing. `RepairWithoutLog` also discards an XFS log that cannot be replayed.
    pub mode: fsck::Mode,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FsckReport {
    /// That of the request.
    pub id: String,
    /// `Refused`: nothing was run, as because the volume is mounted.
    pub outcome: fsck::Outcome,
    /// The end of what the program printed, or why it was not run.
    pub output: String,
    /// The last run left the filesystem damaged.
    pub damaged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum State {
    Provisioning,
    Committed,
    Erase,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimRef {
    /// The claim's namespace.
    pub namespace: String,
    /// The claim's name.
    pub name: String,
    /// The claim's UID.
    pub uid: String,
    /// The claim's storage class.
    #[serde(default)]
    pub storage_class_name: String,
    /// The claim's access modes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub access_modes: Vec<String>,
    /// The name of the PersistentVolume. Absent: the volume's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
/// What the node's agent did.
pub struct LocalVolumeStatus {
    /// `Ready` is true when the volume is on its disk with its recorded size and identity, and its filesystem
    /// has not failed. `VolumeNearlyFull` is there from 90% of its bytes or inodes, until both are below 85%.
    /// `RestageNeeded` is there while a snapshot would pause it for longer than after a new start of its pods.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// The size that it has, filesystem included.
    #[serde(default)]
    pub size: Option<Bytes>,
    /// Why it has not grown to `spec.size`.
    #[serde(default)]
    pub growth_problem: Option<String>,
    /// The cure by itself, where `growthProblem` ends with one.
    #[serde(default)]
    pub growth_cure: Option<String>,
    /// How full its filesystem is, to within 1%. While it is not mounted, the last figures stay.
    #[serde(default)]
    pub usage: Option<VolumeUsage>,
    /// What came of `spec.fsck`.
    #[serde(default)]
    pub fsck: Option<FsckReport>,
    /// Where an earlier attempt to create the volume left it, if that is not `spec.location`.
    #[serde(default)]
    pub found_in: Option<String>,
    /// The id of what it was filled from, until it is committed.
    #[serde(default)]
    pub copied_from: Option<String>,
    /// How far `spec.transfer` or `spec.backup` has come.
    #[serde(default)]
    pub progress: Option<TransferProgress>,
    /// The successor that it is closed for, once nothing has it mounted any more.
    #[serde(default)]
    pub unused_for: Option<String>,
    /// The successor that its record names, if its spec does not. That happens when etcd is restored.
    #[serde(default)]
    pub closed_for: Option<String>,
}

/// A label of a LocalVolume that has a `transfer`. It is to that transfer's node what [`NODE_LABEL`] is to its own.
pub const SOURCE_NODE_LABEL: &str = "mountwright.dev/source-node";
/// Under the driver's directory: one for each transfer, named by the volume that it fills.
pub const TRANSFERS_DIR: &str = "transfers";
/// In such a directory. The source's agent serves it, and on another node a helper that leads there.
pub const SOURCE_SOCKET: &str = "source.sock";

/// The type of a LocalVolume's condition while the volume is staged without the layer that makes its pause short.
pub const RESTAGE_NEEDED: &str = "RestageNeeded";

/// An annotation that a LocalVolume has until its PersistentVolume is made. It tells a volume that
/// has never been given to anyone from one whose PersistentVolume was deleted.
pub const PENDING: &str = "mountwright.dev/pending-volume";

impl LocalVolumeSpec {
    /// For a volume that exists.
    pub fn committed(attributes: Attributes, size: Bytes, filesystem: Filesystem, claim: Option<ClaimRef>) -> Self {
        let Attributes { node, pool, location } = attributes;
        Self {
            state: State::Committed,
            node,
            pool,
            location,
            size,
            filesystem,
            root: None,
            source: None,
            transfer: None,
            backup: None,
            standby: false,
            succession: None,
            claim,
            mounted: false,
            read_only: false,
            fsck: None,
        }
    }
}

impl Source {
    /// What a transfer into `target` can send: this itself if it is a snapshot, or else a snapshot that is taken for
    /// that transfer. The second result is then its `snapshot_of`.
    pub fn as_of_one_instant(self, target: &VolumeId) -> (Self, Option<Self>) {
        if self.id.parse().is_ok_and(|id: VolumeId| id.is_snapshot()) {
            return (self, None);
        }
        let id = VolumeId::for_snapshot(&format!("{} for {target}", self.id)).to_string();
        (Self { id, ..self.clone() }, Some(self))
    }
}

impl ClaimRef {
    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn reference(&self) -> ObjectReference {
        builtin::reference("PersistentVolumeClaim", Some(&self.namespace), &self.name, Some(&self.uid))
    }
}

impl LocalVolume {
    /// The object, with the label by which its node's agent finds it.
    pub fn labelled(id: &str, spec: LocalVolumeSpec) -> Self {
        let mut local = Self::new(id, spec);
        local.metadata.labels = Some([(NODE_LABEL.into(), local.spec.node.label())].into());
        let source_node = local.spec.transfer.as_ref().map(|transfer| transfer.node.label());
        local.labels_mut().extend(source_node.map(|node| (SOURCE_NODE_LABEL.into(), node)));
        local
    }

    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    /// What is wrong with a volume that may hold data. A change of its spec, as for growth, cures nothing.
    pub fn fault(&self) -> Option<Problem> {
        let is_fault = |ready: &&Condition| !ready.is_true() && self.spec.state == State::Committed;
        condition::ready(self.conditions()).filter(is_fault).map(Condition::to_problem)
    }

    pub fn nearly_full(&self) -> Option<Problem> {
        self.conditions().iter().find(|condition| condition.type_ == NEARLY_FULL).map(Condition::to_problem)
    }

    /// The id of the volume or the snapshot that it has yet to be filled from.
    pub fn awaited_source(&self) -> Option<&str> {
        let source = self.spec.source.as_ref().filter(|_| self.spec.state == State::Provisioning)?;
        Some(&source.id)
    }

    fn is_being_filled(&self) -> bool {
        let has_ended = condition::ready(self.conditions())
            .is_some_and(|ready| [reason::AVAILABLE, reason::GIVEN_UP].contains(&ready.reason.as_str()));
        self.spec.state == State::Provisioning && !has_ended
    }

    /// Its transfer, while that has work to do.
    pub fn active_transfer(&self) -> Option<&Transfer> {
        self.spec.transfer.as_ref().filter(|_| self.is_being_filled())
    }

    /// Its backup, while it is still to be filled from that.
    pub fn awaited_backup(&self) -> Option<&BackupSource> {
        self.spec.backup.as_ref().filter(|_| self.is_being_filled())
    }

    /// What its record names as its source: an id, or for an import its claim's PersistentVolume.
    pub fn source_name(&self) -> Option<&String> {
        let imported = || self.spec.transfer.as_ref().and(self.spec.claim.as_ref())?.volume_name.as_ref();
        let restored = || self.spec.backup.as_ref().map(|backup| &backup.id);
        self.spec.source.as_ref().map(|source| &source.id).or_else(restored).or_else(imported)
    }

    /// Whether it is made, and from its source. An agent that knows no copies makes an empty volume.
    pub fn is_filled(&self) -> bool {
        let copied_from = self.status.as_ref().and_then(|status| status.copied_from.as_ref());
        condition::is_ready(self.conditions()) && copied_from.is_some() && copied_from == self.source_name()
    }

    /// Its claim has been given another volume.
    pub fn is_replaced(&self) -> bool {
        self.spec.succession.as_ref().is_some_and(|succession| succession.step == Step::Replace)
    }

    /// The name of its PersistentVolume, unless that belongs to the volume that it replaces or is replaced by.
    pub fn own_volume_name(&self) -> Option<String> {
        let is_waiting = self.spec.standby && self.annotations().contains_key(PENDING);
        let name = self.spec.claim.as_ref().and_then(|claim| claim.volume_name.clone());
        (!is_waiting && !self.is_replaced()).then(|| name.unwrap_or_else(|| self.name_any()))
    }

    pub fn restage_needed(&self) -> Option<Problem> {
        self.conditions().iter().find(|condition| condition.type_ == RESTAGE_NEEDED).map(Condition::to_problem)
    }

    pub fn usage(&self) -> Option<VolumeUsage> {
        self.status.as_ref()?.usage
    }

    /// The size that it has, or is about to be made with.
    pub fn size(&self) -> Bytes {
        self.status.as_ref().and_then(|status| status.size).unwrap_or(self.spec.size)
    }

    /// The report on the request in its spec, once the agent has seen that request.
    pub fn current_fsck(&self) -> Option<&FsckReport> {
        let request = self.spec.fsck.as_ref()?;
        self.status.as_ref()?.fsck.as_ref().filter(|report| report.id == request.id)
    }

    /// The request to check its filesystem, until that has ended.
    pub fn pending_fsck(&self) -> Option<&FsckRequest> {
        let has_ended = self.current_fsck().is_some_and(|report| report.outcome != fsck::Outcome::Running);
        self.spec.fsck.as_ref().filter(|request| !has_ended && Some(&request.volume_uid) == self.metadata.uid.as_ref())
    }

    /// The `Ready` condition, if the agent has written it for the spec as it is now.
    pub fn current_ready(&self) -> Option<&Condition> {
        condition::ready(self.conditions()).filter(|ready| ready.observed_generation == self.metadata.generation)
    }
}
