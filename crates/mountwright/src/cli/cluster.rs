//! The cluster as it is now, read once, and the questions that several commands ask of it.

use api::{
    BackupJob, BackupRepository, Bytes, CredentialRotation, LocalSnapshot, LocalVolume, NFSShare, NodeDirectory,
    ProtectionSchedule, RemoteFilesystem, StorageClassProfile, StorageNode, StoragePool, StoredBackup, VolumeBackup,
    VolumeMove, VolumeReplacement, VolumeRestore,
    attributes::Attributes,
    builtin::is_running,
    condition,
    names::{DRIVER, PRODUCT_LABEL},
    persistent_volume::Volume,
    storage_node::{PoolReport, reason},
    volume_backup::Unusable,
    volume_move::Request,
    volume_snapshot::{self, VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent},
};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, StatefulSet},
    coordination::v1::Lease,
    core::v1::{Event, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    storage::v1::{CSIDriver, CSINode, StorageClass},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Client, client::Object};

#[derive(Default)]
#[cfg_attr(test, derive(serde::Deserialize), serde(default))]
pub struct Cluster {
    pub now: Timestamp,
    /// The user may read only one namespace, so there is nothing here but its claims, snapshots, backups, moves,
    /// pods and warnings.
    pub is_partial: bool,
    pub nodes: Vec<Node>,
    pub storage_nodes: Vec<StorageNode>,
    pub registrations: Vec<CSINode>,
    pub pools: Vec<StoragePool>,
    pub locals: Vec<LocalVolume>,
    pub volumes: Vec<PersistentVolume>,
    pub claims: Vec<PersistentVolumeClaim>,
    pub classes: Vec<StorageClass>,
    pub filesystems: Vec<RemoteFilesystem>,
    pub shares: Vec<NFSShare>,
    pub rotations: Vec<CredentialRotation>,
    pub directories: Vec<NodeDirectory>,
    pub profiles: Vec<StorageClassProfile>,
    pub snapshots: Vec<VolumeSnapshot>,
    pub contents: Vec<VolumeSnapshotContent>,
    pub local_snapshots: Vec<LocalSnapshot>,
    pub snapshot_classes: Vec<VolumeSnapshotClass>,
    pub schedules: Vec<ProtectionSchedule>,
    pub moves: Vec<VolumeMove>,
    pub restores: Vec<VolumeRestore>,
    pub replacements: Vec<VolumeReplacement>,
    pub repositories: Vec<BackupRepository>,
    pub backups: Vec<VolumeBackup>,
    pub stored_backups: Vec<StoredBackup>,
    pub backup_jobs: Vec<BackupJob>,
    /// Those of the twelve kinds above that the user may not list. Their lists are empty.
    pub hidden_kinds: Vec<String>,
    /// One of Kubernetes' snapshot CRDs is known to be missing.
    pub lacks_snapshot_kinds: bool,
    /// `None` if the user may not list them.
    pub namespaces: Option<Vec<Namespace>>,
    /// These two are empty if the user may not list them.
    pub quotas: Vec<ResourceQuota>,
    pub stateful_sets: Vec<StatefulSet>,
    pub pods: Vec<Pod>,
    pub warnings: Vec<Event>,
    /// Each of these lists holds only what is Mountwright's.
    pub drivers: Vec<CSIDriver>,
    pub leases: Vec<Lease>,
    pub daemon_sets: Vec<DaemonSet>,
    pub own_namespace: Option<Namespace>,
}

/// One location of one pool on one node.
pub struct PoolUse<'a> {
    pub node: &'a StorageNode,
    pub report: &'a PoolReport,
    pub volumes: usize,
    /// By its volumes, its snapshots and its orphans.
    pub used: Bytes,
}

async fn list<K: Object>(client: &Client, filter: ListParams) -> Result<Vec<K>, ApiError> {
    client.all().list(filter).await
}

/// `None` if the user lacks the right.
pub fn if_allowed<T>(answer: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match answer {
        Err(error) if error.is_forbidden() => Ok(None),
        answer => answer.map(Some),
    }
}

