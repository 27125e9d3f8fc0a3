//! This node's StorageNode, which all features read. The object may be missing, and the cache is empty until
//! the API server answers. Neither is ever a reason to take something away.

use std::{sync::Arc, time::Duration};

use api::{NodeName, StorageNode};
use runtime::{Cache, Selection, Wiring, cache::Whole};

/// Repair waits this long to learn which pods want none, and then goes ahead without the API server.
/// It is well within the time for which a keeper makes callers wait.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct ThisNode {
    name: NodeName,
    cache: Arc<Cache<Whole<StorageNode>>>,
}

impl ThisNode {
    pub(crate) fn new(wiring: &mut Wiring, name: &NodeName) -> Self {
        let cache = wiring.cache(Selection::all().fields(&format!("metadata.name={name}")));
        Self { name: name.clone(), cache }
    }

    pub(crate) fn get(&self) -> Option<Arc<Whole<StorageNode>>> {
        self.cache.get(self.name.as_str())
    }

    /// Calls `listener` with the old object and then with the new. The agent's own status writes count too.
    pub(crate) fn on_change<Owner: Send + Sync + 'static>(
        &self,
        owner: &Arc<Owner>,
        listener: fn(&Owner, &StorageNode),
    ) {
        self.cache.on_change(owner, move |owner, node| listener(owner, node));
    }

    /// Waits for the cache to fill, but not for an API server that is away.
    pub(crate) async fn filled_or_timed_out(&self) {
        let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, self.cache.filled()).await;
    }
}
