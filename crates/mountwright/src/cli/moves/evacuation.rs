//! The plan of `evacuate`: a move for each claim of a node, and a word on all else that the node holds. It rests
//! on the cluster alone, so a second run goes on where the first has stopped.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use api::{
    LocalVolume,
    local_volume::{ClaimRef, State},
    node_fit,
    persistent_volume::Volume,
    volume_move::{Aim, Pods, Request},
};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;

use super::plan::{Planner, Task, Wish};
use crate::cli::{
    cluster::{Cluster, claim_of, is_within, key, named},
    output::count,
    plan::Plan,
};

pub(super) fn plan(cluster: &Cluster, node: &str, namespace: Option<&str>, wish: &Wish) -> Result<Plan<Task>> {
    ensure!(cluster.is_up(node).is_some(), "there is no node {node}; `kubectl get nodes` lists them");
    ensure!(
        named(&cluster.storage_nodes, node).is_some_and(|found| cluster.is_served(found)),
        "node {node} cannot send its volumes, because it or its agent does not run; `mountwright doctor` says why"
    );
    let stays = matches!(&wish.aim, Aim::Move { node: Some(to), .. } if to.as_str() == node);
    ensure!(!stays, "--to names the node that is to be emptied");

    let is_wanted = |local: &&LocalVolume| {
        let claim = local.spec.claim.as_ref().map(ClaimRef::key);
        local.spec.node.as_str() == node && local.spec.state != State::Erase && is_within(namespace, claim.as_deref())
    };
    let (originals, mut locals): (Vec<_>, Vec<_>) =
        cluster.locals.iter().filter(is_wanted).partition(|local| local.is_replaced());
    // The largest are the hardest to place.
    locals.sort_by_key(|local| Reverse(local.spec.size));
    let mut planner = Planner::new(cluster);
    locals.into_iter().for_each(|local| add(&mut planner, cluster, local, wish));

    let mut plan = planner.plan;
    // One that waits for its user would keep the others from their turns.
    plan.steps
        .sort_by_key(|step| step.actions.iter().map(|one| (!one.has_begun(), one.request.pods == Pods::Wait)).next());
    if !originals.is_empty() {
        let originals = count(originals.len(), "original");
        plan.notes.push(format!("{node} keeps {originals} of earlier moves; `mountwright status` says for how long"));
    }
    if namespace.is_none() {
        plan.notes.extend(left_behind(cluster, node));
    }
    Ok(plan)
}

fn add(planner: &mut Planner<'_>, cluster: &Cluster, local: &LocalVolume, wish: &Wish) {
    let id = local.name_any();
    if local.spec.state == State::Provisioning {
        return planner.plan.refused.push(format!("{id} is still being made; run this again when it is"));
    }
    let Some(claim) = claim_of_local(cluster, local) else {
        let why = format!("{id} has no claim; bind its PersistentVolume to one and run this again, or delete it");
        return planner.plan.refused.push(why);
    };
    let is_followed =
        |begun: &Request| planner.plan.steps.iter().flat_map(|step| &step.actions).any(|task| task.request == *begun);
    let leaves = |begun: &Request| {
        matches!(begun.aim, Aim::Move { .. }) && begun.status.node_name.as_ref() != Some(&local.spec.node)
    };
    match cluster.request_for(claim) {
        Some(begun) if is_followed(&begun) => {}
        Some(begun) if leaves(&begun) => planner.follow(begun, wish),
        None if planner.covers(claim) && !cluster.is_being_replaced(claim) => {}
        None if claim.owner_references().iter().any(|owner| owner.kind == "Pod") => planner
            .plan
            .notes
            .push(format!("claim {} is an ephemeral volume, and goes when its pod is drained", key(claim))),
        _ => {
            if let Err(obstacle) = planner.add(claim, wish) {
                planner.plan.refused.push(obstacle.problem().context(format!("claim {}", key(claim))).to_string());
            }
        }
    }
}

/// A later claim may have the same name.
fn claim_of_local<'a>(cluster: &'a Cluster, local: &LocalVolume) -> Option<&'a PersistentVolumeClaim> {
    let owner = local.spec.claim.as_ref()?;
    cluster.claim(&owner.key()).filter(|claim| claim.metadata.uid.as_ref() == Some(&owner.uid))
}

fn left_behind(cluster: &Cluster, node: &str) -> Vec<String> {
    let mut notes = Vec::new();
    let snapshots = cluster.local_snapshots.iter().filter(|local| local.spec.node.as_str() == node).count();
    if snapshots > 0 {
        let snapshots = count(snapshots, "snapshot");
        notes.push(format!("{node} keeps {snapshots}. Make claims from those that you need before you retire it"));
    }
    let orphans: u32 =
        cluster.pool_uses().filter(|pool| pool.node.name_any() == node).map(|pool| pool.report.orphan_count).sum();
    if orphans > 0 {
        notes.push(format!("{node} keeps {}; `mountwright orphans` lists them", count(orphans as usize, "orphan")));
    }
    let is_only_here = |volume: &PersistentVolume| {
        let is_pinned = volume.spec.as_ref().is_some_and(|spec| spec.node_affinity.is_some());
        is_pinned && cluster.nodes.iter().all(|other| node_fit::may_have(other, volume) == (other.name_any() == node))
    };
    let is_anothers = |volume: &PersistentVolume| {
        Volume::parse(volume).local_handle().is_none() && named(&cluster.locals, &volume.name_any()).is_none()
    };
    let others = cluster.volumes.iter().filter(|volume| is_anothers(volume) && is_only_here(volume));
    for volume in others {
        notes.push(match claim_of(volume).filter(|claim| cluster.claim(claim).is_some()) {
            Some(claim) => format!(
                "claim {claim} has another driver's volume on {node}; `mountwright import --node` takes it away"
            ),
            None => format!(
                "{node} keeps the data of PersistentVolume {}, which is another driver's and has no claim",
                volume.name_any()
            ),
        });
    }
    notes
}
