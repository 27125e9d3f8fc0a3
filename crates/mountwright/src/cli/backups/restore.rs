//! What `restore` would do. It only ever creates, so a claim that exists is never touched.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use api::{
    Bytes, NodeName, VolumeBackup,
    builtin::{self, SELECTED_NODE, claims_of},
    local_volume::Location,
    names::DRIVER,
    parameters::Parameters,
    selector::Labels,
    stored_backup::StoredBackupSpec,
    volume_backup::{GROUP, KIND, VolumeBackupSpec},
};
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolumeClaim},
    storage::v1::StorageClass,
};
use kube::ResourceExt;
use serde_json::json;

use super::selection::{Selection, ensure_one_cluster};
use crate::cli::{
    cluster::{Cluster, named, node_of, volume_of},
    output::size,
    plan::{Deed, Plan},
    room,
    snapshots::Source,
};

#[derive(Default)]
pub(super) struct Wish {
    pub(super) selection: Selection,
    pub(super) name: Option<String>,
    pub(super) size: Option<Bytes>,
    pub(super) class: Option<String>,
    pub(super) node: Option<String>,
    pub(super) waits_for_pods: bool,
}

#[derive(Debug)]
pub(super) struct Restoration {
    /// `None` for a claim that an earlier run has created.
    pub(super) backup: Option<VolumeBackup>,
    pub(super) claim: PersistentVolumeClaim,
    pub(super) creates_namespace: bool,
    /// Otherwise it is filled only when a pod needs it.
    pub(super) is_filled_now: bool,
}

impl Deed for Restoration {
    fn is_harmless(&self) -> bool {
        self.backup.is_none()
    }
}

/// A claim that is to be made.
struct Wanted<'a> {
    key: String,
    backup: &'a StoredBackupSpec,
    class: &'a StorageClass,
    pool: String,
    requested: Bytes,
}

pub(super) fn plan(cluster: &Cluster, wish: &Wish) -> Result<Plan<Restoration>> {
    let selection = &wish.selection;
    let mut plan = Plan::default();
    let candidates = selection.candidates(cluster);
    if candidates.is_empty() {
        let claims =
            if selection.claims.is_empty() { "".into() } else { format!(" of claim {}", selection.claims.join(", ")) };
        let place =
            selection.namespace.as_ref().map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
        bail!(
            "repository {} holds no such backup{claims}{place}; `mountwright backups` lists what it has",
            selection.repository
        );
    }
    let namespace = selection.namespace.as_deref().unwrap_or_default();
    let unknown =
        selection.claims.iter().map(|name| format!("{namespace}/{name}")).filter(|key| !candidates.contains_key(key));
    plan.refused.extend(unknown.map(|key| format!("claim {key} has no backup in repository {}", selection.repository)));

    let mut missing = Vec::new();
    for (old_key, mut backups) in candidates {
        let key = wish.name.as_ref().map_or(old_key.clone(), |name| format!("{}/{name}", backups[0].subject.namespace));
        if let Some(existing) = cluster.claim(&key) {
            leave_alone(&mut plan, wish, existing, &backups);
            continue;
        }
        backups.retain(|backup| selection.is_in_time(backup));
        match backups.is_empty() {
            true if selection.claims.is_empty() => plan.notes.push(format!("claim {old_key} has only later backups")),
            true => plan.refused.push(format!("claim {old_key} has only later backups")),
            false => missing.push((key, backups)),
        }
    }
    ensure_one_cluster(missing.iter().flat_map(|(_, backups)| backups.iter().copied()))?;

    let mut wanted = Vec::new();
    for (key, backups) in missing {
        match check(cluster, wish, key.clone(), backups[backups.len() - 1]) {
            Ok(one) => wanted.push(one),
            Err(why) => plan.refused.push(format!("claim {key}: {why}")),
        }
    }
    // The scheduler knows better where a pod that waits can run.
    let has_a_pod =
        |one: &Wanted| cluster.pods.iter().any(|pod| node_of(pod).is_none() && claims_of(pod).contains(&one.key));
    let (for_pods, to_place): (Vec<_>, Vec<_>) =
        wanted.iter().partition(|one| wish.node.is_none() && (wish.waits_for_pods || has_a_pod(one)));
    for one in for_pods {
        add(&mut plan, cluster, one, None, !wish.waits_for_pods);
    }
    let mut placer = Placer { cluster, wish, planned: BTreeMap::new() };
    for group in group_by(&to_place, |one| one.backup.subject.node.as_str()) {
        placer.place(&mut plan, &group);
    }
    Ok(plan)
}

