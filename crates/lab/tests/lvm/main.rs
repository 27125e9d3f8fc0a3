//! Stories that need device-mapper or an NFS client, on a cluster whose node2 is an emulated guest with four blank
//! disks. It has an LVM of its own, and no udev.

mod backups;
#[path = "../common/mod.rs"]
mod common;
mod disaster;
mod healing;
mod local_lvm;
mod moves;
mod open_files;
mod platform;
mod pools;
mod shares;
mod snapshots;

use lab::{Cluster, Options};

/// An emulated node bears no more.
const AT_ONCE: usize = 3;

fn start() -> Cluster {
    let image = lab::image::build().unwrap();
    let cluster = Cluster::start(Options { nodes: 1, ..Options::new(env!("CARGO_BIN_EXE_lab")) }).unwrap();
    cluster.import_image(image).unwrap();
    cluster.import_image(lab::image::clients().unwrap()).unwrap();
    cluster.import_ledger().unwrap();
    cluster.import_open_files().unwrap();
    cluster.add_guest().unwrap();
    let on_node1 = r#"--set-json=controller.nodeSelector={"kubernetes.io/hostname":"node1"}"#;
    let guest = cluster.kubectl(&["get", "node", "node2", "-o", "jsonpath={.status.addresses[0].address}"]).unwrap();
    let label = format!("--set=shares.podLabel.enabled=true,shares.podLabel.clients={{{guest}}}");
    cluster.install(&[on_node1, &label, "--set=replace.localLvm.enabled=true", "--set=defaultPool.reserve=0"]).unwrap();
    cluster
}

impl common::Scene {
    /// The names of a group's logical volumes.
    fn volumes_in(&self, group: &str) -> Vec<String> {
        self.on_host(&format!("lvs --noheadings -o lv_name {group}")).split_whitespace().map(String::from).collect()
    }
}
