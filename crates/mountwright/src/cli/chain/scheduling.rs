//! Why a pod has no node. The scheduler's message adds up its reasons over all nodes, so it does not say which
//! one applies to the node that matters: the one that has the pod's volumes, or room for them.

use api::{Bytes, builtin::UNBOUND_CLAIMS, names::DRIVER, node_fit, parameters::Parameters};
use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim, Pod};
use kube::ResourceExt;

use super::{
    Step, Walk, broken,
    claim::{class_of, has_mode, is_bound, requested},
    name_of_pod, pod,
};
use crate::cli::{
    checks,
    cluster::{key, kubectl, named, node_of, volume_of},
    findings::{Finding, Link},
    output::size,
};

/// A message names no more nodes than this.
const NAMED_NODES: usize = 3;

fn names(nodes: &[&Node]) -> String {
    let named = Vec::from_iter(nodes.iter().take(NAMED_NODES).map(|node| node.name_any())).join(", ");
    if nodes.len() > NAMED_NODES { format!("{named} and {} more", nodes.len() - NAMED_NODES) } else { named }
}

impl<'a> Walk<'a> {
    pub(super) fn scheduling(&mut self, pod: &Pod, claims: &[&PersistentVolumeClaim]) -> Step {
        let name = name_of_pod(pod);
        let error = |message: String, cure: String| broken(Link::Scheduling, Finding::error(&name, message, cure));
        let spec = pod.spec.clone().unwrap_or_default();
        if let Some(gate) = spec.scheduling_gates.iter().flatten().next() {
            let cure = format!(
                r#"have its owner lift it, or `{} patch pod {} --type=merge -p '{{"spec": {{"schedulingGates": null}}}}'`"#,
                kubectl(pod),
                pod.name_any()
            );
            // A queue, such as Kueue, holds pods like this by design.
            return if self.is_survey {
                Ok(())
            } else {
                error(format!("the scheduling gate {} holds it", gate.name), cure)
            };
        }
        for claim in claims.iter().filter(|claim| has_mode(claim, "ReadWriteOncePod")) {
            if let Some(holder) = self.chain.pods_of(claim).into_iter().find(|other| node_of(other).is_some()) {
                let message =
                    format!("its claim {} is ReadWriteOncePod, and pod {} has it", claim.name_any(), holder.name_any());
                return error(
                    message,
                    format!(
                        "`{} delete pod {}`; give a Deployment the strategy Recreate",
                        kubectl(pod),
                        holder.name_any()
                    ),
                );
            }
        }
        let candidates = if self.cluster.is_partial { Vec::new() } else { self.nodes_for(pod, claims)? };
        let is_limited = !candidates.is_empty() && candidates.len() < self.cluster.nodes.len();
        let limit = if is_limited {
            format!("its volumes allow it only on {}", names(&candidates))
        } else {
            "it has no node".into()
        };
        let obstacles: Option<Vec<_>> =
            candidates.iter().map(|node| Some((node, node_fit::obstacle(pod, node)?))).collect();
        if let Some((node, obstacle)) =
            obstacles.and_then(|all| all.into_iter().min_by_key(|(_, obstacle)| !obstacle.is_the_nodes))
        {
            return error(format!("{limit}, and node {} {}", node.name_any(), obstacle.what), obstacle.cure);
        }

        let Some(verdict) = pod::condition(pod, "PodScheduled").and_then(|condition| condition.message.as_ref()) else {
            let scheduler = spec.scheduler_name.unwrap_or_default();
            let cure = format!(
                "see that a scheduler named {scheduler} runs, or create the pod again without spec.schedulerName"
            );
            return self.unexplained(
                Link::Scheduling,
                pod,
                &name,
                "no scheduler has given it a node or a reason",
                cure,
            );
        };
        if let Some(claim) = claims.iter().find(|claim| !is_bound(claim) && !self.waits_for_a_pod(claim)) {
            return self.unexplained_claim(claim, "it is not bound");
        }
        if let Some(claim) = claims.first().filter(|_| verdict.contains(UNBOUND_CLAIMS)) {
            let cure = format!(
                "wait five minutes, or wake the scheduler with `{} annotate --overwrite pvc {} retry=$RANDOM`",
                kubectl(pod),
                claim.name_any()
            );
            return error("the scheduler has missed that its claims are bound".into(), cure);
        }
        let open = candidates.iter().find(|node| node_fit::obstacle(pod, node).is_none());
        let node = open.map_or("NAME".into(), |node| node.name_any());
        let cure = format!(
            "lower the pod's requests or loosen its affinity, or stop another pod there: `kubectl describe node {node}` lists them"
        );
        error(format!("{limit}. The scheduler says: {verdict}"), cure)
    }

