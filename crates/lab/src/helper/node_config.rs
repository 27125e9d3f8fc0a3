//! How a node's daemons are configured. The files live in the node's /run, so each boot writes
//! them anew. Pods get no cgroups, which belong to the machine, except in a guest with runc.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Role, command_line};
use crate::base_images::PAUSE;
use crate::platform::{Kubernetes, Runtime};
use crate::state::{NodeState, State};
use crate::{Cmd, network, tools};

const CONTAINERD: &str = "/run/lab/containerd.toml";
const KUBELET: &str = "/run/lab/kubelet.json";
const CNI: &str = "/run/lab/cni";
const RUNTIME: &str = "/run/lab/runtime-without-cgroups";
/// Without a cgroup, `kill --all` signals nobody. containerd ends a container that way when its start is
/// cancelled, as by kubelet's death, so the container would live on and hold its volumes and ports. Here the
/// signal goes to the container's first process. containerd also sends it after every exit, so a failure is ignored.
const RUNTIME_SCRIPT: &str = r#"
case " $* " in *" kill --all "*)
    for word; do shift; [ "$word" = --all ] || set -- "$@" "$word"; done
    $runtime "$@"
    exit 0
esac
exec $runtime "$@"
"#;

/// The daemon that only a guest has.
pub(super) const COMMAND_SERVER: &str = "commands";

pub(super) fn write(state: &State, node: &NodeState) -> Result<()> {
    let runtime = match state.spec.platform.runtime {
        Runtime::Crun => "crun --cgroup-manager=disabled",
        // In this mode it does without cgroups if they are read-only, as a plain node has them then.
        Runtime::Runc => "runc --rootless=true",
    };
    let cgroups = node.guest && state.spec.platform.runtime == Runtime::Runc;
    fs::write(RUNTIME, format!("#!/bin/sh\nruntime='{runtime}'{RUNTIME_SCRIPT}"))?;
    fs::set_permissions(RUNTIME, Permissions::from_mode(0o755))?;
    fs::create_dir(CNI)?;
    fs::write(format!("{CNI}/lab.conflist"), pod_network(node).to_string())?;
    fs::write(CONTAINERD, containerd(cgroups)?)?;
    Ok(fs::write(KUBELET, kubelet(state, cgroups).to_string())?)
}

pub(super) fn daemon(state: &State, node: &NodeState, name: &str) -> Cmd {
    let daemon = tools::kubernetes_daemon(state.spec.platform.kubernetes, name);
    match name {
        COMMAND_SERVER => {
            let [helper, role @ ..] = command_line(state, Role::RemoteServer);
            Cmd::new(helper).args(role)
        }
        "containerd" => Cmd::new(name).args(["--config", CONTAINERD]),
        "kubelet" => daemon
            .args(["--config", KUBELET, "--node-ip", &network::address(node)])
            .arg("--kubeconfig")
            .arg(state.kubeconfig(&node.name)),
        _ => daemon
            .args(["--cluster-cidr", network::POD_RANGE, "--oom-score-adj=0"])
            // Any other value would resize the machine's connection table.
            .arg("--conntrack-max-per-core=0")
            .arg("--kubeconfig")
            .arg(state.kubeconfig("admin")),
    }
}

fn pod_network(node: &NodeState) -> Value {
    json!({
        "cniVersion": "1.0.0",
        "name": "lab",
        "plugins": [{
            "type": "bridge",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "ipam": {
                "type": "host-local",
                "subnet": network::pod_range(node),
                "dataDir": "/run/lab/addresses",
            },
        }],
    })
}

fn containerd(cgroups: bool) -> Result<String> {
    let runtime = if cgroups { "runc" } else { RUNTIME };
    let no_cgroups = !cgroups;
    let plugins = tools::cni_dir().context("the CNI plugins are missing")?;
    Ok(format!(
        r#"version = 2
# This plugin would create /opt/containerd on the machine.
disabled_plugins = ["io.containerd.internal.v1.opt"]

# With the usual 5 s, a slow node would keep a container whose creation was cancelled.
[timeouts]
"io.containerd.timeout.shim.cleanup" = "60s"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
disable_apparmor = true
disable_cgroup = {no_cgroups}
restrict_oom_score_adj = true
cni = {{ bin_dir = {plugins:?}, conf_dir = "{CNI}" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{runtime}" }}
"#
    ))
}

fn kubelet(state: &State, cgroups: bool) -> Value {
    let eviction = match state.spec.disk {
        // Kubelet's defaults on Linux.
        Some(_) => json!({
            "memory.available": "100Mi",
            "nodefs.available": "10%",
            "nodefs.inodesFree": "5%",
            "imagefs.available": "15%",
            "imagefs.inodesFree": "5%",
        }),
        // How full the machine's own disk is must not decide a test.
        None => json!({"memory.available": "100Mi"}),
    };
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": state.pki("ca.crt")}},
        "cgroupsPerQOS": cgroups,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "resolvConf": "",
        // Room for a burst of 100 claims on one node, beside other tests.
        "maxPods": 250,
        "evictionHard": eviction,
        // By default a node reports pressure for five minutes after it has ended.
        "evictionPressureTransitionPeriod": "10s",
        // With no registry, a collected image would be gone for good.
        "imageGCHighThresholdPercent": 100,
        "imageMinimumGCAge": "8760h",
        // The default is under the machine's /usr.
        "volumePluginDir": "/run/lab/flex-volumes",
    });
    if state.spec.quick_restarts && state.spec.platform.kubernetes != Kubernetes::V1_30 {
        config["featureGates"] = json!({"KubeletCrashLoopBackOffMax": true});
        config["crashLoopBackOff"] = json!({"maxContainerRestartPeriod": "1s"});
    }
    config
}
