//! Nodes, and whether each has an agent that works.

use std::{net::IpAddr, sync::Arc};

use api::{Explain, NodeName, StorageNode, condition, selector::Labels, storage_node::reason};
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use runtime::Cached;
use serde_json::Value;

use super::Cluster;

/// Kubelet's default for `--max-pods`.
const DEFAULT_MAX_PODS: usize = 110;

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
    /// How many pods its kubelet runs.
    pub(crate) max_pods: usize,
    pub(crate) ovn: OvnGateway,
}

/// What OVN-Kubernetes' annotations say of the node's gateway router.
#[derive(Debug, PartialEq)]
pub(crate) struct OvnGateway {
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) node_id: Option<u32>,
}

impl OvnGateway {
    fn of(node: &core::Node) -> Self {
        let read = |name: &str| {
            let text = node.annotations().get(&format!("k8s.ovn.org/{name}"));
            text.and_then(|text| serde_json::from_str::<Value>(text).ok())
        };
        let node_id = read("node-id").and_then(|id| id.as_u64()?.try_into().ok());
        let of_each_network = read("node-gateway-router-lrp-ifaddrs").map(|networks| networks["default"].clone());
        // An upgrade leaves the oldest annotation behind, and does not keep it current.
        let written = of_each_network.or_else(|| read("node-gateway-router-lrp-ifaddr").filter(|_| node_id.is_none()));
        let address = |family| Some(written.as_ref()?[family].as_str()?.parse::<IpNet>().ok()?.addr());
        Self { addresses: ["ipv4", "ipv6"].into_iter().filter_map(address).collect(), node_id }
    }
}

impl Cached for Node {
    type Source = core::Node;

    fn from_source(node: core::Node) -> Option<Self> {
        let ovn = OvnGateway::of(&node);
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let addresses = status.addresses.unwrap_or_default();
        let of_type =
            |kind| addresses.iter().filter(move |found| found.type_ == kind).map(|found| found.address.clone());
        let mut conditions = status.conditions.iter().flatten();
        // A quantity, which the API server writes as `1k` from a thousand on.
        let max_pods = status.allocatable.and_then(|amounts| amounts.get("pods")?.0.parse::<api::Bytes>().ok());
        Some(Self {
            name: NodeName(node.metadata.name?),
            uid: node.metadata.uid?,
            labels: node.metadata.labels.unwrap_or_default(),
            addresses: of_type("ExternalIP").chain(of_type("InternalIP")).collect(),
            down: conditions.any(|condition| condition.type_ == "Ready" && condition.status != "True"),
            cordoned: spec.unschedulable.unwrap_or_default(),
            tainted: spec.taints.iter().flatten().any(|taint| taint.effect != "PreferNoSchedule"),
            max_pods: max_pods.map_or(DEFAULT_MAX_PODS, |count| count.0 as usize),
            ovn,
        })
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct AgentPod {
    pub(super) node: NodeName,
    running: bool,
}

impl AgentPod {
    /// As the chart sets them.
    pub(super) const LABELS: &str = "app.kubernetes.io/name=mountwright,app.kubernetes.io/component=agent";
}

impl Cached for AgentPod {
    type Source = core::Pod;

    fn from_source(pod: core::Pod) -> Option<Self> {
        if pod.labels().get("app.kubernetes.io/component")? != "agent" {
            return None;
        }
        let running = api::builtin::is_running(&pod);
        Some(Self { node: NodeName(pod.spec?.node_name?), running })
    }
}

/// A node whose agent has said in its StorageNode that it has stopped.
#[derive(Debug, PartialEq)]
pub(super) struct StoppedAgent(NodeName);

impl Cached for StoppedAgent {
    type Source = StorageNode;

    fn from_source(node: StorageNode) -> Option<Self> {
        let ready = condition::ready(node.conditions())?;
        (ready.reason == reason::STOPPED).then(|| Self(NodeName(node.name_any())))
    }
}

/// Why a node does nothing that we ask of it. Each message follows the node's name.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Outage {
    #[error("it is not in the cluster")]
    Departed,
    #[error("it is not Ready")]
    Down,
    #[error("its agent is not running")]
    AgentStopped,
}

impl Explain for Outage {
    fn cure(&self) -> Option<String> {
        (*self == Self::AgentStopped).then(|| "check the agent's pod there".into())
    }
}

impl Cluster {
    pub(crate) fn outage(&self, name: &NodeName) -> Option<Outage> {
        let Some(node) = self.nodes.get(name.as_str()) else { return Some(Outage::Departed) };
        if node.down {
            return Some(Outage::Down);
        }
        // An agent that crashes cannot say so, but its pod shows it. One that runs as a plain process has no pod.
        let pods = self.agents_by_node.get(name);
        let has_crashed = !pods.is_empty() && pods.iter().all(|pod| !pod.running);
        let has_stopped = self.stopped_agents.get(name.as_str()).is_some();
        (has_crashed || has_stopped).then_some(Outage::AgentStopped)
    }

    pub(crate) fn is_serving(&self, node: &NodeName) -> bool {
        self.outage(node).is_none()
    }

    pub(crate) fn has_agent_pod(&self, node: &NodeName) -> bool {
        !self.agents_by_node.get(node).is_empty()
    }

    /// Calls `listener` when a Node changes, or its agent starts or stops.
    pub(crate) fn on_node_change<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: fn(&Owner, &NodeName),
    ) {
        self.nodes.on_change(owner, move |owner, node| listener(owner, &node.name));
        self.agents.on_change(owner, move |owner, pod| listener(owner, &pod.node));
        self.stopped_agents.on_change(owner, move |owner, StoppedAgent(node)| listener(owner, node));
    }

    /// Calls `listener` when anything in a StorageNode changes.
    pub(crate) fn on_storage_node_change<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: fn(&Owner, &NodeName),
    ) {
        self.storage_nodes.on_change(owner, move |owner, node| listener(owner, &NodeName(node.name_any())));
    }
}
