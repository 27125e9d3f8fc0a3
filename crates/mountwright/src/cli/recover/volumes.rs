//! A PersistentVolume for each orphan, set aside for the claim that its record names. The
//! controller rebuilds the rest. Where two volumes could be meant, it does not guess.

use api::{
    Explain, NodeName, builtin,
    local_volume::Filesystem,
    orphan::{ORDER, RECOVERED, REOPENS},
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeSpec};
use kube::{Resource, ResourceExt};

use crate::cli::{
    cluster::{Cluster, attributes_of, claim_of, named, volume_of},
    orphans::{self, Found},
    plan::{Action, Plan},
};

/// Why an orphan is left out.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("{0} has the same id")]
    SameId(String),
    #[error("its image is shorter than its record says, or has just been written to")]
    Incomplete,
    #[error("it has no record that can be read")]
    NoRecord,
    #[error("its record names no claim")]
    NoClaim,
    #[error("it is a second copy, and its claim has the volume that is healthy on node {0}")]
    SecondCopy(NodeName),
    #[error("it may be the empty leftover of a failed attempt")]
    Leftover,
    #[error("{other} was claim {claim}'s too")]
    SameClaim { other: String, claim: String },
    #[error("PersistentVolume {volume} waits for claim {claim} already")]
    ClaimAwaited { volume: String, claim: String },
    #[error("claim {claim} has the volume {volume} now")]
    ClaimBound { volume: String, claim: String },
    #[error("PersistentVolume {0} has its handle, with attributes that are not valid")]
    InvalidAttributes(String),
    #[error("PersistentVolume {volume} has it on node {node}")]
    OnOtherNode { volume: String, node: NodeName, node_is_up: bool },
}

impl Explain for Refusal {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::SameId(_) => "erase the wrong one".into(),
            Self::Incomplete => "let the copy of the image finish, or copy it again".into(),
            Self::NoRecord => "if you are copying it here, copy its .json file too. Otherwise write its \
                PersistentVolume by hand, as docs/volumes.md shows"
                .into(),
            Self::NoClaim => "write its PersistentVolume by hand, as docs/volumes.md shows, or erase it".into(),
            Self::SecondCopy(_) => {
                "to move the claim to this copy, follow \"Moving a volume by hand\" in docs/operations.md. Erase the copy \
 only if you did not make it".into()
            }
            Self::Leftover => "to give it to its claim all the same, name it".into(),
            Self::SameClaim { .. } => "name the one to recover".into(),
            Self::ClaimBound { .. } => "to set this one aside for the next claim of that name, name it".into(),
            Self::OnOtherNode { node_is_up: true, .. } => {
                "to use this copy instead, set that PersistentVolume to Retain and delete it".into()
            }
            Self::OnOtherNode { node, .. } => {
                format!("if that is this machine's old name, run `kubectl delete node {node}` first")
            }
            Self::ClaimAwaited { .. } | Self::InvalidAttributes(_) => return None,
        })
    }
}

pub(super) fn add_all(plan: &mut Plan, cluster: &Cluster, chosen: &[&Found], are_named: bool) {
    for found in chosen {
        if let Err(refusal) = add(plan, cluster, found, chosen, are_named) {
            super::refuse(plan, found, &refusal);
        }
    }
}

