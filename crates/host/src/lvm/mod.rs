//! The one gateway to LVM. Commands go to long-lived shells, because starting `lvm` costs several
//! times what a command does. A shell serves one caller at a time.
//! No library serves: LVM 2.03 dropped liblvm2app, and lvmdbusd would have to run on every node.

mod config;
mod hiding;
mod namesakes;
mod report;
mod shell;

use std::{
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};

use self::{
    config::{NodeSettings, Scanned},
    namesakes::Disk,
    shell::Shell,
};
pub use self::{
    hiding::hide_tenants_devices,
    report::{LogicalVolume, VolumeGroup},
};
use crate::{Context, DeviceNumber, Error, Result, block, cgroup, device_mapper, dir::Dir};

/// A shell is replaced after this many commands, in case it leaks: every eight hours of idle scans.
const SHELL_LIFE: u32 = 4000;
/// As many as the agent runs jobs at once. A burst may start more.
const MOST_IDLE: usize = 8;

pub struct Lvm {
    host_root: PathBuf,
    home: PathBuf,
    state: Mutex<State>,
    started: AtomicU64,
}

#[derive(Default)]
struct State {
    settings: Option<NodeSettings>,
    /// What the written configuration lets a shell scan.
    scanned: Option<Scanned>,
    /// The disks of groups that have the name of one of the node's.
    foreign: Vec<Disk>,
    idle: Vec<Shell>,
}

fn note_on(group: &str) -> String {
    format!("group-{group}")
}

impl Lvm {
    /// Starts nothing yet. `home` is a directory for our configuration.
    pub fn new(host_root: &Path, home: &Path) -> Self {
        Self { host_root: host_root.into(), home: home.into(), state: Mutex::default(), started: AtomicU64::new(0) }
    }

    /// How many `lvm` processes have been started.
    pub fn processes_started(&self) -> u64 {
        self.started.load(Ordering::Relaxed)
    }

    pub fn load_thin_support(&self) -> Result<()> {
        self.load("thin-pool", "dm_thin_pool")
    }

    pub fn load_snapshot_support(&self) -> Result<()> {
        self.load("snapshot", "dm_snapshot")
    }

    fn load(&self, target: &str, module: &str) -> Result<()> {
        if !Path::new("/sys/module").join(module).exists() {
            let loaded = device_mapper::load_target(target);
            loaded.map_err(io::Error::other).context(|| format!("load the kernel module {module}"))?;
            // A shell never asks again for a target that it has found missing.
            self.state.lock().scanned = None;
        }
        Ok(())
    }

    /// Runs a command that suspends a volume for a moment. If the `lvm` process were killed with our container
    /// just then, the volume's writers would wait until we are back.
    pub fn run_to_its_end(&self, words: &[&str]) -> Result<()> {
        let (mut shell, scanned) = self.take_shell()?;
        // Without that it still works, and the volume's next use resumes it.
        let _ = cgroup::leave_container(&self.host_root, shell.id());
        self.rows_from::<serde::de::IgnoredAny>(shell, scanned, &[words, &["-qq"]].concat()).map(drop)
    }

    /// Runs one command. Any question that it asks is answered with no.
    pub fn run(&self, words: &[&str]) -> Result<()> {
        self.rows::<serde::de::IgnoredAny>(&[words, &["-qq"]].concat()).map(drop)
    }

    /// Runs `lvchange` with these options, if there are any. All of them take effect in one step.
    pub fn change(&self, volume: &LogicalVolume, options: &[String]) -> Result<()> {
        if options.is_empty() {
            return Ok(());
        }
        let name = volume.full_name();
        let mut words = vec!["lvchange"];
        words.extend(options.iter().map(String::as_str));
        words.push(&name);
        self.run(&words)
    }

    /// LVM itself refuses to remove a volume that is open.
    pub fn remove(&self, volume: &LogicalVolume) -> Result<()> {
        self.run(&["lvremove", "--yes", &volume.full_name()])
    }

    /// Fails with `AlreadyExists` if several groups have the name, and nothing says which is the node's.
    pub fn group(&self, name: &str) -> Result<Option<VolumeGroup>> {
        let selection = format!("vg_name={name}");
        let mut groups: Vec<VolumeGroup> = self.rows(&["vgs", "-o", VolumeGroup::FIELDS, "-S", &selection])?;
        let home = Dir::root(&self.home)?;
        let used = home.read(&note_on(name))?.and_then(|text| String::from_utf8(text).ok());
        let had_namesakes = groups.len() > 1;
        if had_namesakes {
            let own = self.hide_namesakes(&selection, used.as_deref())?;
            groups.retain(|group| group.uuid == own);
        }
        let Some(mut group) = groups.pop() else { return Ok(None) };
        if used.as_ref() != Some(&group.uuid) {
            // The node's own group may only be late.
            group.is_stranger = used.is_some() && !had_namesakes;
            if !group.is_stranger {
                // A full disk must not stop the pool. Without the note, a namesake is reported, and not told apart.
                let _ = home.replace(&note_on(name), group.uuid.as_bytes());
            }
        }
        Ok(Some(group))
    }

    /// The file that has the UUID of the group that we have used under this name.
    pub fn note_of(&self, group: &str) -> PathBuf {
        self.home.join(note_on(group))
    }

    /// From now on, the next group of this name is the node's.
    pub fn forget_group(&self, name: &str) -> Result<()> {
        Dir::root(&self.home)?.remove_file(&note_on(name)).map(drop)
    }

