//! `mountwright csi`: the engine as a whole CSI plugin for one pool on one machine, with no
//! Kubernetes. The disk is its only state.

use std::{path::PathBuf, sync::Arc};

use api::{NodeName, storage_node::NodePool};
use engine::Engine;
use tonic::transport::Server;

use super::{
    Plugin, Role, Socket, controller, identity, node,
    proto::{controller_server::ControllerServer, identity_server::IdentityServer, node_server::NodeServer},
};
use crate::{config::lock_home, error::Error};

pub struct Standalone {
    pub socket: PathBuf,
    /// For the engine's notes. No two plugins may share it.
    pub state_dir: PathBuf,
    pub node: NodeName,
    pub pool: NodePool,
}

impl Standalone {
    /// Serves until `stop` completes. A pool that does not work is an error at once.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let _only_plugin = lock_home(&self.state_dir)?;
        let engine = Arc::new(Engine::new("/".as_ref(), &self.state_dir)?);
        engine.thaw_all();
        let plugin = Arc::new(Plugin { engine, node: self.node, role: Role::Standalone(self.pool.location.clone()) });
        let pool = self.pool.clone();
        let inventory = plugin.on_disk(move |engine| engine.scan(&pool, false)).await?;
        tracing::info!(socket = %self.socket.display(), pool = %self.pool.location, free = %inventory.free_space().coarse(), "serving");
        let controller = controller::Service { plugin: plugin.clone(), pool: self.pool };
        for id in inventory.erasing {
            controller.wipe_in_background(id);
        }
        for (id, location) in plugin.engine.copies_under_way()? {
            controller.end_copy_in_background(id, location);
        }

        let (_socket, connections) = Socket::bind(self.socket)?;
        let server = Server::builder()
            .add_service(IdentityServer::new(identity::Service { with_controller: true }))
            .add_service(ControllerServer::new(controller))
            .add_service(NodeServer::new(node::Service(plugin)))
            .serve_with_incoming(connections);
        tokio::select! {
            outcome = server => Ok(outcome?),
            () = stop => Ok(()),
        }
    }
}
