//! The soak's snapshots and clones. One is asked for in each round, so its work meets the round's fault. The next
//! check judges it by what a pod reads. A snapshot is judged again some rounds later, before it is deleted.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{NAMESPACE, PATIENCE, SELECTED_NODE, Soak};
use crate::{
    ledger::{self, Ledger},
    wait_within,
};

/// More would make each check too long.
const NEW_AT_MOST: usize = 3;
const SNAPSHOTS_KEPT: usize = 2;
/// The one way in which a fault may spoil a snapshot, as it says so itself.
const LOST_ITS_VIEW: &str = "were lost before they were copied";

#[derive(Clone, PartialEq)]
enum Kind {
    Snapshot,
    /// Of so many mebibytes. The others tell their own size.
    Clone(u64),
    Backup,
}

pub(super) struct Copy {
    name: String,
    /// It has the name of the app.
    ledger: Ledger,
    class: &'static str,
    /// Where its claim goes.
    node: String,
    kind: Kind,
    /// The steps that were acknowledged before it was asked for.
    least: u64,
    /// Those that were when it was first seen to be whole. `None` until then.
    most: Option<u64>,
}

impl Soak {
    /// Whether a copy of the app may still have to begin, and so needs the app's claim.
    pub(super) fn is_being_copied(&self, app: &str) -> bool {
        self.copies.iter().any(|copy| copy.ledger.name == app && copy.most.is_none())
    }

    /// A clone cannot be smaller than its source.
    pub(super) fn is_being_cloned(&self, app: &str) -> bool {
        self.copies.iter().any(|copy| copy.ledger.name == app && matches!(copy.kind, Kind::Clone(_)))
    }

    /// Takes the local apps that have written in turn.
    fn next_copy(&self, prefix: &str, number: usize, kind: impl Fn(u64) -> Kind) -> Option<Copy> {
        let local = self.apps.iter().filter(|app| !app.is_remote());
        let written = local.filter_map(|app| Some((app, app.ledger.acknowledged().ok().filter(|steps| *steps > 0)?)));
        let (app, least) = written.cycle().nth(number)?;
        Some(Copy {
            name: format!("{prefix}{number}"),
            ledger: app.ledger.clone(),
            class: app.class,
            node: match app.roaming {
                Some(_) => format!("node{}", 1 + number % 2),
                None => app.ledger.node.name().into(),
            },
            kind: kind(app.mib),
            least,
            most: None,
        })
    }

    /// Every third copy is a clone.
    pub(super) fn ask_for_copy(&mut self) -> Result<()> {
        let is_clone = self.copies_made % 3 == 2;
        let kind = |mib| if is_clone { Kind::Clone(mib) } else { Kind::Snapshot };
        let Some(copy) = self.next_copy("copy", self.copies_made, kind) else { return Ok(()) };
        if self.copies.iter().filter(|copy| copy.most.is_none() && copy.kind != Kind::Backup).count() == NEW_AT_MOST {
            return Ok(());
        }
        let claim = &copy.ledger.name;
        self.put(&match copy.kind {
            Kind::Clone(mib) => copy.claim(json!({"kind": "PersistentVolumeClaim", "name": claim}), json!(format!("{mib}Mi"))),
            _ => json!({"apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshot", "metadata": copy.metadata(),
                "spec": {"source": {"persistentVolumeClaimName": claim}}}),
        })?;
        self.note(if is_clone { "clone" } else { "snapshot" }, &format!("{} of {claim}", copy.name));
        self.copies_made += 1;
        self.copies.push(copy);
        Ok(())
    }

    pub(super) fn ask_for_backup(&mut self) -> Result<()> {
        let Some(copy) = self.next_copy("backup", self.backups_made, |_| Kind::Backup) else { return Ok(()) };
        self.put_backup(&copy.name, &copy.ledger.name)?;
        self.note("backup", &format!("{} of {}", copy.name, copy.ledger.name));
        self.backups_made += 1;
        self.copies.push(copy);
        Ok(())
    }

