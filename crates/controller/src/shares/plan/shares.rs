//! The part of the plan that serves NFSShares, and says what each one's status is.

use std::{collections::HashMap, sync::Arc};

use api::{
    Explain, NodeName, Problem,
    condition::Verdict,
    nfs_share::{Endpoint, ServiceType},
    node_exports::{AccessRule, InvalidNetwork, InvalidPath, PORT, check_path, parse_network},
    problem::LIMIT_EXCEEDED,
};
use kube::ResourceExt;

use super::{Outcome, Plan, Request, STARTING, Server, ShareStatus, WantedService, export_name};
use crate::{
    cluster::AnyVolume,
    shares::objects::{Share, View},
};

/// Of one namespace. Each takes a Service that no tenant's quota counts, and perhaps one of 2,768 node ports.
const MOST_SHARES: usize = 256;
/// Of the pods whose mount of another driver's volume may be served. Any one of them is enough.
const MOST_PODS: usize = 16;

pub(super) struct ResolvedShare {
    share: Arc<Share>,
    has_service: bool,
    pub(super) request: Result<Request, Unserved>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unserved {
    #[error("namespace {0} may not share volumes")]
    Forbidden(String),
    #[error("the chart's shares.podLabel has been turned off")]
    PodLabelOff,
    #[error("namespace {0} has {MOST_SHARES} NFSShares already")]
    TooMany(String),
    #[error(transparent)]
    Network(#[from] InvalidNetwork),
    #[error(transparent)]
    Path(#[from] InvalidPath),
    #[error("claim {0} has no volume yet, and may be waiting for its first pod")]
    ClaimPending(String),
    #[error("claim {0} does not exist, or is not bound")]
    ClaimMissing(String),
    #[error("claim {claim} has no volume just now, as while it is moved")]
    ClaimLost { claim: String, export: String },
    #[error("the volume of claim {0} cannot be shared: it is a block device, not a filesystem")]
    Block(String),
    #[error(
        "the volume of claim {0} cannot be shared: it is not a CSI driver's, and may be only a directory of a larger filesystem"
    )]
    NotCsi(String),
    #[error("no running pod mounts claim {claim}, and only then can its volume be shared")]
    NotMounted { claim: String, export: String },
}

impl Explain for Unserved {
    fn cure(&self) -> Option<String> {
        match self {
            Self::Network(error) => error.cure(),
            Self::Path(error) => error.cure(),
            Self::Forbidden(_) => Some("label it to match the chart's shares.allowedNamespaces".into()),
            Self::TooMany(_) => Some("delete some of them".into()),
            Self::ClaimMissing(_) => Some("create it".into()),
            Self::PodLabelOff
            | Self::ClaimPending(_)
            | Self::ClaimLost { .. }
            | Self::Block(_)
            | Self::NotCsi(_)
            | Self::NotMounted { .. } => None,
        }
    }
}

impl Unserved {
    fn reason(&self) -> &'static str {
        match self {
            Self::Forbidden(_) | Self::PodLabelOff => "Forbidden",
            Self::TooMany(_) => LIMIT_EXCEEDED,
            Self::Network(_) | Self::Path(_) => "Invalid",
            Self::ClaimPending(_) => "ClaimPending",
            Self::ClaimMissing(_) | Self::ClaimLost { .. } => "ClaimMissing",
            Self::Block(_) | Self::NotCsi(_) => "Unshareable",
            Self::NotMounted { .. } => "NotMounted",
        }
    }
}

/// Every share: first those that have a Service, and then the oldest.
pub(super) fn resolve(view: &View, previous: &Plan) -> Vec<ResolvedShare> {
    let mut shares = Vec::new();
    for share in view.shares.all() {
        let service = share.service_name();
        let is_new = view.service(&service).is_none() && !previous.services.contains_key(&service);
        shares.push((is_new, share));
    }
    shares.sort_by_key(|(is_new, share)| (*is_new, share.object.creation_timestamp()));
    let mut counts: HashMap<String, usize> = HashMap::new();
    let resolve = |(is_new, share): (bool, Arc<Share>)| {
        let count = counts.entry(share.namespace().into()).or_default();
        *count += 1;
        let request = if is_new && *count > MOST_SHARES {
            Err(Unserved::TooMany(share.namespace().into()))
        } else {
            request_of(view, previous, &share)
        };
        ResolvedShare { share, has_service: !is_new, request }
    };
    shares.into_iter().map(resolve).collect()
}

