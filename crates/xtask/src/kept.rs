//! `cargo xtask lab`: a cluster that stays up between commands. Each clone has at most one, and
//! finds it through the link target/lab.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use lab::{Cluster, Cmd, Options, workspace};

/// A person's command, such as a shell, ends when they end it.
const INTERACTIVE_DEADLINE: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Subcommand)]
pub enum Task {
    /// Start the cluster
    Up {
        #[arg(long, default_value_t = 2)]
        nodes: u8,
        /// Give each node a disk of this size, such as 4Gi, and switch on disk eviction
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        disk: Option<u64>,
        /// Add one more node, a guest with LVM and blank disks; builds and imports the image first
        #[arg(long)]
        guest: bool,
    },
    /// Run a command on the cluster's network, with kubectl and helm set up
    Run {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run a command on a node
    On {
        node: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Run a command in a fresh guest, which has LVM and blank disks; needs no cluster
    Guest {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Rebuild the image, install the chart and restart its pods
    Install,
    /// Stop the cluster and delete its state
    Down,
}

pub fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Up { nodes, disk, guest } => {
            let image = guest.then(lab::image::build).transpose()?;
            let began = Instant::now();
            let cluster = start(nodes, disk)?;
            if let Some(image) = image {
                let added = cluster.import_image(image).and_then(|()| cluster.add_guest());
                let node = added.context("the cluster stays up until `cargo xtask lab down`")?;
                println!("{} is a guest.", node.name());
            }
            println!("The cluster is ready after {:.1?}.", began.elapsed());
            print_usage();
        }
        Task::Run { command } => return hand_over(open()?.command(&command[0]), &command[1..]),
        Task::On { node, command } => {
            let node = open()?.try_node(&node)?;
            return hand_over(node.command(&command[0]), &command[1..]);
        }
        Task::Guest { command } => {
            let status = lab::guest::run(&command, INTERACTIVE_DEADLINE, &mut io::stdout(), &mut io::stderr())?;
            return Ok(status.into());
        }
        Task::Install => install(&open()?)?,
        Task::Down => {
            open()?.down()?;
            fs::remove_file(link())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn ensure_none() -> Result<()> {
    ensure!(!link().exists(), "this clone already has a cluster; end it with `cargo xtask lab down`");
    Ok(())
}

pub fn start(nodes: u8, disk: Option<u64>) -> Result<Cluster> {
    ensure_none()?;
    if link().is_symlink() {
        fs::remove_file(link())?;
    }
    let cluster = Cluster::start(Options { nodes, disk, keep: true, ..Options::new(std::env::current_exe()?) })?;
    let linked =
        fs::create_dir_all(workspace::target_dir()).and_then(|()| std::os::unix::fs::symlink(cluster.dir(), link()));
    if let Err(error) = linked {
        cluster.down()?;
        bail!("cannot create {}: {error}", link().display());
    }
    Ok(cluster)
}

pub fn print_usage() {
    println!(
        "
  cargo xtask lab run kubectl get nodes   run a command against the cluster
  cargo xtask lab run bash                open a shell with kubectl and helm
  cargo xtask lab on node1 findmnt        run a command on a node
  cargo xtask lab install                 build and install Mountwright
  cargo xtask lab down                    stop the cluster and delete its state"
    );
}

fn link() -> PathBuf {
    workspace::target_dir().join("lab")
}

pub fn open() -> Result<Cluster> {
    Cluster::open(link()).context("start a cluster with `cargo xtask lab up`")
}

fn hand_over(program: Cmd, args: &[String]) -> Result<ExitCode> {
    let status = program.args(args).deadline(INTERACTIVE_DEADLINE).status()?;
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    Ok(code.map_or(ExitCode::FAILURE, ExitCode::from))
}

fn install(cluster: &Cluster) -> Result<()> {
    cluster.import_image(lab::image::build()?)?;
    // The tag stays the same, so helm sees no change. The old pods go first, because helm would
    // wait in vain for one that the old image keeps from becoming ready.
    cluster.kubectl(&["delete", "pods", "--all", "--namespace=mountwright"])?;
    cluster.install(&[])?;
    let pods = cluster.kubectl(&["get", "pods", "--namespace=mountwright", "-o", "wide"])?;
    print!("{pods}");
    Ok(())
}

fn parse_size(text: &str) -> Result<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match &text[number.len()..] {
        "" => 1,
        "M" | "Mi" | "MiB" => 1 << 20,
        "G" | "Gi" | "GiB" => 1 << 30,
        "T" | "Ti" | "TiB" => 1 << 40,
        other => bail!("unknown unit {other:?}; use Mi, Gi or Ti"),
    };
    let bytes = number.parse::<u64>()?.checked_mul(unit);
    bytes.context("the size is too large")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_a_whole_number_of_binary_units() {
        assert_eq!(parse_size("4Gi").unwrap(), 4 << 30);
        assert_eq!(parse_size("512M").unwrap(), 512 << 20);
        for bad in ["", "Gi", "1.5Gi", "-1Gi", "4X", "99999999999Ti"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
