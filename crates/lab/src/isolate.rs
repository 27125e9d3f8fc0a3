//! Runs a test in a mount namespace of its own, so that its mounts, and the loop devices that hang
//! on them, end with it however it ends.

use std::path::Path;

use crate::{Cmd, tools};

const SCRATCH: &str = "MOUNTWRIGHT_TEST_SCRATCH";

/// Starts the calling test again in a new namespace, where `test` gets an empty directory.
///
/// # Panics
/// If the test fails.
pub fn isolated(test: impl FnOnce(&Path)) {
    if let Some(scratch) = std::env::var_os(SCRATCH) {
        return test(Path::new(&scratch));
    }
    let rerun = || {
        tools::ensure()?;
        // Not /tmp, which may be in memory.
        let scratch = tempfile::Builder::new().prefix("mountwright-test-").tempdir_in("/var/tmp")?;
        let name = std::thread::current().name().unwrap_or_default().to_owned();
        let unshare = Cmd::new("unshare").args(["--mount", "--propagation=private"]).arg(std::env::current_exe()?);
        unshare.args(["--exact", &name]).env(SCRATCH, scratch.path()).output()
    };
    let output = rerun().unwrap_or_else(|error: anyhow::Error| panic!("cannot isolate the test: {error:#}"));
    assert!(output.status.success() && output.stdout.contains(" 1 passed"), "{}{}", output.stdout, output.stderr);
}
