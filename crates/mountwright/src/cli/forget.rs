//! `node forget`: removes the objects of a node that is gone. It asks for no erasure, so if the disks do
//! come back, their volumes and snapshots are orphans that `recover` can bring back.

use anyhow::{Result, ensure};
use api::local_volume::State;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::{
    cluster::{Cluster, attributes_of, claim_of, key, named, volume_of},
    orphans,
    output::count,
    plan::{Action, Plan},
    snapshots,
};

pub fn plan(cluster: &Cluster, node: &str, delete_claims: bool) -> Result<Plan> {
    ensure!(
        cluster.is_up(node) != Some(true),
        "node {node} is Ready; only a node that is switched off or deleted can be forgotten"
    );
    let locals = Vec::from_iter(cluster.locals.iter().filter(|local| local.spec.node.as_str() == node));
    // A volume of local-lvm-provisioner has no attributes, and is known by its LocalVolume's name.
    let volumes = cluster.volumes.iter().filter(|volume| match attributes_of(volume) {
        Some(attributes) => attributes.node.as_str() == node,
        None => locals.iter().any(|local| local.name_any() == volume.name_any()),
    });
    let mut plan = Plan::default();
    let mut leaves_lost_claims = false;
    for volume in volumes {
        let name = volume.name_any();
        let claim =
            claim_of(volume).and_then(|key| cluster.claim(&key)).filter(|claim| volume_of(claim) == Some(&name));
        claim.map_or(Ok(()), |claim| ensure_no_original(cluster, claim, node))?;
        if attributes_of(volume).is_none() {
            plan.notes.push(format!(
                "{name} is local-lvm-provisioner's, and `recover` cannot bring it back; save its manifest first"
            ));
        }
        let release = Action::Release((&volume.metadata).into());
        match claim {
            Some(claim) if delete_claims => {
                // The claim goes first, so that a second run still finds it.
                let delete = Action::DeleteClaim(claim.namespace().unwrap_or_default(), (&claim.metadata).into());
                let retain = Action::Retain((&volume.metadata).into());
                plan.add(
                    format!("delete claim {} and its PersistentVolume {name}", key(claim)),
                    [retain, delete, release],
                );
            }
            Some(claim) => {
                plan.add(format!("delete PersistentVolume {name}; claim {} becomes Lost", key(claim)), [release]);
                leaves_lost_claims = true;
            }
            None => plan.add(format!("delete PersistentVolume {name}"), [release]),
        }
    }
    // What an earlier run has left.
    let was_here = |claim: &&PersistentVolumeClaim| {
        let is_lost = volume_of(claim).is_some_and(|name| named(&cluster.volumes, name).is_none());
        delete_claims
            && is_lost
            && claim.annotations().get(api::builtin::SELECTED_NODE).is_some_and(|chosen| chosen == node)
    };
    for claim in cluster.claims.iter().filter(was_here) {
        plan.add(
            format!("delete claim {}", key(claim)),
            [Action::DeleteClaim(claim.namespace().unwrap_or_default(), (&claim.metadata).into())],
        );
    }
    add_snapshots(&mut plan, cluster, node);
    if !locals.is_empty() {
        let deletions = locals.iter().map(|local| Action::DeleteLocal((&local.metadata).into()));
        plan.add(format!("delete {}", count(locals.len(), "LocalVolume")), deletions);
    }
    if let Some(found) = named(&cluster.nodes, node) {
        plan.add(format!("delete Node {node}, and with it its pods"), [Action::DeleteNode((&found.metadata).into())]);
    }
    ensure!(!plan.steps.is_empty(), "nothing in the cluster is of a node {node}; check the name");
    let mut elsewhere = orphans::list(cluster, None).orphans.into_iter();
    if let Some(found) = elsewhere.find(|found| locals.iter().any(|local| local.name_any() == found.orphan.id)) {
        plan.notes.push(format!(
            "its volumes are on {}. If the machine was only renamed, run `mountwright recover` instead",
            found.node
        ));
    }
    if leaves_lost_claims {
        plan.notes.push(
            "a pod cannot start on a Lost claim. Delete the claim to start afresh, or give --delete-claims".into(),
        );
    }
    if delete_claims {
        plan.notes.push("a claim goes only with its last pod, so delete those on other nodes too".into());
    }
    Ok(plan)
}

