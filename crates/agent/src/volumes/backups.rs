//! The agent's part in a BackupJob. Each job that runs has a socket, in a directory that only its helper has. There the
//! helper gets a view or a partial volume as a descriptor, so its I/O needs no agent afterwards.

use std::{
    fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    time::Duration,
};

use api::{
    BackupJob, Explain, LocalVolume, Problem, VolumeId,
    backup_job::{self, Answer, JOBS_DIR, Phase, Question, SOCKET},
    condition::Verdict,
    local_volume::{Filesystem, LocalVolumeStatus, Location, Source, State, TransferProgress, reason},
    stored_backup::Contents,
};
use engine::{BackupView, CopyFailure, Error, Refusal, Restore};
use host::{Context, socket};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde_json::json;
use tokio::{net::UnixListener, task::AbortHandle};

use super::{Job, Volumes, engine_spec, plan, reconcile::available, scan, turns::Reads};
use crate::error::JobError;

/// A helper says its question as soon as it has connected.
const QUESTION_DEADLINE: Duration = Duration::from_secs(10);
/// A reflink must be given up within this when other programs fill its disk.
const VIEW_LOOK: Duration = Duration::from_secs(5);

type Reply = (Answer, Option<OwnedFd>);

/// Dropping it ends the service.
pub(super) struct Desk(AbortHandle);

impl Drop for Desk {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Volumes {
    pub(super) fn backup_job_changed(&self, job: &BackupJob) {
        self.queue.add(Job::Desks);
        if let Some(id) = job.spec.restore.as_ref().and_then(|order| order.volume_id.parse().ok()) {
            self.queue.add(Job::Reconcile(id));
        }
    }

    fn running_job(&self, name: &str) -> Option<BackupJob> {
        let is_here = |job: &BackupJob| job.spec.place().is_some_and(|(node, _)| *node == self.config.node);
        let job = self.backup_jobs.get(name)?.0.clone();
        (job.phase() == Phase::Running && is_here(&job)).then_some(job)
    }

    pub(super) async fn keep_desks(self: &Arc<Self>) -> Result<(), JobError> {
        let home = self.config.home().join(JOBS_DIR);
        self.desks.lock().retain(|name, _| self.running_job(name).is_some());
        // Kubelet makes a directory for a helper even if its job has just gone.
        for entry in fs::read_dir(&home).into_iter().flatten().flatten() {
            if self.backup_jobs.get(&entry.file_name().to_string_lossy()).is_none() {
                let _ = fs::remove_file(entry.path().join(SOCKET));
                let _ = fs::remove_dir(entry.path());
            }
        }
        for (id, location) in self.on_disk(|engine| engine.backup_views()).await? {
            self.queue.add(Job::BackupView(id, location));
        }
        for name in self.backup_jobs.all().iter().map(|job| job.name_any()) {
            if self.running_job(&name).is_some() && !self.desks.lock().contains_key(&name) {
                let directory = home.join(&name);
                let listen = || {
                    fs::create_dir_all(&directory)?;
                    UnixListener::from_std(socket::listen(&directory.join(SOCKET))?)
                };
                let listener = listen().context(|| format!("listen in {}", directory.display()))?;
                let serving = tokio::spawn(self.clone().serve_helper(listener, name.clone()));
                self.desks.lock().insert(name, Desk(serving.abort_handle()));
            }
        }
        Ok(())
    }

    /// A view slows its volume and takes room, so it does not even wait for its job's next attempt.
    pub(super) async fn tidy_backup_view(&self, id: VolumeId, location: Location) -> Result<(), JobError> {
        let is_wanted = self.backup_jobs.all().iter().any(|job| job.phase() == Phase::Running && job.view_id() == id);
        if is_wanted {
            self.queue.add_within(Job::BackupView(id.clone(), location), VIEW_LOOK);
            return Ok(self.on_disk(move |engine| engine.close_backup_view_if_lost(&id)).await?);
        }
        Ok(self.close_backup_view(id, location).await?)
    }

    async fn close_backup_view(&self, id: VolumeId, location: Location) -> Result<(), Error> {
        let scan = Job::Scan(location.clone());
        self.on_disk(move |engine| engine.close_backup_view(&id, &location)).await?;
        self.queue.add_within(scan, scan::AFTER_A_CHANGE);
        Ok(())
    }

    /// One question at a time, so that an answer which nobody waits for any more cannot undo a later one.
    async fn serve_helper(self: Arc<Self>, listener: UnixListener, job: String) {
        loop {
            let Ok(connection) = listener.accept().await.and_then(|(connection, _)| connection.into_std()) else {
                // Accepting fails when descriptors run out.
                tokio::time::sleep(VIEW_LOOK).await;
                continue;
            };
            let Ok((connection, question)) = self.on_disk(move |_| hear(connection)).await else { continue };
            let (answer, descriptor) = self.answer(&job, question).await.unwrap_or_else(|error| (refuse(&error), None));
            // The helper asks again if it has heard nothing.
            let _ =
                socket::say(&connection, json!(answer).to_string().as_bytes(), descriptor.as_ref().map(AsFd::as_fd));
        }
    }

    async fn answer(&self, name: &str, question: Question) -> Result<Reply, Error> {
        let later = || Ok((Answer::Later("waiting for the node's agent".into()), None));
        let Some(job) = self.running_job(name) else { return later() };
        if let Some(order) = &job.spec.backup {
            return self.answer_backup(job.view_id(), &order.volume, question).await;
        }
        let volume = job.spec.restore.as_ref().and_then(|order| self.get(&order.volume_id));
        let volume = volume.filter(|volume| backup_job::name_for_restore(volume) == name);
        match volume.as_ref().and_then(|volume| restore_of(volume).map(|restore| (volume, restore))) {
            Some((volume, restore)) if volume.spec.state == State::Provisioning => {
                self.answer_restore(volume, restore, question).await
            }
            // The agent has died between its commit and its answer.
            Some((volume, _)) if volume.spec.state == State::Committed => Ok((Answer::Done, None)),
            _ => later(),
        }
    }