/// What is likely to be a mistake is done only to a volume that `is_named`.
fn add(plan: &mut Plan, cluster: &Cluster, found: &Found, chosen: &[&Found], is_named: bool) -> Result<(), Refusal> {
    let orphan = &found.orphan;
    let id = orphan.id.as_str();
    let others = || chosen.iter().filter(|other| !std::ptr::eq(**other, found));
    if let Some(other) = others().find(|other| other.orphan.id == id) {
        return Err(Refusal::SameId(other.describe()));
    }
    if orphan.incomplete {
        return Err(Refusal::Incomplete);
    }
    let filesystem = orphan.filesystem.ok_or(Refusal::NoRecord)?;
    if let Some(original) = named(&cluster.locals, id).filter(|_| orphans::has_healthy_original(cluster, id)) {
        return Err(Refusal::SecondCopy(original.spec.node.clone()));
    }
    let volumes = cluster.volumes_with_handle(id);
    if let Some(volume) = volumes.first() {
        let is_of_another_attempt = volume.annotations().get(ORDER).is_some_and(|order| *order != orphan.order);
        if is_of_another_attempt && !is_named {
            return Err(Refusal::Leftover);
        }
        return volumes.iter().try_for_each(|old| follow_renaming(plan, cluster, found, filesystem, old));
    }
    let key = orphan.claim.as_deref().ok_or(Refusal::NoClaim)?;
    let claim = cluster.claim(key);
    let is_the_only_one = others().all(|other| other.orphan.claim != orphan.claim);
    if let Some(old) = super::succession::outdated_volume(cluster, found).filter(|_| is_the_only_one) {
        let summary = format!("give claim {key} its newer volume {}, as Retain", found.describe());
        let settings = PersistentVolumeSpec {
            access_modes: Some(orphan.access_modes.clone()),
            claim_ref: claim.map(|claim| claim.object_ref(&())),
            ..of_class(cluster, found)
        };
        let mut volume = retained(found, filesystem, settings);
        volume.metadata.name = old.metadata.name.clone();
        plan.add(summary, [Action::Release((&old.metadata).into()), Action::Create(volume.into())]);
        return Ok(());
    }
    // The volume that has replaced it may have its PersistentVolume's name.
    let mut names = orphan.volume_name.clone().into_iter().chain([id.into()]);
    let name = names.find(|name| named(&cluster.volumes, name).is_none()).unwrap_or(format!("recovered-{id}"));
    // A claim that has lost its PersistentVolume takes only one that knows its UID.
    let owner = claim.filter(|claim| volume_of(claim) == Some(&name));
    if owner.is_none() {
        if let Some(other) = others().find(|other| other.orphan.claim == orphan.claim) {
            return Err(Refusal::SameClaim { other: other.describe(), claim: key.into() });
        }
        let is_reserved = |volume: &&PersistentVolume| {
            volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()).is_some_and(|claim| claim.uid.is_none())
        };
        if let Some(volume) =
            cluster.volumes.iter().filter(is_reserved).find(|volume| claim_of(volume).as_deref() == Some(key))
        {
            return Err(Refusal::ClaimAwaited { volume: volume.name_any(), claim: key.into() });
        }
    }
    let taken = claim.and_then(volume_of).filter(|_| owner.is_none());
    if let Some(other) = taken {
        if !is_named {
            return Err(Refusal::ClaimBound { volume: other.into(), claim: key.into() });
        }
        plan.notes.push(format!("claim {key} has the volume {other} now, and gets {id} only if you create it again"));
    }

    let of_claim = claim.filter(|_| taken.is_none()).and_then(|claim| claim.spec.as_ref()?.access_modes.clone());
    let recorded = Some(orphan.access_modes.clone()).filter(|modes| !modes.is_empty());
    if named(&cluster.classes, &orphan.storage_class_name).is_none() && !orphan.storage_class_name.is_empty() {
        plan.notes.push(format!(
            "{id} gets no mount options, because its class {} does not exist",
            orphan.storage_class_name
        ));
    }
    let (namespace, claim_name) = key.split_once('/').unwrap_or_default();
    let uid = owner.and_then(|claim| claim.metadata.uid.as_deref());
    let settings = PersistentVolumeSpec {
        access_modes: Some(of_claim.or(recorded).unwrap_or_else(|| vec!["ReadWriteOnce".into()])),
        claim_ref: Some(builtin::reference("PersistentVolumeClaim", Some(namespace), claim_name, uid)),
        ..of_class(cluster, found)
    };
    let mut volume = retained(found, filesystem, settings);
    volume.metadata.name = Some(name);
    plan.add(format!("recover {} for claim {key}", found.describe()), [Action::Create(volume.into())]);
    Ok(())
}

fn of_class(cluster: &Cluster, found: &Found) -> PersistentVolumeSpec {
    let name = &found.orphan.storage_class_name;
    let class = named(&cluster.classes, name).filter(|class| class.provisioner == api::names::DRIVER);
    PersistentVolumeSpec {
        mount_options: class.and_then(|class| class.mount_options.clone()),
        storage_class_name: Some(name.clone()),
        ..Default::default()
    }
}

/// A PersistentVolume's node cannot be changed, so it is made again. Its claim stays as it is.
fn follow_renaming(
    plan: &mut Plan,
    cluster: &Cluster,
    found: &Found,
    filesystem: Filesystem,
    old: &PersistentVolume,
) -> Result<(), Refusal> {
    let name = old.name_any();
    let node = attributes_of(old).ok_or_else(|| Refusal::InvalidAttributes(name.clone()))?.node;
    if let Some(node_is_up) = cluster.is_up(node.as_str()) {
        return Err(Refusal::OnOtherNode { volume: name, node, node_is_up });
    }
    let mut volume = retained(found, filesystem, old.spec.clone().unwrap_or_default());
    volume.metadata.name = Some(name.clone());
    volume.metadata.labels = old.metadata.labels.clone();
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

fn retained(found: &Found, filesystem: Filesystem, settings: PersistentVolumeSpec) -> PersistentVolume {
    let settings = PersistentVolumeSpec { persistent_volume_reclaim_policy: Some("Retain".into()), ..settings };
    let mut volume =
        api::persistent_volume::new(&found.orphan.id, &found.attributes(), found.orphan.size, filesystem, settings);
    volume.annotations_mut().insert(RECOVERED.into(), "true".into());
    volume.annotations_mut().extend(found.orphan.successor.clone().map(|successor| (REOPENS.into(), successor)));
    volume
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::{
        cluster::tests::{bind, cluster, orphan, report},
        recover::plan,
    };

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
            (made.len(), refused.matches("name the one").count(), refused.matches("no record").count()),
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
