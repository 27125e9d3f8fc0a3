//! A stand-in for another vendor's CSI driver, for the cluster tests: `vendor NAME DIRECTORY`. It
//! stages bindfs over the directory, and binds that into pods. It repairs nothing.

#[path = "../src/csi/authority.rs"]
mod authority;

mod proto {
    tonic::include_proto!("csi.v1");
    tonic::include_proto!("pluginregistration");
}

use lab::Cmd;
use proto::{node_server::*, registration_server::*, *};
use tokio::net::UnixListener;
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{Request, Response, Result, Status, transport::Server};

#[derive(Clone)]
struct Driver {
    name: String,
    directory: String,
    socket: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, name, directory] = <[String; 3]>::try_from(Vec::from_iter(std::env::args())).or(Err("bad arguments"))?;
    let driver = Driver { socket: format!("/var/lib/kubelet/plugins_registry/{name}.sock"), name, directory };
    let connections = UnixListenerStream::new(UnixListener::bind(&driver.socket)?);
    let server =
        Server::builder().add_service(RegistrationServer::new(driver.clone())).add_service(NodeServer::new(driver));
    Ok(server.serve_with_incoming(connections.map(|accepted| accepted.map(authority::without_authority))).await?)
}

fn run(script: &str, args: &[&str]) -> Result<Response<Empty>> {
    let outcome = Cmd::new("sh").args(["-ec", script, "sh"]).args(args).run();
    outcome.map(|_| Empty {}.into()).map_err(|error| Status::internal(error.to_string()))
}

#[tonic::async_trait]
impl Registration for Driver {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>> {
        let name = self.name.clone();
        let endpoint = self.socket.clone();
        Ok(PluginInfo { r#type: "CSIPlugin".into(), name, endpoint, supported_versions: vec!["1.0.0".into()] }.into())
    }

    async fn notify_registration_status(
        &self,
        _: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>> {
        Ok(RegistrationStatusResponse {}.into())
    }
}

#[tonic::async_trait]
impl Node for Driver {
    async fn node_get_info(&self, _: Request<Empty>) -> Result<Response<NodeGetInfoResponse>> {
        Ok(NodeGetInfoResponse { node_id: "node".into(), accessible_topology: None }.into())
    }

    async fn node_get_capabilities(&self, _: Request<Empty>) -> Result<Response<NodeGetCapabilitiesResponse>> {
        let rpc =
            node_service_capability::Rpc { r#type: node_service_capability::rpc::Type::StageUnstageVolume.into() };
        Ok(NodeGetCapabilitiesResponse { capabilities: vec![NodeServiceCapability { rpc: Some(rpc) }] }.into())
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Result<Response<Empty>> {
        run("bindfs $1 $2", &[&self.directory, &request.get_ref().staging_target_path])
    }

    async fn node_unstage_volume(&self, request: Request<NodeUnstageVolumeRequest>) -> Result<Response<Empty>> {
        run("umount $1", &[&request.get_ref().staging_target_path])
    }

    async fn node_publish_volume(&self, request: Request<NodePublishVolumeRequest>) -> Result<Response<Empty>> {
        run(
            "mkdir -p $2; mount --bind $1 $2",
            &[&request.get_ref().staging_target_path, &request.get_ref().target_path],
        )
    }

    async fn node_unpublish_volume(&self, request: Request<NodeUnpublishVolumeRequest>) -> Result<Response<Empty>> {
        run("umount $1; rmdir $1", &[&request.get_ref().target_path])
    }

    async fn node_expand_volume(
        &self,
        _: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        Err(Status::unimplemented("no growth"))
    }

    async fn node_get_volume_stats(
        &self,
        _: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        Err(Status::unimplemented("no statistics"))
    }
}
