//! The soak: a seeded mix of work under faults. Each round makes a few changes and causes a fault at once,
//! while they are under way. Now and then it lets the cluster settle, and judges every ledger. The first rounds
//! have no faults, and must cause no Warning.

mod backups;
mod copies;
mod faults;
mod leaks;
mod moves;
mod warnings;
mod witness;
mod workload;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

pub use self::witness::Testimony;
use self::{warnings::Warning, witness::Witness, workload::App};
use crate::{Cluster, Options, image, minio::Minio, wait_for, wait_until};

/// Small enough to fill at once.
const DISK: u64 = 6 << 30;
const NAMESPACE: &str = "soak";
const POOL: &str = "/var/lib/mountwright/pools/default/volumes";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const GROUP: &str = "soak";
const BUCKET: &str = "soak";
const ROUNDS_BETWEEN_CHECKS: usize = 6;
/// A writer that works has come to rest well within this.
const REST_PATIENCE: Duration = Duration::from_secs(20);
/// Kubelet pauses for two minutes after several failed mounts, and may do so twice.
const PATIENCE: Duration = Duration::from_secs(420);

pub struct Soak {
    minio: Minio,
    cluster: Cluster,
    rng: Rng,
    began: Instant,
    /// The guest, which has the LVM pools and is the NFS client.
    guest: Option<String>,
    apps: Vec<App>,
    made: usize,
    /// The oldest comes first.
    copies: Vec<copies::Copy>,
    copies_made: usize,
    moves_made: usize,
    backups_made: usize,
    /// Those of the cluster's own start.
    first_warnings: Vec<Warning>,
    /// No fault has been caused yet.
    is_calm: bool,
    /// The faults that are still to come before any comes again.
    deck: Vec<faults::Fault>,
    /// In seconds.
    pub longest_fault: u64,
    /// How often each thing has happened.
    pub tally: BTreeMap<String, usize>,
}