fn request_of(view: &View, previous: &Plan, share: &Share) -> Result<Request, Unserved> {
    let settings = &view.config.shares;
    let spec = &share.object.spec;
    let namespace = share.namespace().to_owned();
    if !view.cluster.namespace_matches(&namespace, &settings.allowed_namespaces) {
        return Err(Unserved::Forbidden(namespace));
    }
    if share.pod.is_some() && settings.pod_label_clients.is_empty() {
        return Err(Unserved::PodLabelOff);
    }
    check_path(&spec.path)?;
    let mut rules = Vec::new();
    for client in &spec.clients {
        let network = parse_network(client)?.to_string();
        rules.push(AccessRule {
            network,
            read_only: spec.read_only,
            root_squash: spec.root_squash,
            privileged_port: false,
        });
    }

    let claim = spec.claim_name.clone();
    let claim_key = format!("{namespace}/{claim}");
    let volume = match view.cluster.volumes_by_claim.get(&claim_key).pop() {
        None if view.cluster.pending_claims.get(&claim_key).is_some() => return Err(Unserved::ClaimPending(claim)),
        None => {
            return Err(match view.cluster.claims.get(&claim_key).and_then(|found| found.volume_name.clone()) {
                Some(volume) => Unserved::ClaimLost { claim, export: export_name(&volume, &spec.path) },
                None => Unserved::ClaimMissing(claim),
            });
        }
        Some(volume) if volume.is_block => return Err(Unserved::Block(claim)),
        Some(volume) if volume.driver.is_none() => return Err(Unserved::NotCsi(claim)),
        Some(volume) => volume,
    };
    let (node, pods) = match &volume.local {
        Some(local) => (local.node.clone(), Vec::new()),
        None => mounting_pods(view, previous, &volume, &claim_key, &spec.path)
            .ok_or_else(|| Unserved::NotMounted { claim, export: export_name(&volume.name, &spec.path) })?,
    };
    Ok(Request { namespace, volume, node, path: spec.path.clone(), rules, pods, is_from_share: true })
}

/// A volume that is not a local one of ours can be had only from a pod's mount. Returns the node to serve it
/// from, which is the same as before if possible, and the UIDs of the claim's pods there.
fn mounting_pods(
    view: &View,
    previous: &Plan,
    volume: &AnyVolume,
    claim_key: &String,
    path: &str,
) -> Option<(NodeName, Vec<String>)> {
    let name = export_name(&volume.name, path);
    let serves_it_now = |node: &NodeName| match previous.exports.get(&name) {
        Some(export) => export.node == *node,
        None => {
            let storage_node = view.cluster.storage_nodes.get(node.as_str());
            storage_node.is_some_and(|found| found.spec.exports.iter().any(|export| export.name == name))
        }
    };
    let mut pods = view.cluster.pods_by_claim.get(claim_key);
    let running = pods.iter().filter(|pod| pod.running);
    let node = running.map(|pod| &pod.node).min_by_key(|node| (!serves_it_now(node), *node))?.clone();
    pods.retain(|pod| pod.node == node);
    pods.sort_by_key(|pod| !pod.running);
    Some((node, pods.iter().take(MOST_PODS).map(|pod| pod.identity.uid.clone()).collect()))
}

impl ResolvedShare {
    pub(super) fn add_to(self, plan: &mut Plan, outcome: &mut Outcome<'_>, view: &View) {
        let share = &self.share;
        let mut keep_service = |export: String| {
            let purpose = format!("NFSShare {}", share.key());
            let service = WantedService { export, spec: share.object.spec.service.clone(), address: None, purpose };
            plan.services.insert(share.service_name(), service);
        };
        let (verdict, endpoints) = match &self.request {
            Err(unserved) => {
                // The Service stays while the volume is between pods or nodes, so that its address does.
                if let Unserved::NotMounted { export, .. } | Unserved::ClaimLost { export, .. } = unserved {
                    keep_service(export.clone());
                }
                (unserved.problem(unserved.reason()).into(), Vec::new())
            }
            Ok(request) => match outcome.next_verdict() {
                Err(refusal) => {
                    // The clients that it had before an edit are still served.
                    if self.has_service {
                        keep_service(request.export_name());
                    }
                    (refusal.into(), Vec::new())
                }
                Ok(()) => {
                    keep_service(request.export_name());
                    let endpoints = endpoints(view, share, request);
                    (judge(share, request, outcome, &endpoints), endpoints)
                }
            },
        };
        let metadata = &share.object.metadata;
        let status = ShareStatus { uid: metadata.uid.clone(), generation: metadata.generation, verdict, endpoints };
        plan.statuses.insert(share.key(), status);
    }
}

fn endpoints(view: &View, share: &Share, request: &Request) -> Vec<Endpoint> {
    let spec = &share.object.spec;
    let service = view.service(&share.service_name());
    let current =
        service.filter(|service| service.kind == spec.service.kind && service.export == request.export_name());
    let Some(service) = current else { return Vec::new() };
    let (hosts, node_port) = match service.kind {
        ServiceType::ClusterIP => (vec![service.address.clone()], None),
        ServiceType::LoadBalancer => (service.load_balancers.clone(), None),
        ServiceType::NodePort => {
            let node = view.cluster.nodes.get(request.node.as_str());
            (node.map(|node| node.addresses.clone()).unwrap_or_default(), service.node_port)
        }
    };
    let endpoint = |host| Endpoint { host, port: node_port.unwrap_or(PORT.into()), path: spec.path.clone() };
    hosts.into_iter().map(endpoint).collect()
}

fn judge(share: &Share, request: &Request, outcome: &Outcome<'_>, endpoints: &[Endpoint]) -> Verdict {
    let service = share.service_name();
    let problem = match (outcome.refused_services.get(&service), outcome.servers.get(&request.export_name())) {
        (Some(problem), _) | (None, Some(Server::Failing(problem))) => problem.clone(),
        (None, Some(Server::Starting) | None) => {
            Problem::new(STARTING, "the NFS server has not answered with these settings yet")
        }
        (None, Some(Server::Answered)) if endpoints.is_empty() => {
            Problem::new(STARTING, format!("Service {service} has no address yet"))
                .with_cure("a LoadBalancer needs a load balancer in the cluster")
        }
        (None, Some(Server::Answered)) => {
            return Verdict::ready("Serving", format!("the NFS server on node {} has answered", request.node));
        }
    };
    problem.into()
}
