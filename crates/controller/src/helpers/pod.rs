//! A helper pod. It has an owner, a node, every toleration and no emptyDir, so a drain needs no extra
//! flag for it.

use api::{helper::SHARED_DIR, names::DRIVER, node_remotes::HELPERS_DIR};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::observed::{CLIENT, Node, SPEC_DIGEST};

pub(crate) const CONTAINER: &str = "client";
/// A helper that is deleted serves on until its pods have stopped, and they can take long.
const GRACE_SECONDS: u32 = 3600;

pub(crate) struct Recipe {
    /// What this kind of helper adds to the pod, and then what the user does.
    pub(crate) parts: Value,
    pub(crate) template: Value,
    pub(crate) program: String,
    pub(crate) args: Vec<String>,
    pub(crate) digest: String,
}

/// The driver's directory on a node.
pub(crate) fn home(kubelet_dir: &str) -> String {
    format!("{kubelet_dir}/plugins/{DRIVER}")
}

impl Recipe {
    pub(super) fn build(self, name: &str, client: &str, node: &Node, kubelet_dir: &str) -> serde_json::Result<Pod> {
        let mount = json!({"name": "mountwright-shared", "mountPath": SHARED_DIR, "readOnly": true});
        let directory = json!({"path": format!("{}/{HELPERS_DIR}", home(kubelet_dir)), "type": "Directory"});
        let mut pod = json!({
            "spec": {
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "priorityClassName": "system-node-critical",
                "terminationGracePeriodSeconds": GRACE_SECONDS,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{"name": CONTAINER, "imagePullPolicy": "IfNotPresent", "volumeMounts": [mount]}],
                "volumes": [{"name": "mountwright-shared", "hostPath": directory}],
            },
        });
        // What no template may change.
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": true});
        let labels =
            json!({"app.kubernetes.io/name": "mountwright", "app.kubernetes.io/component": "helper", CLIENT: client});
        let container = json!({"name": CONTAINER, "command": [self.program], "args": self.args,
            "securityContext": {"privileged": true, "runAsUser": 0}});
        let fixed = json!({
            "metadata": {"name": name, "namespace": null, "labels": labels, "annotations": {SPEC_DIGEST: self.digest},
                "ownerReferences": [owner]},
            "spec": {"nodeName": node.name, "restartPolicy": "Always", "hostPID": false, "shareProcessNamespace": false,
                "containers": [container]},
        });
        [self.parts, self.template, fixed].iter().for_each(|layer| merge(&mut pod, layer));
        serde_json::from_value(pod)
    }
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
        let recipe = Recipe { parts: json!({}), template, program: "/p".into(), args: vec![], digest: String::new() };
        let node = Node {
            name: "n1".into(),
            uid: "u".into(),
            labels: Default::default(),
            addresses: vec![],
            down: false,
            cordoned: false,
            tainted: false,
        };
        let spec = json!(recipe.build("h", "c1", &node, "/k").unwrap().spec);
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
