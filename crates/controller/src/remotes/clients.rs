//! Which of a node's FUSE clients need a helper pod, and when an old helper must make way. A helper runs the
//! keeper in the client's image. These are pure functions.

use std::sync::Arc;

use api::{
    RemoteFilesystem,
    fuse_client::{self, Program},
    helper::{
        BEHIND_FRONT, CACHE_DIR, CREDENTIAL_MARGIN, FROM_SECRET, MOUNTS_DIR, OWN_NETWORK, PROGRAM, SECRET_DIR,
        SHARED_DIR, SHARES_CACHE,
    },
    names::digest,
    node_remotes::{CACHES_DIR, REMOTES_DIR, RemoteClient, front_of},
    remote_filesystem::{Credentials, Fuse, OpenFiles},
};
use serde_json::json;

use super::{fronts, view::View};
use crate::{
    cluster::{Node, ScheduledPod, SecretVersion},
    helpers::{Helper, Wanted, pod},
};

/// A year. A helper that is deleted stays for as long as a pod has a file open for writing, which kubelet's
/// SIGKILL would cut short. Its keeper ends it as soon as that loses nothing.
pub(super) const GRACE_SECONDS: u32 = 365 * 24 * 3600;

pub(super) fn wanted(view: &View, node: &Node, grants: Vec<RemoteClient>) -> Vec<Wanted> {
    let pods = view.cluster.pods_by_node.get(&node.name);
    let of_filesystems = grants.into_iter().filter(|grant| !grant.is_shared_volume());
    of_filesystems.flat_map(|grant| wanted_for(view, node, &pods, grant)).collect()
}

/// The client's helper, and then its front's if it has one.
fn wanted_for(view: &View, node: &Node, pods: &[Arc<ScheduledPod>], grant: RemoteClient) -> Vec<Wanted> {
    let helpers = view.helpers.of_client_on(&node.name, &grant.name);
    let reported = view.report_on(&node.name, &grant.name);
    let report = reported.clone().unwrap_or_default();
    let filesystem = view.filesystems.get(&grant.filesystem);
    let kept = view.kept_spec(&grant.filesystem).filter(|_| report.in_use);
    let fuse = filesystem.as_ref().map_or(kept.as_ref().map(|kept| &kept.fuse), |found| found.spec.fuse.as_ref());
    let secret = fuse.and_then(|fuse| view.cluster.secret(fuse.secret_name.as_ref()?));
    let credentials = fuse.map(|fuse| fuse.credentials).unwrap_or_default();

    let has_old_keys = |helper: &Arc<Helper>| {
        let is_behind = secret.as_ref().is_some_and(|secret| helper.secret_version.as_ref() != Some(&secret.version));
        match credentials {
            Credentials::AtStart => false,
            // Kubelet no longer renews the files of a pod that is being deleted.
            Credentials::Process => is_behind && helper.terminating,
            // Kubelet may have started the helper on a version that was old already. Only its keeper can tell.
            Credentials::Swap => is_behind || (report.old_secret && helpers.len() == 1),
        }
    };
    // In a drain the pods are leaving too, or are about to, and the old helper serves them until then.
    let stays = |uid: &str| {
        let pod = pods.iter().find(|pod| pod.identity.uid == uid);
        pod.is_some_and(|pod| !pod.identity.terminating && (!node.cordoned || pod.outlasts_drain))
    };
    // A pod that has been refused since it started still has its mount, which must be repaired.
    let mut users = grant.users.iter().filter(|user| user.refusal.is_none() || report.in_use).peekable();
    let has_users = users.peek().is_some();
    let has_users_that_stay = users.any(|user| stays(&user.pod));
    let has_work =
        has_users || !grant.erase.is_empty() || report.unsent.as_ref().is_some_and(|files| files.waiting > 0);
    let needs_helper = if helpers.is_empty() {
        has_work
    } else {
        // Old keys will stop working, drain or no drain.
        let needs_new_keys = has_users && helpers.iter().all(has_old_keys);
        // An old helper that no pod uses is uploading its cache, and a new one would only wait for that.
        report.in_use && (needs_new_keys || has_users_that_stay)
    };

    // An outdated helper goes once its agent says that no pod has its mount, or that it cannot mount.
    let is_idle = reported.is_some() && (!report.in_use || (!report.serving && report.problem.is_some()));
    let may_be_updated =
        |helper: &Helper| is_idle && filesystem.as_ref().is_some_and(|found| is_outdated(helper, found));
    let client = Wanted {
        recipe: fuse
            .filter(|_| needs_helper)
            .map(|fuse| recipe(&grant.name, fuse, secret.as_deref(), &view.config.kubelet_dir)),
        replace: helpers.iter().any(|helper| !helper.terminating && (has_old_keys(helper) || may_be_updated(helper))),
        secret: secret.clone().filter(|_| credentials != Credentials::Swap),
        client: grant.name.clone(),
        stem: grant.filesystem.clone(),
    };

    let is_to_keep_files = fuse.is_some_and(|fuse| fuse.open_files == OpenFiles::Keep);
    let gets_new_helper = needs_helper && helpers.iter().all(|helper| helper.terminating);
    let has_front = helpers.iter().any(|helper| helper.is_behind_front) || (is_to_keep_files && gets_new_helper);
    if !has_front {
        return vec![client];
    }
    let name = front_of(&grant.name);
    let fronts = view.helpers.of_client_on(&node.name, &name);
    let needs_front = if fronts.is_empty() { has_work } else { report.in_use && has_users_that_stay };
    let is_unused = reported.is_some() && !report.in_use;
    let front = Wanted {
        recipe: needs_front.then(|| fronts::recipe(&grant.name, &view.config)),
        replace: is_unused && fronts.iter().any(|front| !front.terminating && front.digest != fronts::DIGEST),
        secret: None,
        client: name,
        stem: format!("front-{}", grant.filesystem),
    };
    vec![client, front]
}

