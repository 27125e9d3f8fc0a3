//! Local volumes on a node's disks. The [`Engine`] knows no API server and no gRPC: the agent connects it to both.
//!
//! A `pool` allocates storage, and never formats it. A new volume is `partial` until the engine has filled and
//! committed it. A `copy` fills one from a `view` of another volume, or from a snapshot, and a `transfer` from another
//! node or driver. Pods reach a volume through its `stack` of block devices, by `mounts`, until a `succession` closes it.
//! For a `backup` or a `restore`, the engine only hands a view or a partial volume to a helper.

mod backup;
mod copy;
mod engine;
mod error;
mod file_pool;
mod freezes;
mod fsck;
mod growth;
mod health;
mod host_path;
mod layer;
pub mod locks;
mod lvm_pool;
mod mounts;
mod partial;
mod pool;
mod read_only;
mod read_only_loops;
mod records;
mod restore;
mod snapshots;
mod stack;
mod succession;
mod tracking;
mod transfer;
mod view;
mod volumes;

pub use backup::BackupView;
pub use copy::{MOST_FAILURES, Source};
pub use engine::Engine;
pub use error::{CopyFailure, Damage, Error, Refusal};
pub use health::{Health, examine};
pub use host_path::HostPathOutcome;
pub use mounts::Staging;
pub use pool::Inventory;
pub use read_only::make_read_only;
pub use records::{Claim, DecodeError};
pub use restore::Restore;
pub use snapshots::{Snapshot, SnapshotSpec, SnapshotState};
pub use transfer::{Intake, Received};
pub use volumes::{Description, VolumeSpec};
