//! Whether a move or a restore can be done, with which claims, and where to. It is a pure function, so the command
//! line shows the same verdict as the controller.

mod backup;
mod lookup;
mod pods;
mod rights;
mod snapshot;
mod stateful_sets;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeSet};

use api::{
    Bytes, LocalVolume, NodeName, Problem, StoragePool, VolumeId, VolumeReplacement, builtin,
    local_snapshot::DEFAULT_MAX_PAUSE,
    local_volume::{BackupSource, ClaimRef, Filesystem, Location, Source, State, Transfer},
    names::NODE_LABEL,
    parameters::Parameters,
    selector::Labels,
    stored_backup::StoredBackupSpec,
    volume_backup,
    volume_move::{Aim, Pods, Request, reason},
    volume_replacement::{MOST_CLAIMS, Member, STAND_IN_PREFIX, Target},
};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    storage::v1::StorageClass,
};
use kube::ResourceExt;

use self::lookup::Bound;
pub(super) use self::{
    pods::{check_again, check_budgets, related_claims},
    stateful_sets::future_pods,
};
use crate::room::{NoRoom, Room};

/// Where volumes of these pools and sizes would go on a node.
type RoomOn<'a> = dyn Fn(&NodeName, &[(String, Bytes)]) -> Result<Room, NoRoom> + 'a;

/// What the verdict rests on. The claims, pods, StatefulSets and quotas are those of the request's namespace.
pub struct Facts<'a> {
    pub claims: &'a [PersistentVolumeClaim],
    pub pods: &'a [Pod],
    pub stateful_sets: &'a [StatefulSet],
    pub quotas: &'a [ResourceQuota],
    pub namespace_labels: &'a Labels,
    pub volumes: &'a [PersistentVolume],
    pub locals: &'a [LocalVolume],
    pub replacements: &'a [VolumeReplacement],
    pub nodes: &'a [Node],
    pub classes: &'a [StorageClass],
    pub pools: &'a [StoragePool],
    /// For a restore from a snapshot.
    pub snapshot: Option<Result<Stored, Obstacle>>,
    /// For a restore from a backup.
    pub backup: Option<Result<StoredBackupSpec, volume_backup::Unusable>>,
    pub room: &'a RoomOn<'a>,
}

/// A snapshot that is ready, or a volume.
#[derive(Clone, Debug)]
pub struct Stored {
    pub id: String,
    pub node: NodeName,
    pub location: Location,
    pub size: Bytes,
    pub filesystem: Filesystem,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// It is likely to pass.
    Wait(Problem),
    Refuse(Problem),
}

impl Obstacle {
    pub fn wait(cause: impl Into<String>) -> Self {
        Self::Wait(Problem::new(reason::HELD_UP, cause))
    }

    pub fn refuse(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self::Refuse(Problem::new(reason::REFUSED, cause).with_cure(cure))
    }

    pub fn problem(self) -> Problem {
        match self {
            Self::Wait(problem) | Self::Refuse(problem) => problem,
        }
    }

    fn context(self, context: String) -> Self {
        match self {
            Self::Wait(problem) => Self::Wait(problem.context(context)),
            Self::Refuse(problem) => Self::Refuse(problem.context(context)),
        }
    }
}

/// A claim, and what its new volume is to be.
struct Wish<'a> {
    bound: Bound<'a>,
    /// The class that it changes to.
    class: Option<&'a StorageClass>,
    pool: String,
    size: Bytes,
    filesystem: Filesystem,
    /// `None` for another driver's volume, and for a backup.
    source: Option<Stored>,
    backup: Option<BackupSource>,
}

/// Returns an entry for each claim that gets a new volume, and none if the claim is where it should be.
pub fn admit(request: &Request, facts: &Facts<'_>) -> Result<Vec<Member>, Obstacle> {
    let name = &request.claim_name;
    let claim = facts
        .claim(name)
        .ok_or_else(|| Obstacle::refuse(format!("claim {name} does not exist"), "name a claim of this namespace"))?;
    let bound = facts.bound(claim)?;
    match &request.aim {
        Aim::Move { node, class } => admit_move(request, facts, bound, node.as_ref(), class.as_deref()),
        Aim::Restore(from) => {
            if let Some(name) = &from.backup_name {
                return backup::admit(request, facts, bound, name);
            }
            let source = match &from.original_id {
                Some(id) => kept_original(facts, &bound, id)?,
                None => facts.snapshot.clone().unwrap_or_else(|| Err(Obstacle::wait("its snapshot is not known")))?,
            };
            admit_restore(request, facts, bound, source)
        }
    }
}

