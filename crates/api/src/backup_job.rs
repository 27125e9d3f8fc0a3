//! `BackupJob`: one piece of work for restic. The controller gives it its turn and a helper pod, the helper reports
//! on it, and for a backup or a restore the node's agent hands that helper the volume.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Bytes, Condition, LocalVolume, NodeName, Problem, VolumeId,
    backup_repository::{Failure, Part},
    condition,
    local_snapshot::Progress,
    local_volume::Source,
    names::{NODE_LABEL, digest},
    stored_backup::{Contents, Subject},
};

/// Under the driver's directory: one for each job of the node, and restic's cache.
pub const JOBS_DIR: &str = "backup-jobs";
pub const CACHE_DIR: &str = "backup-cache";
/// In a job's directory. The agent serves it.
pub const SOCKET: &str = "agent.sock";

/// The reasons of the `Ready` condition.
pub mod reason {
    pub const WAITING: &str = "Waiting";
    pub const WORKING: &str = "Working";
    pub const DONE: &str = "Done";

    pub const WRONG_PASSWORD: &str = "WrongPassword";
    pub const WRONG_KEY: &str = "WrongKey";
    pub const UNREACHABLE: &str = "StoreUnreachable";
    pub const UNTRUSTED: &str = "StoreUntrusted";
    pub const FULL: &str = "StoreFull";
    pub const STORE_FAILED: &str = "StoreFailed";
    pub const TOO_SLOW: &str = "TooSlow";
    pub const LOCKED: &str = "Locked";
    pub const NOT_EMPTY: &str = "NotEmpty";
    pub const NO_REPOSITORY: &str = "NoRepository";
    pub const INVALID_SETTINGS: &str = "InvalidSettings";
    pub const DAMAGED: &str = "Damaged";
    /// A file could not be read, or could not be written as it was.
    pub const INCOMPLETE: &str = "Incomplete";
    pub const DOES_NOT_FIT: &str = "DoesNotFit";
    /// The agent cannot give the view, or the new volume.
    pub const VOLUME_UNAVAILABLE: &str = "VolumeUnavailable";
    pub const HELPER_FAILED: &str = "HelperFailed";
}

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "BackupJob",
    status = "BackupJobStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "One piece of work on a BackupRepository. Read it; Mountwright writes it, and deletes it soon after its end.",
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Task", "type": "string", "jsonPath": ".spec.task"}"#,
    printcolumn = r#"{"name": "Repository", "type": "string", "jsonPath": ".spec.repository"}"#,
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".status.node"}"#,
    printcolumn = r#"{"name": "Done", "type": "string", "jsonPath": ".status.progress.done"}"#,
    printcolumn = r#"{"name": "Total", "type": "string", "jsonPath": ".status.progress.total"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("self == oldSelf").message("the spec is fixed"),
    validation = Rule::new("has(self.backup) == (self.task == 'Backup') && has(self.restore) == (self.task == 'Restore')")
        .message("backup and restore go with the tasks of those names")
)]
#[serde(rename_all = "camelCase")]
/// What is to be done.
pub struct BackupJobSpec {
    /// The BackupRepository.
    pub repository: String,
    /// `List` makes the StoredBackups agree with the repository. `Forget` removes those that are to be erased, and
    /// `Prune` also gives their space back. `Check` reads data back.
    #[schemars(length(max = 16))]
    pub task: Task,
    /// For `Backup`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<BackupOrder>,
    /// For `Restore`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<RestoreOrder>,
    /// For `Check`: the part of the data to read. Absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Task {
    Backup,
    Restore,
    List,
    Forget,
    Prune,
    Check,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BackupOrder {
    /// What to back up. It is on the subject's node.
    pub volume: Source,
    /// What the backup's record is to say.
    pub subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreOrder {
    /// The LocalVolume to fill.
    pub volume_id: String,
    /// Its node.
    pub node: NodeName,
    /// Its claim's namespace.
    pub namespace: String,
    /// The backup to fill it from.
    pub backup_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// How far it has come.
pub struct BackupJobStatus {
    /// `Ready` is true once it has succeeded. Until then it says what is being done, or why the last attempt failed.
    pub conditions: Vec<Condition>,
    /// It is `Pending` until its turn, and again between two attempts.
    pub phase: Phase,
    /// How many helper pods it has had.
    pub attempts: u32,
    /// When the first attempt began.
    pub start_time: Option<Time>,
    /// When the last attempt began or, between two, when it ended.
    pub attempt_time: Option<Time>,
    /// When the job ended.
    pub end_time: Option<Time>,
    /// The generation of the repository's spec when the last attempt began.
    pub generation: Option<i64>,
    /// The version of its Secret at that time.
    pub secret_version: Option<String>,
    /// Where restic has run. Every later attempt runs there too.
    pub node: Option<NodeName>,
    /// What has been gone over.
    pub progress: Option<Progress>,
    /// What a backup took.
    pub statistics: Option<Statistics>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Statistics {
    /// How many files it has.
    pub files: u64,
    /// How many of them were new or changed, and so were read.
    pub files_read: u64,
    /// What it has added to the repository, after compression.
    pub added: Bytes,
}

impl Phase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl Task {
    pub fn name(self) -> &'static str {
        match self {
            Self::Backup => "backup",
            Self::Restore => "restore",
            Self::List => "list",
            Self::Forget => "forget",
            Self::Prune => "prune",
            Self::Check => "check",
        }
    }

    /// Whether restic locks every other run out for it.
    pub fn is_exclusive(self) -> bool {
        matches!(self, Self::Forget | Self::Prune | Self::Check)
    }
}

impl BackupJobSpec {
    pub fn plain(repository: &str, task: Task) -> Self {
        Self { repository: repository.into(), task, backup: None, restore: None, part: None }
    }

    /// The node and the namespace of its volume.
    pub fn place(&self) -> Option<(&NodeName, &String)> {
        let of_backup = self.backup.as_ref().map(|order| (&order.subject.node, &order.subject.namespace));
        of_backup.or(self.restore.as_ref().map(|order| (&order.node, &order.namespace)))
    }
}

pub fn name_for_backup(id: &str) -> String {
    format!("backup-{id}")
}

/// A later LocalVolume with the same id gets another job.
pub fn name_for_restore(volume: &LocalVolume) -> String {
    format!("restore-{}", digest(&volume.uid().unwrap_or_default()))
}

impl BackupJob {
    /// The object, with the label by which its node's agent finds it.
    pub fn labelled(name: &str, spec: BackupJobSpec) -> Self {
        let mut job = Self::new(name, spec);
        let node = job.spec.place().map(|(node, _)| node.label());
        job.labels_mut().extend(node.map(|node| (NODE_LABEL.into(), node)));
        job
    }

    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn phase(&self) -> Phase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    pub fn progress(&self) -> Option<Progress> {
        self.status.as_ref()?.progress
    }

    /// Why it has failed, or what holds it up.
    pub fn problem(&self) -> Option<Problem> {
        let is_fine = |ready: &&Condition| [reason::WAITING, reason::WORKING, reason::DONE].contains(&&*ready.reason);
        condition::ready(self.conditions()).filter(|ready| !is_fine(ready)).map(Condition::to_problem)
    }

    /// What it is doing or waiting for, or else its problem.
    pub fn latest_word(&self) -> Problem {
        let ready = condition::ready(self.conditions());
        ready.map_or_else(|| Problem::new(reason::WAITING, "waiting for its turn"), Condition::to_problem)
    }

    /// What owns a backup's view in its volume's pool.
    pub fn view_id(&self) -> VolumeId {
        VolumeId::for_backup(&self.uid().unwrap_or_default())
    }
}

/// What a helper asks of its node's agent, on a connection for each question. Agents and helpers of different releases
/// meet, so this and [`Answer`] only ever gain variants and fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Give me the backup's view, or the restore's empty volume.
    Open,
    /// Does the view still show this instant?
    Look(MicroTime),
    /// I have let go of the view.
    Release,
    /// I have filled the volume, and let go of it.
    Commit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// It comes with a descriptor: of a mount, or of a raw volume's bytes.
    View(Contents),
    /// The same for a restore.
    Volume,
    Done,
    /// Ask again. The text says what is being done meanwhile.
    Later(String),
    /// Another attempt may succeed.
    NotNow(Failure),
    Refused(Failure),
}
