//! The helper of each granted FUSE client: the keeper, in the client's image.

use std::sync::Arc;

use api::{
    NodeName,
    fuse_client::{self, Program},
    helper::{CACHE_DIR, MOUNTS_DIR, OWN_NETWORK, PROGRAM, SECRET_DIR, SHARED_DIR, SHARES_CACHE},
    names::digest,
    node_remotes::{CACHES_DIR, ClientReport, REMOTES_DIR, RemoteClient},
    remote_filesystem::{Credentials, Fuse},
};
use serde_json::json;

use super::grants;
use crate::{
    Controller,
    credentials::SecretVersion,
    helpers::{self, Wanted, pod},
    observed::Helper,
};

/// A year. A helper that is deleted stays for as long as a pod has a file open for writing, which kubelet's
/// SIGKILL would cut short. Its keeper ends it as soon as that loses nothing.
const GRACE_SECONDS: u32 = 365 * 24 * 3600;

pub(crate) fn wanted(controller: &Controller, node: &NodeName) -> Vec<Wanted> {
    let observed = &controller.observed;
    let (helpers, pods) = (observed.helpers.find(node.as_str()), observed.placed_pods.find(node.as_str()));
    let cordoned = observed.nodes.get(node.as_str()).is_some_and(|node| node.cordoned);
    let want = |grant: RemoteClient| {
        let own = || helpers.iter().filter(|helper| helper.client == grant.name);
        // In a drain the pods are leaving too, or are about to, and the old helper sees them out.
        let stays = |pod: &str| {
            let placed = pods.iter().find(|placed| placed.identity.uid == pod);
            placed.is_some_and(|placed| !placed.identity.terminating && (!cordoned || placed.outlasts_drain))
        };
        // A helper without users is flushing its cache, and a new one would only wait for that.
        let ClientReport { in_use, old_secret, unsent, .. } = report_on(controller, node, &grant).unwrap_or_default();
        let filesystem = observed.filesystems.get(&grant.filesystem);
        let fuse = filesystem.as_ref().and_then(|found| found.spec.fuse.as_ref());
        let secret = fuse.and_then(|fuse| controller.secret(fuse.secret_name.as_ref()?));
        let version = secret.as_ref().map(|secret| secret.version.clone());
        let credentials = fuse.map(|fuse| fuse.credentials).unwrap_or_default();
        let has_old_keys = |helper: &Arc<Helper>| {
            let is_behind = version.is_some() && helper.secret_version != version;
            match credentials {
                Credentials::AtStart => false,
                // Kubelet no longer renews the files of a pod that is being deleted.
                Credentials::Process => is_behind && helper.terminating,
                // Kubelet may have started it on a version that was old already.
                Credentials::Swap => is_behind || (old_secret && own().count() == 1),
            }
        };
        // Old keys will stop working, drain or no drain.
        let (is_first, must_swap) = (own().next().is_none(), in_use && own().all(has_old_keys));
        let has_chores = !grant.erase.is_empty() || unsent.is_some_and(|files| files.waiting > 0);
        let needed = (is_first && has_chores)
            || grant
                .users
                .iter()
                .any(|user| user.refusal.is_none() && (is_first || must_swap || (in_use && stays(&user.pod))));
        Wanted {
            recipe: fuse
                .filter(|_| needed)
                .map(|fuse| recipe(&grant.name, fuse, secret.as_deref(), &controller.config.kubelet_dir)),
            renew: own().any(|helper| {
                !helper.terminating && (has_old_keys(helper) || may_be_renewed(controller, helper, &grant))
            }),
            secret_version: secret.filter(|_| credentials != Credentials::Swap),
            client: grant.name,
            stem: grant.filesystem,
        }
    };
    grants::for_node(controller, node).0.into_iter().filter(|grant| !grant.is_shared_volume()).map(want).collect()
}

