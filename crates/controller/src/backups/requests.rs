//! What one VolumeBackup needs next, and what a namespace's volumes need that wait for a restore. These are pure
//! functions. A backup's id follows from its VolumeBackup's UID, so a step that is repeated takes nothing twice.

use std::sync::Arc;

use api::{
    BackupJob, Explain, Problem,
    backup_job::{self, BackupJobSpec, BackupOrder, Phase, RestoreOrder, Task},
    condition::Verdict,
    local_snapshot::DEFAULT_MAX_PAUSE,
    local_volume::{Filesystem, Source},
    names::DRIVER,
    parameters::Parameters,
    problem::LIMIT_EXCEEDED,
    stored_backup::{MOST_LABELS, StoredBackupSpec, Subject},
    volume_backup::{Unusable, VolumeBackupStatus, reason},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::view::{Job, View, created};
use crate::cluster::BackupRequest;

/// Of one namespace's backups, and of its restores. The rest wait, and cost no object.
pub(super) const MOST_AT_ONCE: usize = 16;
/// Each is an object in etcd, and a line of every listing.
const MOST_OF_A_NAMESPACE: usize = 10_000;
const MOST_OF_A_REPOSITORY: u32 = 50_000;
/// A refusal stands only after this, because a repository, a claim and a backup may be applied together.
const GRACE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug)]
pub(super) enum Action {
    CreateJob(Box<BackupJob>),
    DeleteJob(Arc<Job>),
    /// Mark the StoredBackup of this name.
    Erase(String),
}

pub(super) struct Plan {
    pub(super) actions: Vec<Action>,
    /// Without its conditions.
    pub(super) status: VolumeBackupStatus,
    pub(super) verdict: Verdict,
}

enum Obstacle {
    /// It passes by itself.
    Wait(String),
    Refuse(Problem),
}

pub(super) fn plan(view: &View, request: &BackupRequest, now: Timestamp) -> Plan {
    let job = view.cluster.backups.jobs.get(&backup_job::name_for_backup(&request.backup_id()));
    let job = job.filter(|_| request.spec.claim_name.is_some());
    let stored = request.status.clone().unwrap_or_default();
    let claim_name = request.spec.claim_name.clone().or(stored.claim_name.clone());
    let status = VolumeBackupStatus { conditions: Vec::new(), progress: None, claim_name, ..stored };
    let mut plan = Plan { actions: Vec::new(), status, verdict: Problem::new(reason::WAITING, "").into() };
    let is_at_work = request.is_under_way() && job.as_ref().is_some_and(|job| job.phase() == Phase::Running);

    match view.cluster.resolve_backup(request) {
        // Its helper lists the backup a moment before it says what it has read.
        Ok(_) if is_at_work => plan.take(view, request, job.clone(), now),
        Ok(backup) => plan.describe(view, request, &backup, job.as_deref()),
        Err(_) if request.is_under_way() => plan.take(view, request, job.clone(), now),
        Err(Unusable::Failed(problem)) => plan.verdict = problem.into(),
        Err(Unusable::Erased) => plan.verdict = Problem::new(reason::ERASED, "the backup has been erased").into(),
        Err(Unusable::NotReady) => plan.wait("waiting for the repository to be listed".into()),
        Err(other) => {
            let problem = Problem { cause: format!("the backup {other}"), ..other.problem(reason::UNAVAILABLE) };
            plan.verdict = request.failure().unwrap_or(problem).into();
        }
    }
    // The job is all that knows how it ended, until the VolumeBackup says so.
    let is_told = |job: &Arc<Job>| match request.phase() {
        Phase::Succeeded => {
            job.phase().has_ended()
                && request.status.as_ref().is_some_and(|status| status.statistics == plan.status.statistics)
        }
        phase => phase == Phase::Failed,
    };
    let finished = job.filter(is_told);
    plan.actions.extend(finished.map(Action::DeleteJob));
    plan
}

impl Plan {
    fn wait(&mut self, message: String) {
        self.verdict = Problem::new(reason::WAITING, message).into();
    }

    fn fail(&mut self, problem: Problem) {
        self.status.phase = Phase::Failed;
        self.verdict = problem.into();
    }

    fn describe(&mut self, view: &View, request: &BackupRequest, backup: &StoredBackupSpec, job: Option<&Job>) {
        let StoredBackupSpec { repository, subject, contents, .. } = backup;
        self.status.phase = Phase::Succeeded;
        self.status.backup_id = Some(subject.id.clone());
        self.status.claim_name = Some(subject.claim_name.clone());
        self.status.time = Some(contents.time.clone());
        self.status.size = Some(contents.size);
        self.status.statistics = job.and_then(|job| job.status.as_ref()?.statistics).or(self.status.statistics);
        self.verdict = Verdict::ready(reason::AVAILABLE, format!("the backup is in repository {repository}"));
        if !request.spec.erase {
            return;
        }
        let is_writable = view.cluster.backups.repositories.get(repository).is_some_and(|found| !found.spec.read_only);
        if is_writable && view.cluster.id().as_ref() == Some(&subject.cluster) {
            self.actions.push(Action::Erase(request.stored_name()));
        } else {
            let cause = "the backup is not erased, because another cluster has made it or the repository is readOnly";
            let cure = "have an administrator run `mountwright backups erase`";
            self.verdict = Problem::new(reason::REFUSED, cause).with_cure(cure).into();
        }
    }

