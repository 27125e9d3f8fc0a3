//! A volume's last steps: waiting for its node to erase it, and deleting its objects.

use std::{sync::Arc, time::Duration};

use api::{Explain, Problem, local_volume::reason, persistent_volume::NOT_DELETED};
use runtime::events::Notice;

use super::{
    memory::Wait,
    objects::{Local, LocalPv},
    plan::{Action, PATIENCE, Plan},
    steps::Objects,
};
use crate::cluster::Outage;

/// Twice as long as `orphans erase` waits.
const COMMAND_LIFE: Duration = Duration::from_secs(120);

/// A clone that has been admitted gets its data first.
pub(super) fn begin(plan: &mut Plan<'_>, local: &Arc<Local>, pvs: &[Arc<LocalPv>]) {
    let Some(copy) = plan.view.copies_by_source.first(&local.id.to_string(), 1).pop() else {
        return plan.push(Action::Erase(local.clone(), pvs.to_vec()));
    };
    let is_held_up = copy.current_ready().is_some_and(|ready| !ready.is_true() && ready.reason != reason::WORKING);
    if let Some(claim) = copy.spec.claim.as_ref().filter(|_| is_held_up) {
        let problem =
            Problem::new(NOT_DELETED, format!("claim {} is a clone that has not got its data yet", claim.key()));
        for pv in pvs {
            plan.warn(pv.reference(), problem.clone().with_cure("see to that claim's Events, or delete it"));
        }
    }
}

pub(super) fn delete_pv_only(plan: &mut Plan<'_>, pv: &Arc<LocalPv>) {
    plan.push(Action::DeletePv(pv.clone()));
    let message = format!("the data stays, because another PersistentVolume has the handle {}", pv.id);
    plan.push(Action::Inform(pv.reference(), Notice::normal("VolumeKept", message)));
}

pub(super) fn await_agent(plan: &mut Plan<'_>, local: &Arc<Local>, objects: &Objects) {
    let node = &local.spec.node;
    let outage = plan.view.cluster.outage(node);
    let node_departed = outage == Some(Outage::Departed);
    let wait = || Wait::Erasure { local_uid: local.revision().uid, node_departed };
    if objects.pvs.is_empty() {
        // A claim needs this object's name before it can try another node.
        if node_departed || (objects.claim.is_some() && plan.is_overdue(wait(), PATIENCE)) {
            plan.push(Action::Forget { local: local.clone(), seen_pvs: 0 });
        }
        return;
    }

    // Asking while the node is there too restarts the timer, should the node leave again.
    let grace = plan.view.config.departed_node_grace;
    if plan.is_overdue(wait(), grace) && node_departed {
        plan.push(Action::GiveUp(local.clone()));
        return finish(plan, local, &objects.pvs);
    }
    let failure = local.current_ready().filter(|ready| ready.reason != reason::WORKING);
    let problem = match (outage, failure) {
        (Some(Outage::Departed), _) => Problem::new(
            NOT_DELETED,
            format!(
                "it is not in the cluster. Unless it returns within {grace:?}, this object goes and the data stays on \
                 its disk"
            ),
        ),
        (Some(outage), _) => outage.problem(NOT_DELETED),
        // A shared volume's NFS server lets go of it a moment after its claim has gone.
        (None, Some(failure)) if failure.reason == reason::IN_USE && !plan.is_overdue(wait(), PATIENCE) => return,
        (None, Some(failure)) => failure.to_problem().with_reason(NOT_DELETED),
        (None, None) => return,
    };
    for pv in &objects.pvs {
        plan.warn(pv.reference(), problem.clone().context(format!("node {node} has not erased the volume")));
    }
}

/// If the LocalVolume of an interrupted `orphans erase` stayed, it would erase the orphan when nobody expects
/// that. Zeroing that has begun goes on without the object.
pub(super) fn expire(plan: &mut Plan<'_>, local: &Arc<Local>) {
    if plan.is_overdue(Wait::Command { local_uid: local.revision().uid }, COMMAND_LIFE) {
        plan.push(Action::DeleteLocal(local.clone()));
    }
}

