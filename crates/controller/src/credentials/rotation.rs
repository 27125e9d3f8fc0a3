//! Moves one CredentialRotation on: it fetches a credential if one is due, runs the Jobs, and writes the status.

use std::{sync::Arc, time::Duration};

use api::{
    CredentialRotation, Explain, Problem,
    condition::Verdict,
    credential_rotation::{CredentialRotationStatus, ROTATE},
    names::digest,
};
use croner::Cron;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use kube::{Resource, ResourceExt};
use runtime::{ApiError, events::Notice};
use serde_json::json;

use super::{
    Credentials,
    after::Progress,
    error::RequestError,
    request::{self, TokenRequest},
    target::{Origin, TargetSecret},
    timing,
};
use crate::cluster::secret_values;

pub(super) const FAILED: &str = "RotationFailed";
/// The clock may be set, or the machine sleep, while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(super) struct Failure {
    /// Stands for all that the user can change. A change ends the waiting.
    inputs: String,
    count: u32,
    retry_at: Timestamp,
    problem: Problem,
}

impl Credentials {
    pub(super) async fn reconcile(self: Arc<Self>, key: String) -> Result<(), ApiError> {
        let Some(rotation) = self.rotations.get(&key) else { return Ok(()) };
        let before = rotation.status.clone().unwrap_or_default();
        let mut status = CredentialRotationStatus::default();
        let (verdict, last_error) = match self.check(&rotation) {
            Ok(()) => self.advance(&key, &rotation, &mut status).await?,
            Err(problem) => (problem.into(), None),
        };
        status.last_error = last_error.as_ref().map(Problem::to_string);
        status.conditions = verdict.into_conditions(rotation.metadata.generation, &before.conditions);
        if status != before {
            let rotations = self.client.within::<CredentialRotation>(&rotation.namespace().unwrap_or_default());
            rotations.set_status(&(&rotation.metadata).into(), &status).await?;
        }
        if let Some(problem) = last_error {
            self.events.record(rotation.object_ref(&()), problem.with_reason(FAILED));
        }
        Ok(())
    }

    /// Whether the rotation may run at all.
    fn check(&self, rotation: &CredentialRotation) -> Result<(), Problem> {
        let namespace = &self.config.namespace;
        let target = &rotation.spec.target.secret_name;
        if rotation.metadata.namespace.as_ref() != Some(namespace) {
            return Err(Problem::new("WrongNamespace", "it is not in Mountwright's namespace")
                .with_cure(format!("create it in namespace {namespace}")));
        }
        if rotation.spec.source.sts.as_ref().is_some_and(|sts| sts.secret_ref.name == *target) {
            return Err(Problem::new("Invalid", "it would overwrite the key that it signs with")
                .with_cure("name another target"));
        }
        let with_same_target =
            self.active_rotations().into_iter().filter(|other| other.spec.target == rotation.spec.target);
        match with_same_target.min_by_key(|other| other.creation_timestamp()) {
            Some(oldest) if oldest.uid() != rotation.uid() => Err(Problem::new(
                "Conflict",
                format!("CredentialRotation {} writes Secret {target} already", oldest.name_any()),
            )),
            _ => Ok(()),
        }
    }

    /// Fills the status's times and Jobs, and returns the verdict and the last error.
    async fn advance(
        &self,
        key: &str,
        rotation: &CredentialRotation,
        status: &mut CredentialRotationStatus,
    ) -> Result<(Verdict, Option<Problem>), ApiError> {
        let spec = &rotation.spec;
        let uid = rotation.uid().unwrap_or_default();
        let origin = Origin {
            source: digest(&json!(spec.source).to_string()),
            request: rotation.annotations().get(ROTATE).map(|value| digest(value)),
        };
        let versions = request::secrets_of(rotation).map(|name| Some(self.cluster.secret(name)?.version.clone()));
        let inputs = json!([rotation.metadata.generation, origin.request, Vec::from_iter(versions)]).to_string();
        // A bad schedule must not let the credential expire, so we go on without it.
        let (schedule, schedule_error) = match spec.schedule.as_deref().map(crate::cron::parse_schedule).transpose() {
            Ok(schedule) => (schedule, None),
            Err(error) => (None, Some(error)),
        };

        let mut target = TargetSecret::read(&self.client, &self.config.namespace, &spec.target.secret_name).await?;
        let mut failure = self.failures.lock().get(&uid).filter(|last| last.inputs == inputs).cloned();
        let due = self.due(&target, &origin, schedule.as_ref(), failure.as_ref());
        if !spec.suspend && due.is_none_or(|due| due <= Timestamp::now()) {
            let outcome = self.rotate(rotation, &mut target, &origin).await?;
            let count = failure.map_or(1, |last| last.count + 1);
            let retry_at = timing::retry(count, target.record().map(|record| record.expires_at), Timestamp::now());
            failure = outcome.err().map(|problem| Failure { inputs, count, retry_at, problem });
            match &failure {
                Some(failure) => self.failures.lock().insert(uid, failure.clone()),
                None => self.failures.lock().remove(&uid),
            };
        }

        let now = Timestamp::now();
        let record = target.record();
        let valid = record.as_ref().filter(|record| record.expires_at > now);
        let next_attempt = self.due(&target, &origin, schedule.as_ref(), failure.as_ref()).filter(|_| !spec.suspend);
        let moments = next_attempt.into_iter().chain(valid.map(|record| record.expires_at));
        let pauses = moments.map(|at| now.duration_until(at).try_into().unwrap_or_default());
        self.queue.add_within(key.into(), pauses.fold(LONGEST_SLEEP, Duration::min));

        let time = |at: Timestamp| Time(crate::cron::whole_seconds(at));
        status.last_rotation = record.as_ref().map(|record| time(record.rotated_at));
        status.expires_at = record.as_ref().map(|record| time(record.expires_at));
        status.next_attempt = next_attempt.map(time);
        let jobs = match valid {
            Some(record) => self.run_jobs(key, rotation, record, status).await?,
            None => Progress::Done,
        };
        let failure = failure.map(|failure| failure.problem);
        let job_failure = if let Progress::Failed(problem) = &jobs { Some(problem.clone()) } else { None };
        let mut problem = judge(valid.is_some(), failure.clone(), jobs, spec.suspend);
        if let Some(error) = schedule_error {
            problem = Some(match problem {
                Some(other) => Problem { cause: format!("{}. Also, {error}", other.cause), ..other },
                None => Problem::new("InvalidSchedule", format!("{error}, so only the expiry counts")),
            });
        }
        let verdict = problem.map_or_else(|| Verdict::ready("Valid", "a valid credential is stored"), Verdict::from);
        Ok((verdict, failure.or(job_failure)))
    }

