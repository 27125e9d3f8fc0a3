//! A provisioner that does nothing, so that what is left is Kubernetes' own cost.

use std::collections::HashSet;

use anyhow::Result;
use lab::Api;
use serde_json::json;

use super::{
    claims::{SELECTED_NODE, VOLUMES},
    watch::react,
};

pub const CLASS: &str = "floor";

pub fn start(api: &Api, claims: &str) -> Result<()> {
    let class = json!({"metadata": {"name": CLASS}, "provisioner": "floor.example/none", "volumeBindingMode": "WaitForFirstConsumer"});
    api.call("POST", "/apis/storage.k8s.io/v1/storageclasses", &class)?;
    let mut answered = HashSet::new();
    react(api, claims, move |claim| {
        let meta = &claim["metadata"];
        let spec = &claim["spec"];
        let name = format!("pvc-{}", meta["uid"].as_str()?);
        let is_due = spec["storageClassName"] == CLASS
            && meta["annotations"][SELECTED_NODE].is_string()
            && answered.insert(name.clone());
        is_due.then(|| {
            let spec = json!({"storageClassName": CLASS, "accessModes": spec["accessModes"], "capacity": spec["resources"]["requests"],
                "claimRef": {"namespace": meta["namespace"], "name": meta["name"], "uid": meta["uid"]},
                "hostPath": {"path": "/srv/floor", "type": "DirectoryOrCreate"}});
            ("POST", VOLUMES.into(), json!({"metadata": {"name": name}, "spec": spec}))
        })
    })?;
    let mut deleted = HashSet::new();
    react(api, VOLUMES, move |volume| {
        let path = format!("{VOLUMES}/{}", volume["metadata"]["name"].as_str()?);
        let is_due = volume["spec"]["storageClassName"] == CLASS
            && volume["status"]["phase"] == "Released"
            && deleted.insert(path.clone());
        is_due.then_some(("DELETE", path, json!(null)))
    })
}
