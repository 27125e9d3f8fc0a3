//! A scene's NFS shares.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::{Scene, eventually, merged};

impl Scene {
    pub fn share_of_data(&self, name: &str, extra_spec: Value) -> Value {
        let spec = merged(json!({"claimName": "data", "clients": ["192.0.2.7"]}), extra_spec);
        json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "NFSShare", "metadata": {"namespace": self.name, "name": name}, "spec": spec})
    }

    pub fn share(&self, name: &str, extra_spec: Value) {
        self.put(self.share_of_data(name, extra_spec));
    }

    /// Waits until the share's condition holds this text.
    #[track_caller]
    pub fn await_share(&self, name: &str, text: &str) {
        eventually(&format!("share {name} to say {text}"), || {
            let share = self.object(&format!("nfsshare/{name}"))?;
            let ready = &share["status"]["conditions"][0];
            let says =
                ready["reason"] == text || ready["message"].as_str().is_some_and(|message| message.contains(text));
            ensure!(says && ready["observedGeneration"] == share["metadata"]["generation"], "{ready}");
            Ok(())
        });
    }

    /// The name of an export of the claim's volume.
    pub fn export_of(&self, claim: &str) -> String {
        let volume = self.volume_of(claim);
        let find = || {
            let nodes = self.list("storagenodes")?;
            let mut exports = nodes.iter().flat_map(|node| node["spec"]["exports"].as_array()).flatten();
            Ok(exports.find(|export| export["volume"] == volume).context("none")?["name"].as_str().map(String::from))
        };
        lab::wait_for("the export", find).unwrap()
    }

    /// Waits until no pod, Service, report, directory or mount of the export is left.
    #[track_caller]
    pub fn await_no_export(&self, export: &str) {
        eventually("the export to go", || {
            let mut left = format!("{:#}", self.object("-n mountwright pods,services,storagenodes")?);
            for node in self.nodes() {
                let exports = node.command("ls").arg("/var/lib/kubelet/plugins/csi.mountwright.dev/exports");
                left += &format!("{} {:?}", exports.output()?.stdout, node.mounts()?);
            }
            ensure!(!left.contains(export), "{:?}", Vec::from_iter(left.lines().filter(|line| line.contains(export))));
            Ok(())
        });
    }
}
