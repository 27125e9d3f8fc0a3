//! Keeps a claim from getting an empty volume while its old one lies on a disk, as after etcd is lost.
//! A database that starts on an empty volume may overwrite its replicas and its backups.

use std::{sync::Arc, time::Duration};

use api::{NodeName, names::digest, orphan::START_EMPTY};
use jiff::Timestamp;
use kube::ResourceExt;

use super::room;
use crate::{
    nodes,
    observed::{Claim, Node, Observed},
};

/// A cluster that has lost its objects has only new pools. An agent that runs reports on one within this.
const FIRST_REPORT: Duration = Duration::from_secs(60);
/// One that has never run may first have to pull its image.
const FIRST_START: Duration = Duration::from_secs(600);

/// Why the claim must not get a new volume, and the ways out.
pub(super) fn reason(observed: &Observed, claim: &Claim) -> Option<String> {
    if claim.starts_empty {
        return None;
    }
    let (key, otherwise) = (claim.key(), format!("For an empty volume, annotate the claim with {START_EMPTY}=true"));
    let mut recovered = observed.persistents.find(&key).into_iter();
    if let Some(volume) =
        recovered.find(|found| found.claim.as_ref().is_none_or(|bound| bound.uid == claim.revision.uid))
    {
        return Some(format!(
            "the recovered PersistentVolume {} of {} waits for this claim. Kubernetes binds them within 15 s, unless the claim asks for more, or for other access modes. {otherwise}",
            volume.revision.name, volume.size
        ));
    }
    for node in observed.storage_nodes.all() {
        // A node takes up the volume that an earlier attempt for this very claim has left there.
        let is_chosen = claim.selected_node.as_ref().map(NodeName::as_str) == node.metadata.name.as_deref();
        for report in node.pool_reports() {
            let listed = report.orphans.iter().find(|orphan| {
                orphan.claim.as_ref() == Some(&key) && !(is_chosen && orphan.id == claim.volume.as_str())
            });
            let unlisted = !report.unlisted_claims.is_empty() && report.unlisted_claims.contains(&digest(&key));
            if let Some(volume) = listed.map(|orphan| orphan.id.as_str()).or(unlisted.then_some("a volume")) {
                return Some(format!(
                    "node {} has {volume}, an orphan that a claim of this name had. To give it to this claim, run `mountwright recover`. {otherwise}, or erase the orphan with `mountwright orphans erase`",
                    node.name_any()
                ));
            }
        }
    }
    None
}

/// A node that has not yet said what lies in this new pool, and the pool's age.
pub(super) fn unsearched_node(observed: &Observed, pool: &str) -> Option<(NodeName, Duration)> {
    let pool = observed.pools.get(pool)?;
    let age = Timestamp::now().duration_since(pool.creation_timestamp()?.0).unsigned_abs();
    if age > FIRST_START {
        return None;
    }
    let is_awaited = |node: &Arc<Node>| {
        let has_reported =
            observed.storage_nodes.get(node.name.as_str()).is_some_and(|storage| storage.status.is_some());
        match has_reported {
            true => age < FIRST_REPORT && room::absence(observed, &node.name) == Some(room::Absence::Unreported),
            false => age < FIRST_REPORT || !observed.agents.find(node.name.as_str()).is_empty(),
        }
    };
    let mut nodes = observed.nodes.all().into_iter().filter(|node| !node.down).filter(is_awaited);
    nodes.find(|node| !nodes::places(&pool, node).is_empty()).map(|node| (node.name.clone(), age))
}
