//! Node directories. `resolve` turns each NodeDirectory into plain paths; this module gives those to the
//! nodes, and sums up their reports.

mod resolve;

use std::collections::BTreeMap;

use api::{
    NodeDirectory,
    condition::Verdict,
    node_directory::{DirectorySet, LISTED_FAILURES, NodeDirectoryStatus},
};
use kube::ResourceExt;
use runtime::ApiError;

pub(crate) use self::resolve::StatefulSet;
use crate::{
    Controller,
    observed::{Node, Observed},
    volumes::{Absence, outage},
};

/// A third of what etcd takes for one object. A StorageNode that grew past that would stop all its work.
const MOST_BYTES: usize = 512 << 10;

/// The node's directories, and the entries that were left out, by their NodeDirectory. Where two entries
/// want one directory differently, the first in the older NodeDirectory decides.
pub(crate) fn for_node(observed: &Observed, node: &Node) -> (Vec<DirectorySet>, Vec<(String, String)>) {
    let mut wanted = observed.directories.all();
    wanted.sort_by_key(|directory| directory.creation_timestamp());
    wanted.retain(|directory| directory.spec.node_selector.matches(&node.labels));
    let roots: Vec<&String> = wanted.iter().flat_map(|directory| &directory.spec.allowed_roots).collect();
    let (mut sets, mut left_out, mut taken, mut bytes) = (Vec::new(), Vec::new(), BTreeMap::new(), 0);
    for directory in &wanted {
        let (name, mut entries) = (directory.name_any(), Vec::new());
        for entry in resolve::entries(&directory.spec, &observed.stateful_sets.all()).0 {
            let path = entry.full_path();
            bytes += resolve::weight(&entry);
            match taken.get(&path) {
                Some((_, access)) if *access == entry.access => {}
                Some((owner, _)) => left_out
                    .push((name.clone(), format!("{path}: NodeDirectory {owner} gives it another owner or mode"))),
                None if bytes > MOST_BYTES => {
                    left_out.push((name.clone(), format!("{path}: the node has too many directories")))
                }
                None => {
                    taken.insert(path, (name.clone(), entry.access.clone()));
                    entries.push(resolve::from_outermost(entry, &roots));
                }
            }
        }
        sets.push(DirectorySet { name, entries });
    }
    (sets, left_out)
}

pub(crate) async fn write_status(controller: &Controller, name: &str) -> Result<(), ApiError> {
    let observed = &controller.observed;
    let Some(directory) = observed.directories.get(name) else { return Ok(()) };
    let mut status = NodeDirectoryStatus {
        failures: resolve::entries(&directory.spec, &observed.stateful_sets.all()).1,
        ..Default::default()
    };
    for node in observed.nodes.all() {
        let (sets, conflicts) = for_node(observed, &node);
        let Some(set) = sets.iter().find(|set| set.name == name) else { continue };
        let storage = observed.storage_nodes.get(node.name.as_str());
        let mut reports = storage.iter().flat_map(|found| &found.status).flat_map(|status| &status.directories);
        let report = reports.find(|report| report.name == name && report.digest == set.digest());
        let mut problems = match (outage(observed, &node.name), report) {
            (None, Some(report)) => report.problems.clone(),
            (why, _) => vec![why.unwrap_or(Absence::Unreported).to_string()],
        };
        problems.extend(conflicts.into_iter().filter(|(of, _)| of == name).map(|(_, conflict)| conflict));
        (status.nodes, status.ready_nodes) = (status.nodes + 1, status.ready_nodes + u32::from(problems.is_empty()));
        status.failures.extend(problems.into_iter().map(|problem| format!("node {}: {problem}", node.name)));
    }
    let verdict = match status.failures.first() {
        Some(first) => Verdict::not_ready("Incomplete", format!("{first} (1 of {} failures)", status.failures.len())),
        None if status.nodes == 0 => Verdict::not_ready("NoNodes", "no node matches the nodeSelector"),
        None => Verdict::ready("InPlace", "every matching node has every directory"),
    };
    status.failures.truncate(LISTED_FAILURES);
    let previous = directory.status.as_ref().map_or(&[][..], |status| &status.conditions);
    status.conditions = verdict.into_conditions(directory.metadata.generation, previous);
    if directory.status.as_ref() != Some(&status) {
        controller.client.all::<NodeDirectory>().set_status(&(&directory.metadata).into(), status).await?;
    }
    Ok(())
}