    fn take(&mut self, view: &View, request: &BackupRequest, job: Option<Arc<Job>>, now: Timestamp) {
        if request.spec.erase {
            return self.fail(Problem::new(reason::ERASED, "it was to be erased before it was taken"));
        }
        let Some(job) = job else {
            self.status.phase = Phase::Pending;
            return match order(view, request).and_then(|order| admit(view, request).map(|()| order)) {
                Ok(order) => {
                    let spec = BackupJobSpec::plain(&request.spec.repository, Task::Backup);
                    let name = backup_job::name_for_backup(&order.subject.id);
                    let job = BackupJob::labelled(&name, BackupJobSpec { backup: Some(order), ..spec });
                    self.actions.push(Action::CreateJob(job.into()));
                    self.wait("waiting for its turn".into());
                }
                Err(Obstacle::Wait(message)) => self.wait(message),
                Err(Obstacle::Refuse(problem)) if now.duration_since(created(&**request)) < GRACE => {
                    self.verdict = problem.with_reason(reason::WAITING).into();
                }
                Err(Obstacle::Refuse(problem)) => self.fail(problem),
            };
        };
        self.status.progress = job.progress();
        self.verdict = job.latest_word().into();
        match job.phase() {
            Phase::Failed => self.status.phase = Phase::Failed,
            Phase::Running => self.status.phase = Phase::Running,
            // Its StoredBackup is about to reach the cache, unless the repository has been taken away meanwhile.
            Phase::Succeeded => {
                let ended = job.status.as_ref().and_then(|status| status.end_time.as_ref());
                let is_overdue = ended.is_some_and(|ended| now.duration_since(ended.0) > GRACE);
                self.status.phase = if is_overdue { Phase::Succeeded } else { Phase::Running };
                self.wait("waiting for the repository to list it".into());
            }
            // Its claim may have got another volume while it waited.
            Phase::Pending => {
                self.status.phase = Phase::Pending;
                let volume = order(view, request).ok().map(|order| order.volume.id);
                if volume != job.spec.backup.as_ref().map(|order| order.volume.id.clone()) {
                    self.actions.push(Action::DeleteJob(job));
                }
            }
        }
    }
}

fn refuse(cause: String, cure: &str) -> Obstacle {
    Obstacle::Refuse(Problem::new(reason::REFUSED, cause).with_cure(cure))
}

/// What is to be backed up, if the namespace may use the repository.
fn order(view: &View, request: &BackupRequest) -> Result<BackupOrder, Obstacle> {
    let cluster = &view.cluster;
    let namespace = request.namespace().unwrap_or_default();
    let not_cached = || Obstacle::Wait("it is being checked".into());
    let labels = &cluster.namespaces.get(&namespace).ok_or_else(not_cached)?.labels;
    let repository = cluster.backups.repositories.get(&request.spec.repository);
    let unusable =
        |why: Unusable| Obstacle::Refuse(Problem { cause: format!("it {why}"), ..why.problem(reason::REFUSED) });
    let repository = request.allowed(repository.as_ref().map(|found| &found.0), labels).map_err(unusable)?;
    let its_name = format!("BackupRepository {}", repository.name_any());
    if repository.spec.read_only {
        return Err(refuse(format!("{its_name} is readOnly"), "use another"));
    }
    // One that has worked is tried, whatever its status says. The job then tells what is wrong now.
    if !repository.has_been_seen() {
        let waiting = || Obstacle::Wait(format!("waiting for {its_name} to be opened"));
        return Err(repository.fault().map_or_else(waiting, |fault| Obstacle::Refuse(fault.context(&its_name))));
    }

    let name = request.spec.claim_name.clone().unwrap_or_default();
    let claim = cluster.claims.get(&format!("{namespace}/{name}"));
    let claim =
        claim.ok_or_else(|| refuse(format!("claim {name} does not exist"), "name a claim of this namespace"))?;
    if cluster.is_switching(&claim) {
        return Err(Obstacle::Wait(format!("waiting for claim {name} to get its new volume")));
    }
    let bound = cluster.volume_of(&claim);
    let bound = bound.ok_or_else(|| refuse(format!("claim {name} is not bound"), "try again when it is"))?;
    let not_local = || {
        // A remote volume, or one of local-lvm-provisioner, cannot be imported.
        let is_ours = bound.driver.as_deref() == Some(DRIVER) || view.volumes.get(&bound.name).is_some();
        let cure =
            if is_ours { "copy its files to a new local claim, from a pod that has both" } else { "import it first" };
        refuse(format!("claim {name} is not on a local volume of Mountwright's"), cure)
    };
    let volume = view.volumes.get(&bound.local.as_ref().ok_or_else(not_local)?.id);
    let volume = volume.filter(|volume| volume.is_committed).ok_or_else(not_cached)?;
    if claim.labels.len() > MOST_LABELS {
        let cause = format!("claim {name} has {} labels, and the limit is {MOST_LABELS}", claim.labels.len());
        return Err(Obstacle::Refuse(Problem::new(LIMIT_EXCEEDED, cause).with_cure("remove some")));
    }

    let class = bound.class.clone().unwrap_or_default();
    let parameters = cluster.classes.get(&class).and_then(|class| Parameters::parse(&class.parameters).ok());
    let run = request.run();
    Ok(BackupOrder {
        volume: Source {
            id: volume.id.clone(),
            location: volume.location.clone(),
            filesystem: if bound.is_block { Filesystem::Raw } else { volume.filesystem },
            max_pause_seconds: parameters.map_or(DEFAULT_MAX_PAUSE, |parameters| parameters.max_pause).as_secs() as u32,
        },
        subject: Subject {
            id: request.backup_id(),
            cluster: cluster.id().ok_or_else(not_cached)?,
            namespace,
            backup_name: request.name_any(),
            claim_name: name,
            claim_uid: claim.revision.uid.clone(),
            labels: claim.labels.clone(),
            storage_class_name: class,
            access_modes: claim.access_modes.clone(),
            requested: claim.requested,
            node: volume.node.clone(),
            schedule: run.map(|(schedule, _)| schedule.clone()),
            run: run.map(|(_, time)| Time(time)),
        },
    })
}

