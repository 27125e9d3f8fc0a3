//! Remote filesystems. `grants` works out what each node's pods may mount, `assignment` through which client,
//! `clients` names the helpers for that, `claims` makes and removes the PersistentVolumes, and `status` reports.

mod assignment;
pub(crate) mod claims;
pub(crate) mod clients;
pub(crate) mod grants;
pub(crate) mod status;
