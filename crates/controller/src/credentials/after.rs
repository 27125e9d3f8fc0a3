//! The Jobs that follow a rotation, one at a time. Each has a name that follows from the credential, so
//! none starts twice, and one that has failed is started again without a new credential.

use std::time::Duration;

use api::{CredentialRotation, names::digest};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::{self as batch, CronJob};
use kube::{Resource, ResourceExt};
use runtime::{ApiError, Cached, client::Revision};

use super::{timing, vault::Record};
use crate::{Controller, Job};

/// On a Job: its rotation's UID.
pub(crate) const ROTATION_LABEL: &str = "mountwright.dev/rotation";
/// We do not watch CronJobs, so we look for a missing one this often.
const TEMPLATE_RETRY: Duration = Duration::from_secs(10);
/// A deleted Job that takes longer to go is taken to be on a dead node.
const LONGEST_END: SignedDuration = SignedDuration::from_mins(5);
/// Leaves room for a suffix within a Job's 63 characters.
const STEM_LENGTH: usize = 52;

/// Found by its rotation's UID.
#[derive(Debug, PartialEq)]
pub(crate) struct AfterJob {
    revision: Revision,
    rotation: String,
    deleted_at: Option<Timestamp>,
    complete: bool,
    /// When it failed, and why.
    failure: Option<(Timestamp, String)>,
}

impl Cached for AfterJob {
    type Source = batch::Job;

    fn from_source(job: batch::Job) -> Option<Self> {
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

    fn found_by(&self) -> Vec<String> {
        vec![self.rotation.clone()]
    }
}

impl AfterJob {
    fn may_run(&self) -> bool {
        let is_abandoned = self.deleted_at.is_some_and(|at| at.duration_until(Timestamp::now()) > LONGEST_END);
        !self.complete && self.failure.is_none() && !is_abandoned
    }
}

pub(super) enum Progress {
    Done,
    Running(String),
    Failed(String),
}

pub(super) async fn advance(
    controller: &Controller,
    key: &str,
    rotation: &CredentialRotation,
    record: &Record,
    completed: &mut Vec<String>,
) -> Result<Progress, ApiError> {
    let (uid, namespace) = (rotation.uid().unwrap_or_default(), &controller.config.namespace);
    let (jobs, present) = (controller.client.within::<batch::Job>(namespace), controller.observed.jobs.find(&uid));
    let name = |(index, template): (usize, &String)| {
        let suffix = digest(&format!("{uid} {} {index}", record.rotated_at));
        format!("{}-{}", template.chars().take(STEM_LENGTH).collect::<String>(), &suffix[..10])
    };
    let templates = || rotation.spec.after.iter().map(|step| &step.cron_job_name);
    let names: Vec<String> = templates().enumerate().map(name).collect();
    let find = |name: &String| present.iter().find(|job| job.revision.name == *name);
    // The status remembers a Job that has been cleaned up since.
    let before = rotation.status.clone().unwrap_or_default();
    let is_done = |name: &&String| before.completed_jobs.contains(name) || find(name).is_some_and(|job| job.complete);
    completed.extend(names.iter().take_while(is_done).cloned());

    // One of an earlier credential must be gone first, or it could undo this one's work.
    let obsolete: Vec<_> = present.iter().filter(|job| !names.contains(&job.revision.name)).collect();
    for job in obsolete.iter().filter(|job| job.deleted_at.is_none()) {
        jobs.delete_with_dependents(&job.revision).await?;
    }
    let Some((name, template)) = names.iter().zip(templates()).nth(completed.len()) else { return Ok(Progress::Done) };
    let (title, again) = (format!("Job {name}"), |pause| controller.queue.add_within(Job::Rotation(key.into()), pause));
    // Its failure is shown until it has succeeded.
    let earlier = before.last_error.filter(|error| error.starts_with(&format!("{title} failed")));
    let running = earlier.map_or_else(|| Progress::Running(title.clone()), Progress::Failed);
    match find(name) {
        Some(job) => {
            let Some((at, why)) = &job.failure else { return Ok(running) };
            match Timestamp::now().duration_until(timing::job_retry(record.rotated_at, *at)).try_into() {
                Ok(pause) => again(pause),
                Err(_) if job.deleted_at.is_some() || rotation.spec.suspend => {}
                Err(_) => jobs.delete_with_dependents(&job.revision).await?,
            }
            Ok(Progress::Failed(format!("{title} failed ({why}) and will run again; read its pods' logs")))
        }
        None if rotation.spec.suspend || obsolete.iter().any(|job| job.may_run()) => Ok(running),
        None => {
            let problem = match controller
                .client
                .within::<CronJob>(namespace)
                .get(template)
                .await?
                .and_then(|found| found.spec)
            {
                None => format!("CronJob {template} does not exist; create it, suspended"),
                Some(found) => {
                    let mut metadata = found.job_template.metadata.unwrap_or_default();
                    metadata.labels.get_or_insert_default().insert(ROTATION_LABEL.into(), uid.clone());
                    (metadata.name, metadata.namespace) = (Some(name.clone()), None);
                    metadata.owner_references = rotation.owner_ref(&()).map(|owner| vec![owner]);
                    // It must stay until we have seen how it ended.
                    let spec =
                        found.job_template.spec.map(|spec| batch::JobSpec { ttl_seconds_after_finished: None, ..spec });
                    match jobs.create(&batch::Job { metadata, spec, status: None }).await {
                        Err(error) if !error.is_stale() => error.to_string(),
                        _ => return Ok(running),
                    }
                }
            };
            again(TEMPLATE_RETRY);
            Ok(Progress::Failed(problem))
        }
    }
}
