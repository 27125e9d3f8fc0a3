//! `cargo xtask soak`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lab::soak::Soak;

#[derive(clap::Args)]
pub struct Args {
    /// Decides the work and the faults, though not their exact timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How long to go on causing faults
    #[arg(long, default_value_t = 30)]
    minutes: u64,
    /// How many rounds of work come before the first fault
    #[arg(long, default_value_t = 20)]
    calm_rounds: usize,
    /// Make the second node a guest with thick and thin LVM pools, and the client of ReadWriteMany volumes
    #[arg(long)]
    lvm: bool,
    /// Withhold one acknowledged write at the end, so that the run must fail
    #[arg(long)]
    plant_loss: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let mut soak = Soak::start(std::env::current_exe()?, args.seed, args.lvm)?;
    let logs = soak.cluster().saved_logs();
    let mut play = || {
        soak.run_calmly(args.calm_rounds)?;
        let began = Instant::now();
        let testimony = soak.run(|_| began.elapsed() >= Duration::from_secs(args.minutes.saturating_mul(60)))?;
        if args.plant_loss {
            soak.plant_loss()?;
            soak.check()?;
        }
        soak.finish().map(|()| (began.elapsed(), testimony.delays))
    };
    let (length, delays) = play().with_context(|| format!("seed {} failed; see {}", args.seed, logs.display()))?;
    println!("\nSeed {}: nothing was lost or leaked in {} s.", args.seed, length.as_secs());
    let longest = delays.iter().max().map_or(0, Duration::as_secs);
    println!("Writers felt {} faults, and each showed on its claim within {longest} s.", delays.len());
    soak.tally.iter().for_each(|(what, times)| println!("{times:>6}  {what}"));
    Ok(())
}
