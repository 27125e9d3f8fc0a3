//! A guest that runs one command and powers off. Its disks and its output are files with no name,
//! and qemu dies with the caller, so there is nothing to clean up however the caller ends.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::machine::{self, Machine, SYSTEM_MOUNT, shell_words};
use crate::tools::{self, Kit};
use crate::{Platform, wait_within};

/// Runs a program and its arguments as root in a fresh guest, and returns its exit status.
/// It has the caller's environment and working directory, and nothing on stdin.
pub fn run(
    command: &[impl AsRef<OsStr>],
    deadline: Duration,
    stdout: &mut impl Write,
    stderr: &mut impl Write,
) -> Result<u8> {
    let kit = Kit::ensure(Platform::from_environment()?.kernel)?;
    // Not /tmp, which may be in memory.
    let unnamed = (0..10).map(|_| tempfile::tempfile_in("/var/tmp")).collect::<io::Result<Vec<_>>>()?;
    let [disks @ .., job, console, out, err, status]: [PathBuf; 10] = std::array::from_fn(|n| path_of(&unnamed[n]));
    let machine = Machine { processors: 1, memory_mib: 2048, disks, job, console };
    machine.make_disks(None)?;
    fs::write(&machine.job, script(command)?)?;

    let mut qemu = machine.qemu(&kit).args(["-device", "virtio-serial-pci"]);
    for (number, file) in (1..).zip([&out, &err, &status]) {
        let port = format!("virtserialport,nr={number},chardev=port{number}");
        qemu = qemu.args(machine::output_file(&format!("port{number}"), file)).args(["-device", &port]);
    }
    let mut out = File::open(out)?;
    let mut err = File::open(err)?;
    let mut qemu = qemu.spawn()?;
    let ended = wait_within(deadline, "the guest to power off", || {
        let ended = !qemu.is_running();
        let copied = io::copy(&mut out, stdout).and(io::copy(&mut err, stderr)).and(stdout.flush());
        Ok((ended || copied.is_err()).then_some(copied))
    });
    let status = ended.and_then(|copied| {
        copied.context("cannot pass on the guest's output")?;
        fs::read_to_string(status)?.trim().parse().ok().context("the guest ended before its command did")
    });
    status.map_err(|error| {
        let console = fs::read(&machine.console).unwrap_or_default();
        let said = qemu.stderr().unwrap_or_default() + &String::from_utf8_lossy(&console);
        anyhow::anyhow!("{error:#}\n{said}")
    })
}

/// The empty directory that each guest has on its system disk.
pub(super) fn scratch() -> PathBuf {
    [SYSTEM_MOUNT, "scratch"].iter().collect()
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

fn script(command: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
    let mut words: Vec<OsString> = vec!["/usr/bin/env".into(), "-C".into(), env::current_dir()?.into()];
    let variables = env::vars_os().chain([("PATH".into(), tools::search_path())]);
    words.extend(variables.map(|(name, value)| [name, value].join(OsStr::new("="))));
    words.extend(command.iter().map(|word| word.as_ref().to_owned()));

    let mut script = format!(
        "/run/guest/busybox mkdir {}\ncd /sys/class/virtio-ports; set -- *; port=/dev/${{1%p*}}p\n",
        scratch().display()
    )
    .into_bytes();
    script.extend(shell_words(words));
    script.extend(b" </dev/null >${port}1 2>${port}2\necho $? >${port}3\nexec /run/guest/busybox poweroff -fn\n");
    Ok(script)
}
