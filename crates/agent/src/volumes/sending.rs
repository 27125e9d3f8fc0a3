//! The sending end of a transfer. While a LocalVolume of any node is to be filled from this one, the engine serves its
//! source on a socket. Only that transfer's helper has the socket's directory.

use std::{
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::Arc,
    time::{Duration, Instant},
};

use api::{
    LocalVolume, VolumeId,
    local_volume::{Filesystem, SOURCE_SOCKET, Source, TRANSFERS_DIR},
};
use host::Context;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::{net::UnixListener, task::AbortHandle};

use super::{Job, Volumes};
use crate::error::JobError;

/// A reflink must be given up within this when other programs fill its disk.
const TRACKER_LOOK: Duration = Duration::from_secs(5);
/// A tracker slows its volume's writes, so it does not wait for a receiver that has been away for this long.
const TRACKER_PATIENCE: Duration = Duration::from_secs(600);

/// Dropping it ends the service.
pub(super) struct Outlet {
    accepting: AbortHandle,
    /// The latest connection, and when it came. The receiver has one at a time.
    latest: Arc<Mutex<(Option<UnixStream>, Instant)>>,
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.accepting.abort();
        hang_up(self.latest.lock().0.take());
    }
}

fn hang_up(connection: Option<UnixStream>) {
    if let Some(connection) = connection {
        let _ = connection.shutdown(Shutdown::Both);
    }
}

impl Volumes {
    pub(super) fn outgoing_changed(&self, target: &LocalVolume) {
        if let Ok(id) = target.name_any().parse() {
            self.queue.add(Job::Send(id));
        }
    }

    /// Kubelet makes a directory for a helper even if its transfer has just ended, and one can end while no agent runs.
    pub(super) fn find_transfer_dirs(&self) {
        for entry in std::fs::read_dir(self.config.home().join(TRANSFERS_DIR)).into_iter().flatten().flatten() {
            if let Ok(id) = entry.file_name().to_string_lossy().parse() {
                self.queue.add(Job::Send(id));
            }
        }
    }

    /// What the volume of this id is to be filled from, if that is on this node.
    fn source_to_send(&self, target: &str) -> Option<Source> {
        let target = self.outgoing.get(target)?;
        target.active_transfer().filter(|transfer| transfer.node == self.config.node)?;
        target.spec.source.clone()
    }

    pub(super) fn serve_source(self: &Arc<Self>, target: &VolumeId) -> Result<(), JobError> {
        let ends = [self.get(target.as_str()), self.outgoing.get(target.as_str())];
        let mut outlets = self.outlets.lock();
        match self.source_to_send(target.as_str()) {
            Some(_) if outlets.contains_key(target) => {}
            Some(source) => {
                let directory = self.transfer_dir(target);
                let listen = || {
                    std::fs::create_dir_all(&directory)?;
                    UnixListener::from_std(host::socket::listen(&directory.join(SOURCE_SOCKET))?)
                };
                let listener = listen().context(|| format!("listen in {}", directory.display()))?;
                let latest = Arc::new(Mutex::new((None, Instant::now())));
                let accepting = tokio::spawn(self.clone().accept(listener, source, target.clone(), latest.clone()));
                outlets.insert(target.clone(), Outlet { accepting: accepting.abort_handle(), latest });
                self.queue.add_within(Job::Trackers, TRACKER_LOOK);
            }
            // A helper has its socket there.
            None if ends.iter().flatten().any(|end| end.active_transfer().is_some()) => {}
            None => {
                outlets.remove(target);
                self.remove_transfer_dir(target);
                self.queue.add(Job::Trackers);
            }
        }
        Ok(())
    }

    async fn accept(
        self: Arc<Self>,
        listener: UnixListener,
        source: Source,
        target: VolumeId,
        latest: Arc<Mutex<(Option<UnixStream>, Instant)>>,
    ) {
        if source.filesystem == Filesystem::Raw {
            self.hide_raw(&target).await;
        }
        loop {
            let Ok(connection) = listener.accept().await.and_then(|(connection, _)| connection.into_std()) else {
                // Accepting fails when descriptors run out.
                tokio::time::sleep(TRACKER_LOOK).await;
                continue;
            };
            let earlier = std::mem::replace(&mut *latest.lock(), (connection.try_clone().ok(), Instant::now()));
            hang_up(earlier.0);
            let (engine, source, target) = (self.engine.clone(), self.engine_source(&source), target.clone());
            tokio::task::spawn_blocking(move || {
                let own_end = connection.try_clone().ok();
                // The receiver hears of a failure, and reports it.
                if let Err(error) = source.and_then(|source| engine.send(connection, &source, &target)) {
                    tracing::debug!(volume = %target, %error, "a transfer's connection has failed");
                }
                hang_up(own_end);
            });
        }
    }

    pub(super) async fn tidy_trackers(self: Arc<Self>) -> Result<(), JobError> {
        let volumes = self.clone();
        let is_wanted = move |target: &str| {
            let outlet = target.parse().ok().and_then(|id| Some(volumes.outlets.lock().get(&id)?.latest.lock().1));
            volumes.source_to_send(target).is_some() && outlet.is_none_or(|heard| heard.elapsed() < TRACKER_PATIENCE)
        };
        let has_trackers = self.on_disk(move |engine| engine.tidy_trackers(is_wanted)).await;
        if !self.outlets.lock().is_empty() || !matches!(has_trackers, Ok(false)) {
            self.queue.add_within(Job::Trackers, TRACKER_LOOK);
        }
        Ok(has_trackers.map(drop)?)
    }
}
