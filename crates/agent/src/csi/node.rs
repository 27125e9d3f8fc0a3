//! CSI's Node service. A volume is mounted once at its staging path, and bound from there into
//! each pod. Everything needed comes with the request.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use api::{
    VolumeId,
    attributes::Attributes,
    local_volume::{Filesystem, State},
};
use host::{
    filesystem::{Amounts, Usage},
    mount_options::MountOptions,
};
use tonic::{Request, Response, Result, Status};

use super::{
    Plugin, Role,
    proto::{
        node_server::Node, node_service_capability::rpc::Type, volume_capability::access_mode::Mode,
        volume_usage::Unit, *,
    },
    request::{self, invalid, signed},
};
use crate::{
    Agent,
    remotes::publish,
    volumes::{Error, Staging},
};

pub(super) struct Service(pub(super) Arc<Plugin>);

impl Service {
    fn path(&self, field: &str, text: &str) -> Result<PathBuf> {
        match &self.0.role {
            Role::Agent(agent) => request::path_under(&agent.config.kubelet_dir, field, text),
            Role::Standalone(_) => request::required(field, text).map(PathBuf::from),
        }
    }

    fn staging(
        &self,
        id: &str,
        point: &str,
        capability: Option<&VolumeCapability>,
        context: HashMap<String, String>,
    ) -> Result<Staging> {
        let point = self.path("staging_target_path", point)?;
        let capability = capability.ok_or_else(|| invalid("volume_capability is missing"))?;
        let id = request::volume_id(id)?;
        let location = match &self.0.role {
            Role::Standalone(location) => location.clone(),
            // A pod must not start on a volume that would be erased when it stops.
            Role::Agent(agent)
                if agent.volumes.get(id.as_str()).is_some_and(|volume| volume.spec.state == State::Erase) =>
            {
                let message = format!(
                    "volume {id} is being erased, because its claim was deleted under the reclaim policy Delete"
                );
                return Err(Status::failed_precondition(message));
            }
            Role::Agent(_) => Attributes::parse(&context.into_iter().collect()).map_err(invalid)?.location,
        };
        Ok(Staging {
            id,
            location,
            filesystem: capability.filesystem(Filesystem::default())?,
            options: MountOptions::parse(&capability.mount_flags()),
            point,
        })
    }

    fn agent_if_remote(&self, context: &HashMap<String, String>) -> Option<&Arc<Agent>> {
        let Role::Agent(agent) = &self.0.role else { return None };
        [api::remote_filesystem::FILESYSTEM, api::attributes::SHARED]
            .iter()
            .any(|key| context.contains_key(*key))
            .then_some(agent)
    }

    fn report(&self, id: VolumeId, fault: Option<String>, wake: bool) {
        if let Role::Agent(agent) = &self.0.role {
            agent.note_fault(id, fault, wake);
        }
    }
}

/// Logs a real change, and every failure.
fn answer(action: &str, id: &VolumeId, outcome: std::result::Result<bool, Error>) -> Result<Response<Empty>> {
    match outcome {
        Ok(true) => tracing::info!(volume = %id, "{action}: done"),
        Ok(false) => {}
        Err(error) => {
            tracing::warn!(volume = %id, %error, "{action}: failed");
            return Err(error.into());
        }
    }
    Ok(Empty {}.into())
}

fn figure(amounts: Amounts, unit: Unit) -> VolumeUsage {
    let [available, total, used] = [amounts.available, amounts.total, amounts.used].map(signed);
    VolumeUsage { available, total, used, unit: unit.into() }
}

fn figures(usage: &Usage) -> [VolumeUsage; 2] {
    [figure(usage.bytes, Unit::Bytes), figure(usage.inodes, Unit::Inodes)]
}

#[tonic::async_trait]
impl Node for Service {
    async fn node_get_info(&self, _: Request<Empty>) -> Result<Response<NodeGetInfoResponse>> {
        Ok(NodeGetInfoResponse { node_id: self.0.node.to_string(), accessible_topology: Some(self.0.topology()) }
            .into())
    }

