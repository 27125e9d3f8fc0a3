//! Carries out a volume's plan. The caches propose each action; one that cannot be undone is first confirmed
//! by reading from the API server.

use std::sync::Arc;

use api::{
    LocalVolume, Problem, VolumeId,
    attributes::Attributes,
    builtin::SELECTED_NODE,
    local_volume::{ClaimRef, LocalVolumeSpec, PENDING, State},
    orphan::ORDER,
    persistent_volume::FINALIZER,
};
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimCondition, PersistentVolumeSpec},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::ResourceExt;
use runtime::{
    ApiError,
    client::Revision,
    events::{Notice, RECHECK},
};
use serde_json::{Value, json};

use super::{
    Volumes,
    objects::{GrowingClaim, Local, LocalPv, PendingSettings, is_about_resizing},
    plan::{Action, Job, Resize, Update},
    provision::FAILED,
};
use crate::cluster::PendingClaim;

const INFEASIBLE: &str = "ControllerResizeInfeasible";

impl Volumes {
    pub(super) async fn apply(&self, id: &VolumeId, actions: Vec<Action>) -> Result<(), ApiError> {
        // The memory has changed already, so the jobs that depend on it must run even if a call fails.
        let (wakes, others): (Vec<_>, Vec<_>) =
            actions.into_iter().partition(|action| matches!(action, Action::Wake(..)));
        for action in wakes.into_iter().chain(others) {
            self.apply_one(id, action).await?;
        }
        Ok(())
    }

    async fn apply_one(&self, id: &VolumeId, action: Action) -> Result<(), ApiError> {
        match action {
            Action::Warn(about, problem) => {
                self.events.record(about, problem);
                self.queue.add_within(Job::Volume(id.clone()), RECHECK);
            }
            Action::Inform(about, notice) => self.events.record(about, notice),
            Action::Wake(job, delay) => self.queue.add_within(job, delay),
            Action::Create(local) => self.create(&local).await?,
            Action::Update(local, update) => {
                self.client.all::<LocalVolume>().patch(&local.revision(), patch_for(update)).await?;
            }
            Action::Unselect(claim) => self.unselect(&claim).await?,
            Action::Commit(local) => self.publish(&self.set_state(&local, State::Committed).await?).await?,
            Action::Publish(local) => self.resume_publishing(&local).await?,
            Action::Rebuild(pv) => self.rebuild(&pv).await?,
            Action::Abandon(local) => self.abandon(&local).await?,
            Action::Erase(local, pvs) => self.erase(&local, &pvs).await?,
            Action::Forget { local, seen_pvs } => self.forget(&local, seen_pvs).await?,
            Action::GiveUp(local) => {
                let node = &local.spec.node;
                tracing::warn!(volume = %id, %node, "giving up on a volume of a departed node; its data is still on that disk");
            }
            Action::DeleteLocal(local) => self.client.all::<LocalVolume>().delete(&local.revision()).await?,
            Action::DeletePv(pv) => self.delete_pv(&pv).await?,
            Action::SetFinalizer(pv, present) => drop(self.set_finalizer(&pv, present).await?),
            Action::SetPvSize(pv, size) => {
                let patch = json!({"spec": {"capacity": {"storage": size}}});
                self.client.all::<PersistentVolume>().patch(&pv.revision, patch).await?;
            }
            Action::SetResizeStatus(claim, resize) => self.set_resize_status(&claim, resize).await?,
        }
        Ok(())
    }

    async fn unselect(&self, claim: &PendingClaim) -> Result<(), ApiError> {
        let patch = json!({"metadata": {"annotations": {SELECTED_NODE: null}}});
        self.client.within::<PersistentVolumeClaim>(&claim.namespace).patch(&claim.revision, patch).await.map(drop)
    }

