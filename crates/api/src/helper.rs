//! What a helper's container has, under one directory. The controller mounts these, and the keeper
//! and users' commands rely on them.

/// The agent's socket and a copy of this program, read-only.
pub const SHARED_DIR: &str = "/.mountwright/shared";
/// The client's mounts, each in a directory `KEEPER.GENERATION`.
pub const MOUNTS_DIR: &str = "/.mountwright/mounts";
/// The Secret's keys, as files.
pub const SECRET_DIR: &str = "/.mountwright/secret";
/// A directory of the node, for a client's cache unless its command names another that lasts.
pub const CACHE_DIR: &str = "/.mountwright/cache";
/// A variable that says: this client's cache on the node is every helper's, so it must never run beside another.
pub const SHARES_CACHE: &str = "MOUNTWRIGHT_SHARES_CACHE";
/// A variable that says: this helper has a network of its own, so the traffic there is its client's.
pub const OWN_NETWORK: &str = "MOUNTWRIGHT_OWN_NETWORK";
/// An NFS server's export: its settings, its volume and its records.
pub const EXPORT_DIR: &str = "/.mountwright/export";
pub const SOCKET: &str = "agent.sock";
pub const PROGRAM: &str = "mountwright";
