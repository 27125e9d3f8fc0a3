//! The receiving end of a transfer: one step of the engine's, and the progress that it reports.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use api::{
    LocalVolume, Problem, VolumeId,
    condition::Verdict,
    local_volume::{LocalVolumeStatus, SOURCE_SOCKET, TRANSFERS_DIR, TransferProgress, reason},
};
use engine::{CopyFailure, Error, Intake, Received, VolumeSpec};
use kube::ResourceExt;
use parking_lot::Mutex;

use super::{Job, Volumes, engine_spec, plan, reconcile::available};

/// How soon a source that could not be reached is tried again. It is usually a helper pod that is about to start.
const RECONNECT: Duration = Duration::from_millis(400);
/// An import's pass is not cut into slices, so this often it is looked at.
const IMPORT_LOOK: Duration = Duration::from_secs(1);

fn working() -> Verdict {
    Problem::new(reason::WORKING, "copying the data").into()
}

impl Volumes {
    pub(super) fn transfer_dir(&self, target: &VolumeId) -> PathBuf {
        self.config.home().join(TRANSFERS_DIR).join(target.as_str())
    }

    pub(super) fn remove_transfer_dir(&self, target: &VolumeId) {
        let directory = self.transfer_dir(target);
        // Nearly always there is none.
        let _ = std::fs::remove_file(directory.join(SOURCE_SOCKET));
        let _ = std::fs::remove_dir(directory);
    }

    pub(super) async fn receive(
        &self,
        id: &VolumeId,
        volume: &LocalVolume,
        status: &mut LocalVolumeStatus,
    ) -> Result<Verdict, Error> {
        let pool = plan::pool_of(volume, self.pools())?;
        let intake = Intake {
            source: volume.source_name().cloned().unwrap_or_default(),
            socket: self.transfer_dir(id).join(SOURCE_SOCKET),
            bytes_per_second: volume.spec.transfer.as_ref().and_then(|transfer| transfer.bytes_per_second),
        };
        let source = intake.source.clone();
        let spec = engine_spec(&volume.spec);
        let outcome = if volume.spec.source.is_some() {
            if spec.filesystem == api::local_volume::Filesystem::Raw {
                self.hide_raw(id).await;
            }
            let (id, uid) = (id.clone(), volume.uid().unwrap_or_default());
            self.on_disk(move |engine| engine.receive(&id, &uid, &spec, &pool, &intake)).await
        } else {
            self.import(id, volume, spec, pool, intake).await
        };
        match outcome {
            Ok(Received::Underway(progress, rest)) => {
                status.progress = Some(progress);
                self.queue.add_within(Job::Reconcile(id.clone()), rest);
                Ok(working())
            }
            Ok(Received::Whole(progress)) => {
                if let Some(TransferProgress { pass, sent, .. }) = progress {
                    tracing::info!(volume = %id, source, passes = pass, %sent, "received a volume");
                }
                status.progress = progress.or(status.progress);
                status.copied_from = Some(source);
                Ok(available())
            }
            Err(error @ Error::Copy(CopyFailure::Disconnected(_))) => {
                self.queue.add_within(Job::Reconcile(id.clone()), RECONNECT);
                Ok(error.to_problem().into())
            }
            Err(error) => Err(error),
        }
    }

    /// Reports the pass's progress while it runs, and calls it off if the spec asks for something else.
    async fn import(
        &self,
        id: &VolumeId,
        volume: &LocalVolume,
        spec: VolumeSpec,
        pool: api::storage_node::NodePool,
        intake: Intake,
    ) -> Result<Received, Error> {
        let latest = Arc::new(Mutex::new(None));
        let is_wanted = Arc::new(AtomicBool::new(true));
        let watch = {
            let (latest, is_wanted) = (latest.clone(), is_wanted.clone());
            move |progress| {
                *latest.lock() = Some(progress);
                is_wanted.load(Ordering::Relaxed)
            }
        };
        let is_last = volume.spec.transfer.as_ref().is_some_and(|transfer| transfer.last);
        let (volume_id, uid) = (id.clone(), volume.uid().unwrap_or_default());
        let pass =
            self.on_disk(move |engine| engine.import((&volume_id, &uid), &spec, &pool, &intake, is_last, &watch));
        let look = async {
            loop {
                tokio::time::sleep(IMPORT_LOOK).await;
                let current = self.get(id.as_str()).filter(|current| current.spec == volume.spec);
                is_wanted.store(current.is_some(), Ordering::Relaxed);
                let Some((current, progress)) = current.zip(latest.lock().take()) else { continue };
                let conditions = plan::conditions(&current, working(), None, false);
                let status = LocalVolumeStatus { conditions, progress: Some(progress), ..Default::default() };
                if current.status.as_ref() != Some(&status) {
                    // The next look brings newer figures anyway.
                    let _ = self.client.all::<LocalVolume>().set_status(&(&current.metadata).into(), status).await;
                }
            }
        };
        tokio::select! {
            outcome = pass => outcome,
            never = look => never,
        }
    }
}
