//! What one snapshot's contents and its LocalSnapshot need next: the work of Kubernetes' snapshotter sidecar.
//! Several contents can have one handle. The data is erased only when the last of them is deleted under `Delete`.

use std::{sync::Arc, time::Duration};

use api::{
    Explain, LocalSnapshot, Problem, VolumeId,
    local_snapshot::{Handle, LocalSnapshotSpec, Method, Origin},
    local_volume::{Location, Source, State, reason},
    parameters::SnapshotParameters,
    problem::LIMIT_EXCEEDED,
    volume_snapshot::{CONTENT_FINALIZER, DeletionPolicy, SnapshotError, VolumeSnapshotContentStatus},
};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use runtime::{cache::Whole, events::Notice};

use super::view::View;
use crate::cluster::{Content, Outage};

/// The reasons that Kubernetes' own sidecar gives.
pub(super) const FAILED: &str = "SnapshotCreationFailed";
const NOT_DELETED: &str = "SnapshotDeleteError";
/// Of one volume. The rules of a schedule keep at most 200.
const MOST_SNAPSHOTS: usize = 250;
/// An agent that restarts is back well within this.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

type Local = Arc<Whole<LocalSnapshot>>;

#[derive(Debug)]
pub(super) enum Action {
    /// Report a problem that lasts until someone acts.
    Warn(ObjectReference, Problem),
    Inform(ObjectReference, Notice),
    SetFinalizer(Arc<Content>, bool),
    /// Remove the finalizer, if the API server confirms that nothing was asked of a node.
    ReleaseUntaken(Arc<Content>),
    SetStatus(Arc<Content>, VolumeSnapshotContentStatus),
    Create(Box<LocalSnapshot>),
    SetState(Local, State),
    /// Set `Erase`, if the API server confirms that this content asks for it.
    Erase(Local, Arc<Content>),
    /// What is on the disk stays, as an orphan.
    DeleteLocal(Local),
}

/// `waited` is how long the snapshot's node has been as it is now.
pub(super) fn plan(view: &View, id: &VolumeId, waited: Duration, now: Timestamp) -> Vec<Action> {
    let local = view.cluster.snapshots.locals.get(id.as_str());
    let mut contents = view.cluster.snapshots.contents_by_id.get(id);
    contents.retain(|content| !content.is_terminating() || has_finalizer(content));
    if let Some(content) = contents.iter().find(|content| !has_finalizer(content)) {
        return vec![Action::SetFinalizer(content.clone(), true)];
    }
    let mut plan = Plan { view, id, waited, now, actions: Vec::new() };
    let is_about_it = |content: &Arc<Content>| {
        let is_readable = content.handle_text().is_none() || content.handle().is_some();
        is_readable && local.as_ref().is_none_or(|local| content.finds(local))
    };
    let (contents, strays): (Vec<_>, Vec<_>) = contents.into_iter().partition(is_about_it);
    for content in strays {
        plan.refuse_stray(content);
    }
    let (deleted, live): (Vec<_>, Vec<_>) = contents.into_iter().partition(|content| may_go(view, content));
    let (erasing, retaining): (Vec<_>, Vec<_>) =
        deleted.into_iter().partition(|content| content.spec.deletion_policy == DeletionPolicy::Delete);
    match local {
        None => plan.without_local(&live, &erasing, &retaining),
        Some(local) if local.spec.state == State::Erase => plan.while_erasing(local, &live, &erasing, &retaining),
        Some(local) => plan.with_local(local, &live, &erasing, &retaining),
    }
    plan.actions
}

fn has_finalizer(content: &Content) -> bool {
    content.finalizers().iter().any(|finalizer| finalizer == CONTENT_FINALIZER)
}

/// A content that is deleted stays while its VolumeSnapshot may still need it.
fn may_go(view: &View, content: &Content) -> bool {
    let snapshot = view.cluster.snapshots.objects.get(&content.snapshot_key());
    content.is_terminating() && (content.is_marked() || snapshot.is_none_or(|snapshot| !content.is_bound_to(&snapshot)))
}

