//! Which BackupJobs run, and what becomes of their helper pods. This is a pure function over all jobs, because a node's
//! turns are shared by all repositories. A job's status says that it has its turn, and its pod follows from that.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use api::{
    BackupRepository, Explain, NodeName, Problem,
    backup_job::{BackupJobStatus, Phase, Task, reason},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use runtime::client::Revision;

use super::{
    pod,
    view::{Job, JobPod, PodState, View, created},
};
use crate::cluster::Outage;

/// Of any job but a restore, which is tried until it is cancelled.
const MOST_ATTEMPTS: u32 = 6;
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_secs(60);
/// A pod that takes longer to start says why, and after the second time its job fails.
const SLOW_START: SignedDuration = SignedDuration::from_secs(20);
const NO_START: SignedDuration = SignedDuration::from_mins(10);
/// The helper keeps the timeout itself, and knows more of the cause.
const AFTER_THE_HELPER: SignedDuration = SignedDuration::from_secs(60);
/// Maintenance waits for a moment with no backup. After this long, new backups wait for it.
const OVERDUE: SignedDuration = SignedDuration::from_hours(6);
const FOR_MAINTENANCE: &str = "waiting for the repository to be pruned or checked";

#[derive(Debug)]
pub(super) enum Action {
    /// Write this status, with this problem as its condition, unless the job has changed.
    Report(Arc<Job>, Box<BackupJobStatus>, Problem),
    CreatePod(Arc<Job>),
    DeletePod(Revision),
    /// Any change to a pod makes kubelet renew its Secret's files, which can otherwise take over a minute.
    AnnounceSecret {
        pod: String,
        version: String,
    },
}

/// A job that has not ended, and can run as far as its settings go.
struct Open {
    job: Arc<Job>,
    status: BackupJobStatus,
    repository: Arc<runtime::cache::Whole<BackupRepository>>,
    secret_version: String,
}

/// `refusals` says why the API server has refused a job's pod.
pub(super) fn plan(view: &View, refusals: &HashMap<String, String>, now: Timestamp) -> Vec<Action> {
    let mut plan = Plan { view, now, actions: Vec::new(), turns: Turns::default() };
    let mut wanted_pods = HashSet::new();
    let mut waiting = Vec::new();
    for job in view.cluster.backups.jobs.all().into_iter().filter(|job| !job.phase().has_ended()) {
        let open = match open(view, &job) {
            Ok(open) => open,
            Err(problem) => {
                plan.give_up(&job, problem);
                continue;
            }
        };
        if open.status.phase == Phase::Pending {
            // A killed attempt has left its lock, which only the next one can clear.
            if job.spec.task.is_exclusive() && open.status.attempts > 0 {
                plan.turns.take(&job);
            } else if job.spec.task == Task::Backup && open.status.attempts > 0 {
                plan.turns.locks.entry(job.spec.repository.clone()).or_default();
            }
            waiting.push(open);
            continue;
        }
        let name = pod::name(&job, open.status.attempts);
        plan.turns.take(&job);
        plan.follow(&open, view.pods.get(&format!("{}/{name}", view.config.namespace)), refusals.get(&job.name_any()));
        wanted_pods.insert(name);
    }
    plan.give_turns(waiting);
    let unwanted =
        view.pods.all().into_iter().filter(|pod| !pod.terminating && !wanted_pods.contains(&pod.revision.name));
    plan.actions.extend(unwanted.map(|pod| Action::DeletePod(pod.revision.clone())));
    plan.actions
}

/// The node on which it must run.
pub(super) fn node_of(job: &Job) -> Option<&NodeName> {
    job.spec.place().map(|(node, _)| node).or(job.status.as_ref()?.node.as_ref())
}

fn open(view: &View, job: &Arc<Job>) -> Result<Open, Problem> {
    let name = &job.spec.repository;
    let missing = || Problem::new(reason::NO_REPOSITORY, format!("BackupRepository {name} does not exist"));
    let repository = view.cluster.backups.repositories.get(name).ok_or_else(missing)?;
    // A helper waits for an agent that restarts.
    let outage = node_of(job).and_then(|node| Some((node, view.cluster.outage(node)?)));
    if let Some((node, outage)) = outage.filter(|(_, outage)| *outage != Outage::AgentStopped) {
        return Err(outage.problem(reason::HELPER_FAILED).context(format!("node {node}")));
    }
    let secret_version = view.secret_version(&repository)?;
    Ok(Open { job: job.clone(), status: job.status.clone().unwrap_or_default(), repository, secret_version })
}