    /// Returns the UUID of the group that stays in sight.
    fn hide_namesakes(&self, selection: &str, used: Option<&str>) -> Result<String> {
        let disks: Vec<Disk> = self.rows(&["pvs", "-o", Disk::FIELDS, "-S", selection])?;
        let Some(own) = namesakes::choose(&disks, used, &namesakes::read_devices_file(&self.host_root)) else {
            let each = Vec::from_iter(disks.iter().map(|disk| format!("{} on {}", disk.vg_uuid, disk.pv_name)));
            let cause = io::Error::new(io::ErrorKind::AlreadyExists, each.join(", "));
            return Err(Error::new("tell volume groups of one name apart", cause));
        };
        self.state.lock().foreign.extend(disks.iter().filter(|disk| disk.vg_uuid != own).cloned());
        Ok(own.into())
    }

    pub fn volumes_in(&self, group: &str) -> Result<Vec<LogicalVolume>> {
        self.rows(&["lvs", "-o", LogicalVolume::FIELDS, group])
    }

    /// From every group.
    pub fn volumes_tagged(&self, tag: &str) -> Result<Vec<LogicalVolume>> {
        self.rows(&["lvs", "-o", LogicalVolume::FIELDS, &format!("@{tag}")])
    }

    /// Activates the volume if need be, as after a reboot, and returns it as it is then. One that a
    /// killed command left suspended, or at its old size, is brought up to date.
    pub fn active(&self, volume: &LogicalVolume) -> Result<LogicalVolume> {
        let action = match volume.device() {
            None => "--activate=y",
            Some(_) if volume.is_suspended() => "--refresh",
            // A thick snapshot's own size is that of its store.
            Some(device) if !volume.is_snapshot() && block::size(device)? != volume.size => "--refresh",
            Some(_) => return Ok(volume.clone()),
        };
        self.run_to_its_end(&["lvchange", "--yes", action, &volume.full_name()])?;
        self.volume(&volume.full_name())
    }

    pub fn volume(&self, full_name: &str) -> Result<LogicalVolume> {
        let found = self.rows(&["lvs", "-o", LogicalVolume::FIELDS, full_name])?.pop();
        found.ok_or(io::ErrorKind::NotFound).context(|| format!("find {full_name}"))
    }

    /// Where a linear volume lies, as ranges such as `/dev/sdb:10-19` that `lvextend` takes.
    pub fn extents_of(&self, volume: &LogicalVolume) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Segment {
            seg_pe_ranges: String,
        }
        let segments: Vec<Segment> = self.rows(&["lvs", "--segments", "-o", "seg_pe_ranges", &volume.full_name()])?;
        Ok(segments.into_iter().map(|segment| segment.seg_pe_ranges).collect())
    }

    /// The disks of a group that are present.
    pub fn disks_of(&self, group: &str) -> Result<Vec<DeviceNumber>> {
        #[derive(Deserialize)]
        struct Disk {
            pv_major: String,
            pv_minor: String,
        }
        let disks: Vec<Disk> = self.rows(&["pvs", "-o", "pv_major,pv_minor", "-S", &format!("vg_name={group}")])?;
        let number =
            |disk: Disk| Some(DeviceNumber { major: disk.pv_major.parse().ok()?, minor: disk.pv_minor.parse().ok()? });
        Ok(disks.into_iter().filter_map(number).collect())
    }

    /// Runs a command that turns disks into physical volumes.
    pub fn claim_disks(&self, words: &[&str]) -> Result<()> {
        self.run(words)?;
        config::outdate_hints(&self.host_root)
    }

    fn rows<T: DeserializeOwned>(&self, words: &[&str]) -> Result<Vec<T>> {
        let (shell, scanned) = self.take_shell()?;
        self.rows_from(shell, scanned, words)
    }

    fn rows_from<T: DeserializeOwned>(&self, mut shell: Shell, scanned: Scanned, words: &[&str]) -> Result<Vec<T>> {
        let step = || format!("run {}", words.first().unwrap_or(&"lvm"));
        let answer = shell.run(words).map_err(|cause| Error::new(step(), cause))?;
        let mut state = self.state.lock();
        if shell.commands < SHELL_LIFE && state.idle.len() < MOST_IDLE && state.scanned.as_ref() == Some(&scanned) {
            state.idle.push(shell);
        }
        drop(state);
        let rows = answer.map_err(|refusal| Error::new(step(), io::Error::other(refusal)))?;
        rows.into_iter().map(serde_json::from_value).collect::<serde_json::Result<_>>().context(step)
    }

    fn take_shell(&self) -> Result<(Shell, Scanned)> {
        let loops = config::operators_loops()?;
        // Not under the lock, because it reads the disks.
        let mut gone = self.state.lock().foreign.clone();
        gone.retain(|disk| !disk.is_there());
        let mut state = self.state.lock();
        state.foreign.retain(|disk| !gone.contains(disk));
        let scanned = Scanned { loops, except: state.foreign.iter().map(|disk| disk.pv_name.clone()).collect() };
        if state.scanned.as_ref() != Some(&scanned) {
            let settings = match state.settings.take() {
                Some(settings) => settings,
                None => NodeSettings::read(&self.host_root, || self.count_process())?,
            };
            state.settings.insert(settings).write(&self.home, &self.host_root, &scanned)?;
            state.idle.clear();
            state.scanned = Some(scanned.clone());
        }
        while let Some(mut shell) = state.idle.pop() {
            if shell.is_running() {
                return Ok((shell, scanned));
            }
        }
        self.count_process();
        Ok((Shell::start(&self.home).context(|| "start lvm")?, scanned))
    }

    fn count_process(&self) {
        self.started.fetch_add(1, Ordering::Relaxed);
    }
}
