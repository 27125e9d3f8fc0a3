//! `VolumeBackup`: a tenant's request for one backup, and the only way by which a tenant reaches one.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    BackupRepository, Bytes, Condition, Explain, Problem, StoredBackup,
    backup_job::{Phase, Statistics},
    condition,
    local_snapshot::Progress,
    names::digest,
    selector::Labels,
    stored_backup,
};

pub const GROUP: &str = "mountwright.dev";
pub const KIND: &str = "VolumeBackup";

/// The reasons of the `Ready` condition, beside those of a BackupJob.
pub mod reason {
    pub const AVAILABLE: &str = "Available";
    /// It waits for its turn, or for something that it needs.
    pub const WAITING: &str = "Waiting";
    pub const REFUSED: &str = "Refused";
    /// Retention or a request has removed it, or is about to.
    pub const ERASED: &str = "Erased";
    /// It was good, and cannot be restored now.
    pub const UNAVAILABLE: &str = "Unavailable";
}

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "VolumeBackup",
    namespaced,
    status = "VolumeBackupStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "Backs a claim up, or stands for a backup that exists. Deleting it cancels one that is under way, and erases none.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".status.claimName"}"#,
    printcolumn = r#"{"name": "Repository", "type": "string", "jsonPath": ".spec.repository"}"#,
    printcolumn = r#"{"name": "Id", "type": "string", "jsonPath": ".status.backupId"}"#,
    printcolumn = r#"{"name": "Taken", "type": "date", "jsonPath": ".status.time"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("has(self.claimName) != has(self.backupId)").message("give either claimName or backupId"),
    validation = Rule::new("self.repository == oldSelf.repository && (has(self.claimName) ? has(oldSelf.claimName) && self.claimName == oldSelf.claimName : has(self.backupId) && has(oldSelf.backupId) && self.backupId == oldSelf.backupId)")
        .message("claimName, backupId and repository are fixed; create another VolumeBackup"),
    validation = Rule::new("self.erase || !oldSelf.erase").message("erase cannot be taken back")
)]
#[serde(rename_all = "camelCase")]
/// What to back up, and where to.
pub struct VolumeBackupSpec {
    /// A claim in this namespace, with a local volume.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: Option<String>,
    /// In place of `claimName`: a backup of this namespace that the repository holds already, by its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16), pattern("^[0-9a-f]{16}$"))]
    pub backup_id: Option<String>,
    /// A BackupRepository that allows this namespace.
    #[schemars(length(min = 1, max = 63))]
    pub repository: String,
    /// Remove the backup from the repository, for good. Only one that this cluster has made can be removed so.
    #[serde(default)]
    pub erase: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// How far it has come.
pub struct VolumeBackupStatus {
    /// `Ready` is true when every file was read, and the repository has the backup.
    pub conditions: Vec<Condition>,
    /// A backup that has `Failed` is not tried again, and one that has `Succeeded` is never taken again.
    pub phase: Phase,
    /// Its id in the repository.
    pub backup_id: Option<String>,
    /// The claim that it is of.
    pub claim_name: Option<String>,
    /// The instant whose contents it has.
    pub time: Option<MicroTime>,
    /// The size of its volume.
    pub size: Option<Bytes>,
    /// What has been gone over, while it is under way.
    pub progress: Option<Progress>,
    /// What it took.
    pub statistics: Option<Statistics>,
}

/// Why a VolumeBackup cannot be restored. Each message follows its kind and name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unusable {
    #[error("does not exist")]
    Missing,
    /// This is no fault.
    #[error("is not ready yet")]
    NotReady,
    #[error("has failed: {}", .0.cause)]
    Failed(Problem),
    #[error("needs BackupRepository {0}, which does not exist")]
    NoRepository(String),
    #[error("needs BackupRepository {0}, which does not allow this namespace")]
    Forbidden(String),
    #[error("needs BackupRepository {0}, which has not been listed: {cause}", cause = .1.cause)]
    Unlisted(String, Box<Problem>),
    /// The same words for another namespace's backup, whose existence is none of this one's business.
    #[error("is not among this namespace's backups in BackupRepository {0}")]
    NotThere(String),
    #[error("has been erased")]
    Erased,
}

impl Explain for Unusable {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::NotReady => return None,
            Self::Unlisted(_, problem) => return problem.cure.clone(),
            Self::Missing => "create it in the claim's namespace, with the backup's id as backupId",
            Self::NoRepository(_) => "create it",
            Self::Forbidden(_) => "label the namespace to match its allowedNamespaces",
            Self::Failed(_) | Self::NotThere(_) | Self::Erased => "use another; `mountwright backups` lists them",
        };
        Some(cure.into())
    }
}

