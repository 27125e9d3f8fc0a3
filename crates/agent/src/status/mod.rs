//! Writes the StorageNode's status. Each feature fills in its own part, and no part waits for another.
//! `budget` then keeps the whole far below etcd's limit on an object's size.

mod budget;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use api::{
    Problem, StorageNode,
    condition::Verdict,
    storage_node::{StorageNodeStatus, reason},
};
use parking_lot::Mutex;
use runtime::{ApiError, Client, Queue, Wiring};
use serde_json::json;

use crate::node::ThisNode;

/// An API server that is away must not hold up an upgrade or a shutdown.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// A feature's share of the status. Both methods read only memory.
pub(crate) trait StatusPart: Send + Sync + 'static {
    /// Sets the feature's own fields. `node` has the spec, and the status that is stored.
    fn fill(&self, _node: &StorageNode, _status: &mut StorageNodeStatus) {}

    /// What the feature means for the Ready condition, given the status that is about to be written.
    fn readiness(&self, _node: &StorageNode, _status: &StorageNodeStatus) -> Readiness {
        Readiness::Ready
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Readiness {
    Ready,
    NotReady(Problem),
    /// Ready means that it was checked, so the stored conditions stay until the feature knows.
    NotChecked,
}

pub(crate) struct StatusWriter {
    client: Client,
    node: ThisNode,
    parts: Mutex<Vec<Weak<dyn StatusPart>>>,
    queue: Queue<WriteStatus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct WriteStatus;

impl StatusWriter {
    pub(crate) fn new(wiring: &mut Wiring, client: &Client, node: &ThisNode) -> Arc<Self> {
        let writer = Arc::new(Self {
            client: client.clone(),
            node: node.clone(),
            parts: Mutex::default(),
            queue: Queue::default(),
        });
        node.on_change(&writer, |writer, _| writer.request_write());
        wiring.jobs(&writer, &writer.queue, 1, Self::write);
        writer
    }

    /// Of several parts that are not ready, the Ready condition names the one that was added first.
    pub(crate) fn add_part<Part: StatusPart>(&self, part: &Arc<Part>) {
        let part: Weak<Part> = Arc::downgrade(part);
        self.parts.lock().push(part);
    }

    /// Call it when a part may have changed. A status that equals the stored one is not written.
    pub(crate) fn request_write(&self) {
        self.queue.add(WriteStatus);
    }

    async fn write(self: Arc<Self>, _: WriteStatus) -> Result<(), ApiError> {
        let Some(node) = self.node.get() else { return Ok(()) };
        let parts: Vec<_> = self.parts.lock().iter().filter_map(Weak::upgrade).collect();
        let status = assemble(&node, &parts);
        if node.status.as_ref() != Some(&status) {
            self.client.all::<StorageNode>().set_status(&(&node.metadata).into(), status).await?;
        }
        Ok(())
    }

    /// Says that the agent has stopped, so that no new volume is sent to the node meanwhile.
    pub(crate) async fn report_stopped(&self) {
        let Some(node) = self.node.get() else { return };
        let stopped = Problem::new(reason::STOPPED, "the agent has stopped; mounted volumes go on working");
        let conditions = Verdict::from(stopped).into_conditions(node.metadata.generation, node.conditions());
        let nodes = self.client.all::<StorageNode>();
        let seen = (&node.metadata).into();
        let write = nodes.set_status(&seen, json!({"conditions": conditions}));
        if !matches!(tokio::time::timeout(LAST_WRITE_TIMEOUT, write).await, Ok(Ok(_))) {
            tracing::info!("cannot record in the StorageNode that the agent has stopped");
        }
    }
}

fn assemble(node: &StorageNode, parts: &[Arc<dyn StatusPart>]) -> StorageNodeStatus {
    let mut status = StorageNodeStatus::default();
    for part in parts {
        part.fill(node, &mut status);
    }
    budget::fit(&mut status);
    let readiness: Vec<Readiness> = parts.iter().map(|part| part.readiness(node, &status)).collect();
    status.conditions = match verdict(readiness) {
        Some(verdict) => verdict.into_conditions(node.metadata.generation, node.conditions()),
        None => node.conditions().to_vec(),
    };
    status
}

fn verdict(parts: Vec<Readiness>) -> Option<Verdict> {
    if parts.contains(&Readiness::NotChecked) {
        return None;
    }
    for part in parts {
        if let Readiness::NotReady(problem) = part {
            return Some(budget::shorten_problem(problem, budget::CONDITION_BYTES).into());
        }
    }
    Some(Verdict::ready(reason::SERVING, "kubelet has accepted the driver, and every pool works"))
}

#[cfg(test)]
mod tests {
    use super::*;

    impl StatusPart for Readiness {
        fn fill(&self, _: &StorageNode, status: &mut StorageNodeStatus) {
            status.addresses.push("filled".into());
        }

        fn readiness(&self, _: &StorageNode, _: &StorageNodeStatus) -> Readiness {
            self.clone()
        }
    }

    fn after_a_restart(parts: [Readiness; 2]) -> StorageNodeStatus {
        let conditions = Verdict::from(Problem::new(reason::STOPPED, "")).into_conditions(None, &[]);
        let mut node = StorageNode::new("node", Default::default());
        node.status = Some(StorageNodeStatus { conditions, ..Default::default() });
        assemble(&node, &parts.map(|part| Arc::new(part) as Arc<dyn StatusPart>))
    }

    fn broken(reason: &'static str) -> Readiness {
        Readiness::NotReady(Problem::new(reason, "broken").with_cure("mend it"))
    }

    #[test]
    fn a_part_that_is_not_checked_holds_back_the_conditions_and_nothing_else() {
        let status = after_a_restart([broken("First"), Readiness::NotChecked]);
        assert_eq!(status.conditions[0].reason, reason::STOPPED);
        assert_eq!(status.addresses.len(), 2);
    }

    #[test]
    fn the_first_problem_makes_the_condition_and_brings_its_cure() {
        let status = after_a_restart([broken("First"), broken("Second")]);
        assert_eq!(Readiness::NotReady(status.conditions[0].to_problem()), broken("First"));
        assert!(after_a_restart([Readiness::Ready, Readiness::Ready]).conditions[0].is_true());
    }
}
