//! The metrics of remote mounts and their repair.

use super::Remotes;
use crate::{
    cluster::Cluster,
    metrics::{Metric, Samples},
};

const BY_NODE: &[&str] = &["node"];

pub(super) const METRICS: &[Metric<Remotes>] = &[
    Metric::new(
        "mountwright_remote_mounts",
        &["filesystem", "ready"],
        "The nodes' mounts of a RemoteFilesystem, by whether they work",
        |remotes| sample_mounts(&remotes.view.cluster),
    ),
    Metric::new(
        "mountwright_remote_unsent_files",
        BY_NODE,
        "Files that pods wrote to remote filesystems, and that could not be uploaded",
        |remotes| {
            let cluster = &remotes.view.cluster;
            cluster
                .sample_nodes(|node| Some(node.unsent_files().map(|files| f64::from(files.waiting + files.kept)).sum()))
        },
    ),
    Metric::new(
        "mountwright_remote_handovers_waiting",
        BY_NODE,
        "New FUSE clients, such as those with new keys, that wait to take over from an old one",
        |remotes| {
            remotes.view.cluster.sample_nodes(|node| {
                Some(node.status.as_ref()?.remotes.iter().filter(|report| report.handover.is_some()).count() as f64)
            })
        },
    ),
    Metric::new(
        "mountwright_remote_pauses_total",
        BY_NODE,
        "New FUSE clients that have taken over behind the node's present fronts, with files kept open",
        |remotes| sample_fronts(&remotes.view.cluster, |front| front.pauses),
    ),
    Metric::new(
        "mountwright_remote_lost_files_total",
        BY_NODE,
        "Files that have lost writes or locks behind the node's present fronts",
        |remotes| sample_fronts(&remotes.view.cluster, |front| front.lost_count),
    ),
    Metric::new(
        "mountwright_repairs_total",
        BY_NODE,
        "Repairs of pods' mounts since the node's agent started",
        |remotes| remotes.view.cluster.sample_nodes(|node| Some(node.status.as_ref()?.repairs.count.into())),
    ),
    Metric::new(
        "mountwright_last_repair_seconds",
        BY_NODE,
        "How long the node's last repair took, from the death of the FUSE client",
        |remotes| {
            let cluster = &remotes.view.cluster;
            cluster.sample_nodes(|node| {
                Some(f64::from(node.status.as_ref()?.repairs.recent.last()?.milliseconds) / 1000.0)
            })
        },
    ),
    Metric::new(
        "mountwright_repairs_failing",
        BY_NODE,
        "Remote filesystems and shared volumes of which a pod on the node has a dead mount",
        |remotes| remotes.view.cluster.sample_nodes(|node| Some(node.failing_repairs().len() as f64)),
    ),
];

fn sample_fronts(cluster: &Cluster, count: fn(&api::node_remotes::FrontReport) -> u32) -> Samples {
    cluster.sample_nodes(|node| {
        let fronts = node.status.as_ref()?.remotes.iter().filter_map(|report| report.front.as_ref());
        Some(f64::from(fronts.map(count).sum::<u32>()))
    })
}

fn sample_mounts(cluster: &Cluster) -> Samples {
    let mut samples = Samples::new();
    for node in cluster.storage_nodes.all() {
        for grant in node.spec.remotes.iter().filter(|grant| !grant.is_shared_volume()) {
            let works =
                node.report_on_client(&grant.name).is_some_and(|report| report.serving && report.problem.is_none());
            samples.push((vec![grant.filesystem.clone(), works.to_string()], 1.0));
        }
    }
    samples
}
