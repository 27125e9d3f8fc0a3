//! The part of a StorageNode that is about NFS. An export is one volume under one path, with a server
//! of its own. Its server reads it from a file, so a field may be added, but none may change or go.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Explain, Problem,
    names::{DRIVER, digest, staging_path},
};

/// Under the driver's directory in kubelet's: a directory for each export, by its name.
pub const EXPORTS_DIR: &str = "exports";
/// In that: the export as JSON, and the server's records of its clients.
pub const SETTINGS: &str = "export.json";
pub const RECOVERY: &str = "recovery";
/// Begins the name of an export, and of a node's mount of one.
pub const EXPORT_PREFIX: &str = "nfs-";
pub const MOUNT_PREFIX: &str = "shared-";
/// Where clients reach a Service. The server behind it has a port of its own.
pub const PORT: u16 = 2049;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeExport {
    /// The export's name, which its server also goes by.
    pub name: String,
    /// The PersistentVolume.
    pub volume: String,
    /// Its LocalVolume. Absent: serve what a pod on this node has mounted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub local_volume: Option<String>,
    /// If there is no LocalVolume, the UIDs of the pods whose mount may be served.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// The options to mount the LocalVolume with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mount_options: Vec<String>,
    /// The path that clients mount.
    pub path: String,
    /// How long a silent client keeps its locks.
    pub lease_seconds: u32,
    /// Who may mount it. The first rule that matches counts. With none, nothing is served.
    #[serde(default)]
    pub rules: Vec<AccessRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AccessRule {
    /// The clients' network.
    pub network: String,
    /// Refuse writes.
    pub read_only: bool,
    /// Treat root as user 65534.
    pub root_squash: bool,
    /// Accept only source ports below 1024, which a node's ordinary users cannot have.
    pub privileged_port: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExportReport {
    /// The entry of `spec.exports`.
    pub name: String,
    /// A digest of the entry with which its server last answered. Absent: it does not answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answered: Option<String>,
    /// What is wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// The cure by itself, where `problem` ends with one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl ExportReport {
    /// What the agent has found wrong.
    pub fn to_problem(&self) -> Option<Problem> {
        Some(Problem::from_status("NotServing", self.problem.as_ref()?, self.cure.as_deref()))
    }
}

impl NodeExport {
    /// The volume's mount point, from the export's directory. Kubelet does not unstage a volume that has
    /// another mount, unless that one's path contains its own.
    pub fn data_path(&self) -> String {
        self.local_volume.as_ref().map_or_else(|| "data".into(), |id| staging_path(DRIVER, id))
    }

    /// Stands for what the server is told. Servers of other versions must arrive at the same.
    pub fn digest(&self) -> String {
        let rule = |rule: &AccessRule| {
            format!(" {},{},{},{}", rule.network, rule.read_only, rule.root_squash, rule.privileged_port)
        };
        digest(&self.rules.iter().map(rule).fold(self.path.clone(), |text, rule| text + &rule))
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidNetwork {
    #[error("{0:?} is not an address or a network")]
    Syntax(String),
    #[error("{0} is neither one host nor a network")]
    HostBitsSet(IpNet),
    /// Ganesha would take it for everyone.
    #[error("{0} is no host's address")]
    Unspecified(IpAddr),
    /// Ganesha reads only two digits of a prefix's length.
    #[error("the NFS server cannot match {0}")]
    LongPrefix(IpNet),
}

impl Explain for InvalidNetwork {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::Syntax(_) => "write it like 192.0.2.0/24".into(),
            Self::HostBitsSet(network) => format!("write {} or {}", network.addr(), network.trunc()),
            Self::Unspecified(address) => format!("for all hosts, write {address}/0"),
            Self::LongPrefix(_) => "list its addresses, or use a prefix up to /99".into(),
        })
    }
}

/// Reads an address, or a network in CIDR form.
pub fn parse_network(text: &str) -> Result<IpNet, InvalidNetwork> {
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let network = parsed.map_err(|_| InvalidNetwork::Syntax(text.into()))?;
    let is_one_host = network.prefix_len() == network.max_prefix_len();
    if network != network.trunc() {
        Err(InvalidNetwork::HostBitsSet(network))
    } else if is_one_host && network.addr().is_unspecified() {
        Err(InvalidNetwork::Unspecified(network.addr()))
    } else if (100..128).contains(&network.prefix_len()) {
        Err(InvalidNetwork::LongPrefix(network))
    } else {
        Ok(network)
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0:?} cannot be an export's path")]
pub struct InvalidPath(String);

impl Explain for InvalidPath {
    fn cure(&self) -> Option<String> {
        Some("use an absolute one of up to 255 letters, digits and ._@+=-".into())
    }
}

/// A path becomes part of the server's configuration, so only plain names may be in it.
pub fn check_path(path: &str) -> Result<(), InvalidPath> {
    let is_plain = |name: &str| {
        !["", ".", ".."].contains(&name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "._@+=-".contains(c))
    };
    let has_plain_names = path.strip_prefix('/').is_some_and(|names| names.split('/').all(is_plain));
    if path == "/" || (path.len() <= 255 && has_plain_names) { Ok(()) } else { Err(InvalidPath(path.into())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_an_address_or_a_whole_network() {
        for (text, read) in [("192.0.2.7", "192.0.2.7/32"), ("0.0.0.0/0", "0.0.0.0/0"), ("FD00::/64", "fd00::/64")] {
            assert_eq!(parse_network(text).unwrap().to_string(), read);
        }
        assert_eq!(parse_network("192.0.2.7/24").unwrap_err().cure().unwrap(), "write 192.0.2.7 or 192.0.2.0/24");
        for text in ["", "*", "nas", "192.0.2", "192.0.2.0/33", "300.0.0.1", "fd00::/120", "10.0.0.1;", "0.0.0.0", "::"]
        {
            assert!(parse_network(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_plain_absolute_paths_name_an_export() {
        ["/", "/data", "/var/lib/my-app_1.0"].into_iter().for_each(|path| check_path(path).unwrap());
        for path in ["", "data", "/a/", "//", "/a/../b", "/a b", "/a\"; }", "/a\n", "/a#", "/é"] {
            assert!(check_path(path).is_err(), "{path:?}");
        }
    }

    /// Running servers read this, and report this digest. Never edit it.
    #[test]
    fn a_stored_export_keeps_its_meaning() {
        let stored = r#"{"name":"nfs-1","volume":"v","path":"/","leaseSeconds":12,
            "rules":[{"network":"10.0.0.0/8","readOnly":true,"rootSquash":true,"privilegedPort":false}]}"#;
        let export: NodeExport = serde_json::from_str(stored).unwrap();
        assert_eq!(export.digest(), digest("/ 10.0.0.0/8,true,true,false"));
    }
}
