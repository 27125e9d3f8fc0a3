//! Which processes have files of a filesystem open, from /proc. The filesystem itself is asked nothing, so
//! this works on one that hangs.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, StatxFlags, statx},
    process::{Pid, getpid},
};

use crate::{Context, DeviceNumber, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// A working directory counts as reading too.
    Read,
    Write,
}

pub(crate) fn entry(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_nonzero()).into()
}

/// The processes that our /proc shows.
pub(crate) fn processes() -> Result<impl Iterator<Item = Pid>> {
    let entries = fs::read_dir("/proc").context(|| "list the processes")?.flatten();
    Ok(entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

/// A process's descriptors, each as its link in /proc.
pub fn descriptors(pid: Pid) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(entry(pid, "fd")).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A descriptor's link has the permissions with which the file was opened.
pub fn access_through(link: &Path) -> Option<Access> {
    let mode = link.symlink_metadata().ok()?.permissions().mode();
    Some(if mode & 0o200 == 0 { Access::Read } else { Access::Write })
}

/// The most that a process does with these filesystems, by descriptors, mappings and its working directory.
pub(crate) fn access(pid: Pid, devices: &[DeviceNumber]) -> Option<Access> {
    let is_theirs = |link: &PathBuf| {
        let found = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        found.is_ok_and(|found| {
            devices.contains(&DeviceNumber { major: found.stx_dev_major, minor: found.stx_dev_minor })
        })
    };
    let opened = descriptors(pid).filter(is_theirs).filter_map(|link| access_through(&link));
    let maps = fs::read(entry(pid, "maps")).unwrap_or_default();
    let works_there = is_theirs(&entry(pid, "cwd")).then_some(Access::Read);
    opened.chain(mapped(&String::from_utf8_lossy(&maps), devices)).chain(works_there).max()
}

/// The most that the mappings in the text of /proc/PID/maps do with these filesystems.
fn mapped(maps: &str, devices: &[DeviceNumber]) -> Option<Access> {
    let wanted = Vec::from_iter(devices.iter().map(|device| format!("{:02x}:{:02x}", device.major, device.minor)));
    let access = |line: &str| {
        let mut fields = line.split(' ');
        let permissions = fields.nth(1)?;
        let device = fields.nth(1)?;
        let writes_through = permissions.contains('w') && permissions.contains('s');
        if !wanted.iter().any(|ours| ours == device) {
            return None;
        }
        Some(if writes_through { Access::Write } else { Access::Read })
    };
    maps.lines().filter_map(access).max()
}

/// Of all other processes, one that does the most with the filesystem.
pub fn busiest(device: DeviceNumber) -> Result<Option<(Pid, Access)>> {
    let mut reader = None;
    for pid in processes()?.filter(|pid| *pid != getpid()) {
        match access(pid, &[device]) {
            Some(Access::Write) => return Ok(Some((pid, Access::Write))),
            Some(Access::Read) => reader = Some((pid, Access::Read)),
            None => {}
        }
    }
    Ok(reader)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shared_writable_mapping_writes() {
        let device = [DeviceNumber { major: 0, minor: 0x4b }];
        for (line, access) in [
            ("7f00-7f01 rw-s 00000000 00:4b 12 /data/a", Some(Access::Write)),
            ("7f00-7f01 rw-p 00000000 00:4b 12 /data/a", Some(Access::Read)),
            ("7f00-7f01 r--s 00000000 00:4b 12 /data/a", Some(Access::Read)),
            ("7f00-7f01 rw-s 00000000 00:4c 12 /a 00:4b b", None),
        ] {
            assert_eq!(mapped(line, &device), access, "{line}");
        }
    }
}
