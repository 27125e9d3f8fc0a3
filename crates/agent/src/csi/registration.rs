//! Registers the plugin with kubelet. Kubelet tries each socket once, so after a refusal we make
//! a new one.

use std::{path::Path, sync::Arc, time::Duration};

use api::names::DRIVER;
use host::Context;
use tokio::sync::Notify;
use tonic::{Request, Response, Result, transport::Server};

use self::proto::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, registration_server};
use super::Socket;
use crate::{Agent, Error, Job};

mod proto {
    tonic::include_proto!("pluginregistration");
}

const RETRY: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) enum Registration {
    #[default]
    Waiting,
    Accepted,
    Refused(String),
}

pub(super) async fn serve(agent: Arc<Agent>, plugin_socket: &Path) -> std::result::Result<(), Error> {
    let registry = agent.config.kubelet_dir.join("plugins_registry");
    std::fs::create_dir_all(&registry).context(|| format!("make {}", registry.display()))?;
    let service = Arc::new(Service { agent, endpoint: plugin_socket.display().to_string(), refused: Notify::new() });
    loop {
        let (socket, connections) = Socket::bind(registry.join(format!("{DRIVER}-reg.sock")))?;
        let server = Server::builder().add_service(registration_server::RegistrationServer::from_arc(service.clone()));
        tokio::select! {
            outcome = server.serve_with_incoming(connections) => outcome?,
            () = service.refused.notified() => {}
        }
        drop(socket);
        tokio::time::sleep(RETRY).await;
    }
}

struct Service {
    agent: Arc<Agent>,
    endpoint: String,
    refused: Notify,
}

#[tonic::async_trait]
impl registration_server::Registration for Service {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>> {
        Ok(Response::new(PluginInfo {
            r#type: "CSIPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        *self.agent.registration.lock() = if plugin_registered {
            tracing::info!("kubelet has accepted the driver");
            Registration::Accepted
        } else {
            tracing::warn!(error, "kubelet refused the driver; trying again in {RETRY:?}");
            self.refused.notify_one();
            Registration::Refused(error)
        };
        self.agent.probes.set_ready(plugin_registered);
        self.agent.queue.add(Job::Report);
        Ok(RegistrationStatusResponse {}.into())
    }
}
