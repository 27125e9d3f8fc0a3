//! The guests' kernels, from Debian's archive. apt reads a list of sources that is the lab's own, so
//! the machine's sources neither change nor matter. Its other settings, such as a proxy, apply.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::debian::apt_get;
use crate::platform::Kernel;
use crate::{Cmd, files};

/// Debian 12's keyring has the keys of Debian 13 too.
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const BOOKWORM: &[&str] = &["debian bookworm", "debian-security bookworm-security"];

/// The archives and suites, and the package that depends on the current kernel there. The smaller
/// cloud kernels lack 9p.
fn origin(kernel: Kernel) -> (&'static [&'static str], &'static str) {
    match kernel {
        Kernel::Linux6_1 => (BOOKWORM, "linux-image-amd64"),
        Kernel::Linux6_12 => (BOOKWORM, "linux-image-6.12-amd64"),
        Kernel::Newest => (&["debian trixie-backports"], "linux-image-amd64"),
    }
}

/// Downloads the packages that hold the kernel and its modules into `dir`.
pub(super) fn download(kernel: Kernel, dir: &Path) -> Result<()> {
    let (suites, pointer) = origin(kernel);
    let state = tempfile::tempdir()?;
    let state = state.path();
    let source = |suite| format!("deb [arch=amd64 signed-by={KEYRING}] http://deb.debian.org/{suite} main\n");
    files::write(&state.join("sources.list"), String::from_iter(suites.iter().map(source)))?;
    files::write(&state.join("status"), "")?;
    for empty in ["sources.list.d", "lists/partial"] {
        fs::create_dir_all(state.join(empty))?;
    }
    let options = [
        ("Dir::Etc::SourceList", "sources.list"),
        ("Dir::Etc::SourceParts", "sources.list.d"),
        ("Dir::State::Lists", "lists"),
        ("Dir::State::status", "status"),
        ("Dir::Cache", ""),
    ]
    .map(|(option, name)| format!("--option={option}={}", state.join(name).display()));
    apt_get("update").args(&options).arg("--error-on=any").run()?;

    let dependencies = |package: &str| -> Result<Vec<String>> {
        let relations = Cmd::new("apt-cache").args(&options).args(["depends", package]).env("LC_ALL", "C").run()?;
        Ok(relations.lines().filter_map(|line| line.trim().strip_prefix("Depends: ")).map(String::from).collect())
    };
    let image = dependencies(pointer)?.into_iter().find(|name| name.starts_with("linux-image-"));
    let image = image.with_context(|| format!("{pointer} depends on no kernel"))?;
    // Newer kernels have their files in packages of these names.
    let mut packages = dependencies(&image)?;
    packages
        .retain(|name| ["linux-base-", "linux-binary-", "linux-modules-"].iter().any(|stem| name.starts_with(stem)));
    apt_get("download").args(&options).arg(image).args(packages).current_dir(dir).run().map(drop)
}
