//! A process on one of the lab's nodes, as the machine's /proc shows it.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use lab::Node;

/// `USER_HZ`, which is 100 on every architecture that the lab runs on.
const TICK: Duration = Duration::from_millis(10);

pub struct Process(pub PathBuf);

impl Process {
    /// Those whose arguments, joined by spaces, begin with `start`.
    pub fn all(node: &Node, start: &str) -> Result<Vec<Self>> {
        let processes = fs::read_dir(node.proc_dir()?)?.flatten().map(|entry| Self(entry.path()));
        Ok(processes
            .filter(|process| process.read("cmdline").is_ok_and(|words| words.replace('\0', " ").starts_with(start)))
            .collect())
    }

    /// Mountwright's controller, or the first of these nodes' agents.
    pub fn of_role(nodes: &[Node], role: &str) -> Result<Self> {
        let start = format!("/usr/local/bin/mountwright {role}");
        nodes.iter().find_map(|node| Self::all(node, &start).ok()?.pop()).with_context(|| format!("no {role} runs"))
    }

    fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.0.join(file))?)
    }

    fn figure(&self, file: &str, key: &str) -> Result<f64> {
        let text = self.read(file)?;
        let line = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        Ok(line.with_context(|| format!("no {key} in {file}"))?.parse()?)
    }

    pub fn resident_mib(&self) -> Result<f64> {
        Ok(self.figure("status", "VmRSS:")? / 1024.0)
    }

    pub fn peak_mib(&self) -> Result<f64> {
        Ok(self.figure("status", "VmHWM:")? / 1024.0)
    }

    /// Of all its threads, and of the children that it has waited for.
    pub fn processor_time(&self) -> Result<Duration> {
        let stat = self.read("stat")?;
        let from_third = stat.rsplit_once(") ").context("no name in stat")?.1.split(' ');
        Ok(TICK * from_third.skip(14 - 3).take(4).map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    pub fn kill(&self) -> Result<()> {
        Ok(rustix::process::pidfd_send_signal(fs::File::open(&self.0)?, rustix::process::Signal::KILL)?)
    }
}
