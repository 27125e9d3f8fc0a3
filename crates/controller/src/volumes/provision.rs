//! A volume's steps from its claim to its PersistentVolume. The order is written down before a disk
//! is touched, so a claim that is deleted at any moment leaves nothing behind.

use std::time::Duration;

use api::{
    LocalVolume, NodeName,
    builtin::SELECTED_NODE,
    local_volume::{LocalVolumeSpec, PENDING, State, reason},
    orphan::START_EMPTY,
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use runtime::{ApiError, events::Notice};
use serde_json::json;
use tokio::time::Instant;

use super::{
    PATIENCE,
    group::{self, Group, Obstacle},
    hold,
    objects::{self, Terms, set_state},
    placement::Misfit,
    request::Request,
    room::{self, Absence},
};
use crate::{
    Controller, Job,
    observed::{Claim, Local},
};

/// An agent that runs but has made no volume in this time is taken to be stuck.
const GIVE_UP_AFTER: Duration = Duration::from_secs(120);
/// Between attempts at a claim that the scheduler does not pace.
const COOL_DOWN: Duration = Duration::from_secs(5);
const SIBLING_FAILED: &str = "another claim of the same pod failed there";

fn refuse(controller: &Controller, claim: &Claim, message: String) {
    controller.complain(&claim.volume, claim.to_ref().reference(), "ProvisioningFailed", message);
}

fn group_of(controller: &Controller, claim: &Claim) -> Option<Group> {
    Some(Group::around(Request::of(claim, &controller.observed)?.ok()?, claim, &controller.observed))
}

pub(super) async fn admit(controller: &Controller, claim: &Claim) -> Result<(), ApiError> {
    let group = match Request::of(claim, &controller.observed) {
        Some(Ok(request)) => Group::around(request, claim, &controller.observed),
        Some(Err(refusal)) => {
            refuse(controller, claim, refusal.to_string());
            return Ok(());
        }
        None => return Ok(()),
    };
    if is_held(controller, claim, &group).await? {
        return Ok(());
    }
    let Some(node) = node_for(controller, claim, &group) else { return Ok(()) };
    let (location, size) = match group.reserve(controller, &node) {
        Ok(Some(place)) => place,
        Ok(None) => return Ok(()),
        // It will be back in a moment, and its report wakes us.
        Err(obstacle @ Obstacle::Absent(Absence::Unreported | Absence::Stopped))
            if !controller.overdue(&claim.volume, format!("an agent for {}", claim.revision.version), PATIENCE) =>
        {
            refuse(controller, claim, format!("waiting for node {node}: {obstacle}"));
            return Ok(());
        }
        Err(obstacle) => {
            // For one claim, the capacity that we publish says all that the scheduler needs.
            if group.is_several() {
                group.divert(controller, &node);
            }
            let together = group.is_several() && matches!(obstacle, Obstacle::Misfit(Misfit::Full { .. }));
            let cause =
                if together { format!("{obstacle} for the pod's claims together") } else { obstacle.to_string() };
            return send_back(controller, claim, &node, &cause).await;
        }
    };

    controller.memory.lock().recalls.remove(&claim.volume);
    let Request { class, parameters, .. } = group.first().clone();
    let terms = Terms {
        access_modes: claim.spec.access_modes.clone().unwrap_or_default(),
        reclaim_policy: class.reclaim_policy.clone(),
        mount_options: class.mount_options.clone(),
    };
    let spec = LocalVolumeSpec {
        state: State::Provisioning,
        node,
        pool: parameters.pool,
        location,
        size,
        filesystem: parameters.filesystem,
        root: Some(parameters.root),
        claim: Some(claim.to_ref()),
        mounted: false,
        read_only: false,
    };
    let created = controller.client.all().create(&objects::local_volume(&claim.volume, spec, Some(terms))).await;
    if let Err(error) = &created
        && !error.is_stale()
    {
        refuse(controller, claim, error.to_string());
    }
    created.map(drop)
}

/// Whether the claim must wait, because it or another claim of its pod may have an old volume.
async fn is_held(controller: &Controller, claim: &Claim, group: &Group) -> Result<bool, ApiError> {
    let observed = &controller.observed;
    if let Some(why) = hold::reason(observed, claim) {
        controller.complain(&claim.volume, claim.to_ref().reference(), "OldVolumeFound", why);
    } else if let Some(held) =
        observed.siblings(&claim.key()).iter().find(|other| hold::reason(observed, other).is_some())
    {
        // The old volume decides the pod's node.
        refuse(
            controller,
            claim,
            format!("waiting for claim {} of the same pod, which has an old volume", held.revision.name),
        );
        unselect(controller, claim).await?;
    } else if let Some((node, age)) =
        hold::unsearched_node(observed, &group.first().parameters.pool).filter(|_| !claim.starts_empty)
    {
        if age > PATIENCE {
            let why =
                format!("the pool is new, and node {node} has not said whether it has an old volume of this claim");
            refuse(controller, claim, format!("{why}; check its agent, or annotate the claim with {START_EMPTY}=true"));
        }
        controller.queue.add_within(Job::Volume(claim.volume.clone()), COOL_DOWN);
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// The node to make the volume on now, if there is one.
fn node_for(controller: &Controller, claim: &Claim, group: &Group) -> Option<NodeName> {
    if claim.selected_node.is_some() {
        return claim.selected_node.clone();
    }
    // The scheduler says nothing on a claim that fits nowhere, so that is for us to say.
    let node = group.choose_node(controller).map_err(|why| refuse(controller, claim, why)).ok()?;
    if group.first().class.waits_for_consumer {
        return None;
    }
    let failed = controller.memory.lock().failures.get(&claim.volume).map(|(_, at)| *at);
    match failed.and_then(|at| COOL_DOWN.checked_sub(at.elapsed())) {
        Some(wait) => {
            controller.queue.add_within(Job::Volume(claim.volume.clone()), wait);
            None
        }
        None => Some(node),
    }
}

/// Tells the user, and asks the scheduler to choose again.
async fn send_back(controller: &Controller, claim: &Claim, node: &NodeName, cause: &str) -> Result<(), ApiError> {
    refuse(controller, claim, format!("node {node} cannot take the volume: {cause}. Looking for another node"));
    let reserved_on = {
        let mut memory = controller.memory.lock();
        memory.failures.insert(claim.volume.clone(), (node.clone(), Instant::now()));
        memory.release(&claim.volume)
    };
    reserved_on.iter().for_each(|node| controller.room_changed(node));
    for (sibling, _) in group::siblings(claim, &controller.observed) {
        let local = controller.observed.locals.get(sibling.volume.as_str());
        if local.is_some_and(|local| local.spec.node == *node && local.spec.state == State::Provisioning) {
            controller.memory.lock().recalls.insert(sibling.volume.clone(), node.clone());
            controller.queue.add(Job::Volume(sibling.volume.clone()));
        }
    }
    unselect(controller, claim).await
}

async fn unselect(controller: &Controller, claim: &Claim) -> Result<(), ApiError> {
    if claim.selected_node.is_some() {
        let claims = controller.client.within::<PersistentVolumeClaim>(&claim.namespace);
        claims.patch(&claim.revision, json!({"metadata": {"annotations": {SELECTED_NODE: null}}})).await?;
    }
    Ok(())
}

pub(super) async fn await_agent(controller: &Controller, local: &Local, claim: &Claim) -> Result<(), ApiError> {
    let absence = room::outage(&controller.observed, &local.spec.node);
    // An absence is timed by itself, so an agent's restart does not undo hours of zeroing.
    let overdue =
        |limit| controller.overdue(&local.id, format!("the making of {:?}, {}", local.uid(), absence.is_some()), limit);
    if !overdue(PATIENCE) {
        return Ok(());
    }
    let node = &local.spec.node;
    let silence = "its agent has not made the volume; check the agent's pod there, and the disk";
    match absence {
        Some(absence) => relocate(controller, local, claim, &absence.to_string()).await,
        None if local.answer().is_some() => {
            refuse(controller, claim, format!("waiting for node {node}, which is zeroing the volume"));
            Ok(())
        }
        None if overdue(GIVE_UP_AFTER) => relocate(controller, local, claim, silence).await,
        None => {
            refuse(controller, claim, format!("waiting for node {node}: {silence}"));
            Ok(())
        }
    }
}

/// The node failed for a cause that its published capacity does not show, so steer the claim away.
pub(super) async fn relocate(
    controller: &Controller,
    local: &Local,
    claim: &Claim,
    cause: &str,
) -> Result<(), ApiError> {
    // An earlier attempt's volume is in another of the pool's groups: take that one.
    let storage = controller.observed.storage_nodes.get(local.spec.node.as_str());
    let found_in = local.status.as_ref().and_then(|status| status.found_in.as_ref());
    let mut places = storage.iter().flat_map(|node| &node.spec.pools).filter(|place| place.name == local.spec.pool);
    if let Some(place) =
        places.find(|place| Some(&place.location.to_string()) == found_in && place.location != local.spec.location)
    {
        return objects::patch(controller, local, json!({"spec": {"location": place.location}})).await.map(drop);
    }
    if let Some(group) = group_of(controller, claim) {
        group.divert(controller, &local.spec.node);
    }
    give_up(controller, local, claim, cause).await
}

async fn give_up(controller: &Controller, local: &Local, claim: &Claim, cause: &str) -> Result<(), ApiError> {
    abandon(controller, local).await?;
    send_back(controller, claim, &local.spec.node, cause).await
}

pub(super) async fn abandon(controller: &Controller, local: &Local) -> Result<(), ApiError> {
    // If the cache is behind, the volume may have a PersistentVolume, and so hold data.
    if controller.client.all::<PersistentVolume>().get(local.id.as_str()).await?.is_none() {
        set_state(controller, local, State::Erase).await?;
    }
    Ok(())
}

/// Commits the volume once its pod's other volumes are made too. Until then all can go elsewhere.
pub(super) async fn commit(controller: &Controller, local: &Local, claim: &Claim) -> Result<(), ApiError> {
    let (observed, node) = (&controller.observed, &local.spec.node);
    if controller.memory.lock().recalls.get(&claim.volume) == Some(node) {
        return give_up(controller, local, claim, SIBLING_FAILED).await;
    }
    let made = |sibling: &Claim| {
        let other = observed.locals.get(sibling.volume.as_str()).filter(|other| other.spec.node == *node);
        other.is_some_and(|other| other.answer().is_some_and(|answer| answer.reason == reason::AVAILABLE))
    };
    let siblings = group::siblings(claim, observed);
    let unmade: Vec<_> = siblings.iter().map(|(sibling, _)| sibling).filter(|sibling| !made(sibling)).collect();
    if let Some(group) = group_of(controller, claim).filter(|group| group.is_several() && !unmade.is_empty()) {
        // One that is on its way here has deadlines of its own. The scheduler may never send the others.
        let coming = unmade.iter().any(|sibling| sibling.selected_node.as_ref() == Some(node));
        if coming || !controller.overdue(&local.id, format!("the siblings of {:?}", local.uid()), PATIENCE) {
            return Ok(());
        }
        // One that failed before this volume was ordered could not recall it.
        let failed_here = |sibling: &Claim| {
            let last = controller.memory.lock().failures.get(&sibling.volume).cloned();
            last.is_some_and(|(failed_on, at)| failed_on == *node && at.elapsed() < GIVE_UP_AFTER)
        };
        if unmade.iter().any(|sibling| failed_here(sibling)) {
            return relocate(controller, local, claim, SIBLING_FAILED).await;
        }
        if let Err(obstacle) = group.reserve(controller, node) {
            return relocate(controller, local, claim, &format!("for the pod's other claims, {obstacle}")).await;
        }
    }
    publish(controller, &set_state(controller, local, State::Committed).await?).await
}

pub(super) async fn resume_publishing(controller: &Controller, local: &Local) -> Result<(), ApiError> {
    // The cache may be behind, and a PersistentVolume that was deleted must not come back.
    match controller.client.all::<LocalVolume>().get(local.id.as_str()).await? {
        Some(live) if live.spec.state == State::Committed => publish(controller, &live).await,
        _ => Ok(()),
    }
}

async fn publish(controller: &Controller, local: &LocalVolume) -> Result<(), ApiError> {
    let Some(terms) = Terms::of(local) else { return Ok(()) };
    let LocalVolumeSpec { size, pool, node, claim, .. } = &local.spec;
    let tell =
        |notice: Notice| claim.iter().for_each(|claim| controller.events.record(claim.reference(), notice.clone()));
    match controller.client.all().create(&objects::persistent_volume(local, terms)).await {
        Ok(_) => tell(Notice::normal(
            "ProvisioningSucceeded",
            format!("made a volume of {size} in pool {pool} on node {node}"),
        )),
        Err(error) if error.is_stale() => {}
        Err(error) => {
            tell(Notice::warning("ProvisioningFailed", error.to_string()));
            return Err(error);
        }
    }
    let published = json!({"metadata": {"annotations": {PENDING: null}}});
    controller.client.all::<LocalVolume>().patch_regardless(&local.name_any(), published).await.map(drop)
}
