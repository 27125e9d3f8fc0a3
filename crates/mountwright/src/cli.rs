//! The command line. A flag that has been released keeps its name and its meaning.

use std::{
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    path::{Component, PathBuf},
    time::Duration,
};

use api::NodeName;
use clap::{Args, Parser, Subcommand, builder::NonEmptyStringValueParser};

/// Storage for Kubernetes on your own machines.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    /// error, warn, info, debug or trace
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: tracing::Level,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Decide which volumes the cluster's nodes make and erase
    Controller(ControllerArgs),
    /// Make, mount and erase volumes on this node; needs root
    Agent(AgentArgs),
    /// Print the custom resource definitions, as a list for `kubectl apply --server-side`
    Crds,
}

#[derive(Args)]
pub struct Connection {
    /// How to reach the cluster [default: $KUBECONFIG, ~/.kube/config, the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Serve /healthz and /readyz here [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    pub health_address: Option<SocketAddr>,
}

#[derive(Args)]
pub struct ControllerArgs {
    #[command(flatten)]
    pub connection: Connection,
    /// An existing namespace for the Lease and the CSIStorageCapacity objects
    #[arg(long, env = "POD_NAMESPACE", default_value = "mountwright")]
    namespace: String,
    /// This controller's name in the Lease, which no other may share [default: a random one]
    #[arg(long, env = "POD_NAME", value_parser = NonEmptyStringValueParser::new())]
    identity: Option<String>,
    /// How long a released volume waits for its deleted Node before its objects are dropped
    #[arg(long, default_value = "1h", value_parser = duration, value_name = "DURATION")]
    departed_node_grace: Duration,
}

#[derive(Args)]
pub struct AgentArgs {
    #[command(flatten)]
    pub connection: Connection,
    /// The name of this machine's Node
    #[arg(long, env = "NODE_NAME", value_parser = NonEmptyStringValueParser::new())]
    node_name: String,
    /// Kubelet's --root-dir
    #[arg(long, default_value = "/var/lib/kubelet", value_parser = absolute, value_name = "DIR")]
    kubelet_dir: PathBuf,
    /// Where this process finds the node's /, in which the pools' paths begin
    #[arg(long, default_value = "/", value_parser = absolute, value_name = "DIR")]
    host_root: PathBuf,
}

impl ControllerArgs {
    pub fn into_config(self) -> controller::Config {
        let identity = self
            .identity
            .unwrap_or_else(|| format!("mountwright-{:016x}", RandomState::new().hash_one(std::process::id())));
        controller::Config { namespace: self.namespace, identity, departed_node_grace: self.departed_node_grace }
    }
}

impl AgentArgs {
    pub fn into_config(self) -> agent::Config {
        agent::Config { node: NodeName(self.node_name), kubelet_dir: self.kubelet_dir, host_root: self.host_root }
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    parsed.ok_or("write it like 90s, 30m or 24h")
}

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    let plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
    if plain { Ok(path) } else { Err("give an absolute path with no ..") }
}
