//! Removes the directories of deleted claims, and notes the result for the controller.

use std::os::fd::AsFd;

use api::StorageNode;
use host::{beneath, swap};
use runtime::ApiError;

use crate::{Agent, Job};

pub(super) fn run(agent: &Agent, client: &str) -> host::Result<()> {
    let known = agent
        .remotes
        .clients
        .lock()
        .get(client)
        .and_then(|state| Some((state.live.clone()?, state.report.erased.clone())));
    let Some(((live, done), grant)) = known.zip(agent.grant(client)) else { return Ok(()) };
    // What a departing client uploads would bring a directory back. Its end brings us back.
    if agent.keepers.of(client).iter().any(|keeper| keeper.report.retiring && !keeper.report.serving) {
        return Ok(());
    }
    let (root, mut erased, mut problem) = (swap::open(&live)?, Vec::new(), None);
    // Only ever a volume's id, so never the root or a path.
    for name in grant.erase.iter().filter(|name| name.parse::<api::VolumeId>().is_ok()) {
        if done.contains(name) {
            erased.push(name.clone());
            continue;
        }
        match is_still_ordered(agent, client, name) {
            Ok(true) => match beneath::remove_tree(root.as_fd(), name) {
                Ok(()) => erased.push(name.clone()),
                Err(error) => problem = Some(error.to_string()),
            },
            Ok(false) => {}
            Err(error) => {
                problem = Some(error.to_string());
                break;
            }
        }
    }
    if let Some(state) = agent.remotes.clients.lock().get_mut(client) {
        (state.report.erased, state.report.erase_problem) = (erased, problem);
    }
    agent.queue.add(Job::Report);
    Ok(())
}

/// Asks the API server. Our cache may hold an order that was called off, or that a restored etcd never had.
fn is_still_ordered(agent: &Agent, client: &str, directory: &String) -> Result<bool, ApiError> {
    let nodes = agent.client.all::<StorageNode>();
    let live = tokio::runtime::Handle::current().block_on(nodes.get(agent.config.node.as_str()))?;
    let mut grants = live.iter().flat_map(|node| &node.spec.remotes);
    Ok(grants.any(|grant| grant.name == client && grant.erase.contains(directory)))
}
