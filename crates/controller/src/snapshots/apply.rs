//! Carries out the plans for contents and for VolumeSnapshots. The caches propose each action; one that cannot be
//! undone is first confirmed by reading from the API server.

use std::time::Duration;

use api::{
    LocalSnapshot, Problem, VolumeId,
    local_volume::State,
    volume_snapshot::{
        BEING_DELETED, CLAIM_FINALIZER, CONTENT_FINALIZER, DeletionPolicy, VolumeSnapshot, VolumeSnapshotContent,
        VolumeSnapshotStatus,
    },
};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{CustomResourceExt, ResourceExt, api::ListParams};
use runtime::{
    ApiError,
    cache::Cached,
    events::{Notice, RECHECK},
};
use serde_json::json;

use super::{
    Job, Snapshots,
    contents::{Action, FAILED, error_for},
    stand_in::{STANDS_IN, Step},
};
use crate::cluster::{AnyClaim, Content, PendingClaim, Snapshot};

/// How soon to look again at what the API server has, and our cache does not have yet.
const CATCH_UP: Duration = Duration::from_secs(1);

impl Snapshots {
    pub(super) async fn apply(&self, id: &VolumeId, action: Action) -> Result<(), ApiError> {
        let locals = self.client.all::<LocalSnapshot>();
        match action {
            Action::Warn(about, problem) => {
                self.events.record(about, problem);
                self.queue.add_within(Job::Data(id.clone()), RECHECK);
            }
            Action::Inform(about, notice) => self.events.record(about, notice),
            Action::SetFinalizer(content, present) => self.set_finalizer(&content, present).await?,
            Action::ReleaseUntaken(content) => {
                if locals.get(id.as_str()).await?.is_none() {
                    self.set_finalizer(&content, false).await?;
                }
            }
            Action::SetStatus(content, status) => {
                self.client.all::<VolumeSnapshotContent>().set_status(&content.revision(), status).await?;
            }
            Action::Create(local) => drop(locals.create(&local).await?),
            Action::SetState(local, state) => self.set_state(&local, state).await?,
            Action::Erase(local, content) => self.erase(&local, &content).await?,
            Action::DeleteLocal(local) => locals.delete(&(&local.metadata).into()).await?,
        }
        Ok(())
    }

    async fn set_finalizer(&self, content: &Content, present: bool) -> Result<(), ApiError> {
        let contents = self.client.all::<VolumeSnapshotContent>();
        contents.set_finalizer(&content.revision(), content.finalizers(), CONTENT_FINALIZER, present).await.map(drop)
    }

    async fn set_state(&self, local: &LocalSnapshot, state: State) -> Result<(), ApiError> {
        let patch = json!({"spec": {"state": state}});
        self.client.all::<LocalSnapshot>().patch(&(&local.metadata).into(), patch).await.map(drop)
    }

    async fn erase(&self, local: &LocalSnapshot, content: &Content) -> Result<(), ApiError> {
        let live = self.client.all::<VolumeSnapshotContent>().get(&content.name_any()).await?;
        if live.is_none_or(|live| live.resource_version() != content.resource_version()) {
            return Ok(());
        }
        // Deleting a CRD deletes all its objects, and asks for no data to go. The CRD stays until they have gone.
        for name in [VolumeSnapshot::crd_name(), VolumeSnapshotContent::crd_name()] {
            let definition = self.client.all::<CustomResourceDefinition>().get(name).await?;
            if definition.is_none_or(|definition| definition.metadata.deletion_timestamp.is_some()) {
                tracing::warn!(
                    snapshot = local.name_any(),
                    "the CRD {name} is being deleted; the data stays, as an orphan"
                );
                return self.set_finalizer(content, false).await;
            }
        }
        self.set_state(local, State::Erase).await
    }

