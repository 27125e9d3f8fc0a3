//! Programs from Debian's packages. Plain tools are installed. Servers are only unpacked into the
//! cache, so that no system service is started or enabled, and Docker's containerd stays as it is.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{bin_dir, cache_dir, expose, find};
use crate::{Cmd, LONG_DEADLINE, files};

/// A program, and the package that brings it.
type Need = (&'static str, &'static str);

const INSTALLED: &[Need] = &[
    ("bindfs", "bindfs"),
    ("buildah", "buildah"),
    // For libFuzzer, which the unit tests link.
    ("c++", "g++"),
    ("crun", "crun"),
    ("curl", "curl"),
    ("ip", "iproute2"),
    ("iptables", "iptables"),
    ("losetup", "mount"),
    ("mkfs.btrfs", "btrfs-progs"),
    ("mkfs.ext4", "e2fsprogs"),
    ("mkfs.xfs", "xfsprogs"),
    ("mmdebstrap", "mmdebstrap"),
    ("nsenter", "util-linux"),
    ("openssl", "openssl"),
    ("perl", "perl-base"),
    ("rsync", "rsync"),
    ("setfacl", "acl"),
    ("setfattr", "attr"),
    ("setpriv", "util-linux"),
    ("shellcheck", "shellcheck"),
    ("sqlite3", "sqlite3"),
    ("strace", "strace"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];

const UNPACKED: &[Need] = &[
    // Not a server, but installing it would replace the machine's own busybox.
    ("busybox", "busybox-static"),
    ("containerd", "containerd"),
    ("containerd-shim-runc-v2", "containerd"),
    ("ctr", "containerd"),
    ("etcd", "etcd-server"),
];

const CNI: Need = ("the CNI plugins", "containernetworking-plugins");

/// Where Debian, Fedora and the plugins' own instructions put them.
const CNI_DIRS: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];

pub(crate) fn cni_dir() -> Option<&'static Path> {
    let mut dirs = CNI_DIRS.into_iter().map(Path::new);
    dirs.find(|dir| dir.join("bridge").exists())
}

pub(super) fn ensure() -> Result<()> {
    let absent = |needs: &[Need], locate: fn(&str) -> Option<PathBuf>| -> Vec<Need> {
        let absent = needs.iter().filter(|need| locate(need.0).is_none());
        absent.copied().collect()
    };
    let mut install = absent(INSTALLED, find);
    install.extend(cni_dir().is_none().then_some(CNI));

    if find("apt-get").is_none() {
        install.extend(absent(UNPACKED, find));
        let programs: Vec<_> = install.iter().map(|need| need.0).collect();
        ensure!(
            programs.is_empty(),
            "the lab cannot install packages without apt-get. Install these and try again: {}",
            programs.join(", ")
        );
        return Ok(());
    }

    let cached = |program: &str| Some(bin_dir().join(program)).filter(|path| path.exists());
    let unpack = absent(UNPACKED, cached);
    if install.is_empty() && unpack.is_empty() {
        return Ok(());
    }
    refresh_lists();
    if !install.is_empty() {
        install_packages(&packages(&install))?;
    }
    if !unpack.is_empty() {
        unpack_into_cache(&unpack)?;
    }
    Ok(())
}

fn install_packages(packages: &[&str]) -> Result<()> {
    eprintln!("Installing {}", packages.join(", "));
    apt_get("install").args(["--no-install-recommends", "--no-remove"]).args(packages).run().map(drop)
}

pub(super) fn ensure_program(program: &str, packages: &[&str]) -> Result<()> {
    if find(program).is_some() {
        return Ok(());
    }
    ensure!(find("apt-get").is_some(), "install {program}, and try again");
    refresh_lists();
    install_packages(packages)
}

/// It was part of the package prometheus until Debian 13.
pub(super) fn ensure_promtool() -> Result<()> {
    if find("promtool").is_some() {
        return Ok(());
    }
    ensure!(find("apt-get").is_some(), "install promtool, which is part of Prometheus, and try again");
    refresh_lists();
    unpack_into_cache(&[("promtool", "promtool")]).or_else(|_| unpack_into_cache(&[("promtool", "prometheus")]))
}

fn unpack_into_cache(needs: &[Need]) -> Result<()> {
    let packages = packages(needs);
    let tree = cache_dir().join("debian");
    eprintln!("Unpacking {} into {}", packages.join(", "), tree.display());
    fs::create_dir_all(&tree)?;
    let downloads = tempfile::tempdir()?;
    let download = apt_get("download").args(packages);
    download.current_dir(&downloads).run()?;
    for package in files::list(downloads.path()) {
        let extract = Cmd::new("dpkg-deb").arg("--extract");
        extract.arg(package).arg(&tree).run()?;
    }
    for (program, _) in needs {
        let [old, new] = ["bin", "usr/bin"].map(|dir| tree.join(dir).join(program));
        expose(if old.exists() { &old } else { &new })?;
    }
    Ok(())
}

fn packages(needs: &[Need]) -> Vec<&'static str> {
    let mut packages: Vec<_> = needs.iter().map(|need| need.1).collect();
    packages.dedup();
    packages
}

pub(super) fn refresh_lists() {
    // One unreachable source fails the update, though the others may have all that we need.
    if let Err(error) = apt_get("update").run() {
        eprintln!("warning: {error:#}");
    }
}

pub(super) fn apt_get(action: &str) -> Cmd {
    Cmd::new("apt-get")
        .args([action, "--quiet", "--yes", "-o", "DPkg::Lock::Timeout=300"])
        .env("DEBIAN_FRONTEND", "noninteractive")
        // These stop systemd and SysV init from starting what a package or a dependency ships.
        .env("SYSTEMD_OFFLINE", "1")
        .env("RUNLEVEL", "1")
        .deadline(LONG_DEADLINE)
}
