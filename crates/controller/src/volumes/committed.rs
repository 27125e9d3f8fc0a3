//! Looks after a volume that may hold data: its PersistentVolumes' finalizers, what its LocalVolume says of
//! its use, and the Events about its health.

use std::sync::Arc;

use api::{
    Explain, Problem,
    persistent_volume::{Phase, UNHEALTHY},
};

use super::{
    growth,
    objects::{Local, LocalPv},
    plan::{Action, Plan, Update},
    steps::Objects,
};

pub(super) fn maintain(plan: &mut Plan<'_>, objects: &Objects) {
    for pv in &objects.pvs {
        keep_finalizer(plan, pv);
        if let Err(error) = &pv.attributes {
            plan.warn(pv.reference(), error.problem("InvalidAttributes"));
        }
    }
    let Some(local) = &objects.local else { return plan.stop_waiting() };
    let bound = objects.pvs.iter().find(|pv| pv.phase == Phase::Bound && pv.describes(&local.spec));
    let claim = bound.and_then(|pv| pv.claim.as_ref());
    if let Some(pv) = objects.pvs.first().filter(|_| claim.is_none()) {
        report_fault(plan, local, pv);
    }

    let mounted = bound.is_some_and(|pv| pv.inherited_from.is_some() && has_host_path_alone(plan, pv));
    let read_only = bound.or(objects.pvs.first()).is_some_and(|pv| pv.read_only);
    // A released volume remembers the claim that it had.
    let claim = claim.or(local.spec.claim.as_ref());
    if claim != local.spec.claim.as_ref() || mounted != local.spec.mounted || read_only != local.spec.read_only {
        plan.push(Action::Update(local.clone(), Update::Use { claim: claim.cloned(), mounted, read_only }));
    } else if let Some(pv) = bound {
        growth::follow_claim(plan, local, pv);
    } else {
        plan.stop_waiting();
    }
}

fn keep_finalizer(plan: &mut Plan<'_>, pv: &Arc<LocalPv>) {
    let will_be_erased = pv.ours_to_delete && pv.claim.is_some() && pv.attributes.is_ok();
    // On an inherited volume, our finalizer would block the way back to local-lvm-provisioner.
    let is_wanted = will_be_erased && pv.inherited_from.is_none();
    // The API server takes no new finalizer on an object that is being deleted.
    let is_too_late = is_wanted && pv.terminating;
    if is_wanted != pv.has_finalizer() && !is_too_late {
        plan.push(Action::SetFinalizer(pv.clone(), is_wanted));
    }
}

/// A bound volume's fault is its claim's, and `health` reports it there.
fn report_fault(plan: &mut Plan<'_>, local: &Local, pv: &LocalPv) {
    if let Some(fault) = local.fault() {
        plan.warn(pv.reference(), fault.with_reason(UNHEALTHY).context(format!("on node {}", local.spec.node)));
    }
}

/// local-lvm-provisioner gave the claims `a-b/c` and `a/b-c` one path. Mounting either volume there would show
/// its data to the other's pods.
fn has_host_path_alone(plan: &mut Plan<'_>, pv: &LocalPv) -> bool {
    let others = plan.view.others_at_host_path(pv);
    let Some(other) = others.iter().find(|other| other.phase == Phase::Bound) else { return true };
    if let Some(claim) = &pv.claim {
        let cause =
            format!("PersistentVolume {} has the same hostPath, so neither will be mounted again", other.revision.name);
        plan.warn(
            claim.reference(),
            Problem::new(UNHEALTHY, cause).with_cure("create one of them again with another path"),
        );
    }
    false
}

#[cfg(test)]
mod tests {
    use api::LocalVolume;
    use k8s_openapi::api::core::v1::PersistentVolume;
    use serde_json::{Value, json};

    use crate::{
        cluster::testing::{DELETED, merged},
        volumes::testing::{Scene, local, pv},
    };

    #[test]
    fn a_committed_volume_follows_its_persistent_volume() {
        for (changes, reason, expected) in [
            (json!({}), "Available", ""),
            (json!({"metadata": {"finalizers": null}}), "Available", "add finalizer"),
            (json!({"metadata": {"deletionTimestamp": DELETED}}), "Available", ""),
            (json!({"metadata": {"finalizers": [], "deletionTimestamp": DELETED}}), "Available", ""),
            (json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}), "Available", "remove finalizer"),
            (json!({"spec": {"mountOptions": ["ro"]}}), "Available", "use by c read-only"),
            (json!({"spec": {"claimRef": {"name": "next"}}}), "Available", "use by next"),
            (json!({"spec": {"claimRef": null}, "status": {"phase": "Available"}}), "Available", "remove finalizer"),
            (json!({}), "Missing", ""),
            (json!({"status": {"phase": "Available"}}), "Missing", "warn pvc-c VolumeUnhealthy"),
        ] {
            let mut scene = Scene::new();
            scene.put::<LocalVolume>(local("c", "Committed", Some(reason)));
            scene.put::<PersistentVolume>(merged(pv("c"), changes.clone()));
            assert_eq!(scene.plan("c"), expected, "{changes} {reason}");
        }
    }

    #[test]
    fn a_persistent_volume_that_does_not_say_where_it_is_gets_an_event_and_no_finalizer() {
        let mut scene = Scene::new();
        scene.put::<PersistentVolume>(merged(pv("c"), json!({"spec": {"csi": {"volumeAttributes": {"pool": null}}}})));
        assert_eq!(scene.plan("c"), "remove finalizer, warn pvc-c InvalidAttributes");
        scene.assert_warned("lacks spec.csi.volumeAttributes.pool; create it again");
    }

    #[test]
    fn an_inherited_volume_is_mounted_unless_another_has_its_host_path() {
        let inherited = |name: &str| -> Value {
            let hostname = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": ["n1"]});
            let changes = json!({
                "metadata": {"finalizers": null, "annotations": {api::persistent_volume::PROVISIONED_BY: "old"}},
                "spec": {"csi": null, "hostPath": {"path": "/data/x"},
                    "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [hostname]}]}}},
            });
            merged(pv(name), changes)
        };
        let mut scene = Scene::new();
        let at_host_path = json!({"spec": {"location": {"directory": null, "hostPath": "/data/x"}}});
        scene.put::<LocalVolume>(merged(local("c", "Committed", Some("Available")), at_host_path));
        scene.put::<PersistentVolume>(inherited("c"));
        assert_eq!(scene.plan("c"), "use by c mounted");
        scene.put::<PersistentVolume>(inherited("d"));
        assert_eq!(scene.plan("c"), "warn c VolumeUnhealthy");
    }
}
