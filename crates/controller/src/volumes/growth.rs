//! Grows a volume whose claim asks for more. The agent grows the device and the filesystem, and
//! we then write both capacities ourselves, so nothing waits for kubelet's next look at the pod.

use std::sync::Arc;

use api::{
    Bytes, Explain, Problem,
    local_volume::{ClaimRef, Location},
};
use runtime::events::Notice;

use super::{
    memory::Wait,
    objects::{GrowingClaim, Local, LocalPv},
    plan::{Action, PATIENCE, Plan, Resize, Update},
    space::{self, Unusable},
};
use crate::cluster::{Cluster, Outage};

const FAILED: &str = "VolumeResizeFailed";
/// LVM's default extent. Quota does not charge for that much rounding, which nobody asked for.
const ROUNDING: Bytes = Bytes::mib(4);

#[derive(Debug, PartialEq)]
enum Step {
    /// Set this size in the LocalVolume's spec. It may be less than a size that has failed.
    Set(Bytes),
    Wait,
    Refuse(Refusal),
    /// The volume has this size, which is enough.
    Finish(Bytes),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
enum Refusal {
    #[error("a volume that local-lvm-provisioner made cannot grow")]
    Inherited,
    #[error("it is being moved or rolled back")]
    BeingReplaced,
    #[error(transparent)]
    Outage(#[from] Outage),
    #[error(transparent)]
    Unusable(#[from] Unusable),
    #[error("no pool uses {0} any more")]
    NoPool(Location),
    #[error("namespace {namespace} may not use pool {pool} any more")]
    Forbidden { namespace: String, pool: String },
    #[error("it has moved to class {class}, which ResourceQuota {quota} limits to {limit}")]
    OverQuota { class: String, quota: String, limit: Bytes },
    #[error("{location} has room for it to reach {} at most", most.coarse())]
    Full { location: Location, most: Bytes },
    /// In the agent's words.
    #[error("{}", .0.cause)]
    AgentFailed(Problem),
}

impl Explain for Refusal {
    fn cure(&self) -> Option<String> {
        match self {
            Self::Outage(outage) => outage.cure(),
            Self::Unusable(unusable) => unusable.cure(),
            Self::Inherited => Some("copy its data to a new claim of the size that you need".into()),
            Self::BeingReplaced => Some("wait; it grows after that".into()),
            Self::Full { .. } => {
                Some("free some space there, change the pool's reserve or limit, or ask for less".into())
            }
            Self::NoPool(_) => Some("apply a StoragePool that has it on that node".into()),
            Self::Forbidden { .. } => Some("label the namespace to match the pool's allowedNamespaces".into()),
            Self::OverQuota { .. } => Some("have that raised, or ask for less".into()),
            Self::AgentFailed(problem) => problem.cure.clone(),
        }
    }
}

#[derive(Clone, Copy)]
struct Sizes {
    /// By the claim.
    requested: Bytes,
    /// On the disk.
    actual: Bytes,
    /// In the LocalVolume's spec.
    in_spec: Bytes,
}

/// The free space beside a volume.
struct Headroom {
    location: Location,
    unit: Bytes,
    free: Result<Bytes, Refusal>,
}

pub(super) fn follow_claim(plan: &mut Plan<'_>, local: &Arc<Local>, pv: &Arc<LocalPv>) {
    let growing = pv.claim.as_ref().and_then(|owner| {
        let claim = plan.view.growing_claims.get(&owner.key()).filter(|claim| claim.revision.uid == owner.uid)?;
        Some((owner, claim))
    });
    let Some((owner, claim)) = growing else { return plan.stop_waiting() };
    let status = local.status.clone().unwrap_or_default();
    let mut step = match status.size {
        _ if matches!(local.spec.location, Location::HostPath(_)) => Step::Refuse(Refusal::Inherited),
        None => Step::Wait,
        Some(actual) => {
            let sizes = Sizes { requested: claim.requested, actual, in_spec: local.spec.size };
            // The agent's failure counts only if it is about the spec as it is now.
            let failure = status.growth_problem.filter(|_| local.current_ready().is_some());
            let failure = failure.map(|text| Problem::from_status(FAILED, &text, status.growth_cure.as_deref()));
            // A volume that is not Ready does not grow, and its claim must not say for ever that it does.
            let failure = failure.or_else(|| local.fault());
            next(sizes, failure, headroom(plan, local, owner))
        }
    };
    // A report that is normally a moment away is no cause for a warning.
    if step != Step::Refuse(Unusable::Unreported.into()) {
        plan.stop_waiting();
    } else if !plan.is_overdue(Wait::ReportForGrowth, PATIENCE) {
        step = Step::Wait;
    }

    match step {
        Step::Set(size) => plan.push(Action::Update(local.clone(), Update::Size(size))),
        Step::Finish(size) if local.spec.size != size => plan.push(Action::Update(local.clone(), Update::Size(size))),
        Step::Finish(size) => finish(plan, pv, &claim, owner, size),
        Step::Wait if has_condition(&claim, "Resizing", None) => {}
        Step::Wait => plan.push(Action::SetResizeStatus(claim, Resize::InProgress)),
        Step::Refuse(refusal) => {
            let context = format!("the volume cannot grow to {} on node {}", claim.requested, local.spec.node);
            let problem = refusal.problem(FAILED).context(context);
            plan.warn(owner.reference(), problem.clone());
            if !has_condition(&claim, "ControllerResizeError", Some(&problem)) {
                plan.push(Action::SetResizeStatus(claim, Resize::Failed(problem)));
            }
        }
    }
}

fn next(sizes: Sizes, agent_failure: Option<Problem>, headroom: Headroom) -> Step {
    let Sizes { requested, actual, in_spec } = sizes;
    if actual >= requested {
        return Step::Finish(actual);
    }
    // Without a report we do not know the unit, and would take a size that we have rounded up for too large.
    let is_unit_unknown = headroom.free == Err(Unusable::Unreported.into());
    let target = requested.round_up(headroom.unit);
    if (requested..=target).contains(&in_spec) {
        return agent_failure.map_or(Step::Wait, |failure| Step::Refuse(Refusal::AgentFailed(failure)));
    }
    match headroom.free {
        _ if target < in_spec && !is_unit_unknown => Step::Set(target),
        Ok(free) if target - in_spec <= free => Step::Set(target),
        Ok(free) => Step::Refuse(Refusal::Full { location: headroom.location, most: in_spec + free }),
        Err(refusal) => Step::Refuse(refusal),
    }
}

fn headroom(plan: &Plan<'_>, local: &Local, owner: &ClaimRef) -> Headroom {
    let location = local.spec.location.clone();
    let find_space = || {
        if plan.view.cluster.replacements.is_being_replaced(local.id.as_str()) {
            return Err(Refusal::BeingReplaced);
        }
        let spaces = space::on_node(plan.view, plan.memory, &local.spec.node, &[], plan.now.instant)?;
        let space = spaces.into_iter().find(|space| space.location == location);
        let space = space.ok_or_else(|| Refusal::NoPool(location.clone()))?;
        if !plan.view.cluster.may_use_pool(&owner.namespace, &space.pool) {
            return Err(Refusal::Forbidden { namespace: owner.namespace.clone(), pool: space.pool });
        }
        check_quota(&plan.view.cluster, owner)?;
        Ok(space)
    };
    match find_space() {
        Ok(space) => Headroom { location, unit: space.unit, free: space.free.map_err(Refusal::from) },
        Err(refusal) => Headroom { location, unit: Bytes::MIB, free: Err(refusal) },
    }
}

/// Kubernetes has checked the quota of the class that the claim names, which after a move may be another.
fn check_quota(cluster: &Cluster, owner: &ClaimRef) -> Result<(), Refusal> {
    let class = &owner.storage_class_name;
    if cluster.claims.get(&owner.key()).is_none_or(|claim| claim.class.as_ref() == Some(class)) {
        return Ok(());
    }
    match cluster.exceeded_quota(&owner.namespace, class) {
        Some((quota, limit)) => Err(Refusal::OverQuota { class: class.clone(), quota, limit }),
        None => Ok(()),
    }
}

fn finish(plan: &mut Plan<'_>, pv: &Arc<LocalPv>, claim: &Arc<GrowingClaim>, owner: &ClaimRef, size: Bytes) {
    if pv.size != size {
        plan.push(Action::SetPvSize(pv.clone(), size));
    }
    // A claim that was lowered after its volume had grown still pays for what it got.
    let charged = if size > claim.requested + ROUNDING { size } else { claim.requested };
    plan.push(Action::SetResizeStatus(claim.clone(), Resize::Done { size, charged }));
    let notice = Notice::normal("VolumeResizeSuccessful", format!("the volume has grown to {size}"));
    plan.push(Action::Inform(owner.reference(), notice));
}

/// Only the condition is compared, because older API servers drop `allocatedResourceStatuses`.
fn has_condition(claim: &GrowingClaim, kind: &str, problem: Option<&Problem>) -> bool {
    let message = problem.map(Problem::to_string);
    claim.conditions.iter().any(|condition| condition.type_ == kind && condition.message == message)
}

#[cfg(test)]
mod tests {
    use api::{LocalVolume, StorageNode, StoragePool};
    use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, ResourceQuota};
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cluster::testing::{merged, node_that_is_down, pending_claim},
        volumes::testing::{Scene, local, pool, pv, storage_node},
    };

