//! `StorageNode`: the controller writes what a node should offer, and its agent what it found.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use values::{NodePool, ThinUse};

use crate::{
    Bytes, Condition, Problem,
    local_volume::Location,
    node_directory::{DirectoryReport, DirectorySet},
    node_exports::{ExportReport, NodeExport},
    node_remotes::{self, ClientReport, HealedPod, RemoteClient},
    node_repairs::{FailingRepair, Repairs},
    orphan::Orphan,
};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "StorageNode",
    status = "StorageNodeStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Mountwright's view of the Node of the same name. Read it; Mountwright writes it.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
/// What the controller resolved for this node.
pub struct StorageNodeSpec {
    /// One entry for each directory, volume group or thin pool in which a pool keeps volumes on this node.
    #[serde(default)]
    pub pools: Vec<NodePool>,
    /// One entry for each mount of a remote filesystem that this node's pods need.
    #[serde(default)]
    pub remotes: Vec<RemoteClient>,
    /// The pods whose mounts may need repair.
    #[serde(default)]
    pub pods: Vec<HealedPod>,
    /// One entry for each NFS server on this node.
    #[serde(default)]
    pub exports: Vec<NodeExport>,
    /// One entry for each NodeDirectory that matches this node.
    #[serde(default)]
    pub directories: Vec<DirectorySet>,
    /// The UIDs of the helper pods that were deleted more than 30 s ago, and are still there.
    #[serde(default, rename = "deletedHelpers")]
    pub deleted_helpers: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
/// What the node's agent found.
pub struct StorageNodeStatus {
    /// `Ready` is true when kubelet has accepted the driver and every pool works.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// One entry for each entry of `spec.pools` that has been examined.
    #[serde(default)]
    pub pools: Vec<PoolReport>,
    /// One entry for each entry of `spec.remotes` that has been examined, or is still mounted.
    #[serde(default)]
    pub remotes: Vec<ClientReport>,
    /// One entry for each entry of `spec.exports` that has been examined.
    #[serde(default)]
    pub exports: Vec<ExportReport>,
    /// One entry for each entry of `spec.directories` that has been applied.
    #[serde(default)]
    pub directories: Vec<DirectoryReport>,
    /// The addresses that the node's NFS requests may come from. Listed only while it mounts a ReadWriteMany volume.
    #[serde(default)]
    pub addresses: Vec<String>,
    /// The repairs of pods' mounts since the agent started.
    #[serde(default)]
    pub repairs: Repairs,
    /// What the agent found of the machine when it started.
    #[serde(default)]
    pub machine: Machine,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolReport {
    /// The StoragePool.
    pub name: String,
    /// The location that was examined.
    pub location: Location,
    /// A digest of the entry of `spec.pools` that was examined. Absent: the report is from before the agent
    /// started, and the location is being examined again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// Why no volume can be made there, and the cure. Absent: it works.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The cure by itself, where `problem` ends with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
    /// The total size of the volumes that the location can hold, including those that exist.
    #[serde(default)]
    pub capacity: Bytes,
    /// Volumes there have a multiple of this size, such as a volume group's extent. Absent: 1Mi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<Bytes>,
    /// The space that snapshots take there, apart from those that are orphans.
    #[serde(default)]
    pub snapshot_size: Bytes,
    /// How many orphans the location has: volumes and snapshots that have no object of ours. They are erased only on request.
    #[serde(default)]
    pub orphan_count: u32,
    /// The space that the orphans take.
    #[serde(default)]
    pub orphan_size: Bytes,
    /// The largest orphans, up to 500.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub orphans: Vec<Orphan>,
    /// For each orphan that is not listed, a digest of its claim's `namespace/name`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unlisted_claims: Vec<String>,
    /// How full the thin pool is, if this is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thin: Option<ThinUse>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Machine {
    /// The agent's version.
    pub version: String,
    /// The kernel's release.
    pub kernel: String,
    /// The right value for the chart's `distribution` on this node. Empty: none of those that the chart knows.
    pub distribution: String,
    /// The value that the chart was given.
    pub installed_for: String,
    /// A repair can put the new mount beneath the dead one.
    pub swaps_beneath: bool,
    /// Callers wait while a FUSE client is restarted, and do not fail.
    pub callers_wait: bool,
    /// The kernel modules and the programs that the agent did not find.
    pub lacks: Vec<String>,
}

/// The reasons of a StorageNode's `Ready` condition.
pub mod reason {
    pub const SERVING: &str = "Serving";
    pub const POOL_UNAVAILABLE: &str = "PoolUnavailable";
    pub const NOT_REGISTERED: &str = "NotRegistered";
    pub const STOPPED: &str = "Stopped";
}

impl PoolReport {
    /// Why no volume can be made there.
    pub fn to_problem(&self) -> Option<Problem> {
        Some(Problem::from_status(reason::POOL_UNAVAILABLE, self.problem.as_ref()?, self.cure.as_deref()))
    }