    async fn answer_backup(&self, id: VolumeId, volume: &Source, question: Question) -> Result<Reply, Error> {
        let location = volume.location.clone();
        match question {
            Question::Open => {
                let source = self.engine_source(volume)?;
                self.hide_if_raw(Some(&source)).await;
                let _turn = self.copy_turns.take(&location, Reads::Volume).await;
                let (queue, look) = (self.queue.clone(), Job::BackupView(id.clone(), location));
                let open = move |engine: &engine::Engine| {
                    let view = engine.open_backup_view(&id, &source);
                    // Here, because this runs to its end even if the job goes meanwhile.
                    queue.add(look);
                    view
                };
                let BackupView { instant, size, used, inodes, filesystem, sector_size, contents } =
                    self.on_disk(open).await?;
                let time = MicroTime(jiff::Timestamp::from_microsecond(instant).unwrap_or_default());
                return Ok((
                    Answer::View(Contents { time, size, used, inodes, filesystem, sector_size }),
                    Some(contents),
                ));
            }
            Question::Look(time) => {
                if self.on_disk(move |engine| engine.backup_instant(&id)).await? != Some(time.0.as_microsecond()) {
                    let problem = CopyFailure::ViewLost.problem(backup_job::reason::VOLUME_UNAVAILABLE);
                    return Ok((Answer::Refused(problem.into()), None));
                }
            }
            Question::Release | Question::Commit => self.close_backup_view(id, location).await?,
        }
        Ok((Answer::Done, None))
    }

    async fn answer_restore(&self, volume: &LocalVolume, restore: Restore, question: Question) -> Result<Reply, Error> {
        let id = restore.id.clone();
        if question == Question::Commit {
            self.on_disk(move |engine| engine.commit_restore(&restore)).await?;
            tracing::info!(volume = %id, backup = volume.source_name(), "restored a volume");
            self.queue.add(Job::Reconcile(id));
            return Ok((Answer::Done, None));
        }
        let pool = plan::pool_of(volume, self.pools())?;
        if volume.spec.filesystem == Filesystem::Raw {
            self.hide_raw(&id).await;
        }
        let opened = self.on_disk(move |engine| engine.open_restore(&restore, &pool)).await?;
        Ok((if opened.is_some() { Answer::Volume } else { Answer::Done }, opened))
    }

    /// The volume is available once its disk says so. Until then, its job says how it stands.
    pub(super) async fn follow_restore(
        &self,
        id: &VolumeId,
        volume: &LocalVolume,
        status: &mut LocalVolumeStatus,
    ) -> Result<Verdict, Error> {
        let job = self.backup_jobs.get(&backup_job::name_for_restore(volume));
        let progress = job.as_ref().and_then(|job| job.progress());
        status.progress = progress
            .map(|progress| TransferProgress::in_one_pass(progress.done, progress.total))
            .or(volume.status.as_ref().and_then(|stored| stored.progress));
        if let Some(restore) = restore_of(volume)
            && self.on_disk(move |engine| engine.is_restored(&restore)).await?
        {
            status.copied_from = volume.source_name().cloned();
            return Ok(available());
        }
        let Some(job) = job else { return Ok(Problem::new(reason::WORKING, "waiting for its turn").into()) };
        let reason = match (job.phase(), job.problem()) {
            (Phase::Failed, _) => {
                let (id, location) = (id.clone(), volume.spec.location.clone());
                self.on_disk(move |engine| engine.end_stray_copy(&id, &location)).await?;
                reason::GIVEN_UP
            }
            (_, Some(_)) => reason::SOURCE_UNAVAILABLE,
            (_, None) => reason::WORKING,
        };
        Ok(job.latest_word().with_reason(reason).into())
    }
}

fn restore_of(volume: &LocalVolume) -> Option<Restore> {
    let backup = volume.spec.backup.as_ref()?;
    Some(Restore {
        id: volume.name_any().parse().ok()?,
        creator: volume.uid()?,
        spec: engine_spec(&volume.spec),
        backup: backup.id.clone(),
        sector_size: backup.sector_size,
        inodes: backup.inodes,
    })
}

fn hear(connection: UnixStream) -> std::io::Result<(UnixStream, Question)> {
    connection.set_nonblocking(false)?;
    connection.set_read_timeout(Some(QUESTION_DEADLINE))?;
    let question = serde_json::from_slice(&socket::hear(&connection)?.0)?;
    Ok((connection, question))
}

fn refuse(error: &Error) -> Answer {
    let failure = || error.problem(backup_job::reason::VOLUME_UNAVAILABLE).into();
    match error {
        Error::Unfinished { .. } | Error::AwaitsCopy | Error::Busy => Answer::Later(error.to_string()),
        Error::Copy(copy) if copy.is_final() => Answer::Refused(failure()),
        Error::Copy(CopyFailure::RawInUse { .. } | CopyFailure::NoSource(_)) | Error::Replaced(_) => {
            Answer::Refused(failure())
        }
        // Its claim is being moved, and the controller gives the backup the new volume.
        Error::Unusable(Refusal::Closed { .. }) => {
            Answer::NotNow(Problem::new(backup_job::reason::VOLUME_UNAVAILABLE, error.to_string()).into())
        }
        _ => Answer::NotNow(failure()),
    }
}
