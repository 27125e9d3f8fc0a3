//! The Jobs that follow a rotation, one at a time. Each has a name that follows from the credential, so
//! none starts twice, and one that has failed is started again without a new credential.

use std::time::Duration;

use api::{CredentialRotation, Problem, credential_rotation::CredentialRotationStatus, names::digest};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use kube::{Resource, ResourceExt};
use runtime::{ApiError, Cached, client::Revision};

use super::{Credentials, rotation::FAILED, timing};
use crate::cluster::CredentialRecord;

/// A label on a Job: its rotation's UID.
pub(super) const ROTATION_LABEL: &str = "mountwright.dev/rotation";
/// We do not watch CronJobs, so we look for a missing one this often.
const TEMPLATE_RETRY: Duration = Duration::from_secs(10);
/// A deleted Job that takes longer to go is taken to be on a dead node.
const LONGEST_END: SignedDuration = SignedDuration::from_mins(5);
/// Leaves room for a suffix within a Job's 63 characters.
const STEM_LENGTH: usize = 52;

#[derive(Debug, PartialEq)]
pub(super) struct AfterJob {
    revision: Revision,
    /// Its rotation's UID.
    pub(super) rotation: String,
    deleted_at: Option<Timestamp>,
    complete: bool,
    /// When it failed, and why.
    failure: Option<(Timestamp, String)>,
}

impl Cached for AfterJob {
    type Source = Job;

    fn from_source(job: Job) -> Option<Self> {
        let conditions = job.status.as_ref().and_then(|status| status.conditions.clone()).unwrap_or_default();
        let holds = |kind: &str| conditions.iter().find(|found| found.type_ == kind && found.status == "True");
        Some(Self {
            revision: (&job.metadata).into(),
            rotation: job.labels().get(ROTATION_LABEL)?.clone(),
            deleted_at: job.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            complete: holds("Complete").is_some(),
            failure: holds("Failed").map(|found| {
                (
                    found.last_transition_time.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0),
                    found.reason.clone().unwrap_or_default(),
                )
            }),
        })
    }
}

impl AfterJob {
    fn may_be_running(&self, now: Timestamp) -> bool {
        let is_abandoned = self.deleted_at.is_some_and(|at| at.duration_until(now) > LONGEST_END);
        !self.complete && self.failure.is_none() && !is_abandoned
    }
}

pub(super) enum Progress {
    Done,
    /// The Job of this name runs, or is about to.
    Running(String),
    Failed(Problem),
}

impl Credentials {
    /// Starts the next Job if its turn has come, and notes the Jobs in `status`.
    pub(super) async fn run_jobs(
        &self,
        key: &str,
        rotation: &CredentialRotation,
        record: &CredentialRecord,
        status: &mut CredentialRotationStatus,
    ) -> Result<Progress, ApiError> {
        let uid = rotation.uid().unwrap_or_default();
        let jobs = self.client.within::<Job>(&self.config.namespace);
        let present = self.jobs.get(&uid);
        let find = |name: &String| present.iter().find(|job| job.revision.name == *name);
        let templates = Vec::from_iter(rotation.spec.after.iter().map(|step| &step.cron_job_name));
        let names = Vec::from_iter(
            templates.iter().enumerate().map(|(index, template)| job_name(&uid, record, index, template)),
        );
        // The status remembers a Job that has been cleaned up since.
        let before = rotation.status.clone().unwrap_or_default();
        let is_done =
            |name: &&String| before.completed_jobs.contains(name) || find(name).is_some_and(|job| job.complete);
        status.completed_jobs = names.iter().take_while(is_done).cloned().collect();

        // A Job of an earlier credential must be gone first, or it could undo this credential's work.
        let obsolete = Vec::from_iter(present.iter().filter(|job| !names.contains(&job.revision.name)));
        for job in obsolete.iter().filter(|job| job.deleted_at.is_none()) {
            jobs.delete_with_dependents(&job.revision).await?;
        }
        let Some((name, template)) = names.iter().zip(templates).nth(status.completed_jobs.len()) else {
            return Ok(Progress::Done);
        };
        let now = Timestamp::now();
        let failed = |cause: String| Progress::Failed(Problem::new(FAILED, cause).with_cure("read its pods' logs"));
        // A Job's failure is shown until the Job has succeeded.
        status.failed_job = before.failed_job.filter(|failed| failed == name);
        let running = match status.failed_job {
            Some(_) => failed(format!("Job {name} failed, and is run again")),
            None => Progress::Running(name.clone()),
        };
        match find(name) {
            Some(job) => {
                let Some((failed_at, reason)) = &job.failure else { return Ok(running) };
                status.failed_job = Some(name.clone());
                match now.duration_until(timing::job_retry(record.rotated_at, *failed_at)).try_into() {
                    Ok(pause) => self.queue.add_within(key.into(), pause),
                    Err(_) if job.deleted_at.is_some() || rotation.spec.suspend => {}
                    // Once it has gone, it is created again.
                    Err(_) => jobs.delete_with_dependents(&job.revision).await?,
                }
                Ok(failed(format!("Job {name} failed ({reason}) and will run again")))
            }
            None if rotation.spec.suspend || obsolete.iter().any(|job| job.may_be_running(now)) => Ok(running),
            None => match self.create_job(rotation, name, template).await? {
                Ok(()) => Ok(running),
                Err(problem) => {
                    self.queue.add_within(key.into(), TEMPLATE_RETRY);
                    Ok(Progress::Failed(problem))
                }
            },
        }
    }

    async fn create_job(
        &self,
        rotation: &CredentialRotation,
        name: &str,
        template: &str,
    ) -> Result<Result<(), Problem>, ApiError> {
        let namespace = &self.config.namespace;
        let Some(cron_job) = self.client.within::<CronJob>(namespace).get(template).await?.and_then(|found| found.spec)
        else {
            return Ok(Err(
                Problem::new(FAILED, format!("CronJob {template} does not exist")).with_cure("create it, suspended")
            ));
        };
        let mut job = Job {
            metadata: cron_job.job_template.metadata.unwrap_or_default(),
            spec: cron_job.job_template.spec,
            status: None,
        };
        job.labels_mut().insert(ROTATION_LABEL.into(), rotation.uid().unwrap_or_default());
        job.metadata.name = Some(name.into());
        job.metadata.namespace = None;
        job.metadata.owner_references = rotation.owner_ref(&()).map(|owner| vec![owner]);
        // The Job must stay until we have seen how it ended.
        if let Some(spec) = &mut job.spec {
            spec.ttl_seconds_after_finished = None;
        }
        Ok(match self.client.within(namespace).create(&job).await {
            Err(error) if !error.is_stale() => Err(Problem::new(FAILED, error.to_string())),
            _ => Ok(()),
        })
    }
}

fn job_name(rotation_uid: &str, record: &CredentialRecord, index: usize, template: &str) -> String {
    let suffix = digest(&format!("{rotation_uid} {} {index}", record.rotated_at));
    format!("{}-{}", template.chars().take(STEM_LENGTH).collect::<String>(), &suffix[..10])
}
