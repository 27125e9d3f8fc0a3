//! Two volume groups of one name, as when a virtual machine's disk or another driver's volume is attached to the
//! node. LVM then refuses every command that names the group, and most commands take no UUID. So the disks of
//! the group that is not the node's are kept from our `lvm`.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use serde::Deserialize;

/// The disks that the node's own LVM uses, where it keeps such a list.
const DEVICES_FILE: &str = "etc/lvm/devices/system.devices";
/// A physical volume's label is in one of the first four sectors.
const LABEL_AREA: usize = 2048;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Disk {
    pub(super) pv_name: String,
    pv_uuid: String,
    pub(super) vg_uuid: String,
}

impl Disk {
    pub(super) const FIELDS: &str = "pv_name,pv_uuid,vg_uuid";

    /// Its UUID as a label and the devices file have it.
    fn id(&self) -> String {
        self.pv_uuid.replace('-', "")
    }

    /// Whether its name still leads to this disk. Once it is detached, another disk can get the name.
    pub(super) fn is_there(&self) -> bool {
        let mut start = [0; LABEL_AREA];
        let has_read = File::open(&self.pv_name).and_then(|disk| disk.read_exact_at(&mut start, 0)).is_ok();
        has_read && String::from_utf8_lossy(&start).contains(&self.id())
    }
}

pub(super) fn read_devices_file(host_root: &Path) -> String {
    fs::read_to_string(host_root.join(DEVICES_FILE)).unwrap_or_default()
}

/// The UUID of the node's own group: the only one in the devices file, or else the one that we have `used` before.
/// Tags cannot decide this, because a foreign disk can bear any.
pub(super) fn choose<'a>(disks: &'a [Disk], used: Option<&str>, devices_file: &str) -> Option<&'a str> {
    let listed: BTreeSet<&str> =
        devices_file.split_whitespace().filter_map(|word| word.strip_prefix("PVID=")).collect();
    let groups: BTreeSet<&str> =
        disks.iter().filter(|disk| listed.contains(disk.id().as_str())).map(|disk| disk.vg_uuid.as_str()).collect();
    let known = || disks.iter().map(|disk| disk.vg_uuid.as_str()).find(|group| Some(*group) == used);
    groups.first().copied().filter(|_| groups.len() == 1).or_else(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_chosen_only_on_evidence() {
        let disk = |id: &str, group: &str| Disk { pv_name: String::new(), pv_uuid: id.into(), vg_uuid: group.into() };
        let disks = [disk("a-1", "one"), disk("b-2", "two")];
        for (used, devices_file, expected) in [
            (None, "", None),
            (Some("two"), "", Some("two")),
            (Some("two"), "IDTYPE=devname PVID=a1", Some("one")),
            (Some("gone"), "VERSION=1.1.2\nIDTYPE=devname PVID=a1 PART=1", Some("one")),
            (None, "PVID=a1\nPVID=b2", None),
        ] {
            assert_eq!(choose(&disks, used, devices_file), expected, "{used:?} {devices_file}");
        }
    }
}