    /// Whether the pod's new volumes could be made on any node that it may run on.
    pub(super) fn placement(&self, pod: &Pod, claim: &PersistentVolumeClaim) -> Step {
        let Some((class, pool)) = class_of(self.cluster, claim).zip(self.pool_for(claim)) else { return Ok(()) };
        if !self.cluster.nodes.iter().any(|node| node_fit::is_in_topology(node, class)) {
            let cure = format!(
                "correct its allowedTopologies to labels that `kubectl get nodes --show-labels` lists, and {}",
                checks::create_class_again(&class.name_any())
            );
            let object = format!("storageclass/{}", class.name_any());
            return broken(Link::Class, Finding::error(&object, "its allowedTopologies match no node", cure));
        }
        let suits_the_pod = |node: &&Node| node_fit::obstacle(pod, node).is_none_or(|obstacle| obstacle.is_the_nodes);
        let has_the_pool = |node: &&Node| {
            let storage = named(&self.cluster.storage_nodes, &node.name_any());
            storage.is_some_and(|storage| storage.spec.pools.iter().any(|entry| entry.name == pool))
        };
        let wanted = Vec::from_iter(self.cluster.nodes.iter().filter(suits_the_pod));
        if wanted.is_empty() || wanted.iter().any(has_the_pool) {
            return Ok(());
        }
        let message = format!(
            "it may run only on {}, where pool {pool} has no storage for its claim {}",
            names(&wanted),
            claim.name_any()
        );
        let cure =
            format!("give the pool storage there with `kubectl edit storagepool {pool}`, or let the pod run elsewhere");
        broken(Link::Pool, Finding::error(&name_of_pod(pod), message, cure))
    }

    /// The nodes on which all of the pod's claims have their volumes, or could get them.
    fn nodes_for(&self, pod: &Pod, claims: &[&PersistentVolumeClaim]) -> Result<Vec<&'a Node>, Box<Finding>> {
        let mut candidates: Vec<&Node> = self.cluster.nodes.iter().collect();
        let mut limits = Vec::new();
        for claim in claims {
            let (allowed, why) = self.nodes_of(claim, claims);
            if allowed.len() < self.cluster.nodes.len() {
                let place = if allowed.is_empty() { "no node".into() } else { names(&allowed) };
                limits.push(format!("claim {} {why} {place}", claim.name_any()));
            }
            candidates.retain(|node| allowed.iter().any(|other| other.metadata.name == node.metadata.name));
        }
        if candidates.is_empty() && !limits.is_empty() {
            let message = format!("no one node can have all its volumes: {}", limits.join(", and "));
            let cure = if claims.iter().all(|claim| is_bound(claim)) {
                "bring the claims together with `kubectl mountwright move CLAIM --node NODE`"
            } else {
                "make room in the pool on one node, or create the new claims again with less or with another class; \
                 `kubectl mountwright status` shows each node's room"
            };
            return Err(Box::new(Finding::error(&name_of_pod(pod), message, cure).at(Link::Scheduling)));
        }
        Ok(candidates)
    }

    /// With the words that go between the claim's name and those nodes.
    fn nodes_of(&self, claim: &PersistentVolumeClaim, all: &[&PersistentVolumeClaim]) -> (Vec<&'a Node>, String) {
        let nodes = self.cluster.nodes.iter();
        if let Some(volume) = volume_of(claim).and_then(|name| named(&self.cluster.volumes, name)) {
            return (nodes.filter(|node| node_fit::may_have(node, volume)).collect(), "has its volume on".into());
        }
        let Some(class) = class_of(self.cluster, claim) else { return (nodes.collect(), String::new()) };
        let in_topology: Vec<&Node> = nodes.filter(|node| node_fit::is_in_topology(node, class)).collect();
        let Some(pool) = self.pool_for(claim).filter(|_| !in_topology.is_empty()) else {
            return (in_topology, format!("has the class {}, whose allowedTopologies match", class.name_any()));
        };
        let beside = all.iter().filter(|other| !is_bound(other) && self.pool_for(other).as_ref() == Some(&pool));
        let together: Bytes = beside.clone().filter_map(|other| requested(other)).sum();
        let with_others = if beside.filter(|other| key(**other) != key(claim)).count() > 0 {
            ", with the pod's other new claims,"
        } else {
            ""
        };
        let with_room =
            in_topology.into_iter().filter(|node| self.cluster.total_free(&node.name_any(), &pool) >= together);
        (with_room.collect(), format!("needs {}{with_others} in pool {pool}, which is free on", size(together)))
    }

    /// The pool of a claim that gets its volume on its pod's node.
    fn pool_for(&self, claim: &PersistentVolumeClaim) -> Option<String> {
        let class =
            class_of(self.cluster, claim).filter(|class| class.provisioner == DRIVER && self.waits_for_a_pod(claim))?;
        Some(Parameters::parse(&class.parameters.clone().unwrap_or_default()).ok()?.pool)
    }
}
