//! Removes the directories of deleted claims, and reports the result to the controller. The grant lists them.

use std::{collections::HashSet, os::fd::AsFd};

use api::{StorageNode, VolumeId};
use host::{beneath, swap};
use runtime::ApiError;

use super::{ClientState, Remotes};

impl Remotes {
    pub(super) fn erase_directories(&self, client: &str) -> host::Result<()> {
        let state = self.clients.lock().get(client).cloned();
        let Some(ClientState { live: Some(live), report, .. }) = state else { return Ok(()) };
        let Some(grant) = self.grant(client) else { return Ok(()) };
        // What a departing client uploads would bring a directory back. This job is queued again when that client ends.
        if self.keepers.of(client).iter().any(|keeper| keeper.report.retiring && !keeper.report.serving) {
            return Ok(());
        }
        let root = swap::open(&live)?;
        let erased_before: HashSet<&String> = report.erased.iter().collect();
        let mut erased = Vec::new();
        let mut problem = None;
        // Only ever a volume's id, so never the root or a path.
        for name in grant.erase.iter().filter(|name| name.parse::<VolumeId>().is_ok()) {
            if erased_before.contains(name) {
                erased.push(name.clone());
                continue;
            }
            match self.confirm_erasure(client, name) {
                Ok(true) => match beneath::remove_tree(root.as_fd(), name) {
                    Ok(()) => erased.push(name.clone()),
                    Err(error) => problem = Some(error.to_string()),
                },
                Ok(false) => {}
                Err(error) => {
                    problem = Some(error.to_string());
                    break;
                }
            }
        }
        if let Some(state) = self.clients.lock().get_mut(client) {
            state.report.erased = erased;
            state.report.erase_problem = problem;
        }
        self.status.request_write();
        Ok(())
    }

    /// Asks the API server. Our cache may hold a request that was called off, or that a restored etcd never had.
    fn confirm_erasure(&self, client: &str, directory: &String) -> Result<bool, ApiError> {
        let nodes = self.api.all::<StorageNode>();
        let node = tokio::runtime::Handle::current().block_on(nodes.get(self.config.node.as_str()))?;
        let mut grants = node.iter().flat_map(|node| &node.spec.remotes);
        Ok(grants.any(|grant| grant.name == client && grant.erase.contains(directory)))
    }
}
