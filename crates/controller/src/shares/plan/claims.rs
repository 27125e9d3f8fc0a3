//! The part of the plan that serves ReadWriteMany claims to the nodes whose pods use them.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use api::{NodeName, Problem, nfs_share::ShareService, node_exports::AccessRule, remote_filesystem::KernelMount};
use kube::ResourceExt;

use super::{Mount, Outcome, Plan, Request, STARTING, Server, WantedService, export_name, mount_name, ovn};
use crate::{cluster::AnyVolume, shares::objects::View};

/// Of one node.
const MOST_ADDRESSES: usize = 128;
/// A hard mount waits for its server rather than lose a write.
const OPTIONS: [&str; 3] = ["vers=4.2", "proto=tcp", "hard"];

/// A ReadWriteMany volume that a pod uses, or that a node still has mounted.
pub(super) struct ClaimInUse {
    volume: Arc<AnyVolume>,
    /// Where nodes reach its server.
    address: Option<String>,
    is_mounted: bool,
    pub(super) mounts: Vec<NodeMount>,
}

pub(super) struct NodeMount {
    node: NodeName,
    sources: Vec<String>,
    pub(super) request: Request,
}

pub(super) fn not_ready_yet() -> Problem {
    Problem::new(STARTING, "its NFS server is not ready for this node yet")
}

pub(super) fn in_use(view: &View, previous: &Plan) -> Vec<ClaimInUse> {
    let cluster = &view.cluster;
    let volumes = view.shared_volumes();
    if volumes.is_empty() {
        return Vec::new();
    }
    // Both are by the name of the mount.
    let storage_nodes = cluster.storage_nodes.all();
    let mut mounted_on = HashMap::<_, Vec<_>>::new();
    let mut granted_addresses = HashMap::new();
    for node in &storage_nodes {
        for report in node.status.iter().flat_map(|status| &status.remotes) {
            mounted_on.entry(&report.name).or_default().extend(cluster.nodes.get(&node.name_any()));
        }
        let grants = node.spec.remotes.iter();
        granted_addresses.extend(grants.filter_map(|grant| Some((&grant.name, grant.kernel.as_ref()?.server()?))));
    }

    let mut claims = Vec::new();
    for volume in volumes {
        let mount = mount_name(&volume.name);
        let mounted_on = mounted_on.remove(&mount).unwrap_or_default();
        let pods = volume.claim.iter().flat_map(|claim| cluster.pods_by_claim.get(&claim.key()));
        let mut nodes: BTreeSet<NodeName> = pods.map(|pod| pod.node.clone()).collect();
        // A node that still has the volume mounted keeps the server. One that is down keeps only the address.
        nodes.extend(mounted_on.iter().filter(|node| !node.down).map(|node| node.name.clone()));
        if nodes.is_empty() && mounted_on.is_empty() {
            continue;
        }
        // If the Service was deleted, it must come back with the address that nodes have mounted.
        let service = export_name(&volume.name, "/");
        let address = (view.service(&service).map(|service| service.address.clone()))
            .or_else(|| granted_addresses.get(&mount).map(ToString::to_string))
            .or_else(|| previous.services.get(&service)?.address.clone());
        let mounts = nodes.into_iter().filter_map(|node| node_mount(view, previous, &volume, node)).collect();
        claims.push(ClaimInUse { volume, address, is_mounted: !mounted_on.is_empty(), mounts });
    }
    claims
}

fn node_mount(view: &View, previous: &Plan, volume: &Arc<AnyVolume>, node: NodeName) -> Option<NodeMount> {
    // An address whose link is down for a moment must work when the link is back, so earlier ones stay.
    let earlier = previous.mounts.get(&(node.clone(), volume.name.clone()));
    let mut sources = earlier.map(|mount| mount.sources.clone()).unwrap_or_default();
    let storage_node = view.cluster.storage_nodes.get(node.as_str());
    for address in storage_node.iter().flat_map(|found| &found.status).flat_map(|status| &status.addresses) {
        if !sources.contains(address) {
            sources.push(address.clone());
        }
    }
    sources.drain(..sources.len().saturating_sub(MOST_ADDRESSES));

    // Not among the sources, which are remembered: another node can get the id of one that has left.
    let gateway = view.cluster.nodes.get(node.as_str()).filter(|_| !sources.is_empty());
    let gateway = gateway.map(|found| ovn::addresses(&found.ovn, &view.config.shares.ovn_join_subnets));
    let hosts = sources.iter().filter_map(|address| address.parse::<IpAddr>().ok()).chain(gateway.unwrap_or_default());
    let rule = |host: IpAddr| AccessRule {
        network: host.to_string(),
        read_only: false,
        root_squash: false,
        privileged_port: true,
    };
    let request = Request {
        namespace: volume.claim.as_ref().map(|claim| claim.namespace.clone()).unwrap_or_default(),
        volume: volume.clone(),
        node: volume.shared()?.node.clone(),
        path: "/".into(),
        rules: hosts.filter(|host| !host.is_unspecified()).map(rule).collect(),
        pods: Vec::new(),
        is_from_share: false,
    };
    Some(NodeMount { node, sources, request })
}

impl ClaimInUse {
    pub(super) fn add_to(self, plan: &mut Plan, outcome: &mut Outcome<'_>) {
        let export = export_name(&self.volume.name, "/");
        let kernel = self.address.as_deref().map(kernel_mount);
        let mut needs_service = self.is_mounted;
        for NodeMount { node, sources, .. } in self.mounts {
            let verdict = outcome.next_verdict();
            needs_service |= verdict.is_ok();
            let is_reachable = kernel.is_some() && !sources.is_empty();
            let problem = match (verdict, outcome.servers.get(&export)) {
                (Err(refusal), _) => {
                    plan.refused_claims
                        .extend(self.volume.claim.as_ref().map(|claim| (claim.reference(), refusal.clone())));
                    Some(refusal)
                }
                (Ok(()), Some(Server::Failing(problem))) => Some(problem.clone()),
                (Ok(()), Some(Server::Answered)) if is_reachable => None,
                (Ok(()), _) => Some(outcome.refused_services.get(&export).cloned().unwrap_or_else(not_ready_yet)),
            };
            plan.mounts.insert((node, self.volume.name.clone()), Mount { sources, kernel: kernel.clone(), problem });
        }
        if needs_service {
            let purpose = format!("PersistentVolume {}", self.volume.name);
            let service =
                WantedService { export: export.clone(), spec: ShareService::default(), address: self.address, purpose };
            plan.services.insert(export, service);
        }
    }
}

fn kernel_mount(address: &str) -> KernelMount {
    let mut options = Vec::from(OPTIONS.map(String::from));
    let source = if address.contains(':') {
        options.push("proto=tcp6".into());
        format!("[{address}]:/")
    } else {
        format!("{address}:/")
    };
    KernelMount { kind: "nfs4".into(), source, options }
}
