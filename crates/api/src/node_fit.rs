//! The scheduler's rules that follow from one node and one pod or volume alone.

use k8s_openapi::api::{
    core::v1::{Node, NodeSelector, NodeSelectorRequirement, PersistentVolume, Pod, PodAffinityTerm, Taint},
    storage::v1::StorageClass,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::builtin::{claims_of, has_ended};

const CORDON: &str = "node.kubernetes.io/unschedulable";
/// Kubernetes sets the taints under this by the node's conditions, and puts them back if they are removed.
const OF_CONDITIONS: &str = "node.kubernetes.io/";

pub struct Obstacle {
    /// It follows the node's name.
    pub what: String,
    pub cure: String,
    /// The pod wants this node, and the node keeps it away.
    pub is_the_nodes: bool,
}

pub fn obstacle(pod: &Pod, node: &Node) -> Option<Obstacle> {
    let name = node.name_any();
    let spec = pod.spec.as_ref()?;
    let of_the_pod = |what: String, cure: String| Some(Obstacle { what, cure, is_the_nodes: false });
    if let Some((key, value)) =
        spec.node_selector.iter().flatten().find(|(key, value)| node.labels().get(*key) != Some(value))
    {
        return of_the_pod(
            format!("lacks the label {key}={value} of the pod's nodeSelector"),
            "change the pod's nodeSelector, or give such a node its storage".into(),
        );
    }
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    if required.is_some_and(|selector| !matches(node, selector)) {
        return of_the_pod(
            "does not match the pod's node affinity".into(),
            format!("change that affinity; `kubectl get node {name} --show-labels` shows the node's labels"),
        );
    }

    let mut taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten().cloned().collect::<Vec<_>>();
    if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
        taints.push(Taint { key: CORDON.into(), effect: "NoSchedule".into(), ..Default::default() });
    }
    let Taint { key, effect, .. } =
        taints.into_iter().find(|taint| taint.effect != "PreferNoSchedule" && !tolerates(pod, taint))?;
    let (what, cure) = if key == CORDON {
        ("is cordoned".into(), format!("`kubectl uncordon {name}`"))
    } else if let Some(condition) = key.strip_prefix(OF_CONDITIONS) {
        (
            format!("has the taint {key}"),
            format!(
                "end the node's {condition}, and the taint goes; `kubectl describe node {name}` shows its conditions"
            ),
        )
    } else {
        (
            format!("has the taint {key}"),
            format!("give the pod a toleration for it, or `kubectl taint node {name} {key}:{effect}-`"),
        )
    };
    Some(Obstacle { what, cure, is_the_nodes: true })
}

/// A pod of the same namespace that the pod may not run beside, by the required anti-affinity of either.
pub fn repelled(pod: &Pod, node: &Node, others: &[Pod], nodes: &[Node]) -> Option<Obstacle> {
    let repels = |one: &Pod, other: &Pod, others_node: &Node| {
        let rules = one.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.pod_anti_affinity.as_ref());
        let terms = rules.and_then(|rules| rules.required_during_scheduling_ignored_during_execution.as_ref());
        terms.into_iter().flatten().any(|term| selects(term, other) && are_together(term, node, others_node))
    };
    let mut neighbours = neighbours(pod, others, nodes);
    let (other, _) =
        neighbours.find(|(other, its_node)| repels(pod, other, its_node) || repels(other, pod, its_node))?;
    let what = format!("is too near pod {} for their anti-affinity", other.name_any());
    Some(Obstacle { what, cure: "choose another node".into(), is_the_nodes: false })
}

