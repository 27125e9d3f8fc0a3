//! The surroundings of a claim: classes, namespaces, nodes and published capacity.

use std::collections::BTreeMap;

use api::{
    Bytes, NodeName,
    names::{DRIVER, NODE_LABEL},
    selector::Labels,
};
use k8s_openapi::{
    api::{
        core::v1::{self as core, TopologySelectorTerm},
        storage::v1::{CSIStorageCapacity, StorageClass},
    },
    apimachinery::pkg::api::resource::Quantity,
};
use runtime::{Cached, client::Revision};

/// A storage class. Only those that we serve are kept.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Class {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) provisioner: String,
    pub(crate) parameters: BTreeMap<String, String>,
    pub(crate) waits_for_consumer: bool,
    pub(crate) reclaim_policy: Option<String>,
    pub(crate) mount_options: Option<Vec<String>>,
    pub(crate) allowed_topologies: Vec<TopologySelectorTerm>,
}

impl Cached for Class {
    type Source = StorageClass;

    fn from_source(class: StorageClass) -> Option<Self> {
        // local-lvm-provisioner ignored parameters and mount options, so its classes may hold anything.
        let (parameters, mount_options) = if class.provisioner == DRIVER {
            (class.parameters.unwrap_or_default(), class.mount_options)
        } else {
            ([("pool".into(), crate::local_lvm::POOL.into())].into(), None)
        };
        Some(Self {
            name: class.metadata.name?,
            uid: class.metadata.uid?,
            provisioner: class.provisioner,
            parameters,
            waits_for_consumer: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            reclaim_policy: class.reclaim_policy,
            mount_options,
            allowed_topologies: class.allowed_topologies.unwrap_or_default(),
        })
    }
}

impl Class {
    pub(crate) fn is_remote(&self) -> bool {
        self.parameters.contains_key(api::remote_filesystem::FILESYSTEM)
    }

    pub(crate) fn allows(&self, node: &Node) -> bool {
        let matches = |term: &TopologySelectorTerm| {
            let mut requirements = term.match_label_expressions.iter().flatten();
            requirements.all(|wanted| node.labels.get(&wanted.key).is_some_and(|value| wanted.values.contains(value)))
        };
        self.allowed_topologies.is_empty() || self.allowed_topologies.iter().any(matches)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Namespace {
    pub(crate) labels: Labels,
}

impl Cached for Namespace {
    type Source = core::Namespace;

    fn from_source(namespace: core::Namespace) -> Option<Self> {
        Some(Self { labels: namespace.metadata.labels.unwrap_or_default() })
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Node {
    pub(crate) name: NodeName,
    pub(crate) uid: String,
    pub(crate) labels: Labels,
    /// Its external addresses, and then its internal ones.
    pub(crate) addresses: Vec<String>,
    /// Its `Ready` condition is False or Unknown.
    pub(crate) down: bool,
    pub(crate) cordoned: bool,
    /// A taint keeps ordinary pods away.
    pub(crate) tainted: bool,
}

impl Cached for Node {
    type Source = core::Node;

    fn from_source(node: core::Node) -> Option<Self> {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let (conditions, addresses) = (status.conditions, status.addresses.unwrap_or_default());
        let of_kind =
            |kind| addresses.iter().filter(move |found| found.type_ == kind).map(|found| found.address.clone());
        Some(Self {
            name: NodeName(node.metadata.name?),
            uid: node.metadata.uid?,
            labels: node.metadata.labels.unwrap_or_default(),
            addresses: of_kind("ExternalIP").chain(of_kind("InternalIP")).collect(),
            down: conditions.iter().flatten().any(|condition| condition.type_ == "Ready" && condition.status != "True"),
            cordoned: spec.unschedulable.unwrap_or_default(),
            tainted: spec.taints.iter().flatten().any(|taint| taint.effect != "PreferNoSchedule"),
        })
    }
}

/// An agent's pod, found by its node's name.
#[derive(Debug, PartialEq)]
pub(crate) struct AgentPod {
    pub(crate) node: NodeName,
    pub(crate) running: bool,
}

impl Cached for AgentPod {
    type Source = core::Pod;

    fn from_source(pod: core::Pod) -> Option<Self> {
        let running = api::builtin::is_running(&pod);
        Some(Self { node: NodeName(pod.spec?.node_name?), running })
    }

    fn found_by(&self) -> Vec<String> {
        vec![self.node.to_string()]
    }
}

/// A CSIStorageCapacity of ours, found by its node's name.
#[derive(Debug, PartialEq)]
pub(crate) struct Capacity {
    pub(crate) revision: Revision,
    pub(crate) node: NodeName,
    pub(crate) total: Option<Bytes>,
    pub(crate) largest: Option<Bytes>,
}

impl Cached for Capacity {
    type Source = CSIStorageCapacity;

    fn from_source(capacity: CSIStorageCapacity) -> Option<Self> {
        let bytes = |quantity: Option<Quantity>| quantity?.0.parse().ok();
        Some(Self {
            revision: (&capacity.metadata).into(),
            node: NodeName(capacity.metadata.annotations?.remove(NODE_LABEL)?),
            total: bytes(capacity.capacity),
            largest: bytes(capacity.maximum_volume_size),
        })
    }

    fn found_by(&self) -> Vec<String> {
        vec![self.node.to_string()]
    }
}
