//! `cargo xtask bench`. Each part prints a table. docs/performance.md says what the figures mean.

mod backups;
mod claims;
mod copies;
mod disk;
mod fleet;
mod floor;
mod front;
mod idle;
mod moves;
mod process;
mod repair;
mod watch;
mod xfs;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use lab::{Cluster, Options};

use self::claims::Bench;
use crate::kept;

const OUR_CLASS: &str = "mountwright";
const NODE: &str = "node1";

#[derive(clap::Args)]
pub struct Args {
    /// Other storage classes to time, in the cluster of `cargo xtask lab up`
    #[arg(value_name = "CLASS")]
    classes: Vec<String>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "claims")]
    parts: Vec<Part>,
    /// How often each figure of claims is taken
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Binding, deleting, starting a pod, 100 at once, and memory
    Claims,
    /// Writes, processor time and logs while nothing happens
    Idle,
    /// From the kill of a FUSE client until its pods can read
    Repair,
    /// `openFiles: Keep` against the bare client, and the front's memory
    Front,
    /// From the kill of a client behind a front until an open file can be read
    FrontPause,
    /// fio on a file volume, against the pool's own disk
    Disk,
    /// The same for LVM, on a guest that it adds
    Lvm,
    /// The same for a file volume's layer, against a bare loop device, on a guest
    Layer,
    /// A snapshot's copy, against cp
    Copy,
    /// How long a snapshot holds up a writer, on a guest
    Pause,
    /// How long a move stops a writer, and its first pass against rsync
    Move,
    /// Backups and restores of 20,000 and 200,000 files, against stock restic
    Backup,
    /// 1,000 volumes on one node, against 100
    Node,
    /// 10,000 claims on 200 simulated agents, against 1,000 on 20
    Fleet,
}

pub fn run(args: &Args) -> Result<()> {
    if args.parts.iter().any(|part| matches!(part, Part::Fleet | Part::Lvm | Part::Layer | Part::Pause)) {
        kept::ensure_none().context("fleet, lvm, layer and pause add nodes, so they take a cluster of their own")?;
    }
    let cluster = match kept::ensure_none() {
        Ok(()) => Cluster::start(Options::new(std::env::current_exe()?))?,
        Err(_) => kept::open()?,
    };
    cluster.import_image(lab::image::build()?)?;
    // New processes, whose memory owes nothing to earlier work.
    cluster.kubectl(&["delete", "pods", "--all", "--namespace=mountwright"])?;
    cluster.install(&["--reuse-values", "--set=defaultPool.reserve=0"])?;
    let bench = Bench::start(&cluster)?;
    let classes = Vec::from_iter(
        [floor::CLASS, OUR_CLASS]
            .into_iter()
            .chain(args.classes.iter().map(String::as_str).filter(|class| *class != OUR_CLASS)),
    );
    let measured = args.parts.iter().try_for_each(|part| {
        println!();
        match part {
            Part::Claims => claims::compare(&bench, &classes, args.runs),
            Part::Idle => idle::measure(&bench),
            Part::Repair => repair::measure(&bench),
            Part::Front => front::measure(&bench),
            Part::FrontPause => front::measure_pause(&bench),
            Part::Disk => disk::of_files(&bench),
            Part::Lvm => disk::of_lvm(&bench),
            Part::Layer => disk::of_layer(&bench),
            Part::Copy => copies::speed(&bench),
            Part::Pause => copies::pauses(&bench),
            Part::Move => moves::measure(&bench),
            Part::Backup => backups::measure(&bench),
            Part::Node => claims::fill_one_node(&bench),
            Part::Fleet => fleet::measure(&bench),
        }
    });
    measured.and(bench.clear())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// Does `work` for each item, on as many threads as a busy client would have requests under way.
fn in_parallel<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    const THREADS: usize = 8;
    std::thread::scope(|scope| {
        let share = |first| items.iter().skip(first).step_by(THREADS).try_for_each(&work);
        let threads = Vec::from_iter((0..THREADS).map(|first| scope.spawn(move || share(first))));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
