//! What restic prints with `--json`, as far as we use it. A field that is zero may be left out.

use serde::Deserialize;

/// Cuts a stream into lines.
#[derive(Default)]
pub(crate) struct Lines(Vec<u8>);

impl Lines {
    /// The lines that these bytes complete.
    pub(crate) fn take(&mut self, bytes: &[u8]) -> Vec<String> {
        self.0.extend(bytes);
        let end = self.0.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        String::from_utf8_lossy(self.0.drain(..end).as_slice()).lines().map(String::from).collect()
    }
}

#[derive(Debug, Deserialize)]
#[serde(tag = "message_type", rename_all = "snake_case")]
pub(crate) enum Message {
    Status(Status),
    Summary(Summary),
}

/// Of a backup or a restore.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) total_bytes: u64,
    #[serde(alias = "bytes_restored")]
    pub(crate) bytes_done: u64,
    #[serde(alias = "files_restored")]
    pub(crate) files_done: u64,
}

/// Of a backup, a restore or a check.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Summary {
    pub(crate) snapshot_id: String,
    pub(crate) files_new: u64,
    pub(crate) files_changed: u64,
    pub(crate) total_files_processed: u64,
    #[serde(alias = "bytes_restored")]
    pub(crate) total_bytes_processed: u64,
    pub(crate) data_added_packed: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) id: String,
    /// A hash over all that it holds.
    pub(crate) tree: String,
    #[serde(default)]
    pub(crate) tags: Vec<String>,
}