/// A claim that is Lost or deleted could not go back to its original, which may be all that is left of its data.
fn ensure_no_original(cluster: &Cluster, claim: &PersistentVolumeClaim, node: &str) -> Result<()> {
    let originals = cluster.locals.iter().filter(|local| {
        let is_its_own = local.spec.claim.as_ref().map(|owner| &owner.uid) == claim.metadata.uid.as_ref();
        let its_node = local.spec.node.as_str();
        let is_elsewhere = its_node != node && named(&cluster.nodes, its_node).is_some();
        is_its_own && is_elsewhere && local.is_replaced() && local.spec.state == State::Committed
    });
    let Some(newest) = originals.max_by_key(|local| local.creation_timestamp()) else { return Ok(()) };
    ensure!(
        claim.metadata.deletion_timestamp.is_some(),
        "claim {} still has its data from before a move, on node {}. To go back to that, run `kubectl delete node {node}` \
         and `mountwright rollback -n {} {} --original {}`. To give it up, delete the claim. Then run this again",
        key(claim),
        newest.spec.node,
        claim.namespace().unwrap_or_default(),
        claim.name_any(),
        newest.name_any()
    );
    Ok(())
}

/// A VolumeSnapshot goes with its content, because it could never be ready again, and `recover` needs its name.
fn add_snapshots(plan: &mut Plan, cluster: &Cluster, node: &str) {
    if cluster.hides_snapshots() {
        plan.notes.push(format!("its snapshots stay, because you may not list {}", cluster.hidden_kinds.join(", ")));
        return;
    }
    for linked in snapshots::all(cluster).iter().filter(|linked| linked.node().as_deref() == Some(node)) {
        let Some(content) = linked.content else { continue };
        // The content goes last, so that a second run still finds the snapshot.
        let retain = Action::RetainContent((&content.metadata).into());
        let remove = Action::RemoveContent((&content.metadata).into());
        match linked.snapshot {
            Some(snapshot) => {
                let delete =
                    Action::DeleteSnapshot(snapshot.namespace().unwrap_or_default(), (&snapshot.metadata).into());
                let summary =
                    format!("delete VolumeSnapshot {} and its content {}", snapshot.key(), content.name_any());
                plan.add(summary, [retain, delete, remove]);
            }
            None => plan.add(format!("delete VolumeSnapshotContent {}", content.name_any()), [retain, remove]),
        }
    }
    let locals = Vec::from_iter(cluster.local_snapshots.iter().filter(|local| local.spec.node.as_str() == node));
    if !locals.is_empty() {
        let deletions = locals.iter().map(|local| Action::DeleteLocalSnapshot((&local.metadata).into()));
        plan.add(format!("delete {}", count(locals.len(), "LocalSnapshot")), deletions);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::cluster::tests::{bind, cluster, take_snapshot};

    #[test]
    fn a_snapshot_is_retained_before_its_objects_go_and_another_nodes_stays() {
        let actions = |node| {
            let cluster = cluster(|all| take_snapshot(all, node));
            let steps = plan(&cluster, "gone", false).map(|plan| plan.steps).unwrap_or_default();
            let texts = steps.iter().flat_map(|step| &step.actions).map(|action| format!("{action:?}"));
            Vec::from_iter(texts.map(|text| text.split('(').next().unwrap().to_owned())).join(" ")
        };
        assert_eq!(actions("gone"), "RetainContent DeleteSnapshot RemoveContent DeleteLocalSnapshot");
        assert_eq!(actions("n"), "");
    }

    #[test]
    fn a_claim_with_an_original_on_another_node_is_not_given_up_unasked() {
        for (node, is_refused) in [("n", true), ("gone", false), ("also-gone", false)] {
            let cluster = cluster(|all| {
                bind(all, "a", "gone");
                all["claims"][0]["metadata"]["uid"] = "u".into();
                all["locals"] = serde_json::json!([{"metadata": {"name": "old"}, "spec": {"state": "Committed", "node": node,
                    "pool": "p", "location": {"directory": "/p"}, "size": "32Mi", "filesystem": "xfs",
                    "claim": {"namespace": "team", "name": "data", "uid": "u"}, "succession": {"successor": "a", "step": "Replace"}}}]);
            });
            let refusal = plan(&cluster, "gone", true).err().map(|error| error.to_string());
            assert_eq!(refusal.is_some_and(|words| words.contains("--original old")), is_refused, "{node}");
        }
    }

    #[test]
    fn only_a_node_that_is_known_and_away_is_forgotten_and_claims_stay_unless_asked() {
        let cluster = cluster(|all| bind(all, "a", "gone"));
        let steps = |node, claims| {
            plan(&cluster, node, claims)
                .map(|plan| format!("{:?}", plan.steps[0].actions))
                .unwrap_or_else(|error| error.to_string())
        };
        assert!(steps("n", false).contains("is Ready"));
        assert!(steps("typo", false).contains("check the name"));
        assert!(steps("gone", false).starts_with("[Release"));
        assert!(steps("gone", true).starts_with("[Retain") && steps("gone", true).contains("DeleteClaim"));
    }
}
