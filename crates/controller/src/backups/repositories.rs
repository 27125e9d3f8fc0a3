//! What one repository needs next: a listing, a removal, a prune or a check. This is a pure function. Each job's outcome
//! is copied into the repository's status before the job is deleted, so the status alone says what is due.

use std::{sync::Arc, time::Duration};

use api::{
    BackupJob, BackupRepository, Problem,
    backup_job::{BackupJobSpec, Phase, Task, reason},
    backup_repository::{BackupRepositoryStatus, Damage, Outcome, Part},
    condition::Verdict,
    names::digest,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::view::{Job, View, created};
use crate::cron;

/// Only another cluster's work, or a person's, changes a repository behind our back.
const LIST_INTERVAL: SignedDuration = SignedDuration::from_hours(1);
const LIST_RETRY: SignedDuration = SignedDuration::from_secs(60);
const MAINTENANCE_RETRY: SignedDuration = SignedDuration::from_mins(10);
/// A backup that has failed leaves data which its successor need not upload again. So that is pruned only this seldom.
const LONGEST_WITHOUT_A_PRUNE: SignedDuration = SignedDuration::from_hours(7 * 24);
/// The command line reads an outcome from the job itself.
const LINGER: SignedDuration = SignedDuration::from_secs(30);
/// Nothing that is due above needs to be more punctual.
pub(super) const LOOK_AGAIN: Duration = Duration::from_secs(10);

pub(super) struct Plan {
    pub(super) create: Vec<BackupJob>,
    pub(super) delete: Vec<Arc<Job>>,
    /// Without its conditions.
    pub(super) status: BackupRepositoryStatus,
    pub(super) verdict: Verdict,
    pub(super) failed_maintenance: Option<Problem>,
}

pub(super) fn plan(view: &View, repository: &BackupRepository, now: Timestamp) -> Plan {
    let name = repository.name_any();
    let mut jobs = view.jobs_by_repository.get(&name);
    // Those of an earlier object of this name say nothing of this one.
    jobs.retain(|job| job.spec.place().is_none() && created(&job.0) >= created(repository));
    jobs.sort_by_key(|job| (ended(job), created(&job.0)));
    let mut status = BackupRepositoryStatus { conditions: Vec::new(), ..repository.status.clone().unwrap_or_default() };
    jobs.iter().for_each(|job| note_outcome(&mut status, repository, job));
    let to_erase = view.to_erase_by_repository.get(&name).len();
    status.backups = view.stored_by_repository.get(&name).len().saturating_sub(to_erase) as u32;

    let settings = view.secret_version(repository).and_then(|secret| Ok((secret, check_schedule(repository)?)));
    let mut due = Vec::new();
    if let Ok((secret, schedule)) = &settings {
        let is_idle = |is_exclusive| {
            jobs.iter().all(|job| job.phase().has_ended() || job.spec.task.is_exclusive() != is_exclusive)
        };
        let last = Last { repository, status: &status, now };
        due.extend((is_idle(false) && last.is_list_due(secret)).then_some(Task::List));
        due.extend(last.maintenance(schedule, to_erase > 0).filter(|_| is_idle(true)));
    }
    let has_lingered = |job: &Arc<Job>| ended(job).is_some_and(|ended| now.duration_since(ended) > LINGER);
    let failures =
        [("removing backups", &status.last_forget), ("pruning", &status.last_prune), ("the check", &status.last_check)];
    let failure = |(what, outcome): (&str, &Option<Outcome>)| {
        let problem = Problem::from(outcome.clone()?.failure?);
        (problem.reason != reason::DAMAGED).then(|| problem.context(format!("{what} has failed")))
    };
    let failed_maintenance = failures.into_iter().find_map(failure);
    Plan {
        create: due.into_iter().map(|task| new_job(repository, &status, task)).collect(),
        delete: view
            .jobs_by_repository
            .get(&name)
            .into_iter()
            .filter(|job| job.spec.place().is_none() && has_lingered(job))
            .collect(),
        verdict: settings.map_or_else(Verdict::from, |_| judge(repository, &status)),
        failed_maintenance,
        status,
    }
}

fn ended(job: &BackupJob) -> Option<Timestamp> {
    Some(job.status.as_ref().filter(|status| status.phase.has_ended())?.end_time.as_ref()?.0)
}

fn check_schedule(repository: &BackupRepository) -> Result<croner::Cron, Problem> {
    let invalid = |error: cron::InvalidSchedule| Problem::new(reason::INVALID_SETTINGS, error.to_string());
    cron::parse_schedule(repository.spec.check_schedule.trim())
        .map_err(|error| invalid(error).with_cure("correct checkSchedule"))
}

fn note_outcome(status: &mut BackupRepositoryStatus, repository: &BackupRepository, job: &BackupJob) {
    let (Some(end), Some(of_job)) = (ended(job), &job.status) else { return };
    let failure = job.problem().filter(|_| of_job.phase == Phase::Failed);
    let outcome = Outcome {
        time: Time(created(job)),
        end_time: Time(end),
        generation: of_job.generation.or(repository.metadata.generation).unwrap_or_default(),
        secret_version: of_job.secret_version.clone().unwrap_or_default(),
        failure: failure.clone().map(Into::into),
    };
    let last = match job.spec.task {
        Task::List => &mut status.last_list,
        Task::Forget => &mut status.last_forget,
        Task::Prune => &mut status.last_prune,
        Task::Check => &mut status.last_check,
        Task::Backup | Task::Restore => return,
    };
    if last.as_ref().is_some_and(|last| last.time.0 > outcome.time.0) {
        return;
    }
    let is_current = Some(outcome.generation) == repository.metadata.generation;
    *last = Some(outcome);
    let part = job.spec.part.unwrap_or(Part::ALL);
    match (job.spec.task, failure) {
        (Task::List, None) if is_current => status.seen_at = Some(repository.place_digest()),
        // A prune begins with a removal.
        (Task::Prune, None) => {
            drop(status.last_forget.take_if(|forget| forget.failure.is_some() && forget.end_time.0 <= end))
        }
        (Task::Check, None) => {
            status.checked_part = Some(part);
            status.damage.take_if(|damage| part == damage.part || part == Part::ALL);
        }
        (Task::Check, Some(problem)) if problem.reason == reason::DAMAGED => {
            status.damage = Some(Damage { part, failure: problem.into() });
        }
        _ => {}
    }
}

/// When each thing was last done.
struct Last<'a> {
    repository: &'a BackupRepository,
    status: &'a BackupRepositoryStatus,
    now: Timestamp,
}

