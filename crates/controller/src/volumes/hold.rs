//! Keeps a claim from getting an empty volume while its old one lies on a disk, as after etcd is lost.
//! A database that starts on an empty volume may overwrite its replicas and its backups.

use std::time::Duration;

use api::{NodeName, names::digest, orphan::START_EMPTY};
use jiff::Timestamp;
use kube::ResourceExt;

use super::room;
use crate::{
    nodes,
    observed::{Claim, Observed},
};

/// A cluster that has lost its objects has only new pools. Its agents start and report within this.
const FIRST_REPORTS: Duration = Duration::from_secs(60);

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
        for report in node.pool_reports() {
            // One with the claim's own id is what a failed attempt left.
            let listed = report
                .orphans
                .iter()
                .find(|orphan| orphan.claim.as_ref() == Some(&key) && orphan.id != claim.volume.as_str());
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

/// A node that has not yet said what lies in this new pool, and how much longer to wait for it.
pub(super) fn unsearched_node(observed: &Observed, pool: &str) -> Option<(NodeName, Duration)> {
    let pool = observed.pools.get(pool)?;
    let age = Timestamp::now().duration_since(pool.creation_timestamp()?.0).unsigned_abs();
    let left = FIRST_REPORTS.checked_sub(age)?;
    let nodes = observed.nodes.all().into_iter();
    let silent = nodes.filter(|node| !node.down && !nodes::places(&pool, node).is_empty()).find(|node| {
        let storage = observed.storage_nodes.get(node.name.as_str()).filter(|storage| storage.status.is_some());
        storage.is_none_or(|_| room::absence(observed, &node.name) == Some(room::Absence::Unreported))
    })?;
    Some((silent.name.clone(), left))
}
