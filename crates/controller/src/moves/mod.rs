//! VolumeMoves and VolumeRestores. `admission` turns a request into a VolumeReplacement, from the `facts` of its
//! namespace. From then on each job will `observe`, `plan` and `apply`, and write the request's `status`.

pub(crate) mod admission;
mod apply;
mod facts;
mod memory;
mod metrics;
mod objects;
mod observe;
mod plan;
mod status;

use std::{sync::Arc, time::Duration};

use api::{
    Problem, VolumeMove, VolumeReplacement, VolumeRestore,
    condition::{self, Verdict},
    volume_move::{
        MoveStatus, Phase, Request, RequestKind,
        reason::{ABANDONED, HELD_UP},
    },
    volume_replacement::RequestRef,
};
use k8s_openapi::{
    api::core::v1::ObjectReference, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{CustomResourceExt, Resource};
use parking_lot::Mutex;
use runtime::{
    ApiError, Cache, Client, Index, Queue, Selection,
    cache::Whole,
    events::{Notice, Recorder},
};

use self::{admission::Obstacle, apply::Setback, facts::NodeRules, memory::Memory, plan::Trouble};
use crate::{
    cluster::{Cluster, Replacement},
    feature::{Feature, Setup},
    metrics::Metric,
    transfers::Transfers,
    volumes::Volumes,
};

/// An admission lists its namespace's pods and claims.
const PARALLEL_JOBS: usize = 8;
/// Of one namespace's volumes. Each takes a pod on two nodes.
const MOST_UNDER_WAY: usize = 16;
/// A refusal stands only after this, because a claim and its move may be applied together.
const GRACE: Duration = Duration::from_secs(2);
/// Two helper pods start, and an agent restarts, well within this.
const PASSING: Duration = Duration::from_secs(30);
/// Nothing tells us when a disruption budget would allow an eviction.
const RETRY: Duration = Duration::from_secs(2);

pub(crate) struct Moves {
    moves: Arc<Cache<Whole<VolumeMove>>>,
    restores: Arc<Cache<Whole<VolumeRestore>>>,
    nodes: Arc<Cache<NodeRules>>,
    by_namespace: Index<String, Replacement>,
    /// By the name of each PersistentVolume.
    by_volume_name: Index<String, Replacement>,
    memory: Mutex<Memory>,
    cluster: Arc<Cluster>,
    volumes: Arc<Volumes>,
    transfers: Arc<Transfers>,
    client: Client,
    events: Arc<Recorder>,
    queue: Queue<RequestRef>,
}

impl Feature for Moves {
    const METRICS: &'static [Metric<Self>] = metrics::METRICS;

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![VolumeMove::crd(), VolumeRestore::crd(), VolumeReplacement::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let replacements = &setup.cluster.clone().replacements.all;
        let moves = Arc::new(Self {
            moves: setup.wiring.cache(Selection::all()),
            restores: setup.wiring.cache(Selection::all()),
            nodes: setup.wiring.cache(Selection::all()),
            by_namespace: replacements.index(|replacement| [replacement.spec.request.namespace.clone()]),
            by_volume_name: replacements
                .index(|one| Vec::from_iter(one.spec.volumes.iter().map(|member| member.volume_name().into()))),
            memory: Mutex::default(),
            cluster: setup.cluster.clone(),
            volumes: setup.feature(),
            transfers: setup.feature(),
            client: setup.client.clone(),
            events: setup.events.clone(),
            queue: Queue::default(),
        });
        moves.listen();
        setup.wiring.jobs(&moves, &moves.queue, PARALLEL_JOBS, Self::reconcile);
        moves
    }
}

impl Moves {
    fn listen(self: &Arc<Self>) {
        let cluster = &self.cluster;
        self.moves.on_change(self, |moves, found| moves.queue.add((&Request::from(found.0.clone())).into()));
        self.restores.on_change(self, |moves, found| moves.queue.add((&Request::from(found.0.clone())).into()));
        cluster.replacements.all.on_change(self, |moves, replacement| {
            moves.memory.lock().forget_admitted(&replacement.spec.request);
            moves.queue.add(replacement.spec.request.clone());
        });
        self.volumes
            .on_local_change(self, |moves, id| moves.wake(moves.cluster.replacements.by_volume.get(&id.to_string())));
        cluster
            .claims
            .on_change(self, |moves, claim| moves.wake(moves.cluster.replacements.by_claim.get(&claim.key())));
        cluster.volumes.on_change(self, |moves, volume| moves.wake(moves.by_volume_name.get(&volume.name)));
        cluster.pods.on_change(self, |moves, pod| {
            pod.claims.iter().for_each(|claim| moves.wake(moves.cluster.replacements.by_claim.get(claim)));
        });
        cluster.on_node_change(self, |moves, _| {
            let mut all = moves.cluster.replacements.all.all();
            all.retain(|replacement| replacement.spec.stage.is_under_way());
            moves.wake(all);
        });
    }

    fn wake(&self, replacements: Vec<Arc<Replacement>>) {
        replacements.iter().for_each(|replacement| self.queue.add(replacement.spec.request.clone()));
    }

    /// `None` once it is deleted.
    fn request(&self, key: &RequestRef) -> Option<Request> {
        let name = format!("{}/{}", key.namespace, key.name);
        let request: Request = match key.kind {
            RequestKind::VolumeMove => self.moves.get(&name)?.0.clone().into(),
            RequestKind::VolumeRestore => self.restores.get(&name)?.0.clone().into(),
        };
        (request.uid() == key.uid && request.metadata.deletion_timestamp.is_none()).then_some(request)
    }

    fn requests(&self) -> Vec<Request> {
        let restores = self.restores.all().into_iter().map(|found| found.0.clone().into());
        self.moves.all().into_iter().map(|found| found.0.clone().into()).chain(restores).collect()
    }

    fn replacements_in(&self, namespace: &str) -> Vec<VolumeReplacement> {
        let mut all = Vec::from_iter(self.by_namespace.get(&namespace.into()).iter().map(|found| found.0.clone()));
        all.extend(self.memory.lock().admitted().filter(|new| new.spec.request.namespace == namespace).cloned());
        all
    }

    async fn reconcile(self: Arc<Self>, key: RequestRef) -> Result<(), ApiError> {
        let request = self.request(&key);
        let name = key.replacement_name();
        // Other features leave its volumes alone only once it is in the cache.
        let is_cached = self.cluster.replacements.all.get(&name).is_some();
        let waits = request.as_ref().is_some_and(|request| !request.status.phase.has_ended());
        let live = if is_cached || waits { self.client.all::<VolumeReplacement>().get(&name).await? } else { None };
        match (live, request) {
            (Some(replacement), request) if is_cached => self.advance(replacement, request).await,
            (None, Some(request)) if waits => self.admit(request).await,
            _ => {
                self.memory.lock().note_trouble(&key, None, None);
                Ok(())
            }
        }
    }

    async fn admit(&self, request: Request) -> Result<(), ApiError> {
        let key = RequestRef::from(&request);
        let mut status = MoveStatus { conditions: Vec::new(), ..request.status.clone() };
        if status.phase != Phase::Pending {
            let problem = Problem::new(ABANDONED, "its VolumeReplacement has been deleted");
            let problem = problem.with_cure("if the claim is not Bound and Ready, run `mountwright recover`");
            return self.report(&request, MoveStatus { phase: Phase::Failed, ..status }, problem.into()).await;
        }
        // Also so that a request which has changed since the cache saw it is not admitted.
        if request.status.conditions.is_empty() {
            let volume = self
                .cluster
                .claims
                .get(&request.claim_key())
                .and_then(|claim| self.cluster.volumes.get(claim.volume_name.as_ref()?));
            status.source_node_name = volume.and_then(|volume| Some(volume.local.as_ref()?.node.clone()));
            return self
                .report(&request, status, Problem::new(Phase::Pending.name(), "it is being checked").into())
                .await;
        }

        let obstacle = match self.try_to_admit(&request).await? {
            Ok(true) => return Ok(()),
            Ok(false) => {
                let verdict = Verdict::ready(Phase::Succeeded.name(), "the claim is there already");
                return self.report(&request, MoveStatus { phase: Phase::Succeeded, ..status }, verdict).await;
            }
            Err(obstacle) => obstacle,
        };
        self.queue.add_within(key.clone(), RETRY);
        let refusal = matches!(obstacle, Obstacle::Refuse(_)).then(|| obstacle.clone().problem());
        let lasted = self.memory.lock().note_trouble(&key, None, refusal.as_ref());
        match obstacle {
            Obstacle::Refuse(_) if lasted < GRACE => Ok(()),
            Obstacle::Refuse(problem) => {
                self.report(&request, MoveStatus { phase: Phase::Failed, ..status }, problem.into()).await
            }
            Obstacle::Wait(problem) => {
                self.report(&request, status, problem.with_reason(Phase::Pending.name()).into()).await
            }
        }
    }

    /// Creates the request's replacement, and returns whether it needs one.
    async fn try_to_admit(&self, request: &Request) -> Result<Result<bool, Obstacle>, ApiError> {
        let key = RequestRef::from(request);
        // This needs no call, so a tenant's thousands of requests cost little.
        let wait_for_its_turn = || {
            let mut under_way = self.replacements_in(request.namespace());
            under_way.retain(|other| other.spec.stage.is_under_way());
            let members = Vec::from_iter(under_way.iter().flat_map(|other| &other.spec.volumes));
            if members.iter().any(|member| member.claim.name == request.claim_name) {
                return Some(Obstacle::wait("waiting for another move or restore of the claim to end"));
            }
            (members.len() >= MOST_UNDER_WAY)
                .then(|| Obstacle::wait(format!("{MOST_UNDER_WAY} volumes of the namespace are being moved")))
        };
        if let Some(obstacle) = wait_for_its_turn() {
            return Ok(Err(obstacle));
        }
        let gathered = self.gather(request).await?;
        let admitted = wait_for_its_turn()
            .map_or_else(|| self.with_facts(request, &gathered, |facts| admission::admit(request, facts)), Err);
        let volumes = match admitted {
            Ok(volumes) if !volumes.is_empty() => volumes,
            other => return Ok(other.map(|_| false)),
        };
        volumes.iter().for_each(|member| self.volumes.reserve(&member.target));
        let replacement = VolumeReplacement::begin(request, volumes);
        self.memory.lock().note_admitted(replacement.clone());
        let created = self.client.all().create(&replacement).await;
        if created.is_err() {
            self.memory.lock().forget_admitted(&key);
        }
        created.map(|_| Ok(true))
    }

    async fn advance(&self, replacement: VolumeReplacement, request: Option<Request>) -> Result<(), ApiError> {
        let key = replacement.spec.request.clone();
        let seen = self.observe(replacement, request).await?;
        let mut plan = plan::plan(&seen);
        let mut failure = None;
        for action in std::mem::take(&mut plan.actions) {
            let problem = match self.apply(&seen, action).await {
                Ok(()) => continue,
                // What has changed queues this job again.
                Err(Setback::Api(error)) if error.is_stale() => return Err(error),
                Err(Setback::Api(error)) => Problem::new(HELD_UP, failure.insert(error).to_string()),
                Err(Setback::HeldUp(problem)) => problem.with_reason(HELD_UP),
            };
            plan.trouble = Some(Trouble { problem, is_passing: false });
            break;
        }

        let trouble = plan.trouble.take();
        let stage = seen.replacement.spec.stage;
        let lasted =
            self.memory.lock().note_trouble(&key, Some(stage), trouble.as_ref().map(|trouble| &trouble.problem));
        let waits_for_others = trouble.is_some() || seen.another_evicts;
        for delay in plan.again_within.into_iter().chain(waits_for_others.then_some(RETRY)) {
            self.queue.add_within(key.clone(), delay);
        }
        let shown = trouble.filter(|trouble| !trouble.is_passing || lasted >= PASSING).map(|trouble| trouble.problem);
        let verdict = match shown {
            Some(problem) if !plan.phase.has_ended() => problem.into(),
            shown => {
                shown.into_iter().for_each(|problem| self.events.record(reference_to(&key), problem));
                status::verdict(&seen, &plan)
            }
        };
        if let Some(request) = &seen.request {
            self.report(request, status::of(&seen, plan.phase, &request.status), verdict.clone()).await?;
        }
        self.report_on_replacement(&seen.replacement, verdict).await?;
        failure.map_or(Ok(()), Err)
    }

    /// Only its end and its troubles are worth a write.
    async fn report_on_replacement(&self, replacement: &VolumeReplacement, verdict: Verdict) -> Result<(), ApiError> {
        let stored = replacement.status.clone().unwrap_or_default().conditions;
        let is_plain = verdict.reason != HELD_UP && replacement.spec.stage.is_under_way();
        let verdict = if is_plain { Problem::new("UnderWay", "it is under way").into() } else { verdict };
        if condition::ready(&stored).is_some_and(|ready| ready.message == verdict.message) {
            return Ok(());
        }
        let conditions = verdict.into_conditions(replacement.metadata.generation, &stored);
        let status = serde_json::json!({"conditions": conditions});
        self.client
            .all::<VolumeReplacement>()
            .set_status_regardless(&(&replacement.metadata).into(), status)
            .await
            .map(drop)
    }

    async fn report(&self, request: &Request, mut status: MoveStatus, verdict: Verdict) -> Result<(), ApiError> {
        status.conditions = verdict.into_conditions(request.metadata.generation, &request.status.conditions);
        if status == request.status {
            return Ok(());
        }
        let (namespace, seen) = (request.namespace(), (&request.metadata).into());
        match request.kind() {
            RequestKind::VolumeMove => {
                drop(self.client.within::<VolumeMove>(namespace).set_status(&seen, &status).await?)
            }
            RequestKind::VolumeRestore => {
                drop(self.client.within::<VolumeRestore>(namespace).set_status(&seen, &status).await?)
            }
        }
        let ready = &status.conditions[0];
        let is_news = status.phase != request.status.phase;
        if ready.reason == HELD_UP || (status.phase == Phase::Failed && is_news) {
            self.events.record(reference_to(&RequestRef::from(request)), ready.to_problem());
        } else if is_news && [Phase::Stopping, Phase::Succeeded].contains(&status.phase) {
            let (kind, name) = (request.kind().name(), request.name());
            let notice = match status.phase {
                Phase::Stopping => Notice::normal(
                    "VolumeReplacing",
                    format!("the claim is Lost until {kind} {name} has switched its volume"),
                ),
                _ => Notice::normal("VolumeReplaced", format!("{kind} {name}: {}", ready.message)),
            };
            tracing::info!(namespace, claim = request.claim_name, "{}", notice.message);
            self.cluster
                .claims
                .get(&request.claim_key())
                .iter()
                .for_each(|claim| self.events.record(claim.reference(), notice.clone()));
        }
        Ok(())
    }
}

fn reference_to(key: &RequestRef) -> ObjectReference {
    ObjectReference {
        api_version: Some(VolumeMove::api_version(&()).into()),
        ..api::builtin::reference(key.kind.name(), Some(&key.namespace), &key.name, Some(&key.uid))
    }
}
