//! CSI's Controller service, for one pool on one machine. In a cluster, our own controller does
//! this work, and the service is not offered.

use std::{sync::Arc, time::Duration};

use api::{
    Bytes, VolumeId,
    attributes::Attributes,
    local_volume::{Filesystem, LocalVolumeSpec},
    names::digest,
    parameters::Parameters,
    storage_node::NodePool,
};
use engine::{Description, Engine, Error, Source, VolumeSpec};
use tonic::{Request, Response, Result, Status};

use super::{
    Plugin,
    proto::{controller_server::Controller, controller_service_capability::rpc::Type, *},
    request::{self, Page, invalid, signed},
    slices::{run_all_slices, run_copy},
};
use crate::volumes::engine_spec;

/// For a request that names no size.
const DEFAULT_SIZE: Bytes = Bytes::mib(1024);

#[derive(Clone)]
pub(super) struct Service {
    pub(super) plugin: Arc<Plugin>,
    pub(super) pool: NodePool,
}

/// A name may be any text. One that Kubernetes would give is kept, so its volume can join a cluster.
fn id_for(name: &str) -> Result<VolumeId> {
    let kept = name.parse().ok().filter(|_| name.starts_with("pvc-"));
    kept.map_or_else(|| request::volume_id(&format!("vol-{}", digest(name))), Ok)
}

impl CapacityRange {
    fn bounds(&self) -> Result<(Bytes, Bytes)> {
        let bytes = |amount: i64| amount.try_into().map(Bytes).map_err(|_| invalid("a capacity is negative"));
        let limit = if self.limit_bytes == 0 { Bytes(u64::MAX) } else { bytes(self.limit_bytes)? };
        Ok((bytes(self.required_bytes)?, limit))
    }
}

impl Service {
    pub(super) async fn with_pool<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Engine, &NodePool) -> std::result::Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let pool = self.pool.clone();
        self.plugin.on_disk(move |engine| work(engine, &pool)).await.map_err(request::status)
    }

    async fn describe(&self, id: &VolumeId) -> Result<Option<Description>> {
        if id.is_snapshot() {
            return Ok(None);
        }
        let id = id.clone();
        self.with_pool(move |engine, pool| engine.describe(&id, &pool.location)).await
    }

    pub(super) async fn existing(&self, id: &str) -> Result<(VolumeId, Description)> {
        let id = request::volume_id(id)?;
        let description =
            self.describe(&id).await?.ok_or_else(|| Status::not_found(format!("there is no volume {id}")))?;
        Ok((id, description))
    }

    /// What a request wants copied, and its size.
    async fn source(&self, source: &VolumeContentSource, max_pause: Duration) -> Result<(Source, Bytes)> {
        let (id, size, filesystem) = match &source.r#type {
            Some(volume_content_source::Type::Snapshot(source)) => {
                let (id, found) = self.existing_snapshot(&source.snapshot_id).await?;
                found.ensure_whole().map_err(request::status)?;
                (id, found.size, found.filesystem)
            }
            Some(volume_content_source::Type::Volume(source)) => {
                let (id, found) = self.existing(&source.volume_id).await?;
                (id, found.size, found.filesystem.unwrap_or(Filesystem::Raw))
            }
            None => return Err(invalid("volume_content_source names nothing")),
        };
        Ok((Source { id, pool: self.pool.clone(), filesystem, max_pause }, size))
    }

    pub(super) async fn erase(&self, id: VolumeId) -> Result<()> {
        let volume = id.clone();
        let location = self.pool.location.clone();
        match self.plugin.on_disk(move |engine| engine.erase(&volume, &location)).await {
            Err(Error::Unfinished { .. }) => self.wipe_in_background(id),
            outcome => drop(outcome.map_err(request::status)?),
        }
        Ok(())
    }

    /// The smallest size of at least `wanted` that the pool can make, if that is within `limit`.
    async fn real_size(&self, wanted: Bytes, limit: Bytes) -> Result<Bytes> {
        let size = wanted.round_up(self.with_pool(|engine, pool| engine.scan(pool, true)).await?.unit);
        if size <= limit {
            Ok(size)
        } else {
            Err(Status::out_of_range(format!("the volume would have {size}, which is above the limit of {limit}")))
        }
    }

    fn attributes(&self) -> Attributes {
        Attributes {
            node: self.plugin.node.clone(),
            pool: self.pool.name.clone(),
            location: self.pool.location.clone(),
        }
    }

    fn spec(&self, size: Bytes, filesystem: Filesystem) -> LocalVolumeSpec {
        LocalVolumeSpec::committed(self.attributes(), size, filesystem, None)
    }

    fn volume(&self, id: &VolumeId, found: Description) -> Volume {
        Volume {
            capacity_bytes: signed(found.size.0),
            content_source: found.source.map(content_source),
            volume_id: id.to_string(),
            volume_context: self.attributes().to_map().into_iter().collect(),
            accessible_topology: vec![self.plugin.topology()],
        }
    }

    /// Finishes an erasure in the background, so that a large volume holds up no call.
    pub(super) fn wipe_in_background(&self, id: VolumeId) {
        let plugin = self.plugin.clone();
        let location = self.pool.location.clone();
        tokio::spawn(async move {
            if let Err(error) = plugin.on_disk(move |engine| run_all_slices(|| engine.wipe(&id, &location))).await {
                tracing::warn!(error = %error.to_problem(), "a deleted volume has not been wiped; the next start tries again");
            }
        });
    }
}

