//! A helper pod. It has an owner, a node, every toleration and no emptyDir, so a drain needs no extra
//! flag for it.

use api::{
    helper::{POD_UID, SHARED_DIR},
    names::DRIVER,
    node_remotes::HELPERS_DIR,
};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::cluster::{Node, SecretVersion};

pub(crate) const CLIENT: &str = api::helper::CLIENT_LABEL;
/// An annotation: a digest of the settings that the helper was made from.
pub(crate) const SPEC_DIGEST: &str = "mountwright.dev/spec";
/// An annotation: the version of its Secret that the helper has been given.
pub(crate) const SECRET_VERSION: &str = "mountwright.dev/secret";
/// An annotation: when the keys of that version expire, if a CredentialRotation fetched them.
pub(crate) const KEYS_EXPIRE: &str = "mountwright.dev/keys-expire";
pub(crate) const CONTAINER: &str = "client";
/// A helper that is deleted serves on until its pods have stopped, and they can take long.
const GRACE_SECONDS: u32 = 3600;

pub(crate) struct Recipe {
    /// What this kind of helper adds to the pod.
    pub(crate) parts: Value,
    /// What the user adds after that.
    pub(crate) template: Value,
    pub(crate) program: String,
    pub(crate) args: Vec<String>,
    pub(crate) digest: String,
    /// Otherwise it is root with no capabilities.
    pub(crate) is_privileged: bool,
}

/// The driver's directory on a node.
pub(crate) fn home(kubelet_dir: &str) -> String {
    format!("{kubelet_dir}/plugins/{DRIVER}")
}

/// What a helper says of the Secret that it has been given.
pub(crate) fn secret_annotations(secret: Option<&SecretVersion>) -> Value {
    let expiry = secret.and_then(|secret| secret.expires_at).map(|time| time.to_string());
    json!({SECRET_VERSION: secret.map_or("", |secret| &secret.version), KEYS_EXPIRE: expiry.unwrap_or_default()})
}

impl Recipe {
    pub(super) fn build(self, name: &str, client: &str, node: &Node, kubelet_dir: &str) -> serde_json::Result<Pod> {
        let mount = json!({"name": "mountwright-shared", "mountPath": SHARED_DIR, "readOnly": true});
        let directory = json!({"path": format!("{}/{HELPERS_DIR}", home(kubelet_dir)), "type": "Directory"});
        // The cluster autoscaler neither waits for such a pod, nor looks for another node for it. What keeps a node
        // that holds data is the Node's own annotation.
        let annotations = json!({"cluster-autoscaler.kubernetes.io/daemonset-pod": "true",
            "cluster-autoscaler.kubernetes.io/enable-ds-eviction": "false"});
        // The agent takes orders on that directory's socket, which only a keeper needs.
        let [mounts, volumes] = match self.is_privileged {
            true => [json!([mount]), json!([{"name": "mountwright-shared", "hostPath": directory}])],
            false => [json!([]), json!([])],
        };
        let mut pod = json!({
            "metadata": {"annotations": annotations},
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": GRACE_SECONDS,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{"name": CONTAINER, "imagePullPolicy": "IfNotPresent", "volumeMounts": mounts}],
                "volumes": volumes,
            },
        });
        // What no template may change.
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": true});
        let labels =
            json!({"app.kubernetes.io/name": "mountwright", "app.kubernetes.io/component": "helper", CLIENT: client});
        let own_uid = json!({"name": POD_UID, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}});
        let security = match self.is_privileged {
            true => json!({"privileged": true, "runAsUser": 0}),
            // SELinux lets no ordinary container use a socket of the node.
            false => json!({"runAsUser": 0, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": true, "seLinuxOptions": {"type": "spc_t"}}),
        };
        let container = json!({"name": CONTAINER, "command": [self.program], "args": self.args, "env": [own_uid],
            "securityContext": security});
        let fixed = json!({
            "metadata": {"name": name, "namespace": null, "labels": labels, "annotations": {SPEC_DIGEST: self.digest},
                "ownerReferences": [owner]},
            "spec": {"nodeName": node.name, "restartPolicy": "Always", "hostPID": false, "shareProcessNamespace": false,
                "containers": [container]},
        });
        for layer in [self.parts, self.template, fixed] {
            merge(&mut pod, &layer);
        }
        serde_json::from_value(pod)
    }
}

/// Objects merge. Lists of named objects merge by name, and other lists of objects are joined.
pub(crate) fn merge(base: &mut Value, over: &Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(over)) if over.iter().all(Value::is_object) => {
            for item in over {
                let is_same = |known: &&mut Value| {
                    item["name"].is_string() && known["name"] == item["name"] && known["mountPath"] == item["mountPath"]
                };
                match base.iter_mut().find(is_same) {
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
    use crate::cluster::testing::{cached, node};

    #[test]
    fn a_template_adds_to_the_helper_but_cannot_move_or_replace_it() {
        let client = json!({"name": "client", "command": ["sh"], "resources": {"limits": {"memory": "1Gi"}}, "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]});
        let template = json!({"spec": {"nodeName": "other", "hostPID": true, "containers": [client], "volumes": [{"name": "cache", "hostPath": {"path": "/c"}}]}});
        let recipe = Recipe {
            parts: json!({}),
            template,
            program: "/p".into(),
            args: vec![],
            digest: String::new(),
            is_privileged: true,
        };
        let spec = json!(recipe.build("h", "c1", &cached(node("n1")), "/k").unwrap().spec);
        let container = &spec["containers"][0];
        assert_eq!(
            [&spec["nodeName"], &spec["hostPID"], &container["resources"]["limits"]["memory"]],
            [&json!("n1"), &json!(false), &json!("1Gi")]
        );
        assert_eq!(container["command"], json!(["/p"]));
        assert_eq!(
            [&spec["containers"], &spec["volumes"], &container["volumeMounts"]]
                .map(|list| list.as_array().unwrap().len()),
            [1, 2, 2]
        );
    }
}
