//! The helper pod of each export: Mountwright's own image, with the keeper running Ganesha.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use api::{NodeName, helper::EXPORT_DIR, names::digest, node_exports::EXPORTS_DIR};
use serde_json::json;

use super::{
    objects::NFS_PORT_NAME,
    plan::{Export, Plan},
};
use crate::{
    config::Config,
    helpers::{Helper, Wanted, pod},
};

/// Replacing a server stalls its clients, so an upgrade does it only if this has changed. Change it when
/// the servers so far lose data. Those of release 0.1 have none: they fail the reads of Linux 6.6 and
/// later, and a power cut undoes their renames.
const REVISION: &str = "2";
/// A reboot can give one server the address that another had, and that one's Service leads there until each
/// node has heard. Clients would take the wrong volume for theirs, so each server has a port of its own.
const PORTS: Range<u16> = 20_000..30_000;

pub(super) fn wanted(plan: &Plan, node: &NodeName, helpers: &[Arc<Helper>], config: &Config) -> Vec<Wanted> {
    let port_of = |helper: &Arc<Helper>| Some((*helper.ports.get(NFS_PORT_NAME)?, helper.client.clone()));
    let mut owners = helpers.iter().filter_map(port_of).collect();
    let server = |export: &Export| {
        let name = &export.spec.name;
        let port = take_port(name, &mut owners);
        let directory = format!("{}/{EXPORTS_DIR}/{name}", pod::home(&config.kubelet_dir));
        let mount = json!({"name": "export", "mountPath": EXPORT_DIR, "mountPropagation": "HostToContainer"});
        let container = json!({"name": pod::CONTAINER, "image": config.shares.image, "volumeMounts": [mount],
            "ports": [{"name": NFS_PORT_NAME, "containerPort": port}]});
        let volume = json!({"name": "export", "hostPath": {"path": directory, "type": "DirectoryOrCreate"}});
        let recipe = pod::Recipe {
            // Cluster API drains a node until no pod is left, and an export gets a new server each time.
            parts: json!({"metadata": {"labels": {"cluster.x-k8s.io/drain": "skip"}}, "spec": {"containers": [container], "volumes": [volume]}}),
            template: config.shares.pod_template.clone(),
            program: "/usr/local/bin/mountwright".into(),
            args: vec!["nfs-keeper".into(), format!("--export={name}"), format!("--port={port}")],
            digest: REVISION.into(),
            is_privileged: true,
        };
        let is_outdated =
            |helper: &Arc<Helper>| helper.client == *name && !helper.terminating && helper.digest != REVISION;
        let replace = export.is_replaceable && helpers.iter().any(is_outdated);
        Wanted { client: name.clone(), stem: "nfs".into(), recipe: Some(recipe), replace, secret: None }
    };
    plan.exports_on(node).map(server).collect()
}

/// The port that the export's name gives, or the next that no other export owns. The name keeps a server
/// apart from those that have gone or are on other nodes, too.
fn take_port(export: &str, owners: &mut BTreeMap<u16, String>) -> u16 {
    let start = usize::from_str_radix(&digest(export)[..7], 16).unwrap_or_default() % PORTS.len();
    let mut ports = PORTS.cycle().skip(start).take(PORTS.len());
    let port = ports.find(|port| owners.get(port).is_none_or(|owner| owner == export)).unwrap_or(PORTS.start);
    owners.insert(port, export.into());
    port
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_servers_of_a_node_share_a_port_and_a_successor_keeps_it() {
        // Among so many, dozens of names give a port twice.
        let names = Vec::from_iter((0..1000).map(|number| format!("nfs-{number}")));
        let mut owners = BTreeMap::new();
        let ports = Vec::from_iter(names.iter().map(|name| take_port(name, &mut owners)));
        assert_eq!(owners.len(), names.len());
        assert!(ports.iter().all(|port| PORTS.contains(port)));
        for (name, port) in names.iter().zip(ports).rev() {
            assert_eq!(take_port(name, &mut owners), port);
        }
    }
}
