//! Kubernetes' programs and helm. Each is taken from `PATH`, else from conda-forge, else from its
//! official release.

use std::path::Path;

use anyhow::Result;

use super::{architecture, bin_dir, cache_dir, expose, find, release};
use crate::{Cmd, LONG_DEADLINE, files};

/// The version that Mountwright is tested on.
const MINOR: &str = "1.34";

/// Where conda-forge is not at hand: a release of that version, and a Helm that supports it.
const KUBERNETES_RELEASE: &str = "https://dl.k8s.io/release/v1.34.1/bin/linux";
const HELM_RELEASE: &str = "https://get.helm.sh/helm-v3.19.0-linux";

const PROGRAMS: [&str; 7] =
    ["helm", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubectl", "kubelet"];

pub(super) fn ensure() -> Result<()> {
    let missing: Vec<_> = PROGRAMS.into_iter().filter(|p| !usable(p)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    if let Some(conda) = find("micromamba").or_else(|| find("conda")) {
        eprintln!("Installing {} from conda-forge", missing.join(", "));
        return from_conda_forge(&conda, &missing);
    }
    let arch = architecture()?;
    for program in missing {
        eprintln!("Downloading {program} from its official release");
        let destination = bin_dir().join(program);
        if program == "helm" {
            let url = format!("{HELM_RELEASE}-{arch}.tar.gz");
            release::from_archive(&url, &format!("linux-{arch}/helm"), &destination)?;
        } else {
            let url = format!("{KUBERNETES_RELEASE}/{arch}/{program}");
            release::program(&url, &destination)?;
        }
    }
    Ok(())
}

fn usable(program: &str) -> bool {
    let Some(path) = find(program) else {
        return false;
    };
    let ask: &[&str] = match program {
        "helm" => return true,
        "kubectl" => &["version", "--client"],
        _ => &["--version"],
    };
    let version = Cmd::new(path).args(ask).run();
    version.is_ok_and(|version| version.contains(&format!("v{MINOR}.")))
}

fn from_conda_forge(conda: &Path, programs: &[&str]) -> Result<()> {
    let prefix = cache_dir().join(format!("kubernetes-{MINOR}"));
    let complete = prefix.join(".complete");
    if !complete.exists() {
        files::remove_tree(&prefix)?;
        Cmd::new(conda)
            .args(["create", "--quiet", "--yes", "--override-channels"])
            .args(["--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .args(["server", "node", "client"].map(|part| format!("kubernetes-{part}={MINOR}")))
            .arg("kubernetes-helm")
            .deadline(LONG_DEADLINE)
            .run()?;
        files::write(&complete, "")?;
    }
    let bin = prefix.join("bin");
    programs.iter().try_for_each(|name| expose(&bin.join(name)))
}
