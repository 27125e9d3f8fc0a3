//! The part of a StorageNode that is about remote filesystems. The agent reads no pod and no
//! RemoteFilesystem: it mounts only what the controller has granted here.

use k8s_openapi::api::core::v1::ObjectReference;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Bytes, Problem, builtin,
    remote_filesystem::{KernelMount, NOT_UPLOADED},
};

/// Under the driver's directory in kubelet's: each client's mounts, in a directory of its name.
pub const REMOTES_DIR: &str = "remotes";
/// Beside it: each client's cache, in a directory of its name.
pub const CACHES_DIR: &str = "caches";
/// Beside it: what every helper gets.
pub const HELPERS_DIR: &str = "shared";
/// A claim's directory is at most this deep, unless its PersistentVolume was written by hand.
pub const CLAIM_DEPTH: usize = 2;
/// The name of a front is this, and then the name of its client.
pub const FRONT_PREFIX: &str = "front-";

pub fn front_of(client: &str) -> String {
    format!("{FRONT_PREFIX}{client}")
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemoteClient {
    /// The name of this mount of the filesystem.
    pub name: String,
    /// The RemoteFilesystem, or the PersistentVolume of a ReadWriteMany claim.
    pub filesystem: String,
    /// Pods get it read-only.
    #[serde(default)]
    pub read_only: bool,
    /// What the agent has the kernel mount. Absent: a FUSE client in a helper pod mounts the filesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelMount>,
    /// As in the RemoteFilesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hang_timeout_seconds: Option<u32>,
    /// As in the RemoteFilesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flush_period_seconds: Option<u32>,
    /// As in the RemoteFilesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upload_timeout_seconds: Option<u32>,
    /// As in the RemoteFilesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_timeout_seconds: Option<u32>,
    /// As in the RemoteFilesystem.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remembered_writes: Option<Bytes>,
    /// As in the RemoteFilesystem.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub claims_trust_each_other: bool,
    /// Why it cannot be mounted now, such as a helper that does not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The cure by itself, where `problem` ends with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
    /// One word for programs that stands for `problem`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The pods' volumes that it serves.
    #[serde(default)]
    pub users: Vec<RemoteUser>,
    /// The directories of deleted claims that the agent is to remove.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erase: Vec<String>,
}

/// The reasons of a problem with one of a node's mounts.
pub mod reason {
    /// For a problem that has no reason of its own.
    pub const UNAVAILABLE: &str = "MountUnavailable";
    /// Not a fault: the mount or its server is on its way.
    pub const STARTING: &str = "Starting";
    /// Pods have the mount, and nothing serves it. That is normal for a moment.
    pub const DEAD: &str = "MountDead";
    pub const KEY_REFUSED: &str = "KeyRefused";
    pub const NO_ALLOW_OTHER: &str = "NoAllowOther";
    pub const BACKEND_SLOW: &str = "BackendSlow";
    pub const BACKEND_FAILING: &str = "BackendFailing";
    pub const CRASH_LOOP: &str = "CrashLoop";
    /// Calls have waited in the front for as long as they may, and fail now.
    pub const PAUSE_TIMED_OUT: &str = "PauseTimedOut";
}

fn read_problem(why: &Option<String>, problem: &Option<String>, cure: &Option<String>) -> Option<Problem> {
    let why = why.clone().unwrap_or_else(|| reason::UNAVAILABLE.into());
    Some(Problem::from_status(why, problem.as_ref()?, cure.as_deref()))
}

impl ClientReport {
    /// What the agent has found wrong.
    pub fn to_problem(&self) -> Option<Problem> {
        read_problem(&self.reason, &self.problem, &self.cure)
    }
}

impl RemoteClient {
    /// Why it cannot be mounted now.
    pub fn to_problem(&self) -> Option<Problem> {
        read_problem(&self.reason, &self.problem, &self.cure)
    }

    pub fn set_problem(&mut self, problem: Option<&Problem>) {
        (self.problem, self.cure) = Problem::to_status(problem);
        self.reason = problem.map(|problem| problem.reason.to_string());
    }

    /// Whether it is a ReadWriteMany volume of ours.
    pub fn is_shared_volume(&self) -> bool {
        self.name.starts_with(crate::node_exports::MOUNT_PREFIX)
    }

    /// What messages call it.
    pub fn title(&self) -> String {
        format!("{} {}", if self.is_shared_volume() { "volume" } else { "RemoteFilesystem" }, self.filesystem)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RemoteUser {
    /// The pod's UID.
    pub pod: String,
    /// The PersistentVolume's name.
    pub volume: String,
    /// The volume's directory in the filesystem.
    #[serde(default)]
    pub path: String,
    /// The volume's mount options.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    /// Why the pod may not mount it. A mount that it has already stays.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// The cure by itself, where `refusal` ends with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl RemoteUser {
    pub fn to_problem(&self) -> Option<Problem> {
        read_problem(&None, &self.refusal, &self.cure)
    }

    /// The first refusal stays.
    pub fn refuse(&mut self, problem: Option<&Problem>) {
        if self.refusal.is_none() {
            (self.refusal, self.cure) = Problem::to_status(problem);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HealedPod {
    /// The pod's UID.
    pub uid: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its annotation `mountwright.dev/repair`.
    #[serde(default)]
    pub repair: Repair,
    /// It is being deleted.
    #[serde(default)]
    pub terminating: bool,
}

impl HealedPod {
    pub fn reference(&self) -> ObjectReference {
        builtin::reference("Pod", Some(&self.namespace), &self.name, Some(&self.uid))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Repair {
    #[default]
    Remount,
    Restart,
    Off,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClientReport {
    /// The entry of `spec.remotes`.
    pub name: String,
    /// The filesystem is mounted. If there is a `problem` too, calls through it are slow or fail.
    #[serde(default)]
    pub serving: bool,
    /// A pod has it mounted.
    #[serde(default)]
    pub in_use: bool,
    /// The client's Secret has changed since it started.
    #[serde(default)]
    pub old_secret: bool,
    /// What is wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The cure by itself, where `problem` ends with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
    /// One word for programs that stands for `problem`, such as `KeyRefused`, `NoAllowOther`, `BackendSlow`,
    /// `BackendFailing` or `CrashLoop`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The first call through the mount has not returned yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unchecked: bool,
    /// Its mount died under a pod within the last 30 s, and has been replaced.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub just_repaired: bool,
    /// The directories of `erase` that are gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erased: Vec<String>,
    /// Why the other directories of `erase` are still there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub erase_problem: Option<String>,
    /// What a new client waits for, before it takes over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handover: Option<String>,
    /// Files that pods wrote, and that could not be uploaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsent: Option<UnsentFiles>,
    /// With `openFiles: Keep`, what the front has seen since it started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub front: Option<FrontReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FrontReport {
    /// How often a new client has taken over behind it.
    pub pauses: u32,
    /// How long calls waited the last time.
    pub pause_milliseconds: u32,
    /// How many files have lost writes or locks.
    pub lost_count: u32,
    /// Those of the last ten minutes: up to 5 in each claim's directory, and 50 in all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<LostFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LostFile {
    /// From the root of the filesystem.
    pub path: String,
    /// Why it could not be kept.
    pub cause: Loss,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Loss {
    Replaced,
    TooLarge,
    Refused,
    LockTaken,
    CutShort,
}

impl LostFile {
    /// Its path from this directory of the filesystem, if it is in there.
    pub fn path_in(&self, directory: &str) -> Option<&std::path::Path> {
        std::path::Path::new(&self.path).strip_prefix(directory).ok()
    }

    /// `shown` is its path as the reader knows it.
    pub fn to_problem(&self, node: &str, shown: &std::path::Path) -> Problem {
        let write_again = "check the file, and write it again";
        let (why, cure) = match self.cause {
            Loss::Replaced => ("it has been replaced or deleted on the backend", write_again),
            Loss::TooLarge => (
                "it had more writes than could be remembered",
                "write it again, and raise fuse.rememberedWrites or close such files sooner",
            ),
            Loss::Refused => ("the client refused to store it", write_again),
            Loss::CutShort => ("a truncation was under way, and no client came in time to finish it", write_again),
            Loss::LockTaken => {
                let cause = format!(
                    "node {node}: calls on the open file {} fail, because another node took its lock while the \
                     client was replaced",
                    shown.display()
                );
                return Problem::new("LockLost", cause).with_cure("open the file again, or restart its pod");
            }
        };
        let cause = format!(
            "node {node}: writes to {} that the client had not stored are lost, because {why}",
            shown.display()
        );
        Problem::new("WritesLost", cause).with_cure(cure)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnsentFiles {
    /// The RemoteFilesystem.
    pub filesystem: String,
    /// Where they are on the node.
    pub directory: String,
    /// How many are uploaded as soon as the backend takes them.
    pub waiting: u32,
    /// How many are never uploaded, because the backend may have changed since, or they are damaged or too large.
    pub kept: u32,
    /// One path for each of up to 50 directories.
    pub examples: Vec<String>,
    /// Why the client cannot be started again yet, for the next attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_waits: Option<String>,
    /// The client has been given another cache directory since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_former_cache: bool,
}

impl UnsentFiles {
    /// A path within this directory of the filesystem.
    pub fn example_in(&self, directory: &str) -> Option<&std::path::Path> {
        self.examples.iter().find_map(|path| std::path::Path::new(path).strip_prefix(directory).ok())
    }

    /// What is wrong and what to do, with one of the files.
    pub fn to_problem(&self, node: &str, example: Option<&std::path::Path>) -> Problem {
        let Self { filesystem, directory, waiting, kept, .. } = self;
        let example = example.map(|path| format!(", such as {}", path.display())).unwrap_or_default();
        let cause = format!(
            "node {node} holds files of RemoteFilesystem {filesystem} that could not be uploaded ({} in all){example}",
            waiting + kept
        );
        let retried = match &self.retry_waits {
            _ if self.in_former_cache => format!(
                "the client no longer has its cache in {directory}: put its --cache-dir and podTemplate back as they were until they are uploaded"
            ),
            Some(obstacle) => format!(
                "the client must start again to upload them from {directory}, and cannot while {obstacle}: wait for that to end, or stop that pod"
            ),
            None => format!(
                "put right what their helper's log names, such as the keys, and they are uploaded by themselves from {directory}"
            ),
        };
        let set_aside = format!(
            "those in {directory}/kept could replace newer data, or are damaged or too large: take what you want from there, then remove that directory"
        );
        let cures = [(*waiting > 0).then_some(retried), (*kept > 0).then_some(set_aside)];
        Problem::new(NOT_UPLOADED, cause).with_cure(Vec::from_iter(cures.into_iter().flatten()).join(", but "))
    }
}
