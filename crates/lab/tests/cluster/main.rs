//! Whole stories on a real cluster, with the real image installed by the real chart. The tests share
//! one cluster: each has its own namespace, pool and class, and one that disturbs it runs alone.

mod access;
mod accidents;
mod buckets;
mod deletion;
mod growth;
mod healing;
mod interrupted;
mod other_drivers;
mod placement;
mod pods;
mod processes;
mod refusals;
mod remote;
mod remote_claims;
mod scene;

use lab::{Cluster, Options};

/// Small enough for a test to fill.
const DISK: u64 = 6 << 30;

const VALUES: &str = "--set=healing.otherDrivers={listed.example}";

fn start() -> Cluster {
    let image = lab::image::build().unwrap();
    let cluster = Cluster::start(Options { disk: Some(DISK), ..Options::new(env!("CARGO_BIN_EXE_lab")) }).unwrap();
    cluster.import_image(image).unwrap();
    cluster.import_image(lab::image::clients().unwrap()).unwrap();
    cluster.install(&[VALUES]).unwrap();
    cluster
}
