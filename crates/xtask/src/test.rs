//! Running the tests. Cargo runs one test program at a time, but those with a cluster of plain nodes mostly
//! wait, so a full run has them side by side. Those with emulated guests need the processors to themselves.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Cmd, image, tools, workspace};
use serde_json::Value;

/// Each of these runs its programs in turn. On two cores, a fourth cluster starves the API servers.
const LANES: [&[&str]; 3] = [&["cluster"], &["operations"], &["upkeep", "soak"]];
/// More than there are cores, because most tests wait.
const THREADS: &str = "8";
/// How many tests an emulated node bears at once.
const ON_ONE_GUEST: &str = "3";
const CAUSE_LINES: usize = 15;
const DEADLINE: Duration = Duration::from_secs(3600);

pub struct Program {
    pub name: String,
    executable: String,
}

pub fn run(args: &[String]) -> Result<()> {
    if !args.is_empty() {
        image::build()?;
        // clap swallows a leading `--`, but cargo needs it before the test harness's own options.
        let separated = std::env::args().nth(2).is_some_and(|first| first == "--");
        let threads = std::env::var_os("RUST_TEST_THREADS").unwrap_or_else(|| THREADS.into());
        return cargo_test().env("RUST_TEST_THREADS", threads).args(separated.then_some("--")).args(args).show();
    }

    let mut programs = prepare()?;
    let lanes = LANES.map(|names| {
        let mut lane = Vec::from_iter(programs.extract_if(.., |program| names.contains(&program.name.as_str())));
        lane.sort_by_key(|program| names.iter().position(|name| *name == program.name));
        lane
    });
    println!("     Running {}", LANES.concat().join(", "));
    let mut failures = run_side_by_side(&lanes.each_ref().map(Vec::as_slice));
    failures.extend(run_in_turn(&programs));
    conclude(&failures)
}

/// The tests inside the crates' sources. They need no root.
pub fn run_unit_tests() -> Result<()> {
    let programs = build_programs(&["--lib", "--bins"])?;
    conclude(&run_side_by_side(&Vec::from_iter(programs.chunks(1))))
}

fn build_programs(selection: &[&str]) -> Result<Vec<Program>> {
    let build = || cargo_test().args(selection).arg("--no-run");
    build().arg("--quiet").show()?;
    Ok(programs_in(&build().arg("--message-format=json").run()?))
}

/// Each lane runs its programs in turn. Returns the name of each program that has failed, and why.
fn run_side_by_side(lanes: &[&[Program]]) -> Vec<(String, String)> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(lanes.iter().map(|lane| scope.spawn(|| run_in_turn(lane))));
        threads.into_iter().flat_map(|thread| thread.join().expect("a lane does not panic")).collect()
    })
}

fn cargo_test() -> Cmd {
    workspace::cargo().args(["test", "--workspace", "--locked"])
}

/// Builds the images and the test programs, and installs what the tests need. A test would do that by itself, but
/// would take the processors from the others. Installing mostly waits, so it goes on beside the compilers.
pub fn prepare() -> Result<Vec<Program>> {
    tools::ensure()?;
    let install = || {
        image::ensure_bases()?;
        tools::ensure_minio()?;
        tools::ensure_promtool()?;
        tools::ensure_guests()
    };
    std::thread::scope(|scope| {
        let others = [scope.spawn(install), scope.spawn(|| image::build().map(drop))];
        let programs = build_programs(&[])?;
        image::vendor()?;
        lab::ledger::program()?;
        for other in others {
            other.join().expect("it does not panic")?;
        }
        Ok(programs)
    })
}

/// Takes the name of each program that has failed, and why.
pub fn conclude(failures: &[(String, String)]) -> Result<()> {
    failures.iter().for_each(|(name, why)| println!("What failed in {name}:\n{why}"));
    // Last, where a reader of a long log looks.
    let causes = Vec::from_iter(failures.iter().map(|(name, why)| format!("{name}: {}", first_failure(why))));
    ensure!(causes.is_empty(), "tests failed. The first failure of each program:\n{}", causes.join("\n"));
    Ok(())
}

/// The start of the first panic in a program's report. Later ones often only follow from it.
fn first_failure(report: &str) -> String {
    let first = report.split("\n---- ").find(|test| test.contains("panicked at") && !test.contains("not run: "));
    let Some(first) = first else { return report.lines().last().unwrap_or_default().into() };
    let lines = first.lines().skip_while(|line| !line.contains("panicked at"));
    Vec::from_iter(lines.take_while(|line| *line != "failures:").take(CAUSE_LINES)).join("\n").trim().into()
}

/// From cargo's messages.
fn programs_in(messages: &str) -> Vec<Program> {
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let program = |artifact: Value| {
        let [name, executable] = [&artifact["target"]["name"], &artifact["executable"]].map(Value::as_str);
        Some(Program { name: name?.into(), executable: executable?.into() })
    };
    let mut programs = Vec::from_iter(artifacts.filter(|found| found["profile"]["test"] == true).filter_map(program));
    programs.sort_by(|one, other| one.name.cmp(&other.name));
    programs
}

/// Returns the name of each program that has failed, and why.
fn run_in_turn(programs: &[Program]) -> Vec<(String, String)> {
    programs
        .iter()
        .filter_map(|program| Some((program.name.clone(), program.run(&[], &[]).err()?.to_string())))
        .collect()
}

impl Program {
    pub fn run(&self, args: &[&str], environment: &[(&str, &str)]) -> Result<()> {
        let began = Instant::now();
        let threads = if self.name == "lvm" { ON_ONE_GUEST } else { THREADS };
        let command = Cmd::new(&self.executable).env("RUST_TEST_THREADS", threads).env("RUST_BACKTRACE", "0");
        let command = environment.iter().fold(command, |command, (name, value)| command.env(name, value));
        let output = command.args(args).deadline(DEADLINE).output()?;
        let (results, failures) = output.stdout.split_once("\nfailures:\n").unwrap_or((&output.stdout, ""));
        let results = Vec::from_iter(results.lines().filter(|line| !line.ends_with("for over 60 seconds"))).join("\n");
        println!("         Ran {} in {:.0?}{results}", self.name, began.elapsed());
        ensure!(output.status.success(), "{}{failures}({})", output.stderr, output.status);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_failure_is_that_of_a_test_which_ran() {
        let test =
            |name, why| format!("\n---- {name} stdout ----\nchatter\n\nthread '{name}' panicked at a.rs:1:\n{why}\n");
        let report = test("waiter", "not run: wrecked") + &test("cause", "3 != 4") + "\nfailures:\n    cause\n";
        assert_eq!(first_failure(&report), "thread 'cause' panicked at a.rs:1:\n3 != 4");
        assert_eq!(first_failure("running 1 test\n(signal: 9)"), "(signal: 9)");
    }
}
