//! Remote filesystems. `grants` works out what each node's pods may mount, `helpers` runs the clients
//! for that, `claims` makes and removes the PersistentVolumes, and `status` reports.

pub(crate) mod claims;
pub(crate) mod grants;
mod helper_pod;
pub(crate) mod helpers;
pub(crate) mod status;