/// A list that the commands can do without. If it is forbidden, its kind is added to `hidden_kinds`.
fn or_hidden<K: Object>(answer: Result<Vec<K>, ApiError>, hidden_kinds: &mut Vec<String>) -> Result<Vec<K>, ApiError> {
    let objects = if_allowed(answer)?;
    if objects.is_none() {
        hidden_kinds.push(K::kind(&()).into());
    }
    Ok(objects.unwrap_or_default())
}

/// Whether Kubernetes' three snapshot CRDs exist. `None` if the user may not read CRDs.
pub async fn has_snapshot_kinds(client: &Client) -> Result<Option<bool>, ApiError> {
    let definitions = client.all::<CustomResourceDefinition>();
    let read = async |plural: &str| definitions.get(&format!("{plural}.{}", volume_snapshot::GROUP)).await;
    let found =
        tokio::try_join!(read("volumesnapshots"), read("volumesnapshotcontents"), read("volumesnapshotclasses"));
    Ok(if_allowed(found)?.map(|found| matches!(found, (Some(_), Some(_), Some(_)))))
}

impl Cluster {
    pub async fn read(client: &Client) -> Result<Self, ApiError> {
        let every = ListParams::default;
        let named = |name: &str| every().fields(&format!("metadata.name={name}"));
        // Before the objects that claim them, so that no volume looks like an orphan that is none.
        let storage_nodes = list(client, every()).await?;
        let (nodes, registrations, pools, locals, volumes, claims, classes) = tokio::try_join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
        )?;
        let (filesystems, shares, rotations, directories, profiles) = tokio::try_join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
        )?;
        let (pods, warnings, drivers, leases, daemon_sets) = tokio::try_join!(
            list(client, every()),
            list(client, every().fields("type=Warning")),
            list(client, named(DRIVER)),
            list(client, named(controller::LEASE)),
            list::<DaemonSet>(client, named("mountwright-agent")),
        )?;
        let (snapshots, contents, local_snapshots, snapshot_classes, schedules, namespaces, has_kinds) = tokio::join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            has_snapshot_kinds(client),
        );
        let (moves, restores, replacements, quotas, stateful_sets) = tokio::join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every())
        );
        let (repositories, backups, stored_backups, backup_jobs) =
            tokio::join!(list(client, every()), list(client, every()), list(client, every()), list(client, every()));
        let mut hidden_kinds = Vec::new();
        let own_namespace = match daemon_sets.first().and_then(ResourceExt::namespace) {
            Some(name) => client.all().get(&name).await?,
            None => None,
        };
        Ok(Self {
            now: Timestamp::now(),
            is_partial: false,
            nodes,
            storage_nodes,
            registrations,
            pools,
            locals,
            volumes,
            claims,
            classes,
            filesystems,
            shares,
            rotations,
            directories,
            profiles,
            snapshots: or_hidden(snapshots, &mut hidden_kinds)?,
            contents: or_hidden(contents, &mut hidden_kinds)?,
            local_snapshots: or_hidden(local_snapshots, &mut hidden_kinds)?,
            snapshot_classes: or_hidden(snapshot_classes, &mut hidden_kinds)?,
            schedules: or_hidden(schedules, &mut hidden_kinds)?,
            moves: or_hidden(moves, &mut hidden_kinds)?,
            restores: or_hidden(restores, &mut hidden_kinds)?,
            replacements: or_hidden(replacements, &mut hidden_kinds)?,
            repositories: or_hidden(repositories, &mut hidden_kinds)?,
            backups: or_hidden(backups, &mut hidden_kinds)?,
            stored_backups: or_hidden(stored_backups, &mut hidden_kinds)?,
            backup_jobs: or_hidden(backup_jobs, &mut hidden_kinds)?,
            quotas: if_allowed(quotas)?.unwrap_or_default(),
            stateful_sets: if_allowed(stateful_sets)?.unwrap_or_default(),
            hidden_kinds,
            lacks_snapshot_kinds: has_kinds? == Some(false),
            namespaces: if_allowed(namespaces)?,
            pods,
            warnings,
            drivers,
            leases,
            daemon_sets,
            own_namespace,
        })
    }

    pub async fn read_namespace(client: &Client, namespace: &str) -> Result<Self, ApiError> {
        let mut hidden_kinds = Vec::new();
        Ok(Self {
            now: Timestamp::now(),
            is_partial: true,
            claims: client.within(namespace).list(ListParams::default()).await?,
            pods: client.within(namespace).list(ListParams::default()).await?,
            warnings: client.within(namespace).list(ListParams::default().fields("type=Warning")).await?,
            snapshots: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            moves: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            restores: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            backups: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            hidden_kinds,
            ..Self::default()
        })
    }

    /// All of it, or only the namespace for a user who may read no more.
    pub async fn read_as_allowed(client: &Client, namespace: &str) -> Result<Self, ApiError> {
        match Self::read(client).await {
            Err(error) if error.is_forbidden() => Self::read_namespace(client, namespace).await,
            cluster => cluster,
        }
    }

    /// The moves and the restores, oldest first.
    pub fn requests(&self) -> Vec<Request> {
        let restores = self.restores.iter().cloned().map(Request::from);
        let mut all = Vec::from_iter(self.moves.iter().cloned().map(Request::from).chain(restores));
        all.sort_by_key(|request| request.metadata.creation_timestamp.clone());
        all
    }

    /// The move or the restore of the claim that has not ended.
    pub fn request_for(&self, claim: &PersistentVolumeClaim) -> Option<Request> {
        self.requests().into_iter().find(|request| {
            request.metadata.namespace == claim.metadata.namespace
                && request.has_claim(&claim.name_any())
                && !request.status.phase.has_ended()
        })
    }

    /// What the VolumeBackup of this name stands for.
    pub fn backup(&self, namespace: &str, name: &str) -> Result<&StoredBackup, Unusable> {
        let wanted = format!("{namespace}/{name}");
        let backup = self.backups.iter().find(|backup| backup.key() == wanted).ok_or(Unusable::Missing)?;
        let labels = self.namespace(namespace).map(|found| found.labels().clone()).unwrap_or_default();
        let repository = named(&self.repositories, &backup.spec.repository);
        backup.resolve(repository, &labels, named(&self.stored_backups, &backup.stored_name()))
    }

    /// What tells this cluster's backups from another's. `None` if the user may not list namespaces.
    pub fn id(&self) -> Option<&String> {
        self.namespace("kube-system")?.metadata.uid.as_ref()
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        named(self.namespaces.as_ref()?, name)
    }

    /// A replacement goes on for a moment after its request is deleted.
    pub fn is_being_replaced(&self, claim: &PersistentVolumeClaim) -> bool {
        let uid = claim.uid().unwrap_or_default();
        self.replacements.iter().any(|replacement| replacement.is_replacing(&uid))
    }

    /// Whether the list of this kind is empty only because the user may not read it.
    pub fn hides<K: Object>(&self) -> bool {
        self.hidden_kinds.iter().any(|kind| *kind == K::kind(&()))
    }

    /// Whether a snapshot may have objects that the user cannot see.
    pub fn hides_snapshots(&self) -> bool {
        self.hides::<VolumeSnapshot>() || self.hides::<VolumeSnapshotContent>() || self.hides::<LocalSnapshot>()
    }

    /// Our content whose handle has the snapshot `id`, or will have it.
    pub fn content_of(&self, id: &str) -> Option<&VolumeSnapshotContent> {
        self.contents.iter().find(|content| content.is_ours() && content.snapshot_id().as_str() == id)
    }

    /// The free space of each working location of a pool on a node.
    fn free_in(&self, node: &str, pool: &str) -> Vec<Bytes> {
        let Some(node) = named(&self.storage_nodes, node) else { return Vec::new() };
        let working = node.pool_reports().iter().filter(|report| report.name == pool && report.problem.is_none());
        working.map(|report| report.capacity - self.pool_use(node, report).used).collect()
    }

    pub fn largest_free(&self, node: &str, pool: &str) -> Bytes {
        self.free_in(node, pool).into_iter().max().unwrap_or_default()
    }

    pub fn total_free(&self, node: &str, pool: &str) -> Bytes {
        self.free_in(node, pool).into_iter().sum()
    }

    pub fn pool_uses(&self) -> impl Iterator<Item = PoolUse<'_>> {
        let reports =
            self.storage_nodes.iter().flat_map(|node| node.pool_reports().iter().map(move |report| (node, report)));
        reports.map(|(node, report)| self.pool_use(node, report))
    }

    pub fn pool_use<'a>(&self, node: &'a StorageNode, report: &'a PoolReport) -> PoolUse<'a> {
        let here = self
            .locals
            .iter()
            .filter(|local| is_named(node, local.spec.node.as_str()) && local.spec.location == report.location);
        let used = here.clone().map(|local| local.spec.size).sum::<Bytes>() + report.snapshot_size + report.orphan_size;
        PoolUse { node, report, volumes: here.count(), used }
    }

    /// The claim with this `namespace/name`.
    pub fn claim(&self, wanted: &str) -> Option<&PersistentVolumeClaim> {
        let (namespace, name) = wanted.split_once('/')?;
        self.claims
            .iter()
            .find(|claim| is_named(*claim, name) && claim.metadata.namespace.as_deref() == Some(namespace))
    }

    /// The PersistentVolumes of the volume `id`.
    pub fn volumes_with_handle(&self, id: &str) -> Vec<&PersistentVolume> {
        // The comparison of the handle comes first only to save parsing every volume.
        let has_handle = |volume: &PersistentVolume| Some(volume.spec.as_ref()?.csi.as_ref()?.volume_handle == id);
        let is_ours = |volume: &PersistentVolume| Volume::parse(volume).driver() == Some(DRIVER);
        self.volumes.iter().filter(|volume| has_handle(volume) == Some(true) && is_ours(volume)).collect()
    }

    /// `None` if there is no such Node.
    pub fn is_up(&self, node: &str) -> Option<bool> {
        let mut conditions = named(&self.nodes, node)?.status.iter().flat_map(|status| &status.conditions).flatten();
        Some(conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"))
    }

    /// Whether the node's agent runs, and would act on a LocalVolume.
    pub fn is_served(&self, node: &StorageNode) -> bool {
        let has_stopped = condition::ready(node.conditions()).is_none_or(|ready| ready.reason == reason::STOPPED);
        self.is_up(&node.name_any()) == Some(true)
            && !has_stopped
            && self.agent_on(&node.name_any()).is_none_or(is_running)
    }

    pub fn component(&self, name: &str) -> impl Iterator<Item = &Pod> {
        let has = |pod: &Pod, key: &str, value: &str| pod.labels().get(key).is_some_and(|found| found == value);
        let [product_key, product] = PRODUCT_LABEL;
        self.pods
            .iter()
            .filter(move |pod| has(pod, product_key, product) && has(pod, "app.kubernetes.io/component", name))
    }

    /// Mountwright's namespace.
    pub fn home(&self) -> String {
        self.own_namespace.as_ref().map_or("mountwright".into(), ResourceExt::name_any)
    }

    pub fn controller_logs(&self) -> String {
        format!("kubectl -n {} logs -l app.kubernetes.io/component=controller --tail=-1", self.home())
    }

    /// The command that changes one of the chart's values.
    pub fn helm_set(&self, setting: &str) -> String {
        let release = self.daemon_sets.first().and_then(|set| set.labels().get("app.kubernetes.io/instance"));
        let release = release.map_or("mountwright", String::as_str);
        format!("`helm upgrade {release} CHART -n {} --reset-then-reuse-values --set {setting}`", self.home())
    }

    pub fn agent_on(&self, node: &str) -> Option<&Pod> {
        self.component("agent").find(|pod| node_of(pod) == Some(node))
    }

    pub fn warnings_on(&self, object: &impl ResourceExt) -> impl Iterator<Item = &Event> {
        let uid = object.uid();
        // Kubelet repeats this of every pod in a cluster that has no DNS, and starts the pod all the same.
        let is_noise = |event: &Event| event.reason.as_deref() == Some("MissingClusterDNS");
        self.warnings.iter().filter(move |event| event.involved_object.uid == uid && !is_noise(event))
    }

    pub fn latest_warning_on(&self, object: &impl ResourceExt) -> Option<&Event> {
        latest(self.warnings_on(object))
    }
}