fn admit_move(
    request: &Request,
    facts: &Facts<'_>,
    bound: Bound<'_>,
    node: Option<&NodeName>,
    class: Option<&str>,
) -> Result<Vec<Member>, Obstacle> {
    let class = class.map(|name| rights::local_class(facts, name)).transpose()?;
    let present = pods::present_node(facts, &bound)?;
    let mut wish = match bound.local {
        Some(local) => Wish::to_copy(bound, local),
        None => Wish::to_import(bound, class.as_ref().map(|(_, parameters)| parameters))?,
    };
    let is_its_own = |(class, wanted): &(&StorageClass, Parameters)| {
        class.metadata.name == wish.bound.volume.class && wanted.pool == wish.pool
    };
    let keeps_class = wish.bound.local.is_some() && class.as_ref().is_none_or(is_its_own);
    if let Some((class, parameters)) = class {
        (wish.class, wish.pool) = (Some(class), parameters.pool);
    }
    // It may have gone along with another claim while this move waited.
    let has_left = request.status.source_node_name.as_ref().is_some_and(|first| Some(first) != present.as_ref());
    let asks_only_for_class = wish.class.is_some();
    if keeps_class && node.map_or(has_left || asks_only_for_class, |node| Some(node) == present.as_ref()) {
        return Ok(Vec::new());
    }

    let place = |wish: &Wish<'_>| match node {
        Some(name) => {
            let unknown =
                || Obstacle::refuse(format!("there is no node {name}"), "name one that `kubectl get nodes` lists");
            let node = facts.node(name).ok_or_else(unknown)?;
            place_on(request, facts, wish, node, present.as_ref()).map(|(members, _)| members)
        }
        None => choose_node(request, facts, wish, present.as_ref(), keeps_class),
    };
    place(&wish).or_else(|obstacle| {
        // A static PersistentVolume can be far larger than its claim asks for.
        let requested = requested(wish.bound.claim).max(wish.filesystem.minimum_size());
        if wish.source.is_some() || requested >= wish.size {
            return Err(obstacle);
        }
        place(&Wish { size: requested, ..wish })
    })
}

fn admit_restore(
    request: &Request,
    facts: &Facts<'_>,
    bound: Bound<'_>,
    source: Stored,
) -> Result<Vec<Member>, Obstacle> {
    let local = bound.own_volume()?;
    let wish = Wish::to_copy(bound, local);
    if (source.filesystem == Filesystem::Raw) != (wish.filesystem == Filesystem::Raw) {
        return Err(Obstacle::refuse(
            "the snapshot has another volumeMode than the claim",
            "use a snapshot of this claim",
        ));
    }
    if source.size > wish.size {
        let cause = format!("the snapshot is of a volume of {}, and the claim has only {}", source.size, wish.size);
        return Err(Obstacle::refuse(cause, "grow the claim first"));
    }
    let present = &local.spec.node;
    let (node, pool) = match (facts.node(present), facts.local(&source.id)) {
        (Some(node), _) => (Some(node), wish.pool.clone()),
        // Its node has gone since it was moved, so it goes back to its original's.
        (None, Some(original)) => (facts.node(&source.node), original.spec.pool.clone()),
        (None, None) => (facts.node(&source.node), wish.pool.clone()),
    };
    let departed = || Obstacle::refuse(format!("node {} is not in the cluster", source.node), "bring it back");
    let node = node.ok_or_else(departed)?;
    let wish = Wish { pool, filesystem: source.filesystem, source: Some(source), ..wish };
    place_on(request, facts, &wish, node, Some(present)).map(|(members, _)| members)
}

fn kept_original(facts: &Facts<'_>, bound: &Bound<'_>, id: &str) -> Result<Stored, Obstacle> {
    let is_of_the_claim = |local: &&LocalVolume| {
        let owner = local.spec.claim.as_ref().map(|claim| &claim.uid);
        local.is_replaced() && local.spec.state == State::Committed && owner == bound.claim.metadata.uid.as_ref()
    };
    if id.starts_with(STAND_IN_PREFIX) {
        let cause = format!("{id} is another driver's volume, which the claim cannot have again");
        return Err(Obstacle::refuse(cause, "bind a new claim to the PersistentVolume of that name"));
    }
    let cure = "`mountwright status` lists those that are still kept";
    let unknown = || Obstacle::refuse(format!("the claim has no original {id}"), cure);
    facts.local(id).filter(is_of_the_claim).map(Stored::of).ok_or_else(unknown)
}

