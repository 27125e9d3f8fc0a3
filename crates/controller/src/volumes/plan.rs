//! What one volume needs next. Planning calls no API and reads no clock, and it never waits, so no other job
//! can take a node's space between our counting it and our reserving it.

use std::{sync::Arc, time::Duration};

use api::{
    Bytes, LocalVolume, NodeName, Problem, VolumeId,
    local_volume::{ClaimRef, Location},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use runtime::events::Notice;
use tokio::time::Instant;

use super::{
    committed, erasure,
    memory::{Memory, Wait},
    objects::{GrowingClaim, Local, LocalPv},
    provision,
    steps::{self, Objects, Step},
    view::View,
};
use crate::{cluster::PendingClaim, feature::SOON};

/// How long we wait for a node before we act without it. An agent that restarts is back well within this.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Job {
    /// Move one volume on. One key covers every object of a volume, so creating it and erasing it never race.
    Volume(VolumeId),
    /// Look again at every claim that waits for a volume or for more space.
    Claims,
    /// Tell the scheduler how much space a node has.
    Capacity(NodeName),
    PoolStatus(String),
}

/// Timeouts use the monotonic clock. Only an object's age needs the wall clock.
#[derive(Clone, Copy)]
pub(super) struct Now {
    pub(super) instant: Instant,
    pub(super) wall: Timestamp,
}

impl Now {
    pub(super) fn read() -> Self {
        Self { instant: Instant::now(), wall: Timestamp::now() }
    }
}

/// Actions are applied in order, and the first that fails ends the job.
#[derive(Debug)]
pub(super) enum Action {
    /// Report a problem that lasts until someone acts.
    Warn(ObjectReference, Problem),
    Inform(ObjectReference, Notice),
    Wake(Job, Duration),

    Create(Box<LocalVolume>),
    Update(Arc<Local>, Update),
    /// Ask the scheduler to choose another node for the claim.
    Unselect(Arc<PendingClaim>),
    /// Set `Committed`, and then create the PersistentVolume.
    Commit(Arc<Local>),
    /// Create the PersistentVolume, if the API server confirms that the volume still lacks it.
    Publish(Arc<Local>),
    /// Create the LocalVolume again, if the API server confirms this PersistentVolume.
    Rebuild(Arc<LocalPv>),

    /// Set `Erase`, if the API server confirms that the volume has no PersistentVolume.
    Abandon(Arc<Local>),
    /// Set `Erase`, if the API server confirms that each of these asks for it.
    Erase(Arc<Local>, Vec<Arc<LocalPv>>),
    /// Delete the LocalVolume, and leave what is on the disk as an orphan.
    Forget {
        local: Arc<Local>,
        seen_pvs: usize,
    },
    /// Only log that the volume's node has left with the data.
    GiveUp(Arc<Local>),
    DeleteLocal(Arc<Local>),
    DeletePv(Arc<LocalPv>),
    SetFinalizer(Arc<LocalPv>, bool),

    SetPvSize(Arc<LocalPv>, Bytes),
    SetResizeStatus(Arc<GrowingClaim>, Resize),
}

/// A change to a LocalVolume.
#[derive(Debug, PartialEq)]
pub(super) enum Update {
    Location(Location),
    Size(Bytes),
    /// It has a PersistentVolume, so it is committed.
    Adopt,
    /// What its PersistentVolume says of its use.
    Use {
        claim: Option<ClaimRef>,
        mounted: bool,
        read_only: bool,
    },
}

#[derive(Debug, PartialEq)]
pub(super) enum Resize {
    InProgress,
    Failed(Problem),
    /// `charged` is what counts against the namespace's quota.
    Done {
        size: Bytes,
        charged: Bytes,
    },
}

/// A plan while it is being made.
pub(super) struct Plan<'a> {
    pub(super) view: &'a View,
    pub(super) memory: &'a mut Memory,
    pub(super) id: &'a VolumeId,
    pub(super) now: Now,
    actions: Vec<Action>,
}

pub(super) fn plan(view: &View, memory: &mut Memory, id: &VolumeId, now: Now) -> Vec<Action> {
    let objects = Objects {
        local: view.locals.get(id.as_str()),
        claim: view.cluster.pending_claims_by_volume.get(id).pop(),
        pvs: view.pvs_by_handle.get(id),
        is_held: view.cluster.replacements.hold(id.as_str()),
    };
    let mut plan = Plan { view, memory, id, now, actions: Vec::new() };
    // A move reserves room too, until it has made its LocalVolume.
    if objects.claim.is_none() && !objects.is_held {
        for node in plan.memory.forget_claim(id) {
            plan.space_changed(&node);
        }
    }
    match steps::next(&objects) {
        Step::Nothing => plan.stop_waiting(),
        Step::Admit(claim) => provision::admit(&mut plan, claim),
        Step::AwaitAgent(local, claim) => provision::await_agent(&mut plan, local, claim),
        Step::FollowCopy(local, claim) => provision::copies::follow(&mut plan, local, claim),
        Step::Relocate(local, claim, failure) => provision::relocate(&mut plan, local, claim, failure.to_problem()),
        Step::Commit(local, claim) => provision::commit(&mut plan, local, claim),
        Step::Abandon(local) => plan.push(Action::Abandon(local.clone())),
        Step::Publish(local) => plan.push(Action::Publish(local.clone())),
        Step::Adopt(local) => plan.push(Action::Update(local.clone(), Update::Adopt)),
        Step::Rebuild(pv) => plan.push(Action::Rebuild(pv.clone())),
        Step::Forget(local) => plan.push(Action::Forget { local: local.clone(), seen_pvs: objects.pvs.len() }),
        Step::Maintain => committed::maintain(&mut plan, &objects),
        Step::DeletePvOnly(pv) => erasure::delete_pv_only(&mut plan, pv),
        Step::Erase(local) => erasure::begin(&mut plan, local, &objects.pvs),
        Step::AwaitErasure(local) => erasure::await_agent(&mut plan, local, &objects),
        Step::Expire(local) => erasure::expire(&mut plan, local),
        Step::Finish(local) => erasure::finish(&mut plan, local, &objects.pvs),
    }
    plan.actions
}

impl Plan<'_> {
    pub(super) fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(super) fn warn(&mut self, about: ObjectReference, problem: Problem) {
        self.push(Action::Warn(about, problem));
    }

    pub(super) fn run_again_within(&mut self, delay: Duration) {
        self.push(Action::Wake(Job::Volume(self.id.clone()), delay));
    }

    pub(super) fn space_changed(&mut self, node: &NodeName) {
        self.push(Action::Wake(Job::Capacity(node.clone()), SOON));
    }

    /// Whether the volume has waited for `wait` as long as `limit`. If not, its job runs again at that time.
    pub(super) fn is_overdue(&mut self, wait: Wait, limit: Duration) -> bool {
        let left = limit.saturating_sub(self.memory.waited(self.id, wait, self.now.instant));
        if !left.is_zero() {
            self.run_again_within(left);
        }
        left.is_zero()
    }

    pub(super) fn stop_waiting(&mut self) {
        self.memory.stop_waiting(self.id);
    }
}
