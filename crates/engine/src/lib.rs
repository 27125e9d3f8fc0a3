//! Local volumes on a node's disks. The [`Engine`] knows no API server and no gRPC: the agent connects it to both.
//!
//! A `pool` allocates storage, and never formats it. A new volume is `partial` until the engine has filled it from
//! its content and committed it. Pods reach a volume through its `stack` of block devices, by `mounts`.

mod engine;
mod error;
mod file_pool;
mod fsck;
mod growth;
mod health;
mod host_path;
pub mod locks;
mod lvm_pool;
mod mounts;
mod partial;
mod pool;
mod read_only;
mod records;
mod stack;
mod views;
mod volumes;

pub use engine::Engine;
pub use error::{Damage, Error, Refusal};
pub use health::{Health, examine};
pub use host_path::HostPathOutcome;
pub use mounts::Staging;
pub use pool::Inventory;
pub use read_only::make_read_only;
pub use records::{Claim, DecodeError};
pub use volumes::{Description, VolumeSpec};
