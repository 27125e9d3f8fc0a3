//! What Mountwright knows of the common FUSE clients, each by the name of its program. Any other, and one
//! that a script starts, gets the most careful treatment.

use serde::{Deserialize, Serialize};

use crate::{Problem, remote_filesystem::Fuse};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Bindfs,
    GlusterFs,
    JuiceFs,
    Mountpoint,
    Rclone,
    S3fs,
    Other,
}

/// When what a pod has written reaches the backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Writes {
    /// Before `close` returns.
    AtClose,
    /// Later, from rclone's cache, which says what still waits.
    Cached,
    #[default]
    Unknown,
}

/// What the front must know of a client, to open its files again behind a successor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    pub storing: Storing,
    pub inodes: Inodes,
    /// It may pass locks on to its backend, where other nodes see them.
    pub has_locks: bool,
}

/// From when on a write survives the client's death.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Storing {
    AtOnce,
    /// When `fsync` or `close` has returned.
    AtClose,
    /// When `fsync` has returned.
    AtSync,
    /// As [`Self::AtClose`], but the file cannot be written afterwards.
    AtEnd,
    /// When rclone's cache says that the file is uploaded.
    Cached,
    Unknown,
}

/// What a file's inode number says, after the client has been replaced.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inodes {
    /// Nothing. A bucket's client makes them up.
    Invented,
    /// It is the backend's, but a new file can get that of a deleted one.
    Reused,
    /// It names one file for good.
    Unique,
}

impl Traits {
    pub fn of(command: &[String]) -> Self {
        let program = Program::of(command);
        let storing = match (program, Writes::of(command)) {
            (Program::Bindfs, _) => Storing::AtOnce,
            // By default it answers a `close` before it has written.
            (Program::GlusterFs, _) => Storing::AtSync,
            (Program::Mountpoint, _) => Storing::AtEnd,
            (_, Writes::AtClose) => Storing::AtClose,
            (_, Writes::Cached) => Storing::Cached,
            (_, Writes::Unknown) => Storing::Unknown,
        };
        let inodes = match program {
            Program::Bindfs => Inodes::Reused,
            Program::GlusterFs | Program::JuiceFs => Inodes::Unique,
            _ => Inodes::Invented,
        };
        let has_locks = match program {
            Program::Bindfs => command.iter().any(|word| word.contains("enable-lock-forwarding")),
            Program::Mountpoint | Program::Rclone | Program::S3fs => false,
            Program::GlusterFs | Program::JuiceFs | Program::Other => true,
        };
        Self { storing, inodes, has_locks }
    }
}

impl Program {
    pub fn of(command: &[String]) -> Self {
        match command.first().and_then(|program| program.rsplit('/').next()) {
            Some("bindfs") => Self::Bindfs,
            Some("glusterfs") => Self::GlusterFs,
            Some("juicefs" | "mount.juicefs") => Self::JuiceFs,
            Some("mount-s3") => Self::Mountpoint,
            Some("rclone") => Self::Rclone,
            Some("s3fs") => Self::S3fs,
            _ => Self::Other,
        }
    }

    /// Its AWS SDK caches no credential that has fewer seconds left than this, and asks again for each request.
    /// The figures are those of aws-c-auth and of s3fs itself. The SDK for Go has no such margin.
    pub fn credential_margin(self) -> u32 {
        match self {
            Self::Mountpoint => 300,
            Self::S3fs => 1200,
            _ => 0,
        }
    }

    /// Whether its clients see each other's writes. A bucket's client uploads its own copy of a whole file.
    pub fn is_shared_filesystem(self) -> bool {
        matches!(self, Self::Bindfs | Self::GlusterFs | Self::JuiceFs)
    }
}

impl Writes {
    pub fn of(command: &[String]) -> Self {
        match Program::of(command) {
            Program::Rclone => Self::Cached,
            Program::JuiceFs if command.iter().any(|word| word.contains("writeback")) => Self::Unknown,
            Program::Other => Self::Unknown,
            _ => Self::AtClose,
        }
    }
}

/// Whether two of its helpers on a node would have one cache that is not made for sharing. We take any directory
/// of the node for that if the command or the template speaks of a cache. rclone's are kept apart by its keeper.
pub fn shares_cache(fuse: &Fuse) -> bool {
    let Some(template) = &fuse.pod_template else { return false };
    let mut volumes = template["spec"]["volumes"].as_array().into_iter().flatten();
    let outlives_helper =
        volumes.any(|volume| ["hostPath", "persistentVolumeClaim"].iter().any(|kind| volume[kind].is_object()));
    let speaks_of_cache = format!("{template} {}", fuse.command.join(" ")).to_lowercase().contains("cache");
    let is_made_for_it =
        Program::of(&fuse.command) == Program::Rclone || Program::of(&fuse.command).is_shared_filesystem();
    outlives_helper && speaks_of_cache && !is_made_for_it
}

/// JuiceFS has a file `.control` in every directory, which copies or removes any inode that it is given.
pub fn juicefs_refusal(filesystem: &str) -> Problem {
    Problem::new("Forbidden", "JuiceFS lets a pod that has one directory read and erase all the others").with_cure(
        format!(
            "give each tenant a JuiceFS volume of its own or, if that is acceptable, set fuse.claimsTrustEachOther on \
         RemoteFilesystem {filesystem}"
        ),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cache_is_shared_if_it_is_on_the_node_and_nothing_keeps_its_users_apart() {
        for (command, volume, expected) in [
            ("s3fs -ouse_cache=/c", "hostPath", true),
            ("s3fs -ouse_cache=/c", "emptyDir", false),
            ("s3fs -opasswd_file=/c/keys", "hostPath", false),
            ("sh -c rclone --cache-dir=/c", "hostPath", true),
            ("rclone --cache-dir=/c", "hostPath", false),
            ("juicefs --cache-dir=/c", "hostPath", false),
        ] {
            let fuse = json!({"image": "i", "command": Vec::from_iter(command.split(' ')),
                "podTemplate": {"spec": {"volumes": [{"name": "c", volume: {}}]}}});
            assert_eq!(shares_cache(&serde_json::from_value(fuse).unwrap()), expected, "{command} with {volume}");
        }
    }

    #[test]
    fn only_a_known_program_is_trusted_to_have_uploaded() {
        for (command, writes) in [
            ("/usr/bin/s3fs bucket /m", Writes::AtClose),
            ("juicefs mount redis://r /m", Writes::AtClose),
            ("juicefs mount redis://r /m --writeback", Writes::Unknown),
            ("rclone mount :s3:b /m", Writes::Cached),
            ("sh -c rclone", Writes::Unknown),
            ("geesefs s3fs /m", Writes::Unknown),
        ] {
            assert_eq!(Writes::of(&Vec::from_iter(command.split(' ').map(String::from))), writes, "{command}");
        }
    }
}
