//! Kubernetes' programs and helm. Each is taken from `PATH`, else from conda-forge, else from its
//! official release.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::{architecture, bin_dir, cache_dir, conda, find, release};
use crate::Cmd;
use crate::platform::Kubernetes;

/// The version that Mountwright is tested on.
const MINOR: &str = "1.34";

/// Where conda-forge is not at hand: a release of that version, and a Helm that supports it.
const KUBERNETES_RELEASE: &str = "https://dl.k8s.io/release/v1.34.1/bin/linux";
const HELM_RELEASE: &str = "https://get.helm.sh/helm-v3.19.0-linux";

const PROGRAMS: [&str; 7] =
    ["helm", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubectl", "kubelet"];

/// Only the daemons are of the oldest version. kubectl and helm stay the same.
const OLDEST_DAEMONS: [&str; 5] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubelet"];
const OLDEST_RELEASE: &str = "https://dl.k8s.io/release/v1.30.3/bin/linux";

/// One of Kubernetes' daemons. Those of the usual version are on the lab's `PATH`.
pub(crate) fn daemon(version: Kubernetes, program: &str) -> Cmd {
    match version {
        Kubernetes::V1_34 => Cmd::new(program),
        Kubernetes::V1_30 => Cmd::new(daemons_dir(version).join(program)),
    }
}

fn daemons_dir(version: Kubernetes) -> PathBuf {
    cache_dir().join(format!("kubernetes-{}/bin", version.name()))
}

pub(super) fn ensure_daemons(version: Kubernetes) -> Result<()> {
    let dir = daemons_dir(version);
    let minor = version.name();
    if minor == MINOR || OLDEST_DAEMONS.iter().all(|program| dir.join(program).exists()) {
        return Ok(());
    }
    let [server, node] = ["server", "node"].map(|part| format!("kubernetes-{part}={minor}"));
    if conda::install(&format!("kubernetes-{minor}"), &[&server, &node], &[])? {
        return Ok(());
    }
    fs::create_dir_all(&dir)?;
    for program in OLDEST_DAEMONS {
        eprintln!("Downloading {program} {minor} from its official release");
        release::program(&format!("{OLDEST_RELEASE}/{}/{program}", architecture()?), "sha256", &dir.join(program))?;
    }
    Ok(())
}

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