/// The present node if that will do, or else the one to which fewest claims must follow, and then with most room.
fn choose_node(
    request: &Request,
    facts: &Facts<'_>,
    wish: &Wish<'_>,
    present: Option<&NodeName>,
    must_leave: bool,
) -> Result<Vec<Member>, Obstacle> {
    let is_present = |node: &Node| present.is_some_and(|name| name.0 == node.name_any());
    let is_closed = |node: &Node| {
        let spec = node.spec.clone().unwrap_or_default();
        let is_tainted = spec.taints.iter().flatten().any(|taint| taint.effect != "PreferNoSchedule");
        // With pods, their tolerations decide.
        spec.unschedulable == Some(true) || (is_tainted && pods::of_claim(facts, wish.bound.claim).is_empty())
    };
    let mut placed = Vec::new();
    let mut obstacles = Vec::new();
    for node in facts.nodes.iter().filter(|node| if is_present(node) { !must_leave } else { !is_closed(node) }) {
        match place_on(request, facts, wish, node, present) {
            Ok((members, free)) => placed.push(((is_present(node), Reverse(members.len()), free), members)),
            Err(obstacle) => obstacles.push(obstacle),
        }
    }
    if let Some((_, members)) = placed.into_iter().max_by_key(|(rank, _)| *rank) {
        return Ok(members);
    }
    let obstacle = obstacles.into_iter().min_by_key(|obstacle| matches!(obstacle, Obstacle::Refuse(_)));
    Err(obstacle.map_or_else(
        || Obstacle::refuse("there is no other node that takes pods", "add or uncordon one, or name a node"),
        |obstacle| obstacle.context("no node can take it".into()),
    ))
}

/// The claim and those that must go along, on this node. Also returns how much is free there.
fn place_on(
    request: &Request,
    facts: &Facts<'_>,
    wish: &Wish<'_>,
    node: &Node,
    present: Option<&NodeName>,
) -> Result<(Vec<Member>, Bytes), Obstacle> {
    let name = NodeName(node.name_any());
    let place = || {
        if !node.labels().contains_key(NODE_LABEL) {
            return Err(Obstacle::refuse("Mountwright has not registered there", "check the agent's pod there"));
        }
        // Pods that stay where they are, and that nobody evicts, need no permission to.
        let must_fit = Some(&name) != present || request.pods == Pods::Evict;
        let future = if Some(&name) == present { Vec::new() } else { future_pods(facts.stateful_sets, facts.claims) };
        let followers = if must_fit { pods::followers(facts, &future, &wish.bound, node)? } else { Vec::new() };
        let followers = Vec::from_iter(followers.into_iter().map(|(bound, local)| Wish::to_copy(bound, local)));
        let wishes = Vec::from_iter([wish].into_iter().chain(&followers));
        if wishes.len() > MOST_CLAIMS {
            let cause = format!("its pods have more than {MOST_CLAIMS} local claims together");
            return Err(Obstacle::refuse(cause, "delete the pods, and move the claims one by one"));
        }
        for wish in &wishes {
            rights::check_use(facts, wish, node)?;
            rights::check_quota(facts, wish)?;
        }
        let demands = Vec::from_iter(wishes.iter().map(|wish| (wish.pool.clone(), wish.size)));
        let room = (facts.room)(&name, &demands).map_err(|NoRoom { problem, is_passing }| match is_passing {
            true => Obstacle::Wait(problem.with_reason(reason::HELD_UP)),
            false => Obstacle::Refuse(problem.or_cure("make room there, or choose another node or class")),
        })?;
        let members = wishes.iter().zip(room.slots).map(|(wish, slot)| wish.to_member(request, facts, &name, slot));
        Ok((members.collect::<Result<_, _>>()?, room.free))
    };
    place().map_err(|obstacle: Obstacle| obstacle.context(format!("on node {name}")))
}

fn requested(claim: &PersistentVolumeClaim) -> Bytes {
    let size = || claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.0.parse().ok();
    size().unwrap_or_default()
}

impl Stored {
    fn of(local: &LocalVolume) -> Self {
        let spec = &local.spec;
        Self {
            id: local.name_any(),
            node: spec.node.clone(),
            location: spec.location.clone(),
            // Its storage may have grown already.
            size: local.size().max(spec.size),
            filesystem: spec.filesystem,
        }
    }

    fn to_source(&self) -> Source {
        let max_pause_seconds = DEFAULT_MAX_PAUSE.as_secs() as u32;
        Source { id: self.id.clone(), location: self.location.clone(), filesystem: self.filesystem, max_pause_seconds }
    }
}

impl<'a> Wish<'a> {
    fn to_copy(bound: Bound<'a>, local: &LocalVolume) -> Self {
        let filesystem = if bound.volume.is_block { Filesystem::Raw } else { local.spec.filesystem };
        let source = Stored { filesystem, ..Stored::of(local) };
        Self {
            bound,
            class: None,
            pool: local.spec.pool.clone(),
            size: source.size,
            filesystem,
            source: Some(source),
            backup: None,
        }
    }