    /// When the next attempt is due. `None` is at once.
    fn due(
        &self,
        target: &TargetSecret,
        origin: &Origin,
        schedule: Option<&Cron>,
        failure: Option<&Failure>,
    ) -> Option<Timestamp> {
        let renewal =
            target.record().filter(|record| origin.is_met_by(record)).map(|record| timing::renewal(&record, schedule));
        let retry = failure.map(|failure| failure.retry_at);
        renewal.max(retry).max(target.locked_until(&self.config.identity))
    }

    /// The outer error calls for another run. The inner one counts as a failed attempt.
    async fn rotate(
        &self,
        rotation: &CredentialRotation,
        target: &mut TargetSecret,
        origin: &Origin,
    ) -> Result<Result<(), Problem>, ApiError> {
        let request = match self.prepare(rotation, target).await? {
            Ok(request) => request,
            Err(error) => return Ok(Err(error.problem(FAILED))),
        };
        let unstored = self.unstored.clone().read_owned().await;
        let on_store_failure = |error| self.report_unstored(rotation, error);
        let outcome = target.renew(request, origin.clone(), &self.config.identity, unstored, on_store_failure).await?;
        if let Some(record) = target.record().filter(|_| outcome.is_ok()) {
            let message = format!("stored a credential that lasts until {}", record.expires_at);
            self.events.record(rotation.object_ref(&()), Notice::normal("Rotated", message));
        }
        Ok(outcome)
    }

    async fn prepare(
        &self,
        rotation: &CredentialRotation,
        target: &TargetSecret,
    ) -> Result<Result<TokenRequest, RequestError>, ApiError> {
        let mut values = Default::default();
        for name in request::secrets_of(rotation).filter(|name| **name != rotation.spec.target.secret_name) {
            match self.client.within::<Secret>(&self.config.namespace).get(name).await? {
                Some(secret) => values = secret_values(&secret),
                None => return Ok(Err(RequestError::SecretMissing(name.clone()))),
            }
        }
        Ok(TokenRequest::new(&rotation.spec.source, values, target.values(), Timestamp::now()))
    }

    async fn report_unstored(&self, rotation: &CredentialRotation, error: ApiError) {
        let problem =
            Problem::new("NotStored", format!("a new credential is only in the controller's memory: {error}"))
                .with_cure("do not kill the controller until it has stored the credential");
        self.events.record(rotation.object_ref(&()), problem.clone());
        let conditions = Verdict::from(problem.clone()).into_conditions(rotation.metadata.generation, &[]);
        let status = json!({"conditions": conditions, "lastError": problem.to_string()});
        let rotations = self.client.within::<CredentialRotation>(&self.config.namespace);
        // If the API server is away, this fails too.
        let _ = rotations.set_status(&(&rotation.metadata).into(), status).await;
    }
}

/// What keeps the rotation from being Ready.
fn judge(has_credential: bool, failure: Option<Problem>, jobs: Progress, is_suspended: bool) -> Option<Problem> {
    Some(match (failure, jobs) {
        (Some(failure), _) if !has_credential => {
            failure.with_reason("NoCredential").context("no valid credential is known")
        }
        _ if is_suspended => Problem::new("Suspended", "nothing is renewed until spec.suspend is false"),
        _ if !has_credential => {
            Problem::new("NoCredential", "waiting for another controller, which was fetching a credential")
        }
        (Some(failure), _) => {
            failure.with_reason("RotationFailing").context("the stored credential is still valid, but")
        }
        (None, Progress::Failed(problem)) => problem.with_reason("JobFailing"),
        (None, Progress::Running(job)) => {
            Problem::new("JobRunning", format!("the credential is stored, and Job {job} comes next"))
        }
        (None, Progress::Done) => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gravest_problem_gives_the_reason() {
        let failed = || Some(Problem::new(FAILED, "403"));
        for (has_credential, failure, jobs, is_suspended, reason) in [
            (true, None, Progress::Done, false, None),
            (true, None, Progress::Running("j".into()), false, Some("JobRunning")),
            (true, None, Progress::Failed(failed().unwrap()), false, Some("JobFailing")),
            (true, failed(), Progress::Running("j".into()), false, Some("RotationFailing")),
            (true, failed(), Progress::Done, true, Some("Suspended")),
            (false, None, Progress::Done, false, Some("NoCredential")),
            (false, failed(), Progress::Done, true, Some("NoCredential")),
        ] {
            assert_eq!(judge(has_credential, failure, jobs, is_suspended).as_ref().map(|found| &*found.reason), reason);
        }
    }
}
