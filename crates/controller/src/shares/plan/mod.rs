//! Every export that the cluster should have now, as a pure function of the caches. Nodes that mount a
//! ReadWriteMany volume and NFSShares each make a request, and `admission` grants those that fit. The previous
//! plan supplies only what an accident may have taken from the caches: addresses, and what is being served.

mod admission;
mod claims;
mod ovn;
mod shares;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use api::{
    Explain, NodeName, Problem,
    condition::Verdict,
    names::digest,
    nfs_share::{Endpoint, ShareService},
    node_exports::{AccessRule, EXPORT_PREFIX, MOUNT_PREFIX, NodeExport, parse_network},
    node_remotes::RemoteClient,
    remote_filesystem::KernelMount,
};
use k8s_openapi::api::core::v1::ObjectReference;

use super::objects::View;
use crate::cluster::{AnyVolume, Outage};

const NOT_SERVING: &str = "NotServing";
/// The reason of a share or a mount whose server is on its way.
pub(super) const STARTING: &str = api::node_remotes::reason::STARTING;

#[derive(Default)]
pub(crate) struct Plan {
    pub(super) exports: BTreeMap<String, Export>,
    pub(super) services: BTreeMap<String, WantedService>,
    /// By the node that mounts it, and the ReadWriteMany volume's name.
    pub(super) mounts: BTreeMap<(NodeName, String), Mount>,
    /// By each NFSShare's key.
    pub(super) statuses: BTreeMap<String, ShareStatus>,
    /// The ReadWriteMany claims that are past a limit.
    pub(super) refused_claims: Vec<(ObjectReference, Problem)>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Export {
    pub(super) node: NodeName,
    pub(super) spec: NodeExport,
    /// Whether each of its Services would lead to a new server's port.
    pub(super) is_replaceable: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct WantedService {
    pub(super) export: String,
    pub(super) spec: ShareService,
    /// An address that clients still have mounted.
    pub(super) address: Option<String>,
    /// What it is for, for people.
    pub(super) purpose: String,
}

#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    /// The addresses that the node's requests may come from.
    sources: Vec<String>,
    kernel: Option<KernelMount>,
    problem: Option<Problem>,
}

#[derive(Debug, PartialEq)]
pub(super) struct ShareStatus {
    /// These two are of the share that was planned for.
    pub(super) uid: Option<String>,
    pub(super) generation: Option<i64>,
    pub(super) verdict: Verdict,
    pub(super) endpoints: Vec<Endpoint>,
}

/// What one node's mount or one NFSShare asks of an export.
struct Request {
    /// Whose budget pays for it.
    namespace: String,
    volume: Arc<AnyVolume>,
    /// The node that serves it.
    node: NodeName,
    path: String,
    rules: Vec<AccessRule>,
    /// For another driver's volume: the UIDs of the pods whose mount may be served.
    pods: Vec<String>,
    is_from_share: bool,
}

/// Whether an export's server has answered with the present rules.
enum Server {
    Answered,
    Starting,
    Failing(Problem),
}

pub(super) fn plan(view: &View, previous: &Plan, refused_services: &BTreeMap<String, Problem>) -> Plan {
    let claims = claims::in_use(view, previous);
    let shares = shares::resolve(view, previous);
    let of_claims = claims.iter().flat_map(|claim| &claim.mounts).map(|mount| &mount.request);
    let of_shares = shares.iter().filter_map(|share| share.request.as_ref().ok());
    let (mut exports, verdicts) = admission::admit(view, previous, &Vec::from_iter(of_claims.chain(of_shares)));

    for export in exports.values_mut() {
        order_rules(&mut export.spec.rules);
    }
    for service in view.services.all().iter().filter(|service| !service.targets_named_port) {
        if let Some(export) = exports.get_mut(&service.export) {
            export.is_replaceable = false;
        }
    }
    let servers = exports.iter().map(|(name, export)| (name.clone(), server_of(view, export))).collect();
    let mut plan = Plan { exports, ..Plan::default() };
    let mut outcome = Outcome { verdicts: verdicts.into_iter(), servers, refused_services };
    for claim in claims {
        claim.add_to(&mut plan, &mut outcome);
    }
    for share in shares {
        share.add_to(&mut plan, &mut outcome, view);
    }
    plan
}

/// What has become of the requests.
struct Outcome<'a> {
    /// One for each request, in the order in which they were made.
    verdicts: std::vec::IntoIter<Result<(), Problem>>,
    /// By the export's name.
    servers: BTreeMap<String, Server>,
    refused_services: &'a BTreeMap<String, Problem>,
}

impl Outcome<'_> {
    fn next_verdict(&mut self) -> Result<(), Problem> {
        self.verdicts.next().expect("each request has a verdict")
    }
}

impl Plan {
    pub(super) fn exports_on(&self, node: &NodeName) -> impl Iterator<Item = &Export> {
        self.exports.values().filter(move |export| export.node == *node)
    }

    /// The node's mount of a ReadWriteMany volume, without its users. To the agent it is a remote filesystem
    /// that the kernel mounts.
    pub(crate) fn mount_of(&self, node: &NodeName, volume: &AnyVolume) -> RemoteClient {
        let mount = self.mounts.get(&(node.clone(), volume.name.clone()));
        let problem = mount.map_or_else(|| Some(claims::not_ready_yet()), |mount| mount.problem.clone());
        let mut client = RemoteClient {
            name: mount_name(&volume.name),
            filesystem: volume.name.clone(),
            read_only: volume.read_only,
            kernel: mount.and_then(|mount| mount.kernel.clone()),
            ..Default::default()
        };
        client.set_problem(problem.as_ref());
        client
    }
}

impl Request {
    fn export_name(&self) -> String {
        export_name(&self.volume.name, &self.path)
    }
}

fn export_name(volume: &str, path: &str) -> String {
    format!("{EXPORT_PREFIX}{}", digest(&format!("{volume}:{path}")))
}

/// The name of a ReadWriteMany volume's mount on each node that uses it.
fn mount_name(volume: &str) -> String {
    format!("{MOUNT_PREFIX}{}", digest(volume))
}

/// The narrowest network decides. Among equals, the rule that allows the most does.
fn order_rules(rules: &mut [AccessRule]) {
    rules.sort_by_cached_key(|rule| {
        let length = parse_network(&rule.network).map_or(0, |network| network.prefix_len());
        (Reverse(length), rule.read_only, rule.root_squash, rule.privileged_port, rule.network.clone())
    });
}

fn server_of(view: &View, Export { node, spec, .. }: &Export) -> Server {
    // A server does not need its agent.
    if let Some(outage @ (Outage::Departed | Outage::Down)) = view.cluster.outage(node) {
        let problem = outage.problem(NOT_SERVING);
        return Server::Failing(Problem { cause: format!("node {node} has the volume, but {outage}"), ..problem });
    }
    let storage_node = view.cluster.storage_nodes.get(node.as_str());
    let mut reports = storage_node.iter().flat_map(|found| &found.status).flat_map(|status| &status.exports);
    let report = reports.find(|report| report.name == spec.name);
    if report.is_some_and(|report| report.answered == Some(spec.digest())) {
        return Server::Answered;
    }
    match report.and_then(|report| report.to_problem()).or_else(|| view.helpers.problem_of(node, &spec.name)) {
        Some(problem) => Server::Failing(problem.with_reason(NOT_SERVING).context(format!("on node {node}"))),
        None => Server::Starting,
    }
}
