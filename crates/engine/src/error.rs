//! Why the engine could not do something. Users read these messages, so each names a cure.

use std::path::PathBuf;

use api::{
    Bytes,
    local_volume::{Location, reason},
};

use super::records::MARKER;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{location} has room for {}, not for {size}; add or free space there, or raise the pool's limits", room.coarse())]
    NoSpace { location: Location, size: Bytes, room: Bytes },
    #[error(
        "{0} has lost its marker {MARKER}, so its disk is probably not mounted; mount it, or, if that disk is gone \
         for good, create the marker as an empty file to start an empty pool"
    )]
    Unmarked(Location),
    #[error("{file} in {location} cannot be used: {problem}")]
    Unreadable { location: Location, file: String, problem: String },
    #[error("the volume is not in {0}, and is never made again; restore it, or delete the claim")]
    Missing(Location),
    #[error("the volume should have {size} but has {found}; restore it from a backup")]
    Truncated { size: Bytes, found: Bytes },
    #[error("the volume is still attached to {}; stop what uses that device", device.display())]
    InUse { device: PathBuf },
    /// Its text names the cause and the cure.
    #[error("{0}")]
    Unusable(String),
    #[error("the volume is in {0}; let the pool use that too")]
    Elsewhere(Location),
    /// No failure: the caller calls again for the next slice.
    #[error("zeroing the volume, {percent}% done")]
    Unfinished { percent: u64 },
    #[error("something else is mounted at {}", .0.display())]
    Occupied(PathBuf),
    #[error("{} does not exist", .0.display())]
    NothingAt(PathBuf),
    #[error("an earlier operation has not finished; look for errors of the disk in the node's kernel log")]
    Busy,
    #[error(transparent)]
    Host(#[from] host::Error),
}

impl Error {
    /// The reason in a LocalVolume's condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoSpace { .. } => reason::NO_SPACE,
            Self::Host(error) if error.is_out_of_space() => reason::NO_SPACE,
            Self::Unmarked(_) | Self::Unusable(_) => reason::POOL_UNAVAILABLE,
            Self::Unfinished { .. } => reason::WORKING,
            Self::Missing(_) => reason::MISSING,
            Self::InUse { .. } => reason::IN_USE,
            _ => reason::FAILED,
        }
    }
}
