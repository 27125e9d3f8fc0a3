//! The files of a release.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{Cmd, files, image, tools, workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const NAMESPACE: &str = "\
apiVersion: v1
kind: Namespace
metadata:
  name: mountwright
  labels:
    pod-security.kubernetes.io/enforce: privileged
";

pub struct Release {
    pub program: PathBuf,
    pub image: PathBuf,
    pub chart: PathBuf,
    pub manifest: PathBuf,
    pub checksums: PathBuf,
}

/// Writes a release into `dir`. Its chart and its manifest name the image in `repository`.
pub fn build(dir: &Path, repository: &str) -> Result<Release> {
    let platform = format!("linux-{}", tools::architecture()?);
    let names = [
        format!("mountwright-{VERSION}-{platform}.tar.gz"),
        format!("mountwright-{VERSION}-{platform}-image.tar"),
        format!("mountwright-{VERSION}.tgz"),
        "install.yaml".into(),
        "SHA256SUMS".into(),
    ];
    fs::create_dir_all(dir)?;
    // Nothing in `dir` changes until all is made.
    let scratch = tempfile::tempdir_in(dir)?;
    let [program, image, chart, manifest, checksums] = names.each_ref().map(|name| scratch.path().join(name));
    image::export(&format!("{repository}:{VERSION}"), &image)?;
    pack_program(&scratch.path().join("program"), &program)?;
    pack_chart(scratch.path(), repository)?;
    let helm = Cmd::new("helm").args(["template", "mountwright"]).arg(chart);
    let rendered =
        helm.args(["--namespace=mountwright", "--include-crds", "--set=defaultPool.byController=true"]).run()?;
    fs::write(manifest, format!("{NAMESPACE}{rendered}"))?;
    fs::write(checksums, Cmd::new("sha256sum").args(&names[..4]).current_dir(&scratch).run()?)?;

    names.iter().try_for_each(|name| fs::rename(scratch.path().join(name), dir.join(name)))?;
    let [program, image, chart, manifest, checksums] = names.map(|name| dir.join(name));
    Ok(Release { program, image, chart, manifest, checksums })
}

/// kubectl finds a plugin, and what completes its words, by these names.
fn pack_program(contents: &Path, archive: &Path) -> Result<()> {
    fs::create_dir(contents)?;
    fs::copy(image::binary()?, contents.join("mountwright"))?;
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
