//! Local volumes. The [`Engine`] does the work on disk and knows no API server; `orders` and
//! `survey` connect it to LocalVolumes and to the StorageNode.

mod engine;
mod error;
mod file_pool;
mod locks;
mod mounts;
pub(crate) mod orders;
mod records;
pub(crate) mod survey;

pub use engine::{Engine, Inventory};
pub use error::Error;
pub use mounts::{Health, Staging};

fn kind_of(filesystem: api::local_volume::Filesystem) -> host::filesystem::Kind {
    match filesystem {
        api::local_volume::Filesystem::Ext4 => host::filesystem::Kind::Ext4,
        api::local_volume::Filesystem::Xfs => host::filesystem::Kind::Xfs,
    }
}
