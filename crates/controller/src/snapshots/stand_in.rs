//! The work of Kubernetes' snapshot-controller, for our driver's snapshots in a cluster that runs none. Nothing can
//! prove that none runs, or that none will. So each step uses that controller's own names, is right if both take it,
//! and is taken only after the other has had its chance.

use std::sync::Arc;

use api::{
    Bytes, Problem,
    names::DRIVER,
    volume_snapshot::{
        BOUND_FINALIZER, CLAIM_FINALIZER, CONTENT_FINALIZER, ContentSource, DeletionPolicy, SOURCE_FINALIZER,
        VolumeSnapshotClass, VolumeSnapshotContent, VolumeSnapshotContentSpec, VolumeSnapshotStatus,
    },
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use runtime::cache::Whole;

use super::{contents::FAILED, view::View};
use crate::cluster::{AnyClaim, AnyVolume, Content, DataSource, PendingClaim, Snapshot};

/// On a VolumeSnapshot that no snapshot-controller took up, so that its later steps need not wait. The value is the
/// snapshot's UID, so a copy of the object does not have it.
pub(super) const STANDS_IN: &str = "mountwright.dev/stands-in";

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    /// Give it this class, and these finalizers.
    Prepare {
        class: Option<String>,
        finalizers: Vec<String>,
    },
    HoldClaim(Arc<AnyClaim>),
    CreateContent(Box<VolumeSnapshotContent>),
    /// Write the snapshot's UID into a pre-provisioned content.
    Bind(Arc<Content>),
    SetStatus(VolumeSnapshotStatus),
    /// It has no content to report the problem.
    Refuse(Problem),
    /// It is being deleted, and stays until this claim has its data.
    AwaitClaim(String),
    Mark(Arc<Content>),
    DeleteContent(Arc<Content>),
    /// Leave these finalizers, if the API server confirms that the content needs nothing more.
    Release {
        finalizers: Vec<String>,
        retained: Option<Arc<Content>>,
    },
}

impl Step {
    /// The content from which no claim can be filled after this step.
    pub(super) fn gives_up(&self) -> Option<&Content> {
        match self {
            Self::Mark(content) if content.is_terminating() => Some(content),
            Self::DeleteContent(content) => Some(content),
            Self::Release { retained, .. } => retained.as_deref(),
            _ => None,
        }
    }
}

pub(super) fn is_taken_up(snapshot: &Snapshot) -> bool {
    snapshot.annotations().get(STANDS_IN) == snapshot.metadata.uid.as_ref()
}

/// Whether the step is taken with no wait for a snapshot-controller.
pub(super) fn is_urgent(view: &View, snapshot: &Snapshot, step: &Step) -> bool {
    match step {
        // What it misses may only be late in a cache.
        Step::Refuse(_) => false,
        _ if is_taken_up(snapshot) => true,
        // A snapshot-controller holds the claim at once too, and would report our write as an error.
        Step::HoldClaim(_) => !seems_to_have_a_controller(view),
        _ => false,
    }
}

/// Whether another has taken up the newest snapshot that anyone has.
fn seems_to_have_a_controller(view: &View) -> bool {
    let mut snapshots = view.cluster.snapshots.objects.all();
    snapshots.retain(|snapshot| snapshot.finalizers().iter().any(|name| name == SOURCE_FINALIZER));
    snapshots.iter().max_by_key(|snapshot| snapshot.creation_timestamp()).is_some_and(|newest| !is_taken_up(newest))
}

pub(super) fn next(view: &View, snapshot: &Snapshot) -> Option<Step> {
    let content = view.cluster.snapshots.contents.get(&snapshot.content_name());
    if !content.as_ref().map_or_else(|| is_ours(view, snapshot), |content| content.is_ours()) {
        return None;
    }
    if snapshot.is_terminating() {
        return while_deleted(view, snapshot, content.filter(|content| content.is_bound_to(snapshot)));
    }
    let claim = snapshot.claim_key().and_then(|key| view.cluster.claims.get(&key));
    let step = match content {
        Some(content) => with_content(snapshot, content),
        // It is taken once the claim is bound again.
        None if claim.is_some_and(|claim| view.cluster.is_switching(&claim)) => Ok(None),
        None => without_content(view, snapshot).map(Some),
    };
    step.unwrap_or_else(|problem| Some(Step::Refuse(problem)))
}

/// For a snapshot that has no content: whether its class, or else its claim, is our driver's.
fn is_ours(view: &View, snapshot: &Snapshot) -> bool {
    if let Some(class) = snapshot.spec.volume_snapshot_class_name.as_ref().and_then(|name| view.classes.get(name)) {
        return class.driver == DRIVER;
    }
    let cluster = &view.cluster;
    let key = snapshot.claim_key().unwrap_or_default();
    let volume = cluster.claims.get(&key).and_then(|claim| cluster.volume_of(&claim));
    let class = cluster.pending_claims.get(&key).and_then(|claim| cluster.classes.get(&claim.class));
    let is_only_driver = view.classes.all().iter().all(|class| class.driver == DRIVER);
    // With no claim nothing names a driver, and nobody else would say that the claim is missing.
    let is_nobodys = snapshot.claim_key().is_some() && cluster.claims.get(&key).is_none() && is_only_driver;
    is_taken_up(snapshot) || volume.is_some_and(|volume| is_of_our_driver(&volume)) || class.is_some() || is_nobodys
}

