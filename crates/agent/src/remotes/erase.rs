//! Removes the directories of deleted claims, and notes the result for the controller.

use std::os::fd::AsFd;

use host::{beneath, swap};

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
        match if done.contains(name) { Ok(()) } else { beneath::remove_tree(root.as_fd(), name) } {
            Ok(()) => erased.push(name.clone()),
            Err(error) => problem = Some(error.to_string()),
        }
    }
    if let Some(state) = agent.remotes.clients.lock().get_mut(client) {
        (state.report.erased, state.report.erase_problem) = (erased, problem);
    }
    agent.queue.add(Job::Report);
    Ok(())
}
