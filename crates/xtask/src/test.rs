//! Running the tests. Cargo runs one test program at a time. Four of ours mostly wait, so a full run has
//! them side by side. Those with emulated guests need the processors to themselves.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cmd, workspace};
use serde_json::Value;

const TOGETHER: [&str; 4] = ["cluster", "operations", "soak", "upkeep"];
/// How many tests an emulated node bears at once.
const ON_ONE_GUEST: &str = "3";
const DEADLINE: Duration = Duration::from_secs(3600);

pub fn run(args: &[String]) -> Result<()> {
    lab::image::build()?;
    // The cluster tests mostly wait, so more of them than cores can run at once.
    let threads = std::env::var("RUST_TEST_THREADS").unwrap_or_else(|_| "8".into());
    let cargo_test = || workspace::cargo().env("RUST_TEST_THREADS", &threads).args(["test", "--workspace", "--locked"]);
    if !args.is_empty() {
        // clap swallows a leading `--`, but cargo needs it before the test harness's own options.
        let separated = std::env::args().nth(2).is_some_and(|first| first == "--");
        return cargo_test().args(separated.then_some("--")).args(args).show();
    }

    cargo_test().arg("--no-run").show()?;
    let built = cargo_test().args(["--no-run", "--message-format=json"]).run()?;
    let artifacts = built.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut programs: Vec<(String, Cmd)> = artifacts
        .filter(|artifact| artifact["profile"]["test"] == true)
        .filter_map(|artifact| {
            let program = Cmd::new(artifact["executable"].as_str()?).env("RUST_TEST_THREADS", &threads);
            Some((artifact["target"]["name"].as_str()?.to_owned(), program.deadline(DEADLINE)))
        })
        .collect();
    programs.sort_by(|one, other| one.0.cmp(&other.0));
    let together = programs.extract_if(.., |(name, _)| TOGETHER.contains(&name.as_str()));
    let together = together.map(|(name, program)| Ok((name, program.spawn()?))).collect::<Result<Vec<_>>>()?;
    println!("     Running {}", TOGETHER.join(" and "));
    let mut failed = Vec::new();
    for (name, child) in together {
        let output = child.wait(DEADLINE)?;
        println!("{}{}", output.stderr, output.stdout);
        failed.extend((!output.status.success()).then_some(name));
    }
    for (name, program) in programs {
        println!("     Running {name}");
        let program = if name == "lvm" { program.env("RUST_TEST_THREADS", ON_ONE_GUEST) } else { program };
        failed.extend((!program.status()?.success()).then_some(name));
    }
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    Ok(())
}
