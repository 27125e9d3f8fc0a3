//! The soak's backups. One is asked for now and then, so its work meets the round's fault. The next check restores it,
//! and judges it as a copy.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{NAMESPACE, PATIENCE, Soak};
use crate::{minio::ROOT, wait_until, wait_within};

const OURS: &str = "mountwright.dev/v1alpha1";
/// What a fault may do to a backup: take its node, its view or its store away.
const EXCUSES: [&str; 3] = ["HelperFailed", "VolumeUnavailable", "StoreUnreachable"];

impl Soak {
    pub(super) fn open_repository(&self) -> Result<()> {
        self.minio.mc("mb lab/backups")?;
        let keys = json!({"RESTIC_PASSWORD": "soak", "AWS_ACCESS_KEY_ID": ROOT[0], "AWS_SECRET_ACCESS_KEY": ROOT[1]});
        self.put(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": "mountwright", "name": "backups"}, "stringData": keys}))?;
        // A check would wait half an hour for the lock of a backup whose node has lost its power.
        self.put(&json!({"apiVersion": OURS, "kind": "BackupRepository", "metadata": {"name": "soak"},
            "spec": {"url": format!("s3:{}/backups", self.minio.url), "secretName": "backups", "allowedNamespaces": {}, "checkSchedule": "@yearly"}}))?;
        wait_until("the repository", || {
            Ok(self.get("backuprepository/soak")?["status"]["conditions"][0]["status"] == "True")
        })
    }

    pub(super) fn put_backup(&self, name: &str, claim: &str) -> Result<()> {
        self.put(
            &json!({"apiVersion": OURS, "kind": "VolumeBackup", "metadata": {"namespace": NAMESPACE, "name": name},
            "spec": {"claimName": claim, "repository": "soak"}}),
        )
    }

    /// The size of its volume, or `None` if a fault has made it fail.
    pub(super) fn await_backup(&self, name: &str) -> Result<Option<Value>> {
        let mut status = wait_within(PATIENCE, &format!("backup {name}"), || {
            let status = self.get(&format!("volumebackup/{name}"))?["status"].take();
            ensure!(status["conditions"][0]["status"] == "True" || status["phase"] == "Failed", "{status}");
            Ok(Some(status))
        })?;
        if status["phase"] == "Failed" {
            let ready = &status["conditions"][0];
            ensure!(EXCUSES.iter().any(|reason| ready["reason"] == *reason), "backup {name} has failed: {ready}");
            println!("         {name}: {}", ready["message"]);
            return Ok(None);
        }
        Ok(Some(status["size"].take()))
    }
}
