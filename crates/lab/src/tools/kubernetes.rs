//! Kubernetes' programs and helm. Each is taken from `PATH`, else from conda-forge, else from its
//! official release.

use anyhow::Result;

use super::{architecture, bin_dir, conda, find, release};
use crate::Cmd;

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
    let parts = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={MINOR}"));
    let packages = [&parts[0], &parts[1], &parts[2], "kubernetes-helm"];
    if conda::install(&format!("kubernetes-{MINOR}"), &packages, &missing)? {
        return Ok(());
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
            release::program(&url, "sha256", &destination)?;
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
