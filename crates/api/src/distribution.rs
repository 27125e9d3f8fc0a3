//! The distributions of Kubernetes that the chart has a value for, and how each is recognised.

use std::{fmt, str::FromStr};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    K3s,
    Rke2,
    K0s,
    MicroK8s,
    Talos,
    OpenShift,
}

#[derive(Debug, thiserror::Error)]
#[error("it is none of k3s, rke2, k0s, microk8s, talos and openshift")]
pub struct UnknownDistribution;

pub const USUAL_KUBELET_DIR: &str = "/var/lib/kubelet";

impl Distribution {
    pub const ALL: [Self; 6] = [Self::K0s, Self::MicroK8s, Self::Talos, Self::OpenShift, Self::Rke2, Self::K3s];

    /// As the chart's value `distribution` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
            Self::K0s => "k0s",
            Self::MicroK8s => "microk8s",
            Self::Talos => "talos",
            Self::OpenShift => "openshift",
        }
    }

    /// The chart has the same table.
    pub fn kubelet_dir(self) -> &'static str {
        match self {
            Self::K0s => "/var/lib/k0s/kubelet",
            Self::MicroK8s => "/var/snap/microk8s/common/var/lib/kubelet",
            _ => USUAL_KUBELET_DIR,
        }
    }

    /// A directory that only its nodes have. None of them is one that a wrong `kubeletDir` would make.
    pub fn landmark(self) -> &'static str {
        match self {
            Self::K3s => "/var/lib/rancher/k3s/agent",
            Self::Rke2 => "/var/lib/rancher/rke2/agent",
            Self::K0s => "/var/lib/k0s/bin",
            Self::MicroK8s => "/var/snap/microk8s/current",
            Self::Talos => "/system/run/machined",
            Self::OpenShift => "/etc/machine-config-daemon",
        }
    }

    /// By what the Node shows, for when no agent can run there.
    pub fn of(node: &Node) -> Option<Self> {
        let info = node.status.as_ref().and_then(|status| status.node_info.clone()).unwrap_or_default();
        Self::ALL.into_iter().find(|distribution| match distribution {
            Self::K3s | Self::Rke2 | Self::K0s => info.kubelet_version.contains(&format!("+{distribution}")),
            Self::MicroK8s => node.labels().contains_key("microk8s.io/cluster"),
            Self::Talos => info.os_image.starts_with("Talos"),
            Self::OpenShift => node.labels().contains_key("node.openshift.io/os_id"),
        })
    }
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Distribution {
    type Err = UnknownDistribution;

    fn from_str(name: &str) -> Result<Self, UnknownDistribution> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name)).ok_or(UnknownDistribution)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{NodeStatus, NodeSystemInfo};

    use super::*;

    #[test]
    fn a_node_shows_its_distribution() {
        for (version, image, label, expected) in [
            ("v1.34.1", "Debian GNU/Linux 13", "a", None),
            ("v1.34.1+k3s1", "Debian GNU/Linux 13", "a", Some("k3s")),
            ("v1.34.1+rke2r1", "", "a", Some("rke2")),
            ("v1.34.1+k0s", "", "a", Some("k0s")),
            ("v1.34.1", "", "microk8s.io/cluster", Some("microk8s")),
            ("v1.34.1", "Talos (v1.12.0)", "a", Some("talos")),
            ("v1.34.1", "", "node.openshift.io/os_id", Some("openshift")),
        ] {
            let info = NodeSystemInfo { kubelet_version: version.into(), os_image: image.into(), ..Default::default() };
            let mut node =
                Node { status: Some(NodeStatus { node_info: Some(info), ..Default::default() }), ..Default::default() };
            node.labels_mut().insert(label.into(), String::new());
            assert_eq!(Distribution::of(&node).map(Distribution::name), expected);
        }
    }
}
