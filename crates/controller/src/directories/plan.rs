//! Which directories each node gets, and how a NodeDirectory stands. These are pure functions.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use api::{
    Explain, NodeDirectory, Problem,
    condition::Verdict,
    node_directory::{Access, DirectoryEntry, DirectorySet, LISTED_FAILURES, NodeDirectoryStatus},
    problem::LIMIT_EXCEEDED,
};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::ResourceExt;
use runtime::{Cache, Selection, Wiring, cache::Whole};

use super::resolve::{self, Resolved, StatefulSet};
use crate::{
    budget::{Budget, DIRECTORY_BYTES, json_size},
    cluster::{Cluster, Node},
};

const INCOMPLETE: &str = "Incomplete";

pub(super) struct View {
    cluster: Arc<Cluster>,
    pub(super) directories: Arc<Cache<Whole<NodeDirectory>>>,
    pub(super) stateful_sets: Arc<Cache<StatefulSet>>,
}

impl View {
    pub(super) fn new(wiring: &mut Wiring, cluster: Arc<Cluster>) -> Self {
        Self { cluster, directories: wiring.cache(Selection::all()), stateful_sets: wiring.cache(Selection::all()) }
    }
}

type ResolvedDirectory = (Arc<Whole<NodeDirectory>>, Resolved);

pub(super) struct NodePlan {
    pub(super) sets: Vec<DirectorySet>,
    left_out: Vec<LeftOut>,
}

struct LeftOut {
    /// The NodeDirectory.
    directory: String,
    problem: Problem,
    /// The StatefulSet whose directory is past the limit.
    over_limit: Option<Arc<StatefulSet>>,
}

pub(super) struct Summary {
    /// Without its conditions.
    pub(super) status: NodeDirectoryStatus,
    pub(super) verdict: Verdict,
    /// The StatefulSets that are past a limit.
    pub(super) refusals: Vec<(ObjectReference, Problem)>,
}

/// Every NodeDirectory with its paths, the oldest first.
pub(super) fn resolve_all(view: &View) -> Vec<ResolvedDirectory> {
    let mut directories = view.directories.all();
    directories.sort_by_key(|directory| directory.creation_timestamp());
    let with_paths = |directory: Arc<Whole<NodeDirectory>>| {
        let resolved = resolve::resolve(&directory.spec, &view.stateful_sets.all());
        (directory, resolved)
    };
    directories.into_iter().map(with_paths).collect()
}

/// Where two entries want one directory differently, the first in the older NodeDirectory decides.
pub(super) fn for_node(view: &View, all: &[ResolvedDirectory], node: &Node) -> NodePlan {
    let matching =
        Vec::from_iter(all.iter().filter(|(directory, _)| directory.spec.node_selector.matches(&node.labels)));
    let roots = Vec::from_iter(matching.iter().flat_map(|(directory, _)| &directory.spec.allowed_roots));
    let mut plan = NodePlan { sets: Vec::new(), left_out: Vec::new() };
    let mut owners: HashMap<String, (String, &Access)> = HashMap::new();
    let mut wanted = Vec::new();
    for (position, (directory, resolved)) in matching.iter().enumerate() {
        let name = directory.name_any();
        for (entry, stateful_set) in &resolved.entries {
            let path = entry.full_path();
            match owners.get(&path) {
                Some((_, access)) if **access == entry.access => {}
                Some((owner, _)) => {
                    let problem = Problem::new(
                        INCOMPLETE,
                        format!("{path}: NodeDirectory {owner} gives it another owner or mode"),
                    );
                    plan.left_out.push(LeftOut { directory: name.clone(), problem, over_limit: None });
                }
                None => {
                    owners.insert(path, (name.clone(), &entry.access));
                    wanted.push((position, resolve::from_outermost(entry.clone(), &roots), stateful_set));
                }
            }
        }
        plan.sets.push(DirectorySet { name, entries: Vec::new() });
    }

    let fits =
        fit_into_budget(view, node, &Vec::from_iter(wanted.iter().map(|(_, entry, set)| (entry, set.as_deref()))));
    for ((position, entry, stateful_set), fits) in wanted.into_iter().zip(fits) {
        let set = &mut plan.sets[position];
        if fits {
            set.entries.push(entry);
        } else {
            let problem =
                Problem::new(LIMIT_EXCEEDED, format!("{}: the node has too many directories", entry.full_path()))
                    .with_cure("use fewer or shorter paths");
            plan.left_out.push(LeftOut { directory: set.name.clone(), problem, over_limit: stateful_set.clone() });
        }
    }
    plan
}

