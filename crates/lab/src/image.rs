//! Mountwright's image, built with no Docker and no registry. Buildah runs the real Containerfile
//! with two stand-ins: a binary built on this machine for the stage `build`, and a minimal Debian
//! made by mmdebstrap for the base image.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use crate::base_images::on_busybox;
use crate::{Cmd, LONG_DEADLINE, files, tools, workspace};

const TAG: &str = "mountwright:dev";

/// The Containerfile's runtime base, and the local image that stands in for it.
const BASE: &str = "debian:bookworm-slim";
const BASE_SUITE: &str = "bookworm";

/// Where the Containerfile's stage `build` leaves the binary.
const BUILT_BINARY: &str = "out/mountwright";

/// Builds the image, and returns the path of its docker-archive.
pub fn build() -> Result<PathBuf> {
    if crate::released::is_chosen() { crate::released::image() } else { build_if_outdated(false) }
}

/// All clones share buildah's storage, so what is there may be another's even if our archive is current.
fn build_if_outdated(always: bool) -> Result<PathBuf> {
    tools::ensure()?;
    let binary = binary()?;
    let dist = workspace::target_dir().join("image");
    let (archive, stamp) = (dist.join("mountwright-image.tar"), dist.join(".inputs"));
    let containerfile = workspace::root().join("Containerfile");

    let _one_builder = files::lock(&tools::cache_dir().join("image.lock"))?;
    let inputs = files::sha256(&binary)? + &files::sha256(&containerfile)?;
    if !always && archive.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == inputs) {
        return Ok(archive);
    }
    ensure_base()?;
    fs::create_dir_all(&dist)?;
    let scratch = tempfile::tempdir_in(&dist)?;
    let stage = scratch.path().join("stage");
    let staged = stage.join(BUILT_BINARY);
    fs::create_dir_all(staged.parent().context("no parent directory")?)?;
    fs::copy(&binary, &staged)?;

    let previous = image_id(TAG);
    buildah("build")
        .args(["--layers", "--pull-never", "--format=docker", "--tag", TAG])
        .arg(format!("--build-context=build={}", stage.display()))
        .arg("--file")
        .args([&containerfile, &stage])
        .run()?;
    let draft = scratch.path().join("image.tar");
    let destination = format!("docker-archive:{}:{TAG}", draft.display());
    buildah("push").args([TAG, &destination]).run()?;
    fs::rename(draft, &archive)?;
    files::write(&stamp, inputs)?;

    // This frees the old binary's layer. The layers that the new image shares with it stay.
    if let Some(previous) = previous.filter(|id| Some(id) != image_id(TAG).as_ref()) {
        buildah("rmi").arg(previous).output()?;
    }
    Ok(archive)
}

/// Builds the image, and writes it as a docker-archive with this name in place of the lab's.
pub fn export(name: &str, archive: &Path) -> Result<()> {
    build_if_outdated(true)?;
    let _one_builder = files::lock(&tools::cache_dir().join("image.lock"))?;
    buildah("push").args([TAG, &format!("docker-archive:{}:{name}", archive.display())]).run().map(drop)
}

/// Builds the program with the Containerfile's command. A static binary needs no particular glibc.
pub fn binary() -> Result<PathBuf> {
    workspace::cargo()
        .args(["rustc", "--release", "--locked"])
        .args(["--package=mountwright", "--bin=mountwright", "--target-dir"])
        .arg(workspace::target_dir())
        .args(["--", "-C", "target-feature=+crt-static"])
        .show()?;
    Ok(workspace::target_dir().join("release/mountwright"))
}

/// Builds the stand-in for other vendors' CSI drivers.
pub fn vendor() -> Result<PathBuf> {
    workspace::cargo().args(["build", "--workspace", "--locked", "--example=vendor"]).run()?;
    Ok(workspace::target_dir().join("debug/examples/vendor"))
}

/// An image with Debian's bindfs, rclone and s3fs.
pub const CLIENTS: &str = "fuse-clients:lab";

/// Builds [`CLIENTS`] once, and returns the path of its docker-archive.
pub fn clients() -> Result<PathBuf> {
    tools::ensure()?;
    let packages = ["bindfs", "fuse3", "rclone", "s3fs"];
    let archive = tools::cache_dir().join(format!("{}.tar", packages.join("+")));
    let _one_builder = files::lock(&tools::cache_dir().join("image.lock"))?;
    if !archive.exists() {
        ensure_base()?;
        let scratch = tempfile::tempdir_in(tools::cache_dir())?;
        let install = format!("apt-get install --yes --no-install-recommends {}", packages.join(" "));
        let recipe =
            format!("FROM {BASE}\nRUN apt-get update && {install} && apt-get clean && rm -rf /var/lib/apt/lists/*\n");
        files::write(&scratch.path().join("Containerfile"), recipe)?;
        buildah("build")
            .args(["--layers", "--pull-never", "--format=docker", "--tag", CLIENTS])
            .arg(scratch.path())
            .run()?;
        let draft = scratch.path().join("image.tar");
        buildah("push").args([CLIENTS, &format!("docker-archive:{}:{CLIENTS}", draft.display())]).run()?;
        fs::rename(draft, &archive)?;
    }
    Ok(archive)
}

fn ensure_base() -> Result<()> {
    if image_id(BASE).is_some() {
        return Ok(());
    }
    eprintln!("Making a Debian base image; this happens once");
    let scratch = tempfile::tempdir_in(tools::cache_dir())?;
    let root = scratch.path().join("root.tar");
    bootstrap(&root)?;
    let container = buildah("from").arg("scratch").run()?;
    let container = container.trim();
    buildah("add").arg(container).arg(&root).arg("/").run()?;
    let path = "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    buildah("config").args([path, container]).run()?;
    buildah("commit").args(["--rm", container, BASE]).run()?;
    Ok(())
}

/// Leaves out what the official slim image leaves out.
fn bootstrap(archive: &Path) -> Result<()> {
    let excluded = ["doc", "info", "locale", "man"];
    // In a mount namespace of its own, an interrupted run leaves nothing mounted.
    Cmd::new("unshare")
        .args(["--mount", "mmdebstrap", "--variant=minbase"])
        .args(excluded.map(|dir| format!("--dpkgopt=path-exclude=/usr/share/{dir}/*")))
        .arg(BASE_SUITE)
        .arg(archive)
        .deadline(LONG_DEADLINE)
        .run()
        .map(drop)
}

fn image_id(name: &str) -> Option<String> {
    let inspect = buildah("inspect").args(["--type=image", "--format={{.FromImageID}}", name]);
    inspect.run().ok().map(|id| id.trim().to_owned())
}

/// Buildah on the lab's own storage, with its mounts hidden from the machine.
fn buildah(action: &str) -> Cmd {
    let storage = tools::cache_dir().join("buildah");
    Cmd::new("unshare")
        .args(["--mount", "buildah", "--storage-driver=overlay"])
        .arg(format!("--root={}/root", storage.display()))
        .arg(format!("--runroot={}/run", storage.display()))
        .arg(action)
        .env("BUILDAH_ISOLATION", "chroot")
        .deadline(LONG_DEADLINE)
}
