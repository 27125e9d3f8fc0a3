//! The controller decides what each node stores, mounts and exports. It never touches a disk.
//! Each folder is a feature that wires itself; this file only starts them, while it holds the Lease.

mod autoscalers;
mod backups;
mod budget;
mod cluster;
mod config;
mod credentials;
mod cron;
mod definitions;
mod directories;
mod feature;
mod health;
mod helpers;
mod leader;
mod metrics;
mod moves;
mod profiles;
mod remotes;
mod room;
mod schedules;
mod shares;
mod snapshots;
mod storage_nodes;
mod transfers;
mod volumes;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use runtime::{Client, probes::Probes};

pub use crate::{
    config::{BackupSettings, Config, LocalLvm, ShareSettings, SnapshotSettings},
    leader::{LEASE, LeaseLost},
    metrics::Description as MetricDescription,
    moves::admission::{Facts as MoveFacts, Obstacle as MoveObstacle, Stored as RestoreSource, admit as admit_move},
    profiles::read_bundles,
    room::{NoRoom, Room},
    volumes::local_lvm::{SOURCE as LOCAL_LVM_SOURCE, pool_for as local_lvm_pool},
};
use crate::{
    feature::{Entry, Setup},
    leader::Election,
};

/// Every feature, in the order of the reference pages.
const FEATURES: &[Entry] = &[
    Entry::of::<volumes::Volumes>(),
    Entry::of::<snapshots::Snapshots>(),
    Entry::of::<backups::Backups>(),
    Entry::of::<schedules::Schedules>(),
    Entry::of::<moves::Moves>(),
    Entry::of::<transfers::Transfers>(),
    Entry::of::<remotes::Remotes>(),
    Entry::of::<shares::Shares>(),
    Entry::of::<health::Health>(),
    Entry::of::<credentials::Credentials>(),
    Entry::of::<directories::Directories>(),
    Entry::of::<profiles::Profiles>(),
    Entry::of::<storage_nodes::StorageNodes>(),
    Entry::of::<autoscalers::Autoscalers>(),
];

/// The CRD of every kind.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    FEATURES.iter().flat_map(|feature| (feature.kinds)()).map(definitions::with_product_label).collect()
}

/// Every metric that the leader serves.
pub fn metric_descriptions() -> Vec<MetricDescription> {
    let of_features = FEATURES.iter().flat_map(|feature| (feature.metrics)());
    metrics::OF_THE_PROCESS.into_iter().chain(of_features).collect()
}

/// Waits for the Lease, then runs until `stop` completes. Either way it returns only when
/// every credential that it has fetched is stored.
pub async fn run(
    config: Config,
    client: Client,
    probes: Probes,
    stop: impl Future<Output = ()>,
) -> Result<(), LeaseLost> {
    let election = Election::new(client.within(&config.namespace), &config.identity);
    let snapshot_settings = config.snapshots;
    let mut setup = Setup::new(config, client.clone());
    for feature in FEATURES {
        (feature.start)(&mut setup);
    }
    let credentials = setup.feature::<credentials::Credentials>();
    let (wiring, metrics) = setup.finish();
    probes.offer_metrics(metrics.renderer());

    let lead = async {
        snapshots::install(&client, snapshot_settings).await;
        // A standby is ready, or a rolling update could never replace the leader.
        let since = election.win(|| probes.set_ready(true)).await;
        let announce_start = || {
            metrics.set_leading();
            probes.set_ready(true);
            tracing::info!("the controller has started");
        };
        tokio::select! {
            lost = election.keep(since) => Err(lost),
            () = definitions::keep_applied(&client, definitions) => Ok(()),
            () = wiring.run(&client, announce_start) => Ok(()),
        }
    };
    let outcome = tokio::select! {
        outcome = lead => outcome,
        () = stop => Ok(()),
    };
    credentials.wait_until_stored().await;
    outcome?;
    election.resign().await;
    Ok(())
}
