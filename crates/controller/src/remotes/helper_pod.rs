//! A helper pod: the keeper, in the client's image. It has an owner, a node, every toleration and no
//! emptyDir, so a drain needs no extra flag for it.

use api::{
    helper::{MOUNTS_DIR, PROGRAM, SECRET_DIR, SHARED_DIR as SHARED_MOUNT},
    names::{DRIVER, digest},
    node_remotes::{REMOTES_DIR, SHARED_DIR},
    remote_filesystem::Fuse,
};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::observed::{CLIENT, Node, SPEC_DIGEST};

/// A helper that is deleted serves on until its pods have stopped, and they can take long.
const GRACE_SECONDS: u32 = 3600;

/// Stands for all that a helper is made from. A new Mountwright has a new keeper.
pub(super) fn spec_digest(fuse: &Fuse) -> String {
    digest(
        &json!([fuse.image, fuse.command, fuse.secret_name, fuse.pod_template, env!("CARGO_PKG_VERSION")]).to_string(),
    )
}

pub(super) fn build(
    name: &str,
    client: &str,
    node: &Node,
    fuse: &Fuse,
    kubelet_dir: &str,
) -> Result<Pod, serde_json::Error> {
    let home = format!("{kubelet_dir}/plugins/{DRIVER}");
    // The keeper expands `$(NAME)` itself, so kubelet must pass each word on as it is.
    let words = fuse.command.iter().map(|word| word.replace('$', "$$"));
    let args: Vec<String> =
        ["keeper".into(), format!("--client={client}"), "--".into()].into_iter().chain(words).collect();
    let mut base = json!({
        "metadata": {"labels": {"app.kubernetes.io/name": "mountwright", "app.kubernetes.io/component": "helper"}},
        "spec": {
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "priorityClassName": "system-node-critical",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "client", "image": fuse.image, "imagePullPolicy": "IfNotPresent", "volumeMounts": [
                {"name": "mountwright-shared", "mountPath": SHARED_MOUNT, "readOnly": true},
                {"name": "mountwright-mounts", "mountPath": MOUNTS_DIR, "mountPropagation": "Bidirectional"},
            ]}],
            "volumes": [
                {"name": "mountwright-shared", "hostPath": {"path": format!("{home}/{SHARED_DIR}"), "type": "Directory"}},
                {"name": "mountwright-mounts", "hostPath": {"path": format!("{home}/{REMOTES_DIR}/{client}"), "type": "DirectoryOrCreate"}},
            ],
        },
    });
    if let Some(secret) = &fuse.secret_name {
        // The files follow the Secret. The variables make its absence show in the pod's status.
        let mount = json!({"name": "mountwright-secret", "mountPath": SECRET_DIR, "readOnly": true});
        let container =
            json!({"name": "client", "envFrom": [{"secretRef": {"name": secret}}], "volumeMounts": [mount]});
        let volume = json!({"name": "mountwright-secret", "secret": {"secretName": secret, "optional": true, "defaultMode": 0o400}});
        merge(&mut base, &json!({"spec": {"containers": [container], "volumes": [volume]}}));
    }
    merge(&mut base, fuse.pod_template.as_ref().unwrap_or(&json!({})));
    // What no template may change.
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": true});
    let container = json!({"name": "client", "command": [format!("{SHARED_MOUNT}/{PROGRAM}")], "args": args, "securityContext": {"privileged": true, "runAsUser": 0}});
    merge(
        &mut base,
        &json!({
            "metadata": {"name": name, "namespace": null, "labels": {CLIENT: client}, "annotations": {SPEC_DIGEST: spec_digest(fuse)}, "ownerReferences": [owner]},
            "spec": {"nodeName": node.name, "restartPolicy": "Always", "hostPID": false, "shareProcessNamespace": false, "containers": [container]},
        }),
    );
    serde_json::from_value(base)
}

/// Objects merge. Lists of named objects merge by name, and other lists of objects are joined.
fn merge(base: &mut Value, over: &Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            over.iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value))
        }
        (Value::Array(base), Value::Array(over)) if over.iter().all(Value::is_object) => {
            for item in over {
                match base.iter_mut().find(|known| {
                    item["name"].is_string() && known["name"] == item["name"] && known["mountPath"] == item["mountPath"]
                }) {
                    Some(known) => merge(known, item),
                    None => base.push(item.clone()),
                }
            }
        }
        (base, _) => base.clone_from(over),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_adds_to_the_helper_but_cannot_move_or_replace_it() {
        let client = json!({"name": "client", "command": ["sh"], "resources": {"limits": {"memory": "1Gi"}}, "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]});
        let template = json!({"spec": {"nodeName": "other", "hostPID": true, "containers": [client], "volumes": [{"name": "cache", "hostPath": {"path": "/c"}}]}});
        let fuse =
            serde_json::from_value(json!({"image": "i", "command": ["c", "$(MOUNT_POINT)"], "podTemplate": template}))
                .unwrap();
        let node = Node {
            name: "n1".into(),
            uid: "u".into(),
            labels: Default::default(),
            down: false,
            cordoned: false,
            tainted: false,
        };
        let spec = json!(build("h", "c1", &node, &fuse, "/k").unwrap().spec);
        let container = &spec["containers"][0];
        assert_eq!(
            [&spec["nodeName"], &spec["hostPID"], &container["resources"]["limits"]["memory"]],
            [&json!("n1"), &json!(false), &json!("1Gi")]
        );
        assert_eq!(
            [&container["command"], &container["args"][4]],
            [&json!(["/.mountwright/shared/mountwright"]), &json!("$$(MOUNT_POINT)")]
        );
        assert_eq!(
            [&spec["containers"], &spec["volumes"], &container["volumeMounts"]]
                .map(|list| list.as_array().unwrap().len()),
            [1, 3, 3]
        );
    }
}
