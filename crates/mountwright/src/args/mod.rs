//! The program's arguments. A flag that has been released keeps its name and its meaning.

mod values;

use std::{
    hash::{BuildHasher, RandomState},
    net::SocketAddr,
    path::PathBuf,
    time::Duration,
};

use anyhow::Context;
use api::{
    Bytes, NodeName,
    distribution::Distribution,
    local_volume::Location,
    storage_node::NodePool,
    storage_pool::{Reserve, StoragePoolSpec},
};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum, builder::NonEmptyStringValueParser};

use self::values::{absolute, duration, json, lvm_name, network, pool_directory, socket};
use crate::cli::Access;

const EXIT_STATUS: &str = "Exit status: 0 if all went well; 1 if doctor has a finding, or something was refused or \
    failed; 2 for a wrong command line; 3 if the cluster could not be asked.";

/// Storage for Kubernetes on your own machines.
#[derive(Parser)]
#[command(name = "mountwright", version, after_help = EXIT_STATUS)]
pub struct Cli {
    /// error, warn, info, debug or trace
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: tracing::Level,
    /// How log lines are written
    #[arg(long, global = true, value_enum, default_value_t, value_name = "FORMAT")]
    pub log_format: LogFormat,
    #[arg(long, hide = true)]
    pub crash_log: Option<PathBuf>,
    #[command(flatten)]
    pub access: Access,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    ForPeople(crate::cli::Command),
    /// Run the controller, which decides what each node stores, mounts and exports
    Controller(Box<ControllerArgs>),
    /// Run the agent, which creates, mounts and erases volumes on this node; needs root
    Agent(AgentArgs),
    /// Serve one pool of this machine as a CSI plugin, with no Kubernetes; needs root
    Csi(CsiArgs),
    /// Run a FUSE client as the first process of a helper pod
    #[command(hide = true)]
    Keeper {
        #[arg(long)]
        client: String,
        #[arg(long)]
        credential_process: bool,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Serve the front of a FUSE client, under a keeper
    #[command(hide = true)]
    Front {
        #[arg(long)]
        client: String,
        point: std::path::PathBuf,
    },
    /// Print a helper's credential for an AWS SDK
    #[command(hide = true)]
    CredentialProcess,
    /// Run an NFS server as the first process of a helper pod
    #[command(hide = true)]
    NfsKeeper {
        #[arg(long)]
        export: String,
        #[arg(long)]
        port: u16,
    },
    /// Carry a copy between two nodes, as the first process of a helper pod
    #[command(hide = true, subcommand)]
    Tunnel(TunnelEnd),
    /// Run restic for a BackupJob, as the first process of a helper pod
    #[command(hide = true)]
    BackupJob {
        #[arg(long)]
        job: String,
        #[arg(long)]
        attempt: u32,
        #[arg(long, env = "NODE_NAME")]
        node_name: String,
    },
    /// Connect rsync to the helper of a copy between two nodes
    #[command(hide = true, name = host::rsync::RELAY_COMMAND)]
    RsyncRelay {
        #[arg(long, env = host::rsync::RELAY_SOCKET)]
        socket: PathBuf,
        /// The host and the command that rsync would give a remote shell
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        ignored: Vec<String>,
    },
    /// Thaw a filesystem if the process that froze it dies
    #[command(hide = true, name = host::freeze::GUARD_COMMAND)]
    ThawGuard { limit_milliseconds: u64 },
    /// Translate RainbondVolumes, a RainbondCluster, or a config of local-lvm-provisioner, into Mountwright's manifests
    Convert {
        /// YAML or JSON; - is standard input
        file: PathBuf,
    },
    /// Print the custom resource definitions, as a list for `kubectl apply --server-side`
    Crds,
    /// Print a script that completes commands in a shell
    Completion { shell: clap_complete::Shell },
    /// Print the commands and the metrics as JSON, for the manual
    #[command(hide = true)]
    Reference,
}

#[derive(Subcommand)]
pub enum TunnelEnd {
    Send {
        #[arg(long)]
        files: bool,
    },
    Receive {
        #[arg(long)]
        peer: SocketAddr,
    },
}

#[derive(Args)]
pub struct Health {
    /// Serve /healthz and /readyz at this address; the controller also serves /metrics [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    pub health_address: Option<SocketAddr>,
}

#[derive(Args)]
pub struct ControllerArgs {
    #[command(flatten)]
    pub health: Health,
    /// This controller's name in the Lease, which no other may share [default: a random one]
    #[arg(long, env = "POD_NAME", value_parser = NonEmptyStringValueParser::new())]
    identity: Option<String>,
    /// How long a released volume waits for its deleted Node before its objects are dropped
    #[arg(long, default_value = "1h", value_parser = duration, value_name = "DURATION")]
    departed_node_grace: Duration,
    /// Kubelet's --root-dir on the nodes
    #[arg(long, default_value = "/var/lib/kubelet", value_parser = absolute, value_name = "DIR")]
    kubelet_dir: PathBuf,
    /// Tell each agent of every pod that has a volume; an agent's --heal-driver needs this
    #[arg(long)]
    heal_other_drivers: bool,
    /// Mountwright's image, in which the NFS servers, the copies between nodes and restic run
    #[arg(long, default_value = concat!("mountwright:", env!("CARGO_PKG_VERSION")))]
    image: String,
    /// A partial pod that is merged over each NFS server's pod, whose container is named client
    #[arg(long, default_value = "{}", value_parser = json::<serde_json::Map<String, serde_json::Value>>, value_name = "JSON")]
    nfs_pod_template: serde_json::Map<String, serde_json::Value>,
    /// How long an NFS client that is cut off keeps its locks
    #[arg(long, default_value = "12", value_parser = clap::value_parser!(u32).range(4..=45), value_name = "SECONDS")]
    nfs_lease: u32,
    /// A label selector for the namespaces whose NFSShares are served
    #[arg(long, default_value = "{}", value_parser = json::<api::selector::Selector>, value_name = "JSON")]
    share_namespaces: api::selector::Selector,
    /// Serve pods' label NFSShare, and admit clients from this network; may be repeated
    #[arg(long, value_parser = network, value_name = "CIDR")]
    pod_label_client: Vec<String>,
    /// A join subnet of OVN-Kubernetes, from which nodes reach Services there; may be repeated
    #[arg(long, default_values = ["100.64.0.0/16", "fd98::/64"], value_name = "CIDR")]
    ovn_join_subnet: Vec<ipnet::IpNet>,
    /// How many backups each node runs at once, and how many restores
    #[arg(long, default_value = "2", value_parser = clap::value_parser!(u16).range(1..=64), value_name = "N")]
    backups_per_node: u16,
    /// A partial pod from which each pod that runs restic starts; its container is named client
    #[arg(long, default_value = "{}", value_parser = json::<serde_json::Map<String, serde_json::Value>>, value_name = "JSON")]
    backup_pod_template: serde_json::Map<String, serde_json::Value>,
    /// Annotate the nodes that hold data, so that autoscalers do not remove them
    #[arg(long)]
    protect_nodes: bool,
    /// A directory with the driver bundles that profiles may install, each as NAME.yaml
    #[arg(long, value_name = "DIR")]
    bundles: Option<PathBuf>,
    /// Make the StoragePool default with this spec, if it is missing at the start
    #[arg(long, value_parser = json::<StoragePoolSpec>, value_name = "JSON")]
    default_pool: Option<StoragePoolSpec>,
    /// Make Kubernetes' snapshot CRDs, if they are missing at the start
    #[arg(long)]
    create_snapshot_definitions: bool,
    /// Make the VolumeSnapshotClass mountwright, if it is missing at the start
    #[arg(long)]
    create_snapshot_class: bool,
    /// Take local-lvm-provisioner's place: serve its classes, its volumes and its ConfigMap
    #[arg(long)]
    replace_local_lvm: bool,
    /// The name that local-lvm-provisioner had in storage classes
    #[arg(long, default_value = "mein.io/local-lvm", value_name = "NAME")]
    local_lvm_provisioner: String,
    /// The namespace of local-lvm-provisioner's ConfigMap
    #[arg(long, default_value = "local-lvm-storage", value_name = "NAME")]
    local_lvm_namespace: String,
    /// The name of local-lvm-provisioner's ConfigMap
    #[arg(long, default_value = "local-lvm-config", value_name = "NAME")]
    local_lvm_config_map: String,
}

#[derive(Args)]
#[command(group = ArgGroup::new("pool").required(true))]
pub struct CsiArgs {
    /// The Unix socket to serve on
    #[arg(long, value_parser = socket, value_name = "PATH")]
    socket: PathBuf,
    /// Keep volumes as image files in this directory
    #[arg(long, group = "pool", value_parser = pool_directory, value_name = "DIR")]
    file_pool: Option<Location>,
    /// Keep volumes in this LVM volume group
    #[arg(long, group = "pool", value_parser = lvm_name, value_name = "NAME")]
    volume_group: Option<String>,
    /// Make thin volumes in this thin pool of the group
    #[arg(long, conflicts_with = "file_pool", value_parser = lvm_name, value_name = "NAME")]
    thin_pool: Option<String>,
    /// What thin volumes may add up to, as a percentage of the thin pool [default: 100]
    #[arg(long, requires = "thin_pool", value_name = "PERCENT")]
    overcommit_percent: Option<u32>,
    /// Space that image files leave free on their filesystem
    #[arg(long, conflicts_with = "volume_group", value_name = "SIZE")]
    reserve: Option<Bytes>,
    /// This machine's name in topologies
    #[arg(long, default_value = "localhost", value_parser = NonEmptyStringValueParser::new())]
    node_name: String,
    /// A directory for the plugin's own state [default: the socket's path, plus .state]
    #[arg(long, value_parser = absolute, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl CsiArgs {
    pub fn into_plugin(self) -> agent::Standalone {
        let in_lvm = Location::lvm(&self.volume_group.unwrap_or_default(), self.thin_pool.as_deref());
        let pool = NodePool {
            // There is no kubelet here that needs free space.
            reserve: Some(Reserve::Size(self.reserve.unwrap_or_default())),
            overcommit_percent: self.overcommit_percent,
            ..NodePool::new(api::parameters::DEFAULT_POOL, self.file_pool.unwrap_or(in_lvm))
        };
        let state_dir = self.state_dir.unwrap_or_else(|| self.socket.with_added_extension("state"));
        agent::Standalone { socket: self.socket, state_dir, node: NodeName(self.node_name), pool }
    }
}

#[derive(Args)]
pub struct AgentArgs {
    #[command(flatten)]
    pub health: Health,
    /// The name of this machine's Node
    #[arg(long, env = "NODE_NAME", value_parser = NonEmptyStringValueParser::new())]
    node_name: String,
    /// Kubelet's --root-dir
    #[arg(long, default_value = "/var/lib/kubelet", value_parser = absolute, value_name = "DIR")]
    kubelet_dir: PathBuf,
    /// Where this process finds the node's /, in which the pools' paths begin
    #[arg(long, default_value = "/", value_parser = absolute, value_name = "DIR")]
    host_root: PathBuf,
    /// The distribution of Kubernetes that the chart was installed for
    #[arg(long, value_name = "NAME")]
    distribution: Option<Distribution>,
    /// Also repair pods' mounts of this other CSI driver; may be repeated
    #[arg(long, value_name = "NAME")]
    heal_driver: Vec<String>,
}

impl ControllerArgs {
    pub fn into_config(self, namespace: String) -> anyhow::Result<controller::Config> {
        let bundles = match &self.bundles {
            Some(directory) => controller::read_bundles(directory).context("cannot read the directory of --bundles")?,
            None => Default::default(),
        };
        let identity = self
            .identity
            .unwrap_or_else(|| format!("mountwright-{:016x}", RandomState::new().hash_one(std::process::id())));
        let local_lvm = self.replace_local_lvm.then_some(controller::LocalLvm {
            provisioner: self.local_lvm_provisioner,
            namespace: self.local_lvm_namespace,
            config_map: self.local_lvm_config_map,
        });
        Ok(controller::Config {
            bundles,
            default_pool: self.default_pool,
            namespace,
            identity,
            departed_node_grace: self.departed_node_grace,
            local_lvm,
            kubelet_dir: self.kubelet_dir.display().to_string(),
            heal_other_drivers: self.heal_other_drivers,
            protect_nodes: self.protect_nodes,
            snapshots: controller::SnapshotSettings {
                create_definitions: self.create_snapshot_definitions,
                create_class: self.create_snapshot_class,
            },
            backups: controller::BackupSettings {
                per_node: self.backups_per_node.into(),
                pod_template: self.backup_pod_template.into(),
            },
            shares: controller::ShareSettings {
                image: self.image,
                pod_template: self.nfs_pod_template.into(),
                lease_seconds: self.nfs_lease,
                allowed_namespaces: self.share_namespaces,
                pod_label_clients: self.pod_label_client,
                ovn_join_subnets: self.ovn_join_subnet,
            },
        })
    }
}

impl AgentArgs {
    pub fn into_config(self) -> agent::Config {
        agent::Config {
            node: NodeName(self.node_name),
            kubelet_dir: self.kubelet_dir,
            host_root: self.host_root,
            distribution: self.distribution,
            other_drivers: self.heal_driver,
        }
    }
}
