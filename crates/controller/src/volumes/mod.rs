//! Local volumes, from a claim to their erasure. `plan` picks a volume's next step from its
//! objects; `provision` takes the steps up to its PersistentVolume, and `upkeep` those after.

pub(crate) mod capacity;
mod group;
mod growth;
mod hold;
mod memory;
mod objects;
mod placement;
mod plan;
pub(crate) mod pool_status;
mod provision;
mod request;
mod room;
pub(crate) mod unobeyed;
mod upkeep;

use std::time::Duration;

use api::VolumeId;
use runtime::{
    ApiError,
    events::{Notice, REPEAT_AFTER},
};

use self::plan::{Objects, Step};
pub(crate) use self::{
    memory::Memory,
    request::check_source,
    room::{Absence, absence, is_serving, outage},
};
use crate::{Controller, Job};

pub(crate) const NOT_DELETED: &str = "VolumeFailedDelete";
/// How often a lasting problem is looked at, so that its Event is renewed before it expires.
pub(crate) const RESTATE: Duration = Duration::from_secs(REPEAT_AFTER.as_secs() / 3);

/// An agent that restarts is back well within this.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn advance(controller: &Controller, id: &VolumeId) -> Result<(), ApiError> {
    let observed = &controller.observed;
    let (local, claim) = (observed.locals.get(id.as_str()), observed.claims.find(id.as_str()).pop());
    let holders = observed.persistents.find(id.as_str());
    if claim.is_none() {
        let freed = controller.memory.lock().forget_claim(id);
        freed.iter().for_each(|node| controller.room_changed(node));
    }
    let objects = Objects {
        local: local.as_deref(),
        claim: claim.as_deref(),
        holders: holders.iter().map(AsRef::as_ref).collect(),
    };
    let step = plan::next(&objects);
    if matches!(step, Step::Rest | Step::Tend(_)) {
        controller.memory.lock().stop_waiting(id);
    }
    match step {
        Step::Rest => Ok(()),
        Step::Admit(claim) if observed.classes.get(&claim.class).is_some_and(|class| class.is_remote()) => {
            crate::remotes::claims::provision(controller, claim).await
        }
        Step::Admit(claim) => provision::admit(controller, claim).await,
        Step::Await(local, claim) => provision::await_agent(controller, local, claim).await,
        Step::Relocate(local, claim, cause) => provision::relocate(controller, local, claim, cause).await,
        Step::Commit(local, claim) => provision::commit(controller, local, claim).await,
        Step::Abandon(local) => provision::abandon(controller, local).await,
        Step::Publish(local) => provision::resume_publishing(controller, local).await,
        Step::Adopt(local) => upkeep::adopt(controller, local).await,
        Step::Rebuild(holder) => upkeep::rebuild(controller, holder).await,
        Step::Forget(local) => upkeep::forget(controller, local, &objects.holders).await,
        Step::Tend(local) => upkeep::tend(controller, local, &objects.holders).await,
        Step::Dismiss(holder) => upkeep::dismiss(controller, holder).await,
        Step::Erase(local) => upkeep::order_erasure(controller, local, &objects.holders).await,
        Step::AwaitErasure(local) => upkeep::await_erasure(controller, local, &objects).await,
        Step::Expire(local) => upkeep::expire(controller, local).await,
        Step::Finish(local) => upkeep::finish(controller, local, &objects.holders).await,
    }
}

impl Controller {
    /// Whether volume `id` has waited for `what` as long as `limit`. If not, its job runs again then.
    fn overdue(&self, id: &VolumeId, what: String, limit: Duration) -> bool {
        let left = limit.saturating_sub(self.memory.lock().waited(id, what));
        if !left.is_zero() {
            self.queue.add_within(Job::Volume(id.clone()), left);
        }
        left.is_zero()
    }

    /// Reports a problem of volume `id` that lasts until someone acts.
    pub(crate) fn complain(
        &self,
        id: &VolumeId,
        about: k8s_openapi::api::core::v1::ObjectReference,
        reason: &'static str,
        message: String,
    ) {
        self.events.record(about, Notice::warning(reason, message));
        self.queue.add_within(Job::Volume(id.clone()), RESTATE);
    }
}
