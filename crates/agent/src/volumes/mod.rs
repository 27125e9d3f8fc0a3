//! Local volumes. The engine does the work on disk; `orders` and `survey` connect it to
//! LocalVolumes and to the StorageNode.

pub(crate) mod orders;
pub(crate) mod survey;