fn is_of_our_driver(volume: &AnyVolume) -> bool {
    volume.driver.as_deref() == Some(DRIVER)
}

/// The step that gives the snapshot what it lacks of its class and its finalizers.
fn prepare(snapshot: &Snapshot, class: Option<String>, policy: DeletionPolicy) -> Option<Step> {
    let wanted = [Some(SOURCE_FINALIZER), (policy == DeletionPolicy::Delete).then_some(BOUND_FINALIZER)];
    let missing = wanted.into_iter().flatten().map(String::from).filter(|name| !snapshot.finalizers().contains(name));
    let finalizers = Vec::from_iter(snapshot.finalizers().iter().cloned().chain(missing));
    let class = class.filter(|_| snapshot.spec.volume_snapshot_class_name.is_none());
    (class.is_some() || finalizers.len() > snapshot.finalizers().len()).then_some(Step::Prepare { class, finalizers })
}

fn refusal(cause: String, cure: &str) -> Problem {
    Problem::new(FAILED, cause).with_cure(cure)
}

fn without_content(view: &View, snapshot: &Snapshot) -> Result<Step, Problem> {
    let was_bound = snapshot.status.as_ref().is_some_and(|status| status.bound_volume_snapshot_content_name.is_some());
    let missing = format!("VolumeSnapshotContent {} does not exist", snapshot.content_name());
    // A new content would be a snapshot of another instant.
    if was_bound {
        return Err(refusal(
            missing,
            "delete the snapshot; `mountwright orphans` shows whether its data is still there",
        ));
    }
    let key = snapshot.claim_key().ok_or_else(|| refusal(missing, "create it"))?;
    let claim = view.cluster.claims.get(&key);
    let claim = claim.ok_or_else(|| {
        refusal(
            format!("claim {key} does not exist"),
            "create it, or delete the snapshot and take one of another claim",
        )
    })?;
    let volume = view.cluster.volume_of(&claim);
    let volume = volume.ok_or_else(|| refusal(format!("claim {key} is not bound yet"), "start a pod that uses it"))?;
    let Some(local) = &volume.local else {
        let cause = format!("claim {key} is not a local volume of Mountwright's");
        return Err(refusal(cause, "use the snapshots of the volume's own storage"));
    };
    // Before all else, because its user may be about to delete the claim, and count on the snapshot.
    if !is_held(&claim) {
        if claim.terminating {
            return Err(refusal(format!("claim {key} is being deleted"), "delete the snapshot"));
        }
        return Ok(Step::HoldClaim(claim));
    }
    let class = class_of(view, snapshot)?;
    if let Some(step) = prepare(snapshot, Some(class.name_any()), class.deletion_policy) {
        return Ok(step);
    }
    let spec = VolumeSnapshotContentSpec {
        driver: DRIVER.into(),
        deletion_policy: class.deletion_policy,
        source: ContentSource { volume_handle: Some(local.id.clone()), snapshot_handle: None },
        volume_snapshot_ref: snapshot.reference(),
        volume_snapshot_class_name: Some(class.name_any()),
        source_volume_mode: Some(if volume.is_block { "Block" } else { "Filesystem" }.into()),
    };
    let mut content = VolumeSnapshotContent::new(&snapshot.content_name(), spec);
    content.metadata.finalizers = Some(vec![CONTENT_FINALIZER.into()]);
    Ok(Step::CreateContent(Box::new(content)))
}

fn class_of(view: &View, snapshot: &Snapshot) -> Result<Arc<Whole<VolumeSnapshotClass>>, Problem> {
    if let Some(name) = &snapshot.spec.volume_snapshot_class_name {
        let missing = || refusal(format!("VolumeSnapshotClass {name} does not exist"), "create it, or name another");
        return view.classes.get(name).ok_or_else(missing);
    }
    let mut defaults = view.classes.all();
    defaults.retain(|class| class.driver == DRIVER && class.is_default());
    match defaults.len() {
        1 => Ok(defaults.remove(0)),
        count => Err(refusal(
            format!("the snapshot names no class, and the driver has {count} default ones"),
            "set spec.volumeSnapshotClassName, or make exactly one class the default",
        )),
    }
}

