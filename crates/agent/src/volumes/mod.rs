//! Local volumes. The [`Engine`] does the work on disk and knows no API server; `orders` and
//! `survey` connect it to LocalVolumes and to the StorageNode.

mod engine;
mod error;
mod file_pool;
mod host_path;
pub(crate) mod locks;
mod lvm_pool;
mod mounts;
pub(crate) mod orders;
mod records;
mod store;
pub(crate) mod survey;
mod views;

pub use engine::{Description, Engine};
pub use error::Error;
pub use host_path::Tended;
pub(crate) use mounts::make_read_only;
pub use mounts::{Health, Staging};
pub use store::Inventory;
