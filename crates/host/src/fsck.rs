//! The programs that work on a filesystem that is not mounted: e2fsck, xfs_repair and resize2fs. Each opens
//! its device exclusively, so the kernel refuses it while the filesystem is mounted anywhere, and refuses a
//! mount while it runs.

use std::time::Duration;

use values::fsck::{Mode, Outcome};

use crate::{DeviceNumber, Result, command, filesystem::Kind};

/// A large filesystem on a slow disk takes hours.
const DEADLINE: Duration = Duration::from_secs(24 * 3600);
/// A bit of e2fsck's exit code.
const ERRORS_MENDED: i32 = 1;

/// For e2fsck.conf(5). Our volumes have no `lost+found`, and e2fsck would add one even to a sound filesystem. On one
/// that has no free inode, that attempt leaks a block and leaves the filesystem marked as damaged.
///
/// With nowhere to put a lost file, e2fsck would delete it by setting its link count to zero. So that is refused too.
const NO_LOST_AND_FOUND: &str = "[problems]
    0x030004 = {
        force_no = true
        no_ok = true
        no_nomsg = true
    }
    0x040003 = {
        force_no = true
    }
";

/// Returns the outcome, and the end of what the program printed.
pub fn run(device: DeviceNumber, kind: Kind, mode: Mode) -> Result<(Outcome, String)> {
    let node = device.node()?.display().to_string();
    let xfs_repair =
        |flags: &[&str]| command::run_to_its_end("xfs_repair", &[flags, &[&node]].concat(), &[], "", DEADLINE);
    let (code, output) = match (kind, mode) {
        (Kind::Ext4, Mode::Check) => e2fsck("-fn", &node, NO_LOST_AND_FOUND)?,
        (Kind::Ext4, _) => repair_ext4(&node)?,
        (Kind::Xfs, Mode::Check) => xfs_repair(&["-n"])?,
        (Kind::Xfs, Mode::Repair) => xfs_repair(&["-e"])?,
        (Kind::Xfs, Mode::RepairWithoutLog) => xfs_repair(&["-e", "-L"])?,
    };
    Ok((outcome(kind, mode, code), output))
}

fn e2fsck(flags: &str, node: &str, settings: &str) -> Result<(Option<i32>, String)> {
    command::run_to_its_end(
        "e2fsck",
        &[flags, node],
        &[("E2FSCK_CONFIG", "/proc/self/fd/0".as_ref())],
        settings,
        DEADLINE,
    )
}

/// Only a damaged filesystem gets a `lost+found`. The last run mends what making that may have leaked, and on a sound
/// filesystem it clears the count of past errors.
fn repair_ext4(node: &str) -> Result<(Option<i32>, String)> {
    let last_run = || e2fsck("-fy", node, NO_LOST_AND_FOUND);
    if e2fsck("-fn", node, NO_LOST_AND_FOUND)?.0 == Some(0) {
        return last_run();
    }
    let (_, output) = e2fsck("-fy", node, "")?;
    Ok((last_run()?.0.map(|code| code | ERRORS_MENDED), output))
}

/// The codes are those of e2fsck(8) and xfs_repair(8).
fn outcome(kind: Kind, mode: Mode, code: Option<i32>) -> Outcome {
    match (kind, mode, code) {
        (_, _, Some(0)) => Outcome::Clean,
        (Kind::Ext4, Mode::Check, Some(4 | 12)) | (Kind::Xfs, Mode::Check, Some(1)) => Outcome::Damaged,
        (_, Mode::Check, _) => Outcome::Failed,
        (Kind::Ext4, _, Some(1..=3)) | (Kind::Xfs, _, Some(4)) => Outcome::Repaired,
        (Kind::Xfs, Mode::Repair, Some(2)) => Outcome::LogIsStuck,
        _ => Outcome::Failed,
    }
}

/// Grows ext4 to the size of its device. Unlike growth by the kernel, this is not journalled.
pub fn grow_ext4(device: DeviceNumber) -> Result<()> {
    let node = device.node()?.display().to_string();
    // resize2fs insists on a check. This one mends only what is safe to mend without asking.
    let (code, output) = e2fsck("-fp", &node, NO_LOST_AND_FOUND)?;
    if !matches!(code, Some(0 | 1)) {
        return Err(crate::Error::new("check ext4 before it grows", std::io::Error::other(output)));
    }
    command::run("resize2fs", &[&node], None, DEADLINE).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_exit_code_counts_as_a_success() {
        for (kind, mode, code, expected) in [
            (Kind::Ext4, Mode::Check, Some(0), Outcome::Clean),
            (Kind::Ext4, Mode::Check, Some(4), Outcome::Damaged),
            (Kind::Ext4, Mode::Check, Some(8), Outcome::Failed),
            (Kind::Ext4, Mode::Check, None, Outcome::Failed),
            (Kind::Ext4, Mode::Repair, Some(1), Outcome::Repaired),
            (Kind::Ext4, Mode::Repair, Some(4), Outcome::Failed),
            (Kind::Xfs, Mode::Check, Some(1), Outcome::Damaged),
            (Kind::Xfs, Mode::Repair, Some(1), Outcome::Failed),
            (Kind::Xfs, Mode::Repair, Some(2), Outcome::LogIsStuck),
            (Kind::Xfs, Mode::RepairWithoutLog, Some(4), Outcome::Repaired),
        ] {
            assert_eq!(outcome(kind, mode, code), expected, "{kind} {mode:?} {code:?}");
        }
    }
}
