//! Mount options as people write them for mount(8), sorted into those of the mount and those of the filesystem,
//! which the kernel takes by separate calls. libmount does this too, but it is a C library and our program is static.

use rustix::mount::MountAttrFlags as Attr;

#[derive(Clone, Debug, PartialEq)]
pub struct MountOptions {
    pub(crate) attributes: Attr,
    /// Each a flag or a key with its value. The filesystem judges them.
    pub(crate) parameters: Vec<(String, Option<String>)>,
}

impl Default for MountOptions {
    fn default() -> Self {
        Self { attributes: Attr::empty(), parameters: Vec::new() }
    }
}

impl MountOptions {
    /// Each entry may hold several options, separated by commas. The later of two wins.
    pub fn parse(entries: &[impl AsRef<str>]) -> Self {
        let mut options = Self::default();
        entries.iter().flat_map(|entry| split(entry.as_ref())).for_each(|option| options.add(&option));
        options
    }

    pub fn read_only(&self) -> bool {
        self.attributes.contains(Attr::MOUNT_ATTR_RDONLY)
    }

    /// These options, less a parameter of the filesystem.
    pub fn without(&self, parameter: &str) -> Self {
        let parameters = self.parameters.iter().filter(|(key, _)| key != parameter).cloned().collect();
        Self { attributes: self.attributes, parameters }
    }

    fn add(&mut self, option: &str) {
        let (mask, on) = match option {
            "ro" | "rw" => (Attr::MOUNT_ATTR_RDONLY, option == "ro"),
            "nosuid" | "suid" => (Attr::MOUNT_ATTR_NOSUID, option == "nosuid"),
            "nodev" | "dev" => (Attr::MOUNT_ATTR_NODEV, option == "nodev"),
            "noexec" | "exec" => (Attr::MOUNT_ATTR_NOEXEC, option == "noexec"),
            "nodiratime" | "diratime" => (Attr::MOUNT_ATTR_NODIRATIME, option == "nodiratime"),
            "nosymfollow" | "symfollow" => (Attr::MOUNT_ATTR_NOSYMFOLLOW, option == "nosymfollow"),
            "noatime" => return self.set_atime(Attr::MOUNT_ATTR_NOATIME),
            "strictatime" => return self.set_atime(Attr::MOUNT_ATTR_STRICTATIME),
            "relatime" | "atime" | "norelatime" | "nostrictatime" => {
                return self.set_atime(Attr::MOUNT_ATTR_RELATIME);
            }
            // These speak to mount(8) or to systemd, never to the kernel.
            "" | "defaults" | "auto" | "noauto" | "nofail" | "nouser" | "_netdev" => return,
            _ if option.starts_with("x-") => return,
            _ => {
                let (key, value) = option.split_once('=').map_or((option, None), |(k, v)| (k, Some(v)));
                return self.parameters.push((key.into(), value.map(Into::into)));
            }
        };
        self.attributes.set(mask, on);
    }

    fn set_atime(&mut self, mode: Attr) {
        self.attributes = self.attributes.difference(Attr::MOUNT_ATTR__ATIME) | mode;
    }
}

/// Splits at commas outside double quotes, and drops the quotes. SELinux contexts need them.
fn split(entry: &str) -> Vec<String> {
    let mut quoted = false;
    let parts = entry.split(|c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    parts.map(|part| part.trim().replace('"', "")).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn options_go_to_the_mount_or_to_the_filesystem() {
        let options = MountOptions::parse(&["defaults, noatime,commit=30", "nodev", r#"context="a:s0:c1,c2",sync"#]);
        assert_eq!(options.attributes, Attr::MOUNT_ATTR_NOATIME | Attr::MOUNT_ATTR_NODEV);
        let expected = [("commit", Some("30")), ("context", Some("a:s0:c1,c2")), ("sync", None)];
        assert_eq!(options.parameters, expected.map(|(key, value)| (key.into(), value.map(Into::into))));
    }

    #[test]
    fn the_later_option_wins() {
        assert_eq!(MountOptions::parse(&["ro,noatime", "rw,strictatime"]).attributes, Attr::MOUNT_ATTR_STRICTATIME);
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_list_and_one_joined_entry_mean_the_same(list in prop::collection::vec("ro|rw|noatime|nodev|[a-z]{1,4}(=[0-9=]{0,3})?", 0..8)) {
            prop_assert_eq!(MountOptions::parse(&list), MountOptions::parse(&[list.join(",")]));
        }
    }
}