pub fn latest<'a>(events: impl Iterator<Item = &'a Event>) -> Option<&'a Event> {
    let version = |event: &Event| event.resource_version().and_then(|text| text.parse::<u64>().ok());
    events.max_by_key(|event| (time_of(event), version(event)))
}

fn time_of(event: &Event) -> Option<Timestamp> {
    let repeated = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    repeated.or(event.event_time.as_ref()).map(|time| time.0).or(event.last_timestamp.as_ref().map(|time| time.0))
}

fn is_named(object: &impl ResourceExt, name: &str) -> bool {
    object.meta().name.as_deref() == Some(name)
}

pub fn named<'a, K: ResourceExt>(objects: &'a [K], name: &str) -> Option<&'a K> {
    objects.iter().find(|object| is_named(*object, name))
}

/// `namespace/name`, or the name of what has no namespace.
pub fn key(object: &impl ResourceExt) -> String {
    object.namespace().map_or_else(|| object.name_any(), |namespace| format!("{namespace}/{}", object.name_any()))
}

/// The start of a command about this object.
pub fn kubectl(object: &impl ResourceExt) -> String {
    object.namespace().map_or("kubectl".into(), |namespace| format!("kubectl -n {namespace}"))
}

/// The error for a name that the user has typed.
pub fn not_found(namespace: &str, kind: &str, name: &str) -> String {
    format!("namespace {namespace} has no {kind} {name}; -n chooses another namespace")
}

