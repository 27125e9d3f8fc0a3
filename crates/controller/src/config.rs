//! The controller's settings, as its command line gives them.

use std::{collections::BTreeMap, time::Duration};

use api::{selector::Selector, storage_pool::StoragePoolSpec};

#[cfg_attr(test, derive(Default))]
pub struct Config {
    /// Mountwright's own namespace.
    pub namespace: String,
    /// This controller's name in the Lease. No two running controllers may share one.
    pub identity: String,
    /// How long a released volume waits for its deleted Node to come back and erase it.
    pub departed_node_grace: Duration,
    /// Take local-lvm-provisioner's place.
    pub local_lvm: Option<LocalLvm>,
    /// Kubelet's `--root-dir` on the nodes.
    pub kubelet_dir: String,
    /// The agents repair other drivers' mounts, and so must know of their pods.
    pub heal_other_drivers: bool,
    /// Keep autoscalers from removing the nodes that hold data.
    pub protect_nodes: bool,
    pub shares: ShareSettings,
    pub snapshots: SnapshotSettings,
    pub backups: BackupSettings,
    /// The YAML of each driver bundle that the chart has enabled, by the bundle's name.
    pub bundles: BTreeMap<String, String>,
    /// The pool `default`, to create at the start if it is missing.
    pub default_pool: Option<StoragePoolSpec>,
}

/// What to create at the start, if it is missing.
#[derive(Clone, Copy)]
#[cfg_attr(test, derive(Default))]
pub struct SnapshotSettings {
    /// Kubernetes' snapshot CRDs.
    pub create_definitions: bool,
    /// The VolumeSnapshotClass `mountwright`.
    pub create_class: bool,
}

#[cfg_attr(test, derive(Default))]
pub struct BackupSettings {
    /// How many backups a node runs at once, and how many restores.
    pub per_node: usize,
    /// What a BackupJob's pod starts from.
    pub pod_template: serde_json::Value,
}

/// How local-lvm-provisioner was installed.
#[derive(Clone)]
pub struct LocalLvm {
    pub provisioner: String,
    pub namespace: String,
    pub config_map: String,
}

#[cfg_attr(test, derive(Default))]
pub struct ShareSettings {
    /// An image of Mountwright, for the NFS servers and the other helpers that run our own program.
    pub image: String,
    /// Merged over a server's pod.
    pub pod_template: serde_json::Value,
    pub lease_seconds: u32,
    /// Where NFSShares are served.
    pub allowed_namespaces: Selector,
    /// The clients of the shares that pods' labels ask for. Empty: the label is ignored.
    pub pod_label_clients: Vec<String>,
    /// Those of OVN-Kubernetes. They count only for a node that has its annotations.
    pub ovn_join_subnets: Vec<ipnet::IpNet>,
}