    /// A volume of 100Mi in a pool of 1000Mi, whose claim asks for `requested`.
    fn growing(requested: &str, changes_to_local: Value) -> Scene {
        let mut scene = Scene::new();
        let bound = json!({"spec": {"volumeName": "pvc-c"}, "status": {"capacity": {"storage": "100Mi"}}});
        scene.put::<PersistentVolumeClaim>(merged(pending_claim("a/c", requested), bound));
        scene.put::<LocalVolume>(merged(local("c", "Committed", Some("Available")), changes_to_local));
        scene.put::<PersistentVolume>(pv("c"));
        scene
    }

    #[test]
    fn a_growth_is_set_awaited_and_finished() {
        let sized = |in_spec, actual| json!({"spec": {"size": in_spec}, "status": {"size": actual}});
        let failed = json!({"spec": {"size": "900Mi"}, "status": {"growthProblem": "no space"}});
        for (requested, local, expected) in [
            ("200Mi", json!({}), "set size 200Mi"),
            ("200Mi", sized("200Mi", "100Mi"), "resizing"),
            (
                "200Mi",
                sized("200Mi", "200Mi"),
                "set pv size 200Mi, resized to 200Mi for 200Mi, inform VolumeResizeSuccessful",
            ),
            ("1001Mi", json!({}), "warn c VolumeResizeFailed, resize failed"),
            ("900Mi", failed.clone(), "warn c VolumeResizeFailed, resize failed"),
            ("200Mi", failed, "set size 200Mi"),
            // The claim was lowered too late.
            ("200Mi", sized("200Mi", "900Mi"), "set size 900Mi"),
            (
                "200Mi",
                sized("900Mi", "900Mi"),
                "set pv size 900Mi, resized to 900Mi for 900Mi, inform VolumeResizeSuccessful",
            ),
        ] {
            assert_eq!(growing(requested, local.clone()).plan("c"), expected, "{requested} {local}");
        }
    }

