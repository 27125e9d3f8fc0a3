//! The default pool, for an installation from one plain manifest: `kubectl apply` cannot make a CRD and
//! an object of that kind in one run.

use api::{StoragePool, parameters::DEFAULT_POOL};
use runtime::ApiError;

use crate::Controller;

pub(crate) async fn make(controller: &Controller) -> Result<(), ApiError> {
    if let Some(spec) =
        controller.config.default_pool.clone().filter(|_| controller.observed.pools.get(DEFAULT_POOL).is_none())
    {
        controller.client.all().create(&StoragePool::new(DEFAULT_POOL, spec)).await?;
        tracing::info!("made StoragePool {DEFAULT_POOL}");
    }
    Ok(())
}
