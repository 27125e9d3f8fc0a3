//! Mountwright's image, built with no Docker and no registry. Buildah runs the real Containerfile
//! with two stand-ins: files built on this machine for the stage `build`, and a minimal Debian
//! made by mmdebstrap for the base image.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use crate::base_images::on_busybox;
use crate::{Architecture, Cmd, LONG_DEADLINE, files, tools, workspace};

const TAG: &str = "mountwright:dev";

/// The Debian of the Containerfile's runtime base.
const SUITE: &str = "trixie";
/// The image's name in buildah's storage. With one name, clones on different bases would free each other's layers.
const STORED: &str = "mountwright:on-trixie";
/// The Debian of the images with FUSE clients and with PostgreSQL.
const WORKLOAD_SUITE: &str = "bookworm";

/// Where the Containerfile's stage `build` leaves its files.
const BUILT: &str = "out";

/// Builds the image, and returns the path of its docker-archive.
pub fn build() -> Result<PathBuf> {
    if crate::released::is_chosen() { crate::released::image() } else { build_if_outdated(Architecture::own()?, false) }
}

/// All clones share buildah's storage, so what is there may be another's even if our archive is current.
fn build_if_outdated(architecture: Architecture, always: bool) -> Result<PathBuf> {
    tools::ensure()?;
    architecture.ensure_runnable()?;
    let built = [binary_for(architecture)?, preloaded_library(architecture)?];
    let dist = workspace::target_dir().join(name_for(architecture, "image"));
    let archive = dist.join("mountwright-image.tar");
    let stamp = dist.join(".inputs");
    let containerfile = workspace::root().join("Containerfile");

    let _one_builder = lock(architecture)?;
    let inputs = built.iter().chain([&containerfile]).map(|file| files::sha256(file)).collect::<Result<String>>()?;
    if !always && archive.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == inputs) {
        return Ok(archive);
    }
    ensure_base(architecture, SUITE)?;
    fs::create_dir_all(&dist)?;
    let scratch = tempfile::tempdir_in(&dist)?;
    let stage = scratch.path().join("stage");
    fs::create_dir_all(stage.join(BUILT))?;
    for file in &built {
        fs::copy(file, stage.join(BUILT).join(file.file_name().context("a file has a name")?))?;
    }

    let previous = image_id(architecture, STORED);
    buildah(architecture, "build")
        .args(["--layers", "--pull-never", "--format=docker", "--tag", STORED])
        .arg(format!("--platform=linux/{architecture}"))
        .arg(format!("--build-context=build={}", stage.display()))
        .arg("--file")
        .args([&containerfile, &stage])
        .run()?;
    let draft = scratch.path().join("image.tar");
    let destination = format!("docker-archive:{}:{TAG}", draft.display());
    buildah(architecture, "push").args([STORED, &destination]).run()?;
    fs::rename(draft, &archive)?;
    files::write(&stamp, inputs)?;

    // This frees the old binary's layer. The layers that the new image shares with it stay.
    if let Some(previous) = previous.filter(|id| Some(id) != image_id(architecture, STORED).as_ref()) {
        buildah(architecture, "rmi").arg(previous).output()?;
    }
    Ok(archive)
}

/// Builds the image, and writes it as a docker-archive with this name in place of the lab's.
pub fn export(name: &str, archive: &Path) -> Result<()> {
    export_for(Architecture::own()?, name, archive)
}

pub(crate) fn export_for(architecture: Architecture, name: &str, archive: &Path) -> Result<()> {
    build_if_outdated(architecture, true)?;
    let _one_builder = lock(architecture)?;
    buildah(architecture, "push")
        .args([STORED, &format!("docker-archive:{}:{name}", archive.display())])
        .run()
        .map(drop)
}

/// Builds the program with the Containerfile's command. A static binary needs no particular glibc.
pub fn binary() -> Result<PathBuf> {
    binary_for(Architecture::own()?)
}

pub fn binary_for(architecture: Architecture) -> Result<PathBuf> {
    let (cargo, results) = architecture.cargo("rustc")?;
    cargo.args(["--package=mountwright", "--bin=mountwright", "--", "-C", "target-feature=+crt-static"]).show()?;
    Ok(results.join("mountwright"))
}

/// Builds the library that the NFS server gets, with the Containerfile's command.
pub fn preloaded_library(architecture: Architecture) -> Result<PathBuf> {
    let (cargo, results) = architecture.cargo("build")?;
    cargo.arg("--package=mountwright-nfs-sync").run()?;
    Ok(results.join("libmountwright_nfs_sync.so"))
}

/// Builds the stand-in for other vendors' CSI drivers.
pub fn vendor() -> Result<PathBuf> {
    workspace::cargo().args(["build", "--workspace", "--locked", "--example=vendor"]).run()?;
    Ok(workspace::target_dir().join("debug/examples/vendor"))
}

/// Builds the program without optimising it. With an example, cargo shares the libraries that it builds for the tests.
pub fn debug_binary() -> Result<PathBuf> {
    workspace::cargo().args(["build", "--workspace", "--locked", "--bin=mountwright", "--example=vendor"]).show()?;
    Ok(workspace::target_dir().join("debug/mountwright"))
}