    #[test]
    fn a_refusal_names_its_own_cause() {
        type Change = fn(&mut Scene);
        let cases: [(Change, &str); 4] = [
            (|scene| scene.put::<StorageNode>(storage_node("n1", "150Mi")), "to reach 150Mi at most; free some space"),
            (|scene| scene.put::<Node>(node_that_is_down("n1")), "on node n1: it is not Ready"),
            (|scene| scene.remove::<StoragePool>("p"), "no pool uses /p any more"),
            (
                |scene| {
                    scene.put::<StoragePool>(merged(
                        pool(),
                        json!({"spec": {"allowedNamespaces": {"matchLabels": {"name": "b"}}}}),
                    ))
                },
                "namespace a may not use pool p any more",
            ),
        ];
        for (change, words) in cases {
            let mut scene = growing("200Mi", json!({}));
            change(&mut scene);
            scene.plan("c");
            scene.assert_warned(words);
        }
    }

    #[test]
    fn a_claim_that_has_moved_to_a_class_grows_only_within_its_quota() {
        for (limit, expected) in [("300Mi", "set size 200Mi"), ("299Mi", "warn c VolumeResizeFailed, resize failed")] {
            let mut scene = growing("200Mi", json!({"spec": {"claim": {"storageClassName": "fast"}}}));
            let fast = json!({"spec": {"storageClassName": "fast"}});
            let bound = json!({"spec": {"volumeName": "pvc-c"}, "status": {"phase": "Bound", "capacity": {"storage": "100Mi"}}});
            scene.put::<PersistentVolumeClaim>(merged(pending_claim("a/c", "200Mi"), bound));
            scene.put::<PersistentVolume>(merged(pv("c"), fast.clone()));
            scene.put::<PersistentVolumeClaim>(merged(pending_claim("a/d", "100Mi"), fast));
            scene.put::<ResourceQuota>(json!({"metadata": {"namespace": "a", "name": "q"},
                "spec": {"hard": {"fast.storageclass.storage.k8s.io/requests.storage": limit}}}));
            assert_eq!(scene.plan("c"), expected);
        }
    }

