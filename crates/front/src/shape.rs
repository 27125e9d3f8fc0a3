//! What the front's mount takes from its first client's, so that pods find the same rules there. A client with another
//! shape needs another mount.

use api::fuse_client::Traits;
use fuser::{Config, MountOption, SessionACL};
use host::mountinfo::Mount;

/// Each as the table of mounts spells it, and what we mount with if it is there, and if it is not.
const FLAGS: [(&str, MountOption, Option<MountOption>); 6] = [
    ("ro", MountOption::RO, None),
    ("nosuid", MountOption::NoSuid, Some(MountOption::Suid)),
    ("nodev", MountOption::NoDev, Some(MountOption::Dev)),
    ("noexec", MountOption::NoExec, None),
    ("noatime", MountOption::NoAtime, None),
    ("default_permissions", MountOption::DefaultPermissions, None),
];

#[derive(Debug, PartialEq)]
pub struct Shape {
    traits: Traits,
    options: Vec<MountOption>,
    allows_others: bool,
}

impl Shape {
    pub fn of(mount: &Mount, traits: Traits) -> Self {
        // The agent makes a filesystem read-only and writable again, but leaves its mount's own flag alone.
        let of_filesystem = |name: &str| name != "ro" && mount.filesystem_options.iter().any(|option| option == name);
        let has = |name: &str| mount.options.split(',').any(|option| option == name) || of_filesystem(name);
        let flags =
            FLAGS.into_iter().filter_map(|(name, present, absent)| if has(name) { Some(present) } else { absent });
        let subtype = mount.filesystem.split_once('.').map(|(_, subtype)| MountOption::Subtype(subtype.into()));
        Self { traits, options: flags.chain(subtype).collect(), allows_others: has("allow_other") }
    }

    pub(crate) fn config(&self, source: &str) -> Config {
        let mut config = Config::default();
        config.mount_options = [&self.options[..], &[MountOption::FSName(source.into())]].concat();
        config.acl = if self.allows_others { SessionACL::All } else { SessionACL::Owner };
        config
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(flags: &str, kind: &str, options: &str) -> Shape {
        let line = format!("1 0 0:5 / /m {flags} - {kind} source {options}");
        Shape::of(&host::mountinfo::parse(line.as_bytes()).unwrap()[0], Traits::of(&["rclone".into()]))
    }

    #[test]
    fn only_what_changes_the_rules_for_pods_is_another_shape() {
        let usual = shape("rw,nosuid", "fuse.rclone", "rw,allow_other");
        for (flags, kind, options, is_same) in [
            ("rw,nosuid,relatime", "fuse.rclone", "ro,allow_other,max_read=4096", true),
            ("ro,nosuid", "fuse.rclone", "ro,allow_other", false),
            ("rw", "fuse.rclone", "rw,allow_other", false),
            ("rw,nosuid", "fuse.juicefs", "rw,allow_other", false),
            ("rw,nosuid", "fuse.rclone", "rw", false),
            ("rw,nosuid", "fuse.rclone", "rw,allow_other,default_permissions", false),
        ] {
            assert_eq!(shape(flags, kind, options) == usual, is_same, "{flags} {kind} {options}");
        }
    }
}
