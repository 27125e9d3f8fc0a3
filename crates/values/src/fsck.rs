//! A check or a repair of a volume's filesystem: what is asked for, and what came of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Check,
    Repair,
    RepairWithoutLog,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    Running,
    Clean,
    Damaged,
    Repaired,
    LogIsStuck,
    Refused,
    Failed,
}

impl Outcome {
    /// Whether the filesystem has no fault now.
    pub fn is_sound(self) -> bool {
        matches!(self, Self::Clean | Self::Repaired)
    }
}

/// The cure for a filesystem that is damaged.
pub fn cure(volume: impl std::fmt::Display) -> String {
    format!("stop its pods, delete its NFSShares, and run `kubectl mountwright fsck {volume} --repair`")
}