    /// A location that has a problem may still have been measured, as a thin pool that is too full.
    pub fn was_measured(&self) -> bool {
        self.unit.is_some()
    }
}

impl StorageNode {
    pub fn pool_reports(&self) -> &[PoolReport] {
        self.status.as_ref().map_or(&[], |status| &status.pools)
    }

    /// What pods on the node wrote to remote filesystems, and could not be uploaded.
    pub fn unsent_files(&self) -> impl Iterator<Item = &crate::node_remotes::UnsentFiles> {
        self.status.iter().flat_map(|status| &status.remotes).filter_map(|report| report.unsent.as_ref())
    }

    /// The files of this mount that its front has lately had to fail.
    pub fn lost_files(&self, grant: &RemoteClient) -> &[node_remotes::LostFile] {
        self.report_on_client(&grant.name).and_then(|report| report.front.as_ref()).map_or(&[], |front| &front.lost)
    }

    pub fn report_on_client(&self, name: &str) -> Option<&ClientReport> {
        self.status.as_ref()?.remotes.iter().find(|report| report.name == name)
    }

    /// What the pods that use this mount feel of it, or what keeps them from getting it.
    pub fn fault_of(&self, grant: &RemoteClient) -> Option<Problem> {
        self.fault_for(grant, None)
    }

    /// The same, but with a `volume`, only for the pods of that PersistentVolume.
    pub fn fault_for(&self, grant: &RemoteClient, volume: Option<&str>) -> Option<Problem> {
        let report = self.report_on_client(&grant.name).cloned().unwrap_or_default();
        // A mount that works needs no new helper, so the lack of one is felt by nobody.
        let is_felt = |problem: &Problem| {
            problem.reason != node_remotes::reason::STARTING && (!report.serving || grant.is_shared_volume())
        };
        let failing_repair = || {
            let users = grant.users.iter().filter(|user| volume.is_none_or(|volume| user.volume == volume));
            let is_theirs = |failing: &&FailingRepair| users.clone().any(|user| failing.pods.contains(&user.pod));
            let mut of_grant =
                self.status.as_ref()?.repairs.failing.iter().filter(|failing| failing.of == grant.title());
            let failing = of_grant.find(|failing| volume.is_none() || is_theirs(failing))?;
            let cause = format!("a pod's dead mount cannot be replaced: {}", failing.problem);
            Some(
                Problem::new("MountRepairFailed", cause)
                    .with_cure("put that right, or delete the pod that has the Event MountRepairFailed"),
            )
        };
        let felt = if report.front.is_some() { "calls wait" } else { "mounts are dead" };
        let dead = (report.in_use && !report.serving)
            .then(|| Problem::new(node_remotes::reason::DEAD, format!("its pods' {felt}, and no client serves yet")));
        grant.to_problem().filter(is_felt).or_else(|| report.to_problem()).or_else(failing_repair).or(dead)
    }

    /// The mounts that pods have and that do not work: what each is of, and why.
    pub fn failing_repairs(&self) -> Vec<FailingRepair> {
        let Some(status) = &self.status else { return Vec::new() };
        let without_client = self.spec.remotes.iter().filter_map(|grant| {
            let report = self.report_on_client(&grant.name)?;
            let problem = report.problem.clone().or(grant.problem.clone());
            let problem = problem.unwrap_or_else(|| "its client does not serve".into());
            (report.in_use && !report.serving).then(|| FailingRepair { of: grant.title(), problem, pods: Vec::new() })
        });
        without_client.chain(status.repairs.failing.clone()).collect()
    }

    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    /// The report on an entry of `spec.pools`, if it was made with the entry's present settings. Its digest shows
    /// that. So does the generation in `Ready`, which is all there is while an upgrade has not reached the agent or the CRD.
    pub fn current_report_on(&self, pool: &NodePool) -> Option<&PoolReport> {
        let observed = crate::condition::ready(self.conditions()).and_then(|ready| ready.observed_generation);
        let has_observed_all = observed.is_some() && observed == self.metadata.generation;
        self.report_on(pool).filter(|report| has_observed_all || report.digest == Some(pool.digest()))
    }

    /// The agent's report on `pool`, if it has examined the location that the spec names.
    pub fn report_on(&self, pool: &NodePool) -> Option<&PoolReport> {
        self.pool_reports().iter().find(|report| report.name == pool.name && report.location == pool.location)
    }
}
