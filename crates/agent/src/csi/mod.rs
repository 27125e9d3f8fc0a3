//! The two sockets that kubelet uses: the CSI plugin, and the registration that points to it.
//! A request for a local volume says all that is needed to mount it, so it is served without the API server.

mod authority;
mod controller;
mod identity;
mod node;
mod registration;
mod request;
mod slices;
mod snapshots;
mod standalone;

mod proto {
    tonic::include_proto!("csi.v1");
}

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::PathBuf,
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
use crate::{config::Config, error::Error, remotes::Remotes, threads, volumes::Volumes};

/// What the services share.
struct Plugin {
    engine: Arc<Engine>,
    node: NodeName,
    role: Role,
}

enum Role {
    /// Serves kubelet, whose requests say where each volume is.
    Agent { kubelet_dir: PathBuf, volumes: Arc<Volumes>, remotes: Arc<Remotes> },
    /// Serves anyone, from this one location.
    Standalone(Location),
}

impl Plugin {
    fn is_standalone(&self) -> bool {
        matches!(self.role, Role::Standalone(_))
    }

    fn volumes(&self) -> Option<&Volumes> {
        match &self.role {
            Role::Agent { volumes, .. } => Some(volumes),
            Role::Standalone(_) => None,
        }
    }

    fn remotes(&self) -> Option<&Arc<Remotes>> {
        match &self.role {
            Role::Agent { remotes, .. } => Some(remotes),
            Role::Standalone(_) => None,
        }
    }

    fn topology(&self) -> proto::Topology {
        proto::Topology { segments: [(NODE_LABEL.into(), self.node.label())].into() }
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Engine) -> T + Send + 'static) -> T {
        threads::blocking(&self.engine, work).await
    }
}

pub(crate) async fn serve(
    config: &Config,
    volumes: &Arc<Volumes>,
    remotes: &Arc<Remotes>,
    registration: &Arc<Registration>,
) -> Result<(), Error> {
    // Kubelet calls the plugin while it registers it, so this socket comes first.
    let (socket, connections) = Socket::bind(config.home().join("csi.sock"))?;
    let role =
        Role::Agent { kubelet_dir: config.kubelet_dir.clone(), volumes: volumes.clone(), remotes: remotes.clone() };
    let plugin = Plugin { engine: volumes.engine.clone(), node: config.node.clone(), role };
    let server = Server::builder()
        .add_service(IdentityServer::new(identity::Service { with_controller: false }))
        .add_service(NodeServer::new(node::Service(Arc::new(plugin))))
        .serve_with_incoming(connections);
    tokio::select! {
        outcome = server => Ok(outcome?),
        outcome = registration.serve(&socket.0) => outcome,
    }
}

/// A socket's file, removed on drop so that kubelet knows at once that we are gone.
struct Socket(PathBuf);

impl Socket {
    fn bind(path: PathBuf) -> host::Result<(Self, impl Stream<Item = io::Result<DuplexStream>>)> {
        // A killed process leaves its socket behind. If that cannot be removed, or is no socket, binding fails.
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