fn last_deletion(contents: &[Arc<Content>]) -> Option<Timestamp> {
    contents.iter().filter_map(|content| Some(content.metadata.deletion_timestamp.as_ref()?.0)).max()
}

struct Plan<'a> {
    view: &'a View,
    id: &'a VolumeId,
    waited: Duration,
    now: Timestamp,
    actions: Vec<Action>,
}

impl Plan<'_> {
    fn release(&mut self, contents: &[Arc<Content>]) {
        self.actions.extend(contents.iter().map(|content| Action::SetFinalizer(content.clone(), false)));
    }

    /// Its handle finds nothing, so deleting it erases nothing.
    fn refuse_stray(&mut self, content: Arc<Content>) {
        if may_go(self.view, &content) {
            return self.release(&[content]);
        }
        let cause = match content.handle_text().unwrap_or_default().parse::<Handle>() {
            Err(invalid) => invalid.to_string(),
            Ok(_) => "another content has this snapshot in another place".into(),
        };
        self.fail(&content, Problem::new(FAILED, cause).with_cure("create the content again with the right handle"));
    }

    fn without_local(&mut self, live: &[Arc<Content>], erasing: &[Arc<Content>], retaining: &[Arc<Content>]) {
        self.release(retaining);
        if let Some((content, handle)) =
            live.iter().chain(erasing).find_map(|content| Some((content, content.handle()?)))
        {
            let Handle { node, location, .. } = handle;
            let origin = Some(origin_of(content, String::new()));
            let spec = LocalSnapshotSpec { state: State::Committed, node, location, source: None, origin };
            return self.actions.push(Action::Create(Box::new(LocalSnapshot::labelled(self.id, spec))));
        }
        self.actions.extend(erasing.iter().cloned().map(Action::ReleaseUntaken));
        for content in live {
            match self.admit(content) {
                Ok(spec) => self.actions.push(Action::Create(Box::new(LocalSnapshot::labelled(self.id, spec)))),
                Err(problem) => self.fail(content, problem),
            }
        }
    }

    fn admit(&self, content: &Content) -> Result<LocalSnapshotSpec, Problem> {
        let refusal = |cause: String, cure: &str| Problem::new(FAILED, cause).with_cure(cure);
        let class_name = content.spec.volume_snapshot_class_name.as_deref().unwrap_or_default();
        let class = self.view.classes.get(class_name);
        let class =
            class.ok_or_else(|| refusal(format!("VolumeSnapshotClass {class_name:?} does not exist"), "create it"))?;
        let parameters = SnapshotParameters::parse(&class.parameters)
            .map_err(|error| refusal(format!("VolumeSnapshotClass {class_name}: {error}"), "correct the class"))?;
        let handle = content.spec.source.volume_handle.as_deref().unwrap_or_default();
        let volume = self.view.volumes.get(handle);
        let volume = volume
            .filter(|volume| volume.state == State::Committed && !matches!(volume.location, Location::HostPath(_)));
        let volume = volume.ok_or_else(|| {
            refusal(
                format!("{handle:?} is not a local volume of Mountwright's"),
                "use the snapshots of the volume's own storage",
            )
        })?;
        let origin = origin_of(content, volume.claim_name.clone());
        if !self.view.cluster.may_use_pool(&origin.namespace, &volume.pool) {
            let cause = format!("namespace {} may not use StoragePool {}", origin.namespace, volume.pool);
            return Err(refusal(cause, "label the namespace to match the pool's allowedNamespaces"));
        }
        if self.view.locals_by_volume.first(&volume.id, MOST_SNAPSHOTS).len() == MOST_SNAPSHOTS {
            let cause = format!("the volume has {MOST_SNAPSHOTS} snapshots, which is the limit");
            return Err(Problem::new(LIMIT_EXCEEDED, cause).with_cure("delete some"));
        }
        let source = Source {
            id: volume.id.clone(),
            location: volume.location.clone(),
            filesystem: volume.filesystem,
            max_pause_seconds: parameters.max_pause.as_secs() as u32,
        };
        Ok(LocalSnapshotSpec {
            state: State::Provisioning,
            node: volume.node.clone(),
            location: volume.location.clone(),
            source: Some(source),
            origin: Some(origin),
        })
    }

    fn with_local(
        &mut self,
        local: Local,
        live: &[Arc<Content>],
        erasing: &[Arc<Content>],
        retaining: &[Arc<Content>],
    ) {
        let is_kept = !live.is_empty() || last_deletion(retaining) >= last_deletion(erasing);
        // These go first, so that none of them is ever left as the last.
        let (overruled, erasing) = if is_kept { (erasing, &[][..]) } else { (&[][..], erasing) };
        for content in overruled {
            let message = "the data stays, because another VolumeSnapshotContent has the same handle";
            self.actions.push(Action::Inform(content.reference(), Notice::normal("SnapshotKept", message)));
        }
        self.release(overruled);
        self.release(retaining);
        if !live.is_empty() {
            // First, so that an instant that anyone has seen is never taken again.
            if local.spec.state == State::Provisioning && local.creation_time().is_some() {
                return self.actions.push(Action::SetState(local, State::Committed));
            }
            return live.iter().for_each(|content| self.publish(content, &local));
        }
        match erasing.first() {
            // The volume that is being filled from it queues this job again.
            Some(_) if !self.view.copies_by_source.first(&self.id.to_string(), 1).is_empty() => {}
            Some(content) => self.actions.push(Action::Erase(local, content.clone())),
            None if !retaining.is_empty() => {}
            // It was taken for that volume alone.
            None if !self.view.copies_by_source.first(&self.id.to_string(), 1).is_empty() => {}
            // Nobody has been told of it.
            None if local.spec.state == State::Provisioning => self.actions.push(Action::SetState(local, State::Erase)),
            None => self.actions.push(Action::DeleteLocal(local)),
        }
    }

    fn while_erasing(
        &mut self,
        local: Local,
        live: &[Arc<Content>],
        erasing: &[Arc<Content>],
        retaining: &[Arc<Content>],
    ) {
        let node = &local.spec.node;
        let outage = self.view.cluster.outage(node);
        let is_erased = local.current_ready().is_some_and(|ready| ready.reason == reason::ERASED);
        let is_given_up = outage == Some(Outage::Departed) && self.waited >= self.view.config.departed_node_grace;
        // Someone has changed the policy in time, or has made another content. The object is made again.
        let is_called_off = !live.is_empty() || !retaining.is_empty();
        if is_erased || is_given_up {
            self.release(erasing);
        }
        if is_called_off || ((is_erased || is_given_up) && erasing.is_empty()) {
            return self.actions.push(Action::DeleteLocal(local));
        }
        let fault = local.fault().filter(|_| local.current_ready().is_some());
        let outage = outage.filter(|_| self.waited >= PATIENCE).map(|outage| outage.problem(NOT_DELETED));
        if let Some(problem) = outage.or(fault).filter(|_| !is_given_up) {
            let problem = problem.with_reason(NOT_DELETED).context(format!("node {node} has not erased the snapshot"));
            for content in erasing {
                self.actions.push(Action::Warn(snapshot_of(content), problem.clone()));
            }
        }
    }

    fn publish(&mut self, content: &Arc<Content>, local: &Local) {
        let mut status = content.status.clone().unwrap_or_default();
        if let Some(instant) = local.creation_time() {
            let handle =
                Handle { id: self.id.clone(), node: local.spec.node.clone(), location: local.spec.location.clone() };
            status
                .snapshot_handle
                .get_or_insert_with(|| content.handle_text().map_or_else(|| handle.to_string(), Into::into));
            status.creation_time.get_or_insert(instant.as_nanosecond() as i64);
            status.restore_size = local.status.as_ref().and_then(|status| Some(status.size?.0));
        }
        let problem = local.fault().or_else(|| self.silence(local));
        // An object that was just made again says nothing yet.
        if local.conditions().is_empty() && problem.is_none() {
            return;
        }
        if local.is_ready() && status.ready_to_use != Some(true) {
            self.advise(content, local);
        }
        status.ready_to_use = Some(local.is_ready());
        self.set_status(
            content,
            status,
            problem.map(|problem| problem.context(format!("on node {}", local.spec.node))),
        );
    }

    /// Why a snapshot that is not ready makes no progress.
    fn silence(&self, local: &Local) -> Option<Problem> {
        if local.is_ready() || self.waited < PATIENCE {
            return None;
        }
        match self.view.cluster.outage(&local.spec.node) {
            Some(outage) => Some(outage.problem(FAILED)),
            None if local.conditions().is_empty() => Some(
                Problem::new(FAILED, "its agent has not answered")
                    .with_cure("check the agent's pod there, and the disk"),
            ),
            None => None,
        }
    }

    fn advise(&mut self, content: &Content, local: &Local) {
        let Some(status) = local.status.as_ref().filter(|status| status.method != Some(Method::DeviceMapper)) else {
            return;
        };
        let volume = local.spec.source.as_ref().and_then(|source| self.view.volumes.get(&source.id));
        if let Some(pause) = status.pause_milliseconds.filter(|_| volume.is_some_and(|volume| volume.needs_restage)) {
            let message = format!(
                "the volume's writers waited for {pause} ms. For a short pause, stop all its pods and shares once"
            );
            self.actions
                .push(Action::Inform(snapshot_of(content), Notice::normal(api::local_volume::RESTAGE_NEEDED, message)));
        }
    }

    fn fail(&mut self, content: &Arc<Content>, problem: Problem) {
        let status =
            VolumeSnapshotContentStatus { ready_to_use: Some(false), ..content.status.clone().unwrap_or_default() };
        self.set_status(content, status, Some(problem));
    }

    fn set_status(
        &mut self,
        content: &Arc<Content>,
        mut status: VolumeSnapshotContentStatus,
        problem: Option<Problem>,
    ) {
        status.error = problem.as_ref().map(|problem| error_for(problem, status.error.take(), self.now));
        if content.status.as_ref() != Some(&status) {
            self.actions.push(Action::SetStatus(content.clone(), status));
        }
        if let Some(problem) = problem {
            self.actions.push(Action::Warn(snapshot_of(content), problem.with_reason(FAILED)));
        }
    }
}

/// The stored error, if that says the same.
pub(super) fn error_for(problem: &Problem, stored: Option<SnapshotError>, now: Timestamp) -> SnapshotError {
    let message = Some(problem.to_string());
    stored.filter(|stored| stored.message == message).unwrap_or(SnapshotError { time: Some(Time(now)), message })
}

/// The object that a user looks at: the content's VolumeSnapshot, once it has one.
fn snapshot_of(content: &Content) -> ObjectReference {
    if content.snapshot_uid().is_none() {
        return content.reference();
    }
    ObjectReference {
        api_version: Some(format!("{}/v1", api::volume_snapshot::GROUP)),
        kind: Some("VolumeSnapshot".into()),
        resource_version: None,
        ..content.spec.volume_snapshot_ref.clone()
    }
}

fn origin_of(content: &Content, claim_name: String) -> Origin {
    let ObjectReference { namespace, name, .. } = content.spec.volume_snapshot_ref.clone();
    Origin {
        namespace: namespace.unwrap_or_default(),
        name: name.unwrap_or_default(),
        class_name: content.spec.volume_snapshot_class_name.clone().unwrap_or_default(),
        claim_name,
    }
}