/// Whether the object with this key passes the flag `--namespace`.
pub fn is_within(namespace: Option<&str>, key: Option<&str>) -> bool {
    namespace
        .is_none_or(|namespace| key.and_then(|key| key.split_once('/')).is_some_and(|(found, _)| found == namespace))
}

/// Where a local volume's PersistentVolume says that it is.
pub fn attributes_of(volume: &PersistentVolume) -> Option<Attributes> {
    Volume::parse(volume).local_attributes().cloned()
}

/// The key of the claim that has the volume, had it, or that it is reserved for.
pub fn claim_of(volume: &PersistentVolume) -> Option<String> {
    Some(Volume::parse(volume).claim?.key())
}

/// The name of the PersistentVolume that the claim has or asks for.
pub fn volume_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref().filter(|name| !name.is_empty())
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// One healthy node `n`, whose pool `p` holds 1Gi, with `edit` applied to the whole as JSON.
    pub fn cluster(edit: impl FnOnce(&mut Value)) -> Cluster {
        let entry = api::storage_node::NodePool::new("p", api::local_volume::Location::directory("/p"));
        let pool = json!({"name": "p", "location": entry.location, "capacity": "1Gi", "unit": "1Mi", "digest": entry.digest()});
        let ready = json!([{"type": "Ready", "status": "True", "reason": "Serving", "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z"}]);
        let mut all = json!({
            "now": "2030-01-01T00:00:00Z",
            "nodes": [{"metadata": {"name": "n"}, "status": {"conditions": ready}}],
            "storage_nodes": [{"metadata": {"name": "n"}, "spec": {"pools": [pool]}, "status": {"conditions": ready, "pools": [pool],
                "machine": {"version": env!("CARGO_PKG_VERSION"), "kernel": "6.12", "swapsBeneath": true, "callersWait": true}}}],
            "registrations": [{"metadata": {"name": "n"}, "spec": {"drivers": [{"name": DRIVER, "nodeID": "n"}]}}],
            "pools": [{"metadata": {"name": "p"}, "spec": {"nodes": []}, "status": {"conditions": ready, "nodes": 1}}],
            "classes": [{"metadata": {"name": "c"}, "provisioner": DRIVER, "parameters": {"pool": "p"}, "mountOptions": ["noatime"]}],
            "drivers": [{"metadata": {"name": DRIVER}, "spec": {}}],
            "leases": [{"metadata": {}, "spec": {"holderIdentity": "a", "renewTime": "2030-01-01T00:00:00.000000Z"}}],
        });
        edit(&mut all);
        serde_json::from_value(all).unwrap()
    }

    pub fn report(all: &mut Value) -> &mut Value {
        &mut all["storage_nodes"][0]["status"]["pools"][0]
    }

    pub fn orphan(id: &str, claim: &str) -> Value {
        json!({"id": id, "size": "32Mi", "claim": claim, "storageClassName": "c", "filesystem": "xfs", "accessModes": ["ReadWriteOncePod"]})
    }

    pub const SNAPSHOT_ID: &str = "snap-ba7816bf8f01cfea414140de5dae2223";

    /// It was the VolumeSnapshot `team/monday`.
    pub fn orphan_snapshot(id: &str, taken: i64) -> Value {
        let origin = json!({"namespace": "team", "name": "monday", "className": "s", "claimName": "data"});
        json!({"id": id, "size": "8Mi", "filesystem": "xfs", "snapshot": {"taken": taken, "origin": origin}})
    }

    pub fn ready_condition(status: &str, reason: &str, message: &str) -> Value {
        json!([{"type": "Ready", "status": status, "reason": reason, "message": message, "lastTransitionTime": "2030-01-01T00:00:00Z"}])
    }

    /// The ready snapshot `team/monday` of the claim `data`, which is an hour old, and its class `s`.
    pub fn take_snapshot(all: &mut Value, node: &str) {
        let time = "2029-12-31T23:00:00Z";
        all["snapshot_classes"] = json!([{"kind": "VolumeSnapshotClass", "driver": DRIVER, "deletionPolicy": "Delete",
            "metadata": {"name": "s", "annotations": {volume_snapshot::IS_DEFAULT_CLASS: "true"}}}]);
        all["snapshots"] = json!([{"metadata": {"namespace": "team", "name": "monday", "uid": "s", "creationTimestamp": time},
            "spec": {"source": {"persistentVolumeClaimName": "data"}, "volumeSnapshotClassName": "s"},
            "status": {"readyToUse": true, "creationTime": time, "restoreSize": "32Mi"}}]);
        all["contents"] = json!([{"metadata": {"name": "snapcontent-s", "uid": "c", "creationTimestamp": time},
            "spec": {"driver": DRIVER, "deletionPolicy": "Delete", "source": {"volumeHandle": "a"},
                "volumeSnapshotRef": {"namespace": "team", "name": "monday", "uid": "s"}},
            "status": {"readyToUse": true, "snapshotHandle": format!("{SNAPSHOT_ID}:{node}:directory:/p")}}]);
        all["local_snapshots"] = json!([{"metadata": {"name": SNAPSHOT_ID, "creationTimestamp": time},
            "spec": {"state": "Committed", "node": node, "location": {"directory": "/p"}},
            "status": {"conditions": ready_condition("True", "Available", ""), "size": "32Mi", "room": "8Mi",
                "method": "DeviceMapper", "pauseMilliseconds": 12}}]);
    }

    /// Sets that snapshot back to not ready, with this reason and message from its agent.
    pub fn unready_snapshot(all: &mut Value, reason: &str, message: &str) {
        all["snapshots"][0]["status"]["readyToUse"] = json!(false);
        all["contents"][0]["status"]["readyToUse"] = json!(false);
        all["local_snapshots"][0]["status"] = json!({"conditions": ready_condition("False", reason, message), "progress": {"done": "2Mi", "total": "8Mi"}});
    }

    /// A bound volume of the claim `team/data`, and that claim.
    pub fn bind(all: &mut Value, id: &str, node: &str) {
        all["volumes"] = json!([{"metadata": {"name": id, "uid": "v"}, "status": {"phase": "Bound"}, "spec": {
            "accessModes": ["ReadWriteOnce"], "persistentVolumeReclaimPolicy": "Delete", "capacity": {"storage": "32Mi"},
            "claimRef": {"namespace": "team", "name": "data", "uid": "1"},
            "csi": {"driver": DRIVER, "volumeHandle": id, "volumeAttributes": {"node": node, "pool": "p", "directory": "/p"}}}}]);
        all["claims"] = json!([{"metadata": {"namespace": "team", "name": "data", "uid": "1"}, "spec": {"volumeName": id}, "status": {"phase": "Bound"}}]);
    }
}
