//! The two sockets that kubelet uses: the CSI plugin, and the registration that points to it.

mod authority;
mod identity;
mod node;
mod registration;
mod request;

mod proto {
    tonic::include_proto!("csi.v1");
}

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use host::Context;
pub(crate) use registration::Registration;
use tokio::{io::DuplexStream, net::UnixListener};
use tokio_stream::{Stream, StreamExt, wrappers::UnixListenerStream};
use tonic::transport::Server;

use self::proto::{identity_server::IdentityServer, node_server::NodeServer};
use crate::{Agent, Error};

pub(crate) async fn serve(agent: Arc<Agent>, home: &Path) -> Result<(), Error> {
    // Kubelet calls the plugin while it registers it, so this socket comes first.
    let (socket, connections) = Socket::bind(home.join("csi.sock"))?;
    let plugin = Server::builder()
        .add_service(IdentityServer::new(identity::Service))
        .add_service(NodeServer::new(node::Service(agent.clone())))
        .serve_with_incoming(connections);
    tokio::select! {
        outcome = plugin => Ok(outcome?),
        outcome = registration::serve(agent, &socket.0) => outcome,
    }
}

/// A socket's file, removed on drop so that kubelet knows at once that we are gone.
struct Socket(PathBuf);

impl Socket {
    fn bind(path: PathBuf) -> host::Result<(Self, impl Stream<Item = io::Result<DuplexStream>>)> {
        // What a killed agent left. If it cannot go, binding says why.
        let _ = fs::remove_file(&path);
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