pub(super) fn is_outdated(helper: &Helper, filesystem: &RemoteFilesystem) -> bool {
    filesystem.spec.fuse.as_ref().is_some_and(|fuse| spec_digest(fuse) != helper.digest)
}

/// Stands for all that a helper is made from. A new version of Mountwright has a new keeper.
fn spec_digest(fuse: &Fuse) -> String {
    let Fuse { image, command, secret_name, credentials, pod_template, .. } = fuse;
    let version = env!("CARGO_PKG_VERSION");
    let margin = fuse.credential_margin_seconds;
    let parts = json!([image, command, secret_name, credentials, margin, pod_template, version, GRACE_SECONDS]);
    digest(&format!("{parts}{}", if fuse.open_files == OpenFiles::Keep { "Keep" } else { "" }))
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
    let mut secret_variables = Vec::new();
    if let Some(secret) = &fuse.secret_name {
        // The files follow the Secret. The variables make a missing Secret show in the pod's status.
        let source = json!({"secretName": secret, "optional": true, "defaultMode": 0o400});
        mounts.push(json!({"name": "mountwright-secret", "mountPath": SECRET_DIR, "readOnly": true}));
        volumes.push(json!({"name": "mountwright-secret", "secret": source}));
        secret_variables.push(json!({"secretRef": {"name": secret}}));
        secret_variables.push(json!({"secretRef": {"name": secret}, "prefix": FROM_SECRET}));
    }
    let template = fuse.pod_template.clone().unwrap_or(json!({}));
    let mut variables = Vec::new();
    if fuse_client::shares_cache(fuse) {
        variables.push(json!({"name": SHARES_CACHE, "value": "true"}));
    }
    if fuse.open_files == OpenFiles::Keep {
        variables.push(json!({"name": BEHIND_FRONT, "value": "true"}));
    }
    if template["spec"]["hostNetwork"] != true {
        variables.push(json!({"name": OWN_NETWORK, "value": "true"}));
    }
    if fuse.credentials == Credentials::Process {
        let margin = fuse.credential_margin_seconds.unwrap_or(Program::of(&fuse.command).credential_margin());
        variables.push(json!({"name": CREDENTIAL_MARGIN, "value": margin.to_string()}));
    }
    let container = json!({"name": pod::CONTAINER, "image": fuse.image, "volumeMounts": mounts,
        "envFrom": secret_variables, "env": variables});
    let spec = json!({"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": GRACE_SECONDS});

    let mut args = vec!["keeper".into(), format!("--client={client}")];
    if fuse.credentials == Credentials::Process {
        args.push("--credential-process".into());
    }
    args.push("--".into());
    // The keeper expands `$(NAME)` itself, so kubelet must pass each word on as it is.
    args.extend(fuse.command.iter().map(|word| word.replace('$', "$$")));
    pod::Recipe {
        is_privileged: true,
        parts: json!({"metadata": {"annotations": pod::secret_annotations(secret)}, "spec": spec}),
        template,
        program: format!("{SHARED_DIR}/{PROGRAM}"),
        args,
        digest: spec_digest(fuse),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{self as core, Pod, Secret};
    use serde_json::Value;

    use super::*;
    use crate::{
        cluster::testing::{self, DELETED, OWN_NAMESPACE, merged, node},
        helpers::pod::{SECRET_VERSION, SPEC_DIGEST},
        remotes::testing::{filesystem, grant, helper, scene},
    };

    /// One pod uses the filesystem. `facts` are words for how the case differs from a current helper that serves it.
    fn outcome(credentials: &str, facts: &str) -> &'static str {
        let is = |fact: &str| facts.split(' ').any(|word| word == fact);
        let deleted_if = |fact| if is(fact) { json!(DELETED) } else { Value::Null };
        let mut scene = scene();
        scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"secretName": "keys", "credentials": credentials}})));
        scene.put::<Secret>(json!({"metadata": {"namespace": OWN_NAMESPACE, "name": "keys"}, "data": {"KEY": "bmV3"}}));
        scene.put::<core::Node>(merged(node("n1"), json!({"spec": {"unschedulable": is("cordoned")}})));
        let owner = json!([{"apiVersion": "v1", "kind": if is("daemon-set") { "DaemonSet" } else { "Job" }, "name": "o", "uid": "o"}]);
        let metadata = json!({"deletionTimestamp": deleted_if("pod-deleted"), "ownerReferences": owner});
        scene.put::<Pod>(merged(testing::pod("a/pod", Some("n1"), &["c"]), json!({"metadata": metadata})));
        if !is("no-helper") {
            let current = scene.view.filesystems.get("f").unwrap().spec.fuse.as_ref().map(spec_digest);
            let annotations = json!({
                SPEC_DIGEST: current.filter(|_| !is("outdated")),
                SECRET_VERSION: scene.view.cluster.secret("keys").filter(|_| !is("old-keys")).unwrap_or_else(|| {
                    Arc::new(SecretVersion { name: "keys".into(), version: "old".into(), keys: vec![], expires_at: None })
                }).version,
            });
            scene.put::<Pod>(helper(
                "h",
                "n1",
                json!({"annotations": annotations, "deletionTimestamp": deleted_if("deleted")}),
            ));
        }
        let report = json!({"serving": !is("failing"), "inUse": !is("idle"), "oldSecret": is("started-old"),
            "problem": is("failing").then_some("it exits")});
        let grants = grant(&mut scene, &[], Some(report).filter(|_| !is("unreported"))).clients;
        let wanted = wanted(&scene.view, &scene.view.cluster.nodes.get("n1").unwrap(), grants).remove(0);
        let has_helper = !is("no-helper") && !is("deleted");
        match (wanted.replace, wanted.recipe.is_some() && !has_helper) {
            (true, _) => "replace",
            (false, true) => "start",
            (false, false) => "keep",
        }
    }

    #[test]
    fn a_front_is_wanted_for_a_helper_that_is_behind_one_or_is_about_to_be() {
        for (open_files, helper_is_behind_one, expected) in [
            ("Fail", None, false),
            ("Keep", None, true),
            ("Keep", Some(false), false),
            ("Keep", Some(true), true),
            ("Fail", Some(true), true),
        ] {
            let mut scene = scene();
            scene.put::<RemoteFilesystem>(filesystem(json!({"fuse": {"openFiles": open_files}})));
            scene.put::<Pod>(testing::pod("a/pod", Some("n1"), &["c"]));
            if let Some(is_behind) = helper_is_behind_one {
                let variables = Vec::from_iter(is_behind.then(|| json!({"name": BEHIND_FRONT})));
                let spec = json!({"spec": {"containers": [{"name": "client", "env": variables}]}});
                scene.put::<Pod>(merged(helper("h", "n1", json!({})), spec));
            }
            let grants = grant(&mut scene, &[], Some(json!({"serving": true, "inUse": true}))).clients;
            let wanted = wanted(&scene.view, &scene.view.cluster.nodes.get("n1").unwrap(), grants);
            let starts_front = wanted.get(1).is_some_and(|front| front.recipe.is_some());
            assert_eq!(starts_front, expected, "{open_files} {helper_is_behind_one:?}");
        }
    }

    #[test]
    fn a_helper_starts_for_pods_that_stay_and_is_replaced_only_when_that_is_needed_or_harmless() {
        for (credentials, facts, expected) in [
            ("AtStart", "", "keep"),
            ("AtStart", "no-helper unreported", "start"),
            ("AtStart", "no-helper cordoned", "start"),
            ("AtStart", "deleted", "start"),
            ("AtStart", "deleted idle", "keep"),
            ("AtStart", "deleted pod-deleted", "keep"),
            ("AtStart", "deleted cordoned", "keep"),
            ("AtStart", "deleted cordoned daemon-set", "start"),
            ("AtStart", "outdated", "keep"),
            ("AtStart", "outdated unreported", "keep"),
            ("AtStart", "outdated idle", "replace"),
            ("AtStart", "outdated failing", "replace"),
            ("AtStart", "old-keys", "keep"),
            ("Process", "old-keys", "keep"),
            ("Process", "old-keys deleted cordoned", "start"),
            ("Swap", "", "keep"),
            ("Swap", "old-keys", "replace"),
            ("Swap", "started-old", "replace"),
            ("Swap", "old-keys deleted cordoned", "start"),
        ] {
            assert_eq!(outcome(credentials, facts), expected, "{credentials} {facts}");
        }
    }
}
