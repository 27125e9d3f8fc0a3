//! Mountwright's custom resources, and the names and small types that both sides agree on.
//! Doc comments on resource fields become the descriptions in the CRDs and in docs/api.md.

pub mod attributes;
pub mod backup_job;
pub mod backup_repository;
pub mod builtin;
pub mod condition;
pub mod credential_rotation;
pub mod distribution;
pub mod duration;
pub mod fuse_client;
pub mod helper;
pub mod local_snapshot;
pub mod local_volume;
pub mod nfs_share;
pub mod node_directory;
pub mod node_exports;
pub mod node_fit;
pub mod node_remotes;
pub mod node_repairs;
pub mod orphan;
pub mod parameters;
pub mod persistent_volume;
pub mod protection_schedule;
pub mod remote_filesystem;
pub mod remote_settings;
pub mod secrets;
pub mod selector;
pub mod storage_class_profile;
pub mod storage_node;
pub mod storage_pool;
pub mod stored_backup;
pub mod text;
pub mod volume_backup;
pub mod volume_move;
pub mod volume_replacement;
pub mod volume_snapshot;
pub mod volume_usage;

pub use backup_job::BackupJob;
pub use backup_repository::BackupRepository;
pub use condition::Condition;
pub use credential_rotation::CredentialRotation;
pub use local_snapshot::LocalSnapshot;
pub use local_volume::LocalVolume;
pub use nfs_share::NFSShare;
pub use node_directory::NodeDirectory;
pub use protection_schedule::ProtectionSchedule;
pub use remote_filesystem::RemoteFilesystem;
pub use storage_class_profile::StorageClassProfile;
pub use storage_node::StorageNode;
pub use storage_pool::StoragePool;
pub use stored_backup::StoredBackup;
pub use volume_backup::VolumeBackup;
pub use volume_move::{VolumeMove, VolumeRestore};
pub use volume_replacement::VolumeReplacement;
// The resources' fields have these types, so they are part of this crate's interface.
pub use values::{Bytes, Explain, NodeName, Problem, VolumeId, bytes, fsck, names, problem};
