//! The configuration of our `lvm`. It is the image's own program, so it behaves alike on every
//! node. From a node's own LVM it takes the locks, the device filter and the system ID.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{Access, access};

use crate::{Context, Result, command, dir::Dir, loop_device};

const DEADLINE: Duration = Duration::from_secs(60);
const ACCEPT_ALL: &str = r#"["a|.*|"]"#;

/// What we follow of the node's configuration. All but `locking_dir` are in LVM's own syntax.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct NodeSettings {
    filter: String,
    locking_dir: String,
    system_id_source: String,
    system_id: String,
}

/// The devices that our `lvm` looks at, within the node's own filter.
#[derive(Clone, PartialEq)]
pub(super) struct Scanned {
    /// Of the loop devices, only these.
    pub(super) loops: Vec<String>,
    /// The paths of the devices that it leaves alone.
    pub(super) except: BTreeSet<String>,
}

impl Default for NodeSettings {
    fn default() -> Self {
        Self::parse("")
    }
}

impl NodeSettings {
    pub(super) fn read(host_root: &Path, starting_lvm: impl Fn()) -> Result<Self> {
        let directory = host_root.join("etc/lvm");
        if !directory.join("lvm.conf").exists() {
            return Ok(Self::default());
        }
        starting_lvm();
        let keys = [
            "devices/global_filter",
            "devices/filter",
            "global/locking_dir",
            "global/system_id_source",
            "local/system_id",
        ];
        let args = [&["config", "--typeconfig=full"], &keys[..]].concat();
        command::run_with("lvm", &args, &[("LVM_SYSTEM_DIR", &directory)], None, DEADLINE)
            .map(|text| Self::parse(&text))
    }

    fn parse(text: &str) -> Self {
        let get = |key: &str| text.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='));
        let filter = ["global_filter", "filter"].into_iter().filter_map(get).find(|filter| *filter != ACCEPT_ALL);
        Self {
            filter: filter.unwrap_or(ACCEPT_ALL).into(),
            locking_dir: get("locking_dir").map_or("/run/lock/lvm", |quoted| quoted.trim_matches('"')).into(),
            system_id_source: get("system_id_source").unwrap_or(r#""none""#).into(),
            system_id: get("system_id").unwrap_or(r#""""#).into(),
        }
    }

    /// Writes lvm.conf in `home`.
    pub(super) fn write(&self, home: &Path, host_root: &Path, scanned: &Scanned) -> Result<()> {
        let Self { filter, system_id_source, system_id, .. } = self;
        let locks = Dir::root(host_root)?.resolve_or_create(Path::new(&self.locking_dir))?.real_path()?;
        let locks = host_root.join(locks.strip_prefix("/").unwrap_or(&locks));
        // A stale backup is a trap: restoring it would drop our volumes. So keep the node's current.
        let backups = Some(host_root.join("etc/lvm/backup"))
            .filter(|path| access(path.parent().unwrap_or(path), Access::WRITE_OK).is_ok());
        let backups: PathBuf = backups.unwrap_or_else(|| home.join("backup"));
        let rejected: String = scanned.except.iter().map(|path| format!("\"r|^{path}$|\", ")).collect();
        let accepted: String = scanned.loops.iter().map(|name| format!("\"a|^/dev/{name}$|\", ")).collect();
        // With udev's part switched off, LVM makes the device nodes itself and waits for nobody.
        // That works whether or not the node runs udev, or has LVM's rules for it.
        let text = format!(
            r#"devices {{ filter = [{rejected}{accepted}"r|^/dev/loop|", "r|^/dev/mapper/mountwright-loop|"] global_filter = {filter} hints = "none"
    obtain_device_list_from_udev = 0 use_devicesfile = 0 scan_lvs = 0 allow_mixed_block_sizes = 0 }}
activation {{ udev_sync = 0 udev_rules = 0 monitoring = 0 }}
global {{ locking_dir = {locks:?} system_id_source = {system_id_source} notify_dbus = 0 units = "b" suffix = 0 }}
local {{ system_id = {system_id} }}
backup {{ backup_dir = {backups:?} archive = 0 }}
report {{ output_format = "json" binary_values_as_numeric = 1 }}
log {{ report_command_log = 1 command_log_selection = "all" command_log_cols = "log_type,log_object_type,log_message" }}
"#
        );
        Dir::root(Path::new("/"))?.resolve_or_create(home)?.replace("lvm.conf", text.as_bytes())
    }
}

/// The loop devices that may be an operator's disks. The others show what tenants wrote, which
/// could look like a volume group: they are file pools' images, kubelet's holds on raw volumes, and read-only loops.
pub(super) fn operators_loops() -> Result<Vec<String>> {
    let is_tenants = |file: &Path| {
        let in_pool = file.parent().is_some_and(|parent| parent.ends_with("volumes"));
        let is_kubelets = file.components().any(|part| part.as_os_str() == "volumeDevices");
        in_pool || is_kubelets || file.starts_with("/dev") || loop_device::is_volume_node(file)
    };
    let attached = loop_device::attached().context(|| "list the loop devices")?;
    Ok(attached.into_iter().filter(|(_, file)| !is_tenants(file)).map(|(name, _)| name).collect())
}

/// The node's LVM remembers which disks are physical volumes, until this file tells it to look again.
pub(super) fn outdate_hints(host_root: &Path) -> Result<()> {
    match fs::write(host_root.join("run/lvm/newhints"), "") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.context(|| "tell the node's LVM of a new disk"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_settings_are_taken_over() {
        let settings = NodeSettings::parse(
            "global_filter=[\"a|.*|\"]\nfilter=[\"r|sdb|\"]\nlocking_dir=\"/var/lock/lvm\"\nsystem_id=\"n1\"\n",
        );
        let expected = NodeSettings {
            filter: r#"["r|sdb|"]"#.into(),
            locking_dir: "/var/lock/lvm".into(),
            system_id: r#""n1""#.into(),
            ..Default::default()
        };
        assert_eq!(settings, expected);
    }
}
