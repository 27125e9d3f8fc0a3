//! `BackupRepository`: a restic repository, who may use it, and how it is looked after.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Condition, Problem, duration, names::digest, selector::Selector};

/// The keys of the Secret, beside those of a CredentialRotation.
pub const PASSWORD: &str = "RESTIC_PASSWORD";
pub const REST_USERNAME: &str = "RESTIC_REST_USERNAME";
pub const REST_PASSWORD: &str = "RESTIC_REST_PASSWORD";
pub const PROXY: &str = "HTTPS_PROXY";
/// On each StoredBackup. Its value is the repository's name.
pub const REPOSITORY_LABEL: &str = "mountwright.dev/repository";
/// The type of the condition after old backups could not be removed, or the data could not be checked.
pub const MAINTENANCE_FAILED: &str = "MaintenanceFailed";

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "BackupRepository",
    status = "BackupRepositoryStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "A restic repository that holds backups. Deleting it deletes none of them.",
    validation = Rule::new("size(self.metadata.name) <= 63").message("the name has at most 63 characters"),
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Backups", "type": "integer", "jsonPath": ".status.backups"}"#,
    printcolumn = r#"{"name": "Checked", "type": "date", "jsonPath": ".status.lastCheck.time"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(validation = Rule::new("has(self.url) != has(self.claim)").message("give either url or claim"))]
#[serde(rename_all = "camelCase")]
/// Where it is, and who may use it.
pub struct BackupRepositorySpec {
    /// As restic writes it: `s3:https://HOST/BUCKET/PREFIX`, or `rest:https://HOST/PATH` for restic's REST server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1000))]
    #[x_kube(validation = Rule::new(r"self.matches(r'^(s3:(https?://)?[^\s@/?#]+/[^\s/?#]+|rest:https?://[^\s@/?#]+)(/[^\s?#]*)?$')")
        .message("must be like s3:https://HOST/BUCKET or rest:https://HOST/PATH; a user and a password go in the Secret"))]
    pub url: Option<String>,
    /// A directory on a claim, in place of `url`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<ClaimDirectory>,
    /// A Secret in Mountwright's namespace, with RESTIC_PASSWORD. For S3 it also has AWS_ACCESS_KEY_ID and
    /// AWS_SECRET_ACCESS_KEY, and for a REST server it may have RESTIC_REST_USERNAME and RESTIC_REST_PASSWORD.
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: String,
    /// The namespaces that may back up to it, and restore their own backups from it. `{}` selects all.
    pub allowed_namespaces: Selector,
    /// The bucket's region. Absent: the store is asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64), pattern("^[A-Za-z0-9._-]+$"))]
    pub region: Option<String>,
    /// The certificate authorities to trust, as PEM. Absent: the public ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    /// A proxy, such as `http://proxy.example:3128`. One that needs a password goes in the Secret, as HTTPS_PROXY.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 300), pattern(r"^(https?|socks5)://[^\s@/]+/?$"))]
    pub proxy: Option<String>,
    /// Only list and restore. Nothing is written to the store, not even a lock.
    #[serde(default)]
    pub read_only: bool,
    /// The most that one backup or prune uploads in a second, such as `20Mi`. Absent or 0: no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upload_bytes_per_second: Option<Bytes>,
    /// The same for what one restore, prune or check downloads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub download_bytes_per_second: Option<Bytes>,
    /// A backup, a prune or a check fails if it takes longer.
    #[serde(default = "one_day")]
    #[schemars(length(max = 20))]
    #[x_kube(validation = duration::rule(), validation = Rule::new("!self.matches('^(0+[hms])+$')").message("must be more than 0s"))]
    pub timeout: String,
    /// It also fails once the store has given nothing but errors for this long.
    #[serde(default = "two_minutes")]
    #[schemars(length(max = 20))]
    #[x_kube(validation = duration::rule())]
    pub retry_for: String,
    /// The least time between two prunes, which give the space of removed backups back.
    #[serde(default = "one_day")]
    #[schemars(length(max = 20))]
    #[x_kube(validation = duration::rule())]
    pub prune_interval: String,
    /// When to check the repository and read part of its data back: five cron fields, in UTC.
    #[serde(default = "on_sundays")]
    #[schemars(length(max = 200))]
    #[x_kube(validation = crate::protection_schedule::cron_rule())]
    pub check_schedule: String,
    /// Each check reads the next of so many parts.
    #[serde(default = "eight")]
    #[schemars(with = "i32", range(min = 1, max = 256))]
    pub check_parts: u32,
}