/// A pod of the same namespace that the pod must stay beside, by its required affinity. One that has a claim of
/// the pod's does not count, because it goes along.
pub fn held_back(pod: &Pod, node: &Node, others: &[Pod], nodes: &[Node]) -> Option<Obstacle> {
    let rules = pod.spec.as_ref()?.affinity.as_ref()?.pod_affinity.as_ref()?;
    let unmet = |term: &PodAffinityTerm| {
        let is_wanted = |other: &Pod| selects(term, other) && claims_of(other).is_disjoint(&claims_of(pod));
        let wanted = Vec::from_iter(neighbours(pod, others, nodes).filter(|(other, _)| is_wanted(other)));
        let is_met = wanted.iter().any(|(_, its_node)| are_together(term, node, its_node));
        wanted.first().filter(|_| !is_met).map(|(other, _)| other.name_any())
    };
    let other = rules.required_during_scheduling_ignored_during_execution.iter().flatten().find_map(unmet)?;
    let what = format!("is too far from pod {other} for its affinity");
    Some(Obstacle { what, cure: "stop both pods, and move their claims to one node".into(), is_the_nodes: false })
}

/// The other pods that stay on their nodes, with those nodes.
fn neighbours<'a>(pod: &Pod, others: &'a [Pod], nodes: &'a [Node]) -> impl Iterator<Item = (&'a Pod, &'a Node)> {
    let stays = move |other: &&Pod| {
        other.metadata.deletion_timestamp.is_none() && !has_ended(other) && other.metadata.name != pod.metadata.name
    };
    others.iter().filter(stays).filter_map(|other| {
        let name = other.spec.as_ref()?.node_name.as_ref();
        Some((other, nodes.iter().find(|node| node.metadata.name.as_ref() == name)?))
    })
}

fn selects(term: &PodAffinityTerm, pod: &Pod) -> bool {
    let is_in_scope = |names: &Vec<String>| names.is_empty() || names.contains(&pod.namespace().unwrap_or_default());
    let selector = term.label_selector.clone().and_then(|selector| Selector::try_from(selector).ok());
    term.namespaces.as_ref().is_none_or(is_in_scope) && selector.is_some_and(|selector| selector.matches(pod.labels()))
}

fn are_together(term: &PodAffinityTerm, one: &Node, other: &Node) -> bool {
    let place = one.labels().get(&term.topology_key);
    place.is_some() && place == other.labels().get(&term.topology_key)
}

fn tolerates(pod: &Pod, taint: &Taint) -> bool {
    pod.spec.iter().flat_map(|spec| &spec.tolerations).flatten().any(|toleration| {
        let is_open_or = |field: &Option<String>, wanted: &str| {
            field.as_deref().is_none_or(|text| text.is_empty() || text == wanted)
        };
        let has_the_value = toleration.operator.as_deref() == Some("Exists")
            || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
        is_open_or(&toleration.key, &taint.key) && is_open_or(&toleration.effect, &taint.effect) && has_the_value
    })
}

pub fn may_have(node: &Node, volume: &PersistentVolume) -> bool {
    let required = || volume.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref();
    required().is_none_or(|selector| matches(node, selector))
}

pub fn is_in_topology(node: &Node, class: &StorageClass) -> bool {
    let terms = class.allowed_topologies.as_deref().unwrap_or_default();
    terms.is_empty()
        || terms.iter().any(|term| {
            let mut wanted = term.match_label_expressions.iter().flatten();
            wanted.all(|wanted| node.labels().get(&wanted.key).is_some_and(|value| wanted.values.contains(value)))
        })
}

fn matches(node: &Node, selector: &NodeSelector) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let of_labels =
            term.match_expressions.iter().flatten().map(|wanted| holds(wanted, node.labels().get(&wanted.key)));
        let of_name = term.match_fields.iter().flatten().map(|wanted| holds(wanted, node.metadata.name.as_ref()));
        let results: Vec<bool> = of_labels.chain(of_name).collect();
        !results.is_empty() && !results.contains(&false)
    })
}

fn holds(wanted: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = wanted.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match wanted.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(found, limit)| found > limit),
        "Lt" => numbers().is_some_and(|(found, limit)| found < limit),
        _ => false,
    }
}
