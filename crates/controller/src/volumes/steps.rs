//! A volume's state machine: its next step, as a pure function of its objects. Two steps destroy storage:
//! `Abandon`, of a volume that never had a PersistentVolume, and `Erase`, which each of them must ask for.

use std::sync::Arc;

use api::{
    Condition,
    local_volume::{State, reason},
    orphan::ERASES,
    persistent_volume::Phase,
};
use kube::ResourceExt;

use super::objects::{Local, LocalPv, PendingSettings};
use crate::cluster::PendingClaim;

pub(super) struct Objects {
    pub(super) local: Option<Arc<Local>>,
    /// The claim that the volume is named after, while that is pending.
    pub(super) claim: Option<Arc<PendingClaim>>,
    /// The PersistentVolumes whose handle is the volume's id.
    pub(super) pvs: Vec<Arc<LocalPv>>,
    /// A move or a restore fills it, or keeps it as an original.
    pub(super) is_held: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step<'a> {
    Nothing,
    /// Find space for the claim, and create its LocalVolume.
    Admit(&'a Arc<PendingClaim>),
    /// The agent has not made the volume yet.
    AwaitAgent(&'a Arc<Local>, &'a Arc<PendingClaim>),
    /// The volume starts as a copy, which can take hours.
    FollowCopy(&'a Arc<Local>, &'a Arc<PendingClaim>),
    /// The agent could not make the volume: try elsewhere.
    Relocate(&'a Arc<Local>, &'a Arc<PendingClaim>, &'a Condition),
    /// The volume is made: commit it, and create its PersistentVolume.
    Commit(&'a Arc<Local>, &'a Arc<PendingClaim>),
    /// Nobody wants the uncommitted volume any more.
    Abandon(&'a Arc<Local>),
    /// The volume is committed, but its PersistentVolume may not have been created.
    Publish(&'a Arc<Local>),
    /// A PersistentVolume exists, so the volume may hold data, whatever its state says.
    Adopt(&'a Arc<Local>),
    /// Create the LocalVolume again from this PersistentVolume.
    Rebuild(&'a Arc<LocalPv>),
    /// No PersistentVolume is about this storage: delete the LocalVolume, and leave an orphan.
    Forget(&'a Arc<Local>),
    /// Keep the finalizers, the recorded claim, the size and the Events right.
    Maintain,
    /// This PersistentVolume asks for erasure, but another needs the data.
    DeletePvOnly(&'a Arc<LocalPv>),
    Erase(&'a Arc<Local>),
    AwaitErasure(&'a Arc<Local>),
    /// `orphans erase` created this LocalVolume. It deletes it too, unless it was interrupted.
    Expire(&'a Arc<Local>),
    /// The storage is gone: delete the objects.
    Finish(&'a Arc<Local>),
}

pub(super) fn next(objects: &Objects) -> Step<'_> {
    let Objects { local, claim, pvs, is_held } = objects;
    let Some(local) = local else { return without_local_volume(objects) };
    let has_pv = pvs.iter().any(|pv| pv.describes(&local.spec));
    if !pvs.is_empty() && !has_pv {
        return Step::Forget(local);
    }
    match local.spec.state {
        State::Provisioning | State::Committed if *is_held && !has_pv => Step::Nothing,
        State::Provisioning if has_pv => Step::Adopt(local),
        State::Provisioning => while_provisioning(local, claim.as_ref()),
        State::Committed if PendingSettings::of(local).is_some() => Step::Publish(local),
        State::Committed if !has_pv => Step::Forget(local),
        State::Committed if pvs.iter().all(|pv| pv.asks_for_erasure() && pv.describes(&local.spec)) => {
            Step::Erase(local)
        }
        State::Committed => pvs.iter().find(|pv| pv.asks_for_erasure()).map_or(Step::Maintain, Step::DeletePvOnly),
        State::Erase => while_erasing(local, pvs),
    }
}

fn without_local_volume(objects: &Objects) -> Step<'_> {
    let stays = |pv: &LocalPv| !pv.terminating || pv.has_finalizer() || pv.phase == Phase::Bound;
    if let Some(pv) = objects.pvs.iter().find(|pv| stays(pv) && pv.attributes.is_ok()) {
        Step::Rebuild(pv)
    } else if !objects.pvs.is_empty() {
        Step::Maintain
    } else {
        objects.claim.as_ref().map_or(Step::Nothing, Step::Admit)
    }
}

fn while_provisioning<'a>(local: &'a Arc<Local>, claim: Option<&'a Arc<PendingClaim>>) -> Step<'a> {
    let wants_this_node =
        |claim: &&Arc<PendingClaim>| claim.selected_node.as_ref().is_none_or(|node| *node == local.spec.node);
    let Some(claim) = claim.filter(wants_this_node) else { return Step::Abandon(local) };
    match local.current_ready() {
        _ if matches!(claim.data_source(), Ok(Some(_))) => Step::FollowCopy(local, claim),
        Some(ready) if ready.reason == reason::AVAILABLE => Step::Commit(local, claim),
        Some(ready) if ready.reason != reason::WORKING => Step::Relocate(local, claim, ready),
        _ => Step::AwaitAgent(local, claim),
    }
}

fn while_erasing<'a>(local: &'a Arc<Local>, pvs: &[Arc<LocalPv>]) -> Step<'a> {
    if pvs.is_empty() && local.annotations().contains_key(ERASES) {
        return Step::Expire(local);
    }
    match local.current_ready().map(|ready| ready.reason.as_str()) {
        Some(reason::ERASED) => Step::Finish(local),
        // Someone has changed the reclaim policy in time. The LocalVolume is rebuilt as `Committed`.
        _ if pvs.iter().any(|pv| !pv.asks_for_erasure()) => Step::Forget(local),
        // Its claim must not wait for a disk that is away. Anything on that disk becomes an orphan.
        Some(reason::POOL_UNAVAILABLE) if pvs.is_empty() => Step::Forget(local),
        _ => Step::AwaitErasure(local),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cluster::testing::{DELETED, cached, merged, pending_claim},
        volumes::testing::{self, pending},
    };

    fn local(state: &str, reason: Option<&str>, is_pending: bool) -> Option<Value> {
        let local = testing::local("c", state, reason);
        Some(if is_pending { pending(local) } else { local })
    }

    fn pv(phase: &str, policy: &str, changes: Value) -> Value {
        let basics = json!({"spec": {"persistentVolumeReclaimPolicy": policy}, "status": {"phase": phase}});
        merged(merged(testing::pv("c"), basics), changes)
    }

    fn step(local: Option<Value>, has_claim: bool, pvs: &[Value]) -> String {
        let objects = Objects {
            local: local.map(|local| Arc::new(cached(local))),
            claim: has_claim.then(|| Arc::new(cached(pending_claim("a/c", "1Gi")))),
            pvs: pvs.iter().map(|pv| Arc::new(cached(pv.clone()))).collect(),
            is_held: false,
        };
        format!("{:?}", next(&objects)).split('(').next().unwrap().to_owned()
    }

    #[test]
    fn a_volume_goes_from_claim_to_erasure() {
        let bound = [pv("Bound", "Delete", json!({}))];
        let released = [pv("Released", "Delete", json!({}))];
        assert_eq!(step(None, true, &[]), "Admit");
        assert_eq!(step(local("Provisioning", None, true), true, &[]), "AwaitAgent");
        assert_eq!(step(local("Provisioning", Some("NoSpace"), true), true, &[]), "Relocate");
        assert_eq!(step(local("Provisioning", Some("Available"), true), true, &[]), "Commit");
        assert_eq!(step(local("Committed", None, true), false, &[]), "Publish");
        assert_eq!(step(local("Committed", None, false), false, &bound), "Maintain");
        assert_eq!(step(local("Committed", None, false), false, &released), "Erase");
        assert_eq!(step(local("Erase", Some("InUse"), false), false, &released), "AwaitErasure");
        assert_eq!(step(local("Erase", Some("Erased"), false), false, &released), "Finish");
        assert_eq!(step(None, false, &[]), "Nothing");
    }

    #[test]
    fn a_released_volume_stays_unless_everything_says_delete() {
        let stripped =
            json!({"metadata": {"deletionTimestamp": DELETED, "finalizers": ["kubernetes.io/pv-protection"]}});
        for kept in [
            pv("Released", "Retain", json!({})),
            pv("Released", "Delete", json!({"spec": {"claimRef": null}})),
            pv("Released", "Delete", json!({"spec": {"claimRef": {"uid": ""}}})),
            pv("Released", "Delete", json!({"metadata": {"annotations": null}})),
            pv("Released", "Delete", stripped),
        ] {
            assert_eq!(step(local("Committed", None, false), false, &[kept]), "Maintain");
        }
        let shared = [pv("Released", "Delete", json!({})), pv("Bound", "Retain", json!({}))];
        assert_eq!(step(local("Committed", None, false), false, &shared), "DeletePvOnly");
    }

    #[test]
    fn an_erasure_that_has_not_happened_yet_can_be_called_off() {
        assert_eq!(step(local("Erase", None, false), false, &[pv("Released", "Retain", json!({}))]), "Forget");
    }

    #[test]
    fn a_missing_object_is_rebuilt_or_forgotten() {
        let moved = [pv("Bound", "Delete", json!({"spec": {"csi": {"volumeAttributes": {"directory": "/q"}}}}))];
        assert_eq!(step(None, true, &moved), "Rebuild");
        assert_eq!(step(local("Committed", None, false), false, &moved), "Forget");
        assert_eq!(step(local("Committed", None, false), false, &[]), "Forget");
    }

    #[test]
    fn a_volume_that_a_move_holds_needs_no_persistent_volume() {
        for state in ["Provisioning", "Committed"] {
            let local = local(state, Some("Available"), false).map(|local| Arc::new(cached(local)));
            assert_eq!(next(&Objects { local, claim: None, pvs: Vec::new(), is_held: true }), Step::Nothing);
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn nothing_is_destroyed_that_a_persistent_volume_still_needs(
            state in "Provisioning|Committed",
            reason in prop::option::of("Available|NoSpace|Missing|Erased"),
            is_pending: bool,
            has_claim: bool,
            pvs in prop::collection::vec(("Bound|Released|Available", "Delete|Retain", "n1|n2"), 0..3),
        ) {
            let objects: Vec<_> = pvs.iter().map(|(phase, policy, node)| {
                pv(phase, policy, json!({"spec": {"csi": {"volumeAttributes": {"node": node}}}}))
            }).collect();
            match step(local(&state, reason.as_deref(), is_pending), has_claim, &objects).as_str() {
                "Abandon" | "Relocate" | "AwaitAgent" | "Commit" => prop_assert!(state == "Provisioning" && pvs.is_empty()),
                "Erase" => {
                    prop_assert!(!pvs.is_empty());
                    prop_assert!(pvs.iter().all(|found| *found == ("Released".into(), "Delete".into(), "n1".into())));
                }
                other => prop_assert!(!["Finish", "AwaitErasure", "Admit"].contains(&other)),
            }
        }
    }
}
