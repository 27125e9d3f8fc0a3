//! Growing a volume whose claim asks for more. The agent grows the device and the filesystem, and
//! we then write both capacities ourselves, so nothing waits for kubelet's next look at the pod.

use api::{Bytes, local_volume::Location};
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimCondition},
    apimachinery::pkg::apis::meta::v1::Time,
};
use runtime::{ApiError, events::Notice};
use serde_json::{Value, json};

use super::{
    objects,
    room::{self, Room},
};
use crate::{
    Controller,
    observed::{GrowingClaim, Local, Persistent, RESIZE_CONDITIONS},
};

/// LVM's default extent. Quota does not charge for that much rounding, which nobody asked for.
const ROUNDING: Bytes = Bytes::mib(4);

#[derive(Debug, PartialEq)]
enum Step {
    /// Tell the agent to reach this size, which may be less than an order that failed.
    Order(Bytes),
    Wait,
    Refuse(String),
    /// The volume has this size, which is enough.
    Finish(Bytes),
}

/// `has` is the volume's real size, `ordered` the size in its spec, and `problem` the agent's answer
/// to that order.
fn next(asked: Bytes, has: Bytes, ordered: Bytes, problem: Option<&str>, room: Result<&Room, String>) -> Step {
    if has >= asked {
        return Step::Finish(has);
    }
    let target = asked.round_up(room.as_ref().map_or(Bytes::MIB, |room| room.unit));
    if (asked..=target).contains(&ordered) {
        return problem.map_or(Step::Wait, |problem| Step::Refuse(problem.into()));
    }
    match room.and_then(|room| Ok((room, room.free.clone()?))) {
        _ if target < ordered => Step::Order(target),
        Ok((_, free)) if target - ordered <= free => Step::Order(target),
        Ok((room, free)) => {
            Step::Refuse(format!("{} has room for it to reach {} at most", room.location, (ordered + free).coarse()))
        }
        Err(why) => Step::Refuse(why),
    }
}

pub(super) async fn advance(controller: &Controller, local: &Local, holder: &Persistent) -> Result<(), ApiError> {
    let Some(owner) = &holder.claim else { return Ok(()) };
    let growing = controller.observed.growing_claims.get(&owner.key());
    let Some(claim) = growing.filter(|claim| claim.revision.uid == owner.uid) else { return Ok(()) };
    let (node, status) = (&local.spec.node, local.status.clone().unwrap_or_default());
    let step = match (status.size, &local.spec.location) {
        (_, Location::HostPath(_)) => Step::Refuse("a volume that local-lvm-provisioner made cannot grow".into()),
        (None, _) => Step::Wait,
        (Some(has), location) => {
            let rooms = room::on_node(&controller.observed, &controller.memory.lock(), node, &[]);
            let room = rooms.as_ref().map_err(ToString::to_string).and_then(|rooms| {
                let room = rooms
                    .iter()
                    .find(|room| room.location == *location)
                    .ok_or_else(|| format!("no pool uses {location} any more"))?;
                let allowed = controller.observed.may_use(&owner.namespace, &room.pool);
                if allowed {
                    Ok(room)
                } else {
                    Err(format!("namespace {} may not use pool {} any more", owner.namespace, room.pool))
                }
            });
            next(claim.asked, has, local.spec.size, local.answer().and(status.growth_problem.as_deref()), room)
        }
    };

    let order = async |size: Bytes| objects::patch(controller, local, json!({"spec": {"size": size}})).await.map(drop);
    match step {
        Step::Order(size) => order(size).await,
        Step::Wait => report(controller, &claim, ("Resizing", "ControllerResizeInProgress"), "").await,
        Step::Refuse(cause) => {
            let message = format!(
                "the volume cannot grow to {} on node {node}: {cause}. Put that right, or ask for less",
                claim.asked
            );
            controller.complain(&local.id, owner.reference(), "VolumeResizeFailed", message.clone());
            report(controller, &claim, ("ControllerResizeError", "ControllerResizeInfeasible"), &message).await
        }
        Step::Finish(size) if local.spec.size != size => order(size).await,
        Step::Finish(size) => {
            if holder.size != size {
                let patch = json!({"spec": {"capacity": {"storage": size}}});
                controller.client.all::<PersistentVolume>().patch(&holder.revision, patch).await?;
            }
            // A claim that was lowered after its volume had grown still pays for what it got.
            let charged = if size > claim.asked + ROUNDING { size } else { claim.asked };
            let status = json!({"capacity": {"storage": size}, "allocatedResources": {"storage": charged}, "allocatedResourceStatuses": null});
            write_status(controller, &claim, None, status).await?;
            controller.events.record(
                owner.reference(),
                Notice::normal("VolumeResizeSuccessful", format!("the volume has grown to {size}")),
            );
            Ok(())
        }
    }
}

