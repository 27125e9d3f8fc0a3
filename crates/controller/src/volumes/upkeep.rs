//! A volume's steps once it may hold data. The cache proposes each of them; one that cannot be
//! undone is confirmed by reading from the API server.

use api::{
    LocalVolume,
    local_volume::{ClaimRef, PENDING, State, reason},
};
use k8s_openapi::api::core::v1::PersistentVolume;
use runtime::{ApiError, client::Revision, events::Notice};
use serde_json::json;

use super::{
    NOT_DELETED, PATIENCE, growth,
    objects::{self, set_state},
    plan::Objects,
    room::{self, Absence},
};
use crate::{
    Controller,
    observed::{FINALIZER, Local, Persistent, Phase},
};

/// Twice as long as `orphans erase` waits.
const ORDER_LIFE: std::time::Duration = std::time::Duration::from_secs(120);

async fn read_live(controller: &Controller, name: &str) -> Result<Option<Persistent>, ApiError> {
    Ok(controller
        .client
        .all::<PersistentVolume>()
        .get(name)
        .await?
        .and_then(|live| controller.observed.persistents.view_of(live)))
}

pub(super) async fn adopt(controller: &Controller, local: &Local) -> Result<(), ApiError> {
    let patch = json!({"metadata": {"annotations": {PENDING: null}}, "spec": {"state": State::Committed}});
    objects::patch(controller, local, patch).await.map(drop)
}

pub(super) async fn rebuild(controller: &Controller, holder: &Persistent) -> Result<(), ApiError> {
    // After an erasure, the cache can lose the LocalVolume before it loses the PersistentVolume.
    let live = read_live(controller, &holder.revision.name).await?.filter(|live| live == holder);
    if let Some(spec) = live.and_then(|live| live.to_spec()) {
        controller.client.all().create(&objects::local_volume(&holder.id, spec, None)).await?;
        tracing::info!(volume = %holder.id, "rebuilt a LocalVolume from its PersistentVolume");
    }
    Ok(())
}

pub(super) async fn forget(controller: &Controller, local: &Local, holders: &[&Persistent]) -> Result<(), ApiError> {
    // The PersistentVolume that we have just made may not be in the cache yet.
    if holders.is_empty() && read_live(controller, local.id.as_str()).await?.is_some() {
        return Ok(());
    }
    remove_local(controller, local).await?;
    let (node, location) = (&local.spec.node, &local.spec.location);
    tracing::info!(volume = %local.id, %node, %location, "no PersistentVolume claims this storage; what is there stays, as an orphan");
    Ok(())
}

pub(super) async fn tend(
    controller: &Controller,
    local: Option<&Local>,
    holders: &[&Persistent],
) -> Result<(), ApiError> {
    for holder in holders {
        // An inherited volume gets no finalizer, which would block the way back to the old tool.
        let wanted = holder.ours_to_delete
            && holder.claim.is_some()
            && holder.attributes.is_ok()
            && holder.inherited_from.is_none();
        // A terminating object takes no new finalizer.
        if wanted != holder.has_finalizer() && !(wanted && holder.terminating) {
            set_finalizer(controller, holder, wanted).await?;
        }
        if let Err(problem) = &holder.attributes {
            controller.complain(&holder.id, holder.reference(), "InvalidAttributes", problem.to_string());
        }
    }
    let Some(local) = local else { return Ok(()) };
    let bound = holders.iter().find(|holder| holder.phase == Phase::Bound && holder.describes(&local.spec));
    let claim = bound.and_then(|holder| holder.claim.as_ref());
    if let Some(answer) = local.answer().filter(|answer| answer.reason != reason::AVAILABLE)
        && let Some(about) = claim.map(ClaimRef::reference).or(holders.first().map(|holder| holder.reference()))
    {
        controller.complain(
            &local.id,
            about,
            "VolumeUnhealthy",
            format!("on node {}: {}", local.spec.node, answer.message),
        );
    }
    let mounted = bound.is_some_and(|holder| holder.inherited_from.is_some() && has_its_path_alone(controller, holder));
    let read_only = bound.or(holders.first()).is_some_and(|holder| holder.read_only);
    let has_new_claim = claim.is_some() && claim != local.spec.claim.as_ref();
    if has_new_claim || mounted != local.spec.mounted || read_only != local.spec.read_only {
        let claim = claim.or(local.spec.claim.as_ref());
        let patch = json!({"spec": {"claim": claim, "mounted": mounted, "readOnly": read_only}});
        return objects::patch(controller, local, patch).await.map(drop);
    }
    match bound {
        Some(holder) => growth::advance(controller, local, holder).await,
        None => Ok(()),
    }
}

