//! The pools' part of the StorageNode's status. A report is *current* if this process made it with the pool's
//! present settings. Only a current report has a digest.

use std::collections::HashMap;

use api::{
    Bytes, Problem, StorageNode,
    local_volume::Location,
    storage_node::{NodePool, PoolReport, StorageNodeStatus, reason},
};

use super::Volumes;
use crate::status::{Readiness, StatusPart};

/// The result of the last scan of each location.
#[derive(Default)]
pub(super) struct Scans(HashMap<Location, Scan>);

struct Scan {
    /// The pool's settings at the time.
    pool: NodePool,
    report: PoolReport,
    /// False once a volume has failed to fit. The next scan then reports even a small change.
    is_capacity_trusted: bool,
}

impl Scans {
    pub(super) fn insert(&mut self, pool: &NodePool, report: PoolReport) {
        self.0.insert(pool.location.clone(), Scan { pool: pool.clone(), report, is_capacity_trusted: true });
    }

    pub(super) fn remove(&mut self, location: &Location) {
        self.0.remove(location);
    }

    pub(super) fn current(&self, pool: &NodePool) -> Option<&PoolReport> {
        Some(&self.with_settings(pool)?.report)
    }

    pub(super) fn trusted_capacity(&self, pool: &NodePool) -> Option<Bytes> {
        self.with_settings(pool).filter(|scan| scan.is_capacity_trusted).map(|scan| scan.report.capacity)
    }

    pub(super) fn distrust_capacity(&mut self, location: &Location) {
        if let Some(scan) = self.0.get_mut(location) {
            scan.is_capacity_trusted = false;
        }
    }

    fn with_settings(&self, pool: &NodePool) -> Option<&Scan> {
        self.0.get(&pool.location).filter(|scan| scan.pool == *pool)
    }

    /// A location with no current report keeps its stored one, because the orphans in that hold claims.
    fn reports(&self, node: &StorageNode) -> Vec<PoolReport> {
        let report = |pool| match self.current(pool) {
            Some(current) => Some(current.clone()),
            None => Some(PoolReport { digest: None, ..stored(node, pool)? }),
        };
        node.spec.pools.iter().filter_map(report).collect()
    }
}

impl StatusPart for Volumes {
    fn fill(&self, node: &StorageNode, status: &mut StorageNodeStatus) {
        status.pools = self.scans.lock().reports(node);
    }

    fn readiness(&self, node: &StorageNode, status: &StorageNodeStatus) -> Readiness {
        readiness(&node.spec.pools, &status.pools)
    }
}

fn readiness(pools: &[NodePool], reports: &[PoolReport]) -> Readiness {
    if reports.iter().filter(|report| report.digest.is_some()).count() < pools.len() {
        return Readiness::NotChecked;
    }
    let failing: Vec<(&str, Problem)> =
        reports.iter().filter_map(|report| Some((report.name.as_str(), report.to_problem()?))).collect();
    match &failing[..] {
        [] => Readiness::Ready,
        [(name, problem)] => Readiness::NotReady(problem.clone().context(format!("pool {name}"))),
        several => {
            let causes: Vec<String> =
                several.iter().map(|(name, problem)| format!("pool {name}: {}", problem.cause)).collect();
            let cures: Vec<String> = several
                .iter()
                .filter_map(|(name, problem)| Some(format!("for pool {name}, {}", problem.cure.as_ref()?)))
                .collect();
            let problem = Problem::new(reason::POOL_UNAVAILABLE, causes.join("; "));
            Readiness::NotReady(if cures.is_empty() { problem } else { problem.with_cure(cures.join("; ")) })
        }
    }
}

/// What the stored status says of the pool's location, even if another pool had the location then.
pub(super) fn stored(node: &StorageNode, pool: &NodePool) -> Option<PoolReport> {
    let report = node.pool_reports().iter().find(|report| report.location == pool.location)?;
    Some(PoolReport { name: pool.name.clone(), ..report.clone() })
}

/// It keeps the orphans that were last seen, or the claims that are held for them would get empty volumes.
pub(super) fn failed(pool: &NodePool, stored: Option<PoolReport>, problem: &Problem) -> PoolReport {
    let (problem, cure) = Problem::to_status(Some(problem));
    let last = stored.unwrap_or_else(|| blank(pool));
    PoolReport { digest: Some(pool.digest()), problem, cure, capacity: Bytes::ZERO, unit: None, thin: None, ..last }
}

pub(super) fn blank(pool: &NodePool) -> PoolReport {
    PoolReport {
        name: pool.name.clone(),
        location: pool.location.clone(),
        digest: Some(pool.digest()),
        problem: None,
        cure: None,
        capacity: Bytes::ZERO,
        unit: None,
        snapshot_size: Bytes::ZERO,
        orphan_count: 0,
        orphan_size: Bytes::ZERO,
        orphans: Vec::new(),
        unlisted_claims: Vec::new(),
        thin: None,
    }
}

#[cfg(test)]
mod tests {
    use api::{orphan::Orphan, storage_node::StorageNodeSpec};

    use super::*;

    fn pool(name: &str) -> NodePool {
        NodePool::new(name, Location::directory(name))
    }

    fn with_an_orphan(pool: &NodePool) -> PoolReport {
        PoolReport { orphans: vec![Orphan::default()], ..blank(pool) }
    }

    fn broken(name: &str) -> PoolReport {
        failed(&pool(name), None, &Problem::new(reason::POOL_UNAVAILABLE, "broken").with_cure("mend it"))
    }

    #[test]
    fn a_location_that_is_still_being_scanned_holds_back_no_other_and_keeps_its_orphans() {
        let edited = NodePool { limit: Some(Bytes::MIB), ..pool("edited") };
        let pools = vec![pool("scanned"), pool("slow"), edited, pool("new")];
        let mut node = StorageNode::new("node", StorageNodeSpec { pools, ..Default::default() });
        let stored = ["scanned", "slow", "edited"].map(|name| with_an_orphan(&pool(name)));
        node.status = Some(StorageNodeStatus { pools: stored.into(), ..Default::default() });
        let mut scans = Scans::default();
        for name in ["scanned", "edited"] {
            scans.insert(&pool(name), blank(&pool(name)));
        }

        let repeated = |name| PoolReport { digest: None, ..with_an_orphan(&pool(name)) };
        let reports = scans.reports(&node);
        assert_eq!(reports, [blank(&pool("scanned")), repeated("slow"), repeated("edited")]);
        assert_eq!(readiness(&node.spec.pools, &reports), Readiness::NotChecked);
        assert_eq!(readiness(&node.spec.pools[..1], &reports[..1]), Readiness::Ready);
    }

    #[test]
    fn a_location_that_fails_keeps_its_orphans_and_no_earlier_cure() {
        let stored = PoolReport { orphans: vec![Orphan::default()], ..broken("a") };
        let report = failed(&pool("a"), Some(stored), &Problem::new(reason::POOL_UNAVAILABLE, "other"));
        assert_eq!((report.orphans.len(), report.cure), (1, None));
    }

    #[test]
    fn the_condition_names_each_pool_that_fails_and_its_cure() {
        let message = |names: &[&str]| {
            let reports = Vec::from_iter(names.iter().map(|name| broken(name)));
            let Readiness::NotReady(problem) = readiness(&[], &reports) else { panic!("ready") };
            assert!(problem.cure.is_some());
            problem.to_string()
        };
        assert_eq!(message(&["a"]), "pool a: broken; mend it");
        assert_eq!(message(&["a", "b"]), "pool a: broken; pool b: broken; for pool a, mend it; for pool b, mend it");
    }
}
