//! Watches the node's mount table on a thread, for the features that follow mounts made by others.
//! Each of them also has a timer, so a watch that fails only makes them slower.

use std::{path::Path, sync::Arc, time::Duration};

use host::{mountinfo, namespace};
use runtime::Listeners;

/// Lets a driver finish a series of mounts before we look.
const SETTLE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct MountWatch {
    /// Notified once at the start, and after each change.
    pub(crate) changes: Listeners<()>,
}

impl MountWatch {
    pub(crate) fn start(self: Arc<Self>, host_root: &Path) {
        let host_root = host_root.to_owned();
        std::thread::spawn(move || {
            let ended = namespace::on_host(&host_root, || self.watch());
            tracing::warn!(?ended, "changes of the mount table are now noticed only by timers");
        });
    }

    fn watch(&self) -> host::Result<()> {
        let table = mountinfo::Changes::new()?;
        loop {
            self.changes.notify(&());
            table.wait(None);
            std::thread::sleep(SETTLE);
        }
    }
}
