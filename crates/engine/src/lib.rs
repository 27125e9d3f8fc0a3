//! Local volumes on a node's disks. The [`Engine`] makes, grows, mounts and erases them.
//! It knows no API server and no gRPC: the agent connects it to both.

mod engine;
mod error;
mod file_pool;
mod host_path;
pub mod locks;
mod lvm_pool;
mod mounts;
mod records;
mod store;
mod views;

pub use engine::{Description, Engine};
pub use error::Error;
pub use host_path::Tended;
pub use mounts::{Health, Staging, make_read_only};
pub use store::Inventory;
