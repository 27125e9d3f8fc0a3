//! CSI's Controller service, for one pool on one machine. In a cluster, our own controller does
//! this work, and the service is not offered.

use std::sync::Arc;

use api::{
    Bytes, VolumeId,
    attributes::Attributes,
    local_volume::{Filesystem, LocalVolumeSpec},
    names::digest,
    parameters::Parameters,
    storage_node::NodePool,
};
use engine::{Description, Engine, Error};
use tonic::{Request, Response, Result, Status};

use super::{
    Plugin,
    proto::{controller_server::Controller, controller_service_capability::rpc::Type, *},
    request::{self, invalid, signed},
};
use crate::volumes::engine_spec;

/// For a request that names no size.
const DEFAULT_SIZE: Bytes = Bytes::mib(1024);

pub(super) struct Service {
    pub(super) plugin: Arc<Plugin>,
    pub(super) pool: NodePool,
}

/// A name may be any text. One that Kubernetes would give is kept, so its volume can join a cluster.
fn id_for(name: &str) -> Result<VolumeId> {
    let kept = name.parse().ok().filter(|_| name.starts_with("pvc-"));
    kept.map_or_else(|| request::volume_id(&format!("vol-{}", digest(name))), Ok)
}

/// Repeats work that is done in slices.
fn run_all_slices<T>(mut work: impl FnMut() -> std::result::Result<T, Error>) -> std::result::Result<T, Error> {
    loop {
        match work() {
            Err(Error::Unfinished { .. }) => {}
            outcome => return outcome,
        }
    }
}

impl CapacityRange {
    fn bounds(&self) -> Result<(Bytes, Bytes)> {
        let bytes = |amount: i64| amount.try_into().map(Bytes).map_err(|_| invalid("a capacity is negative"));
        let limit = if self.limit_bytes == 0 { Bytes(u64::MAX) } else { bytes(self.limit_bytes)? };
        Ok((bytes(self.required_bytes)?, limit))
    }
}

impl Service {
    async fn with_pool<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Engine, &NodePool) -> std::result::Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let pool = self.pool.clone();
        self.plugin.on_disk(move |engine| work(engine, &pool)).await.map_err(request::status)
    }

    async fn describe(&self, id: &VolumeId) -> Result<Option<Description>> {
        let id = id.clone();
        self.with_pool(move |engine, pool| engine.describe(&id, &pool.location)).await
    }

    async fn existing(&self, id: &str) -> Result<(VolumeId, Description)> {
        let id = request::volume_id(id)?;
        let description =
            self.describe(&id).await?.ok_or_else(|| Status::not_found(format!("there is no volume {id}")))?;
        Ok((id, description))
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

    fn volume(&self, id: &VolumeId, size: Bytes) -> Volume {
        Volume {
            capacity_bytes: signed(size.0),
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
        if request.volume_content_source.is_some() || !request.mutable_parameters.is_empty() {
            return Err(invalid("content sources and mutable parameters are not supported"));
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
            let wanted =
                if required == Bytes::ZERO { DEFAULT_SIZE.min(limit.round_down(Bytes::mib(4))) } else { required };
            let size = self.real_size(wanted.max(filesystem.minimum_size()), limit).await?;
            let id = id.clone();
            let spec = LocalVolumeSpec { root: Some(parameters.root), ..self.spec(size, filesystem) };
            self.with_pool(move |engine, pool| run_all_slices(|| engine.create(&id, "", &engine_spec(&spec), pool)))
                .await?;
        }
        let (_, found) = self.existing(id.as_str()).await?;
        if !(required..=limit).contains(&found.size) || found.filesystem.is_some_and(|found| found != filesystem) {
            return Err(Status::already_exists(format!(
                "volume {:?} exists, with another size or filesystem",
                request.name
            )));
        }
        Ok(CreateVolumeResponse { volume: Some(self.volume(&id, found.size)) }.into())
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> Result<Response<Empty>> {
        // No volume has an id that is not valid, so that one is gone already.
        if let Ok(id) = request::required("volume_id", &request.get_ref().volume_id)?.parse::<VolumeId>() {
            let volume = id.clone();
            let location = self.pool.location.clone();
            match self.plugin.on_disk(move |engine| engine.erase(&volume, &location)).await {
                Err(Error::Unfinished { .. }) => self.wipe_in_background(id),
                outcome => drop(outcome.map_err(request::status)?),
            }
        }
        Ok(Empty {}.into())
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
        const AFTER: &str = "after:";
        let ListVolumesRequest { max_entries, starting_token } = request.into_inner();
        let most = usize::try_from(max_entries).map_err(|_| invalid("max_entries is negative"))?;
        let after = match starting_token.strip_prefix(AFTER) {
            Some(id) => id,
            None if starting_token.is_empty() => "",
            None => return Err(Status::aborted("starting_token is not one of ours")),
        };
        let inventory = self.with_pool(|engine, pool| engine.scan(pool, true)).await?;
        let mut response = ListVolumesResponse::default();
        for id in inventory.volumes.keys().filter(|id| id.as_str() > after) {
            let Some(found) = self.describe(id).await? else { continue };
            response.entries.push(list_volumes_response::Entry { volume: Some(self.volume(id, found.size)) });
            if response.entries.len() == most {
                response.next_token = format!("{AFTER}{id}");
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
