//! Carries out a LocalVolume's request to check or repair its filesystem. The status says `Running` first, and a
//! run that a restart has cut short is begun again.

use api::{
    LocalVolume, VolumeId,
    fsck::{Mode, Outcome},
    local_volume::{FsckReport, FsckRequest},
};

use super::{Volumes, engine_spec};

impl Volumes {
    /// Takes the next step, and returns what the status is to say.
    pub(super) async fn advance_fsck(&self, id: &VolumeId, volume: &LocalVolume, request: &FsckRequest) -> FsckReport {
        let was_damaged =
            volume.status.as_ref().and_then(|status| status.fsck.as_ref()).is_some_and(|last| last.damaged);
        let report = |outcome, output| FsckReport {
            id: request.id.clone(),
            outcome,
            output,
            damaged: is_damaged(request.mode, outcome, was_damaged),
        };
        if volume.current_fsck().is_none() {
            return report(Outcome::Running, String::new());
        }
        // The write of the last run's result may have failed, or not have reached our cache yet.
        if let Some(done) = self.fsck_reports.lock().get(id).filter(|done| done.id == request.id) {
            return done.clone();
        }
        self.unstage_if_idle(id, volume).await;
        let volume_id = id.clone();
        let spec = engine_spec(&volume.spec);
        let mode = request.mode;
        let done = match self.on_disk(move |engine| engine.fsck(&volume_id, &spec, mode)).await {
            Ok((outcome, output)) => report(outcome, output),
            Err(error) => report(Outcome::Refused, error.to_problem().to_string()),
        };
        tracing::info!(volume = %id, ?mode, outcome = ?done.outcome, "checked a filesystem");
        if done.outcome.is_sound() {
            self.update(id, |watched| watched.unmountable = None);
        }
        self.fsck_reports.lock().insert(id.clone(), done.clone());
        done
    }
}

fn is_damaged(mode: Mode, outcome: Outcome, was_damaged: bool) -> bool {
    match outcome {
        Outcome::Running | Outcome::Refused => was_damaged,
        Outcome::Failed if mode == Mode::Check => was_damaged,
        outcome => !outcome.is_sound(),
    }
}
