//! The front's resident memory: idle, while the kernel knows many files, and when it has forgotten them.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use lab::{Node, wait_for};
use rustix::fs::{AtFlags, OFlags, statat};

use super::{DIRECTORY, FRONT, Mounted};
use crate::bench::{NODE, claims::Bench, in_parallel, process::Process};

const COUNTS: [usize; 2] = [100_000, 1_000_000];
const FILES_IN_A_DIRECTORY: usize = 1000;
/// Memory that has not changed for this long has settled.
const STILL: Duration = Duration::from_secs(3);

pub(super) fn measure(bench: &Bench, kept: &Mounted) -> Result<()> {
    let node = bench.cluster.node(NODE);
    let front = Process::all(&node, FRONT)?.pop().context("no front runs")?;
    let backend = node.reach(DIRECTORY)?;
    println!("The front idles at {:.1} MiB.\n", settled_mib(&front)?);
    println!("| Files | Looked up | Forgotten |\n|---|---|---|");
    for count in COUNTS {
        let directories = Vec::from_iter((0..count / FILES_IN_A_DIRECTORY).map(|number| format!("many-{number}")));
        in_parallel(&directories, |directory| {
            let directory = backend.join(directory);
            if !directory.exists() {
                fs::create_dir(&directory)?;
                (0..FILES_IN_A_DIRECTORY).try_for_each(|file| fs::write(directory.join(file.to_string()), ""))?;
            }
            Ok(())
        })?;
        in_parallel(&directories, |directory| {
            let directory = kept.open(directory, OFlags::PATH)?;
            let look_up = |file: usize| statat(&directory, file.to_string(), AtFlags::empty()).map(drop);
            Ok((0..FILES_IN_A_DIRECTORY).try_for_each(look_up)?)
        })?;
        let known = settled_mib(&front)?;
        forget(&node, &bench.volume_of(&kept.claims[0])?)?;
        println!("| {count} | {known:.1} MiB | {:.1} MiB |", settled_mib(&front)?);
    }
    Ok(())
}

/// A remount makes the kernel drop the unused directory entries of that one filesystem.
fn forget(node: &Node, volume: &str) -> Result<()> {
    let mounts = node.mounts()?;
    let mount = mounts.iter().find(|mount| mount.target.ends_with(format!("{volume}/mount")));
    let mount = mount.context("kubelet has no mount of the volume")?;
    // FUSE refuses its own options in a remount, and the mount's flags must stay as they are.
    let flags = mount.options.iter().filter(|option| ["nosuid", "nodev", "noexec"].contains(&option.as_str()));
    let options = flags.fold("remount,rw".to_owned(), |options, flag| format!("{options},{flag}"));
    let remount = node.command("mount").args(["--internal-only", "--options-mode=ignore", "-o", &options]);
    remount.arg(&mount.target).run().map(drop)
}

fn settled_mib(front: &Process) -> Result<f64> {
    wait_for("the front's memory to settle", || {
        let before = front.resident_mib()?;
        std::thread::sleep(STILL);
        let after = front.resident_mib()?;
        ensure!((after - before).abs() < 0.1, "it went from {before:.1} MiB to {after:.1} MiB");
        Ok(Some(after))
    })
}
