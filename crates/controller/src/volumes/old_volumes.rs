//! Keeps a claim from getting an empty volume while its old one lies on a disk, as after etcd is lost.
//! A database that starts on an empty volume may overwrite its replicas and its backups.

use std::time::Duration;

use api::{NodeName, Problem, names::digest, orphan::START_EMPTY, storage_node::PoolReport};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{space, view::View};
use crate::cluster::{Node, PendingClaim};

const FOUND: &str = "OldVolumeFound";
/// A cluster that has lost its objects has only new pools. An agent that runs reports on one within this.
const FIRST_REPORT: Duration = Duration::from_secs(60);
/// An agent that has never run may first have to pull its image.
const FIRST_START: Duration = Duration::from_secs(600);

/// Why the claim must not get a new volume, and the ways out.
pub(super) fn find(view: &View, claim: &PendingClaim) -> Option<Problem> {
    if claim.starts_empty {
        return None;
    }
    let start_empty = || format!("annotate the claim with {START_EMPTY}=true");
    let mut recovered = view.recovered_pvs.get(&claim.key()).into_iter();
    if let Some(pv) = recovered.find(|pv| pv.claim.as_ref().is_none_or(|bound| bound.uid == claim.revision.uid)) {
        let cause = format!(
            "the recovered PersistentVolume {} of {} waits for this claim. Kubernetes binds them within 15 s, unless \
             the claim asks for more, or for other access modes",
            pv.revision.name, pv.size
        );
        return Some(Problem::new(FOUND, cause).with_cure(format!("for an empty volume instead, {}", start_empty())));
    }
    view.node_pools.all().iter().find_map(|pools| {
        let orphan = pools.reports.iter().find_map(|report| orphan_of(claim, &pools.node, report))?;
        let cause = format!("node {} has {orphan}, an orphan that a claim of this name had", pools.node);
        Some(Problem::new(FOUND, cause).with_cure(format!(
            "to give it to this claim, run `mountwright recover`. For an empty volume, {}, or erase the orphan with \
             `mountwright orphans erase`",
            start_empty()
        )))
    })
}

/// What to call the orphan in this report that an earlier claim of the same name had.
fn orphan_of<'a>(claim: &PendingClaim, node: &NodeName, report: &'a PoolReport) -> Option<&'a str> {
    let key = claim.key();
    // The chosen node takes up the volume that an earlier attempt for this very claim has left there.
    let is_taken_up = |id: &str| claim.selected_node.as_ref() == Some(node) && id == claim.volume.as_str();
    let listed = report.orphans.iter().find(|orphan| orphan.claim.as_ref() == Some(&key) && !is_taken_up(&orphan.id));
    match listed {
        Some(orphan) => Some(&orphan.id),
        None if !report.unlisted_claims.is_empty() && report.unlisted_claims.contains(&digest(&key)) => {
            Some("a volume")
        }
        None => None,
    }
}

/// A node that has not yet said what lies in this new pool.
pub(super) fn unsearched_node(view: &View, pool: &str, now: Timestamp) -> Option<NodeName> {
    let cluster = &view.cluster;
    let pool = cluster.pools.get(pool)?;
    let age = now.duration_since(pool.creation_timestamp()?.0).unsigned_abs();
    if age > FIRST_START {
        return None;
    }
    let is_awaited = |node: &Node| match view.node_pools.get(node.name.as_str()).filter(|pools| pools.has_reported) {
        Some(pools) => {
            let mut entries = space::pools_on(cluster, node).into_iter();
            // The old volume may be in any of the node's pools.
            let owes_report = entries.any(|entry| pools.report_on(&entry).is_none());
            age < FIRST_REPORT && cluster.is_serving(&node.name) && owes_report
        }
        None => age < FIRST_REPORT || cluster.has_agent_pod(&node.name),
    };
    let mut nodes = cluster.nodes.all().into_iter().filter(|node| !node.down);
    let node = nodes.find(|node| !space::locations_of(&pool, node).is_empty() && is_awaited(node))?;
    Some(node.name.clone())
}
