//! Wakes the jobs that follow mounts made by others, at each change of the node's table.

use std::{sync::Arc, time::Duration};

use host::{mountinfo, namespace};

use crate::{
    Agent, Job,
    remotes::{RemoteJob, vanished},
};

/// Lets a driver finish a series of mounts before we look.
const SETTLE: Duration = Duration::from_millis(50);

pub(crate) fn start(agent: &Arc<Agent>) {
    let agent = agent.clone();
    std::thread::spawn(move || {
        let follow = || {
            let changes = mountinfo::Changes::new()?;
            loop {
                if !agent.config.other_drivers.is_empty() {
                    agent.remotes.queue.add(RemoteJob::OtherDrivers);
                }
                agent.shares.borrowed().into_iter().for_each(|export| agent.queue.add(Job::Export(export)));
                look_for_vanished(&agent);
                changes.wait(None);
                std::thread::sleep(SETTLE);
            }
        };
        let ended: host::Result<host::Result<()>> = namespace::on_host(&agent.config.host_root, follow);
        tracing::warn!(?ended, "mounts are now followed only by the sweep");
    });
}

fn look_for_vanished(agent: &Agent) {
    let Some(node) = agent.storage_node().filter(|node| !node.spec.remotes.is_empty()) else { return };
    let (Ok(kubelet_dir), Ok(mounts)) = (agent.config.real_kubelet_dir(), mountinfo::read()) else { return };
    let incomplete =
        node.spec.remotes.iter().filter(|grant| !vanished::find(grant, &kubelet_dir.join("pods"), &mounts).is_empty());
    incomplete.for_each(|grant| agent.remotes.wake(grant.name.clone()));
}
