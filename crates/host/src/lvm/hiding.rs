//! Keeps the node's own udev and LVM out of the devices that show tenants' raw volumes. They would
//! activate a tenant's volume group on the node, and link its labels under /dev/disk.

use std::{io::Write, path::Path, time::Duration};

use parking_lot::Mutex;

use crate::{Context, Result, dir::Dir};

/// It comes before the rules that probe a device, which begin at 13 for device-mapper and at 60 for others.
const RULES_FILE: &str = "10-mountwright.rules";
/// The devices are logical volumes, a file pool's images and their layers, kubelet's holds on raw volumes, and read-only loops on them.
const RULES: &str = r#"# Written by Mountwright. These devices show what tenants wrote, so nothing may probe them.
SUBSYSTEM!="block", GOTO="mountwright_end"
KERNEL=="dm-*", ATTR{dm/name}=="*-pvc--*|*-vol--*|*-snap--????????????????????????????????|*-mountwright--view--*|mountwright-loop*", ENV{DM_UDEV_DISABLE_DISK_RULES_FLAG}="1"
KERNEL=="dm-*", ATTR{dm/name}=="mountwright-loop*", GOTO="mountwright_hide"
KERNEL!="loop*", GOTO="mountwright_end"
ATTRS{loop/backing_file}=="*/volumes/pvc-*.img|*/volumes/vol-*.img|*/volumes/*.room|*/csi/volumeDevices/*", GOTO="mountwright_hide"
ATTRS{loop/backing_file}=="/dev/loop*|/dev/dm-*|/loop[0-9]*|/dm-[0-9]*", ATTRS{ro}=="1", GOTO="mountwright_hide"
GOTO="mountwright_end"
LABEL="mountwright_hide"
ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{DM_UDEV_DISABLE_OTHER_RULES_FLAG}="1", ENV{UDISKS_IGNORE}="1"
SYMLINK+="mountwright-tenants/%k"
LABEL="mountwright_end"
"#;
/// udevd looks for new rules at most every 3 s.
const RULES_DELAY: Duration = Duration::from_secs(4);

/// LVM puts a `filter` of lvmlocal.conf before that of lvm.conf, so the operator's own stays in force.
const FILTER: &str = r#"
# Added by Mountwright. udev links the devices that show tenants' volumes there.
devices {
	filter = [ "r|^/dev/mountwright-tenants/|" ]
}
"#;

/// Returns when the rules apply to the next loop device. It does nothing on a node where no udev runs.
pub fn hide_tenants_devices(host_root: &Path) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let root = Dir::root(host_root)?;
    let Some(udev) = root.resolve(Path::new("/run/udev"))? else { return Ok(()) };
    if udev.size_of("control")?.is_none() {
        return Ok(());
    }
    let rules = udev.create_dir("rules.d", 0o755)?;
    if rules.read(RULES_FILE)?.as_deref() != Some(RULES.as_bytes()) {
        rules.replace(RULES_FILE, RULES.as_bytes())?;
    }
    if let Some(file) = rules.open_file(RULES_FILE)? {
        let written = file.metadata().and_then(|found| found.modified()).context(|| "examine udev's rules")?;
        std::thread::sleep(RULES_DELAY.saturating_sub(written.elapsed().unwrap_or_default()));
    }
    add_filter(&root)
}

fn add_filter(root: &Dir) -> Result<()> {
    const FILE: &str = "lvmlocal.conf";
    let Some(lvm) = root.resolve(Path::new("/etc/lvm"))? else { return Ok(()) };
    let text = lvm.read(FILE)?.unwrap_or_default();
    // A second filter in one file would replace the first.
    if sets_a_filter(&String::from_utf8_lossy(&text)) {
        return Ok(());
    }
    // Appending keeps the file's mode and its SELinux label.
    let mut file = lvm.append_to(FILE, 0o644)?;
    file.write_all(FILTER.as_bytes())
        .and_then(|()| file.sync_all())
        .context(|| format!("add a filter to the node's /etc/lvm/{FILE}"))
}

fn sets_a_filter(text: &str) -> bool {
    let settings = text.lines().filter_map(|line| line.split('#').next());
    let mut words = settings.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    words.any(|word| word == "filter")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_added_once_and_never_over_the_operators() {
        assert!(sets_a_filter(FILTER) && sets_a_filter("devices{filter=[\"r|sdb|\"]}"));
        assert!(!sets_a_filter("# filter = []\ndevices { global_filter = [] }"));
    }
}