/// Stands for all that a helper is made from. A new Mountwright has a new keeper.
fn spec_digest(fuse: &Fuse) -> String {
    digest(
        &json!([
            fuse.image,
            fuse.command,
            fuse.secret_name,
            fuse.credentials,
            fuse.pod_template,
            env!("CARGO_PKG_VERSION"),
            GRACE_SECONDS
        ])
        .to_string(),
    )
}

fn recipe(client: &str, fuse: &Fuse, secret: Option<&SecretVersion>, kubelet_dir: &str) -> pod::Recipe {
    let on_node = |name: &str, parent: &str| {
        let path = format!("{}/{parent}/{client}", pod::home(kubelet_dir));
        json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}})
    };
    let mut mounts =
        vec![json!({"name": "mountwright-mounts", "mountPath": MOUNTS_DIR, "mountPropagation": "Bidirectional"})];
    let mut volumes = vec![on_node("mountwright-mounts", REMOTES_DIR)];
    if Program::of(&fuse.command) == Program::Rclone {
        mounts.push(json!({"name": "mountwright-cache", "mountPath": CACHE_DIR}));
        volumes.push(on_node("mountwright-cache", CACHES_DIR));
    }
    let mut variables = Vec::new();
    if let Some(secret) = &fuse.secret_name {
        // The files follow the Secret. The variables make its absence show in the pod's status.
        mounts.push(json!({"name": "mountwright-secret", "mountPath": SECRET_DIR, "readOnly": true}));
        volumes.push(json!({"name": "mountwright-secret", "secret": {"secretName": secret, "optional": true, "defaultMode": 0o400}}));
        variables.push(json!({"secretRef": {"name": secret}}));
    }
    let template = fuse.pod_template.clone().unwrap_or(json!({}));
    let facts =
        [(SHARES_CACHE, fuse_client::shares_cache(fuse)), (OWN_NETWORK, template["spec"]["hostNetwork"] != true)];
    let own = Vec::from_iter(
        facts.iter().filter(|(_, holds)| *holds).map(|(name, _)| json!({"name": name, "value": "true"})),
    );
    let container =
        json!({"name": pod::CONTAINER, "image": fuse.image, "volumeMounts": mounts, "envFrom": variables, "env": own});
    let spec = json!({"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": GRACE_SECONDS});
    // The keeper expands `$(NAME)` itself, so kubelet must pass each word on as it is.
    let words = fuse.command.iter().map(|word| word.replace('$', "$$"));
    let process = (fuse.credentials == Credentials::Process).then(|| "--credential-process".into());
    pod::Recipe {
        parts: json!({"metadata": {"annotations": helpers::secret_annotations(secret)}, "spec": spec}),
        template,
        program: format!("{SHARED_DIR}/{PROGRAM}"),
        args: ["keeper".into(), format!("--client={client}")]
            .into_iter()
            .chain(process)
            .chain(["--".into()])
            .chain(words)
            .collect(),
        digest: spec_digest(fuse),
    }
}

pub(super) fn is_outdated(controller: &Controller, helper: &Helper, filesystem: &str) -> bool {
    let found = controller.observed.filesystems.get(filesystem);
    found.as_ref().and_then(|found| found.spec.fuse.as_ref()).is_some_and(|fuse| spec_digest(fuse) != helper.digest)
}

/// An outdated helper goes once its agent says that no pod has its mount, or that it cannot mount.
fn may_be_renewed(controller: &Controller, helper: &Helper, grant: &RemoteClient) -> bool {
    let report = report_on(controller, &helper.node, grant);
    let idle = report.is_some_and(|report| !report.in_use || (!report.serving && report.problem.is_some()));
    idle && is_outdated(controller, helper, &grant.filesystem)
}

fn report_on(controller: &Controller, node: &NodeName, grant: &RemoteClient) -> Option<ClientReport> {
    let storage = controller.observed.storage_nodes.get(node.as_str())?;
    storage.report_on_client(&grant.name).cloned()
}