fn leave_alone(
    plan: &mut Plan<Restoration>,
    wish: &Wish,
    claim: &PersistentVolumeClaim,
    backups: &[&StoredBackupSpec],
) {
    let key = crate::cli::cluster::key(claim);
    let is_from_these =
        |name| backups.iter().any(|backup| name_of_request(backup) == name && wish.selection.is_in_time(backup));
    let is_restored = matches!(Source::of(claim), Some(Source::Backup(name)) if is_from_these(name));
    let is_the_same = backups.iter().any(|backup| Some(&backup.subject.claim_uid) == claim.metadata.uid.as_ref());
    let is_for_all = wish.selection.claims.is_empty() && wish.selection.id.is_none();
    if claim.metadata.deletion_timestamp.is_some() {
        plan.refused.push(format!("claim {key} is being deleted; wait until it has gone"));
    } else if is_restored && volume_of(claim).is_none() {
        let again = Restoration {
            backup: None,
            claim: claim.clone(),
            creates_namespace: false,
            is_filled_now: !wish.waits_for_pods,
        };
        plan.add(format!("follow the restore of claim {key}, which has begun"), [again]);
    } else if is_for_all && (is_restored || is_the_same) {
        plan.notes.push(format!("claim {key} exists, and stays as it is"));
    } else {
        plan.refused.push(format!(
            "claim {key} exists, and is never overwritten; delete it first, restore beside it with --name, or use \
             `mountwright rollback --backup`"
        ));
    }
}

fn check<'a>(
    cluster: &'a Cluster,
    wish: &Wish,
    key: String,
    backup: &'a StoredBackupSpec,
) -> Result<Wanted<'a>, String> {
    let namespace = &backup.subject.namespace;
    let found = cluster.namespace(namespace);
    if found.is_some_and(|found| found.metadata.deletion_timestamp.is_some()) {
        return Err(format!("namespace {namespace} is being deleted; wait until it has gone"));
    }
    let new_labels = || Labels::from([("kubernetes.io/metadata.name".into(), namespace.clone())]);
    let labels = found.map_or_else(new_labels, |found| found.labels().clone());
    let cure = format!("give namespace {namespace} the labels of its allowedNamespaces");
    let cure = if found.is_some() { cure } else { format!("create the namespace first, and {cure}") };
    if named(&cluster.repositories, &backup.repository)
        .is_some_and(|found| !found.spec.allowed_namespaces.matches(&labels))
    {
        return Err(format!("repository {} does not allow its namespace; {cure}", backup.repository));
    }
    let name = wish.class.as_ref().unwrap_or(&backup.subject.storage_class_name);
    let unusable = |why: String| format!("storage class {name:?} {why}, or name another with --class");
    let class = named(&cluster.classes, name).ok_or_else(|| unusable("does not exist; create it".into()))?;
    let parameters =
        Parameters::parse(&class.parameters.clone().unwrap_or_default()).ok().filter(|_| class.provisioner == DRIVER);
    let pool = parameters
        .ok_or_else(|| unusable("is not a valid one for Mountwright's local volumes; correct it".into()))?
        .pool;
    let allowed = named(&cluster.pools, &pool).and_then(|pool| pool.spec.allowed_namespaces.as_ref());
    if allowed.is_some_and(|allowed| !allowed.matches(&labels)) {
        return Err(format!("pool {pool} does not allow its namespace; {cure}"));
    }
    let requested = wish.size.unwrap_or_else(|| backup.size_to_request());
    if requested == Bytes::ZERO || !backup.contents.fits(requested) {
        return Err(format!("its backup holds {}; give a larger --size", size(backup.contents.used)));
    }
    Ok(Wanted { key, backup, class, pool, requested })
}

fn group_by<'a, 'b>(all: &[&'a Wanted<'b>], key_of: impl Fn(&'a Wanted<'b>) -> &'a str) -> Vec<Vec<&'a Wanted<'b>>> {
    let mut groups: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    all.iter().for_each(|one| groups.entry(key_of(one)).or_default().push(*one));
    groups.into_values().collect()
}

struct Placer<'a> {
    cluster: &'a Cluster,
    wish: &'a Wish,
    /// What the plan takes of each node so far.
    planned: BTreeMap<NodeName, Vec<(Location, Bytes)>>,
}

