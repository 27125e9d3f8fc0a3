//! Repositories, what they hold, and the VolumeBackups through which tenants reach that.

use std::sync::Arc;

use api::{
    BackupJob, BackupRepository, StoredBackup, VolumeBackup,
    protection_schedule::{RUN, SCHEDULE_LABEL},
    stored_backup::StoredBackupSpec,
    volume_backup::Unusable,
};
use kube::ResourceExt;
use runtime::{Cache, Cached, Index, Selection, Wiring, cache::Whole};

use super::{Cluster, DataSource};

pub(crate) struct Backups {
    pub(crate) repositories: Arc<Cache<Whole<BackupRepository>>>,
    pub(crate) stored: Arc<Cache<Stored>>,
    pub(crate) requests: Arc<Cache<Request>>,
    /// By the name of the StoredBackup that they stand for, or will.
    pub(crate) requests_by_stored: Index<String, Request>,
    pub(crate) jobs: Arc<Cache<Whole<BackupJob>>>,
    /// By the id of the backup that they restore.
    restores_by_backup: Index<String, Whole<BackupJob>>,
}

impl Backups {
    pub(super) fn new(wiring: &mut Wiring) -> Self {
        let requests = wiring.cache::<Request>(Selection::all());
        let jobs = wiring.cache::<Whole<BackupJob>>(Selection::all());
        Self {
            repositories: wiring.cache(Selection::all()),
            stored: wiring.cache(Selection::all()),
            requests_by_stored: requests.index(|request| [request.stored_name()]),
            requests,
            restores_by_backup: jobs.index(|job| job.spec.restore.as_ref().map(|order| order.backup_id.clone())),
            jobs,
        }
    }
}

/// There can be tens of thousands, so each is kept without what only the command line reads.
#[derive(Debug, PartialEq)]
pub(crate) struct Stored(StoredBackup);

impl Cached for Stored {
    type Source = StoredBackup;

    fn from_source(StoredBackup { metadata, mut spec }: StoredBackup) -> Option<Self> {
        spec.subject.labels.clear();
        Some(Self(StoredBackup::new(&metadata.name?, spec)))
    }
}

impl std::ops::Deref for Stored {
    type Target = StoredBackup;

    fn deref(&self) -> &StoredBackup {
        &self.0
    }
}

/// A tenant writes it, so it is kept without the labels and annotations that we do not read.
#[derive(Debug, PartialEq)]
pub(crate) struct Request(VolumeBackup);

impl Cached for Request {
    type Source = VolumeBackup;

    fn from_source(mut backup: VolumeBackup) -> Option<Self> {
        backup.labels_mut().retain(|key, _| key == SCHEDULE_LABEL);
        backup.annotations_mut().retain(|key, value| key.starts_with("mountwright.dev/") && value.len() < 100);
        Some(Self(backup))
    }
}

impl std::ops::Deref for Request {
    type Target = VolumeBackup;

    fn deref(&self) -> &VolumeBackup {
        &self.0
    }
}

impl Request {
    /// The schedule that its label names, and the time for which that one's run was due.
    pub(crate) fn run(&self) -> Option<(&String, jiff::Timestamp)> {
        self.labels().get(SCHEDULE_LABEL).zip(self.annotations().get(RUN)?.parse().ok())
    }
}

impl Cluster {
    /// What tells this cluster's backups from another's. It is the one thing that every cluster has, and keeps.
    pub(crate) fn id(&self) -> Option<String> {
        self.namespaces.get("kube-system").map(|namespace| namespace.uid.clone())
    }

    /// The backup that the VolumeBackup of this key stands for.
    pub(crate) fn backup(&self, key: &str) -> Result<StoredBackupSpec, Unusable> {
        let request = self.backups.requests.get(key).ok_or(Unusable::Missing)?;
        self.resolve_backup(&request)
    }

    pub(crate) fn resolve_backup(&self, request: &VolumeBackup) -> Result<StoredBackupSpec, Unusable> {
        let namespace = self.namespaces.get(&request.namespace().unwrap_or_default()).ok_or(Unusable::NotReady)?;
        let repository = self.backups.repositories.get(&request.spec.repository);
        let stored = self.backups.stored.get(&request.stored_name());
        let (repository, stored) = (repository.as_ref().map(|found| &found.0), stored.as_ref().map(|found| &found.0));
        request.resolve(repository, &namespace.labels, stored).map(|stored| stored.spec.clone())
    }

    /// Whether a claim is being filled from it, or waits to be.
    pub(crate) fn is_backup_needed(&self, stored: &StoredBackup) -> bool {
        let is_awaited = |request: &Arc<Request>| {
            !self.pending_claims_by_source.first(&DataSource::Backup(request.key()), 1).is_empty()
        };
        !self.backups.restores_by_backup.first(&stored.spec.subject.id, 1).is_empty()
            || self.backups.requests_by_stored.get(&stored.name_any()).iter().any(is_awaited)
    }
}
