//! `NodeDirectory`: directories that nodes must have, for hostPath volumes.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Condition, names::digest, selector::Selector};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "NodeDirectory",
    status = "NodeDirectoryStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Directories that every matching node must have, with their owner and mode. Nothing is ever deleted.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Ready nodes", "type": "integer", "jsonPath": ".status.readyNodes"}"#,
    printcolumn = r#"{"name": "Nodes", "type": "integer", "jsonPath": ".status.nodes"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("!has(self.forEach) || (has(self.allowedRoots) && size(self.allowedRoots) > 0)")
        .message("forEach needs allowedRoots, because its paths come from tenants"),
    validation = Rule::new("has(self.forEach) || self.directories.all(d, !has(d.underAnnotation))")
        .message("underAnnotation needs forEach")
)]
#[serde(rename_all = "camelCase")]
/// Which directories, on which nodes.
pub struct NodeDirectorySpec {
    /// The nodes. Absent: all.
    #[serde(default)]
    pub node_selector: Selector,
    /// Every directory must lie below one of these. A root may be reached through symbolic links; nothing
    /// below it may. Absent: `/`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 1024), pattern("^(/[^/]+)+/?$")))]
    pub allowed_roots: Vec<String>,
    /// Make the directories once for each of these objects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub for_each: Option<ForEach>,
    /// The directories.
    #[schemars(length(min = 1, max = 256))]
    pub directories: Vec<Directory>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForEach {
    /// The StatefulSets that meet all of these conditions.
    pub stateful_sets: StatefulSets,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StatefulSets {
    /// The StatefulSets' labels.
    #[serde(default)]
    pub selector: Selector,
    /// The StatefulSets' name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The StatefulSets' namespace is this text, or begins with this text and a dash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_prefix: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(
    validation = Rule::new("has(self.underAnnotation) != self.path.startsWith('/')")
        .message("a path is absolute, or else relative and has underAnnotation"),
    validation = Rule::new("!self.path.matches('(^|/)[.][.](/|$)')").message("a path must not contain ..")
)]
#[serde(rename_all = "camelCase")]
pub struct Directory {
    /// An annotation of the StatefulSet, whose value is the absolute path that `path` starts from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub under_annotation: Option<String>,
    /// The directory. Missing ones above it are made for root, with mode 0755.
    #[schemars(length(min = 1, max = 1024))]
    pub path: String,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Access {
    /// Its owner. Absent: root if it is new, and otherwise as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>", range(min = 0, max = 4_294_967_294u32))]
    pub uid: Option<u32>,
    /// Its group. Absent: root if it is new, and otherwise as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>", range(min = 0, max = 4_294_967_294u32))]
    pub gid: Option<u32>,
    /// Its mode in octal, in quotes. Absent: "0755" if it is new, and otherwise as it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^0?[0-7]{3,4}$"))]
    pub mode: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// The state of the directories on the nodes.
pub struct NodeDirectoryStatus {
    /// `Ready` is true when every matching node has every directory.
    pub conditions: Vec<Condition>,
    /// How many nodes match.
    pub nodes: u32,
    /// How many matching nodes have every directory whose path is valid.
    pub ready_nodes: u32,
    /// What is wrong, with its node or its StatefulSet: the first 100.
    pub failures: Vec<String>,
}

pub const LISTED_FAILURES: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DirectorySet {
    /// The NodeDirectory.
    pub name: String,
    /// Its directories, with annotations resolved.
    pub entries: Vec<DirectoryEntry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DirectoryEntry {
    /// The allowed root that the directory is under. It may contain symbolic links.
    pub root: String,
    /// The path of the directory from `root`. It may contain no symbolic link.
    pub path: String,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DirectoryReport {
    /// The entry of `spec.directories`.
    pub name: String,
    /// A digest of that entry, as it was applied.
    pub digest: String,
    /// The directories that are not as they should be, and why.
    #[serde(default)]
    pub problems: Vec<String>,
}

impl DirectorySet {
    pub fn digest(&self) -> String {
        digest(&serde_json::json!(self.entries).to_string())
    }
}

impl DirectoryEntry {
    pub fn full_path(&self) -> String {
        format!("{}/{}", self.root.trim_end_matches('/'), self.path)
    }
}
