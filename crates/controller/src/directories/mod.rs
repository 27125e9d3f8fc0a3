//! Node directories. `resolve` turns each NodeDirectory into plain paths, and `plan` fits those into each node's
//! StorageNode and sums up the nodes' reports. This module writes both.

mod plan;
mod resolve;

use std::sync::Arc;

use api::{NodeDirectory, condition, storage_node::StorageNodeSpec};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use runtime::{
    ApiError, Client, Queue,
    events::{RECHECK, Recorder},
};

use self::plan::View;
use crate::{
    cluster::Node,
    feature::{Feature, PARALLEL_JOBS, SOON, Setup, UNHURRIED},
    metrics::{Metric, Samples},
    storage_nodes::{Part, StorageNodes},
};

pub(crate) struct Directories {
    view: View,
    client: Client,
    events: Arc<Recorder>,
    storage_nodes: Arc<StorageNodes>,
    /// Of the names of NodeDirectories whose status is to be written.
    queue: Queue<String>,
}

impl Feature for Directories {
    const METRICS: &'static [Metric<Self>] = &[Metric::new(
        "mountwright_directory_ready",
        &["name"],
        "1 if every node has the NodeDirectory's directories",
        Self::sample_readiness,
    )];

    fn kinds() -> Vec<CustomResourceDefinition> {
        vec![NodeDirectory::crd()]
    }

    fn start(setup: &mut Setup) -> Arc<Self> {
        let directories = Arc::new(Self {
            view: View::new(&mut setup.wiring, setup.cluster.clone()),
            client: setup.client.clone(),
            events: setup.events.clone(),
            storage_nodes: setup.feature(),
            queue: Queue::default(),
        });
        directories.storage_nodes.register(directories.clone());
        setup.cluster.on_node_change(&directories, |directories, _| directories.wake_statuses());
        setup.cluster.on_storage_node_change(&directories, |directories, _| directories.wake_statuses());
        directories.view.directories.on_change(&directories, |directories, _| directories.paths_changed());
        directories.view.stateful_sets.on_change(&directories, |directories, set| {
            if directories.view.directories.all().iter().any(|directory| set.is_selected_by(&directory.spec)) {
                directories.paths_changed();
            }
        });
        setup.wiring.jobs(&directories, &directories.queue, PARALLEL_JOBS, Self::write_status);
        directories
    }
}

impl Part for Directories {
    fn fill(&self, node: &Node, spec: &mut StorageNodeSpec) {
        spec.directories = plan::for_node(&self.view, &plan::resolve_all(&self.view), node).sets;
    }
}

impl Directories {
    fn paths_changed(&self) {
        self.storage_nodes.wake_all_within(SOON);
        self.wake_statuses();
    }

    fn wake_statuses(&self) {
        for directory in self.view.directories.all() {
            self.queue.add_within(directory.name_any(), UNHURRIED);
        }
    }

    async fn write_status(self: Arc<Self>, name: String) -> Result<(), ApiError> {
        let Some(directory) = self.view.directories.get(&name) else { return Ok(()) };
        let plan::Summary { mut status, verdict, refusals } = plan::sum_up(&self.view, &name);
        for (stateful_set, problem) in refusals {
            self.events.record(stateful_set, problem);
            self.queue.add_within(name.clone(), RECHECK);
        }
        let previous = directory.status.as_ref().map_or(&[][..], |status| &status.conditions);
        status.conditions = verdict.into_conditions(directory.metadata.generation, previous);
        if directory.status.as_ref() != Some(&status) {
            self.client.all::<NodeDirectory>().set_status(&(&directory.metadata).into(), status).await?;
        }
        Ok(())
    }

    fn sample_readiness(&self) -> Samples {
        let is_ready =
            |found: &NodeDirectory| found.status.as_ref().is_some_and(|status| condition::is_ready(&status.conditions));
        self.view.directories.all().iter().map(|found| (vec![found.name_any()], is_ready(found).into())).collect()
    }
}
