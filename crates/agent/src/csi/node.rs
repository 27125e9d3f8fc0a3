//! CSI's Node service. A volume is mounted once at its staging path, and bound from there into
//! each pod. Everything needed comes with the request.

use std::{path::PathBuf, sync::Arc};

use api::{VolumeId, local_volume::State, names::NODE_LABEL};
use host::filesystem::Amounts;
use tonic::{Request, Response, Result, Status};

use super::{
    proto::{node_server::Node, node_service_capability::rpc::Type, volume_usage::Unit, *},
    request,
};
use crate::{Agent, Job, volumes::Staging};

pub(super) struct Service(pub(super) Arc<Agent>);

impl Service {
    fn path(&self, field: &str, text: &str) -> Result<PathBuf> {
        request::path_under(&self.0.config.kubelet_dir, field, text)
    }

    /// A pod must not start on a volume that would be erased when it stops.
    fn refuse_if_doomed(&self, staging: &Staging) -> Result<()> {
        match self.0.volumes.get(staging.id.as_str()) {
            Some(volume) if volume.spec.state == State::Erase => Err(Status::failed_precondition(format!(
                "volume {} is being erased, because its claim was deleted under the reclaim policy Delete",
                staging.id
            ))),
            _ => Ok(()),
        }
    }

    fn note_fault(&self, id: VolumeId, fault: Option<String>) {
        let mut faults = self.0.faults.lock();
        if faults.get(&id) != fault.as_ref() {
            match fault {
                Some(fault) => faults.insert(id.clone(), fault),
                None => faults.remove(&id),
            };
            self.0.queue.add(Job::Volume(id));
        }
    }
}

/// Logs a real change, and every failure.
fn answer(
    action: &str,
    id: &VolumeId,
    outcome: std::result::Result<bool, crate::volumes::Error>,
) -> Result<Response<Empty>> {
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

#[tonic::async_trait]
impl Node for Service {
    async fn node_get_info(&self, _: Request<Empty>) -> Result<Response<NodeGetInfoResponse>> {
        let node = &self.0.config.node;
        let topology = Topology { segments: [(NODE_LABEL.into(), node.label())].into() };
        Ok(NodeGetInfoResponse { node_id: node.to_string(), accessible_topology: Some(topology) }.into())
    }

    async fn node_get_capabilities(&self, _: Request<Empty>) -> Result<Response<NodeGetCapabilitiesResponse>> {
        let kinds =
            [Type::StageUnstageVolume, Type::GetVolumeStats, Type::VolumeCondition, Type::SingleNodeMultiWriter];
        let capability =
            |kind: Type| NodeServiceCapability { rpc: Some(node_service_capability::Rpc { r#type: kind.into() }) };
        Ok(NodeGetCapabilitiesResponse { capabilities: kinds.map(capability).into() }.into())
    }

    async fn node_stage_volume(&self, request: Request<NodeStageVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let point = self.path("staging_target_path", &request.staging_target_path)?;
        let (staging, _) =
            request::staging(&request.volume_id, point, request.volume_capability, request.volume_context)?;
        self.refuse_if_doomed(&staging)?;
        let id = staging.id.clone();
        answer("stage", &id, self.0.on_disk(move |engine| engine.stage(&staging)).await)
    }

    async fn node_unstage_volume(&self, request: Request<NodeUnstageVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let id = request::volume_id(&request.volume_id)?;
        let (volume, point) = (id.clone(), self.path("staging_target_path", &request.staging_target_path)?);
        let response = answer("unstage", &id, self.0.on_disk(move |engine| engine.unstage(&volume, &point)).await)?;
        self.note_fault(id.clone(), None);
        // An erase may have been waiting for this.
        self.0.queue.add(Job::Volume(id));
        Ok(response)
    }

    async fn node_publish_volume(&self, request: Request<NodePublishVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let target = self.path("target_path", &request.target_path)?;
        let point = self.path("staging_target_path", &request.staging_target_path)?;
        let (staging, reader) =
            request::staging(&request.volume_id, point, request.volume_capability, request.volume_context)?;
        self.refuse_if_doomed(&staging)?;
        let (id, read_only) = (staging.id.clone(), request.readonly || reader);
        answer("publish", &id, self.0.on_disk(move |engine| engine.publish(&staging, &target, read_only)).await)
    }

    async fn node_unpublish_volume(&self, request: Request<NodeUnpublishVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let id = request::volume_id(&request.volume_id)?;
        let (volume, target) = (id.clone(), self.path("target_path", &request.target_path)?);
        answer("unpublish", &id, self.0.on_disk(move |engine| engine.unpublish(&volume, &target)).await)
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<NodeGetVolumeStatsRequest>,
    ) -> Result<Response<NodeGetVolumeStatsResponse>> {
        let request = request.into_inner();
        let id = request::volume_id(&request.volume_id)?;
        let (volume, path) = (id.clone(), self.path("volume_path", &request.volume_path)?);
        let health = self.0.on_disk(move |engine| engine.inspect(&volume, &path)).await?;
        self.note_fault(id, health.fault.clone());

        let signed = |amount: u64| amount.try_into().unwrap_or(i64::MAX);
        let usage = |amounts: Amounts, unit: Unit| VolumeUsage {
            available: signed(amounts.available),
            total: signed(amounts.total),
            used: signed(amounts.used),
            unit: unit.into(),
        };
        Ok(Response::new(NodeGetVolumeStatsResponse {
            usage: health
                .usage
                .iter()
                .flat_map(|found| [usage(found.bytes, Unit::Bytes), usage(found.inodes, Unit::Inodes)])
                .collect(),
            volume_condition: Some(VolumeCondition {
                abnormal: health.fault.is_some(),
                message: health.fault.unwrap_or_else(|| "the volume is sound".into()),
            }),
        }))
    }
}