fn admit(view: &View, request: &BackupRequest) -> Result<(), Obstacle> {
    let namespace = request.namespace().unwrap_or_default();
    let jobs = view.jobs_by_namespace.get(&namespace);
    if !view.is_next(request) || jobs.iter().filter(|job| job.spec.task == Task::Backup).count() >= MOST_AT_ONCE {
        return Err(Obstacle::Wait(format!("{MOST_AT_ONCE} backups of the namespace are under way")));
    }
    let repository = &request.spec.repository;
    let too_many =
        |cause| Obstacle::Refuse(Problem::new(LIMIT_EXCEEDED, cause).with_cure("erase some, or use another"));
    if view.stored_by_tenant.first(&(repository.clone(), namespace), MOST_OF_A_NAMESPACE).len() == MOST_OF_A_NAMESPACE {
        return Err(too_many(format!(
            "the repository has {MOST_OF_A_NAMESPACE} backups of the namespace, which is the limit"
        )));
    }
    let held = view.cluster.backups.repositories.get(repository).and_then(|found| Some(found.status.as_ref()?.backups));
    if held >= Some(MOST_OF_A_REPOSITORY) {
        return Err(too_many(format!("the repository has {MOST_OF_A_REPOSITORY} backups, which is the limit")));
    }
    Ok(())
}

/// The jobs of a namespace that nothing wants any more, and those that its volumes wait for.
pub(super) fn plan_namespace(view: &View, namespace: &String) -> Vec<Action> {
    let is_wanted = |job: &Arc<Job>| match (&job.spec.backup, &job.spec.restore) {
        (Some(BackupOrder { subject, .. }), _) => {
            let request = view.cluster.backups.requests.get(&format!("{namespace}/{}", subject.backup_name));
            request.is_some_and(|request| request.backup_id() == subject.id)
        }
        (_, order) => {
            let volume = order.as_ref().and_then(|order| view.volumes.get(&order.volume_id));
            volume.is_some_and(|volume| volume.awaited.as_ref().is_some_and(|(_, name)| *name == job.name_any()))
        }
    };
    let (wanted, unwanted): (Vec<_>, Vec<_>) = view.jobs_by_namespace.get(namespace).into_iter().partition(is_wanted);
    let mut actions = Vec::from_iter(unwanted.into_iter().map(Action::DeleteJob));
    let restores = Vec::from_iter(wanted.iter().filter(|job| job.spec.task == Task::Restore).map(|job| job.name_any()));
    let jobs = view.unfilled.first(namespace, 2 * MOST_AT_ONCE).into_iter().filter_map(|volume| {
        let (backup, name) = volume.awaited.as_ref().filter(|(_, name)| !restores.contains(name))?;
        let (volume_id, node) = (volume.id.clone(), volume.node.clone());
        let order = RestoreOrder { volume_id, node, namespace: namespace.clone(), backup_id: backup.id.clone() };
        let spec = BackupJobSpec { restore: Some(order), ..BackupJobSpec::plain(&backup.repository, Task::Restore) };
        Some(Action::CreateJob(BackupJob::labelled(name, spec).into()))
    });
    actions.extend(jobs.take(MOST_AT_ONCE.saturating_sub(restores.len())));
    actions
}