fn content_source(id: String) -> VolumeContentSource {
    use volume_content_source::{SnapshotSource, Type, VolumeSource};
    let is_snapshot = id.parse().is_ok_and(|id: VolumeId| id.is_snapshot());
    let source = if is_snapshot {
        Type::Snapshot(SnapshotSource { snapshot_id: id })
    } else {
        Type::Volume(VolumeSource { volume_id: id })
    };
    VolumeContentSource { r#type: Some(source) }
}

/// The filesystem that serves all of these, where `default` is for those that name none.
fn common_filesystem(capabilities: &[VolumeCapability], default: Filesystem) -> Result<Filesystem> {
    let wanted: Vec<Filesystem> =
        capabilities.iter().map(|capability| capability.local_filesystem(default)).collect::<Result<_>>()?;
    match wanted.split_first() {
        None => Err(invalid("volume_capabilities is missing")),
        Some((first, others)) if others.iter().all(|other| other == first) => Ok(*first),
        Some(_) => Err(invalid("the capabilities ask for different filesystems")),
    }
}

#[tonic::async_trait]
impl Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<ControllerGetCapabilitiesResponse>> {
        let kinds = [
            Type::CreateDeleteVolume,
            Type::ListVolumes,
            Type::GetCapacity,
            Type::CreateDeleteSnapshot,
            Type::ListSnapshots,
            Type::CloneVolume,
            Type::ExpandVolume,
            Type::SingleNodeMultiWriter,
        ];
        let capability = |kind: Type| ControllerServiceCapability {
            rpc: Some(controller_service_capability::Rpc { r#type: kind.into() }),
        };
        Ok(ControllerGetCapabilitiesResponse { capabilities: kinds.map(capability).into() }.into())
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Result<Response<CreateVolumeResponse>> {
        let request = request.into_inner();
        let id = id_for(request::required("name", &request.name)?)?;
        if !request.mutable_parameters.is_empty() {
            return Err(invalid("mutable parameters are not supported"));
        }
        let requisite = request.accessibility_requirements.unwrap_or_default().requisite;
        if !requisite.is_empty() && !requisite.contains(&self.plugin.topology()) {
            return Err(Status::resource_exhausted(format!("this plugin makes volumes only on {}", self.plugin.node)));
        }
        // A provisioner may add the names of the claim and the PersistentVolume.
        let own = request.parameters.into_iter().filter(|(key, _)| !key.starts_with("csi.storage.k8s.io/pv"));
        let parameters = Parameters::parse(&own.collect()).map_err(invalid)?;
        let filesystem = common_filesystem(&request.volume_capabilities, parameters.filesystem)?;
        let (required, limit) = request.capacity_range.unwrap_or_default().bounds()?;

        if self.describe(&id).await?.is_none() {
            let (source, least, default) = match &request.volume_content_source {
                None => (None, filesystem.minimum_size(), DEFAULT_SIZE.min(limit.round_down(Bytes::mib(4)))),
                Some(source) => {
                    let (source, size) = self.source(source, parameters.max_pause).await?;
                    (Some(source), size, size)
                }
            };
            let wanted = if required == Bytes::ZERO { default } else { required };
            let size = self.real_size(wanted.max(least), limit).await?;
            let spec = LocalVolumeSpec { root: Some(parameters.root), ..self.spec(size, filesystem) };
            let spec = VolumeSpec { source, ..engine_spec(&spec) };
            let volume = id.clone();
            let created = self
                .with_pool(move |engine, pool| run_copy(engine, &volume, || engine.create(&volume, "", &spec, pool)))
                .await;
            if request.volume_content_source.is_some() {
                // That of its view, on a thick pool.
                self.wipe_in_background(id.clone());
            }
            created?;
        }
        let (_, found) = self.existing(id.as_str()).await?;
        // A copy has its source's filesystem, whichever was asked for.
        let suits = |actual: Filesystem| match found.source {
            Some(_) => (actual == Filesystem::Raw) == (filesystem == Filesystem::Raw),
            None => actual == filesystem,
        };
        let has_the_source = found.source.clone().map(content_source) == request.volume_content_source;
        if !(required..=limit).contains(&found.size) || !found.filesystem.is_none_or(suits) || !has_the_source {
            let message = format!("volume {:?} exists, with another size, filesystem or source", request.name);
            return Err(Status::already_exists(message));
        }
        Ok(CreateVolumeResponse { volume: Some(self.volume(&id, found)) }.into())
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> Result<Response<Empty>> {
        // No volume has an id that is not valid, so that one is gone already.
        let id = request::required("volume_id", &request.get_ref().volume_id)?.parse::<VolumeId>();
        if let Some(id) = id.ok().filter(|id| !id.is_snapshot()) {
            self.erase(id).await?;
        }
        Ok(Empty {}.into())
    }

    async fn create_snapshot(
        &self,
        request: Request<CreateSnapshotRequest>,
    ) -> Result<Response<CreateSnapshotResponse>> {
        Ok(CreateSnapshotResponse { snapshot: Some(self.take_snapshot(request.into_inner()).await?) }.into())
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Result<Response<Empty>> {
        self.erase_snapshot(&request.get_ref().snapshot_id).await?;
        Ok(Empty {}.into())
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Result<Response<ListSnapshotsResponse>> {
        self.snapshots(request.into_inner()).await.map(Into::into)
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Result<Response<ValidateVolumeCapabilitiesResponse>> {
        let ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities } = request.into_inner();
        if volume_capabilities.is_empty() {
            return Err(invalid("volume_capabilities is missing"));
        }
        let (_, found) = self.existing(&volume_id).await?;
        let actual = found.filesystem.unwrap_or_default();
        let default = if actual == Filesystem::Raw { Filesystem::default() } else { actual };
        let message = match common_filesystem(&volume_capabilities, default) {
            Ok(wanted) if wanted == actual => String::new(),
            Ok(_) => format!("the volume's filesystem is {}", actual.name()),
            Err(refusal) => refusal.message().into(),
        };
        let confirmed =
            message.is_empty().then_some(validate_volume_capabilities_response::Confirmed { volume_capabilities });
        Ok(ValidateVolumeCapabilitiesResponse { confirmed, message }.into())
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Result<Response<ListVolumesResponse>> {
        let page = Page::new(request.get_ref().max_entries, &request.get_ref().starting_token)?;
        let inventory = self.with_pool(|engine, pool| engine.scan(pool, true)).await?;
        let mut response = ListVolumesResponse::default();
        for id in inventory.volumes.keys().filter(|id| page.may_have(id)) {
            let Some(found) = self.describe(id).await? else { continue };
            response.entries.push(list_volumes_response::Entry { volume: Some(self.volume(id, found)) });
            if let Some(token) = page.next_token(response.entries.len(), id) {
                response.next_token = token;
                break;
            }
        }
        Ok(response.into())
    }

    async fn get_capacity(&self, request: Request<GetCapacityRequest>) -> Result<Response<GetCapacityResponse>> {
        let here = request.into_inner().accessible_topology.is_none_or(|topology| topology == self.plugin.topology());
        let inventory = self.with_pool(|engine, pool| engine.scan(pool, true)).await?;
        let free = if here && inventory.problem.is_none() { inventory.free_space() } else { Bytes::ZERO };
        Ok(GetCapacityResponse { available_capacity: signed(free.0) }.into())
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Result<Response<ControllerExpandVolumeResponse>> {
        let request = request.into_inner();
        let (required, limit) = request.capacity_range.ok_or_else(|| invalid("capacity_range is missing"))?.bounds()?;
        let (id, found) = self.existing(&request.volume_id).await?;
        let mut size = found.size;
        if size < required {
            let spec = self.spec(self.real_size(required, limit).await?, found.filesystem.unwrap_or_default());
            size = self
                .with_pool(move |engine, pool| run_all_slices(|| engine.grow(&id, &engine_spec(&spec), pool)))
                .await?;
        }
        Ok(ControllerExpandVolumeResponse { capacity_bytes: signed(size.0), node_expansion_required: false }.into())
    }
}