    pub(super) async fn take_step(&self, snapshot: &Snapshot, step: Step) -> Result<(), ApiError> {
        let snapshots = self.client.within::<VolumeSnapshot>(&snapshot.namespace().unwrap_or_default());
        let contents = self.client.all::<VolumeSnapshotContent>();
        if let Some(content) = step.gives_up()
            && self.is_awaited(snapshot, content).await?
        {
            return Ok(());
        }
        match step {
            Step::Prepare { class, finalizers } => {
                let mut patch =
                    json!({"metadata": {"annotations": {STANDS_IN: snapshot.uid()}, "finalizers": finalizers}});
                if let Some(class) = class {
                    patch["spec"] = json!({"volumeSnapshotClassName": class});
                }
                snapshots.patch(&snapshot.revision(), patch).await?;
            }
            Step::HoldClaim(claim) => self.hold_claim(&claim, true).await?,
            Step::CreateContent(content) => {
                let created = contents.create(&content).await;
                if let Some(error) = created.as_ref().err().filter(|error| !error.is_stale()) {
                    self.refuse(snapshot, Problem::new(FAILED, error.to_string())).await?;
                }
                created?;
            }
            Step::Bind(content) => {
                contents
                    .patch(&content.revision(), json!({"spec": {"volumeSnapshotRef": {"uid": snapshot.uid()}}}))
                    .await?;
            }
            Step::SetStatus(status) => {
                let has_become_ready = status.ready_to_use == Some(true) && !snapshot.is_ready();
                snapshots.set_status(&snapshot.revision(), status).await?;
                if has_become_ready {
                    self.events
                        .record(snapshot.reference(), Notice::normal("SnapshotReady", "the snapshot is ready to use"));
                }
            }
            Step::Refuse(problem) => self.refuse(snapshot, problem).await?,
            Step::AwaitClaim(name) => self.report_wait(snapshot, &name),
            Step::Mark(content) => {
                contents
                    .patch(&content.revision(), json!({"metadata": {"annotations": {BEING_DELETED: "yes"}}}))
                    .await?;
            }
            Step::DeleteContent(content) => {
                // After its content has gone, nothing else says that the snapshot is our driver's.
                if !super::stand_in::is_taken_up(snapshot) {
                    snapshots
                        .patch(&snapshot.revision(), json!({"metadata": {"annotations": {STANDS_IN: snapshot.uid()}}}))
                        .await?;
                }
                contents.delete(&content.revision()).await?;
            }
            Step::Release { finalizers, .. } => {
                // The content that we have just created may not be in the cache yet.
                let live = contents.get(&snapshot.content_name()).await?.filter(|live| live.is_bound_to(snapshot));
                let is_retained = |live: VolumeSnapshotContent| {
                    live.spec.deletion_policy == DeletionPolicy::Retain
                        && live.annotations().contains_key(BEING_DELETED)
                };
                if live.is_none_or(is_retained) {
                    snapshots.patch(&snapshot.revision(), json!({"metadata": {"finalizers": finalizers}})).await?;
                } else {
                    self.queue.add_within(Job::Snapshot(snapshot.key()), CATCH_UP);
                }
            }
        }
        Ok(())
    }

    fn report_wait(&self, snapshot: &Snapshot, claim: &str) {
        let message = format!("the snapshot stays until claim {claim} has its data, or is deleted");
        self.events.record(snapshot.reference(), Notice::normal("SnapshotDeletePending", message));
    }

    /// Claims have a watch of their own, so one that was made just before the deletion may not be in the cache yet.
    async fn is_awaited(&self, snapshot: &Snapshot, content: &Content) -> Result<bool, ApiError> {
        let claims = self.client.within::<PersistentVolumeClaim>(&snapshot.namespace().unwrap_or_default());
        let live = claims.list(ListParams::default()).await?;
        let pending = Vec::from_iter(live.into_iter().filter_map(PendingClaim::from_source));
        let Some(claim) = super::stand_in::waiting_among(&pending, snapshot, content) else { return Ok(false) };
        self.report_wait(snapshot, &claim);
        self.queue.add_within(Job::Snapshot(snapshot.key()), CATCH_UP);
        Ok(true)
    }

    /// A snapshot-controller has its own words for the same problem, so only an error of our own is replaced.
    async fn refuse(&self, snapshot: &Snapshot, problem: Problem) -> Result<(), ApiError> {
        let key = snapshot.key();
        self.events.record(snapshot.reference(), problem.clone());
        self.queue.add_within(Job::Snapshot(key.clone()), RECHECK);
        let message = problem.to_string();
        let last = self.memory.lock().refusals.get(&key).cloned();
        if snapshot.error().is_some_and(|stored| stored == message || Some(stored) != last.as_deref()) {
            return Ok(());
        }
        let error = Some(error_for(&problem, None, Timestamp::now()));
        let status =
            VolumeSnapshotStatus { ready_to_use: Some(false), error, ..snapshot.status.clone().unwrap_or_default() };
        self.client
            .within::<VolumeSnapshot>(&snapshot.namespace().unwrap_or_default())
            .set_status(&snapshot.revision(), status)
            .await?;
        self.memory.lock().refusals.insert(key, message);
        Ok(())
    }

    pub(super) async fn hold_claim(&self, claim: &AnyClaim, present: bool) -> Result<(), ApiError> {
        let claims = self.client.within::<PersistentVolumeClaim>(&claim.namespace);
        claims.set_finalizer(&claim.revision, &claim.finalizers, CLAIM_FINALIZER, present).await.map(drop)
    }
}
