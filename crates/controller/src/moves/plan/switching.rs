//! Binding each claim again: to a new PersistentVolume of the same name, or on a rollback to its old one.

use std::time::Duration;

use api::{
    Problem,
    builtin::SELECTED_NODE,
    local_volume::{State, Step},
    names::DRIVER,
    persistent_volume::Volume,
    volume_move::{Phase, reason::HELD_UP},
    volume_replacement::{Member, Stage},
};
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use super::{Action, Plan, Seen, SeenMember, claim_phase, revision, volume_phase};
use crate::moves::objects;

/// On a claim until it is bound again. Kubernetes looks at a Lost claim only when that changes, or after 15 s.
const NUDGE: &str = "mountwright.dev/volume-version";
/// The annotations by which Kubernetes says which driver has made a claim's volume.
const PROVISIONER: [&str; 2] =
    ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];
/// Its owner needs the PersistentVolume to detach the volume, and then removes it.
const ATTACHER: &str = "external-attacher/";
/// No cache tells when a finalizer has gone.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

pub(super) fn forward(plan: &mut Plan, seen: &Seen) {
    plan.is(Phase::Switching, "binding the claim to its new volume");
    let mut is_done = true;
    for (member, found) in seen.each() {
        is_done &= switch(plan, member, found);
        is_done &= plan.order(member, found, Step::Replace);
        plan.actions.extend(found.stand_in_claim.clone().map(Action::DeleteStandInClaim));
    }
    end(plan, seen, is_done, Stage::Done);
}

pub(super) fn back(plan: &mut Plan, seen: &Seen) {
    plan.is(Phase::RollingBack, "undoing what was begun");
    let mut is_done = true;
    for (member, found) in seen.each() {
        if let Some(saved) = member.saved_volume() {
            is_done &= plan.order(member, found, Step::CallOff);
            is_done &= give_back(plan, seen, member, found, saved);
        }
        plan.actions.extend(found.stand_in_claim.clone().map(Action::DeleteStandInClaim));
        plan.actions.extend(found.stand_in_volume.clone().map(Action::DeleteVolume));
    }
    end(plan, seen, is_done, Stage::RolledBack);
}

fn end(plan: &mut Plan, seen: &Seen, is_done: bool, stage: Stage) {
    if is_done {
        return plan.actions.push(Action::Update(json!({"stage": stage, "resumedAt": MicroTime(seen.now)})));
    }
    let problem = Problem::new(HELD_UP, "Kubernetes has not bound the claim again");
    plan.note(problem.with_cure("check that kube-controller-manager runs"), true);
    plan.again_within = Some(LOOK_AGAIN);
}

/// Returns whether the claim has its new volume.
fn switch(plan: &mut Plan, member: &Member, found: &SeenMember) -> bool {
    let is_uncommitted = found.target.as_ref().is_some_and(|target| target.spec.state == State::Provisioning);
    let Some(volume) = &found.volume else {
        // With a claim that was deleted meanwhile, the volume has had its PersistentVolume and has been erased.
        let saved = member.saved_volume().filter(|_| is_uncommitted || found.claim.is_some());
        plan.actions.extend(saved.as_ref().map(|old| Action::CreateVolume(objects::new_volume(member, old).into())));
        return saved.is_none();
    };
    if Volume::parse(volume).local_handle() != Some(&member.target.id) {
        remove(plan, volume);
        return false;
    }
    let Some(claim) = &found.claim else { return !is_uncommitted };
    let mut facts = Map::new();
    for (key, value) in
        PROVISIONER.map(|key| (key, DRIVER)).into_iter().chain([(SELECTED_NODE, member.target.node.as_str())])
    {
        if claim.annotations().get(key).is_some_and(|old| old != value) {
            facts.insert(key.into(), value.into());
        }
    }
    rebind(plan, claim, volume, facts) && !is_uncommitted
}

/// Removes the object, and nothing of its storage.
fn remove(plan: &mut Plan, volume: &PersistentVolume) {
    let kept = Vec::from_iter(volume.finalizers().iter().filter(|name| name.starts_with(ATTACHER)));
    if Volume::parse(volume).deletes_data {
        let patch = json!({"spec": {"persistentVolumeReclaimPolicy": objects::RETAIN}});
        plan.actions.push(Action::UpdateVolume(revision(volume), patch));
    } else if volume.metadata.deletion_timestamp.is_none() {
        plan.actions.push(Action::DeleteVolume(revision(volume)));
    } else if kept.len() < volume.finalizers().len() {
        plan.actions.push(Action::UpdateVolume(revision(volume), json!({"metadata": {"finalizers": kept}})));
    } else {
        let problem = Problem::new(HELD_UP, "the old volume is still attached to a node");
        plan.note(problem.with_cure("`kubectl get volumeattachments` shows it; check its driver"), true);
    }
}

/// Returns whether the claim has its old volume again.
fn give_back(plan: &mut Plan, seen: &Seen, member: &Member, found: &SeenMember, saved: PersistentVolume) -> bool {
    let Some(volume) = &found.volume else {
        plan.actions.extend(found.claim.as_ref().map(|_| Action::CreateVolume(objects::old_volume(saved).into())));
        return found.claim.is_none();
    };
    let owner = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.name.clone());
    if owner == objects::placeholder(member, &seen.own_namespace).name {
        let policy = saved.spec.and_then(|spec| spec.persistent_volume_reclaim_policy);
        let patch = json!({"spec": {"claimRef": member.claim.reference(), "persistentVolumeReclaimPolicy": policy}});
        plan.actions.push(Action::UpdateVolume(revision(volume), patch));
        return false;
    }
    found.claim.as_ref().is_none_or(|claim| rebind(plan, claim, volume, Map::new()))
}

/// Returns whether the claim is Bound, and has these annotations.
fn rebind(
    plan: &mut Plan,
    claim: &PersistentVolumeClaim,
    volume: &PersistentVolume,
    mut annotations: Map<String, Value>,
) -> bool {
    if volume_phase(volume) != "Bound" {
        return false;
    }
    let is_bound = claim_phase(claim) == "Bound";
    // Removing it changes the claim once more, for a scheduler that has missed the binding.
    let nudge = volume.resource_version().filter(|_| !is_bound);
    if claim.annotations().get(NUDGE) != nudge.as_ref() {
        annotations.insert(NUDGE.into(), nudge.into());
    }
    if !annotations.is_empty() {
        plan.actions.push(Action::AnnotateClaim(revision(claim), annotations.into()));
    }
    is_bound
}
