//! What a move or a restore has left. The records on the disks say which of a claim's volumes is current, whatever
//! etcd has lost.

use api::{
    builtin,
    local_volume::{ClaimRef, State, Step, reason},
    orphan::Orphan,
    persistent_volume::Volume,
    volume_replacement::PLACEHOLDER,
};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;

use crate::cli::{
    cluster::{Cluster, claim_of, is_within, key, named, volume_of},
    orphans::{Found, List},
    plan::{Action, Plan},
};

#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    Current,
    /// Why its claim should not get it.
    Outdated(String),
    /// Its successor may be where nobody has looked, or is gone.
    Unsure(String),
}

pub(super) fn standing(cluster: &Cluster, list: &List, orphan: &Orphan) -> Standing {
    if let Some(id) = &orphan.successor {
        // A later move may have erased the successor in turn.
        let is_in_its_place = |other: &Found| {
            let other = &other.orphan;
            other.successor.is_none() && !other.standby && other.claim == orphan.claim
        };
        let is_recovered = |local: &api::LocalVolume| {
            let is_open = local.spec.succession.is_none() && local.name_any() != orphan.id;
            is_open
                && local.spec.state == State::Committed
                && local.spec.claim.as_ref().map(ClaimRef::key) == orphan.claim
        };
        let has_heir = list.orphans.iter().any(is_in_its_place) || cluster.locals.iter().any(is_recovered);
        let is_outdated = match find(list, id) {
            Some(successor) => orphan.replaced || !successor.standby,
            None => named(&cluster.locals, id).is_some() || (orphan.replaced && has_heir),
        };
        let may_be_elsewhere = find(list, id).is_none() && (orphan.replaced || !list.notes.is_empty());
        return match (is_outdated, may_be_elsewhere) {
            (true, _) => Standing::Outdated(format!("{id} has replaced it")),
            (false, true) => Standing::Unsure(id.clone()),
            (false, false) => Standing::Current,
        };
    }
    let was_given =
        list.orphans.iter().any(|other| other.orphan.replaced && other.orphan.successor.as_ref() == Some(&orphan.id))
            || cluster.locals.iter().any(|local| replaced_by(local) == Some(&orphan.id));
    if orphan.standby && !was_given {
        return Standing::Outdated("it was made to replace its claim's volume, and never did".into());
    }
    Standing::Current
}

fn find<'a>(list: &'a List, id: &str) -> Option<&'a Orphan> {
    list.orphans.iter().map(|found| &found.orphan).find(|orphan| orphan.id == id)
}

/// The successor that the volume's record says its claim was given.
fn replaced_by(local: &api::LocalVolume) -> Option<&String> {
    local
        .status
        .as_ref()?
        .closed_for
        .as_ref()
        .filter(|_| local.fault().is_some_and(|fault| fault.reason == reason::REPLACED))
}

/// The PersistentVolume that the orphan has had, if a restored etcd has given it back to an earlier volume.
pub(super) fn outdated_volume<'a>(cluster: &'a Cluster, found: &Found) -> Option<&'a PersistentVolume> {
    let volume = named(&cluster.volumes, found.orphan.volume_name.as_ref()?)?;
    let is_gone = |id: &str| {
        let fault = named(&cluster.locals, id).and_then(api::LocalVolume::fault);
        fault.is_some_and(|fault| [reason::CLOSED, reason::REPLACED, reason::MISSING].contains(&&*fault.reason))
    };
    // Another driver's volume keeps no record of its import.
    let is_outdated = Volume::parse(volume).local_handle().is_none_or(is_gone);
    (is_outdated && claim_of(volume) == found.orphan.claim).then_some(volume)
}