impl Placer<'_> {
    /// A pod's claims must be on one node, and all that we know of its pods is which claims shared one. If those do not
    /// fit together, each namespace's are tried, and then each claim alone.
    fn place(&mut self, plan: &mut Plan<Restoration>, group: &[&Wanted]) {
        let why = match self.reserve(group) {
            Ok(node) => return group.iter().for_each(|one| add(plan, self.cluster, one, Some(&node), true)),
            Err(why) => why,
        };
        let mut parts = group_by(group, |one| &one.backup.subject.namespace);
        if let [only] = group {
            return plan.refused.push(format!("claim {}: {why}", only.key));
        } else if parts.len() == 1 {
            parts = group_by(group, |one| &one.key);
            let subject = &group[0].backup.subject;
            plan.notes.push(format!(
                "the claims that namespace {} had on node {} fit no one node; a pod that has several may need `mountwright move`",
                subject.namespace, subject.node
            ));
        }
        parts.iter().for_each(|part| self.place(plan, part));
    }

    /// On their old node if that is here, or else on the one with most room.
    fn reserve(&mut self, group: &[&Wanted]) -> Result<NodeName, String> {
        let old = &group[0].backup.subject.node;
        let demands = Vec::from_iter(
            group
                .iter()
                .map(|one| (one.pool.clone(), one.requested.max(one.backup.contents.least_size(one.requested)))),
        );
        let is_candidate = |node: &&Node| match &self.wish.node {
            Some(name) => node.name_any() == *name,
            None => {
                let spec = node.spec.clone().unwrap_or_default();
                let is_tainted = spec.taints.iter().flatten().any(|taint| taint.effect != "PreferNoSchedule");
                spec.unschedulable != Some(true) && (!is_tainted || node.name_any() == old.0)
            }
        };
        let mut why = self
            .wish
            .node
            .as_ref()
            .map_or("no node takes pods; name one with --node".into(), |name| format!("there is no node {name}"));
        let mut fitting = Vec::new();
        for node in self.cluster.nodes.iter().filter(is_candidate) {
            let name = NodeName(node.name_any());
            let forbids = |one: &&&Wanted| {
                !builtin::topology_allows(one.class.allowed_topologies.as_deref().unwrap_or_default(), node.labels())
            };
            let planned = self.planned.get(&name).map_or(&[][..], Vec::as_slice);
            match (group.iter().find(forbids), room::on_node(self.cluster, &name, &demands, planned)) {
                (None, Ok(room)) => fitting.push((name, room)),
                (Some(one), _) => why = format!("storage class {} does not allow node {name}", one.class.name_any()),
                (None, Err(no_room)) => why = format!("no node can take it: on node {name}, {}", no_room.problem.cause),
            }
        }
        let (node, room) = fitting.into_iter().max_by_key(|(name, room)| (name == old, room.free)).ok_or(why)?;
        self.planned.entry(node.clone()).or_default().extend(room.slots);
        Ok(node)
    }
}

fn name_of_request(backup: &StoredBackupSpec) -> String {
    format!("restored-{}-{}", backup.repository, backup.subject.id)
}

fn add(plan: &mut Plan<Restoration>, cluster: &Cluster, one: &Wanted, node: Option<&NodeName>, is_filled_now: bool) {
    let StoredBackupSpec { repository, subject, contents, .. } = one.backup;
    let spec = VolumeBackupSpec {
        claim_name: None,
        backup_id: Some(subject.id.clone()),
        repository: repository.clone(),
        erase: false,
    };
    let mut backup = VolumeBackup::new(&name_of_request(one.backup), spec);
    backup.metadata.namespace = Some(subject.namespace.clone());
    let name = one.key.split_once('/').unwrap_or_default().1;
    // A schedule or an operator would take a claim of another name for the original.
    let labels = Some(&subject.labels).filter(|_| name == subject.claim_name);
    let claim = json!({
        "metadata": {"namespace": subject.namespace, "name": name, "labels": labels, "annotations": node.map(|node| json!({SELECTED_NODE: node}))},
        "spec": {
            "storageClassName": one.class.name_any(),
            "accessModes": subject.access_modes,
            "volumeMode": if contents.is_raw() { "Block" } else { "Filesystem" },
            "resources": {"requests": {"storage": builtin::quantity(one.requested)}},
            "dataSourceRef": {"apiGroup": GROUP, "kind": KIND, "name": backup.name_any()},
        },
    });
    let creates_namespace = cluster.namespace(&subject.namespace).is_none();
    let note = format!("namespace {} is created, with no labels", subject.namespace);
    if creates_namespace && !plan.notes.contains(&note) {
        plan.notes.push(note);
    }
    let place = node.map_or("where its first pod is scheduled".into(), |node| format!("on node {node}"));
    let summary = format!(
        "make claim {} ({}, class {}) {place}, from backup {} of {:.0}",
        one.key,
        size(one.requested),
        one.class.name_any(),
        subject.id,
        contents.time.0
    );
    let claim = serde_json::from_value(claim).expect("it is a claim");
    plan.add(summary, [Restoration { backup: Some(backup), claim, creates_namespace, is_filled_now }]);
}
