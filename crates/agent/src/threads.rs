//! Work that blocks runs on a thread of its own, and runs to its end even if the caller stops waiting.

use std::{path::Path, sync::Arc};

use host::namespace;

/// Runs `work` on `owner`, in the agent's own mount namespace.
pub(crate) async fn blocking<Owner, T>(owner: &Arc<Owner>, work: impl FnOnce(&Owner) -> T + Send + 'static) -> T
where
    Owner: Send + Sync + 'static,
    T: Send + 'static,
{
    let owner = owner.clone();
    let thread = tokio::task::spawn_blocking(move || work(&owner));
    thread.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Runs `work` on `owner`, in the node's mount namespace. It may record Events and set timers there.
pub(crate) async fn on_host<Owner, T>(
    host_root: &Path,
    owner: &Arc<Owner>,
    work: impl FnOnce(&Owner) -> T + Send + 'static,
) -> host::Result<T>
where
    Owner: Send + Sync + 'static,
    T: Send + 'static,
{
    let host_root = host_root.to_owned();
    let runtime = tokio::runtime::Handle::current();
    let enter = move |owner: &Owner| {
        namespace::on_host(&host_root, || {
            let _context = runtime.enter();
            work(owner)
        })
    };
    blocking(owner, enter).await
}