/// Whether each entry fits. The administrator's own come first, and then those that the node has already.
fn fit_into_budget(view: &View, node: &Node, entries: &[(&DirectoryEntry, Option<&StatefulSet>)]) -> Vec<bool> {
    if entries.is_empty() {
        return Vec::new();
    }
    let storage_node = view.cluster.storage_nodes.get(node.name.as_str());
    let stored = storage_node.iter().flat_map(|found| &found.spec.directories).flat_map(|set| &set.entries);
    let stored: HashSet<String> = stored.map(DirectoryEntry::full_path).collect();
    let mut order = Vec::from_iter(entries.iter().enumerate());
    order.sort_by_cached_key(|(_, (entry, set))| (set.is_some(), !stored.contains(&entry.full_path())));

    let mut budget = Budget::new(DIRECTORY_BYTES);
    let mut fits = vec![false; entries.len()];
    for (position, (entry, set)) in order {
        let bytes = json_size(entry);
        let namespace = set.map_or("", |set| &set.namespace);
        let has_priority = set.is_none() || stored.contains(&entry.full_path());
        fits[position] = if has_priority { bytes <= budget.free() } else { budget.allows(namespace, bytes) };
        if fits[position] {
            budget.charge(namespace, bytes);
        }
    }
    fits
}

pub(super) fn sum_up(view: &View, name: &str) -> Summary {
    let all = resolve_all(view);
    let mut failures = Vec::new();
    let mut refusals = Vec::new();
    for (error, stateful_set) in
        all.iter().filter(|(found, _)| found.name_any() == name).flat_map(|(_, found)| &found.failures)
    {
        let problem = error.problem(INCOMPLETE);
        let Some(set) = stateful_set else {
            failures.push(problem);
            continue;
        };
        if *error == resolve::Error::NamespaceFull {
            refusals.push((
                set.reference(),
                problem.clone().with_reason(LIMIT_EXCEEDED).context(format!("NodeDirectory {name}")),
            ));
        }
        failures.push(problem.context(format!("StatefulSet {}/{}", set.namespace, set.name)));
    }

    let mut status = NodeDirectoryStatus::default();
    for node in view.cluster.nodes.all() {
        let plan = for_node(view, &all, &node);
        let Some(set) = plan.sets.iter().find(|set| set.name == name) else { continue };
        let mut problems = problems_on(view, &node, set);
        for left_out in plan.left_out.into_iter().filter(|left_out| left_out.directory == name) {
            // One Event is enough for a StatefulSet, however many paths and nodes it concerns.
            if let Some(about) = left_out.over_limit.map(|set| set.reference())
                && refusals.iter().all(|(told, _)| *told != about)
            {
                refusals.push((about, left_out.problem.clone()));
            }
            problems.push(left_out.problem);
        }
        status.nodes += 1;
        status.ready_nodes += u32::from(problems.is_empty());
        failures.extend(problems.into_iter().map(|problem| problem.context(format!("node {}", node.name))));
    }

    let verdict = match failures.first() {
        Some(first) => {
            let cause = format!("{} (1 of {} failures)", first.cause, failures.len());
            Problem { cause, ..first.clone().with_reason(INCOMPLETE) }.into()
        }
        None if status.nodes == 0 => Problem::new("NoNodes", "no node matches the nodeSelector").into(),
        None => Verdict::ready("InPlace", "every matching node has every directory"),
    };
    status.failures = failures.iter().take(LISTED_FAILURES).map(Problem::to_string).collect();
    Summary { status, verdict, refusals }
}

