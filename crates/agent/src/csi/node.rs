//! CSI's Node service. A volume is mounted once at its staging path, and bound from there into
//! each pod. Everything needed comes with the request.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use api::{
    Explain, VolumeId,
    attributes::{self, Attributes, UnsupportedSetting},
    local_volume::{Filesystem, LocalVolumeSpec, State},
};
use engine::{Engine, Error, Staging};
use host::{
    filesystem::{Amounts, Usage},
    mount_options::MountOptions,
};
use tonic::{Request, Response, Result, Status};

use super::{
    Plugin, Role,
    proto::{node_server::Node, node_service_capability::rpc::Type, volume_usage::Unit, *},
    request::{self, invalid, signed},
};
use crate::remotes::Remotes;

/// An agent that has just started has its LocalVolumes well within this, if the API server answers.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Service(pub(super) Arc<Plugin>);

impl Service {
    fn path(&self, field: &str, text: &str) -> Result<PathBuf> {
        match &self.0.role {
            Role::Agent { kubelet_dir, .. } => request::path_under(kubelet_dir, field, text),
            Role::Standalone(_) => request::required(field, text).map(PathBuf::from),
        }
    }

    fn staging(
        &self,
        id: &str,
        point: &str,
        capability: Option<&VolumeCapability>,
        context: HashMap<String, String>,
        read_only: bool,
    ) -> Result<Staging> {
        let point = self.path("staging_target_path", point)?;
        let capability = capability.ok_or_else(|| invalid("volume_capability is missing"))?;
        let id = request::volume_id(id)?;
        let location = match &self.0.role {
            Role::Standalone(location) => location.clone(),
            // A pod must not start on a volume that would be erased when it stops.
            Role::Agent { volumes, .. }
                if volumes.get(id.as_str()).is_some_and(|volume| volume.spec.state == State::Erase) =>
            {
                let message = format!(
                    "volume {id} is being erased, because its claim was deleted under the reclaim policy Delete"
                );
                return Err(Status::failed_precondition(message));
            }
            Role::Agent { volumes, .. }
                if volumes.get(id.as_str()).is_some_and(|volume| volume.pending_fsck().is_some()) =>
            {
                return Err(Status::unavailable(format!(
                    "volume {id} is being checked by fsck, and mounts after that"
                )));
            }
            Role::Agent { .. } => {
                Attributes::parse(&context.into_iter().collect())
                    .map_err(|error| invalid(error.problem("InvalidAttributes")))?
                    .location
            }
        };
        let mut options = capability.mount_flags();
        if read_only {
            options.push("ro".into());
        }
        Ok(Staging {
            id,
            location,
            filesystem: capability.filesystem(Filesystem::default())?,
            options: MountOptions::parse(&options),
            point,
        })
    }

    /// Refuses a setting of a local or a shared volume that would have no effect.
    fn check_settings(&self, context: &HashMap<String, String>, secret_field: Option<&'static str>) -> Result<()> {
        if self.0.is_standalone() || context.contains_key(api::remote_settings::FILESYSTEM) {
            return Ok(());
        }
        let checked = match secret_field {
            Some(field) => Err(UnsupportedSetting::Secret(field)),
            None => attributes::check_supported(&context.clone().into_iter().collect()),
        };
        // At a code that it takes for final, kubelet would give up a volume that is mounted already.
        checked.map_err(|refusal| Status::unavailable(refusal.problem("SettingRefused").to_string()))
    }

    /// Whether no pod may write to the volume, or `None` if that is not known yet.
    async fn is_read_only(&self, id: &str, capability: Option<&VolumeCapability>) -> Option<bool> {
        let Some(volumes) = self.0.volumes() else { return Some(false) };
        let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, volumes.filled()).await;
        let volume = volumes.get(id);
        // Kubelet does not pass on a PersistentVolume's `csi.readOnly`.
        if volume.is_none() && id.parse().is_ok_and(|id| self.0.engine.was_read_only(&id).unwrap_or(false)) {
            return Some(true);
        }
        is_read_only(capability.is_some_and(VolumeCapability::is_reader), volume.as_ref().map(|found| &found.spec))
    }

    /// Runs `work`, which may attach the volume's device.
    async fn attach(
        &self,
        staging: Staging,
        work: impl FnOnce(&Engine, &Staging) -> std::result::Result<bool, Error> + Send + 'static,
    ) -> std::result::Result<bool, Error> {
        let hide = staging.filesystem == Filesystem::Raw && !self.0.is_standalone();
        let id = staging.id.clone();
        let attach = move |engine: &Engine| {
            // A node whose /etc is read-only must still serve its volumes.
            if hide && let Err(error) = engine.hide_raw_volumes() {
                tracing::warn!(volume = %staging.id, %error, "the node's own LVM can see into the volume");
            }
            work(engine, &staging)
        };
        let outcome = self.0.on_disk(attach).await;
        if let Some(volumes) = self.0.volumes() {
            volumes.record_mounting(&id, &outcome);
        }
        outcome
    }

    /// The feature that mounts the volume, if its attributes say that it is not local.
    fn remotes_for(&self, context: &HashMap<String, String>) -> Option<&Arc<Remotes>> {
        let is_remote =
            context.contains_key(api::remote_settings::FILESYSTEM) || context.contains_key(attributes::SHARED);
        self.0.remotes().filter(|_| is_remote)
    }

    /// The same for a request that has no attributes, by what is mounted at its path.
    async fn remotes_at(&self, path: &Path) -> Result<Option<&Arc<Remotes>>> {
        let Some(remotes) = self.0.remotes() else { return Ok(None) };
        let is_remote = remotes.is_mounted_at(path.into()).await.map_err(request::host_status)?;
        Ok(is_remote.then_some(remotes))
    }
}

