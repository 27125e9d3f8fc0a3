//! The part of a StorageNode's status that is about repairs of pods' mounts.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const RECENT_REPAIRS: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Repairs {
    /// How many repairs there have been.
    pub count: u32,
    /// The last 10 repairs, oldest first.
    pub recent: Vec<PastRepair>,
    /// The repairs that have left a mount dead. They are tried again.
    pub failing: Vec<FailingRepair>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastRepair {
    /// The filesystem or the volume.
    pub of: String,
    /// When it ended.
    pub at: Time,
    /// How many pods got new mounts.
    pub pods: u32,
    /// How long it took, from the client's death.
    pub milliseconds: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FailingRepair {
    /// The filesystem or the volume.
    pub of: String,
    /// What is in the way.
    pub problem: String,
    /// The UIDs of some of the pods whose mounts stay dead.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
}