impl Soak {
    /// Starts a cluster of two nodes. With `lvm`, the second is a guest.
    pub fn start(helper: PathBuf, seed: u64, lvm: bool) -> Result<Self> {
        let images = [image::build()?, image::clients()?];
        let options =
            Options { nodes: if lvm { 1 } else { 2 }, disk: Some(DISK), quick_restarts: true, ..Options::new(helper) };
        let cluster = Cluster::start(options)?;
        images.iter().try_for_each(|image| cluster.import_image(image))?;
        cluster.import_ledger()?;
        let minio = Minio::start(&cluster, "http", BUCKET)?;
        let guest = lvm.then(|| cluster.add_guest()).transpose()?.map(|node| node.name().to_owned());
        // A controller is too much for an emulated node.
        let on_node1 = r#"--set-json=controller.nodeSelector={"kubernetes.io/hostname":"node1"}"#;
        cluster.install(&Vec::from_iter(lvm.then_some(on_node1)))?;
        let rng = Rng::with_seed(seed);
        let began = Instant::now();
        let mut soak = Self {
            minio,
            cluster,
            rng,
            began,
            guest,
            apps: Vec::new(),
            made: 0,
            copies: Vec::new(),
            copies_made: 0,
            moves_made: 0,
            backups_made: 0,
            first_warnings: Vec::new(),
            is_calm: true,
            deck: Vec::new(),
            longest_fault: 70,
            tally: BTreeMap::new(),
        };
        soak.surroundings()?.iter().try_for_each(|object| soak.put(object))?;
        wait_for("the service account", || soak.get("serviceaccount/default").map(Some))?;
        wait_until("each class to offer room", || soak.offers_room())?;
        // The controller warns of a claim that it hears of before its filesystem.
        for filesystem in ["remotefilesystem/soak", "remotefilesystem/bucket", "remotefilesystem/keep"] {
            wait_until(&format!("the status of {filesystem}"), || Ok(soak.get(filesystem)?["status"].is_object()))?;
        }
        soak.open_repository()?;
        soak.first_warnings = Warning::list(&soak.cluster)?;
        Ok(soak)
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Plays that many rounds without faults, and fails if they cause a Warning anywhere in the cluster.
    pub fn run_calmly(&mut self, rounds: usize) -> Result<()> {
        self.populate()?;
        self.check()?;
        for _ in 0..rounds {
            self.ask_for_copy()?;
            for _ in 0..self.rng.usize(1..=3) {
                self.change()?;
                // The scheduler complains of a pod that is deleted while it binds the pod's claim.
                wait_until("each pod to have a node", || {
                    Ok(self.kubectl("get pods --field-selector=spec.nodeName= -o name")?.is_empty())
                })?;
            }
            self.check()?;
        }
        self.ensure_no_warning().context("no fault has been caused")
    }

    /// Fails if there has been a Warning since the cluster's start, but for a lag within Kubernetes.
    pub fn ensure_no_warning(&self) -> Result<()> {
        let mut warnings = Warning::list(&self.cluster)?;
        warnings.retain(|warning| !warning.is_among(&self.first_warnings) && !warning.is_lag_of_kubernetes());
        ensure!(warnings.is_empty(), "there are Warnings:\n{}", warnings::describe(&warnings));
        Ok(())
    }

    /// Goes on with faults until `is_enough` rounds have been played, and ends with a check.
    pub fn run(&mut self, is_enough: impl Fn(usize) -> bool) -> Result<Testimony> {
        self.is_calm = false;
        let witness = Witness::start(Cluster::open(self.cluster.dir())?, self.began);
        for round in 1.. {
            (0..self.rng.usize(1..=3)).try_for_each(|_| self.change())?;
            self.ask_for_copy()?;
            if round % 2 == 1 {
                self.ask_for_move()?;
            } else if round % 4 == 2 {
                self.ask_for_backup()?;
            }
            self.cause_fault()?;
            let is_last = is_enough(round);
            if is_last || round % ROUNDS_BETWEEN_CHECKS == 0 {
                self.check()?;
            }
            if is_last {
                break;
            }
        }
        let testimony = witness.finish()?;
        ensure!(
            testimony.never_shown.is_empty(),
            "no claim showed that {:#?}\n{}",
            testimony.never_shown,
            self.diagnosis()
        );
        Ok(testimony)
    }

    /// Waits until no move is under way, and every volume has its size, takes writes and shows no fault, and then judges its ledger and
    /// its copies.
    pub fn check(&mut self) -> Result<()> {
        self.await_moves()?;
        let mut steps = 0;
        for index in 0..self.apps.len() {
            let mut written = None;
            let settled = crate::wait_within(PATIENCE, &self.apps[index].name.clone(), || {
                self.revive()?;
                self.ensure_settled(index, &mut written)?;
                self.verify(&self.apps[index], REST_PATIENCE).map(Some)
            });
            steps += settled.with_context(|| self.diagnosis())??;
        }
        self.note("check", &format!("{steps} acknowledged steps on {} volumes are whole", self.apps.len()));
        self.check_copies()
    }

    /// Deletes everything, and fails if anything is left in the end.
    pub fn finish(&mut self) -> Result<()> {
        self.apps.clear();
        self.copies.clear();
        self.kubectl("delete pods,pvc,nfsshares,volumesnapshots,volumemoves,volumebackups --all --wait=false")?;
        let clean = crate::wait_within(PATIENCE, "all to go", || self.ensure_no_leak().map(Some));
        clean.with_context(|| self.diagnosis())
    }

    fn diagnosis(&self) -> String {
        let doctor = image::binary().and_then(|program| self.cluster.command(program).arg("doctor").output());
        let objects = self
            .kubectl("get pods,pvc,pv,localvolumes,localsnapshots,volumemoves,backupjobs -A -o wide")
            .unwrap_or_default();
        let warnings = warnings::describe(&Warning::list(&self.cluster).unwrap_or_default());
        doctor.map(|output| output.stdout).unwrap_or_default() + &objects + &warnings
    }

    fn get(&self, words: &str) -> Result<serde_json::Value> {
        self.cluster.api().get(&format!("-n {NAMESPACE} {words}"))
    }

    fn kubectl(&self, line: &str) -> Result<String> {
        self.cluster
            .kubectl(&Vec::from_iter(["-n", NAMESPACE, "--request-timeout=20s"].into_iter().chain(line.split(' '))))
    }

    fn note(&mut self, what: &str, detail: &str) {
        println!("{:>5} s  {what}: {detail}", self.began.elapsed().as_secs());
        *self.tally.entry(what.into()).or_default() += 1;
    }
}
