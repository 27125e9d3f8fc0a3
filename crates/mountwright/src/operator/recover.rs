//! `recover`: a PersistentVolume for each orphan, set aside for the claim that its record names. The
//! controller rebuilds the rest. Where two volumes could be meant, it does not guess.

use api::{
    builtin,
    local_volume::Filesystem,
    orphan::{ORDER, RECOVERED},
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeSpec};
use kube::ResourceExt;

use super::{
    orphans::{self, Found},
    plan::{Action, Plan},
    snapshot::{Snapshot, claim_of, named, place_of, volume_of},
};

pub fn plan(cluster: &Snapshot, namespace: Option<&str>, ids: &[String]) -> Plan {
    let list = orphans::list(cluster, namespace);
    let chosen: Vec<&Found> =
        list.orphans.iter().filter(|found| ids.is_empty() || ids.contains(&found.orphan.id)).collect();
    let mut plan = Plan { notes: list.notes.clone(), is_doubtful: !list.notes.is_empty(), ..Plan::default() };
    for id in ids.iter().filter(|id| chosen.iter().all(|found| found.orphan.id != **id)) {
        plan.refused.push(format!("there is no orphan {id}; `mountwright orphans` lists them"));
    }
    for found in &chosen {
        if let Err(why) = add(&mut plan, cluster, found, &chosen, !ids.is_empty()) {
            plan.refused.push(format!("{}: {why}", found.describe()));
        }
    }
    plan
}

/// What is likely to be a mistake is done only to a volume that `is_named`.
fn add(plan: &mut Plan, cluster: &Snapshot, found: &Found, chosen: &[&Found], is_named: bool) -> Result<(), String> {
    let (orphan, id) = (&found.orphan, found.orphan.id.as_str());
    let others = || chosen.iter().filter(|other| !std::ptr::eq(**other, found));
    if let Some(twin) = others().find(|other| other.orphan.id == id) {
        return Err(format!("{} has the same id; erase the wrong one", twin.describe()));
    }
    let by_hand = "write its PersistentVolume by hand, as docs/volumes.md shows, or erase it";
    let filesystem = orphan.filesystem.ok_or(format!("it is unfinished, or its record is damaged; {by_hand}"))?;
    if orphans::has_sound_original(cluster, id) {
        return Err("it is a stray copy of a volume that is in order on another node; erase it".into());
    }
    if let [holder, ..] = cluster.holders(id)[..] {
        if !is_named && holder.annotations().get(ORDER).is_some_and(|order| *order != orphan.order) {
            return Err(
                "it may be the empty leftover of a failed attempt; to give it to its claim all the same, name it"
                    .into(),
            );
        }
        return cluster
            .holders(id)
            .into_iter()
            .try_for_each(|old| follow_renaming(plan, cluster, found, filesystem, old));
    }
    let key = orphan.claim.as_deref().ok_or(format!("its record names no claim; {by_hand}"))?;
    let claim = cluster.claim(key);
    // A claim that has lost its PersistentVolume takes only one that knows its UID.
    let owner = claim.filter(|claim| volume_of(claim) == Some(id));
    if owner.is_none() {
        if let Some(rival) = others().find(|other| other.orphan.claim == orphan.claim) {
            return Err(format!("{} was claim {key}'s too; name the one to recover", rival.describe()));
        }
        let is_waiting = |volume: &&PersistentVolume| {
            volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()).is_some_and(|claim| claim.uid.is_none())
        };
        if let Some(rival) =
            cluster.volumes.iter().filter(is_waiting).find(|volume| claim_of(volume).as_deref() == Some(key))
        {
            return Err(format!("PersistentVolume {} waits for claim {key} already", rival.name_any()));
        }
    }
    let taken = claim.and_then(volume_of).filter(|_| owner.is_none());
    if let Some(other) = taken.filter(|_| !is_named) {
        return Err(format!(
            "claim {key} has the volume {other} now; to set this one aside for its successor, name it"
        ));
    }
    plan.notes.extend(
        taken.map(|other| format!("claim {key} has the volume {other} now, and gets {id} only if you create it again")),
    );

    let of_claim = claim.filter(|_| taken.is_none()).and_then(|claim| claim.spec.as_ref()?.access_modes.clone());
    let recorded = Some(orphan.access_modes.clone()).filter(|modes| !modes.is_empty());
    let class = named(&cluster.classes, &orphan.storage_class_name);
    if class.is_none() && !orphan.storage_class_name.is_empty() {
        plan.notes.push(format!(
            "{id} gets no mount options, because its class {} does not exist",
            orphan.storage_class_name
        ));
    }
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let uid = owner.and_then(|claim| claim.metadata.uid.as_deref());
    let terms = PersistentVolumeSpec {
        access_modes: Some(of_claim.or(recorded).unwrap_or_else(|| vec!["ReadWriteOnce".into()])),
        claim_ref: Some(builtin::reference("PersistentVolumeClaim", Some(namespace), name, uid)),
        mount_options: class
            .filter(|class| class.provisioner == api::names::DRIVER)
            .and_then(|class| class.mount_options.clone()),
        storage_class_name: Some(orphan.storage_class_name.clone()),
        ..Default::default()
    };
    plan.add(
        format!("recover {} for claim {key}", found.describe()),
        [Action::Create(retained(found, filesystem, terms).into())],
    );
    Ok(())
}

