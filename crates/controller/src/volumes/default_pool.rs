//! The default pool, for an installation from one plain manifest: `kubectl apply` cannot create a CRD and
//! an object of that kind in one run.

use std::sync::Arc;

use api::{StoragePool, parameters::DEFAULT_POOL};
use runtime::{ApiError, Client, Queue};

use crate::{cluster::Cluster, feature::Setup};

struct DefaultPool {
    pool: StoragePool,
    client: Client,
    cluster: Arc<Cluster>,
}

/// Creates the pool once, at the start. An administrator may delete it afterwards.
pub(super) fn start(setup: &mut Setup) {
    let Some(spec) = setup.config.default_pool.clone() else { return };
    let pool = StoragePool::new(DEFAULT_POOL, spec);
    let default_pool = Arc::new(DefaultPool { pool, client: setup.client.clone(), cluster: setup.cluster.clone() });
    let queue = Queue::default();
    queue.add(());
    setup.wiring.jobs(&default_pool, &queue, 1, DefaultPool::create);
}

impl DefaultPool {
    async fn create(self: Arc<Self>, (): ()) -> Result<(), ApiError> {
        if self.cluster.pools.get(DEFAULT_POOL).is_none() {
            self.client.all().create(&self.pool).await?;
            tracing::info!("made StoragePool {DEFAULT_POOL}");
        }
        Ok(())
    }
}
