//! File operations that several processes of the lab share. A reader never sees half a file, and
//! a recursive delete never leaves the filesystem on which it started.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::Cmd;

/// Replaces a file in one step, making its directory if need be.
pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || -> Result<()> {
        let dir = path.parent().context("no parent directory")?;
        fs::create_dir_all(dir)?;
        let draft = tempfile::NamedTempFile::new_in(dir)?;
        fs::write(&draft, contents)?;
        draft.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A directory's entries in order of name; none if it does not exist.
pub(crate) fn list(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

pub(crate) fn remove_tree(path: &Path) -> Result<()> {
    let remove = Cmd::new("rm").args(["-rf", "--one-file-system"]);
    remove.arg(path).run().map(drop)
}

/// Waits for an exclusive lock, which lasts as long as the returned file.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let file = File::create(path).with_context(|| format!("cannot open {}", path.display()))?;
    file.lock()?;
    Ok(file)
}

pub(crate) fn sha256(path: &Path) -> Result<String> {
    let line = Cmd::new("sha256sum").arg(path).run()?;
    let digest = line.split_whitespace().next();
    Ok(digest.context("sha256sum printed nothing")?.to_owned())
}
