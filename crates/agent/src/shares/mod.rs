//! The volumes that this node exports over NFS. Each export has a directory with its settings and its mount,
//! which its server's keeper follows. A node mounts another node's export as it does a remote filesystem.

mod directory;
mod source;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{
    Problem, StorageNode, VolumeId,
    node_exports::{EXPORTS_DIR, ExportReport},
    storage_node::StorageNodeStatus,
};
use keeper::protocol::{Order, Report};
use parking_lot::Mutex;
use runtime::{Queue, Wiring};

use crate::{
    config::Config,
    error::JobError,
    keepers::Keepers,
    mount_watch::MountWatch,
    node::ThisNode,
    status::{StatusPart, StatusWriter},
    threads,
    volumes::Volumes,
};

/// A backstop: the StorageNode, keepers and the mount table report what matters at once.
const RESYNC: Duration = Duration::from_secs(30);
/// Each job holds a thread.
const PARALLEL_JOBS: usize = 4;
/// The reason of every problem with an export.
const NOT_SERVING: &str = "NotServing";

pub(crate) struct Shares {
    config: Arc<Config>,
    node: ThisNode,
    status: Arc<StatusWriter>,
    keepers: Arc<Keepers>,
    volumes: Arc<Volumes>,
    /// These two are by the export's name.
    queue: Queue<String>,
    exports: Mutex<BTreeMap<String, ExportState>>,
}

#[derive(PartialEq)]
struct ExportState {
    report: ExportReport,
    /// It serves a mount that kubelet made for a pod, and so must follow the mount table.
    serves_a_pods_mount: bool,
}

impl Shares {
    pub(crate) fn new(
        wiring: &mut Wiring,
        config: &Arc<Config>,
        node: &ThisNode,
        status: &Arc<StatusWriter>,
        keepers: &Arc<Keepers>,
        mount_watch: &MountWatch,
        volumes: &Arc<Volumes>,
    ) -> Arc<Self> {
        let shares = Arc::new(Self {
            config: config.clone(),
            node: node.clone(),
            status: status.clone(),
            keepers: keepers.clone(),
            volumes: volumes.clone(),
            queue: Queue::default(),
            exports: Mutex::default(),
        });
        node.on_change(&shares, Self::node_changed);
        keepers.server_changes.add(&shares, |shares, export| shares.queue.add(export.clone()));
        mount_watch.changes.add(&shares, |shares, ()| shares.mounts_changed());
        status.add_part(&shares);
        wiring.jobs(&shares, &shares.queue, PARALLEL_JOBS, Self::reconcile);
        shares
    }

    /// Queues each export that is wanted or has a directory.
    fn node_changed(&self, node: &StorageNode) {
        for entry in std::fs::read_dir(self.config.home().join(EXPORTS_DIR)).into_iter().flatten().flatten() {
            self.queue.add(entry.file_name().to_string_lossy().into_owned());
        }
        for export in &node.spec.exports {
            self.queue.add(export.name.clone());
        }
    }

    fn mounts_changed(&self) {
        for (name, _) in self.exports.lock().iter().filter(|(_, state)| state.serves_a_pods_mount) {
            self.queue.add(name.clone());
        }
    }

    async fn reconcile(self: Arc<Self>, name: String) -> Result<(), JobError> {
        // A StorageNode that is missing withdraws nothing.
        let Some(node) = self.node.get() else { return Ok(()) };
        // The name becomes the name of a directory.
        if name.parse::<VolumeId>().is_err() {
            return Ok(());
        }
        let wanted = node.spec.exports.iter().find(|export| export.name == name);
        let work = {
            let name = name.clone();
            let wanted = wanted.cloned();
            move |shares: &Self| match wanted {
                Some(export) => shares.set_up_directory(&export),
                None => shares.remove_directory(&name).map(|()| None),
            }
        };
        let outcome = threads::blocking(&self, work).await;

        let keepers = self.keepers.of(&name);
        let reports: Vec<&Report> = keepers.iter().map(|keeper| &keeper.report).collect();
        for keeper in &keepers {
            self.keepers.send(keeper.order(order_for(&keeper.report, &reports, wanted.is_some())));
        }
        let problem = match &outcome {
            Ok(problem) => problem.clone(),
            Err(error) => Some(error.to_problem()),
        };
        let state = wanted.map(|export| ExportState {
            report: report(&name, problem, &reports),
            serves_a_pods_mount: export.local_volume.is_none(),
        });
        let mut exports = self.exports.lock();
        if exports.remove(&name) != state {
            self.status.request_write();
        }
        if let Some(state) = state {
            exports.insert(name.clone(), state);
            self.queue.add_within(name, RESYNC);
        }
        Ok(outcome.map(drop)?)
    }
}

impl StatusPart for Shares {
    /// An export that this process has not examined yet keeps its stored report. But its stored answer counts only
    /// if a keeper repeats it, because the node may have rebooted.
    fn fill(&self, node: &StorageNode, status: &mut StorageNodeStatus) {
        let stored = node.status.iter().flat_map(|status| &status.exports);
        let stored: BTreeMap<_, _> = stored.map(|report| (&report.name, report)).collect();
        let examined: BTreeMap<_, _> =
            self.exports.lock().iter().map(|(name, state)| (name.clone(), state.report.clone())).collect();
        let from_before = |name: &String| {
            let mut report = ExportReport::clone(stored.get(name)?);
            if self.keepers.of(name).iter().all(|keeper| keeper.report.answered != report.answered) {
                report.answered = None;
            }
            Some(report)
        };
        let report = |name| examined.get(name).cloned().or_else(|| from_before(name));
        status.exports = node.spec.exports.iter().filter_map(|export| report(&export.name)).collect();
    }
}

/// A server whose pod is being deleted serves on until it has a successor, or is no longer wanted.
fn order_for(keeper: &Report, all_keepers: &[&Report], is_wanted: bool) -> Order {
    let has_successor = all_keepers.iter().any(|other| !other.retiring);
    if keeper.retiring && (has_successor || !is_wanted) { Order::Dismiss } else { Order::Reload }
}

/// With a problem of its volume, an export does not count as answering, whatever its server says.
fn report(name: &str, volume_problem: Option<Problem>, keepers: &[&Report]) -> ExportReport {
    let answered = keepers.iter().find_map(|keeper| keeper.answered.clone()).filter(|_| volume_problem.is_none());
    let server_problem = || keepers.iter().find_map(|keeper| keeper.to_problem(NOT_SERVING));
    let (problem, cure) = Problem::to_status(volume_problem.or_else(server_problem).as_ref());
    ExportReport { name: name.into(), answered, problem, cure }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retiring_server_stays_until_it_has_a_successor_or_is_not_wanted() {
        let staying = Report::default();
        let retiring = Report { retiring: true, ..Report::default() };
        assert_eq!(order_for(&retiring, &[&retiring], true), Order::Reload);
        assert_eq!(order_for(&retiring, &[&retiring, &staying], true), Order::Dismiss);
        assert_eq!(order_for(&retiring, &[&retiring], false), Order::Dismiss);
        assert_eq!(order_for(&staying, &[&staying], false), Order::Reload);
    }

    #[test]
    fn a_problem_of_the_volume_outweighs_the_servers_answer() {
        let server = Report { answered: Some("digest".into()), ..Report::default() };
        let problem = Problem::new(NOT_SERVING, "it has errors").with_cure("repair it");
        assert_eq!(report("a", None, &[&server]).answered, server.answered);
        let failing = report("a", Some(problem.clone()), &[&server]);
        assert_eq!((failing.to_problem(), failing.answered), (Some(problem), None));
    }
}
