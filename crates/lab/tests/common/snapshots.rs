//! A scene's snapshots and clones.

use std::ops::RangeInclusive;

use anyhow::ensure;
use lab::ledger::{self, Ledger};
use serde_json::{Value, json};

use super::{Scene, eventually, ledger::PAUSE, merged};

pub const API: &str = "snapshot.storage.k8s.io/v1";

/// What a claim's spec needs to start as a copy of the snapshot.
pub fn from_snapshot(name: &str) -> Value {
    json!({"dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name}})
}

/// The same for a clone.
pub fn from_claim(name: &str) -> Value {
    json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": name}})
}

impl Scene {
    pub fn snapshot(&self, name: &str, claim: &str) -> Value {
        json!({"apiVersion": API, "kind": "VolumeSnapshot", "metadata": {"namespace": self.name, "name": name},
            "spec": {"source": {"persistentVolumeClaimName": claim}}})
    }

    /// Waits until the snapshot's status is as wanted, and returns it.
    #[track_caller]
    pub fn await_snapshot_status(&self, name: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let found = || {
            let status = self.object(&format!("volumesnapshot/{name}"))?["status"].take();
            ensure!(is_wanted(&status), "{status} {:#?}", self.events()?);
            Ok(Some(status))
        };
        lab::wait_for(&format!("snapshot {name}"), found).unwrap()
    }

    /// Waits until the snapshot is ready, and returns its content.
    #[track_caller]
    pub fn await_snapshot(&self, name: &str) -> Value {
        let status = self.await_snapshot_status(name, |status| status["readyToUse"] == true);
        let content = status["boundVolumeSnapshotContentName"].as_str().unwrap();
        self.object(&format!("volumesnapshotcontent/{content}")).unwrap()
    }

    #[track_caller]
    pub fn take_snapshot(&self, name: &str, claim: &str) -> Value {
        self.put(self.snapshot(name, claim));
        self.await_snapshot(name)
    }

    #[track_caller]
    pub fn await_snapshot_error(&self, name: &str, words: &[&str]) -> Value {
        self.await_snapshot_status(name, |status| {
            status["readyToUse"] == false && words.iter().all(|word| status["error"].to_string().contains(word))
        })
    }

    /// The LocalSnapshot of a snapshot that is ready.
    #[track_caller]
    pub fn local_snapshot(&self, name: &str) -> Value {
        let content = self.await_snapshot(name);
        let (id, _) = content["status"]["snapshotHandle"].as_str().unwrap().split_once(':').unwrap();
        self.object(&format!("localsnapshot/{id}")).unwrap()
    }

    /// Deletes every snapshot of the namespace, and waits until no object of one is left.
    #[track_caller]
    pub fn clear_snapshots(&self) {
        let path = format!("/apis/{API}/namespaces/{}/volumesnapshots", self.name);
        self.api().call("DELETE", &path, &Value::Null).unwrap();
        eventually("the snapshots to go", || {
            let is_ours = |object: &Value| {
                let spec = &object["spec"];
                [&object["metadata"], &spec["volumeSnapshotRef"], &spec["origin"]]
                    .iter()
                    .any(|of| of["namespace"] == self.name)
            };
            let all = self.list("volumesnapshots,volumesnapshotcontents,localsnapshots")?;
            let left = Vec::from_iter(all.into_iter().filter(is_ours));
            ensure!(left.is_empty(), "{left:#?}");
            Ok(())
        });
    }

    /// Starts a pod that has these claims, and can judge them. Nothing in it names a node.
    pub fn start_reader(&self, name: &str, claims: &[&str], is_raw: bool) {
        let mut pod = self.pod(name, claims, json!({"hostNetwork": true, "securityContext": {"runAsUser": 0}}));
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = json!(ledger::IMAGE);
        if is_raw {
            container["volumeMounts"].take();
            container["volumeDevices"] =
                claims.iter().map(|claim| json!({"name": claim, "devicePath": format!("/{claim}")})).collect();
        }
        self.start(&pod);
    }

    /// Takes the snapshot, and returns the steps that the ledger can have had acknowledged at its instant.
    #[track_caller]
    pub fn snapshot_ledger(&self, name: &str, claim: &str, ledger: &Ledger) -> RangeInclusive<u64> {
        let before = ledger.acknowledged().unwrap();
        self.put(self.snapshot(name, claim));
        self.await_snapshot_status(name, |status| !status["creationTime"].is_null());
        let steps = before..=ledger.acknowledged().unwrap();
        self.await_snapshot(name);
        steps
    }

    /// A volume on node2 is written throughout. Its clone and a larger copy of its snapshot are mounted beside it,
    /// and must each show one instant. `filesystem` is the claim's name too, and `raw` for none.
    pub fn assert_copies_show_one_instant(&self, filesystem: &str, method: &str) {
        let is_raw = filesystem == "raw";
        let mib = if filesystem == "xfs" { 300 } else { 32 };
        let mode = json!({"volumeMode": if is_raw { "Block" } else { "Filesystem" }});
        let class = format!("{}-{filesystem}", self.name);
        let kind = if is_raw { "ext4" } else { filesystem };
        self.class(&class, json!({"parameters": {"csi.storage.k8s.io/fstype": kind}}));
        self.put(self.claim(filesystem, &format!("{mib}Mi"), merged(mode.clone(), json!({"storageClassName": class}))));
        let ledger = self.ledger(filesystem, "node2");
        let writer = if is_raw { ledger.raw_pod_spec(filesystem, PAUSE) } else { ledger.pod_spec(filesystem, PAUSE) };
        self.start(&self.ledger_pod(filesystem, writer));
        ledger.await_round().unwrap();

        let of_snapshot = self.snapshot_ledger(filesystem, filesystem, &ledger);
        let found = self.local_snapshot(filesystem)["status"]["method"].take();
        assert!(found == method || found == "DeviceMapper", "{found}");
        ledger.await_round().unwrap();

        // Both are of the scene's own class, whose ext4 must not replace the source's filesystem.
        let [clone, restored, reader] = ["clone", "restored", "reader"].map(|role| format!("{filesystem}-{role}"));
        let before = ledger.acknowledged().unwrap();
        self.put(self.claim_on("node2", &clone, &format!("{mib}Mi"), merged(mode.clone(), from_claim(filesystem))));
        self.put(self.claim_on(
            "node2",
            &restored,
            &format!("{}Mi", mib + 96),
            merged(mode, from_snapshot(filesystem)),
        ));
        self.volume_of(&clone);
        let of_clone = before..=ledger.acknowledged().unwrap();
        self.start_reader(&reader, &[&clone, &restored], is_raw);
        let mib_of = |claim: &str| match is_raw {
            true => format!("$(blockdev --getsize64 /{claim}) >> 20"),
            false => format!("$(stat -fc '%b * %S' /{claim}) >> 20"),
        };
        let judges = [(&clone, of_clone), (&restored, of_snapshot)]
            .map(|(claim, steps)| ledger.copy_judge(&format!("/{claim}"), &steps));
        let growth = format!("echo $((({}) - ({})))", mib_of(&restored), mib_of(&clone));
        let said = self.sh(&reader, &format!("{} && {growth}", judges.join(" && ")));
        assert!(said.lines().last().unwrap().parse::<u64>().unwrap() > 80, "{said}");
        ledger.await_round().unwrap();
        assert_eq!(ledger.errors().unwrap(), "");
    }
}
