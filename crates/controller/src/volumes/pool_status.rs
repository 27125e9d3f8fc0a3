//! A StoragePool's status: the sum of what the nodes that it selects have reported.

use api::{
    Explain, Problem, StoragePool,
    condition::Verdict,
    storage_node::NodePool,
    storage_pool::{StoragePoolStatus, reason},
};
use kube::ResourceExt;
use runtime::ApiError;
use tokio::time::Instant;

use super::{
    Volumes,
    memory::Memory,
    space::{self, Space},
    view::View,
};
use crate::cluster::Node;

/// Keeps the condition readable when a whole cluster has the same problem.
const NAMED_NODES: usize = 3;

impl Volumes {
    pub(super) async fn write_pool_status(&self, name: &str) -> Result<(), ApiError> {
        let Some(pool) = self.view.cluster.pools.get(name) else { return Ok(()) };
        let (mut status, verdict) = sum_up(&self.view, &self.memory.lock(), &pool, Instant::now());
        let previous = pool.status.as_ref().map_or(&[][..], |status| &status.conditions);
        status.conditions = verdict.into_conditions(pool.metadata.generation, previous);
        if pool.status.as_ref() != Some(&status) {
            self.client.all::<StoragePool>().set_status(&(&pool.metadata).into(), status).await?;
        }
        Ok(())
    }
}

/// The status without its conditions, and the verdict for those.
fn sum_up(view: &View, memory: &Memory, pool: &StoragePool, now: Instant) -> (StoragePoolStatus, Verdict) {
    let name = pool.name_any();
    let mut status = StoragePoolStatus::default();
    let mut problems = Vec::new();
    for node in view.cluster.nodes.all() {
        let entries = space::locations_of(pool, &node);
        if entries.is_empty() {
            continue;
        }
        status.nodes += 1;
        let spaces = space::on_node(view, memory, &node.name, &[], now);
        let problem = match &spaces {
            Ok(spaces) => first_problem(view, &node, &entries, spaces),
            Err(outage) => Some(outage.problem(reason::NODES_UNAVAILABLE)),
        };
        match problem {
            Some(problem) => problems.push(problem.context(format!("node {}", node.name))),
            None => status.ready_nodes += 1,
        }
        let spaces = spaces.unwrap_or_default();
        status.capacity =
            status.capacity + spaces.iter().filter(|space| space.pool == name).map(|space| space.capacity).sum();
        status.available = status.available + space::free_in(&spaces, &name).sum();
    }
    status.capacity = status.capacity.coarse();
    status.available = status.available.coarse();
    status.volumes = view.locals.all().iter().filter(|local| local.spec.pool == name).count() as u32;
    let node_pools = view.node_pools.all();
    let reports = node_pools.iter().flat_map(|pools| &pools.reports);
    status.orphans = reports.filter(|report| report.name == name).map(|report| report.orphan_count).sum();
    let verdict = judge(status.nodes, problems);
    (status, verdict)
}

fn first_problem(view: &View, node: &Node, entries: &[NodePool], spaces: &[Space]) -> Option<Problem> {
    let of_location = entries.iter().find_map(|entry| {
        let space = spaces.iter().find(|space| space.location == entry.location)?;
        if space.pool != entry.name {
            let cause = format!("the older pool {} uses {} too", space.pool, entry.location);
            return Some(Problem::new(reason::LOCATION_CONFLICT, cause).with_cure("give each its own"));
        }
        space.free.as_ref().err().map(|unusable| unusable.problem(reason::NODES_UNAVAILABLE))
    });
    of_location.or_else(|| {
        let unregistered = view.node_pools.get(node.name.as_str())?.unregistered.clone()?;
        Some(unregistered.with_reason(reason::NODES_UNAVAILABLE))
    })
}

fn judge(nodes: u32, mut problems: Vec<Problem>) -> Verdict {
    if nodes == 0 {
        let problem = Problem::new(reason::NO_NODES, "it gives no node any storage");
        return problem.with_cure("check nodeNames and selector in each entry of spec.nodes").into();
    }
    // A conflict comes first, because no StorageNode shows it.
    problems.sort_by_key(|problem| problem.reason != reason::LOCATION_CONFLICT);
    let Some(first) = problems.first() else {
        return Verdict::ready("Serving", "the pool works on every node that it selects");
    };
    // If the nodes need different cures, each stands with its cause.
    let named = &problems[..problems.len().min(NAMED_NODES)];
    let has_one_cure = named.iter().all(|problem| problem.cure == first.cure);
    let describe = |problem: &Problem| if has_one_cure { problem.cause.clone() } else { problem.to_string() };
    let mut causes = Vec::from_iter(named.iter().map(describe));
    if problems.len() > named.len() {
        causes.push(format!("And {} more nodes", problems.len() - named.len()));
    }
    let cure = first.cure.clone().filter(|_| has_one_cure);
    Problem { reason: first.reason.clone(), cause: causes.join(". "), cure }.into()
}

#[cfg(test)]
mod tests {
    use api::{LocalVolume, StorageNode};
    use k8s_openapi::api::core::v1 as core;
    use serde_json::json;

    use super::*;
    use crate::{
        cluster::testing::{merged, node_that_is_down},
        volumes::testing::{Scene, local, pool, with_report},
    };

    #[test]
    fn no_node_is_given_another_nodes_cure() {
        for (cures, message) in [(["x", "x"], "a. b; x"), (["x", "y"], "a; x. b; y")] {
            let problems =
                ["a", "b"].into_iter().zip(cures).map(|(cause, cure)| Problem::new("R", cause).with_cure(cure));
            assert_eq!(judge(2, problems.collect()).message, message);
        }
    }

    #[test]
    fn a_pool_sums_up_its_nodes_and_names_what_is_wrong() {
        type Change = fn(&mut Scene);
        let cases: [(Change, &str, &str); 6] = [
            (|_| (), "2 of 2, 2000Mi free: Serving", "every node"),
            (|scene| scene.put::<LocalVolume>(local("c", "Committed", None)), "2 of 2, 1900Mi free: Serving", ""),
            (
                |scene| scene.put::<core::Node>(node_that_is_down("n2")),
                "1 of 2, 1000Mi free: NodesUnavailable",
                "node n2: it is not Ready",
            ),
            (
                |scene| {
                    scene.put::<StorageNode>(with_report(
                        "n1",
                        json!({"problem": "no disk; mount it", "cure": "mount it"}),
                    ))
                },
                "1 of 2, 1000Mi free: NodesUnavailable",
                "node n1: no disk; mount it",
            ),
            (
                |scene| {
                    let older = json!({"metadata": {"name": "q", "creationTimestamp": "2019-01-01T00:00:00Z"}});
                    scene.put::<StoragePool>(merged(pool(), older));
                },
                "0 of 2, 0 free: LocationConflict",
                "the older pool q uses /p too; give each its own",
            ),
            (
                |scene| scene.put::<StoragePool>(merged(pool(), json!({"spec": {"nodes": [{"nodeNames": ["n9"]}]}}))),
                "0 of 0, 0 free: NoNodes",
                "check nodeNames and selector",
            ),
        ];
        for (change, summary, words) in cases {
            let mut scene = Scene::new();
            change(&mut scene);
            let pool = scene.view.cluster.pools.get("p").unwrap();
            let (status, verdict) = sum_up(&scene.view, &scene.memory, &pool, scene.now.instant);
            let found =
                format!("{} of {}, {} free: {}", status.ready_nodes, status.nodes, status.available, verdict.reason);
            assert_eq!(found, summary);
            assert!(verdict.message.contains(words), "{}", verdict.message);
        }
    }
}
