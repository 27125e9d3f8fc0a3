//! The helper pods that exist, and why others could not be created. Features read this when they plan.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use api::{NodeName, Problem, builtin::has_ended};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use parking_lot::Mutex;
use runtime::{Cache, Cached, Index, Listeners, Selection, Wiring, client::Revision};

use super::pod::{CLIENT, KEYS_EXPIRE, SECRET_VERSION, SPEC_DIGEST};

/// A helper's problem goes into its node's StorageNode, whose size is limited.
const LONGEST_CAUSE: usize = 500;

#[derive(Debug, PartialEq)]
pub(crate) struct Helper {
    pub(crate) revision: Revision,
    pub(crate) node: NodeName,
    /// The name of its FUSE client or its export.
    pub(crate) client: String,
    /// Of the settings that it was made from.
    pub(crate) digest: String,
    pub(crate) secret_version: Option<String>,
    pub(crate) keys_expire: Option<Timestamp>,
    /// Its containers' ports that have a name.
    pub(crate) ports: BTreeMap<String, u16>,
    pub(crate) address: Option<IpAddr>,
    /// Its client serves pods through a front.
    pub(crate) is_behind_front: bool,
    pub(crate) terminating: bool,
    pub(super) deleted_at: Option<Timestamp>,
    /// Kubelet has given up on it, as after an eviction.
    pub(super) ended: bool,
    /// Kubelet's words on why its container does not start.
    start_failure: Option<String>,
}

impl Cached for Helper {
    type Source = Pod;

    fn from_source(pod: Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let status = pod.status.clone().unwrap_or_default();
        let containers = status.init_container_statuses.into_iter().chain(status.container_statuses).flatten();
        let mut waiting = containers.filter_map(|container| container.state?.waiting);
        let ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
        let mut variables = spec.containers.iter().flat_map(|container| container.env.iter().flatten());
        Some(Self {
            revision: (&pod.metadata).into(),
            node: NodeName(spec.node_name.clone()?),
            client: pod.labels().get(CLIENT)?.clone(),
            digest: pod.annotations().get(SPEC_DIGEST).cloned().unwrap_or_default(),
            secret_version: pod.annotations().get(SECRET_VERSION).cloned(),
            keys_expire: pod.annotations().get(KEYS_EXPIRE).and_then(|time| time.parse().ok()),
            ports: ports.filter_map(|port| Some((port.name.clone()?, port.container_port.try_into().ok()?))).collect(),
            address: status.pod_ip.and_then(|address| address.parse().ok()),
            is_behind_front: variables.any(|variable| variable.name == api::helper::BEHIND_FRONT),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            deleted_at: deleted_at(&pod),
            ended: has_ended(&pod),
            start_failure: waiting.find_map(|state| state.message).or(status.message),
        })
    }
}

/// A pod's `deletionTimestamp` is the end of its grace period.
fn deleted_at(pod: &Pod) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or(0));
    pod.metadata.deletion_timestamp.as_ref()?.0.checked_sub(grace).ok()
}

pub(crate) struct HelperPods {
    pub(super) cache: Arc<Cache<Helper>>,
    by_node: Index<NodeName, Helper>,
    by_client: Index<String, Helper>,
    /// Why a helper could not be created, by node and then by client.
    refusals: Mutex<BTreeMap<NodeName, BTreeMap<String, Problem>>>,
    refusal_listeners: Listeners<NodeName>,
}

impl HelperPods {
    pub(crate) fn new(wiring: &mut Wiring, namespace: &str) -> Self {
        let cache = wiring.cache::<Helper>(Selection::within(namespace).labels(CLIENT));
        Self {
            by_node: cache.index(|helper| [helper.node.clone()]),
            by_client: cache.index(|helper| [helper.client.clone()]),
            cache,
            refusals: Mutex::default(),
            refusal_listeners: Listeners::default(),
        }
    }

    /// Calls `listener` when one of a node's helpers changes, or is refused.
    pub(crate) fn on_change<Owner: Send + Sync + 'static>(&self, owner: &Arc<Owner>, listener: fn(&Owner, &NodeName)) {
        self.cache.on_change(owner, move |owner, helper| listener(owner, &helper.node));
        self.refusal_listeners.add(owner, listener);
    }

    pub(crate) fn on_node(&self, node: &NodeName) -> Vec<Arc<Helper>> {
        self.by_node.get(node)
    }

    /// The helpers of the clients of this name, on every node.
    pub(crate) fn of_client(&self, client: &str) -> Vec<Arc<Helper>> {
        self.by_client.get(&client.into())
    }

    pub(crate) fn of_client_on(&self, node: &NodeName, client: &str) -> Vec<Arc<Helper>> {
        let mut helpers = self.of_client(client);
        helpers.retain(|helper| helper.node == *node);
        helpers
    }

    /// Why the client's helper does not run on the node.
    pub(crate) fn problem_of(&self, node: &NodeName, client: &str) -> Option<Problem> {
        let current = self.of_client_on(node, client).into_iter().find(|helper| !helper.terminating);
        let start_failure = current.and_then(|helper| {
            let cause =
                format!("helper pod {} does not start: {}", helper.revision.name, helper.start_failure.as_ref()?);
            Some(Problem::new("HelperNotRunning", cause))
        });
        let mut problem = start_failure.or_else(|| self.refusals.lock().get(node)?.get(client).cloned())?;
        problem.cause.truncate(problem.cause.floor_char_boundary(LONGEST_CAUSE));
        Some(problem)
    }

    pub(super) fn set_refusals(&self, node: &NodeName, refusals: BTreeMap<String, Problem>) {
        let before = self.refusals.lock().remove(node).unwrap_or_default();
        let has_changed = before != refusals;
        if !refusals.is_empty() {
            self.refusals.lock().insert(node.clone(), refusals);
        }
        if has_changed {
            self.refusal_listeners.notify(node);
        }
    }
}
