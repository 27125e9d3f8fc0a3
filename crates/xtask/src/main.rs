//! Mountwright's development commands, run as `cargo xtask`. Each installs what it needs.
//! This program also serves as the lab's background processes.

mod bench;
mod demo;
mod generate;
mod imports;
mod kept;
mod reference;
mod soak;
mod test;
mod wide;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lab::{Architecture, Cmd, tools, workspace};

/// Mountwright's development commands. They need Linux, and all but `check` need root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Time storage classes against a provisioner that does nothing, and take the other figures
    Bench(bench::Args),
    /// Check the formatting, run clippy, and run every test that needs no root or cluster
    Check,
    /// Start a cluster, install Mountwright, and walk through a claim and a repair
    Demo {
        /// Leave the cluster running
        #[arg(long)]
        keep: bool,
    },
    /// Write a release into target/dist: the program, the image, the chart, install.yaml and checksums
    Dist {
        /// Where you will push the image
        #[arg(long, default_value = "mountwright")]
        repository: String,
        /// amd64 or arm64; may be repeated [default: each for which Rust's target is installed]
        #[arg(long, value_name = "NAME")]
        architecture: Vec<Architecture>,
    },
    /// Fuzz each parser from a fresh seed
    Fuzz {
        /// For how long each
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
    /// Write the chart's CRDs and the reference pages
    Generate {
        /// Fail if they are out of date, and write nothing
        #[arg(long)]
        check: bool,
    },
    /// Build target/image/mountwright-image.tar, tagged mountwright:dev
    Image,
    /// Work with a cluster that stays up between commands
    #[command(subcommand)]
    Lab(kept::Task),
    /// Check the direction of imports, the shell scripts and the chart
    Lint,
    /// Run a seeded mix of work under faults, and check that nothing is lost or leaked
    Soak(soak::Args),
    /// Build the image and run the tests
    Test {
        /// Run the slow tests, and the main stories on other kernels, runc and Kubernetes 1.30, and the program for arm64; or only these parts
        #[arg(long, value_name = "PART", num_args = 0.., conflicts_with = "args")]
        wide: Option<Vec<wide::Part>>,
        /// Passed on to `cargo test`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

fn main() -> ExitCode {
    lab::helper::dispatch();
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Check => check()?,
        Task::Demo { keep } => demo::run(keep)?,
        Task::Dist { repository, architecture } => dist(&repository, &architecture)?,
        Task::Fuzz { seconds } => {
            tools::ensure()?;
            let cargo = workspace::cargo().env("MOUNTWRIGHT_FUZZ_SECONDS", seconds.to_string());
            cargo.args(["test", "--workspace", "--locked", "--lib", "--bins", "--", "--nocapture", "fuzz_"]).show()?;
        }
        Task::Generate { check } => generate::run(check)?,
        Task::Image => println!("{}", lab::image::build()?.display()),
        Task::Lab(task) => return kept::run(task),
        Task::Bench(args) => bench::run(&args)?,
        Task::Soak(args) => soak::run(&args)?,
        Task::Lint => lint()?,
        Task::Test { wide: Some(parts), .. } => wide::run(&parts)?,
        Task::Test { wide: None, args } => test::run(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn dist(repository: &str, named: &[Architecture]) -> Result<()> {
    let mut architectures = Vec::new();
    for architecture in Architecture::ALL {
        if named.contains(&architecture) || (named.is_empty() && architecture.has_rust_target()?) {
            architectures.push(architecture);
        } else if named.is_empty() {
            let target = architecture.rust_target();
            eprintln!("warning: {architecture} is left out; to build for it too, run `rustup target add {target}`");
        }
    }
    let dir = workspace::target_dir().join("dist");
    let checksums = lab::dist::build_for(&architectures, &dir, repository)?;
    print!("{}:\n{}", dir.display(), std::fs::read_to_string(checksums)?);
    Ok(())
}

fn check() -> Result<()> {
    workspace::cargo().args(["fmt", "--check"]).show()?;
    workspace::cargo().args(["clippy", "--workspace", "--all-targets", "--locked", "--", "-D", "warnings"]).show()?;
    imports::check()?;
    test::run_unit_tests()
}

fn lint() -> Result<()> {
    imports::check()?;
    tools::ensure()?;
    let scripts = [
        ".cargo/instrument",
        ".ci/run",
        "formats/make.sh",
        "crates/lab/src/guest/init.sh",
        "crates/lab/tests/upkeep/stand-in.sh",
        "crates/lab/src/open_files/tree.sh",
        "crates/lab/src/open_files/work.sh",
        "crates/lab/src/open_files/judge.sh",
    ]
    .map(|script| workspace::root().join(script));
    Cmd::new("shellcheck").args(scripts).show()?;
    let helm = Cmd::new("helm").args(["lint", "--strict", "--set=profiles.bundles={aliyun-disk,aliyun-nas}"]);
    let helm =
        helm.args(["podMonitor", "alerts", "dashboard"].map(|part| format!("--set=metrics.{part}.enabled=true")));
    helm.arg(workspace::chart()).show()
}