/// Undoes what a move had begun, if nothing is left to finish it.
pub(super) fn undo_lost_moves(plan: &mut Plan, cluster: &Cluster, list: &List, namespace: Option<&str>) {
    if cluster.hides::<api::VolumeReplacement>() {
        return;
    }
    let abandoned = cluster
        .claims
        .iter()
        .filter(|claim| is_within(namespace, Some(&key(*claim))) && !cluster.is_being_replaced(claim));
    for claim in abandoned {
        let Some(object) = volume_of(claim).and_then(|name| named(&cluster.volumes, name)) else { continue };
        let volume = Volume::parse(object);
        if volume.claim.as_ref().is_some_and(|owner| owner.uid.is_none() && owner.name.starts_with(PLACEHOLDER)) {
            let (namespace, uid) = (claim.namespace(), claim.uid());
            let owner =
                builtin::reference("PersistentVolumeClaim", namespace.as_deref(), &claim.name_any(), uid.as_deref());
            let summary = format!("give PersistentVolume {} back to claim {}, as Retain", volume.name, key(claim));
            plan.add(summary, [Action::Rebind((&object.metadata).into(), owner.into())]);
        }

        let Some(local) = volume.local_handle().and_then(|id| named(&cluster.locals, id)) else { continue };
        let ordered =
            local.spec.succession.as_ref().filter(|order| order.step == Step::Close).map(|order| &order.successor);
        let Some(successor) = ordered.or_else(|| local.status.as_ref()?.closed_for.as_ref()) else { continue };
        let id = local.name_any();
        let is_replaced = replaced_by(local).is_some();
        let has_heir = list.orphans.iter().any(|found| {
            outdated_volume(cluster, found) == Some(object)
                && standing(cluster, list, &found.orphan) == Standing::Current
        });
        if has_heir {
            continue;
        }
        if is_replaced || (find(list, successor).is_none() && !list.notes.is_empty()) {
            plan.refused.push(format!(
                "{id} of claim {} was closed for {successor}, which was not found; bring that one's node back, or to go on \
                 with the older data run `mountwright recover {id}`",
                key(claim)
            ));
        } else {
            plan.add(format!("open {id} of claim {} again", key(claim)), [Action::Reopen(id, successor.clone())]);
        }
    }
}

