//! The agent acts on one node: it makes and erases volumes and snapshots as their objects say, reports on the node's
//! pools, mounts volumes for kubelet, and repairs remote mounts. This file only builds the features and runs them.

mod config;
mod csi;
mod directories;
mod error;
mod healing;
mod keepers;
mod machine;
mod mount_table;
mod mount_watch;
mod node;
mod remotes;
mod shares;
mod status;
mod threads;
mod volumes;

use std::sync::Arc;

use api::names::DRIVER;
use engine::Engine;
use runtime::{Client, Wiring, events::Recorder, probes::Probes};

pub use crate::{config::Config, csi::Standalone, error::Error};
use crate::{
    csi::Registration, directories::Directories, healing::Healing, keepers::Keepers, mount_watch::MountWatch,
    node::ThisNode, remotes::Remotes, shares::Shares, status::StatusWriter, volumes::Volumes,
};

/// Runs the agent until `stop` completes. Mounts and loop devices stay as they are.
pub async fn run(config: Config, client: Client, probes: Probes, stop: impl Future<Output = ()>) -> Result<(), Error> {
    let config = Arc::new(config);
    let _only_agent = config::lock_home(&config.home())?;
    let engine = Arc::new(Engine::new(&config.host_root, &config.home())?);
    engine.thaw_all();
    let events = Arc::new(Recorder::new(client.clone(), DRIVER));
    let machine = Arc::new(machine::examine(&config));

    let mut wiring = Wiring::default();
    let node = ThisNode::new(&mut wiring, &config.node);
    let status = StatusWriter::new(&mut wiring, &client, &node);
    let keepers = Arc::new(Keepers::default());
    node.on_change(&keepers, |keepers, node| keepers.note_deleted_helpers(&node.spec.deleted_helpers));
    let mount_watch = Arc::new(MountWatch::default());
    status.add_part(&machine);

    // If both are at fault, the Ready condition names the registration and not a pool, because it comes first here.
    let registration = Registration::new(&config, probes, &status);
    let volumes = Volumes::new(&mut wiring, &config, &client, &engine, &node, &status);
    let _shares = Shares::new(&mut wiring, &config, &node, &status, &keepers, &mount_watch, &volumes);
    let _directories = Directories::new(&mut wiring, &config, &node, &status);
    let healing = Healing::new(&config, &events, &node, &status, &mount_watch);
    let remotes = Remotes::new(remotes::Needs {
        config: &config,
        client: &client,
        events: &events,
        node: &node,
        status: &status,
        keepers: &keepers,
        mount_watch: &mount_watch,
        healing: &healing,
        callers_can_wait: machine.callers_wait,
    });
    mount_watch.start(&config.host_root);

    tracing::info!(node = %config.node, "the agent has started");
    // Only the jobs in `wiring` wait for the API server. Mounting and repair must work without it.
    tokio::select! {
        outcome = csi::serve(&config, &volumes, &remotes, &registration) => outcome?,
        outcome = keepers.serve(&config) => outcome?,
        () = remotes.run() => {}
        () = healing.run() => {}
        () = wiring.run(&client, || {}) => {}
        () = async { stop.await; keepers.see_off().await } => {}
    }
    status.report_stopped().await;
    Ok(())
}
