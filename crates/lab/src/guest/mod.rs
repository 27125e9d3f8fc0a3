//! Guests: virtual machines with Debian's kernel, for what the machine's own kernel may lack, such
//! as device-mapper. A guest sees the machine's root under an overlay that it throws away, so it
//! runs the same programs and needs no image.

mod alone;
pub(crate) mod machine;
pub(crate) mod node;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{Cmd, wait_for};

pub use alone::run;

/// `init.sh` makes this file, so it exists only in a guest.
const JOB: &str = "/run/guest/job";

/// Emulation is some twenty times slower than the machine, and tests share its cores.
const TEST_DEADLINE: Duration = Duration::from_secs(600);

/// Starts the calling test again in a fresh guest, where `test` gets an empty directory on ext4.
///
/// # Panics
/// If the test fails.
pub fn in_guest(test: impl FnOnce(&Path)) {
    in_guest_within(TEST_DEADLINE, test);
}

/// As `in_guest`, for a test that takes longer than most.
pub fn in_guest_within(deadline: Duration, test: impl FnOnce(&Path)) {
    if is_inside() {
        return test(&alone::scratch());
    }
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    let status = std::env::current_exe().map_err(Into::into).and_then(|program| {
        // Uncaptured, so that a test that hangs still shows how far it came.
        let options = ["--exact", &name, "--include-ignored", "--nocapture"].map(Into::into);
        run(&[&[program.into_os_string()][..], &options].concat(), deadline, &mut stdout, &mut stderr)
    });
    let stdout = String::from_utf8_lossy(&stdout);
    let stderr = String::from_utf8_lossy(&stderr);
    match status {
        Ok(status) => assert!(status == 0 && stdout.contains(" 1 passed"), "{stdout}{stderr}"),
        Err(error) => panic!("{stdout}{stderr}cannot run the test in a guest: {error:#}"),
    }
    print!("{stdout}{stderr}");
}

/// Starts udevd with Debian's rules in the calling test's guest, and waits until it serves and
/// knows the disks. It runs until the guest ends.
///
/// # Panics
/// Outside a guest, or if udevd does not start.
pub fn start_udev() {
    let start = || -> Result<()> {
        ensure!(is_inside(), "this is not a guest");
        Cmd::new("/lib/systemd/systemd-udevd").args(["--daemon", "--resolve-names=never"]).run()?;
        let udevadm = |args: &[&str]| Cmd::new("udevadm").args(args).run();
        wait_for("udevd", || udevadm(&["control", "--ping"]).map(Some))?;
        udevadm(&["trigger", "--action=add", "--subsystem-match=block", "--sysname-match=vd*", "--settle"]).map(drop)
    };
    start().unwrap_or_else(|error| panic!("cannot start udev: {error:#}"));
}

pub(crate) fn is_inside() -> bool {
    Path::new(JOB).exists()
}
