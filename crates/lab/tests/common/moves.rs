//! A scene's moves, imports and restores.

use anyhow::{Result, ensure};
use lab::ledger::{Ledger, Mode};
use serde_json::{Value, json};

use super::{Scene, eventually, ledger::PAUSE, merged, until};

pub const API: &str = "mountwright.dev/v1alpha1";

/// The spec of a move that evicts, and keeps no original.
pub fn to_node(claim: &str, node: &str) -> Value {
    json!({"claimName": claim, "nodeName": node, "pods": "Evict", "keepOriginal": "0s"})
}

/// For a roaming ledger's pod, which then does not stop while [`Scene::set_lingering`] says so.
pub fn linger_on_request(spec: &mut Value) {
    let hook = ["sh", "-c", "while [ -e /notes/linger ]; do sleep 0.1; done"];
    spec["containers"][0]["lifecycle"] = json!({"preStop": {"exec": {"command": hook}}});
    spec["terminationGracePeriodSeconds"] = json!(600);
}

impl Scene {
    pub fn set_lingering(&self, ledger: &Ledger, lingers: bool) {
        let note = self.dir().join(format!("ledger-{}/linger", ledger.name));
        if lingers { std::fs::write(note, "") } else { std::fs::remove_file(note) }.unwrap();
    }

    /// `what` is `volumemove/NAME` or `volumerestore/NAME`.
    pub fn request(&self, what: &str, spec: Value) -> Value {
        let (kind, name) = what.split_once('/').unwrap();
        let kind = if kind == "volumemove" { "VolumeMove" } else { "VolumeRestore" };
        json!({"apiVersion": API, "kind": kind, "metadata": {"namespace": self.name, "name": name}, "spec": spec})
    }

    /// Waits until the request has this phase, with these words in its message. Returns its status.
    #[track_caller]
    pub fn await_phase(&self, what: &str, phase: &str, words: &str) -> Value {
        let found = || {
            let status = self.object(what)?["status"].take();
            let is_wanted = status["phase"] == phase && status["conditions"][0]["message"].to_string().contains(words);
            let has_ended = status["phase"] == "Succeeded" || status["phase"] == "Failed";
            ensure!(is_wanted || has_ended, "{status} {:#?}", self.events()?);
            Ok(Some((is_wanted, status)))
        };
        let (is_wanted, status) = lab::wait_for(&format!("{what} to be {phase}"), found).unwrap();
        assert!(is_wanted, "{what} has ended before it was {phase} with {words:?}: {status}");
        status
    }

    /// Makes the request, and waits until it has succeeded.
    #[track_caller]
    pub fn carry_out(&self, what: &str, spec: Value) -> Value {
        self.put(self.request(what, spec));
        let status = self.await_phase(what, "Succeeded", "");
        println!("{what} has stopped its pods for {} ms, after {}", status["stoppedMilliseconds"], status["progress"]);
        status
    }

    /// A StatefulSet of one pod, `NAME-0`.
    pub fn stateful_set(&self, name: &str, pod_spec: Value) -> Value {
        let labels = json!({"app": name});
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"namespace": self.name, "name": name},
            "spec": {"serviceName": name, "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod_spec}}})
    }

    /// Starts a StatefulSet of the claim's name that writes its ledger on any plain node, at first on this one.
    #[track_caller]
    pub fn start_roaming_ledger(&self, claim: &str, node: &str, edit: impl FnOnce(&mut Value)) -> Ledger {
        let ledger = self.ledger(claim, node);
        let mut spec = merged(ledger.pod_spec(claim, PAUSE), ledger.roam(self).unwrap());
        edit(&mut spec);
        self.put(self.stateful_set(claim, spec));
        ledger.await_round().unwrap();
        ledger
    }

