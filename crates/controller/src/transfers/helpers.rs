//! The two helper pods of a transfer: one on the source's node, which listens, and one on the volume's own.

use std::net::SocketAddr;

use api::{
    NodeName, Problem,
    helper::{IMPORT_DIR, KEYS_DIR, TRANSFER_DIR, TRANSFER_PORT},
    local_volume::TRANSFERS_DIR,
};
use serde_json::{Value, json};

use super::Active;
use crate::{
    config::Config,
    helpers::{HelperPods, Wanted, pod},
};

fn sender(active: &Active) -> String {
    format!("{}-send", active.name)
}

fn receiver(active: &Active) -> String {
    format!("{}-receive", active.name)
}

pub(super) fn wanted(active: &Active, node: &NodeName, pods: &HelperPods, config: &Config) -> Vec<Wanted> {
    let path = format!("{}/{TRANSFERS_DIR}/{}", pod::home(&config.kubelet_dir), active.id);
    let directory = || (json!({"hostPath": {"path": path, "type": "DirectoryOrCreate"}}), TRANSFER_DIR);
    let mut wanted = Vec::new();
    if *node == active.transfer.node {
        let is_import = active.source.is_none();
        // That claim is the stand-in that an import makes in our own namespace.
        let volume = if is_import {
            (json!({"persistentVolumeClaim": {"claimName": active.id}}), IMPORT_DIR)
        } else {
            directory()
        };
        let args = ["send".into()].into_iter().chain(is_import.then(|| "--files".into())).collect();
        let recipe = pod::Recipe { is_privileged: is_import, ..recipe(active, volume, args, config) };
        wanted.push(Wanted {
            client: sender(active),
            stem: "send".into(),
            recipe: Some(recipe),
            replace: false,
            secret: None,
        });
    }
    if *node == active.node {
        let peers = pods.of_client(&sender(active));
        let address = peers.iter().filter(|peer| !peer.terminating).find_map(|peer| peer.address);
        let peer = address.map(|address| SocketAddr::new(address, TRANSFER_PORT).to_string());
        let client = receiver(active);
        let is_misled =
            |peer: &String| pods.of_client(&client).iter().any(|own| !own.terminating && own.digest != *peer);
        let replace = peer.as_ref().is_some_and(is_misled);
        let recipe = peer.map(|peer| {
            let args = vec!["receive".into(), format!("--peer={peer}")];
            pod::Recipe { digest: peer, ..recipe(active, directory(), args, config) }
        });
        wanted.push(Wanted { client, stem: "receive".into(), recipe, replace, secret: None });
    }
    wanted
}

fn recipe(active: &Active, (mut volume, path): (Value, &str), args: Vec<String>, config: &Config) -> pod::Recipe {
    volume["name"] = "transfer".into();
    let keys = json!({"name": "keys", "secret": {"secretName": active.name, "defaultMode": 0o400}});
    let mounts = json!([{"name": "transfer", "mountPath": path, "readOnly": path == IMPORT_DIR},
        {"name": "keys", "mountPath": KEYS_DIR, "readOnly": true}]);
    let container = json!({"name": pod::CONTAINER, "image": config.shares.image, "volumeMounts": mounts});
    pod::Recipe {
        parts: json!({"spec": {"containers": [container], "volumes": [volume, keys], "terminationGracePeriodSeconds": 5}}),
        template: config.shares.pod_template.clone(),
        program: "/usr/local/bin/mountwright".into(),
        args: [vec!["tunnel".into()], args].concat(),
        digest: String::new(),
        is_privileged: false,
    }
}

pub(super) fn problem_of(active: &Active, pods: &HelperPods, config: &Config) -> Option<Problem> {
    let of_one = |(node, client): (&NodeName, String)| {
        let is_pending = || {
            let helper =
                pods.of_client(&client).into_iter().find(|helper| !helper.terminating && helper.address.is_none())?;
            let name = &helper.revision.name;
            let problem = Problem::new("HelperNotRunning", format!("helper pod {name} has not started"));
            Some(problem.with_cure(format!("`kubectl -n {} describe pod {name}` shows why", config.namespace)))
        };
        Some(pods.problem_of(node, &client).or_else(is_pending)?.context(format!("on node {node}")))
    };
    [(&active.transfer.node, sender(active)), (&active.node, receiver(active))].into_iter().find_map(of_one)
}