    #[test]
    fn a_change_to_another_part_of_the_storage_node_does_not_hold_a_growth_up() {
        let mut scene = growing("200Mi", json!({}));
        let new_mount = json!({"metadata": {"generation": 2}, "spec": {"remotes": [{"name": "r", "filesystem": "f"}]}});
        scene.put::<StorageNode>(merged(storage_node("n1", "1000Mi"), new_mount));
        assert_eq!(scene.plan("c"), "set size 200Mi");
    }

    #[test]
    fn a_late_report_is_a_warning_only_after_30_s() {
        let mut scene = growing("200Mi", json!({}));
        scene.put::<StorageNode>(merged(storage_node("n1", "1000Mi"), json!({"status": {"pools": []}})));
        assert_eq!(scene.plan("c"), "resizing");
        assert_eq!(scene.after(29).plan("c"), "resizing");
        assert_eq!(scene.after(1).plan("c"), "warn c VolumeResizeFailed, resize failed");
        scene.assert_warned("has not reported yet; if this lasts, check the agent's pod");
    }

    fn step(requested: u64, actual: u64, in_spec: u64, free: u64) -> Step {
        let sizes =
            Sizes { requested: Bytes::mib(requested), actual: Bytes::mib(actual), in_spec: Bytes::mib(in_spec) };
        let location = Location::VolumeGroup("vg".into());
        next(sizes, None, Headroom { location, unit: Bytes::mib(4), free: Ok(Bytes::mib(free)) })
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_new_size_never_shrinks_a_volume_or_exceeds_the_free_space(
            requested in 1..200u64, actual in 1..100u64, pending in 0..100u64, free in 0..100u64,
        ) {
            if let Step::Set(size) = step(requested, actual, actual + pending, free) {
                prop_assert!(size >= Bytes::mib(requested) && size > Bytes::mib(actual));
                prop_assert!(size <= Bytes::mib(actual + pending + free) && size == size.round_up(Bytes::mib(4)));
                prop_assert_eq!(step(requested, actual, size.0 >> 20, 0), Step::Wait);
            }
        }
    }
}
