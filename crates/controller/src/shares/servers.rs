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

/// A server is never renewed unasked, as that stalls its clients. Deleting its pod does it safely.
pub(crate) fn wanted(controller: &Controller, node: &NodeName) -> Vec<Wanted> {
    let (config, plan) = (&controller.config, controller.share_plan());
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
            digest: String::new(),
        };
        Wanted { client: name.clone(), stem: "nfs".into(), recipe: Some(recipe), renew: false, secret_version: None }
    };
    plan.exports.iter().filter(|(_, export)| export.node == *node).map(|(name, _)| server(name)).collect()
}
