//! Programs from conda-forge, where micromamba or conda is at hand.

use anyhow::Result;

use super::{cache_dir, expose, find};
use crate::{Cmd, LONG_DEADLINE, files};

/// Installs `packages` in the cache's directory `name`, and puts `programs` on the lab's `PATH`.
/// Returns false if there is no installer.
pub(super) fn install(name: &str, packages: &[&str], programs: &[&str]) -> Result<bool> {
    let Some(conda) = find("micromamba").or_else(|| find("conda")) else { return Ok(false) };
    eprintln!("Installing {} from conda-forge", packages.join(", "));
    let prefix = cache_dir().join(name);
    let complete = prefix.join(".complete");
    if !complete.exists() {
        files::remove_tree(&prefix)?;
        Cmd::new(conda)
            .args(["create", "--quiet", "--yes", "--override-channels"])
            .args(["--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .args(packages)
            .deadline(LONG_DEADLINE)
            .run()?;
        files::write(&complete, "")?;
    }
    programs.iter().try_for_each(|program| expose(&prefix.join("bin").join(program))).map(|()| true)
}
