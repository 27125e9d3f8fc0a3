//! Downloads from an official release, which publishes a file's SHA-256 beside it, under a suffix.
//! A program appears under its name only after it has matched that.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{Cmd, LONG_DEADLINE, files};

const DOWNLOAD: &str = "download";

pub(super) fn program(url: &str, suffix: &str, destination: &Path) -> Result<()> {
    let scratch = download_beside(url, suffix, destination)?;
    install(&scratch.path().join(DOWNLOAD), destination)
}

/// Takes the program `member` out of a compressed tar archive.
pub(super) fn from_archive(url: &str, member: &str, destination: &Path) -> Result<()> {
    let scratch = download_beside(url, "sha256", destination)?;
    let extract = Cmd::new("tar").args(["--no-same-owner", "-xzf", DOWNLOAD, member]);
    extract.current_dir(&scratch).run()?;
    install(&scratch.path().join(member), destination)
}

fn download_beside(url: &str, suffix: &str, destination: &Path) -> Result<TempDir> {
    let scratch = tempfile::tempdir_in(destination.parent().context("no parent directory")?)?;
    let file = scratch.path().join(DOWNLOAD);
    let published = curl(&format!("{url}.{suffix}")).run()?;
    let published = published.split_whitespace().next().unwrap_or_default();
    curl(url).arg("--output").arg(&file).run()?;
    let actual = files::sha256(&file)?;
    ensure!(actual == published, "{url} has the checksum {actual}, but its publisher gives {published:?}");
    Ok(scratch)
}

fn curl(url: &str) -> Cmd {
    Cmd::new("curl")
        .args(["--fail", "--silent", "--show-error", "--location"])
        .args(["--proto-redir", "=https", "--retry", "3", url])
        .deadline(LONG_DEADLINE)
}

fn install(file: &Path, destination: &Path) -> Result<()> {
    fs::set_permissions(file, Permissions::from_mode(0o755))?;
    Ok(fs::rename(file, destination)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Publishes a script as `tool` and inside `tool.tar.gz`, each with its checksum.
    fn release() -> Result<(TempDir, String)> {
        let dir = tempfile::tempdir()?;
        let script = "mkdir linux; printf '#!/bin/sh\\necho hello' | tee tool >linux/tool
            tar -czf tool.tar.gz linux
            sha256sum tool | head -c 64 >tool.sha256
            sha256sum tool.tar.gz >tool.tar.gz.sha256";
        let publish = Cmd::new("sh").args(["-ec", script]);
        publish.current_dir(&dir).run()?;
        let url = format!("file://{}/tool", dir.path().display());
        Ok((dir, url))
    }

    #[test]
    fn a_matching_download_becomes_a_program() -> Result<()> {
        let ((_release, url), bin) = (release()?, tempfile::tempdir()?);
        let [plain, packed] = ["plain", "packed"].map(|name| bin.path().join(name));
        program(&url, "sha256", &plain)?;
        from_archive(&format!("{url}.tar.gz"), "linux/tool", &packed)?;
        assert_eq!(Cmd::new(plain).run()?, "hello\n");
        assert_eq!(Cmd::new(packed).run()?, "hello\n");
        Ok(())
    }

    #[test]
    fn a_wrong_or_empty_checksum_installs_nothing() -> Result<()> {
        let ((release, url), bin) = (release()?, tempfile::tempdir()?);
        for checksum in ["0".repeat(64), String::new()] {
            fs::write(release.path().join("tool.sha256"), checksum)?;
            let error = program(&url, "sha256", &bin.path().join("tool")).unwrap_err();
            assert!(error.to_string().contains("its publisher gives"), "{error}");
            assert!(files::list(bin.path()).is_empty());
        }
        Ok(())
    }
}
