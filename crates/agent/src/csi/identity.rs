//! CSI's Identity service: who we are.

use api::names::DRIVER;
use tonic::{Request, Response, Result};

use super::proto::{
    Empty, GetPluginCapabilitiesResponse, GetPluginInfoResponse, PluginCapability,
    identity_server::Identity,
    plugin_capability::{self, Type as Kind, service::Type, volume_expansion::Type as Expansion},
};

pub(super) struct Service {
    pub(super) with_controller: bool,
}

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(&self, _: Request<Empty>) -> Result<Response<GetPluginInfoResponse>> {
        Ok(GetPluginInfoResponse { name: DRIVER.into(), vendor_version: env!("CARGO_PKG_VERSION").into() }.into())
    }

    async fn get_plugin_capabilities(&self, _: Request<Empty>) -> Result<Response<GetPluginCapabilitiesResponse>> {
        let service = |kind: Type| Kind::Service(plugin_capability::Service { r#type: kind.into() });
        let expansion = Kind::VolumeExpansion(plugin_capability::VolumeExpansion { r#type: Expansion::Online.into() });
        let controller = self.with_controller.then(|| service(Type::ControllerService));
        let kinds = [service(Type::VolumeAccessibilityConstraints), expansion].into_iter().chain(controller);
        Ok(GetPluginCapabilitiesResponse {
            capabilities: kinds.map(|kind| PluginCapability { r#type: Some(kind) }).collect(),
        }
        .into())
    }

    async fn probe(&self, _: Request<Empty>) -> Result<Response<Empty>> {
        Ok(Empty {}.into())
    }
}
