//! The images that every node starts with, as one docker-archive. Both are a single layer that
//! holds a static busybox: one opens a shell, and the other holds a pod's namespaces.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Cmd, files, tools};

pub(crate) const PAUSE: &str = "pause:lab";

/// The second name lets the examples, which name a public image, run with no registry.
const BUSYBOX: [&str; 2] = ["busybox:lab", "busybox:1.37"];

pub(crate) fn write_archive(archive: &Path) -> Result<()> {
    write(
        archive,
        &[],
        &[(json!(BUSYBOX), json!({"Cmd": ["/bin/sh"]})), (json!([PAUSE]), json!({"Cmd": ["/bin/sleep", "inf"]}))],
    )
}

/// Writes a docker-archive of busybox with these programs in its root, and their libraries.
/// The first is its entry point.
pub fn on_busybox(archive: &Path, tags: &[String], programs: &[&Path]) -> Result<()> {
    let first = programs.first().and_then(|program| program.file_name()).context("an image needs a program")?;
    write(archive, programs, &[(json!(tags), json!({"Entrypoint": [Path::new("/").join(first)]}))])
}

/// Each image is its tags, and what it runs.
fn write(archive: &Path, programs: &[&Path], images: &[(Value, Value)]) -> Result<()> {
    let scratch = tempfile::tempdir_in(archive.parent().context("no parent directory")?)?;
    let root = scratch.path().join("root");
    let contents = scratch.path().join("contents");
    fill_root(&root)?;
    for program in programs {
        fs::copy(program, root.join(program.file_name().context("a program has a name")?))?;
        for library in
            Cmd::new("ldd").arg(program).output()?.stdout.split_whitespace().filter(|word| word.starts_with('/'))
        {
            Cmd::new("cp").args(["--parents", "--dereference", library]).arg(&root).run()?;
        }
    }
    fs::create_dir(&contents)?;
    let layer = contents.join("layer.tar");
    pack(&root, &layer)?;
    let digest = format!("sha256:{}", files::sha256(&layer)?);

    let mut manifest = Vec::new();
    for (index, (tags, runs)) in images.iter().enumerate() {
        let file = format!("{index}.json");
        let mut settings = runs.clone();
        settings["Env"] = json!(["PATH=/bin"]);
        let config = json!({
            "os": "linux",
            "architecture": tools::architecture()?,
            "config": settings,
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        fs::write(contents.join(&file), config.to_string())?;
        manifest.push(json!({"Config": file, "RepoTags": tags, "Layers": ["layer.tar"]}));
    }
    fs::write(contents.join("manifest.json"), json!(manifest).to_string())?;
    pack(&contents, archive)
}

fn fill_root(root: &Path) -> Result<()> {
    for (dir, mode) in [("", 0o755), ("bin", 0o755), ("tmp", 0o1777)] {
        fs::create_dir(root.join(dir))?;
        fs::set_permissions(root.join(dir), Permissions::from_mode(mode))?;
    }
    let busybox = tools::find("busybox").context("busybox is missing")?;
    fs::copy(&busybox, root.join("bin/busybox"))?;
    let applets = Cmd::new(busybox).arg("--list").run()?;
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        symlink("busybox", root.join("bin").join(applet))?;
    }
    Ok(())
}

fn pack(dir: &Path, archive: &Path) -> Result<()> {
    let tar = Cmd::new("tar").arg("-cf").arg(archive).arg("-C").arg(dir);
    tar.arg(".").run().map(drop)
}
