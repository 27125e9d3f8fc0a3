//! One CSIStorageCapacity for each node and each class that waits for a consumer. The scheduler
//! sends a claim only where one of them shows enough space.

use std::{collections::BTreeMap, sync::Arc};

use api::{
    Bytes, NodeName,
    names::{DRIVER, NODE_LABEL, digest},
    parameters::Parameters,
};
use k8s_openapi::{
    api::storage::v1::CSIStorageCapacity,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference},
};
use kube::api::ObjectMeta;
use runtime::ApiError;
use serde_json::json;
use tokio::time::Instant;

use super::{
    Volumes,
    memory::Memory,
    objects::Capacity,
    plan::{Job, PATIENCE},
    space::{self, Unusable},
    view::View,
};
use crate::cluster::Class;

/// A remote filesystem's size is not ours to know, but the scheduler needs a figure.
const UNLIMITED: Bytes = Bytes(1 << 60);

enum Offer {
    Space {
        class: Arc<Class>,
        total: Bytes,
        largest: Bytes,
    },
    /// A report is on its way. The last figures stand meanwhile, or the scheduler would pass the node over.
    AsBefore,
}

struct Offers {
    /// By the name of each one's object.
    by_name: BTreeMap<String, Offer>,
    /// When they change even if no object does.
    until: Option<Instant>,
}

impl Volumes {
    pub(super) async fn publish_capacity(&self, node: &NodeName) -> Result<(), ApiError> {
        let now = Instant::now();
        let Offers { mut by_name, until } = plan(&self.view, &mut self.memory.lock(), node, now);
        if let Some(until) = until {
            self.queue.add_within(Job::Capacity(node.clone()), until - now);
        }
        let capacities = self.client.within::<CSIStorageCapacity>(&self.view.config.namespace);
        for found in self.view.capacities_by_node.get(node) {
            match by_name.remove(&found.revision.name) {
                None => capacities.delete(&found.revision).await?,
                Some(Offer::Space { total, largest, .. })
                    if (found.total, found.largest) != (Some(total), Some(largest)) =>
                {
                    capacities.patch(&found.revision, json!({"capacity": total, "maximumVolumeSize": largest})).await?;
                }
                Some(_) => {}
            }
        }
        for (name, offer) in by_name {
            if let Offer::Space { class, total, largest } = offer {
                capacities.create(&object(name, node, &class, total, largest)).await?;
            }
        }
        Ok(())
    }
}

fn plan(view: &View, memory: &mut Memory, node: &NodeName, now: Instant) -> Offers {
    let spaces = space::on_node(view, memory, node, &[], now).unwrap_or_default();
    let report_due = if spaces.iter().any(|space| space.free == Err(Unusable::Unreported)) {
        Some(*memory.unreported_since.entry(node.clone()).or_insert(now) + PATIENCE).filter(|due| *due > now)
    } else {
        memory.unreported_since.remove(node);
        None
    };

    let offer = |class: Arc<Class>| {
        if class.remote_filesystem().is_some() {
            view.cluster.nodes.get(node.as_str())?;
            return Some(Offer::Space { class, total: UNLIMITED, largest: UNLIMITED });
        }
        let parameters = Parameters::parse(&class.parameters).ok()?;
        if space::is_unreported(&spaces, &parameters.pool) {
            return report_due.map(|_| Offer::AsBefore);
        }
        let free = space::free_in(&spaces, &parameters.pool);
        let mut largest = free.clone().max()?;
        // The scheduler compares the claim's own figure, and does not know that we round it up.
        if largest < parameters.filesystem.minimum_size() {
            largest = Bytes::ZERO;
        }
        for (_, exclusion) in memory.exclusions_of(node, now).filter(|(_, exclusion)| exclusion.class == class.name) {
            largest = largest.min(exclusion.size - Bytes(1));
        }
        Some(Offer::Space { total: free.sum(), largest, class })
    };
    // The scheduler reads capacity only for a provisioner that is a CSI driver.
    let is_scheduled = |class: &Arc<Class>| class.waits_for_consumer && class.provisioner == DRIVER;
    let classes = view.cluster.classes.all().into_iter().filter(is_scheduled);
    let by_name = classes.filter_map(|class| Some((object_name(node, &class), offer(class)?))).collect();

    let reservations = memory.reservations_on(node, now).map(|(_, reservation)| reservation.until);
    let exclusions = memory.exclusions_of(node, now).map(|(_, exclusion)| exclusion.until);
    Offers { by_name, until: reservations.chain(exclusions).chain(report_due).min() }
}

