//! `NFSShare`: a claim's volume, served over NFS to clients outside the cluster's pods.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "NFSShare",
    plural = "nfsshares",
    namespaced,
    status = "NFSShareStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Serves a claim's volume over NFSv4 to the listed clients.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claimName"}"#,
    printcolumn = r#"{"name": "Host", "type": "string", "jsonPath": ".status.endpoints[0].host"}"#,
    printcolumn = r#"{"name": "Port", "type": "integer", "jsonPath": ".status.endpoints[0].port"}"#,
    printcolumn = r#"{"name": "Path", "type": "string", "jsonPath": ".status.endpoints[0].path"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[serde(rename_all = "camelCase")]
/// What to share, and with whom.
pub struct NFSShareSpec {
    /// A claim in this namespace. Another CSI driver's is shared only while a pod mounts it.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// The addresses and networks that may mount it, such as `192.0.2.7` or `192.0.2.0/24`.
    #[schemars(length(min = 1, max = 256), inner(length(max = 49), pattern("^[0-9a-fA-F:.]+(/[0-9]{1,3})?$")))]
    pub clients: Vec<String>,
    /// Refuse the clients' writes.
    #[serde(default)]
    pub read_only: bool,
    /// Treat a client's root as user and group 65534.
    #[serde(default = "yes")]
    pub root_squash: bool,
    /// The path that clients mount. It only names the export, which is always the whole volume.
    #[serde(default = "root")]
    #[schemars(length(max = 255), pattern("^(/|(/[A-Za-z0-9._@+=-]+)+)$"))]
    pub path: String,
    /// How clients reach it.
    #[serde(default)]
    pub service: ShareService,
}

fn yes() -> bool {
    true
}

fn root() -> String {
    "/".into()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!has(self.nodePort) || self.type != 'ClusterIP'")
    .message("nodePort needs the type NodePort or LoadBalancer"))]
#[serde(rename_all = "camelCase")]
pub struct ShareService {
    /// The type of the Service, which is in Mountwright's namespace.
    #[serde(default, rename = "type")]
    pub kind: ServiceType,
    /// The port on the volume's node. Absent: Kubernetes chooses one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub node_port: Option<i32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
/// Whether and where it is served.
pub struct NFSShareStatus {
    /// `Ready` is true when the server has answered an NFS request with these settings.
    #[serde(default)]
    pub conditions: Vec<Condition>,
    /// Where clients mount it.
    #[serde(default)]
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    /// An address or a host name.
    pub host: String,
    /// The TCP port.
    pub port: i32,
    /// The path to mount.
    pub path: String,
}
