//! One CSIStorageCapacity for each node and each class that waits for a consumer. The scheduler
//! sends a claim only where one of them shows room.

use std::collections::BTreeMap;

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
    PATIENCE,
    room::{self, Absence},
};
use crate::{Controller, Job, observed::Class};

pub(crate) const DRIVER_LABEL: &str = "csi.storage.k8s.io/drivername";

/// A remote filesystem's size is not ours to know, but the scheduler needs a figure.
const UNLIMITED: Bytes = Bytes(1 << 60);

struct Offer {
    class: std::sync::Arc<Class>,
    total: Bytes,
    largest: Bytes,
}

pub(crate) async fn publish(controller: &Controller, node: &NodeName) -> Result<(), ApiError> {
    let (mut offers, awaits_report) = (offers(controller, node), awaits_report(controller, node));
    let capacities = controller.client.within::<CSIStorageCapacity>(&controller.config.namespace);
    for found in controller.observed.capacities.find(node.as_str()) {
        match offers.remove(&found.revision.name) {
            None if awaits_report => {}
            None => capacities.delete(&found.revision).await?,
            Some(offer) if (found.total, found.largest) != (Some(offer.total), Some(offer.largest)) => {
                capacities
                    .patch(&found.revision, json!({"capacity": offer.total, "maximumVolumeSize": offer.largest}))
                    .await?;
            }
            Some(_) => {}
        }
    }
    for (name, offer) in offers {
        capacities.create(&object(name, node, offer)).await?;
    }
    Ok(())
}

/// Any change to a StorageNode outdates its report for a moment. Its offers stand meanwhile, or the scheduler
/// would pass the node over.
fn awaits_report(controller: &Controller, node: &NodeName) -> bool {
    let mut memory = controller.memory.lock();
    if room::absence(&controller.observed, node) != Some(Absence::Unreported) {
        memory.unreported.remove(node);
        return false;
    }
    let left = PATIENCE.checked_sub(memory.unreported.entry(node.clone()).or_insert_with(Instant::now).elapsed());
    left.inspect(|left| controller.queue.add_within(Job::Capacity(node.clone()), *left)).is_some()
}

/// What the node offers now, by the name of its object.
fn offers(controller: &Controller, node: &NodeName) -> BTreeMap<String, Offer> {
    let memory = controller.memory.lock();
    let ends = memory
        .reservations_on(node)
        .map(|(_, kept)| kept.until)
        .chain(memory.detours_around(node).map(|(_, detour)| detour.until));
    if let Some(end) = ends.min() {
        controller.queue.add_within(Job::Capacity(node.clone()), end - Instant::now());
    }

    let rooms = room::on_node(&controller.observed, &memory, node, &[]).unwrap_or_default();
    let offer = |class: std::sync::Arc<Class>| {
        let name = format!("mountwright-{}", digest(&format!("{node}/{}", class.uid)));
        if class.is_remote() {
            let offered = class.waits_for_consumer && controller.observed.nodes.get(node.as_str()).is_some();
            return offered.then_some((name, Offer { class, total: UNLIMITED, largest: UNLIMITED }));
        }
        // The scheduler reads capacity only for a provisioner that is a CSI driver.
        let parameters = Parameters::parse(&class.parameters)
            .ok()
            .filter(|_| class.waits_for_consumer && class.provisioner == DRIVER)?;
        let free = room::free_in(&rooms, &parameters.pool);
        // The scheduler compares the claim's own figure, and does not know that we round it up.
        let largest =
            Some(free.clone().max()?).filter(|most| *most >= parameters.filesystem.minimum_size()).unwrap_or_default();
        let detours = memory.detours_around(node).filter(|(_, detour)| detour.class == class.name);
        let largest = detours.map(|(_, detour)| detour.size - Bytes(1)).fold(largest, Bytes::min);
        Some((name, Offer { total: free.sum(), largest, class }))
    };
    controller.observed.classes.all().into_iter().filter_map(offer).collect()
}

fn object(name: String, node: &NodeName, offer: Offer) -> CSIStorageCapacity {
    let owner = OwnerReference {
        api_version: "storage.k8s.io/v1".into(),
        kind: "StorageClass".into(),
        name: offer.class.name.clone(),
        uid: offer.class.uid.clone(),
        ..Default::default()
    };
    CSIStorageCapacity {
        metadata: ObjectMeta {
            name: Some(name),
            labels: Some([(DRIVER_LABEL.into(), DRIVER.into()), (NODE_LABEL.into(), node.label())].into()),
            annotations: Some([(NODE_LABEL.into(), node.to_string())].into()),
            owner_references: Some(vec![owner]),
            ..Default::default()
        },
        storage_class_name: offer.class.name.clone(),
        node_topology: Some(LabelSelector {
            match_labels: Some([(NODE_LABEL.into(), node.label())].into()),
            match_expressions: None,
        }),
        capacity: Some(api::builtin::quantity(offer.total)),
        maximum_volume_size: Some(api::builtin::quantity(offer.largest)),
    }
}