/// For a volume that the user has named. Returns whether it is a closed one.
pub(super) fn reopen(plan: &mut Plan, cluster: &Cluster, id: &str) -> bool {
    let closed_for = named(&cluster.locals, id).and_then(|local| local.status.as_ref()?.closed_for.as_ref());
    let Some(successor) = closed_for else { return false };
    let summary = format!("open {id} again, without what may have been written to {successor}");
    plan.add(summary, [Action::Reopen(id.into(), successor.clone())]);
    true
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::{
        cluster::tests::{bind, cluster, orphan, ready_condition, report},
        recover::plan,
    };

    /// A volume of `team/data`, whose PersistentVolume had the name `a`.
    fn volume(id: &str, marks: Value) -> Value {
        let mut found = orphan(id, "team/data");
        found["volumeName"] = json!((id != "a").then_some("a"));
        marks.as_object().into_iter().flatten().for_each(|(key, value)| found[key] = value.clone());
        found
    }

    /// Each new PersistentVolume as `NAME=HANDLE`, with `+` if it reopens its volume; other actions; and `!` for a refusal.
    fn outcome(orphans: &[Value], ids: &[&str], edit: impl FnOnce(&mut Value)) -> String {
        let cluster = cluster(|all| {
            report(all)["orphans"] = json!(orphans);
            edit(all);
        });
        let plan = plan(&cluster, None, &Vec::from_iter(ids.iter().map(ToString::to_string)));
        let actions = plan.steps.iter().flat_map(|step| &step.actions).map(|action| match action {
            Action::Create(made) => {
                let reopens = if made.annotations().contains_key(api::orphan::REOPENS) { "+" } else { "" };
                format!("{}={}{reopens}", made.name_any(), Volume::parse(made).local_handle().unwrap())
            }
            other => format!("{other:?}").split('(').next().unwrap().into(),
        });
        Vec::from_iter(actions.chain(plan.refused.iter().map(|_| "!".into()))).join(" ")
    }

    #[test]
    fn the_records_alone_say_which_volume_is_current() {
        let open = |id| volume(id, json!({}));
        let standby = |id| volume(id, json!({"standby": true}));
        let closed = |id, next: &str| volume(id, json!({"successor": next}));
        let replaced = |id, next: &str| volume(id, json!({"successor": next, "replaced": true}));
        let cases: &[(&[Value], _)] = &[
            (&[open("a"), standby("b")], "a=a"),
            (&[closed("a", "b")], "a=a+"),
            (&[closed("a", "b"), standby("b")], "a=a+"),
            (&[closed("a", "b"), open("b")], "a=b"),
            (&[replaced("a", "b"), standby("b")], "a=b"),
            (&[replaced("a", "b"), open("b")], "a=b"),
            (&[replaced("a", "b"), replaced("b", "c"), open("c")], "a=c"),
            (&[replaced("a", "b"), open("c")], "a=c"),
            (&[replaced("a", "b"), closed("b", "c"), standby("c")], "a=b+"),
            (&[replaced("a", "b")], "!"),
            (&[standby("b")], ""),
        ];
        for (orphans, expected) in cases {
            assert_eq!(outcome(orphans, &[], |_| {}), *expected, "{orphans:?}");
        }
        let with_unsearched_node =
            |all: &mut Value| all["nodes"].as_array_mut().unwrap().push(json!({"metadata": {"name": "m"}}));
        assert_eq!(outcome(&[closed("a", "b")], &[], with_unsearched_node), "!");
        assert_eq!(outcome(&[replaced("a", "b")], &["a"], |_| {}), "a=a+");
        let has_recovered_c = |all: &mut Value| {
            all["locals"] = json!([{"metadata": {"name": "c"}, "spec": {"state": "Committed", "node": "n", "pool": "p", "size": "32Mi",
                "location": {"directory": "/p"}, "filesystem": "xfs", "claim": {"namespace": "team", "name": "data", "uid": "u"}}}]);
        };
        assert_eq!(outcome(&[replaced("a", "b")], &[], has_recovered_c), "");
        let has_moved_on = |all: &mut Value| {
            bind(all, "a", "n");
            all["volumes"][0]["spec"]["csi"]["volumeHandle"] = json!("b");
        };
        assert_eq!(outcome(&[replaced("a", "b")], &["a"], has_moved_on), "recovered-a=a+");
    }

    #[test]
    fn a_restored_etcd_is_made_to_follow_the_records() {
        let with_fault = |reason: &'static str| {
            move |all: &mut Value| {
                bind(all, "a", "n");
                let status = json!({"conditions": ready_condition("False", reason, ""), "closedFor": (reason != "Missing").then_some("b")});
                all["locals"] = json!([{"metadata": {"name": "a"}, "status": status, "spec": {"state": "Committed", "node": "n",
                    "pool": "p", "location": {"directory": "/p"}, "size": "32Mi", "filesystem": "xfs"}}]);
            }
        };
        let [open, standby] = [json!({}), json!({"standby": true})].map(|marks| vec![volume("b", marks)]);
        for (reason, orphans, ids, expected) in [
            ("Replaced", &open, &[][..], "Release a=b"),
            ("Replaced", &standby, &[], "Release a=b"),
            ("Replaced", &vec![], &[], "!"),
            ("Replaced", &vec![], &["a"], "Reopen"),
            ("Closed", &open, &[], "Release a=b"),
            ("Closed", &standby, &[], "Reopen"),
            ("Closed", &vec![], &[], "Reopen"),
            ("Missing", &open, &[], "Release a=b"),
        ] {
            assert_eq!(outcome(orphans, ids, with_fault(reason)), expected, "{reason} {orphans:?}");
        }
    }
}