/// The old tool gave the claims `a-b/c` and `a/b-c` one path. Mounting either would show its data to
/// the other's pods.
fn has_its_path_alone(controller: &Controller, holder: &Persistent) -> bool {
    let rival = controller.observed.rivals(holder).into_iter().find(|rival| rival.phase == Phase::Bound);
    if let Some((rival, claim)) = rival.as_ref().zip(holder.claim.as_ref()) {
        let message = format!(
            "PersistentVolume {} has the same hostPath, so neither will be mounted again; create one of them again with another path",
            rival.revision.name
        );
        controller.complain(&holder.id, claim.reference(), "VolumeUnhealthy", message);
    }
    rival.is_none()
}

pub(super) async fn dismiss(controller: &Controller, holder: &Persistent) -> Result<(), ApiError> {
    remove_persistent(controller, holder).await?;
    let message = format!("the data stays, because another PersistentVolume has the handle {}", holder.id);
    controller.events.record(holder.reference(), Notice::normal("VolumeKept", message));
    Ok(())
}

pub(super) async fn order_erasure(
    controller: &Controller,
    local: &Local,
    holders: &[&Persistent],
) -> Result<(), ApiError> {
    for holder in holders {
        let live = read_live(controller, &holder.revision.name).await?;
        if !live.is_some_and(|live| live.revision.uid == holder.revision.uid && live.asks_for_erasure()) {
            return Ok(());
        }
    }
    // A second holder may have appeared while we were reading.
    if controller.observed.persistents.find(local.id.as_str()).len() == holders.len() {
        set_state(controller, local, State::Erase).await?;
    }
    Ok(())
}

pub(super) async fn await_erasure(
    controller: &Controller,
    local: &Local,
    objects: &Objects<'_>,
) -> Result<(), ApiError> {
    let (node, holders) = (&local.spec.node, &objects.holders);
    let absence = room::outage(&controller.observed, node);
    let failure = local.answer().filter(|answer| answer.reason != reason::WORKING).map(|answer| answer.message.clone());
    let departed = absence == Some(Absence::Departed);
    let overdue =
        |limit| controller.overdue(&local.id, format!("the erasure of {:?}, {departed}", local.metadata.uid), limit);
    if holders.is_empty() {
        // A claim needs this object's name before it can try another node.
        let hopeless = departed || (objects.claim.is_some() && overdue(PATIENCE));
        return if hopeless { forget(controller, local, holders).await } else { Ok(()) };
    }

    let grace = controller.config.departed_node_grace;
    if overdue(grace) && departed {
        tracing::warn!(volume = %local.id, %node, "giving up on a volume of a departed node; its data is still on that disk");
        return finish(controller, local, holders).await;
    }
    let cause = match absence {
        Some(Absence::Departed) => Some(format!(
            "it is not in the cluster. Unless it returns within {grace:?}, this object goes and the data stays on its disk"
        )),
        _ => absence.map(|absence| absence.to_string()).or(failure),
    };
    if let Some(cause) = cause {
        for holder in holders {
            controller.complain(
                &local.id,
                holder.reference(),
                NOT_DELETED,
                format!("node {node} has not erased the volume: {cause}"),
            );
        }
    }
    Ok(())
}

/// An order that stayed would strike when nobody expects it. Zeroing that has begun goes on without it.
pub(super) async fn expire(controller: &Controller, local: &Local) -> Result<(), ApiError> {
    if controller.overdue(&local.id, format!("the operator's {:?}", local.metadata.uid), ORDER_LIFE) {
        remove_local(controller, local).await?;
    }
    Ok(())
}

pub(super) async fn finish(controller: &Controller, local: &Local, holders: &[&Persistent]) -> Result<(), ApiError> {
    for holder in holders.iter().filter(|holder| holder.asks_for_erasure()) {
        remove_persistent(controller, holder).await?;
    }
    remove_local(controller, local).await
}

async fn remove_local(controller: &Controller, local: &Local) -> Result<(), ApiError> {
    controller.client.all::<LocalVolume>().delete(&(&local.metadata).into()).await
}

/// Finalizer first: after a crash in between, the object is still there and still asks for this.
async fn remove_persistent(controller: &Controller, holder: &Persistent) -> Result<(), ApiError> {
    let revision =
        if holder.has_finalizer() { set_finalizer(controller, holder, false).await? } else { holder.revision.clone() };
    if holder.terminating { Ok(()) } else { controller.client.all::<PersistentVolume>().delete(&revision).await }
}

async fn set_finalizer(controller: &Controller, holder: &Persistent, present: bool) -> Result<Revision, ApiError> {
    let volumes = controller.client.all::<PersistentVolume>();
    Ok((&volumes.set_finalizer(&holder.revision, &holder.finalizers, FINALIZER, present).await?.metadata).into())
}
