//! runc, from `PATH` or else from conda-forge. Debian 12 and 13 both have 1.1, and it is since 1.2 that
//! runc sets a bind mount's flags anew.

use anyhow::{Result, ensure};

use super::{conda, find};
use crate::Cmd;

const OLDEST: (u32, u32) = (1, 2);

pub(super) fn ensure() -> Result<()> {
    if version().is_some_and(|version| version >= OLDEST) {
        return Ok(());
    }
    let oldest = format!("{}.{}", OLDEST.0, OLDEST.1);
    let installed = conda::install("runc", &[&format!("runc>={oldest}")], &["runc"])?;
    ensure!(installed, "put runc {oldest} or later on PATH, or install micromamba, and try again");
    Ok(())
}

fn version() -> Option<(u32, u32)> {
    let text = Cmd::new(find("runc")?).arg("--version").run().ok()?;
    let mut numbers = text.strip_prefix("runc version ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