/// Sets the claim's condition and its state, as Kubernetes' own resizer names them. Only the
/// condition is compared, because older API servers drop the state.
async fn report(
    controller: &Controller,
    claim: &GrowingClaim,
    (kind, state): (&str, &str),
    message: &str,
) -> Result<(), ApiError> {
    let message = (!message.is_empty()).then(|| message.to_owned());
    if claim.conditions.iter().any(|found| found.type_ == kind && found.message == message) {
        return Ok(());
    }
    let now = Some(Time(jiff::Timestamp::now()));
    let condition = PersistentVolumeClaimCondition {
        type_: kind.into(),
        status: "True".into(),
        message,
        last_transition_time: now,
        ..Default::default()
    };
    // Quota counts `allocatedResources`, so that follows a request that was lowered.
    let status =
        json!({"allocatedResources": {"storage": claim.asked}, "allocatedResourceStatuses": {"storage": state}});
    write_status(controller, claim, Some(condition), status).await
}

async fn write_status(
    controller: &Controller,
    claim: &GrowingClaim,
    ours: Option<PersistentVolumeClaimCondition>,
    mut status: Value,
) -> Result<(), ApiError> {
    let others = claim.conditions.iter().filter(|condition| !RESIZE_CONDITIONS.contains(&condition.type_.as_str()));
    status["conditions"] = json!(others.chain(&ours).collect::<Vec<_>>());
    controller
        .client
        .within::<PersistentVolumeClaim>(&claim.namespace)
        .set_status(&claim.revision, status)
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn step(asked: u64, has: u64, ordered: u64, problem: Option<&str>, free: u64) -> Step {
        let location = Location::VolumeGroup("vg".into());
        let room =
            Room { pool: "p".into(), location, capacity: Bytes::ZERO, unit: Bytes::mib(4), free: Ok(Bytes::mib(free)) };
        next(Bytes::mib(asked), Bytes::mib(has), Bytes::mib(ordered), problem, Ok(&room))
    }

    #[test]
    fn a_growth_is_ordered_awaited_and_finished() {
        assert_eq!(step(101, 40, 40, None, 64), Step::Order(Bytes::mib(104)));
        assert_eq!(step(101, 40, 104, None, 0), Step::Wait);
        assert_eq!(step(101, 104, 104, None, 0), Step::Finish(Bytes::mib(104)));
    }

    #[test]
    fn a_growth_that_does_not_fit_can_be_lowered() {
        assert_eq!(
            step(101, 40, 40, None, 60),
            Step::Refuse("volume group vg has room for it to reach 100Mi at most".into())
        );
        assert_eq!(step(101, 40, 104, Some("full"), 0), Step::Refuse("full".into()));
        assert_eq!(step(60, 40, 104, Some("full"), 0), Step::Order(Bytes::mib(60)));
    }

    proptest! {
        #![proptest_config(lab::seeded())]

        #[test]
        fn an_order_never_shrinks_a_volume_or_exceeds_the_room(asked in 1..200u64, has in 1..100u64, pending in 0..100u64, free in 0..100u64) {
            if let Step::Order(size) = step(asked, has, has + pending, None, free) {
                prop_assert!(size >= Bytes::mib(asked) && size > Bytes::mib(has) && size <= Bytes::mib(has + pending + free));
                prop_assert_eq!(step(asked, has, size.0 >> 20, None, 0), Step::Wait);
            }
        }
    }
}
