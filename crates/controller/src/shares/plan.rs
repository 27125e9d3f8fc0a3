//! Every export that the cluster should have now. It follows from what is observed; the plan before
//! it supplies only addresses that an accident has taken from there.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use api::{
    NodeName,
    condition::Verdict,
    names::digest,
    nfs_share::ShareService,
    node_exports::{AccessRule, EXPORT_PREFIX, MOUNT_PREFIX, NodeExport, check_path, parse_network},
};
use kube::ResourceExt;

use crate::{
    Controller,
    observed::{SHARED_VOLUMES, Share, ShareableVolume, Source},
    volumes::{Absence, absence},
};

/// Of one node.
const MOST_ADDRESSES: usize = 128;
/// Of one volume. Each takes a pod that no tenant's quota counts.
const MOST_PATHS: usize = 4;

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) exports: BTreeMap<String, Export>,
    pub(super) services: BTreeMap<String, WantedService>,
    /// By each share's key: its generation, and its export or why it has none.
    pub(super) shares: BTreeMap<String, (Option<i64>, Result<String, Verdict>)>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Export {
    pub(crate) node: NodeName,
    pub(crate) spec: NodeExport,
    /// The nodes that mount it for their pods, and the addresses that each has reported.
    pub(super) users: BTreeMap<NodeName, Vec<String>>,
    /// Where they mount it.
    pub(super) address: Option<String>,
    /// Whether its server has answered with these rules. If not, why, where that is known.
    pub(super) serving: Result<(), Option<String>>,
    /// Whether each of its Services would lead to a new server's port.
    pub(super) renewable: bool,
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

pub(super) fn export_name(volume: &str, path: &str) -> String {
    format!("{EXPORT_PREFIX}{}", digest(&format!("{volume}:{path}")))
}

/// The name of a ReadWriteMany volume's mount on each node that uses it.
pub(super) fn mount_name(volume: &str) -> String {
    format!("{MOUNT_PREFIX}{}", digest(volume))
}

pub(super) fn service_name(share: &Share) -> String {
    format!("share-{}", digest(&share.object.uid().unwrap_or_default()))
}

impl Plan {
    pub(super) fn make(controller: &Controller, before: &Self) -> Self {
        let (observed, mut plan) = (&controller.observed, Self::default());
        let (mut holders, mut addresses) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        let storage_nodes = observed.storage_nodes.all();
        for node in &storage_nodes {
            for report in node.status.iter().flat_map(|status| &status.remotes) {
                holders.entry(&report.name).or_default().extend(observed.nodes.get(&node.name_any()));
            }
            addresses.extend(
                node.spec.remotes.iter().filter_map(|grant| Some((&grant.name, grant.kernel.as_ref()?.server()?))),
            );
        }
        for volume in observed.shareable.find(SHARED_VOLUMES) {
            let mount = mount_name(&volume.name);
            let pods = volume.claim.iter().flat_map(|claim| observed.placed_pods.find(claim));
            // A node that still has the volume mounted keeps its server. One that is down keeps only its address.
            let holders = holders.remove(&mount).unwrap_or_default();
            let up = holders.iter().filter(|node| !node.down).map(|node| node.name.clone());
            let nodes: BTreeSet<NodeName> = pods.map(|pod| pod.node.clone()).chain(up).collect();
            if !nodes.is_empty() || !holders.is_empty() {
                plan.serve_nodes(controller, before, &volume, nodes, addresses.get(&mount).copied());
            }
        }
        let mut shares = observed.shares.all();
        shares.sort_by_key(|share| share.object.creation_timestamp());
        for share in shares {
            let outcome = plan.serve_share(controller, before, &share);
            plan.shares.insert(share.key(), (share.object.metadata.generation, outcome));
        }
        for export in plan.exports.values_mut() {
            order_rules(&mut export.spec.rules);
            export.serving = serving(controller, export);
        }
        for service in observed.services.all().iter().filter(|service| !service.targets_server) {
            plan.exports.entry(service.export.clone()).and_modify(|export| export.renewable = false);
        }
        plan
    }

    fn export(
        &mut self,
        controller: &Controller,
        volume: &ShareableVolume,
        node: &NodeName,
        path: &str,
    ) -> &mut Export {
        let (name, lease_seconds) = (export_name(&volume.name, path), controller.config.shares.lease_seconds);
        let mut spec = NodeExport {
            name: name.clone(),
            volume: volume.name.clone(),
            path: path.into(),
            lease_seconds,
            ..Default::default()
        };
        if let Ok(Source::Local { id, mount_options, .. }) = &volume.source {
            (spec.local_volume, spec.mount_options) = (Some(id.clone()), mount_options.clone());
        }
        let export = Export {
            node: node.clone(),
            spec,
            users: BTreeMap::new(),
            address: None,
            serving: Ok(()),
            renewable: true,
        };
        self.exports.entry(name).or_insert(export)
    }

    fn serve_nodes(
        &mut self,
        controller: &Controller,
        before: &Self,
        volume: &ShareableVolume,
        nodes: BTreeSet<NodeName>,
        mounted_at: Option<&str>,
    ) {
        let (observed, name) = (&controller.observed, export_name(&volume.name, "/"));
        let (service, earlier) =
            (observed.services.get(&format!("{}/{name}", controller.config.namespace)), before.exports.get(&name));
        let address = service
            .map(|service| service.address.clone())
            .or(mounted_at.map(String::from))
            .or_else(|| earlier?.address.clone());
        let purpose = format!("PersistentVolume {}", volume.name);
        let service =
            WantedService { export: name.clone(), spec: ShareService::default(), address: address.clone(), purpose };
        self.services.insert(name, service);
        let (Ok(Source::Local { node, .. }), false) = (&volume.source, nodes.is_empty()) else { return };
        let export = self.export(controller, volume, node, "/");
        export.address = address;
        for node in nodes {
            let storage = observed.storage_nodes.get(node.as_str());
            let reported = storage.iter().flat_map(|found| &found.status).flat_map(|status| &status.addresses);
            // An address whose link is down for a moment must work when that is back.
            let mut known: Vec<String> =
                earlier.and_then(|export| export.users.get(&node)).cloned().unwrap_or_default();
            known.extend(Vec::from_iter(reported.filter(|address| !known.contains(address)).cloned()));
            known.drain(..known.len().saturating_sub(MOST_ADDRESSES));
            let networks = known
                .iter()
                .filter_map(|address| address.parse::<std::net::IpAddr>().ok())
                .filter(|address| !address.is_unspecified());
            export.spec.rules.extend(networks.map(|address| AccessRule {
                network: address.to_string(),
                read_only: false,
                root_squash: false,
                privileged_port: true,
            }));
            export.users.insert(node, known);
        }
    }

    fn serve_share(&mut self, controller: &Controller, before: &Self, share: &Share) -> Result<String, Verdict> {
        let (observed, settings, spec) = (&controller.observed, &controller.config.shares, &share.object.spec);
        let (namespace, claim) = (share.namespace(), &spec.claim_name);
        if !observed.namespaces.get(namespace).is_some_and(|found| settings.allowed_namespaces.matches(&found.labels)) {
            let why = format!(
                "namespace {namespace} may not share volumes; label it to match the chart's shares.allowedNamespaces"
            );
            return Err(Verdict::not_ready("Forbidden", why));
        }
        if share.pod.is_some() && settings.pod_label_clients.is_empty() {
            return Err(Verdict::not_ready("Forbidden", "the chart's shares.podLabel has been turned off"));
        }
        let networks: Result<Vec<_>, _> = spec.clients.iter().map(|client| parse_network(client)).collect();
        let networks = networks.map_err(|error| api::Explain::problem(&error, "Invalid"))?;
        check_path(&spec.path).map_err(|error| api::Explain::problem(&error, "Invalid"))?;
        let key = format!("{namespace}/{claim}");
        let volume = observed.shareable.find(&key).pop().ok_or_else(|| match observed.claims.get(&key) {
            Some(_) => Verdict::not_ready(
                "ClaimPending",
                format!("claim {claim} has no volume yet; it may be waiting for its first pod"),
            ),
            None => {
                Verdict::not_ready("ClaimMissing", format!("claim {claim} does not exist, or is not bound; create it"))
            }
        })?;
        let source = volume.source.as_ref().map_err(|why| {
            Verdict::not_ready("Unshareable", format!("the volume of claim {claim} cannot be shared: {why}"))
        })?;

        let others =
            self.exports.values().filter(|export| export.spec.volume == volume.name && export.spec.path != spec.path);
        if others.count() >= MOST_PATHS {
            let why = format!("claim {claim} is shared under {MOST_PATHS} other paths already; use one of those");
            return Err(Verdict::not_ready("TooManyPaths", why));
        }

        // The Service stays while a borrowed volume is between pods, so that its address does.
        let (name, purpose) = (export_name(&volume.name, &spec.path), format!("NFSShare {}", share.key()));
        let service = WantedService { export: name.clone(), spec: spec.service.clone(), address: None, purpose };
        self.services.insert(service_name(share), service);
        let node = match source {
            Source::Local { node, .. } => node.clone(),
            Source::Borrowed => {
                let has_it = |node: &NodeName| {
                    before.exports.get(&name).map_or_else(
                        || {
                            observed
                                .storage_nodes
                                .get(node.as_str())
                                .is_some_and(|found| found.spec.exports.iter().any(|export| export.name == name))
                        },
                        |export| export.node == *node,
                    )
                };
                let pods = observed.placed_pods.find(&key).into_iter().filter(|pod| pod.running);
                let pod = pods.min_by_key(|pod| (!has_it(&pod.node), pod.node.clone()));
                let why = || format!("no running pod mounts claim {claim}, and only then can its volume be shared");
                pod.ok_or_else(|| Verdict::not_ready("NotMounted", why()))?.node.clone()
            }
        };
        let (read_only, root_squash) = (spec.read_only, spec.root_squash);
        let rule = |network: String| AccessRule { network, read_only, root_squash, privileged_port: false };
        let export = self.export(controller, &volume, &node, &spec.path);
        let lenders =
            observed.placed_pods.find(&key).into_iter().filter(|pod| pod.node == node && *source == Source::Borrowed);
        export.spec.pods = lenders.map(|pod| pod.identity.uid.clone()).collect();
        export.spec.rules.extend(networks.into_iter().map(|network| rule(network.to_string())));
        Ok(name)
    }
}

/// The narrowest network decides. Among equals, the one that allows the most does.
fn order_rules(rules: &mut Vec<AccessRule>) {
    rules.sort_by_cached_key(|rule| {
        let length = parse_network(&rule.network).map_or(0, |network| network.prefix_len());
        (Reverse(length), rule.read_only, rule.root_squash, rule.privileged_port, rule.network.clone())
    });
    rules.dedup();
}

fn serving(controller: &Controller, Export { node, spec, .. }: &Export) -> Result<(), Option<String>> {
    let observed = &controller.observed;
    // A server does not need its agent.
    if let Some(absence @ (Absence::Departed | Absence::Down)) = absence(observed, node) {
        return Err(Some(format!("node {node} has the volume, but {absence}")));
    }
    let storage = observed.storage_nodes.get(node.as_str());
    let mut reports = storage.iter().flat_map(|found| &found.status).flat_map(|status| &status.exports);
    let report = reports.find(|report| report.name == spec.name);
    if report.is_some_and(|report| report.answered == Some(spec.digest())) {
        return Ok(());
    }
    let problem = report.and_then(|report| report.problem.clone());
    let problem = problem.or_else(|| crate::helpers::problem_of(controller, node, &spec.name));
    Err(problem.map(|problem| format!("on node {node}: {problem}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_rule_comes_before_a_wide_one() {
        let rule = |(network, read_only): (&str, bool)| AccessRule {
            network: network.into(),
            read_only,
            root_squash: true,
            privileged_port: false,
        };
        let given = [
            ("10.0.0.0/8", false),
            ("10.1.0.0/16", true),
            ("10.1.0.1", true),
            ("10.1.0.1", false),
            ("10.0.0.0/8", false),
        ];
        let mut rules = given.map(rule).to_vec();
        order_rules(&mut rules);
        assert_eq!(rules, [given[3], given[2], given[1], given[0]].map(rule));
    }
}