/// What the node's agent says of this very set.
fn problems_on(view: &View, node: &Node, set: &DirectorySet) -> Vec<Problem> {
    if let Some(outage) = view.cluster.outage(&node.name) {
        return vec![outage.problem(INCOMPLETE)];
    }
    let storage_node = view.cluster.storage_nodes.get(node.name.as_str());
    let mut reports = storage_node.iter().flat_map(|found| &found.status).flat_map(|status| &status.directories);
    match reports.find(|report| report.name == set.name && report.digest == set.digest()) {
        Some(report) => report.problems.iter().map(|cause| Problem::new(INCOMPLETE, cause)).collect(),
        None => {
            let problem = Problem::new(INCOMPLETE, "its agent has not reported yet");
            vec![problem.with_cure("if this lasts, check the agent's pod there")]
        }
    }
}

#[cfg(test)]
mod tests {
    use api::StorageNode;
    use k8s_openapi::api::apps::v1 as apps;
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::testing::Fixture;

    fn scene() -> Fixture<View> {
        Fixture::new(Default::default(), |wiring, cluster, _| View::new(wiring, cluster))
    }

    fn directory(name: &str, year: u32, spec: Value) -> Value {
        json!({"metadata": {"name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z")}, "spec": spec})
    }

    /// Stores each node's directories, with a report that all are in place.
    fn carry_out(scene: &mut Fixture<View>) -> Vec<DirectorySet> {
        let sets = for_node(&scene.view, &resolve_all(&scene.view), &scene.view.cluster.nodes.get("n1").unwrap()).sets;
        let reports = Vec::from_iter(sets.iter().map(|set| json!({"name": set.name, "digest": set.digest()})));
        for name in ["n1", "n2"] {
            let status = json!({"directories": reports});
            scene.put::<StorageNode>(
                json!({"metadata": {"name": name}, "spec": {"directories": sets}, "status": status}),
            );
        }
        sets
    }

    #[test]
    fn the_older_of_two_that_disagree_decides_and_only_a_current_report_counts() {
        let mut scene = scene();
        let with_mode = |mode| json!({"directories": [{"path": "/data/a", "mode": mode}]});
        scene.put::<NodeDirectory>(directory("young", 2021, with_mode("0700")));
        scene.put::<NodeDirectory>(directory("z-old", 2020, with_mode("0755")));
        carry_out(&mut scene);
        assert_eq!(sum_up(&scene.view, "z-old").verdict.reason, "InPlace");
        assert!(sum_up(&scene.view, "young").verdict.message.contains("NodeDirectory z-old gives it another owner"));
        scene.put::<NodeDirectory>(directory("z-old", 2020, with_mode("0700")));
        assert!(sum_up(&scene.view, "z-old").verdict.message.contains("has not reported yet"));
        assert_eq!(sum_up(&scene.view, "young").verdict.reason, "InPlace");
    }

    #[test]
    fn tenants_cannot_fill_a_node_or_displace_what_it_has() {
        let mut scene = scene();
        let paths =
            Vec::from_iter((0..25).map(|number| json!({"underAnnotation": "base", "path": number.to_string()})));
        let spec = json!({"allowedRoots": ["/data"], "forEach": {"statefulSets": {}}, "directories": paths});
        scene.put::<NodeDirectory>(directory("tenants", 2020, spec));
        let add_set = |scene: &mut Fixture<View>, namespace: &str, length: usize| {
            let annotations = json!({"base": format!("/data/{namespace}/{}", "x".repeat(length))});
            scene.put::<apps::StatefulSet>(
                json!({"metadata": {"namespace": namespace, "name": namespace, "annotations": annotations}}),
            );
        };
        add_set(&mut scene, "z-early", 1);
        carry_out(&mut scene);
        for number in 0..40 {
            add_set(&mut scene, &format!("greedy{number}"), 480);
        }
        scene.put::<NodeDirectory>(directory("admin", 2021, json!({"directories": [{"path": "/srv/own"}]})));
        let sets = carry_out(&mut scene);
        assert!(json_size(&sets) <= DIRECTORY_BYTES + 100);
        assert_eq!(sum_up(&scene.view, "admin").verdict.reason, "InPlace");
        let refused =
            Vec::from_iter(sum_up(&scene.view, "tenants").refusals.into_iter().filter_map(|(set, _)| set.name));
        assert!(!refused.is_empty() && refused.iter().all(|name| name.starts_with("greedy")), "{refused:?}");
        assert_eq!(carry_out(&mut scene), sets);
    }
}
