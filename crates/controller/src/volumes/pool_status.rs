//! A StoragePool's status: the sum of what the nodes that it selects have reported.

use api::{
    StoragePool,
    condition::{self, Verdict},
    storage_node::{NodePool, reason},
    storage_pool::StoragePoolStatus,
};
use runtime::ApiError;

use super::room::{self, Room};
use crate::{Controller, nodes, observed::Node};

/// Keeps the condition readable when a whole cluster has the same problem.
const NAMED_NODES: usize = 3;

pub(crate) async fn write(controller: &Controller, name: &str) -> Result<(), ApiError> {
    let observed = &controller.observed;
    let Some(pool) = observed.pools.get(name) else { return Ok(()) };
    let mut status = StoragePoolStatus::default();
    let mut problems = Vec::new();
    for node in observed.nodes.all() {
        let places = nodes::places(&pool, &node);
        if places.is_empty() {
            continue;
        }
        status.nodes += 1;
        let (rooms, problem) = examine(controller, &node, &places);
        match problem {
            Some(problem) => problems.push(format!("node {}: {problem}", node.name)),
            None => status.ready_nodes += 1,
        }
        status.capacity = status.capacity + rooms.iter().map(|room| room.capacity).sum();
        status.available = status.available + room::free_in(&rooms, name).sum();
    }
    (status.capacity, status.available) = (status.capacity.coarse(), status.available.coarse());
    status.volumes = observed.locals.all().iter().filter(|local| local.spec.pool == name).count() as u32;
    let storage_nodes = observed.storage_nodes.all();
    let reports = storage_nodes.iter().flat_map(|node| node.pool_reports());
    status.orphans = reports.filter(|report| report.name == name).map(|report| report.orphan_count).sum();

    let previous = pool.status.as_ref().map_or(&[][..], |status| &status.conditions);
    status.conditions = judge(status.nodes, &problems).into_conditions(pool.metadata.generation, previous);
    if pool.status.as_ref() != Some(&status) {
        controller.client.all::<StoragePool>().set_status(&(&pool.metadata).into(), status).await?;
    }
    Ok(())
}

/// The pool's rooms on the node, and the first thing that is wrong there.
fn examine(controller: &Controller, node: &Node, places: &[NodePool]) -> (Vec<Room>, Option<String>) {
    let mut rooms = match room::on_node(&controller.observed, &controller.memory.lock(), &node.name, &[]) {
        Ok(rooms) => rooms,
        Err(absence) => return (Vec::new(), Some(absence.to_string())),
    };
    let storage = controller.observed.storage_nodes.get(node.name.as_str());
    let ready = storage.as_ref().and_then(|storage| condition::ready(storage.conditions()));
    let unregistered = ready.filter(|ready| ready.reason == reason::NOT_REGISTERED).map(|ready| ready.message.clone());
    let problem = places.iter().find_map(|place| match rooms.iter().find(|room| room.location == place.location)? {
        room if room.pool != place.name => {
            Some(format!("the older pool {} uses {} too; give each its own", room.pool, place.location))
        }
        room => room.free.clone().err(),
    });
    rooms.retain(|room| places.iter().any(|place| place.name == room.pool));
    (rooms, problem.or(unregistered))
}

fn judge(nodes: u32, problems: &[String]) -> Verdict {
    if nodes == 0 {
        return Verdict::not_ready(
            "NoNodes",
            "no node matches an entry that names storage; check the selectors in spec.nodes",
        );
    }
    match problems.split_at(problems.len().min(NAMED_NODES)) {
        ([], _) => Verdict::ready("Serving", "the pool works on every node that it selects"),
        (named, []) => Verdict::not_ready("NodesUnavailable", named.join(". ")),
        (named, others) => {
            Verdict::not_ready("NodesUnavailable", format!("{}. And {} more nodes", named.join(". "), others.len()))
        }
    }
}