    async fn set_resize_status(&self, claim: &GrowingClaim, resize: Resize) -> Result<(), ApiError> {
        let claims = self.client.within::<PersistentVolumeClaim>(&claim.namespace);
        let mut status = resize_status(claim, resize);
        match claims.set_status(&claim.revision, &status).await {
            // That is its name in Kubernetes 1.30, which checks it where RecoverVolumeExpansionFailure is on.
            Err(error) if error.is_invalid() && status["allocatedResourceStatuses"]["storage"] == INFEASIBLE => {
                status["allocatedResourceStatuses"]["storage"] = "ControllerResizeFailed".into();
                claims.set_status(&claim.revision, &status).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    async fn create(&self, local: &LocalVolume) -> Result<(), ApiError> {
        let created = self.client.all().create(local).await;
        if let Err(error) = &created
            && !error.is_stale()
        {
            self.tell_claim(local, Problem::new(FAILED, error.to_string()).into());
        }
        created.map(drop)
    }

    fn tell_claim(&self, local: &LocalVolume, notice: Notice) {
        if let Some(claim) = &local.spec.claim {
            self.events.record(claim.reference(), notice);
        }
    }

    async fn set_state(&self, local: &Local, state: State) -> Result<LocalVolume, ApiError> {
        self.client.all().patch(&local.revision(), json!({"spec": {"state": state}})).await
    }

    async fn read_pv(&self, name: &str) -> Result<Option<LocalPv>, ApiError> {
        let live = self.client.all::<PersistentVolume>().get(name).await?;
        Ok(live.and_then(|live| self.view.pvs.view_of(live)))
    }

    /// Whether the API server has the PersistentVolume that is made for this volume. After a move, that has the name
    /// of the volume before it.
    async fn has_live_pv(&self, local: &Local) -> Result<bool, ApiError> {
        let name = local.spec.claim.as_ref().and_then(|claim| claim.volume_name.as_deref());
        Ok(self.read_pv(name.unwrap_or(local.id.as_str())).await?.is_some_and(|live| live.id == local.id))
    }

    async fn resume_publishing(&self, local: &Local) -> Result<(), ApiError> {
        // The cache may be behind, and a PersistentVolume that was deleted must not come back.
        match self.client.all::<LocalVolume>().get(local.id.as_str()).await? {
            Some(live) if live.spec.state == State::Committed => self.publish(&live).await,
            _ => Ok(()),
        }
    }

    async fn publish(&self, local: &LocalVolume) -> Result<(), ApiError> {
        let Some(settings) = PendingSettings::of(local) else { return Ok(()) };
        match self.client.all().create(&persistent_volume(local, settings)).await {
            Ok(_) => {
                let LocalVolumeSpec { size, pool, node, source, .. } = &local.spec;
                let what = if source.is_some() { "copy" } else { "volume" };
                let message = format!("made a {what} of {size} in pool {pool} on node {node}");
                self.tell_claim(local, Notice::normal("ProvisioningSucceeded", message));
            }
            // An earlier run has created it.
            Err(error) if error.is_stale() => {}
            Err(error) => {
                self.tell_claim(local, Problem::new(FAILED, error.to_string()).into());
                return Err(error);
            }
        }
        let no_longer_pending = json!({"metadata": {"annotations": {PENDING: null}}});
        self.client.all::<LocalVolume>().patch_regardless(&local.name_any(), no_longer_pending).await.map(drop)
    }

    async fn rebuild(&self, pv: &LocalPv) -> Result<(), ApiError> {
        // After an erasure, the caches can lose the LocalVolume before they lose the PersistentVolume.
        let live = self.read_pv(&pv.revision.name).await?.filter(|live| live == pv);
        if let Some(spec) = live.and_then(|live| live.to_spec()) {
            self.client.all().create(&LocalVolume::labelled(pv.id.as_str(), spec)).await?;
            tracing::info!(volume = %pv.id, "rebuilt a LocalVolume from its PersistentVolume");
        }
        Ok(())
    }

    async fn abandon(&self, local: &Local) -> Result<(), ApiError> {
        // If the cache is behind, the volume may have a PersistentVolume, and so hold data.
        if !self.has_live_pv(local).await? {
            self.set_state(local, State::Erase).await?;
        }
        Ok(())
    }

    async fn erase(&self, local: &Local, pvs: &[Arc<LocalPv>]) -> Result<(), ApiError> {
        for pv in pvs {
            let live = self.read_pv(&pv.revision.name).await?;
            if !live.is_some_and(|live| live.revision.uid == pv.revision.uid && live.asks_for_erasure()) {
                return Ok(());
            }
        }
        // Another PersistentVolume with this handle may have appeared while we were reading.
        if self.view.pvs_by_handle.get(&local.id).len() == pvs.len() {
            self.set_state(local, State::Erase).await?;
        }
        Ok(())
    }

    async fn forget(&self, local: &Local, seen_pvs: usize) -> Result<(), ApiError> {
        // The PersistentVolume that we have just created may not be in the cache yet.
        if seen_pvs == 0 && self.has_live_pv(local).await? {
            return Ok(());
        }
        self.client.all::<LocalVolume>().delete(&local.revision()).await?;
        let LocalVolumeSpec { node, location, .. } = &local.spec;
        tracing::info!(volume = %local.id, %node, %location, "no PersistentVolume claims this storage; what is there stays, as an orphan");
        Ok(())
    }

    /// The finalizer goes first: after a crash in between, the object is still there and still asks for this.
    async fn delete_pv(&self, pv: &LocalPv) -> Result<(), ApiError> {
        let revision = if pv.has_finalizer() { self.set_finalizer(pv, false).await? } else { pv.revision.clone() };
        if pv.terminating { Ok(()) } else { self.client.all::<PersistentVolume>().delete(&revision).await }
    }

    async fn set_finalizer(&self, pv: &LocalPv, present: bool) -> Result<Revision, ApiError> {
        let pvs = self.client.all::<PersistentVolume>();
        let changed = pvs.set_finalizer(&pv.revision, &pv.finalizers, FINALIZER, present).await?;
        Ok((&changed.metadata).into())
    }
}

fn patch_for(update: Update) -> Value {
    match update {
        Update::Location(location) => json!({"spec": {"location": location}}),
        Update::Size(size) => json!({"spec": {"size": size}}),
        Update::Adopt => json!({"metadata": {"annotations": {PENDING: null}}, "spec": {"state": State::Committed}}),
        Update::Use { claim, mounted, read_only } => {
            // A merge patch would keep an earlier name.
            let name = claim.as_ref().and_then(|claim| claim.volume_name.clone());
            let mut claim = json!(claim);
            if claim.is_object() {
                claim["volumeName"] = name.into();
            }
            json!({"spec": {"claim": claim, "mounted": mounted, "readOnly": read_only}})
        }
    }
}

/// The claim's status, with the names that Kubernetes' own resizer uses.
fn resize_status(claim: &GrowingClaim, resize: Resize) -> Value {
    let mut conditions = claim.conditions.clone();
    conditions.retain(|condition| !is_about_resizing(condition));
    let (kind, state, message) = match resize {
        Resize::InProgress => ("Resizing", "ControllerResizeInProgress", None),
        Resize::Failed(problem) => ("ControllerResizeError", INFEASIBLE, Some(problem.to_string())),
        Resize::Done { size, charged } => {
            // Kubelet grows a volume to this figure, again and again if that is less than the volume has.
            // Without the field, quota charges the request.
            let allocated = (charged == size).then(|| json!({"storage": size}));
            return json!({"capacity": {"storage": size}, "allocatedResources": allocated,
                "allocatedResourceStatuses": null, "conditions": conditions});
        }
    };
    conditions.push(PersistentVolumeClaimCondition {
        type_: kind.into(),
        status: "True".into(),
        message,
        last_transition_time: Some(Time(jiff::Timestamp::now())),
        ..Default::default()
    });
    // Quota counts `allocatedResources`, so that field follows a request that was lowered.
    json!({"allocatedResources": {"storage": claim.requested}, "allocatedResourceStatuses": {"storage": state},
        "conditions": conditions})
}

fn persistent_volume(local: &LocalVolume, settings: PendingSettings) -> PersistentVolume {
    let LocalVolumeSpec { node, pool, location, size, filesystem, claim, .. } = local.spec.clone();
    let settings = PersistentVolumeSpec {
        access_modes: Some(settings.access_modes),
        claim_ref: claim.as_ref().map(ClaimRef::reference),
        mount_options: settings.mount_options,
        persistent_volume_reclaim_policy: settings.reclaim_policy,
        storage_class_name: claim.map(|claim| claim.storage_class_name),
        ..Default::default()
    };
    let attributes = Attributes { node, pool, location };
    let mut volume = api::persistent_volume::new(&local.name_any(), &attributes, size, filesystem, settings);
    volume.annotations_mut().extend(local.uid().map(|uid| (ORDER.into(), uid)));
    // Under Retain too, until the LocalVolume has lost its annotation `PENDING`.
    volume.metadata.finalizers = Some(vec![FINALIZER.into()]);
    volume
}

#[cfg(test)]
mod tests {
    use runtime::Cached;

    use super::*;

    #[test]
    fn a_persistent_volume_holds_enough_to_rebuild_its_local_volume() {
        for mode in ["ReadWriteOnce", "ReadWriteMany"] {
            let claim =
                json!({"namespace": "n", "name": "c", "uid": "1", "storageClassName": "class", "accessModes": [mode]});
            let spec = json!({"state": "Committed", "node": "n1", "pool": "p", "location": {"directory": "/p"},
                "size": "300Mi", "filesystem": "xfs", "claim": claim});
            let local = LocalVolume::labelled("pvc-1", serde_json::from_value(spec).unwrap());
            let settings =
                PendingSettings { access_modes: vec![mode.into()], reclaim_policy: None, mount_options: None };
            let pv = LocalPv::from_source(persistent_volume(&local, settings)).unwrap();
            assert_eq!(pv.to_spec(), Some(local.spec));
        }
    }
}
