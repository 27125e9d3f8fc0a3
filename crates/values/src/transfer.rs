//! What is said of a volume that is filled from another node or another driver, and of one that is being replaced.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Bytes;

/// How far the filling has come. Each *pass* goes over the source, or over what has changed in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TransferProgress {
    /// The first pass copies, the second checks the copy against its source, and later ones copy what has changed.
    pub pass: u32,
    /// What this pass has gone over.
    pub done: Bytes,
    /// What this pass must go over.
    pub total: Bytes,
    /// What all passes have sent.
    pub sent: Bytes,
    /// More passes would not make the last one shorter.
    pub caught_up: bool,
    /// The source's node knows which blocks change. Otherwise each pass compares all that is in use.
    pub tracked: bool,
}

impl TransferProgress {
    /// For work that goes over its source once.
    pub fn in_one_pass(done: Bytes, total: Bytes) -> Self {
        Self { pass: 1, done, total, ..Self::default() }
    }
}

/// The replacement of a volume by another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Succession {
    /// The id of the other volume.
    pub successor: String,
    /// `Close`: let no further pod mount this one. `Replace`: the same for good, because its claim gets the other.
    /// `CallOff`: undo `Close`. `Reopen`: undo either.
    pub step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Step {
    Close,
    Replace,
    CallOff,
    Reopen,
}

impl Step {
    pub fn closes(self) -> bool {
        matches!(self, Self::Close | Self::Replace)
    }
}
