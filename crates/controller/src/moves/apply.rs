//! Carries out a replacement's plan.

use api::{
    LocalVolume, Problem, VolumeReplacement,
    builtin::{claims_of, has_ended, has_started},
    local_volume::State,
    persistent_volume::Volume,
    volume_move::{Pods, reason::HELD_UP},
    volume_replacement::{Member, Stage},
};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, client::Revision};
use serde_json::{Value, json};

use super::{
    Moves, admission,
    plan::{Action, Seen, is_in_the_way},
};

pub(super) enum Setback {
    Api(ApiError),
    /// The action cannot be taken as things are.
    HeldUp(Problem),
}

impl From<ApiError> for Setback {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

fn has_claim_of(pod: &Pod, member: &Member) -> bool {
    let is_scheduled = pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some());
    is_scheduled && !has_ended(pod) && claims_of(pod).contains(&member.claim.key())
}

impl Moves {
    pub(super) async fn apply(&self, seen: &Seen, action: Action) -> Result<(), Setback> {
        let namespace = &seen.replacement.spec.request.namespace;
        let locals = self.client.all::<LocalVolume>();
        let volumes = self.client.all::<PersistentVolume>();
        let claims = self.client.within::<PersistentVolumeClaim>(namespace);
        let own_claims = self.client.within::<PersistentVolumeClaim>(&seen.own_namespace);
        match action {
            Action::Update(spec) => self.update(seen, spec).await?,
            Action::Delete => {
                self.client.all::<VolumeReplacement>().delete(&(&seen.replacement.metadata).into()).await?
            }
            Action::BeginStopping => self.begin_stopping(seen).await?,
            Action::CreateLocal(local) => drop(locals.create(&local).await?),
            Action::UpdateLocal(id, spec) => drop(locals.patch_regardless(&id, json!({"spec": spec})).await?),
            Action::EndImport(index) => self.end_import(seen, &seen.replacement.spec.volumes[index]).await?,
            Action::EraseOriginal(local) => {
                locals.patch(&local, json!({"spec": {"state": State::Erase}})).await?;
                tracing::info!(volume = local.name, "an original has expired");
            }
            Action::ForgetLocal(local) => locals.delete_regardless(&local).await?,
            Action::CreateVolume(volume) => drop(volumes.create(&volume).await?),
            Action::UpdateVolume(volume, patch) => drop(volumes.patch(&volume, patch).await?),
            Action::DeleteVolume(volume) => volumes.delete(&volume).await?,
            Action::CreateClaim(claim) => drop(own_claims.create(&claim).await?),
            Action::AnnotateClaim(claim, annotations) => {
                claims.patch(&claim, json!({"metadata": {"annotations": annotations}})).await?;
            }
            Action::MarkLost(claim) => drop(claims.set_status(&claim, json!({"phase": "Lost"})).await?),
            Action::DeleteStandInClaim(claim) => own_claims.delete_regardless(&claim).await?,
            Action::Evict(pod) => {
                let pod =
                    Revision { name: pod.identity.name.clone(), uid: pod.identity.uid.clone(), ..Default::default() };
                self.evict(namespace, &pod, false).await?;
            }
        }
        Ok(())
    }

    async fn update(&self, seen: &Seen, spec: Value) -> Result<(), ApiError> {
        let replacements = self.client.all::<VolumeReplacement>();
        replacements.patch(&(&seen.replacement.metadata).into(), json!({"spec": spec})).await.map(drop)
    }

    async fn evict(&self, namespace: &str, pod: &Revision, is_dry_run: bool) -> Result<(), Setback> {
        match self.client.within::<Pod>(namespace).evict(pod, is_dry_run).await {
            Err(error) if error.is_throttled() => {
                let problem = Problem::new(HELD_UP, error.to_string().trim_end_matches('.'));
                Err(Setback::HeldUp(
                    problem.with_cure("change the budget, which `kubectl get pdb` lists, or stop the pod yourself"),
                ))
            }
            Err(error) if !error.is_stale() => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn begin_stopping(&self, seen: &Seen) -> Result<(), Setback> {
        let Some(request) = &seen.request else { return Ok(()) };
        let mut members = seen.replacement.spec.volumes.clone();
        for (member, found) in members.iter_mut().zip(&seen.members) {
            let is_as_admitted = |volume: &&PersistentVolume| {
                let parsed = Volume::parse(volume);
                let is_bound = parsed.bound_claim().is_some_and(|claim| claim.uid.as_ref() == Some(&member.claim.uid));
                is_bound
                    && parsed.local_handle() == member.original.as_deref()
                    && volume.metadata.deletion_timestamp.is_none()
            };
            let Some(volume) = found.volume.as_ref().filter(is_as_admitted) else {
                let problem = Problem::new(
                    HELD_UP,
                    format!("claim {} no longer has the volume that was copied", member.claim.name),
                );
                return Err(Setback::HeldUp(problem.with_cure("delete this, and create it again")));
            };
            member.saved = Some(json!(volume).to_string());
        }

        let gathered = self.gather(request).await?;
        let is_staying = |pod: &&Pod| {
            pod.metadata.deletion_timestamp.is_none() && members.iter().any(|member| has_claim_of(pod, member))
        };
        let staying = Vec::from_iter(gathered.pods.iter().filter(is_staying));
        if request.pods == Pods::Wait && !staying.is_empty() {
            // Our cache is about to have that pod.
            return Ok(());
        }
        let changes_node = Some(&members[0].target.node) != request.status.source_node_name.as_ref();
        if changes_node || !staying.is_empty() {
            self.with_facts(request, &gathered, |facts| admission::check_again(facts, &members))
                .map_err(Setback::HeldUp)?;
        }
        if staying.len() > 1 {
            let budgets = self.client.within(request.namespace()).list(ListParams::default()).await?;
            admission::check_budgets(&budgets, &staying).map_err(Setback::HeldUp)?;
        }
        for pod in staying {
            self.evict(request.namespace(), &(&pod.metadata).into(), true).await?;
        }
        let stopped_at = MicroTime(Timestamp::now());
        Ok(self.update(seen, json!({"stage": Stage::Stopping, "stoppedAt": stopped_at, "volumes": members})).await?)
    }

    /// Nothing else keeps a pod from writing to another driver's volume.
    async fn end_import(&self, seen: &Seen, member: &Member) -> Result<(), ApiError> {
        let since = seen.replacement.spec.lost_at.as_ref().map(|time| time.0);
        let pods = self.client.within::<Pod>(&member.claim.namespace).list(ListParams::default()).await?;
        let may_write = |pod: &Pod| {
            has_claim_of(pod, member)
                && is_in_the_way(has_started(pod), pod.creation_timestamp().map(|time| time.0), since)
        };
        if !pods.iter().any(may_write) {
            let last = json!({"spec": {"transfer": {"last": true}}});
            self.client.all::<LocalVolume>().patch_regardless(&member.target.id, last).await?;
        }
        Ok(())
    }
}
