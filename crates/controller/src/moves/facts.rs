//! Gathers what admission rests on. Moves are rare, so a tenant's objects are read from the API server when one
//! needs them, and are kept in no cache.

use std::collections::BTreeSet;

use api::{
    LocalVolume, StoragePool, VolumeReplacement,
    persistent_volume::Volume,
    selector::Labels,
    volume_move::{Aim, Request},
};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Cached};

use super::{
    Moves,
    admission::{self, Facts, Obstacle, Stored},
};

/// A Node with only what decides which pods it takes.
#[derive(PartialEq)]
pub(super) struct NodeRules(Node);

impl Cached for NodeRules {
    type Source = Node;

    fn from_source(node: Node) -> Option<Self> {
        let metadata =
            kube::api::ObjectMeta { name: node.metadata.name, labels: node.metadata.labels, ..Default::default() };
        Some(Self(Node { metadata, spec: node.spec, status: None }))
    }
}

pub(super) struct Gathered {
    claims: Vec<PersistentVolumeClaim>,
    pub(super) pods: Vec<Pod>,
    stateful_sets: Vec<StatefulSet>,
    quotas: Vec<ResourceQuota>,
    volumes: Vec<PersistentVolume>,
    classes: Vec<StorageClass>,
}

impl Moves {
    pub(super) async fn gather(&self, request: &Request) -> Result<Gathered, ApiError> {
        let namespace = request.namespace();
        let every = ListParams::default;
        let (claims, pods, quotas) =
            (self.client.within(namespace), self.client.within(namespace), self.client.within(namespace));
        let classes = self.client.all();
        let (claims, pods, quotas, classes): (Vec<PersistentVolumeClaim>, Vec<Pod>, Vec<ResourceQuota>, _) =
            tokio::try_join!(claims.list(every()), pods.list(every()), quotas.list(every()), classes.list(every()))?;

        let stateful_sets: Vec<StatefulSet> = self.client.within(namespace).list(every()).await?;
        let all_pods = [pods.clone(), admission::future_pods(&stateful_sets, &claims)].concat();
        let related = admission::related_claims(&request.claim_name, &all_pods);
        let mut names = BTreeSet::new();
        for claim in &claims {
            let Some(spec) = &claim.spec else { continue };
            let Some(name) = &spec.volume_name else { continue };
            // A quota counts these too.
            let has_changed_class =
                self.cluster.volumes.get(name).is_some_and(|volume| volume.class != spec.storage_class_name);
            if related.contains(&claim.name_any()) || (has_changed_class && !quotas.is_empty()) {
                let local = self.cluster.volumes.get(name).and_then(|volume| Some(volume.local.as_ref()?.id.clone()));
                names.extend(local.iter().flat_map(|id| self.volumes.names_with_handle(id)).chain([name.clone()]));
            }
        }
        let mut volumes = Vec::new();
        for name in &names {
            volumes.extend(self.client.all::<PersistentVolume>().get(name).await?);
        }
        Ok(Gathered { claims, pods, stateful_sets, quotas, volumes, classes })
    }

    /// Adds what the caches have. It does not wait, so the room that `judge` finds is still there when it returns.
    pub(super) fn with_facts<T>(
        &self,
        request: &Request,
        gathered: &Gathered,
        judge: impl FnOnce(&Facts<'_>) -> T,
    ) -> T {
        let cluster = &self.cluster;
        let from = match &request.aim {
            Aim::Restore(from) => from.clone(),
            Aim::Move { .. } => Default::default(),
        };
        let id_of = |volume: &PersistentVolume| {
            Volume::parse(volume).local_handle().map_or_else(|| volume.name_any(), Into::into)
        };
        let ids = BTreeSet::from_iter(gathered.volumes.iter().map(id_of).chain(from.original_id));
        let locals: Vec<LocalVolume> = ids.iter().filter_map(|id| self.volumes.local(id)).collect();
        let replacements: Vec<VolumeReplacement> = self.replacements_in(request.namespace());
        let nodes = Vec::from_iter(self.nodes.all().iter().map(|node| node.0.clone()));
        let pools: Vec<StoragePool> = cluster.pools.all().iter().map(|pool| pool.0.clone()).collect();
        let namespace = cluster.namespaces.get(request.namespace());
        let no_labels = Labels::new();
        judge(&Facts {
            claims: &gathered.claims,
            pods: &gathered.pods,
            stateful_sets: &gathered.stateful_sets,
            quotas: &gathered.quotas,
            namespace_labels: namespace.as_ref().map_or(&no_labels, |namespace| &namespace.labels),
            volumes: &gathered.volumes,
            locals: &locals,
            replacements: &replacements,
            nodes: &nodes,
            classes: &gathered.classes,
            pools: &pools,
            snapshot: from.snapshot_name.map(|name| self.find_snapshot(request.namespace(), &name)),
            backup: from.backup_name.map(|name| cluster.backup(&format!("{}/{name}", request.namespace()))),
            room: &|node, wanted| self.volumes.room_on(node, wanted),
        })
    }

    fn find_snapshot(&self, namespace: &str, name: &str) -> Result<Stored, Obstacle> {
        let snapshots = &self.cluster.snapshots;
        let snapshot = snapshots.objects.get(&format!("{namespace}/{name}"));
        let content = snapshot.as_ref().and_then(|snapshot| snapshots.contents.get(&snapshot.content_name()));
        let local = content.as_ref().and_then(|content| snapshots.locals.get(content.snapshot_id().as_str()));
        Stored::of_snapshot(
            name,
            snapshot.as_deref().map(|snapshot| &**snapshot),
            content.as_deref().map(|content| &**content),
            local.as_deref().map(|local| &local.0),
        )
    }
}