impl Last<'_> {
    fn since(&self, outcome: &Outcome) -> SignedDuration {
        self.now.duration_since(outcome.end_time.0)
    }

    fn is_list_due(&self, secret_version: &str) -> bool {
        let Some(last) = &self.status.last_list else { return true };
        let has_new_settings =
            Some(last.generation) != self.repository.metadata.generation || last.secret_version != secret_version;
        has_new_settings || self.since(last) >= if last.failure.is_some() { LIST_RETRY } else { LIST_INTERVAL }
    }

    /// For work that has failed: whether it is time to try again.
    fn is_retry_due(&self, outcome: &Option<Outcome>) -> Option<bool> {
        let failed =
            outcome.as_ref().filter(|last| last.failure.as_ref().is_some_and(|why| why.reason != reason::DAMAGED))?;
        Some(self.since(failed) >= MAINTENANCE_RETRY || Some(failed.generation) != self.repository.metadata.generation)
    }

    fn maintenance(&self, schedule: &croner::Cron, has_some_to_erase: bool) -> Option<Task> {
        let Self { repository, status, now } = *self;
        let works = repository.has_been_seen() && status.last_list.as_ref().is_some_and(|last| last.failure.is_none());
        if !works || repository.spec.read_only {
            return None;
        }
        let time_of = |outcome: &Option<Outcome>| outcome.as_ref().map(|last| last.time.0);
        let checked = time_of(&status.last_check).unwrap_or(created(repository));
        // The damage may have stayed behind at another location.
        let has_changed =
            status.last_check.as_ref().is_some_and(|last| Some(last.generation) != repository.metadata.generation);
        let is_check_due =
            cron::latest(schedule, now).is_some_and(|due| due > checked) || (has_changed && status.damage.is_some());

        let interval = SignedDuration::try_from(repository.spec.prune_interval()).unwrap_or(SignedDuration::MAX);
        let pruned = time_of(&status.last_prune);
        let has_garbage = has_some_to_erase
            || time_of(&status.last_forget) > pruned
            || now.duration_since(pruned.unwrap_or(created(repository))) >= LONGEST_WITHOUT_A_PRUNE;
        let is_prune_due = has_garbage && pruned.is_none_or(|pruned| now.duration_since(pruned) >= interval);

        // The backups that retention has given up may be the only sound ones.
        let may_remove = status.damage.is_none();
        let candidates = [
            (Task::Check, true, &status.last_check, is_check_due),
            (Task::Prune, may_remove, &status.last_prune, is_prune_due),
            (Task::Forget, may_remove && has_some_to_erase, &status.last_forget, true),
        ];
        let is_due = |(_, is_allowed, last, is_due): &(Task, bool, &Option<Outcome>, bool)| {
            *is_allowed && self.is_retry_due(last).unwrap_or(*is_due)
        };
        // The one that has waited longest, so that frequent checks and frequent prunes take turns.
        candidates
            .into_iter()
            .filter(is_due)
            .min_by_key(|(task, _, last, _)| (*task == Task::Forget, time_of(last)))
            .map(|(task, ..)| task)
    }
}

/// A cache that is behind leads to the same name again, so it cannot cause a second job.
fn new_job(repository: &BackupRepository, status: &BackupRepositoryStatus, task: Task) -> BackupJob {
    let last = match task {
        Task::List => json!(status.last_list),
        _ => json!([status.last_forget, status.last_prune, status.last_check]),
    };
    let name = format!("{}-{}", task.name(), digest(&json!([repository.uid(), last]).to_string()));
    let of = repository.spec.check_parts;
    let number = status.checked_part.filter(|last| last.of == of).map_or(1, |last| last.number % of + 1);
    let part = status.damage.as_ref().map_or(Part { number, of }, |damage| damage.part);
    let spec = BackupJobSpec::plain(&repository.name_any(), task);
    BackupJob::labelled(&name, BackupJobSpec { part: (task == Task::Check).then_some(part), ..spec })
}

fn judge(repository: &BackupRepository, status: &BackupRepositoryStatus) -> Verdict {
    let last = status.last_list.as_ref().filter(|last| Some(last.generation) == repository.metadata.generation);
    let damage = status.damage.as_ref().map(|damage| &damage.failure);
    match last.map(|last| last.failure.as_ref().or(damage)) {
        None => Verdict::unchecked("Opening", "it is being opened and listed"),
        Some(Some(failure)) => Problem::from(failure.clone()).into(),
        Some(None) => Verdict::ready("Available", "it was listed without a fault"),
    }
}