fn with_content(snapshot: &Snapshot, content: Arc<Content>) -> Result<Option<Step>, Problem> {
    let is_pre_provisioned = snapshot.spec.source.volume_snapshot_content_name.is_some();
    let is_free = content.snapshot_uid().is_none() && content.snapshot_key() == snapshot.key();
    let is_of_that_kind = is_pre_provisioned == content.spec.source.snapshot_handle.is_some();
    if !is_of_that_kind || !(is_free || content.is_bound_to(snapshot)) {
        // It does not say whose the content is.
        let cause = format!("VolumeSnapshotContent {} is not meant for this snapshot", content.name_any());
        return Err(refusal(cause, "have an administrator make a content whose volumeSnapshotRef names this one"));
    }
    if let Some(step) = prepare(snapshot, None, content.spec.deletion_policy) {
        return Ok(Some(step));
    }
    if is_free {
        return Ok(Some(Step::Bind(content)));
    }
    let known = content.status.clone().unwrap_or_default();
    let stored = snapshot.status.clone().unwrap_or_default();
    let instant = known.creation_time.and_then(|nanos| Timestamp::from_second(nanos / 1_000_000_000).ok());
    let status = VolumeSnapshotStatus {
        bound_volume_snapshot_content_name: Some(content.name_any()),
        creation_time: stored.creation_time.clone().or(instant.map(Time)),
        ready_to_use: Some(known.ready_to_use == Some(true)),
        restore_size: stored.restore_size.or(known.restore_size.map(Bytes)),
        error: known.error,
    };
    Ok((status != stored).then_some(Step::SetStatus(status)))
}

fn while_deleted(view: &View, snapshot: &Snapshot, content: Option<Arc<Content>>) -> Option<Step> {
    let is_foreign = |finalizer: &&String| ![SOURCE_FINALIZER, BOUND_FINALIZER].contains(&finalizer.as_str());
    let others = Vec::from_iter(snapshot.finalizers().iter().filter(is_foreign).cloned());
    if others.len() == snapshot.finalizers().len() {
        return None;
    }
    let Some(content) = content else { return Some(Step::Release { finalizers: others, retained: None }) };
    // A snapshot-controller marks the content without looking at claims, so the mark says nothing of them.
    if let Some(claim) = waiting_claim(view, snapshot, &content) {
        return Some(Step::AwaitClaim(claim));
    }
    if !content.is_marked() {
        return Some(Step::Mark(content));
    }
    match content.spec.deletion_policy {
        DeletionPolicy::Retain => Some(Step::Release { finalizers: others, retained: Some(content) }),
        DeletionPolicy::Delete if content.is_terminating() => None,
        DeletionPolicy::Delete => Some(Step::DeleteContent(content)),
    }
}

/// A claim that was made from a snapshot before that was deleted, and can still get its data.
fn waiting_claim(view: &View, snapshot: &Snapshot, content: &Content) -> Option<String> {
    let claims = view.cluster.pending_claims_by_source.get(&DataSource::Snapshot(snapshot.key()));
    waiting_among(claims.iter().map(Arc::as_ref), snapshot, content)
}

pub(super) fn waiting_among<'a>(
    claims: impl IntoIterator<Item = &'a PendingClaim>,
    snapshot: &Snapshot,
    content: &Content,
) -> Option<String> {
    if content.error().is_some() || (content.is_marked() && content.is_terminating()) {
        return None;
    }
    let deleted = snapshot.metadata.deletion_timestamp.as_ref().map(|time| time.0);
    let source = Some(DataSource::Snapshot(snapshot.key()));
    let is_waiting = |claim: &&PendingClaim| claim.created <= deleted && claim.data_source().ok().flatten() == source;
    claims.into_iter().find(is_waiting).map(|claim| claim.revision.name.clone())
}

pub(super) fn is_held(claim: &AnyClaim) -> bool {
    claim.finalizers.iter().any(|finalizer| finalizer == CLAIM_FINALIZER)
}

/// What becomes of a claim that has the finalizer for its snapshots.
#[derive(Debug, PartialEq)]
pub(super) enum Hold {
    Keep,
    /// Keep it, and say why: its user may be counting on the snapshot.
    KeepFor(Problem),
    Release,
}

pub(super) fn hold(view: &View, claim: &AnyClaim) -> Hold {
    // A claim has no volume any more once its node is forgotten.
    if !is_held(claim) || view.cluster.volume_of(claim).is_some_and(|volume| !is_of_our_driver(&volume)) {
        return Hold::Keep;
    }
    let snapshots = view.cluster.snapshots.by_claim.get(&claim.key());
    let is_waiting = |snapshot: &&Arc<Snapshot>| {
        let content = view.cluster.snapshots.contents.get(&snapshot.content_name());
        let locals = &view.cluster.snapshots.locals;
        let local = content.as_ref().and_then(|content| locals.get(content.snapshot_id().as_str()));
        let is_awaited = content.is_some_and(|content| waiting_claim(view, snapshot, &content).is_some());
        snapshot.needs_claim(local.as_ref().map(|local| &local.0), is_awaited)
    };
    let waiting = Vec::from_iter(snapshots.iter().filter(is_waiting));
    match waiting.iter().find(|snapshot| snapshot.error().is_some()) {
        Some(failed) if claim.terminating => {
            let cause =
                format!("the claim stays, because VolumeSnapshot {} of it has failed so far", failed.name_any());
            Hold::KeepFor(refusal(cause, "see to that snapshot's error, or delete it"))
        }
        _ if waiting.is_empty() => Hold::Release,
        _ => Hold::Keep,
    }
}
