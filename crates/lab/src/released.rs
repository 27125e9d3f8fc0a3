//! The last release, built from this repository's history: to upgrade from, and to see a new test fail on.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{Cmd, files, tools, workspace};

const COMMIT: &str = "aaeabd5";
/// With this variable set, the lab uses the release's image, chart and examples in place of the clone's.
const SWITCH: &str = "MOUNTWRIGHT_LAB_RELEASED";

pub(crate) fn is_chosen() -> bool {
    std::env::var_os(SWITCH).is_some()
}

/// Where [`image`] unpacks the release's files.
pub fn tree() -> PathBuf {
    tools::cache_dir().join(format!("released-{COMMIT}"))
}

/// Builds the release's image once, by its own commands. Returns its docker-archive, tagged `mountwright:dev`.
pub fn image() -> Result<PathBuf> {
    tools::ensure()?;
    let archive = tree().join("image.tar");
    let _one_builder = files::lock(&tools::cache_dir().join("released.lock"))?;
    if !archive.exists() {
        fs::create_dir_all(tree())?;
        let unpack = r#"git -C "$0" archive "$1" | tar --extract --touch --directory "$2""#;
        let unpack = Cmd::new("bash").args(["-o", "pipefail", "-c", unpack]).arg(workspace::root()).arg(COMMIT);
        unpack.arg(tree()).run().with_context(|| format!("the clone needs its history back to {COMMIT}"))?;
        let target = tree().join("target");
        workspace::cargo().current_dir(tree()).env("CARGO_TARGET_DIR", &target).args(["xtask", "image"]).show()?;
        fs::rename(target.join("image/mountwright-image.tar"), &archive)?;
        files::remove_tree(&target)?;
    }
    Ok(archive)
}
