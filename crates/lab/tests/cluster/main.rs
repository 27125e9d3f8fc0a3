//! Whole stories on a real cluster, with the real image installed by the real chart. The tests share
//! one cluster: each has its own namespace, pool and class, and one that disturbs it runs alone.

mod access;
mod accidents;
mod buckets;
#[path = "../common/mod.rs"]
mod common;
mod deletion;
mod growth;
mod handover;
mod healing;
mod health;
mod helpers;
mod imports;
mod interrupted;
mod move_faults;
mod moves;
mod open_files;
mod other_drivers;
mod placement;
mod pods;
mod processes;
mod refusals;
mod remote_claims;
mod remote_settings;
mod restore;
mod schedules;
mod settings;
mod shares;
mod snapshots;
mod tenants;
mod uploads;

use lab::{Cluster, Options};

/// Small enough for a test to fill.
const DISK: u64 = 6 << 30;

const VALUES: &str = concat!(
    r#"--set-json=healing.otherDrivers=["listed.example"],shares.podLabel={"enabled":true,"clients":["192.0.2.0/24"]},"#,
    r#"shares.allowedNamespaces={"matchExpressions":[{"key":"sharing","operator":"DoesNotExist"}]}"#,
);

const AT_ONCE: usize = 8;

fn start() -> Cluster {
    let image = lab::image::build().unwrap();
    let cluster = Cluster::start(Options { disk: Some(DISK), ..Options::new(env!("CARGO_BIN_EXE_lab")) }).unwrap();
    cluster.import_image(image).unwrap();
    cluster.import_image(lab::image::clients().unwrap()).unwrap();
    cluster.import_ledger().unwrap();
    cluster.import_open_files().unwrap();
    cluster.install(&[VALUES]).unwrap();
    cluster
}