/// What the jobs that run have taken.
#[derive(Default)]
struct Turns {
    of_node: HashMap<(NodeName, Task), usize>,
    of_tenant: HashMap<(NodeName, Task, String), usize>,
    volumes: HashSet<String>,
    /// The repositories on which a job has a lock, and whether it is exclusive.
    locks: HashMap<String, bool>,
    listed: HashSet<String>,
    restored_from: HashSet<String>,
}

impl Turns {
    fn take(&mut self, job: &Job) {
        let repository = job.spec.repository.clone();
        if job.spec.task == Task::List {
            self.listed.insert(repository);
            return;
        }
        self.restored_from.extend((job.spec.task == Task::Restore).then(|| repository.clone()));
        *self.locks.entry(repository).or_default() |= job.spec.task.is_exclusive();
        self.volumes.extend(job.spec.backup.as_ref().map(|order| order.volume.id.clone()));
        if let Some((node, namespace)) = job.spec.place() {
            *self.of_node.entry((node.clone(), job.spec.task)).or_default() += 1;
            *self.of_tenant.entry((node.clone(), job.spec.task, namespace.clone())).or_default() += 1;
        }
    }

    /// What the job must wait for.
    fn obstacle(&self, job: &Job, per_node: usize) -> Option<String> {
        let spec = &job.spec;
        let lock = self.locks.get(&spec.repository);
        let Some((node, _)) = spec.place() else {
            let is_busy = if spec.task == Task::List { self.listed.contains(&spec.repository) } else { lock.is_some() };
            let has_kept_its_turn =
                spec.task.is_exclusive() && job.status.as_ref().is_some_and(|status| status.attempts > 0);
            return (is_busy && !has_kept_its_turn).then(|| "waiting for other work on the repository to end".into());
        };
        if lock == Some(&true) {
            Some(FOR_MAINTENANCE.into())
        } else if spec.backup.as_ref().is_some_and(|order| self.volumes.contains(&order.volume.id)) {
            Some("waiting for another backup of the claim".into())
        } else if self.of_node.get(&(node.clone(), spec.task)).is_some_and(|running| *running >= per_node) {
            Some(format!("waiting for its turn on node {node}, which runs {per_node} at once"))
        } else {
            None
        }
    }

    fn of_its_tenant(&self, job: &Job) -> usize {
        let place = job.spec.place().map(|(node, namespace)| (node.clone(), job.spec.task, namespace.clone()));
        place.and_then(|place| self.of_tenant.get(&place).copied()).unwrap_or_default()
    }
}

struct Plan<'a> {
    view: &'a View,
    now: Timestamp,
    actions: Vec<Action>,
    turns: Turns,
}

