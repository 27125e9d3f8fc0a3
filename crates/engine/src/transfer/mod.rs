//! A *transfer* fills a partial volume through a socket, from another engine's volume or snapshot, or with `files`
//! from another driver's. The side that `receive`s asks for everything and keeps the progress in a `note`. The side
//! that `send`s only answers, so either can die at any moment.
//!
//! The work comes in *passes*. The first copies the blocks in use, and the second compares the copy on its disk with
//! the source. A volume that is in use then gets more passes over what has changed, and a last one once it is closed
//! and unused. Until then it is read as it is being written, which the next pass makes good.

mod files;
mod note;
mod pass;
mod receive;
mod send;
mod wire;

use std::{path::PathBuf, time::Duration};

use values::{Bytes, transfer::TransferProgress};

pub(crate) use self::note::TransferNotes;

/// Where a volume's contents come from.
#[derive(Clone, Debug)]
pub struct Intake {
    /// The id of a volume or a snapshot, or the name of another driver's PersistentVolume.
    pub source: String,
    pub socket: PathBuf,
    /// The limit on what is sent, until the source's pods are being stopped.
    pub bytes_per_second: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Received {
    /// Call again, after so long.
    Underway(TransferProgress, Duration),
    /// The volume is checked, flushed and committed. Only the call that has done so tells its progress.
    Whole(Option<TransferProgress>),
}