fn object_name(node: &NodeName, class: &Class) -> String {
    format!("mountwright-{}", digest(&format!("{node}/{}", class.uid)))
}

fn object(name: String, node: &NodeName, class: &Class, total: Bytes, largest: Bytes) -> CSIStorageCapacity {
    let owner = OwnerReference {
        api_version: "storage.k8s.io/v1".into(),
        kind: "StorageClass".into(),
        name: class.name.clone(),
        uid: class.uid.clone(),
        ..Default::default()
    };
    CSIStorageCapacity {
        metadata: ObjectMeta {
            name: Some(name),
            labels: Some([(Capacity::DRIVER_LABEL.into(), DRIVER.into()), (NODE_LABEL.into(), node.label())].into()),
            annotations: Some([(NODE_LABEL.into(), node.to_string())].into()),
            owner_references: Some(vec![owner]),
            ..Default::default()
        },
        storage_class_name: class.name.clone(),
        node_topology: Some(LabelSelector {
            match_labels: Some([(NODE_LABEL.into(), node.label())].into()),
            match_expressions: None,
        }),
        capacity: Some(api::builtin::quantity(total)),
        maximum_volume_size: Some(api::builtin::quantity(largest)),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use api::{LocalVolume, StorageNode, StoragePool};
    use k8s_openapi::api::{
        core::v1::{Node, PersistentVolumeClaim},
        storage::v1::StorageClass,
    };

    use super::*;
    use crate::{
        cluster::testing::{conditions, merged, node_that_is_down},
        volumes::testing::{Scene, claim_on, class, local, pool, storage_node, with_report},
    };

    /// The largest volume that the node offers.
    pub(in crate::volumes) fn offered(scene: &mut Scene, node: &str) -> String {
        let offers = plan(&scene.fixture.view, &mut scene.memory, &node.into(), scene.now.instant);
        match offers.by_name.into_values().next() {
            Some(Offer::Space { largest, .. }) => largest.coarse().to_string(),
            Some(Offer::AsBefore) => "as before".into(),
            None => "nothing".into(),
        }
    }

    #[test]
    fn a_node_offers_what_no_volume_orphan_or_reservation_takes() {
        type Change = fn(&mut Scene);
        let cases: [(&str, Change, &str); 11] = [
            ("empty", |_| (), "1000Mi"),
            ("a volume", |scene| scene.put::<LocalVolume>(local("c", "Committed", None)), "900Mi"),
            ("one being erased", |scene| scene.put::<LocalVolume>(local("c", "Erase", None)), "900Mi"),
            ("orphans", |scene| scene.put::<StorageNode>(with_report("n1", json!({"orphanSize": "300Mi"}))), "700Mi"),
            (
                "a reservation",
                |scene| {
                    scene.put::<PersistentVolumeClaim>(claim_on("n1", "a/c", "400Mi"));
                    scene.plan("c");
                },
                "600Mi",
            ),
            ("too little for ext4", |scene| scene.put::<StorageNode>(storage_node("n1", "15Mi")), "0"),
            ("a fault", |scene| scene.put::<StorageNode>(with_report("n1", json!({"problem": "no disk"}))), "nothing"),
            ("down", |scene| scene.put::<Node>(node_that_is_down("n1")), "nothing"),
            (
                "a stopped agent",
                |scene| {
                    let stopped = json!({"status": {"conditions": conditions("Stopped", "")}});
                    scene.put::<StorageNode>(merged(storage_node("n1", "1000Mi"), stopped));
                },
                "nothing",
            ),
            (
                "immediate binding",
                |scene| scene.put::<StorageClass>(merged(class(), json!({"volumeBindingMode": "Immediate"}))),
                "nothing",
            ),
            (
                "a remote filesystem",
                |scene| scene.put::<StorageClass>(merged(class(), json!({"parameters": {"filesystem": "f"}}))),
                "1Ei",
            ),
        ];
        for (case, change, expected) in cases {
            let mut scene = Scene::new();
            change(&mut scene);
            assert_eq!(offered(&mut scene, "n1"), expected, "{case}");
        }
    }

    #[test]
    fn the_last_figures_stand_for_30_s_after_a_pool_has_changed() {
        let mut scene = Scene::new();
        scene
            .put::<StoragePool>(merged(pool(), json!({"spec": {"nodes": [{"file": {"path": "/p", "limit": "1Gi"}}]}})));
        assert_eq!(offered(&mut scene, "n1"), "as before");
        assert_eq!(offered(scene.after(29), "n1"), "as before");
        assert_eq!(offered(scene.after(1), "n1"), "nothing");
    }
}
