//! The remote mounts' part of the StorageNode's status: a report on each client, and the node's addresses.

use std::{collections::BTreeSet, net::IpAddr};

use api::{StorageNode, node_exports::MOUNT_PREFIX, node_remotes::ClientReport, storage_node::StorageNodeStatus};

use super::Remotes;
use crate::status::StatusPart;

impl StatusPart for Remotes {
    fn fill(&self, node: &StorageNode, status: &mut StorageNodeStatus) {
        // In this order: a job stores its report before it marks the client as examined.
        let unexamined = self.unexamined.lock().clone();
        let current = self.clients.lock().values().map(|state| state.report.clone()).collect();
        let stored = node.status.as_ref().map_or(&[][..], |status| &status.remotes);
        status.remotes = with_stored_reports(current, stored, &unexamined);
        if status.remotes.iter().any(|report| report.name.starts_with(MOUNT_PREFIX)) {
            status.addresses = addresses();
        }
    }
}

/// Just after the agent's start, a client that it has not looked at yet keeps its stored report. Without
/// one, the controller would take away the helper or the NFS server that pods or unsent files still need.
fn with_stored_reports(
    mut reports: Vec<ClientReport>,
    stored: &[ClientReport],
    unexamined: &BTreeSet<String>,
) -> Vec<ClientReport> {
    reports.extend(stored.iter().filter(|report| unexamined.contains(&report.name)).cloned());
    // The sort is stable, so a current report wins.
    reports.sort_by(|one, other| one.name.cmp(&other.name));
    reports.dedup_by(|later, earlier| later.name == earlier.name);
    reports
}

/// This node's addresses. An NFS server sees one of them, but which one depends on the network plug-in.
fn addresses() -> Vec<String> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    // kube-proxy's IPVS mode keeps every Service's address on an interface that is down.
    let usable = interfaces.filter(|found| found.is_oper_up() && !found.is_loopback() && !found.is_link_local());
    let sorted: BTreeSet<IpAddr> = usable.map(|found| found.ip()).collect();
    sorted.iter().map(IpAddr::to_string).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_report_stands_until_its_client_has_been_examined() {
        let report = |name: &str, in_use| ClientReport { name: name.into(), in_use, ..Default::default() };
        let stored = [report("examined", true), report("gone", true), report("waiting", true)];
        let unexamined = ["examined".into(), "waiting".into()].into();
        assert_eq!(
            with_stored_reports(vec![report("examined", false)], &stored, &unexamined),
            [report("examined", false), report("waiting", true)]
        );
    }
}
