//! The snapshot calls of CSI's Controller service. A snapshot's id follows from its name, so a call that is
//! repeated finds the same snapshot. A call returns once the snapshot is whole.

use api::{
    VolumeId,
    local_volume::{Filesystem, Location},
    parameters::SnapshotParameters,
};
use engine::{SnapshotSpec, SnapshotState, Source};
use tonic::{Result, Status};

use super::{
    controller::Service,
    proto::*,
    request::{self, Page, invalid, signed},
    slices::run_copy,
};

fn to_message(id: &VolumeId, snapshot: engine::Snapshot) -> Snapshot {
    let time = |micros: i64| Timestamp { seconds: micros / 1_000_000, nanos: (micros % 1_000_000 * 1000) as i32 };
    Snapshot {
        size_bytes: signed(snapshot.size.0),
        snapshot_id: id.to_string(),
        source_volume_id: snapshot.volume,
        creation_time: snapshot.instant.map(time),
        ready_to_use: matches!(snapshot.state, SnapshotState::Whole { .. }),
    }
}

/// No snapshot has any other id.
fn snapshot_id(text: &str) -> Option<VolumeId> {
    text.parse().ok().filter(VolumeId::is_snapshot)
}

impl Service {
    async fn describe_snapshot(&self, id: &VolumeId) -> Result<Option<engine::Snapshot>> {
        let id = id.clone();
        self.with_pool(move |engine, pool| engine.describe_snapshot(&id, &pool.location)).await
    }

    pub(super) async fn existing_snapshot(&self, text: &str) -> Result<(VolumeId, engine::Snapshot)> {
        let not_found = || Status::not_found(format!("there is no snapshot {text:?}"));
        let id = snapshot_id(request::required("snapshot_id", text)?).ok_or_else(not_found)?;
        let found = self.describe_snapshot(&id).await?.ok_or_else(not_found)?;
        Ok((id, found))
    }

    pub(super) async fn take_snapshot(&self, request: CreateSnapshotRequest) -> Result<Snapshot> {
        let id = VolumeId::for_snapshot(request::required("name", &request.name)?);
        let volume = request::required("source_volume_id", &request.source_volume_id)?;
        // A snapshotter may add the names of its objects.
        let own =
            request.parameters.into_iter().filter(|(key, _)| !key.starts_with("csi.storage.k8s.io/volumesnapshot"));
        let parameters = SnapshotParameters::parse(&own.collect()).map_err(invalid)?;
        let spec = match self.describe_snapshot(&id).await? {
            Some(found) if found.volume == volume => None,
            Some(_) => return Err(Status::already_exists(format!("snapshot {:?} is of another volume", request.name))),
            None => {
                let (id, found) = self.existing(volume).await?;
                let filesystem = found.filesystem.unwrap_or(Filesystem::Raw);
                let volume = Source { id, pool: self.pool.clone(), filesystem, max_pause: parameters.max_pause };
                Some(SnapshotSpec { volume, origin: None })
            }
        };
        let snapshot = id.clone();
        let taken = self.with_pool(move |engine, pool| {
            run_copy(engine, &snapshot, || {
                let found = engine.snapshot(&snapshot, &pool.location, spec.as_ref())?;
                found.ensure_whole().map(|()| found)
            })
        });
        let taken = taken.await;
        // That of its view, on a thick pool.
        self.wipe_in_background(id.clone());
        Ok(to_message(&id, taken?))
    }

    pub(super) async fn erase_snapshot(&self, text: &str) -> Result<()> {
        match snapshot_id(request::required("snapshot_id", text)?) {
            Some(id) => self.erase(id).await,
            None => Ok(()),
        }
    }

    pub(super) async fn snapshots(&self, request: ListSnapshotsRequest) -> Result<ListSnapshotsResponse> {
        let page = Page::new(request.max_entries, &request.starting_token)?;
        let is_wanted = |filter: &str, value: &str| filter.is_empty() || filter == value;
        let inventory = self.with_pool(|engine, pool| engine.scan(pool, true)).await?;
        let ids = inventory.volumes.keys().filter(|id| id.is_snapshot() && page.may_have(id));
        let mut response = ListSnapshotsResponse::default();
        for id in ids.filter(|id| is_wanted(&request.snapshot_id, id.as_str())) {
            let found = self.describe_snapshot(id).await?;
            let Some(found) = found.filter(|found| is_wanted(&request.source_volume_id, &found.volume)) else {
                continue;
            };
            response.entries.push(list_snapshots_response::Entry { snapshot: Some(to_message(id, found)) });
            if let Some(token) = page.next_token(response.entries.len(), id) {
                response.next_token = token;
                break;
            }
        }
        Ok(response)
    }

    /// For a copy that the last run of the plugin has left.
    pub(super) fn end_copy_in_background(&self, id: VolumeId, location: Location) {
        let service = self.clone();
        tokio::spawn(async move {
            let copy = id.clone();
            let ended =
                service.with_pool(move |engine, _| run_copy(engine, &copy, || engine.end_stray_copy(&copy, &location)));
            if let Err(status) = ended.await {
                tracing::warn!(copy = %id, error = status.message(), "a copy has not ended; the next start tries again");
            }
            service.wipe_in_background(id);
        });
    }
}