    /// The LocalVolume that the claim has now.
    pub fn local_volume_of(&self, claim: &str) -> Value {
        let volume = self.object(&format!("pv/{}", self.volume_of(claim))).unwrap();
        self.object(&format!("localvolume/{}", volume["spec"]["csi"]["volumeHandle"].as_str().unwrap())).unwrap()
    }

    /// The ledger goes on writing, has met no error, and is whole in the claim's image on this node.
    #[track_caller]
    pub fn assert_goes_on_at(&self, ledger: &Ledger, claim: &str, node: &str) {
        ledger.await_round().unwrap();
        let local = self.local_volume_of(claim);
        assert_eq!(local["spec"]["node"], node);
        let [directory, id] =
            [&local["spec"]["location"]["directory"], &local["metadata"]["name"]].map(|text| text.as_str().unwrap());
        ledger.set(Mode::Rest).unwrap();
        ledger.judge_disk(&self.node(node), &format!("{directory}/volumes/{id}.img")).unwrap().unwrap();
        ledger.set(Mode::Write).unwrap();
    }

    pub fn volume_replacements(&self) -> Result<Vec<Value>> {
        let mut all = self.list("volumereplacements")?;
        all.retain(|replacement| replacement["spec"]["request"]["namespace"] == self.name);
        Ok(all)
    }

    /// Waits until the node's pool holds so many volumes.
    #[track_caller]
    pub fn await_images(&self, node: &str, count: usize) {
        eventually(&format!("{node} to hold {count} volumes"), || {
            let files = self.files(node)?;
            ensure!(files.len() == 2 * count, "{files:?}");
            Ok(())
        });
    }

    /// Lets the originals expire, deletes the requests and the workloads, and then all else.
    #[track_caller]
    pub fn clear_moves(&self) {
        for request in self.run("get volumemoves,volumerestores -o name").lines() {
            self.run(&format!("patch {request} --type=merge -p {}", json!({"spec": {"keepOriginal": "0s"}})));
        }
        until("the originals to expire", || Ok(self.volume_replacements()?.is_empty()));
        self.run("delete volumemoves,volumerestores,statefulsets --all");
        self.clear();
    }

    /// For a scene that is alone: no helper, key, stand-in, socket or note of any transfer is left.
    #[track_caller]
    pub fn await_no_transfer(&self) {
        eventually("the transfers to leave nothing", || {
            let mut left = self.try_run("-n mountwright get pods,secrets,pvc -o name")?;
            left = left
                .lines()
                .filter(|name| ["send-", "receive-", "transfer-", "vol-"].iter().any(|word| name.contains(word)))
                .collect();
            for node in self.nodes().iter().filter(|node| node.is_running()) {
                let find = "cd /var/lib/kubelet/plugins/csi.mountwright.dev; mkdir -p transfers; find transfers received trackers -mindepth 1";
                left += &node.run(&["sh", "-ec", find])?;
            }
            ensure!(left.is_empty(), "{left}");
            Ok(())
        });
    }

    /// Makes the claim `data` of a hostPath volume on node2, and returns its directory.
    pub fn host_path_claim(&self, size: &str) -> String {
        let directory = format!("/srv/{}-old", self.name);
        self.on_host(&format!("mkdir -p -m 777 {directory}"));
        let hostname = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]});
        self.put(
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": format!("{}-data", self.name)},
            "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}, "hostPath": {"path": directory},
                "persistentVolumeReclaimPolicy": "Retain", "claimRef": {"namespace": self.name, "name": "data"},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [hostname]}]}}}}),
        );
        self.put(self.claim("data", size, json!({"storageClassName": ""})));
        self.volume_of("data");
        directory
    }

    /// After an import of `data`: lets it be erased with its claim, and deletes what stands for its original.
    pub fn clear_import(&self, status: &Value) {
        let policy = json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}});
        self.run(&format!("patch pv {} -p {policy}", self.volume_of("data")));
        self.run(&format!("delete pv {}", status["originals"][0]["id"].as_str().unwrap()));
        self.clear_moves();
    }
}