    async fn node_get_capabilities(&self, _: Request<Empty>) -> Result<Response<NodeGetCapabilitiesResponse>> {
        let kinds = [
            Type::StageUnstageVolume,
            Type::GetVolumeStats,
            Type::ExpandVolume,
            Type::VolumeCondition,
            Type::SingleNodeMultiWriter,
        ];
        let capability =
            |kind: Type| NodeServiceCapability { rpc: Some(node_service_capability::Rpc { r#type: kind.into() }) };
        Ok(NodeGetCapabilitiesResponse { capabilities: kinds.map(capability).into() }.into())
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        // Pods get their copies straight from the client's mount.
        if self.agent_if_remote(&request.volume_context).is_some() {
            return Ok(Empty {}.into());
        }
        let staging = self.staging(
            &request.volume_id,
            &request.staging_target_path,
            request.volume_capability.as_ref(),
            request.volume_context,
        )?;
        let id = staging.id.clone();
        answer("stage", &id, self.0.on_disk(move |engine| engine.stage(&staging)).await)
    }

    async fn node_unstage_volume(&self, request: Request<NodeUnstageVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        // A remote volume's handle may be any text, and it has nothing staged.
        let Ok(id) = request::required("volume_id", &request.volume_id)?.parse::<VolumeId>() else {
            return Ok(Empty {}.into());
        };
        let (volume, point) = (id.clone(), self.path("staging_target_path", &request.staging_target_path)?);
        let response = answer("unstage", &id, self.0.on_disk(move |engine| engine.unstage(&volume, &point)).await)?;
        // An erase may have been waiting for this.
        self.report(id, None, true);
        Ok(response)
    }

    async fn node_publish_volume(&self, request: Request<NodePublishVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let target = self.path("target_path", &request.target_path)?;
        let capability = request.volume_capability.as_ref();
        let reader = capability
            .is_some_and(|found| matches!(found.mode(), Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly));
        if let Some(agent) = self.agent_if_remote(&request.volume_context) {
            let options = capability.map(VolumeCapability::mount_flags).unwrap_or_default();
            return publish::publish(agent, target, options, request.readonly || reader)
                .await
                .map(|()| Empty {}.into());
        }
        let staging =
            self.staging(&request.volume_id, &request.staging_target_path, capability, request.volume_context)?;
        let (id, read_only) = (staging.id.clone(), request.readonly || reader);
        answer("publish", &id, self.0.on_disk(move |engine| engine.publish(&staging, &target, read_only)).await)
    }

    async fn node_unpublish_volume(&self, request: Request<NodeUnpublishVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let (id, target) = (request::volume_id(&request.volume_id), self.path("target_path", &request.target_path)?);
        if let Role::Agent(agent) = &self.0.role
            && (id.is_err() || publish::is_remote(agent, target.clone()).await.map_err(Error::Host)?)
        {
            publish::unpublish(agent, target).await.map_err(Error::Host)?;
            return Ok(Empty {}.into());
        }
        let id = id?;
        let volume = id.clone();
        answer("unpublish", &id, self.0.on_disk(move |engine| engine.unpublish(&volume, &target)).await)
    }

    /// Growth is done before kubelet hears of it, so this seldom has anything left to do.
    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        let request = request.into_inner();
        let (path, id) = (self.path("volume_path", &request.volume_path)?, request::volume_id(&request.volume_id)?);
        if let Role::Agent(agent) = &self.0.role
            && publish::is_remote(agent, path.clone()).await.map_err(Error::Host)?
        {
            let capacity_bytes = request.capacity_range.unwrap_or_default().required_bytes;
            return Ok(NodeExpandVolumeResponse { capacity_bytes }.into());
        }
        let size = signed(self.0.on_disk(move |engine| engine.fill(&id, &path)).await?);
        if size < request.capacity_range.unwrap_or_default().required_bytes {
            return Err(Status::failed_precondition(format!("the volume's device has only {size} bytes so far")));
        }
        Ok(NodeExpandVolumeResponse { capacity_bytes: size }.into())
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        let request = request.into_inner();
        let path = self.path("volume_path", &request.volume_path)?;
        // Its health reaches the pod as Events. Kubelet takes an answer with no figure for an error.
        if let Role::Agent(agent) = &self.0.role
            && publish::is_remote(agent, path.clone()).await.map_err(Error::Host)?
        {
            let nothing = || vec![VolumeUsage { unit: Unit::Bytes.into(), ..Default::default() }];
            let usage = publish::usage(agent, path).await.map_or_else(nothing, |found| figures(&found).into());
            return Ok(NodeGetVolumeStatsResponse { usage, volume_condition: None }.into());
        }
        let id = request::volume_id(&request.volume_id)?;
        let volume = id.clone();
        let health = self.0.on_disk(move |engine| engine.inspect(&volume, &path)).await?;
        self.report(id, health.fault.clone(), false);

        Ok(Response::new(NodeGetVolumeStatsResponse {
            usage: health
                .usage
                .iter()
                .flat_map(figures)
                .chain(health.device_size.map(|total| figure(Amounts { total, used: 0, available: 0 }, Unit::Bytes)))
                .collect(),
            volume_condition: Some(VolumeCondition {
                abnormal: health.fault.is_some(),
                message: health.fault.unwrap_or_else(|| "the volume is sound".into()),
            }),
        }))
    }
}
