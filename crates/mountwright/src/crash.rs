//! The hidden flag `--crash-log FILE`, for the crash test. While the file exists, the process kills itself
//! after each step that is not listed there, and lists it. Started again and again, it so dies once after every step.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::{Mutex, OnceLock},
};

use rustix::process::{Signal, getpid, kill_process};

/// The election and the CRDs belong to no operation, and are written at every start.
const ROUTINE: [&str; 2] = ["Lease", "CustomResourceDefinition"];

static LOG: OnceLock<PathBuf> = OnceLock::new();
static PASSED: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn arm(log: PathBuf) {
    LOG.get_or_init(|| log);
    host::steps::observe(passed);
    runtime::observe_writes(passed);
}

fn passed(step: &str) {
    let Some(log) = LOG.get() else { return };
    let Ok(mut passed) = PASSED.lock() else { return };
    let Ok(listed) = fs::read_to_string(log) else { return passed.clear() };
    let step = host::steps::outline(step);
    if ROUTINE.iter().any(|kind| step.ends_with(kind)) {
        return;
    }
    let line = format!("{step} #{}", passed.iter().filter(|earlier| **earlier == step).count() + 1);
    passed.push(step);
    if listed.lines().any(|known| known == line) {
        return;
    }
    let appended =
        File::options().append(true).open(log).and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    if appended.is_ok() {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}
