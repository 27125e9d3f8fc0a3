//! The clone that this code was built from: where its files are, and how to run cargo in it.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{Cmd, LONG_DEADLINE, released};

/// As the examples have it.
const KEEP: &str = "    openFiles: Keep\n";

pub fn root() -> &'static Path {
    let this_crate = Path::new(env!("CARGO_MANIFEST_DIR"));
    let root = this_crate.ancestors().nth(2);
    root.expect("this crate is crates/lab in the workspace")
}

pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Where the chart and the examples under test are.
fn product() -> PathBuf {
    if released::is_chosen() { released::tree() } else { root().into() }
}

pub fn chart() -> PathBuf {
    product().join("charts/mountwright")
}

/// Cargo, at the root of the workspace.
pub fn cargo() -> Cmd {
    let cargo = Cmd::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Cargo describes the running package in these variables. Some build scripts watch them, so
    // passing them on would rebuild those crates whenever the caller changes.
    env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        .fold(cargo, Cmd::env_remove)
        .current_dir(root())
        .deadline(LONG_DEADLINE)
}

/// The text of an example, with the lab's image in place of those of FUSE clients. It has no `openFiles: Keep`:
/// most tests are about repairs and handovers without a front, and the others add it with [`keeping_open_files`].
pub fn example(path: &str) -> Result<String> {
    example_in(&product(), path)
}

/// The same from another tree.
pub fn example_in(tree: &Path, path: &str) -> Result<String> {
    let text = std::fs::read_to_string(tree.join(path)).with_context(|| format!("cannot read {path}"))?;
    let text = text.replace(KEEP, "");
    let images = ["docker.io/rclone/rclone:1.71", "rclone/rclone:1.71", "registry.example/s3fs"];
    Ok(images.into_iter().fold(text, |text, image| text.replace(image, crate::image::CLIENTS)))
}

/// Gives `openFiles: Keep` to the RemoteFilesystem in the text of an [`example`].
pub fn keeping_open_files(example: &str) -> String {
    example.replace("  fuse:\n", &format!("  fuse:\n{KEEP}"))
}
