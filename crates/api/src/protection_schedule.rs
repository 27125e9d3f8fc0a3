//! `ProtectionSchedule`: snapshots and backups of a namespace's claims, taken on a schedule and kept by rule.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, selector::Selector};

/// A label on each VolumeSnapshot and VolumeBackup that a schedule has made. Its value is the schedule's name.
pub const SCHEDULE_LABEL: &str = "mountwright.dev/schedule";
/// An annotation on the same: the time for which its run was due.
pub const RUN: &str = "mountwright.dev/run";
/// The type of the condition while a claim's backups are behind.
pub const BACKUP_LATE: &str = "BackupLate";
/// The type of the condition, and the reason of the Event, after a run that did not happen on time.
pub const MISSED_RUN: &str = "MissedRun";

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("has(self.snapshots) || has(self.backups)").message("give snapshots, backups or both"))]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "ProtectionSchedule",
    namespaced,
    status = "ProtectionScheduleStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Takes snapshots and backups of the claims that it selects, and keeps them by rule. Deleting it deletes none.",
    validation = Rule::new("size(self.metadata.name) <= 63").message("the name has at most 63 characters"),
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Schedule", "type": "string", "jsonPath": ".spec.schedule"}"#,
    printcolumn = r#"{"name": "Claims", "type": "integer", "jsonPath": ".status.claims"}"#,
    printcolumn = r#"{"name": "Snapshots", "type": "integer", "jsonPath": ".status.snapshots"}"#,
    printcolumn = r#"{"name": "Backups", "type": "integer", "jsonPath": ".status.backups"}"#,
    printcolumn = r#"{"name": "Last", "type": "date", "jsonPath": ".status.lastScheduleTime"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[serde(rename_all = "camelCase")]
/// What to protect, when, and for how long.
pub struct ProtectionScheduleSpec {
    /// The claims of this namespace, by their labels. `{}` selects all. Only Mountwright's local volumes count.
    pub claim_selector: Selector,
    /// A cron expression of five fields, such as `0 * * * *`, or one of `@hourly`, `@daily`, `@weekly`, `@monthly`
    /// and `@yearly`. It is in UTC.
    #[schemars(length(max = 200))]
    #[x_kube(validation = cron_rule())]
    pub schedule: String,
    /// Take nothing and remove nothing. The runs that pass meanwhile do not count as missed.
    #[serde(default)]
    pub suspend: bool,
    /// The snapshots to take.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Snapshots>,
    /// The backups to take.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backups: Option<Backups>,
}

pub(crate) fn cron_rule() -> kube::core::Rule {
    kube::core::Rule::new(r"self.matches(r'^\s*(@[a-zA-Z]+|\S+(\s+\S+){4})\s*$')").message(
        "must be five cron fields in UTC, such as '0 * * * *', or @hourly, @daily, @weekly, @monthly or @yearly",
    )
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Backups {
    /// A BackupRepository that allows this namespace.
    #[schemars(length(min = 1, max = 63))]
    pub repository: String,
    /// Which of a claim's good backups stay there. A backup stays if any rule keeps it.
    pub keep: Keep,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshots {
    /// Their VolumeSnapshotClass. Absent: the driver's default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub class_name: Option<String>,
    /// Which of a claim's good snapshots stay. A snapshot stays if any rule keeps it.
    pub keep: Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(
    validation = Rule::new("self.last + self.hourly + self.daily + self.weekly + self.monthly > 0")
        .message("keep at least one: set last, hourly, daily, weekly or monthly"),
    validation = Rule::new("self.last + self.hourly + self.daily + self.weekly + self.monthly <= 200")
        .message("the rules may keep at most 200 for a claim")
)]
pub struct Keep {
    /// The newest so many.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = 200))]
    pub last: u32,
    /// The newest of each hour, for so many hours that have one.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = 200))]
    pub hourly: u32,
    /// The same for days, in UTC.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = 200))]
    pub daily: u32,
    /// The same for weeks, which begin on Monday.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = 200))]
    pub weekly: u32,
    /// The same for months.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0, max = 200))]
    pub monthly: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// What has been done.
pub struct ProtectionScheduleStatus {
    /// `Ready` is true when the schedule selects a claim, and the newest snapshot or backup of none has failed.
    /// `MissedRun` is there from a run that was missed until one is on time. `BackupLate` is there while a claim has
    /// no good backup although two runs have come due since its last.
    pub conditions: Vec<Condition>,
    /// How many claims it selects.
    pub claims: u32,
    /// How many of its snapshots are ready.
    pub snapshots: u32,
    /// How many of its backups the repository holds.
    pub backups: u32,
    /// The time for which the last run was due.
    pub last_schedule_time: Option<Time>,
    /// When the next run is due.
    pub next_schedule_time: Option<Time>,
    /// Each selected claim has a good snapshot and a good backup, as far as they are asked for, from this run or a
    /// later one. Absent: one of them has none.
    pub last_success_time: Option<Time>,
}

impl ProtectionSchedule {
    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn late_backup(&self) -> Option<&Condition> {
        self.conditions().iter().find(|condition| condition.type_ == BACKUP_LATE)
    }

    pub fn missed_run(&self) -> Option<&Condition> {
        self.conditions().iter().find(|condition| condition.type_ == MISSED_RUN)
    }
}