fn one_day() -> String {
    "24h".into()
}

fn two_minutes() -> String {
    "2m".into()
}

fn on_sundays() -> String {
    "0 3 * * 0".into()
}

fn eight() -> u32 {
    8
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct ClaimDirectory {
    /// A claim in Mountwright's namespace, which each node with volumes can mount.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// A directory in it. Absent: its root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1000))]
    #[x_kube(validation = Rule::new("!('..' in self.split('/'))").message("must not lead out of the claim"))]
    pub path: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// What was last found there.
pub struct BackupRepositoryStatus {
    /// `Ready` is true when it was last listed without a fault, and no check has found damage. `MaintenanceFailed`
    /// is there after a removal, a prune or a check has failed, until one of that kind succeeds.
    pub conditions: Vec<Condition>,
    /// A digest of the location where the repository has been seen. It is never initialised there again.
    pub seen_at: Option<String>,
    /// How many backups it holds, of all clusters.
    pub backups: u32,
    /// The last time that its backups were listed.
    pub last_list: Option<Outcome>,
    /// The last time that backups were removed from it.
    pub last_forget: Option<Outcome>,
    /// The last prune.
    pub last_prune: Option<Outcome>,
    /// The last check.
    pub last_check: Option<Outcome>,
    /// The last part of the data that was read back whole, such as `3/8`.
    pub checked_part: Option<Part>,
    /// What a check has found. Retention and pruning stop until a check of that part passes.
    pub damage: Option<Damage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// When its BackupJob was created.
    pub time: Time,
    /// When that ended.
    pub end_time: Time,
    /// The generation of the spec that it ran with.
    pub generation: i64,
    /// The version of the Secret that it began with.
    pub secret_version: String,
    /// Absent: it succeeded.
    #[serde(default)]
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Damage {
    /// The part that was read.
    pub part: Part,
    /// What restic said.
    pub failure: Failure,
}

/// A [`Problem`] in a status or a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    /// One word for programs.
    pub reason: String,
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    #[serde(default)]
    pub cure: Option<String>,
}

impl From<Problem> for Failure {
    fn from(Problem { reason, cause, cure }: Problem) -> Self {
        Self { reason: reason.into(), cause, cure }
    }
}

impl From<Failure> for Problem {
    fn from(Failure { reason, cause, cure }: Failure) -> Self {
        Self { reason: reason.into(), cause, cure }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    /// From 1.
    #[schemars(with = "i32", range(min = 1, max = 256))]
    pub number: u32,
    /// How many parts there are.
    #[schemars(with = "i32", range(min = 1, max = 256))]
    pub of: u32,
}

impl Part {
    pub const ALL: Self = Self { number: 1, of: 1 };
}

impl BackupRepositorySpec {
    pub fn is_s3(&self) -> bool {
        self.url.as_ref().is_some_and(|url| url.starts_with("s3:"))
    }

    /// For people.
    pub fn place(&self) -> String {
        match (&self.url, &self.claim) {
            (None, Some(ClaimDirectory { name, path })) => {
                format!("/{} on claim {name}", crate::text::parts(path.as_deref().unwrap_or_default()).join("/"))
            }
            (url, _) => url.as_deref().unwrap_or_default().trim_end_matches('/').into(),
        }
    }

    pub fn timeout(&self) -> Duration {
        duration::of_field(&self.timeout)
    }

    pub fn retry_for(&self) -> Duration {
        duration::of_field(&self.retry_for)
    }

    pub fn prune_interval(&self) -> Duration {
        duration::of_field(&self.prune_interval)
    }
}

impl BackupRepository {
    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    /// What `status.seenAt` is once the repository has been seen where the spec says.
    pub fn place_digest(&self) -> String {
        digest(&self.spec.place())
    }

    /// Whether it has ever been listed at its present location.
    pub fn has_been_seen(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.seen_at == Some(self.place_digest()))
    }

    /// Why it is not Ready, if that is known for the spec as it is now.
    pub fn fault(&self) -> Option<Problem> {
        let is_fault =
            |ready: &&Condition| ready.status == "False" && ready.observed_generation == self.metadata.generation;
        crate::condition::ready(self.conditions()).filter(is_fault).map(Condition::to_problem)
    }

    pub fn failed_maintenance(&self) -> Option<Problem> {
        self.conditions().iter().find(|condition| condition.type_ == MAINTENANCE_FAILED).map(Condition::to_problem)
    }
}