impl Plan<'_> {
    fn report(&mut self, job: &Arc<Job>, status: BackupJobStatus, problem: Problem) {
        let is_said = api::condition::ready(job.conditions()).is_some_and(|ready| ready.to_problem() == problem);
        if !is_said || job.status.as_ref() != Some(&status) {
            self.actions.push(Action::Report(job.clone(), status.into(), problem));
        }
    }

    /// A restore only goes back to waiting.
    fn give_up(&mut self, job: &Arc<Job>, problem: Problem) {
        let mut status = job.status.clone().unwrap_or_default();
        if job.spec.task == Task::Restore {
            status.phase = Phase::Pending;
        } else {
            status.phase = Phase::Failed;
            status.end_time = Some(Time(self.now));
        }
        self.report(job, status, problem);
    }

    fn since(&self, time: &Option<Time>) -> SignedDuration {
        time.as_ref().map_or(SignedDuration::MAX, |time| self.now.duration_since(time.0))
    }

    fn follow(&mut self, open: &Open, pod: Option<Arc<JobPod>>, refusal: Option<&String>) {
        let Open { job, status, repository, secret_version } = open;
        let timeout = repository.spec.timeout();
        let is_out_of_time = (self.since(&status.start_time) - AFTER_THE_HELPER)
            .try_into()
            .is_ok_and(|time: std::time::Duration| time > timeout);
        if is_out_of_time && job.spec.task != Task::Restore {
            let problem = Problem::new(reason::TOO_SLOW, format!("it has not ended within {timeout:?}"));
            return self.give_up(job, problem.with_cure("check the store's speed, or raise the repository's timeout"));
        }
        let Some(pod) = pod else {
            self.actions.push(Action::CreatePod(job.clone()));
            return refusal.into_iter().for_each(|words| self.await_start(open, Some(words)));
        };
        match &pod.state {
            PodState::Starting(words) => self.await_start(open, words.as_ref()),
            PodState::Running if pod.secret_version.as_ref() == Some(secret_version) => {}
            PodState::Running => self
                .actions
                .push(Action::AnnounceSecret { pod: pod.revision.name.clone(), version: secret_version.clone() }),
            PodState::Ended { words, ran_out_of_memory } => {
                let problem = if *ran_out_of_memory {
                    Problem::new(reason::HELPER_FAILED, "restic has run out of memory")
                        .with_cure("raise the chart's backups.resources.limits.memory")
                } else {
                    job.problem().unwrap_or_else(|| {
                        Problem::new(reason::HELPER_FAILED, format!("its helper pod has ended: {words}"))
                    })
                };
                if status.attempts >= MOST_ATTEMPTS && job.spec.task != Task::Restore {
                    return self.give_up(job, problem.context(format!("{MOST_ATTEMPTS} attempts have failed")));
                }
                let attempt_time = Some(Time(self.now));
                self.report(job, BackupJobStatus { phase: Phase::Pending, attempt_time, ..status.clone() }, problem);
            }
        }
    }

    fn await_start(&mut self, Open { job, status, .. }: &Open, words: Option<&String>) {
        let waited = self.since(&status.attempt_time);
        let name = pod::name(job, status.attempts);
        let cause =
            format!("helper pod {name} has not started{}", words.map(|words| format!(": {words}")).unwrap_or_default());
        let cure = format!("see the Events of namespace {}", self.view.config.namespace);
        let problem = Problem::new(reason::HELPER_FAILED, cause).with_cure(cure);
        if waited > NO_START {
            self.give_up(job, problem);
        } else if waited > SLOW_START {
            self.report(job, status.clone(), problem);
        }
    }

    /// Restores go first. On a node, a namespace that has fewer jobs running goes before one that has more.
    fn give_turns(&mut self, mut waiting: Vec<Open>) {
        waiting.retain(|Open { status, .. }| {
            let backoff = SignedDuration::from_secs((1 << status.attempts.clamp(1, 10)) - 2).min(LONGEST_BACKOFF);
            self.since(&status.attempt_time) >= backoff || backoff.is_zero()
        });
        waiting.sort_by_cached_key(|open| (self.class_of(&open.job), created(&open.job.0), open.job.name_any()));
        let mut holding_back = HashSet::new();
        let per_node = self.view.config.backups.per_node;
        let mut rest = waiting.into_iter().peekable();
        while let Some(class) = rest.peek().map(|open| self.class_of(&open.job)) {
            let mut left =
                Vec::from_iter(std::iter::from_fn(|| rest.next_if(|open| self.class_of(&open.job) == class)));
            for most_running in 0..per_node {
                for open in std::mem::take(&mut left) {
                    let is_next = self.turns.of_its_tenant(&open.job) <= most_running;
                    if is_next && self.obstacle(&open.job, &holding_back).is_none() {
                        self.begin_attempt(open);
                    } else {
                        left.push(open);
                    }
                }
            }
            for Open { job, status, .. } in left {
                let obstacle = self.obstacle(&job, &holding_back).unwrap_or_default();
                // A restore has no time limit, so one tenant's could stop everyone's backups.
                let is_next = self.is_overdue(&job) && !self.turns.restored_from.contains(&job.spec.repository);
                holding_back.extend(is_next.then(|| job.spec.repository.clone()));
                self.report(&job, status, job.problem().unwrap_or_else(|| Problem::new(reason::WAITING, obstacle)));
            }
        }
    }

    /// `holding_back` has the repositories whose maintenance is overdue.
    fn obstacle(&self, job: &Job, holding_back: &HashSet<String>) -> Option<String> {
        let is_new = job.status.as_ref().is_none_or(|status| status.attempts == 0);
        if job.spec.task == Task::Backup && is_new && holding_back.contains(&job.spec.repository) {
            return Some(FOR_MAINTENANCE.into());
        }
        self.turns.obstacle(job, self.view.config.backups.per_node)
    }

    fn begin_attempt(&mut self, Open { job, status, repository, secret_version }: Open) {
        self.turns.take(&job);
        let status = BackupJobStatus {
            phase: Phase::Running,
            attempts: status.attempts + 1,
            start_time: status.start_time.clone().or(Some(Time(self.now))),
            attempt_time: Some(Time(self.now)),
            generation: repository.metadata.generation,
            secret_version: Some(secret_version),
            ..status
        };
        self.report(&job, status, Problem::new(reason::WORKING, "its helper pod is starting"));
    }

    fn is_overdue(&self, job: &Job) -> bool {
        job.spec.task.is_exclusive() && self.now.duration_since(created(&job.0)) > OVERDUE
    }

    fn class_of(&self, job: &Job) -> u8 {
        match job.spec.task {
            Task::Restore | Task::List => 0,
            _ if self.is_overdue(job) => 1,
            Task::Backup => 2,
            _ => 3,
        }
    }
}