pub(super) fn finish(plan: &mut Plan<'_>, local: &Arc<Local>, pvs: &[Arc<LocalPv>]) {
    for pv in pvs.iter().filter(|pv| pv.asks_for_erasure()) {
        plan.push(Action::DeletePv(pv.clone()));
    }
    plan.push(Action::DeleteLocal(local.clone()));
}

#[cfg(test)]
mod tests {
    use api::{LocalVolume, orphan::ERASES};
    use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
    use serde_json::json;

    use crate::{
        cluster::testing::{merged, node, node_that_is_down, pending_claim},
        volumes::testing::{Scene, local, pv},
    };

    fn erasing(reason: Option<&str>) -> Scene {
        let mut scene = Scene::new();
        scene.put::<LocalVolume>(local("c", "Erase", reason));
        scene.put::<PersistentVolume>(merged(pv("c"), json!({"status": {"phase": "Released"}})));
        scene
    }

    #[test]
    fn the_objects_go_only_once_the_agent_has_erased_the_volume() {
        for (reason, expected) in [
            (None, ""),
            (Some("Working"), ""),
            (Some("PoolUnavailable"), "warn pvc-c VolumeFailedDelete"),
            (Some("Erased"), "delete pv, delete local"),
        ] {
            let mut scene = erasing(reason);
            assert_eq!(scene.plan("c"), expected);
            assert_eq!(scene.after(86_400).plan("c"), expected);
        }
    }

    #[test]
    fn a_volume_that_is_still_in_use_has_30_s_before_it_is_warned_of() {
        let mut scene = erasing(Some("InUse"));
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(29).plan("c"), "");
        assert_eq!(scene.after(1).plan("c"), "warn pvc-c VolumeFailedDelete");
        assert_eq!(scene.after(86_400).plan("c"), "warn pvc-c VolumeFailedDelete");
    }

    #[test]
    fn a_node_that_is_down_is_waited_for_without_end() {
        let mut scene = erasing(None);
        scene.put::<Node>(node_that_is_down("n1"));
        assert_eq!(scene.plan("c"), "warn pvc-c VolumeFailedDelete");
        assert_eq!(scene.after(86_400).plan("c"), "warn pvc-c VolumeFailedDelete");
        scene.assert_warned("node n1 has not erased the volume: it is not Ready");
    }

    #[test]
    fn a_departed_node_is_given_up_after_a_grace_that_starts_again_if_it_returns() {
        let mut scene = erasing(None);
        scene.remove::<Node>("n1");
        assert_eq!(scene.plan("c"), "warn pvc-c VolumeFailedDelete");
        scene.after(3000).put::<Node>(node("n1"));
        assert_eq!(scene.plan("c"), "");
        scene.remove::<Node>("n1");
        scene.plan("c");
        assert_eq!(scene.after(3599).plan("c"), "warn pvc-c VolumeFailedDelete");
        assert_eq!(scene.after(1).plan("c"), "give up, delete pv, delete local");
    }

    #[test]
    fn an_abandoned_volume_keeps_its_claim_waiting_for_30_s_at_most() {
        let mut scene = Scene::new();
        scene.put::<LocalVolume>(local("c", "Erase", None));
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(600).plan("c"), "");
        scene.put::<PersistentVolumeClaim>(pending_claim("a/c", "100Mi"));
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(30).plan("c"), "forget");
    }

    #[test]
    fn the_request_of_an_interrupted_command_expires() {
        let mut scene = Scene::new();
        scene
            .put::<LocalVolume>(merged(local("c", "Erase", None), json!({"metadata": {"annotations": {ERASES: "x"}}})));
        assert_eq!(scene.plan("c"), "");
        assert_eq!(scene.after(119).plan("c"), "");
        assert_eq!(scene.after(1).plan("c"), "delete local");
    }
}