/// Kubelet sends only a PersistentVolume's first access mode. Where that is ReadOnlyMany, the others decide,
/// and the LocalVolume has them once the controller has seen the same PersistentVolume.
fn is_read_only(first_mode_is_reader: bool, volume: Option<&LocalVolumeSpec>) -> Option<bool> {
    if volume.is_some_and(|volume| volume.read_only) {
        return Some(true);
    }
    if !first_mode_is_reader {
        return Some(false);
    }
    let modes = &volume?.claim.as_ref()?.access_modes;
    let is_reader = |mode: &String| mode == "ReadOnlyMany";
    modes.first().is_some_and(is_reader).then(|| modes.iter().all(is_reader))
}

/// Logs a real change, and every failure.
fn respond(action: &str, id: &VolumeId, outcome: std::result::Result<bool, Error>) -> Result<Response<Empty>> {
    match outcome {
        Ok(true) => tracing::info!(volume = %id, "{action}: done"),
        Ok(false) => {}
        Err(error) => {
            tracing::warn!(volume = %id, error = %error.to_problem(), "{action}: failed");
            return Err(request::status(error));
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
        self.check_settings(&request.volume_context, (!request.secrets.is_empty()).then_some("nodeStageSecretRef"))?;
        // Pods get their copies straight from the client's mount.
        if self.remotes_for(&request.volume_context).is_some() {
            return Ok(Empty {}.into());
        }
        let capability = request.volume_capability.as_ref();
        // Publishing stages a volume too, and may know more by then.
        let Some(read_only) = self.is_read_only(&request.volume_id, capability).await else {
            return Ok(Empty {}.into());
        };
        let staging = self.staging(
            &request.volume_id,
            &request.staging_target_path,
            capability,
            request.volume_context,
            read_only,
        )?;
        let id = staging.id.clone();
        respond("stage", &id, self.attach(staging, Engine::stage).await)
    }

    async fn node_unstage_volume(&self, request: Request<NodeUnstageVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        // A remote volume's handle may be any text, and it has nothing staged.
        let Ok(id) = request::required("volume_id", &request.volume_id)?.parse::<VolumeId>() else {
            return Ok(Empty {}.into());
        };
        let point = self.path("staging_target_path", &request.staging_target_path)?;
        let volume = id.clone();
        let response = respond("unstage", &id, self.0.on_disk(move |engine| engine.unstage(&volume, &point)).await)?;
        if let Some(volumes) = self.0.volumes() {
            volumes.record_unstaged(id);
        }
        Ok(response)
    }

    async fn node_publish_volume(&self, request: Request<NodePublishVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let target = self.path("target_path", &request.target_path)?;
        let capability = request.volume_capability.as_ref();
        self.check_settings(&request.volume_context, (!request.secrets.is_empty()).then_some("nodePublishSecretRef"))?;
        if let Some(remotes) = self.remotes_for(&request.volume_context) {
            let options = capability.map(VolumeCapability::mount_flags).unwrap_or_default();
            remotes.publish(target, options, request.readonly).await.map_err(request::publish_status)?;
            return Ok(Empty {}.into());
        }
        let for_all_pods = match self.is_read_only(&request.volume_id, capability).await {
            Some(read_only) => read_only,
            None if request.readonly => false,
            None => {
                return Err(Status::unavailable(
                    "Mountwright's controller has not said whether the PersistentVolume allows more than ReadOnlyMany; check that it runs, or set readOnly on the pod's claim",
                ));
            }
        };
        let staging = self.staging(
            &request.volume_id,
            &request.staging_target_path,
            capability,
            request.volume_context,
            for_all_pods,
        )?;
        let id = staging.id.clone();
        let is_reader = capability.is_some_and(VolumeCapability::is_reader);
        // Other callers than kubelet send the access mode that they mean.
        let read_only = request.readonly || (is_reader && self.0.is_standalone());
        let publish = move |engine: &Engine, staging: &Staging| match engine.publish(staging, &target, read_only) {
            // Release 0.1 bound such a volume read-only, and its pod may still run.
            Err(Error::Occupied(_)) if is_reader => engine.publish(staging, &target, true),
            outcome => outcome,
        };
        respond("publish", &id, self.attach(staging, publish).await)
    }

    async fn node_unpublish_volume(&self, request: Request<NodeUnpublishVolumeRequest>) -> Result<Response<Empty>> {
        let request = request.into_inner();
        let target = self.path("target_path", &request.target_path)?;
        let id = request::volume_id(&request.volume_id);
        // A remote volume's handle may be any text.
        let remotes = if id.is_err() { self.0.remotes() } else { self.remotes_at(&target).await? };
        if let Some(remotes) = remotes {
            remotes.unpublish(target).await.map_err(request::host_status)?;
            return Ok(Empty {}.into());
        }
        let id = id?;
        let volume = id.clone();
        let response =
            respond("unpublish", &id, self.0.on_disk(move |engine| engine.unpublish(&volume, &target)).await)?;
        if let Some(volumes) = self.0.volumes() {
            volumes.record_unpublished(id);
        }
        Ok(response)
    }

    /// Growth is done before kubelet hears of it, so this seldom has anything left to do.
    async fn node_expand_volume(
        &self,
        request: Request<NodeExpandVolumeRequest>,
    ) -> Result<Response<NodeExpandVolumeResponse>> {
        let request = request.into_inner();
        let path = self.path("volume_path", &request.volume_path)?;
        let id = request::volume_id(&request.volume_id)?;
        let capacity_bytes = request.capacity_range.unwrap_or_default().required_bytes;
        let grown = self.0.volumes().and_then(|volumes| volumes.get(id.as_str())?.status.as_ref()?.size);
        if grown.is_some_and(|size| signed(size.0) >= capacity_bytes) || self.remotes_at(&path).await?.is_some() {
            return Ok(NodeExpandVolumeResponse { capacity_bytes }.into());
        }
        let size =
            signed(self.0.on_disk(move |engine| engine.grow_mounted(&id, &path)).await.map_err(request::status)?);
        if size < capacity_bytes {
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
        // A remote volume's health reaches the pod as Events. Kubelet takes a response with no figure for an error.
        if let Some(remotes) = self.remotes_at(&path).await? {
            let nothing = || vec![VolumeUsage { unit: Unit::Bytes.into(), ..Default::default() }];
            let usage = remotes.usage(path).await.map_or_else(nothing, |found| figures(&found).into());
            return Ok(NodeGetVolumeStatsResponse { usage, volume_condition: None }.into());
        }
        let id = request::volume_id(&request.volume_id)?;
        let volume = id.clone();
        let health = self.0.on_disk(move |engine| engine.inspect(&volume, &path)).await.map_err(request::status)?;
        if let Some(volumes) = self.0.volumes() {
            volumes.record_vanished(&id, health.fault.clone().filter(|_| health.is_unmounted));
        }
        let fault = health.fault.map(|fault| fault.to_string());

        Ok(Response::new(NodeGetVolumeStatsResponse {
            usage: health
                .usage
                .iter()
                .flat_map(figures)
                .chain(health.device_size.map(|total| figure(Amounts { total, used: 0, available: 0 }, Unit::Bytes)))
                .collect(),
            volume_condition: Some(VolumeCondition {
                abnormal: fault.is_some(),
                message: fault.unwrap_or_else(|| "the volume is healthy".into()),
            }),
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_first_access_mode_of_read_only_many_does_not_decide_alone() {
        let volume = |modes: &[&str]| -> LocalVolumeSpec {
            from_value(
                json!({"state": "Committed", "node": "n", "pool": "p", "location": {"directory": "/p"}, "size": "1Gi",
                "filesystem": "ext4", "claim": {"namespace": "n", "name": "c", "uid": "1", "accessModes": modes}}),
            )
            .unwrap()
        };
        assert_eq!(is_read_only(true, Some(&volume(&["ReadOnlyMany"]))), Some(true));
        assert_eq!(is_read_only(true, Some(&volume(&["ReadOnlyMany", "ReadWriteOnce"]))), Some(false));
        assert_eq!(is_read_only(true, Some(&volume(&["ReadWriteOnce"]))), None);
        assert_eq!([is_read_only(true, None), is_read_only(false, None)], [None, Some(false)]);
    }
}
