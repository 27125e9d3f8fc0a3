//! One run of a snapshot's job: it has the engine take the step that `plan` decides, and writes the LocalSnapshot's
//! status.

mod plan;

use std::time::Duration;

use api::{
    LocalSnapshot, Problem, VolumeId,
    local_snapshot::LocalSnapshotStatus,
    local_volume::{Location, reason},
};
use engine::{Error, Snapshot, SnapshotSpec, SnapshotState};
use kube::ResourceExt;

use self::plan::Action;
use super::{Job, Volumes, delivery::deliver, reconcile::RECHECK, scan, turns::Reads};
use crate::error::JobError;

impl Volumes {
    pub(super) fn snapshot_changed(&self, snapshot: &LocalSnapshot) {
        if let Ok(id) = snapshot.name_any().parse() {
            self.queue.add(Job::Snapshot(id));
        }
        self.queue.add_within(Job::Scan(snapshot.spec.location.clone()), scan::AFTER_A_CHANGE);
    }

    pub(super) async fn reconcile_snapshot(&self, id: VolumeId) -> Result<(), JobError> {
        let is_ours = |found: &LocalSnapshot| found.spec.node == self.config.node && id.is_snapshot();
        let Some(snapshot) = self.snapshots.get(id.as_str()).filter(|found| is_ours(found)) else { return Ok(()) };
        let snapshots = self.client.all::<LocalSnapshot>();
        let (status, next) = match plan::action(&snapshot) {
            Action::Wait => return Ok(()),
            Action::Advance { may_begin } => {
                self.queue.add_within(Job::Snapshot(id.clone()), RECHECK);
                let outcome = self.advance_snapshot(&id, &snapshot, may_begin).await;
                (plan::report(&snapshot, &outcome), outcome.and_then(|found| found.ensure_whole()))
            }
            Action::Erase => {
                let stored = snapshots.get(id.as_str()).await?;
                if !stored.is_some_and(|stored| stored.uid() == snapshot.uid() && stored.spec == snapshot.spec) {
                    return Ok(());
                }
                let outcome = self.erase_snapshot(&id, &snapshot).await;
                let erased = || Problem::new(reason::ERASED, "nothing of the snapshot is left on the disk");
                let problem = outcome.as_ref().map_or_else(Error::to_problem, |()| erased());
                (plan::with_verdict(&snapshot, stored_status(&snapshot), problem.into()), outcome)
            }
        };
        if snapshot.status.as_ref() != Some(&status) {
            // Only this agent writes the status, and what a pause has shown must not be lost to a change of the spec.
            let seen = (&snapshot.metadata).into();
            if deliver(next.as_ref().err(), || snapshots.set_status_regardless(&seen, &status)).await? {
                self.await_cached_status(&id, &status).await;
            }
        }
        Ok(next?)
    }

    /// The next run decides from the status whether the snapshot may begin, so it must see what this one wrote.
    async fn await_cached_status(&self, id: &VolumeId, status: &LocalSnapshotStatus) {
        const POLL: Duration = Duration::from_millis(10);
        let is_behind = || self.snapshots.get(id.as_str()).is_some_and(|cached| !plan::has_seen(&cached, status));
        for _ in (0..500).take_while(|_| is_behind()) {
            tokio::time::sleep(POLL).await;
        }
    }

    async fn advance_snapshot(
        &self,
        id: &VolumeId,
        snapshot: &LocalSnapshot,
        may_begin: bool,
    ) -> Result<Snapshot, Error> {
        let source = snapshot.spec.source.as_ref().filter(|_| may_begin);
        let volume = source.map(|source| self.engine_source(source)).transpose()?;
        self.hide_if_raw(volume.as_ref()).await;
        let spec = volume.map(|volume| SnapshotSpec { volume, origin: snapshot.spec.origin.clone() });
        let snapshot_id = id.clone();
        let location = snapshot.spec.location.clone();
        let _turn = if snapshot.is_ready() { None } else { Some(self.copy_turns.take(&location, Reads::Volume).await) };
        let found = self.on_disk(move |engine| engine.snapshot(&snapshot_id, &location, spec.as_ref())).await?;
        if let (SnapshotState::Whole { room }, Some((method, pause))) = (found.state, found.taking) {
            tracing::info!(snapshot = %id, volume = found.volume, ?method, ?pause, room = %room.coarse(), "took a snapshot");
        }
        Ok(found)
    }

    async fn erase_snapshot(&self, id: &VolumeId, snapshot: &LocalSnapshot) -> Result<(), Error> {
        let snapshot_id = id.clone();
        let location = snapshot.spec.location.clone();
        if self.on_disk(move |engine| engine.erase(&snapshot_id, &location)).await? {
            tracing::info!(snapshot = %id, "erased a snapshot");
        }
        Ok(())
    }

    pub(super) async fn end_stray_copy(&self, id: VolumeId, location: Location) -> Result<(), JobError> {
        if id.is_tracker() {
            self.on_disk(move |engine| engine.end_stray_tracker(&id, &location)).await?;
        } else if !self.has_object(&id) {
            self.remove_transfer_dir(&id);
            let _turn = self.copy_turns.take(&location, Reads::Volume).await;
            self.on_disk(move |engine| engine.end_stray_copy(&id, &location)).await?;
        }
        Ok(())
    }

    pub(super) fn has_object(&self, id: &VolumeId) -> bool {
        self.get(id.as_str()).is_some() || self.snapshots.get(id.as_str()).is_some()
    }
}

fn stored_status(snapshot: &LocalSnapshot) -> LocalSnapshotStatus {
    snapshot.status.clone().unwrap_or_default()
}
