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
    /// By the export's name. A rule that several requests ask for is stored once, and paid for once.
    rules: HashMap<String, HashSet<&'a AccessRule>>,
    /// By the volume's name.
    paths: HashMap<&'a str, BTreeSet<&'a str>>,
    budgets: HashMap<&'a NodeName, NodeBudgets>,
}

struct NodeBudgets {
    bytes: Budget,
    /// A server is a pod that no tenant's quota counts.
    servers: Budget,
}

/// An export as it is served now.
#[derive(Default)]
struct Served<'a> {
    rules: HashSet<&'a AccessRule>,
    rule_count: usize,
}

/// Returns the exports by name, and a verdict for each request in order.
pub(super) fn admit(
    view: &View,
    previous: &Plan,
    requests: &[&Request],
) -> (BTreeMap<String, Export>, Vec<Result<(), Problem>>) {
    let storage_nodes = view.cluster.storage_nodes.all();
    let stored = storage_nodes.iter().flat_map(|node| &node.spec.exports);
    let mut served: HashMap<&str, Served> = HashMap::new();
    for export in stored.chain(previous.exports.values().map(|export| &export.spec)) {
        let served = served.entry(&export.name).or_default();
        served.rules.extend(&export.rules);
        served.rule_count = served.rule_count.max(export.rules.len());
    }
    let mut wanted: HashMap<String, HashSet<&AccessRule>> = HashMap::new();
    for request in requests {
        wanted.entry(request.export_name()).or_default().extend(&request.rules);
    }

    let mut admission = Admission {
        view,
        exports: BTreeMap::new(),
        rules: HashMap::new(),
        paths: HashMap::new(),
        budgets: HashMap::new(),
    };
    // First what is served already: each server, and those of its rules that are still asked for.
    for request in requests {
        let name = request.export_name();
        let Some(served) = served.get(name.as_str()) else { continue };
        let is_served = |rule: &AccessRule| served.rules.contains(rule);
        let needs_no_more_rules = wanted[&name].len() <= served.rule_count;
        // A node may gain addresses under a live mount.
        let is_live_mount = !request.is_from_share && request.rules.iter().any(is_served);
        let kept = request.rules.iter().filter(|rule| needs_no_more_rules || is_live_mount || is_served(rule));
        admission.grant(request, kept.collect());
    }
    let mut verdicts = Vec::new();
    for request in requests {
        let verdict = admission.check(request);
        if verdict.is_ok() {
            admission.grant(request, request.rules.iter().collect());
        }
        verdicts.push(verdict);
    }
    (admission.exports, verdicts)
}

impl<'a> Admission<'a> {
    fn check(&mut self, request: &'a Request) -> Result<(), Problem> {
        let Request { namespace, node, volume, .. } = request;
        let (bytes, servers) = self.cost(request, &request.rules.iter().collect());
        let paths = self.paths.get(volume.name.as_str()).map_or(0, BTreeSet::len);
        if request.is_from_share && servers > 0 && paths >= MOST_PATHS {
            let claim = volume.claim.as_ref().map_or("", |claim| &claim.name);
            let cause = format!("claim {claim} is shared under {MOST_PATHS} other paths already");
            return Err(Problem::new("TooManyPaths", cause).with_cure("use one of those"));
        }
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

    /// Grants the request's export, with these of its rules.
    fn grant(&mut self, request: &'a Request, rules: HashSet<&'a AccessRule>) {
        let (bytes, servers) = self.cost(request, &rules);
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
        let granted = self.rules.entry(request.export_name()).or_default();
        export.spec.rules.extend(rules.into_iter().filter(|rule| granted.insert(rule)).cloned());
    }

    /// What granting the request's export with these rules would add, in bytes and in servers.
    fn cost(&self, request: &Request, rules: &HashSet<&'a AccessRule>) -> (usize, usize) {
        let size = |rule: &&AccessRule| RULE_BYTES + rule.network.len();
        match self.rules.get(&request.export_name()) {
            Some(granted) => (rules.difference(granted).map(size).sum(), 0),
            None => (rules.iter().map(size).sum::<usize>() + json_size(&export_without_rules(self.view, request)), 1),
        }
    }

    fn budgets_of(&mut self, node: &'a NodeName) -> &mut NodeBudgets {
        let cluster = &self.view.cluster;
        self.budgets.entry(node).or_insert_with(|| NodeBudgets {
            bytes: Budget::new(EXPORT_BYTES),
            // A node that has left runs nothing, and its requests should say that and not speak of a limit.
            servers: cluster
                .nodes
                .get(node.as_str())
                .map_or(Budget::new(usize::MAX), |node| Budget::of_helpers(node.max_pods)),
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
