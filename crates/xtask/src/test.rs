//! Running the tests. Cargo runs one test program at a time, but a program with a cluster waits for much of its
//! time, so a full run has two side by side.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{Cmd, image, tools, workspace};
use serde_json::Value;

/// A full run starts these programs first, in this order. Those with emulated guests suffer most from busy
/// processors, so each comes beside one that mostly waits.
const ORDER: [&str; 6] = ["cluster", "soak", "lvm", "operations", "engine", "upkeep"];
/// Two keep two cores busy. A third only makes each cluster live longer, and even an idle one takes processor time.
const PROGRAMS_AT_ONCE: usize = 2;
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
        let program = args.iter().skip_while(|arg| *arg != "--test").nth(1);
        let cargo = with_settings(cargo_test(), program.map(String::as_str));
        return cargo.args(separated.then_some("--")).args(args).show();
    }

    let mut programs = prepare()?;
    programs.sort_by_key(|program| ORDER.iter().position(|name| *name == program.name).unwrap_or(ORDER.len()));
    conclude(&run_side_by_side(&programs))
}

/// The tests inside the crates' sources, and those of the program alone. They need no root.
pub fn run_unit_tests() -> Result<()> {
    let programs = build_programs(&["--lib", "--bins", "--test=program"])?;
    conclude(&run_side_by_side(&programs))
}

fn build_programs(selection: &[&str]) -> Result<Vec<Program>> {
    let build = || cargo_test().args(selection).arg("--no-run");
    build().arg("--quiet").show()?;
    Ok(programs_in(&build().arg("--message-format=json").run()?))
}

/// Starts the programs in their order. Returns the name of each that has failed, and why.
fn run_side_by_side(programs: &[Program]) -> Vec<(String, String)> {
    let waiting = Mutex::new(programs.iter());
    let next = || waiting.lock().expect("no thread panics").next();
    let failure = |program: &Program| Some((program.name.clone(), program.run(&[], &[]).err()?.to_string()));
    let work = || Vec::from_iter(std::iter::from_fn(next).filter_map(failure));
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..PROGRAMS_AT_ONCE).map(|_| scope.spawn(work)));
        threads.into_iter().flat_map(|thread| thread.join().expect("no thread panics")).collect()
    })
}

fn with_settings(command: Cmd, program: Option<&str>) -> Cmd {
    let threads = match program {
        // These tests queue for their cluster by themselves, so each needs a thread to wait in.
        Some("cluster" | "operations" | "upkeep" | "lvm") => "200",
        // More emulated guests would only push each other out of the processors' caches.
        _ => "3",
    };
    // Kubernetes' programs then take more memory, and less time to collect their garbage.
    command.env("RUST_TEST_THREADS", threads).env("GOGC", "400")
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

impl Program {
    pub fn run(&self, args: &[&str], environment: &[(&str, String)]) -> Result<()> {
        let began = Instant::now();
        let command = with_settings(Cmd::new(&self.executable), Some(&self.name)).env("RUST_BACKTRACE", "0");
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
