//! CSI's Identity service: who we are.

use api::names::DRIVER;
use tonic::{Request, Response, Result};

use super::proto::{
    Empty, GetPluginCapabilitiesResponse, GetPluginInfoResponse, PluginCapability,
    identity_server::Identity,
    plugin_capability::{self, service::Type},
};

pub(super) struct Service;

#[tonic::async_trait]
impl Identity for Service {
    async fn get_plugin_info(&self, _: Request<Empty>) -> Result<Response<GetPluginInfoResponse>> {
        Ok(GetPluginInfoResponse { name: DRIVER.into(), vendor_version: env!("CARGO_PKG_VERSION").into() }.into())
    }

    async fn get_plugin_capabilities(&self, _: Request<Empty>) -> Result<Response<GetPluginCapabilitiesResponse>> {
        let service = plugin_capability::Service { r#type: Type::VolumeAccessibilityConstraints.into() };
        Ok(GetPluginCapabilitiesResponse { capabilities: vec![PluginCapability { service: Some(service) }] }.into())
    }

    async fn probe(&self, _: Request<Empty>) -> Result<Response<Empty>> {
        Ok(Empty {}.into())
    }
}
