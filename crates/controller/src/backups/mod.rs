//! Backups. All work on a repository is a BackupJob: `requests` makes those of VolumeBackups and of volumes that are
//! restored, `repositories` those that look after a repository, and `dispatch` gives each its turn and its `pod`.
//! This module only carries their plans out.

mod dispatch;
mod metrics;
mod pod;
mod repositories;
mod requests;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod view;

use std::{collections::HashMap, sync::Arc, time::Duration};

use api::{
    BackupJob, BackupRepository, StoredBackup, VolumeBackup,
    backup_job::{BackupJobStatus, Phase},
    backup_repository::MAINTENANCE_FAILED,
    condition::Verdict,
};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{ObjectReference, Pod},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{CustomResourceExt, Resource, ResourceExt};
use parking_lot::Mutex;
use runtime::{
    ApiError, Client, Queue,
    events::{Notice, Recorder},
};
use serde_json::json;

use self::view::{Job, View};
use crate::{
    feature::{Feature, PARALLEL_JOBS, Setup, UNHURRIED},
    helpers::pod::SECRET_VERSION,
    metrics::Metric,
};

/// While anything waits for a time to pass, or for something that no watch tells of.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
const CACHE_POLL: Duration = Duration::from_millis(5);
const CACHE_POLLS: u32 = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Key {
    /// A VolumeBackup's.
    Request(String),
    /// Give the namespace's volumes their restores, and end the jobs that nothing wants.
    Namespace(String),
    Repository(String),
    Dispatch,
}

pub(crate) struct Backups {
    view: View,
    /// Why the API server has refused a job's pod, by the job's name.
    refusals: Mutex<HashMap<String, String>>,
    client: Client,
    events: Arc<Recorder>,
    queue: Queue<Key>,
}

impl Feature for Backups {
    const METRICS: &'static [Metric<Self>] = metrics::METRICS;

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![BackupRepository::crd(), VolumeBackup::crd(), StoredBackup::crd(), BackupJob::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let backups = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone(), setup.config.clone()),
            refusals: Mutex::default(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            queue: Queue::default(),
        });
        backups.listen();
        setup.wiring.jobs(&backups, &backups.queue, PARALLEL_JOBS, Self::run);
        backups
    }
}

fn reference(object: &impl Resource<DynamicType = ()>) -> ObjectReference {
    ObjectReference { resource_version: None, ..object.object_ref(&()) }
}

impl Backups {
    fn listen(self: &Arc<Self>) {
        let cluster = &self.view.cluster;
        let shared = &cluster.backups;
        shared.requests.on_change(self, |backups, request| {
            backups.queue.add(Key::Request(request.key()));
            backups.wake_namespace(request.namespace().unwrap_or_default());
        });
        shared.jobs.on_change(self, |backups, job| {
            backups.queue.add(Key::Dispatch);
            if let Some(order) = &job.spec.backup {
                backups.queue.add(Key::Request(format!("{}/{}", order.subject.namespace, order.subject.backup_name)));
            }
            match job.spec.place() {
                Some((_, namespace)) => backups.wake_namespace(namespace.clone()),
                None => backups.queue.add(Key::Repository(job.spec.repository.clone())),
            }
        });
        shared.stored.on_change(self, |backups, stored| {
            backups.queue.add_within(Key::Repository(stored.spec.repository.clone()), UNHURRIED);
            for request in backups.view.cluster.backups.requests_by_stored.get(&stored.name_any()) {
                backups.queue.add(Key::Request(request.key()));
            }
        });
        shared.repositories.on_change(self, |backups, repository| {
            backups.queue.add(Key::Repository(repository.name_any()));
            backups.queue.add(Key::Dispatch);
            backups.wake_requests_of(&repository.name_any());
        });
        cluster.namespaces.on_change(self, |backups, _| {
            for repository in backups.view.cluster.backups.repositories.all() {
                backups.wake_requests_of(&repository.name_any());
            }
        });
        cluster.secrets.on_change(self, |backups, secret| {
            let all = backups.view.cluster.backups.repositories.all();
            for repository in all.iter().filter(|repository| repository.spec.secret_name == secret.name) {
                backups.queue.add(Key::Repository(repository.name_any()));
                backups.queue.add(Key::Dispatch);
            }
        });
        self.view.volumes.on_change(self, |backups, volume| {
            if volume.awaited.is_some() {
                backups.queue.add(Key::Namespace(volume.claim.namespace.clone()));
            }
        });
        self.view.pods.on_change(self, |backups, _| backups.queue.add(Key::Dispatch));
    }

    fn wake_namespace(&self, namespace: String) {
        for request in self.view.next_requests(&namespace) {
            self.queue.add(Key::Request(request.key()));
        }
        self.queue.add(Key::Namespace(namespace));
    }

    fn wake_requests_of(&self, repository: &String) {
        for request in self.view.requests_by_repository.get(repository) {
            let delay = if request.is_under_way() { Duration::ZERO } else { UNHURRIED };
            self.queue.add_within(Key::Request(request.key()), delay);
        }
    }

    async fn run(self: Arc<Self>, key: Key) -> Result<(), ApiError> {
        match key {
            Key::Request(key) => self.reconcile_request(&key).await,
            Key::Namespace(namespace) => self.apply(requests::plan_namespace(&self.view, &namespace)).await,
            Key::Repository(name) => self.reconcile_repository(&name).await,
            Key::Dispatch => self.dispatch().await,
        }
    }

