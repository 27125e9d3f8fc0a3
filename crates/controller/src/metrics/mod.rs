//! Prometheus metrics. They are read from the caches at each scrape, so the leader speaks for every node,
//! also for one that is down, and no node opens a port. A label holds a fixed word or the name of something
//! that an administrator made, never that of a claim, a pod or a share, and never a message.

mod scrape;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
};

use api::{
    Bytes, Condition, StorageNode, condition,
    credential_rotation::CredentialRotationStatus,
    storage_node::{PoolReport, ThinUse},
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

pub(crate) use self::scrape::renderer;
use crate::{Controller, volumes};

/// The values of a metric's labels, and a figure. Figures with the same labels add up.
type Samples = Vec<(Vec<String>, f64)>;

pub struct Metric {
    /// A counter's ends in `_total`.
    pub name: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
    read: fn(&Controller) -> Samples,
}

const BY_POOL: &[&str] = &["node", "pool"];

/// A standby has only the first.
pub const METRICS: &[Metric] = &[
    Metric {
        name: "mountwright_leader",
        labels: &["version"],
        help: "1 on the controller that leads, and 0 on a standby, which has no other metric",
        read: |controller| vec![(vec![env!("CARGO_PKG_VERSION").into()], controller.is_working().into())],
    },
    Metric {
        name: "mountwright_events_total",
        labels: &["type", "reason"],
        help: "The controller's Events, such as ProvisioningSucceeded and RotationFailed",
        read: |controller| {
            let kind = |warning| if warning { "Warning" } else { "Normal" };
            let counts = controller.events.counts().into_iter();
            counts.map(|((warning, reason), count)| (vec![kind(warning).into(), reason.into()], count as f64)).collect()
        },
    },
    Metric {
        name: "mountwright_node_ready",
        labels: &["node"],
        help: "1 if the node is up, its agent serves kubelet and its pools work",
        read: |controller| {
            of_nodes(controller, |node| {
                let is_used = !node.spec.pools.is_empty() || !node.spec.remotes.is_empty();
                let serves = volumes::is_serving(&controller.observed, &node.name_any().as_str().into());
                is_used.then(|| (serves && is_ready(node.conditions())).into())
            })
        },
    },
    Metric {
        name: "mountwright_pool_capacity_bytes",
        labels: BY_POOL,
        help: "What the pool's volumes on the node can add up to",
        read: |controller| of_places(controller, |_, report| report.capacity.0 as f64),
    },
    Metric {
        name: "mountwright_pool_used_bytes",
        labels: BY_POOL,
        help: "What its volumes and orphans take of that",
        read: |controller| {
            of_places(controller, |node, report| {
                let locals = controller.observed.locals.find(&node.name_any());
                let here = locals.iter().filter(|local| local.spec.location == report.location);
                (here.map(|local| local.spec.size).sum::<Bytes>() + report.orphan_size).0 as f64
            })
        },
    },
    Metric {
        name: "mountwright_pool_thin_data_ratio",
        labels: BY_POOL,
        help: "How much of its fullest thin pool's data space has been written, from 0 to 1",
        read: |controller| of_thin_pools(controller, |thin| thin.data_percent),
    },
    Metric {
        name: "mountwright_pool_thin_metadata_ratio",
        labels: BY_POOL,
        help: "The same for metadata space",
        read: |controller| of_thin_pools(controller, |thin| thin.metadata_percent),
    },
    Metric {
        name: "mountwright_pool_orphans",
        labels: BY_POOL,
        help: "Volumes on the disk that no object claims",
        read: |controller| of_places(controller, |_, report| report.orphan_count.into()),
    },
    Metric {
        name: "mountwright_volumes",
        labels: &["node", "pool", "state"],
        help: "Local volumes, by state: Provisioning, Committed, Unhealthy or Erase",
        read: |controller| {
            let locals = controller.observed.locals.all().into_iter();
            let sample = |local: Arc<crate::observed::Local>| {
                let state =
                    if local.ailment().is_some() { "Unhealthy".into() } else { format!("{:?}", local.spec.state) };
                (vec![local.spec.node.to_string(), local.spec.pool.clone(), state], 1.0)
            };
            locals.map(sample).collect()
        },
    },
    Metric {
        name: "mountwright_claims_waiting",
        labels: &[],
        help: "Claims that Kubernetes has asked for and that have no volume yet",
        read: |controller| {
            let claims = controller.observed.claims.all().into_iter();
            let ours = claims
                .filter(|claim| claim.provisioner.is_some() && controller.observed.classes.get(&claim.class).is_some());
            vec![(Vec::new(), ours.count() as f64)]
        },
    },
    Metric {
        name: "mountwright_remote_mounts",
        labels: &["filesystem", "ready"],
        help: "The nodes' mounts of a RemoteFilesystem, by whether they work",
        read: |controller| {
            let nodes = controller.observed.storage_nodes.all();
            let grants = nodes.iter().flat_map(|node| node.spec.remotes.iter().map(move |grant| (node, grant)));
            let sample =
                |(node, grant): (&Arc<runtime::cache::Whole<StorageNode>>, &api::node_remotes::RemoteClient)| {
                    let works = node
                        .report_on_client(&grant.name)
                        .is_some_and(|report| report.serving && report.problem.is_none());
                    (vec![grant.filesystem.clone(), works.to_string()], 1.0)
                };
            grants.filter(|(_, grant)| !grant.is_shared_volume()).map(sample).collect()
        },
    },
    Metric {
        name: "mountwright_remote_unsent_files",
        labels: &["node"],
        help: "Files that pods wrote to remote filesystems, and that could not be uploaded",
        read: |controller| {
            of_nodes(controller, |node| {
                Some(node.unsent_files().map(|files| f64::from(files.waiting + files.kept)).sum())
            })
        },
    },
    Metric {
        name: "mountwright_remote_handovers_waiting",
        labels: &["node"],
        help: "New clients, such as those with new keys, that wait for an old one",
        read: |controller| {
            of_nodes(controller, |node| {
                Some(node.status.as_ref()?.remotes.iter().filter(|report| report.handover.is_some()).count() as f64)
            })
        },
    },
    Metric {
        name: "mountwright_repairs_total",
        labels: &["node"],
        help: "Repairs of pods' mounts since the node's agent started",
        read: |controller| of_nodes(controller, |node| Some(node.status.as_ref()?.repairs.count.into())),
    },
    Metric {
        name: "mountwright_last_repair_seconds",
        labels: &["node"],
        help: "How long the node's last repair took, from the client's death",
        read: |controller| {
            of_nodes(controller, |node| {
                Some(f64::from(node.status.as_ref()?.repairs.recent.last()?.milliseconds) / 1000.0)
            })
        },
    },
    Metric {
        name: "mountwright_repairs_failing",
        labels: &["node"],
        help: "Remote filesystems and shared volumes of which a pod on the node has a dead mount",
        read: |controller| of_nodes(controller, |node| Some(node.failing_repairs().len() as f64)),
    },
    Metric {
        name: "mountwright_exports",
        labels: &["node"],
        help: "NFS servers, for shares and for ReadWriteMany claims",
        read: |controller| of_nodes(controller, |node| Some(node.spec.exports.len() as f64)),
    },
    Metric {
        name: "mountwright_shares",
        labels: &["ready"],
        help: "NFSShares, by whether they are Ready",
        read: |controller| {
            let shares = controller.observed.shares.all();
            let ready = shares
                .iter()
                .map(|share| share.object.status.as_ref().is_some_and(|status| is_ready(&status.conditions)));
            let none = [true, false].map(|ready| (vec![ready.to_string()], 0.0));
            ready.map(|ready| (vec![ready.to_string()], 1.0)).chain(none).collect()
        },
    },
    Metric {
        name: "mountwright_credential_ready",
        labels: &["name"],
        help: "1 if the CredentialRotation is Ready",
        read: |controller| of_rotations(controller, |status| Some(is_ready(&status.conditions).into())),
    },
    Metric {
        name: "mountwright_credential_rotation_timestamp_seconds",
        labels: &["name"],
        help: "When its credential was fetched",
        read: |controller| of_rotations(controller, |status| status.last_rotation.as_ref().map(seconds)),
    },
    Metric {
        name: "mountwright_credential_expiry_timestamp_seconds",
        labels: &["name"],
        help: "When its credential expires",
        read: |controller| of_rotations(controller, |status| status.expires_at.as_ref().map(seconds)),
    },
    Metric {
        name: "mountwright_directory_ready",
        labels: &["name"],
        help: "1 if every node has the NodeDirectory's directories",
        read: |controller| {
            let directories = controller.observed.directories.all().into_iter();
            directories
                .map(|found| readiness(found.name_any(), found.status.as_ref().map(|status| &status.conditions)))
                .collect()
        },
    },
    Metric {
        name: "mountwright_profile_ready",
        labels: &["name"],
        help: "1 if the StorageClassProfile is Ready",
        read: |controller| {
            let profiles = controller.observed.profiles.all().into_iter();
            profiles
                .map(|found| readiness(found.name_any(), found.status.as_ref().map(|status| &status.conditions)))
                .collect()
        },
    },
];

fn is_ready(conditions: &[Condition]) -> bool {
    condition::ready(conditions).is_some_and(|ready| ready.status == "True")
}

fn readiness(name: String, conditions: Option<&Vec<Condition>>) -> (Vec<String>, f64) {
    (vec![name], conditions.is_some_and(|conditions| is_ready(conditions)).into())
}

fn seconds(time: &Time) -> f64 {
    time.0.as_second() as f64
}

fn of_nodes(controller: &Controller, figure: impl Fn(&StorageNode) -> Option<f64>) -> Samples {
    let nodes = controller.observed.storage_nodes.all();
    nodes.iter().filter_map(|node| Some((vec![node.name_any()], figure(node)?))).collect()
}

/// A place that could not be examined has no figures.
fn of_places(controller: &Controller, figure: impl Fn(&StorageNode, &PoolReport) -> f64) -> Samples {
    let nodes = controller.observed.storage_nodes.all();
    let places = nodes.iter().flat_map(|node| node.pool_reports().iter().map(move |report| (node, report)));
    let examined = places.filter(|(_, report)| report.was_measured());
    examined.map(|(node, report)| (vec![node.name_any(), report.name.clone()], figure(node, report))).collect()
}

fn of_thin_pools(controller: &Controller, percent: fn(ThinUse) -> u32) -> Samples {
    let mut fullest: BTreeMap<Vec<String>, f64> = BTreeMap::new();
    for node in controller.observed.storage_nodes.all() {
        for (report, thin) in node.pool_reports().iter().filter_map(|report| Some((report, report.thin?))) {
            let ratio = fullest.entry(vec![node.name_any(), report.name.clone()]).or_default();
            *ratio = ratio.max(f64::from(percent(thin)) / 100.0);
        }
    }
    fullest.into_iter().collect()
}

/// A tenant's rotation does nothing, and must not add series.
fn of_rotations(controller: &Controller, figure: impl Fn(&CredentialRotationStatus) -> Option<f64>) -> Samples {
    let rotations = controller.observed.rotations.all();
    let ours =
        rotations.iter().filter(|rotation| rotation.metadata.namespace.as_ref() == Some(&controller.config.namespace));
    ours.filter_map(|rotation| Some((vec![rotation.name_any()], figure(rotation.status.as_ref()?)?))).collect()
}

impl Controller {
    fn is_working(&self) -> bool {
        self.working.load(Ordering::Relaxed)
    }
}
