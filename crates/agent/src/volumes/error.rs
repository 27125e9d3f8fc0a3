//! Why the engine could not do something. Users read these messages, so each names a cure.

use std::path::PathBuf;

use api::{
    Bytes,
    local_volume::{Location, reason},
};

use super::records::MARKER;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{location} has room for {}, not for {size}; free space there, or change the pool's reserve or limit", room.coarse())]
    NoSpace { location: Location, size: Bytes, room: Bytes },
    #[error(
        "{0} has lost its marker {MARKER}, so its disk is probably not mounted; mount it, or, if that disk is gone \
         for good, create the marker as an empty file to start an empty pool"
    )]
    Unmarked(Location),
    #[error("{file} in {location} cannot be used: {problem}")]
    Unreadable { location: Location, file: String, problem: String },
    #[error("the volume is not in {0}, and is never made again; put its image back, or delete the claim")]
    Missing(Location),
    #[error(
        "the volume should have {size} but has {found}; restore its image, or correct the PersistentVolume's capacity"
    )]
    Truncated { size: Bytes, found: Bytes },
    #[error("the volume is still attached to {}; stop what uses that device", device.display())]
    InUse { device: PathBuf },
    #[error("{0} is an LVM pool, and this version serves file pools only")]
    Unsupported(Location),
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
    pub(crate) fn reason(&self) -> &'static str {
        match self {
            Self::NoSpace { .. } => reason::NO_SPACE,
            Self::Host(error) if error.is_out_of_space() => reason::NO_SPACE,
            Self::Unmarked(_) | Self::Unsupported(_) => reason::POOL_UNAVAILABLE,
            Self::Missing(_) => reason::MISSING,
            Self::InUse { .. } => reason::IN_USE,
            _ => reason::FAILED,
        }
    }
}
