//! What a move or a restore would do.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use api::{
    Bytes, NodeName, VolumeReplacement,
    builtin::{claims_of, has_ended},
    local_volume::Filesystem,
    parameters::Parameters,
    persistent_volume::{Volume, is_shared},
    volume_move::{Aim, DEFAULT_KEEP_ORIGINAL, MoveStatus, Phase, Pods, Request},
    volume_replacement::Member,
};
use controller::{MoveFacts, MoveObstacle, NoRoom, RestoreSource, Room};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::{Map, Value, json};

use crate::cli::{
    cluster::{Cluster, key, kubectl, named, not_found},
    output::{size, span},
    plan::{Deed, Plan},
    room, snapshots,
};

/// What the flags ask for.
pub(super) struct Wish {
    pub(super) aim: Aim,
    /// It is only for another driver's claim.
    pub(super) is_import: bool,
    pub(super) pods: Option<Pods>,
    pub(super) keep_original: Option<Duration>,
    pub(super) bytes_per_second: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Task {
    pub(super) request: Request,
    /// For a request that exists: the fields of its spec that the flags change.
    pub(super) changes: Map<String, Value>,
}

impl Task {
    pub(super) fn has_begun(&self) -> bool {
        self.request.metadata.uid.is_some()
    }
}

impl Deed for Task {
    fn is_harmless(&self) -> bool {
        self.has_begun() && self.changes.is_empty()
    }
}

/// As `keepOriginal` is written.
pub(super) fn keep_text(keep: Duration) -> String {
    format!("{:#}", SignedDuration::from_secs(keep.as_secs() as i64)).replace(' ', "")
}

pub(super) fn for_claim(cluster: &Cluster, namespace: &str, name: &str, wish: &Wish) -> Result<Plan<Task>> {
    let claim = cluster.claim(&format!("{namespace}/{name}")).with_context(|| not_found(namespace, "claim", name))?;
    let mut planner = Planner::new(cluster);
    match cluster.request_for(claim) {
        Some(begun) if serves(&begun, &wish.aim) => planner.follow(begun, wish),
        Some(other) => {
            let kind = other.kind().name();
            let cancel = format!("{} delete {} {}", kubectl(claim), kind.to_lowercase(), other.name());
            bail!("{kind} {} of claim {name} has not ended; wait for it, or cancel it with `{cancel}`", other.name());
        }
        None if wish.is_import && is_local(cluster, claim) => planner.plan.notes.push(format!(
            "claim {} is on a local volume of Mountwright's already; `mountwright move` takes it elsewhere",
            key(claim)
        )),
        None => {
            planner.add(claim, wish).map_err(|obstacle| anyhow!(obstacle.problem()))?;
            // The user may have come to follow that one.
            let last = cluster.requests().into_iter().rfind(|earlier| earlier.claim_key() == key(claim));
            let done = last.filter(|last| last.status.phase == Phase::Succeeded && serves(last, &wish.aim));
            if let Some(done) = done.filter(|_| !planner.plan.steps.is_empty()) {
                let note = format!("{} {} has succeeded, and this is another", done.kind().name(), done.name());
                planner.plan.notes.push(note);
            }
        }
    }
    Ok(planner.plan)
}

fn is_local(cluster: &Cluster, claim: &PersistentVolumeClaim) -> bool {
    let volume = claim.spec.as_ref().and_then(|spec| named(&cluster.volumes, spec.volume_name.as_ref()?));
    volume.is_some_and(|volume| Volume::parse(volume).local_handle().is_some())
}

/// Whether the request does what is asked for now.
fn serves(begun: &Request, aim: &Aim) -> bool {
    match (&begun.aim, aim) {
        (Aim::Move { node: its_node, class: its_class }, Aim::Move { node, class }) => {
            let its_node = its_node.as_ref().or(begun.status.node_name.as_ref());
            its_class == class && node.as_ref().is_none_or(|node| Some(node) == its_node)
        }
        (its, wanted) => its == wanted,
    }
}

pub(super) struct Planner<'a> {
    cluster: &'a Cluster,
    /// Those of the cluster, and those that the steps so far would make.
    replacements: Vec<VolumeReplacement>,
    pub(super) plan: Plan<Task>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, replacements: cluster.replacements.clone(), plan: Plan::default() }
    }

    /// Whether a move that is under way, or one of the plan, has the claim.
    pub(super) fn covers(&self, claim: &PersistentVolumeClaim) -> bool {
        let uid = claim.uid().unwrap_or_default();
        self.replacements.iter().any(|replacement| replacement.is_replacing(&uid))
    }

    pub(super) fn follow(&mut self, begun: Request, wish: &Wish) {
        let pods = wish.pods.filter(|pods| *pods != begun.pods);
        let keep = wish.keep_original.filter(|keep| *keep != begun.keep_original);
        let rate = wish.bytes_per_second.filter(|rate| Some(*rate) != begun.bytes_per_second);
        let fields =
            [("pods", json!(pods)), ("keepOriginal", json!(keep.map(keep_text))), ("bytesPerSecond", json!(rate))];
        let mut summary = format!("follow {} {} of claim {}", begun.kind().name(), begun.name(), begun.claim_key());
        let mut changes = Map::new();
        for (field, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            summary += &format!(", and set its {field} to {value}");
            changes.insert(field.into(), value);
        }
        self.plan.add(summary, [Task { request: begun, changes }]);
    }

    pub(super) fn add(&mut self, claim: &PersistentVolumeClaim, wish: &Wish) -> Result<(), MoveObstacle> {
        let mut request = Request {
            metadata: ObjectMeta { namespace: claim.namespace(), ..Default::default() },
            claim_name: claim.name_any(),
            aim: wish.aim.clone(),
            pods: wish.pods.unwrap_or(Pods::Evict),
            keep_original: wish.keep_original.or(api::duration::parse(DEFAULT_KEEP_ORIGINAL)).unwrap_or_default(),
            bytes_per_second: wish.bytes_per_second,
            status: MoveStatus::default(),
        };
        if self.cluster.is_partial {
            let pods = self.settle_pods(&mut request, wish, &[key(claim)]);
            self.plan.notes.push("you may not read the nodes, so only the controller can check this plan".into());
            self.plan.add(format!("{}{pods}", describe_aim(&request)), [Task { request, changes: Map::new() }]);
            return Ok(());
        }
        let members = match self.admit(&request) {
            // Pods that nobody evicts need not be able to start again.
            Err(_) if wish.pods.is_none() && self.pods_of(&[key(claim)]).iter().any(|pod| is_bare(pod)) => {
                self.admit(&Request { pods: Pods::Wait, ..request.clone() })?
            }
            admitted => admitted?,
        };
        let Some(first) = members.first() else {
            self.plan.notes.push(format!("claim {} is there already", key(claim)));
            return Ok(());
        };
        // So that what is done is what was shown.
        if let Aim::Move { node, .. } = &mut request.aim {
            *node = Some(first.target.node.clone());
        }
        let claims = Vec::from_iter(members.iter().map(|member| member.claim.key()));
        let pods = self.settle_pods(&mut request, wish, &claims);
        let summary = format!("{}{pods}", describe(&request, &members));
        members.iter().for_each(|member| self.note_on(member, claim, &request));
        self.replacements.push(VolumeReplacement::begin(&request, members));
        self.plan.add(summary, [Task { request, changes: Map::new() }]);
        Ok(())
    }

    fn admit(&self, request: &Request) -> Result<Vec<Member>, MoveObstacle> {
        let cluster = self.cluster;
        let namespace = request.namespace();
        let labels = cluster.namespace(namespace).map(|found| found.labels().clone());
        let from = match &request.aim {
            Aim::Restore(from) => from.clone(),
            Aim::Move { .. } => Default::default(),
        };
        let facts = MoveFacts {
            claims: &within(namespace, &cluster.claims),
            pods: &within(namespace, &cluster.pods),
            stateful_sets: &within(namespace, &cluster.stateful_sets),
            quotas: &within(namespace, &cluster.quotas),
            namespace_labels: &labels.unwrap_or_default(),
            volumes: &cluster.volumes,
            locals: &cluster.locals,
            replacements: &self.replacements,
            nodes: &cluster.nodes,
            classes: &cluster.classes,
            pools: &cluster.pools,
            snapshot: from.snapshot_name.map(|name| self.snapshot(namespace, &name)),
            backup: from.backup_name.map(|name| cluster.backup(namespace, &name).map(|stored| stored.spec.clone())),
            room: &|node, wanted| self.room_on(node, wanted),
        };
        controller::admit_move(request, &facts)
    }

    fn snapshot(&self, namespace: &str, name: &str) -> Result<RestoreSource, MoveObstacle> {
        let wanted = format!("{namespace}/{name}");
        let snapshot = self.cluster.snapshots.iter().find(|snapshot| snapshot.key() == wanted);
        let linked = snapshot.map(|snapshot| snapshots::link(self.cluster, snapshot)).unwrap_or_default();
        RestoreSource::of_snapshot(name, linked.snapshot, linked.content, linked.local)
    }

    fn room_on(&self, node: &NodeName, wanted: &[(String, Bytes)]) -> Result<Room, NoRoom> {
        let planned = self.replacements[self.cluster.replacements.len()..].iter().flat_map(|one| &one.spec.volumes);
        let planned = planned.map(|member| &member.target).filter(|target| target.node == *node);
        room::on_node(
            self.cluster,
            node,
            wanted,
            &Vec::from_iter(planned.map(|target| (target.location.clone(), target.size))),
        )
    }

    fn pods_of(&self, claims: &[String]) -> Vec<&'a Pod> {
        let has_one = |pod: &Pod| claims_of(pod).iter().any(|claim| claims.contains(claim));
        self.cluster.pods.iter().filter(|pod| !has_ended(pod) && has_one(pod)).collect()
    }

    /// Decides whether the pods are evicted, and returns the words for that.
    fn settle_pods(&mut self, request: &mut Request, wish: &Wish, claims: &[String]) -> String {
        let pods = self.pods_of(claims);
        if let Some(bare) = pods.iter().find(|pod| is_bare(pod)).map(|pod| key(*pod)) {
            request.pods = wish.pods.unwrap_or(Pods::Wait);
            match wish.pods {
                None => self
                    .plan
                    .notes
                    .push(format!("nothing would start pod {bare} again, so it is evicted only with --pods=evict")),
                Some(Pods::Evict) => {
                    self.plan.notes.push(format!("nothing starts pod {bare} again after its eviction"))
                }
                Some(Pods::Wait) => {}
            }
        }
        let names = Vec::from_iter(pods.iter().map(|pod| pod.name_any())).join(", ");
        let noun = if pods.len() == 1 { "pod" } else { "pods" };
        match request.pods {
            _ if pods.is_empty() => String::new(),
            Pods::Evict => format!(", and evict {noun} {names} for the switch"),
            Pods::Wait => format!(", and switch once you have stopped {noun} {names}"),
        }
    }

    fn note_on(&mut self, member: &Member, claim: &PersistentVolumeClaim, request: &Request) {
        let name = member.claim.key();
        let mut notes = Vec::new();
        if member.original.is_some() {
            let time = span(request.keep_original.try_into().unwrap_or_default());
            notes.push(format!("each old volume keeps its room for {time} after the switch, and is then erased"));
        } else {
            notes.push(format!("the original stays in {}, until you delete it", member.place));
            let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.clone()).unwrap_or_default();
            if named(&self.cluster.classes, &class).is_none_or(|class| class.allow_volume_expansion != Some(true)) {
                notes.push(format!(
                    "claim {name} keeps its storageClassName {class:?}, and can grow only if that class has allowVolumeExpansion"
                ));
            }
        }
        notes.extend(self.note_on_filesystem(member, request));
        let is_exported = |share: &api::NFSShare| {
            share.namespace() == claim.namespace() && share.spec.claim_name == member.claim.name
        };
        if self.cluster.shares.iter().any(is_exported)
            || (member.original.is_some() && is_shared(&member.claim.access_modes))
        {
            notes.push(format!("the NFS server of claim {name} stops for the switch"));
        }
        notes.retain(|note| !self.plan.notes.contains(note));
        self.plan.notes.extend(notes);
    }

    /// If the new volume has another filesystem than the user may expect.
    fn note_on_filesystem(&self, member: &Member, request: &Request) -> Option<String> {
        let name = member.claim.key();
        let old = named(&self.cluster.locals, member.original.as_ref()?)?.spec.filesystem.name();
        let new = member.target.filesystem.name();
        match &request.aim {
            _ if member.target.filesystem == Filesystem::Raw => None,
            Aim::Restore(_) => {
                (new != old).then(|| format!("claim {name} gets the filesystem {new} in place of {old}"))
            }
            Aim::Move { class, .. } => {
                let class = class.as_ref().filter(|_| member.claim.name == request.claim_name)?;
                let parameters = named(&self.cluster.classes, class)?.parameters.clone().unwrap_or_default();
                let wanted = Parameters::parse(&parameters).ok()?.filesystem.name();
                (new != wanted).then(|| format!("claim {name} keeps {new}, although class {class} is for {wanted}"))
            }
        }
    }
}

