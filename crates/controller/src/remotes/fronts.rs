//! The helper pod of a client's front. It is apart from the client's helper, so that it outlives that one.

use api::{
    helper::{MOUNTS_DIR, PROGRAM, SHARED_DIR},
    node_remotes::{REMOTES_DIR, front_of},
};
use serde_json::json;

use super::clients::GRACE_SECONDS;
use crate::{config::Config, helpers::pod};

/// A front is replaced for a new version of Mountwright, and only while no pod has it.
pub(super) const DIGEST: &str = env!("CARGO_PKG_VERSION");

pub(super) fn recipe(client: &str, config: &Config) -> pod::Recipe {
    let directory = format!("{}/{REMOTES_DIR}/{client}", pod::home(&config.kubelet_dir));
    let volume = json!({"name": "mountwright-mounts", "hostPath": {"path": directory, "type": "DirectoryOrCreate"}});
    let mount = json!({"name": "mountwright-mounts", "mountPath": MOUNTS_DIR, "mountPropagation": "Bidirectional"});
    let container = json!({"name": pod::CONTAINER, "image": config.shares.image, "volumeMounts": [mount]});
    let spec = json!({"containers": [container], "volumes": [volume], "terminationGracePeriodSeconds": GRACE_SECONDS});
    let program = format!("{SHARED_DIR}/{PROGRAM}");
    let name = format!("--client={}", front_of(client));
    pod::Recipe {
        is_privileged: true,
        parts: json!({"spec": spec}),
        template: json!({}),
        args: ["keeper", &name, "--", &program, "front", &name, "$$(MOUNT_POINT)"].map(String::from).into(),
        program,
        digest: DIGEST.into(),
    }
}
