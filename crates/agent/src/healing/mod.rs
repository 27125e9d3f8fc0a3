//! Repairs mounts inside running pods. A `pass` replaces dead mounts with copies that `rebuild` makes of a live one,
//! and `notices` tells the pods. The remotes feature runs passes for our own mounts; `others` runs them for other
//! vendors' drivers. All of it runs in the node's mount namespace, and needs no API server.

mod history;
mod notices;
mod others;
mod pass;
mod rebuild;
mod select;

use std::{sync::Arc, time::Duration};

use api::{
    StorageNode,
    node_remotes::{HealedPod, Repair},
    storage_node::StorageNodeStatus,
};
use engine::locks::Locks;
use host::namespace::Namespace;
use jiff::Timestamp;
use parking_lot::Mutex;
use runtime::{Queue, events::Recorder};

use self::{history::History, pass::PodOutcome};
pub(crate) use self::{
    pass::{Outcome, PROBE_TIMEOUT, Pass, liveness},
    select::{Scope, Users},
};
use crate::{
    config::Config,
    error::JobError,
    mount_watch::MountWatch,
    node::ThisNode,
    status::{StatusPart, StatusWriter},
    threads,
};

/// A backstop: keepers and the mount table report what matters at once.
pub(crate) const RESYNC: Duration = Duration::from_secs(30);
/// For a container that was being created.
pub(crate) const SOON: Duration = Duration::from_millis(200);

/// A pod's UID and the name of one of its volumes.
pub(crate) type PodVolume = (String, String);

pub(crate) struct Healing {
    config: Arc<Config>,
    events: Arc<Recorder>,
    node: ThisNode,
    status: Arc<StatusWriter>,
    /// Held while a pod's volume is published, swapped or unpublished.
    pub(crate) pod_volumes: Locks<PodVolume>,
    history: Mutex<History>,
    other_devices: Mutex<others::DevicesByVolume>,
    queue: Queue<RepairOtherDrivers>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct RepairOtherDrivers;

/// What a pass was about, for Events and the status.
pub(crate) struct Subject<'a> {
    /// The client's name, or the path of another driver's mount.
    pub(crate) key: &'a str,
    /// What messages call the filesystem.
    pub(crate) title: &'a str,
    /// For how long the mounts did not work.
    pub(crate) outage: Duration,
    /// We have replaced the client on purpose, so this is no repair.
    pub(crate) is_planned: bool,
    /// The old client goes on serving, so no file is dead.
    pub(crate) old_client_serves: bool,
}

impl Healing {
    pub(crate) fn new(
        config: &Arc<Config>,
        events: &Arc<Recorder>,
        node: &ThisNode,
        status: &Arc<StatusWriter>,
        mount_watch: &MountWatch,
    ) -> Arc<Self> {
        let healing = Arc::new(Self {
            config: config.clone(),
            events: events.clone(),
            node: node.clone(),
            status: status.clone(),
            pod_volumes: Locks::default(),
            history: Mutex::default(),
            other_devices: Mutex::default(),
            queue: Queue::default(),
        });
        status.add_part(&healing);
        if !config.other_drivers.is_empty() {
            mount_watch.changes.add(&healing, |healing, ()| healing.queue.add(RepairOtherDrivers));
        }
        healing
    }

    /// Repairs other drivers' mounts, for ever.
    pub(crate) async fn run(self: &Arc<Self>) {
        self.node.filled_or_timed_out().await;
        self.queue.run(1, |job| self.clone().run_job(job)).await;
    }

    async fn run_job(self: Arc<Self>, job: RepairOtherDrivers) -> Result<(), JobError> {
        let is_unsettled = threads::on_host(&self.config.host_root, &self, Self::repair_other_drivers).await??;
        self.queue.add_within(job, if is_unsettled { SOON } else { RESYNC });
        Ok(())
    }

    /// Ends a pass: restarts the containers that want that, tells the pods, and updates the status.
    /// Looking for open files is slow, so call it after the callers that waited have been released.
    pub(crate) fn conclude(&self, subject: &Subject, outcome: &Outcome, namespaces: &[Namespace], pods: &[HealedPod]) {
        for pod in pods {
            let Some(result) = outcome.pods.get(&pod.uid) else { continue };
            let restart = !subject.old_client_serves && pod.repair == Repair::Restart;
            let processes = find_processes_with_old_files(result, namespaces, restart);
            for notice in notices::for_pod(subject, pod.repair, result, &processes) {
                self.events.record(pod.reference(), notice);
            }
        }
        if self.history.lock().record(subject, outcome, Timestamp::now()) {
            self.status.request_write();
        }
    }
}

impl StatusPart for Healing {
    fn fill(&self, _: &StorageNode, status: &mut StorageNodeStatus) {
        status.repairs = self.history.lock().report();
    }
}

/// Names the pod's processes that still have files of the replaced mounts. With `restart`, kills their containers.
fn find_processes_with_old_files(result: &PodOutcome, namespaces: &[Namespace], restart: bool) -> Vec<String> {
    let mut processes = Vec::new();
    for (index, devices) in &result.containers {
        let namespace = &namespaces[*index];
        let names = namespace.users_of(devices);
        let (_, container) = namespace.container().unwrap_or_default();
        if restart && !names.is_empty() {
            namespace.kill();
        }
        processes.extend(names.into_iter().map(|name| format!("{name} in container {container}")));
    }
    processes.sort();
    processes.dedup();
    processes
}
