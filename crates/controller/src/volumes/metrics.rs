//! The metrics of pools and local volumes.

use std::collections::BTreeMap;

use api::{
    Bytes, NodeName,
    persistent_volume::Phase,
    storage_node::{PoolReport, ThinUse},
    volume_usage::VolumeUsage,
};

use super::{Volumes, view::View};
use crate::metrics::{Metric, Samples};

const BY_POOL: &[&str] = &["node", "pool"];
/// By the PersistentVolume, because anyone may read the metrics, and a claim's name is its tenant's business.
const BY_VOLUME: &[&str] = &["node", "persistentvolume"];

pub(super) const METRICS: &[Metric<Volumes>] = &[
    Metric::new(
        "mountwright_pool_capacity_bytes",
        BY_POOL,
        "What the pool's volumes on the node can add up to",
        |volumes| sample_locations(&volumes.view, |_, report| report.capacity.0 as f64),
    ),
    Metric::new(
        "mountwright_pool_used_bytes",
        BY_POOL,
        "How much of that capacity its volumes, snapshots and orphans take",
        |volumes| sample_locations(&volumes.view, |node, report| used(&volumes.view, node, report).0 as f64),
    ),
    Metric::new("mountwright_pool_snapshot_bytes", BY_POOL, "How much of that its snapshots take", |volumes| {
        sample_locations(&volumes.view, |_, report| report.snapshot_size.0 as f64)
    }),
    Metric::new(
        "mountwright_pool_thin_data_ratio",
        BY_POOL,
        "How much of the data space of its fullest thin pool has been written, from 0 to 1",
        |volumes| sample_thin_pools(&volumes.view, |thin| thin.data_percent),
    ),
    Metric::new("mountwright_pool_thin_metadata_ratio", BY_POOL, "The same for metadata space", |volumes| {
        sample_thin_pools(&volumes.view, |thin| thin.metadata_percent)
    }),
    Metric::new(
        "mountwright_pool_orphans",
        BY_POOL,
        "Volumes and snapshots on the disk that no object claims",
        |volumes| sample_locations(&volumes.view, |_, report| report.orphan_count.into()),
    ),
    Metric::new(
        "mountwright_volumes",
        &["node", "pool", "state"],
        "Local volumes, by state: Provisioning, Committed, Unhealthy or Erase",
        |volumes| sample_volumes(&volumes.view),
    ),
    Metric::new(
        "mountwright_volume_used_bytes",
        BY_VOLUME,
        "The space that files take in a local volume, to within 1% of the volume",
        |volumes| sample_usage(&volumes.view, |usage| usage.used.0),
    ),
    Metric::new("mountwright_volume_free_bytes", BY_VOLUME, "The space that is left for files in it", |volumes| {
        sample_usage(&volumes.view, |usage| usage.free.0)
    }),
    Metric::new("mountwright_volume_used_inodes", BY_VOLUME, "Its files and directories", |volumes| {
        sample_usage(&volumes.view, |usage| usage.used_inodes)
    }),
    Metric::new("mountwright_volume_free_inodes", BY_VOLUME, "How many more it can have", |volumes| {
        sample_usage(&volumes.view, |usage| usage.free_inodes)
    }),
    Metric::new(
        "mountwright_claims_waiting",
        &[],
        "Claims that Kubernetes has asked Mountwright to provision, and that have no volume yet",
        |volumes| {
            let cluster = &volumes.view.cluster;
            let claims = cluster.pending_claims.all().into_iter();
            let ours =
                claims.filter(|claim| claim.provisioner.is_some() && cluster.classes.get(&claim.class).is_some());
            vec![(Vec::new(), ours.count() as f64)]
        },
    ),
];

fn used(view: &View, node: &NodeName, report: &PoolReport) -> Bytes {
    let locals = view.locals_by_node.get(node);
    let here = locals.iter().filter(|local| local.spec.location == report.location);
    here.map(|local| local.spec.size).sum::<Bytes>() + report.orphan_size + report.snapshot_size
}

fn sample_volumes(view: &View) -> Samples {
    let mut samples = Samples::new();
    for local in view.locals.all() {
        let state = if local.fault().is_some() { "Unhealthy".into() } else { format!("{:?}", local.spec.state) };
        samples.push((vec![local.spec.node.to_string(), local.spec.pool.clone(), state], 1.0));
    }
    samples
}

/// Only of volumes that are bound and can fill, and that have been mounted at some time.
fn sample_usage(view: &View, figure: fn(VolumeUsage) -> u64) -> Samples {
    let mut samples = Samples::new();
    for local in view.locals.all().iter().filter(|local| !local.spec.read_only) {
        let bound = view.pvs_by_handle.get(&local.id).into_iter().find(|pv| pv.phase == Phase::Bound);
        if let Some((pv, usage)) = bound.zip(local.usage()) {
            samples.push((vec![local.spec.node.to_string(), pv.revision.name.clone()], figure(usage) as f64));
        }
    }
    samples
}

/// A location that could not be examined has no figures.
fn sample_locations(view: &View, figure: impl Fn(&NodeName, &PoolReport) -> f64) -> Samples {
    let mut samples = Samples::new();
    for pools in view.node_pools.all() {
        for report in pools.reports.iter().filter(|report| report.was_measured()) {
            samples.push((vec![pools.node.to_string(), report.name.clone()], figure(&pools.node, report)));
        }
    }
    samples
}

fn sample_thin_pools(view: &View, percent: fn(ThinUse) -> u32) -> Samples {
    let mut fullest: BTreeMap<Vec<String>, f64> = BTreeMap::new();
    for pools in view.node_pools.all() {
        for (report, thin) in pools.reports.iter().filter_map(|report| Some((report, report.thin?))) {
            let ratio = fullest.entry(vec![pools.node.to_string(), report.name.clone()]).or_default();
            *ratio = ratio.max(f64::from(percent(thin)) / 100.0);
        }
    }
    fullest.into_iter().collect()
}
