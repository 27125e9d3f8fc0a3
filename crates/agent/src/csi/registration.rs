//! Registers the plugin with kubelet, whose verdict decides the agent's readiness. Kubelet tries each socket
//! once, so after a refusal we make a new one.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use api::{
    Problem, StorageNode,
    names::DRIVER,
    storage_node::{StorageNodeStatus, reason},
};
use host::Context;
use parking_lot::Mutex;
use runtime::probes::Probes;
use tokio::sync::Notify;
use tonic::{Request, Response, Result, transport::Server};

use self::proto::{InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, registration_server};
use super::Socket;
use crate::{
    config::Config,
    error::Error,
    machine,
    status::{Readiness, StatusPart, StatusWriter},
};

mod proto {
    tonic::include_proto!("pluginregistration");
}

const RETRY: Duration = Duration::from_secs(5);

pub(crate) struct Registration {
    kubelet_dir: PathBuf,
    probes: Probes,
    status: Arc<StatusWriter>,
    readiness: Mutex<Readiness>,
    /// Kubelet may accept the driver through a link, and still have every request refused for its paths.
    wrong_dir: Option<Problem>,
}

impl Registration {
    pub(crate) fn new(config: &Config, probes: Probes, status: &Arc<StatusWriter>) -> Arc<Self> {
        let cure = machine::cure_for_kubelet_dir(config);
        let other_spelling =
            format!("kubelet has another path for its directory than {}", config.kubelet_dir.display());
        let registration = Arc::new(Self {
            kubelet_dir: config.kubelet_dir.clone(),
            probes,
            status: status.clone(),
            readiness: Mutex::new(Readiness::NotReady(not_found_by_kubelet(config, cure.as_deref()))),
            wrong_dir: cure.map(|cure| Problem::new(reason::NOT_REGISTERED, other_spelling).with_cure(cure)),
        });
        status.add_part(&registration);
        registration
    }

    pub(super) async fn serve(self: &Arc<Self>, plugin_socket: &Path) -> std::result::Result<(), Error> {
        let registry = self.kubelet_dir.join("plugins_registry");
        std::fs::create_dir_all(&registry).context(|| format!("make {}", registry.display()))?;
        let endpoint = plugin_socket.display().to_string();
        let service = Arc::new(Service { registration: self.clone(), endpoint, refused: Notify::new() });
        loop {
            let (socket, connections) = Socket::bind(registry.join(format!("{DRIVER}-reg.sock")))?;
            let server =
                Server::builder().add_service(registration_server::RegistrationServer::from_arc(service.clone()));
            tokio::select! {
                outcome = server.serve_with_incoming(connections) => outcome?,
                () = service.refused.notified() => {}
            }
            drop(socket);
            tokio::time::sleep(RETRY).await;
        }
    }

    fn set(&self, readiness: Readiness) {
        self.probes.set_ready(readiness == Readiness::Ready);
        *self.readiness.lock() = readiness;
        self.status.request_write();
    }
}

impl StatusPart for Registration {
    fn readiness(&self, _: &StorageNode, _: &StorageNodeStatus) -> Readiness {
        self.readiness.lock().clone()
    }
}

fn not_found_by_kubelet(config: &Config, cure: Option<&str>) -> Problem {
    let cause = format!("kubelet has not found the driver under {}", config.kubelet_dir.display());
    let otherwise = "if this lasts, set the chart's kubeletDir to kubelet's --root-dir";
    Problem::new(reason::NOT_REGISTERED, cause).with_cure(cure.unwrap_or(otherwise))
}

struct Service {
    registration: Arc<Registration>,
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
        if plugin_registered {
            tracing::info!("kubelet has accepted the driver");
            self.registration.set(self.registration.wrong_dir.clone().map_or(Readiness::Ready, Readiness::NotReady));
        } else {
            tracing::warn!(error, "kubelet refused the driver; trying again in {RETRY:?}");
            let problem = Problem::new(reason::NOT_REGISTERED, format!("kubelet refused the driver: {error}"));
            self.registration.set(Readiness::NotReady(problem));
            self.refused.notify_one();
        }
        Ok(RegistrationStatusResponse {}.into())
    }
}
