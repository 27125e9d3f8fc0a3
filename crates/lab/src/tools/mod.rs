//! Set-up: finds the programs that the lab runs, and installs those that are missing. Whatever
//! is not a system package goes into a cache that all clones on the machine share.

mod conda;
mod debian;
mod guest;
mod kernel;
mod kubernetes;
mod release;
mod runc;

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::platform::Runtime;
use crate::{Platform, files};

pub(crate) use debian::cni_dir;
pub(crate) use guest::Kit;
pub(crate) use kubernetes::daemon as kubernetes_daemon;

/// Outside /var/lib, /var/log, /srv and /run, because each node covers those with its own.
const CACHE: &str = "/var/cache/mountwright-lab";

/// Each program, its package, and the official release of the version that conda-forge has.
const MINIO: [[&str; 4]; 2] = [
    ["minio", "minio-server", "server/minio", "RELEASE.2025-01-20T14-49-07Z"],
    ["mc", "minio-client", "client/mc", "RELEASE.2025-08-13T08-35-41Z"],
];

/// Checks that the lab can run here, and installs what is missing.
pub fn ensure() -> Result<()> {
    let _one_installer = ensure_debian()?;
    kubernetes::ensure()
}

/// The same, with what a cluster on this platform needs besides.
pub(crate) fn ensure_for(platform: Platform) -> Result<()> {
    let _one_installer = ensure_debian()?;
    kubernetes::ensure()?;
    kubernetes::ensure_daemons(platform.kubernetes)?;
    if platform.runtime == Runtime::Runc {
        runc::ensure()?;
    }
    Ok(())
}

/// Makes sure of `minio`, an S3 server, and its client `mc`, from the same sources as Kubernetes' programs.
pub fn ensure_minio() -> Result<()> {
    let _one_installer = ensure_debian()?;
    for [program, package, directory, version] in MINIO {
        // Not from `PATH`, where `mc` may be Midnight Commander.
        let destination = bin_dir().join(program);
        if !destination.exists() && !conda::install(program, &[package], &[program])? {
            let url =
                format!("https://dl.min.io/{directory}/release/linux-{}/archive/{program}.{version}", architecture()?);
            release::program(&url, "sha256sum", &destination)?;
        }
    }
    Ok(())
}

/// Makes sure of `promtool`, which checks Prometheus' rules and metrics.
pub fn ensure_promtool() -> Result<()> {
    let _one_installer = ensure_debian()?;
    debian::ensure_promtool()
}

/// Makes sure of qemu, the chosen kernel and the guests' programs.
pub fn ensure_guests() -> Result<()> {
    Kit::ensure(Platform::from_environment()?.kernel).map(drop)
}

/// Makes sure of `fio`, which times disks.
pub fn ensure_fio() -> Result<()> {
    ensure_program("fio", &["fio"])
}

/// Installs these packages, unless the program is there.
pub(crate) fn ensure_program(program: &str, packages: &[&str]) -> Result<()> {
    let _one_installer = ensure_debian()?;
    debian::ensure_program(program, packages)
}

/// The part of [`ensure`] that a guest needs. Returns the lock that keeps other installers out.
fn ensure_debian() -> Result<fs::File> {
    ensure!(cfg!(target_os = "linux"), "the lab needs Linux: it runs Kubernetes in Linux namespaces");
    ensure!(
        rustix::process::geteuid().is_root(),
        "the lab needs root: it installs packages and makes namespaces, mounts and loop devices. \
         Try: sudo -E env \"PATH=$PATH\" cargo xtask ..."
    );
    fs::create_dir_all(bin_dir()).with_context(|| format!("cannot create {CACHE}"))?;
    let lock = files::lock(&cache_dir().join("install.lock"))?;
    debian::ensure()?;
    Ok(lock)
}

pub fn cache_dir() -> &'static Path {
    Path::new(CACHE)
}

fn bin_dir() -> PathBuf {
    cache_dir().join("bin")
}

/// The `PATH` of every command: the cache, the caller's own, then the administrator's programs.
pub(crate) fn search_path() -> OsString {
    let mut path = bin_dir().into_os_string();
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into()));
    path.push(":/usr/sbin:/sbin");
    path
}

pub(crate) fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(program)).find(|path| path.is_file())
}

/// Puts a program from elsewhere in the cache on the lab's `PATH`.
fn expose(program: &Path) -> Result<()> {
    ensure!(program.is_file(), "{} is missing", program.display());
    let link = bin_dir().join(program.file_name().context("a program has a name")?);
    if link.is_symlink() || link.exists() {
        fs::remove_file(&link)?;
    }
    Ok(std::os::unix::fs::symlink(program, link)?)
}

/// This machine's architecture, as Debian, Go and image manifests all spell it.
pub(crate) fn architecture() -> Result<&'static str> {
    match env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("the lab runs on amd64 and arm64, not on {other}"),
    }
}
