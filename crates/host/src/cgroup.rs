//! Lets a process outlive our container. When a container that shares the node's processes ends, its runtime
//! kills all that is in its cgroup, so a process that must finish its work moves to those of the node's first one.

use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Context, Result};

/// `host_root` is where we find the node's `/`. A program that is in no container has nothing to leave.
pub(crate) fn leave_container(host_root: &Path, process: u32) -> Result<()> {
    if host_root == Path::new("/") {
        return Ok(());
    }
    let leave = || {
        // From a namespace of our own, the node's cgroups would be out of reach. Only this thread changes its.
        move_into_link_name_space(File::open("/proc/1/ns/cgroup")?.as_fd(), Some(LinkNameSpaceType::ControlGroup))?;
        let mounts = host_root.join("sys/fs/cgroup");
        let is_hybrid = mounts.join("unified").exists();
        let present = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
        for directory in to_join(&fs::read_to_string("/proc/1/cgroup")?, &present, is_hybrid) {
            // A hierarchy that is not mounted is one that no runtime uses.
            let members = mounts.join(directory).join("cgroup.procs");
            if members.exists() {
                fs::write(members, process.to_string())?;
            }
        }
        io::Result::Ok(())
    };
    let outcome = std::thread::scope(|scope| scope.spawn(leave).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context(|| "enter the node's own cgroups")
}

/// The directories, from /sys/fs/cgroup, of those `wanted` cgroups that are not `present`. Both are in the format
/// of /proc/PID/cgroup.
fn to_join(wanted: &str, present: &str, is_hybrid: bool) -> Vec<PathBuf> {
    let directory = |line: &str| {
        let (_, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(":/")?;
        let hierarchy = if controllers.is_empty() && is_hybrid { "unified" } else { controllers };
        Some(Path::new(hierarchy.trim_start_matches("name=")).join(path))
    };
    wanted.lines().filter(|line| present.lines().all(|other| other != *line)).filter_map(directory).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_joins_each_cgroup_in_which_it_differs_from_the_nodes_first() {
        for (wanted, present, is_hybrid, expected) in [
            ("0::/init.scope", "0::/kubepods/a", false, &["init.scope"][..]),
            ("0::/", "0::/", false, &[]),
            (
                "3:cpu,cpuacct:/\n2:rdma:/\n1:name=systemd:/init.scope\n0::/init.scope",
                "3:cpu,cpuacct:/a\n2:rdma:/\n1:name=systemd:/a\n0::/a",
                true,
                &["cpu,cpuacct", "systemd/init.scope", "unified/init.scope"],
            ),
        ] {
            assert_eq!(to_join(wanted, present, is_hybrid), Vec::from_iter(expected.iter().map(PathBuf::from)));
        }
    }
}
