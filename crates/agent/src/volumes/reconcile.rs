//! One run of a volume's job: it has the engine do what `plan` decides, and writes the LocalVolume's status.

use std::time::Duration;

use api::{
    Bytes, LocalVolume, Problem, VolumeId,
    condition::Verdict,
    local_volume::{LocalVolumeStatus, State, Step, reason},
};
use engine::{Engine, Error, Refusal, VolumeSpec};
use kube::ResourceExt;

use super::{
    Job, Volumes,
    delivery::deliver,
    engine_spec,
    plan::{self, Action, Erasure},
    turns::Reads,
};
use crate::error::JobError;

/// Scans notice a volume that is missing or has another size sooner, but only where its pool still exists.
pub(super) const RECHECK: Duration = Duration::from_secs(300);
/// A container that was being created while we mounted its volume has shown itself by then.
const SECOND_LOOK: Duration = Duration::from_secs(5);

/// Kubelet's calls say when a closed volume has lost a user. Nothing says so of any other user.
const UNTIL_UNUSED: Duration = Duration::from_secs(1);

pub(super) fn available() -> Verdict {
    Verdict::ready(reason::AVAILABLE, "the volume is on its disk")
}

impl Volumes {
    pub(super) async fn reconcile(&self, id: VolumeId) -> Result<(), JobError> {
        let Some(volume) = self.get(id.as_str()).filter(|volume| volume.spec.node == self.config.node) else {
            return Ok(());
        };
        self.note_read_only(&id, &volume).await;
        if volume.spec.state == State::Committed {
            self.queue.add_within(Job::Reconcile(id.clone()), RECHECK);
        }
        if volume.active_transfer().is_none() {
            self.remove_transfer_dir(&id);
        }
        let stored = volume.status.clone().unwrap_or_default();
        let mut status = LocalVolumeStatus { size: stored.size, fsck: stored.fsck, ..Default::default() };
        if let Some(request) = volume.pending_fsck().filter(|_| volume.spec.state == State::Committed) {
            status.fsck = Some(self.advance_fsck(&id, &volume, request).await);
        }
        let watched = self.watched.lock().get(&id).cloned().unwrap_or_default();
        status.usage = plan::steady_usage(stored.usage, watched.usage);
        let fault = watched.fault().or_else(|| plan::fault_by_fsck(&id, status.fsck.as_ref()));
        // First, because a volume with a fault can be replaced too.
        let closing = self.follow_succession(&id, &volume).await;
        status.unused_for = closing.as_ref().ok().cloned().flatten();
        let fault = closing.as_ref().err().map(Error::to_problem).or(fault);
        let outcome = match plan::action(&volume, fault) {
            Action::Wait => return Ok(()),
            Action::Receive => {
                status.progress = stored.progress;
                self.receive(&id, &volume, &mut status).await
            }
            Action::FollowRestore => self.follow_restore(&id, &volume, &mut status).await,
            Action::Create => self.create(&id, &volume).await.map(|copied_from| {
                status.copied_from = copied_from;
                available()
            }),
            Action::Check => self.check(&id, &volume).await.map(|size| {
                status.size = Some(size);
                available()
            }),
            Action::CheckHostPath(path) => self.check_host_path(&id, path, volume.spec.mounted).await,
            Action::ReportFault(fault) => Ok(fault.into()),
            Action::Erase => {
                self.unstage_if_idle(&id, &volume).await;
                let stored = self.client.all::<LocalVolume>().get(id.as_str()).await?;
                if !plan::is_confirmed(&volume, stored.as_ref()) {
                    return Ok(());
                }
                self.erase(&id, &volume).await
            }
        };
        let (verdict, mut error) = match outcome {
            Ok(verdict) => (verdict, closing.err()),
            Err(Error::AwaitsCopy) if volume.spec.transfer.is_some() => return Err(Error::AwaitsCopy.into()),
            // A copy has the volume's lock for the whole of its pause, which its class may allow to be long.
            Err(Error::Busy) if self.engine.is_being_read(&id) => return Err(Error::AwaitsCopy.into()),
            Err(error) => (error.to_problem().into(), Some(error)),
        };
        if plan::should_grow(&volume, &verdict, status.size) {
            error = self.grow(&id, &volume, &mut status).await.err();
        }

        if let Some(Error::Elsewhere(location)) = &error {
            status.found_in = Some(location.to_string());
        }
        if let Some(Error::Unusable(Refusal::Closed { successor, .. })) = &error {
            status.closed_for = Some(successor.clone());
        }
        if error.as_ref().is_some_and(|error| plan::disproves_pool_report(&volume, error)) {
            self.scans.lock().distrust_capacity(&volume.spec.location);
            self.queue.add(Job::Scan(volume.spec.location.clone()));
        }
        status.conditions = plan::conditions(&volume, verdict, status.usage, watched.lacks_layer);
        if volume.status.as_ref() != Some(&status) {
            let (volumes, seen) = (self.client.all::<LocalVolume>(), (&volume.metadata).into());
            if volume.active_transfer().is_some() {
                // Its progress and its throttle change the object meanwhile, and how it has ended must not be lost.
                deliver(error.as_ref(), || volumes.set_status_regardless(&seen, &status)).await?;
            } else {
                deliver(error.as_ref(), || volumes.set_status(&seen, &status)).await?;
            }
        }
        error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// After a reboot, kubelet can ask for the volume before the cache has it, so this is kept on disk too.
    async fn note_read_only(&self, id: &VolumeId, volume: &LocalVolume) {
        let read_only = volume.spec.read_only && volume.spec.state == State::Committed;
        let volume_id = id.clone();
        // A full disk must not hold up an erasure.
        if let Err(error) = self.on_disk(move |engine| engine.note_read_only(&volume_id, read_only)).await {
            tracing::warn!(volume = %id, %error, "cannot note that the volume is read-only");
        }
    }

    /// Closes or reopens the volume. Returns its successor, once it is closed and nothing has it any more.
    async fn follow_succession(&self, id: &VolumeId, volume: &LocalVolume) -> Result<Option<String>, Error> {
        let Some(succession) = volume.spec.succession.as_ref().filter(|_| volume.spec.state == State::Committed) else {
            return Ok(None);
        };
        let follow = || {
            let (id, spec) = (id.clone(), engine_spec(&volume.spec));
            self.on_disk(move |engine| engine.follow_succession(&id, &spec))
        };
        let mut is_unused = follow().await?;
        if succession.step == Step::Close && !is_unused {
            // Kubelet keeps it staged for a pod that came too late to get it.
            self.unstage_if_idle(id, volume).await;
            is_unused = follow().await?;
            self.queue.add_within(Job::Reconcile(id.clone()), UNTIL_UNUSED);
        }
        Ok(is_unused.then(|| succession.successor.clone()))
    }

    /// Returns what the volume's record says that it was copied from.
    async fn create(&self, id: &VolumeId, volume: &LocalVolume) -> Result<Option<String>, Error> {
        let pool = plan::pool_of(volume, self.pools());
        if pool.is_err() && volume.spec.source.is_some() {
            self.put_off_copy(id, volume).await;
        }
        let pool = pool?;
        let volume_id = id.clone();
        let uid = volume.uid().unwrap_or_default();
        let source = volume.spec.source.as_ref().map(|source| self.engine_source(source)).transpose()?;
        self.hide_if_raw(source.as_ref()).await;
        let is_copy = source.is_some();
        let _turn = match &source {
            Some(source) => {
                let reads = if source.id.is_snapshot() { Reads::Snapshot } else { Reads::Volume };
                Some(self.copy_turns.take(&volume.spec.location, reads).await)
            }
            None => None,
        };
        let spec = VolumeSpec { source, ..engine_spec(&volume.spec) };
        let create = move |engine: &Engine| {
            let is_new = engine.create(&volume_id, &uid, &spec, &pool)?;
            let found = if is_copy { engine.describe(&volume_id, &spec.location)? } else { None };
            Ok::<_, Error>((is_new, found.and_then(|found| found.source)))
        };
        let (is_new, source) = self.on_disk(create).await?;
        if is_new {
            tracing::info!(volume = %id, pool = volume.spec.pool, size = %volume.spec.size, source, "made a volume");
        }
        Ok(source)
    }

    /// Closes the view of a copy that cannot go on. It begins again when it can.
    async fn put_off_copy(&self, id: &VolumeId, volume: &LocalVolume) {
        let volume_id = id.clone();
        let location = volume.spec.location.clone();
        if let Err(error) = self.on_disk(move |engine| engine.end_stray_copy(&volume_id, &location)).await {
            tracing::warn!(volume = %id, error = %error.to_problem(), "cannot end a copy whose pool is gone");
        }
    }

    async fn check(&self, id: &VolumeId, volume: &LocalVolume) -> Result<Bytes, Error> {
        let id = id.clone();
        let spec = engine_spec(&volume.spec);
        self.on_disk(move |engine| engine.check(&id, &spec)).await
    }

    async fn check_host_path(&self, id: &VolumeId, path: String, mounted: bool) -> Result<Verdict, Error> {
        let volume_id = id.clone();
        let outcome = self.on_disk(move |engine| engine.reconcile_host_path(&volume_id, &path, mounted)).await?;
        if outcome.changed {
            self.queue.add_within(Job::Reconcile(id.clone()), SECOND_LOOK);
        }
        if outcome.hidden_files {
            let message =
                "the volume is on its disk, but the bare directory under it holds files that a pod once wrote there";
            return Ok(Verdict::ready(reason::AVAILABLE, message));
        }
        Ok(available())
    }

    /// A volume that cannot grow is still Ready, so its problem has a field of its own.
    async fn grow(&self, id: &VolumeId, volume: &LocalVolume, status: &mut LocalVolumeStatus) -> Result<(), Error> {
        let pool = plan::pool_of(volume, self.pools());
        let volume_id = id.clone();
        let spec = engine_spec(&volume.spec);
        let grown = self.on_disk(move |engine| engine.grow(&volume_id, &spec, &pool?)).await;
        match &grown {
            Ok(size) => {
                tracing::info!(volume = %id, %size, "grew a volume");
                status.size = Some(*size);
            }
            Err(Error::Unfinished { .. }) => {}
            Err(error) => (status.growth_problem, status.growth_cure) = Problem::to_status(Some(&error.to_problem())),
        }
        grown.map(drop)
    }

    /// This needs no confirmed request, because publishing stages a volume again. If it fails, the erasure
    /// reports that the volume is in use.
    pub(super) async fn unstage_if_idle(&self, id: &VolumeId, volume: &LocalVolume) {
        let Some(name) = volume.own_volume_name() else { return };
        let volume_id = id.clone();
        let kubelet_dir = self.config.real_kubelet_dir();
        match self.on_disk(move |engine| engine.unstage_if_idle(&volume_id, &name, &kubelet_dir?)).await {
            Ok(true) => tracing::info!(volume = %id, "unstaged a volume that no pod has"),
            Ok(false) => {}
            Err(error) => tracing::debug!(volume = %id, %error, "the volume stays staged"),
        }
    }

    async fn erase(&self, id: &VolumeId, volume: &LocalVolume) -> Result<Verdict, Error> {
        let location = volume.spec.location.clone();
        let states: Vec<State> = self.by_location.get(&location).iter().map(|other| other.spec.state).collect();
        let erasure = plan::erasure(volume, &states, &self.pools());
        let target = plan::id_to_erase(volume, id);
        let erased = self.on_disk(move |engine| match erasure {
            Erasure::Volume => engine.erase(&target, &location),
            Erasure::OnlyIfMadeBy(uid) => engine.undo_create(&target, &uid, &location),
            Erasure::HostPath { path, is_shared, groups } => engine.erase_host_path(&target, &path, is_shared, &groups),
        });
        if erased.await? {
            tracing::info!(volume = %id, "erased a volume");
        }
        Ok(Problem::new(reason::ERASED, "nothing that this LocalVolume made is left on the disk").into())
    }
}