    async fn apply(&self, actions: Vec<requests::Action>) -> Result<(), ApiError> {
        let jobs = self.client.all::<BackupJob>();
        for action in actions {
            match action {
                requests::Action::CreateJob(job) => drop(jobs.create(&job).await?),
                requests::Action::DeleteJob(job) => jobs.delete(&(&job.metadata).into()).await?,
                requests::Action::Erase(name) => {
                    self.client.all::<StoredBackup>().patch_regardless(&name, json!({"spec": {"erase": true}})).await?;
                }
            }
        }
        Ok(())
    }

    async fn reconcile_request(&self, key: &str) -> Result<(), ApiError> {
        let Some(request) = self.view.cluster.backups.requests.get(key) else { return Ok(()) };
        let namespace = request.namespace().unwrap_or_default();
        let requests::Plan { actions, mut status, verdict } = requests::plan(&self.view, &request, Timestamp::now());
        if self.view.is_next(&request) {
            self.queue.add_within(Key::Request(key.into()), LOOK_AGAIN);
        }
        status.conditions = verdict.into_conditions(request.metadata.generation, request.conditions());
        // First, so that a request which has changed since the cache saw it gets no job.
        if request.status.as_ref() != Some(&status) {
            let written: VolumeBackup =
                self.client.within(&namespace).set_status(&(&request.metadata).into(), &status).await?;
            if request.is_under_way() && status.phase == Phase::Succeeded {
                let message = format!("backup {} is in repository {}", written.backup_id(), written.spec.repository);
                self.events.record(reference(&written), Notice::normal("BackupSucceeded", message));
            } else if let Some(failure) = written.failure().filter(|_| request.is_under_way()) {
                self.events.record(reference(&written), failure.with_reason("BackupFailed"));
            }
        }
        self.apply(actions).await
    }

    async fn reconcile_repository(&self, name: &String) -> Result<(), ApiError> {
        let jobs = self.client.all::<BackupJob>();
        let Some(repository) = self.view.cluster.backups.repositories.get(name) else {
            let own = self.view.jobs_by_repository.get(name).into_iter().filter(|job| job.spec.place().is_none());
            return self
                .apply(own.filter(|job| job.phase().has_ended()).map(requests::Action::DeleteJob).collect())
                .await;
        };
        self.queue.add_within(Key::Repository(name.clone()), repositories::LOOK_AGAIN);
        let repositories::Plan { create, delete, mut status, verdict, failed_maintenance } =
            repositories::plan(&self.view, &repository, Timestamp::now());
        let generation = repository.metadata.generation;
        status.conditions = verdict.into_conditions(generation, repository.conditions());
        let holds = failed_maintenance.map(|problem| Verdict { ready: Some(true), ..problem.into() });
        status
            .conditions
            .extend(holds.map(|holds| holds.into_condition(MAINTENANCE_FAILED, generation, repository.conditions())));
        if repository.status.as_ref() != Some(&status) {
            let written: BackupRepository =
                self.client.all().set_status(&(&repository.metadata).into(), status).await?;
            for problem in written.fault().into_iter().chain(written.failed_maintenance()) {
                self.events.record(reference(&written), problem);
            }
        }
        for job in create {
            jobs.create(&job).await?;
        }
        self.apply(delete.into_iter().map(requests::Action::DeleteJob).collect()).await
    }

    /// One job's trouble must not hold up the others, so every action is tried.
    async fn dispatch(&self) -> Result<(), ApiError> {
        let jobs = &self.view.cluster.backups.jobs;
        if jobs.all().iter().any(|job| !job.phase().has_ended()) {
            self.queue.add_within(Key::Dispatch, LOOK_AGAIN);
        }
        let refusals = std::mem::take(&mut *self.refusals.lock());
        let pods = self.client.within::<Pod>(&self.view.config.namespace);
        for action in dispatch::plan(&self.view, &refusals, Timestamp::now()) {
            let outcome = match action {
                dispatch::Action::Report(job, status, problem) => self.report(&job, *status, problem.into()).await,
                dispatch::Action::CreatePod(job) => {
                    if let Err(refusal) = self.create_pod(&job).await {
                        self.refusals.lock().insert(job.name_any(), refusal);
                    }
                    Ok(())
                }
                dispatch::Action::DeletePod(pod) => pods.delete_regardless(&pod).await,
                dispatch::Action::AnnounceSecret { pod, version } => pods
                    .patch_regardless(&pod, json!({"metadata": {"annotations": {SECRET_VERSION: version}}}))
                    .await
                    .map(drop),
            };
            if let Err(error) = outcome
                && !error.is_stale()
            {
                tracing::warn!(%error, "a BackupJob has not moved on");
                self.queue.add_within(Key::Dispatch, LOOK_AGAIN);
            }
        }
        Ok(())
    }

    async fn report(&self, job: &Job, mut status: BackupJobStatus, verdict: Verdict) -> Result<(), ApiError> {
        status.conditions = verdict.into_conditions(job.metadata.generation, job.conditions());
        self.client.all::<BackupJob>().set_status(&(&job.metadata).into(), &status).await?;
        // The next plan counts the turns, so it must see this one.
        let cached = || self.view.cluster.backups.jobs.get(&job.name_any());
        let is_behind =
            || status.phase != job.phase() && cached().is_some_and(|cached| cached.metadata == job.metadata);
        for _ in (0..CACHE_POLLS).take_while(|_| is_behind()) {
            tokio::time::sleep(CACHE_POLL).await;
        }
        Ok(())
    }

    async fn create_pod(&self, job: &Job) -> Result<(), String> {
        let Some(repository) = self.view.cluster.backups.repositories.get(&job.spec.repository) else { return Ok(()) };
        let pod = pod::build(&self.view, job, &repository)
            .map_err(|error| format!("the pod template is not valid: {error}"))?;
        self.client.within(&self.view.config.namespace).ensure_created(&pod).await.map_err(|error| error.to_string())
    }
}
