//! A volume's next step, as a pure function of its objects. Two steps destroy storage: `Abandon`,
//! of a volume that never had a PersistentVolume, and `Erase`, which each of them must ask for.

use api::{
    local_volume::{State, reason},
    orphan::ERASES,
};
use kube::ResourceExt;

use super::objects::Terms;
use crate::observed::{Claim, Local, Persistent, Phase};

pub(super) struct Objects<'a> {
    pub(super) local: Option<&'a Local>,
    /// The claim that the volume is named after, while it waits.
    pub(super) claim: Option<&'a Claim>,
    /// The PersistentVolumes whose handle is the volume's id.
    pub(super) holders: Vec<&'a Persistent>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step<'a> {
    Rest,
    /// Find room for the claim, and order its volume.
    Admit(&'a Claim),
    /// The agent has not carried out the order yet.
    Await(&'a Local, &'a Claim),
    /// The agent could not make the volume: try elsewhere.
    Relocate(&'a Local, &'a Claim, &'a str),
    /// The volume is made: commit it, and make its PersistentVolume.
    Commit(&'a Local, &'a Claim),
    /// Nobody wants the uncommitted volume any more.
    Abandon(&'a Local),
    /// The volume is committed, but its PersistentVolume may not have been made.
    Publish(&'a Local),
    /// A PersistentVolume exists, so the volume may hold data, whatever its state says.
    Adopt(&'a Local),
    /// Write the LocalVolume again from this PersistentVolume.
    Rebuild(&'a Persistent),
    /// No PersistentVolume is about this storage: drop the LocalVolume, and leave an orphan.
    Forget(&'a Local),
    /// Keep finalizers, the recorded claim and Events true.
    Tend(Option<&'a Local>),
    /// This PersistentVolume asks for erasure, but another needs the data: only the object goes.
    Dismiss(&'a Persistent),
    Erase(&'a Local),
    AwaitErasure(&'a Local),
    /// The operator's command waits for this order and then removes it, unless it was interrupted.
    Expire(&'a Local),
    /// The storage is gone: remove the objects.
    Finish(&'a Local),
}

pub(super) fn next<'a>(objects: &Objects<'a>) -> Step<'a> {
    let Objects { local, claim, holders } = objects;
    let Some(local) = *local else {
        let lasting =
            |holder: &&&Persistent| !holder.terminating || holder.has_finalizer() || holder.phase == Phase::Bound;
        return match (holders.iter().filter(lasting).find(|holder| holder.attributes.is_ok()), claim) {
            (Some(holder), _) => Step::Rebuild(holder),
            (None, _) if !holders.is_empty() => Step::Tend(None),
            (None, Some(claim)) => Step::Admit(claim),
            (None, None) => Step::Rest,
        };
    };
    let described = holders.iter().any(|holder| holder.describes(&local.spec));
    match local.spec.state {
        _ if !holders.is_empty() && !described => Step::Forget(local),
        State::Provisioning if described => Step::Adopt(local),
        State::Provisioning => {
            match claim.filter(|claim| claim.selected_node.as_ref().is_none_or(|node| *node == local.spec.node)) {
                None => Step::Abandon(local),
                Some(claim) => match local.answer() {
                    None => Step::Await(local, claim),
                    Some(answer) if answer.reason == reason::AVAILABLE => Step::Commit(local, claim),
                    Some(answer) if answer.reason == reason::WORKING => Step::Await(local, claim),
                    Some(answer) => Step::Relocate(local, claim, &answer.message),
                },
            }
        }
        State::Committed if Terms::of(local).is_some() => Step::Publish(local),
        State::Committed if !described => Step::Forget(local),
        State::Committed if holders.iter().all(|holder| holder.asks_for_erasure() && holder.describes(&local.spec)) => {
            Step::Erase(local)
        }
        State::Committed => holders
            .iter()
            .find(|holder| holder.asks_for_erasure())
            .map_or(Step::Tend(Some(local)), |holder| Step::Dismiss(holder)),
        State::Erase if holders.is_empty() && local.annotations().contains_key(ERASES) => Step::Expire(local),
        State::Erase => match local.answer().map(|answer| answer.reason.as_str()) {
            Some(reason::ERASED) => Step::Finish(local),
            // The operator has had second thoughts. The LocalVolume comes back as `Committed`.
            _ if holders.iter().any(|holder| !holder.asks_for_erasure()) => Step::Forget(local),
            // Its claim must not wait for a disk that is away. Anything there becomes an orphan.
            Some(reason::POOL_UNAVAILABLE) if holders.is_empty() => Step::Forget(local),
            _ => Step::AwaitErasure(local),
        },
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use runtime::Cached;
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::{observed::FINALIZER, volumes::objects::tests::claim};

    fn local(state: &str, answer: Option<&str>, unpublished: bool) -> Local {
        let condition = |reason| {
            json!({"type": "Ready", "status": "True", "reason": reason, "message": "",
            "observedGeneration": 1, "lastTransitionTime": "2026-01-01T00:00:00Z"})
        };
        let annotations =
            if unpublished { json!({api::local_volume::PENDING: r#"{"accessModes": []}"#}) } else { json!({}) };
        let object = json!({
            "metadata": {"name": "pvc-1", "generation": 1, "annotations": annotations},
            "spec": {"state": state, "node": "n1", "pool": "p", "location": {"directory": "/p"}, "size": "1Gi", "filesystem": "ext4"},
            "status": {"conditions": answer.map(condition).as_slice()},
        });
        Local::from_source(from_value(object).unwrap()).unwrap()
    }

    fn holder(phase: &str, policy: &str, edit: impl FnOnce(&mut Value)) -> Persistent {
        let mut object = json!({
            "metadata": {"name": "pvc-1", "finalizers": [FINALIZER], "annotations": {"pv.kubernetes.io/provisioned-by": "csi.mountwright.dev"}},
            "spec": {
                "capacity": {"storage": "1Gi"}, "persistentVolumeReclaimPolicy": policy,
                "claimRef": {"namespace": "n", "name": "c", "uid": "1"},
                "csi": {"driver": "csi.mountwright.dev", "volumeHandle": "pvc-1", "volumeAttributes": {"node": "n1", "pool": "p", "directory": "/p"}},
            },
            "status": {"phase": phase},
        });
        edit(&mut object);
        Persistent::from_source(from_value(object).unwrap()).unwrap()
    }

    fn step(local: Option<&Local>, claim: Option<&Claim>, holders: &[Persistent]) -> String {
        let step = format!("{:?}", next(&Objects { local, claim, holders: holders.iter().collect() }));
        step.split('(').next().unwrap().to_owned()
    }

    #[test]
    fn a_volume_goes_from_claim_to_erasure() {
        let claim = Some(&claim(json!({})));
        let (bound, released) = ([holder("Bound", "Delete", |_| ())], [holder("Released", "Delete", |_| ())]);
        assert_eq!(step(None, claim, &[]), "Admit");
        assert_eq!(step(Some(&local("Provisioning", None, true)), claim, &[]), "Await");
        assert_eq!(step(Some(&local("Provisioning", Some("NoSpace"), true)), claim, &[]), "Relocate");
        assert_eq!(step(Some(&local("Provisioning", Some("Available"), true)), claim, &[]), "Commit");
        assert_eq!(step(Some(&local("Committed", None, true)), None, &[]), "Publish");
        assert_eq!(step(Some(&local("Committed", None, false)), None, &bound), "Tend");
        assert_eq!(step(Some(&local("Committed", None, false)), None, &released), "Erase");
        assert_eq!(step(Some(&local("Erase", Some("InUse"), false)), None, &released), "AwaitErasure");
        assert_eq!(step(Some(&local("Erase", Some("Erased"), false)), None, &released), "Finish");
        assert_eq!(step(None, None, &[]), "Rest");
    }

    #[test]
    fn a_released_volume_stays_unless_everything_says_delete() {
        let committed = local("Committed", None, false);
        let stripped = |pv: &mut Value| {
            pv["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
            pv["metadata"]["finalizers"] = json!(["kubernetes.io/pv-protection"]);
        };
        for kept in [
            holder("Released", "Retain", |_| ()),
            holder("Released", "Delete", |pv| pv["spec"]["claimRef"] = Value::Null),
            holder("Released", "Delete", |pv| pv["metadata"]["annotations"] = Value::Null),
            holder("Released", "Delete", stripped),
        ] {
            assert_eq!(step(Some(&committed), None, &[kept]), "Tend");
        }
        let shared = [holder("Released", "Delete", |_| ()), holder("Bound", "Retain", |_| ())];
        assert_eq!(step(Some(&committed), None, &shared), "Dismiss");
    }

    #[test]
    fn an_erasure_that_has_not_happened_yet_can_be_called_off() {
        assert_eq!(step(Some(&local("Erase", None, false)), None, &[holder("Released", "Retain", |_| ())]), "Forget");
    }

    #[test]
    fn a_missing_object_is_rebuilt_or_forgotten() {
        let moved = [holder("Bound", "Delete", |pv| pv["spec"]["csi"]["volumeAttributes"]["directory"] = json!("/q"))];
        assert_eq!(step(None, Some(&claim(json!({}))), &moved), "Rebuild");
        assert_eq!(step(Some(&local("Committed", None, false)), None, &moved), "Forget");
        assert_eq!(step(Some(&local("Committed", None, false)), None, &[]), "Forget");
    }

    proptest! {
        #![proptest_config(lab::seeded())]

        #[test]
        fn nothing_is_destroyed_that_a_persistent_volume_still_needs(
            state in "Provisioning|Committed",
            answer in prop::option::of("Available|NoSpace|Missing|Erased"),
            unpublished: bool,
            claimed: bool,
            holders in prop::collection::vec(("Bound|Released|Available", "Delete|Retain", "n1|n2"), 0..3),
        ) {
            let objects: Vec<_> = holders.iter().map(|(phase, policy, node)| {
                holder(phase, policy, |pv| pv["spec"]["csi"]["volumeAttributes"]["node"] = json!(node))
            }).collect();
            let local = local(&state, answer.as_deref(), unpublished);
            match step(Some(&local), claimed.then(|| claim(json!({}))).as_ref(), &objects).as_str() {
                "Abandon" | "Relocate" | "Await" | "Commit" => prop_assert!(state == "Provisioning" && holders.is_empty()),
                "Erase" => {
                    prop_assert!(!holders.is_empty());
                    prop_assert!(holders.iter().all(|found| *found == ("Released".into(), "Delete".into(), "n1".into())));
                }
                other => prop_assert!(!["Finish", "AwaitErasure", "Admit"].contains(&other)),
            }
        }
    }
}