    /// Judges the new copies and the snapshots that are to go, side by side.
    pub(super) fn check_copies(&mut self) -> Result<()> {
        let mut copies = std::mem::take(&mut self.copies);
        let surplus = copies.iter().filter(|copy| copy.most.is_some()).count().saturating_sub(SNAPSHOTS_KEPT);
        let mut due = Vec::new();
        for (index, mut copy) in copies.drain(..).enumerate() {
            let is_kept = index >= surplus && copy.kind == Kind::Snapshot;
            if is_kept && copy.most.is_some() {
                self.copies.push(copy);
            } else if self.start_reader(&mut copy).with_context(|| self.diagnosis())? {
                due.push((copy, is_kept));
            } else {
                self.note("copy given up", &copy.name);
                self.remove_source(&copy)?;
            }
        }
        for (copy, is_kept) in due {
            self.judge_copy(&copy).with_context(|| self.diagnosis())?;
            self.note(if copy.kind == Kind::Backup { "backup is whole" } else { "copy is whole" }, &copy.name);
            self.remove(&format!("pod/{0} pvc/{0}", copy.name))?;
            if is_kept {
                self.copies.push(copy);
            } else {
                self.remove_source(&copy)?;
            }
        }
        Ok(())
    }

    fn remove_source(&self, copy: &Copy) -> Result<()> {
        match copy.kind {
            Kind::Snapshot => self.remove(&format!("volumesnapshot/{}", copy.name)),
            Kind::Backup => self.remove(&format!("volumebackup/{}", copy.name)),
            Kind::Clone(_) => Ok(()),
        }
    }

    /// Returns false for a snapshot or a backup that has been given up.
    fn start_reader(&self, copy: &mut Copy) -> Result<bool> {
        if copy.kind == Kind::Backup {
            let Some(size) = self.await_backup(&copy.name)? else { return Ok(false) };
            self.put(
                &copy.claim(json!({"apiGroup": "mountwright.dev", "kind": "VolumeBackup", "name": copy.name}), size),
            )?;
        } else if copy.kind == Kind::Snapshot {
            let status = wait_within(PATIENCE, &format!("snapshot {}", copy.name), || {
                let status = self.get(&format!("volumesnapshot/{}", copy.name))?["status"].take();
                let is_lost = !status["creationTime"].is_null() && status["error"].to_string().contains(LOST_ITS_VIEW);
                ensure!(status["readyToUse"] == true || (is_lost && copy.most.is_none()), "{status}");
                // Those of its last judgement.
                ensure!(self.kubectl(&format!("get pod/{0} pvc/{0} --ignore-not-found", copy.name))?.is_empty());
                Ok(Some(status))
            })?;
            if status["readyToUse"] != true {
                return Ok(false);
            }
            let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": copy.name});
            self.put(&copy.claim(source, status["restoreSize"].clone()))?;
        }
        wait_within(PATIENCE, &format!("claim {}", copy.name), || {
            let claim = self.get(&format!("pvc/{}", copy.name))?;
            // A node that has just had a fault hands the claim back, and the scheduler would choose again.
            if claim["metadata"]["annotations"][SELECTED_NODE].is_null() {
                self.kubectl(&format!("annotate pvc/{} {SELECTED_NODE}={}", copy.name, copy.node))?;
            }
            Ok((claim["status"]["phase"] == "Bound").then_some(()))
        })?;
        if copy.most.is_none() {
            copy.most = Some(copy.ledger.acknowledged()?);
        }
        self.put(&copy.reader()).map(|()| true)
    }

    fn judge_copy(&self, copy: &Copy) -> Result<()> {
        let ended = wait_within(PATIENCE, &format!("pod {}", copy.name), || {
            let status = self.get(&format!("pod/{}", copy.name))?["status"].take();
            // A node's disk has just been full.
            if status["reason"] == "Evicted" {
                self.kubectl(&format!("delete pod/{}", copy.name))?;
                return self.put(&copy.reader()).map(|()| None);
            }
            let state = &status["containerStatuses"][0]["state"];
            ensure!(state["terminated"].is_object(), "{state}");
            Ok(Some(state["terminated"].clone()))
        })?;
        ensure!(ended["exitCode"] == 0, "{} of {}: {}", copy.name, copy.ledger.name, ended["message"]);
        Ok(())
    }
}

impl Copy {
    fn metadata(&self) -> Value {
        json!({"namespace": NAMESPACE, "name": self.name})
    }

    fn claim(&self, source: Value, size: Value) -> Value {
        let mut metadata = self.metadata();
        metadata["annotations"] = json!({SELECTED_NODE: self.node});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": {"dataSourceRef": source,
            "storageClassName": self.class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}})
    }

    fn reader(&self) -> Value {
        let judge = self.ledger.copy_judge("/data", &(self.least..=self.most.unwrap_or_default()));
        let container = json!({"name": "judge", "image": ledger::IMAGE, "command": ["sh", "-c", judge],
            "terminationMessagePolicy": "FallbackToLogsOnError", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": self.metadata(), "spec": {"hostNetwork": true, "restartPolicy": "Never",
            "containers": [container], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": self.name}}]}})
    }
}
