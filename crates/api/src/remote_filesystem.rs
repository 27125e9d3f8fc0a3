//! `RemoteFilesystem`: a filesystem that is somewhere else, and how a node mounts it.

use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{Bytes, Condition, selector::Selector};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "RemoteFilesystem",
    status = "RemoteFilesystemStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "A filesystem that nodes mount over the network, and whose mounts are repaired inside running pods.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Clients", "type": "integer", "jsonPath": ".status.clients"}"#,
    printcolumn = r#"{"name": "Outdated", "type": "integer", "jsonPath": ".status.outdatedClients"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("has(self.fuse) != has(self.kernel)").message("name either fuse or kernel"),
    validation = Rule::new("has(self.fuse) == has(oldSelf.fuse)").message("a filesystem cannot change between fuse and kernel")
)]
#[serde(rename_all = "camelCase")]
/// How to mount it, and who may.
pub struct RemoteFilesystemSpec {
    /// The namespaces whose claims and pods may use it. `{}` is all.
    pub allowed_namespaces: Selector,
    /// Every pod gets it read-only.
    #[serde(default)]
    pub read_only: bool,
    /// Mount it with a FUSE client, which runs in a helper pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fuse: Option<Fuse>,
    /// Have the node's kernel mount it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelMount>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("self.isolation == oldSelf.isolation").message("isolation cannot change"))]
#[serde(rename_all = "camelCase")]
pub struct Fuse {
    /// An image that has the client.
    #[schemars(length(min = 1))]
    pub image: String,
    /// The client and its arguments. It must mount `$(MOUNT_POINT)` with `allow_other`.
    #[schemars(length(min = 1, max = 256))]
    pub command: Vec<String>,
    /// A Secret in Mountwright's namespace. The client gets its keys as variables, and as files in
    /// /.mountwright/secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// How a running client gets the Secret's new keys. `AtStart`: it does not. `Process`: its AWS SDK
    /// asks the keeper. `Swap`: a new client takes over.
    #[serde(default)]
    pub credentials: Credentials,
    /// For `Process`: how long before a credential's expiry the client's SDK stops caching it. botocore needs 900.
    /// Absent: 300 for Mountpoint, 1200 for s3fs, and otherwise 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 3600))]
    pub credential_margin_seconds: Option<u32>,
    /// One client for each node, or one for each volume on each node. A bucket's volumes whose directories
    /// overlap share one.
    #[serde(default)]
    pub isolation: Isolation,
    /// What becomes of open files when the client is replaced. `Fail`: calls on them fail after a crash, and a
    /// planned change waits for them. `Keep`: calls wait, and go on with the new client. It applies to new helpers.
    #[serde(default)]
    pub open_files: OpenFiles,
    /// For `Keep`: how long a call waits for a new client before it fails. Absent: 60.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 3600))]
    pub pause_timeout_seconds: Option<u32>,
    /// For `Keep`: how much memory may hold writes that the backend does not have yet, for each client. Absent: 256Mi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remembered_writes: Option<Bytes>,
    /// Merged over the helper pod, whose container is named `client`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub pod_template: Option<serde_json::Value>,
    /// Kill and restart a client that has not answered for this long. Absent: only report it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1))]
    pub hang_timeout_seconds: Option<u32>,
    /// The least time that a client runs on after its last pod, to write out what it has cached. Absent: 10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 1800))]
    pub flush_period_seconds: Option<u32>,
    /// How much longer a client may run after `flushPeriodSeconds`, while it still has data to upload. Absent: 1800.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 604_800))]
    pub upload_timeout_seconds: Option<u32>,
    /// Allow volumes that are directories of a JuiceFS volume, though each can read and erase the others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub claims_trust_each_other: bool,
}

/// Twice the 5 s for which rclone holds back a closed file.
pub const DEFAULT_FLUSH_PERIOD: u32 = 10;
/// A drain waits this long at most for a node's uploads.
pub const DEFAULT_UPLOAD_TIMEOUT: u32 = 1800;
/// Kubelet starts a container that has died three times in a row after 40 s.
pub const DEFAULT_PAUSE_TIMEOUT: u32 = 60;
pub const DEFAULT_REMEMBERED_WRITES: Bytes = Bytes::mib(256);

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Credentials {
    #[default]
    AtStart,
    Process,
    Swap,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum OpenFiles {
    #[default]
    Fail,
    Keep,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Isolation {
    #[default]
    PerNode,
    PerVolume,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KernelMount {
    /// The kernel's name for the filesystem, such as `nfs4`.
    #[serde(rename = "type")]
    #[schemars(pattern("^[a-z0-9_]+$"))]
    pub kind: String,
    /// What to mount, such as `host:/path`.
    #[schemars(length(min = 1))]
    pub source: String,
    /// Mount options.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
}

impl KernelMount {
    /// The host of a source like `host:/path`.
    pub fn server(&self) -> Option<&str> {
        self.source.split_once(":/").map(|(host, _)| host.trim_matches(['[', ']'])).filter(|host| !host.is_empty())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
/// The state of its mounts.
pub struct RemoteFilesystemStatus {
    /// `Ready` is true when a call through each of its mounts works, and no node holds data that could not be
    /// uploaded. It is Unknown while there is no mount, or one has not been checked. `HandoverWaiting` is there while a new client waits.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// How many mounts of it the nodes have, or are making.
    #[serde(default)]
    pub clients: u32,
    /// How many helpers run an earlier spec. Each stays until its pods have gone, or it is deleted.
    #[serde(default)]
    pub outdated_clients: u32,
}

/// The reason of `Ready` while a node holds data that could not be uploaded.
pub const NOT_UPLOADED: &str = "DataNotUploaded";

#[cfg(test)]
mod tests {
    #[test]
    fn the_server_is_a_name_or_an_address() {
        for (source, server) in
            [("nas:/a:/b", Some("nas")), ("[fd00::1]:/", Some("fd00::1")), ("/a", None), (":/a", None)]
        {
            assert_eq!(
                super::KernelMount { kind: "nfs4".into(), source: source.into(), options: vec![] }.server(),
                server
            );
        }
    }
}
