//! Keeps autoscalers from removing a node that holds the only copy of something. To them, a node whose volumes
//! have no pods is empty. An annotation that someone else has set is never changed or removed.

use std::{collections::BTreeMap, sync::Arc};

use api::{LocalVolume, NodeName, StorageNode};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use runtime::{ApiError, Cache, Cached, Client, Index, Queue, Selection};
use serde_json::{Map, Value, json};

use crate::{
    cluster::Cluster,
    feature::{Feature, PARALLEL_JOBS, Setup, UNHURRIED},
};

/// Those of the cluster autoscaler and of Karpenter. The chart's admission policy lists them too.
const ANNOTATIONS: [&str; 2] = ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
/// Names those of them that we have set.
const SET_BY_US: &str = "mountwright.dev/holds-data";

pub(crate) struct Autoscalers {
    is_enabled: bool,
    client: Client,
    cluster: Arc<Cluster>,
    nodes: Arc<Cache<Annotated>>,
    volumes_by_node: Index<NodeName, OnNode>,
    queue: Queue<NodeName>,
}

/// A Node, with only the annotations above.
#[derive(PartialEq)]
struct Annotated {
    name: NodeName,
    annotations: BTreeMap<String, String>,
}

impl Cached for Annotated {
    type Source = Node;

    fn from_source(node: Node) -> Option<Self> {
        let mut annotations = node.metadata.annotations.unwrap_or_default();
        annotations.retain(|key, _| key == SET_BY_US || ANNOTATIONS.contains(&key.as_str()));
        Some(Self { name: NodeName(node.metadata.name?), annotations })
    }
}

#[derive(PartialEq)]
struct OnNode(NodeName);

impl Cached for OnNode {
    type Source = LocalVolume;

    fn from_source(volume: LocalVolume) -> Option<Self> {
        Some(Self(volume.spec.node))
    }
}

impl Feature for Autoscalers {
    fn start(setup: &mut Setup) -> Arc<Self> {
        let volumes = setup.wiring.cache::<OnNode>(Selection::all());
        let feature = Arc::new(Self {
            is_enabled: setup.config.protect_nodes,
            client: setup.client.clone(),
            cluster: setup.cluster.clone(),
            nodes: setup.wiring.cache(Selection::all()),
            volumes_by_node: volumes.index(|OnNode(node)| [node.clone()]),
            queue: Queue::default(),
        });
        volumes.on_change(&feature, |feature, OnNode(node)| feature.wake(node));
        feature.nodes.on_change(&feature, |feature, node| feature.wake(&node.name));
        setup.cluster.storage_nodes.on_change(&feature, |feature, node| feature.wake(&NodeName(node.name_any())));
        setup.wiring.jobs(&feature, &feature.queue, PARALLEL_JOBS, Self::reconcile);
        feature
    }
}

impl Autoscalers {
    /// An autoscaler waits for minutes before it removes a node.
    fn wake(&self, node: &NodeName) {
        self.queue.add_within(node.clone(), UNHURRIED);
    }

    async fn reconcile(self: Arc<Self>, name: NodeName) -> Result<(), ApiError> {
        let Some(node) = self.nodes.get(name.as_str()) else { return Ok(()) };
        let Some(storage_node) = self.cluster.storage_nodes.get(name.as_str()) else { return Ok(()) };
        let holds_data = !self.volumes_by_node.first(&name, 1).is_empty() || holds_other_data(&storage_node);
        let changes = changes(&node.annotations, self.is_enabled && holds_data);
        if !changes.is_empty() {
            let patch = json!({"metadata": {"annotations": changes}});
            self.client.all::<Node>().patch_regardless(name.as_str(), patch).await?;
        }
        Ok(())
    }
}

/// A FUSE client may be uploading, also after its last pod has gone. While pods use it, they decide.
fn holds_other_data(node: &StorageNode) -> bool {
    node.pool_reports().iter().any(|report| report.orphan_count > 0)
        || node.unsent_files().next().is_some()
        || node.status.iter().flat_map(|status| &status.remotes).any(|report| !report.in_use)
}

/// A merge patch for the annotations.
fn changes(present: &BTreeMap<String, String>, protect: bool) -> Map<String, Value> {
    let ours = Vec::from_iter(present.get(SET_BY_US).into_iter().flat_map(|names| names.split(',')));
    let is_ours = |key: &&str| ours.contains(key);
    let mut wanted: BTreeMap<&str, Option<String>> = BTreeMap::new();
    if protect {
        let keys = Vec::from_iter(ANNOTATIONS.into_iter().filter(|key| is_ours(key) || !present.contains_key(*key)));
        wanted.extend(keys.iter().filter(|key| !present.contains_key(**key)).map(|key| (*key, Some("true".into()))));
        wanted.insert(SET_BY_US, Some(keys.join(",")).filter(|names| !names.is_empty()));
    } else {
        let is_untouched = |key: &&str| present.get(*key).is_some_and(|value| value == "true");
        wanted.extend(ANNOTATIONS.into_iter().filter(is_ours).filter(is_untouched).map(|key| (key, None)));
        wanted.insert(SET_BY_US, None);
    }
    wanted.retain(|key, value| present.get(*key) != value.as_ref());
    wanted.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::testing::merged;

    #[test]
    fn protection_comes_and_goes_and_leaves_an_administrators_annotation_alone() {
        let [autoscaler, karpenter] = ANNOTATIONS;
        let after = |annotations: &Value, protect| {
            let changed = merged(
                annotations.clone(),
                changes(&serde_json::from_value(annotations.clone()).unwrap(), protect).into(),
            );
            assert_eq!(changes(&serde_json::from_value(changed.clone()).unwrap(), protect), Map::new());
            changed
        };
        for (own, expected) in
            [(json!({}), "true"), (json!({autoscaler: "true"}), "true"), (json!({autoscaler: "false"}), "false")]
        {
            let protected = after(&own, true);
            assert_eq!([&protected[autoscaler], &protected[karpenter]], [expected, "true"]);
            assert_eq!(after(&protected, false), own);
        }
    }
}
