//! The cluster as it is now, read once, and the questions that several commands ask of it.

mod read;
#[cfg(test)]
pub mod tests;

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
    volume_snapshot::{VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent},
};
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, StatefulSet},
    coordination::v1::Lease,
    core::v1::{Event, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    storage::v1::{CSIDriver, CSINode, StorageClass},
};
use kube::ResourceExt;
use runtime::client::Object;

pub use self::read::{has_snapshot_kinds, if_allowed};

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
    /// Empty until [`Self::with_stored_backups`].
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

impl Cluster {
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
