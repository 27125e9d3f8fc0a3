//! The helper pod of each export: Mountwright's own image, with the keeper running Ganesha.

use api::{
    NodeName,
    helper::EXPORT_DIR,
    node_exports::{EXPORTS_DIR, PORT},
};
use serde_json::json;

use crate::{
    Controller,
    helpers::{Wanted, pod},
};

/// Renewing a server stalls its clients, so an upgrade does it only if this has changed. Change it when
/// the servers so far lose data. Those of release 0.1 have none: they fail the reads of Linux 6.6 and
/// later, and a power cut undoes their renames.
const REVISION: &str = "2";

pub(crate) fn wanted(controller: &Controller, node: &NodeName) -> Vec<Wanted> {
    let (config, plan) = (&controller.config, controller.share_plan());
    let helpers = controller.observed.helpers.find(node.as_str());
    let server = |name: &String| {
        let directory = format!("{}/{EXPORTS_DIR}/{name}", pod::home(&config.kubelet_dir));
        let mount = json!({"name": "export", "mountPath": EXPORT_DIR, "mountPropagation": "HostToContainer"});
        let container = json!({"name": pod::CONTAINER, "image": config.shares.image, "volumeMounts": [mount],
            "ports": [{"name": "nfs", "containerPort": PORT}]});
        let volume = json!({"name": "export", "hostPath": {"path": directory, "type": "DirectoryOrCreate"}});
        let recipe = pod::Recipe {
            parts: json!({"spec": {"containers": [container], "volumes": [volume]}}),
            template: config.shares.pod_template.clone(),
            program: "/usr/local/bin/mountwright".into(),
            args: vec!["nfs-keeper".into(), format!("--export={name}")],
            digest: REVISION.into(),
        };
        let renew =
            helpers.iter().any(|helper| helper.client == *name && !helper.terminating && helper.digest != REVISION);
        Wanted { client: name.clone(), stem: "nfs".into(), recipe: Some(recipe), renew, secret_version: None }
    };
    plan.exports.iter().filter(|(_, export)| export.node == *node).map(|(name, _)| server(name)).collect()
}
