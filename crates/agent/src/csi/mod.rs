//! The two sockets that kubelet uses: the CSI plugin, and the registration that points to it.

mod authority;
mod controller;
mod identity;
mod node;
mod registration;
mod request;
mod standalone;

mod proto {
    tonic::include_proto!("csi.v1");
}

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use api::{NodeName, local_volume::Location, names::NODE_LABEL};
use engine::Engine;
use host::Context;
pub(crate) use registration::Registration;
pub use standalone::Standalone;
use tokio::{io::DuplexStream, net::UnixListener};
use tokio_stream::{Stream, StreamExt, wrappers::UnixListenerStream};
use tonic::transport::Server;

use self::proto::{identity_server::IdentityServer, node_server::NodeServer};
use crate::{Agent, Error};

/// What the services share.
struct Plugin {
    engine: Arc<Engine>,
    node: NodeName,
    role: Role,
}

enum Role {
    /// Serves kubelet, whose requests say where each volume is.
    Agent(Arc<Agent>),
    /// Serves anyone, from this one place.
    Standalone(Location),
}

impl Plugin {
    fn topology(&self) -> proto::Topology {
        proto::Topology { segments: [(NODE_LABEL.into(), self.node.label())].into() }
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        crate::on_thread(self.engine.clone(), work).await
    }
}

pub(crate) async fn serve(agent: Arc<Agent>, home: &Path) -> Result<(), Error> {
    // Kubelet calls the plugin while it registers it, so this socket comes first.
    let (socket, connections) = Socket::bind(home.join("csi.sock"))?;
    let plugin =
        Plugin { engine: agent.engine.clone(), node: agent.config.node.clone(), role: Role::Agent(agent.clone()) };
    let server = Server::builder()
        .add_service(IdentityServer::new(identity::Service { with_controller: false }))
        .add_service(NodeServer::new(node::Service(Arc::new(plugin))))
        .serve_with_incoming(connections);
    tokio::select! {
        outcome = server => Ok(outcome?),
        outcome = registration::serve(agent, &socket.0) => outcome,
    }
}

/// A socket's file, removed on drop so that kubelet knows at once that we are gone.
struct Socket(PathBuf);

impl Socket {
    fn bind(path: PathBuf) -> host::Result<(Self, impl Stream<Item = io::Result<DuplexStream>>)> {
        // What a killed process left. If it cannot go, or is another kind of file, binding fails.
        if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            let _ = fs::remove_file(&path);
        }
        let step = || format!("listen on {}", path.display());
        let listener = UnixListener::bind(&path).context(step)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600)).context(step)?;
        Ok((Self(path), UnixListenerStream::new(listener).map(|accepted| accepted.map(authority::without_authority))))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
