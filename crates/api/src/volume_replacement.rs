//! `VolumeReplacement`: the controller's own state of one VolumeMove or VolumeRestore. It is apart from those so that
//! no tenant can write it, and so that it outlives them: to undo what was begun, and to keep the originals.

use k8s_openapi::{
    api::core::v1::PersistentVolume,
    apimachinery::pkg::apis::meta::v1::{MicroTime, Time},
};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Bytes, Condition, NodeName,
    local_volume::{BackupSource, ClaimRef, Filesystem, Location, Source, Transfer},
    volume_move::{Request, RequestKind},
};

/// Of one pod, or of pods that share claims.
pub const MOST_CLAIMS: usize = 16;
/// Of the name of a PersistentVolume that stands for another driver's volume.
pub const STAND_IN_PREFIX: &str = "original-of-";
/// Begins the name of a claim that never exists. A PersistentVolume is reserved for it while its pods are stopped.
pub const PLACEHOLDER: &str = "replaced-by-";

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "VolumeReplacement",
    status = "VolumeReplacementStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "The state of one move or restore, until its originals are erased. Read it; Mountwright writes it.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Stage", "type": "string", "jsonPath": ".spec.stage"}"#,
    printcolumn = r#"{"name": "Namespace", "type": "string", "jsonPath": ".spec.request.namespace"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.volumes[0].claim.name"}"#,
    printcolumn = r#"{"name": "Kept until", "type": "string", "jsonPath": ".spec.keptUntil"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[x_kube(
    validation = Rule::new("self.stage == oldSelf.stage || oldSelf.stage + '>' + self.stage in ['Copying>Stopping', 'Stopping>Switching', 'Switching>Done', 'Copying>RollingBack', 'Stopping>RollingBack', 'RollingBack>RolledBack']")
        .message("stage moves one way: Copying, Stopping, Switching, Done; or before Switching to RollingBack, RolledBack")
)]
#[serde(rename_all = "camelCase")]
/// What the controller has decided.
pub struct VolumeReplacementSpec {
    /// `Switching` is the point of no return. All of its claims pass each stage together.
    #[schemars(length(max = 16))]
    pub stage: Stage,
    /// What has asked for it.
    pub request: RequestRef,
    /// One entry for each claim.
    #[schemars(length(min = 1, max = 16))]
    pub volumes: Vec<Member>,
    /// When `Stopping` began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<MicroTime>,
    /// When all of the claims were Lost. No pod that is created later has had an old volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_at: Option<MicroTime>,
    /// When the claims were bound again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_at: Option<MicroTime>,
    /// How long the originals stay, as the request last said.
    pub keep_seconds: u64,
    /// When they are erased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_until: Option<Time>,
    /// Why it is rolled back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The cure by itself, where `problem` ends with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    Copying,
    Stopping,
    Switching,
    Done,
    RollingBack,
    RolledBack,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct RequestRef {
    /// Its kind.
    pub kind: RequestKind,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The claim, with the class and the name that its new PersistentVolume gets.
    pub claim: ClaimRef,
    /// The id of its present volume. Absent: that is another driver's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original: Option<String>,
    /// Where that is, for people.
    pub place: String,
    /// Its new volume.
    pub target: Target,
    /// The new PersistentVolume's mount options. Absent: those of the present one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_options: Option<Vec<String>>,
    /// The new PersistentVolume is retained, whatever the present one's reclaim policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retain: bool,
    /// The present PersistentVolume as JSON, as it was when `Stopping` began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// Its id.
    pub id: String,
    /// Its node.
    pub node: NodeName,
    /// Its StoragePool.
    pub pool: String,
    /// Where it is on the node.
    pub location: Location,
    /// Its size.
    pub size: Bytes,
    /// Its filesystem; `none` for a raw block volume.
    pub filesystem: Filesystem,
    /// The volume or the snapshot that it is filled from. Absent: a backup, or another driver's volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// The backup that it is filled from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupSource>,
    /// How it is filled. Absent: as a copy on its own node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transfer: Option<Transfer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
/// How it stands.
pub struct VolumeReplacementStatus {
    /// `Ready` is true once the claims are bound to their new volumes.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

impl Stage {
    /// Whether the claims may be given no other move, and must not grow.
    pub fn is_under_way(self) -> bool {
        !matches!(self, Self::Done | Self::RolledBack)
    }
}

impl From<&Request> for RequestRef {
    fn from(request: &Request) -> Self {
        Self {
            kind: request.kind(),
            namespace: request.namespace().into(),
            name: request.name().into(),
            uid: request.uid().into(),
        }
    }
}

impl RequestRef {
    /// That of its VolumeReplacement.
    pub fn replacement_name(&self) -> String {
        format!("replacement-{}", self.uid)
    }
}

impl Member {
    pub fn volume_name(&self) -> &str {
        self.claim.volume_name.as_deref().unwrap_or_default()
    }

    pub fn saved_volume(&self) -> Option<PersistentVolume> {
        serde_json::from_str(self.saved.as_ref()?).ok()
    }

    /// For another driver's volume: the name of the second PersistentVolume, through which a helper reads it and
    /// which stands for it afterwards.
    pub fn stand_in_name(&self) -> String {
        format!("{STAND_IN_PREFIX}{}", self.target.id)
    }
}

impl VolumeReplacement {
    /// One that has just been admitted.
    pub fn begin(request: &Request, volumes: Vec<Member>) -> Self {
        let spec = VolumeReplacementSpec {
            stage: Stage::Copying,
            request: request.into(),
            volumes,
            stopped_at: None,
            lost_at: None,
            resumed_at: None,
            keep_seconds: request.keep_original.as_secs(),
            kept_until: None,
            problem: None,
            cure: None,
        };
        Self::new(&spec.request.replacement_name(), spec)
    }

    /// Whether it is under way, and has the claim of this UID.
    pub fn is_replacing(&self, claim_uid: &str) -> bool {
        self.spec.stage.is_under_way() && self.spec.volumes.iter().any(|member| member.claim.uid == claim_uid)
    }

    /// The volumes that it keeps although no PersistentVolume may have them.
    pub fn held_volumes(&self) -> Vec<String> {
        let stage = self.spec.stage;
        let originals = self.spec.volumes.iter().filter_map(|member| member.original.clone());
        let targets = self.spec.volumes.iter().map(|member| member.target.id.clone());
        match stage {
            Stage::Copying | Stage::Stopping | Stage::Switching => originals.chain(targets).collect(),
            Stage::Done | Stage::RollingBack => originals.collect(),
            Stage::RolledBack => Vec::new(),
        }
    }
}
