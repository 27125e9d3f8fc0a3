//! What a helper's container has, under one directory. The controller mounts these, and the keeper
//! and users' commands rely on them.

/// The agent's socket and a copy of this program, read-only.
pub const SHARED_DIR: &str = "/.mountwright/shared";
/// The client's mounts, each in a directory `KEEPER.GENERATION`.
pub const MOUNTS_DIR: &str = "/.mountwright/mounts";
/// In [`MOUNTS_DIR`]: where the front listens for its client's keeper.
pub const FRONT_SOCKET: &str = "front.sock";
/// A variable that says: pods get the front's mount, and not this client's own.
pub const BEHIND_FRONT: &str = "MOUNTWRIGHT_BEHIND_FRONT";
/// The Secret's keys, as files.
pub const SECRET_DIR: &str = "/.mountwright/secret";
/// A directory of the node, for a client's cache unless its command names another that lasts.
pub const CACHE_DIR: &str = "/.mountwright/cache";
/// A variable that says: this client's cache on the node is every helper's, so it must never run beside another.
pub const SHARES_CACHE: &str = "MOUNTWRIGHT_SHARES_CACHE";
/// A variable that says: this helper has a network of its own, so the traffic there is its client's.
pub const OWN_NETWORK: &str = "MOUNTWRIGHT_OWN_NETWORK";
/// A variable with the client's `credentialMarginSeconds`.
pub const CREDENTIAL_MARGIN: &str = "MOUNTWRIGHT_CREDENTIAL_MARGIN";
/// A variable with the helper pod's UID.
pub const POD_UID: &str = "MOUNTWRIGHT_POD_UID";
/// Variables of a BackupJob's helper: its memory limit in bytes, and its cluster's id.
pub const MEMORY_LIMIT: &str = "MOUNTWRIGHT_MEMORY_LIMIT";
pub const CLUSTER: &str = "MOUNTWRIGHT_CLUSTER";
/// Begins the name of a second variable for each key of the Secret.
pub const FROM_SECRET: &str = "MOUNTWRIGHT_FROM_SECRET_";
/// An NFS server's export: its settings, its volume and its records.
pub const EXPORT_DIR: &str = "/.mountwright/export";
/// A transfer's directory on the node, its keys, and the volume of another driver that it reads.
pub const TRANSFER_DIR: &str = "/.mountwright/transfer";
pub const KEYS_DIR: &str = "/.mountwright/keys";
pub const IMPORT_DIR: &str = "/.mountwright/import";
/// A BackupJob's directory on the node, restic's cache there, and the claim that holds a repository.
pub const JOB_DIR: &str = "/.mountwright/job";
pub const RESTIC_CACHE_DIR: &str = "/.mountwright/restic";
pub const REPOSITORY_DIR: &str = "/.mountwright/repository";
/// The files in [`KEYS_DIR`], and the name that the certificate is for.
pub const CERTIFICATE: &str = "tls.crt";
pub const PRIVATE_KEY: &str = "tls.key";
pub const CERTIFIED_NAME: &str = "transfer.mountwright.dev";
/// Where the helper on a transfer's source node listens.
pub const TRANSFER_PORT: u16 = 9848;

/// A label of a helper pod: the name of its FUSE client or export.
pub const CLIENT_LABEL: &str = "mountwright.dev/client";
pub const SOCKET: &str = "agent.sock";
pub const PROGRAM: &str = "mountwright";