/// A PersistentVolume's node cannot be changed, so it is made again. Its claim stays as it is.
fn follow_renaming(
    plan: &mut Plan,
    cluster: &Snapshot,
    found: &Found,
    filesystem: Filesystem,
    old: &PersistentVolume,
) -> Result<(), String> {
    let name = old.name_any();
    let node = place_of(old)
        .ok_or(format!("PersistentVolume {name} has its handle, with attributes that are not valid"))?
        .node;
    if cluster.is_up(node.as_str()) == Some(true) {
        return Err(format!(
            "PersistentVolume {name} has it on node {node}. To use this copy instead, set that to Retain and delete it"
        ));
    }
    if cluster.is_up(node.as_str()).is_some() {
        return Err(format!(
            "PersistentVolume {name} has it on node {node}. If that is this machine's old name, run `kubectl delete node {node}` first"
        ));
    }
    let mut volume = retained(found, filesystem, old.spec.clone().unwrap_or_default());
    (volume.metadata.name, volume.metadata.labels) = (Some(name.clone()), old.metadata.labels.clone());
    let ours = std::mem::replace(volume.annotations_mut(), old.annotations().clone());
    volume.annotations_mut().extend(ours);
    let summary = format!(
        "make PersistentVolume {name} of claim {} again, as Retain, to follow {} from {node}",
        claim_of(old).unwrap_or("none".into()),
        found.describe()
    );
    plan.add(summary, [Action::Release((&old.metadata).into()), Action::Create(volume.into())]);
    Ok(())
}

fn retained(found: &Found, filesystem: Filesystem, terms: PersistentVolumeSpec) -> PersistentVolume {
    let terms = PersistentVolumeSpec { persistent_volume_reclaim_policy: Some("Retain".into()), ..terms };
    let mut volume =
        api::persistent_volume::new(&found.orphan.id, &found.place(), found.orphan.size, filesystem, terms);
    volume.annotations_mut().insert(RECOVERED.into(), "true".into());
    volume
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::operator::snapshot::tests::{bind, cluster, orphan, report};

    /// The specs of the PersistentVolumes to make, and the refusals.
    fn outcome(orphans: Value, ids: &[&str], edit: impl FnOnce(&mut Value)) -> (Vec<Value>, String) {
        let cluster = cluster(|all| {
            report(all)["orphans"] = orphans;
            edit(all);
        });
        let plan = plan(&cluster, None, &Vec::from_iter(ids.iter().map(ToString::to_string)));
        let made = plan.steps.iter().flat_map(|step| &step.actions).filter_map(|action| match action {
            Action::Create(volume) => Some(json!(volume.spec)),
            _ => None,
        });
        (made.collect(), plan.refused.join("\n"))
    }

    #[test]
    fn a_recovered_volume_is_retained_and_waits_for_its_claim_by_name() {
        let (made, refused) = outcome(json!([orphan("a", "team/data")]), &[], |_| {});
        let expected = json!({"accessModes": ["ReadWriteOncePod"], "capacity": {"storage": "32Mi"}, "mountOptions": ["noatime"],
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": "team", "name": "data"},
            "csi": {"driver": "csi.mountwright.dev", "fsType": "xfs", "volumeHandle": "a", "volumeAttributes": {"node": "n", "pool": "p", "directory": "/p"}},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "mountwright.dev/node", "operator": "In", "values": ["n"]}]}]}},
            "persistentVolumeReclaimPolicy": "Retain", "storageClassName": "c", "volumeMode": "Filesystem"});
        assert_eq!((made, refused.as_str()), (vec![expected], ""));
    }

    #[test]
    fn it_does_not_guess_between_two_volumes_of_one_claim_or_at_a_lost_record() {
        let orphans = json!([orphan("a", "team/data"), orphan("b", "team/data"), {"id": "c", "size": "16Mi"}, orphan("d", "team/other")]);
        let (made, refused) = outcome(orphans.clone(), &[], |_| {});
        assert_eq!(
            (made.len(), refused.matches("name the one").count(), refused.matches("damaged").count()),
            (1, 2, 1)
        );
        assert_eq!(outcome(orphans, &["b"], |_| {}).0[0]["csi"]["volumeHandle"], "b");
    }

    #[test]
    fn an_old_volume_of_a_claim_that_has_moved_on_or_another_attempts_leftover_must_be_named() {
        let moved_on = |all: &mut Value| bind(all, "new", "n");
        let of_another_order = |all: &mut Value| {
            bind(all, "a", "gone");
            all["volumes"][0]["metadata"]["annotations"] = json!({ORDER: "second"});
        };
        for edit in [moved_on, of_another_order] {
            let made = |ids| outcome(json!([orphan("a", "team/data")]), ids, edit).0.len();
            assert_eq!([made(&[]), made(&["a"])], [0, 1]);
        }
    }

    #[test]
    fn a_volume_follows_its_machine_to_a_new_name_only_when_the_old_node_is_gone() {
        let orphans = json!([orphan("a", "team/data")]);
        let (made, _) = outcome(orphans.clone(), &[], |all| bind(all, "a", "old"));
        assert_eq!(
            [
                &made[0]["csi"]["volumeAttributes"]["node"],
                &made[0]["claimRef"]["uid"],
                &made[0]["persistentVolumeReclaimPolicy"]
            ],
            ["n", "1", "Retain"]
        );
        let (made, refused) = outcome(orphans.clone(), &[], |all| {
            bind(all, "a", "old");
            all["nodes"].as_array_mut().unwrap().push(json!({"metadata": {"name": "old"}}));
        });
        assert!(made.is_empty() && refused.contains("delete node old"), "{refused}");
        // As after a run that was cut short between the two steps.
        let (made, _) = outcome(orphans, &[], |all| {
            bind(all, "a", "old");
            all["volumes"] = json!([]);
        });
        assert_eq!(made[0]["claimRef"]["uid"], "1");
    }
}