fn is_bare(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
        && pod.owner_references().iter().all(|owner| owner.controller != Some(true))
}

fn within<K: ResourceExt + Clone>(namespace: &str, objects: &[K]) -> Vec<K> {
    objects.iter().filter(|object| object.meta().namespace.as_deref() == Some(namespace)).cloned().collect()
}

fn describe_aim(request: &Request) -> String {
    let claim = request.claim_key();
    match &request.aim {
        Aim::Restore(from) => match (&from.snapshot_name, &from.backup_name) {
            (Some(name), _) => format!("roll claim {claim} back to snapshot {name}"),
            (_, Some(name)) => format!("roll claim {claim} back to backup {name}"),
            _ => format!("roll claim {claim} back to its original {}", from.original_id.as_deref().unwrap_or_default()),
        },
        Aim::Move { node, class } => {
            let class = class.as_ref().map(|class| format!("class {class} on ")).unwrap_or_default();
            let node = node.as_ref().map_or("a suitable node".into(), |node| format!("node {node}"));
            format!("move claim {claim} to {class}{node}")
        }
    }
}

fn describe(request: &Request, members: &[Member]) -> String {
    if matches!(request.aim, Aim::Restore(_)) {
        return describe_aim(request);
    }
    let Member { original, place, target, .. } = &members[0];
    let verb = if original.is_some() { "move" } else { "import" };
    let with_size = |member: &Member| format!("{} ({})", member.claim.key(), size(member.target.size));
    let claims = Vec::from_iter(members.iter().map(with_size)).join(" with ");
    format!("{verb} claim {claims} from {place} to pool {} on node {}", target.pool, target.node)
}
