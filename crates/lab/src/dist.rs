//! The files of a release.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Architecture, Cmd, files, image, workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const NAMESPACE: &str = "\
apiVersion: v1
kind: Namespace
metadata:
  name: mountwright
  labels:
    pod-security.kubernetes.io/enforce: privileged
";
const MANIFEST: &str = "install.yaml";
const CHECKSUMS: &str = "SHA256SUMS";

/// The files for one architecture.
pub struct Release {
    pub program: PathBuf,
    pub image: PathBuf,
    pub checksums: PathBuf,
}

/// Writes a release for this machine's architecture alone.
pub fn build(dir: &Path, repository: &str) -> Result<Release> {
    let own = Architecture::own()?;
    let checksums = build_for(&[own], dir, repository)?;
    let [program, image] = file_names(own).map(|name| dir.join(name));
    Ok(Release { program, image, checksums })
}

/// Writes a release into `dir`, and returns the path of its checksums. Its chart and its manifest name the image
/// in `repository`, and the image has that name for each architecture.
pub fn build_for(architectures: &[Architecture], dir: &Path, repository: &str) -> Result<PathBuf> {
    // Before the first long build.
    architectures.iter().try_for_each(|architecture| architecture.ensure_runnable())?;
    fs::create_dir_all(dir)?;
    // Nothing in `dir` changes until all is made.
    let scratch = tempfile::tempdir_in(dir)?;
    let draft = |name: &str| scratch.path().join(name);
    let mut names = Vec::new();
    for &architecture in architectures {
        let [program, image] = file_names(architecture);
        image::export_for(architecture, &format!("{repository}:{VERSION}"), &draft(&image))?;
        pack_program(architecture, &draft(&architecture.to_string()), &draft(&program))?;
        names.extend([program, image]);
    }
    let chart = format!("mountwright-{VERSION}.tgz");
    pack_chart(scratch.path(), repository)?;
    let helm = Cmd::new("helm").args(["template", "mountwright"]).arg(draft(&chart));
    let rendered =
        helm.args(["--namespace=mountwright", "--include-crds", "--set=defaultPool.byController=true"]).run()?;
    fs::write(draft(MANIFEST), format!("{NAMESPACE}{rendered}"))?;
    names.extend([chart, MANIFEST.into()]);
    fs::write(draft(CHECKSUMS), Cmd::new("sha256sum").args(&names).current_dir(&scratch).run()?)?;
    names.push(CHECKSUMS.into());

    names.iter().try_for_each(|name| fs::rename(draft(name), dir.join(name)))?;
    Ok(dir.join(CHECKSUMS))
}

/// Of the program's archive and of the image.
fn file_names(architecture: Architecture) -> [String; 2] {
    [".tar.gz", "-image.tar"].map(|ending| format!("mountwright-{VERSION}-linux-{architecture}{ending}"))
}

/// kubectl finds a plugin, and what completes its words, by these names.
fn pack_program(architecture: Architecture, contents: &Path, archive: &Path) -> Result<()> {
    fs::create_dir(contents)?;
    fs::copy(image::binary_for(architecture)?, contents.join("mountwright"))?;
    fs::copy(workspace::root().join("LICENSE"), contents.join("LICENSE"))?;
    let aliases = ["kubectl-mountwright", "kubectl_complete-mountwright"];
    aliases.iter().try_for_each(|alias| symlink("mountwright", contents.join(alias)))?;
    let tar = Cmd::new("tar").args(["--owner=0", "--group=0", "-czf"]).arg(archive).arg("-C").arg(contents);
    tar.args(["LICENSE", "mountwright"]).args(aliases).run().map(drop)
}

fn pack_chart(dir: &Path, repository: &str) -> Result<()> {
    let copy = dir.join("chart");
    Cmd::new("cp").arg("-R").args([&workspace::chart(), &copy]).run()?;
    let values = fs::read_to_string(copy.join("values.yaml"))?;
    files::write(
        &copy.join("values.yaml"),
        values.replacen("repository: mountwright", &format!("repository: {repository}"), 1),
    )?;
    let helm = Cmd::new("helm").arg("package").arg(copy).args(["--version", VERSION, "--app-version", VERSION]);
    helm.arg("--destination").arg(dir).run().map(drop)
}
