//! Credential rotation. The Secret holds the credential together with all that is known of it, so one
//! write changes both. `timing` says when to fetch, `source` fetches, `vault` stores, and `after` runs Jobs.

mod after;
mod exchange;
mod reply;
mod source;
mod sts;
mod timing;
mod vault;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{
    CredentialRotation,
    condition::Verdict,
    credential_rotation::{CredentialRotationStatus, ROTATE},
    names::digest,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use runtime::{ApiError, events::Notice};
use serde_json::json;

use self::vault::{Record, Vault};
pub(crate) use self::{after::AfterJob, after::ROTATION_LABEL, vault::SecretVersion};
use crate::{Controller, Job};

/// The clock may be set, or the machine sleep, while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct Credentials {
    /// Shared by each exchange until its credential is stored. The process must not end before.
    pub(crate) unstored: Arc<tokio::sync::RwLock<()>>,
    /// By the rotation's UID.
    failures: Mutex<BTreeMap<String, Failure>>,
}

#[derive(Clone)]
struct Failure {
    /// Stands for all that the user can change. A change ends the waiting.
    inputs: String,
    count: u32,
    retry_at: Timestamp,
    message: String,
}

pub(crate) fn secrets_of(rotation: &CredentialRotation) -> impl Iterator<Item = &String> {
    let (source, target) = (&rotation.spec.source, &rotation.spec.target);
    let of_http = source.http.iter().flat_map(|http| &http.secret_ref);
    source.sts.iter().map(|sts| &sts.secret_ref).chain(of_http).map(|secret| &secret.name).chain([&target.secret_name])
}

pub(crate) async fn advance(controller: &Controller, key: &str) -> Result<(), ApiError> {
    let Some(rotation) = controller.observed.rotations.get(key) else { return Ok(()) };
    let before = rotation.status.clone().unwrap_or_default();
    let mut status = CredentialRotationStatus::default();
    let verdict = match obstacle(controller, &rotation) {
        Some(verdict) => verdict,
        None => tend(controller, key, &rotation, &mut status).await?,
    };
    status.conditions = verdict.into_conditions(rotation.metadata.generation, &before.conditions);
    if status != before {
        let rotations = controller.client.within::<CredentialRotation>(&rotation.namespace().unwrap_or_default());
        rotations.set_status(&(&rotation.metadata).into(), &status).await?;
    }
    if let Some(error) = status.last_error {
        controller.events.record(rotation.object_ref(&()), Notice::warning("RotationFailed", error));
    }
    Ok(())
}

async fn report_unstored(controller: &Controller, rotation: &CredentialRotation, error: String) {
    let message = format!("a new credential is only in the controller's memory, so do not kill that: {error}");
    controller.events.record(rotation.object_ref(&()), Notice::warning("NotStored", &message));
    let conditions = Verdict::not_ready("NotStored", &message).into_conditions(rotation.metadata.generation, &[]);
    let rotations = controller.client.within::<CredentialRotation>(&controller.config.namespace);
    // If the API server is away, this fails too.
    let _ = rotations
        .set_status(&(&rotation.metadata).into(), json!({"conditions": conditions, "lastError": message}))
        .await;
}

fn obstacle(controller: &Controller, rotation: &CredentialRotation) -> Option<Verdict> {
    let (namespace, target) = (&controller.config.namespace, &rotation.spec.target.secret_name);
    if rotation.metadata.namespace.as_ref() != Some(namespace) {
        return Some(Verdict::not_ready("WrongNamespace", format!("create it in namespace {namespace}")));
    }
    if rotation.spec.source.sts.as_ref().is_some_and(|sts| sts.secret_ref.name == *target) {
        return Some(Verdict::not_ready(
            "Invalid",
            "it would overwrite the key that it signs with; name another target",
        ));
    }
    let rivals = controller.observed.rotations.all();
    let rivals = rivals
        .iter()
        .filter(|other| other.namespace() == rotation.namespace() && other.spec.target == rotation.spec.target);
    let first = rivals.min_by_key(|other| other.creation_timestamp()).filter(|first| first.uid() != rotation.uid())?;
    Some(Verdict::not_ready(
        "Conflict",
        format!("CredentialRotation {} writes Secret {target} already", first.name_any()),
    ))
}

