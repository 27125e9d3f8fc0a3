//! `StoragePool`: the operator's word on where volumes may be made.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use values::Reserve;

use crate::{
    Bytes, Condition, NodeName,
    selector::{Labels, Selector},
};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "StoragePool",
    status = "StoragePoolStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Storage on the nodes' own disks, from which a storage class makes volumes.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Nodes", "type": "integer", "jsonPath": ".status.readyNodes"}"#,
    printcolumn = r#"{"name": "Capacity", "type": "string", "jsonPath": ".status.capacity"}"#,
    printcolumn = r#"{"name": "Available", "type": "string", "jsonPath": ".status.available"}"#,
    printcolumn = r#"{"name": "Volumes", "type": "integer", "jsonPath": ".status.volumes"}"#,
    printcolumn = r#"{"name": "Orphans", "type": "integer", "jsonPath": ".status.orphans"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[serde(rename_all = "camelCase")]
/// Where the pool lives on each node, and who may use it.
pub struct StoragePoolSpec {
    /// The namespaces whose claims may use the pool. Absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allowed_namespaces: Option<Selector>,
    /// Each node takes the first entry that matches it.
    #[schemars(length(min = 1, max = 1024))]
    pub nodes: Vec<NodeEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!(has(self.file) && has(self.lvm))")
    .message("an entry names one kind of storage: keep either file or lvm"))]
#[serde(rename_all = "camelCase")]
pub struct NodeEntry {
    /// The nodes that this entry is for, by name. They must match `selector` too. Absent: any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_names: Vec<NodeName>,
    /// The nodes that this entry is for. Absent: any. An entry that names no storage keeps the
    /// pool off its nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    /// Keep each volume as a preallocated image file in a directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileStorage>,
    /// Keep each volume as an LVM logical volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lvm: Option<LvmStorage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
pub struct FileStorage {
    /// The directory on the node. It is made if it does not exist.
    #[schemars(length(max = 1024))]
    #[x_kube(
        validation = Rule::new("self.startsWith('/')").message("must be an absolute path, such as /var/lib/mountwright/pools/fast"),
        validation = Rule::new("!self.matches('^/+$')").message("must not be /: give the pool a directory of its own"),
        validation = Rule::new("!self.matches('/[.][.]?(/|$)')").message("must not contain . or .. as a component")
    )]
    pub path: String,
    /// Space on the directory's filesystem that volumes leave free: a size, or a percentage of the
    /// filesystem. Absent: the 15% at which kubelet evicts pods, plus 5% or 5Gi, whichever is less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserve: Option<Reserve>,
    /// The most that the pool's volumes on one node may add up to. Absent: no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!has(self.devices) || size(self.devices) == 0 || size(self.volumeGroups) == 1")
    .message("devices make one volume group: name exactly one"))]
#[serde(rename_all = "camelCase")]
pub struct LvmStorage {
    /// The volume groups to use. Each volume goes to the one with the most free space.
    #[schemars(length(min = 1, max = 64), inner(pattern(LVM_NAME)), extend("x-kubernetes-list-type" = "set"))]
    pub volume_groups: Vec<String>,
    /// Blank disks to make the group from, and to add to it later. One that bears any signature
    /// is refused. Prefer names under /dev/disk/by-id, which do not change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(pattern(r"^/dev/[A-Za-z0-9_.:+@=/-]+$")), extend("x-kubernetes-list-type" = "set"))]
    pub devices: Vec<String>,
    /// Make thin volumes, which take space only as they are written. Absent: thick ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thin: Option<ThinStorage>,
}

/// The names that lvm(8) allows for groups and volumes.
const LVM_NAME: &str = "^[A-Za-z0-9+_][A-Za-z0-9+_.-]{0,126}$";

/// The same test as [`LVM_NAME`].
pub fn is_lvm_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"+_.-".contains(&byte);
    (1..=127).contains(&name.len()) && name.bytes().all(allowed) && !name.starts_with(['.', '-'])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ThinStorage {
    /// The thin pool in each group. It is made in a group that was made from `devices`.
    #[schemars(pattern(LVM_NAME))]
    pub pool: String,
    /// What the volumes' sizes may add up to, as a percentage of the thin pool's. Absent: 100.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 100_000))]
    pub overcommit_percent: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
/// The sum of what the nodes' agents found.
pub struct StoragePoolStatus {
    /// `Ready` is true when the pool works on every node that it selects.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// How many nodes the pool selects.
    #[serde(default)]
    pub nodes: u32,
    /// On how many of those nodes the pool works.
    #[serde(default)]
    pub ready_nodes: u32,
    /// What the pool can hold on all of its nodes, rounded down.
    #[serde(default)]
    pub capacity: Bytes,
    /// What is left for new volumes, rounded down. One volume must fit on one node.
    #[serde(default)]
    pub available: Bytes,
    /// How many volumes were made from the pool.
    #[serde(default)]
    pub volumes: u32,
    /// How many volumes on its disks no object claims. Each StorageNode lists its own.
    #[serde(default)]
    pub orphans: u32,
}

/// The reasons for which a StoragePool is not `Ready`.
pub mod reason {
    pub const NO_NODES: &str = "NoNodes";
    pub const NODES_UNAVAILABLE: &str = "NodesUnavailable";
    /// An older pool has the same directory or volume group on some node.
    pub const LOCATION_CONFLICT: &str = "LocationConflict";
}

impl StoragePoolSpec {
    pub fn entry_for(&self, node: &NodeName, labels: &Labels) -> Option<&NodeEntry> {
        let named = self.nodes.iter().filter(|entry| entry.node_names.is_empty() || entry.node_names.contains(node));
        named.into_iter().find(|entry| entry.selector.as_ref().is_none_or(|selector| selector.matches(labels)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::local_volume::Location;

    #[test]
    fn a_node_takes_the_first_entry_that_matches() {
        let spec: StoragePoolSpec = from_value(json!({"nodes": [
            {"selector": {"matchLabels": {"role": "gateway"}}},
            {"nodeNames": ["b"]},
            {"file": {"path": "//srv//pool/"}},
        ]}))
        .unwrap();
        let gateway = from_value(json!({"role": "gateway"})).unwrap();
        assert_eq!(spec.entry_for(&"a".into(), &gateway).unwrap().file, None);
        assert_eq!(spec.entry_for(&"b".into(), &Labels::new()).unwrap().file, None);
        let file = spec.entry_for(&"a".into(), &Labels::new()).unwrap().file.as_ref().unwrap();
        assert_eq!(Location::directory(&file.path).to_string(), "/srv/pool");
    }
}