    fn to_import(bound: Bound<'a>, parameters: Option<&Parameters>) -> Result<Self, Obstacle> {
        let cure = "use `mountwright import`, or give the storageClassName to import it into";
        let no_class = || Obstacle::refuse("the claim is another driver's", cure);
        let Parameters { pool, filesystem, .. } = parameters.ok_or_else(no_class)?.clone();
        if bound.volume.is_block {
            let cure = "copy it into a new claim with dd, from a pod that has both";
            return Err(Obstacle::refuse("another driver's raw block volume cannot be imported", cure));
        }
        let size = requested(bound.claim).max(bound.volume.size.unwrap_or_default()).max(filesystem.minimum_size());
        Ok(Self { bound, class: None, pool, size, filesystem, source: None, backup: None })
    }

    fn to_member(
        &self,
        request: &Request,
        facts: &Facts<'_>,
        node: &NodeName,
        (location, size): (Location, Bytes),
    ) -> Result<Member, Obstacle> {
        let Bound { claim, volume, local, .. } = &self.bound;
        let uid = claim.uid().unwrap_or_default();
        let id = VolumeId::for_successor(&format!("{} {uid}", request.uid()));
        let from = |node: NodeName, snapshot_of| Transfer { node, snapshot_of, bytes_per_second: None, last: false };
        let (source, transfer) = match &self.source {
            None if self.backup.is_some() => (None, None),
            None => (None, Some(from(pods::reading_node(facts, &self.bound, node)?, None))),
            Some(stored) if local.is_some_and(|local| local.name_any() == stored.id) => {
                (Some(stored.to_source()), Some(from(stored.node.clone(), None)))
            }
            // A thin pool shares the blocks at once.
            Some(stored)
                if (&stored.node, &stored.location) == (node, &location)
                    && matches!(location, Location::ThinPool(_)) =>
            {
                (Some(stored.to_source()), None)
            }
            Some(stored) => {
                let (source, snapshot_of) = stored.to_source().as_of_one_instant(&id);
                (Some(source), Some(from(stored.node.clone(), snapshot_of)))
            }
        };
        let place = match (local, &transfer) {
            (Some(local), _) => format!("{} on node {}", local.spec.location, local.spec.node),
            (None, transfer) => describe_foreign(self.bound.object, transfer.as_ref().map_or(node, |from| &from.node)),
        };
        // Options for one filesystem can keep another from mounting.
        let suits = |class: &&StorageClass| {
            let parameters = Parameters::parse(&class.parameters.clone().unwrap_or_default());
            parameters.is_ok_and(|parameters| parameters.filesystem == self.filesystem)
        };
        let keeps_filesystem = local.is_some_and(|local| local.spec.filesystem == self.filesystem);
        let mount_options = match self.class.filter(suits) {
            Some(class) => Some(class.mount_options.clone().unwrap_or_default()),
            None => (!keeps_filesystem).then(Vec::new),
        };
        Ok(Member {
            claim: ClaimRef {
                namespace: request.namespace().into(),
                name: claim.name_any(),
                uid,
                storage_class_name: self.class.map(ResourceExt::name_any).or(volume.class.clone()).unwrap_or_default(),
                access_modes: self.bound.access_modes(),
                volume_name: Some(volume.name.clone()),
            },
            original: local.map(ResourceExt::name_any),
            place,
            target: Target {
                id: id.to_string(),
                node: node.clone(),
                pool: self.pool.clone(),
                location,
                size,
                filesystem: self.filesystem,
                source,
                backup: self.backup.clone(),
                transfer,
            },
            mount_options,
            retain: self.class.is_some_and(|class| class.reclaim_policy.as_deref() == Some("Retain")),
            saved: None,
        })
    }
}

fn describe_foreign(volume: &PersistentVolume, node: &NodeName) -> String {
    let spec = volume.spec.clone().unwrap_or_default();
    match (spec.host_path.map(|found| found.path).or(spec.local.map(|found| found.path)), spec.nfs, spec.csi) {
        (Some(path), ..) => format!("{path} on node {node}"),
        (_, Some(nfs), _) => format!("{}:{}", nfs.server, nfs.path),
        (_, _, Some(csi)) => format!("volume {} of {}", csi.volume_handle, csi.driver),
        _ => "what its PersistentVolume names".into(),
    }
}

fn claim_names(pod: &Pod) -> BTreeSet<String> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    // An ephemeral volume is made again with its pod.
    volumes.filter(|volume| volume.ephemeral.is_none()).filter_map(|volume| builtin::claim_name(pod, volume)).collect()
}