async fn tend(
    controller: &Controller,
    key: &str,
    rotation: &CredentialRotation,
    status: &mut CredentialRotationStatus,
) -> Result<Verdict, ApiError> {
    let (spec, uid) = (&rotation.spec, rotation.uid().unwrap_or_default());
    let request = rotation.annotations().get(ROTATE).map(|value| digest(value));
    let versions = secrets_of(rotation).map(|name| controller.secret_version(name));
    let inputs = json!([rotation.metadata.generation, request, Vec::from_iter(versions)]).to_string();
    let source = digest(&json!(spec.source).to_string());
    // A bad schedule must not let the credential expire.
    let schedule = spec.schedule.as_deref().map(timing::parse_schedule).transpose();

    let mut vault = Vault::read(controller, &spec.target.secret_name).await?;
    let due = |vault: &Vault, failure: Option<&Failure>| {
        let current =
            vault.record().filter(|record| record.source == source && (request.is_none() || record.request == request));
        let planned = current.map(|record| timing::renewal(&record, schedule.as_ref().ok().and_then(Option::as_ref)));
        // `None` is at once.
        let due = [planned, failure.map(|failure| failure.retry_at), vault.taken_until(&controller.config.identity)];
        due.into_iter().max().flatten()
    };
    let mut failure = controller.credentials.failures.lock().get(&uid).filter(|last| last.inputs == inputs).cloned();
    if !spec.suspend && due(&vault, failure.as_ref()).is_none_or(|due| due <= Timestamp::now()) {
        let outcome = match source::prepare(controller, rotation, &vault).await? {
            Ok(purchase) => {
                vault
                    .renew(controller, purchase, source.clone(), request.clone(), |error| {
                        report_unstored(controller, rotation, error)
                    })
                    .await?
            }
            Err(why) => Err(why),
        };
        let (expiry, count) =
            (vault.record().map(|record| record.expires_at), failure.map_or(1, |last| last.count + 1));
        failure = outcome.err().map(|message| Failure {
            inputs,
            count,
            retry_at: timing::retry(count, expiry, Timestamp::now()),
            message,
        });
        let mut failures = controller.credentials.failures.lock();
        failures.remove(&uid);
        failures.extend(failure.clone().map(|failure| (uid, failure)));
        if let Some(record) = vault.record().filter(|_| failure.is_none()) {
            let message = format!("stored a credential that lasts until {}", record.expires_at);
            controller.events.record(rotation.object_ref(&()), Notice::normal("Rotated", message));
        }
    }

    let (record, now) = (vault.record(), Timestamp::now());
    let next = due(&vault, failure.as_ref()).filter(|_| !spec.suspend);
    let moments =
        next.into_iter().chain(record.as_ref().map(|record| record.expires_at).filter(|expiry| *expiry > now));
    let pause =
        moments.map(|at| now.duration_until(at).try_into().unwrap_or_default()).fold(LONGEST_SLEEP, Duration::min);
    controller.queue.add_within(Job::Rotation(key.into()), pause);
    let time = |at: Timestamp| Time(timing::whole_seconds(at));
    (status.last_rotation, status.expires_at) =
        record.as_ref().map(|record| (time(record.rotated_at), time(record.expires_at))).unzip();
    status.next_attempt = next.map(time);
    let valid: Option<Record> = record.filter(|record| record.expires_at > now);
    let jobs = match &valid {
        Some(record) => after::advance(controller, key, rotation, record, &mut status.completed_jobs).await?,
        None => after::Progress::Done,
    };
    let job_failure = if let after::Progress::Failed(why) = &jobs { Some(why.clone()) } else { None };
    status.last_error = failure.as_ref().map(|failure| failure.message.clone()).or(job_failure);
    let verdict = judge(valid, failure, jobs, spec.suspend);
    Ok(match schedule {
        Err(why) if verdict.ready == Some(true) => {
            Verdict::not_ready("InvalidSchedule", format!("{why}; only the expiry counts"))
        }
        Err(why) => Verdict { message: format!("{}. Also, {why}", verdict.message), ..verdict },
        Ok(_) => verdict,
    })
}

fn judge(valid: Option<Record>, failure: Option<Failure>, jobs: after::Progress, is_suspended: bool) -> Verdict {
    match (valid, failure, jobs) {
        (None, Some(failure), ..) => {
            Verdict::not_ready("NoCredential", format!("no valid credential is known: {}", failure.message))
        }
        _ if is_suspended => Verdict::not_ready("Suspended", "nothing is renewed until spec.suspend is false"),
        (None, ..) => Verdict::not_ready("NoCredential", "another controller was fetching one; waiting for it"),
        (_, Some(failure), ..) => Verdict::not_ready(
            "RotationFailing",
            format!("the stored credential is still valid, but: {}", failure.message),
        ),
        (.., after::Progress::Failed(why)) => Verdict::not_ready("JobFailing", why),
        (.., after::Progress::Running(job)) => {
            Verdict::not_ready("JobRunning", format!("the credential is stored; {job} comes next"))
        }
        (.., after::Progress::Done) => Verdict::ready("Valid", "a valid credential is stored"),
    }
}
