//! What a claim's pods mean for its move: they must be able to run on the new node, with all their other claims.

use std::collections::BTreeSet;

use api::{
    LocalVolume, NodeName, Problem,
    builtin::{SELECTED_NODE, has_ended},
    node_fit,
    persistent_volume::{Volume, is_shared},
    volume_move::reason::HELD_UP,
    volume_replacement::{MOST_CLAIMS, Member},
};
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use super::{Bound, Facts, Obstacle, claim_names};

/// The pods that have the claim, or wait for it.
pub(super) fn of_claim<'a>(facts: &Facts<'a>, claim: &PersistentVolumeClaim) -> Vec<&'a Pod> {
    let name = claim.name_any();
    facts.pods.iter().filter(|pod| !has_ended(pod) && claim_names(pod).contains(&name)).collect()
}

/// The names of the claim and of all that its pods may tie to it, up to a few more than can move together.
pub(in crate::moves) fn related_claims(name: &str, pods: &[Pod]) -> BTreeSet<String> {
    let groups = Vec::from_iter(pods.iter().filter(|pod| !has_ended(pod)).map(claim_names));
    let mut related = BTreeSet::from([name.to_owned()]);
    for _ in 0..MOST_CLAIMS {
        let more = groups.iter().filter(|group| !group.is_disjoint(&related)).flatten().cloned();
        related.extend(Vec::from_iter(more));
    }
    related
}

/// The node that has the claim's data, or for another driver's volume the one on which it is used. `None` if it is
/// on the network and unused.
pub(super) fn present_node(facts: &Facts<'_>, bound: &Bound<'_>) -> Result<Option<NodeName>, Obstacle> {
    if let Some(local) = bound.local {
        return Ok(Some(local.spec.node.clone()));
    }
    let mut of_pods = BTreeSet::from_iter(
        of_claim(facts, bound.claim).into_iter().filter_map(|pod| pod.spec.as_ref()?.node_name.clone()),
    );
    let able = Vec::from_iter(facts.nodes.iter().filter(|node| node_fit::may_have(node, bound.object)));
    let only = match able[..] {
        [only] => Some(only.name_any()),
        _ => None,
    };
    let is_on_a_node = bound.object.spec.as_ref().is_some_and(|spec| spec.host_path.is_some() || spec.local.is_some());
    let selected = || bound.claim.annotations().get(SELECTED_NODE).cloned().filter(|_| is_on_a_node);
    if is_on_a_node && of_pods.len() > 1 {
        let cause = "the claim's pods are on several nodes, each of which has a directory of its own for it";
        return Err(Obstacle::refuse(cause, "stop all pods but those on the node whose files you want"));
    }
    match of_pods.pop_first().or(only).or_else(selected) {
        // The same path on another node would be imported in its place.
        None if is_on_a_node => Err(Obstacle::refuse(
            "nothing says which node has the claim's directory",
            format!("start its pod, or annotate the claim with {SELECTED_NODE}=NODE"),
        )),
        found => Ok(found.map(NodeName)),
    }
}

/// Where a helper mounts another driver's volume.
pub(super) fn reading_node(facts: &Facts<'_>, bound: &Bound<'_>, target: &NodeName) -> Result<NodeName, Obstacle> {
    let able = facts.nodes.iter().filter(|node| node_fit::may_have(node, bound.object));
    let nearest = able.map(|node| NodeName(node.name_any())).max_by_key(|name| name == target);
    let nowhere = || Obstacle::refuse("no node can mount the claim's volume", "bring its node back");
    present_node(facts, bound)?.or(nearest).ok_or_else(nowhere)
}

/// The claims that must go along to the node, if all their pods can run there. `future` pods count for a claim that
/// has none now.
pub(super) fn followers<'a>(
    facts: &Facts<'a>,
    future: &[Pod],
    leader: &Bound<'a>,
    node: &Node,
) -> Result<Vec<(Bound<'a>, &'a LocalVolume)>, Obstacle> {
    let mut followers = Vec::new();
    let mut seen = BTreeSet::from([leader.claim.name_any()]);
    let mut to_look_at = Vec::from_iter(leader.pins_its_pods().then_some(leader.claim));
    while let Some(claim) = to_look_at.pop() {
        let mut pods: Vec<&Pod> = of_claim(facts, claim);
        if pods.is_empty() {
            pods.extend(future.iter().filter(|pod| claim_names(pod).contains(&claim.name_any())));
        }
        for pod in pods {
            check_fit(facts, pod, node)?;
            for other in claim_names(pod).into_iter().filter(|name| seen.insert(name.clone())) {
                let Some(other) = facts.claim(&other).filter(|other| !can_stay(facts, other, node)) else { continue };
                let bound =
                    facts.bound(other).map_err(|obstacle| obstacle.context(format!("for pod {}", pod.name_any())))?;
                let Some(local) = bound.local else {
                    let cause = format!(
                        "pod {} also has claim {}, which is another driver's and cannot follow",
                        pod.name_any(),
                        other.name_any()
                    );
                    return Err(Obstacle::refuse(
                        cause,
                        "import each of its claims on their present node, and then move one",
                    ));
                };
                to_look_at.push(other);
                followers.push((bound, local));
            }
        }
    }
    Ok(followers)
}

