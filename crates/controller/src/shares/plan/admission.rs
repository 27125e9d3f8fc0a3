//! Grants the requests that fit into their node's budgets, and merges them into exports. What a node serves
//! already is never taken away.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use api::{
    NodeName, Problem,
    node_exports::{AccessRule, NodeExport},
    problem::LIMIT_EXCEEDED,
};

use super::{Export, Plan, Request};
use crate::{
    budget::{Budget, EXPORT_BYTES, json_size},
    shares::objects::View,
};

/// Of one volume. Each path takes a server of its own.
const MOST_PATHS: usize = 4;
/// A rule as JSON, less its network.
const RULE_BYTES: usize = 80;

struct Admission<'a> {
    view: &'a View,
    exports: BTreeMap<String, Export>,
    /// By the volume's name.
    paths: HashMap<&'a str, BTreeSet<&'a str>>,
    budgets: HashMap<&'a NodeName, NodeBudgets>,
}

struct NodeBudgets {
    bytes: Budget,
    /// A server is a pod that no tenant's quota counts.
    servers: Budget,
}

/// Returns the exports by name, and a verdict for each request in order.
pub(super) fn admit(
    view: &View,
    previous: &Plan,
    requests: &[&Request],
) -> (BTreeMap<String, Export>, Vec<Result<(), Problem>>) {
    let storage_nodes = view.cluster.storage_nodes.all();
    let stored = storage_nodes.iter().flat_map(|node| &node.spec.exports);
    let mut served: HashMap<&str, HashSet<&AccessRule>> = HashMap::new();
    for export in stored.chain(previous.exports.values().map(|export| &export.spec)) {
        served.entry(&export.name).or_default().extend(&export.rules);
    }
    let is_served = |request: &Request| {
        let Some(rules) = served.get(request.export_name().as_str()) else { return false };
        let mut own = request.rules.iter();
        // A node may gain addresses under a live mount. A share that gains clients asks anew.
        if request.is_from_share {
            own.all(|rule| rules.contains(rule))
        } else {
            own.any(|rule| rules.contains(rule)) || request.rules.is_empty()
        }
    };

    let mut admission = Admission { view, exports: BTreeMap::new(), paths: HashMap::new(), budgets: HashMap::new() };
    let (old, new): (Vec<usize>, Vec<usize>) = (0..requests.len()).partition(|position| is_served(requests[*position]));
    let mut verdicts = vec![Ok(()); requests.len()];
    for position in old {
        admission.grant(requests[position]);
    }
    for position in new {
        verdicts[position] = admission.check(requests[position]);
        if verdicts[position].is_ok() {
            admission.grant(requests[position]);
        }
    }
    (admission.exports, verdicts)
}

impl<'a> Admission<'a> {
    fn check(&mut self, request: &'a Request) -> Result<(), Problem> {
        let Request { namespace, node, volume, .. } = request;
        let paths = self.paths.get(volume.name.as_str());
        let other_paths = paths.into_iter().flatten().filter(|path| **path != request.path).count();
        if request.is_from_share && other_paths >= MOST_PATHS {
            let claim = volume.claim.as_ref().map_or("", |claim| &claim.name);
            let cause = format!("claim {claim} is shared under {MOST_PATHS} other paths already");
            return Err(Problem::new("TooManyPaths", cause).with_cure("use one of those"));
        }
        let (bytes, servers) = self.cost(request);
        let budgets = self.budgets_of(node);
        if !budgets.servers.allows(namespace, servers) {
            let cause = format!("namespace {namespace} has all the NFS servers that it may have on node {node}");
            return Err(Problem::new(LIMIT_EXCEEDED, cause)
                .with_cure("stop using some of its shared volumes there, or raise that kubelet's maxPods"));
        }
        if !budgets.bytes.allows(namespace, bytes) {
            let cause = format!("namespace {namespace} has all the NFS access rules that it may have on node {node}");
            return Err(Problem::new(LIMIT_EXCEEDED, cause)
                .with_cure("list networks in place of single clients, or delete some of its NFSShares"));
        }
        Ok(())
    }

    fn grant(&mut self, request: &'a Request) {
        let (bytes, servers) = self.cost(request);
        let budgets = self.budgets_of(&request.node);
        budgets.bytes.charge(&request.namespace, bytes);
        budgets.servers.charge(&request.namespace, servers);
        self.paths.entry(&request.volume.name).or_default().insert(&request.path);
        let view = self.view;
        let export = self.exports.entry(request.export_name()).or_insert_with(|| Export {
            node: request.node.clone(),
            spec: export_without_rules(view, request),
            is_replaceable: true,
        });
        export.spec.rules.extend(request.rules.iter().cloned());
    }

    /// In bytes, and in servers.
    fn cost(&self, request: &Request) -> (usize, usize) {
        let rules = request.rules.iter().map(|rule| RULE_BYTES + rule.network.len()).sum();
        if self.exports.contains_key(&request.export_name()) {
            (rules, 0)
        } else {
            (rules + json_size(&export_without_rules(self.view, request)), 1)
        }
    }

    fn budgets_of(&mut self, node: &'a NodeName) -> &mut NodeBudgets {
        let cluster = &self.view.cluster;
        self.budgets.entry(node).or_insert_with(|| NodeBudgets {
            bytes: Budget::new(EXPORT_BYTES),
            // A node that has left runs nothing, and its requests should say that and not speak of a limit.
            servers: Budget::new(cluster.nodes.get(node.as_str()).map_or(usize::MAX, |node| node.max_pods)),
        })
    }
}

fn export_without_rules(view: &View, request: &Request) -> NodeExport {
    let local = request.volume.local.as_ref();
    NodeExport {
        name: request.export_name(),
        volume: request.volume.name.clone(),
        local_volume: local.map(|local| local.id.clone()),
        pods: request.pods.clone(),
        mount_options: local.map(|local| local.mount_options.clone()).unwrap_or_default(),
        path: request.path.clone(),
        lease_seconds: view.config.shares.lease_seconds,
        rules: Vec::new(),
    }
}
