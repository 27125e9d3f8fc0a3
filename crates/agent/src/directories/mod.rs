//! Keeps the directories that NodeDirectories ask for on this node. The StorageNode has a set of directories for
//! each NodeDirectory, and each set has a job and a report.

mod ensure;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use api::{
    Explain, StorageNode,
    node_directory::{DirectoryEntry, DirectoryReport, LISTED_FAILURES},
    storage_node::StorageNodeStatus,
};
use parking_lot::Mutex;
use runtime::{Queue, Wiring};

use self::ensure::{DirectoryError, ensure};
use crate::{
    config::Config,
    error::JobError,
    node::ThisNode,
    status::{StatusPart, StatusWriter},
};

/// Nothing tells us of drift. A check costs a few system calls for each directory.
const RESYNC: Duration = Duration::from_secs(10);
/// For one directory. A healthy filesystem takes microseconds.
const TIMEOUT: Duration = Duration::from_secs(5);
/// An eighth of tokio's threads for blocking work, which mounting needs too.
const MOST_THREADS: usize = 64;
const PARALLEL_JOBS: usize = 4;

pub(crate) struct Directories {
    config: Arc<Config>,
    node: ThisNode,
    status: Arc<StatusWriter>,
    /// These two are by the NodeDirectory's name.
    queue: Queue<String>,
    reports: Mutex<BTreeMap<String, DirectoryReport>>,
    /// The paths that a thread is working on.
    under_way: Mutex<BTreeSet<String>>,
}

impl Directories {
    pub(crate) fn new(
        wiring: &mut Wiring,
        config: &Arc<Config>,
        node: &ThisNode,
        status: &Arc<StatusWriter>,
    ) -> Arc<Self> {
        let directories = Arc::new(Self {
            config: config.clone(),
            node: node.clone(),
            status: status.clone(),
            queue: Queue::default(),
            reports: Mutex::default(),
            under_way: Mutex::default(),
        });
        node.on_change(&directories, Self::node_changed);
        status.add_part(&directories);
        wiring.jobs(&directories, &directories.queue, PARALLEL_JOBS, Self::reconcile);
        directories
    }

    /// The agent's own status writes change the object too, so only a set that has changed is queued.
    fn node_changed(&self, node: &StorageNode) {
        for set in &node.spec.directories {
            if self.reports.lock().get(&set.name).is_none_or(|report| report.digest != set.digest()) {
                self.queue.add(set.name.clone());
            }
        }
    }

    async fn reconcile(self: Arc<Self>, name: String) -> Result<(), JobError> {
        let node = self.node.get();
        let Some(set) = node.as_ref().and_then(|node| node.spec.directories.iter().find(|set| set.name == name)) else {
            self.reports.lock().remove(&name);
            return Ok(());
        };
        let mut problems = Vec::new();
        for entry in &set.entries {
            if let Err(error) = self.ensure_in_time(entry.clone()).await {
                problems.push(error.problem("DirectoryFailed").context(entry.full_path()).to_string());
            }
        }
        problems.truncate(LISTED_FAILURES);
        let report = DirectoryReport { name: name.clone(), digest: set.digest(), problems };
        if self.reports.lock().insert(name.clone(), report.clone()) != Some(report) {
            self.status.request_write();
        }
        self.queue.add_within(name, RESYNC);
        Ok(())
    }

    /// A mount on the path may hang. Each path ties up one thread at most.
    async fn ensure_in_time(self: &Arc<Self>, entry: DirectoryEntry) -> Result<(), DirectoryError> {
        let path = entry.full_path();
        {
            let mut under_way = self.under_way.lock();
            if under_way.len() >= MOST_THREADS || !under_way.insert(path.clone()) {
                return Err(DirectoryError::Hangs);
            }
        }
        let directories = self.clone();
        let thread = tokio::task::spawn_blocking(move || {
            let outcome = ensure(&directories.config.host_root, &entry);
            directories.under_way.lock().remove(&path);
            outcome
        });
        match tokio::time::timeout(TIMEOUT, thread).await {
            Ok(Ok(outcome)) => outcome,
            _ => Err(DirectoryError::Hangs),
        }
    }
}

impl StatusPart for Directories {
    /// A set that this process has not examined yet keeps its stored report.
    fn fill(&self, node: &StorageNode, status: &mut StorageNodeStatus) {
        let stored = node.status.iter().flat_map(|status| &status.directories);
        let stored: BTreeMap<_, _> = stored.map(|report| (&report.name, report)).collect();
        let reports = self.reports.lock();
        let report = |name| reports.get(name).or(stored.get(name).copied());
        status.directories = node.spec.directories.iter().filter_map(|set| report(&set.name)).cloned().collect();
    }
}
