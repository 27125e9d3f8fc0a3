//! The promises of a guest that runs alone: real LVM with and without udev, a command's output and
//! status, and an end with its owner.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::Result;
use lab::platform::Kernel;
use lab::{Cmd, Platform, guest, in_guest, wait_for, wait_until};

const DEADLINE: Duration = Duration::from_secs(300);

/// Set for the copy of this program that plays a guest's owner.
const OWNER: &str = "LAB_TEST_OWNER";

#[test]
fn a_guest_has_its_kernel_and_blank_disks_but_no_network_or_udev() {
    in_guest(|dir| {
        assert_eq!(fs::read_dir(dir).unwrap().count(), 0);
        assert_eq!(sh(&format!("findmnt -no FSTYPE -T {}", dir.display())), "ext4");
        assert_eq!(sh("blockdev --getsize64 /dev/scratch[0-3]"), ["2147483648"; 4].join("\n"));
        assert_eq!(sh("ls /sys/class/net"), "lo");
        let version: Vec<u32> = sh("uname -r").split('.').take(2).map(|number| number.parse().unwrap()).collect();
        match Platform::from_environment().unwrap().kernel {
            Kernel::Linux6_1 => assert_eq!(version, [6, 1]),
            Kernel::Linux6_12 => assert_eq!(version, [6, 12]),
            // The first that asks an NFS server for directory delegations.
            Kernel::Newest => assert!(version >= vec![6, 19], "{version:?}"),
        }
        assert!(!Path::new("/run/udev/control").exists());
    });
}

#[test]
#[ignore = "wide"]
fn a_guest_makes_a_thin_volume_with_udev() {
    in_guest(|dir| {
        guest::start_udev();
        sh("vgcreate group /dev/scratch0; lvcreate --size 256M --thinpool pool --virtualsize 1G --name thin group");
        sh(&format!("mkfs.xfs -q /dev/group/thin && mount /dev/group/thin {}", dir.display()));
        fs::write(dir.join("file"), "data").unwrap();
        assert_eq!(sh("lvs --noheadings -o segtype group/thin"), "thin");
        assert!(sh("udevadm info /dev/group/thin").contains("DM_LV_NAME=thin"));
        assert!(sh("readlink /dev/group/thin").starts_with("../dm-"));
    });
}

#[test]
fn a_command_returns_its_output_and_status_and_changes_nothing_outside() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "the machine's\n")?;
    let script = r#"cat "$0"; echo changed >"$0"; cat "$0" >&2; exit 7"#;
    let command = ["sh", "-c", script, &file.path().to_string_lossy()];
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    assert_eq!(guest::run(&command, DEADLINE, &mut stdout, &mut stderr)?, 7);
    assert_eq!(String::from_utf8(stdout)?, "the machine's\n");
    assert_eq!(String::from_utf8(stderr)?, "changed\n");
    assert_eq!(fs::read_to_string(&file)?, "the machine's\n");
    Ok(())
}

#[test]
fn a_guest_ends_with_its_owner() -> Result<()> {
    if env::var_os(OWNER).is_some() {
        let script = format!("echo owner {}; sleep inf", std::process::id());
        return guest::run(&["sh", "-c", &script], DEADLINE, &mut io::stderr(), &mut io::sink()).map(drop);
    }
    let this_test = Cmd::new(env::current_exe()?).args(["--exact", std::thread::current().name().unwrap()]);
    let owner = this_test.env(OWNER, "1").spawn()?;
    let id = wait_for("the guest", || {
        Ok(owner.stderr()?.lines().find_map(|line| line.strip_prefix("owner ").map(str::to_owned)))
    })?;
    let disks = format!("file=/proc/{id}/fd/");
    assert_eq!(processes_naming(&disks)?.len(), 1);
    drop(owner); // SIGKILL
    wait_until("qemu to end", || Ok(processes_naming(&disks)?.is_empty()))
}

fn sh(script: &str) -> String {
    Cmd::new("sh").args(["-c", script]).run().unwrap().trim().to_owned()
}

fn processes_naming(text: &str) -> Result<Vec<PathBuf>> {
    let names_it = |process: &PathBuf| fs::read_to_string(process.join("cmdline")).is_ok_and(|it| it.contains(text));
    Ok(fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(names_it).collect())
}