/// An image with Debian's bindfs, rclone and s3fs.
pub const CLIENTS: &str = "fuse-clients:lab";

/// Builds [`CLIENTS`] once, and returns the path of its docker-archive.
pub fn clients() -> Result<PathBuf> {
    with_packages(CLIENTS, &["bindfs", "fuse3", "rclone", "s3fs"])
}

/// An image with Debian's PostgreSQL, whose programs are in `/usr/lib/postgresql/15/bin`.
pub const POSTGRESQL: &str = "postgresql:lab";

/// Builds [`POSTGRESQL`] once, and returns the path of its docker-archive.
pub fn postgresql() -> Result<PathBuf> {
    with_packages(POSTGRESQL, &["postgresql-15"])
}

fn with_packages(tag: &str, packages: &[&str]) -> Result<PathBuf> {
    tools::ensure()?;
    let architecture = Architecture::own()?;
    let archive = tools::cache_dir().join(format!("{}.tar", packages.join("+")));
    let _one_builder = lock(architecture)?;
    if !archive.exists() {
        let base = ensure_base(architecture, WORKLOAD_SUITE)?;
        let scratch = tempfile::tempdir_in(tools::cache_dir())?;
        let install = format!("apt-get install --yes --no-install-recommends {}", packages.join(" "));
        let recipe =
            format!("FROM {base}\nRUN apt-get update && {install} && apt-get clean && rm -rf /var/lib/apt/lists/*\n");
        files::write(&scratch.path().join("Containerfile"), recipe)?;
        buildah(architecture, "build")
            .args(["--layers", "--pull-never", "--format=docker", "--tag", tag])
            .arg(scratch.path())
            .run()?;
        let draft = scratch.path().join("image.tar");
        buildah(architecture, "push").args([tag, &format!("docker-archive:{}:{tag}", draft.display())]).run()?;
        fs::rename(draft, &archive)?;
    }
    Ok(archive)
}

/// Builds the images that need none of our code.
pub fn ensure_bases() -> Result<()> {
    clients()?;
    let architecture = Architecture::own()?;
    let _one_builder = lock(architecture)?;
    ensure_base(architecture, SUITE).map(drop)
}

/// Makes the local image that stands in for the official one, and returns the name of both.
fn ensure_base(architecture: Architecture, suite: &str) -> Result<String> {
    let base = format!("debian:{suite}-slim");
    if image_id(architecture, &base).is_some() {
        return Ok(base);
    }
    eprintln!("Making the base image {base}; this happens once");
    let scratch = tempfile::tempdir_in(tools::cache_dir())?;
    let root = scratch.path().join("root.tar");
    bootstrap(architecture, suite, &root)?;
    let container = buildah(architecture, "from").arg("scratch").run()?;
    let container = container.trim();
    buildah(architecture, "add").arg(container).arg(&root).arg("/").run()?;
    let path = "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    buildah(architecture, "config").args([path, &format!("--arch={architecture}"), container]).run()?;
    buildah(architecture, "commit").args(["--rm", container, &base]).run()?;
    Ok(base)
}

/// Leaves out what the official slim image leaves out.
fn bootstrap(architecture: Architecture, suite: &str, archive: &Path) -> Result<()> {
    let excluded = ["doc", "info", "locale", "man"];
    // In a mount namespace of its own, an interrupted run leaves nothing mounted.
    Cmd::new("unshare")
        .args(["--mount", "mmdebstrap", "--variant=minbase", &format!("--architectures={architecture}")])
        .args(excluded.map(|dir| format!("--dpkgopt=path-exclude=/usr/share/{dir}/*")))
        .arg(suite)
        .arg(archive)
        .deadline(LONG_DEADLINE)
        .run()
        .map(drop)
}

fn image_id(architecture: Architecture, name: &str) -> Option<String> {
    let inspect = buildah(architecture, "inspect").args(["--type=image", "--format={{.FromImageID}}", name]);
    inspect.run().ok().map(|id| id.trim().to_owned())
}

/// Another architecture has a storage, a lock and an archive of its own, as its images have the same names.
fn name_for(architecture: Architecture, name: &str) -> String {
    if architecture.is_own() { name.into() } else { format!("{architecture}-{name}") }
}

fn lock(architecture: Architecture) -> Result<fs::File> {
    files::lock(&tools::cache_dir().join(name_for(architecture, "image.lock")))
}

/// Buildah on the lab's own storage, with its mounts hidden from the machine.
fn buildah(architecture: Architecture, action: &str) -> Cmd {
    let storage = tools::cache_dir().join(name_for(architecture, "buildah"));
    Cmd::new("unshare")
        .args(["--mount", "buildah", "--storage-driver=overlay"])
        .arg(format!("--root={}/root", storage.display()))
        .arg(format!("--runroot={}/run", storage.display()))
        .arg(action)
        .env("BUILDAH_ISOLATION", "chroot")
        .deadline(LONG_DEADLINE)
}