/// Whether a pod on the node can have the claim as it is, and as any move of its own will leave it. One whose Node has
/// been deleted cannot follow, and must not keep the pod's other claims from being restored.
fn can_stay(facts: &Facts<'_>, claim: &PersistentVolumeClaim, node: &Node) -> bool {
    let under_way = facts.replacements_of(claim).filter(|other| other.spec.stage.is_under_way());
    let mut members = under_way.flat_map(|other| &other.spec.volumes);
    let is_leaving =
        members.any(|member| !is_shared(&member.claim.access_modes) && member.target.node.0 != node.name_any());
    let is_lost = |volume: &PersistentVolume| {
        let local = Volume::parse(volume).local_handle().and_then(|id| facts.local(id));
        local.is_some_and(|local| facts.node(&local.spec.node).is_none())
    };
    !is_leaving && facts.volume_of(claim).is_none_or(|volume| node_fit::may_have(node, volume) || is_lost(volume))
}

fn check_fit(facts: &Facts<'_>, pod: &Pod, node: &Node) -> Result<(), Obstacle> {
    let name = pod.name_any();
    let obstacle = node_fit::obstacle(pod, node)
        .or_else(|| node_fit::repelled(pod, node, facts.pods, facts.nodes))
        .or_else(|| node_fit::held_back(pod, node, facts.pods, facts.nodes));
    match obstacle.filter(|_| pod.metadata.deletion_timestamp.is_none()) {
        Some(obstacle) => Err(Obstacle::refuse(
            format!("pod {name} could not start there: the node {}", obstacle.what),
            obstacle.cure,
        )),
        None => Ok(()),
    }
}

/// Just before the pods are stopped. They may be others by now, or the node may have been cordoned.
pub(in crate::moves) fn check_again(facts: &Facts<'_>, members: &[Member]) -> Result<(), Problem> {
    let is_member = |name: &String| members.iter().any(|member| member.claim.name == *name);
    for member in members.iter().filter(|member| !is_shared(&member.claim.access_modes)) {
        let Some((claim, node)) = facts.claim(&member.claim.name).zip(facts.node(&member.target.node)) else {
            continue;
        };
        let check = |pod: &Pod| {
            check_fit(facts, pod, node)?;
            let mut others = claim_names(pod).into_iter().filter(|name| !is_member(name));
            match others.find(|name| facts.claim(name).is_some_and(|other| !can_stay(facts, other, node))) {
                Some(other) => Err(Obstacle::refuse(
                    format!("pod {} also has claim {other}, which is not part of this move", pod.name_any()),
                    "delete the move, and create it again",
                )),
                None => Ok(()),
            }
        };
        let checked = of_claim(facts, claim).into_iter().try_for_each(check);
        checked.map_err(|obstacle| obstacle.problem().context(format!("on node {}", member.target.node)))?;
    }
    Ok(())
}

/// The pods stop together, because none starts again before the switch. An eviction's dry run judges each alone.
pub(in crate::moves) fn check_budgets(budgets: &[PodDisruptionBudget], pods: &[&Pod]) -> Result<(), Problem> {
    // No other pod counts against a budget.
    let is_ready = |pod: &Pod| {
        let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    };
    for budget in budgets {
        let selector = budget.spec.as_ref().and_then(|spec| Selector::try_from(spec.selector.clone()?).ok());
        let Some(selector) = selector else { continue };
        let covered = pods.iter().filter(|pod| is_ready(pod) && selector.matches(pod.labels())).count();
        let allowed = budget.status.as_ref().map_or(0, |status| status.disruptions_allowed);
        if covered > 1 && covered > allowed as usize {
            let name = budget.name_any();
            let cause =
                format!("{covered} pods must stop together, and their disruption budget {name} allows {allowed}");
            return Err(Problem::new(HELD_UP, cause).with_cure("let the budget allow it, or stop the pods yourself"));
        }
    }
    Ok(())
}