impl VolumeBackup {
    pub fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    pub fn phase(&self) -> Phase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace().unwrap_or_default(), self.name_any())
    }

    /// `namespace/name` of the claim that it is to back up.
    pub fn claim_key(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace()?, self.spec.claim_name.as_ref()?))
    }

    /// The id that its backup has, or will have.
    pub fn backup_id(&self) -> String {
        self.spec.backup_id.clone().unwrap_or_else(|| digest(&self.uid().unwrap_or_default()))
    }

    pub fn stored_name(&self) -> String {
        stored_backup::name_of(&self.spec.repository, &self.backup_id())
    }

    /// Whether its backup is still to be taken.
    pub fn is_under_way(&self) -> bool {
        self.spec.claim_name.is_some() && !self.phase().has_ended()
    }

    pub fn failure(&self) -> Option<Problem> {
        condition::ready(self.conditions()).filter(|_| self.phase() == Phase::Failed).map(Condition::to_problem)
    }

    /// Its repository, if its namespace, which has these labels, may use that.
    pub fn allowed<'a>(
        &self,
        repository: Option<&'a BackupRepository>,
        namespace_labels: &Labels,
    ) -> Result<&'a BackupRepository, Unusable> {
        let name = || self.spec.repository.clone();
        let repository = repository.ok_or_else(|| Unusable::NoRepository(name()))?;
        if !repository.spec.allowed_namespaces.matches(namespace_labels) {
            return Err(Unusable::Forbidden(name()));
        }
        Ok(repository)
    }

    /// What it stands for. `stored` is the object of its [`Self::stored_name`]. Nothing in a VolumeBackup can make
    /// this another namespace's backup.
    pub fn resolve<'a>(
        &self,
        repository: Option<&BackupRepository>,
        namespace_labels: &Labels,
        stored: Option<&'a StoredBackup>,
    ) -> Result<&'a StoredBackup, Unusable> {
        let repository = self.allowed(repository, namespace_labels)?;
        let is_its_own = |stored: &&StoredBackup| {
            Some(&stored.spec.subject.namespace) == self.metadata.namespace.as_ref()
                && stored.spec.repository == self.spec.repository
        };
        let was_erased = condition::ready(self.conditions()).is_some_and(|ready| ready.reason == reason::ERASED);
        match (stored.filter(is_its_own), self.failure()) {
            (Some(stored), _) if stored.spec.erase => Err(Unusable::Erased),
            (Some(stored), _) => Ok(stored),
            (None, Some(failure)) => Err(Unusable::Failed(failure)),
            (None, None) if was_erased => Err(Unusable::Erased),
            (None, None) if self.is_under_way() => Err(Unusable::NotReady),
            (None, None) if repository.has_been_seen() => Err(Unusable::NotThere(repository.name_any())),
            (None, None) => Err(repository
                .fault()
                .map_or(Unusable::NotReady, |why| Unusable::Unlisted(repository.name_any(), why.into()))),
        }
    }
}

/// Those that have failed, and whose claim this cluster has not backed up since. A claim goes by its name here, so
/// one that is made again does not revive an old failure. `cluster` is this one's id, if it is known.
pub fn failed_last<'a, 'b>(
    requests: impl IntoIterator<Item = &'a VolumeBackup>,
    stored: impl IntoIterator<Item = &'b StoredBackup>,
    cluster: Option<&str>,
) -> Vec<&'a VolumeBackup> {
    let mut failed = Vec::from_iter(requests);
    failed.retain(|request| request.phase() == Phase::Failed && !request.spec.erase);
    // Each scrape of the metrics asks, and there can be tens of thousands of backups to go through.
    if failed.is_empty() {
        return failed;
    }
    let mut newest = HashMap::new();
    for StoredBackup { spec, .. } in stored {
        if !spec.erase && cluster.is_none_or(|own| own == spec.subject.cluster) {
            let time = newest.entry(spec.subject.claim_key()).or_default();
            *time = spec.contents.time.0.max(*time);
        }
    }
    let is_made_up_for = |request: &VolumeBackup| {
        let good = request.claim_key().and_then(|claim| newest.get(&claim).copied());
        good > request.creation_timestamp().map(|time| time.0)
    };
    failed.retain(|request| !is_made_up_for(request));
    failed
}
