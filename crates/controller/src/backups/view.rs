//! All that the plans for backups read. It holds caches and settings, and no client.

use std::sync::Arc;

use api::{
    BackupJob, LocalVolume, NodeName, Problem,
    backup_job::{self, reason},
    builtin::has_ended,
    local_volume::{BackupSource, ClaimRef, Filesystem, Location, State},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use runtime::{Cache, Cached, Index, Selection, Wiring, cache::Whole, client::Revision};

use super::{pod::JOB_LABEL, requests::MOST_AT_ONCE};
use crate::{
    cluster::{BackupRequest, Cluster, StoredBackup},
    config::Config,
    helpers::pod::SECRET_VERSION,
};

pub(super) type Job = Whole<BackupJob>;

pub(super) struct View {
    pub(super) cluster: Arc<Cluster>,
    pub(super) config: Arc<Config>,
    pub(super) volumes: Arc<Cache<Volume>>,
    /// The volumes that are still to be filled from a backup, by their claims' namespace.
    pub(super) unfilled: Index<String, Volume>,
    pub(super) pods: Arc<Cache<JobPod>>,
    /// The VolumeBackups whose backups are still to be taken, by their namespace and their creation.
    under_way: Index<(String, Option<Timestamp>), BackupRequest>,
    pub(super) requests_by_repository: Index<String, BackupRequest>,
    pub(super) jobs_by_repository: Index<String, Job>,
    /// By the namespace of their volume.
    pub(super) jobs_by_namespace: Index<String, Job>,
    pub(super) stored_by_repository: Index<String, StoredBackup>,
    pub(super) to_erase_by_repository: Index<String, StoredBackup>,
    /// By their repository and their namespace.
    pub(super) stored_by_tenant: Index<(String, String), StoredBackup>,
}

impl View {
    pub(super) fn new(wiring: &mut Wiring, cluster: Arc<Cluster>, config: Arc<Config>) -> Self {
        let volumes = wiring.cache::<Volume>(Selection::all());
        let backups = &cluster.backups;
        Self {
            unfilled: volumes.index(|volume| volume.awaited.as_ref().map(|_| volume.claim.namespace.clone())),
            volumes,
            pods: wiring.cache(Selection::within(&config.namespace).labels(JOB_LABEL)),
            under_way: backups.requests.index(|request| {
                let created = request.creation_timestamp().map(|time| time.0);
                request.namespace().filter(|_| request.is_under_way()).map(|namespace| (namespace, created))
            }),
            requests_by_repository: backups.requests.index(|request| [request.spec.repository.clone()]),
            jobs_by_repository: backups.jobs.index(|job| [job.spec.repository.clone()]),
            jobs_by_namespace: backups.jobs.index(|job| job.spec.place().map(|(_, namespace)| namespace.clone())),
            stored_by_repository: backups.stored.index(|stored| [stored.spec.repository.clone()]),
            to_erase_by_repository: backups
                .stored
                .index(|stored| stored.spec.erase.then(|| stored.spec.repository.clone())),
            stored_by_tenant: backups
                .stored
                .index(|stored| [(stored.spec.repository.clone(), stored.spec.subject.namespace.clone())]),
            cluster,
            config,
        }
    }

    /// The namespace's VolumeBackups that may have a job. They are the oldest, so a later run starves no claim.
    pub(super) fn next_requests(&self, namespace: &String) -> Vec<Arc<BackupRequest>> {
        self.under_way.lowest(namespace, MOST_AT_ONCE)
    }

    pub(super) fn is_next(&self, request: &BackupRequest) -> bool {
        self.next_requests(&request.namespace().unwrap_or_default()).iter().any(|next| next.uid() == request.uid())
    }

    /// The version of the repository's Secret, or why no helper can start.
    pub(super) fn secret_version(&self, repository: &api::BackupRepository) -> Result<String, Problem> {
        let namespace = &self.config.namespace;
        let missing = |what: String| {
            Problem::new(reason::INVALID_SETTINGS, format!("{what} is not in namespace {namespace}"))
                .with_cure("create it")
        };
        if let Some(claim) = &repository.spec.claim
            && self.cluster.claims.get(&format!("{namespace}/{}", claim.name)).is_none()
        {
            return Err(missing(format!("claim {}", claim.name)));
        }
        let name = &repository.spec.secret_name;
        Ok(self.cluster.secret(name).ok_or_else(|| missing(format!("Secret {name}")))?.version.clone())
    }
}

/// A LocalVolume that has a claim.
#[derive(Debug, PartialEq)]
pub(super) struct Volume {
    pub(super) id: String,
    pub(super) node: NodeName,
    pub(super) location: Location,
    pub(super) filesystem: Filesystem,
    pub(super) is_committed: bool,
    pub(super) claim: ClaimRef,
    /// The backup that it is still to be filled from, and the name of the job for that.
    pub(super) awaited: Option<(BackupSource, String)>,
}

impl Cached for Volume {
    type Source = LocalVolume;

    fn from_source(volume: LocalVolume) -> Option<Self> {
        Some(Self {
            id: volume.name_any(),
            awaited: volume.awaited_backup().map(|backup| (backup.clone(), backup_job::name_for_restore(&volume))),
            is_committed: volume.spec.state == State::Committed,
            claim: volume.spec.claim?,
            node: volume.spec.node,
            location: volume.spec.location,
            filesystem: volume.spec.filesystem,
        })
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct JobPod {
    pub(super) revision: Revision,
    pub(super) secret_version: Option<String>,
    pub(super) terminating: bool,
    pub(super) state: PodState,
}

/// Each text is Kubernetes' own.
#[derive(Debug, PartialEq)]
pub(super) enum PodState {
    Starting(Option<String>),
    Running,
    Ended { words: String, ran_out_of_memory: bool },
}

impl Cached for JobPod {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let status = pod.status.clone().unwrap_or_default();
        let container = status.container_statuses.into_iter().flatten().find_map(|container| container.state);
        let container = container.unwrap_or_default();
        let state = match container.terminated {
            Some(end) => PodState::Ended {
                words: status.message.unwrap_or_else(|| format!("it exited with status {}", end.exit_code)),
                ran_out_of_memory: end.reason.as_deref() == Some("OOMKilled"),
            },
            None if has_ended(&pod) => {
                PodState::Ended { words: status.message.unwrap_or_default(), ran_out_of_memory: false }
            }
            None if container.running.is_some() => PodState::Running,
            None => {
                let unscheduled = status.conditions.into_iter().flatten().find(|found| found.type_ == "PodScheduled");
                PodState::Starting(
                    container.waiting.and_then(|waiting| waiting.message).or_else(|| unscheduled?.message),
                )
            }
        };
        Some(Self {
            revision: (&pod.metadata).into(),
            secret_version: pod.annotations().get(SECRET_VERSION).cloned(),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            state,
        })
    }
}

pub(super) fn created(object: &impl ResourceExt) -> Timestamp {
    object.creation_timestamp().map(|time| time.0).unwrap_or_default()
}
